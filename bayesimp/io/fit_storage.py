"""Saving and loading a result, with notices of what the file does not hold exactly."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Literal

from bayesimp.analysis.inference_data import get_sample_statistics
from bayesimp.analysis.notices import warn_of_changes
from bayesimp.analysis.posterior_cache import FitResult
from bayesimp.data.frames import get_column_names
from bayesimp.errors import DataError
from bayesimp.io.atomic_write import open_atomic, parse_path
from bayesimp.io.fit_file.container import write_container
from bayesimp.io.fit_file.contents import FitContents
from bayesimp.io.fit_file.fit_codec import encode_fit
from bayesimp.io.fit_file.overwrite_conflicts import find_fit_conflict
from bayesimp.io.fit_file.reading import open_fit_file
from bayesimp.io.fit_file.redaction import redact_frame, redact_where_clause
from bayesimp.io.readers.options import FORMATS_BY_SUFFIX
from bayesimp.sensitivity.shifted_draws import ShiftedDraws
from bayesimp.sensitivity.shifted_result import ShiftedResult


def save_result(
    result: FitResult,
    path: str | PathLike[str],
    keep_columns: Iterable[Hashable] | Literal["all"] | None,
    overwrite: bool,
) -> None:
    target = parse_path(path)
    if target.suffix.lower() in FORMATS_BY_SUFFIX:
        raise DataError(
            f"{target} names a table, and save writes the whole fit. End the name in .nc, or "
            "use export for completed data."
        )
    frame, notices = redact_frame(result.draws.joint, keep_columns)
    contents = FitContents.from_draws(result.draws)
    shift = contents.shift
    if shift is not None:
        omitted_names = {*get_column_names(result.draws.table.frame)} - {*get_column_names(frame)}
        terms = [redact_where_clause(term, omitted_names) for term in shift.terms]
        shift = replace(shift, terms=terms)
    contents = FitContents(contents.draws, shift, tuple(result.problems), tuple(notices))
    tree = encode_fit(contents, frame)
    groups = {"posterior": result.draws_by_row, "sample_stats": get_sample_statistics(result.draws)}
    find_conflict = partial(find_fit_conflict, contents, tree["frame"])
    with open_atomic(target, overwrite, find_conflict) as file:
        write_container(file, tree, groups)
    warn_of_changes(target, tree["notices"])


def load_result(path: str | PathLike[str]) -> FitResult:
    with open_fit_file(parse_path(path)) as contents:
        draws = contents.build_draws()
    warn_of_changes(path, contents.notices)
    if isinstance(draws, ShiftedDraws):
        return ShiftedResult(draws, contents.problems)
    return FitResult(draws, contents.problems)
