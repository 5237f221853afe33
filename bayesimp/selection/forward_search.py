"""A forward search for the curves, interactions and scale terms of one conditional."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import batched, compress
from typing import Any, NamedTuple

import numpy as np

from bayesimp.factors.rows import RowView
from bayesimp.families import FAMILIES, Family
from bayesimp.formula.basis_functions import find_basis_groups
from bayesimp.formula.expression import evaluate_expr
from bayesimp.numerics.newton import NewtonStep, compute_step_fraction, find_maximum
from bayesimp.planning.specification_tests import (
    MIN_SPLINE_VALUES,
    CandidateTerm,
    CandidateTerms,
    compute_orthonormal_basis,
    run_added_terms_test,
    run_glejser_test,
    screen_added_terms,
)
from bayesimp.selection.cluster_effects import ClusterEffects
from bayesimp.selection.exponential_curve import fit_exponential_term
from bayesimp.selection.term_values import TermValues

# A departure is worth modelling only if it gains this much log likelihood a row.
MIN_GAIN_PER_ROW = 0.004
# Once a column has a curve, more of one is added on this weaker evidence.
REFINEMENT_SIGNIFICANCE = 0.05
# A spline is kept if it improves on an exponential curve at this level.
SPLINE_SIGNIFICANCE = 0.01
# The level for proposing a scale term, which the score of its candidate must then confirm.
SCALE_SIGNIFICANCE = 0.05
# Where the terms predict perfectly, the Pearson residuals are tiny and mean nothing.
MIN_DISPERSION = 0.5
MIN_ROWS_PER_TERM = 8
MIN_ROWS_PER_CURVE_TERM = 12
# A term may add this many residual variances to that of a missing value's mean, on average.
MAX_ADDED_LEVERAGE = 1.0
MAX_ADDED_TERMS = 12
# Candidates are screened in batches of about this many numbers, which fit in a processor's cache.
SCREENING_BATCH_SIZE = 100_000
# The largest plausible log ratio of a predicted mean to the largest observed value.
MAX_LOG_EXTRAPOLATION = np.log(10)
# Fisher scoring: the step length at convergence, and the largest change of a linear predictor.
SCORING_TOLERANCE = 0.02
ETA_STEP_UNIT = 3.0
# Bounds on the influence of one residual on the fitted scale.
MIN_RELATIVE_RESIDUAL = np.exp(-10)
MAX_SCALE_SCORE = 10

# From an orthonormal basis and a response: Pearson residuals, the roots of their weights, and more.
type Fitter = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, Any]]


class TermBatch(NamedTuple):
    """Terms of one size, and their centred `values`, shaped (terms, expressions, rows)."""

    terms: Sequence[CandidateTerm]
    values: np.ndarray


class TermFit(NamedTuple):
    """`basis` and `residuals` are multiplied by `weights`, the roots of a fitter's weights."""

    basis: np.ndarray
    residuals: np.ndarray
    weights: np.ndarray
    cluster_predictions: np.ndarray

    def to_selection(
        self, terms: list[CandidateTerm], added_terms: list[CandidateTerm]
    ) -> SelectionResult:
        return SelectionResult(terms, added_terms, self.residuals, self.cluster_predictions)


@dataclass
class SelectionResult:
    """The columns in `log_terms` are replaced by those terms.

    If `extrapolates`, the terms extrapolate too far to trust. `cluster_predictions` has a column
    for each group, which predicts a residual from the others in its cluster.
    """

    terms: list[CandidateTerm]
    added_terms: list[CandidateTerm]
    residuals: np.ndarray
    cluster_predictions: np.ndarray
    scale_terms: list[CandidateTerm] = field(default_factory=list)
    log_terms: Mapping[str, str] = field(default_factory=dict)
    extrapolates: bool = False


