"""The choice for one column: its terms, its distribution and its random slopes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayesimp.data.table import Table
from bayesimp.formula.design import Feature
from bayesimp.formula.expression import evaluate_expr, make_column
from bayesimp.formula.expression_analysis import REAL_LINE
from bayesimp.formula.function_calls import is_call
from bayesimp.formula.parser import Formula, parse_formula
from bayesimp.formula.syntax_tree import quote_if_needed
from bayesimp.formula.term_expansion import format_term
from bayesimp.numerics.normal import compute_normal_scores
from bayesimp.planning.choices import ConditionalChoice, Distribution
from bayesimp.planning.draft import ModelDraft
from bayesimp.planning.possible_values import PossibleValues
from bayesimp.planning.rules.model_rules import list_analysis_terms
from bayesimp.planning.screening.screen import NO_SCREENING
from bayesimp.planning.specification_tests import CandidateTerm, CandidateTerms
from bayesimp.planning.support_detection import Support
from bayesimp.selection.cluster_effects import ClusterEffects, select_random_slopes
from bayesimp.selection.distributions import (
    MAX_OUTSIDE_MASS,
    DistributionSearch,
    select_two_part_terms,
)
from bayesimp.selection.forward_search import (
    LOGISTIC_FITTER,
    POISSON_FITTER,
    ForwardSearch,
    SelectionResult,
)
from bayesimp.selection.scoring import CandidateScorer
from bayesimp.selection.term_values import TermValues

MIN_ROWS = 10
# With fewer degrees of freedom, only the normal model's prior keeps the residuals from vanishing.
MIN_RESIDUAL_DF = 5
# With fewer rows than this for each predictor, the column's values are judged without them.
MIN_ROWS_PER_PREDICTOR = 3
# A covariate with this many scores is ordinal, or with the larger number if many are the top one.
MAX_ORDINAL_LEVELS = 7
MAX_LEVELS_WITH_CEILING = 11
# A count's largest value holds less than this proportion.
SPARSE_TAIL_PROPORTION = 0.03
# With no formula and fewer rows, a residual shape is too poorly determined for its chains to mix.
MIN_FLEXIBLE_ROWS = 100
RANDOM_SLOPE_LEVEL = 0.02
# In smaller clusters, a column of levels says too little about a random slope for chains to mix.
# A random intercept alone also seems to give slopes, because extreme clusters stay at one level.
MIN_LEVEL_SLOPE_ROWS = 20
# On completed data, a family can recover this much score, and this much for each row they add.
MAX_SCORE_DEFICIT = 8.0
DEFICIT_PER_IMPUTED_ROW = 0.03


@dataclass(frozen=True)
class WorkingData:
    """`columns` have no missing values. `known_masks` marks the cells that carry information.

    `proxy_columns` hold proxies for true values, given which a linear relation can look curved.
    """

    columns: Mapping[str, np.ndarray]
    known_masks: Mapping[str, np.ndarray]
    proxy_columns: frozenset[str] = frozenset()

    @cached_property
    def term_values(self) -> TermValues:
        return TermValues(self.columns)

    def get_term_mask(self, name: str, table: Table) -> np.ndarray:
        """The rows in which the column is known as a predictor, which reads it through any rule."""
        if name not in table.rules:
            return self.known_masks[name]
        value = table.rules[name].value
        known = {n: np.where(self.known_masks[n], self.columns[n], np.nan) for n in value.columns}
        return ~np.isnan(evaluate_expr(value, known))


@dataclass(frozen=True, eq=False)
class ConditionalSelector:
    """`added_predictors` join those of the column's formula, and all of an outcome's terms stay."""

    draft: ModelDraft
    name: str
    candidates: CandidateTerms
    significance_level: float
    added_predictors: Sequence[str] = ()
    is_restricted: bool = False  # to the distributions whose predictors need no Gibbs updates

    @property
    def predictors(self) -> list[str]:
        return sorted({*self.draft.formulas[self.name].predictors, *self.added_predictors})

    @property
    def _is_outcome(self) -> bool:
        return self.draft.roles[self.name] == "outcome"

    def select_conditional(
        self,
        data: WorkingData,
        positive: Collection[str],
        previous: ConditionalChoice | None = None,
    ) -> ConditionalChoice:
        """The predictors in `positive` may enter by their logs.

        Families that were far behind in the `previous` choice are not compared again.
        """
        search = self.build_search(data, positive)
        values = data.columns[self.name][search.rows]
        support = self._get_open_support(values)
        possible_values = support.possible_values if support else None
        screening = self.draft.screenings.get(self.name, NO_SCREENING)
        if not len(values) or screening.exact_relation:
            return ConditionalChoice(possible_values=possible_values)
        slope_count = sum(len(self.candidates.get_main_effect(n).exprs) for n in self.predictors)
        if len(values) < max(MIN_ROWS, slope_count + MIN_RESIDUAL_DF) or np.ptp(values) == 0:
            choice = self._build_choice(search, search.select_terms(values, max_added=0), None)
            return replace(choice, possible_values=possible_values)
        search = replace(search, cluster_effects=self._select_cluster_effects(search, values))
        family = self.draft.responses[self.name].untruncated_family
        if family.is_multinomial and self._has_linear_predictors:
            # A spline that is found for one level enters the predictors of all levels.
            search = replace(search, level_codes=np.unique_inverse(values).inverse_indices)
        if support is None:
            selection = _select_family_terms(search, self.draft, self.name, values)
            return self._build_choice(search, selection, None)
        if self._is_short_scale():
            reason = f"scores from {values.min():g} to {values.max():g}"
            ordinal = Distribution("ordinal", Feature(self.name, make_column(self.name)), reason)
            selection = _select_level_terms(search, np.unique_inverse(values)[1], is_ordinal=True)
            return self._build_choice(search, selection, ordinal)
        imputed_count = self.mask_imputed_rows(data.known_masks).sum()
        limit = MAX_SCORE_DEFICIT + DEFICIT_PER_IMPUTED_ROW * imputed_count
        deficits = previous.score_deficits if previous else {}
        excluded = {family: deficit for family, deficit in deficits.items() if deficit > limit}
        choice = self._select_numeric_conditional(search, support, excluded)
        if self._has_arbitrary_values(data, search.rows):
            return replace(choice, score_deficits={})
        return replace(choice, score_deficits={**excluded, **choice.score_deficits})

    def mask_imputed_rows(self, known_masks: Mapping[str, np.ndarray]) -> np.ndarray:
        """The rows that inform this conditional, and in which it reads an imputed value."""
        table = self.draft.table
        is_imputed = [
            known_masks[name] & np.isnan(table.values[name])
            for name in (self.name, *self.predictors)
        ]
        is_known = known_masks[self.name] & table.get_representative_mask(self.name)
        return is_known & np.any(is_imputed, axis=0)

    def _has_arbitrary_values(self, data: WorkingData, rows: np.ndarray) -> bool:
        """Whether `rows` hold hot-deck values or proxies, on which scores can be far off."""
        return any(
            name in data.proxy_columns or not data.get_term_mask(name, self.draft.table)[rows].all()
            for name in (self.name, *self.predictors)
        )

    def _get_open_support(self, values: np.ndarray) -> Support | None:
        """The support of a numeric column whose distribution may be chosen, or else None."""
        spec = self.draft.spec
        support = self.draft.supports.get(self.name)
        response = self.draft.responses[self.name]
        if (
            support is None
            or self.name in spec.fixed_distributions
            or response.inverse is None
            or response.untruncated_family.is_discrete
        ):
            return None
        if self.is_censored and (values < support.natural_limits[0]).any():
            # The previous choice found that values below the detection limit can be negative.
            return Support(possible_values=support.possible_values.remove_limits())
        return support

    def _select_numeric_conditional(
        self, search: ForwardSearch, support: Support, excluded_families: Collection[str]
    ) -> ConditionalChoice:
        response = self.draft.responses[self.name]
        scorer = CandidateScorer(self.draft, self.name, search)
        is_small = self.draft.spec.imputes_whole_table and len(search.rows) < MIN_FLEXIBLE_ROWS
        is_restricted = self.is_restricted or is_small or self._has_linear_predictors
        distributions = DistributionSearch(
            response, support, search, scorer, is_restricted, excluded_families
        )
        best = distributions.select_distribution()
        if best is None:
            linear = search.select_terms(search.columns[self.name][search.rows], max_added=0)
            choice = self._build_choice(search, linear, None)
            return replace(choice, possible_values=support.possible_values)
        possible_values: PossibleValues | None = support.possible_values
        if best.distribution.family in ("poisson", "negativebinomial"):
            possible_values = None  # a round maximum does not apply to a count
        elif best.distribution.limits == REAL_LINE != support.empirical_limits:
            possible_values = support.possible_values.remove_limits()
        distribution: Distribution | None = best.distribution
        if best.distribution.family == response.family:
            # Rounding to the possible values confines a normal model with little mass outside.
            needs_limits = best.compute_outside_mass() > MAX_OUTSIDE_MASS
            needs_limits &= self.is_censored or not self._is_outcome
            limited = replace(best.distribution, reason=support.describe_values(False))
            distribution = limited if needs_limits else None
        choice = self._build_choice(search, best.selection, distribution)
        deficits = {family: best.score - score for family, score in distributions.scores.items()}
        return replace(choice, possible_values=possible_values, score_deficits=deficits)

    @property
    def _has_linear_predictors(self) -> bool:
        """Whether terms follow that the search does not see, and that could change any shape."""
        return bool(self.draft.screenings.get(self.name, NO_SCREENING).linear_predictors)

    @property
    def is_censored(self) -> bool:
        return self.name in self.draft.table.censoring_limits

    def build_search(self, data: WorkingData, positive: Collection[str] = ()) -> ForwardSearch:
        """On the rows where the predictors are known too, if there are enough of those."""
        table = self.draft.table
        names = self.predictors
        is_cell = table.get_representative_mask(self.name) & ~table.get_skipped_mask(self.name)
        is_known = is_cell & (data.known_masks[self.name] | table.get_censored_mask(self.name))
        has_predictors = np.all(
            [is_cell, *(data.get_term_mask(name, table) for name in names)], axis=0
        )
        min_row_count = MIN_ROWS_PER_PREDICTOR * len(names)
        mask = is_known & has_predictors
        if mask.sum() < max(2 * min_row_count, 2 * MIN_ROWS, is_known.sum() / 10):
            mask = is_known
        required_terms = None
        if self._is_outcome:
            design = self.draft.designs[self.name]
            exprs = [*(feature.expr for feature in design.features), *filter(None, [design.offset])]
            added = map(self.candidates.get_main_effect, self.added_predictors)
            required_terms = [CandidateTerm("", (), tuple(exprs)), *added]
        if mask.sum() < min_row_count:
            names = []
            required_terms = None
        # Until they are imputed, censored cells hold arbitrary values, which would suggest a curve.
        has_arbitrary_values = (is_known & ~data.known_masks[self.name]).any()
        has_arbitrary_values |= not data.proxy_columns.isdisjoint(names)
        return ForwardSearch(
            self.candidates,
            data.term_values,
            names,
            positive,
            np.flatnonzero(mask),
            np.flatnonzero(has_predictors & ~is_known),
            np.isnan(table.proxy_table.values[self.name]) & ~table.get_censored_mask(self.name),
            np.finfo(float).tiny if has_arbitrary_values else self.significance_level,
            required_terms,
        )

    def _is_short_scale(self) -> bool:
        """Whether a covariate has few enough scores for a cutpoint each, and is no count."""
        observed = self.draft.table.get_observed_values(self.name)
        if self._is_outcome or self.is_censored or (observed != observed.round()).any():
            return False
        levels, sizes = np.unique(observed, return_counts=True)
        is_top_common = sizes[-1] >= SPARSE_TAIL_PROPORTION * len(observed)
        has_ceiling = is_top_common and sizes[-1] >= sizes[-2]
        max_level_count = MAX_LEVELS_WITH_CEILING if has_ceiling else MAX_ORDINAL_LEVELS
        return bool(np.ptp(levels) < max_level_count and (is_top_common or levels[0] != 0))

    def _select_cluster_effects(
        self, search: ForwardSearch, values: np.ndarray
    ) -> list[ClusterEffects]:
        """For each grouping. One with only an intercept may gain slopes on complete numbers."""
        table = self.draft.table
        groupings = self.draft.formulas[self.name].groupings
        if not groupings:
            return []
        numeric = {
            name: table.values[name]
            for name in search.predictors
            if table.columns[name].kind == "numeric"
            and name not in self.candidates.categorical
            and not np.isnan(table.values[name]).any()
        }
        scores = compute_normal_scores(values)
        residuals = search.select_terms(scores).residuals
        family = self.draft.responses[self.name].untruncated_family
        effects = []
        for grouping in groupings:
            codes = table.groups[grouping.group].codes
            names = [name for name in grouping.formula.predictors if name in numeric]
            mean_size = len(search.rows) / len(table.groups[grouping.group])
            is_coarse = family.has_finite_support and mean_size < MIN_LEVEL_SLOPE_ROWS
            if not (family.is_multinomial or is_coarse) and self._is_intercept_only(grouping.group):
                columns = {name: column[search.rows] for name, column in numeric.items()}
                names = select_random_slopes(
                    codes[search.rows], residuals, columns, RANDOM_SLOPE_LEVEL / len(groupings)
                )
            effects.append(ClusterEffects(codes, {name: numeric[name] for name in names}))
        return effects

    def _is_intercept_only(self, group: str) -> bool:
        groupings = self.draft.formulas[self.name].groupings
        return not any(each.formula.predictors for each in groupings if each.group == group)

    def _build_choice(
        self, search: ForwardSearch, selection: SelectionResult, distribution: Distribution | None
    ) -> ConditionalChoice:
        formula = self.draft.formulas[self.name]
        slopes = {
            grouping.group: list(effects.slopes)
            for grouping, effects in zip(formula.groupings, search.cluster_effects, strict=False)
            if effects.slopes and self._is_intercept_only(grouping.group)
        }
        log_terms = {} if self._is_outcome else selection.log_terms
        reasons = [distribution.reason] if distribution and distribution.reason else []
        reasons += [f"a spread that changes with {t.columns[0]}" for t in selection.scale_terms]
        term_reasons = [f"a link to {name}" for name in self.added_predictors]
        term_reasons += [
            f"the {'log' if term.startswith('log') else 'arcsinh'} of {name}, which has a long tail"
            for name, term in log_terms.items()
        ]
        term_reasons += dict.fromkeys(map(str, selection.added_terms))
        term_reasons += [
            f"slopes on {' and '.join(names)} that differ by {group}"
            for group, names in slopes.items()
        ]
        scale_terms = [term.text for term in selection.scale_terms]
        is_changed = bool(term_reasons or (self._is_outcome and (reasons or distribution)))
        terms = self._list_term_texts(search, selection, keeps_offset=distribution is None)
        return ConditionalChoice(
            reasons=(*reasons, *term_reasons),
            formula=self._parse_terms([*terms, *_format_groupings(formula, slopes)])
            if is_changed
            else None,
            distribution=distribution,
            scale_formula=self._parse_terms(scale_terms) if scale_terms else None,
        )

    def _list_term_texts(
        self, search: ForwardSearch, selection: SelectionResult, keeps_offset: bool
    ) -> list[str]:
        """On another scale than the formula's, an offset needs a coefficient."""
        formula = self.draft.formulas[self.name]
        texts = [term.text for term in selection.terms if term.text]
        if search.predictors and not self._is_outcome:
            analysis_terms = list_analysis_terms(self.name, self.draft.spec)
            return list(dict.fromkeys([*texts, *map(format_term, analysis_terms)]))
        written = [
            f"I({term[0].args[0].text})"
            if is_call(term[0], "offset") and not keeps_offset
            else format_term(term)
            for term in formula.written_terms
        ]
        added = [self.candidates.get_main_effect(name).text for name in self.added_predictors]
        return list(dict.fromkeys([*written, *added, *texts]))

    def _parse_terms(self, terms: Sequence[str]) -> Formula:
        formula = self.draft.formulas[self.name]
        left = quote_if_needed(self.name) if formula.left.kind == "name" else formula.left.text
        ids = [name for grouping in formula.groupings for name in grouping.ids]
        indicated = formula.missing_indicators.values()
        return parse_formula(
            f"{left} ~ {' + '.join(terms) or 1}", [*self.draft.table.columns, *ids, *indicated]
        )


