"""Draws of missing cells from their own factor, given its predictors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from bayesimp.factors.factor import Factor
from bayesimp.inference.kernels.interface import ImputationInfo, ImputationState
from bayesimp.inference.update_blocks import UpdateBlock
from bayesimp.numerics.namespace import log_sigmoid


class LogisticProposal(NamedTuple):
    """A logistic distribution for each cell's transformed response."""

    location: np.ndarray
    scale: np.ndarray


@dataclass(frozen=True, eq=False)
class AncestralSampler:
    """Draws the cells of `block` from `factor`, which is exact if no known cell depends on them.

    With `uses_inverse_cdf`, draws on common random numbers vary smoothly with the predictors.
    """

    factor: Factor
    block: UpdateBlock
    uses_inverse_cdf: bool

    def step(
        self, rng: np.random.Generator, state: ImputationState
    ) -> tuple[ImputationState, ImputationInfo]:
        if self.uses_inverse_cdf:
            self.draw_from_uniform(rng.random(self._get_shape(state)), state)
        else:
            family = self.factor.response.imputation_family
            self._write_cells(state, family.draw_response(rng, *self._compute_predictors(state)))
        return state, ImputationInfo()

    def draw_from_uniform(self, uniform: np.ndarray, state: ImputationState) -> None:
        """Set the cells of `state` to the draws that the `uniform` numbers give."""
        family = self.factor.response.imputation_family
        eta, extra = self._compute_predictors(state)
        self._write_cells(state, family.transform_uniform(uniform, eta, extra))

    def draw_defensive_mixture(
        self, uniform: np.ndarray, proposal: LogisticProposal, state: ImputationState
    ) -> np.ndarray:
        """As `draw_from_uniform`, for an equal mixture of the factor and `proposal`.

        Returns each cell's log importance weight.
        """
        family = self.factor.response.imputation_family
        eta, extra = self._compute_predictors(state)
        component_uniform = np.clip(2 * uniform - np.floor(2 * uniform), 1e-12, 1 - 1e-12)
        from_factor = family.transform_uniform(component_uniform, eta, extra)
        from_proposal = proposal.location + proposal.scale * logit(component_uniform)
        lower, upper = self.factor.response.limits
        uses_factor = uniform < 0.5
        is_valid = uses_factor | ((from_proposal > lower) & (from_proposal < upper))
        transformed = np.where(uses_factor | ~is_valid, from_factor, from_proposal)
        xp = state.select_rows(self.block.rows).xp
        xp.materialize(transformed)
        self._write_cells(state, transformed)
        z = np.abs(transformed - proposal.location) / proposal.scale
        proposal_logp = -z - 2 * np.log1p(np.exp(-z)) - np.log(proposal.scale)
        log_ratio = proposal_logp - family.logp(xp, transformed, eta, extra)
        is_point_mass = self.factor.conditional.family.mask_point_masses(transformed)
        log_ratio = np.where(is_point_mass, -np.inf, log_ratio)
        return np.where(is_valid, np.log(2) + log_sigmoid(xp, -log_ratio), -np.inf)

    def _get_shape(self, state: ImputationState) -> tuple[int, ...]:
        return *state.parameters.shape[:-1], len(self.block.cell_rows)

    def _compute_predictors(self, state: ImputationState) -> tuple[np.ndarray, np.ndarray]:
        rows = state.select_rows(self.block.rows)
        predictors = self.factor.compute_predictors(state.parameters, rows)
        eta, extra = map(self.block.select_cells, predictors)
        *batch_shape, cell_count = self._get_shape(state)
        return np.broadcast_to(eta, (*batch_shape, eta.shape[-2], cell_count)), extra

    def _write_cells(self, state: ImputationState, transformed: np.ndarray) -> None:
        cells = np.clip(self.factor.inverse_transform(transformed), *self.factor.response.bounds)
        self.block.write_cells(state.columns, self.factor.name, cells)
