"""A descriptive table as text, in the layout of a paper's Table 1."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.description.table import (
    OVERALL_GROUP,
    Description,
    DescriptionRequest,
    compute_description,
    parse_description_request,
)
from bayesimp.analysis.description.variables import DescribedVariable
from bayesimp.analysis.imputations import get_incomplete_table
from bayesimp.display.document_blocks import Block, TableBlock
from bayesimp.display.plot_style import VariableLabels
from bayesimp.display.text_formatting import (
    choose_number_format,
    format_list,
    format_number,
    format_percent,
)
from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.posterior import PosteriorDraws

_STATISTIC_NAMES = {"mean": "mean (SD)", "median": "median [Q1, Q3]", "levels": "n (%)"}


def build_description_table(
    draws: PosteriorDraws,
    by: Any = None,
    columns: Any = None,
    kind: Any = None,
    labels: Any = None,
    formatted: bool = True,
    m: Any = None,
) -> pd.DataFrame:
    """The result of `Fit.describe`, with its footnotes in `attrs["notes"]`."""
    request = parse_description_request(draws, get_incomplete_table(draws), by, columns, kind)
    names = resolve_labels(request, labels)
    description = compute_description(draws, request, m)
    table = _format_table(description, names) if formatted else description.numbers.copy()
    table.attrs["notes"] = list(_iter_notes(description, names))
    return table


def build_description_blocks(table: pd.DataFrame) -> list[Block]:
    """A formatted table with each variable named in its first row alone, and the footnotes."""
    headings = table.index.get_level_values(0)
    index = [headings.where(~headings.duplicated(), ""), table.index.get_level_values(1)]
    cells = table.set_axis(pd.MultiIndex.from_arrays(index))
    grouping = [f"By {table.columns.name}."] if table.columns.name else []
    return [*grouping, TableBlock(cells), *table.attrs["notes"]]


def resolve_labels(request: DescriptionRequest, labels: Any) -> dict[str, str]:
    """A distinct label for each column. A repeated one is followed by the column's name."""
    if not isinstance(labels, Mapping | None):
        raise ModelError(f"labels must be a dict by column, not {type(labels).__name__}.")
    given = {str(name): str(text) for name, text in (labels or {}).items()}
    known = [*map(str, request.table.frame.columns), *request.table.groups]
    for name in (name for name in given if name not in known):
        raise ModelError(f"In labels: {format_unknown_name_error('column', name, known)}")
    texts = VariableLabels(request.table.frame).labels | given
    names = [*(each.name for each in (*request.variables, *request.by)), *request.table.groups]
    resolved = {name: texts.get(name, name) for name in names}
    counts = Counter(resolved.values())
    return {
        name: text if counts[text] == 1 else f"{text} ({name})" for name, text in resolved.items()
    }


def _format_table(description: Description, labels: Mapping[str, str]) -> pd.DataFrame:
    sizes = description.sizes
    rows = {}
    for group, counts in sizes.iterrows():
        unit = f"clusters of {labels[group]}" if group else "rows" if len(sizes) > 1 else ""
        rows["n", unit] = [f"{count:,.0f}" for count in counts]
    for variable in description.request.variables:
        numbers = description.numbers.xs(variable.name, level="variable")
        heading = f"{labels[variable.name]}, {_STATISTIC_NAMES[variable.kind]}"
        totals = sizes.loc[variable.cluster_group or ""]
        for level, cells in _iter_variable_rows(variable, numbers, totals):
            rows[heading, level] = cells
    by_label = ", ".join(labels[variable.name] for variable in description.request.by)
    index = pd.MultiIndex.from_tuples(list(rows))
    return pd.DataFrame(list(rows.values()), index, sizes.columns.rename(by_label or None))


