"""Functions of a row's cells, as plain data that can be compared, saved and evaluated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Expr:
    """An operation from `OPERATIONS` on `args`, or a `make_column` or `make_constant`.

    `state` holds the column's name, the constant, or what the operation learned from the data.
    """

    op: str
    args: tuple[Expr, ...] = ()
    state: tuple[Any, ...] = ()

    @cached_property
    def columns(self) -> frozenset[str]:
        """The columns that the expression reads."""
        if self.op == "column":
            return frozenset(self.state)
        return frozenset().union(*(arg.columns for arg in self.args))

    @cached_property
    def _hash(self) -> int:
        return hash((self.op, self.args, self.state))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the cached hash, since the hash of a string differs between processes."""
        return Expr, (self.op, self.args, self.state)


def make_column(name: str) -> Expr:
    return Expr("column", state=(name,))


def make_constant(value: float) -> Expr:
    return Expr("constant", state=(float(value),))


def apply_operation(op: str, *args: Expr) -> Expr:
    """Build an operation, folding it if every argument is a constant."""
    expr = Expr(op, args)
    return expr if expr.columns else make_constant(float(evaluate_expr(expr, {})))


ZERO = make_constant(0)
ONE = make_constant(1)


def substitute_exprs(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    """`expr` with each outermost subexpression that is a key of `replacements` replaced."""
    if not replacements or expr in replacements:
        return replacements.get(expr, expr)
    return Expr(expr.op, tuple(substitute_exprs(a, replacements) for a in expr.args), expr.state)


def _find_level_index(x: np.ndarray, *values: float) -> np.ndarray:
    """The index of `x` in `values`, which must contain it."""
    if values == tuple(range(len(values))):
        return x
    return np.where(np.isnan(x), np.nan, np.searchsorted(values, x))


def evaluate_piecewise(x: np.ndarray, breaks: tuple[float, ...], pieces: ArrayLike) -> np.ndarray:
    """A piecewise polynomial with `len(breaks) + 1` pieces, the outer two unbounded.

    A piece lists its coefficients from the highest power down, in `x` less the break on its left
    (the first break, for the first piece). Axes before those two hold further polynomials, and
    broadcast against the axes before the last of `x`.
    """
    table = np.asarray(pieces)
    is_beyond = np.less_equal.outer(breaks, x).view(np.uint8)
    piece_index = is_beyond.sum(axis=0, dtype=np.min_scalar_type(len(breaks))).astype(np.intp)
    distance = x - np.take((breaks[0], *breaks), piece_index)
    if table.ndim > 2:
        piece_index = piece_index + np.arange(0, table[..., 0].size, len(breaks) + 1).reshape(
            *table.shape[:-2], 1
        )
    highest, *lower = table.reshape(-1, table.shape[-1]).T
    total = highest.take(piece_index)
    for coefficients in lower:
        total *= distance
        total += coefficients.take(piece_index)
    return total


def _wrap_comparison(compare: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Turn a comparison into 0 or 1, or NaN where either operand is NaN."""
    return lambda a, b: np.where(np.isnan(a + b), np.nan, compare(a, b))


def _select_branch(condition: np.ndarray, if_true: np.ndarray, if_false: np.ndarray) -> np.ndarray:
    """NaN only where the result depends on a NaN, as in Kleene's logic."""
    is_first = (condition == 1) | (if_true == if_false)
    return np.where(is_first, if_true, np.where(condition == 0, if_false, np.nan))


# Each takes the values of `args`, then the entries of `state`.
OPERATIONS: Mapping[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "multiply": np.multiply,
    "power": np.power,
    "log": np.log,
    "exp": np.exp,
    "abs": np.abs,
    "arcsinh": np.arcsinh,
    "maximum": np.maximum,
    "less": _wrap_comparison(np.less),
    "less_equal": _wrap_comparison(np.less_equal),
    "equal": _wrap_comparison(np.equal),
    "among": lambda x, *values: np.where(np.isnan(x), np.nan, sum(x == value for value in values)),
    "select": _select_branch,
    "position": _find_level_index,
    "piecewise": evaluate_piecewise,
}


def evaluate_expr(
    expr: Expr, values: Mapping[str, np.ndarray], cache: dict[Expr, np.ndarray] | None = None
) -> np.ndarray:
    """Evaluate `expr` on broadcastable columns: NaN if missing or outside its domain.

    `cache` holds the value of every subexpression, for reuse in calls on the same columns.
    """
    if expr.op == "column":
        return values[expr.state[0]]
    if expr.op == "constant":
        return np.asarray(expr.state[0])
    cache = {} if cache is None else cache
    if expr not in cache:
        args = [evaluate_expr(arg, values, cache) for arg in expr.args]
        with np.errstate(all="ignore"):
            cache[expr] = OPERATIONS[expr.op](*args, *expr.state)
    return cache[expr]
