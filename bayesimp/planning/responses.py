"""The family, transformation and bounds of each modelled column."""

from dataclasses import replace

import numpy as np

from bayesimp.data.table import Table, format_number_label
from bayesimp.errors import DataError, FormulaError, ModelError
from bayesimp.families import FAMILIES, Family
from bayesimp.families.categorical import FiniteFamily
from bayesimp.families.linked import LINKED_FAMILIES, get_link_variants
from bayesimp.formula.design import Feature
from bayesimp.formula.expression import (
    Expr,
    evaluate_expr,
    make_column,
)
from bayesimp.formula.expression_analysis import REAL_LINE, Interval, compute_range, invert_expr
from bayesimp.planning.default_family import DEFAULT_SURVIVAL_FAMILY, infer_family
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.parameter_formulas import select_regressed_parameters
from bayesimp.planning.records import Response, Role
from bayesimp.planning.term_domains import Domain, infer_domains
from bayesimp.planning.trials import check_trials

MAX_LEVELS = 50


def plan_response(
    name: str,
    left: Feature,
    role: Role,
    domain: Domain,
    spec: ModelSpec,
    table: Table,
    empirical_limits: Interval = REAL_LINE,
) -> Response:
    """Decide how the left side of a formula, which models column `name`, is distributed.

    `empirical_limits` truncate the distribution, but a delta may shift missing values past them.
    """
    if survival := next((f.survival for f in spec.formulas if f.response == name), None):
        reason = "as given" if name in spec.families else "a time to an event"
        family = FAMILIES[spec.families.get(name, DEFAULT_SURVIVAL_FAMILY)]
        _check_link(name, family, spec.links.get(name))
        label = survival.cause.label if survival.cause else name
        if spec.time and role == "outcome" and not survival.cause:
            label = next(survival.time.iterate_columns())
        return Response(name, label, family.name, reason, left.expr)
    y = evaluate_expr(left.expr, table.proxy_table.values)
    distinct = np.unique(y[~np.isnan(y)])
    if len(distinct) < 2 and table.get_censored_mask(name).any():
        raise DataError(
            f"{left.name} has under 2 different uncensored values, so it cannot be modelled. For "
            'values that are all in bands, give the band family="ordinal" and link="probit". For '
            "times, use Surv()."
        )
    if len(distinct) < 2:
        raise DataError(
            f"{left.name} takes one value only, so it cannot be modelled. Leave it out."
        )
    if name in spec.families:
        family = FAMILIES[spec.families[name]]
        reason = "as given"
    else:
        family_name, reason, left = infer_family(name, left, role, distinct, domain, spec, table)
        family = FAMILIES[family_name]
    family.check_role(name, role == "outcome")
    link = spec.links.get(name)
    _check_link(name, family, link)
    trials = spec.trials.get(name)
    response = Response(name, left.name, family.name, reason, left.expr, link=link, trials=trials)
    regressed = select_regressed_parameters(family, name, spec.outcomes)
    response = replace(response, regressed_parameters=regressed)
    incomplete = np.isnan(table.values[name]).any()
    if incomplete and name in spec.get_categorical_columns() and not family.has_finite_support:
        raise ModelError(
            f"A formula takes {name!r} as categories, and the {family.name} family would impute "
            "values that are none of them. Give it the categorical or ordinal family, or "
            "remove C()."
        )
    if isinstance(family, FiniteFamily):
        is_screened = family.is_multinomial and role != "outcome" and spec.is_automatic
        max_count = np.inf if is_screened else MAX_LEVELS
        response = _build_finite_response(response, family, distinct, table, max_count)
    else:
        response = _build_numeric_response(
            response,
            domain if incomplete else Domain(),
            spec.bounds.get(name, REAL_LINE),
            empirical_limits,
            table,
        )
    family.check_truncation(name, response.truncation)
    if trials is not None:
        check_trials(response, table)
    if response.inverse is None and not response.levels:
        _require_complete(left, table)
    return response


def _check_link(name: str, family: Family, link: str | None) -> None:
    if link is None or link in (variants := get_link_variants(family)):
        return
    others = [
        other.name
        for other in FAMILIES.values()
        if link in LINKED_FAMILIES.get(other.name, ()) or link == other.link.name
    ]
    alternative = f" For {link!r}, set family to one of {', '.join(others)}." if others else ""
    raise ModelError(
        f"{name!r} has the {family.name} family, whose link is "
        f"{' or '.join(map(repr, variants))}, not {link!r}.{alternative}"
    )


def check_bounds(name: str, bounds: Interval, table: Table) -> None:
    if table.columns[name].kind != "numeric":
        raise ModelError(f"{name!r} holds categories, which cannot have bounds. Remove them.")
    values = table.values[name]
    if (outside := (values < bounds[0]) | (values > bounds[1])).any():
        raise DataError(
            f"{name!r} is {values[outside][0]:g} in {table.format_rows(outside)}, outside its "
            "bounds "
            f"({bounds[0]:g}, {bounds[1]:g}). Correct it, make it missing or widen the bounds."
        )


