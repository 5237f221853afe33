"""Encoding of a value that the user gives after a fit, as the fitted table stores it."""

import math
from numbers import Real
from typing import Any

import numpy as np

from bayesimp.data.table import Table, format_number_label
from bayesimp.errors import DataError, format_unknown_name_error


def encode_value(table: Table, name: str, value: Any, observed: bool = False) -> float:
    """A label has to be an observed level. If `observed`, so does a number."""
    levels = table.columns[name].levels
    observed_codes = np.unique(table.get_observed_values(name))
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not levels and not observed:
        if not is_number:
            raise DataError(f"{name!r} holds numbers, so it cannot be {value!r}. Give a number.")
        return float(value)
    codes = {
        levels[int(code)] if levels else format_number_label(code): float(code)
        for code in observed_codes
    }
    label = format_number_label(value) if is_number else str(value)
    if label not in codes:
        raise DataError(
            f"For {name!r}: {format_unknown_name_error('observed level', label, codes)}"
        )
    return codes[label]
