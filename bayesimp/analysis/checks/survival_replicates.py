"""Replicates of right-censored follow-up, by the conditional bootstrap of censoring times."""

from itertools import pairwise

import numpy as np

from bayesimp.analysis.estimands.expectation import compute_survival
from bayesimp.data.table import Table
from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import RowView
from bayesimp.families.baseline_hazard import fit_nelson_aalen
from bayesimp.families.survival import INTERVAL_CENSORED
from bayesimp.inference.kernels.interface import ImputationState
from bayesimp.planning.survival import format_survival_column

# The cumulative hazard is linear between this many quantiles of the observed times.
GRID_SIZE = 40
MIN_SURVIVAL = 1e-300


def draw_follow_up(
    rng: np.random.Generator, factor: Factor, table: Table, state: ImputationState
) -> tuple[np.ndarray, np.ndarray]:
    """The time and the event indicator, each shaped (draws, rows)."""
    times, entries, events = (
        table.values[format_survival_column(factor.name, part)]
        for part in ("right", "entry", "event")
    )
    shape = (len(state.parameters), len(table))
    event_times = _draw_event_times(rng.standard_exponential(shape), factor, state, times, entries)
    if (table.values[factor.name] == INTERVAL_CENSORED).any():
        # The model reads a tied time as the interval since the preceding recorded time.
        recorded = np.r_[np.unique(times), np.inf]
        event_times = recorded[recorded.searchsorted(event_times)]
    censoring_times = _draw_censoring_times(rng.standard_exponential(shape), times, entries, events)
    return np.minimum(event_times, censoring_times), event_times <= censoring_times


def _draw_event_times(
    exponentials: np.ndarray,
    factor: Factor,
    state: ImputationState,
    times: np.ndarray,
    entries: np.ndarray,
) -> np.ndarray:
    """The time at which the hazard since entry reaches `exponentials`, or infinity."""
    observed = np.r_[times, entries[entries > entries.min()]]
    quantiles = np.quantile(observed, np.linspace(0, 1, GRID_SIZE), method="inverted_cdf")
    grid = np.unique(np.r_[entries.min(), quantiles])
    rows = RowView(state.columns, np.arange(len(times)))
    eta, _ = factor.compute_predictors(state.parameters, rows)
    parameters = state.parameters[:, factor.span]
    event_times = np.full(exponentials.shape, np.inf)
    remaining = exponentials
    previous_hazard = np.zeros(1)
    for start, end in pairwise(grid):
        (survival,) = compute_survival(factor, parameters, eta, rows, np.array([grid[0], end]))
        hazard = -np.log(np.maximum(survival, MIN_SURVIVAL))
        rate = (hazard - previous_hazard) / (end - start)
        at_risk_from = np.clip(entries, start, end)
        increment = rate * (end - at_risk_from)
        is_reached = np.isinf(event_times) & (remaining < increment)
        with np.errstate(all="ignore"):
            event_times = np.where(is_reached, at_risk_from + remaining / rate, event_times)
        remaining = remaining - increment
        previous_hazard = hazard
    return event_times


def _draw_censoring_times(
    exponentials: np.ndarray, times: np.ndarray, entries: np.ndarray, events: np.ndarray
) -> np.ndarray:
    """A censored row keeps its time. Any other draws one from the Kaplan-Meier estimate.

    An event precedes censoring at the same time, so its row is censored at or after it.
    """
    is_censored = events == 0
    exits = np.where(is_censored, times, np.nextafter(times, -np.inf))
    candidates = np.unique(times[is_censored])
    probabilities = np.diff(fit_nelson_aalen(exits, entries, is_censored)(candidates), prepend=0)
    cumulative_hazard = -np.cumsum(np.log(np.maximum(1 - probabilities, MIN_SURVIVAL)))
    thresholds = np.r_[0, cumulative_hazard][candidates.searchsorted(exits, "right")] + exponentials
    drawn = np.r_[candidates, times.max()][cumulative_hazard.searchsorted(thresholds)]
    return np.where(is_censored, times, drawn)
