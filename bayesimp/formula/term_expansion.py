"""Expand the right side of a formula into terms: the algebra of + - : * / and ^."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from bayesimp.errors import FormulaError
from bayesimp.formula.function_calls import (
    parse_number_literal,
    parse_positive_integer,
    resolve_factor,
)
from bayesimp.formula.size_limits import MAX_DEGREE, MAX_DESIGN_COLUMNS, MAX_TERM_PAIRS
from bayesimp.formula.syntax_tree import Node, make_name_node

type FormulaTerm = tuple[Node, ...]

# In order of appearance, and keyed so that b:a equals an earlier a:b.
type _TermSet = dict[frozenset[Node], FormulaTerm]


@dataclass(frozen=True)
class Nesting:
    """An `outer / inner`, which is valid only if `outer` is categorical in the table."""

    text: str
    outer: tuple[Node, ...]


def format_term(term: FormulaTerm) -> str:
    return ":".join(factor.text for factor in term)


def expand_terms(
    parts: Sequence[Node], names: Collection[str], dot_columns: Sequence[str]
) -> tuple[bool, list[FormulaTerm], list[Nesting]]:
    """Whether the sum of `parts` has an intercept, its terms as written, and its nestings."""
    has_intercept = True
    term_nodes = []
    for part in parts:
        if (value := parse_number_literal(part)) in (0, 1, -1):
            has_intercept = bool(value) != (part.kind == "negate")
        else:
            term_nodes.append(part)
    expander = _TermExpander(names, dot_columns)
    return has_intercept, list(expander.expand_sum(term_nodes).values()), expander.nestings


def _make_term_limit_error(node: Node) -> FormulaError:
    return FormulaError(
        f"With {node.text}, the formula expands to too many terms; the limit is "
        f"{MAX_DESIGN_COLUMNS:,}. Name fewer columns, or cross fewer of them."
    )


def _add_terms(terms: _TermSet, new_terms: Iterable[FormulaTerm], node: Node) -> _TermSet:
    for term in new_terms:
        terms.setdefault(frozenset(term), term)
        if len(terms) > MAX_DESIGN_COLUMNS:
            raise _make_term_limit_error(node)
    return terms


class _TermExpander:
    def __init__(self, names: Collection[str], dot_columns: Sequence[str]) -> None:
        self.names = names
        self.dot_columns = dot_columns
        self.nestings: list[Nesting] = []
        self.pair_count = 0

    def expand_node(self, node: Node, parent: Node) -> _TermSet:
        """The terms of `node`. An error suggests wrapping `parent` in I()."""
        match node.kind:
            case "name" | "call":
                return _add_terms({}, [(resolve_factor(node, self.names),)], node)
            case "dot":
                return _add_terms({}, [(make_name_node(name),) for name in self.dot_columns], node)
            case "sum":
                return self.expand_sum(node.args, parent)
            case "product":
                return self.expand_product(node)
            case "power":
                return self.expand_power(node)
            case "interact":
                terms = self.expand_node(node.args[0], node.args[0])
                for arg in node.args[1:]:
                    terms = self.expand_interaction(terms, self.expand_node(arg, arg), node)
                return terms
            case "compare":
                raise FormulaError(f"A comparison goes inside I(): write I({node.text}).")
            case "number" | "negate" if parent is not node:
                raise FormulaError(
                    f"{node.text} is not a term in {parent.text}. "
                    f"For arithmetic, write I({parent.text})."
                )
        raise FormulaError(
            f"{node.text} is not a term. Arithmetic goes inside I(), and the name of a column "
            "that is not a plain word goes in backticks."
        )

    def expand_sum(self, parts: Iterable[Node], parent: Node | None = None) -> _TermSet:
        terms: _TermSet = {}
        for part in parts:
            if part.kind != "negate":
                _add_terms(terms, self.expand_node(part, parent or part).values(), part)
                continue
            (operand,) = part.args
            removed = [terms.pop(key, None) for key in self.expand_node(operand, parent or operand)]
            if not any(removed):
                raise FormulaError(
                    f"'-' removes a term, and {operand.text} is not among those before it. "
                    "For a difference, write I(a - b)."
                )
        return terms

    def expand_interaction(self, left: _TermSet, right: _TermSet, node: Node) -> _TermSet:
        self.pair_count += len(left) * len(right)
        if self.pair_count > MAX_TERM_PAIRS:
            raise _make_term_limit_error(node)
        pairs = (tuple(dict.fromkeys(a + b)) for a in left.values() for b in right.values())
        return _add_terms({}, pairs, node)

    def expand_product(self, node: Node) -> _TermSet:
        terms = self.expand_node(node.args[0], node)
        for arg in node.args[1:]:
            if arg.kind == "invert":
                outer = tuple(dict.fromkeys(factor for term in terms.values() for factor in term))
                self.nestings.append(Nesting(node.text, outer))
                new_terms = self.expand_interaction(
                    {frozenset(outer): outer}, self.expand_node(arg.args[0], node), node
                )
            else:
                new_terms = self.expand_node(arg, node)
                _add_terms(
                    new_terms, self.expand_interaction(terms, new_terms, node).values(), node
                )
            _add_terms(terms, new_terms.values(), node)
        return terms

    def expand_power(self, node: Node) -> _TermSet:
        base, exponent = node.args
        if base.kind in ("name", "call"):
            is_atom = parse_number_literal(exponent) is not None or exponent.kind in (
                "name",
                "call",
            )
            text = f"I({base.text}**{exponent.text if is_atom else f'({exponent.text})'})"
            return self.expand_node(Node("call", "I", (node,), text=text), node)
        terms = self.expand_node(base, node)
        if len(terms) < 2 and base.kind != "dot":
            raise FormulaError(
                f"{node.text} has no terms to cross. For a power, write it inside I(), "
                "with * for a product."
            )
        order = parse_positive_integer(
            exponent, f"Outside I(), {node.text} crosses terms, so its power", MAX_DEGREE
        )
        crossed = dict(terms)
        newest = terms
        for _ in range(order - 1):
            pairs = self.expand_interaction(newest, terms, node)
            newest = {key: term for key, term in pairs.items() if key not in crossed}
            _add_terms(crossed, newest.values(), node)
        return crossed
