"""One criterion for every candidate: the penalised probability of the values as recorded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple

import numpy as np

from bayesimp.data.table import Table
from bayesimp.errors import Error
from bayesimp.factors.factor import Factor
from bayesimp.factors.rows import RowView
from bayesimp.families import FAMILIES, Family
from bayesimp.families.location_scale import LocationScaleFamily
from bayesimp.families.slope_priors import MIN_ROWS_PER_SLOPE
from bayesimp.families.transformation import SplineFamily
from bayesimp.formula.design import Design, Feature
from bayesimp.formula.expression import evaluate_expr, make_column
from bayesimp.formula.expression_analysis import REAL_LINE
from bayesimp.formula.parser import build_main_effects_formula
from bayesimp.inference.complete_data.posterior import CompleteDataPosterior
from bayesimp.inference.initialization import build_initial_parameters
from bayesimp.inference.initialization_priors import build_initialization_prior
from bayesimp.numerics.namespace import NUMPY
from bayesimp.planning.choices import Distribution, plan_chosen_response
from bayesimp.planning.conditional_parameters import FeatureEvaluator, plan_conditional
from bayesimp.planning.design_reduction import drop_dependent_features
from bayesimp.planning.draft import ModelDraft
from bayesimp.planning.records import Response
from bayesimp.planning.specification_tests import CandidateTerm
from bayesimp.selection.direct_fits import (
    RegressionFit,
    fit_location_scale,
    fit_normal,
    fit_transformation,
)
from bayesimp.selection.forward_search import ForwardSearch, SelectionResult

# Values are scored by bins of at least this many SDs, so that densities and masses compare.
MIN_BIN_WIDTH = 0.01
# The log likelihood that a parameter must gain. It is lenient, since omission costs more.
PARAMETER_PENALTY = 1.2
# The degrees of freedom of a smoothed parameter.
SMOOTHED_DF = 0.5
MIN_VALLEY_DEPTH = 0.1  # in log density
MAX_PEAK_WIDTH_RATIO = 3.0
MIN_PROBABILITY = 1e-18
# With less of its SD left by least squares, a response may be an exact function of the terms.
MIN_RESIDUAL_FRACTION = 1e-5
CENSORED_EM_ITERATIONS = 8
INFINITE_ENDS = np.c_[[-np.inf, np.inf]]


class ScoredCandidate(NamedTuple):
    """The outside mass is the mean probability of a value beyond the distribution's limits."""

    distribution: Distribution
    selection: SelectionResult
    score: float
    compute_outside_mass: Callable[[], float]
    compute_working_response: Callable[[], np.ndarray]
    has_distinct_modes: bool


