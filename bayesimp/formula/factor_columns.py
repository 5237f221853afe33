"""The columns that each factor of a formula gives, before factors are multiplied together."""

from collections.abc import Mapping
from dataclasses import dataclass

from bayesimp.data.table import Table
from bayesimp.errors import FormulaError, format_unknown_name_error
from bayesimp.formula.arithmetic import ExpressionBuilder
from bayesimp.formula.basis_functions import BASIS_BUILDERS
from bayesimp.formula.expression import Expr
from bayesimp.formula.feature_names import NamePart
from bayesimp.formula.function_calls import is_call
from bayesimp.formula.parser import Formula
from bayesimp.formula.syntax_tree import Node
from bayesimp.formula.treatment_coding import build_dummies


@dataclass(frozen=True)
class FactorColumns:
    """A categorical factor has a `categorical_column`, and a `reference` among its `columns`."""

    columns: Mapping[NamePart, Expr]
    notes: tuple[str, ...] = ()
    categorical_column: str | None = None
    reference: NamePart | None = None


def get_categorical_column(node: Node, table: Table) -> str | None:
    """The column that a factor codes by level, if it does."""
    if is_call(node, "C"):
        return node.args[0].value
    return node.value if node.kind == "name" and table.columns[node.value].levels else None


def build_factors(formula: Formula, table: Table) -> dict[Node, FactorColumns]:
    references = _collect_reference_levels(formula)
    factors = {}
    for node in formula.factors:
        name = get_categorical_column(node, table)
        factors[node] = (
            _build_numeric_factor(node, table)
            if name is None
            else _build_categorical_factor(name, references.get(name), table)
        )
    return factors


def _collect_reference_levels(formula: Formula) -> dict[str, str]:
    """The reference levels chosen with C(). One holds wherever its column appears."""
    references: dict[str, str] = {}
    for node in formula.factors:
        if (level := dict(node.options).get("ref")) is not None:
            name = node.args[0].value
            if references.setdefault(name, level) != level:
                raise FormulaError(
                    f"{name!r} has two reference levels, {references[name]!r} and {level!r}. "
                    "Choose one."
                )
    return references


def _build_categorical_factor(name: str, reference: str | None, table: Table) -> FactorColumns:
    indicators, notes = build_dummies(name, table)
    if reference is None:
        reference = next(iter(indicators))
    elif reference not in indicators:
        raise FormulaError(
            f"The reference level of {name!r} must be observed. "
            + format_unknown_name_error("observed level", reference, indicators)
        )
    columns = {NamePart(name, f"[{level}]"): expr for level, expr in indicators.items()}
    return FactorColumns(columns, tuple(notes), name, NamePart(name, f"[{reference}]"))


def _build_numeric_factor(node: Node, table: Table) -> FactorColumns:
    builder = ExpressionBuilder(node.text, table)
    if not is_call(node, *BASIS_BUILDERS):
        label = NamePart(node.value, "") if node.kind == "name" else NamePart(None, node.text)
        expr = builder.build_expr(node)
        return FactorColumns({label: expr}, tuple(builder.notes))
    arg = builder.build_expr(node.args[0])
    basis = BASIS_BUILDERS[node.value](
        node.text, builder.get_observed_values(arg), **dict(node.options)
    )
    columns = {
        NamePart(None, f"{node.text}[{index}]"): builder.require_finite(expr)
        for index, expr in enumerate(basis.build_exprs(arg), start=1)
    }
    return FactorColumns(columns, (*builder.notes, *basis.notes))
