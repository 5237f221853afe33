"""One chain's completed data as traced arrays, on which kernels record themselves."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bayesimp.factors.rows import Columns, DesignMatrix, RowView
from bayesimp.families.parameters import LinearPredictor
from bayesimp.formula.basis_functions import BasisGroup
from bayesimp.formula.expression import OPERATIONS, Expr
from bayesimp.inference.backends.native import ForwardNamespace, StoredVector
from bayesimp.inference.kernels.interface import CandidateFunction, ImputationState
from bayesimp.numerics.namespace import Array, ArrayNamespace, group_products


def _trace_piecewise(xp: ArrayNamespace, x: Array, breaks: Sequence[float], pieces: Array) -> Array:
    """`evaluate_piecewise` for the flattened `pieces`, with selections in place of lookups."""
    # A vector of length 1 is never a literal, so that all bases share one compile unit.
    origins = np.array([breaks[0], *breaks])
    is_beyond = [x >= origins[[index]] for index in range(1, len(origins))]

    def select_by_piece(values: Array, indices: range) -> Array:
        selected, *others = (values[..., index, None] for index in indices)
        for condition, value in zip(is_beyond, others, strict=True):
            selected = xp.where(condition, value, selected)
        return selected

    distance = x - select_by_piece(origins, range(len(origins)))
    (size,) = pieces.shape
    order = size // len(origins)
    total, *lower = (select_by_piece(pieces, range(k, size, order)) for k in range(order))
    for coefficient in lower:
        total = total * distance + coefficient
    return xp.materialize(total)[0]


class TracedRows(RowView):
    """The rows at `indices`. A column with no sampled cell among them is a constant."""

    def __init__(self, state: TracedState, indices: np.ndarray) -> None:
        super().__init__(state.columns, indices)
        self.xp = state.xp
        self._state = state
        self._sampled_masks = state.sampled_masks
        self._constants = RowView(state.constants, indices)

    @cached_property
    def _varying_names(self) -> set[str]:
        return {name for name, mask in self._sampled_masks.items() if mask[self.indices].any()}

    def __getitem__(self, name: str) -> Array:
        return super().__getitem__(name) if name in self._varying_names else self._constants[name]

    def __setitem__(self, name: str, values: Array) -> None:
        super().__setitem__(name, *self.xp.materialize(np.broadcast_to(values, self.indices.shape)))

    def get_subset(self, name: object, indices: np.ndarray) -> TracedRows:
        """Not cached: traced values are valid only in the loop over candidates that made them."""
        subset = TracedRows(self._state, self.indices[indices])
        for column in self._replaced_names:
            if column in subset._varying_names:
                # A copy, since a loop that reads through indices is slower and another unit.
                values = self.xp.gather(self._column_cache[column], indices)
                subset[column] = self.xp.stop_gradient(values)
        return subset

    def _is_constant(self, expr: Expr) -> bool:
        return self._varying_names.isdisjoint(expr.columns)

    def _has_candidates(self, expr: Expr) -> bool:
        return not expr.columns.isdisjoint(self._replaced_names)

    def evaluate_term(self, expr: Expr) -> Array:
        if self._is_constant(expr):
            return self._constants.evaluate_term(expr)
        if expr.op == "column":
            return self[expr.state[0]]
        if expr not in self._expression_cache:
            arguments = [self.evaluate_term(argument) for argument in expr.args]
            if expr.op == "piecewise":
                breaks, pieces = expr.state
                values = _trace_piecewise(self.xp, arguments[0], breaks, np.ravel(pieces))
            else:
                (values,) = self.xp.materialize(OPERATIONS[expr.op](*arguments, *expr.state))
            self._expression_cache[expr] = values
        return self._expression_cache[expr]

    def _add_products(self, products: Sequence[tuple[Expr, Array]]) -> Array:
        """Those whose expression no candidate changes are summed first, and so only once."""
        shared = [values for expr, values in products if not self._has_candidates(expr)]
        varying = [values for expr, values in products if self._has_candidates(expr)]
        size = len(self.indices) if any(expr.columns for expr, _ in products) else 1
        total = self.xp.scatter_add(size, group_products(shared))
        return self.xp.scatter_add(size, group_products([total, *varying])) if varying else total

    def _list_products(
        self, predictor: LinearPredictor, parameters: Array
    ) -> list[tuple[Expr, Array]]:
        return [
            (
                expr,
                self.evaluate_term(expr) * (1.0 if index is None else parameters[..., index, None]),
            )
            for expr, index in predictor
        ]

    def evaluate_predictor(self, predictor: LinearPredictor, parameters: Array) -> Array:
        return self._add_products(self._list_products(predictor, parameters))

    def _trace_curve(self, curve: BasisGroup, coefficients: Array) -> Array:
        pieces = curve.pieces.reshape(len(curve.pieces), -1).T
        weighted = self.xp.multiply_matrix(pieces, coefficients)
        return _trace_piecewise(self.xp, self.evaluate_term(curve.argument), curve.breaks, weighted)

    def multiply_design(
        self, design: DesignMatrix, parameters: Array, indices: np.ndarray
    ) -> Array:
        """Where its argument varies, one curve costs less than its basis."""
        curves = [curve for curve in design.curves if not self._is_constant(curve.argument)]
        in_curves = {index for curve in curves for index in curve.term_indices}
        predictors = []
        for row in indices:
            terms = zip(design.expressions, row.tolist(), strict=True)
            others = tuple(term for index, term in enumerate(terms) if index not in in_curves)
            products = self._list_products(others, parameters)
            products += [
                (each.argument, self._trace_curve(each, parameters[..., row[each.term_indices]]))
                for each in curves
            ]
            predictors.append(self._add_products(products))
        return self.xp.stack_predictors(predictors)


class TracedState(ImputationState):
    """`columns` has the columns of `sampled_masks`. `constants` has the cells outside the masks."""

    def __init__(
        self,
        xp: ForwardNamespace,
        parameters: Array,
        columns: Mapping[str, StoredVector],
        sampled_masks: Mapping[str, np.ndarray],
        constants: Columns,
    ) -> None:
        super().__init__(parameters, columns)  # type: ignore[arg-type]
        self.xp = xp
        self.sampled_masks = sampled_masks
        self.constants = constants

    def select_rows(self, indices: np.ndarray) -> TracedRows:
        return TracedRows(self, indices)

    def map_candidates(self, values: np.ndarray, function: CandidateFunction) -> Sequence[Array]:
        return self.xp.map_batch(values, function)

    def select_best(self, scores: Array, candidates: Sequence[Array]) -> Sequence[Array]:
        materialize: Callable[..., Any] = self.xp.materialize
        (best_score, *best), *others = zip(scores, *candidates, strict=True)
        for score, *cells in others:
            (is_better,) = materialize(score > best_score)
            best_score, *best = (
                materialize(np.where(is_better, new, old))[0]
                for new, old in zip([score, *cells], [best_score, *best], strict=True)
            )
        return best
