"""The plan: everything that is decided before sampling, as immutable records."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Literal

import numpy as np

from bayesimp.data.table import Column
from bayesimp.families import ALL_FAMILIES, Family
from bayesimp.families.distributional import add_predictors
from bayesimp.families.linked import get_link_variants
from bayesimp.families.parameters import (
    LinearPredictor,
    NodeBasis,
    Parameter,
    SplineLayout,
    TimeEffect,
)
from bayesimp.families.time_varying_cox import build_time_varying_cox
from bayesimp.families.truncated import TruncatedFamily
from bayesimp.formula.design import Feature
from bayesimp.formula.expression import ONE, Expr, evaluate_expr
from bayesimp.formula.expression_analysis import REAL_LINE, Interval, compute_range
from bayesimp.planning.possible_values import PossibleValues
from bayesimp.planning.topological_sort import sort_topologically

type Role = Literal[
    "outcome", "covariate", "cause", "competing", "auxiliary", "selection", "measurement", "answer"
]


@dataclass(frozen=True)
class Response:
    """How a column is modelled.

    The family describes `expr`, the transformed response: the column, a transform of it, or a
    level's index. `inverse` is the column in terms of `expr`.
    """

    column: str
    label: str
    family: str
    reason: str
    expr: Expr
    is_auto_selected: bool = False  # "auto" chose the family or the limits
    inverse: Expr | None = None
    scale: float = 1.0  # the SD of the observed transformed response
    levels: tuple[float, ...] = ()  # the column's value at each index
    labels: tuple[str, ...] = ()
    bounds: Interval = REAL_LINE  # the values that the column may take, in its units
    truncation: Interval = REAL_LINE  # of the family, on the transformed scale
    limits: Interval = REAL_LINE  # of a missing value, on the transformed scale
    spline: SplineLayout | None = None
    possible_values: PossibleValues | None = None  # to which imputations are rounded
    link: str | None = None  # if the user gave one
    trials: Expr | None = None  # of a binomial response
    regressed_parameters: tuple[str, ...] = ()  # the auxiliary ones with a linear predictor
    node_basis: NodeBasis = ()  # of a hazard with time-varying effects

    def inverse_transform(self, transformed: np.ndarray) -> np.ndarray:
        if self.inverse is None:
            if not all(float(level).is_integer() for level in self.levels):
                return np.take(self.levels, transformed.astype(np.intp))
            values = transformed + float(self.levels[0])  # unlike a lookup, sums can be traced
            for index, (level, following) in enumerate(pairwise(self.levels)):
                if following - level != 1:
                    values = values + np.where(transformed > index, following - level - 1.0, 0.0)
            return values
        return evaluate_expr(self.inverse, {self.column: transformed}, {self.expr: transformed})

    @property
    def is_continuous(self) -> bool:
        """Whether an imputation can be any real number, being neither discrete nor rounded."""
        is_rounded = self.possible_values is not None and self.possible_values.step > 0
        return not (is_rounded or self.untruncated_family.is_discrete)

    @cached_property
    def transformed_bounds(self) -> Interval:
        """`bounds` on the transformed scale. They extend past a boundary that "auto" detected."""
        return (
            compute_range(self.expr, {self.column: self.bounds})
            if self.is_auto_selected
            else self.limits
        )

    @cached_property
    def base_family(self) -> Family:
        """The family with every auxiliary parameter constant."""
        if self.node_basis:
            return build_time_varying_cox(self.node_basis)
        family = ALL_FAMILIES[self.family].bind_spline(self.spline)
        return get_link_variants(family)[self.link] if self.link else family

    @cached_property
    def untruncated_family(self) -> Family:
        return add_predictors(self.base_family, self.regressed_parameters)

    @cached_property
    def fitted_family(self) -> Family:
        """The family as fitted."""
        return TruncatedFamily.from_interval(self.untruncated_family, self.truncation)

    @cached_property
    def imputation_family(self) -> Family:
        """The family as missing values are drawn from it."""
        family = self.untruncated_family
        ends = zip(self.limits, family.support, REAL_LINE, strict=True)
        lower, upper = (
            open_end if end == support_end else end for end, support_end, open_end in ends
        )
        return TruncatedFamily.from_interval(family, (lower, upper))


@dataclass(frozen=True)
class Effects:
    """Coefficients of `terms` that vary between a group's clusters, in one linear predictor.

    From the index `first_parameter` on, the parameters are the SDs and then the partial
    correlations of `pairs`, both for the terms minus their `centres`. `cluster_level_terms` has,
    for each term, the part of its fixed coefficient that depends on missing cluster-level values.
    """

    group: str
    predictor: int
    terms: tuple[Expr, ...]
    centres: tuple[float, ...]
    pairs: tuple[tuple[int, int], ...]
    first_parameter: int
    cluster_level_terms: tuple[LinearPredictor, ...]

    @property
    def parameter_slice(self) -> slice:
        return slice(self.first_parameter, self.first_parameter + len(self.terms) + len(self.pairs))


@dataclass(frozen=True)
class Serial:
    """An unstructured covariance over visits, one for each of the values `arms` of `by`.

    From the index `first_parameter` on, each has an SD for every visit's residual given the
    earlier ones, and then the slopes of those regressions, by pairs of visits.
    """

    visit_count: int
    by: str | None
    arms: tuple[float, ...]
    first_parameter: int

    @property
    def parameter_count(self) -> int:
        return self.visit_count * (self.visit_count + 1) // 2


@dataclass(frozen=True)
class Shrinkage:
    """A joint prior on the parameters at `parameter_indices`, divided by their `scales`.

    `typical_sizes` are rough magnitudes for initialization.
    """

    kind: str
    parameter_indices: tuple[int, ...]
    scales: tuple[float, ...]
    typical_sizes: tuple[float, ...]


@dataclass(frozen=True)
class ParameterRegression:
    """The linear predictor of the auxiliary parameter `name`, from the index `first_parameter` on.

    `formula` is empty where the terms are the conditional's own.
    """

    name: str
    formula: str
    intercept: bool
    features: tuple[Feature, ...]
    centres: tuple[float, ...]
    first_parameter: int


@dataclass(frozen=True)
class Association:
    """The `column` of a hazard that is the linear predictor of the outcome `marker`, or its slope.

    It is a function of the column `time` and of subject-level `covariates`, and is in no table.
    """

    column: str
    marker: str
    is_slope: bool
    time: str
    covariates: tuple[str, ...]


@dataclass(frozen=True)
class Conditional:
    """One factor of the joint density.

    `parameters` lists each linear predictor's intercept and slopes, then the family's
    `auxiliary_count` auxiliary parameters, then any others. `further_terms` are those of the
    family's other predictors. `smooth_runs` lists parameters whose logs have a smoothing prior.
    """

    role: Role
    formula: str
    response: Response
    intercept: bool
    features: tuple[Feature, ...]
    centres: tuple[float, ...]
    offset: Expr | None
    predictor_count: int
    parameters: tuple[Parameter, ...]
    auxiliary_count: int
    level: str | None  # the group for each of whose clusters there is one value
    cell_count: int
    missing_count: int
    censored_count: int  # of the missing
    notes: tuple[str, ...]
    further_terms: tuple[LinearPredictor, ...] = ()
    smooth_runs: tuple[tuple[int, ...], ...] = ()
    effects: tuple[Effects, ...] = ()
    serial: Serial | None = None
    shrinkage: Shrinkage | None = None
    identification_notes: tuple[str, ...] = ()  # which the plan's notes include
    parameter_regressions: tuple[ParameterRegression, ...] = ()
    shrunk_columns: tuple[str, ...] = ()  # the predictors to which screening gave a ridge prior
    omitted_count: int = 0  # of the preceding columns that screening left out
    time_effects: tuple[TimeEffect, ...] = ()
    associations: tuple[Association, ...] = ()  # of a hazard in a joint model

    @property
    def column(self) -> str:
        return self.response.column

    @property
    def family(self) -> Family:
        return self.response.untruncated_family

    @cached_property
    def further_predictors(self) -> dict[str, LinearPredictor]:
        """The terms of each of the family's predictors after the first, by name."""
        _, *names = self.family.predictors
        return dict(zip(names, self.further_terms, strict=True))

    @property
    def formulas(self) -> tuple[str, ...]:
        """The formula, and then those given for auxiliary parameters."""
        return (
            self.formula,
            *(each.formula for each in self.parameter_regressions if each.formula),
        )

    @property
    def all_features(self) -> tuple[Feature, ...]:
        """Those of the formula, and then those of the auxiliary parameters' formulas."""
        others = (feature for each in self.parameter_regressions for feature in each.features)
        return tuple(dict.fromkeys([*self.features, *others]))

    @property
    def time_varying_features(self) -> tuple[Feature, ...]:
        """Those in tve()."""
        return tuple(self.features[e.parameter_index - self.intercept] for e in self.time_effects)

    @property
    def coefficient_count(self) -> int:
        """The number of coefficients in one linear predictor."""
        return self.intercept + len(self.features)

    @cached_property
    def terms(self) -> tuple[Expr, ...]:
        """Every function of a row that the predictors read."""
        offset = () if self.offset is None else (self.offset,)
        others = [expr for predictor in self.further_terms for expr, _ in predictor]
        others += [expr for effects in self.effects for expr in effects.terms if expr != ONE]
        return (*(feature.expr for feature in self.features), *offset, *others)

    def reads_marker(self, expr: Expr) -> bool:
        return any(each.column in expr.columns for each in self.associations)

    @property
    def row_terms(self) -> tuple[Expr, ...]:
        """The `terms` that a table's columns determine: all that read no value() or slope()."""
        return tuple(term for term in self.terms if not self.reads_marker(term))

    @property
    def row_features(self) -> tuple[Feature, ...]:
        """The `features` among `row_terms`."""
        return tuple(each for each in self.features if not self.reads_marker(each.expr))

    @cached_property
    def parents(self) -> frozenset[str]:
        """The columns of the table that the terms read, also through a marker's trajectory."""
        # The status of a hazard reads the cause of an event, where that is missing.
        status = (self.response.expr,) if self.family.is_time_to_event else ()
        names = frozenset().union(*(term.columns for term in (*self.terms, *status)))
        names = names.union(*(each.covariates for each in self.associations))
        return names - {self.column, *(each.column for each in self.associations)}


