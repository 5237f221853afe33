"""A tree of plain data and arrays, as JSON that refers to one byte buffer and to variables."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

type Tree = dict[str, Any]

ALIGNMENT = 64
_PORTABLE_DTYPE_PATTERN = re.compile(
    r"[<>|](b1|[iu][1248]|f[248]|c8|c16|[mM]8(\[\w+\])?|[SU][1-9]\d*)"
)


@dataclass(frozen=True, eq=False)
class Variable:
    """An array that is stored as the netCDF variable `path`, and read back as a plain array.

    `coordinates` label the last dimension. They and `description` are for other programs.
    """

    path: str
    dimensions: tuple[str, ...]
    values: np.ndarray
    coordinates: Mapping[str, Sequence[str] | np.ndarray] = field(default_factory=dict)
    description: str = ""


class SerializedTree(NamedTuple):
    manifest: bytes
    buffer: bytes
    variables: list[Variable]


def is_portable_dtype(dtype: Any) -> bool:
    """Whether an array of `dtype` is fully described by its bytes, on any machine."""
    return isinstance(dtype, np.dtype) and _PORTABLE_DTYPE_PATTERN.fullmatch(dtype.str) is not None


def parse_portable_dtype(text: str) -> np.dtype:
    if not _PORTABLE_DTYPE_PATTERN.fullmatch(text):
        raise ValueError(f"an array cannot have the type {text!r}")
    return np.dtype(text)


def create_json_encoder(default: Callable[[Any], Any] | None = None) -> Callable[[Any], bytes]:
    """A function that returns compact UTF-8 JSON, in which a surrogate code point is unchanged."""
    encoder = json.JSONEncoder(
        default=default, ensure_ascii=False, allow_nan=False, separators=(",", ":")
    )
    return lambda value: encoder.encode(value).encode(errors="surrogatepass")


def serialize_tree(tree: Any) -> SerializedTree:
    buffer = bytearray()
    variables = []

    def encode_array(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Variable):
            if value.values.size:  # netCDF reads a dimension of length 0 as unlimited
                variables.append(value)
                return {"variable": value.path}
            value = value.values
        parse_portable_dtype(value.dtype.str)
        buffer.extend(bytes(-len(buffer) % ALIGNMENT))
        offset = len(buffer)
        buffer.extend(value.tobytes())
        return {"array": value.dtype.str, "shape": value.shape, "offset": offset}

    manifest = create_json_encoder(encode_array)(tree)
    return SerializedTree(manifest, bytes(buffer), variables)


def deserialize_tree(
    manifest: bytes, buffer: Any, read_variable: Callable[[str], np.ndarray]
) -> Any:
    def decode_array(node: Tree) -> Any:
        if "variable" in node:
            return read_variable(node["variable"])
        if "array" not in node:
            return node
        dtype = parse_portable_dtype(node["array"])
        shape = node["shape"]
        return np.frombuffer(buffer, dtype, math.prod(shape), node["offset"]).reshape(shape)

    return json.loads(manifest.decode(errors="surrogatepass"), object_hook=decode_array)
