"""The sentences of the methods draft on measurement error."""

from collections.abc import Iterator

import numpy as np

from bayesimp.data.frames import get_frame_column
from bayesimp.data.recordings import Recording
from bayesimp.display.report.phrases import join_phrases
from bayesimp.display.report.report_data import ReportData
from bayesimp.display.text_formatting import format_count


def describe_measurement_error(report_data: ReportData) -> Iterator[str]:
    recordings = report_data.table.recordings
    for recording in recordings:
        name = report_data.phrases.describe_column(recording.column)
        fault = "misclassification of" if recording.is_misclassified else "measurement error in"
        yield f"We corrected for {fault} {name} by treating its true values as unknowns."
        yield from _describe_error_model(recording, report_data)
    if recordings:
        yield (
            "Given the true values, the errors were assumed to be independent of each other and of "
            "all other variables (non-differential error)."
        )


def _describe_error_model(recording: Recording, report_data: ReportData) -> Iterator[str]:
    sources = []
    if recording.replicates:
        count = _count_recorded_rows(recording, recording.replicates, report_data)
        sources.append(f"replicate measurements of {count}")
    if recording.validation:
        count = _count_recorded_rows(recording, (recording.validation,), report_data)
        sources.append(f"a validation subsample of {count} whose true value was known")
    if recording.is_misclassified:
        yield f"The misclassification probabilities were estimated from {join_phrases(sources)}."
        return
    if recording.sd is None:
        spread = f"a standard deviation that was estimated from {join_phrases(sources)}"
    elif isinstance(recording.sd, str):
        column = report_data.phrases.describe_column(recording.sd)
        spread = f"a known standard deviation for each observation ({column})"
    else:
        spread = f"a known standard deviation of {recording.sd:g}"
    scale = " on the log scale" if recording.is_log else ""
    yield f"The errors were additive and normally distributed{scale}, with {spread}."
    if recording.sd is not None and sources:
        yield f"The model also used {join_phrases(sources)}."
    if recording.validation:
        yield "The validation data also gave a calibration intercept and slope for the measurement."


def _count_recorded_rows(
    recording: Recording, names: tuple[str, ...], report_data: ReportData
) -> str:
    """The rows, or for a cluster-level column the clusters, in which any of `names` is recorded."""
    table = report_data.table
    is_recorded = np.any([get_frame_column(table.frame, name).notna() for name in names], axis=0)
    count = len(np.unique(table.get_representative_rows(recording.column)[is_recorded]))
    is_cluster_level = recording.column in table.measurement_levels
    return format_count(count, "cluster" if is_cluster_level else "observation")
