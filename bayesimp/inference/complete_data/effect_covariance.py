"""The Cholesky factor of a group's random effects, and the parameters that determine it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesimp.factors.terms.random_effect import RandomEffectTerm
from bayesimp.numerics.linear_algebra import build_block_diagonal

# The SDs of the log of a half-normal and of the logit of a uniform variable. The posteriors of an
# effect's SD and correlation have these shapes where the data say least about them.
MAX_LOG_SD_ERROR = np.pi / np.sqrt(8)
MAX_LOGIT_CORRELATION_ERROR = np.pi / np.sqrt(3)


class CholeskyDerivatives(NamedTuple):
    """By the parameters at `indices`, whose axes come before the matrix's two."""

    indices: np.ndarray
    first: np.ndarray
    second: np.ndarray


def compute_joint_cholesky(effects: Sequence[RandomEffectTerm], centred: np.ndarray) -> np.ndarray:
    """The block-diagonal Cholesky factor of the covariance of one cluster's `effects`."""
    blocks = [effect.compute_cholesky_matrix(centred) for effect in effects]
    return build_block_diagonal(blocks, centred.shape[:-1])


def differentiate_cholesky(
    effects: Sequence[RandomEffectTerm], centred: np.ndarray
) -> CholeskyDerivatives:
    """By the product rule: each entry is a product of functions of one parameter each."""
    size = sum(effect.size for effect in effects)
    is_nonzero = np.eye(size)
    multipliers: dict[int, np.ndarray] = {}  # (..., derivative orders, size, size)

    def set_multiplier(index: int, row: int, columns: slice, *orders: np.ndarray | float) -> None:
        if index not in multipliers:
            multipliers[index] = np.zeros((*centred.shape[:-1], 3, size, size))
            multipliers[index][..., 0, :, :] = 1
        for order, value in enumerate(orders):
            multipliers[index][..., order, row, columns] = value

    offset = 0
    for effect in effects:
        first_index = effect.record.first_parameter
        for k in range(effect.size):
            sd = centred[..., first_index + k, None]
            set_multiplier(first_index + k, offset + k, slice(None), sd, 1.0)
        for index, (i, j) in enumerate(effect.record.pairs, start=first_index + effect.size):
            row = offset + j
            column = offset + i
            correlation = centred[..., index, None]
            root = np.sqrt(np.maximum(1 - correlation**2, 1e-16))
            is_nonzero[row, column] = 1
            set_multiplier(index, row, slice(column, column + 1), correlation, 1.0)
            set_multiplier(
                index, row, slice(column + 1, None), root, -correlation / root, -(root**-3)
            )
        offset += effect.size
    first = second = is_nonzero
    for orders, multiplier in zip(
        np.eye(len(multipliers), dtype=int), multipliers.values(), strict=True
    ):
        first = first * multiplier.take(orders, axis=-3)
        second = second * multiplier.take(orders[:, None] + orders, axis=-3)
    return CholeskyDerivatives(np.array(list(multipliers)), first, second)


def limit_covariance_errors(
    effects: Sequence[RandomEffectTerm], sandwich_factor: np.ndarray
) -> np.ndarray:
    """Cap the standard errors of the unconstrained SDs and correlations.

    A mode on a plateau has almost no curvature, although the posterior falls steeply beyond it.
    """
    limited = sandwich_factor.copy()
    for effect in effects:
        limits = [MAX_LOG_SD_ERROR] * effect.size
        limits += [MAX_LOGIT_CORRELATION_ERROR] * len(effect.record.pairs)
        rows = limited[..., effect.record.parameter_slice, :]
        rows /= np.maximum(np.linalg.norm(rows, axis=-1) / limits, 1)[..., None]
    return limited


def compute_effect_precision(effect: RandomEffectTerm, centred: np.ndarray) -> np.ndarray:
    root = np.linalg.inv(effect.compute_cholesky_matrix(centred))
    return root.mT @ root


def compute_covariance_scores(
    effect: RandomEffectTerm, centred: np.ndarray, means: np.ndarray, covariances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each cluster's score for the SDs and correlations, and Fisher's information in all."""
    size = effect.size
    precision = compute_effect_precision(effect, centred)[..., None, :, :]
    cholesky = effect.compute_cholesky_matrix(centred)
    half_jacobian = differentiate_cholesky([effect], centred).first @ cholesky.mT[..., None, :, :]
    covariance_jacobian = half_jacobian + half_jacobian.mT
    flat_jacobian = covariance_jacobian.reshape(*covariance_jacobian.shape[:-2], size * size)
    weighted_means = np.matvec(precision, means)
    cluster_information = precision - precision @ covariances @ precision
    excess = (
        weighted_means[..., None] * weighted_means[..., None, :] - cluster_information
    ).reshape(*means.shape[:-1], size * size)
    cluster_information = cluster_information.reshape(excess.shape)
    pairs = (cluster_information.mT @ cluster_information).reshape(
        *centred.shape[:-1], size, size, size, size
    )
    information = np.einsum(
        "...abcd,...mbc,...nda->...mn", pairs, covariance_jacobian, covariance_jacobian
    )
    return excess @ flat_jacobian.mT / 2, information / 2
