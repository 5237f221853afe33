"""`explore`: descriptive statistics of the missing values of a table."""

# Keeps inspect.signature() working with names that are imported only under TYPE_CHECKING.
from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesimp.analysis.exploration.associations import build_comparison_table, build_predictor_table
from bayesimp.analysis.exploration.mcar_test import McarTestResult, run_little_test
from bayesimp.analysis.exploration.missing_patterns import (
    build_column_table,
    build_flux_table,
    build_pattern_table,
)
from bayesimp.analysis.exploration.skip_suggestions import SKIP_TABLE_COLUMNS, build_skip_table
from bayesimp.analysis.exploration.variables import (
    Variable,
    Variables,
    build_variable,
    filter_usable,
)
from bayesimp.data.frames import get_column_names, to_pandas_frame
from bayesimp.display import exploration_tables
from bayesimp.display.document_blocks import Block, make_heading, render_html, render_text
from bayesimp.display.exploration_plots import plot_comparison, plot_flux, plot_patterns
from bayesimp.display.plot_style import VariableLabels
from bayesimp.display.text_formatting import format_count, format_list, format_percent
from bayesimp.errors import DataError, ModelError, format_unknown_name_error
from bayesimp.progress.display import add_method_progress, add_progress

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_COLUMNS = 2_000


@add_progress
def explore(
    data: pd.DataFrame,
    formula: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    min_correlation: float = 0.1,
    min_usable: float = 0.25,
) -> Exploration:
    """Describe the missing values of a table, or of the columns of an analysis.

    Parameters
    ----------
    data : DataFrame
        A pandas or Polars table of at most 2,000 columns. It is never modified.
    formula : str or list of str, optional
        The analysis, whose columns are described. The others are candidate auxiliary variables.
    columns : str or list of str, optional
        The columns to describe, beside those of `formula`. With neither, all columns.
    min_correlation : float, default 0.1
        A candidate's absolute correlation with a column, or with its missingness, must exceed this.
        From 0 to 1.
    min_usable : float, default 0.25
        A candidate must be observed in at least this proportion of the rows in which the column is
        missing. From 0 to 1.

    Returns
    -------
    Exploration
        The tables, tests and plots. Printing it shows an overview.

    Raises
    ------
    DataError
        If `columns` names an unknown column.

    Examples
    --------
    >>> import bayesimp as bi
    >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
    >>> exploration.suggested[0]
    'Temp'
    """
    if isinstance(data, str):
        raise ModelError("The data come first and the formula second: explore(data, 'y ~ x').")
    names = get_column_names(data := to_pandas_frame(data))
    if len(names) > MAX_COLUMNS:
        raise DataError(
            f"The table has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. Pass fewer."
        )
    for name, value in {"min_correlation": min_correlation, "min_usable": min_usable}.items():
        if not (isinstance(value, Real) and 0 <= value <= 1):
            raise ModelError(f"{name} must be a number from 0 to 1, not {value!r}.")
    analysed_names, special_kinds = _resolve_analysis_columns(names, formula, columns)
    variables = {
        name: Variable(special_kinds[name], np.asarray(series.isna()))
        if name in special_kinds
        else build_variable(name, series, name in analysed_names)
        for name, (_, series) in zip(names, data.items(), strict=True)
    }
    return Exploration(
        variables,
        analysed_names,
        VariableLabels(data),
        min_correlation,
        min_usable,
        data.copy(deep=False),
    )


