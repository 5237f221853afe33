"""The predictors of each conditional that was not written, in a wide table or with no formula."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bayesimp.data.table import Table
from bayesimp.formula.parser import Formula, build_main_effects_formula
from bayesimp.formula.rule_evaluation import get_recorded_table
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.records import Role
from bayesimp.planning.screening.exact_relations import ExactRelation, find_exact_relation
from bayesimp.planning.screening.regression import BlockMatrix, StepwiseRegression
from bayesimp.planning.support_detection import MIN_TIES_AT_END
from bayesimp.planning.table_width import MAX_NARROW_LEVELS, is_wide_table

# The conditionals share this many slopes in proportion to their missing values, or fewer in a
# short table. Each may have `MIN_SLOPE_LIMIT`.
SLOPE_BUDGET = 2_000
SLOPE_BUDGET_PER_ROW = 10
MIN_SLOPE_LIMIT = 10
# Significant predictors may exceed that limit, up to this many shrunk slopes in one conditional.
MAX_SHRUNK_SLOPES = 1_200
# At most this many slopes are searched for curves and interactions.
MAX_SEARCHED_SLOPES = 25
# The rows for each slope with a wide prior: if it was selected, and if all are kept.
ROWS_PER_SELECTED_SLOPE = 5
ROWS_PER_UNSELECTED_SLOPE = 10
# The expected number of spurious predictors of a value, which take little of the residual variance.
MIN_SPURIOUS_COUNT = 0.1
SPURIOUS_COUNT_PER_ROW = 1 / 300
MAX_SELECTION_LEVEL = 0.05
# The probability of a spurious one among the squares, large factors or predictors of missingness.
FAMILYWISE_LEVEL = 0.05
MAX_MISSINGNESS_PREDICTORS = 10
# Shrunk predictors go if together they explain less than this fraction of the residual variance.
NEGLIGIBLE_VARIANCE = 0.01
# A shrunk predictor that is missing in more of the response's observed rows than this adds values
# to the joint sampling, so it needs this evidence that the shrunk predictors explain something.
MAX_CHEAP_MISSING_FRACTION = 0.03
MIN_LOG_BAYES_FACTOR = 3.0
# The limits of the SD of one shrunk factor's effects, in residual SDs.
FACTOR_SCALE_RANGE = 0.01, 3.0


@dataclass(frozen=True)
class Screening:
    """How a conditional differs from a regression on all preceding columns.

    Its formula has the predictors among which curves and interactions are sought, and the
    `linear_predictors` are added to it afterwards. `ridge_scales` has, for those of them that are
    shrunk, the prior SD of their contribution in residual SDs. `residual_fraction` is the residual
    SD over that of the response.
    """

    linear_predictors: tuple[str, ...] = ()
    ridge_scales: Mapping[str, float] = field(default_factory=dict)
    residual_fraction: float = 1.0
    omitted_count: int = 0
    unpaired_predictors: tuple[str, ...] = ()  # omitted, as never observed with the response
    exact_relation: ExactRelation | None = None


NO_SCREENING = Screening()

type Factorization = list[tuple[Role, Formula]]


def screen_predictors(
    spec: ModelSpec, table: Table, factors: Factorization
) -> tuple[Factorization, dict[str, Screening]]:
    """The factors with their searched predictors, and a record for each that was changed."""
    is_wide = is_wide_table(spec, table)
    if not (is_wide or spec.imputes_whole_table):
        return factors, {}
    written = {formula.response for formula in spec.formulas}
    # The parts of a derived outcome keep every term, as the outcome itself would.
    exempt = {*written, *spec.rules.find_sources([each.response for each in spec.outcomes])}
    formulas = {f.response: f for _, f in factors if f.response not in exempt}
    screen = _PredictorScreen(spec, table, formulas)
    screenings: dict[str, Screening] = {}
    redundant = set()
    for name, formula in formulas.items():
        available = [each for each in formula.predictors if each not in redundant]
        unpaired = screen.find_unpaired_columns(name, available)
        searched = [each for each in available if each not in unpaired]
        screening = NO_SCREENING
        if is_wide and searched:
            searched, screening = screen.select_predictors(name, searched)
        if relation := screen.find_relation(name, searched, screening.linear_predictors):
            redundant.add(name)
            searched = list(relation.predictors)
            screening = Screening(exact_relation=relation)
        elif unpaired:
            omitted_count = screening.omitted_count + len(unpaired)
            screening = replace(
                screening, omitted_count=omitted_count, unpaired_predictors=unpaired
            )
        if screening != NO_SCREENING:
            screenings[name] = screening
        groups = [grouping.ids for grouping in formula.groupings]
        formulas[name] = build_main_effects_formula(name, searched, screen.categorical, groups)
    return [(role, formulas.get(f.response, f)) for role, f in factors], screenings


def _convert_to_scale(ratio: float, slope_count: int, residual_df: int) -> float:
    """The SD of a predictor's effects in residual SDs, from its F statistic `ratio`."""
    excess = max(ratio - 1, slope_count**-0.5)
    return float(np.clip(np.sqrt(excess * slope_count / residual_df), *FACTOR_SCALE_RANGE))


