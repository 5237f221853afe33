"""Static analysis of an expression: its range, domain, inverse and monotonicity."""

from collections.abc import Iterator, Mapping

import numpy as np

from bayesimp.formula.expression import (
    OPERATIONS,
    ZERO,
    Expr,
    apply_operation,
    evaluate_expr,
    make_constant,
    substitute_exprs,
)

type Interval = tuple[float, float]

REAL_LINE: Interval = (-np.inf, np.inf)
COMPARISON_OPERATIONS = ("less", "less_equal", "equal", "among")


def get_constant_exponent(expr: Expr) -> float | None:
    """The constant that a power raises its base to, if that is what `expr` is."""
    is_constant = expr.op == "power" and expr.args[1].op == "constant"
    return expr.args[1].state[0] if is_constant else None


def compute_range(expr: Expr, ranges: Mapping[str, Interval]) -> Interval:
    """An interval that holds every defined value of `expr`, given one for each column."""
    if expr.op == "column":
        return ranges.get(expr.state[0], REAL_LINE)
    if expr.op == "constant":
        return expr.state[0], expr.state[0]
    interval, *others = (np.array(compute_range(arg, ranges)) + 0.0 for arg in expr.args)
    interior_zero = [0.0] if interval[0] < 0 < interval[1] else []
    power = get_constant_exponent(expr)
    with np.errstate(all="ignore"):
        if expr.op == "add":
            extremes = interval + others[0]
        elif expr.op == "multiply":
            extremes = np.nan_to_num(np.outer(interval, others[0]), posinf=np.inf, neginf=-np.inf)
        elif expr.op == "log":
            extremes = np.log(np.maximum(interval, 0))
        elif expr.op in ("exp", "arcsinh"):
            extremes = OPERATIONS[expr.op](interval)
        elif expr.op == "abs":
            extremes = np.abs([*interval, *interior_zero])
        elif power is not None and power % 1:
            extremes = np.maximum(interval, 0) ** power
        elif power is not None and (power > 0 or power % 2 == 0 or interval[0] >= 0):
            extremes = np.array([*interval, *interior_zero]) ** power
        elif power is not None and interval[1] <= 0:
            extremes = -(np.abs(interval) ** power)
        elif expr.op == "power" and interval[0] >= 0:
            extremes = np.array([0, np.inf])
        elif expr.op == "select":
            extremes = np.array(others)
        elif expr.op in COMPARISON_OPERATIONS:
            extremes = np.array([0, 1])
        else:
            return REAL_LINE
    return float(extremes.min()), float(extremes.max())


def find_domain_constraints(expr: Expr) -> Iterator[tuple[Expr, str]]:
    """Each subexpression that must be "positive", "nonnegative" or "nonzero" in `expr`."""
    power = get_constant_exponent(expr)
    if expr.op == "log" or (expr.op == "power" and power is None):
        yield expr.args[0], "positive"
    elif power is not None and power % 1:
        yield expr.args[0], "nonnegative" if power > 0 else "positive"
    elif power is not None and power < 0:
        yield from ((factor, "nonzero") for factor in _split_product(expr.args[0]))
    for arg in expr.args:
        yield from find_domain_constraints(arg)


def _split_product(expr: Expr) -> list[Expr]:
    if expr.op == "multiply":
        return [factor for arg in expr.args for factor in _split_product(arg)]
    return _split_product(expr.args[0]) if get_constant_exponent(expr) is not None else [expr]


def invert_expr(expr: Expr, result: Expr) -> Expr | None:
    """The column of `expr` in terms of its `result`, or None. Roots take the positive branch."""
    while expr.op != "column":
        variable_args = [arg for arg in expr.args if arg.columns]
        constant_args = [arg for arg in expr.args if not arg.columns]
        if len(variable_args) != 1:
            return None
        if expr.op == "add":
            result = apply_operation(
                "add", result, apply_operation("multiply", make_constant(-1), *constant_args)
            )
        elif expr.op == "multiply":
            result = apply_operation(
                "multiply", result, apply_operation("power", *constant_args, make_constant(-1))
            )
        elif expr.op in ("log", "exp"):
            result = apply_operation("exp" if expr.op == "log" else "log", result)
        elif power := get_constant_exponent(expr):
            result = apply_operation("power", result, make_constant(1 / power))
        else:
            return None
        expr = variable_args[0]
    return result


