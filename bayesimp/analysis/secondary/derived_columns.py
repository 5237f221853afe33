"""Columns that the analyst derives from each completed frame, and the rows of a subgroup."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.analysis.secondary.stale_masks import check_not_stale
from bayesimp.data.frames import build_table, get_column_names
from bayesimp.data.table import Table
from bayesimp.errors import DataError, Error, ModelError
from bayesimp.formula.arithmetic import ExpressionBuilder
from bayesimp.formula.conditions import parse_condition
from bayesimp.formula.expression import evaluate_expr
from bayesimp.formula.parser import Formula, parse_formula
from bayesimp.formula.where_clauses import build_where_mask

type FrameFunction = Callable[[pd.DataFrame], Any]


def call_user_function(description: str, function: FrameFunction, frame: pd.DataFrame) -> Any:
    """Call the analyst's function, and say which one it was if it fails."""
    try:
        return function(frame)
    except Error:
        raise
    except Exception as error:
        raise ModelError(
            f"{description} failed on a completed data set with {type(error).__name__}: {error}. "
            "Try it on fit.imputations(1)[0]."
        ) from error


def find_used_columns(function: FrameFunction, frame: pd.DataFrame) -> set[str]:
    """The columns without which a function fails or gives something else."""
    expected = pd.DataFrame([function(frame.copy())])
    used_columns = set()
    for name, key in zip(get_column_names(frame), frame.columns, strict=True):
        try:
            is_unchanged = pd.DataFrame([function(frame.drop(columns=[key]))]).equals(expected)
        except Exception:
            is_unchanged = False
        if not is_unchanged:
            used_columns.add(name)
    return used_columns


def _evaluate_arithmetic(formula: Formula, frame: pd.DataFrame) -> np.ndarray:
    table = build_table(frame, formula.columns, formula.columns)
    return evaluate_expr(
        ExpressionBuilder(formula.left.text, table).build_expr(formula.left), table.values
    )


def _to_frame_function(description: str, definition: Any, frame: pd.DataFrame) -> FrameFunction:
    if isinstance(definition, str):
        return partial(
            _evaluate_arithmetic, parse_formula(f"I({definition}) ~ 1", get_column_names(frame))
        )
    if not callable(definition):
        raise ModelError(
            f"{description} must be a function of a DataFrame, or arithmetic such as 'weight / "
            "height^2', so that it is computed anew from each completed data set."
        )
    return definition


def _hash_result(function: FrameFunction, frame: pd.DataFrame) -> bytes:
    values = pd.Series(function(frame)).reset_index(drop=True)
    return pd.util.hash_pandas_object(values).to_numpy().tobytes()


def _uses_external_data(function: FrameFunction, frame: pd.DataFrame) -> bool:
    """Whether its values fail to move with the cells when those change rows."""
    order = np.random.default_rng(0).permutation(len(frame))
    try:
        permuted = _assign_column("", function, frame.take(order).set_axis(frame.index))[""]
        expected = _assign_column("", function, frame)[""].take(order).set_axis(frame.index)
    except Exception:
        return True
    return not permuted.equals(expected)


class Derivation:
    """`derive` and `where`, checked on a first completed frame.

    `subgroup_columns` holds the columns of the data that `where` depends on.
    """

    def __init__(self, table: Table, frame: pd.DataFrame, derive: Any, where: Any) -> None:
        self.table = table
        self.where = where
        original = frame.copy(deep=False)
        self.steps: list[FrameFunction] = []
        self._sources: dict[str, set[str]] = {}
        if callable(derive):
            frame = self._add_frame_function(derive, frame)
        elif derive is not None and not isinstance(derive, Mapping):
            raise ModelError("derive is a dict of new columns, such as {'bmi': 'kg / m^2'}.")
        for name, definition in derive.items() if isinstance(derive, Mapping) else ():
            function = _to_frame_function(f"derive[{name!r}]", definition, frame)
            step = partial(
                call_user_function,
                f"derive[{name!r}]",
                partial(_assign_column, str(name), function),
            )
            extended = step(frame)
            self._sources[str(name)] = self._trace_dependencies(
                f"derive[{name!r}]", function, frame
            )
            self.steps.append(step)
            frame = extended
        self.subgroup_columns = (
            self.get_source_columns(map(str, where)) if isinstance(where, Mapping) else set()
        )
        if isinstance(where, str):
            self.compute_subgroup_mask(frame)
            self.subgroup_columns = self.get_source_columns(
                parse_condition(where).iterate_columns()
            )
        elif callable(where):
            self.compute_subgroup_mask(frame)
            self.subgroup_columns = self._trace_dependencies("where", where, frame)
        elif where is not None and not isinstance(where, Mapping):
            # A fixed mask cannot follow derived columns, so only those of the data may explain it.
            mask = self.compute_subgroup_mask(frame)
            check_not_stale("The mask in where", mask, table, original)

    def _add_frame_function(self, derive: FrameFunction, frame: pd.DataFrame) -> pd.DataFrame:
        self.steps.append(partial(_apply_derive_function, derive))
        extended = self.steps[-1](frame.copy())
        sources = {}
        for key in extended.columns:
            if key not in frame.columns or not extended[key].equals(frame[key]):
                sources[str(key)] = self._trace_dependencies(
                    f"derive's {key!r}", partial(_get_derived_column, derive, key), frame
                )
        self._sources = sources
        return extended

    def _trace_dependencies(
        self, description: str, function: FrameFunction, frame: pd.DataFrame
    ) -> set[str]:
        used_columns = self.get_source_columns(
            find_used_columns(partial(_hash_result, function), frame)
        )
        if _uses_external_data(function, frame):
            values = _assign_column("", function, frame)[""]
            check_not_stale(description, values, self.table, frame, used_columns)
        return used_columns

    def get_source_columns(self, names: Iterable[str]) -> set[str]:
        """The columns of the data from which these are computed."""
        return {source for name in names for source in self._sources.get(name, [name])}

    def add_derived_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        for step in self.steps:
            frame = step(frame)
        return frame

    def compute_subgroup_mask(self, frame: pd.DataFrame) -> np.ndarray:
        """The subgroup's mask in a frame that has its derived columns."""
        where = self.where
        if callable(where):
            where = call_user_function("where", where, frame)
            is_float_array = isinstance(where, np.ndarray) and where.dtype.kind == "f"
            if is_float_array and np.isin(where[~np.isnan(where)], (0, 1)).all():
                where = pd.array(where, dtype="boolean")
        mask = build_where_mask(replace(self.table, frame=frame), where, np.ones(len(frame), bool))
        if not mask.any():
            raise DataError("where picks no row in a completed data set. Widen it.")
        return mask


def _assign_column(name: str, function: FrameFunction, frame: pd.DataFrame) -> pd.DataFrame:
    extended = frame.copy(deep=False)
    extended[name] = function(frame.copy(deep=False))
    return extended


def _get_derived_column(derive: FrameFunction, key: Any, frame: pd.DataFrame) -> pd.Series:
    return derive(frame)[key]


def _apply_derive_function(derive: FrameFunction, frame: pd.DataFrame) -> pd.DataFrame:
    index = frame.index
    extended = call_user_function("derive", derive, frame)
    if not isinstance(extended, pd.DataFrame) or not extended.index.equals(index):
        raise ModelError(
            "As a function, derive must return the frame with the same rows and further columns. "
            "Choose rows with where."
        )
    return extended