class _PredictorScreen:
    def __init__(self, spec: ModelSpec, table: Table, formulas: Mapping[str, Formula]) -> None:
        self._spec = spec
        # These have values for the screen that are not what a conditional reads.
        self._proxied_names = {*table.rules, *(each.column for each in table.recordings)}
        self._response_table = table.proxy_table
        self._table = table = get_recorded_table(table.proxy_table)
        self._names = {name for formula in formulas.values() for name in formula.columns}
        self.categorical = spec.get_categorical_columns()
        self._recorded_masks = {
            name: ~np.isnan(table.values[name]) | table.get_censored_mask(name)
            for name in self._names
        }
        self._missing_counts = {name: np.isnan(table.values[name]).sum() for name in formulas}

    @cached_property
    def _matrix(self) -> BlockMatrix:
        return BlockMatrix(self._table, self._names, self.categorical)

    def find_unpaired_columns(self, name: str, candidates: Sequence[str]) -> tuple[str, ...]:
        masks = self._recorded_masks
        return tuple(sorted(each for each in candidates if not (masks[each] & masks[name]).any()))

    def find_relation(
        self, name: str, searched: Sequence[str], others: Sequence[str]
    ) -> ExactRelation | None:
        """With too few complete rows for all the predictors, the searched ones may show it."""
        table = self._table
        if (
            table.columns[name].levels
            or name in {*self.categorical, *self._spec.fixed_distributions, *self._spec.auxiliary}
            or name in table.censoring_limits
            or not self._proxied_names.isdisjoint([name, *searched, *others])
            or len(np.unique(table.get_observed_values(name))) < 3
        ):
            return None
        relation = find_exact_relation(name, searched, self.categorical, table)
        if relation is None and others:
            return find_exact_relation(name, [*searched, *others], self.categorical, table)
        return relation

    @cached_property
    def _missingness_predictors(self) -> dict[str, list[str]]:
        """For each incomplete column, the others that predict where it is missing."""
        matrix = self._matrix
        predictors = {}
        for name in matrix.names:
            is_missing = np.isnan(self._table.values[name])
            if not is_missing.any():
                continue
            rows = matrix.select_rows(self._table.get_representative_mask(name))
            indicator = is_missing[matrix.rows[rows], None].astype(float)
            if min(indicator.sum(), (1 - indicator).sum()) < ROWS_PER_SELECTED_SLOPE:
                continue
            candidates = [each for each in matrix.names if each != name]
            regression = StepwiseRegression(matrix, candidates, rows, indicator)
            while len(regression.selected) < MAX_MISSINGNESS_PREDICTORS and (
                best := regression.find_best_candidate(FAMILYWISE_LEVEL / len(candidates))
            ):
                regression.add_predictor(best)
            predictors[name] = regression.selected
        return predictors

    def _find_missingness_links(self, name: str, candidates: Sequence[str]) -> list[str]:
        """Of two columns, the later one's conditional links them, whichever is missing."""
        predictors = self._missingness_predictors
        links = [each for each in predictors.get(name, ()) if each in candidates]
        links += [each for each in sorted(candidates) if name in predictors.get(each, ())]
        return list(dict.fromkeys(links))

    def _list_required_predictors(self, candidates: Sequence[str]) -> list[str]:
        """The outcomes, and the derived columns of a survival outcome or a survey design."""
        spec = self._spec
        outcomes = {formula.response for formula in spec.outcomes}
        return [
            name
            for name in sorted(candidates)
            if name in outcomes or not (name in spec.columns or name.startswith("mean("))
        ]

    def _count_predictors(self, name: str) -> int:
        is_unordered = name in self._matrix.factors and self._table.columns[name].kind != "ordinal"
        return self._matrix.count_slopes(name) if is_unordered else 1

    def _compute_slope_limits(self, name: str, rows: np.ndarray) -> tuple[float, float]:
        """The slopes that the budget allows one linear predictor, and its effective row count."""
        table = self._table
        matrix = self._matrix
        _, counts = np.unique(table.values[name][matrix.rows[rows]], return_counts=True)
        predictor_count = self._count_predictors(name)
        # Where most values are tied, as with a rare event, the others hold the information.
        row_count = min(len(rows), 2 * (len(rows) - int(counts.max(initial=0))))
        budget = min(SLOPE_BUDGET, SLOPE_BUDGET_PER_ROW * len(table))
        proportion = self._missing_counts[name] / max(sum(self._missing_counts.values()), 1)
        limit = max(proportion * budget / predictor_count, MIN_SLOPE_LIMIT / predictor_count**0.25)
        return limit, row_count / predictor_count

    def select_predictors(
        self, name: str, candidates: Sequence[str]
    ) -> tuple[list[str], Screening]:
        """The searched predictors, in the order of `candidates`, and what becomes of the others."""
        table = self._table
        matrix = self._matrix
        is_observed = ~np.isnan(self._response_table.values[name])
        rows = matrix.select_rows(table.get_representative_mask(name) & is_observed)
        limit, row_count = self._compute_slope_limits(name, rows)
        slope_count = sum(map(matrix.count_slopes, candidates))
        keeps_all = slope_count <= min(limit, row_count / ROWS_PER_UNSELECTED_SLOPE)
        if keeps_all and slope_count <= MAX_SEARCHED_SLOPES:
            return list(candidates), NO_SCREENING
        required = self._list_required_predictors(candidates)
        if len(rows) < ROWS_PER_SELECTED_SLOPE:
            return required, Screening(omitted_count=len(candidates) - len(required))
        regression = StepwiseRegression(matrix, candidates, rows, matrix.blocks[name][rows])
        links = self._find_missingness_links(name, candidates)
        max_slopes = min(MAX_SEARCHED_SLOPES, row_count / ROWS_PER_SELECTED_SLOPE)
        predictor_count = self._count_predictors(name)
        if predictor_count >= MAX_NARROW_LEVELS:  # most levels are too rare for wide priors
            max_slopes = 0
        self._select_forward(regression, required, links, max_slopes, 2 * limit)
        searched = [each for each in candidates if each in regression.selected]
        others = [each for each in candidates if each not in searched]
        scales: dict[str, float] = {}
        if others and not keeps_all:
            scales = self._estimate_separate_scales(
                regression, links, MAX_SHRUNK_SLOPES / predictor_count
            )
            spare_count = limit - sum(map(matrix.count_slopes, searched))
            if predictor_count > 1:
                spare_count -= sum(map(matrix.count_slopes, scales))
            scales |= self._estimate_shared_scales(regression, spare_count, matrix.rows[rows])
        kept = [each for each in candidates if keeps_all or each in searched or each in scales]
        for each in kept:
            if each not in (*scales, *required) and self._is_separating(each, name, is_observed):
                ratio = regression.marginal_ratios[regression.candidates.index(each)]
                scales[each] = _convert_to_scale(ratio, matrix.count_slopes(each), len(rows))
        searched = [each for each in searched if each not in scales]
        return searched, Screening(
            tuple(each for each in kept if each not in searched),
            scales,
            float(np.sqrt(regression.residual_fraction)) if scales else 1.0,
            len(candidates) - len(kept),
        )

    def _is_separating(self, predictor: str, name: str, is_observed: np.ndarray) -> bool:
        """Whether `predictor` is a factor with a level whose effect the data do not bound.

        Such a level lacks a level of an unordered response, or has only an extreme value that is
        tied. Wide priors would leave the posterior far from normal, and imputations overconfident.
        """
        table = self._table
        if self._matrix.count_slopes(predictor) < 2 or predictor not in self._matrix.factors:
            return False
        is_paired = is_observed & ~np.isnan(table.values[predictor])
        y = self._response_table.values[name][is_paired]
        codes = np.unique_inverse(table.values[predictor][is_paired]).inverse_indices
        values, counts = np.unique_counts(y)
        if self._count_predictors(name) > 1:
            masks = [y == value for value in values]
        else:
            is_end = np.isin(np.arange(len(values)), [0, len(values) - 1])
            masks = [y != end for end in values[is_end & (counts >= MIN_TIES_AT_END)]]
        return any(not np.bincount(codes, mask).all() for mask in masks)

    def _select_forward(
        self,
        regression: StepwiseRegression,
        required: Sequence[str],
        links: Sequence[str],
        max_slopes: float,
        max_value_slopes: float,
    ) -> None:
        """Add the `required` predictors, and then `links` and significant ones while they fit."""

        def count_spare_slopes() -> float:
            return max_slopes - sum(map(self._matrix.count_slopes, regression.selected))

        for name in required:
            regression.add_predictor(name)
        for name in links:
            if name not in required and self._matrix.count_slopes(name) <= count_spare_slopes() / 2:
                regression.add_predictor(name)
        max_slopes = min(max_slopes, max_slopes - count_spare_slopes() + max_value_slopes)
        candidate_count = len(regression.candidates)
        spurious_count = max(MIN_SPURIOUS_COUNT, SPURIOUS_COUNT_PER_ROW * regression.residual_df)
        level = min(spurious_count / candidate_count, MAX_SELECTION_LEVEL)
        while best := regression.find_best_candidate(level, count_spare_slopes()):
            regression.add_predictor(best)
        p_values = regression.test_curvatures()
        for index in np.argsort(p_values, kind="stable"):
            if p_values[index] > FAMILYWISE_LEVEL / candidate_count or count_spare_slopes() < 1:
                break
            if regression.candidates[index] not in regression.selected:
                regression.add_predictor(regression.candidates[index])

    def _estimate_separate_scales(
        self, regression: StepwiseRegression, links: Sequence[str], spare_count: float
    ) -> dict[str, float]:
        """Shrink the links and significant factors that did not fit, and add them to `regression`.

        Each has its own scale, from its F statistic as in an analysis of variance.
        """
        scales: dict[str, float] = {}
        level = FAMILYWISE_LEVEL / len(regression.candidates)
        pending = [name for name in links if name not in regression.selected]
        while len(scales) < MAX_MISSINGNESS_PREDICTORS and (
            name := pending.pop(0)
            if pending
            else regression.find_best_candidate(level, spare_count)
        ):
            slope_count = self._matrix.count_slopes(name)
            if slope_count > spare_count:
                continue
            spare_count -= slope_count
            ratio = regression.compute_variance_ratios()[regression.candidates.index(name)]
            scales[name] = _convert_to_scale(ratio, slope_count, regression.residual_df)
            regression.add_predictor(name)
        return scales

    def _estimate_shared_scales(
        self, regression: StepwiseRegression, spare_count: float, rows: np.ndarray
    ) -> dict[str, float]:
        """A ridge on the remaining candidates, of which those with the most correlation stay.

        The scale comes from all of them, so that keeping the strongest does not inflate it.
        """
        order = np.argsort(-regression.marginal_ratios, kind="stable")
        ranked = [regression.candidates[index] for index in order]
        remaining = [name for name in ranked if name not in regression.selected]
        if not remaining or spare_count < 1:
            return {}
        variance, log_bayes_factor = regression.estimate_ridge(remaining)
        slope_counts = {}
        for name in remaining:
            slope_count = self._matrix.count_slopes(name)
            is_cheap = np.mean(~self._recorded_masks[name][rows]) <= MAX_CHEAP_MISSING_FRACTION
            if slope_count <= spare_count and (is_cheap or log_bayes_factor > MIN_LOG_BAYES_FACTOR):
                slope_counts[name] = slope_count
                spare_count -= slope_count
        is_truncated = len(slope_counts) < len(remaining)
        if is_truncated and variance * sum(slope_counts.values()) < NEGLIGIBLE_VARIANCE:
            return {}
        return {name: float(np.sqrt(variance * count)) for name, count in slope_counts.items()}
