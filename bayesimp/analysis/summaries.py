"""Tables of posterior summaries."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.errors import ModelError
from bayesimp.inference.diagnostics import ess_bulk, ess_tail, r_hat
from bayesimp.planning.user_priors import find_row_index


def check_level(level: float) -> None:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise ModelError(f"level is a probability, such as 0.95; got {level!r}.")


def compute_estimates(draws: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """The mean, SD and central interval of each row. A constant keeps its exact value."""
    check_level(level)
    lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=1)
    offsets = draws - draws[:, :1]
    mean = draws[:, 0] + offsets.mean(axis=1)
    sd = offsets.std(axis=1, ddof=1)
    return {"mean": mean, "sd": sd, "lower": lower, "upper": upper}


def summarize_draws(names: Sequence[Any], draws: np.ndarray, level: float = 0.95) -> pd.DataFrame:
    """One row for each quantity in `draws`, shaped (quantities, chains, draws)."""
    if not len(names):
        return summarize_draws([""], np.ones((1, 1, 10)), level).iloc[:0]
    columns = {
        **compute_estimates(draws.reshape(len(draws), -1), level),
        "ess_bulk": ess_bulk(draws),
        "ess_tail": ess_tail(draws),
        "r_hat": np.where(np.ptp(draws, axis=(1, 2)) > 0, r_hat(draws), 1.0),
    }
    return pd.DataFrame(columns, index=pd.Index(names, tupleize_cols=False))


def parse_contrast_weights(weights: Any, names: Sequence[str]) -> tuple[str, dict[str, float]]:
    """The name of a contrast, and its weights by the canonical row names."""
    weights = weights.to_dict() if isinstance(weights, pd.Series) else weights
    is_valid = isinstance(weights, Mapping) and all(
        isinstance(weight, Real) and math.isfinite(weight) for weight in weights.values()
    )
    if not is_valid or not any(weights.values()):
        raise ModelError(
            "A contrast is a dict of summary rows and their weights, such as {'age': 10}, "
            "with at least one weight that is not zero."
        )
    weights_by_row: dict[str, float] = {}
    for key, weight in weights.items():
        name = names[find_row_index(key, names)]
        weights_by_row[name] = weights_by_row.get(name, 0.0) + float(weight)
    parts = [
        ("- " if weight < 0 else "+ ") + f"{abs(weight):g}*".removeprefix("1*") + name
        for name, weight in weights_by_row.items()
    ]
    return " ".join(parts).removeprefix("+ "), weights_by_row
