"""Whether an offset is the log of an exposure, which makes a whole-number response a count."""

import numpy as np
from scipy import special, stats

from bayesimp.data.table import Table
from bayesimp.formula.design import build_design
from bayesimp.formula.expression import Expr, evaluate_expr
from bayesimp.formula.parser import Formula

_SHAPES = np.geomspace(0.01, 1e4, 25)[:, None]


def is_count_with_exposure(formula: Formula, table: Table) -> bool:
    """An offset that takes a log is an exposure, and one of whole numbers is a baseline.

    Any other, such as a column of logs, is judged by the likelihoods of the two readings.
    """
    table = table.proxy_table
    y = table.values[formula.response]
    if not formula.offsets or ((y < 0) | (y % 1 > 0)).any():
        return False
    offset_expr = build_design(formula, table).offset
    assert offset_expr is not None
    if _has_logarithm(offset_expr):
        return True
    offset = np.broadcast_to(evaluate_expr(offset_expr, table.values), y.shape)
    is_complete = ~np.isnan(y + offset)
    y = y[is_complete]
    offset = offset[is_complete]
    if not (offset % 1).any() or np.ptp(y - offset) == 0:
        return False
    means = np.maximum(y.sum() * special.softmax(offset), 1e-12)
    count_logp = stats.nbinom.logpmf(y, _SHAPES, _SHAPES / (_SHAPES + means)).sum(axis=1).max()
    return bool(count_logp > -len(y) * stats.norm(scale=(y - offset).std()).entropy())


def _has_logarithm(expr: Expr) -> bool:
    return expr.op == "log" or any(map(_has_logarithm, expr.args))
