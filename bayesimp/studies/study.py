"""`Study`: the result of `evaluate`."""

# Keeps inspect.signature() working with names that are imported only under TYPE_CHECKING.
from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesimp.display.study_results import describe_study, plot_study
from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.progress.display import add_method_progress
from bayesimp.spec.value_types import to_string_list
from bayesimp.studies.performance_measures import MEASURES, compute_performance
from bayesimp.studies.replication import ESTIMATE_COLUMNS, MethodResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@add_method_progress
class Study:
    """The performance of each method over the replications in which it gave a result.

    `evaluate` returns it.

    Attributes
    ----------
    table : pandas.DataFrame
        By method and row: the truth; bias, coverage, width, variance_ratio and rmse, each with its
        Monte Carlo error under the suffix `_se`; and the number of `fits`, how many of those were
        `unconverged`, and how many more `failed`.
    estimates : pandas.DataFrame
        The mean, sd, lower, upper and converged of each replication, method and row.
    failures : pandas.DataFrame
        The replication, method and error of each failed fit.
    problems : list of str
        A sentence for each method that failed or did not converge.
    replications : int
        The number of data sets.
    seed : int
        The seed of the study.
    level : float
        The probability of the intervals.

    Examples
    --------
    >>> import bayesimp as bi
    >>> import numpy as np
    >>> import pandas as pd
    >>> def generate(seed):
    ...     x, noise = np.random.default_rng(seed).normal(size=(2, 100))
    ...     return bi.ampute(pd.DataFrame({"x": x, "y": 2 * x + noise}), "x", seed=seed)
    >>> methods = {"complete cases": bi.baselines.complete_cases("y ~ x")}
    >>> study = bi.evaluate(generate, methods, {"x": 2}, replications=5)
    >>> study.table["fits"].tolist(), study.problems
    ([5], [])
    """

    def __init__(
        self,
        replication_results: Sequence[MethodResults],
        methods: Sequence[str],
        truth: Mapping[str, float],
        seed: int,
        level: float,
    ) -> None:
        self.replications = len(replication_results)
        self.seed = seed
        self.level = level
        self.problems: list[str] = []
        runs = [
            (position, name, results[name])
            for position, results in enumerate(replication_results)
            for name in methods
        ]
        self.failures = pd.DataFrame(
            [(position, name, run["error"]) for position, name, run in runs if "error" in run],
            columns=["replication", "method", "error"],
        )
        self.estimates = pd.DataFrame(
            [
                (position, name, row, *values, run["converged"])
                for position, name, run in runs
                if "error" not in run
                for row, values in zip(truth, run["estimates"], strict=True)
            ],
            columns=["replication", "method", "row", *ESTIMATE_COLUMNS, "converged"],
        )
        table_rows = []
        for name in methods:
            fits = [
                results[name] for results in replication_results if "error" not in results[name]
            ]
            values = np.reshape(
                [fit["estimates"] for fit in fits], (-1, len(truth), len(ESTIMATE_COLUMNS))
            )
            counts = {
                "fits": len(fits),
                "unconverged": sum(not fit["converged"] for fit in fits),
                "failed": len(replication_results) - len(fits),
            }
            for position, true_value in enumerate(truth.values()):
                table_rows.append(
                    {
                        "truth": true_value,
                        **compute_performance(values[:, position], true_value),
                        **counts,
                    }
                )
            self._record_problems(name, counts)
        index = pd.MultiIndex.from_product([methods, list(truth)], names=["method", "row"])
        self.table = pd.DataFrame(table_rows, index)

    def _record_problems(self, name: str, counts: Mapping[str, int]) -> None:
        if counts["failed"]:
            most_frequent_error = self.failures.loc[
                self.failures["method"] == name, "error"
            ].mode()[0]
            self.problems.append(
                f"{name!r} failed in {counts['failed']} of {self.replications} replications, "
                f"which its figures leave out. Most often: {most_frequent_error}"
            )
        if counts["unconverged"]:
            self.problems.append(
                f"{name!r} did not converge in {counts['unconverged']} of {self.replications} "
                "replications, which its figures include."
            )

    def _format_summary(self, html: bool) -> str:
        heading = f"{self.replications:,} replications, seed {self.seed}"
        return describe_study(heading, self.table, MEASURES, self.level, self.problems, html)

    def __repr__(self) -> str:
        return self._format_summary(html=False)

    def _repr_html_(self) -> str:
        return self._format_summary(html=True)

    def plot(self, measures: str | Sequence[str] = MEASURES) -> Figure:
        """Plot each method's performance, with bars of two Monte Carlo errors.

        Parameters
        ----------
        measures : str or list of str, optional
            Any of "bias", "coverage", "width", "variance_ratio" and "rmse". By default, all.

        Returns
        -------
        matplotlib.figure.Figure
            A panel for each row and measure.

        Examples
        --------
        >>> import bayesimp as bi
        >>> import numpy as np
        >>> import pandas as pd
        >>> def generate(seed):
        ...     x, noise = np.random.default_rng(seed).normal(size=(2, 100))
        ...     return bi.ampute(pd.DataFrame({"x": x, "y": 2 * x + noise}), "x", seed=seed)
        >>> methods = {"complete cases": bi.baselines.complete_cases("y ~ x")}
        >>> study = bi.evaluate(generate, methods, {"x": 2}, replications=5)
        >>> figure = study.plot(["bias", "coverage"])
        """
        selected = to_string_list("measures", measures) or list(MEASURES)
        for name in (name for name in selected if name not in MEASURES):
            raise ModelError(format_unknown_name_error("measure", name, MEASURES))
        return plot_study(self.table, selected, self.level)
