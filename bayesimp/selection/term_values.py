"""The values of candidate terms on one set of columns, which all conditionals share."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from bayesimp.formula.basis_functions import find_basis_groups
from bayesimp.formula.expression import Expr, evaluate_expr, evaluate_piecewise
from bayesimp.planning.specification_tests import CandidateTerm

# The cache holds this many terms, divided by the number of rows.
CACHED_TERM_ROWS = 2_000_000


class TermValues:
    """`columns` have no missing values, and are never modified."""

    def __init__(self, columns: Mapping[str, np.ndarray]) -> None:
        self.columns = columns
        row_count = len(next(iter(columns.values())))
        self._get_values = lru_cache(CACHED_TERM_ROWS // max(row_count, 1))(
            lambda exprs: _evaluate_exprs(exprs, columns, row_count)
        )

    def get_matrix(self, term: CandidateTerm, rows: np.ndarray) -> np.ndarray:
        """The term's values in `rows`, shaped (expressions, rows)."""
        return self._get_values(term.exprs).take(rows, axis=1)


def _evaluate_exprs(
    exprs: tuple[Expr, ...], columns: Mapping[str, np.ndarray], row_count: int
) -> np.ndarray:
    """The functions of a spline basis are evaluated together."""
    matrix = np.empty((len(exprs), row_count))
    cache: dict[Expr, np.ndarray] = {}
    remaining = set(range(len(exprs)))
    for argument, breaks, indices, pieces in find_basis_groups(exprs):
        with np.errstate(all="ignore"):
            x = evaluate_expr(argument, columns, cache)
            matrix[indices] = evaluate_piecewise(x, breaks, pieces)
        remaining -= set(indices)
    for index in remaining:
        matrix[index] = evaluate_expr(exprs[index], columns, cache)
    return matrix
