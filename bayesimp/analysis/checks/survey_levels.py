"""The levels of predictors for which a survey design gives no estimate or no variance."""

from collections.abc import Iterator, Sequence

import numpy as np

from bayesimp.analysis.column_roles import has_levels
from bayesimp.data.survey_sample import SurveySample
from bayesimp.data.table import Table, format_number_label
from bayesimp.errors import format_name_list
from bayesimp.planning.records import Conditional


def iter_survey_level_notes(
    outcomes: Sequence[Conditional], table: Table, survey: SurveySample | None
) -> Iterator[str]:
    """`survey` has the rows of `table`.

    A level's scores sum to 0 at the estimate. Within one sampling unit they then add nothing to the
    design-based variance, however few they are.
    """
    if survey is None:
        return
    unweighted = []
    confined = []
    for name, column in table.columns.items():
        if column.derived or not any(
            name in each.parents and has_levels(each, table, name) for each in outcomes
        ):
            continue
        for value in np.unique(table.get_observed_values(name)):
            level = column.levels[int(value)] if column.levels else format_number_label(value)
            rows = np.flatnonzero((table.proxy_table.values[name] == value) & (survey.weights > 0))
            if not len(rows):
                unweighted.append(f"{name} = {level}")
            elif survey.variance.count_degrees_of_freedom(rows) == 0:
                confined.append(f"{name} = {level}")
    if unweighted:
        yield (
            f"Every survey weight is 0 where {format_name_list(unweighted)}, so only the prior "
            "informs a comparison with that level. Merge it with another."
        )
    if confined:
        yield (
            f"Each of these levels lies within one sampling unit: {format_name_list(confined)}. "
            "The design cannot estimate its variance, so the interval of a comparison with it can "
            "be far too narrow. Merge it with another level, unless it is only an adjustment."
        )
