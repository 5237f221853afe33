"""Caterpillar plots of group effects."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesimp.display.plot_style import (
    BLUE,
    GREY,
    VariableLabels,
    create_figure,
    style_axes,
    wrap_label,
)
from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.planning.outcome_levels import format_coefficient_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_TERMS = 6
# With more clusters than this, the y axis shows ranks in place of names.
MAX_LABELLED_CLUSTERS = 80


def plot_group_effects(
    effects: pd.DataFrame, terms: list[str], variable_labels: VariableLabels, level: float
) -> Figure:
    """A panel for each term of `effects`, with the clusters sorted by the first panel's means."""
    available_terms = list(effects.index.unique(1))
    for term in terms:
        if term not in available_terms:
            raise ModelError(format_unknown_name_error("term", term, available_terms))
    terms = list(dict.fromkeys(terms)) or available_terms
    if len(terms) > MAX_TERMS:
        raise ModelError(
            f"A figure holds at most {MAX_TERMS} terms. Choose terms among "
            f"{', '.join(available_terms)}."
        )
    tables = [effects.xs(term, level=1) for term in terms]
    order = np.argsort(tables[0]["mean"].to_numpy(), kind="stable")
    is_labelled = len(order) <= MAX_LABELLED_CLUSTERS
    height = 1.4 + 0.13 * len(order) if is_labelled else 5.5
    figure = create_figure((max(1.5 + 2.8 * len(terms), 5.5), max(height, 2.8)))
    axes = figure.subplots(1, len(terms), sharey=True, squeeze=False)[0]
    ranks = np.arange(1, len(order) + 1)
    for ax, term, table in zip(axes, terms, tables, strict=True):
        ordered = table.iloc[order]
        ax.hlines(
            ranks,
            ordered["lower"],
            ordered["upper"],
            color=BLUE,
            linewidth=1.2 if is_labelled else 0.6,
            alpha=1.0 if is_labelled else 0.4,
        )
        ax.plot(ordered["mean"], ranks, "o", color=BLUE, ms=3.5 if is_labelled else 1.5)
        ax.axvline(0, color=GREY, lw=1, ls="--", zorder=0)
        ax.set_title(wrap_label(variable_labels(term), 34, 2), fontsize=9)
        ax.locator_params(axis="x", nbins=5)
        style_axes(ax)
    group_label = variable_labels(effects.index.names[0])
    if is_labelled:
        axes[0].set_yticks(ranks, [wrap_label(label, 24) for label in tables[0].index[order]])
        axes[0].set_ylim(0.3, len(order) + 0.7)
    axes[0].set_ylabel(wrap_label(group_label + ("" if is_labelled else ", by rank"), 50), size=9)
    caption = f"Deviation from the common coefficient: means and {level * 100:g}% intervals"
    if scale_label := format_coefficient_label(effects):
        caption += f". {scale_label}"
    figure.supxlabel(wrap_label(caption, 70, 4), fontsize=9)
    return figure
