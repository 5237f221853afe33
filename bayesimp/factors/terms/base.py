"""The interface of a term."""

from typing import NamedTuple, Protocol

from bayesimp.factors.rows import RowData
from bayesimp.numerics.namespace import Array


class FactorState(NamedTuple):
    """One factor's `parameters`, and the `joint` state, which has the random effects too."""

    parameters: Array
    joint: Array | None = None


class Term(Protocol):
    def compute_contribution(self, state: FactorState, rows: RowData, preceding: Array) -> Array:
        """Return what the term adds to its predictor, shaped (..., predictors, rows).

        `preceding` is the sum of the terms before it. Use only the operations of `rows.xp`, so
        that the same code serves every backend.
        """
