"""What the data cannot identify: refusals, and notes on what is pooled in its place."""

from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, compress

import numpy as np

from bayesimp.data.table import Table, format_number_label
from bayesimp.errors import DataError
from bayesimp.families.slope_priors import UNPAIRED_SLOPE_PRIOR_SCALE, SlopePriors
from bayesimp.formula.design import Design, Feature
from bayesimp.formula.expression import evaluate_expr
from bayesimp.formula.syntax_tree import quote_if_needed
from bayesimp.numerics.collinearity import find_collinear_sets, find_nearly_collinear_blocks
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.records import Conditional, Response

MAX_LISTED_NAMES = 5
# A level with fewer rows than this does not change the order of the factorization.
MIN_LEVEL_ROW_COUNT = 5


def check_identifiability(
    formula: str, names: Sequence[str], observed: np.ndarray, filled: np.ndarray, centre: bool
) -> None:
    """Refuse an analysis model in which some coefficient would be its prior and nothing more."""
    if len(observed) <= len(names) + centre:
        raise DataError(
            f"{formula!r} has {len(names) + centre} coefficients and only {len(observed)} observed "
            "outcomes. Remove terms."
        )
    unobserved = np.flatnonzero(np.isnan(observed).all(axis=0))
    members = (
        [unobserved[0]]
        if len(unobserved)
        else next(find_collinear_sets(observed, filled, centre), [])
    )
    if len(members) == 1:
        raise DataError(
            f"In {formula!r}, the term {names[members[0]]} does not vary where it and the "
            "outcome are observed, so its effect cannot be estimated. Remove the term or merge "
            "levels."
        )
    if members:
        *others, last = (names[k] for k in members)
        raise DataError(
            f"In {formula!r}, the term {last} is exactly collinear with {', '.join(others)}, so "
            "their effects cannot be told apart. Remove one of them."
        )


def check_analysis_terms(
    formula: str, name: str, design: Design, observed: np.ndarray, filled: np.ndarray, table: Table
) -> None:
    """As `check_identifiability`, naming the levels in which a column is never observed."""
    names = [feature.name for feature in design.features]
    try:
        check_identifiability(formula, names, observed, filled, design.intercept)
    except DataError as error:
        for each in _list_categorical_follow_ups(table):
            if "collinear" in str(error) and f" {each}[" in str(error):
                raise DataError(
                    f"{error} {each!r} has one level wherever it does not apply, so it repeats its "
                    "filter and that filter's other follow-ups. Keep one of those columns, and "
                    f"write single answers of the others as terms, as in I({each} == ...)."
                ) from None
        for term in sorted({tuple(sorted(feature.expr.columns)) for feature in design.features}):
            for column in (name, *term):
                others = [other for other in term if other != column]
                if others and (cells := list(_find_unobserved_cells(column, others, table))):
                    cause = f"{column!r} is never observed where {_join_names(cells, 'or')}."
                    raise DataError(f"{error} {cause}") from None
        raise


def _list_categorical_follow_ups(table: Table) -> list[str]:
    rules = table.rules.items()
    return [name for name, rule in rules if rule.condition and table.columns[name].levels]


def find_unobserved_levels(names: Sequence[str], table: Table) -> list[tuple[str, str]]:
    """Acyclic pairs of a factor and a column that is never observed in one of its levels.

    The factor should come first, since the column's conditional can then pool that level.
    """
    recorded = np.array([_get_recorded_mask(name, table) for name in names])
    pairs = []
    for factor in names:
        values = table.values[factor]
        levels, counts = np.unique(table.get_observed_values(factor), return_counts=True)
        if len(levels) > 2 and not table.columns[factor].levels:
            continue
        is_unobserved = np.zeros(len(names), bool)
        for level in levels[counts >= MIN_LEVEL_ROW_COUNT]:
            is_unobserved |= ~recorded[:, values == level].any(axis=1)
        pairs += [
            (factor, name)
            for name in compress(names, is_unobserved)
            if table.measurement_levels.get(name) == table.measurement_levels.get(factor)
        ]
    unobserved_names = {name for _, name in pairs}
    return [(factor, name) for factor, name in pairs if factor not in unobserved_names]


