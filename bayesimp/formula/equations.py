"""Solving an expression for one of its columns, row by row."""

from collections.abc import Callable, Mapping

import numpy as np

from bayesimp.formula.expression import Expr, evaluate_expr
from bayesimp.formula.expression_analysis import get_constant_exponent

type Columns = Mapping[str, np.ndarray]


def find_dependent_rows(expr: Expr, name: str, values: Columns) -> np.ndarray:
    """The rows in which `expr` may read the column: no known condition selects another branch."""
    if name not in expr.columns or expr.op == "column":
        return np.asarray(name in expr.columns)
    masks = [find_dependent_rows(arg, name, values) for arg in expr.args]
    if expr.op == "select":
        condition = evaluate_expr(expr.args[0], values)
        masks[1] = masks[1] & (condition != 0)
        masks[2] = masks[2] & (condition != 1)
    return np.logical_or.reduce(np.broadcast_arrays(*masks))


def is_solvable(expr: Expr, name: str) -> bool:
    """Whether `expr` reads the column once, and only through operations that have an inverse."""
    if expr.op == "column":
        return True
    inner = [arg for arg in expr.args if name in arg.columns]
    if len(inner) != 1 or (expr.op == "select" and name in expr.args[0].columns):
        return False
    has_inverse = expr.op in ("add", "multiply", "log", "exp", "select")
    return bool(has_inverse or get_constant_exponent(expr)) and is_solvable(inner[0], name)


def solve_expr(
    expr: Expr, name: str, target: np.ndarray, evaluate: Callable[[Expr], np.ndarray]
) -> np.ndarray:
    """The value of a solvable column at which `expr` equals `target`. Roots are not negative.

    `evaluate` gives the value of a subexpression that does not read the column.
    """
    with np.errstate(all="ignore"):
        while expr.op != "column":
            (inner,) = (arg for arg in expr.args if name in arg.columns)
            others = [arg for arg in expr.args if arg is not inner]
            if expr.op == "add":
                target = target - evaluate(*others)
            elif expr.op == "multiply":
                target = target / evaluate(*others)
            elif expr.op == "power":
                target = target ** (1 / evaluate(*others))
            elif expr.op != "select":
                target = np.exp(target) if expr.op == "log" else np.log(target)
            expr = inner
    return target
