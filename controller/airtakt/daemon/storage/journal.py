"""Serializes events as journal entries.

Inventory changes and rounds are stored as their protobuf messages and an ended source as its name. Every
other event is stored as JSON, under the name and keys declared in `airtakt.wire.event_json`.
"""

import numpy as np
import orjson

from airtakt.core.decision import Decision
from airtakt.core.events import EndedSource, Event, FinishedRound, InventoryChange, PlannedRound
from airtakt.daemon.storage.store import EntryKind, JournalEntry
from airtakt.v1.controller_pb2 import FinishRoundRequest, Plan, PlanRoundRequest
from airtakt.v1.inventory_pb2 import UpdateInventoryRequest
from airtakt.wire import convert
from airtakt.wire.event_json import EVENT_NAMES, EVENT_TYPES, decode_record, encode_json
from airtakt.wire.inventory import decode_inventory_change, encode_inventory_change

_LENGTH_PREFIX_BYTES = 4


def encode_entry(event: Event) -> tuple[str, bytes]:
    """Return the kind and data of the journal entry for an event other than telemetry or a round."""
    match event:
        case InventoryChange():
            data = pack_inventory(event)
        case EndedSource():
            data = event.source.encode()
        case _:
            data = encode_json(event)
    return EVENT_NAMES[type(event)], data


def decode_entry(entry: JournalEntry) -> Event:
    """Return the event of `entry`. Raises `KeyError` for an unknown kind, `ValueError` for invalid data."""
    match entry.kind:
        case EntryKind.INVENTORY:
            return unpack_inventory(entry.data)
        case EntryKind.SOURCE_END:
            return EndedSource(entry.data.decode())
        case EntryKind.PLAN:
            request, plan = unpack_plan(entry.data)
            # The journal omits the policy's inputs and outputs, on which no state depends.
            decision = Decision(convert.decode_plan(plan), (), np.zeros(0), None)
            return PlannedRound(convert.decode_request(request), decision)
        case EntryKind.OUTCOME:
            return FinishedRound(convert.decode_outcome(FinishRoundRequest.FromString(entry.data)))
    event: Event = decode_record(EVENT_TYPES[entry.kind], orjson.loads(entry.data))
    return event


def pack_inventory(change: InventoryChange) -> bytes:
    """Serialize `change` as an `UpdateInventoryRequest`."""
    return encode_inventory_change(change).SerializeToString()


def unpack_inventory(data: bytes) -> InventoryChange:
    """Invert `pack_inventory`. Empty `data` gives an empty change."""
    return decode_inventory_change(UpdateInventoryRequest.FromString(data))


def pack_plan(request: PlanRoundRequest, plan: Plan) -> bytes:
    """Serialize the length-prefixed `request`, followed by `plan`."""
    request_data = request.SerializeToString()
    return len(request_data).to_bytes(_LENGTH_PREFIX_BYTES) + request_data + plan.SerializeToString()


def unpack_plan(data: bytes) -> tuple[PlanRoundRequest, Plan]:
    """Invert `pack_plan`."""
    end = _LENGTH_PREFIX_BYTES + int.from_bytes(data[:_LENGTH_PREFIX_BYTES])
    return PlanRoundRequest.FromString(data[_LENGTH_PREFIX_BYTES:end]), Plan.FromString(data[end:])
