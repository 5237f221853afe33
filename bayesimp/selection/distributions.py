"""The best distribution for a numeric column, among candidates that all impute possible values."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bayesimp.formula.design import Feature
from bayesimp.formula.expression import evaluate_expr, make_column
from bayesimp.planning.choices import Distribution, drop_knots_beyond, propose_transformation
from bayesimp.planning.records import Response
from bayesimp.planning.specification_tests import (
    MIN_SPLINE_VALUES,
    run_normality_test,
)
from bayesimp.planning.support_detection import MIN_TIES_AT_END, Support
from bayesimp.selection.forward_search import (
    LOGISTIC_FITTER,
    POISSON_FITTER,
    ForwardSearch,
    SelectionResult,
)
from bayesimp.selection.scoring import PARAMETER_PENALTY, CandidateScorer, ScoredCandidate

# The normal model is kept, with no comparison, above this p-value of a test of its residuals.
NORMALITY_LEVEL = 0.25
# It is also kept unless another gains this much, in all or for each row.
MIN_GAIN = 2.5
MIN_GAIN_PER_ROW = 0.0005
# With more mass than this outside a column's limits, a normal model is compared with the others.
MAX_OUTSIDE_MASS = 0.001
# Rounding to a step of more residual SDs than this would add over 3% to their variance.
MAX_ROUNDED_STEP = 0.6
# Values below a detection limit are taken as positive, unless a normal beats a log-normal by this.
MIN_UNBOUNDED_GAIN = 4.0
# Whole numbers that stay above this are measurements, for which a delta in units must work.
MAX_SMALLEST_COUNT = 2
# A mixture needs this many distinct values, and this many rows for each coefficient.
MIN_MIXTURE_VALUES = 40
MIN_MIXTURE_ROWS = 15
# A density can collapse onto a value that more than this proportion of the rows share.
MAX_TIED_PROPORTION = 0.1
# Each part of a two-part model needs this many rows, and this many for each slope.
MIN_PART_ROWS = 15
MIN_PART_ROWS_PER_SLOPE = 4
# A candidate is fitted unless an approximate upper bound on its score is this far below the best.
SCREENING_MARGIN = 3.0


@dataclass(frozen=True, eq=False)
class DistributionSearch:
    """`response` is that of the linear conditional, whose scale the location families keep.

    If `is_restricted`, no location-scale, bounded or two-part family is a candidate. Nor is any
    of `excluded_families`, except the transformation. The search fills `scores` with each family's
    score, or with its upper bound if that ruled out a fit.
    """

    response: Response
    support: Support
    search: ForwardSearch
    scorer: CandidateScorer
    is_restricted: bool = False
    excluded_families: Collection[str] = ()
    scores: dict[str, float] = field(default_factory=dict)
    _candidates: list[ScoredCandidate] = field(default_factory=list)

    @cached_property
    def _values(self) -> np.ndarray:
        return self.search.columns[self.response.column][self.search.rows]

    @cached_property
    def _left(self) -> Feature:
        response = self.response
        label = response.untruncated_family.format_response_label(response.label)
        return Feature(label, response.expr)

    @cached_property
    def _column(self) -> Feature:
        return Feature(self.response.column, make_column(self.response.column))

    @property
    def _is_censored(self) -> bool:
        return self.response.column in self.search.candidates.table.censoring_limits

    def _propose_family(self, family: str, left: Feature, reason: str = "") -> Distribution:
        support = self.support
        return Distribution(family, left, reason, support.natural_limits, support.empirical_limits)

    @cached_property
    def _location_terms(self) -> SelectionResult:
        y = evaluate_expr(self._left.expr, {self.response.column: self._values})
        is_log = self._left.expr.op == "log"
        return self.search.select_log_link_terms(y) if is_log else self.search.select_terms(y)

    @cached_property
    def _is_coarse(self) -> bool:
        """Whether the lattice is too coarse for a continuous density, apart from tied ends."""
        is_inner = ~np.isin(self._values, self.support.tied_ends)
        if not self.support.step or is_inner.sum() < 3:
            return bool(self.support.step)
        inner = self._values[is_inner]
        residuals = self.search.select_rows(is_inner).select_terms(inner, max_added=0).residuals
        return bool(self.support.step > MAX_ROUNDED_STEP * residuals.std())

    @cached_property
    def _scaled_terms(self) -> SelectionResult:
        return self.search.select_scale_terms(self._location_terms)

    @cached_property
    def _linear(self) -> Feature:
        family = self.response.untruncated_family
        return Feature(self.response.label, family.get_left_side(self.response.expr))

    @cached_property
    def _normal(self) -> ScoredCandidate | None:
        distribution = self._propose_family(self.response.untruncated_family.name, self._linear)
        return self.scorer.score_candidate(distribution, self._location_terms)

    @property
    def _normal_margin(self) -> float:
        return max(MIN_GAIN, MIN_GAIN_PER_ROW * len(self._values))

    def select_distribution(self) -> ScoredCandidate | None:
        """None if no candidate can be fitted."""
        family = self.response.untruncated_family
        allows_normal = not (family.name in self.excluded_families or self._is_coarse)
        if allows_normal and self._is_normal_adequate():
            return self._normal
        self._add_other_candidates()
        if allows_normal:
            self._add_candidate(self._normal, self._normal_margin)
        ranked = sorted(self._candidates, key=lambda each: -each.score)
        plannable = (each for each in ranked if self.scorer.can_plan(each.distribution))
        return next(plannable, None) or self._normal

    def _add_candidate(self, candidate: ScoredCandidate | None, bonus: float = 0.0) -> None:
        if candidate:
            self._candidates.append(candidate._replace(score=candidate.score + bonus))
            self.scores[candidate.distribution.family] = candidate.score + bonus

    def _is_contender(self, family: str, bound: float) -> bool:
        """Whether a score of about `bound` at most could be the best. If not, it is recorded."""
        if any(each.score > bound + SCREENING_MARGIN for each in self._candidates):
            self.scores[family] = bound
            return False
        return True

    def _is_normal_adequate(self) -> bool:
        """A curve or a changing spread can mean that another scale is simpler."""
        return (
            not np.isfinite(self.support.tied_ends).any()
            and not self.support.is_bounded
            and not (self._location_terms.added_terms or self._scaled_terms.scale_terms)
            and run_normality_test(self._scaled_terms.residuals) > np.log(NORMALITY_LEVEL)
            and self._normal is not None
            and self._normal.compute_outside_mass() < MAX_OUTSIDE_MASS
        )

    def _add_other_candidates(self) -> None:
        """The likely winners come first, so that bounds rule out more of the others."""
        score_candidate = self.scorer.score_candidate
        support = self.support
        excluded = self.excluded_families
        is_untransformed = self._left.expr == self._column.expr
        log_terms = None
        if is_untransformed and support.is_positive:
            log_terms = self.search.select_log_link_terms(np.log(self._values))
            log_terms = None if log_terms.extrapolates else log_terms
        transformation = self._score_transformation(log_terms)
        self._add_candidate(transformation)
        if log_terms and not (self._is_coarse or "lognormal" in excluded):
            self._add_lognormal_candidate(log_terms)
        if not (self._is_coarse or self.is_restricted):
            self._add_location_scale_candidates()
            is_bounded = is_untransformed and support.is_bounded
            if transformation and is_bounded and "bounded" not in excluded:
                reason = support.describe_values(False)
                bounded = self._propose_family("bounded", self._column, reason)
                self._add_candidate(score_candidate(bounded, transformation.selection))
            if transformation and support.tied_ends[0] == 0 and "twopart" not in excluded:
                predictions = transformation.selection.cluster_predictions
                self._add_candidate(self._score_two_part(predictions))
        is_count = support.step == 1 and support.possible_values.lower in (0, 1)
        if is_untransformed and is_count and self._values.min() <= MAX_SMALLEST_COUNT:
            for candidate in self._iter_count_candidates():
                self._add_candidate(candidate)

    def _add_lognormal_candidate(self, log_terms: SelectionResult) -> None:
        """For a censored column, also a normal model with no lower bound, if it is much better."""
        scorer = self.scorer
        positive = self._propose_family("lognormal", self._column, "always positive")
        lognormal = scorer.score_candidate(positive, log_terms)
        self._add_candidate(lognormal)
        if lognormal and self._is_censored:
            unbounded = scorer.score_candidate(
                Distribution(self.response.family, self._linear), self._location_terms
            )
            if unbounded and unbounded.score > lognormal.score + MIN_UNBOUNDED_GAIN:
                self._add_candidate(unbounded, self._normal_margin)

    def _score_transformation(self, log_terms: SelectionResult | None) -> ScoredCandidate | None:
        """Terms are sought on the scale of a first fit with the initial terms."""
        search = self.search
        if log_terms and log_terms.log_terms:
            search = search.with_log_transforms()
        lowest, highest = evaluate_expr(
            self._left.expr, {self.response.column: np.sort(self._values)[[0, -1]]}
        )
        left = Feature(self.response.label, self._left.expr) if lowest < highest else self._column
        support = self.support
        if self._is_censored and support.step != 1:
            support = support._replace(possible_values=replace(support.possible_values, step=0.0))
        distribution = propose_transformation(
            left, support, self._values, self._is_coarse, allows_log=log_terms is not None
        )
        if self._is_censored:
            observed = search.candidates.table.get_observed_values(self.response.column)
            distribution = drop_knots_beyond(distribution, observed)
        initial = SelectionResult(
            search.initial_terms, [], self._values, np.zeros((len(search.rows), 0))
        )
        first = self.scorer.score_candidate(distribution, initial)
        if first is None:
            return None
        selection = search.select_terms(first.compute_working_response())
        selection.log_terms = search.candidates.log_terms
        if selection.added_terms or search.cluster_effects:
            return self.scorer.score_candidate(distribution, selection)
        return first._replace(selection=selection)

    def _add_location_scale_candidates(self) -> None:
        """Heavy tails on a log scale would leave the column with next to no mean."""
        families = {"skewed", "varying", "mixture"}.difference(self.excluded_families)
        # These need Gibbs updates, which mix slowly if the value is unknown in every row.
        is_latent = self.search.candidates.table.columns[self.response.column].recording is not None
        if self._left.expr.op == "log" or self._has_point_mass or is_latent:
            families -= {"skewed", "mixture"}
        if "skewed" in families:
            self._add_candidate(self._score_shape("skewed", "skewed or heavy-tailed residuals"))
        has_varying = "varying" in families and self._scaled_terms.scale_terms
        if has_varying and self._is_contender("varying", self._compute_varying_bound()):
            self._add_candidate(self._score_shape("varying"))
        if "mixture" in families and self._allows_mixture(self._scaled_terms):
            self._add_mixture_candidate()

    def _add_mixture_candidate(self) -> None:
        """It has no bound: least squares hides modes whose probabilities depend on predictors."""
        mixture = self._score_shape("mixture", "residuals with several modes")
        penalty = np.log(len(self._values))
        if mixture and mixture.has_distinct_modes:  # overlapping or spiked ones would not mix
            self._add_candidate(mixture, -penalty)
        elif mixture:
            self.scores["mixture"] = mixture.score - penalty

    def _score_shape(self, family: str, reason: str = "") -> ScoredCandidate | None:
        distribution = self._propose_family(family, self._left, reason)
        return self.scorer.score_candidate(distribution, self._scaled_terms)

    def _compute_varying_bound(self) -> float:
        """The skewed family contains this one, and has two more parameters."""
        if "skewed" not in self.scores or self._is_censored:
            return np.inf
        return self.scores["skewed"] + 2 * PARAMETER_PENALTY

    def _allows_mixture(self, scaled: SelectionResult) -> bool:
        """Otherwise a component could settle on a tied value, or on rows that the terms fit."""
        coefficient_count = 1 + sum(len(term.exprs) for term in scaled.terms)
        counts = np.unique(self._values, return_counts=True)[1]
        return bool(
            len(counts) >= MIN_MIXTURE_VALUES
            and counts.max() <= MAX_TIED_PROPORTION * len(self._values)
            and len(self._values) >= MIN_MIXTURE_ROWS * coefficient_count
        )

    @cached_property
    def _has_point_mass(self) -> bool:
        """Whether one value is so common that a residual density could collapse onto it."""
        counts = np.unique(self._values, return_counts=True)[1]
        return bool(
            counts.max() > max(MAX_TIED_PROPORTION * len(self._values), 3 * np.sort(counts)[-2])
        )

    def _score_two_part(self, cluster_predictions: np.ndarray) -> ScoredCandidate | None:
        selection = select_two_part_terms(self.search, self._values)
        if selection is None:
            return None
        return self.scorer.score_candidate(
            self._propose_family("twopart", self._column, "amounts that are often zero"),
            replace(selection, cluster_predictions=cluster_predictions),
        )

    def _iter_count_candidates(self) -> Iterator[ScoredCandidate | None]:
        families = [f for f in ("poisson", "negativebinomial") if f not in self.excluded_families]
        if not families:
            return
        if np.isfinite(self.support.tied_ends[1]) and self._values.mean() > self._values.max() / 2:
            return
        selection = self.search.select_log_link_terms(self._values, POISSON_FITTER)
        has_common_top = (self._values == self.support.tied_ends[1]).sum() >= MIN_TIES_AT_END
        lowest = self.support.empirical_limits[0]
        if not self._is_censored:
            lowest = self.support.possible_values.lower  # 1 unless a 0 is observed
        for family in () if selection.extrapolates else families:
            distribution = self._propose_family(family, self._column, "counts")
            limits = (lowest, distribution.limits[1] if has_common_top else np.inf)
            bounds = distribution.bounds if has_common_top else (0.0, np.inf)
            distribution = replace(distribution, bounds=bounds, limits=limits)
            yield self.scorer.score_candidate(distribution, selection)


def select_two_part_terms(search: ForwardSearch, values: np.ndarray) -> SelectionResult | None:
    """Each part gets the terms of both. None if either part has too few rows."""
    is_positive = values > 0
    slope_count = sum(len(term.exprs) for term in search.initial_terms)
    min_row_count = max(MIN_PART_ROWS, MIN_PART_ROWS_PER_SLOPE * slope_count)
    if is_positive.sum() < min_row_count or len(np.unique(values)) < MIN_SPLINE_VALUES / 2:
        return None
    amounts = search.select_rows(is_positive)
    y = np.log(values[is_positive])
    selection = amounts.select_log_link_terms(y)
    if selection.extrapolates:
        return None
    if (~is_positive).sum() >= min_row_count:
        zeros = search.with_log_transforms() if selection.log_terms else search
        combined = zeros.select_terms(1.0 * is_positive, LOGISTIC_FITTER, selection)
        if not amounts.has_extreme_predictions(combined, y):
            return replace(combined, log_terms=selection.log_terms)
    return selection
