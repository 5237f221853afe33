"""What a whole table or `.` does with the columns that are exact functions of others."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import pandas as pd

from bayesimp.data.columns import encode_column
from bayesimp.errors import DataError, format_name_list
from bayesimp.planning.auxiliary.association_tests import SampledColumn
from bayesimp.planning.model_spec import ModelSpec
from bayesimp.planning.rules.partial_totals import count_partial_totals
from bayesimp.planning.triage.inferred_rules import InferredRule
from bayesimp.planning.triage.relations import Relation, find_relations


@dataclass
class Redundancies:
    """`omitted` has the reason for each column that the model leaves out, since others give it."""

    rules: list[InferredRule] = field(default_factory=list)
    omitted: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def find_redundancies(
    spec: ModelSpec, columns: Mapping[str, pd.Series], fixed_names: set[str], filter_names: set[str]
) -> Redundancies:
    """A column in `fixed_names` can be a source, but stays an ordinary variable.

    The rule of a follow-up already keeps it consistent with its filter in `filter_names`.
    """
    encoded = {}
    outcomes = {formula.response for formula in spec.outcomes}
    names = [name for name in columns if name in spec.columns and name not in outcomes]
    for name in sorted(names, key=lambda name: name not in fixed_names):
        with suppress(DataError):  # planning reports it
            column = SampledColumn(*encode_column(name, columns[name], lambda _: ""))
            if column.distinct_count > 1 and name not in spec.rules.derived:
                encoded[name] = column
    result = Redundancies()
    if not outcomes and all(column.is_observed.all() for column in encoded.values()):
        return result
    relations = find_relations(encoded)
    for relation in (each for each in relations if each.kind == "linear"):
        _omit_partial_total(relation, encoded, fixed_names, result)
    partial_totals = set(result.omitted)
    for relation in relations:
        name = relation.column
        if name in fixed_names or partial_totals & {name, *relation.sources}:
            continue
        members = [encoded[each] for each in (name, *relation.sources)]
        sources = format_name_list(relation.sources)
        if outcomes and _is_collinear(relation, members):
            result.omitted[name] = f"a function of {sources}"
        if all(member.is_observed.all() for member in members):
            continue
        if _is_derivable(relation, members):
            evidence = f"{name!r} is a function of {sources} wherever they are observed"
            argument = f"derived={{{name!r}: {relation.expression!r}}}"
            result.rules.append(InferredRule(name, relation.expression, evidence, argument))
        elif name not in (*result.omitted, *filter_names):
            result.notices.append(
                f"{name!r} is a function of {sources} wherever they are observed, but it is "
                "imputed as a variable of its own, so imputed values may disagree. State the "
                f"function with derived={{{name!r}: ...}}, as a formula or with cut(), or pass "
                f"roles={{{name!r}: 'pass_through'}} and compute it from the completed data."
            )
    return result


def _omit_partial_total(
    relation: Relation,
    columns: Mapping[str, SampledColumn],
    fixed_names: set[str],
    result: Redundancies,
) -> None:
    """As a predictor of its parts, such a total would give them 0 or the mean of the others."""
    members = (relation.column, *relation.sources)
    most_observed = max(members, key=lambda name: columns[name].is_observed.sum())
    for name in dict.fromkeys([relation.column, most_observed]):
        parts = [each for each in members if each != name]
        count = count_partial_totals(columns[name].values, [columns[n].values for n in parts])
        if count and name not in fixed_names:
            result.omitted[name] = "a total of observed parts"
            result.notices.append(
                f"{name!r} is a function of {format_name_list(parts)}, but in {count:,} rows it "
                "was computed from the observed ones alone. It passes through unchanged, and so "
                "disagrees with the imputed parts. To recompute it, drop the column and state "
                f"the function in derived={{{name!r}: ...}}. If a blank part means 0, fill that in."
            )
            return


def _is_collinear(relation: Relation, members: list[SampledColumn]) -> bool:
    """Whether the main effects of the sources span a main effect of the function."""
    column, source, *_ = members
    if relation.kind != "recoding":
        return relation.kind == "linear" and not _is_rounded(relation, members)
    is_factor = bool(source.column.levels) or source.distinct_count == 2
    is_copy = source.distinct_count == column.distinct_count and bool(column.column.levels)
    return is_copy or (is_factor and (bool(column.column.levels) or column.distinct_count <= 12))


def _is_rounded(relation: Relation, members: list[SampledColumn]) -> bool:
    """Whether whole numbers are classes of one source, such as its decades."""
    values = members[0].values[members[0].is_observed]
    is_coarser = members[0].distinct_count < members[1].distinct_count / 2
    return len(relation.sources) == 1 and is_coarser and not (values % 1).any()


def _is_derivable(relation: Relation, members: list[SampledColumn]) -> bool:
    """Indicators that add up to 1 would need a joint distribution, which a difference lacks."""
    has_indicators = len(members) > 2 and members[0].distinct_count == 2
    is_rounded = bool(relation.expression) and _is_rounded(relation, members)
    return bool(relation.expression) and not has_indicators and not is_rounded
