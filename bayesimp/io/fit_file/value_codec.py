"""Python values as JSON, for a fixed list of types.

None, booleans, text and ordinary numbers stand for themselves. Anything else is a list that starts
with a tag. `losses` collects a description of whatever is not stored exactly.
"""

import datetime as dt
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from numbers import Integral, Real
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from bayesimp.io.fit_file.manifest import is_portable_dtype, parse_portable_dtype

MAX_DEPTH = 20

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_TIME_FIELDS = ("hour", "minute", "second", "microsecond")


def _make_field_getter(*names: str) -> Callable[[Any], list[Any]]:
    return lambda cell: [getattr(cell, name) for name in names]


def _encode_as_text(cell: Any) -> list[str]:
    return [str(cell)]


def _decode_timestamp(utc: np.datetime64, zone: dt.tzinfo | None) -> pd.Timestamp:
    timestamp = pd.Timestamp(np.datetime64(utc))
    return (
        timestamp
        if zone is None
        else timestamp.tz_localize(dt.UTC).tz_convert(validate_time_zone(zone))
    )


def validate_time_zone(zone: Any) -> dt.tzinfo:
    """Reject text, which pandas can interpret as the path of a file."""
    if not isinstance(zone, dt.tzinfo):
        raise ValueError(f"{zone!r} is not a time zone")
    return zone


# By tag: the type, the parts of a value, and the value from its parts.
CODECS: Mapping[str, tuple[type, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "int": (int, lambda cell: [hex(cell)], lambda text: int(text, 16)),
    "float": (float, _encode_as_text, float),
    "longdouble": (np.longdouble, _encode_as_text, np.longdouble),
    "complex": (complex, _make_field_getter("real", "imag"), complex),
    "decimal": (Decimal, _encode_as_text, Decimal),
    "fraction": (Fraction, _make_field_getter("numerator", "denominator"), Fraction),
    "bytes": (bytes, lambda cell: [cell.hex()], bytes.fromhex),
    "uuid": (UUID, _encode_as_text, UUID),
    "path": (type(Path()), lambda cell: [cell.as_posix()], Path),
    "NA": (type(pd.NA), _make_field_getter(), lambda: pd.NA),
    "NaT": (type(pd.NaT), _make_field_getter(), lambda: pd.NaT),
    "date": (dt.date, _make_field_getter("year", "month", "day"), dt.date),
    "time": (
        dt.time,
        _make_field_getter("fold", *_TIME_FIELDS, "tzinfo"),
        lambda fold, *parts: dt.time(*parts, fold=fold),
    ),
    "datetime": (
        dt.datetime,
        lambda cell: [cell.date(), cell.timetz()],
        dt.datetime.combine,
    ),
    "timedelta": (
        dt.timedelta,
        _make_field_getter("days", "seconds", "microseconds"),
        dt.timedelta,
    ),
    "offset": (dt.timezone, lambda zone: list(zone.__getinitargs__()), dt.timezone),
    "zone": (ZoneInfo, _make_field_getter("key"), ZoneInfo),
    "Timestamp": (pd.Timestamp, _make_field_getter("asm8", "tzinfo"), _decode_timestamp),
    "Timedelta": (pd.Timedelta, _make_field_getter("asm8"), pd.Timedelta),
    "Period": (
        pd.Period,
        _make_field_getter("ordinal", "freqstr"),
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "Interval": (pd.Interval, _make_field_getter("left", "right", "closed"), pd.Interval),
}
_TAGS = {cell_type: tag for tag, (cell_type, _, _) in CODECS.items()}


def encode_cell(cell: Any, losses: set[str], ancestor_ids: tuple[int, ...] = ()) -> Any:
    cell_type = type(cell)
    if cell is None or cell_type in (bool, str):
        return cell
    if (cell_type is int and abs(cell) <= 2**53) or (cell_type is float and math.isfinite(cell)):
        return cell
    if isinstance(cell, np.generic) and is_portable_dtype(cell.dtype):
        return ["numpy", cell.dtype.str, cell.tobytes().hex()]
    if cell_type is np.ndarray and is_portable_dtype(cell.dtype):
        return ["ndarray", cell.dtype.str, ["tuple", *cell.shape], cell.tobytes().hex()]
    if isinstance(cell, dt.tzinfo) and not _is_known_zone(cell):
        losses.add(
            f"a time zone of type {cell_type.__name__} is saved as an equivalent, or else as UTC"
        )
        return encode_cell(_to_supported_zone(cell), losses)
    if isinstance(cell, dt.datetime) and cell.tzinfo and not _is_known_zone(cell.tzinfo):
        cell = cell.astimezone(decode_cell(encode_cell(cell.tzinfo, losses)))
    tagged = (
        _decompose_value(cell)
        if len(ancestor_ids) < MAX_DEPTH and id(cell) not in ancestor_ids
        else None
    )
    if tagged is None:
        builtin = _to_builtin_value(cell)
        losses.add(f"values of type {cell_type.__name__} are saved as {type(builtin).__name__}")
        return encode_cell(builtin, losses, (*ancestor_ids, id(cell)))
    return [
        tagged[0],
        *(encode_cell(part, losses, (*ancestor_ids, id(cell))) for part in tagged[1]),
    ]


def _decompose_value(cell: Any) -> tuple[str, Any] | None:
    cell_type = type(cell)
    if cell_type in _TAGS:
        return _TAGS[cell_type], CODECS[_TAGS[cell_type]][1](cell)
    if cell_type is dict:
        return "dict", [part for pair in cell.items() for part in pair]
    if cell_type is np.ndarray and cell.dtype == object:
        return "objects", [cell.shape, *cell.flat]
    return (cell_type.__name__, cell) if cell_type in _COLLECTIONS.values() else None


def _is_known_zone(zone: dt.tzinfo) -> bool:
    return type(zone) is dt.timezone or (type(zone) is ZoneInfo and zone.key is not None)


def _to_supported_zone(zone: dt.tzinfo) -> dt.tzinfo:
    try:
        return ZoneInfo(zone.zone)  # type: ignore[attr-defined]  # as pytz has it
    except AttributeError, KeyError, TypeError, ValueError:
        return dt.timezone(zone.utcoffset(None) or dt.timedelta(0))


def _to_builtin_value(cell: Any) -> Any:
    """What the model would read in a cell: its number, or else its text."""
    try:
        if isinstance(cell, Real | Decimal):
            return int(cell) if isinstance(cell, Integral) else float(cell)
        if isinstance(cell, dict | list | tuple) and type(cell) not in (dict, list, tuple):
            return next(
                cell_type for cell_type in (dict, list, tuple) if isinstance(cell, cell_type)
            )(cell)
        return "".join(str(cell))  # str() can give a subclass
    except Exception:
        return object.__repr__(cell)


def decode_cell(node: Any) -> Any:
    if not isinstance(node, list):
        return node
    tag = node[0]
    parts = [decode_cell(part) for part in node[1:]]
    match tag:
        case "numpy":
            return np.frombuffer(bytes.fromhex(parts[1]), parse_portable_dtype(parts[0]))[0]
        case "ndarray":
            values = np.frombuffer(bytearray.fromhex(parts[2]), parse_portable_dtype(parts[0]))
            return values.reshape(parts[1])
        case "objects":
            return np.fromiter(parts[1:], object).reshape(parts[0])
        case "dict":
            return dict(zip(parts[::2], parts[1::2], strict=True))
    return _COLLECTIONS[tag](parts) if tag in _COLLECTIONS else CODECS[tag][2](*parts)
