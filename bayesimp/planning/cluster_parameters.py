"""The parameters that correlate a cluster's rows: random effects and repeated measures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from bayesimp.data.clusters import compute_cluster_ranges
from bayesimp.data.table import Table, format_number_label
from bayesimp.errors import DataError, FormulaError, ModelError
from bayesimp.families.parameters import Parameter
from bayesimp.families.priors import Prior
from bayesimp.formula.design import Feature, build_design
from bayesimp.formula.expression import ONE, Expr, apply_operation, evaluate_expr
from bayesimp.formula.parser import Formula
from bayesimp.formula.special_terms import RepeatedMeasures
from bayesimp.numerics.design_precision import compute_typical_distances
from bayesimp.planning.records import Conditional, Effects, Serial

MAX_RANDOM_EFFECTS = 6
# Every group but the finest is handled as dense columns when completed data are analysed.
MAX_DENSE_EFFECTS = 2_500
MAX_DENSE_CELLS = 300_000_000


def collect_random_effect_terms(formula: Formula, table: Table) -> dict[str, list[list[Feature]]]:
    """For each group, coarsest first, its sets of correlated terms. An intercept leads its set."""
    sets_by_group: dict[str, list[list[Feature]]] = {name: [] for name in table.groups}
    for grouping in formula.groupings:
        design = build_design(grouping.formula, table)
        terms = [Feature("Intercept", ONE)] if design.intercept else []
        terms += design.features
        sets_by_group[grouping.group] += (
            [terms] if grouping.correlated else [[term] for term in terms]
        )
    for group, sets in sets_by_group.items():
        exprs = [term.expr for terms in sets for term in terms]
        names = [term.name for terms in sets for term in terms]
        if duplicates := [
            name for index, name in enumerate(names) if exprs[index] in exprs[:index]
        ]:
            raise FormulaError(
                f"{formula.text!r} gives {group!r} the effect {duplicates[0]} twice. A bar "
                f"includes an intercept unless it starts with 0, as in (0 + x | {group})."
            )
        if len(exprs) > MAX_RANDOM_EFFECTS:
            raise FormulaError(
                f"{formula.text!r} gives {group!r} {len(exprs)} effects, and the limit is "
                f"{MAX_RANDOM_EFFECTS}. Remove some."
            )
        sets.sort(key=lambda terms: terms[0].expr != ONE)
    return {group: sets for group, sets in sets_by_group.items() if sets}


def add_random_effects(
    conditional: Conditional,
    groups: Mapping[str, Sequence[Sequence[Feature]]],
    prefixes: Sequence[str],
    effect_scale: float,
    table: Table,
    filled: Mapping[str, np.ndarray],
    is_linear: bool,
) -> Conditional:
    """`prefixes` name each linear predictor, and `effect_scale` is a large effect on one.

    Unless the model `is_linear`, a rare indicator's effects are scaled as a balanced one's.
    """
    _check_groups(conditional, groups, table)
    parameters = list(conditional.parameters)
    effects = []
    for group, sets in groups.items():
        terms = [term for term_set in sets for term in term_set]
        values = [np.broadcast_to(evaluate_expr(term.expr, filled), len(table)) for term in terms]
        # Centring a slope changes nothing where it may correlate with the intercept.
        centred_count = len(sets[0]) if terms[0].expr == ONE else 0
        centres = [float(v.mean()) if 0 < k < centred_count else 0.0 for k, v in enumerate(values)]
        sds = np.sqrt([np.mean((v - c) ** 2) for v, c in zip(values, centres, strict=True)])
        if not is_linear:
            sds = np.maximum(sds, compute_typical_distances(np.transpose(values)) / 2)
        scales = effect_scale / sds
        ends = np.cumsum([len(term_set) for term_set in sets]).tolist()
        pairs = [
            (i, j, end - 2 - i)
            for term_set, end in zip(sets, ends, strict=True)
            for i, j in combinations(range(end - len(term_set), end), 2)
        ]
        for predictor, prefix in enumerate(prefixes):
            effects.append(
                Effects(
                    group,
                    predictor,
                    tuple(term.expr for term in terms),
                    tuple(centres),
                    tuple((i, j) for i, j, _ in pairs),
                    len(parameters),
                    tuple(
                        tuple(_find_centered_terms(conditional, predictor, t.expr, group, table))
                        for t in terms
                    ),
                )
            )
            for term, scale in zip(terms, scales, strict=True):
                prior = Prior.from_arguments("HalfStudentT", nu=3, sigma=2.5 * scale)
                parameters.append(
                    Parameter(f"{prefix}sd({term.name}|{group})", prior, True, scale / 2)
                )
            for i, j, later in pairs:
                name = f"{prefix}cor({terms[i].name},{terms[j].name}|{group})"
                parameters.append(
                    Parameter(
                        name, Prior.from_arguments("Correlation", alpha=1 + later / 2), True, 0.0
                    )
                )
    return replace(conditional, parameters=tuple(parameters), effects=tuple(effects))


def _check_groups(
    conditional: Conditional, groups: Mapping[str, Sequence[Sequence[Feature]]], table: Table
) -> None:
    name = conditional.column
    formula = conditional.formula
    level = table.measurement_levels.get(name)
    for group in groups:
        if level is not None and not (table.is_nested_in(level, group) and level != group):
            raise ModelError(
                f"{name!r} is the same in all rows of one {level}, so {formula!r} cannot give it "
                f"effects of {group!r}. Analyse one row for each {level}."
            )
        if conditional.family.has_residual_variance and len(table.groups[group]) == len(table):
            raise DataError(
                f"Every {group!r} has one row, so its effects cannot be told from the residual. "
                f"Remove the group from {formula!r}."
            )
    coarser = list(groups.items())[:-1]
    dense = conditional.predictor_count * sum(
        len(table.groups[g]) * sum(map(len, s)) for g, s in coarser
    )
    if dense > MAX_DENSE_EFFECTS or dense * len(table) > MAX_DENSE_CELLS:
        raise ModelError(
            f"Beside its finest group, {formula!r} has {dense:,} group effects. The limit is "
            f"{min(MAX_DENSE_EFFECTS, MAX_DENSE_CELLS // len(table)):,} for this many rows. Remove "
            "a group."
        )


def _split_product(expr: Expr) -> list[Expr]:
    if expr.op == "multiply":
        return [factor for arg in expr.args for factor in _split_product(arg)]
    return [] if expr == ONE else [expr]


def _find_centered_terms(
    conditional: Conditional, predictor: int, term: Expr, group: str, table: Table
) -> Iterator[tuple[Expr, int | None]]:
    """The features that are `term` times an incomplete expression that is constant in a cluster."""

    def is_cluster_constant(factor: Expr) -> bool:
        return all(
            table.measurement_levels.get(name) == group
            or (
                table.is_nested_in(group, table.measurement_levels.get(name))
                and not np.isnan(table.values[name]).any()
            )
            for name in factor.columns
        )

    for index, feature in enumerate(conditional.features):
        factors = _split_product(feature.expr)
        cluster_factors = [factor for factor in factors if is_cluster_constant(factor)]
        incomplete = any(
            np.isnan(table.values[name]).any()
            for factor in cluster_factors
            for name in factor.columns
        )
        if incomplete and {f for f in factors if f not in cluster_factors} == set(
            _split_product(term)
        ):
            expr = cluster_factors[0]
            for factor in cluster_factors[1:]:
                expr = apply_operation("multiply", expr, factor)
            yield expr, predictor * conditional.coefficient_count + conditional.intercept + index


def add_unstructured_covariance(
    conditional: Conditional, repeated: RepeatedMeasures, prefix: str, table: Table
) -> Conditional:
    """Replace `sigma` by the regression of each visit's residual on the earlier ones."""
    response = conditional.response
    visits = table.visits
    assert visits is not None
    if not response.fitted_family.is_quadratic:
        raise ModelError(
            f"us() needs a gaussian or lognormal response with no bounds or link, unlike "
            f"{response.label}. Use (1 | {repeated.subject}) for any other."
        )
    y = evaluate_expr(response.expr, table.values)[visits.rows]
    arms, suffixes, arm = _get_covariance_groups(repeated, table)
    *parameters, sigma = conditional.parameters
    first = len(parameters)
    count = len(visits.labels)
    for index, suffix in enumerate(suffixes):
        observed_mask = ~np.isnan(y[arm == index])
        _check_visit_overlap(
            observed_mask, visits.labels, f"{response.column!r}{suffix.replace('|', ' in ')}"
        )
        sds = np.nanstd(y[arm == index], axis=0)
        sds = np.where(sds > 0, sds, sigma.initial_value)
        for earlier, (label, sd) in enumerate(zip(visits.labels, sds, strict=True)):
            prior = _make_innovation_prior(sd, earlier, int(observed_mask[:, earlier].sum()))
            parameters.append(Parameter(f"{prefix}sigma[{label}{suffix}]", prior, True, sd))
        for i, j in combinations(range(count), 2):
            name = f"{prefix}cor[{visits.labels[i]},{visits.labels[j]}{suffix}]"
            parameters.append(
                Parameter(
                    name,
                    Prior.from_arguments("Normal", mu=0, sigma=2.5 * sds[j] / sds[i]),
                    True,
                    0.0,
                )
            )
    note = (
        "Each visit's residual is regressed on the earlier ones, in the order "
        f"{', '.join(visits.labels)}. "
        "The priors shown for sigma and cor are those of these regressions' SDs and slopes."
    )
    return replace(
        conditional,
        parameters=tuple(parameters),
        auxiliary_count=0,
        serial=Serial(count, repeated.by, arms, first),
        notes=(*conditional.notes, note),
    )


