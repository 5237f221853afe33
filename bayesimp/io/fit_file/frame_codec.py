"""A DataFrame as Arrow tables, with a description of each dtype from which pandas' is rebuilt.

`Table.to_pandas` is not used: it changes several dtypes, and looks others up by names in the file.
Values that Arrow has no type for are stored as binary cells of JSON, by `value_codec`.
"""

import datetime as dt
import json
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from bayesimp.io.fit_file.arrow_stream import read_stream, write_stream
from bayesimp.io.fit_file.manifest import (
    Tree,
    Variable,
    create_json_encoder,
    is_portable_dtype,
    parse_portable_dtype,
)
from bayesimp.io.fit_file.value_codec import decode_cell, encode_cell, validate_time_zone

MASKED_ARRAY_TYPES = {
    "b": pd.arrays.BooleanArray,
    "i": pd.arrays.IntegerArray,
    "u": pd.arrays.IntegerArray,
    "f": pd.arrays.FloatingArray,
}
_NAMED_DTYPES = {"object": np.dtype(object), "longdouble": np.dtype(np.longdouble)}


class _Encoded(NamedTuple):
    values: pa.Array
    description: Tree


def encode_frame(frame: pd.DataFrame) -> tuple[Tree, list[str]]:
    """The tree, and a sentence for each part that it does not hold exactly."""
    losses: defaultdict[str, set[str]] = defaultdict(set)
    if type(frame) is not pd.DataFrame:
        losses["the data"].add(f"the {type(frame).__name__} is saved as a plain DataFrame")
    index = _encode_index(frame.index, losses["the index"])
    labels = _encode_index(frame.columns, losses["the column names"])
    columns = [
        _encode_array(series.array, losses[f"column {str(name)!r}"])
        for name, series in frame.items()
    ]
    names = [str(name).encode(errors="replace").decode() for name in frame.columns]
    table = pa.table([each.values for each in (*columns, index)], [*names, "__index__"])
    tree = {
        "data": Variable("bayesimp/frame", ("frame_byte",), write_stream(table)),
        "dtypes": [column.description for column in columns],
        "index": index.description,
        "labels": write_stream(pa.table({"labels": labels.values})),
        "label_index": labels.description,
        "attrs": encode_cell(frame.attrs, losses["attrs"]),
        "allows_duplicate_labels": frame.flags.allows_duplicate_labels,
    }
    return tree, [f"In {part}, {'; '.join(sorted(each))}." for part, each in losses.items() if each]


def decode_frame(tree: Tree) -> pd.DataFrame:
    *columns, index = (column.combine_chunks() for column in read_stream(tree["data"]).columns)
    labels = read_stream(tree["labels"]).column(0).combine_chunks()
    frame = assemble_frame(
        [_decode_array(*pair) for pair in zip(columns, tree["dtypes"], strict=True)],
        _decode_index(index, tree["index"]),
        _decode_index(labels, tree["label_index"]),
    )
    frame.attrs = decode_cell(tree["attrs"])
    frame.flags.allows_duplicate_labels = tree["allows_duplicate_labels"]
    return frame


def assemble_frame(arrays: list[Any], index: pd.Index, labels: pd.Index) -> pd.DataFrame:
    # Without an explicit dtype, pandas converts an object column of text to `str`.
    frame = pd.DataFrame(dict(enumerate(pd.Series(each, dtype=each.dtype) for each in arrays)))
    frame.index = index
    frame.columns = labels
    return frame


def build_index(values: Any, name: Any, frequency: str | None) -> pd.Index:
    index = pd.Index(values, values.dtype, copy=True, name=name, tupleize_cols=False)
    return type(index)(index, freq=frequency) if frequency else index


def merge_duplicate_levels(levels: pd.Index, codes: np.ndarray) -> tuple[pd.Index, np.ndarray]:
    """Distinct objects that were saved as their text can have become equal."""
    if levels.is_unique:
        return levels, codes.copy()
    level_codes, unique_levels = levels.factorize()
    return unique_levels, np.append(level_codes, -1)[codes]


