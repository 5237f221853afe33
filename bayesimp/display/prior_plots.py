"""The plot of a prior predictive check."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayesimp.data.table import Table
from bayesimp.display.plot_style import (
    BLUE,
    MAX_PANELS,
    add_top_legend,
    create_panels,
    set_level_ticks,
    wrap_label,
)
from bayesimp.families.baseline_hazard import fit_nelson_aalen
from bayesimp.planning.records import Conditional, Plan
from bayesimp.planning.survival import format_survival_column

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MIN_COMPLETE_ROWS = 10
GRID_SIZE = 300
# The axis covers the central draws, but extends beyond the data by at most this many of its ranges.
MAX_AXIS_MARGIN = 3.0
_OBSERVED_STYLE: Mapping[str, Any] = {"color": "black", "lw": 2, "zorder": 3}


def plot_prior_predictive(
    plan: Plan, table: Table, sample: xr.DataTree, variable_names: Mapping[str, str]
) -> Figure:
    """`variable_names` has each column's variable in `sample`, which covers its observed cells."""
    from matplotlib.lines import Line2D

    by_column = {conditional.column: conditional for conditional in plan.conditionals}
    by_column |= {each.column: by_column[each.mean_column] for each in table.recordings}
    shown = (by_column[conditional.column] for conditional in plan.outcomes or plan.conditionals)
    conditionals = list({each.column: each for each in shown}.values())[:MAX_PANELS]
    figure, axes = create_panels(len(conditionals), 3.0)
    for ax, conditional in zip(axes, conditionals, strict=True):
        name = variable_names[conditional.column]
        is_cell = table.get_representative_mask(conditional.column)
        rows = np.flatnonzero(is_cell & ~np.isnan(table.values[conditional.column]))
        is_shown = _mask_complete_rows(conditional, table, rows)
        observed = sample["observed_data"][name].to_numpy()[is_shown]
        draws = sample["prior_predictive"][name].to_numpy()[0][:, is_shown]
        if conditional.family.has_finite_support:
            _plot_proportions(ax, observed, draws, conditional.response.labels)
        elif conditional.family.is_time_to_event:
            _plot_survival(ax, conditional.column, table, rows[is_shown], draws)
        else:
            _plot_distributions(ax, observed, draws)
        ax.set_xlabel(wrap_label(name.removesuffix("_observed"), 36, 2))
        is_censored = table.get_censored_mask(conditional.column).any()
        if is_censored or not is_shown.all():
            subset = "uncensored rows" if is_censored else "rows"
            condition = "" if is_shown.all() else " with observed predictors"
            ax.set_title(f"{is_shown.sum():,} {subset}{condition}", fontsize=8)
    handles = {
        "observed": Line2D([], [], color="black", lw=2),
        "drawn from the priors": Line2D([], [], color=BLUE, lw=1),
    }
    add_top_legend(figure, handles)
    return figure


def _mask_complete_rows(conditional: Conditional, table: Table, rows: np.ndarray) -> np.ndarray:
    """A missing predictor is drawn from vague priors, which would hide the outcome's own."""
    is_complete = np.ones(len(rows), bool)
    for name in conditional.parents:
        is_complete &= ~np.isnan(table.values[name][rows])
    return is_complete | (is_complete.sum() < MIN_COMPLETE_ROWS)


def _plot_draws(ax: Axes, x: np.ndarray, curves: np.ndarray, **style: Any) -> None:
    ax.plot(x, curves.T, color=BLUE, lw=0.8, alpha=min(0.5, 2.5 / np.sqrt(len(curves))), **style)


def _plot_proportions(
    ax: Axes, observed: np.ndarray, draws: np.ndarray, labels: Sequence[str]
) -> None:
    levels = np.arange(len(labels))
    _plot_draws(ax, levels, (draws[..., None] == levels).mean(axis=1), marker=".")
    ax.plot(levels, (observed[:, None] == levels).mean(axis=0), marker="o", **_OBSERVED_STYLE)
    set_level_ticks(ax, labels, 36)
    ax.set(ylabel="proportion", ylim=(-0.02, 1.02))


def _compute_ecdf(values: np.ndarray, grid: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(values), grid, "right") / len(values)


def _plot_distributions(ax: Axes, observed: np.ndarray, draws: np.ndarray) -> None:
    lowest, highest = observed.min(), observed.max()
    margin = MAX_AXIS_MARGIN * (highest - lowest)
    start, stop = np.nanquantile(draws, [0.05, 0.95], method="nearest")
    start = np.clip(start, lowest - margin, lowest)
    stop = np.clip(stop, highest, highest + margin)
    grid = np.linspace(start - (stop - start) / 50, stop, GRID_SIZE)
    curves = np.array([_compute_ecdf(values, grid) for values in draws])
    _plot_draws(ax, grid, curves, drawstyle="steps-post")
    ax.step(grid, _compute_ecdf(observed, grid), where="post", **_OBSERVED_STYLE)
    ax.set(ylabel="cumulative proportion", ylim=(-0.02, 1.02))


def _plot_survival(
    ax: Axes, column: str, table: Table, rows: np.ndarray, draws: np.ndarray
) -> None:
    """Nelson-Aalen curves, which allow for censoring and late entry."""
    left, right, entry, is_event = (
        table.values[format_survival_column(column, part)][rows]
        for part in ("left", "right", "entry", "event")
    )
    grid = np.linspace(0, right.max(), GRID_SIZE, endpoint=False)
    hazards = np.array([fit_nelson_aalen(time, entry, np.ones(len(rows)))(grid) for time in draws])
    _plot_draws(ax, grid, np.exp(-hazards))
    hazard = fit_nelson_aalen((left + right) / 2, entry, is_event)(grid)
    ax.step(grid, np.exp(-hazard), where="post", **_OBSERVED_STYLE)
    ax.set(ylabel="survival probability", ylim=(-0.02, 1.02))