def _resolve_analysis_columns(
    names: Sequence[str], formula: str | Sequence[str] | None, columns: str | Sequence[str] | None
) -> tuple[list[str], dict[str, str]]:
    """The columns of the analysis, and the kind of each column that it reads as no variable."""
    if formula is None and columns is None:
        return [], {}
    from bayesimp.formula.parser import parse_formula
    from bayesimp.spec.value_types import to_string_list

    analysed_names = to_string_list("columns", columns)
    special_kinds = dict[str, str]()
    for name in (name for name in analysed_names if name not in names):
        raise DataError(format_unknown_name_error("column", name, names))
    for parsed in (parse_formula(text, names) for text in to_string_list("formula", formula)):
        analysed_names = [*analysed_names, *parsed.columns]
        special_kinds |= {name: "group" for ids in parsed.groups.values() for name in ids}
        if parsed.survival and parsed.survival.kind == "interval":
            # A missing value in these columns is an open end of the interval.
            special_kinds |= dict.fromkeys(parsed.survival.columns, "interval end")
        elif parsed.survival:
            analysed_names += parsed.survival.columns
    if not (analysed_names := [name for name in names if name in analysed_names]):
        raise ModelError("No column is named. Leave formula and columns out to explore them all.")
    return analysed_names, special_kinds


