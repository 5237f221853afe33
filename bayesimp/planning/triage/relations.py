"""Detection of the columns that are exact functions of others: sums, products and recodings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bayesimp.formula.syntax_tree import quote_if_needed
from bayesimp.planning.auxiliary.association_tests import SampledColumn
from bayesimp.planning.auxiliary.dependence import (
    MIN_RESIDUAL_DF,
    NONLINEAR_TOLERANCE,
    compute_rounding_error,
    is_function_of_one,
)

MAX_SEARCHED_ROWS = 400
MAX_SOURCE_COUNT = 30
# Without rounding, a function leaves less than this fraction of its SD.
EXACT_TOLERANCE = 1e-5
# Rounding of the sources, which a power amplifies, can exceed that of the result this many times.
MAX_ROUNDING_RATIO = 3
MAX_RECODING_CANDIDATES = 3
MIN_RECODING_CORRELATION = 0.25


@dataclass(frozen=True)
class Relation:
    """`column` is a function of `sources`. `expression` is empty if no formula was found."""

    column: str
    sources: tuple[str, ...]
    kind: Literal["linear", "product", "recoding"]
    expression: str = ""


def find_relations(columns: Mapping[str, SampledColumn]) -> list[Relation]:
    """At most one relation for each column, and no column is a function of itself through others.

    Of the columns of one relation, the function is a total of non-negative parts, or one that
    needs no root, or else the least observed, or else the last in `columns`.
    """
    numbers = {name: each.values for name, each in columns.items() if not each.column.levels}
    positive = {name: values for name, values in numbers.items() if np.nanmin(values) > 0}
    relations = list(_iter_equations(numbers, "linear"))
    for relation in relations:
        positive.pop(relation.column, None)
    positive = {name: positive[name] for name in positive if columns[name].distinct_count > 2}
    relations += _iter_equations(positive, "product")
    found = {relation.column for relation in relations}
    remaining = {name: column for name, column in columns.items() if name not in found}
    return relations + list(_iter_recodings(remaining))


def find_linear_sources(values: np.ndarray, columns: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Those of `columns` of which `values` is nearly a linear function, or none."""
    rows = _select_searched_rows(len(values))
    sample = np.column_stack([each[rows] for each in (*columns, values)])
    indices = _select_sources(sample, len(columns), np.ones(len(columns) + 1, bool))
    return [columns[index] for index in indices]


def _select_searched_rows(row_count: int) -> np.ndarray:
    return np.linspace(0, row_count - 1, min(row_count, MAX_SEARCHED_ROWS)).astype(int)


def _iter_equations(
    columns: Mapping[str, np.ndarray], kind: Literal["linear", "product"]
) -> Iterator[Relation]:
    """A product of powers is a linear equation of logarithms."""
    if len(columns) < 2:
        return
    names = list(columns)
    original = np.column_stack(list(columns.values()))
    matrix = np.log(original) if kind == "product" else original
    sample = matrix[_select_searched_rows(len(matrix))]
    is_free = np.ones(len(names), bool)
    for target in reversed(np.flatnonzero(_screen_targets(sample))):
        if not is_free[target] or not (sources := _select_sources(sample, target, is_free)):
            continue
        members = sorted([target, *sources])
        for index in _rank_members(matrix[:, members], kind):
            column = members[index]
            others = [member for member in members if member != column]
            coefficients = _fit_equation(original[:, column], matrix[:, others], kind)
            if coefficients is not None:
                is_free[column] = False
                source_names = tuple(names[other] for other in others)
                expression = _format_expression(coefficients, source_names, kind)
                yield Relation(names[column], source_names, kind, expression)
                break


def _screen_targets(sample: np.ndarray) -> np.ndarray:
    """With enough complete rows, one decomposition shows which columns are in any equation."""
    complete = sample[~np.isnan(sample).any(axis=1)]
    if len(complete) < 1.2 * sample.shape[1] + MIN_RESIDUAL_DF:
        return np.ones(sample.shape[1], bool)
    sds = complete.std(axis=0)
    standardized = (complete - complete.mean(axis=0)) / np.where(sds > 0, sds, 1)
    correlations = standardized.T @ standardized / len(complete)
    precision = np.linalg.inv(correlations + 1e-9 * np.eye(len(sds)))
    return np.diag(precision) > NONLINEAR_TOLERANCE**-2