def check_joint_observation(spec: ModelSpec, table: Table) -> None:
    """Refuse two covariates of one outcome whose association would be its prior alone.

    Both coefficients depend on that association. A written conditional states an assumption on it.
    """
    written = {formula.response for formula in spec.formulas}
    for formula in spec.outcomes:
        masks = {
            name: _get_recorded_mask(name, table)
            for name in sorted(formula.predictors)
            if name not in written and np.isnan(table.values[name]).any()
        }
        for first, second in combinations(masks, 2):
            if not (masks[first] & masks[second]).any():
                example = f"{quote_if_needed(second)} ~ 1"
                raise DataError(
                    f"{first!r} and {second!r} are never observed in the same row, so the data "
                    f"cannot identify their association, on which their coefficients in "
                    f"{formula.text!r} depend. Remove one, combine them if they measure the same "
                    f"quantity, or state the association: conditionals=[{example!r}] assumes none."
                )


def check_visit_variances(
    label: str,
    names: Sequence[str],
    observed: np.ndarray,
    filled: np.ndarray,
    rows: np.ndarray,
    by: str | None,
    table: Table,
) -> None:
    """Refuse a visit with no residual under us(), since its SD has no posterior distribution.

    The matrices have the features and then the response, in `rows`. Each value of `by` has its own
    covariance.
    """
    visits = table.visits
    assert visits is not None
    y = np.full(len(table), np.nan)
    y[rows] = observed[:, -1]
    histories = y[visits.rows][table.subject_codes[rows]]
    filled_histories = np.where(np.isnan(histories), filled[:, -1].mean(), histories)
    arms = np.zeros(rows.sum()) if by is None else table.values[by][rows]
    predictors = [*names, *(f"its value at visit {visit}" for visit in visits.labels)]
    for arm in np.unique(arms):
        for index, visit in enumerate(visits.labels):
            mask = (arms == arm) & (visits.position[rows] == index)
            if mask.sum() < 3:
                continue
            matrices = [
                np.c_[matrix[mask, :-1], history[mask, :index], matrix[mask, -1]]
                for matrix, history in ((observed, histories), (filled, filled_histories))
            ]
            for *others, last in find_collinear_sets(matrices[0], matrices[1], True):
                if last < len(names) + index:
                    continue
                cause = _join_names([predictors[other] for other in others])
                cause = f"an exact linear function of {cause}" if others else "constant"
                location = "" if by is None else f" where {_format_level(by, arm, table)}"
                raise DataError(
                    f"At visit {visit}{location}, {label!r} is {cause}, so us() cannot estimate "
                    "its variance there. Drop that visit's rows. If it is the baseline, use its "
                    "value as a covariate."
                )


def describe_collinearity(
    formula: str, features: Sequence[Feature], observed: np.ndarray
) -> list[str]:
    """A note on each set of nearly collinear columns. One column's own terms are not compared."""
    blocks: dict[str, list[int]] = {}
    for index, feature in enumerate(features):
        if len(feature.expr.columns) == 1:
            blocks.setdefault(min(feature.expr.columns), []).append(index)
    names = sorted(blocks)
    sets = find_nearly_collinear_blocks([observed[:, blocks[name]] for name in names])
    return [
        f"In {formula!r}, {_join_names([names[index] for index in members])} are nearly collinear "
        f"(variance inflation {inflation:,.0f}), so the data identify their joint effect and "
        "hardly their separate ones. Keep one of them, or combine them."
        for members, inflation in sets
    ]


