"""The options `applicable` and `derived`, parsed, and the columns that they bring into a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from bayesimp.errors import FormulaError, ModelError, format_unknown_name_error
from bayesimp.formula.conditions import parse_condition
from bayesimp.formula.parser import Formula
from bayesimp.formula.syntax_tree import Node
from bayesimp.spec.model import ModelOptions
from bayesimp.spec.rules import Applicable


@dataclass(frozen=True)
class RuleSpec:
    """`inputs` has the columns that each rule reads directly. A rule follows those it reads."""

    applicable: Mapping[str, Applicable] = field(default_factory=dict)
    derived: Mapping[str, Node] = field(default_factory=dict)
    inputs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    inferred: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.inputs)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """Every column that has a rule, or that a rule reads."""
        return self.find_sources(self.inputs)

    def find_sources(self, names: Iterable[str]) -> tuple[str, ...]:
        """`names`, and then the columns that their rules read, directly or not."""
        sources = list(dict.fromkeys(names))
        for name in sources:  # which grows
            sources += [each for each in self.inputs.get(name, ()) if each not in sources]
        return tuple(sources)


class RuleColumns(NamedTuple):
    """`linked` are the filters of an outcome's predictors that its formula omits."""

    covariates: tuple[str, ...]
    auxiliary: tuple[str, ...]
    linked: tuple[str, ...]


def parse_rule_inputs(options: ModelOptions) -> dict[str, tuple[str, ...]]:
    """The names that each rule reads, whether or not they are columns."""
    sources = {name: each.when for name, each in (options.applicable or {}).items()}
    for name in (name for name, when in sources.items() if not isinstance(when, Mapping | str)):
        raise ModelError(
            f"In applicable[{name!r}], when must be a dict such as {{'employed': 'yes'}} or a "
            "condition such as 'age >= 18', which can be evaluated on imputed filters."
        )
    return {
        name: _list_node_columns(parse_condition(source)) if isinstance(source, str) else (*source,)
        for name, source in {**sources, **(options.derived or {})}.items()
    }


def parse_rule_spec(options: ModelOptions, column_names: Sequence[str]) -> RuleSpec:
    derived = {name: parse_condition(text) for name, text in (options.derived or {}).items()}
    applicable = {
        name: Applicable(each.when, each.otherwise)
        for name, each in (options.applicable or {}).items()
    }
    known_names = [*column_names, *derived]
    inputs = parse_rule_inputs(options)
    for name in applicable:
        if name in derived:
            raise ModelError(
                f"{name!r} is in both derived and applicable. Give its parts the skip pattern."
            )
        if name not in column_names:
            message = format_unknown_name_error("column", name, column_names)
            raise ModelError(f"In applicable: {message}")
    for name, columns in inputs.items():
        argument = f"{'derived' if name in derived else 'applicable'}[{name!r}]"
        if not columns:
            raise ModelError(f"{argument} reads no column. Name at least one.")
        for column in (column for column in columns if column not in known_names):
            message = format_unknown_name_error("column", column, known_names)
            raise ModelError(f"In {argument}: {message}")
    try:
        order = list(TopologicalSorter(inputs).static_order())
    except CycleError as error:
        raise ModelError(
            f"The rules in applicable and derived form a cycle: {' -> '.join(error.args[1])}. "
            "Remove one of them."
        ) from None
    return RuleSpec(applicable, derived, {name: inputs[name] for name in order if name in inputs})


def _list_node_columns(node: Node) -> tuple[str, ...]:
    def check_calls(inner: Node) -> None:
        if (inner.kind, inner.value) == ("call", "missing"):
            raise FormulaError(
                f"A rule holds in completed data, so it cannot read {inner.text}. Compute that as "
                "a column of the data."
            )
        for arg in inner.args:
            check_calls(arg)

    check_calls(node)
    return tuple(dict.fromkeys(node.iterate_columns()))


