"""Forward selection among the candidates, by their association with each incomplete column."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bayesimp.planning.auxiliary.association_tests import PartialRegression, SampledColumn

# For a column that only adds precision: the familywise error rate, and the least fraction of the
# incomplete column's information that it must recover.
FAMILYWISE_ERROR_RATE = 0.01
MIN_INFORMATION_GAIN = 0.02
# For a column that also predicts missingness: the level of each test, that of the product of their
# p-values, and the least bias that its omission could cause, in standard errors.
LENIENT_LEVEL = 0.2
PRODUCT_LEVEL = 0.005
MIN_BIAS = 0.25
# A covariate is adjusted for if it is observed beside this fraction of the missing values.
MIN_AVAILABILITY = 0.7
MIN_OBSERVED_ROWS = 12
SHORTLIST_SIZE = 60
MAX_ROUNDS = 3


@dataclass(frozen=True)
class Relevance:
    """What `candidate` does for the missing values of `target`.

    `is_nonlinear` means that curves or interactions fit better from the candidate to the target
    than in the other direction.
    """

    candidate: str
    target: str
    predicts_missingness: bool
    is_nonlinear: bool
    priority: float


class ForwardSelection:
    """Iterates over the relevant candidates, best first, given those passed to `add_covariate`.

    `targets` gives the mask of each incomplete column's missing values.
    """

    def __init__(
        self,
        modelled: Sequence[SampledColumn],
        targets: Mapping[str, np.ndarray],
        candidates: Mapping[str, SampledColumn],
        groups: Sequence[np.ndarray],
    ) -> None:
        self.modelled = {each.column.name: each for each in modelled}
        self._targets = targets
        self._candidates = dict(candidates)
        self._groups = groups
        self._pair_count = len(candidates) * len(targets)
        self._regressions: dict[tuple[str, bool], PartialRegression] = {}

    def add_covariate(self, column: SampledColumn) -> None:
        self.modelled[column.column.name] = column
        self._regressions.clear()

    def __iter__(self) -> Iterator[Relevance]:
        """A lazy greedy search: after a selection, a pair is retested only once it ranks first."""
        tested: set[tuple[str, str]] = set()
        for _ in range(MAX_ROUNDS):
            pairs = self._shortlist_pairs(tested)
            tested.update(pairs)
            results = filter(None, (self._test_pair(*pair) for pair in pairs))
            queue = [(result, len(self.modelled)) for result in results]
            if not queue:
                return
            while queue:
                queue.sort(key=lambda entry: _get_rank(entry[0]))
                best, covariate_count = queue.pop(0)
                if best.candidate not in self._candidates:
                    continue
                if covariate_count == len(self.modelled):
                    del self._candidates[best.candidate]
                    yield best
                elif result := self._test_pair(best.candidate, best.target):
                    queue.append((result, len(self.modelled)))

    def _shortlist_pairs(self, tested: set[tuple[str, str]]) -> list[tuple[str, str]]:
        """Rank many pairs by the candidates' correlations with the targets' residuals."""
        pairs = [(name, target) for target in self._targets for name in self._candidates]
        if len(set(pairs) - tested) > SHORTLIST_SIZE:
            blocks = [
                np.hstack([each.linear_terms, each.curved_terms[:, :1]])
                for each in self._candidates.values()
            ]
            starts = np.cumsum([0, *(block.shape[1] for block in blocks[:-1])])
            terms = np.hstack(blocks)
            scores = []
            for target in self._targets:
                of_values, of_missingness = (
                    np.maximum.reduceat(self._compute_scores(target, is_missingness, terms), starts)
                    for is_missingness in (False, True)
                )
                scores.append(of_values + np.minimum(of_missingness, 4 * of_values))
            pairs = [pairs[index] for index in np.argsort(-np.concatenate(scores), kind="stable")]
        return [pair for pair in pairs if pair not in tested][:SHORTLIST_SIZE]

    def _compute_scores(self, target: str, is_missingness: bool, terms: np.ndarray) -> np.ndarray:
        regression = self._get_regression(target, is_missingness)
        residuals = np.zeros((len(terms), regression.residuals.shape[1]))
        residuals[regression.mask] = regression.residuals
        return ((terms.T @ residuals) ** 2 / (residuals**2).sum(axis=0)).max(axis=1, initial=0)

    def _get_covariates(self, target: str) -> list[SampledColumn]:
        is_missing = self._targets[target]
        return [
            each
            for each in self.modelled.values()
            if each.is_observed[is_missing].mean() >= MIN_AVAILABILITY
        ]

    def _compute_reverse_r_squared(self, candidate: SampledColumn, target: str) -> float:
        """The partial R² of `candidate` given `target`, the direction of its conditional."""
        column = self.modelled[target]
        mask = candidate.is_observed & column.is_observed
        covariates = self._get_covariates(target)
        regression = PartialRegression(candidate.raw_terms, covariates, mask, self._groups)
        return regression.test_candidate(column, False).r_squared

    def _get_regression(
        self, target: str, is_missingness: bool, available: np.ndarray | None = None
    ) -> PartialRegression:
        """The regression of `target`, or of its missingness, in the `available` rows."""
        is_cached = available is None or available.all()
        if is_cached and (target, is_missingness) in self._regressions:
            return self._regressions[target, is_missingness]
        column = self.modelled[target]
        is_missing = self._targets[target]
        mask = column.is_observed | (is_missing & is_missingness)
        regression = PartialRegression(
            is_missing[:, None].astype(float) if is_missingness else column.linear_terms,
            self._get_covariates(target),
            mask if available is None else mask & available,
            self._groups,
        )
        if is_cached:
            self._regressions[target, is_missingness] = regression
        return regression

    def _test_pair(self, name: str, target: str) -> Relevance | None:
        candidate = self._candidates[name]
        column = self.modelled[target]
        available = candidate.is_observed
        usable_fraction = (available & self._targets[target]).mean()
        observed_count = (available & column.is_observed).sum()
        if not usable_fraction or observed_count < MIN_OBSERVED_ROWS:
            return None
        values = self._get_regression(target, False, available).test_candidate(
            candidate, column.is_quantitative
        )
        if values.p_value > LENIENT_LEVEL:
            return None
        missingness = self._get_regression(target, True, available).test_candidate(candidate, False)
        gain = usable_fraction * values.r_squared
        bias = np.sqrt(gain * missingness.r_squared * available.sum())
        is_confounder = (
            missingness.p_value < LENIENT_LEVEL
            and values.p_value * missingness.p_value < PRODUCT_LEVEL / self._pair_count
            and bias >= MIN_BIAS
        )
        is_proxy = (
            values.p_value < FAMILYWISE_ERROR_RATE / self._pair_count
            and gain >= MIN_INFORMATION_GAIN
        )
        if not (is_confounder or is_proxy):
            return None
        # Both terms are reductions of the mean squared error, in units of the variance.
        priority = float(gain + is_confounder * bias**2)
        is_nonlinear = (
            values.is_nonlinear
            and self._compute_reverse_r_squared(candidate, target) < values.r_squared
        )
        return Relevance(name, target, bool(is_confounder), is_nonlinear, priority)


def _get_rank(relevance: Relevance) -> tuple[float, str, str]:
    """Rounding keeps floating-point error from deciding between equivalent candidates."""
    return -float(f"{relevance.priority:.6g}"), relevance.candidate, relevance.target
