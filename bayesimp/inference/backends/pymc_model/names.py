"""Distinct names for the variables and dimensions of a PyMC model."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from bayesimp.data.table import Table


class NameRegistry:
    """The `parameter_names` keep their names. Any other name gets a number if it is taken.

    `format_name` converts a summary row to the name of its variable in ArviZ.
    """

    def __init__(
        self,
        model: pm.Model,
        table: Table,
        parameter_names: Iterable[str],
        format_name: Callable[[str], str],
    ) -> None:
        self._model = model
        self._table = table
        self._format_name = format_name
        self._reserved = set(map(self.format_name, parameter_names))
        self._level_dimensions: dict[str | None, str] = {}

    def format_name(self, name: str) -> str:
        """PyMC refuses a trailing colon, and omits a name that ends with two underscores."""
        name = self._format_name(name)
        return f"`{name}`" if name.endswith((":", "__")) else name

    def allocate_name(self, name: str) -> str:
        candidate = self.format_name(name)
        number = 1
        while any(
            candidate in taken
            for taken in (self._reserved, self._model.named_vars, self._model.coords)
        ):
            number += 1
            candidate = self.format_name(f"{name}_{number}")
        self._reserved.add(candidate)
        return candidate

    def add_dimension(self, name: str, labels: Iterable[Any]) -> str:
        dimension = self.allocate_name(name)
        self._model.add_coord(dimension, list(labels))
        return dimension

    def get_level_dimension(self, group: str | None) -> str:
        """The dimension of a group's clusters, or with None that of the table's rows."""
        if group not in self._level_dimensions:
            labels = self._get_row_labels() if group is None else self._table.groups[group].labels
            self._level_dimensions[group] = self.add_dimension(group or "row", labels)
        return self._level_dimensions[group]

    def add_cell_dimension(self, name: str, group: str | None, rows: np.ndarray) -> str:
        """A dimension for the variable `name`, whose entries are the cells in these `rows`."""
        if group is None:
            labels = self._get_row_labels()
            indices = rows
        else:
            labels = pd.Index(self._table.groups[group].labels)
            indices = self._table.groups[group].codes[rows]
        if np.array_equal(indices, np.arange(len(labels))):
            return self.get_level_dimension(group)
        return self.add_dimension(f"{name}_{group or 'row'}", labels[indices])

    def _get_row_labels(self) -> pd.Index:
        """The frame's index if it can be a coordinate, and otherwise the rows' positions."""
        index = self._table.frame.index
        is_uniform = index.inferred_type in ("integer", "floating", "string", "datetime64")
        return index if index.is_unique and is_uniform else pd.RangeIndex(len(index))