def _format_groupings(formula: Formula, slopes: Mapping[str, Sequence[str]]) -> list[str]:
    texts = []
    for grouping in formula.groupings:
        terms = [str(int(grouping.formula.intercept)), *map(format_term, grouping.formula.terms)]
        terms += map(quote_if_needed, slopes.get(grouping.group, ()))
        ids = ":".join(map(quote_if_needed, grouping.ids))
        texts.append(f"({' + '.join(terms)} {'|' if grouping.correlated else '||'} {ids})")
    return texts


def _select_family_terms(
    search: ForwardSearch, draft: ModelDraft, name: str, values: np.ndarray
) -> SelectionResult:
    """The terms for a family that is fixed, on the scale of its link."""
    response = draft.responses[name]
    family = response.untruncated_family
    y = evaluate_expr(response.expr, search.columns)[search.rows]
    if family.has_finite_support:
        return _select_level_terms(search, y, family.is_ordinal)
    if family.has_spline:
        return search.select_terms(compute_normal_scores(y))
    if family.is_discrete:
        return search.select_log_link_terms(y, POISSON_FITTER)
    if family.has_point_mass:
        return select_two_part_terms(search, values) or search.select_terms(y, max_added=0)
    y = y if family.support == REAL_LINE else np.log(y)
    return search.select_log_link_terms(y) if family.link.name == "log" else search.select_terms(y)


def _select_level_terms(search: ForwardSearch, y: np.ndarray, is_ordinal: bool) -> SelectionResult:
    """Search on binary splits: an order's middle, or each common level against the rest."""
    counts = np.bincount(y.astype(int))
    common_levels = np.argsort(-counts, kind="stable")[: 1 if len(counts) == 2 else 3]
    splits = [y == level for level in common_levels]
    if is_ordinal:
        splits = [y > np.abs(counts.cumsum()[:-1] - len(y) / 2).argmin()]
    selection = SelectionResult(search.initial_terms, [], y, np.zeros((len(y), 0)))
    search = replace(search, significance_level=search.significance_level / len(splits))
    for split in splits:
        if min(split.sum(), (~split).sum()) >= 10 + len(search.predictors):
            selection = search.select_terms(split.astype(float), LOGISTIC_FITTER, selection)
    return selection