def _make_innovation_prior(sd: float, earlier: int, subjects: int) -> Prior:
    """Each slope on an earlier visit widens this one's variance, unless the prior compensates.

    The power of the SD is an inverse Wishart's, under which no visit's variance depends on its
    index. It would drive the SD to 0 where the earlier visits can fit the few subjects exactly.
    """
    if earlier and subjects > 2 * earlier + 5:
        return Prior.from_arguments("InverseGamma", alpha=2 * earlier, beta=0.02 * sd)
    return Prior.from_arguments("HalfStudentT", nu=3, sigma=2.5 * sd)


def _get_covariance_groups(
    repeated: RepeatedMeasures, table: Table
) -> tuple[tuple[float, ...], list[str], np.ndarray]:
    """The values of `by`, a suffix for the parameters of each, and each subject's index."""
    subjects = table.groups[repeated.subject]
    if repeated.by is None:
        return (), [""], np.zeros(len(subjects), int)
    minima, maxima = compute_cluster_ranges(subjects, table.values[repeated.by])
    if (is_ambiguous := minima != maxima).any():
        raise DataError(
            f"{repeated.subject} {subjects.labels[is_ambiguous.argmax()]} has no single value of "
            f"{repeated.by!r}, which decides its covariance. Give it one."
        )
    arms, arm_indices = np.unique(minima, return_inverse=True)
    texts = table.columns[repeated.by].levels
    suffixes = [f"|{texts[int(v)] if texts else format_number_label(v)}" for v in arms]
    return tuple(arms.tolist()), suffixes, arm_indices


def _check_visit_overlap(
    observed_mask: np.ndarray, labels: Sequence[str], description: str
) -> None:
    overlap_counts = observed_mask.T.astype(int) @ observed_mask
    i, j = np.unravel_index(overlap_counts.argmin(), overlap_counts.shape)
    i, j = (
        (i, j) if overlap_counts.diagonal().min() > 2 else (overlap_counts.diagonal().argmin(),) * 2
    )
    if overlap_counts[i, j] < 3:
        when = f"visit {labels[i]}" if i == j else f"both visits {labels[i]} and {labels[j]}"
        raise DataError(
            f"{description} is observed at {when} in {overlap_counts[i, j]} subjects, too few "
            "for an unstructured covariance. Merge or drop visits, or use group effects."
        )
