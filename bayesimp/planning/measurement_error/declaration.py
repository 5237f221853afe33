"""`MeasurementError`, and its checks against the formulas."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from bayesimp.data.recordings import Recording
from bayesimp.errors import ModelError, format_unknown_name_error
from bayesimp.formula.parser import Formula
from bayesimp.spec.model import MeasurementErrorOptions


@dataclass(frozen=True, eq=False, kw_only=True)
class MeasurementError:
    """How a column's recorded values differ from its true ones.

    Formulas then read the true value. Give `sd`, `replicates` or `validation`, or several of them.
    Errors are normal, and independent of each other and of every other column.

    Parameters
    ----------
    sd : float or str, optional
        The known SD of one recording's error, or the column that has it for each row.
    replicates : list of str, optional
        Columns with further recordings of the same true value. They may be mostly missing.
    validation : str, optional
        A column with the true value in some rows. The recording then has a calibration intercept
        and slope or, for categories, a probability of each misclassification.
    scale : {"units", "log"}, default "units"
        With "log", the error multiplies the true value, and `sd` is that of the log.

    Raises
    ------
    ModelError
        If an argument is invalid.

    Examples
    --------
    >>> import bayesimp as bi
    >>> errors = {"Wind": bi.MeasurementError(sd=1.5)}
    >>> data = bi.datasets.airquality()
    >>> model = bi.Model("Temp ~ Wind", data, conditionals="linear", measurement_error=errors)
    >>> [conditional.column for conditional in model.plan.conditionals]
    ['Wind', 'Temp', 'recorded(Wind)']
    """

    sd: float | str | None = None
    replicates: Sequence[str] | None = None
    validation: str | None = None
    scale: Literal["units", "log"] = "units"

    def __post_init__(self) -> None:
        MeasurementErrorOptions.from_arguments(**vars(self))


def parse_recordings(
    options: Mapping[str, MeasurementErrorOptions], column_names: Sequence[str]
) -> tuple[Recording, ...]:
    recordings = tuple(
        Recording(name, tuple(each.replicates or ()), each.sd, each.validation, each.scale == "log")
        for name, each in options.items()
    )
    names = []
    for recording in recordings:
        subject = f"measurement_error[{recording.column!r}]"
        _, *sources = recording.source_columns
        for name in (recording.column, *sources):
            if name not in column_names:
                error = format_unknown_name_error("column", name, column_names)
                raise ModelError(f"In {subject}: {error}")
        if not sources and recording.sd is None:
            raise ModelError(
                f"{subject} needs sd, replicates or validation. One recording cannot show the "
                "size of its own error."
            )
        for name in (recording.frame_column, recording.mean_column):
            if name in column_names:
                raise ModelError(
                    f"{subject} needs the name {name!r} for the recorded values, and the data have "
                    "such a column. Rename it."
                )
        names += [recording.column, *recording.replicates, *filter(None, [recording.validation])]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ModelError(f"{repeated[0]!r} is named twice in measurement_error. Keep one of them.")
    return recordings


def get_source_columns(recordings: Sequence[Recording]) -> set[str]:
    """The columns that describe an error, which no `.` or automatic choice may take."""
    return {name for recording in recordings for name in recording.source_columns}


def check_recorded_columns(
    recordings: Sequence[Recording],
    formulas: Sequence[Formula],
    modelled_columns: Collection[str],
    censored_columns: Collection[str],
) -> None:
    for recording in recordings:
        name = recording.column
        if use := _find_exact_use(name, formulas, censored_columns):
            raise ModelError(
                f"{name!r} is {use}, which cannot be measured with error. Remove it from "
                "measurement_error."
            )
        if name not in modelled_columns:
            raise ModelError(
                f"measurement_error names {name!r}, which is not in the model. Add it to a formula "
                "or to auxiliary, or remove it."
            )
        for source in (*recording.replicates, recording.validation):
            if source in modelled_columns:
                raise ModelError(
                    f"{source!r} is a measurement of {name!r}, so it already informs the true "
                    "value. Remove it from the formulas and from auxiliary."
                )


def _find_exact_use(
    name: str, formulas: Sequence[Formula], censored_columns: Collection[str]
) -> str | None:
    """The role of the column, if that needs its exact values."""
    if name in censored_columns:
        return "a censored column"
    for formula in formulas:
        repeated = formula.repeated
        uses = {
            "part of Surv()": formula.survival.columns if formula.survival else (),
            "in strata()": formula.strata,
            "the id of a group": [each for ids in formula.groups.values() for each in ids],
            "part of p()": [formula.response, *formula.trials.columns] if formula.trials else (),
            "part of censored()": [formula.response] if formula.censoring else (),
            "the response, visit or arm of us()": (
                [formula.response, repeated.visit, repeated.by] if repeated else ()
            ),
        }
        for use, names in uses.items():
            if name in names:
                return use
    return None
