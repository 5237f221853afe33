"""A term with a coefficient of 1."""

from dataclasses import dataclass

from bayesimp.factors.rows import RowData
from bayesimp.factors.terms.base import FactorState
from bayesimp.formula.expression import Expr
from bayesimp.numerics.namespace import Array


@dataclass(frozen=True)
class OffsetTerm:
    expression: Expr

    def compute_contribution(self, state: FactorState, rows: RowData, preceding: Array) -> Array:
        values = rows.evaluate_term(self.expression)
        return values.reshape(1, 1) if values.ndim == 0 else values[..., None, :]
