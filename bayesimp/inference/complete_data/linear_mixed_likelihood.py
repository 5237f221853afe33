"""The exact likelihood of a Gaussian response with random effects in one group.

A cluster with the designs X and Z and the residuals r has the covariance V = Z L L' Z' + sigma² I.
The Woodbury identity reduces it to matrices of the order of L, and none of the formulas inverts L,
so they hold at an SD of 0 and at a correlation of 1.

Arrays have the clusters on their last axis, as in (..., effects, effects, clusters), since NumPy's
linear algebra is slow on many small matrices.
"""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bayesimp.inference.complete_data.effect_covariance import (
    compute_joint_cholesky,
    differentiate_cholesky,
)
from bayesimp.inference.complete_data.independent_likelihood import (
    QuadraticExpansion,
    stack_design,
)
from bayesimp.inference.complete_data.mixed_likelihood import MixedLikelihood
from bayesimp.numerics import triangular
from bayesimp.numerics.linear_algebra import compute_matrix_root

# With more clusters the leverage correction is small, and a batch shares its first data set's.
MAX_CLUSTERS_FOR_OWN_LEVERAGE = 50


class _ClusterSolution(NamedTuple):
    """The effects given the parameters. Residuals and designs are in units of `sigma`."""

    sigma: np.ndarray  # (..., 1)
    cholesky: np.ndarray  # L
    residuals: np.ndarray
    gram: np.ndarray  # Z'Z
    projection: np.ndarray  # Z'r
    root: np.ndarray  # R, with R'R the effects' covariance
    whitened_mean: np.ndarray  # R Z'r
    log_determinant: np.ndarray  # half that of V, summed over clusters