def strip_affine(expr: Expr, name: str) -> Expr:
    """`expr` without the summands and factors that do not read the column."""
    inner = [arg for arg in expr.args if name in arg.columns]
    is_branch = expr.op == "select" and name not in expr.args[0].columns
    has_affine_root = is_branch or expr.op in ("add", "multiply")
    return strip_affine(inner[0], name) if has_affine_root and len(inner) == 1 else expr


def is_monotone(expr: Expr, name: str, ranges: Mapping[str, Interval]) -> bool:
    """Whether `expr` is provably smooth and monotone in one column, the others held fixed."""
    expr = strip_affine(expr, name)
    if expr.op == "column":
        return True
    has_nonnegative_base = (
        get_constant_exponent(expr) is not None and compute_range(expr.args[0], ranges)[0] >= 0
    )
    return (expr.op in ("log", "exp") or has_nonnegative_base) and is_monotone(
        expr.args[0], name, ranges
    )


def iterate_subexprs(expr: Expr) -> Iterator[Expr]:
    yield expr
    for arg in expr.args:
        yield from iterate_subexprs(arg)


def is_affine(expr: Expr) -> bool:
    """Whether `expr` is a weighted sum of columns, in each branch of any selection."""
    args = expr.args[1:] if expr.op == "select" else expr.args
    is_scaling = expr.op == "multiply" and not all(arg.columns for arg in args)
    has_affine_root = is_scaling or expr.op in ("add", "select", "column", "constant")
    return has_affine_root and all(map(is_affine, args))


def is_step_function(expr: Expr) -> bool:
    """Whether `expr` reads its columns only in comparisons, and so takes finitely many values."""
    if expr.op in COMPARISON_OPERATIONS:
        return True
    # A rule's recorded value stands in for its last branch.
    is_recorded = expr.op == "select" and expr.args[1].op == "column" and expr.args[2].columns
    args = expr.args[2:] if is_recorded else expr.args
    return expr.op != "column" and all(map(is_step_function, args))


def strip_selections(expr: Expr) -> Expr:
    """`expr` where every follow-up applies, and where no derived value is recorded."""
    if expr.op == "select" and expr.args[1].op == "column":
        return strip_selections(expr.args[2 if expr.args[2].columns else 1])
    return Expr(expr.op, tuple(map(strip_selections, expr.args)), expr.state)


def _split_conjunction(condition: Expr) -> list[Expr]:
    if condition.op == "select" and condition.args[2] == ZERO:
        return [part for arg in condition.args[:2] for part in _split_conjunction(arg)]
    return [condition]


def _list_required_conditions(condition: Expr) -> list[Expr]:
    """Its conjuncts, and the condition of each follow-up whose `otherwise` fails one of them."""
    required = _split_conjunction(condition)
    for part in required:  # which grows
        for inner in (arg for arg in part.args if arg.op == "select"):
            skipped = substitute_exprs(part, {inner: inner.args[2]})
            if not skipped.columns and evaluate_expr(skipped, {}) == 0:
                required += _split_conjunction(inner.args[0])
    return required


def implies_condition(stricter: Expr, weaker: Expr) -> bool:
    """Whether `weaker` provably holds wherever `stricter` does."""

    def implies_part(first: Expr, second: Expr) -> bool:
        has_same_column = first.op == second.op == "among" and first.args == second.args
        return first == second or (has_same_column and set(first.state) <= set(second.state))

    required = _list_required_conditions(stricter)
    return all(
        any(implies_part(first, second) for first in required)
        for second in _split_conjunction(weaker)
    )