def _select_sources(sample: np.ndarray, target: int, is_free: np.ndarray) -> list[int]:
    """Orthogonal least squares in the jointly observed rows, and then backward elimination."""
    is_observed = ~np.isnan(sample)
    selected: list[int] = []
    rows = is_observed[:, target].copy()
    while len(selected) < MAX_SOURCE_COUNT:
        counts = is_observed[rows].sum(axis=0)
        is_candidate = is_free & (counts > max(len(selected) + MIN_RESIDUAL_DF + 1, rows.sum() / 2))
        is_candidate[[target, *selected]] = False
        if not is_candidate.any():
            break
        block = np.where(is_observed[rows], sample[rows], 0)
        block = (block - block.sum(axis=0) / np.maximum(counts, 1)) * is_observed[rows]
        totals = np.einsum("ij,ij->j", block, block)
        basis = np.linalg.qr(block[:, selected])[0]
        block -= basis @ (basis.T @ block)
        squares = np.einsum("ij,ij->j", block, block)
        if squares[target] <= EXACT_TOLERANCE**2 * totals[target]:
            break
        gains = (block[:, target] @ block) ** 2 / np.maximum(squares, 1e-300) / squares[target]
        gains[~is_candidate | (squares <= 1e-12 * totals)] = 0
        if gains.max() * (len(block) - len(selected)) < 2 * np.log(is_candidate.sum()) + 1:
            break
        selected.append(int(gains.argmax()))
        rows &= is_observed[:, selected[-1]]
    block = sample[rows]
    error = _compute_error(block[:, target], block[:, selected])
    if error > NONLINEAR_TOLERANCE:
        return []
    for source in selected[::-1]:
        others = [other for other in selected if other != source]
        if _compute_error(block[:, target], block[:, others]) <= 1.5 * max(error, EXACT_TOLERANCE):
            selected = others
    return selected


