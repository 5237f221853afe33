"""One replication of a study: generate, ampute, and fit every method."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.frames import to_pandas_frame
from bayesimp.errors import DataError, ModelError, format_unknown_name_error
from bayesimp.numerics.threads import limit_blas_threads
from bayesimp.progress.tracking import suppress_progress
from bayesimp.studies.baselines import Baseline

ESTIMATE_COLUMNS = ["mean", "sd", "lower", "upper"]

# By method: {"estimates": ESTIMATE_COLUMNS by row, "converged": bool}, or {"error": message}.
type MethodResults = dict[str, dict[str, Any]]


class Experiment:
    """The state that a worker needs. A replication's result depends only on its index."""

    def __init__(
        self,
        generate: Callable[..., pd.DataFrame],
        ampute: Callable[..., pd.DataFrame] | None,
        methods: Mapping[str, Callable[..., Any]],
        row_names: Sequence[str],
        seed: int,
        level: float,
    ) -> None:
        self.generate = generate
        self.ampute = ampute
        self.methods = dict(methods)
        self.row_names = list(row_names)
        self.seed = seed
        self.level = level

    def compute_fingerprint(self) -> dict[str, Any]:
        """The values that identify this study. A hash of the first data set represents the
        generator.
        """
        with limit_blas_threads():
            *frames, _ = self._generate_data(0)
        text = "".join(frame.to_csv(float_format="%.6g", lineterminator="\n") for frame in frames)
        return {
            "seed": self.seed,
            "methods": sorted(self.methods),
            "rows": self.row_names,
            "level": self.level,
            "data": hashlib.sha256(text.encode()).hexdigest()[:16],
        }

    def run_replication(self, index: int) -> MethodResults:
        with suppress_progress(), limit_blas_threads():
            full, incomplete, seed = self._generate_data(index)
            return {
                name: self._run_method(method, full, incomplete, seed)
                for name, method in self.methods.items()
            }

    def _generate_data(self, index: int) -> tuple[pd.DataFrame, pd.DataFrame, int]:
        """The data before and after amputation, and the seed for the methods."""
        sequence = np.random.SeedSequence(self.seed, spawn_key=(index,))
        data_seed, amputation_seed, method_seed = sequence.generate_state(3).tolist()
        full = _validate_frame("generate", self.generate(seed=data_seed))
        if self.ampute is None:
            return full, full, method_seed
        return (
            full,
            _validate_frame("ampute", self.ampute(full.copy(), seed=amputation_seed)),
            method_seed,
        )

    def _run_method(
        self, method: Callable[..., Any], full: pd.DataFrame, incomplete: pd.DataFrame, seed: int
    ) -> dict[str, Any]:
        try:
            if isinstance(method, Baseline):
                result = method(full if method.uses_full_data else incomplete, seed, self.level)
            else:
                result = method(incomplete.copy(), seed=seed)
            return self._extract_estimates(result)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}

    def _extract_estimates(self, result: Any) -> dict[str, Any]:
        converged = True
        if not isinstance(result, pd.DataFrame):
            from bayesimp.fit import BaseFit

            if isinstance(result, BaseFit):
                result, converged = result.summary(self.level), result.converged
        if not (isinstance(result, pd.DataFrame) and set(ESTIMATE_COLUMNS) <= set(result.columns)):
            raise ModelError(
                "A method must return a fit, or a DataFrame with the columns mean, sd, lower and "
                f"upper; this {type(result).__name__} is neither."
            )
        names = [str(name) for name in result.index]
        for row in self.row_names:
            if row not in names:
                raise ModelError(
                    f"In the method's result: {format_unknown_name_error('row', row, names)}"
                )
            if names.count(row) > 1:
                raise ModelError(f"The method's result has several rows {row!r}. Return one.")
        estimates = (
            result[ESTIMATE_COLUMNS]
            .iloc[[names.index(row) for row in self.row_names]]
            .to_numpy(float)
        )
        for row, (mean, sd, lower, upper) in zip(self.row_names, estimates, strict=True):
            if not (np.isfinite([mean, sd, lower, upper]).all() and sd >= 0 and lower <= upper):
                raise ModelError(f"The estimate of {row!r} is not finite, or has lower > upper.")
        return {"estimates": estimates.tolist(), "converged": converged}


def _validate_frame(source: str, value: Any) -> pd.DataFrame:
    value = to_pandas_frame(value)
    if not isinstance(value, pd.DataFrame):
        raise DataError(f"{source} must return a pandas DataFrame, not {type(value).__name__}.")
    return value
