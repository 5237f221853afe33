"""Rows in which some cells are coordinates of the sampler, for the differentiable backends.

An expression is split into a data vector, which is 0 where it depends on a latent cell, and its
values at those cells. So the cost of the gradient in the latent cells grows only with their number.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np

from bayesimp.factors.rows import DesignMatrix, RowData, RowView
from bayesimp.families.parameters import LinearPredictor
from bayesimp.formula.expression import Expr
from bayesimp.inference.strategies import union_masks
from bayesimp.numerics.namespace import ALL, Array, ArrayNamespace, Increment, group_products
from bayesimp.planning.records import Response

# A dense backend multiplies a larger design as a matrix, so its code does not grow with the terms.
MAX_UNROLLED_PRODUCTS = 12


class LatentCoordinates(NamedTuple):
    """`gather_values` maps the `coordinates` of table rows to their transformed responses.

    A row without a latent cell has the coordinate -1.
    """

    response: Response
    coordinates: np.ndarray
    gather_values: Callable[[np.ndarray], Array]


class GibbsInput(NamedTuple):
    """The data vector of an expression that reads cells which Gibbs updates change."""

    initial_values: np.ndarray
    expression: Expr
    indices: np.ndarray  # the entries that can change
    table_rows: np.ndarray  # of those entries


# A selection of rows by the path of names that led to it, and an expression.
type InputKey = tuple[tuple[object, ...], Expr]


@dataclass(frozen=True)
class SamplerState:
    """What the rows read: the `latent_columns`, and the `inputs` of Gibbs updates.

    An input that is not in `inputs` takes its initial values, and is added to `requested_inputs`.
    """

    xp: ArrayNamespace
    latent_columns: Mapping[str, LatentCoordinates]
    gibbs_masks: Mapping[str, np.ndarray]
    inputs: Mapping[InputKey, Array]
    requested_inputs: dict[InputKey, GibbsInput]


class LatentRows(RowData):
    """The rows of `data`, whose values hold wherever a cell is not latent."""

    def __init__(self, state: SamplerState, data: RowView, path: tuple[object, ...] = ()) -> None:
        self.xp = state.xp
        self.indices = data.indices
        self._state = state
        self.data = data
        self._path = path
        self._selections: dict[object, LatentRows] = {}
        self._splits: dict[Expr, tuple[Array, np.ndarray, Array]] = {}
        self._values: dict[Expr, Array] = {}

    def select_rows(self, name: object, indices: np.ndarray) -> LatentRows:
        """The rows at `indices`. One `name` always stands for the same indices."""
        if name not in self._selections:
            data = self.data.select_rows(indices)
            self._selections[name] = LatentRows(self._state, data, (*self._path, name))
        return self._selections[name]

    get_subset = select_rows

    def _split_expression(self, expression: Expr) -> tuple[Array, np.ndarray, Array]:
        """The data vector, the indices at which `expression` is latent, and its values there."""
        if expression not in self._splits:
            columns = self._state.latent_columns
            names = frozenset(expression.columns & columns.keys())
            masks = [columns[name].coordinates[self.indices] >= 0 for name in names]
            is_latent = union_masks(masks, len(self.indices))
            indices = np.flatnonzero(is_latent).astype(np.int32)  # which compiled loops share
            latent_values = None
            if len(indices):
                latent_values = self.select_rows(names, indices)._evaluate_latent(expression)
            data_vector = self._get_data_vector(expression, is_latent)
            self._splits[expression] = data_vector, indices, latent_values
        return self._splits[expression]

    def _get_data_vector(self, expression: Expr, is_latent: np.ndarray) -> Array:
        state = self._state
        key = self._path, expression
        if key in state.inputs:
            return state.inputs[key]
        values = self.data.evaluate_term(expression)
        if is_latent.any():
            values = np.where(is_latent, 0.0, values)
        names = expression.columns & state.gibbs_masks.keys()
        can_change = union_masks(
            [state.gibbs_masks[name][self.indices] for name in names], len(self.indices)
        )
        if len(indices := np.flatnonzero(can_change & ~is_latent)):
            state.requested_inputs[key] = GibbsInput(
                values, expression, indices, self.indices[indices]
            )
        return values

    def _evaluate_latent(self, expression: Expr) -> Array:
        """The value of an expression that reads a latent cell in every one of these rows."""
        if expression in self._values:
            return self._values[expression]
        column = self._state.latent_columns.get(min(expression.columns))
        if column is not None and expression == column.response.expr:
            values = column.gather_values(column.coordinates[self.indices])
        elif column is not None and expression.op == "column":
            values = self._evaluate_latent(column.response.inverse or column.response.expr)
        else:
            values = getattr(self.xp, expression.op)(*map(self.evaluate_term, expression.args))
        (self._values[expression],) = self.xp.materialize(values)
        return values

    def evaluate_term(self, expression: Expr) -> Array:
        if expression not in self._values:
            data_vector, indices, latent_values = self._split_expression(expression)
            if len(indices) == 0:
                values = data_vector
            elif len(indices) == len(self.indices):
                values = latent_values
            else:
                increments: list[Increment] = [(ALL, data_vector), (indices, latent_values)]
                values = self.xp.scatter_add(len(self.indices), increments)
            self._values[expression] = values
        return self._values[expression]

    def evaluate_predictor(self, predictor: LinearPredictor, parameters: Array) -> Array:
        products = []
        latent_products: list[Increment] = []
        for expression, index in predictor:
            coefficient = 1.0 if index is None else parameters[..., index, None]
            if self.xp.is_dense:
                products.append(coefficient * self.evaluate_term(expression))
                continue
            data_vector, indices, latent_values = self._split_expression(expression)
            products.append(coefficient * data_vector)
            if len(indices):
                latent_products.append((indices, coefficient * latent_values))
        return self.xp.scatter_add(len(self.indices), group_products(products) + latent_products)

    def multiply_design(
        self, design: DesignMatrix, parameters: Array, indices: np.ndarray
    ) -> Array:
        if not self.xp.is_dense or indices.size <= MAX_UNROLLED_PRODUCTS:
            return super().multiply_design(design, parameters, indices)
        columns = [self.evaluate_term(expression) for expression in design.expressions]
        # Constant columns are stacked apart, so that the chains share them.
        is_constant = np.array([isinstance(each, np.ndarray | np.generic) for each in columns])
        total = 0.0
        for mask in filter(np.any, (is_constant, ~is_constant)):
            matrix = self.xp.stack_predictors(list(compress(columns, mask)))
            coefficients = self.xp.gather(parameters, indices[:, mask].ravel())
            total = total + (coefficients.reshape(len(indices), -1, 1) * matrix).sum(axis=-2)
        return total