def _require_complete(left: Feature, table: Table) -> None:
    for name in sorted(left.expr.columns):
        if np.isnan(table.values[name]).any():
            raise FormulaError(
                f"{name!r} has missing values that cannot be recovered from the response "
                f"{left.name}. "
                "Compute the response as a column of its own or, for a change from a baseline, "
                "write y ~ x + offset(baseline)."
            )


def _build_finite_response(
    response: Response, family: FiniteFamily, distinct: np.ndarray, table: Table, max_levels: float
) -> Response:
    name = response.column
    declared = table.columns[name].levels if response.expr.op == "column" else ()
    if response.expr.op != "column":
        _require_complete(Feature(response.label, response.expr), table)
    levels = family.select_levels(distinct, len(declared))
    if (rule := table.rules.get(name)) and rule.otherwise not in distinct:
        levels = levels[levels != rule.otherwise]  # it is no answer
    max_count = min(family.max_level_count, max_levels)
    if len(levels) > max_count:
        raise DataError(
            f"{response.label!r} has {len(levels)} different values, and the {family.name} family "
            f"takes at most {max_count}. Merge levels, choose another "
            "family or leave the column out."
        )
    if family.is_ordinal and table.columns[name].kind == "nominal" and len(levels) > 2:
        raise DataError(
            f"An ordinal model needs the order of the levels of {name!r}. Give it with "
            "pd.Categorical(..., categories=[...], ordered=True), or `ordered` in a model file."
        )
    values = tuple(levels.tolist())
    return replace(
        response,
        expr=Expr("position", (response.expr,), values),
        levels=values,
        labels=tuple(declared[int(v)] if declared else format_number_label(v) for v in values),
        bounds=(values[0], values[-1]),
    )


def _build_numeric_response(
    response: Response, domain: Domain, bounds: Interval, empirical_limits: Interval, table: Table
) -> Response:
    name = response.column
    family = FAMILIES[response.family]
    is_column = response.expr.op == "column"
    if is_column and table.columns[name].kind != "numeric":
        raise DataError(
            f"{name!r} holds categories, and the {family.name} family needs numbers. "
            "Choose bernoulli, ordinal or categorical."
        )
    _check_support(response, family, table)
    expr = family.build_response_expr(response.expr)
    natural = infer_domains([Feature(response.label, expr)], table).get(name, Domain()).interval
    lower, upper = _intersect_intervals(bounds, domain.interval, natural)
    if family.is_discrete:
        excluded = domain.interval if domain.is_open else REAL_LINE
        lower = float(np.floor(lower) + 1 if lower == excluded[0] else np.ceil(lower))
        upper = float(np.ceil(upper) - 1 if upper == excluded[1] else np.floor(upper))
    inverse = (
        _find_inverse_transform(name, expr, table) if is_column or not family.is_discrete else None
    )
    if inverse is None:
        return replace(response, expr=expr)

    def transform_interval(*intervals: Interval) -> Interval:
        return _intersect_intervals(
            compute_range(expr, {name: _intersect_intervals(*intervals)}), family.support
        )

    # A root is never negative, but that is no reason to truncate the analyst's model of it.
    natural_range = transform_interval(natural)
    limits = transform_interval((lower, upper), empirical_limits)
    truncation = (
        limits[0] if limits[0] > natural_range[0] else -np.inf,
        limits[1] if limits[1] < natural_range[1] else np.inf,
    )
    inverse_range = compute_range(
        invert_expr(expr, make_column("")) or inverse, {"": transform_interval((lower, upper))}
    )
    return replace(
        response,
        expr=expr,
        inverse=inverse,
        scale=float(np.nanstd(evaluate_expr(expr, table.proxy_table.values))),
        bounds=_intersect_intervals((lower, upper), inverse_range),
        truncation=truncation,
        limits=limits,
    )


def _intersect_intervals(*intervals: Interval) -> Interval:
    lowers, uppers = zip(*intervals, strict=True)
    return max(lowers), min(uppers)


def _find_inverse_transform(name: str, expr: Expr, table: Table) -> Expr | None:
    """The inverse of `expr`, if it recovers every observed value."""
    inverse = invert_expr(expr, expr)
    if inverse is None or expr.op == "column":
        return inverse
    observed = table.get_observed_values(name)
    recovered = evaluate_expr(inverse, {name: observed})
    return inverse if np.allclose(recovered, observed, atol=1e-6 * observed.std()) else None


def _check_support(response: Response, family: Family, table: Table) -> None:
    y = evaluate_expr(response.expr, table.values)
    accepted = family.accepts_values(y)
    if (outside := ~accepted & ~np.isnan(y)).any():
        raise DataError(
            f"{response.label!r} is {y[outside][0]:g} in {table.format_rows(outside)}, and the "
            f"{family.name} family takes only {family.support_description}. Correct the value, "
            "make it missing or choose another family."
        )
