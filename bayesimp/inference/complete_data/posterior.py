"""The posterior mode and curvature of one factor on completed data, for a batch of data sets.

The priors, centres and knots are those of the plan.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayesimp.data.table import Table, deduplicate_rows
from bayesimp.errors import ModelError
from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import Columns, RowView
from bayesimp.families.priors import (
    PriorKernel,
    compute_smoothing_precision,
    prior_logp,
    smoothness_logp,
)
from bayesimp.families.transformation import SplineFamily
from bayesimp.formula.expression import evaluate_expr
from bayesimp.inference.complete_data.effect_covariance import limit_covariance_errors
from bayesimp.inference.complete_data.independent_likelihood import (
    IndependentLikelihood,
    QuadraticExpansion,
)
from bayesimp.inference.complete_data.mixed_likelihood import MixedLikelihood
from bayesimp.inference.complete_data.mixed_methods import select_mixed_likelihood
from bayesimp.inference.complete_data.multinomial_likelihood import (
    MAX_PAIRWISE_PREDICTORS,
    MultinomialLikelihood,
)
from bayesimp.inference.complete_data.quadrature_likelihood import QuadratureLikelihood
from bayesimp.inference.complete_data.serial_likelihood import SerialLikelihood
from bayesimp.inference.complete_data.shared_expansion import find_shared_maxima
from bayesimp.inference.complete_data.spline_likelihood import SplineLikelihood
from bayesimp.inference.strategies import union_masks
from bayesimp.inference.update_blocks import sort_rows_by_block
from bayesimp.numerics.linear_algebra import compute_matrix_root
from bayesimp.numerics.namespace import NUMPY
from bayesimp.numerics.newton import NewtonStep, compute_step_fraction, find_maximum

# With random effects, steps shrink harmonically after each period of this many iterations.
STEP_DECAY_PERIOD = 8

# The covariance factor, and a function for the variance of the gradient.
type _Curvature = tuple[np.ndarray, Callable[[], np.ndarray]]


class PosteriorMode(NamedTuple):
    """In unconstrained parameters.

    `covariance_factor` is a matrix R with R R' the inverse of the negative Hessian.
    `sandwich_factor`, if requested, is a matrix S with S S' the sandwich covariance.
    """

    unconstrained: np.ndarray
    covariance_factor: np.ndarray
    sandwich_factor: Any = None


class CompleteDataPosterior:
    """One conditional's log posterior on completed rows, which may carry an axis of data sets.

    `row_counts` are frequency weights. Unless `grouped`, random effects are ignored.
    `prior` replaces the factor's prior. `quadrature` asks for accurate derivatives with random
    effects, where the default's suffice for a starting value.
    """

    def __init__(
        self,
        factor: Factor,
        rows: RowView,
        row_counts: np.ndarray | None = None,
        grouped: bool = True,
        prior: PriorKernel | None = None,
        quadrature: bool = False,
    ) -> None:
        self._prior = factor.prior if prior is None else prior
        likelihood_class = IndependentLikelihood
        if factor.lags:
            likelihood_class = SerialLikelihood
        elif factor.effects and grouped:
            likelihood_class = select_mixed_likelihood(factor, quadrature)
        elif factor.conditional.predictor_count > MAX_PAIRWISE_PREDICTORS:
            likelihood_class = MultinomialLikelihood
        elif isinstance(factor.distribution, SplineFamily):
            likelihood_class = SplineLikelihood
        self.factor = factor
        self.likelihood = likelihood_class(
            factor, rows, np.ones(len(rows.indices)) if row_counts is None else row_counts
        )

    def logp(self, unconstrained: np.ndarray) -> np.ndarray:
        factor = self.factor
        constrained = factor.transform.constrain_values(unconstrained)
        total = self.likelihood.logp(constrained @ factor.to_centred.T)
        total += prior_logp(NUMPY, constrained @ factor.to_prior.T, self._prior).sum(axis=-1)
        total += factor.transform.constrain_with_jacobian(NUMPY, unconstrained)[1].sum(axis=-1)
        for smooth_indices in factor.conditional.smooth_runs:
            total += smoothness_logp(
                NUMPY,
                (np.diff(unconstrained[..., smooth_indices], 2) ** 2).sum(axis=-1),
                len(smooth_indices) - 2,
            )
        return np.where(np.isfinite(total), total, -np.inf)

    def compute_gradient(self, unconstrained: np.ndarray) -> np.ndarray:
        """The gradient of `logp`. With random effects it may be that of an approximation."""
        factor = self.factor
        constrained = factor.transform.constrain_values(unconstrained)
        likelihood_gradient = self.likelihood.compute_gradient(constrained @ factor.to_centred.T)
        prior_gradient, _ = self._differentiate_prior(constrained @ factor.to_prior.T)
        jacobian, log_jacobian_gradient, _ = factor.transform.compute_derivatives(unconstrained)
        gradient = likelihood_gradient @ factor.to_centred + prior_gradient @ factor.to_prior
        penalty = self._compute_smoothing_penalty(unconstrained)
        return gradient * jacobian + log_jacobian_gradient - np.matvec(penalty, unconstrained)

    def compute_derivatives(self, unconstrained: np.ndarray) -> QuadraticExpansion:
        factor = self.factor
        constrained = factor.transform.constrain_values(unconstrained)
        to_centred = factor.to_centred
        to_prior = factor.to_prior
        gradient, information, compute_score_variance = self.likelihood.compute_derivatives(
            constrained @ to_centred.T
        )
        prior_gradient, prior_hessian_diagonal = self._differentiate_prior(constrained @ to_prior.T)
        jacobian, log_jacobian_gradient, log_jacobian_hessian = (
            factor.transform.compute_derivatives(unconstrained)
        )
        gradient = (gradient @ to_centred + prior_gradient @ to_prior) * jacobian
        prior_hessian = (to_prior.T * prior_hessian_diagonal[..., None, :]) @ to_prior
        penalty = self._compute_smoothing_penalty(unconstrained)

        def compute_precision(
            data_precision: np.ndarray, chain_rule_diagonal: np.ndarray | float
        ) -> np.ndarray:
            matrix = (
                data_precision
                if factor.has_identity_centering
                else to_centred.T @ data_precision @ to_centred
            )
            matrix = (matrix - prior_hessian) * (
                jacobian[..., None] * jacobian[..., None, :]
            ) + penalty
            diagonal = np.arange(factor.size)
            matrix[..., diagonal, diagonal] -= log_jacobian_hessian + chain_rule_diagonal
            return matrix

        total_gradient = gradient + log_jacobian_gradient - np.matvec(penalty, unconstrained)
        return (
            total_gradient,
            compute_precision(information, gradient * log_jacobian_gradient),
            lambda: compute_precision(compute_score_variance(), 0.0),
        )

    def compute_prior_precision(self, unconstrained: np.ndarray) -> np.ndarray:
        """The prior's part of the negative Hessian."""
        factor = self.factor
        constrained = factor.transform.constrain_values(unconstrained)
        _, hessian_diagonal = self._differentiate_prior(constrained @ factor.to_prior.T)
        jacobian, _, log_jacobian_hessian = factor.transform.compute_derivatives(unconstrained)
        to_prior = factor.to_prior * jacobian[..., None, :]
        hessian = (to_prior.mT * hessian_diagonal[..., None, :]) @ to_prior
        hessian += log_jacobian_hessian[..., None] * np.eye(factor.size)
        return self._compute_smoothing_penalty(unconstrained) - hessian

    def _compute_smoothing_penalty(self, unconstrained: np.ndarray) -> np.ndarray:
        """The precision of the normal prior that has the smoothness prior's gradient here."""
        penalty = np.zeros((self.factor.size,) * 2)
        for smooth_indices in self.factor.conditional.smooth_runs:
            second_differences = np.diff(np.eye(self.factor.size)[list(smooth_indices)], 2, axis=0)
            weight = compute_smoothing_precision(
                ((unconstrained @ second_differences.T) ** 2).sum(axis=-1), len(second_differences)
            )
            penalty = penalty + weight[..., None, None] * (
                second_differences.T @ second_differences
            )
        return penalty

    def _differentiate_prior(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and Hessian diagonal. Wide differences smooth a Laplace prior's peak."""
        prior = self._prior
        if (prior.square > 0).all():  # normal
            hessian_diagonal = -2 * prior.square / prior.scale**2
            return hessian_diagonal * (values - prior.location), hessian_diagonal
        step = 0.05 * np.minimum(
            prior.scale, np.minimum(values - prior.lower, prior.upper - values)
        )
        step = np.where(step > 0, step, 1.0)
        down, middle, up = prior_logp(
            NUMPY, np.stack([values - step, values, values + step]), prior
        )
        return (up - down) / (2 * step), (up + down - 2 * middle) / step**2

    def find_mode(self, start: np.ndarray, sandwich: bool = False) -> PosteriorMode:
        """Search from the unconstrained parameters `start`."""
        likelihood = self.likelihood
        is_damped = isinstance(likelihood, MixedLikelihood) and not likelihood.has_line_search
        with np.errstate(all="ignore"):
            if isinstance(likelihood, QuadratureLikelihood) and start.ndim == 2:
                result = find_shared_maxima(
                    self._compute_newton_step,
                    start,
                    self._damp_mixed_step,
                    lambda points, curvature: likelihood.compute_error_scales(points, curvature[0]),
                )
            else:
                result = find_maximum(
                    self._compute_newton_step,
                    start,
                    tolerance=self.likelihood.step_tolerance,
                    objective=None if is_damped else self.logp,
                    damp_step=self._damp_mixed_step if is_damped else None,
                )
            mode = result.point + result.final_increment
            covariance_factor, compute_score_variance = result.details
            if not sandwich:
                return PosteriorMode(mode, covariance_factor)
            if not result.is_trusted:
                mode = np.full_like(mode, np.nan)  # no result is better than a wrong one
            score_factor = compute_matrix_root(compute_score_variance())
            sandwich_factor = covariance_factor @ (covariance_factor.mT @ score_factor)
            sandwich_factor = limit_covariance_errors(self.factor.effects, sandwich_factor)
        return PosteriorMode(mode, covariance_factor, sandwich_factor)

    def count_degrees_of_freedom(self, mode: PosteriorMode) -> np.ndarray:
        """For one data set, those of each unconstrained parameter's sandwich variance."""
        factor = self.factor
        jacobian, _, _ = factor.transform.compute_derivatives(mode.unconstrained)
        covariance = mode.covariance_factor @ mode.covariance_factor.T
        centred = factor.transform.constrain_values(mode.unconstrained) @ factor.to_centred.T
        influence = (covariance * jacobian) @ factor.to_centred.T
        return self.likelihood.count_degrees_of_freedom(centred, influence)

    def _compute_newton_step(self, unconstrained: np.ndarray) -> NewtonStep[_Curvature]:
        gradient, precision, compute_score_variance = self.compute_derivatives(unconstrained)
        covariance_factor = compute_matrix_root(precision, inverse=True)
        whitened = np.vecmat(gradient, covariance_factor)
        increment = np.nan_to_num(np.matvec(covariance_factor, whitened))
        increment *= compute_step_fraction(increment[..., self._capped_indices])[..., None]
        return NewtonStep(
            increment,
            length=np.linalg.norm(whitened, axis=-1),
            details=(covariance_factor, compute_score_variance),
        )

    @cached_property
    def _capped_indices(self) -> np.ndarray:
        """The parameters whose steps are capped.

        Near either of two bounds there is no curvature, so a step to there can seem short and no
        later step returns. Without a line search, parameters with one bound need the cap too.
        """
        transform = self.factor.transform
        if isinstance(self.likelihood, MixedLikelihood):
            return transform.indices
        return transform.indices[transform.two_sided > 0]

    def _damp_mixed_step(
        self, unconstrained: np.ndarray, step: NewtonStep[_Curvature], iteration: int
    ) -> np.ndarray:
        assert isinstance(self.likelihood, MixedLikelihood)
        current, target = (
            self.factor.transform.constrain_values(point) @ self.factor.to_centred.T
            for point in (unconstrained, unconstrained + step.increment)
        )
        fraction = self.likelihood.compute_step_fraction(current, target)
        return step.increment * fraction[..., None] / (1 + iteration // STEP_DECAY_PERIOD)


def _check_applicable_rows(factor: Factor, table: Table) -> None:
    """With dependent rows, a follow-up must have the same rows in every completed data set."""
    if factor.condition is None or not (factor.effects or factor.lags):
        return
    condition = evaluate_expr(factor.condition, table.values)
    if (is_excluded := condition != 1 if factor.lags else np.isnan(condition)).any():
        raise ModelError(
            f"This refits {factor.conditional.formula!r} to each completed data set, which with "
            f"clusters needs the same rows in each. In {table.format_rows(is_excluded)}, "
            f"{factor.name!r} may not apply. Fit only the rows to which it is known to apply."
        )


class CompleteDataAnalysis:
    """One factor on completed data, with identical complete rows counted once."""

    def __init__(self, factor: Factor, table: Table) -> None:
        if factor.conditional.shrinkage:
            raise ModelError(
                "This needs the analysis of completed data at its mode, which says too little "
                "under a shrinkage prior. Fit without shrinkage, or give the slopes normal priors."
            )
        if factor.conditional.associations:
            raise ModelError(
                "This needs the analysis of each completed data set at its mode, which is not "
                "available for a joint longitudinal-survival model. Compare the fit with "
                "complete_cases instead."
            )
        self.factor = factor
        _check_applicable_rows(factor, table)
        column_names = sorted(
            factor.response.expr.columns | factor.parents | table.get_rule_inputs(factor.name)
        )
        values = [table.values[name] for name in column_names]
        missing_mask = union_masks([np.isnan(column) for column in values], len(table))
        is_cell = table.get_representative_mask(factor.name) & ~table.get_skipped_mask(factor.name)
        representative_rows = np.flatnonzero(is_cell)
        self.rows, self.row_counts = deduplicate_rows(
            values, representative_rows, missing_mask | bool(table.groups)
        )
        if table.visits is not None:
            self.rows = sort_rows_by_block(table, representative_rows, np.zeros(len(table)))

    def build_posterior(self, columns: Columns) -> CompleteDataPosterior:
        return CompleteDataPosterior(
            self.factor, RowView(columns, self.rows), self.row_counts, quadrature=True
        )

    def find_mode(
        self, columns: Columns, start: np.ndarray, sandwich: bool = True
    ) -> PosteriorMode:
        return self.build_posterior(columns).find_mode(start, sandwich)

    def draw_random_effects(
        self, rng: np.random.Generator, columns: Columns, unconstrained: np.ndarray
    ) -> np.ndarray:
        """The factor's effects given each data set and its parameters, in the state's order."""
        factor = self.factor
        batch_shape = unconstrained.shape[:-1]
        if not factor.effects:
            return np.zeros((*batch_shape, 0))
        likelihood_class = select_mixed_likelihood(factor)
        likelihood = likelihood_class(factor, RowView(columns, self.rows), self.row_counts)
        centred = factor.transform.constrain_values(unconstrained) @ factor.to_centred.T
        with np.errstate(all="ignore"):
            effects = likelihood.draw_random_effects(rng, centred)
        return np.concatenate(
            [effects[effect].reshape(*batch_shape, -1) for effect in factor.effects], axis=-1
        )