def assign_rule_columns(
    rules: RuleSpec,
    outcomes: Sequence[Formula],
    conditionals: Sequence[Formula],
    auxiliary: Sequence[str],
) -> RuleColumns:
    """What a formula reads through a rule is a covariate, and any other rule's column auxiliary.

    So are the parts of a derived outcome, which are imputed given the outcome's predictors.
    """
    if not outcomes:
        return RuleColumns((), tuple(n for n in auxiliary if n not in rules.derived), ())
    responses = [formula.response for formula in outcomes]
    predictors = [name for formula in outcomes for name in formula.predictors]
    read = [*predictors, *(name for name in responses if name not in rules.derived)]
    late_columns = {*auxiliary, *rules.columns} - set(rules.find_sources(read))
    read += [name for f in conditionals if f.response not in late_columns for name in f.predictors]
    covariates = [n for n in rules.find_sources(read) if n in rules.columns]
    others = [name for name in (*auxiliary, *rules.columns) if name not in covariates]
    others = [name for name in others if name not in (*rules.derived, *responses)]
    filters = [
        name
        for follow_up in rules.find_sources(predictors)
        if follow_up in rules.applicable
        for name in rules.inputs[follow_up]
    ]
    linked = [name for name in filters if name not in (*predictors, *responses)]
    return RuleColumns(
        tuple(covariates), tuple(dict.fromkeys(others)), tuple(dict.fromkeys(linked))
    )


def check_rule_options(
    rules: RuleSpec, options: ModelOptions, outcomes: Sequence[Formula], others: Sequence[Formula]
) -> None:
    """Refuse the uses of a rule's column in which it would not be recomputed."""
    formulas = [*outcomes, *others]
    responses = [formula.response for formula in outcomes]
    for formula in formulas:
        fixed = [
            *formula.strata,
            *(name for ids in formula.groups.values() for name in ids),
            *(formula.survival.columns if formula.survival else ()),
            *(formula.trials.columns if formula.trials else ()),
            *((formula.repeated.visit, formula.repeated.by) if formula.repeated else ()),
        ]
        for name in (name for name in fixed if name in rules.inputs):
            raise ModelError(
                f"{formula.text!r} uses {name!r} as a time, event, id, stratum or number of "
                "trials, which cannot have a rule. Compute it as a column of the data, and remove "
                "it from applicable and derived."
            )
        for name in (n for n in formula.missing_indicators.values() if n in rules.inputs):
            raise ModelError(
                f"{formula.text!r} reads missing({name}), but a rule decides some values of "
                f"{name!r}. Remove the term, and state the difference with fit.sensitivity."
            )
        if formula.response in rules.derived and (
            formula.response not in responses or formula.repeated or formula.trials
        ):
            raise ModelError(
                f"{formula.response!r} is derived, so it cannot have {formula.text!r} as its "
                "distribution. Model its parts, or remove it from derived."
            )
    for name, error in (options.measurement_error or {}).items():
        for each in (name, error.sd, error.validation, *(error.replicates or ())):
            if each in rules.columns:
                raise ModelError(
                    f"{each!r} is in measurement_error and in a rule, which is not supported. "
                    "Write the derived value as a term, as in I(weight / height**2), or remove "
                    "one of the two."
                )
    censored = [*(options.censored or ()), *(f.response for f in formulas if f.censoring)]
    for name in (name for name in censored if name in rules.inputs):
        raise ModelError(f"{name!r} has a rule, so it cannot be censored too. Remove one of them.")
    for argument in ("bounds", "order", "measured_at", "family", "link"):
        value = getattr(options, argument)
        names = () if isinstance(value, str) else value or ()
        for name in (name for name in names if name in rules.derived):
            if name not in responses or argument not in ("family", "link"):
                raise ModelError(
                    f"{argument} names {name!r}, which is derived and so has no distribution of "
                    f"its own. Name its parts: {', '.join(rules.inputs[name])}."
                )
