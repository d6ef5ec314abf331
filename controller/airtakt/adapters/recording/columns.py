"""Converts events to and from Arrow rows: arrays in nested columns, everything else as JSON in `detail`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from airtakt.adapters.recording.schema import (
    SCALAR_TYPES,
    SCHEMA,
    TABLE_TYPES,
    VECTOR_DTYPES,
    convert_batch,
    decode_table,
)
from airtakt.core.decision import Decision
from airtakt.core.events import Event, PlannedRound
from airtakt.core.features.observation import Observation
from airtakt.core.rounds import Plan, RoundRequest
from airtakt.core.telemetry import Telemetry
from airtakt.wire.event_json import EVENT_NAMES, EVENT_TYPES, decode_record, encode_json, map_to_attributes

Row = dict[str, Any]


class RecordedEvent(NamedTuple):
    """An event with the time at which it was recorded."""

    recorded_s: float
    """On the recorder's wall clock. It paces a replay; no decision depends on it."""
    event: Event


def encode_row(event: Event, recorded_s: float) -> Row:
    """Return the row for `event`. It holds copies, so the caller may modify the event's arrays."""
    row: Row = {"event": EVENT_NAMES[type(event)], "recorded_s": recorded_s}
    detail: object = event
    match event:
        case Telemetry():
            for name in TABLE_TYPES:
                if len(table := getattr(event, name)):
                    row[name] = {key: values.copy() for key, values in vars(table).items()}
        case PlannedRound(request=request, decision=decision):
            row["action"] = np.array(decision.action)
            if observation := decision.observation:
                row["features"] = observation.features.flatten()
                row["learner_cells"] = np.array(observation.cell)
            detail = {
                "request": request,
                "plan": decision.plan,
                "eligible": decision.eligible,
                "shadow": decision.shadow,
                "stale_sources": event.stale_sources,
                "features_shape": observation and observation.features.shape,
            }
    return row | {"detail": encode_json(detail)}


def count_row_bytes(row: Row) -> int:
    """Return the uncompressed size of `row`."""
    arrays = [values for name in TABLE_TYPES for values in row.get(name, {}).values()]
    arrays += [row[name] for name in VECTOR_DTYPES if name in row]
    return len(row["detail"]) + sum(int(array.nbytes) for array in arrays)


def build_record_batch(rows: Sequence[Row]) -> pa.RecordBatch:
    """Combine `rows` into one batch with `SCHEMA`."""
    arrays = {name: pa.array([row[name] for row in rows], type_) for name, type_ in SCALAR_TYPES.items()}
    for name, table_type in TABLE_TYPES.items():
        parts, columns = [row[name] for row in rows if name in row], table_type.get_columns()
        children = [
            _concatenate_arrays([part[key] for part in parts], spec.dtype) for key, spec in columns.items()
        ]
        lengths = [len(next(iter(row[name].values()))) if name in row else 0 for row in rows]
        arrays[name] = _make_list_array(lengths, pa.StructArray.from_arrays(children, list(columns)))
    for name, dtype in VECTOR_DTYPES.items():
        parts = [row.get(name, ()) for row in rows]
        arrays[name] = _make_list_array(list(map(len, parts)), _concatenate_arrays(parts, dtype))
    return pa.record_batch(arrays, SCHEMA)


def _concatenate_arrays(parts: list[Any], dtype: Any) -> pa.Array:
    return pa.array(np.concatenate([np.zeros(0, dtype), *filter(len, parts)], dtype=dtype))


def _make_list_array(lengths: list[int], values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(np.cumsum([0, *lengths], dtype=np.int32), values)


def decode_events(batch: pa.RecordBatch) -> Iterator[RecordedEvent]:
    """Yield the events of `batch`.

    Raises `ArrowException`, `KeyError`, `TypeError` or `ValueError` if it is corrupt.
    """
    batch = convert_batch(batch)
    offsets = {name: batch[name].offsets.to_pylist() for name in (*TABLE_TYPES, *VECTOR_DTYPES)}
    vectors = {name: np.array(batch[name].values) for name in VECTOR_DTYPES}
    tables = {name: decode_table(batch[name].values, table_type) for name, table_type in TABLE_TYPES.items()}
    scalars = zip(*(batch[name].to_pylist() for name in ("event", "recorded_s", "detail")), strict=True)
    for index, (event_name, recorded_s, text) in enumerate(scalars):
        slices = {name: slice(*bounds[index : index + 2]) for name, bounds in offsets.items()}
        event_type, detail = EVENT_TYPES[event_name], orjson.loads(text)
        event: Event
        if event_type is Telemetry:
            header = map_to_attributes(Telemetry, detail) | {
                key: tuple(detail.get(key, ())) for key in ("names", "identities")
            }
            event = Telemetry(**header, **{name: table.take(slices[name]) for name, table in tables.items()})
        elif event_type is PlannedRound:
            event = _decode_planned_round(detail, {name: vectors[name][slices[name]] for name in vectors})
        else:
            event = decode_record(event_type, detail)
        yield RecordedEvent(recorded_s, event)


def _decode_planned_round(detail: dict[str, Any], vectors: dict[str, Any]) -> PlannedRound:
    shape, shadow = detail.get("features_shape"), detail.get("shadow")
    decision = Decision(
        plan=decode_record(Plan, detail["plan"]),
        eligible=tuple(detail["eligible"]),
        action=vectors["action"],
        observation=shape and Observation(vectors["features"].reshape(shape), vectors["learner_cells"]),
        shadow=None if shadow is None else tuple(shadow),
    )
    request = decode_record(RoundRequest, detail["request"])
    return PlannedRound(request, decision, tuple(detail.get("stale_sources", ())))
