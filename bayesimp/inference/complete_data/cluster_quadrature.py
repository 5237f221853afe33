"""Clusters' log likelihoods and their derivatives, by adaptive Gauss-Hermite quadrature.

The effects are L u with a standard normal u, so an SD of 0 or a correlation of 1 is no special
case. The nodes are centred at each cluster's mode of u and scaled by its curvature there. The
information follows from Louis's identity.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from bayesimp.inference.complete_data.effect_covariance import CholeskyDerivatives
from bayesimp.inference.complete_data.independent_likelihood import IndependentLikelihood
from bayesimp.numerics.design_products import DesignBlock
from bayesimp.numerics.linear_algebra import compute_matrix_root
from bayesimp.numerics.namespace import NUMPY

# The nodes along each effect, by the number of effects. Each `PREDICTOR_SD_THRESHOLDS` that the
# predictor's conditional SD exceeds, in units of the family's noise, selects the next count.
NODE_COUNTS = {1: (7, 13, 25), 2: (5, 7, 11), 3: (3, 5, 7), 4: (3, 3, 5)}
PREDICTOR_SD_THRESHOLDS = (0.35, 0.7)
MODE_TOLERANCE = 0.2  # conditional SDs
MAX_MODE_ITERATIONS = 50


class ClusterExpansion(NamedTuple):
    """The clusters are on the first axis."""

    scores: np.ndarray
    information: np.ndarray


class ClusterQuadrature:
    """Clusters of one padded size, at one parameter vector.

    The rows of `likelihood` run cluster by cluster, and those of the padding have a count of 0.
    `fixed_eta` is shaped (predictors, rows), and `effect_design` (predictors, clusters, effects,
    size).
    """

    def __init__(
        self,
        likelihood: IndependentLikelihood,
        centred: np.ndarray,
        fixed_eta: np.ndarray,
        effect_design: np.ndarray,
        cholesky: np.ndarray,
    ) -> None:
        self._family = likelihood.factor.distribution
        self._y, self._eta, self._auxiliary = likelihood.build_family_arguments(centred, fixed_eta)
        _, self._cluster_count, self._effect_count, size = effect_design.shape
        self._row_counts = likelihood.row_counts.reshape(self._cluster_count, size)
        self._effect_design = effect_design
        self._loadings = cholesky.T @ effect_design

    def _compute_eta(self, nodes: np.ndarray) -> np.ndarray:
        """From nodes shaped (clusters, nodes, effects), the shape (nodes, predictors, rows)."""
        eta = np.repeat(self._eta[None], nodes.shape[1], axis=0)
        for predictor, loadings in enumerate(self._loadings):
            by_cluster = eta[:, predictor].reshape(len(eta), self._cluster_count, -1, copy=False)
            # A matrix product is slow where its inner dimension is 1.
            effects = nodes * loadings if self._effect_count == 1 else nodes @ loadings
            by_cluster += effects.swapaxes(0, 1)
        return eta

    def _split_rows(self, values: np.ndarray, node_count: int) -> np.ndarray:
        """From the shape (nodes, rows), the shape (clusters, nodes, size)."""
        if np.shape(values) != (shape := (node_count, self._row_counts.size)):
            values = np.broadcast_to(values, shape)
        return values.reshape(node_count, self._cluster_count, -1).swapaxes(0, 1)

    def _compute_joint_logp(self, nodes: np.ndarray, eta: np.ndarray) -> np.ndarray:
        row_logp = self._family.logp(NUMPY, self._y, eta, self._auxiliary)
        logp = np.matvec(self._split_rows(row_logp, len(eta)), self._row_counts)
        return np.fmax(logp - np.vecdot(nodes, nodes) / 2, -np.inf)

    def _find_modes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cluster's mode and covariance factor, by Newton's method with step halving.

        Rows whose log density is convex add no curvature, so each step is an ascent direction.
        """
        modes = np.zeros((self._cluster_count, 1, self._effect_count))
        eta = self._compute_eta(modes)
        logp = self._compute_joint_logp(modes, eta)
        fractions = np.ones((self._cluster_count, 1, 1))
        weighted = self._loadings * self._row_counts[:, None]
        for _ in range(MAX_MODE_ITERATIONS):
            gradients, hessians = self._family.compute_derivatives(self._y, eta, self._auxiliary)
            gradient = -modes
            precision = np.eye(self._effect_count)
            for i, left in enumerate(weighted):
                gradient = gradient + self._split_rows(gradients[i], 1) @ left.mT
                for j, right in enumerate(self._loadings):
                    hessian = self._split_rows(hessians[min(i, j), max(i, j)], 1)
                    hessian = np.minimum(hessian, 0) if i == j else hessian
                    precision = precision - (left * hessian) @ right.mT
            is_scalar = self._effect_count == 1
            root = precision**-0.5 if is_scalar else compute_matrix_root(precision, inverse=True)
            whitened = np.nan_to_num(gradient @ root) * fractions
            candidates = modes + whitened @ root.mT
            if np.abs(whitened).max() < MODE_TOLERANCE:
                return candidates, root
            eta = self._compute_eta(candidates)
            candidate_logp = self._compute_joint_logp(candidates, eta)
            is_better = (candidate_logp >= logp - 1e-9)[..., None]
            fractions = np.where(is_better, np.minimum(2 * fractions, 1), fractions / 4)
            modes = np.where(is_better, candidates, modes)
            logp = np.where(is_better[..., 0], candidate_logp, logp)
            if not is_better.all():
                eta = self._compute_eta(modes)
        return modes, root

    def _select_node_count(self, modes: np.ndarray, root: np.ndarray) -> int:
        noise = np.maximum(
            self._family.compute_noise_scale(self._compute_eta(modes), self._auxiliary),
            self._family.min_step_limit,
        )
        predictor_sd = np.linalg.norm(root.mT @ self._loadings, axis=-2).max(axis=0)
        relative_sd = np.quantile(predictor_sd.ravel() / noise, 0.95)
        return NODE_COUNTS[self._effect_count][
            np.searchsorted(PREDICTOR_SD_THRESHOLDS, relative_sd)
        ]

    def _evaluate_nodes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The nodes, their predictors, and the logs of their parts of each cluster's likelihood."""
        modes, root = self._find_modes()
        standard_nodes, log_weights = build_quadrature_rule(
            self._effect_count, self._select_node_count(modes, root)
        )
        nodes = modes + standard_nodes @ root.mT
        eta = self._compute_eta(nodes)
        log_weights = log_weights + np.vecdot(standard_nodes, standard_nodes) / 2
        log_weights = log_weights + self._compute_joint_logp(nodes, eta)
        log_determinant = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
        return nodes, eta, log_weights + log_determinant[:, None]

    def logp(self) -> float:
        """The sum over the clusters."""
        _, _, log_weights = self._evaluate_nodes()
        return np.logaddexp.reduce(log_weights, axis=1).sum()

    def expand(
        self, blocks: list[DesignBlock], derivatives: CholeskyDerivatives, size: int
    ) -> ClusterExpansion:
        """By `size` parameters: those of `blocks` and those of the Cholesky factor.

        Each block's design is shaped (clusters, terms, size).
        """
        nodes, eta, log_weights = self._evaluate_nodes()
        node_count = len(eta)
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        gradients, hessians = self._family.compute_derivatives(self._y, eta, self._auxiliary)

        def split_finite(values: np.ndarray) -> np.ndarray:
            """Derivatives can overflow at nodes that have no weight."""
            values = self._split_rows(values, node_count)
            if np.isfinite(values.sum()):
                return values
            return np.where(weights[..., None] > 1e-12, values, 0.0)

        # A predictor's derivative by a parameter is a design times one of these multipliers.
        multipliers = np.concatenate([np.ones((*weights.shape, 1)), nodes], axis=-1)
        weighted = (multipliers * weights[..., None]).mT
        terms = [[(0, design, indices)] for design, indices in blocks]
        for predictor, design in enumerate(self._effect_design):
            terms[predictor] += [
                (1 + k, derivatives.first[:, :, k] @ design, derivatives.indices)
                for k in range(self._effect_count)
            ]
        node_scores = np.zeros((*weights.shape, size))
        information = np.zeros((self._cluster_count, size, size))
        for block, gradient in enumerate(map(split_finite, gradients)):
            for k, design, indices in terms[block]:
                sums = gradient @ (design * self._row_counts[:, None]).mT
                node_scores[..., indices] += sums * multipliers[..., k, None] if k else sums
            if block < len(self._effect_design):
                row_moments = weighted[:, 1:] @ gradient * self._row_counts[:, None]
                moments = self._effect_design[block] @ row_moments.mT
                information[:, derivatives.indices[:, None], derivatives.indices] -= np.tensordot(
                    moments, derivatives.second, ((1, 2), (2, 3))
                )
        for (i, j), hessian in hessians.items():
            hessian = split_finite(hessian)
            for (k, left, rows), (m, right, columns) in product(terms[i], terms[j]):
                moment = (weighted[:, k] * multipliers[..., m])[:, None] @ hessian
                part = (left * (moment * self._row_counts[:, None])) @ right.mT
                information[:, rows[:, None], columns] -= part
                if i != j:
                    information[:, columns[:, None], rows] -= part.mT
        scores = np.vecmat(weights, node_scores)
        node_scores -= scores[:, None]
        information -= (node_scores * weights[..., None]).mT @ node_scores
        return ClusterExpansion(scores, information)


@cache
def build_quadrature_rule(dimension: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and log weights of a product rule for a standard normal vector."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    indices = np.array(list(product(range(count), repeat=dimension)))
    return nodes[indices], np.log(weights / weights.sum())[indices].sum(axis=1)
