"""The options of `SurveyDesign`, which are also the table `[survey]` of a model file."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from bayesimp.spec.flags import Flag
from bayesimp.spec.validation import Expects, Options
from bayesimp.spec.value_types import (
    Boolean,
    ColumnList,
    expect_integer,
    to_list,
    to_scalar,
)


def _is_positive(value: float) -> bool:
    return 0 < value < math.inf


_ColumnName = Annotated[str, Expects("a column's name", toml="a column's name in quotes")]
_ReplicateType = Annotated[
    Literal["BRR", "Fay", "JK1", "JK2", "JKn", "bootstrap", "successive-difference", "other"],
    Expects(),
]
_Rho = Annotated[
    int | float,
    Expects("a number from 0 to below 1", convert=to_scalar, check=lambda value: 0 <= value < 1),
]
_Scale = Annotated[int | float, Expects("a positive number", convert=to_scalar, check=_is_positive)]
_Scales = Annotated[
    list[_Scale], Expects("a list of positive numbers, one for each replicate", convert=to_list)
]


@dataclass(frozen=True, kw_only=True, eq=False)
class SurveyOptions(Options):
    """`planning.survey_design` checks them against each other and against the data."""

    weights: Annotated[_ColumnName | None, Flag("NAME", "the column of sampling weights")] = None
    strata: Annotated[ColumnList | None, Flag("COLUMN", "the strata of the first stage")] = None
    clusters: Annotated[ColumnList | None, Flag("COLUMN", "the sampling units of each stage")] = (
        None
    )
    fpc: Annotated[
        ColumnList | None,
        Flag("COLUMN", "for each stage, the population size or the sampling fraction"),
    ] = None
    single_cluster: Annotated[
        Annotated[Literal["error", "adjust", "certainty"], Expects()],
        Flag("NAME", "for a stratum with one cluster: {choices} (default: {default})"),
    ] = "error"
    replicate_weights: Annotated[
        ColumnList | None, Flag("COLUMN", 'their columns, or a pattern such as "repwt*"')
    ] = None
    replicate_type: Annotated[_ReplicateType | None, Flag("NAME", "{choices}")] = None
    rho: Annotated[_Rho | None, Flag("X", "the coefficient of Fay's method")] = None
    scale: _Scale | None = None
    replicate_scales: _Scales | None = None
    combined_weights: Boolean = True
    mse: Boolean = False
    degrees_of_freedom: Annotated[int, expect_integer(1)] | None = None
