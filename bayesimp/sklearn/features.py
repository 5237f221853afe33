"""Conversion between the columns of a frame and the numbers that a `TableImputer` reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.prediction.column_encoding import MISSING_CODE, match_levels
from bayesimp.data.columns import normalize_storage


@dataclass(frozen=True, eq=False)
class Feature:
    """The column at `index`, with its `dtype` in the fit. `levels` is empty for numbers."""

    name: str
    index: int
    levels: list[Any]
    dtype: Any

    def encode_values(self, series: pd.Series) -> np.ndarray:
        """Floats, with NaN where a value is missing. Every unseen level is `len(levels)`."""
        if self.levels:
            codes, _ = match_levels(series, self.levels)
            return np.where(codes == MISSING_CODE, np.nan, np.minimum(codes, len(self.levels)))
        try:
            values = pd.to_numeric(normalize_storage(series)).to_numpy(float, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f"Column {self.name!r} held numbers in fit: {error}.") from None
        if np.isinf(values).any():
            raise ValueError(f"Column {self.name!r} contains infinity. Correct it, or make it NaN.")
        return values

    def fill_series(self, series: pd.Series, completed: np.ndarray) -> pd.Series:
        """`series` with the encoded values `completed`. An unseen level stays as it is."""
        series = normalize_storage(series)
        if not self.levels:
            is_integral = series.dtype.kind in "iu" and not (completed % 1).any()
            keeps_dtype = is_integral or series.dtype.kind == "f"
            filled = pd.Series(completed, series.index)
            try:
                return filled.astype(series.dtype) if keeps_dtype else filled
            except TypeError, ValueError:  # a value beyond the range of an integer type
                return filled
        cells = series.to_numpy(object, copy=True)
        is_known = completed < len(self.levels)
        cells[is_known] = np.array(self.levels, object)[completed[is_known].astype(np.intp)]
        dtype = self.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            unseen = pd.unique(cells[~is_known]).tolist()
            dtype = pd.CategoricalDtype([*self.levels, *unseen], dtype.ordered) if unseen else dtype
        elif not is_known.all() and not isinstance(dtype, pd.StringDtype):
            dtype = object
        return pd.Series(cells, series.index, dtype=dtype)