@add_method_progress
class Exploration:
    """The missing values of a table, as `explore` returns them.

    Each part is computed when it is first read.

    Examples
    --------
    >>> import bayesimp as bi
    >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
    >>> print(exploration)
    153 rows and 3 columns of the analysis, with 44 missing cells ...
    """

    def __init__(
        self,
        variables: Variables,
        analysed: Sequence[str],
        variable_labels: VariableLabels,
        min_correlation: float = 0.1,
        min_usable: float = 0.25,
        frame: pd.DataFrame | None = None,
    ) -> None:
        self._variables = variables
        self._frame = frame
        self._variable_labels = variable_labels
        self._is_whole_table = not analysed
        self._described_variables = {name: variables[name] for name in analysed or variables}
        self._thresholds = min_correlation, min_usable

    @cached_property
    def columns(self) -> pd.DataFrame:
        """The type and the number of missing values of every column.

        Returns
        -------
        pandas.DataFrame
            By column, its `kind`, the `missing` count, their `share` of the rows, and a `note` if
            the column is unreadable or suspect.

        Examples
        --------
        >>> import bayesimp as bi
        >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
        >>> exploration.columns.loc["Ozone", "missing"].item()
        37
        """
        return build_column_table(self._variables)

    @cached_property
    def patterns(self) -> pd.DataFrame:
        """The patterns of missingness, commonest first.

        Returns
        -------
        pandas.DataFrame
            By pattern, its number of `rows` and of missing columns (`gaps`). Then each column, with
            1 for observed and 0 for missing.

        Examples
        --------
        >>> import bayesimp as bi
        >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
        >>> exploration.patterns["rows"].tolist()
        [111, 35, 5, 2]
        """
        return build_pattern_table(self._described_variables)

    @cached_property
    def flux(self) -> pd.DataFrame:
        """Van Buuren's influx and outflux of each column.

        Returns
        -------
        pandas.DataFrame
            By column, the proportion `observed`, `influx`, `outflux`, and the proportion of its
            observed values that lie `in_incomplete_rows`.

        Examples
        --------
        >>> import bayesimp as bi
        >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
        >>> exploration.flux["influx"].idxmax()
        'Ozone'
        """
        return build_flux_table(self._described_variables)

    @cached_property
    def complete(self) -> np.ndarray:
        """Whether each row is complete in the analysis's columns, or else in all usable ones.

        Returns
        -------
        numpy.ndarray
            A boolean mask of the rows.

        Examples
        --------
        >>> import bayesimp as bi
        >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
        >>> exploration.complete.sum().item()
        111
        """
        variables = (
            filter_usable(self._described_variables)
            if self._is_whole_table
            else self._described_variables
        )
        row_count = len(next(iter(self._variables.values())).missing_mask)
        return ~np.logical_or.reduce(
            [np.zeros(row_count, bool), *(v.missing_mask for v in variables.values())]
        )

    @cached_property
    def comparison(self) -> pd.DataFrame:
        """The complete rows compared with the incomplete rows.

        Returns
        -------
        pandas.DataFrame
            By numeric column or level, the mean or proportion in each set of rows, and their
            difference in pooled SDs.

        Examples
        --------
        >>> import bayesimp as bi
        >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
        >>> list(exploration.comparison.index)
        ['Ozone', 'Solar.R', 'Wind', 'Temp', 'Month', 'Day']
        """
        return build_comparison_table(filter_usable(self._variables), self.complete)

    @cached_property
    def mcar(self) -> McarTestResult:
        """The result of Little's test that values are missing completely at random.

        Returns
        -------
        McarTestResult
            The attributes statistic, df, p_value, patterns, rows and notes. If the test does not
            apply, its figures are NaN and `notes` says why.

        Examples
        --------
        >>> import bayesimp as bi
        >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
        >>> exploration.mcar.patterns
        4
        """
        if groups := [
            name for name, variable in self._variables.items() if variable.kind == "group"
        ]:
            return McarTestResult(
                notes=(f"It needs independent rows, and these share a {groups[0]}.",)
            )
        return run_little_test(filter_usable(self._described_variables))

    @cached_property
    def auxiliary(self) -> pd.DataFrame:
        """The columns that could help to impute each incomplete column, best first.

        Given an analysis, only the columns outside it are candidates.

        Returns
        -------
        pandas.DataFrame
            By column and candidate, the candidate's absolute correlations `with_values` and
            `with_missingness`, and the proportion of missing values beside which it is observed
            (`usable`).

        Examples
        --------
        >>> import bayesimp as bi
        >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
        >>> exploration.auxiliary.index[0]
        ('Ozone', 'Temp')
        """
        usable_variables = filter_usable(self._variables)
        (min_correlation, min_usable) = self._thresholds
        targets = [
            name
            for name, variable in filter_usable(self._described_variables).items()
            if variable.missing_mask.any()
        ]
        candidates = [
            name
            for name in usable_variables
            if self._is_whole_table or name not in self._described_variables
        ]
        table = build_predictor_table(usable_variables, targets, candidates)
        table = table[
            (table.iloc[:, :2].max(axis=1) > min_correlation) & (table["usable"] >= min_usable)
        ]
        target_positions = pd.Index(targets).get_indexer(table.index.get_level_values(0))
        return table.iloc[np.lexsort((-table["with_values"], target_positions))]

    @property
    def suggested(self) -> list[str]:
        """The candidates in `auxiliary`, best first.

        Returns
        -------
        list of str
            Column names, as ``Model(auxiliary=...)`` takes them.

        Examples
        --------
        >>> import bayesimp as bi
        >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
        >>> exploration.suggested[0]
        'Temp'
        """
        ranked = self.auxiliary["with_values"].sort_values(ascending=False, kind="stable")
        return list(ranked.index.unique("candidate"))

    @cached_property
    def skip_patterns(self) -> pd.DataFrame:
        """The columns that are empty or constant at some values of a filter, beyond chance.

        Returns
        -------
        pandas.DataFrame
            By column, the `evidence`, the `applicable` argument of `Model` that declares the
            pattern, and a `verdict`: "skip" for a skipped question, "planned" for planned
            missingness, or "unclear".

        Examples
        --------
        >>> import bayesimp as bi
        >>> data = bi.datasets.airquality()
        >>> data["Wind"] = data["Wind"].where(data["Month"] > 5)
        >>> print(bi.explore(data).skip_patterns.loc["Wind", "applicable"])
        applicable={'Wind': bi.Applicable(when={'Month': [6, 7, 8, 9]})}
        """
        if self._frame is None:
            return pd.DataFrame(columns=SKIP_TABLE_COLUMNS)
        return build_skip_table(self._frame, list(self._described_variables))

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return every table by name.

        Returns
        -------
        dict of pandas.DataFrame
            The tables of the attributes of the same names. That of `mcar` has one row, and
            `skip_patterns` is included if there are any.

        Examples
        --------
        >>> import bayesimp as bi
        >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
        >>> list(exploration.tables())
        ['columns', 'patterns', 'flux', 'comparison', 'mcar', 'auxiliary']
        """
        test = {**vars(self.mcar), "notes": " ".join(self.mcar.notes)}
        return {
            "columns": self.columns,
            "patterns": self.patterns,
            "flux": self.flux,
            "comparison": self.comparison,
            "mcar": pd.DataFrame(test, pd.Index(["Little"], name="test")),
            "auxiliary": self.auxiliary,
            **({"skip_patterns": self.skip_patterns} if len(self.skip_patterns) else {}),
        }

    def plot(self, kind: str = "patterns", ax: Axes | None = None) -> Axes:
        """Plot one of the tables.

        Parameters
        ----------
        kind : {"patterns", "flux", "comparison"}, default "patterns"
            The table to plot.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that hold the plot.

        Examples
        --------
        >>> import bayesimp as bi
        >>> exploration = bi.explore(bi.datasets.airquality(), "Ozone ~ Solar.R + Wind")
        >>> ax = exploration.plot("flux")
        """
        kinds = {"patterns": plot_patterns, "flux": plot_flux, "comparison": plot_comparison}
        if str(kind) not in kinds:
            raise ModelError(format_unknown_name_error("kind of plot", kind, kinds))
        return kinds[kind](getattr(self, kind), self._variable_labels, ax)

    def _build_overview_blocks(self) -> Iterator[Block]:
        counts = self.patterns.iloc[:, 0]
        missing_counts = self.patterns.iloc[:, 1]
        row_count = counts.sum()
        column_count = len(self._described_variables)
        missing = counts @ missing_counts
        complete_count = counts[missing_counts == 0].sum()
        usable_complete_count = self.complete.sum()
        yield (
            f"{format_count(row_count, 'row')} and {format_count(column_count, 'column')}"
            f"{'' if self._is_whole_table else ' of the analysis'}, with "
            f"{format_count(missing, 'missing cell')} "
            f"({format_percent(missing / (row_count * column_count))}). "
            f"Complete rows: {complete_count:,} ({format_percent(complete_count / row_count)})."
        )
        unusable_variables = {n: v for n, v in self._variables.items() if v.values is None}
        if unusable_variables:
            kinds = format_list(
                f"{name} ({variable.kind})" for name, variable in unusable_variables.items()
            )
            remark = (
                f" Complete rows without them: {usable_complete_count:,}."
                if usable_complete_count != complete_count
                else ""
            )
            yield f"Not compared, tested or suggested: {kinds}.{remark}"
        yield from [variable.note for variable in self._variables.values() if variable.note][:5]

    def _build_blocks(self) -> list[Block]:
        blocks = [*self._build_overview_blocks(), make_heading("Columns")]
        blocks += exploration_tables.build_column_blocks(self.columns, self.flux)
        blocks += exploration_tables.build_skip_blocks(self.skip_patterns)
        if not self.patterns.iloc[:, 1].any():
            return blocks
        blocks += [
            make_heading("Patterns"),
            *exploration_tables.build_pattern_blocks(self.patterns),
        ]
        blocks += [make_heading("Complete against incomplete rows")]
        blocks += exploration_tables.build_comparison_blocks(self.comparison)
        blocks += exploration_tables.build_mcar_blocks(self.mcar)
        blocks.append(
            make_heading(
                "Predictors of missing values" if self._is_whole_table else "Auxiliary variables"
            )
        )
        if self.auxiliary.empty:
            return [*blocks, "No other column is correlated enough with the incomplete ones."]
        blocks += [] if self._is_whole_table else [f"Suggested: {format_list(self.suggested, 25)}."]
        return blocks + exploration_tables.build_auxiliary_blocks(self.auxiliary)

    def __repr__(self) -> str:
        return render_text(self._build_blocks())

    def _repr_html_(self) -> str:
        return render_html(self._build_blocks())
