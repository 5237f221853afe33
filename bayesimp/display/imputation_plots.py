"""Observed values beside imputed ones, with a panel for each column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesimp.analysis.exploration.associations import build_predictor_table
from bayesimp.analysis.exploration.variables import build_table_variables, subsample_rows
from bayesimp.analysis.imputations import select_spaced_draws
from bayesimp.data.table import format_number_label
from bayesimp.display.plot_style import (
    BLUE,
    MAX_PANELS,
    ORANGE,
    VariableLabels,
    add_top_legend,
    create_panels,
    set_level_ticks,
    wrap_label,
)
from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.factors.rows import Columns
from bayesimp.posterior import PosteriorDraws
from bayesimp.spec.value_types import validate_integer

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PLOT_KINDS = ("density", "strip", "box", "scatter")
MAX_IMPUTATIONS = 20
MAX_POINTS = 500
# Fewer values than this are plotted as ticks, since they are too few for a density estimate.
MIN_DENSITY_VALUES = 10
# With a smaller bandwidth, the density of rounded values has a peak at each possible value.
MIN_BANDWIDTH_PER_SPACING = 0.6
_POINT_STYLE: dict[str, Any] = {"ls": "", "ms": 3, "alpha": 0.6, "mew": 0}


@dataclass(frozen=True, eq=False)
class ImputedColumn:
    """A column's `values`, shaped (imputations, rows). A cluster's shared cell is in one row."""

    values: np.ndarray
    observed_mask: np.ndarray
    missing_mask: np.ndarray
    levels: dict[float, str]

    @property
    def observed_values(self) -> np.ndarray:
        return self.values[0, self.observed_mask]

    @property
    def imputed_values(self) -> np.ndarray:
        return self.values[:, self.missing_mask]


def plot_imputed(
    draws: PosteriorDraws,
    columns: Sequence[str],
    kind: str,
    m: int | None,
    against: str | None,
    max_count: int = MAX_PANELS,
) -> Figure:
    from matplotlib.lines import Line2D

    variables = build_table_variables(draws.table)
    variable_labels = VariableLabels(draws.table.frame)
    if str(kind) not in PLOT_KINDS:
        raise ModelError(format_unknown_name_error("kind of plot", kind, PLOT_KINDS))
    if against is not None and (kind != "scatter" or str(against) not in variables):
        problem = format_unknown_name_error("modelled column", against, variables)
        raise ModelError(problem if kind == "scatter" else "against needs kind='scatter'.")
    missing_counts = {
        name: count
        for name, variable in variables.items()
        if (count := int((variable.missing_mask & ~draws.table.get_skipped_mask(name)).sum()))
    }
    names = _select_columns(missing_counts, columns, max_count)
    default_m = 1 if kind == "scatter" else 5
    m = validate_integer(
        "m", default_m if m is None else m, 1, min(MAX_IMPUTATIONS, int(np.prod(draws.shape)))
    )
    completed = draws.draw_model_columns(select_spaced_draws(draws.shape, m))
    x_columns = _select_scatter_columns(draws, names, against) if kind == "scatter" else {}
    figure, axes = create_panels(len(names), 2.1 if len(names) > 3 else 2.7)
    for name, ax in zip(names, axes, strict=True):
        column = _build_imputed_column(draws, name, completed, m)
        ax.set_title(wrap_label(variable_labels(name), 32, 2), fontsize=9)
        if x_name := x_columns.get(name):
            _plot_scatter(
                ax,
                _build_imputed_column(draws, x_name, completed, m),
                column,
                variables[x_name].missing_mask,
            )
            ax.set_xlabel(wrap_label(variable_labels(x_name), 36, 2), fontsize=8)
        elif column.levels:
            _plot_bars(ax, column)
        else:
            {"strip": _plot_strip, "box": _plot_box}.get(kind, _plot_density)(ax, column)
    legend_handles = {
        "observed": Line2D([], [], color=BLUE, lw=5),
        "imputed" + (f", {m} times" if m > 1 else ""): Line2D([], [], color=ORANGE, lw=5),
    }
    is_truncated = not columns and len(names) < len(missing_counts)
    remark = f"The {len(names)} of {len(missing_counts)} with the most missing values"
    add_top_legend(
        figure,
        legend_handles,
        remark if is_truncated else "",
    )
    return figure


def _select_columns(
    missing_counts: dict[str, int], columns: Sequence[str], max_count: int
) -> list[str]:
    for name in (name for name in columns if name not in missing_counts):
        raise ModelError(format_unknown_name_error("imputed column", name, missing_counts))
    if not missing_counts:
        raise ModelError("No modelled column is incomplete, so there are no imputations to draw.")
    if len(columns) > max_count:
        raise ModelError(f"A figure holds at most {max_count} columns. Draw them in parts.")
    most_incomplete = sorted(missing_counts, key=missing_counts.__getitem__, reverse=True)[
        :max_count
    ]
    return list(columns) or [name for name in missing_counts if name in most_incomplete]


def _build_imputed_column(
    draws: PosteriorDraws, name: str, completed: Columns, m: int
) -> ImputedColumn:
    table = draws.table
    response = draws.joint.plan.responses.get(name)
    representative_mask = table.get_representative_mask(name)
    missing_mask = np.isnan(table.values[name])
    levels = {float(index): text for index, text in enumerate(table.columns[name].levels)}
    numeric_levels = (
        {level: format_number_label(level) for level in response.levels} if response else {}
    )
    values = np.broadcast_to(completed[name], (m, len(table)))
    return ImputedColumn(
        values,
        representative_mask & ~missing_mask,
        representative_mask & missing_mask & ~table.get_skipped_mask(name),
        levels or numeric_levels,
    )


def _select_scatter_columns(
    draws: PosteriorDraws, names: Sequence[str], against: str | None
) -> dict[str, str]:
    """For each column, `against` or its most correlated column, numeric if there is one."""
    variables = build_table_variables(draws.table.proxy_table)
    if len(variables) < 2:
        raise ModelError("A scatter plot needs two modelled columns. Choose another kind.")
    if against is not None:
        return {name: against for name in names if name != against}
    correlations = build_predictor_table(variables, names, list(variables))["with_values"]
    correlations += [not variables[other].levels for _, other in correlations.index]
    responses = draws.joint.plan.responses
    return {name: correlations[name].idxmax() for name in names if not responses[name].levels}


def _plot_bars(ax: Axes, column: ImputedColumn) -> None:
    positions = np.arange(len(column.levels))
    observed = [(column.observed_values == level).mean() for level in column.levels]
    imputed = np.array([(column.imputed_values == level).mean(axis=1) for level in column.levels])
    ax.bar(positions - 0.2, observed, 0.4, color=BLUE)
    ax.bar(positions + 0.2, imputed.mean(axis=1), 0.4, color=ORANGE)
    ax.plot(positions + 0.2, imputed, "o", color="black", **_POINT_STYLE)
    set_level_ticks(ax, list(column.levels.values()), 30)
    ax.set_ylabel("proportion", fontsize=8)


def _compute_lattice_spacing(values: np.ndarray) -> float:
    """The smallest difference between distinct `values` if most are tied, and otherwise 0."""
    distinct = np.unique(values)
    return float(np.diff(distinct).min()) if 1 < len(distinct) <= len(values) / 2 else 0.0


def _plot_density(ax: Axes, column: ImputedColumn) -> None:
    """Kernel estimates that are reflected at the ends, so none shows values that do not occur."""
    from scipy.ndimage import gaussian_filter1d

    range_values = np.r_[column.observed_values, np.quantile(column.imputed_values, [0.002, 0.998])]
    spacing = _compute_lattice_spacing(column.observed_values)
    edges = np.linspace(range_values.min() - spacing / 2, range_values.max() + spacing / 2, 257)
    step = edges[1] - edges[0]
    midpoints = (edges[1:] + edges[:-1]) / 2
    samples = [
        *((imputation, ORANGE, 0.8) for imputation in column.imputed_values),
        (column.observed_values, BLUE, 2),
    ]
    for values, colour, width in samples:
        if len(values) < MIN_DENSITY_VALUES:
            ax.vlines(values, 0, 0.1, color=colour, lw=0.8, transform=ax.get_xaxis_transform())
            continue
        robust_sd = np.ptp(np.quantile(values, [0.25, 0.75])) / 1.34
        bandwidth = 0.9 * min(values.std(), robust_sd or np.inf) * len(values) ** -0.2
        bandwidth = max(bandwidth, MIN_BANDWIDTH_PER_SPACING * spacing)
        densities = np.histogram(values, edges)[0] / (len(values) * step)
        ax.plot(
            midpoints,
            gaussian_filter1d(densities, max(bandwidth / step, 1)),
            color=colour,
            lw=width,
        )
    ax.set(yticks=[], ylim=(0, None))
    ax.set_ylabel("density", fontsize=8)


def _lay_out_samples(ax: Axes, column: ImputedColumn) -> list[tuple[np.ndarray, str]]:
    """The observed values at 0, and each imputation at its number."""
    set_level_ticks(ax, ["obs.", *map(str, range(1, len(column.values) + 1))], 36)
    ax.tick_params(axis="x", rotation=0)
    return [(column.observed_values, BLUE), *((values, ORANGE) for values in column.imputed_values)]


def _plot_strip(ax: Axes, column: ImputedColumn) -> None:
    rng = np.random.default_rng(0)
    for index, (values, colour) in enumerate(_lay_out_samples(ax, column)):
        shown = values[subsample_rows(len(values), MAX_POINTS)]
        ax.plot(
            index + rng.uniform(-0.3, 0.3, len(shown)),
            shown,
            marker="o",
            color=colour,
            **_POINT_STYLE,
        )


def _plot_box(ax: Axes, column: ImputedColumn) -> None:
    for index, (values, colour) in enumerate(_lay_out_samples(ax, column)):
        line = {"color": colour}
        part_styles = dict.fromkeys(("boxprops", "whiskerprops", "medianprops"), line)
        fliers = {"marker": "o", "markerfacecolor": colour, **_POINT_STYLE}
        options: dict[str, Any] = {
            "widths": 0.6,
            "showcaps": False,
            "manage_ticks": False,
            **part_styles,
        }
        ax.boxplot(values, positions=[index], flierprops=fliers, **options)


def _plot_scatter(ax: Axes, x: ImputedColumn, y: ImputedColumn, x_missing_mask: np.ndarray) -> None:
    """A point counts as imputed if either of its values is."""
    rng = np.random.default_rng(0)
    imputed = y.missing_mask | (y.observed_mask & x_missing_mask)
    styles: tuple[dict[str, Any], ...] = (
        _POINT_STYLE | {"marker": "o", "color": BLUE, "alpha": 0.4},
        _POINT_STYLE | {"marker": "^", "color": ORANGE, "alpha": 0.9, "ms": 4.5},
    )
    selections = (slice(1), y.observed_mask & ~imputed), (slice(None), imputed)
    for (imputations, rows), style in zip(selections, styles, strict=True):
        pair = []
        for column in (x, y):
            values = column.values[imputations, rows].ravel()
            values = values[subsample_rows(len(values), 2 * MAX_POINTS)]
            if column.levels:
                values = np.searchsorted(list(column.levels), values)
                values = values + rng.uniform(-0.25, 0.25, len(values))
            pair.append(values)
        ax.plot(*pair, **style)
    if x.levels:
        set_level_ticks(ax, list(x.levels.values()), 30)
    if y.levels:
        ax.set_yticks(range(len(y.levels)), [wrap_label(label, 12) for label in y.levels.values()])
