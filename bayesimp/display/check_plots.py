"""The plot of a fit's checks, with one row of panels for each conditional."""

import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtri

from bayesimp.analysis.checks.conditionals import Check, ConditionalCheck, HazardCheck
from bayesimp.analysis.checks.event_ratios import EventRatioPanel
from bayesimp.display.plot_style import BLUE, GREY, ORANGE, PALETTE, create_figure, escape_plot_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MIN_EXPECTED_EVENTS = 1.0


def plot_checks(checks: Sequence[Check]) -> Figure:
    figure = create_figure((8, 2.7 * len(checks)))
    for check, subfigure in zip(
        checks, figure.subfigures(len(checks), 1, squeeze=False)[:, 0], strict=True
    ):
        subfigure.suptitle(
            escape_plot_text(textwrap.fill(f"{check.name}: {check.table_row['verdict']}", 90)),
            fontsize=10,
        )
        if isinstance(check, HazardCheck):
            axes = subfigure.subplots(1, len(check.panels), squeeze=False)[0]
            for ax, panel in zip(axes, check.panels, strict=True):
                _plot_event_ratios(ax, panel)
            continue
        left, right = subfigure.subplots(1, 2)
        _plot_qq(left, check.residual_scores)
        if check.imputed.size:
            _plot_observed_and_imputed(right, check)
        else:
            right.set_axis_off()
    return figure


def _plot_event_ratios(ax: Axes, panel: EventRatioPanel) -> None:
    """Each bar spans two Poisson standard errors on either side."""
    positions = np.arange(len(panel.labels))
    offsets = 0.3 * (np.arange(len(panel.counts)) + 0.5) / len(panel.counts) - 0.15
    for (label, counts), offset, colour in zip(panel.counts.items(), offsets, cycle(PALETTE)):
        observed, expected = counts
        expected = np.where(expected >= MIN_EXPECTED_EVENTS, expected, np.nan)
        ax.errorbar(
            positions + offset,
            observed / expected,
            2 / np.sqrt(expected),
            fmt="o-",
            color=colour,
            ms=3,
            lw=1,
            label=escape_plot_text(label),
        )
    ax.axhline(1, color=GREY, ls="--", lw=1)
    labels = [escape_plot_text(label) for label in panel.labels]
    ax.set_xticks(positions, labels, fontsize=8, rotation=45 if len("".join(labels)) > 36 else 0)
    ax.set(xlabel=escape_plot_text(panel.axis_label), ylabel="observed / expected")
    if 1 < len(panel.counts) <= len(PALETTE):
        ax.legend(frameon=False, fontsize=8)


def _plot_qq(ax: Axes, scores: np.ndarray) -> None:
    count = scores.shape[1]
    expected = ndtri((np.arange(count) + 0.5) / count)
    ax.plot(expected, np.sort(scores, axis=1).T, color=BLUE, alpha=0.3, lw=1)
    ax.axline((0, 0), slope=1, color=GREY, ls="--", lw=1)
    ax.set(xlabel="normal quantile", ylabel="residual's normal score")


def _plot_observed_and_imputed(ax: Axes, check: ConditionalCheck) -> None:
    samples = {
        "observed in similar rows": (check.observed, check.weights, BLUE),
        "imputed": (check.imputed.ravel(), np.ones(check.imputed.size), ORANGE),
    }
    limits = np.quantile(np.r_[check.observed, check.imputed[0]], [0, 1])
    for index, (label, (values, weights, colour)) in enumerate(samples.items()):
        weights = weights / weights.sum()
        if check.levels:
            proportions = [weights[values == level].sum() for level in check.levels]
            ax.bar(
                np.arange(len(proportions)) + 0.4 * index - 0.2,
                proportions,
                0.4,
                color=colour,
                label=label,
            )
        else:
            ax.hist(
                values,
                24,
                range=tuple(limits),
                weights=weights,
                histtype="step",
                color=colour,
                lw=1.5,
                label=label,
            )
    if check.levels:
        labels = [escape_plot_text(label) for label in check.levels.values()]
        ax.set_xticks(range(len(labels)), labels, rotation=45 if len(labels) > 5 else 0)
    ax.set(xlabel=escape_plot_text(check.name), ylabel="proportion", ymargin=0.35)
    ax.legend(frameon=False, fontsize=8)
