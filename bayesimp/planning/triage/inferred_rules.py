"""A rule that the data show and that the user did not declare."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bayesimp.spec.model import ApplicableOptions, ModelOptions
from bayesimp.spec.rules import Applicable


@dataclass(frozen=True, eq=False)
class InferredRule:
    """`rule` is a skip pattern, or the expression of a derived column.

    A required rule keeps answers from being invented, so a model that cannot have it is refused.
    Any other is dropped from such a model, and `fallback` tells the user.
    """

    column: str
    rule: Applicable | str
    evidence: str
    argument: str
    is_required: bool = False

    @property
    def note(self) -> str:
        return f"{self.evidence}, so the model takes {self.argument}. {self.override}"

    @property
    def override(self) -> str:
        return f"roles={{{self.column!r}: 'variable'}} imputes it like any other column."

    @property
    def fallback(self) -> str:
        return (
            f"{self.evidence}, but the model cannot keep to that, so imputed values may disagree "
            f"with it. Pass {self.argument} to see why."
        )


def add_rule_options(options: ModelOptions, rules: Mapping[str, Applicable | str]) -> ModelOptions:
    applicable = dict(options.applicable or {})
    derived = dict(options.derived or {})
    for name, rule in rules.items():
        if isinstance(rule, str):
            derived[name] = rule
        else:
            applicable[name] = ApplicableOptions(**vars(rule))
    return replace(options, applicable=applicable, derived=derived)