class LinearMixedLikelihood(MixedLikelihood):
    has_line_search = True

    @cached_property
    def _effect_design(self) -> np.ndarray:
        return stack_design([term for _, term in self.terms], len(self.row_counts))

    def _sum_products(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Each cluster's left' right."""
        products = left[..., :, None, :] * right[..., None, :, :]
        return np.add.reduceat(products, self.cluster_starts, axis=-1)

    @cached_property
    def _effect_gram(self) -> np.ndarray:
        return self._sum_products(self._effect_design, self._effect_design)

    @cached_property
    def _cross_gram(self) -> np.ndarray:
        return self._sum_products(self._effect_design, self.design)

    @cached_property
    def _design_gram(self) -> np.ndarray:
        return self.design @ self.design.mT

    def _solve_clusters(self, centred: np.ndarray) -> _ClusterSolution:
        sigma = centred[..., self.factor.auxiliary_span]
        cholesky = compute_joint_cholesky(self.finest_effects, centred)
        residuals = (self.y - self.compute_fixed_eta(centred)[..., 0, :]) / sigma
        gram = self._effect_gram / sigma[..., None, None] ** 2
        projection = self._sum_products(self._effect_design, residuals[..., None, :])[..., 0, :]
        projection /= sigma[..., None]
        scaled = cholesky.mT[..., None, :, :] @ gram
        size = len(self.terms)
        scaled = (cholesky.mT @ scaled.reshape(*scaled.shape[:-2], -1)).reshape(scaled.shape)
        lower = triangular.compute_cholesky(
            [[scaled[..., j, i, None, :] + (i == j) for i in range(j + 1)] for j in range(size)]
        )
        root = np.stack(
            triangular.solve_lower(lower, [cholesky[..., j, None] for j in range(size)]), axis=-3
        )
        log_determinant = len(self.row_counts) * np.log(sigma[..., 0])
        for row in lower:
            log_determinant = log_determinant + np.log(row[-1]).sum(axis=(-2, -1))
        whitened_mean = _multiply_vectors(root, projection)
        return _ClusterSolution(
            sigma, cholesky, residuals, gram, projection, root, whitened_mean, log_determinant
        )

    def logp(self, centred: np.ndarray) -> np.ndarray:
        solution = self._solve_clusters(centred)
        squares = np.vecdot(solution.residuals, solution.residuals)
        squares -= (solution.whitened_mean**2).sum(axis=(-2, -1))
        return -solution.log_determinant - (squares + len(self.row_counts) * np.log(2 * np.pi)) / 2

    def _draw_effect_values(
        self, rng: np.random.Generator, centred: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        solution = self._solve_clusters(centred)
        whitened = solution.whitened_mean + rng.standard_normal(solution.whitened_mean.shape)
        return _multiply_vectors(_transpose(solution.root), whitened).mT, self.dense_values

    def compute_derivatives(self, centred: np.ndarray) -> QuadraticExpansion:
        """With the observed information."""
        solution = self._solve_clusters(centred)
        sigma, cholesky, residuals, gram, projection, root, whitened_mean, _ = solution
        covariance = _multiply_matrices(_transpose(root), root)
        mean = _multiply_vectors(_transpose(root), whitened_mean)
        # Z' inverse(V) is `complement` times Z'.
        complement = np.eye(len(self.terms))[..., None] - _multiply_matrices(gram, covariance)
        weighted = projection - _multiply_vectors(gram, mean)  # Z' inverse(V) r
        precision = _multiply_matrices(complement, gram)  # Z' inverse(V) Z
        outer = weighted[..., :, None, :] * weighted[..., None, :, :]
        excess = _flatten_matrices(outer - precision) / 2  # the score by L L'
        explained = (mean * (projection + weighted)).sum(axis=-2)
        # The residual degrees of freedom that the effects take.
        effect_counts = len(self.terms) - np.trace(complement, axis1=-3, axis2=-2)
        residual_squares = np.vecdot(residuals, residuals) - explained.sum(axis=-1)

        indices, first, second = differentiate_cholesky(self.finest_effects, centred)
        jacobian = first @ cholesky.mT[..., None, :, :]
        jacobian = jacobian + jacobian.mT
        flat_jacobian = jacobian.reshape(*jacobian.shape[:-2], -1)
        coefficients = slice(self.factor.coefficient_count)
        scale = self.factor.auxiliary_span.start
        cross_gram = self._cross_gram
        variance = sigma**2

        def multiply_cross_gram(vectors: np.ndarray) -> np.ndarray:
            """The sum over clusters of X'Z times `vectors`, shaped (..., effects, n, clusters)."""
            return (cross_gram @ vectors.mT).sum(axis=-3) / variance[..., None]

        gradient = np.zeros((*residuals.shape[:-1], self.factor.size))
        gradient[..., coefficients] = np.matvec(self.design, residuals) / sigma
        gradient[..., coefficients] -= multiply_cross_gram(mean[..., None, :])[..., 0]
        gradient[..., scale] = residual_squares - len(self.row_counts) + effect_counts.sum(axis=-1)
        gradient[..., scale] /= sigma[..., 0]
        total_excess = excess.sum(axis=-1)
        gradient[..., indices] = np.matvec(flat_jacobian, total_excess)

        # The chain rule's term with the second derivatives of L L'.
        excess_matrix = total_excess.reshape(cholesky.shape)
        curvature = -2 * np.einsum("...mnab,...ab->...mn", second, excess_matrix @ cholesky)
        curvature -= 2 * np.einsum(
            "...mab,...nab->...mn", excess_matrix[..., None, :, :] @ first, first
        )

        def contract_pairs(left: np.ndarray) -> np.ndarray:
            """The sum over clusters of trace(left D precision D'), for each two derivatives."""
            pairs = _flatten_matrices(left) @ _flatten_matrices(precision).mT
            pairs = pairs.reshape(*pairs.shape[:-2], *(len(self.terms),) * 4)
            pairs = pairs.swapaxes(-3, -2).reshape(*pairs.shape[:-4], excess.shape[-2], -1)
            return flat_jacobian @ pairs @ flat_jacobian.mT

        whitened_cross = _multiply_matrices(root, cross_gram)
        coefficient_information = self._design_gram / variance[..., None]
        coefficient_information -= (whitened_cross @ whitened_cross.mT).sum(axis=-3) / (
            variance[..., None] ** 2
        )
        covariance_weighted = _multiply_vectors(covariance, weighted)
        squared_trace = (complement * _transpose(complement)).sum(axis=(-3, -2, -1))
        scale_fisher = 2 * (
            len(self.row_counts) - mean[(0,) * (mean.ndim - 2)].size + squared_trace
        )
        scale_products = 2 * residual_squares - 2 * (weighted * covariance_weighted).sum((-2, -1))
        scale_cross = 2 * _multiply_vectors(complement, weighted) @ weighted.mT
        scale_cross -= np.einsum("...ikc,...jkc->...ij", precision, complement)
        response = _transpose(complement)[..., None, :] * weighted[..., None, None, :, :]
        response = response.reshape(*mean.shape[:-1], -1, mean.shape[-1])

        # The upper triangle, with the diagonal blocks halved.
        information = np.zeros((*gradient.shape, self.factor.size))
        information[..., coefficients, coefficients] = coefficient_information / 2
        information[..., coefficients, indices] = multiply_cross_gram(response) @ flat_jacobian.mT
        information[..., coefficients, scale] = (2 / sigma) * (
            gradient[..., coefficients]
            - multiply_cross_gram(covariance_weighted[..., None, :])[..., 0]
        )
        information[..., scale, scale] = (2 * scale_products - scale_fisher) / variance[..., 0] / 2
        information[..., scale, scale] -= gradient[..., scale] / sigma[..., 0] / 2
        information[..., scale, indices] = (
            np.einsum("...mab,...ab->...m", jacobian, scale_cross) / sigma
        )
        information[..., indices[:, None], indices] = (
            contract_pairs(outer - precision / 2) + curvature
        ) / 2
        information = information + information.mT

        def compute_score_variance() -> np.ndarray:
            scores = np.zeros((*gradient.shape, len(self.cluster_starts)))
            products = self._sum_products(self.design, residuals[..., None, :])[..., 0, :]
            fitted = _multiply_vectors(_transpose(cross_gram), mean)
            scores[..., coefficients, :] = (products - fitted / sigma[..., None]) / sigma[..., None]
            squares = np.add.reduceat(residuals**2 - 1, self.cluster_starts, axis=-1)
            scores[..., scale, :] = (squares - explained + effect_counts) / sigma
            scores[..., indices, :] = flat_jacobian @ excess
            scores[..., coefficients, :], lost_variance = self._correct_for_leverage(
                scores[..., coefficients, :], whitened_cross, variance, coefficient_information
            )
            total = scores @ scores.mT
            total[..., coefficients, coefficients] += lost_variance
            # Few clusters understate a fourth moment, so the variances' scores get a part of their
            # model-based variance (Morel, Bokossa and Neerchal's correction).
            fraction = min(self.factor.size / len(self.cluster_starts), 1)
            total[..., scale, scale] += fraction * scale_fisher / variance[..., 0]
            total[..., indices[:, None], indices] += fraction * contract_pairs(precision / 2)
            # Near an SD of 0 its scores vanish, and only the Jacobian of its log gives curvature.
            sd_indices = [
                effect.record.first_parameter + k
                for effect in self.finest_effects
                for k in range(effect.size)
            ]
            total[..., sd_indices, sd_indices] += 2 / (centred[..., sd_indices] ** 2 + 1e-100)
            return total

        return gradient, information, compute_score_variance

    def _correct_for_leverage(
        self,
        scores: np.ndarray,
        whitened_cross: np.ndarray,
        variance: np.ndarray,
        information: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients' inflated `scores`, and a variance to add to that of their sum.

        With J a cluster's part of the `information`, its leverage is H = J inverse(information).
        Each score is multiplied by I + H / 2, and the sum of H J is added. To first order that is
        Mancl and DeRouen's correction, but it stays finite where one cluster determines a
        coefficient.
        """
        design = self.design
        if len(self.cluster_starts) > MAX_CLUSTERS_FOR_OWN_LEVERAGE:
            first = (0,) * (information.ndim - 2)
            design = design[(0,) * (design.ndim - 2)]
            whitened_cross = whitened_cross[first]
            variance = np.broadcast_to(variance, (*information.shape[:-2], 1))[first]
            information = information[first]
        blocks = [
            design[..., start:stop]
            for start, stop in pairwise([*self.cluster_starts, len(self.row_counts)])
        ]
        scale = variance[..., None, None]
        cross = np.moveaxis(whitened_cross, -1, -3) / scale
        parts = np.stack([block @ block.mT for block in blocks], axis=-3) / scale - cross.mT @ cross
        root = compute_matrix_root(information, inverse=True)
        parts = parts @ root[..., None, :, :]
        inflation = np.matvec(parts, scores.mT @ root).mT / 2
        return scores + inflation, (parts @ parts.mT).sum(axis=-3)


def _transpose(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-3, -2)


def _flatten_matrices(matrices: np.ndarray) -> np.ndarray:
    return matrices.reshape(*matrices.shape[:-3], -1, matrices.shape[-1])


def _multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("...ikc,...kjc->...ijc", left, right)


def _multiply_vectors(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...ikc,...kc->...ic", matrices, vectors)