def _encode_index(index: pd.Index, losses: set[str]) -> _Encoded:
    names = [encode_cell(name, losses) for name in index.names]
    if isinstance(index, pd.MultiIndex):
        pairs = zip(index.levels, index.codes, strict=True)
        values, levels = _encode_struct([_encode_codes(*pair, losses) for pair in pairs])
        return _Encoded(values, {"names": names, "levels": levels})
    values, dtype = _encode_array(index.array, losses)
    if isinstance(index, pd.RangeIndex):
        return _Encoded(values, {"names": names, "range": [index.start, index.stop, index.step]})
    frequency = _encode_frequency(index, losses)
    return _Encoded(values, {"names": names, "dtype": dtype, "frequency": frequency})


def _decode_index(values: pa.Array, description: Tree) -> pd.Index:
    names = [decode_cell(name) for name in description["names"]]
    if "range" in description:
        return pd.RangeIndex(*description["range"], name=names[0])
    if "levels" in description:
        pairs = zip(values.flatten(), description["levels"], strict=True)
        levels, codes = zip(*(_decode_codes(*pair) for pair in pairs), strict=True)
        return pd.MultiIndex(levels, codes, names=names)
    array = _decode_array(values, description["dtype"])
    return build_index(array, names[0], description["frequency"])


def _encode_frequency(index: pd.Index, losses: set[str]) -> str | None:
    if not isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) or index.freq is None:
        return None
    with suppress(ValueError):
        if not losses and pd.tseries.frequencies.to_offset(index.freqstr) == index.freq:
            return index.freqstr
    losses.add("the frequency is left out")
    return None


def _encode_struct(fields: list[_Encoded]) -> tuple[pa.Array, list[Tree]]:
    names = [str(number) for number in range(len(fields))]
    values = pa.StructArray.from_arrays([each.values for each in fields], names)
    return values, [each.description for each in fields]


def _encode_codes(levels: pd.Index, codes: np.ndarray, losses: set[str]) -> _Encoded:
    dictionary, description = _encode_index(levels, losses)
    if pa.types.is_dictionary(dictionary.type):  # IPC has no dictionary of dictionaries
        dictionary = pa.StructArray.from_arrays([dictionary], ["0"])
        description = {"wrapped": description}
    values = pa.DictionaryArray.from_arrays(np.maximum(codes, 0), dictionary, mask=codes < 0)
    return _Encoded(values, description)


def _decode_codes(values: pa.DictionaryArray, description: Tree) -> tuple[pd.Index, np.ndarray]:
    if "wrapped" in description:
        levels = _decode_index(values.dictionary.field(0), description["wrapped"])
    else:
        levels = _decode_index(values.dictionary, description)
    return merge_duplicate_levels(levels, values.indices.fill_null(-1).to_numpy())


def _encode_array(array: Any, losses: set[str]) -> _Encoded:
    """With its dtype if that is restored exactly, and otherwise as an object array."""
    if type(array) is pd.arrays.NumpyExtensionArray:
        array = np.asarray(array)
    if array.dtype != object:
        typed_losses: set[str] = set()
        with suppress(Exception):
            encoded = _encode_typed_array(array, typed_losses)
            if typed_losses or _decode_array(*encoded).dtype == array.dtype:
                losses |= typed_losses
                return encoded
        losses.add(f"the dtype {array.dtype} is saved as object")
        pairs = zip(array, pd.isna(array), strict=True)
        array = np.fromiter((None if is_missing else cell for cell, is_missing in pairs), object)
    return _Encoded(_encode_values(array, losses), {"kind": "numpy", "dtype": "object"})


