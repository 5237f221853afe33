"""Which level of an outcome a coefficient or a probability refers to, as text."""

from collections.abc import Iterable

import pandas as pd

from bayesimp.families import Family
from bayesimp.planning.records import Conditional, Plan, Response

# In the `attrs` of a table whose coefficients are not log odds.
SCALE_KEY = "coefficient_scale"


def describe_levels(conditional: Conditional) -> str:
    """The event that the linear predictor makes more likely. Empty if there are no levels."""
    response = conditional.response
    return conditional.family.describe_levels(response.label, response.labels)


def describe_coefficients(conditionals: Iterable[Conditional]) -> list[str]:
    """A sentence for each of the `conditionals` whose outcome has levels."""
    return [
        f"Coefficients are for the {conditional.family.coefficient_scale} of {text}."
        for conditional in conditionals
        if (text := describe_levels(conditional))
    ]


def join_scales(conditionals: Iterable[Conditional]) -> str:
    """What the linear predictors are of the events in `join_levels`, such as "log odds"."""
    scales = (c.family.coefficient_scale for c in conditionals if describe_levels(c))
    return " or ".join(dict.fromkeys(scales))


def join_levels(conditionals: Iterable[Conditional]) -> str:
    return "; ".join(filter(None, map(describe_levels, conditionals)))


def label_coefficients(table: pd.DataFrame, conditionals: Iterable[Conditional]) -> pd.DataFrame:
    """Name the levels in `table.columns.name`, which prints above the row names."""
    conditionals = list(conditionals)
    table = table.rename_axis(columns=join_levels(conditionals) or None)
    if (scale := join_scales(conditionals)) not in ("", Family.coefficient_scale):
        table.attrs[SCALE_KEY] = scale
    return table


def format_coefficient_label(table: pd.DataFrame) -> str:
    """An axis label for a table from `label_coefficients`. Empty if no outcome has levels."""
    scale = table.attrs.get(SCALE_KEY, Family.coefficient_scale)
    return f"{scale.capitalize()} of {table.columns.name}" if table.columns.name else ""


def label_probability(response: Response) -> str | None:
    """`P(status = case)` for a binary outcome. With more levels, each row names its own."""
    return f"P({response.label} = {response.labels[1]})" if len(response.labels) == 2 else None


def label_trial_probability(response: Response) -> str | None:
    """As `label_probability`, for a result that gives a binomial outcome for one trial."""
    return f"{response.label} per trial" if response.trials else label_probability(response)


def has_named_levels(response: Response) -> bool:
    """Whether the outcome is binary, and not coded 0/1 or False/True, which imply the event."""
    return len(response.labels) == 2 and response.labels not in (("0", "1"), ("False", "True"))


def find_conditionals(plan: Plan, row_names: Iterable[str]) -> list[Conditional]:
    """The analysed conditionals that have a parameter among `row_names`."""
    names = set(row_names)
    return [
        conditional
        for conditional in plan.reported_conditionals
        if any(p.name in names for p in conditional.parameters)
    ]
