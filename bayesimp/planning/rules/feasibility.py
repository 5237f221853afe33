"""Imputations that satisfy the rules: initial ones, and those that rounding has disturbed."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from bayesimp.data.table import Table
from bayesimp.errors import DataError
from bayesimp.formula.equations import solve_expr
from bayesimp.formula.expression import evaluate_expr
from bayesimp.formula.rule_evaluation import (
    Columns,
    Equation,
    find_missing_inputs,
    list_constraints,
    list_equations,
)
from bayesimp.planning.records import Response

# Constrained cells are drawn from the observed values this often, and then from wider ranges.
HOT_DECK_ATTEMPTS = 100
MAX_ATTEMPTS = 400
MAX_WIDENING_STEPS = 12
EXACT_TOLERANCE = 1e-10

# Maps a column's name and some values to the nearest ones that it may take.
type Projection = Callable[[str, np.ndarray], np.ndarray]


def project_onto_levels(response: Response, values: np.ndarray) -> np.ndarray:
    """The nearest values to which a discrete family gives a probability, and else `values`."""
    if response.levels:
        levels = np.array(response.levels)
        return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)]
    if not response.untruncated_family.is_discrete:
        return values
    transformed = evaluate_expr(response.expr, {response.column: values})
    return response.inverse_transform(np.clip(np.round(transformed), *response.limits))


def _compute_errors(equation: Equation, columns: Columns) -> np.ndarray:
    target = columns[equation.rule.recorded_column]
    errors = np.abs(evaluate_expr(equation.formula, columns) - target)
    return np.where(equation.rows, np.nan_to_num(errors, nan=np.inf), 0.0)


def _solve_parts(
    equation: Equation, columns: Columns, project: Projection, tolerance: float
) -> None:
    """Solve for each part in turn, in the rows whose error still exceeds `tolerance`."""
    target = columns[equation.rule.recorded_column]
    tolerance = max(tolerance, EXACT_TOLERANCE * np.abs(target).max())
    evaluate = partial(evaluate_expr, values=columns)
    for name, mask in equation.part_masks.items():
        cells = project(name, solve_expr(equation.formula, name, target, evaluate))
        is_replaced = mask & (_compute_errors(equation, columns) > tolerance) & np.isfinite(cells)
        np.copyto(columns[name], cells, where=is_replaced)


def satisfy_rules(
    table: Table, columns: Columns, responses: Mapping[str, Response], donors: Table
) -> None:
    """Change the imputations in `columns` in place, starting from the values in `donors`."""
    constraints = list_constraints(table)
    equations = list_equations(table)
    rng = np.random.default_rng(0)
    for attempt in range(MAX_ATTEMPTS):
        for equation in equations:
            _satisfy_equation(equation, table, columns, responses, donors)
        violations = [(c, evaluate_expr(c.expr, columns) != 1) for c in constraints]
        violations = [(constraint, rows) for constraint, rows in violations if rows.any()]
        if not violations:
            return
        for constraint, rows in violations:
            for name, mask in find_missing_inputs(constraint.test, table.values, rows).items():
                observed = donors.get_observed_values(name)
                cells = rng.choice(observed, len(table))
                if attempt >= HOT_DECK_ATTEMPTS and name in responses:
                    lower, upper = _widen_range(responses[name], observed, attempt % 3)
                    cells = rng.uniform(lower, upper, len(table))
                    cells = project_onto_levels(responses[name], cells)
                representatives = table.get_representative_rows(name)
                is_redrawn = np.isin(representatives, representatives[mask])
                np.copyto(columns[name], cells[representatives], where=is_redrawn)
    constraint, rows = violations[0]
    raise DataError(
        f"In {table.format_rows(rows)}, no possible values of the missing cells agree with the "
        f"observed {constraint.rule.name!r}: {constraint.rule.description} Correct it, make it "
        "missing, or widen the bounds."
    )


def _widen_range(response: Response, observed: np.ndarray, step_count: int) -> np.ndarray:
    """The observed range, extended towards the ends of the values that the column may take."""
    extremes = np.array([observed.min(), observed.max()])
    ends = np.array(response.bounds)
    if response.inverse is not None:
        ends = np.clip(np.sort(response.inverse_transform(np.array(response.limits))), *ends)
    if possible := response.possible_values:
        ends = np.clip(ends, possible.lower, possible.upper)
    extended = extremes + np.array([-1, 1]) * np.ptp(extremes) * (2.0**step_count - 1)
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(ends), ends + (extremes - ends) * 0.3**step_count, extended)


def _satisfy_equation(
    equation: Equation,
    table: Table,
    columns: Columns,
    responses: Mapping[str, Response],
    donors: Table,
) -> None:
    def project_cells(step_count: int, name: str, values: np.ndarray) -> np.ndarray:
        limits = _widen_range(responses[name], donors.get_observed_values(name), step_count)
        return project_onto_levels(responses[name], np.clip(values, *limits))

    rule = equation.rule
    # Within `rule.tolerance`, a continuous part is still inexact.
    is_exact = np.any(
        [
            mask & (not responses[name].untruncated_family.is_discrete)
            for name, mask in equation.part_masks.items()
        ],
        axis=0,
    )
    tolerances = np.where(is_exact, 1e-3 * rule.tolerance, rule.tolerance)
    for step_count in range(MAX_WIDENING_STEPS):
        for _ in range(2):
            _solve_parts(equation, columns, partial(project_cells, step_count), 0.0)
        errors = _compute_errors(equation, columns)
        if (errors <= tolerances).all():
            return
        equation = equation._replace(rows=errors > tolerances)
    if (is_violated := errors > rule.tolerance).any():
        raise DataError(
            f"{rule.name!r} is {columns[rule.recorded_column][is_violated][0]:g} in "
            f"{table.format_rows(is_violated)}, which no possible values of its missing parts "
            f"give: {rule.description} Correct it, make it missing, or give the parts wider bounds."
        )


def repair_rounding(
    table: Table, columns: Columns, unrounded: Columns, responses: Mapping[str, Response]
) -> None:
    """Restore the rules in place, after the columns in `unrounded` were rounded in `columns`.

    A row that no neighboring values repair gets its unrounded values back.
    """

    def round_cells(name: str, values: np.ndarray) -> np.ndarray:
        response = responses[name]
        if possible := response.possible_values:
            values = possible.find_nearest(values)
        return project_onto_levels(response, np.clip(values, *response.bounds))

    def restore_rows(is_violated: np.ndarray) -> None:
        for name, values in unrounded.items():
            np.copyto(columns[name], values, where=is_violated)

    equations = list_equations(table)
    for equation in equations:
        if not unrounded.keys().isdisjoint(equation.part_masks):
            _solve_parts(equation, columns, round_cells, 0.0)
    for constraint in list_constraints(table):
        masks = find_missing_inputs(constraint.test, table.values, constraint.rows)
        for name in (name for name in masks if name in unrounded):
            possible = responses[name].possible_values
            assert possible is not None
            direction = np.sign(unrounded[name] - columns[name])
            neighbors = possible.find_nearest(columns[name] + direction * possible.step)
            is_repaired = evaluate_expr(constraint.expr, columns) != 1
            is_repaired &= evaluate_expr(constraint.expr, {**columns, name: neighbors}) == 1
            representatives = table.get_representative_rows(name)
            by_cell = np.zeros(is_repaired.shape, bool)
            np.logical_or.at(by_cell.T, representatives, is_repaired.T)
            np.copyto(columns[name], neighbors, where=by_cell[..., representatives])
        if not unrounded.keys().isdisjoint(masks):
            restore_rows(evaluate_expr(constraint.expr, columns) != 1)
    for equation in equations:
        if not unrounded.keys().isdisjoint(equation.part_masks):
            restore_rows(_compute_errors(equation, columns) > equation.rule.tolerance)