@dataclass(frozen=True)
class ForwardSearch:
    """On the `rows` of `term_values`. The response is yet to be imputed in `missing_rows`.

    `unobserved_mask` marks every row in which the data say nothing of the response.

    The search starts from the `required_terms`, or if that is None from every main effect.
    `significance_level` applies to each kind of departure. With `has_pinned_slopes`, the model
    fixes near 0 any slope that `rows` do not identify. If the response's `level_codes` in `rows`
    are given, a spline needs every level in both of its outer intervals.
    """

    candidates: CandidateTerms
    term_values: TermValues
    predictors: Sequence[str]
    positive_columns: Collection[str]
    rows: np.ndarray
    missing_rows: np.ndarray
    unobserved_mask: np.ndarray
    significance_level: float
    required_terms: Sequence[CandidateTerm] | None = None
    cluster_effects: Sequence[ClusterEffects] = ()
    has_pinned_slopes: bool = False
    level_codes: np.ndarray | None = None

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        return self.term_values.columns

    @cached_property
    def _bases(self) -> dict[tuple[CandidateTerm, ...], np.ndarray]:
        return {}

    @cached_property
    def _leverages(self) -> dict[tuple[CandidateTerm, ...], float]:
        return {}

    @cached_property
    def _all_rows(self) -> np.ndarray:
        return np.concatenate([self.rows, self.missing_rows])

    @cached_property
    def main_effects(self) -> list[CandidateTerm]:
        return [self.candidates.get_main_effect(name) for name in self.predictors]

    @property
    def initial_terms(self) -> list[CandidateTerm]:
        return list(self.main_effects if self.required_terms is None else self.required_terms)

    @cached_property
    def nonlinear_terms(self) -> list[CandidateTerm]:
        return [
            term
            for name in self.predictors
            for term in self.candidates.get_nonlinear_terms(name, name in self.positive_columns)
        ]

    def select_rows(self, mask: np.ndarray) -> ForwardSearch:
        """On some of the rows, with the unidentified slopes pinned."""
        return replace(self, rows=self.rows[mask], has_pinned_slopes=True)

    def with_log_transforms(self) -> ForwardSearch:
        return self._log_search

    @cached_property
    def _log_search(self) -> ForwardSearch:
        candidates = self.candidates.with_log_transforms(self.predictors, self.positive_columns)
        if candidates.log_terms == self.candidates.log_terms:
            return self
        search = replace(self, candidates=candidates)
        vars(search).update(_bases=self._bases, _leverages=self._leverages)  # shared caches
        return search

    def select_log_link_terms(self, y: np.ndarray, fitter: Fitter | None = None) -> SelectionResult:
        """As `select_terms`, for a predictor that is exponentiated.

        A long-tailed column would overflow that wherever it is large and the response is missing.
        So it enters as its log, unless a straight line fits and does not extrapolate. Curves that
        extrapolate too far are dropped, and the result `extrapolates` unless the BIC agrees.
        """
        selection = self.select_terms(y, fitter)
        log_search = self.with_log_transforms()
        curved = {
            name for term in selection.added_terms for name in term.columns
        } & log_search.candidates.log_terms.keys()
        if log_search.candidates.log_terms and (
            curved or self.has_extreme_predictions(selection, y, fitter)
        ):
            selection = log_search.select_terms(y, fitter)
            selection.log_terms = log_search.candidates.log_terms
        if not self.has_extreme_predictions(selection, y, fitter):
            return selection
        search = log_search if selection.log_terms else self
        linear = search.select_terms(y, fitter, max_added=0)
        added_count = sum(len(term.exprs) for term in selection.added_terms)
        is_sufficient = linear.residuals.var() <= selection.residuals.var() * len(y) ** (
            added_count / len(y)
        )
        extrapolates = not is_sufficient or self.has_extreme_predictions(linear, y, fitter)
        return replace(linear, log_terms=selection.log_terms, extrapolates=extrapolates)

    @cached_property
    def _prediction_rows(self) -> RowView:
        """`missing_rows`, and rows for numbers that are imputed together with the response.

        Those can lie beyond their observed values, so copies of `rows` have longer upper tails.
        """
        table = self.candidates.table
        imputed = [
            name
            for name in self.predictors
            if not (table.columns[name].levels or name in self.candidates.categorical)
            and np.isnan(table.values[name][self.unobserved_mask]).any()
            and len(np.unique(self.columns[name][self.rows])) >= MIN_SPLINE_VALUES
        ]
        copied_rows = self.rows if imputed else self.rows[:0]
        indices = np.r_[copied_rows, self.missing_rows]
        columns = {name: values[indices] for name, values in self.columns.items()}
        for name in imputed:
            copies = columns[name][: len(copied_rows)]
            copies += np.maximum(copies - np.median(copies), 0)
        return RowView(columns, np.arange(len(indices)))

    def has_extreme_predictions(
        self, selection: SelectionResult, y: np.ndarray, fitter: Fitter | None = None
    ) -> bool:
        """Whether least squares could put the mean of a missing value far above the maximum."""
        y = y if fitter is None else np.log(y + 0.5)
        rows = self._prediction_rows
        terms = [rows.evaluate_term(expr) for term in selection.terms for expr in term.exprs]
        if not (terms and len(rows.indices)):
            return False
        observed = self.build_matrix(*selection.terms)
        unobserved = np.transpose(terms)
        centre = observed.mean(axis=0)
        scale = np.maximum(np.r_[observed, unobserved].std(axis=0), 1e-300)
        scale = np.where(np.ptp(observed, axis=0) > 0, observed.std(axis=0), scale)
        observed = (observed - centre) / scale
        unobserved = (unobserved - centre) / scale
        inverse = np.linalg.pinv(observed, rcond=1e-7)
        if (
            not self.has_pinned_slopes
            and np.abs(unobserved - unobserved @ (inverse @ observed)).max() > 0.01
        ):
            return True  # such as a level in which the response is never observed
        variance = np.vecdot(unobserved @ (inverse @ inverse.T), unobserved)
        slopes = inverse @ y
        upper_predictions = (
            y.mean()
            + unobserved @ slopes
            + 2 * (y - observed @ slopes).std() * np.abs(variance) ** 0.5
        )
        return bool(upper_predictions.max() > y.max() + MAX_LOG_EXTRAPOLATION)

    def build_matrix(self, *terms: CandidateTerm, rows: np.ndarray | None = None) -> np.ndarray:
        """A column for each expression of the `terms`, in the search's rows by default."""
        rows = self.rows if rows is None else rows
        blocks = [self.term_values.get_matrix(term, rows) for term in terms]
        return np.concatenate(blocks or [np.zeros((0, len(rows)))]).T

    def get_basis(self, terms: Sequence[CandidateTerm], predictions: np.ndarray) -> np.ndarray:
        """An orthonormal basis of a constant, the `terms` and the columns of `predictions`."""
        if predictions.size:
            return _compute_design_basis(np.c_[self.build_matrix(*terms), predictions])
        key = tuple(terms)
        if key not in self._bases:
            self._bases[key] = _compute_design_basis(self.build_matrix(*terms))
        return self._bases[key]

    def fit_terms(
        self, terms: Sequence[CandidateTerm], y: np.ndarray, fitter: Fitter | None = None
    ) -> TermFit:
        """Within clusters, each row is fitted given the others, as in a pseudo-likelihood."""

        def fit_given(predictions: np.ndarray) -> TermFit:
            basis = self.get_basis(terms, predictions)
            if fitter is None:
                return TermFit(basis, y - basis @ (y @ basis), np.ones((len(y), 1)), predictions)
            residuals, weights, _ = fitter(basis, y)
            basis = compute_orthonormal_basis(basis * weights[:, None])
            residuals = residuals - basis @ (residuals @ basis)
            return TermFit(basis, residuals, weights[:, None], predictions)

        fit = fit_given(np.zeros((len(y), 0)))
        for effects in self.cluster_effects:
            predictions = effects.predict_leave_one_out(self.rows, fit.residuals)
            fit = fit_given(np.c_[fit.cluster_predictions, predictions])
        return fit

    def select_terms(
        self,
        y: np.ndarray,
        fitter: Fitter | None = None,
        start: SelectionResult | None = None,
        max_added: int = MAX_ADDED_TERMS,
    ) -> SelectionResult:
        """By least squares, unless a fitter is given."""
        terms = list(start.terms) if start else self.initial_terms
        added = list(start.added_terms) if start else []
        fit = self.fit_terms(terms, y, fitter)
        batches = None
        while len(added) < max_added and len(y) > MIN_ROWS_PER_TERM * fit.basis.shape[1]:
            if batches is None:
                batches = self._get_batches(fit)
            significant = self._iter_significant_terms(batches, fit, added, fitter is not None)
            chosen = next((each for each in significant if self._is_estimable(terms, each)), None)
            if chosen is None:
                break
            if chosen.is_spline:
                terms = [
                    t
                    for t in terms
                    if t.columns != chosen.columns or not (t.is_spline or t in self.main_effects)
                ]
            terms = [*terms, chosen]
            added = [*added, chosen]
            terms = self._drop_redundant_linear_term(terms, chosen, y, fitter)
            fit = self.fit_terms(terms, y, fitter)
        selection = fit.to_selection(terms, added)
        for spline in [term for term in terms if term.is_spline and fitter is None]:
            selection = self._replace_spline(selection, spline, y)
        return selection

    def _get_batches(self, fit: TermFit) -> list[TermBatch]:
        """The terms that may be added. With many predictors, `fit` selects the interactions."""
        residuals = fit.residuals * fit.weights[:, 0]
        pairs = self.candidates.screen_interactions(self.predictors, self._main_matrices, residuals)
        key = tuple(pairs)
        if key not in self._interaction_batches:
            self._interaction_batches.clear()
            self._interaction_batches[key] = self._build_batches(key, self._multiply_main_effects)
        return [*self._univariate_batches, *self._interaction_batches[key]]

    @cached_property
    def _main_matrices(self) -> dict[str, np.ndarray]:
        return {term.columns[0]: self.build_matrix(term) for term in self.main_effects}

    def _multiply_main_effects(self, interaction: CandidateTerm) -> np.ndarray:
        left, right = (self._main_matrices[name].T for name in interaction.columns)
        return (left[:, None] * right).reshape(-1, len(self.rows))

    @cached_property
    def _interaction_batches(self) -> dict[tuple[CandidateTerm, ...], list[TermBatch]]:
        """Those of the latest list of interactions."""
        return {}

    @cached_property
    def _univariate_batches(self) -> list[TermBatch]:
        unused = [] if self.required_terms is None else self.main_effects
        return self._build_batches(
            [*unused, *self.nonlinear_terms], partial(self.term_values.get_matrix, rows=self.rows)
        )

    def _build_batches(
        self, terms: Sequence[CandidateTerm], evaluate_term: Callable[[CandidateTerm], np.ndarray]
    ) -> list[TermBatch]:
        batches = []
        for size in sorted({len(term.exprs) for term in terms} - {0}):
            group = [term for term in terms if len(term.exprs) == size]
            batch_size = SCREENING_BATCH_SIZE // (size * len(self.rows)) + 1
            for batch in batched(group, batch_size, strict=False):
                values = np.array([evaluate_term(term) for term in batch])
                values -= values.mean(axis=-1, keepdims=True)
                batches.append(TermBatch(batch, values))
        return batches

    def _iter_significant_terms(
        self,
        batches: Sequence[TermBatch],
        fit: TermFit,
        added: Sequence[CandidateTerm],
        is_weighted: bool,
    ) -> Iterator[CandidateTerm]:
        """In descending order of penalised gain. The robust test runs only on demand."""
        basis, residuals, weights, _ = fit
        row_count = len(residuals)
        min_dispersion = MIN_DISPERSION * is_weighted
        curved = {term.columns for term in added}
        test_count = len(self.nonlinear_terms) / 2 + math.comb(len(self.predictors), 2)
        level = self.significance_level / max(test_count, 1)
        ranked = []
        for batch, values in batches:
            weighted = values * weights[:, 0] if is_weighted else values
            p_values, gains = screen_added_terms(basis, residuals, weighted, min_dispersion)
            for index in np.flatnonzero(gains > MIN_GAIN_PER_ROW).tolist():
                term = batch[index]
                limit = REFINEMENT_SIGNIFICANCE if term.columns in curved else level
                if p_values[index] < limit:
                    score = gains[index] * row_count - len(term.exprs) * np.log(row_count) / 4
                    ranked.append((score, limit, term))
        for _, limit, term in sorted(ranked, key=lambda entry: -entry[0]):
            terms = self.build_matrix(term) * weights
            log_p_value, gain = run_added_terms_test(basis, residuals, terms, min_dispersion)
            if np.exp(log_p_value) < limit and gain > MIN_GAIN_PER_ROW:
                yield term

    def _replace_spline(
        self, selection: SelectionResult, spline: CandidateTerm, y: np.ndarray
    ) -> SelectionResult:
        """By an exponential curve that fits as well, if the spline's column is to be imputed."""
        (name,) = spline.columns
        is_missing = np.isnan(self.candidates.table.values[name])
        if name in self.candidates.log_terms or not (is_missing & ~self.unobserved_mask).any():
            return selection
        curves = [term for term in selection.terms if term.columns == spline.columns]
        others = [term for term in selection.terms if term not in curves]
        x = self.columns[name][self.rows]
        for kept in (others, [*others, self.candidates.get_main_effect(name)]):
            fit = self.fit_terms(kept, y)
            text = fit_exponential_term(name, x, fit.basis, fit.residuals)
            curve = self.candidates.build_candidate(text, name)
            if not (curve.exprs and self._is_estimable(kept, curve)):
                continue
            fit = self.fit_terms([*kept, curve], y)
            log_p_value, _ = run_added_terms_test(
                fit.basis, fit.residuals, self.build_matrix(*curves)
            )
            if log_p_value > np.log(SPLINE_SIGNIFICANCE):
                added = [term for term in selection.added_terms if term not in curves]
                return fit.to_selection([*kept, curve], [*added, curve])
        return selection

    def _is_estimable(self, terms: Sequence[CandidateTerm], candidate: CandidateTerm) -> bool:
        """Whether the observed rows determine the term where the response is missing."""
        observed_count = np.count_nonzero(~self.unobserved_mask[self._all_rows])
        if candidate.is_spline and observed_count < MIN_ROWS_PER_CURVE_TERM * len(candidate.exprs):
            return False
        if candidate.is_spline and self._separates_levels(candidate):
            return False
        if observed_count == len(self._all_rows):
            return True
        added_leverage = self._get_leverage((*terms, candidate)) - self._get_leverage((*terms,))
        return added_leverage < MAX_ADDED_LEVERAGE

    def _separates_levels(self, spline: CandidateTerm) -> bool:
        """Whether a level is absent beyond an outer knot, so that its log odds have no bound."""
        if self.level_codes is None:
            return False
        ((argument, breaks, _, _),) = find_basis_groups(spline.exprs)
        x = evaluate_expr(argument, RowView(self.columns, self.rows))
        tails = x <= breaks[1], x >= breaks[-2]
        return not all(np.bincount(self.level_codes, tail).all() for tail in tails)

    def _get_leverage(self, terms: tuple[CandidateTerm, ...]) -> float:
        """The mean variance of the fitted value of a missing response, in residual variances."""
        if terms not in self._leverages:
            is_missing = self.unobserved_mask[self._all_rows]
            basis = _compute_design_basis(self.build_matrix(*terms, rows=self._all_rows))
            unobserved = basis[is_missing]
            proportions = np.linalg.eigvalsh(unobserved.T @ unobserved)
            odds = proportions / np.maximum(1 - proportions, 1e-6)
            self._leverages[terms] = float(odds.sum() / len(unobserved))
        return self._leverages[terms]

    def _drop_redundant_linear_term(
        self,
        terms: list[CandidateTerm],
        chosen: CandidateTerm,
        y: np.ndarray,
        fitter: Fitter | None,
    ) -> list[CandidateTerm]:
        """A log alone is monotone, which is much faster to sample than a log and a line."""
        linear_term = self.candidates.get_main_effect(chosen.columns[0])
        if (
            not chosen.text.startswith("log(")
            or linear_term not in terms
            or any(len(t.columns) > 1 for t in terms)
        ):
            return terms
        remaining = [term for term in terms if term != linear_term]
        basis, residuals, weights, _ = self.fit_terms(remaining, y, fitter)
        linear_matrix = self.build_matrix(linear_term) * weights
        log_p_value, _ = run_added_terms_test(basis, residuals, linear_matrix)
        is_significant = log_p_value < np.log(REFINEMENT_SIGNIFICANCE)
        return terms if is_significant else remaining

    def select_scale_terms(self, selection: SelectionResult) -> SelectionResult:
        """Let the log scale be linear in the predictors that predict it, and divide it out."""
        main_effects = self.with_log_transforms().main_effects
        chosen: list[CandidateTerm] = []
        factors = np.ones(len(self.rows))
        level = SCALE_SIGNIFICANCE / max(len(main_effects), 1)
        constant = np.full((len(factors), 1), len(factors) ** -0.5)
        batches = self._build_batches(
            main_effects, partial(self.term_values.get_matrix, rows=self.rows)
        )
        while len(chosen) < min(3, len(main_effects)):
            residuals = selection.residuals / factors
            sizes = np.abs(residuals) - np.abs(residuals).mean()
            tests = {
                term: run_glejser_test(residuals, self.build_matrix(term))
                for batch, values in batches
                for term in compress(batch, screen_added_terms(constant, sizes, values)[0] <= level)
                if term not in chosen
            }
            best = min(tests, key=tests.__getitem__, default=None)
            if not best or tests[best][0] > np.log(level) or tests[best][1] < MIN_GAIN_PER_ROW / 2:
                break
            chosen.append(best)
            factors = _fit_scale_factors(selection.residuals, self.build_matrix(*chosen))
        return replace(selection, residuals=selection.residuals / factors, scale_terms=chosen)


