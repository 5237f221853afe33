"""Sums over rows of a design's products, for many data sets at once.

A design that the data sets share makes each sum one large matrix product, many times faster than
a small product for each data set.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

# Products of pairs of terms are tabulated up to this many numbers.
MAX_TABULATED_PRODUCTS = 2_000_000
# Up to this many pairs of terms, a dot product for each beats a matrix product for each data set.
MAX_VECDOT_PAIRS = 100
# The data sets of a batch are weighted in chunks of this many values, which stay in the cache.
CACHED_VALUES = 32_768


def multiply_coefficients(coefficients: np.ndarray, design: np.ndarray) -> np.ndarray:
    """`coefficients @ design`."""
    if design.ndim > 2:
        return coefficients @ design
    *batch_shape, term_count = coefficients.shape
    return (coefficients.reshape(math.prod(batch_shape), term_count) @ design).reshape(
        *batch_shape, design.shape[-1]
    )


class DesignBlock(NamedTuple):
    """A predictor or auxiliary parameter: its terms (..., terms, rows) and parameter indices."""

    design: np.ndarray
    indices: np.ndarray


class DesignProducts:
    """Assembles the row derivatives of `blocks` into derivatives over `size` parameters."""

    def __init__(self, blocks: Sequence[DesignBlock], row_counts: np.ndarray, size: int) -> None:
        self.blocks = blocks
        self.row_counts = row_counts
        self.size = size
        self._unweighted_grams: dict[tuple[int, int], np.ndarray] = {}
        # Blocks with one parameter and a design of ones, as for an auxiliary parameter.
        self._is_scalar = [
            design.shape[:-1] == (1,) and bool((design == 1).all()) for design, _ in blocks
        ]

    def assemble_gradient(self, gradients: Sequence[np.ndarray]) -> np.ndarray:
        total = np.zeros((*gradients[0].shape[:-1], self.size))
        for (design, indices), gradient in zip(self.blocks, gradients, strict=True):
            if design.ndim > 2:
                total[..., indices] += np.matvec(design, gradient * self.row_counts)
            else:
                total[..., indices] += gradient @ (design * self.row_counts).T
        return total

    def assemble_matrix(
        self, entries: Mapping[tuple[int, int], np.ndarray], scale: np.ndarray | float = 1.0
    ) -> np.ndarray:
        """The symmetric matrix from entries (i, j) with i <= j, each row weighted by `scale`."""
        batch_shape = np.broadcast_shapes(*{weights.shape[:-1] for weights in entries.values()})
        total = np.zeros((*batch_shape, self.size, self.size))
        row_weights = self.row_counts * scale
        is_single = not batch_shape and row_weights.ndim == 1
        for (i, j), weights in entries.items():
            (left, rows) = self.blocks[i]
            (right, columns) = self.blocks[j]
            if not (len(rows) and len(columns)):
                continue
            if self._is_scalar[j] and is_single and weights.shape == row_weights.shape:
                # Basic indexing and one product take a fraction of the general path's time.
                index = rows[0] if self._is_scalar[i] else rows
                sums = (
                    weights @ row_weights if self._is_scalar[i] else left @ (weights * row_weights)
                )
                total[index, columns[0]] += sums
                if i != j:
                    total[columns[0], index] += sums
                continue
            if weights.shape[-1] == 1 and np.ndim(scale) == 0:
                if (i, j) not in self._unweighted_grams:
                    gram = _compute_weighted_gram(left, right, self.row_counts)
                    self._unweighted_grams[i, j] = gram
                block = scale * weights[..., None] * self._unweighted_grams[i, j]
            else:
                block = _compute_gram(left, right, weights, row_weights)
            total[..., rows[:, None], columns] += block
            if i != j:
                total[..., columns[:, None], rows] += block.mT
        return total

    def compute_leverage(self) -> np.ndarray:
        """Of each row in least squares on the first predictor, in the first data set."""
        design = self.blocks[0].design
        design = design[(0,) * (design.ndim - 2)] * np.sqrt(self.row_counts)
        return (np.linalg.qr(design.T)[0] ** 2).sum(axis=1) / self.row_counts


def _compute_gram(
    left: np.ndarray, right: np.ndarray, weights: np.ndarray, row_counts: np.ndarray
) -> np.ndarray:
    """`weights` may have an axis of data sets, and 1 for the rows."""
    if weights.shape[-1] == 1:
        return weights[..., None] * _compute_weighted_gram(left, right, row_counts)
    if (
        max(left.ndim, right.ndim) > 2
        or weights.ndim == 1
        or len(left) * right.size > MAX_TABULATED_PRODUCTS
    ):
        return _compute_weighted_gram(left, right, weights * row_counts)
    pairs = (left[:, None] * row_counts * right).reshape(len(left) * len(right), right.shape[-1])
    return (weights @ pairs.T).reshape(*weights.shape[:-1], len(left), len(right))


def _compute_weighted_gram(left: np.ndarray, right: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if left.shape[-2] > right.shape[-2]:
        return _compute_weighted_gram(right, left, weights).mT
    chunk_size = max(CACHED_VALUES // max(math.prod(left.shape[-2:]), 1), 1)
    if left.ndim == right.ndim == 3 and len(left) == len(right) > chunk_size and left.shape[1] > 3:
        weights = np.broadcast_to(weights, (len(left), left.shape[-1]))[:, None]
        chunks = (slice(start, start + chunk_size) for start in range(0, len(left), chunk_size))
        return np.concatenate([left[each] * weights[each] @ right[each].mT for each in chunks])
    left = left * weights[..., None, :]
    if left.shape[-2] * right.shape[-2] <= MAX_VECDOT_PAIRS:
        return np.vecdot(left[..., None, :], right[..., None, :, :])
    return left @ right.mT
