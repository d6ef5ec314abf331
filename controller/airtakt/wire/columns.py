"""Conversion between tables and protobuf messages, without a Python object per value.

A packed column of fixed-width numbers has the same wire encoding as a `bytes` field that holds a little-
endian array. Each table's message therefore has a wire-compatible type with `bytes` fields, which NumPy reads
and writes.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import Message
from numpy.typing import ArrayLike, NDArray

from airtakt.core.table import Column, ColumnTable

T = TypeVar("T", bound=ColumnTable)

_DTYPES: dict[int, np.dtype[Any]] = {
    FieldDescriptor.TYPE_DOUBLE: np.dtype("<f8"),
    FieldDescriptor.TYPE_FLOAT: np.dtype("<f4"),
    FieldDescriptor.TYPE_SFIXED32: np.dtype("<i4"),
    FieldDescriptor.TYPE_SFIXED64: np.dtype("<i8"),
}


@cache
def _make_bytes_message_type(descriptor: Descriptor) -> tuple[type[Message], dict[str, np.dtype[Any]]]:
    """Return the wire-compatible type with `bytes` fields, and the dtype of each column."""
    columns = [field for field in descriptor.fields if field.is_repeated and field.type in _DTYPES]
    file = descriptor_pb2.FileDescriptorProto(name="columns.proto", syntax="proto3")
    bytes_message = file.message_type.add(name="Columns")
    for field in columns:
        bytes_message.field.add(
            name=field.name, number=field.number, type="TYPE_BYTES", label="LABEL_OPTIONAL"
        )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    bytes_type = message_factory.GetMessageClass(pool.FindMessageTypeByName("Columns"))
    return bytes_type, {field.name: _DTYPES[field.type] for field in columns}


def count_rows(message: Message) -> int:
    """Return the length of the longest column, without decoding it."""
    return max([len(values) for field, values in message.ListFields() if field.is_repeated], default=0)


def read_columns(message: Message) -> dict[str, NDArray[Any]]:
    """Return the non-empty `double`, `float`, `sfixed32` and `sfixed64` columns as read-only arrays."""
    bytes_type, dtypes = _make_bytes_message_type(message.DESCRIPTOR)
    # Reserializing packs each column contiguously, however the sender encoded it.
    bytes_message = bytes_type.FromString(message.SerializeToString())
    return {field.name: np.frombuffer(data, dtypes[field.name]) for field, data in bytes_message.ListFields()}


def write_columns(columns: Mapping[str, ArrayLike], message: Message) -> None:
    """Add the columns to `message`."""
    bytes_type, dtypes = _make_bytes_message_type(message.DESCRIPTOR)
    bytes_message = bytes_type(
        **{name: np.asarray(values, dtypes[name]).tobytes() for name, values in columns.items()}
    )
    message.MergeFromString(bytes_message.SerializeToString())


def read_table(table_type: type[T], message: Message) -> T:
    """Decode `message` as a `table_type`. Raises `InputError` for invalid columns."""
    return table_type(**read_columns(message))


def write_table(table: ColumnTable, message: Message) -> None:
    """Add the columns of `table` to `message`, omitting those with no measured value."""
    columns = {name: getattr(table, name) for name in table.get_columns()}
    write_columns(
        {
            name: columns[name]
            for name, spec in table.get_columns().items()
            if _is_measured(columns[name], spec)
        },
        message,
    )


def _is_measured(values: NDArray[Any], spec: Column) -> bool:
    if spec.missing is None:
        return True
    return not (np.isnan(values) if values.dtype.kind == "f" else values == spec.missing).all()