def _compute_design_basis(matrix: np.ndarray) -> np.ndarray:
    """An orthonormal basis of a constant and the columns of `matrix`."""
    design = np.ones((matrix.shape[1] + 1, len(matrix))).T
    np.subtract(matrix, matrix.mean(axis=0), out=design[:, 1:])
    return compute_orthonormal_basis(design)


def _run_fisher_scoring(
    family: Family, basis: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pearson residuals, roots of the weights and the predictor, after penalised Fisher scoring."""
    ridge = np.eye(basis.shape[1]) / (25 * len(y))

    def compute_step(coefficients: np.ndarray) -> NewtonStep[tuple[np.ndarray, np.ndarray]]:
        (scores,), hessians = family.compute_derivatives(
            y, (basis @ coefficients)[None], np.zeros((0, 1))
        )
        weights = np.maximum(-hessians[0, 0], 1e-6)
        increment = np.linalg.solve(
            (basis.T * weights) @ basis + ridge, basis.T @ scores - ridge @ coefficients
        )
        eta_change = np.abs(basis @ increment).max(keepdims=True)
        increment *= compute_step_fraction(eta_change / ETA_STEP_UNIT)
        return NewtonStep(increment, eta_change, (scores, weights))

    eta = np.full(len(y), family.summarize_response(y, ("0", "1")).intercepts[0])
    result = find_maximum(compute_step, basis.T @ eta, tolerance=SCORING_TOLERANCE)
    scores, weights = result.details
    eta = basis @ (result.point + result.final_increment)
    return scores / np.sqrt(weights), np.sqrt(weights), eta


LOGISTIC_FITTER, POISSON_FITTER = (
    partial(_run_fisher_scoring, FAMILIES[name]) for name in ("bernoulli", "poisson")
)


def _fit_scale_factors(residuals: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """The relative size of the residuals, log-linear in the terms."""
    basis = _compute_design_basis(terms)
    mean_size = np.abs(residuals).mean()
    # The floor keeps the maximum finite where a group of rows is fitted exactly.
    sizes = np.maximum(np.abs(residuals) / mean_size, MIN_RELATIVE_RESIDUAL)

    def compute_step(coefficients: np.ndarray) -> NewtonStep[None]:
        """For Laplace residuals, whose Fisher information is the identity in this basis."""
        scores = np.minimum(sizes * np.exp(-basis @ coefficients) - 1, MAX_SCALE_SCORE)
        increment = basis.T @ scores
        return NewtonStep(increment, np.linalg.norm(increment), None)

    result = find_maximum(compute_step, np.zeros(basis.shape[1]), tolerance=SCORING_TOLERANCE)
    log_scale = basis @ (result.point + result.final_increment)
    return np.exp(log_scale - log_scale.mean())
