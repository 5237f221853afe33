"""The records of skip patterns and derived columns."""

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from bayesimp.formula.expression import Expr

# What a cell that equals `otherwise` shows where the filter is missing.
type OtherwiseMeaning = Literal["skip", "answer", "either"]


class RuleStatus(IntEnum):
    """What the data show about one rule in one row."""

    OPEN = 0  # nothing beyond the values of the columns
    SKIPPED = 1  # the filters show that the follow-up does not apply
    MUST_APPLY = 2  # it has an answer, which restricts the missing filters
    MUST_SKIP = 3  # it is marked as not applicable, which restricts them too
    EQUALS_OTHERWISE = 4  # either it does not apply, or its answer equals `otherwise`
    RECORDED = 5  # the derived value is in the data, and restricts no missing part
    RESTRICTS = 6  # it is a class, which restricts the missing parts to a region
    EQUATION = 7  # it is a total, to which two or more missing parts add up


@dataclass(frozen=True)
class Rule:
    """A follow-up, which has a `condition`, or else a derived column, which has a `formula`.

    The model describes a follow-up's *potential* value, which is missing where the question does
    not apply. Every term reads `value` in place of the column `name`. No expression here reads a
    derived column, and each reads a follow-up only through its `value`.

    `otherwise` is NaN if skipped cells stay empty. `tolerance` is the rounding error of a derived
    column's recorded values. A rule that `is_inferred` from the data restricts imputations, but
    changes no estimand of the user's formula.
    """

    name: str
    description: str
    value: Expr
    condition: Expr | None = None
    otherwise: float = float("nan")
    otherwise_meaning: OtherwiseMeaning = "skip"
    formula: Expr | None = None
    tolerance: float = 0.0
    is_inferred: bool = False

    @property
    def status_column(self) -> str:
        return format_status_column(self.name)

    @property
    def recorded_column(self) -> str:
        return format_recorded_column(self.name)


def format_status_column(name: str) -> str:
    """The table's column of each row's `RuleStatus`."""
    return f"status({name})"


def format_recorded_column(name: str) -> str:
    """The table's column of a derived column's recorded values, with 0 where there is none."""
    return f"recorded({name})"
