"""What the formulas demand of incomplete columns, so that no imputation leaves a term undefined."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from bayesimp.data.table import Table
from bayesimp.errors import FormulaError
from bayesimp.formula.design import Design, Feature, build_design
from bayesimp.formula.expression import Expr, evaluate_expr, make_constant
from bayesimp.formula.expression_analysis import (
    REAL_LINE,
    Interval,
    compute_range,
    find_domain_constraints,
    invert_expr,
    strip_selections,
)
from bayesimp.formula.parser import Formula
from bayesimp.planning.records import Response


@dataclass(frozen=True)
class Domain:
    """`is_open` excludes the ends; `has_log_or_root` says that some term takes a log or root."""

    interval: Interval = REAL_LINE
    is_open: bool = False
    has_log_or_root: bool = False

    def intersect_domain(self, other: Domain) -> Domain:
        lowers, uppers = zip(self.interval, other.interval, strict=True)
        return Domain(
            (max(lowers), min(uppers)),
            self.is_open or other.is_open,
            self.has_log_or_root or other.has_log_or_root,
        )


def collect_terms(design: Design, formula: Formula, table: Table) -> list[Feature]:
    """Every feature, offset, term of a group and term of a parameter's formula."""
    terms = [*design.features, *([Feature("The offset", design.offset)] if design.offset else [])]
    return terms + [f for each in formula.subformulas for f in build_design(each, table).features]


def _collect_constraints(terms: Iterable[Feature]) -> Iterable[tuple[str, Expr, str]]:
    return (
        (term.name, part, constraint)
        for term in terms
        for part, constraint in find_domain_constraints(strip_selections(term.expr))
    )


def _find_root(part: Expr) -> float:
    """The value of its one column at which `part` is zero, or NaN."""
    root = invert_expr(part, make_constant(0)) if len(part.columns) == 1 else None
    return np.nan if root is None else float(evaluate_expr(root, {})) + 0.0


def infer_domains(terms: Iterable[Feature], table: Table) -> dict[str, Domain]:
    """Keep each column on the side of a term's singularity where its observed values lie."""
    domains: dict[str, Domain] = {}
    for _, part, constraint in _collect_constraints(terms):
        root_value = _find_root(part)
        for name in part.columns:
            observed = table.get_observed_values(name)
            interval = REAL_LINE
            if observed.min() >= root_value:
                interval = root_value, np.inf
            elif observed.max() <= root_value:
                interval = -np.inf, root_value
            domain = Domain(interval, constraint != "nonnegative", constraint != "nonzero")
            domains[name] = domain.intersect_domain(domains.get(name, Domain()))
    return domains


def compute_value_ranges(responses: Mapping[str, Response], table: Table) -> dict[str, Interval]:
    """The interval that each column can take, when imputed or else as observed."""
    return {
        name: responses[name].bounds if np.isnan(values).any() else (values.min(), values.max())
        for name, values in table.values.items()
        if name in responses or not np.isnan(values).any()  # no term reads a derived column
    }


def check_domains(
    terms: Iterable[Feature], ranges: Mapping[str, Interval], incomplete: Collection[str]
) -> None:
    for term, part, constraint in _collect_constraints(terms):
        lower, upper = compute_range(part, ranges)
        incomplete_columns = sorted(name for name in part.columns if name in incomplete)
        # The tolerance is for an implied bound, whose image can round to either side of zero.
        if incomplete_columns and lower < -1e-9 and not (constraint == "nonzero" and upper <= 1e-9):
            raise FormulaError(
                f"{term} would be undefined or unbounded for some values that could be imputed "
                f"for {incomplete_columns[0]!r}. Rule those out with bounds=, or compute the term "
                "as a column of its own and model that."
            )
