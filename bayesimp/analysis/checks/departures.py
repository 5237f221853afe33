"""The ways in which a conditional can depart from the data, and their p-values over draws.

Twice the median p-value over draws is again a p-value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaincc

from bayesimp.data.table import Table
from bayesimp.families.alternatives import DepartureKind
from bayesimp.planning.specification_tests import CandidateTerm
from bayesimp.selection.forward_search import MIN_GAIN_PER_ROW

# A group with fewer clusters gives no usable sandwich variance.
MIN_CLUSTERS = 10
# The smallest curve is reported whose gain is at least this proportion of the most significant's.
ADEQUATE_GAIN_RATIO = 0.7

# The log p-value of one test at one draw, and the gain in log likelihood for each observation.
type TestStatistic = tuple[float, float]


@dataclass(frozen=True)
class Departure:
    kind: DepartureKind
    column: str = ""
    term: CandidateTerm | None = None

    @classmethod
    def from_term(cls, term: CandidateTerm) -> Departure:
        return cls(DepartureKind.TERM, term.columns[0], term)

    def __str__(self) -> str:
        return self.kind.value.format(column=self.column, term=self.term)


class ResidualTestResult(NamedTuple):
    """The most significant departure of one kind, with a p-value that allows for the others."""

    p_value: float
    departure: Departure


def compute_sort_key(log_p_value: float, gain: float) -> tuple[float, float]:
    """The log p-value to report for a median statistic, and then its own.

    A departure too small to matter can still be certain, given enough rows.
    """
    return log_p_value if gain > MIN_GAIN_PER_ROW / 2 else 0.0, log_p_value


def select_most_significant(
    tests: Mapping[Departure, Sequence[TestStatistic]], test_count: float
) -> ResidualTestResult:
    """`tests` has a statistic for each draw. `test_count` is the Bonferroni factor."""
    medians = {departure: np.median(results, axis=0) for departure, results in tests.items()}
    worst = min(medians, key=lambda departure: compute_sort_key(*medians[departure]))
    p_value = 2 * max(test_count, 1) * float(np.exp(compute_sort_key(*medians[worst])[0]))
    if worst.term is not None:
        adequate = [
            (len(departure.term.exprs), departure)
            for departure, (_, gain) in medians.items()
            if departure.term
            and departure.term.columns == worst.term.columns
            and gain >= ADEQUATE_GAIN_RATIO * medians[worst][1]
        ]
        _, worst = min(adequate, key=lambda pair: pair[0], default=(0, worst))
    return ResidualTestResult(min(p_value, 1.0), worst)


def find_cluster_codes(table: Table, rows: np.ndarray) -> list[np.ndarray]:
    """For each group that clusters `rows`, the cluster of each, numbered from 0."""
    codes = [
        np.unique(group.codes[rows], return_inverse=True)[1] for group in table.groups.values()
    ]
    return [each for each in codes if MIN_CLUSTERS <= each.max() + 1 < len(rows)]


def sum_by_code(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """The sums of the rows of a matrix that share a code."""
    totals = np.zeros((codes.max() + 1, values.shape[1]))
    for index, column in enumerate(values.T):
        totals[:, index] = np.bincount(codes, column)
    return totals


def run_cluster_score_test(scores: np.ndarray, codes: np.ndarray) -> float:
    """The log p-value of Hotelling's test that the clusters' sums of `scores` have mean zero."""
    totals = sum_by_code(scores, codes)
    solution, _, rank, _ = np.linalg.lstsq(totals, np.ones(len(totals)), rcond=1e-7)
    if not 0 < rank < len(totals):
        return 0.0
    explained = np.clip((totals @ solution).mean(), 0, 1)
    return float(np.log(max(betaincc(rank / 2, (len(totals) - rank) / 2, explained), 1e-300)))
