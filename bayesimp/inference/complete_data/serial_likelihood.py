"""The likelihood of completed subjects whose visits have an unstructured covariance."""

import numpy as np

from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import RowView
from bayesimp.factors.terms.base import FactorState
from bayesimp.inference.complete_data.independent_likelihood import (
    IndependentLikelihood,
    QuadraticExpansion,
)
from bayesimp.numerics.namespace import NUMPY


class SerialLikelihood(IndependentLikelihood):
    """The rows are whole subjects, ordered by visit. The information is Fisher's."""

    step_tolerance = 0.3

    def __init__(self, factor: Factor, rows: RowView, row_counts: np.ndarray) -> None:
        super().__init__(factor, rows, row_counts)
        assert factor.lags is not None
        self.lags = factor.lags
        visit_count = factor.lags.visit_count
        self.arm_masks = (
            self.lags.arm_index[rows.indices[::visit_count]] == np.c_[: self.lags.arm_count]
        )
        # (..., subjects, visits, terms)
        self.wide_design = self.design.mT.reshape(
            *self.design.shape[:-2], -1, visit_count, self.design.shape[-2]
        )
        flat_design = self.wide_design.reshape(*self.wide_design.shape[:-2], -1)
        self.gram_matrices = [
            flat_design[..., arm_mask, :].mT @ flat_design[..., arm_mask, :]
            for arm_mask in self.arm_masks
        ]

    def _compute_residuals(self, centred: np.ndarray) -> np.ndarray:
        return self.y - self.compute_fixed_eta(centred)[..., 0, :]

    def logp(self, centred: np.ndarray) -> np.ndarray:
        sigma = centred[..., self.lags.get_sigma_indices(self.rows.indices)]
        eta = self.compute_fixed_eta(centred)
        eta = eta + self.lags.compute_contribution(FactorState(centred), self.rows, eta)
        return self.factor.distribution.logp(NUMPY, self.y, eta, sigma[..., None, :]).sum(-1)

    def compute_gradient(self, centred: np.ndarray) -> np.ndarray:
        return self.compute_derivatives(centred)[0]

    def compute_derivatives(self, centred: np.ndarray) -> QuadraticExpansion:
        lags = self.lags
        batch_shape = centred.shape[:-1]
        term_count = self.design.shape[-2]
        visit_count = lags.visit_count
        earlier = lags.earlier_visits
        later = lags.later_visits
        residuals = self._compute_residuals(centred).reshape(*batch_shape, -1, visit_count)
        scores = np.zeros((*batch_shape, self.factor.size, residuals.shape[-2]))
        information = np.zeros((*batch_shape, self.factor.size, self.factor.size))
        sds, matrices = (
            np.moveaxis(part, len(batch_shape), 0) for part in lags.build_lag_matrices(centred)
        )
        for arm, (arm_mask, sd, matrix) in enumerate(
            zip(self.arm_masks, sds, matrices, strict=True)
        ):
            arm_mask = slice(None) if arm_mask.all() else arm_mask
            arm_residuals = np.ascontiguousarray(residuals[..., arm_mask, :].mT)
            whitener = matrix / sd[..., None]
            z = whitener @ arm_residuals
            weighted_residuals = whitener.mT @ z
            design = np.moveaxis(self.wide_design[..., arm_mask, :, :], -3, -1)
            scores[..., :term_count, arm_mask] = np.einsum(
                "...vn,...vpn->...pn", weighted_residuals, design
            )
            gram = self.gram_matrices[arm].reshape(
                *self.gram_matrices[arm].shape[:-2],
                visit_count,
                term_count,
                visit_count,
                term_count,
            )
            precision = whitener.mT @ whitener
            information[..., :term_count, :term_count] += np.einsum(
                "...uv,...upvq->...pq", precision, gram, optimize=True
            )
            sigma_indices = (
                lags.span.start + arm * lags.record.parameter_count + np.arange(visit_count)
            )
            lag_indices = sigma_indices[-1] + 1 + np.arange(len(later))
            scores[..., sigma_indices[0] : sigma_indices[-1] + 1, arm_mask] = (z**2 - 1) / sd[
                ..., None
            ]
            scaled = z / sd[..., None]
            scores[
                ...,
                sigma_indices[-1] + 1 : sigma_indices[0] + lags.record.parameter_count,
                arm_mask,
            ] = scaled[..., later, :] * arm_residuals[..., earlier, :]
            information[..., sigma_indices, sigma_indices] = (
                np.maximum(arm_residuals.shape[-1], (z**2).sum(axis=-1)) * 2 / sd**2
            )
            squares = (arm_residuals @ arm_residuals.mT)[..., earlier[:, None], earlier] / sd[
                ..., later, None
            ] ** 2
            information[..., lag_indices[:, None], lag_indices] = squares * (
                later[:, None] == later
            )

        def compute_score_variance() -> np.ndarray:
            return scores @ scores.mT + information * (term_count / scores.shape[-1])

        return scores.sum(axis=-1), information, compute_score_variance