def describe_pooling(
    response: Response, features: Sequence[Feature], priors: SlopePriors, table: Table
) -> list[str]:
    """Notes on the slopes that the rows with an observed response do not identify."""
    name = response.column
    notes = []
    if priors.pooled_mask.any():
        pooled = list(compress(features, priors.pooled_mask))
        terms = sorted({tuple(sorted(feature.expr.columns)) for feature in pooled})
        cells = [cell for term in terms for cell in _find_unobserved_cells(name, term, table)]
        cause = (
            f"{name!r} is never observed where {_join_names(cells, 'or')}"
            if cells
            else f"Where {name!r} is observed, its predictors "
            f"{_join_names([':'.join(term) for term in terms])} are constant or collinear"
        )
        notes.append(
            f"{cause}. In its conditional, an effect that is not identified is pooled with the "
            f"others of its term, with a prior SD of {priors.pooling_sd:.3g} about them."
        )
    if priors.unpaired_mask.any():
        unpaired = compress(features, priors.unpaired_mask)
        columns = sorted({":".join(sorted(feature.expr.columns)) for feature in unpaired})
        notes.append(
            f"{name!r} is never observed together with {_join_names(columns, 'or')}, so their "
            "association given the other columns is not identified. It comes from a prior with "
            f"mean 0 and SD {UNPAIRED_SLOPE_PRIOR_SCALE} for a standardized slope."
        )
    return notes


def collect_identification_notes(conditionals: Sequence[Conditional], table: Table) -> list[str]:
    """Each conditional's notes, and the cells of an analysis that lack a covariate's values."""
    notes = [note for conditional in conditionals for note in conditional.identification_notes]
    interactions = {
        feature.expr.columns
        for conditional in conditionals
        for feature in conditional.features
        if conditional.role == "outcome"
        and len(feature.expr.columns) > 1
        and _is_indicator(evaluate_expr(feature.expr, table.values))
    }
    for conditional in conditionals:
        if conditional.role == "outcome" or not conditional.missing_count:
            continue
        terms = {feature.expr.columns for feature in conditional.features}
        cells = [
            cell
            for term in sorted(map(sorted, interactions - terms))
            if conditional.parents.issuperset(term)
            for cell in _find_unobserved_cells(conditional.column, term, table)
        ]
        if cells:
            notes.append(
                f"{conditional.column!r} is never observed where {_join_names(cells, 'or')}. "
                "Its conditional assumes that the effects of those columns are additive."
            )
    return notes


def _is_indicator(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1) | np.isnan(values)).all())


def _get_recorded_mask(name: str, table: Table) -> np.ndarray:
    is_known = table.get_censored_mask(name) | table.get_skipped_mask(name)
    return is_known | ~np.isnan(table.values[name])


def _find_unobserved_cells(name: str, columns: Collection[str], table: Table) -> Iterator[str]:
    """The combinations of the levels of `columns` that occur only where `name` is missing."""
    values = np.column_stack([table.values[column] for column in columns])
    is_complete = ~np.isnan(values).any(axis=1)
    for column in columns:
        if not table.columns[column].levels:
            distinct_count = len(np.unique(table.get_observed_values(column)))
            if distinct_count > np.sqrt(len(table)):
                return
    cells, codes = np.unique(values[is_complete], axis=0, return_inverse=True)
    counts = np.bincount(codes, _get_recorded_mask(name, table)[is_complete], len(cells))
    for cell in cells[counts == 0]:
        pairs = zip(columns, cell, strict=True)
        yield " and ".join(_format_level(column, value, table) for column, value in pairs)


def _format_level(name: str, value: float, table: Table) -> str:
    levels = table.columns[name].levels
    return f"{name} is {levels[int(value)] if levels else format_number_label(value)}"


def _join_names(names: Sequence[str], conjunction: str = "and") -> str:
    listed = list(names[:MAX_LISTED_NAMES])
    if len(names) > MAX_LISTED_NAMES:
        listed.append(f"{len(names) - MAX_LISTED_NAMES} more")
    return f" {conjunction} ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))
