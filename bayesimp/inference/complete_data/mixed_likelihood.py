"""The likelihood of completed rows with their random effects integrated out.

Each cluster's effects get a Gaussian variational approximation, which is exact for a Gaussian
response. The finest group is eliminated cluster by cluster. Effects of any other group
are dense columns beside the coefficients. `logp` corrects the approximation by quadrature over the
finest effects.
"""

import math
from collections.abc import Iterable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from bayesimp.factors.terms.random_effect import RandomEffectTerm
from bayesimp.families.base import Derivatives
from bayesimp.inference.complete_data.cluster_quadrature import build_quadrature_rule
from bayesimp.inference.complete_data.clustered_likelihood import ClusteredLikelihood
from bayesimp.inference.complete_data.effect_covariance import (
    compute_covariance_scores,
    compute_effect_precision,
)
from bayesimp.inference.complete_data.independent_likelihood import (
    QuadraticExpansion,
)
from bayesimp.numerics.linear_algebra import (
    build_block_diagonal,
    compute_cholesky_or_nan,
    invert_matrices,
)
from bayesimp.numerics.namespace import NUMPY
from bayesimp.numerics.newton import NewtonStep, compute_step_fraction, find_maximum

EFFECT_TOLERANCE = 0.05  # posterior SDs of an effect
# Gauss-Hermite nodes along each of a cluster's effects, by how many it has.
QUADRATURE_NODE_COUNTS = {1: 11, 2: 5, 3: 3}
# A rule with fewer nodes depends more on the approximation, and the clusters' errors add up.
QUADRATURE_TOLERANCES = {1: EFFECT_TOLERANCE, 2: 0.01}
MIN_EFFECT_TOLERANCE = 1e-3


class RandomEffectPosterior(NamedTuple):
    """The effects' distribution at given parameters. The finest group's parts run over clusters."""

    derivatives: Derivatives
    gradient: np.ndarray  # of the finest group's effects
    covariance: np.ndarray
    prior_precision: np.ndarray
    dense_prior_precision: np.ndarray
    dense_precision: np.ndarray


class _EffectIterate(NamedTuple):
    """What one Newton iteration on the random effects computes besides its step."""

    posterior: RandomEffectPosterior
    eta: np.ndarray
    predictor_sd: np.ndarray