def _iter_variable_rows(
    variable: DescribedVariable, numbers: pd.DataFrame, totals: pd.Series
) -> Iterator[tuple[str, list[str]]]:
    """`numbers` is indexed by group and level, and `totals` has each group's count of cells."""
    if variable.kind == "levels":
        for level, rows in numbers.groupby(level="level", sort=False):
            yield level, list(map(_format_count, rows["count"], rows["percent"] / 100, strict=True))
    else:
        format_spec = _choose_format(variable, numbers.loc[OVERALL_GROUP].iloc[0])
        yield "", [_format_number(variable, row, format_spec) for _, row in numbers.iterrows()]
    counts = numbers.groupby(level="group", sort=False).first()
    applicable = totals - counts["not_applicable"]
    treatment = "imputed" if variable.is_imputed else "left out"
    further_rows = {
        f"missing ({treatment}), n (%)": (counts["missing"], applicable),
        "censored (imputed), n (%)": (counts["censored"], applicable),
        "not applicable, n (%)": (counts["not_applicable"], totals),
    }
    for label, (count, total) in further_rows.items():
        if count.any():
            yield label, list(map(_format_count, count, count / total, strict=True))


def _format_count(count: float, proportion: float) -> str:
    percent = format_percent(proportion).removesuffix("%")
    percent = percent if "." in percent else f"{percent}.0"
    return "0" if math.isnan(proportion) else f"{count:,.0f} ({percent})"


def _choose_format(variable: DescribedVariable, overall: pd.Series) -> str:
    """Two or three digits of the overall spread. Quartiles of integers get fewer."""
    if variable.kind == "mean":
        return choose_number_format(overall["sd"] / 3, 2)
    spread = overall["q3"] - overall["q1"] or overall["sd"]
    observed = variable.table.get_observed_values(variable.name)
    if not variable.is_measured_with_error and (observed == np.rint(observed)).all():
        return ".0f" if spread >= 10 else ".1f"
    return choose_number_format(spread / 3, 2)


def _format_number(variable: DescribedVariable, row: pd.Series, format_spec: str) -> str:
    texts = {name: format_number(value, f"z{format_spec}") for name, value in row.items()}
    if variable.kind == "median":
        return "{median} [{q1}, {q3}]".format_map(texts) if texts["median"] else ""
    return "{mean} ({sd})".format_map(texts) if texts["sd"] else texts["mean"]


def _iter_notes(description: Description, labels: Mapping[str, str]) -> Iterator[str]:
    request = description.request
    if count := description.imputation_count:
        yield (
            f"Statistics are averages over {count:,} completed data sets, so rounded counts may "
            "not add up."
            if count > 1
            else "Statistics are those of one completed data set."
        )
    if imputed := [labels[variable.name] for variable in request.by if variable.is_imputed]:
        yield f"Rows with no value of {format_list(imputed)} are grouped by its imputed value."
    if description.is_weighted:
        yield (
            "Means, SDs, quartiles and the percentages of levels are weighted to the population. "
            "Counts, and the percentages that are missing, are those of the sample."
        )
    if (survey := request.table.survey) and (zero_count := (survey.weights == 0).sum()):
        yield f"Rows with a weight of 0 ({zero_count:,}) are left out."
    rules = request.table.rules
    follow_ups = [rules[v.name] for v in request.variables if v.name in rules]
    follow_ups = [rule for rule in follow_ups if rule.condition is not None]
    if excluding := [labels[rule.name] for rule in follow_ups if math.isnan(rule.otherwise)]:
        yield f"Described only where applicable: {format_list(excluding, 50)}."
    if including := [labels[rule.name] for rule in follow_ups if not math.isnan(rule.otherwise)]:
        names = format_list(including, 50)
        yield f"Described in all rows, with the implied value where not applicable: {names}."
    if true_values := [labels[v.name] for v in request.variables if v.is_measured_with_error]:
        yield f"True values, corrected for measurement error: {format_list(true_values, 50)}."
    for group in request.table.groups:
        if once := [labels[v.name] for v in request.variables if v.cluster_group == group]:
            yield f"Counted once for each {labels[group]}: {format_list(once, 50)}."
