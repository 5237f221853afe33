"""`Applicable`: the public description of a skip pattern."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Applicable:
    """The rows to which a follow-up question applies, and its value in the other rows.

    Parameters
    ----------
    when : dict or str
        By filter column, a value or a list of values, such as `{"employed": "yes"}`, or a
        condition such as "age >= 18 and sex == 'f'". A filter may be missing, and may itself be a
        follow-up or a derived column.
    otherwise : float or str, optional
        The value where the question does not apply: a number or a level, which may be a new one.
        By default, those cells stay empty in the completed data.

    Examples
    --------
    >>> import bayesimp as bi
    >>> data = bi.datasets.airquality()
    >>> data["Ozone"] = data["Ozone"].where(data["Month"] > 5)
    >>> applicable = {"Ozone": bi.Applicable(when="Month > 5")}
    >>> model = bi.Model("Ozone ~ Wind", data, applicable=applicable, conditionals="linear")
    >>> model.plan.outcomes[0].cell_count
    122
    """

    when: Any
    otherwise: Any = None
