"""R's bs, ns and poly, learned from observed values and kept as piecewise polynomials."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import factorial
from typing import NamedTuple

import numpy as np

from bayesimp.errors import DataError, FormulaError
from bayesimp.formula.expression import Expr


@dataclass(frozen=True, eq=False)
class Basis:
    """`pieces` runs over columns, pieces and powers, in the layout of the `piecewise` operation."""

    breaks: np.ndarray
    pieces: np.ndarray
    notes: tuple[str, ...] = ()

    def build_exprs(self, arg: Expr) -> list[Expr]:
        breaks = tuple(self.breaks.tolist())
        return [
            Expr("piecewise", (arg,), (breaks, tuple(map(tuple, pieces))))
            for pieces in self.pieces.tolist()
        ]


class BasisGroup(NamedTuple):
    """The `term_indices` of a list of terms that are the columns of one basis."""

    argument: Expr
    breaks: tuple[float, ...]
    term_indices: list[int]
    pieces: np.ndarray


def find_basis_groups(terms: Sequence[Expr]) -> list[BasisGroup]:
    indices_by_basis: dict[tuple, list[int]] = {}
    for index, term in enumerate(terms):
        if term.op == "piecewise":
            breaks, pieces = term.state
            indices_by_basis.setdefault((*term.args, breaks, np.shape(pieces)), []).append(index)
    return [
        BasisGroup(
            argument, breaks, indices, np.array([terms[index].state[1] for index in indices])
        )
        for (argument, breaks, _), indices in indices_by_basis.items()
    ]


def build_b_spline(
    term: str,
    x: np.ndarray,
    df: int | None = None,
    knots: tuple[float, ...] | None = None,
    degree: int = 3,
) -> Basis:
    breaks = _compute_breakpoints(term, x, df, knots, min_df=degree)
    return _build_spline_basis(term, breaks, _evaluate_spline_derivatives(breaks, degree))


def build_natural_spline(
    term: str, x: np.ndarray, df: int | None = None, knots: tuple[float, ...] | None = None
) -> Basis:
    """The cubic splines with no curvature at either end, rotated as R's QR rotates them."""
    breaks = _compute_breakpoints(term, x, df, knots, min_df=1)
    derivatives = _evaluate_spline_derivatives(breaks, 3)
    rotation = np.linalg.qr(derivatives[2, [0, -1]].T, mode="complete").Q
    return _build_spline_basis(term, breaks, derivatives @ rotation[:, 2:])


def build_polynomial(term: str, x: np.ndarray, degree: int = 1, raw: bool = False) -> Basis:
    """Polynomials that are orthonormal over `x` and orthogonal to a constant, or plain powers."""
    _require_distinct_values(term, x, degree)
    centre = 0.0 if raw else x.mean()
    coefficients = (
        np.eye(degree + 1) if raw else _compute_orthonormal_polynomials(x - centre, degree)
    )
    piece = coefficients[1:, ::-1]
    return Basis(np.array([centre]), np.stack([piece, piece], axis=1))


BASIS_BUILDERS: Mapping[str, Callable[..., Basis]] = {
    "bs": build_b_spline,
    "ns": build_natural_spline,
    "poly": build_polynomial,
}


def _compute_orthonormal_polynomials(x: np.ndarray, degree: int) -> np.ndarray:
    """One row of ascending coefficients for each degree from 0, by the three-term recurrence."""
    rows = np.zeros((degree + 2, degree + 1))  # The extra last row represents degree -1.
    rows[0, 0] = len(x) ** -0.5
    previous = np.zeros_like(x)
    current = np.full_like(x, rows[0, 0])
    norm = 0.0
    for k in range(degree):
        shift = x @ current**2
        following = (x - shift) * current - norm * previous
        row = np.roll(rows[k], 1) - shift * rows[k] - norm * rows[k - 1]
        norm = float(np.linalg.norm(following))
        previous = current
        current = following / norm
        rows[k + 1] = row / norm
    return rows[:-1]


def _require_distinct_values(term: str, x: np.ndarray, column_count: int) -> None:
    if (distinct_count := len(np.unique(x))) <= column_count:
        raise DataError(
            f"{term} needs at least {column_count + 1} different observed values, and has "
            f"{distinct_count}. Lower its df or degree, or use C()."
        )


def _compute_breakpoints(
    term: str, x: np.ndarray, df: int | None, knots: tuple[float, ...] | None, min_df: int
) -> np.ndarray:
    """The knots between the two ends of `x`, for a basis of `min_df` columns plus one per knot."""
    if df is not None and df < min_df:
        raise FormulaError(f"In {term}, df must be at least the degree, {min_df}.")
    if knots is not None and df not in (None, min_df + len(knots)):
        raise FormulaError(f"In {term}, the knots make df {min_df + len(knots)}. Leave df out.")
    inner_knot_count = (df or min_df) - min_df if knots is None else len(knots)
    _require_distinct_values(term, x, min_df + inner_knot_count)
    if knots is None:
        breaks = np.quantile(x, np.linspace(0, 1, inner_knot_count + 2))
        problem = "tied values put two knots at one value. Lower df, or give knots=[...]"
    else:
        breaks = np.array([x.min(), *knots, x.max()])
        problem = f"knots must differ, and lie inside the observed {x.min():g} to {x.max():g}"
    if (np.diff(breaks) <= 0).any():
        raise DataError(f"In {term}, {problem}.")
    return breaks


def _evaluate_spline_derivatives(breaks: np.ndarray, degree: int) -> np.ndarray:
    """The B-splines after the first, by order of derivative, break and column."""
    from scipy.interpolate import BSpline  # Slow to import, and most formulas have no spline.

    knots = np.concatenate([breaks[:1].repeat(degree), breaks, breaks[-1:].repeat(degree)])
    spline = BSpline(knots, np.eye(len(breaks) + degree - 1)[:, 1:], degree)
    return np.array([spline(breaks, nu=order) for order in range(degree + 1)])


def _build_spline_basis(term: str, breaks: np.ndarray, derivatives: np.ndarray) -> Basis:
    """Expand about each break, keeping only the value and the slope beyond the two ends."""
    factorials = [float(factorial(order)) for order in range(len(derivatives))]
    coefficients = derivatives.T / factorials
    coefficients = np.concatenate([coefficients[:, :1], coefficients], axis=1)
    coefficients[:, [0, -1], 2:] = 0
    inner = ", ".join(f"{knot:g}" for knot in breaks[1:-1])
    knots = f"inner knots at {inner}" if inner else "no inner knots"
    note = f"{term} has {knots}, and is linear below {breaks[0]:g} and above {breaks[-1]:g}."
    return Basis(breaks, coefficients[..., ::-1], (note,))
