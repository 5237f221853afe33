"""Traces and ranks of the chains, drawn by ArviZ."""

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bayesimp.display.plot_style import (
    PALETTE,
    add_top_legend,
    compute_grid_shape,
    style_axes,
    wrap_label,
)
from bayesimp.errors import ModelError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The time of ArviZ's rank test is quadratic in the length of a chain.
MAX_RANK_DRAWS = 500


def plot_chains(
    kind: str, rows: Mapping[str, np.ndarray], diverging: np.ndarray | None, remark: str
) -> Figure:
    """`kind` is "trace" or "rank", and each of the `rows` is shaped (chains, draws)."""
    import arviz_base
    import arviz_plots
    from matplotlib.artist import setp
    from matplotlib.lines import Line2D

    from bayesimp.display.notebook_figure import NotebookFigure

    if kind == "rank":
        stride = -(-next(iter(rows.values())).shape[1] // MAX_RANK_DRAWS)
        rows = {name: values[:, ::stride] for name, values in rows.items()}
    chains, length = shape = next(iter(rows.values())).shape
    if kind == "rank" and chains < 2:
        raise ModelError("Ranks compare chains, and this fit has one. Fit with more chains.")
    # ArviZ reads some characters of a name as syntax, so it gets numbers and the titles come later.
    groups = {"posterior": {f"v{index}": values for index, values in enumerate(rows.values())}}
    if diverging is not None and diverging.shape == shape:
        groups["sample_stats"] = {"diverging": diverging}
    coords = {"chain": np.arange(chains), "draw": np.arange(length)}
    tree = xr.DataTree.from_dict(
        {
            name: xr.Dataset({key: (tuple(coords), v) for key, v in group.items()}, coords)
            for name, group in groups.items()
        }
    )
    row_count, column_count = compute_grid_shape(len(rows))
    colours = [PALETTE[index % len(PALETTE)] for index in range(chains)]
    plot: Callable = arviz_plots.plot_trace
    line_styles = {"trace": {"linewidth": 0.5}}
    if kind == "rank":
        plot = arviz_plots.plot_rank
        line_styles = {}
    size = max(2.9 * column_count, 5.5), 1.6 * row_count + 0.8
    with (
        arviz_base.rc_context({"plot.max_subplots": row_count * column_count}),
        warnings.catch_warnings(),
    ):
        # The fit reports its effective sample size against the user's own target.
        warnings.filterwarnings("ignore", "At least one parameter has an ESS below")
        plot_collection = plot(
            tree,
            backend="matplotlib",
            sample_dims=list(coords),
            col_wrap=column_count,
            color=colours,
            visuals={"title": False, "xlabel": False, **line_styles},
            figure_kwargs={"figsize": size, "layout": "constrained", "FigureClass": NotebookFigure},
        )
    for index, name in enumerate(rows):
        ax = plot_collection.get_viz("plot", f"v{index}")
        ax.set_title(wrap_label(name, 34, 2), fontsize=9)
        style_axes(ax)
        if kind == "rank":
            # plot_rank rejects the visuals keys that would style its p-value and its dots.
            setp(ax.texts, fontsize=8)
            setp(ax.collections, sizes=[8], zorder=1)
        ax.tick_params(labelbottom=index >= len(rows) - column_count)
    figure = plot_collection.get_viz("figure")
    figure.supxlabel(
        "draw" if kind == "trace" else "rank among all draws: dots mark where a chain disagrees",
        fontsize=9,
    )
    legend_handles = {
        f"chain {index + 1}": Line2D([], [], color=colour)
        for index, colour in enumerate(colours[:7])
    }
    add_top_legend(figure, legend_handles, remark)
    return figure