def _solve_least_squares(y: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slopes and the residuals of a regression with an intercept."""
    centred = terms - terms.mean(axis=0)
    scales = np.maximum(centred.std(axis=0), 1e-300)
    slopes = np.linalg.lstsq(centred / scales, y - y.mean())[0] / scales
    return slopes, y - y.mean() - centred @ slopes


def _compute_error(y: np.ndarray, terms: np.ndarray) -> float:
    """The residual SD as a fraction of the SD of `y`."""
    df = len(y) - terms.shape[1] - 1
    if df < MIN_RESIDUAL_DF or not np.ptp(y):
        return np.inf
    return float(np.linalg.norm(_solve_least_squares(y, terms)[1]) / np.sqrt(df) / y.std())


def _rank_members(matrix: np.ndarray, kind: str) -> list[int]:
    is_observed = ~np.isnan(matrix)
    complete = matrix[is_observed.all(axis=1)]
    slopes = np.r_[_solve_least_squares(complete[:, -1], complete[:, :-1])[0], -1]
    has_parts = kind == "linear" and len(slopes) > 2 and np.nanmin(matrix) >= 0

    def rank_member(index: int) -> tuple[bool, bool, int, int]:
        is_total = has_parts and (np.sign(slopes) == np.sign(slopes[index])).sum() == 1
        has_root = kind == "product" and np.abs(slopes).min() < 0.75 * abs(slopes[index])
        return bool(is_total), not has_root, -is_observed[:, index].sum(), index

    return sorted(range(len(slopes)), key=rank_member, reverse=True)


def _fit_equation(values: np.ndarray, terms: np.ndarray, kind: str) -> np.ndarray | None:
    """The intercept and slopes, as simple as the data allow, if they hold up to rounding."""
    rows = ~np.isnan(values) & ~np.isnan(terms).any(axis=1)
    values = values[rows]
    terms = terms[rows]
    y = np.log(values) if kind == "product" else values
    error = _compute_error(y, terms)
    # A column that is nearly constant is a function of any other by chance.
    if error > NONLINEAR_TOLERANCE or len(y) - np.unique(y, return_counts=True)[1].max() < 5:
        return None
    rounding = compute_rounding_error(values) * values.std() / y.std()
    if kind == "product":
        rounding *= np.sqrt(np.mean(values**-2.0))
    if error > max(MAX_ROUNDING_RATIO * rounding, EXACT_TOLERANCE):
        return None
    limit = 1.1 * max(error, 1e-9) * y.std()
    estimates = _solve_least_squares(y, terms)[0]
    fractions = 1 / np.rint(1 / np.where(np.abs(estimates) < 1, estimates, 1))
    candidates = [np.where(np.abs(estimates) < 0.9, fractions, np.rint(estimates))]
    candidates += [_round_digits(estimates, digits) for digits in (1, 2, 3, 4, 6, 9)]
    slopes = next((each for each in candidates if (y - terms @ each).std() <= limit), estimates)
    residuals = y - terms @ slopes
    mean = residuals.mean(keepdims=True)
    if kind == "product":
        intercepts = [np.log(_round_digits(np.exp(mean), digits)) for digits in (1, 2, 3, 4, 6, 9)]
    else:
        intercepts = [np.zeros(1), *(_round_digits(mean, digits) for digits in (1, 2, 3, 4, 6, 9))]
    # A result that was truncated, and not rounded, is off by half a step on average.
    intercept = next((each for each in intercepts if abs(each - mean) <= 2 * limit), mean)
    return np.r_[intercept, slopes]


def _round_digits(values: np.ndarray, digits: int) -> np.ndarray:
    return np.array([float(f"{value:.{digits}g}") for value in values])


def _format_expression(coefficients: np.ndarray, sources: Sequence[str], kind: str) -> str:
    intercept, *slopes = coefficients.tolist()
    pairs = sorted(zip(slopes, map(quote_if_needed, sources), strict=True), key=lambda p: p[0] < 0)
    if kind == "product":
        text = f"{np.exp(intercept):.12g}"
        for power, name in pairs:
            exponent = "" if abs(power) == 1 else f"**{abs(power):.12g}"
            text += f" {'*' if power > 0 else '/'} {name}{exponent}"
        return text.removeprefix("1 * ")
    text = f"{intercept:.12g}"
    for slope, name in pairs:
        divisor = 1 / abs(slope)
        if divisor == 1:
            term = name
        elif abs(divisor - round(divisor)) < 1e-9 * divisor:
            term = f"{name} / {round(divisor)}"
        else:
            term = f"{abs(slope):.12g} * {name}"
        text += f" {'+' if slope > 0 else '-'} {term}"
    return text.removeprefix("0 + ")


def _find_logarithm(column: SampledColumn, argument: SampledColumn, name: str) -> str:
    """The expression by which `column` is a logarithm of `argument`, up to rounding, or ""."""
    rows = column.is_observed & argument.is_observed
    y = column.values[rows]
    x = argument.values[rows]
    if column.column.levels or argument.column.levels or column.distinct_count < MIN_RESIDUAL_DF:
        return ""
    tolerance = min(np.diff(np.unique(y)).min() / 2, NONLINEAR_TOLERANCE * y.std()) + 1e-6 * y.std()
    for shift, suffix in ((0, ""), (1, " + 1")):
        for function in (np.log, np.log10, np.log2) if x.min() + shift > 0 else ():
            if np.abs(function(x + shift) - y).max() <= tolerance:
                return f"{function.__name__}({quote_if_needed(name)}{suffix})"
    return ""


def _iter_recodings(columns: Mapping[str, SampledColumn]) -> Iterator[Relation]:
    """Copies, classes and monotone transformations, among each column's closest correlates."""
    if len(columns) < 2:
        return
    names = list(columns)
    rows = _select_searched_rows(len(columns[names[0]].values))
    blocks = [
        SampledColumn(each.column, each.values[rows]).linear_terms for each in columns.values()
    ]
    matrix = np.hstack(blocks)
    is_observed = (matrix != 0).astype(float)
    products = np.abs(matrix.T @ matrix) / np.maximum(is_observed.T @ is_observed, 1)
    starts = np.cumsum([0, *(block.shape[1] for block in blocks[:-1])])
    scores = np.maximum.reduceat(np.maximum.reduceat(products, starts), starts, axis=1)
    np.fill_diagonal(scores, 0)
    observed_counts = [column.is_observed.sum() for column in columns.values()]
    # Of two copies, the one with more missing values is the function, or else the later one.
    for target in np.lexsort((-np.arange(len(names)), observed_counts)):
        column = columns[names[target]]
        for source in np.argsort(-scores[target], kind="stable")[:MAX_RECODING_CANDIDATES]:
            argument = columns[names[source]]
            if scores[target, source] >= MIN_RECODING_CORRELATION and is_function_of_one(
                column, argument
            ):
                scores[:, target] = 0
                expression = _find_logarithm(column, argument, names[source])
                yield Relation(names[target], (names[source],), "recoding", expression)
                break
