"""The family of a column for which none is given, from its type and the terms that read it."""

import numpy as np

from bayesimp.data.table import Table
from bayesimp.formula.design import Feature
from bayesimp.formula.expression import apply_operation, make_constant
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.offset_counts import is_count_with_exposure
from bayesimp.planning.records import Role
from bayesimp.planning.term_domains import Domain

DEFAULT_SURVIVAL_FAMILY = "cox"


def infer_family(
    name: str,
    left: Feature,
    role: Role,
    distinct: np.ndarray,
    domain: Domain,
    spec: ModelSpec,
    table: Table,
) -> tuple[str, str, Feature]:
    """The family's name, the reason for it, and the left side that it models."""
    is_column = left.expr.op == "column"
    kind = table.columns[name].kind
    if is_column and kind == "ordinal" and len(table.columns[name].levels) > 2:
        return "ordinal", "ordered categories", left
    is_number = is_column and kind == "numeric" and name not in spec.get_categorical_columns(role)
    formulas = [formula for formula in spec.formulas if formula.response == name]
    if is_number and distinct[-1] > 1 and any(is_count_with_exposure(f, table) for f in formulas):
        return "negativebinomial", "counts with an exposure", left
    if len(distinct) == 2 and (is_column or not np.isnan(table.values[name]).any()):
        return "bernoulli", "two values", left
    if is_column and (kind == "nominal" or name in spec.get_categorical_columns(role)):
        return "categorical", "unordered categories", left
    if is_column and domain.has_log_or_root and distinct[0] > 0:
        return "lognormal", "a formula takes its log or root", left
    if role != "outcome":
        left = _apply_shifted_log(name, left, distinct, domain)
    return "gaussian", "numbers", left


def _apply_shifted_log(name: str, left: Feature, distinct: np.ndarray, domain: Domain) -> Feature:
    """The counterpart of `lognormal` for a column with zeros, used as in log(x + 1)."""
    shift = -domain.interval[0]
    if (
        left.expr.op == "column"
        and domain.has_log_or_root
        and domain.is_open
        and -distinct[0] < shift < np.inf
    ):
        expr = apply_operation("log", apply_operation("add", left.expr, make_constant(shift)))
        return Feature(f"log({name} + {shift:g})", expr)
    return left
