"""The tables of an exploration, rounded and truncated for display."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from bayesimp.analysis.exploration.mcar_test import McarTestResult
from bayesimp.display.document_blocks import Block, TableBlock, make_heading
from bayesimp.display.text_formatting import (
    format_count,
    format_list,
    format_number,
    format_p_value,
    format_percent,
)

MAX_TABLE_ROWS = 40
MAX_PATTERNS = 12
MAX_SKIP_PATTERNS = 10
_SKIP_VERDICTS = {
    "skip": "That looks like a skipped question.",
    "planned": "That looks like planned missingness, which is imputed. If it is a skip:",
    "unclear": "If the question does not apply there:",
}


def _truncate_table(
    table: pd.DataFrame, size: pd.Series, criterion: str
) -> tuple[pd.DataFrame, list[str]]:
    """The rows of greatest `size` in their original order, and a sentence if any are left out."""
    if len(table) <= MAX_TABLE_ROWS:
        return table, []
    largest = np.sort(np.argsort(-size.fillna(-1).to_numpy(), kind="stable")[:MAX_TABLE_ROWS])
    return table.iloc[largest], [
        f"These are the {MAX_TABLE_ROWS} of {len(table):,} with the {criterion}."
    ]


def build_column_blocks(columns: pd.DataFrame, flux: pd.DataFrame) -> list[Block]:
    table, remark = _truncate_table(
        columns.loc[flux.index], 1 - flux["observed"], "most missing values"
    )
    cells = {
        "kind": table["kind"],
        "missing": table["missing"].map("{:,}".format),
        "share": table["share"].map(format_percent),
        **{name: flux.loc[table.index, name].map(format_number) for name in ("influx", "outflux")},
    }
    return [
        TableBlock(pd.DataFrame(cells), ("kind",)),
        *remark,
        "Influx is high if the other columns are observed where a column is missing. Outflux is "
        "high if a column is observed where the others are missing, and so can help impute them.",
    ]


def build_pattern_blocks(patterns: pd.DataFrame) -> Iterator[Block]:
    counts = patterns.iloc[:, 0]
    shown = patterns.iloc[:MAX_PATTERNS, 2:]
    cells = {
        "rows": counts[shown.index].map("{:,}".format),
        "share": (counts[shown.index] / counts.sum()).map(format_percent),
        "missing": [
            format_list(row.index[row == 0], 6) or "nothing" for _, row in shown.iterrows()
        ],
    }
    yield TableBlock(pd.DataFrame(cells), ("missing",))
    if omitted_count := len(patterns) - len(shown):
        rows = format_count(counts.iloc[len(shown) :].sum(), "row")
        yield f"And {rows} in {format_count(omitted_count, 'rarer pattern')}."


def build_comparison_blocks(comparison: pd.DataFrame) -> list[Block]:
    comparable = comparison.dropna(subset=["complete", "incomplete"])
    if comparable.empty:
        return ["No column is observed in both complete and incomplete rows."]
    table, remark = _truncate_table(
        comparable, comparable["difference"].abs(), "largest differences"
    )
    rows = [
        (
            *_format_mean_pair(row.complete, row.incomplete, row.difference),
            format_number(row.difference, "+.2f"),
        )
        for row in table.itertuples()
    ]
    cells = pd.DataFrame(rows, table.index, table.columns[:3])
    return [
        "Means and proportions of the observed values. The difference is in pooled SDs.",
        TableBlock(cells.join(table.iloc[:, 3:].map("{:,}".format))),
        *remark,
    ]


def _format_mean_pair(first: float, second: float, difference: float) -> tuple[str, str]:
    """Two means to a hundredth or so of their SD."""
    scale = abs((second - first) / difference) if 0 < abs(difference) < np.inf else 1.0
    format_spec = f".{max(2 - int(np.floor(np.log10(scale) + 0.5)), 0)}f"
    return format(first, format_spec), format(second, format_spec)


def build_mcar_blocks(test: McarTestResult) -> list[Block]:
    if np.isnan(test.statistic):
        return [" ".join(["Little's test was not made.", *test.notes])]
    p_value = format_p_value(test.p_value)
    verdict = (
        "That is evidence that the values are not missing completely at random."
        if test.p_value < 0.05
        else "That is no evidence against missing completely at random, nor proof of it."
    )
    result = (
        f"Little's test: chi-squared {test.statistic:,.1f} on {test.df:,.0f} df, "
        f"p {p_value.replace('<', '< ') if '<' in p_value else f'= {p_value}'}."
    )
    caveat = "No test can tell missing at random from missing not at random."
    return [" ".join([result, verdict, *test.notes, caveat])]


def build_auxiliary_blocks(auxiliary: pd.DataFrame) -> list[Block]:
    table, remark = _truncate_table(
        auxiliary, auxiliary.iloc[:, :2].max(axis=1), "highest correlations"
    )
    return [
        "A candidate's absolute correlations with the column's values and with its missingness, "
        "and the proportion of the column's missing values beside which it is observed.",
        TableBlock(table.map(format_number)),
        *remark,
    ]


def build_skip_blocks(skip_patterns: pd.DataFrame) -> list[Block]:
    if skip_patterns.empty:
        return []
    rows = skip_patterns.sort_values(
        "verdict", key=lambda verdicts: verdicts != "skip", kind="stable"
    )
    blocks: list[Block] = [make_heading("Possible skip patterns")]
    for verdict, evidence, argument in rows.head(MAX_SKIP_PATTERNS).to_numpy():
        blocks += filter(None, [f"{evidence} {_SKIP_VERDICTS[verdict]}", argument])
    if len(rows) > MAX_SKIP_PATTERNS:
        blocks.append(f"skip_patterns has {len(rows) - MAX_SKIP_PATTERNS:,} more.")
    return blocks
