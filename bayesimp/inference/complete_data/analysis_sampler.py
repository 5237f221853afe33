"""Draws of an analysis model's parameters given completed data, whatever its true residuals.

A draw is the mode plus noise with the sandwich covariance. Two small-sample corrections are
calibrated on a few pilot data sets:

- The noise is Student's t, with Satterthwaite's degrees of freedom for each parameter.
- A bounded parameter, such as an SD, follows the shape of its marginal posterior, by the
  approximation of Tierney and Kadane (1986). That also removes the bias of its joint mode.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import PchipInterpolator

from bayesimp.errors import SamplingError
from bayesimp.factors.factor import Factor, JointModel
from bayesimp.factors.rows import Columns
from bayesimp.inference.complete_data.posterior import (
    CompleteDataAnalysis,
    CompleteDataPosterior,
    PosteriorMode,
)
from bayesimp.inference.initialization import initialize_sampler
from bayesimp.numerics.linear_algebra import compute_matrix_root

# With fewer, the noise has no finite kurtosis, and the SD of its draws is unstable.
MIN_DEGREES_OF_FREEDOM = 4.0
MAX_DEGREES_OF_FREEDOM = 10_000.0
MODEL_BASED_DEGREES = 1.5  # by simulation with 10 clusters
# Where a marginal density is evaluated, in SDs of the normal approximation from the mode.
PROFILE_NODES = np.array([-12, -8, -5, -3, -2, -1, 0, 1, 2, 3, 4.5, 6, 8, 12])
# Beyond this node, the other parameters no longer follow their linear regression on this one.
MAX_REGRESSION_NODE = 3.0
# The normal scores at which a marginal's quantiles are tabulated. Beyond them, the slope is 1.
NORMAL_SCORES = np.linspace(-5, 5, 81)


class AnalysisSampler:
    """For one `factor` of `joint`. `pilots` are completed data sets, with no batch axis."""

    def __init__(self, joint: JointModel, factor: Factor, pilots: Sequence[Columns]) -> None:
        self.factor = factor
        self._analysis = CompleteDataAnalysis(factor, joint.table)
        transform = factor.transform
        self._bounded_indices = transform.indices[transform.width != 0]
        self._unbounded_indices = np.setdiff1d(np.arange(factor.size), transform.indices)
        start = find_initial_mode(joint, factor, pilots[0])
        modes: list[np.ndarray] = []
        quantiles = []
        degrees_of_freedom = []
        for columns in pilots:
            posterior = self._analysis.build_posterior(columns)
            mode = self._find_mode(posterior, modes[-1] if modes else start)
            modes.append(mode.unconstrained)
            with np.errstate(all="ignore"):
                sandwich_degrees = (
                    _count_cluster_degrees_of_freedom(posterior)
                    if factor.effects
                    else posterior.count_degrees_of_freedom(mode)
                )
                pilot_quantiles, model_degrees = self._profile_marginals(posterior, mode)
            quantiles.append(pilot_quantiles)
            degrees_of_freedom.append(np.fmin(sandwich_degrees, model_degrees))
        self._start = np.median(modes, axis=0)
        self._quantiles = np.mean(quantiles, axis=0)
        limited = np.fmin(
            np.fmax(degrees_of_freedom, MIN_DEGREES_OF_FREEDOM), MAX_DEGREES_OF_FREEDOM
        )
        self.degrees_of_freedom = 1 / np.mean(1 / limited, axis=0)

    def draw_state(
        self, rng: np.random.Generator, columns: Columns, draw_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The parameters and the random effects, one draw for each data set in `columns`."""
        factor = self.factor
        posterior = self._analysis.build_posterior(columns)
        mode = self._find_mode(posterior, np.tile(self._start, (draw_count, 1)))
        normal = rng.standard_normal((draw_count, factor.size))
        # One uniform variate for all parameters: with equal degrees, this is a multivariate t.
        degrees = self.degrees_of_freedom
        chi_squares = special.chdtri(degrees, rng.random((draw_count, 1)))
        noise = np.matvec(mode.sandwich_factor, normal) * np.sqrt(degrees / chi_squares)
        model_sds = np.linalg.norm(mode.covariance_factor, axis=-1)
        sandwich_sds = np.linalg.norm(mode.sandwich_factor, axis=-1)
        for index, quantiles in zip(self._bounded_indices, self._quantiles, strict=True):
            # The limit is in sandwich SDs, which can be many times the model's.
            limit = NORMAL_SCORES[-1] * np.fmax(sandwich_sds[:, index], model_sds[:, index])
            scores = np.clip(noise[:, index], -limit, limit) / model_sds[:, index]
            excess = scores - np.clip(scores, NORMAL_SCORES[0], NORMAL_SCORES[-1])
            standardized = np.interp(scores, NORMAL_SCORES, quantiles) + excess
            noise[:, index] = model_sds[:, index] * standardized
        unconstrained = mode.unconstrained + noise
        effects = self._analysis.draw_random_effects(rng, columns, unconstrained)
        return factor.constrain_parameters(unconstrained), effects

    def _find_mode(self, posterior: CompleteDataPosterior, start: np.ndarray) -> PosteriorMode:
        mode = posterior.find_mode(start, sandwich=True)
        if np.isfinite(mode.unconstrained).all() and np.isfinite(mode.sandwich_factor).all():
            return mode
        conditional = self.factor.conditional
        raise SamplingError(
            f"{conditional.formula!r} has no posterior mode on some completed data sets. Remove "
            f"terms, or sample it directly with family={conditional.response.family!r}."
        )

    def _profile_marginals(
        self, posterior: CompleteDataPosterior, mode: PosteriorMode
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each bounded parameter's standardized quantiles at `NORMAL_SCORES`.

        Also returns the degrees of freedom of each unbounded parameter's model-based variance,
        from its slope in the bounded parameters.
        """
        bounded = self._bounded_indices
        unbounded = self._unbounded_indices
        covariance = mode.covariance_factor @ mode.covariance_factor.T
        sds = np.sqrt(np.diag(covariance))
        regression_nodes = np.clip(PROFILE_NODES, -MAX_REGRESSION_NODE, MAX_REGRESSION_NODE)
        quantiles = np.empty((len(bounded), len(NORMAL_SCORES)))
        slopes = np.empty((len(bounded), len(unbounded)))
        for position, index in enumerate(bounded):
            points = mode.unconstrained + np.outer(regression_nodes, covariance[index] / sds[index])
            points[:, index] = mode.unconstrained[index] + PROFILE_NODES * sds[index]
            _, precision, _ = posterior.compute_derivatives(points)
            root = compute_matrix_root(precision[:, unbounded[:, None], unbounded], inverse=True)
            log_determinant = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
            quantiles[position] = _compute_quantiles(posterior.logp(points) + log_determinant)
            lower, upper = np.log((root[np.abs(PROFILE_NODES) == 1] ** 2).sum(axis=-1))
            slopes[position] = (upper - lower) / 2
        correlation = (covariance / np.outer(sds, sds))[bounded[:, None], bounded]
        degrees = np.full(self.factor.size, np.inf)
        degrees[unbounded] = 2 / (slopes * np.linalg.solve(correlation, slopes)).sum(axis=0)
        return quantiles, degrees


def _count_cluster_degrees_of_freedom(posterior: CompleteDataPosterior) -> np.ndarray:
    """The effective number of the finest clusters that determine each parameter by least squares.

    The sandwich's model-based part adds about `MODEL_BASED_DEGREES`.
    """
    factor = posterior.factor
    likelihood = posterior.likelihood
    clusters = factor.effects[-1].clusters
    degrees = np.full(factor.size, len(clusters) - 1.0)
    codes = clusters.codes[likelihood.rows.indices]
    coefficient_indices, _ = factor.split_parameters(np.arange(factor.size))
    influences = np.linalg.pinv(likelihood.design.T)
    for indices, influence in zip(coefficient_indices.T, influences, strict=True):
        variances = np.bincount(codes, influence**2)
        effective_count = variances.sum() ** 2 / (variances @ variances)
        degrees[indices] = np.fmin(degrees[indices], effective_count + MODEL_BASED_DEGREES)
    return degrees


def _compute_quantiles(log_density: np.ndarray) -> np.ndarray:
    """The quantiles at `NORMAL_SCORES`, from an unnormalized log density at `PROFILE_NODES`."""
    log_density = np.where(np.isfinite(log_density), log_density, -np.inf)
    log_density = np.fmax(log_density - log_density.max(), -200)
    grid = np.linspace(PROFILE_NODES[0], PROFILE_NODES[-1], 1201)
    density = np.exp(PchipInterpolator(PROFILE_NODES, log_density)(grid))
    cdf = cumulative_trapezoid(density, initial=0)
    return np.interp(special.ndtr(NORMAL_SCORES), cdf / cdf[-1], grid)


def find_initial_mode(joint: JointModel, factor: Factor, columns: Columns) -> np.ndarray:
    """The unweighted mode of `factor` on one completed data set."""
    plan = replace(
        joint.plan, conditionals=(factor.conditional,), imputation_models=(), derived_outcomes=()
    )
    values = {**joint.table.values, **columns}
    table = replace(joint.table, values=values, censoring_limits={}, rules={})
    return initialize_sampler(JointModel(plan, table)).modes[0].unconstrained