@dataclass(frozen=True)
class PassThrough:
    """A column that is not modelled, and that completed data sets hold unchanged."""

    column: str
    reason: str
    missing_count: int


@dataclass(frozen=True)
class Plan:
    """`conditionals` are in the order of the factorization: each follows its parents.

    An outcome's conditional is its analysis model. Where imputing needs a richer one, that is in
    `imputation_models`, and `imputation_plan` is the joint model to sample.
    """

    row_count: int
    columns: tuple[Column, ...]
    conditionals: tuple[Conditional, ...]
    notes: tuple[str, ...]
    copied_row_count: int = 0  # blank rows beyond `row_count`, each imputed as a copy of another
    groups: tuple[tuple[str, int], ...] = ()  # with the number of clusters in each
    is_complete_cases: bool = False  # of another fit
    imputation_models: tuple[Conditional, ...] = ()
    automatic_auxiliaries: tuple[str, ...] = ()  # the columns that auxiliary="auto" selected
    survey: str = (
        ""  # describes any survey design, under which each outcome has an imputation model
    )
    pass_through: tuple[PassThrough, ...] = ()
    derived_outcomes: tuple[str, ...] = ()  # which are computed from their imputed parts

    @property
    def analysed_columns(self) -> tuple[str, ...]:
        """The outcomes whose analysis model is fitted to each completed data set."""
        return (*(each.column for each in self.imputation_models), *self.derived_outcomes)

    @cached_property
    def imputation_plan(self) -> Plan:
        """This plan with `imputation_models` in place of the same outcomes' analysis models.

        It has no conditional for a derived outcome.
        """
        if not self.analysed_columns:
            return self
        by_column = {c.column: c for c in (*self.conditionals, *self.imputation_models)}
        order = sort_topologically({name: c.parents for name, c in by_column.items()})
        conditionals = tuple(by_column[name] for name in order if name not in self.derived_outcomes)
        return replace(self, conditionals=conditionals, imputation_models=(), derived_outcomes=())

    @property
    def outcomes(self) -> tuple[Conditional, ...]:
        return tuple(c for c in self.conditionals if c.role == "outcome")

    @property
    def hazards(self) -> tuple[Conditional, ...]:
        """A survival outcome's conditional or its `causes`, and then the unreported exits."""
        return tuple(c for c in self.conditionals if c.family.is_time_to_event)

    @property
    def causes(self) -> tuple[Conditional, ...]:
        """The reported hazard of each competing cause. It is empty for a single event."""
        hazards = tuple(c for c in self.hazards if c.role == "outcome")
        return hazards if len(hazards) > 1 else ()

    @property
    def associations(self) -> tuple[Association, ...]:
        """Each value() and slope() of a joint longitudinal-survival model."""
        return tuple(dict.fromkeys(each for c in self.conditionals for each in c.associations))

    @cached_property
    def responses(self) -> dict[str, Response]:
        return {c.column: c.response for c in self.conditionals}

    @cached_property
    def parameter_names(self) -> tuple[str, ...]:
        """Every parameter, in the order of the sampler's state."""
        return tuple(p.name for c in self.conditionals for p in c.parameters)

    @property
    def names(self) -> tuple[str, ...]:
        """`parameter_names`, under the name that users' scripts read from `model.plan`."""
        return self.parameter_names

    @property
    def reported_conditionals(self) -> tuple[Conditional, ...]:
        """The conditionals whose parameters the summary reports."""
        return self.outcomes + tuple(c for c in self.conditionals if c.role == "selection")

    @property
    def measurement_models(self) -> tuple[Conditional, ...]:
        """The factors of recordings. The summary ends with their parameters."""
        return tuple(c for c in self.conditionals if c.role == "measurement")

    @cached_property
    def reported_names(self) -> tuple[str, ...]:
        conditionals = (*self.reported_conditionals, *self.measurement_models)
        return tuple(p.name for c in conditionals for p in c.parameters if p.is_reported)
