"""The Arrow schema of recordings, and the conversion of batches that were stored with another schema.

Columns are matched by name. A new telemetry column needs a default, which applies to older recordings.
"""

from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa

from airtakt.core.errors import InputError
from airtakt.core.table import ColumnTable
from airtakt.core.telemetry import Telemetry

VERSION_KEY = b"airtakt.recording"
VERSION = 2
"""Version 2 adds the event `source_end` and the key `remove_sensor_classes`."""

SCALAR_TYPES = {"event": pa.string(), "recorded_s": pa.float64(), "detail": pa.string()}
TABLE_TYPES = {
    field.name: type(field.default) for field in fields(Telemetry) if isinstance(field.default, ColumnTable)
}
"""Tables and their columns are stored under their attribute names, which are public API."""
VECTOR_DTYPES = {"features": np.float32, "learner_cells": np.int64, "action": np.float64}


def _make_struct_type(table_type: type[ColumnTable]) -> pa.DataType:
    return pa.struct(
        {name: pa.from_numpy_dtype(spec.dtype) for name, spec in table_type.get_columns().items()}
    )


SCHEMA = pa.schema(
    {
        **SCALAR_TYPES,
        **{name: pa.list_(_make_struct_type(table_type)) for name, table_type in TABLE_TYPES.items()},
        **{name: pa.list_(pa.from_numpy_dtype(dtype)) for name, dtype in VECTOR_DTYPES.items()},
    },
    metadata={VERSION_KEY: str(VERSION)},
)


def check_version(schema: pa.Schema) -> None:
    """Raise `InputError` unless `schema` declares a recording version that this release reads."""
    version = (schema.metadata or {}).get(VERSION_KEY)
    if version is None:
        raise InputError("the Arrow stream is not an airtakt recording")
    if not (version.isdigit() and 1 <= int(version) <= VERSION):
        raise InputError(
            f"the recording has version {version.decode(errors='replace')}, but this release reads "
            f"versions 1 to {VERSION}; use the release that wrote it"
        )


def convert_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Convert `batch` to `SCHEMA`. Missing columns get their defaults; unknown columns are dropped.

    Raises `ArrowException`, `KeyError` or `ValueError` if it is corrupt or lacks a required column.
    """
    batch.validate(full=True)
    if batch.schema.equals(SCHEMA):
        return batch
    arrays = {}
    for field in SCHEMA:
        if field.name not in SCALAR_TYPES and field.name not in batch.schema.names:
            arrays[field.name] = pa.array([[]] * batch.num_rows, field.type)
        elif field.name in TABLE_TYPES:
            arrays[field.name] = _convert_table(batch[field.name], TABLE_TYPES[field.name])
        else:
            arrays[field.name] = batch[field.name].cast(field.type)
    return pa.record_batch(arrays, SCHEMA)


def decode_table(structs: pa.StructArray, table_type: type[ColumnTable]) -> Any:
    """Build a `table_type` from the fields of `structs` that it defines. The others get their defaults."""
    names = table_type.get_columns().keys() & {field.name for field in structs.type}
    return table_type(**{name: np.array(structs.field(name)) for name in names})


def _convert_table(lists: pa.ListArray, table_type: type[ColumnTable]) -> pa.ListArray:
    table, names = decode_table(lists.values, table_type), list(table_type.get_columns())
    structs = pa.StructArray.from_arrays([pa.array(getattr(table, name)) for name in names], names)
    return pa.ListArray.from_arrays(lists.offsets, structs)
