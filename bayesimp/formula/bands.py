"""cut(): a number as one of several labelled bands."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from bayesimp.data.table import format_number_label
from bayesimp.errors import FormulaError
from bayesimp.formula.expression import Expr, apply_operation, make_constant
from bayesimp.formula.function_calls import is_call, parse_level_literal, parse_number_literal
from bayesimp.formula.syntax_tree import Node

MAX_LIMIT_COUNT = 49
_USAGE = "cut(x, [18.5, 25], labels=['low', 'normal', 'high'], right=False)"


class Bands(NamedTuple):
    """There is one more of `labels` than of `limits`."""

    source: Node
    limits: tuple[float, ...]
    labels: tuple[str, ...]
    includes_upper_limit: bool


def is_cut(node: Node) -> bool:
    return is_call(node, "cut")


def parse_bands(call: Node) -> Bands:
    positional = [arg for arg in call.args if arg.kind != "keyword"]
    arguments = dict(zip(("x", "limits", "labels"), positional, strict=False))
    arguments |= {arg.value: arg.args[0] for arg in call.args if arg.kind == "keyword"}
    has_valid_names = {"x", "limits"} <= arguments.keys() <= {"x", "limits", "labels", "right"}
    right = arguments.get("right", Node("truth", False))
    if len(arguments) < len(call.args) or not has_valid_names or right.kind != "truth":
        raise FormulaError(f"{call.text} has the wrong arguments. Write {_USAGE}.")
    numbers = list(map(parse_number_literal, _get_items(arguments["limits"])))
    limits = tuple(number for number in numbers if number is not None)
    is_increasing = all(lower < upper for lower, upper in pairwise(limits))
    if not (is_increasing and 0 < len(limits) == len(numbers) <= MAX_LIMIT_COUNT):
        raise FormulaError(
            f"In {call.text}, the limits must be 1 to {MAX_LIMIT_COUNT} increasing numbers."
        )
    labels = _format_default_labels(limits, right.value)
    if "labels" in arguments:
        items = _get_items(arguments["labels"])
        labels = tuple(dict.fromkeys(filter(None, map(parse_level_literal, items))))
        if not len(labels) == len(items) == len(limits) + 1:
            raise FormulaError(
                f"{call.text} needs {len(limits) + 1} different labels. List only the limits "
                f"between bands, since the outer two bands are open: {_USAGE}."
            )
    return Bands(arguments["x"], limits, labels, right.value)


def _get_items(node: Node) -> tuple[Node, ...]:
    return node.args if node.kind == "list" or is_call(node, "c") else (node,)


def _format_default_labels(limits: Sequence[float], includes_upper_limit: bool) -> tuple[str, ...]:
    texts = list(map(format_number_label, limits))
    if includes_upper_limit:
        inner = (f">{lower} to {upper}" for lower, upper in pairwise(texts))
        return f"<={texts[0]}", *inner, f">{texts[-1]}"
    inner = (f"{lower} to <{upper}" for lower, upper in pairwise(texts))
    return f"<{texts[0]}", *inner, f">={texts[-1]}"


def build_band_expr(source: Expr, bands: Bands, codes: Sequence[float]) -> Expr:
    """The entry of `codes` for the band in which `source` lies."""
    comparison = "less" if bands.includes_upper_limit else "less_equal"
    expr = make_constant(codes[0])
    for limit, (lower_code, upper_code) in zip(bands.limits, pairwise(codes), strict=True):
        is_beyond = apply_operation(comparison, make_constant(limit), source)
        step = apply_operation("multiply", make_constant(upper_code - lower_code), is_beyond)
        expr = apply_operation("add", expr, step)
    return expr
