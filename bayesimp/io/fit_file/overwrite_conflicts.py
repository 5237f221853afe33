"""Whether a new fit or report can replace an existing file without `overwrite=True`."""

import hashlib
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from bayesimp.data.frames import get_column_names
from bayesimp.errors import DataError
from bayesimp.io.fit_file.contents import FitContents
from bayesimp.io.fit_file.frame_codec import decode_frame
from bayesimp.io.fit_file.manifest import Tree, serialize_tree
from bayesimp.io.fit_file.reading import open_fit_file
from bayesimp.io.fit_file.redaction import (
    OMITTED_KEY,
    get_index_names,
    get_source_frame,
    redact_plan,
)
from bayesimp.io.fit_file.schema import encode_record

# Runs with the same settings and different seeds stop at different lengths, within this ratio.
MAX_DRAW_COUNT_RATIO = 4

_REPORT_FOOTER = re.compile(rb"<!-- bayesimp model ([0-9a-f]{64}) sha256 [0-9a-f]{64} -->\n\Z")
_REPORT_FOOTER_SIZE = 161


def find_fit_conflict(new: FitContents, encoded_frame: Tree, path: Path) -> str | None:
    """None if `path` holds an earlier run of the analysis in `new`, and nothing more."""
    try:
        with open_fit_file(path) as old:
            old_hash = _hash_analysis(old)
    except DataError:
        return "is not a saved fit that this version can read"
    if old_hash != _hash_analysis(new):
        return "holds a fit of another model, other data or other deltas"
    new_frame = decode_frame(encoded_frame | {"data": encoded_frame["data"].values})
    if not _contains_frame(new_frame, get_source_frame(old.draws.joint)):
        return "holds columns, an index or attrs that the new file lacks (see keep_columns)"
    if new.problems and not old.problems:
        return "holds a converged fit, unlike the new one"
    if _count_draws(old) > MAX_DRAW_COUNT_RATIO * _count_draws(new):
        return f"holds {_count_draws(old):,} draws, against {_count_draws(new):,} new ones"
    return None


def append_report_footer(page: bytes, model_hash: str) -> bytes:
    """`page` and an HTML comment with `model_hash` and the page's checksum."""
    checksum = hashlib.sha256(page).hexdigest()
    return page + f"<!-- bayesimp model {model_hash} sha256 {checksum} -->\n".encode()


def find_report_conflict(model_hash: str, path: Path) -> str | None:
    """None if `path` holds an unedited report of the model with `model_hash`."""
    content = path.read_bytes()
    match = _REPORT_FOOTER.search(content, max(len(content) - _REPORT_FOOTER_SIZE, 0))
    if not match or content != append_report_footer(content[: match.start()], match[1].decode()):
        return "is not an unedited report from this version of bayesimp"
    return None if match[1].decode() == model_hash else "is the report of another model or data"


def hash_record(record: Any) -> str:
    """The SHA-256 of a record of the file format, or of a list of them."""
    manifest, buffer, _ = serialize_tree(encode_record(record))
    return hashlib.sha256(manifest + buffer).hexdigest()


def _hash_analysis(contents: FitContents) -> str:
    """The description of a delta is left out, because it depends on `keep_columns`."""
    table = contents.draws.table
    terms = contents.shift and [replace(term, description="") for term in contents.shift.terms]
    return hash_record([redact_plan(contents.draws.joint.plan, ()), table, table.source, terms])


def _count_draws(contents: FitContents) -> int:
    return math.prod(contents.draws.parameters.shape[:2])


def _contains_frame(new: pd.DataFrame, old: pd.DataFrame) -> bool:
    new_series = _get_named_series(new)
    old_series = _get_named_series(old)
    return old.attrs.keys() <= {*new.attrs, OMITTED_KEY} and all(
        key in new_series and _are_values_equal(series, new_series[key])
        for key, series in old_series.items()
    )


def _get_named_series(frame: pd.DataFrame) -> dict[tuple[str, str], pd.Series]:
    """The columns and, unless it is the default one, the levels of the index."""
    index = frame.index
    series = {("column", name): frame.iloc[:, n] for n, name in enumerate(get_column_names(frame))}
    if index.name is not None or not index.equals(pd.RangeIndex(len(frame))):
        for position, name in enumerate(get_index_names(index)):
            level = index.set_names([None] * index.nlevels).get_level_values(position)
            series["index", name] = level.to_series()
    return series


def _are_values_equal(first: pd.Series, second: pd.Series) -> bool:
    """The dtypes may differ in their unused categories."""
    if first.dtype != second.dtype:
        first = first.astype(object)
        second = second.astype(object)
    return first.reset_index(drop=True).equals(second.reset_index(drop=True))
