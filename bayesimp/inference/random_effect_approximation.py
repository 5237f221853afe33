"""A normal approximation to the random effects given the parameters, from the first fit.

With it the sampler standardizes each effect by its conditional mean and SD. That suits clusters
with much data and with little, and an inaccurate approximation costs only speed.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bayesimp.factors.terms.random_effect import RandomEffectTerm
from bayesimp.inference.complete_data.independent_likelihood import stack_design
from bayesimp.inference.complete_data.mixed_likelihood import MixedLikelihood


@dataclass(frozen=True)
class RandomEffectApproximation:
    """The data add `h' b - b' information b / 2` to the log density of a cluster's effects b.

    `h` is `linear_coefficients` times 1 and the factor's centered parameters, plus each of
    `coarser_coefficients` times that group's effects. Its rows run by term, then by cluster.
    """

    information: np.ndarray
    linear_coefficients: np.ndarray
    coarser_coefficients: dict[RandomEffectTerm, sparse.csr_array]
    reliability: np.ndarray  # the proportion of a change in the cluster's mean that it absorbs


def approximate_random_effects(
    mixed: MixedLikelihood, parameters: np.ndarray, observed_mask: np.ndarray
) -> dict[RandomEffectTerm, RandomEffectApproximation]:
    """`observed_mask` marks the table's rows whose response is known."""
    factor = mixed.factor
    rows = mixed.rows.indices
    gradient, hessian = mixed.optimize_random_effects(parameters).derivatives
    effect_modes = mixed.get_random_effects()
    is_observed = observed_mask[rows]
    approximations: dict[RandomEffectTerm, RandomEffectApproximation] = {}
    for predictor in range(factor.conditional.predictor_count):
        effects = [effect for effect in factor.effects if effect.predictor == predictor]
        design = sparse.hstack(
            [_build_effect_design(effect, mixed) for effect in effects], format="csr"
        )
        weighted = design * (-hessian[predictor, predictor] * is_observed)[:, None]
        # The derivative of each row's gradient by the parameters of its predictor and thresholds.
        cross_derivatives = np.zeros((len(rows), mixed.products.size))
        for block in range(len(gradient)) if factor.conditional.family.is_ordinal else [predictor]:
            terms, indices = mixed.design_blocks[block]
            cross_derivatives[:, indices] = (terms * hessian[predictor, block] * is_observed).T
        cross_derivatives = cross_derivatives[:, : factor.size]
        fitted = np.concatenate([effect_modes[effect].ravel() for effect in effects])
        constant = (
            gradient[predictor] * is_observed + weighted @ fitted - cross_derivatives @ parameters
        )
        normal_matrix = (design.T @ weighted).tocsr()
        linear = design.T @ np.c_[constant, cross_derivatives]
        approximations |= _eliminate_groups(effects, normal_matrix, linear, parameters)
    return approximations


def _build_effect_design(effect: RandomEffectTerm, mixed: MixedLikelihood) -> sparse.csr_array:
    rows = mixed.rows.indices
    cluster_count = len(effect.clusters)
    terms = stack_design([mixed.rows.evaluate_term(term) for term in effect.terms], len(rows))
    column_indices = cluster_count * np.c_[: effect.size] + effect.clusters.codes[rows]
    coordinates = np.tile(np.arange(len(rows)), effect.size), column_indices.ravel()
    return sparse.csr_array(
        (terms.ravel(), coordinates), shape=(len(rows), effect.size * cluster_count)
    )


def _eliminate_groups(
    effects: list[RandomEffectTerm],
    normal_matrix: sparse.csr_array,
    linear: np.ndarray,
    parameters: np.ndarray,
) -> dict[RandomEffectTerm, RandomEffectApproximation]:
    """From the finest group up, each given the coarser ones and with the finer integrated out."""
    starts = np.cumsum([0, *(effect.size * len(effect.clusters) for effect in effects)])
    approximations = {}
    for index, effect in reversed(list(enumerate(effects))):
        start = starts[index]
        cluster_count = len(effect.clusters)
        indices = np.arange(effect.size * cluster_count).reshape(effect.size, cluster_count).T
        i, j = (
            part.ravel() for part in np.broadcast_arrays(indices[:, :, None], indices[:, None, :])
        )
        information = normal_matrix[start + i, start + j].reshape(
            cluster_count, effect.size, effect.size
        )
        cholesky = effect.compute_cholesky_matrix(parameters)
        covariance = np.linalg.inv(information + np.linalg.inv(cholesky @ cholesky.T))
        reliability = np.diagonal(covariance @ information, axis1=1, axis2=2).T
        cross = normal_matrix[start:, :start]
        coarser = {
            other: -cross[:, starts[k] : starts[k + 1]] for k, other in enumerate(effects[:index])
        }
        approximations[effect] = RandomEffectApproximation(
            information, linear[start:], coarser, np.clip(reliability, 0, 1)
        )
        multiplier = cross.T @ sparse.csr_array((covariance.ravel(), (i, j)))
        normal_matrix = (normal_matrix[:start, :start] - multiplier @ cross).tocsr()
        linear = linear[:start] - multiplier @ linear[start:]
    return approximations