class MixedLikelihood(ClusteredLikelihood):
    # The gradient is that of an approximation, and `logp` needs quadrature.
    has_line_search = False

    def draw_random_effects(
        self, rng: np.random.Generator, centred: np.ndarray
    ) -> dict[RandomEffectTerm, np.ndarray]:
        """One draw given each of the parameters, shaped as in `get_random_effects`.

        It is exact for a Gaussian response, and otherwise from the variational approximation.
        """
        effects = self._split_by_effect(*self._draw_effect_values(rng, centred))
        for effect in self.finest_effects:
            unobserved = np.setdiff1d(np.arange(len(effect.clusters)), self.observed_clusters)
            noise = rng.standard_normal((*effects[effect].shape[:-1], len(unobserved)))
            effects[effect][..., unobserved] = effect.compute_cholesky_matrix(centred) @ noise
        return effects

    def _draw_effect_values(
        self, rng: np.random.Generator, centred: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The dense effects, and the finest effects given those."""
        posterior = self.optimize_random_effects(centred)
        dense_noise = np.matvec(
            compute_cholesky_or_nan(np.linalg.inv(posterior.dense_precision)),
            rng.standard_normal(self.dense_values.shape),
        )
        finest_noise = np.matvec(
            compute_cholesky_or_nan(posterior.covariance),
            rng.standard_normal(self.finest_values.shape),
        )
        cross = self._compute_cross_information(posterior.derivatives)[..., self.dense_span]
        finest_noise -= np.matvec(posterior.covariance @ cross, dense_noise[..., None, :])
        return self.finest_values + finest_noise, self.dense_values + dense_noise

    def _average_derivatives(self, centred: np.ndarray, eta: np.ndarray) -> Derivatives:
        """Averaged over sigma points of the predictors, which is exact for a quadratic."""
        family = self.factor.distribution
        predictor_count = eta.shape[-2]
        directions = (
            np.sqrt(predictor_count)
            * np.r_[np.eye(predictor_count), -np.eye(predictor_count)][..., None]
        )
        node_derivatives = [
            family.compute_derivatives(
                *self.build_family_arguments(centred, eta + direction * self.predictor_sd)
            )
            for direction in directions
        ]

        def average_over_nodes(parts: Iterable[np.ndarray]) -> np.ndarray:
            return reduce(np.add, parts) / len(directions)

        mean_hessians = {
            pair: average_over_nodes(hessians[pair] for _, hessians in node_derivatives)
            for pair in node_derivatives[0][1]
        }
        for predictor in range(self.factor.conditional.predictor_count):
            mean_hessians[predictor, predictor] = np.minimum(mean_hessians[predictor, predictor], 0)
        return [
            average_over_nodes(node_gradients)
            for node_gradients in zip(
                *(gradients for gradients, _ in node_derivatives), strict=True
            )
        ], mean_hessians

    def _compute_cross_information(self, derivatives: Derivatives) -> np.ndarray:
        """Minus the Hessian by the finest effects and the rest: (..., clusters, effects, rest)."""
        batch_shape = derivatives[0][0].shape[:-1]
        cross = np.zeros(
            (*batch_shape, len(self.cluster_starts), len(self.terms), self.products.size)
        )
        for k, (predictor, term) in enumerate(self.terms):
            for j, (design, indices) in enumerate(self.design_blocks):
                row_hessian = derivatives[1].get((min(predictor, j), max(predictor, j)))
                if row_hessian is not None:
                    cross[..., k, :][..., indices] -= self._sum_by_cluster(
                        design * np.atleast_1d(term)[..., None, :], row_hessian
                    )
        return cross

    def optimize_random_effects(
        self, centred: np.ndarray, tolerance: float = EFFECT_TOLERANCE
    ) -> RandomEffectPosterior:
        """Maximize over the random effects alone, starting from their last values."""
        batch_shape = centred.shape[:-1]
        prior_precision = build_block_diagonal(
            [compute_effect_precision(effect, centred) for effect in self.finest_effects],
            batch_shape,
        )
        compute_step = partial(
            self._compute_effect_step,
            centred=centred,
            fixed_eta=self.compute_fixed_eta(centred),
            prior_precision=prior_precision,
            dense_prior_precision=self.compute_dense_prior_precision(centred),
        )
        start = _join_effects(self.finest_values, self.dense_values)
        result = find_maximum(
            compute_step,
            np.broadcast_to(start, (*batch_shape, start.shape[-1])),
            tolerance=tolerance,
            damp_step=lambda _point, step, _iteration: self._accept_effect_step(centred, step),
            min_iterations=1,
        )
        self.finest_values, self.dense_values = self._split_effects(result.point)
        return result.details.posterior

    def _split_effects(self, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `_join_effects`."""
        finest_shape = (*effects.shape[:-1], len(self.cluster_starts), len(self.terms))
        finest_count = len(self.cluster_starts) * len(self.terms)
        return effects[..., :finest_count].reshape(finest_shape), effects[..., finest_count:]

    def _compute_effect_step(
        self,
        effects: np.ndarray,
        *,
        centred: np.ndarray,
        fixed_eta: np.ndarray,
        prior_precision: np.ndarray,
        dense_prior_precision: np.ndarray,
    ) -> NewtonStep[_EffectIterate]:
        """Solve the Newton system by block elimination of the finest effects."""
        finest_values, dense_values = self._split_effects(effects)
        eta = self._compute_eta(fixed_eta, finest_values, dense_values)
        derivatives = self._average_derivatives(centred, eta)
        gradient, precision = self._differentiate_finest_effects(
            derivatives, finest_values, prior_precision
        )
        covariance = invert_matrices(precision)
        finest_step = np.matvec(covariance, gradient)
        dense_step = np.zeros(dense_values.shape)
        dense_precision = dense_prior_precision
        if self.dense_effects:
            row_gradients, row_hessians = derivatives
            span = self.dense_span
            cross = self._compute_cross_information(derivatives)[..., span]
            dense_gradient = self.products.assemble_gradient(row_gradients)[..., span]
            dense_gradient -= np.matvec(dense_prior_precision, dense_values)
            dense_gradient -= _sum_cross_products(cross, finest_step[..., None])[..., 0]
            dense_hessian = self.products.assemble_matrix(row_hessians)[..., span, span]
            dense_precision = dense_prior_precision - dense_hessian
            dense_precision -= _sum_cross_products(cross, covariance @ cross)
            dense_step = np.linalg.solve(dense_precision, dense_gradient[..., None])[..., 0]
            finest_step = finest_step - np.matvec(covariance @ cross, dense_step[..., None, :])
        squared_length = np.vecdot(finest_step, np.matvec(precision, finest_step)).max()
        if self.dense_effects:
            squared_length += np.vecdot(dense_step, np.matvec(dense_precision, dense_step)).max()
        predictor_sd = self._compute_predictor_sd(covariance, eta.shape)
        if not self.factor.distribution.is_quadratic:
            relative_change = np.abs(predictor_sd - self.predictor_sd) / (predictor_sd + 1e-300)
            squared_length = max(squared_length, relative_change.max() ** 2)
        posterior = RandomEffectPosterior(
            derivatives=derivatives,
            gradient=gradient,
            covariance=covariance,
            prior_precision=prior_precision,
            dense_prior_precision=dense_prior_precision,
            dense_precision=dense_precision,
        )
        return NewtonStep(
            _join_effects(finest_step, dense_step),
            # No further iteration removes a NaN, so it ends the search.
            length=math.sqrt(squared_length) if squared_length > 0 else 0.0,
            details=_EffectIterate(posterior, eta, predictor_sd),
        )

    def _differentiate_finest_effects(
        self, derivatives: Derivatives, finest_values: np.ndarray, prior_precision: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each cluster's gradient and negative Hessian of the log posterior."""
        row_gradients, row_hessians = derivatives
        ones = np.ones(len(self.row_counts))
        gradient = -finest_values @ prior_precision
        precision = np.broadcast_to(
            prior_precision[..., None, :, :], (*gradient.shape, len(self.terms))
        ).copy()
        for k, (i, left) in enumerate(self.terms):
            design = (left * ones)[..., None, :]
            gradient[..., k] += self._sum_by_cluster(design, row_gradients[i])[..., 0]
            for m, (j, right) in enumerate(self.terms):
                products = (left * right * ones)[..., None, :]
                hessian = row_hessians[min(i, j), max(i, j)]
                precision[..., k, m] -= self._sum_by_cluster(products, hessian)[..., 0]
        return gradient, precision

    def _accept_effect_step(
        self, centred: np.ndarray, step: NewtonStep[_EffectIterate]
    ) -> np.ndarray:
        """Update `predictor_sd`, and return the step with each cluster's part capped."""
        iterate = step.details
        if self.factor.distribution.is_quadratic:
            self.predictor_sd = iterate.predictor_sd
            return step.increment
        if np.ndim(self.predictor_sd) == 0:
            self.predictor_sd = iterate.predictor_sd
        else:
            # The SD and the curvature depend on each other, and oscillate without relaxation.
            self.predictor_sd = (iterate.predictor_sd + self.predictor_sd) / 2
        finest_step, dense_step = self._split_effects(step.increment)
        eta_change = self._compute_eta(np.zeros(1), finest_step, dense_step)
        row_changes = self._standardize_eta_change(centred, iterate.eta, eta_change)
        cluster_changes = np.maximum.reduceat(row_changes, self.cluster_starts, axis=-1)
        fraction = compute_step_fraction(cluster_changes[..., None])
        if self.dense_effects:
            fraction = fraction.min(axis=-1, keepdims=True)
        return _join_effects(finest_step * fraction[..., None], dense_step * fraction[..., :1])

    def logp(self, centred: np.ndarray) -> np.ndarray:
        """By adaptive quadrature over the finest effects, and Laplace's method over any others."""
        family = self.factor.distribution
        term_count = len(self.terms)
        posterior = self.optimize_random_effects(
            centred, QUADRATURE_TOLERANCES.get(term_count, MIN_EFFECT_TOLERANCE)
        )
        fixed_eta = self.compute_fixed_eta(centred)
        covariance_factor = compute_cholesky_or_nan(posterior.covariance)
        cluster_logp = np.array(-np.inf)
        nodes, log_weights = (
            build_quadrature_rule(term_count, 1)
            if family.is_quadratic
            else _build_quadrature_rule(term_count)
        )
        for node, log_weight in zip(nodes, log_weights, strict=True):
            finest_values = self.finest_values + covariance_factor @ node
            row_logp = family.logp(
                NUMPY,
                *self.build_family_arguments(
                    centred, self._compute_eta(fixed_eta, finest_values, self.dense_values)
                ),
            )
            node_logp = np.add.reduceat(row_logp * self.row_counts, self.cluster_starts, axis=-1)
            node_logp += (
                node @ node - np.vecdot(finest_values, finest_values @ posterior.prior_precision)
            ) / 2
            cluster_logp = np.logaddexp(cluster_logp, node_logp + log_weight)
        cluster_logp += np.log(np.diagonal(covariance_factor, axis1=-2, axis2=-1)).sum(axis=-1)
        normalization = len(self.cluster_starts) * np.linalg.slogdet(posterior.prior_precision)[1]
        normalization += np.linalg.slogdet(posterior.dense_prior_precision)[1]
        normalization -= np.linalg.slogdet(posterior.dense_precision)[1]
        normalization -= np.vecdot(
            self.dense_values, np.matvec(posterior.dense_prior_precision, self.dense_values)
        )
        return cluster_logp.sum(axis=-1) + normalization / 2

    def _compute_predictor_sd(self, covariance: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        variance = np.zeros(shape)
        for k, (i, left) in enumerate(self.terms):
            for m, (j, right) in enumerate(self.terms):
                if i == j:
                    variance[..., i, :] += (
                        left * right * covariance[..., k, m].take(self.cluster_index, axis=-1)
                    )
        return np.sqrt(np.maximum(variance, 0))

    def compute_gradient(self, centred: np.ndarray) -> np.ndarray:
        return self.compute_derivatives(centred)[0]

    def compute_derivatives(self, centred: np.ndarray) -> QuadraticExpansion:
        posterior = self.optimize_random_effects(centred)
        row_gradients, row_hessians = posterior.derivatives
        cross = self._compute_cross_information(posterior.derivatives)
        finest_response = posterior.covariance @ cross
        information = -self.products.assemble_matrix(row_hessians) - _sum_cross_products(
            cross, finest_response
        )
        scores = -np.vecmat(posterior.gradient, finest_response)
        for (design, indices), row_gradient in zip(self.design_blocks, row_gradients, strict=True):
            scores[..., indices] += self._sum_by_cluster(design, row_gradient)
        covariance = posterior.covariance
        if self.dense_effects:
            # The dense effects' uncertainty adds to that of the finest effects and the residuals.
            span = self.dense_span
            dense_covariance = np.linalg.inv(posterior.dense_precision)
            response = finest_response[..., span]
            added = _multiply_by_cluster(response, dense_covariance) @ response.mT
            covariance = covariance + added
            if self.factor.distribution.is_quadratic:
                trace = (dense_covariance * information[..., span, span]).sum(axis=(-2, -1))
                trace -= (posterior.prior_precision * added.sum(axis=-3)).sum(axis=(-2, -1))
                scale = self.factor.auxiliary_span.start
                scores[..., scale] += (trace / centred[..., scale])[..., None] / scores.shape[-2]
        offset = 0
        for effect in self.finest_effects:
            term_span = slice(offset, offset + effect.size)
            offset += effect.size
            span = effect.record.parameter_slice
            scores[..., span], information[..., span, span] = compute_covariance_scores(
                effect,
                centred,
                self.finest_values[..., term_span],
                covariance[..., term_span, term_span],
            )
        return self.integrate_dense_effects(centred, self.dense_values, scores, information)


def _build_quadrature_rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and log weights for a standard normal. In many dimensions, two on each axis."""
    if size in QUADRATURE_NODE_COUNTS:
        return build_quadrature_rule(size, QUADRATURE_NODE_COUNTS[size])
    return np.sqrt(size) * np.r_[np.eye(size), -np.eye(size)], np.full(2 * size, -np.log(2 * size))


def _multiply_by_cluster(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Each cluster's matrix in `left` times `right`, as one product for each data set."""
    return (left.reshape(*left.shape[:-3], -1, left.shape[-1]) @ right).reshape(left.shape)


def _join_effects(finest_values: np.ndarray, dense_values: np.ndarray) -> np.ndarray:
    """All random effects of each data set as one vector."""
    flattened = finest_values.reshape(*finest_values.shape[:-2], -1)
    if not dense_values.size:
        return flattened
    return np.concatenate([flattened, dense_values], axis=-1)


def _sum_cross_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The sum over clusters of left' right."""
    rows = (*left.shape[:-3], left.shape[-3] * left.shape[-2])
    return left.reshape(*rows, left.shape[-1]).mT @ right.reshape(*rows, right.shape[-1])
