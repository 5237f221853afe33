"""Conditions on rows, such as `age > 50 and sex == "f"`. No Python parser sees the text."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayesimp.data.columns import format_level, normalize_storage
from bayesimp.data.frames import build_table, get_column_names, get_frame_column
from bayesimp.data.number_text import parse_number_text
from bayesimp.data.table import Table
from bayesimp.errors import DataError, FormulaError, format_unknown_name_error
from bayesimp.formula.arithmetic import COMPARISONS, ExpressionBuilder
from bayesimp.formula.expression import evaluate_expr
from bayesimp.formula.function_calls import (
    parse_level_literal,
    parse_number_literal,
    resolve_factor,
)
from bayesimp.formula.size_limits import MAX_FORMULA_LENGTH
from bayesimp.formula.syntax_tree import Node, SyntaxParser

_CONNECTIVES = ("or", "and", "not")


class _ConditionParser(SyntaxParser):
    """A formula's arithmetic, under `or`, `and`, `not` and `in` with Python's precedence."""

    subject = "condition"

    def parse_binary(self, level: int = 0) -> Node:
        return super().parse_binary(level) if level else self._parse_disjunction()

    def make_error(self, remedy: str) -> FormulaError:
        if self.current_token.text == "=":
            return FormulaError(f"The condition {self.text!r} has a single '='. Write '=='.")
        return super().make_error(remedy)

    def _parse_disjunction(self) -> Node:
        start = self.token_index
        args = [self._parse_conjunction()]
        while self.accept_symbol("or", "|", "||"):
            args.append(self._parse_conjunction())
        return self.make_node(start, "or", None, *args) if args[1:] else args[0]

    def _parse_conjunction(self) -> Node:
        start = self.token_index
        args = [self._parse_negation()]
        while self.accept_symbol("and", "&"):
            self.accept_symbol("&")
            args.append(self._parse_negation())
        return self.make_node(start, "and", None, *args) if args[1:] else args[0]

    def _parse_negation(self) -> Node:
        start = self.token_index
        is_negated = False
        while self.accept_symbol("not", "~", "!"):
            is_negated = not is_negated
        node = super().parse_binary(1)
        if self.current_token.text == "not" and self.tokens[self.token_index + 1].text == "in":
            self.token_index += 1
            is_negated = not is_negated
        if self.accept_symbol("in"):
            values = self.parse_atom()
            items = values.args if values.kind == "list" else (values,)
            if not items:
                raise self.make_error("List at least one value after 'in'.")
            tests = [self.make_node(start, "compare", "==", node, item) for item in items]
            node = self.make_node(start, "or", None, *tests)
        return self.make_node(start, "not", None, node) if is_negated else node


def parse_condition(text: str) -> Node:
    if len(text) > MAX_FORMULA_LENGTH:
        raise FormulaError(
            f"The condition has {len(text):,} characters, and the limit is {MAX_FORMULA_LENGTH:,}."
        )
    parser = _ConditionParser(text)
    condition = parser.parse_binary()
    parser.expect_symbol("")
    return condition


def evaluate_condition(node: Node, table: Table) -> np.ndarray:
    """1 or 0 for each row of `table.frame`, or NaN where a missing value leaves it undecided."""
    if node.kind not in _CONNECTIVES:
        return _evaluate_predicate(node, table)
    operands = np.array([evaluate_condition(arg, table) for arg in node.args])
    if node.kind == "not":
        return 1 - operands[0]
    # Kleene's logic: one operand can decide the result although another is undecided.
    decisive = float(node.kind == "or")
    otherwise = np.where(np.isnan(operands).any(axis=0), np.nan, 1 - decisive)
    return np.where((operands == decisive).any(axis=0), decisive, otherwise)


def _evaluate_predicate(node: Node, table: Table) -> np.ndarray:
    frame = table.frame
    names = get_column_names(table.frame)
    _check_no_connective(node, node)
    if node.kind == "compare" and len(node.args) > 2:
        raise FormulaError(f"{node.text} chains comparisons. Write them as 1 < x and x < 3.")
    node = resolve_factor(node, names)
    if indicators := dict(node.iterate_indicators()):
        if node.kind != "name":
            raise FormulaError(f"In {node.text}, combine missing() with 'and', 'or' and 'not'.")
        # In a completed frame, this refers to the cells that were imputed.
        name = indicators[node.value]
        is_modelled = name in table.values
        return np.asarray(
            table.get_frame_missing_mask(name)
            if is_modelled
            else get_frame_column(frame, name).isna(),
            float,
        )
    if node.kind == "name" and get_frame_column(frame, node.value).dtype.kind not in "iuf":
        node = replace(node, kind="compare", value="==", args=(node, Node("truth", True)))
    if (matches := _compare_with_literal(node, frame)) is not None:
        return matches
    used_names = list(dict.fromkeys(node.iterate_columns()))
    used_frame = parse_number_text(
        frame.iloc[:, [names.index(name) for name in used_names]], used_names
    )
    used_table = build_table(used_frame, used_names, used_names)
    values = evaluate_expr(
        ExpressionBuilder(node.text, used_table).build_expr(node), used_table.values
    )
    if not np.isin(values[~np.isnan(values)], (0, 1)).all():
        raise FormulaError(
            f"In where, {node.text} is not True or False in each row. Compare it with a value."
        )
    return np.broadcast_to(values, len(frame)).astype(float)


def _check_no_connective(node: Node, predicate: Node) -> None:
    if node.kind in _CONNECTIVES:
        raise FormulaError(f"{predicate.text} does arithmetic on the condition {node.text}.")
    for arg in node.args:
        _check_no_connective(arg, predicate)


def _compare_with_literal(node: Node, frame: pd.DataFrame) -> np.ndarray | None:
    """Compare a column with a literal in the column's dtype. None if it needs `ExpressionBuilder`.

    As float64, a float32 0.1 would differ from the literal 0.1, and long ids would be equal.
    """
    if node.kind != "compare":
        return None
    column, literal = sorted(node.args, key=lambda arg: arg.kind != "name")
    if column.kind != "name" or (level := parse_level_literal(literal)) is None:
        return None
    series = normalize_storage(get_frame_column(frame, column.value))
    value: Any
    if series.dtype.kind in "iuf" and (number := parse_number_literal(literal)) is not None:
        value = int(literal.text) if literal.text.isdecimal() and number < 2**63 else number
    elif literal.kind == "string" and (times := _parse_times(series)) is not None:
        series = times
        value = pd.to_datetime(level, format="ISO8601", errors="coerce")
        if pd.isna(value) or value.tz is not None:
            raise FormulaError(f"In {node.text}, write 'YYYY-MM-DD' or 'YYYY-MM-DD HH:MM:SS'.")
    elif series.dtype.kind not in "iuf" and node.value in ("==", "!="):
        return _match_label(node, series, level)
    else:
        return None
    operands = (series, value) if column is node.args[0] else (value, series)
    matches = COMPARISONS[node.value](*operands).to_numpy(float, na_value=np.nan)
    return np.where(series.isna(), np.nan, matches)


def _parse_times(series: pd.Series) -> pd.Series | None:
    """The local times of a column of times, dates or ISO 8601 dates, and None for any other."""
    kind = pd.api.types.infer_dtype(series)
    if kind == "string" and series.dropna().str.fullmatch(r"\d{4}-\d\d-\d\d").all():
        times = pd.to_datetime(series, format="ISO8601", errors="coerce")
        return times if times.count() == series.count() else None
    if series.dtype.kind == "M" or kind == "date":
        return pd.to_datetime(series).dt.tz_localize(None)
    return None


def _match_label(node: Node, series: pd.Series, level: str) -> np.ndarray:
    """Evaluate `==` or `!=` on labels, of which there may be more than a model accepts."""
    try:
        codes, cells = pd.factorize(series)
    except TypeError:
        raise DataError(f"Put one number or one label in each cell of {series.name!r}.") from None
    levels = [format_level(cell) for cell in cells]
    is_boolean = pd.api.types.infer_dtype(series) == "boolean"
    level = {"1": "True", "0": "False"}.get(level, level) if is_boolean else level
    declared = series.cat.categories if isinstance(series.dtype, pd.CategoricalDtype) else ()
    known_levels = [
        *levels,
        *map(format_level, declared),
        *(("False", "True") if is_boolean else ()),
    ]
    if level not in known_levels:
        message = format_unknown_name_error("level", level, dict.fromkeys(known_levels))
        raise DataError(f"In {node.text}: {message}")
    matches = [(label == level) == (node.value == "==") for label in levels]
    return np.array([*matches, np.nan])[codes]
