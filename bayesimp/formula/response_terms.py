"""Left sides that pair a column with further data: p() and censored()."""

from collections.abc import Collection
from dataclasses import dataclass

from bayesimp.errors import FormulaError
from bayesimp.formula.expression import Expr, make_column, make_constant
from bayesimp.formula.function_calls import is_call
from bayesimp.formula.special_terms import parse_column_name
from bayesimp.formula.syntax_tree import Node, parse_syntax_tree

BINOMIAL_FUNCTIONS = ("p", "prop", "proportion")


@dataclass(frozen=True)
class CensoredResponse:
    """`censored(column, status)`, or `censored(column, upper, status)` for intervals."""

    text: str
    column: str
    status: str
    upper: str | None = None

    @property
    def limit_columns(self) -> tuple[str, ...]:
        """The columns that are read besides `column`, and are not modelled."""
        return (self.status,) if self.upper is None else (self.status, self.upper)


def parse_binomial_response(call: Node, names: Collection[str]) -> tuple[Node, Expr]:
    """The node of the successes, and the trials as a column or a constant."""
    usage = "p(successes, trials)"
    if len(call.args) != 2:
        raise FormulaError(f"{call.text} has the wrong number of arguments. Write {usage}.")
    successes, trials = call.args
    parse_column_name(successes, names, usage)
    if trials == successes:
        raise FormulaError(f"{call.text} has one column as both arguments. Write {usage}.")
    if trials.kind == "number":
        return successes, make_constant(trials.value)
    return successes, make_column(parse_column_name(trials, names, usage))


def parse_censored_response(call: Node, names: Collection[str]) -> CensoredResponse:
    usage = "censored(y, status), or censored(lower, upper, status) for intervals"
    if len(call.args) not in (2, 3) or len(set(call.args)) < len(call.args):
        raise FormulaError(f"{call.text} needs two or three different columns. Write {usage}.")
    if is_call(call.args[0], "log"):
        raise FormulaError(
            f'Instead of the log in {call.text}, name the column and set family="lognormal".'
        )
    column, *upper, status = (parse_column_name(arg, names, usage) for arg in call.args)
    return CensoredResponse(call.text, column, status, *upper)


def find_censored_response(formula_text: str) -> CensoredResponse | None:
    """The censored() on the left side of a formula that is known to be valid, if it has one."""
    if not formula_text.lstrip("( \t\n").startswith("censored"):
        return None
    left, _ = parse_syntax_tree(formula_text)
    if not is_call(left, "censored"):
        return None
    return parse_censored_response(left, list(left.iterate_columns()))
