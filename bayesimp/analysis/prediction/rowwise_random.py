"""Random numbers for the imputation kernels that do not depend on the other rows of a batch."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtri

type Shape = tuple[int, ...]


class RowwiseGenerator:
    """The methods of a NumPy `Generator` that the kernels call, for shapes (..., chains, rows).

    With `row_keys`, each row's numbers are a hash of its key and of `seed`, and so are independent
    between rows. Without, all rows share one Latin hypercube over the chains, whose averages have
    a small error and vary smoothly with the data.
    """

    def __init__(self, seed: Sequence[int], row_keys: np.ndarray | None) -> None:
        self._rng = np.random.default_rng(seed)
        self._row_keys = row_keys

    def _draw_uniform(self, shape: Shape) -> np.ndarray:
        """Values strictly between 0 and 1. Rows that share them are one entry of the last axis."""
        shared_shape = (*shape[:-1], 1)
        if self._row_keys is None:
            strata = self._rng.random(shared_shape).argsort(axis=-2)
            return (strata + 0.5) / shape[-2]
        offsets = self._rng.integers(2**64, size=shared_shape, dtype=np.uint64)
        return ((_mix_bits(offsets + self._row_keys) >> 12) + 0.5) / 2**52

    def random(self, size: Shape) -> np.ndarray:
        return np.broadcast_to(self._draw_uniform(size), size)

    def standard_normal(self, size: Shape) -> np.ndarray:
        return np.broadcast_to(ndtri(self._draw_uniform(size)), size)

    def standard_exponential(self, size: Shape) -> np.ndarray:
        return np.broadcast_to(-np.log(self._draw_uniform(size)), size)

    def integers(self, high: int, size: Shape) -> np.ndarray:
        return np.broadcast_to((high * self._draw_uniform(size)).astype(np.intp), size)


def compute_row_keys(values: np.ndarray) -> np.ndarray:
    """A hash of each row of a matrix, and of the number of equal rows before it.

    Equal rows must not share their draws, which would make them perfectly correlated.
    """
    canonical = np.where(np.isnan(values), np.nan, values + 0.0)  # one NaN, and one zero
    hashes = pd.util.hash_pandas_object(pd.DataFrame(canonical), index=False)
    occurrences = hashes.groupby(hashes).cumcount().to_numpy(np.uint64)
    return _mix_bits(_mix_bits(hashes.to_numpy()) + occurrences)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)
