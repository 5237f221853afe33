"""xarray variables whose values are computed when they are first read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from bayesimp.memory_check import require_memory
from bayesimp.progress.display import show_progress


class LazyArrays:
    """Calls `compute_arrays` once, when one of the arrays that it returns is first read."""

    def __init__(self, compute_arrays: Callable[[], Mapping[str, np.ndarray]]) -> None:
        self._compute_arrays = compute_arrays
        self._arrays: Mapping[str, np.ndarray] | None = None
        self._cell_count = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The arrays are read-only. `arviz.compare` copies its input, and must share the cache."""
        return self

    def create_variable(
        self,
        key: str,
        dimensions: Sequence[str],
        shape: tuple[int, ...],
        dtype: Any = float,
        attrs: Mapping[str, Any] | None = None,
    ) -> xr.Variable:
        """A variable for the array under `key`, which must have this `shape`."""
        self._cell_count += int(np.prod(shape))
        array = _LazyArray(self, key, shape, np.dtype(dtype))
        lazy: Any = indexing.LazilyIndexedArray(array)
        return xr.Variable(dimensions, indexing.CopyOnWriteArray(lazy), attrs)

    def get_array(self, key: str) -> np.ndarray:
        if self._arrays is None:
            require_memory(
                2 * self._cell_count,
                f"A group of {self._cell_count:,} values in fit.idata",
                "Fit with fewer draws or rows.",
            )
            with show_progress("Computing a group of fit.idata"):
                self._arrays = self._compute_arrays()
        array = self._arrays[key].view()
        array.flags.writeable = False
        return array


class _LazyArray(BackendArray):
    def __init__(
        self, source: LazyArrays, key: str, shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self._source = source
        self._key = key
        self.shape = shape
        self.dtype = dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.BASIC, self._read_values
        )

    def _read_values(self, key: tuple[Any, ...]) -> np.ndarray:
        return np.asarray(self._source.get_array(self._key)[key], self.dtype)
