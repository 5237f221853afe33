"""An Arrow table as the bytes of an IPC stream, read without running other libraries' code."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

_EXTENSION_KEY = b"ARROW:extension:name"
# Of the same length, so that it can replace the key in a serialized schema.
_DISABLED_EXTENSION_KEY = b"arrow:extension:name"
# Arrow's canonical types and pandas' own, whose metadata is JSON or empty.
_TRUSTED_EXTENSIONS = {
    b"arrow.bool8",
    b"arrow.fixed_shape_tensor",
    b"arrow.json",
    b"arrow.opaque",
    b"arrow.uuid",
    b"arrow.variable_shape_tensor",
    b"pandas.interval",
    b"pandas.period",
}


def write_stream(table: pa.Table) -> np.ndarray:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def read_stream(stream: np.ndarray) -> pa.Table:
    """If any extension type is not trusted, every one is read as its storage type.

    Arrow passes the metadata of a registered type to its class, and some classes unpickle it.
    """
    data = stream.tobytes()
    reader = pa.BufferReader(data)
    pa.ipc.read_message(reader)
    schema_size = reader.tell()
    if _EXTENSION_KEY in data[:schema_size]:
        disabled = data[:schema_size].replace(_EXTENSION_KEY, _DISABLED_EXTENSION_KEY)
        schema = pa.ipc.read_schema(pa.py_buffer(disabled))
        if not set(_iter_extension_names(pa.struct(schema))) <= _TRUSTED_EXTENSIONS:
            data = disabled + data[schema_size:]
    table = pa.ipc.open_stream(data).read_all()
    table.validate(full=True)
    return table


def _iter_extension_names(data_type: pa.DataType) -> Iterator[bytes]:
    if pa.types.is_dictionary(data_type):
        data_type = data_type.value_type
    for field in map(data_type.field, range(data_type.num_fields)):
        if name := (field.metadata or {}).get(_DISABLED_EXTENSION_KEY):
            yield name
        yield from _iter_extension_names(field.type)