@dataclass(frozen=True, eq=False)
class CandidateScorer:
    """Fits conditionals for the column `name` to the rows of the `search`."""

    draft: ModelDraft
    name: str
    search: ForwardSearch

    @cached_property
    def _values(self) -> np.ndarray:
        return self.search.columns[self.name][self.search.rows]

    @cached_property
    def _table(self) -> Table:
        table = self.draft.table
        rows = self.search.rows
        values = {name: self.search.columns[name][rows] for name in table.values}
        return Table(table.frame.iloc[rows, :0], table.columns, values)

    @cached_property
    def _evaluator(self) -> FeatureEvaluator:
        return FeatureEvaluator(self._table, {})

    @cached_property
    def _is_censored(self) -> np.ndarray:
        return self.draft.table.get_censored_mask(self.name)[self.search.rows]

    @cached_property
    def _bins(self) -> np.ndarray:
        """The interval that each value stands for, shaped (2, rows)."""
        values = self._values
        step = self.draft.supports[self.name].step
        min_width = MIN_BIN_WIDTH * values.std()
        # An odd number of steps has the same ends for a discrete and a continuous candidate.
        width = step * (1 + 2 * (min_width // (2 * step))) if step else min_width
        bins = values + np.c_[[-width / 2, width / 2]]
        if self._is_censored.any():
            limits = np.array(self.draft.table.censoring_limits[self.name])[:, self.search.rows]
            bins = np.where(self._is_censored, limits + np.c_[[step / 2, -step / 2]], bins)
            bins = np.where(self._is_censored & (np.diff(limits, axis=0) < 2 * step), limits, bins)
        return bins

    def score_candidate(
        self, distribution: Distribution, selection: SelectionResult
    ) -> ScoredCandidate | None:
        """None if the candidate cannot be fitted."""
        try:
            with np.errstate(all="ignore"):
                scored = self._fit_candidate(distribution, selection)
        except Error, np.linalg.LinAlgError:
            return None
        return scored if np.isfinite(scored.score) else None

    def _build_factor(
        self, left: Feature, response: Response, selection: SelectionResult
    ) -> tuple[Factor, Table]:
        names = (name for k in count() if (name := f"cluster {k}") not in self._table.columns)
        predictions = dict(zip(names, selection.cluster_predictions.T, strict=False))
        evaluator = self._evaluator
        if predictions:
            evaluator = FeatureEvaluator(self._table.add_derived_columns(predictions), {})
        table = evaluator.table
        features = [*_list_features(selection.terms)]
        features += [Feature(name, make_column(name)) for name in predictions]
        design = Design(left, True, tuple(features), None, ())
        conditional = plan_conditional(
            build_main_effects_formula(self.name, ()),
            drop_dependent_features(design, table.values),
            response,
            evaluator,
            role="covariate",
            is_prefixed=True,
            scale_features=_list_features(selection.scale_terms),
        )
        return Factor(conditional, table, 0, len(conditional.parameters)), table

    def _fit_candidate(
        self, distribution: Distribution, selection: SelectionResult
    ) -> ScoredCandidate:
        response = self._build_plain_response(distribution)
        bins = np.where(self._is_censored, np.clip(self._bins, *distribution.bounds), self._bins)
        y = evaluate_expr(response.expr, {self.name: self._values})
        fit = self._fit_directly(response, y, selection)
        if fit is None:
            response = plan_chosen_response(self.draft, self.name, distribution)
            fit, y = self._fit_factor(distribution.left, response, selection, bins)
        family = response.fitted_family
        eta, extra, parameter_count, smoothed_count = fit
        lower, upper = _compute_cdf(response, bins, eta, extra)
        log_likelihood = np.log(np.maximum(np.abs(upper - lower), MIN_PROBABILITY)).sum()
        df = parameter_count - (1 - SMOOTHED_DF) * smoothed_count
        margin = self.draft.supports[self.name].step / 2 * family.is_discrete
        limits = np.array(distribution.limits)[:, None] + [[-margin], [margin]]
        return ScoredCandidate(
            distribution,
            selection,
            float(log_likelihood - PARAMETER_PENALTY * df),
            partial(_compute_outside_mass, response, limits, eta, extra),
            partial(_compute_working_response, family, y, eta, extra),
            response.family == "mixture"
            and _has_distinct_modes(family, eta.mean(axis=-1, keepdims=True), extra),
        )

    def _build_plain_response(self, distribution: Distribution) -> Response:
        """As much of the planned response as a direct fit reads."""
        left = distribution.left
        expr = FAMILIES[distribution.family].build_response_expr(left.expr)
        linear = self.draft.responses[self.name]
        is_linear = (distribution.family, expr) == (linear.family, linear.expr)
        if is_linear and not distribution.spline:
            return linear
        return Response(
            self.name, left.name, distribution.family, "", expr, spline=distribution.spline
        )

    def can_plan(self, distribution: Distribution) -> bool:
        """Whether the column's domain and values allow it, which a direct fit does not check."""
        try:
            plan_chosen_response(self.draft, self.name, distribution)
        except Error:
            return False
        return True

    def _fit_directly(
        self, response: Response, y: np.ndarray, selection: SelectionResult
    ) -> RegressionFit | None:
        """None if the family or the data need the plan's priors and checks, or censored cells."""
        family = response.fitted_family
        is_truncated = family.is_always_truncated or response.truncation != REAL_LINE
        if is_truncated or self._is_censored.any():
            return None
        basis = self.search.get_basis(selection.terms, selection.cluster_predictions)
        is_exact = not (y - basis @ (y @ basis)).std() > MIN_RESIDUAL_FRACTION * y.std()
        if is_exact or len(y) < MIN_ROWS_PER_SLOPE * (basis.shape[1] - 1):
            return None
        if isinstance(family, SplineFamily):
            return fit_transformation(family, basis, y)
        if isinstance(family, LocationScaleFamily):
            scale_terms = self.search.build_matrix(*selection.scale_terms)
            return fit_location_scale(family, basis, scale_terms, y)
        return fit_normal(basis, y) if family.is_quadratic else None

    def _fit_factor(
        self, left: Feature, response: Response, selection: SelectionResult, bins: np.ndarray
    ) -> tuple[RegressionFit, np.ndarray]:
        """Also the transformed response, whose censored cells are redrawn within their `bins`."""
        factor, table = self._build_factor(left, response, selection)
        prior = build_initialization_prior(factor.conditional)
        unconstrained = build_initial_parameters(factor, prior)
        rows = RowView(table.values, np.arange(len(table)))
        uniforms = np.random.default_rng(0).random(len(table))
        for _ in range(CENSORED_EM_ITERATIONS):
            posterior = CompleteDataPosterior(factor, rows, prior=prior)
            unconstrained = posterior.find_mode(unconstrained).unconstrained
            eta, extra = factor.compute_predictors(factor.constrain_parameters(unconstrained), rows)
            if not self._is_censored.any():
                break
            lower, upper = _compute_cdf(response, bins, eta, extra)
            probabilities = np.clip(lower + uniforms * (upper - lower), 1e-12, 1 - 1e-12)
            redrawn = factor.distribution.quantile(probabilities, eta, extra)
            rows[self.name] = np.where(
                self._is_censored, factor.inverse_transform(redrawn), rows[self.name]
            )
        smoothed_count = sum(len(run) - 2 for run in factor.conditional.smooth_runs)
        fit = RegressionFit(eta, extra, factor.size, smoothed_count)
        return fit, rows.evaluate_term(response.expr)


def _compute_outside_mass(
    response: Response, limits: np.ndarray, eta: np.ndarray, extra: np.ndarray
) -> float:
    with np.errstate(all="ignore"):
        below, within = _compute_cdf(response, limits, eta, extra)
    return float(np.mean(1 - np.abs(within - below)))


def _compute_working_response(
    family: Family, y: np.ndarray, eta: np.ndarray, extra: np.ndarray
) -> np.ndarray:
    """The first predictor plus its score, on which least squares finds terms."""
    step = np.zeros_like(eta)
    step[0] = 1e-4 * family.compute_noise_scale(eta, extra)
    with np.errstate(all="ignore"):
        up, down = family.logp(NUMPY, y, np.array([eta + step, eta - step]), extra)
        return eta[0] + (up - down) / (2 * step[0])


def _has_distinct_modes(family: Family, eta: np.ndarray, extra: np.ndarray) -> bool:
    """Whether the density has peaks of similar widths, with a clear valley between them."""
    lower, upper = family.quantile(np.array([0.002, 0.998]), eta, extra)
    logp = family.logp(NUMPY, np.linspace(lower, upper, 200), eta, extra)
    below_left = np.maximum.accumulate(logp) - logp
    below_right = np.maximum.accumulate(logp[::-1])[::-1] - logp
    curvatures = -np.diff(logp, 2)[(np.diff(np.sign(np.diff(logp))) < 0)]
    return bool(
        np.minimum(below_left, below_right).max() > MIN_VALLEY_DEPTH
        and curvatures.max() < MAX_PEAK_WIDTH_RATIO**2 * curvatures.min()
    )


def _list_features(terms: Sequence[CandidateTerm]) -> list[Feature]:
    exprs = dict.fromkeys(expr for term in terms for expr in term.exprs)
    return [Feature(f"term {index}", expr) for index, expr in enumerate(exprs)]


def _compute_cdf(
    response: Response, values: np.ndarray, eta: np.ndarray, extra: np.ndarray
) -> np.ndarray:
    """At lower and upper `values`, shaped (2, rows). Outside the scale's domain it is 0 and 1."""
    y = evaluate_expr(response.expr, {response.column: values})
    y = np.where(np.isnan(y), INFINITE_ENDS, y)
    finite = np.where(np.isfinite(y), y, 0.0)
    if response.fitted_family.is_discrete:
        finite = np.floor(finite)
    cdfs = [response.fitted_family.cdf(each, eta, extra) for each in finite]
    return np.where(np.isfinite(y), np.broadcast_arrays(*cdfs), y > 0)