def _encode_typed_array(array: Any, losses: set[str]) -> _Encoded:
    dtype = array.dtype
    description: Tree
    match dtype:
        case np.dtype():
            values = _encode_values(np.asarray(array), losses)
            name = dtype.str if is_portable_dtype(dtype) else dtype.type.__name__
            description = {"kind": "numpy", "dtype": name}
        case _ if type(array) in MASKED_ARRAY_TYPES.values():
            filled = array.to_numpy(dtype.numpy_dtype, na_value=dtype.type(0))
            values = pa.array(filled, mask=array.isna())
            description = {"kind": "masked"}
        case pd.StringDtype():
            values = _encode_values(array.to_numpy(object, na_value=None), losses)
            missing_value = encode_cell(dtype.na_value, losses)
            description = {"kind": "string", "storage": dtype.storage, "missing": missing_value}
        case pd.CategoricalDtype():
            values, categories = _encode_codes(dtype.categories, array.codes, losses)
            is_ordered = bool(dtype.ordered)
            description = {"kind": "categorical", "categories": categories, "ordered": is_ordered}
        case pd.DatetimeTZDtype():
            values = pa.array(np.asarray(array.tz_convert(None)), pa.timestamp(dtype.unit, "UTC"))
            description = {"kind": "zoned", "zone": encode_cell(dtype.tz, losses)}
        case pd.PeriodDtype():
            values = pa.array(array.asi8)
            description = {"kind": "period", "frequency": array.freqstr}
        case pd.IntervalDtype():
            ends = [_encode_array(end.array, losses) for end in (array.left, array.right)]
            values, dtypes = _encode_struct(ends)
            description = {"kind": "interval", "ends": dtypes, "closed": array.closed}
        case pd.SparseDtype():
            values, dense = _encode_array(array.to_dense(), losses)
            fill_value = encode_cell(dtype.fill_value, losses)
            description = {"kind": "sparse", "dense": dense, "fill": fill_value}
        case pd.ArrowDtype():
            # Through a stream, so that the caller sees the type that a reader gets.
            stream = write_stream(pa.table({"values": array.__arrow_array__()}))
            values = read_stream(stream).column(0).combine_chunks()
            description = {"kind": "arrow"}
        case _:
            raise TypeError(dtype)
    return _Encoded(values, description)


def _decode_array(values: pa.Array, description: Tree) -> Any:
    match description:
        case {"kind": "numpy", "dtype": name}:
            dtype = _NAMED_DTYPES[name] if name in _NAMED_DTYPES else parse_portable_dtype(name)
            return _decode_values(values).astype(dtype)
        case {"kind": "masked"}:
            filled = _decode_values(values.fill_null(pa.scalar(False).cast(values.type)))
            mask = _decode_values(values.is_null())
            return MASKED_ARRAY_TYPES[filled.dtype.kind](filled, mask, copy=True)
        case {"kind": "string", "storage": storage, "missing": missing}:
            return pd.array(_decode_values(values), pd.StringDtype(storage, decode_cell(missing)))
        case {"kind": "categorical", "categories": categories, "ordered": is_ordered}:
            levels, codes = _decode_codes(values, categories)
            return pd.Categorical.from_codes(codes, levels, is_ordered)
        case {"kind": "zoned", "zone": zone}:
            times = pd.array(_decode_values(values)).tz_localize(dt.UTC)
            return times.tz_convert(validate_time_zone(decode_cell(zone)))
        case {"kind": "period", "frequency": frequency}:
            ordinals = _decode_values(values)
            return pd.arrays.PeriodArray(ordinals, dtype=pd.PeriodDtype(frequency), copy=True)
        case {"kind": "interval", "ends": ends, "closed": closed}:
            left, right = map(_decode_array, values.flatten(), ends, strict=True)
            return pd.arrays.IntervalArray.from_arrays(left, right, closed)
        case {"kind": "sparse", "dense": dense, "fill": fill}:
            array = _decode_array(values, dense)
            return pd.arrays.SparseArray(
                array, dtype=pd.SparseDtype(array.dtype, decode_cell(fill))
            )
        case {"kind": "arrow"}:
            return pd.arrays.ArrowExtensionArray(values)
    raise ValueError(f"a column cannot be of the kind {description['kind']!r}")


def _encode_values(values: np.ndarray, losses: set[str]) -> pa.Array:
    """Numbers, times and text in their Arrow type, and anything else as JSON cells."""
    with suppress(pa.ArrowNotImplementedError, UnicodeEncodeError):
        if values.dtype.kind in "biufmM":
            return pa.array(values)
        if values.dtype == object and set(map(type, values)) <= {str, type(None)}:
            return pa.array(values, pa.large_string())
    encode_json = create_json_encoder()
    return pa.array([encode_json(encode_cell(cell, losses)) for cell in values], pa.large_binary())


def _decode_values(values: pa.Array) -> np.ndarray:
    if not pa.types.is_large_binary(values.type):
        return values.to_numpy(zero_copy_only=False)
    text = b",".join(values.to_pylist()).decode(errors="surrogatepass")
    return np.fromiter(map(decode_cell, json.loads(f"[{text}]")), object, len(values))
