"""The parameters that each key of `priors` names: one row, or all rows of a term."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from bayesimp.errors import ModelError, format_name_list, format_unknown_name_error
from bayesimp.planning.records import Conditional

# A level, or the index of a basis function, at the end of a factor or of a response.
_SUBSCRIPT = re.compile(r"\[.*?\](?=:|$)")
_CATEGORICAL_CALL = re.compile(r"\bC\(([^,()]+)(,[^()]*)?\)")


def normalize_row_name(name: str) -> str:
    """Ignore spaces and the spelling of powers."""
    return re.sub(r"\s", "", name).replace("^", "**")


def _parse_term(name: str) -> tuple[str, frozenset[str]]:
    """The response and the factors of a term, in which their order and C() do not matter."""
    response, _, term = normalize_row_name(name).rpartition("~")
    return response, frozenset(_CATEGORICAL_CALL.sub(r"\1", term).split(":"))


def _list_terms(row: str) -> list[str]:
    """The term of `row`: for its own level of a categorical response, and for every level."""
    response, separator, feature = row.rpartition("~")
    responses = dict.fromkeys([response, _SUBSCRIPT.sub("", response)])
    return [f"{each}{separator}{_SUBSCRIPT.sub('', feature)}" for each in responses]


def _list_regression_rows(conditionals: Sequence[Conditional]) -> dict[str, tuple[str, str]]:
    """By a row such as "psi[arm[b]]", the auxiliary parameter's name and the coefficient's."""
    rows = {}
    for conditional in conditionals:
        for each in conditional.parameter_regressions:
            names = ["Intercept"] * each.intercept + [feature.name for feature in each.features]
            for index, name in enumerate(names, each.first_parameter):
                row = conditional.parameters[index].name
                rows[row] = row.removesuffix(f"[{name}]"), name
    return rows


def _find_rows(key: str, terms_by_row: Mapping[str, Sequence[str]]) -> list[str]:
    if key in terms_by_row:
        return [key]
    same_rows = [row for row in terms_by_row if normalize_row_name(row) == normalize_row_name(key)]
    if len(same_rows) == 1:
        return same_rows
    term = _parse_term(key)
    term_rows = [row for row, terms in terms_by_row.items() if term in map(_parse_term, terms)]
    if same_rows or not term_rows:
        names = dict.fromkeys(chain(terms_by_row, *terms_by_row.values()))
        raise ModelError(format_unknown_name_error("row", key, names))
    return term_rows


def assign_prior_keys(keys: Iterable[str], conditionals: Sequence[Conditional]) -> dict[str, str]:
    """By row, the key that applies to it. A row's own key takes precedence over its term's."""
    terms_by_row = {p.name: _list_terms(p.name) for each in conditionals for p in each.parameters}
    regressed_rows: dict[str, list[str]] = {}
    for row, (parameter, coefficient) in _list_regression_rows(conditionals).items():
        terms_by_row[row] = [f"{parameter}[{_SUBSCRIPT.sub('', coefficient)}]"]
        regressed_rows.setdefault(normalize_row_name(parameter), []).append(row)
    ranked_keys: dict[str, dict[tuple[bool, int], str]] = {}
    for key in keys:
        if rows := regressed_rows.get(normalize_row_name(str(key))):
            raise ModelError(
                f"In priors: {key!r} has a linear predictor, whose coefficients are on a log or "
                f"log-odds scale. Give priors for those instead: {format_name_list(rows)}."
            )
        key_rows = _find_rows(str(key), terms_by_row)
        for row in key_rows:
            rank = normalize_row_name(row) != normalize_row_name(str(key)), len(key_rows)
            if ranked_keys.setdefault(row, {}).setdefault(rank, key) != key:
                raise ModelError(f"Two keys of priors name the row {row!r}. Keep one of them.")
    return {row: by_rank[min(by_rank)] for row, by_rank in ranked_keys.items()}
