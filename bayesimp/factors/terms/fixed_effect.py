"""Coefficients that are the same in every row."""

from collections.abc import Sequence

import numpy as np

from bayesimp.factors.rows import DesignMatrix, RowData
from bayesimp.factors.terms.base import FactorState
from bayesimp.formula.expression import Expr
from bayesimp.numerics.namespace import Array


class FixedEffectTerm:
    """`indices` has a row for each predictor, with the parameter of each expression."""

    def __init__(self, expressions: Sequence[Expr], indices: np.ndarray) -> None:
        self.design = DesignMatrix(expressions)
        self.indices = indices

    def compute_contribution(self, state: FactorState, rows: RowData, preceding: Array) -> Array:
        return rows.multiply_design(self.design, state.parameters, self.indices)
