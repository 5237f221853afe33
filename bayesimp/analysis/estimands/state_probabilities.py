"""The probability of no event, and of an event of each cause, from cause-specific hazards."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bayesimp.analysis.estimands.cumulative_hazards import (
    compute_cumulative_hazard,
    get_time_columns,
)
from bayesimp.data.table import Table
from bayesimp.factors.factor import Factor, JointModel
from bayesimp.factors.rows import RowView
from bayesimp.planning.survival import format_survival_column

# The integration intervals where many rows each need their own integral.
ROW_INTERVALS = 12
# The first interval is split at these fractions, since a ratio of Weibull hazards has a pole at 0.
INITIAL_FRACTIONS = (1 / 64, 1 / 16, 1 / 4)
# Cumulative hazards are evaluated for about this many times, draws and rows at once.
BATCH_CELLS = 1_000_000
# A larger cumulative hazard gives the same probabilities, and an infinite one would give NaN.
MAX_CUMULATIVE_HAZARD = 1e300


class RowHazard(NamedTuple):
    """The arguments of `compute_cumulative_hazard` that belong to one cause."""

    factor: Factor
    parameters: np.ndarray
    eta: np.ndarray


def get_event_factors(joint: JointModel) -> list[Factor]:
    """The reported hazards: one for each cause, or that of a single event."""
    return [joint.by_name[each.column] for each in joint.plan.hazards if each.role == "outcome"]


class StateIntegrator:
    """Integrates each hazard times the probability of no event, from the first entry to `times`.

    Within an interval the events are divided among the causes as the increments of their
    cumulative hazards are. That is exact for proportional hazards, and otherwise of second order.
    The states are no event and then each cause, and their probabilities add up to 1.
    """

    def __init__(
        self, names: Sequence[str], fitted_table: Table, times: np.ndarray, interval_count: int
    ) -> None:
        def get_values(part: str) -> np.ndarray:
            return np.array([fitted_table.values[format_survival_column(n, part)] for n in names])

        self._start = float(get_values("entry").min())
        times = np.maximum(times, self._start)
        breaks = np.zeros(0)
        if len(names) > 1:  # a single cause needs no integration
            event_times = get_values("right")[get_values("event") > 0]
            breaks = _build_breaks(self._start, times.max(), event_times, interval_count)
        self._grid = np.union1d(times, breaks)
        self._indices = np.searchsorted(self._grid, times)

    def compute_probabilities(self, hazards: Sequence[RowHazard], rows: RowView) -> np.ndarray:
        """Shaped (states, times, ..., draws, rows)."""
        if len(hazards) == 1:
            times = np.r_[self._start, self._grid]
            factor, parameters, eta = hazards[0]
            log_survival = -compute_cumulative_hazard(factor, parameters, eta, rows, times)
            return np.stack([np.exp(log_survival), -np.expm1(log_survival)])[:, self._indices]
        states: dict[int, np.ndarray] = dict.fromkeys(self._indices.tolist(), np.zeros(0))
        previous = np.zeros(1)
        survival = np.ones(1)
        incidence = np.zeros(1)
        curves = [self._iter_cumulative_hazards(hazard, rows) for hazard in hazards]
        with np.errstate(all="ignore"):
            for index, by_cause in enumerate(zip(*curves, strict=True)):
                cumulative = np.minimum(np.broadcast_arrays(*by_cause), MAX_CUMULATIVE_HAZARD)
                increments = np.maximum(cumulative - previous, 0)
                remaining = np.exp(-cumulative.sum(axis=0))
                total = np.maximum(increments.sum(axis=0), np.finfo(float).tiny)
                incidence = incidence + np.maximum(survival - remaining, 0) * (increments / total)
                previous = cumulative
                survival = remaining
                if index in states:
                    states[index] = np.concatenate([survival[None], incidence])
        return np.stack([states[index] for index in self._indices.tolist()], axis=1)

    def _iter_cumulative_hazards(self, hazard: RowHazard, rows: RowView) -> Iterator[np.ndarray]:
        """At each time of the grid."""
        factor, parameters, eta = hazard

        def evaluate_times(predictors: np.ndarray, times: np.ndarray) -> np.ndarray:
            times = np.r_[self._start, times]
            return compute_cumulative_hazard(factor, parameters, predictors, rows, times)

        # Hazards that differ only in the first predictor are proportional.
        reference = eta[..., :1, :]
        if eta.shape[-1] > 1 and _has_common_baseline(factor):
            reference = np.median(reference, axis=-1, keepdims=True)
        if eta.ndim > 3:
            reference = np.median(reference, axis=0, keepdims=True)
        ratio = np.ones(1)
        if reference.size < eta[..., :1, :].size:
            (at_reference,) = evaluate_times(reference, self._grid[-1:])
            (at_rows,) = evaluate_times(eta, self._grid[-1:])
            ratio = at_rows / np.maximum(at_reference, np.finfo(float).tiny)
            eta = reference
        cell_count = len(self._grid) * max(eta[..., 0, :].size, len(parameters))
        batch_count = min(math.ceil(cell_count / BATCH_CELLS), len(self._grid))
        for times in np.array_split(self._grid, batch_count):
            yield from (ratio * cumulative for cumulative in evaluate_times(eta, times))


def _has_common_baseline(factor: Factor) -> bool:
    """Whether every row's hazard is a multiple of one function of time."""
    terms = (expr for predictor in factor.conditional.further_terms for expr, _ in predictor)
    return all(expr.columns <= get_time_columns(factor) for expr in terms)


def _build_breaks(
    start: float, end: float, event_times: np.ndarray, interval_count: int
) -> np.ndarray:
    """Quantiles of the events up to `end`, and half as many equally spaced times for the tail."""
    earlier = np.r_[event_times[event_times < end], end]
    quantiles = np.quantile(earlier, np.linspace(0, 1, interval_count + 1)[1:])
    breaks = np.union1d(quantiles, np.linspace(start, end, interval_count // 2 + 1)[1:])
    return np.r_[start + (breaks[0] - start) * np.array(INITIAL_FRACTIONS), breaks]
