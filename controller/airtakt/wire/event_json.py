"""The stored names and JSON keys of events. Recordings and the journal share them.

A stored string never changes. To rename an attribute, replace `"key"` in `STORED_KEYS` with
`key="new_attribute"`. A new attribute needs a default, which applies to data stored without its key.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar, get_args, get_type_hints

import orjson
from pydantic import TypeAdapter

from airtakt.core.controls import Controls, Hold, MaintenanceWindow
from airtakt.core.events import (
    BindingExpiry,
    EndedSource,
    FinishedRound,
    InventoryChange,
    PlannedRound,
    StartedRound,
)
from airtakt.core.inventory import Binding, Device, Requirement
from airtakt.core.rounds import Plan, RoundOutcome, RoundRequest
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.state.rnti_bindings import ExpiredLabel
from airtakt.core.telemetry import Telemetry

RecordT = TypeVar("RecordT")


def _map_keys(*same_as_attribute: str, **attribute_by_key: str) -> dict[str, str]:
    return {key: key for key in same_as_attribute} | attribute_by_key


EVENT_TYPES: dict[str, type[Any]] = {
    "telemetry": Telemetry,
    "inventory": InventoryChange,
    "plan": PlannedRound,
    "round_start": StartedRound,
    "outcome": FinishedRound,
    "source_end": EndedSource,
    "controls": Controls,
    "binding_expiry": BindingExpiry,
}
EVENT_NAMES = {event_type: name for name, event_type in EVENT_TYPES.items()}

STORED_KEYS: dict[type, dict[str, str]] = {
    Telemetry: _map_keys(
        "source",
        "epoch",
        "sequence",
        "complete_until_s",
        "final",
        "resumed",
        "names",
        "identities",
        "ran_restarted",
    ),
    InventoryChange: _map_keys("put", "remove", "sensor_classes", "remove_sensor_classes"),
    StartedRound: _map_keys("run", "round", "waited_s"),
    FinishedRound: _map_keys("outcome", "reward"),
    EndedSource: _map_keys("source"),
    BindingExpiry: _map_keys("labels"),
    ExpiredLabel: _map_keys("source", "label", "reason"),
    Controls: _map_keys("time_s", "hold", "windows"),
    Hold: _map_keys("start_s", "end_s", "reason"),
    MaintenanceWindow: _map_keys("device", "start_s", "end_s", "reason"),
    Device: _map_keys("name", "role", "requirement", "sensor_class", "bindings"),
    Binding: _map_keys("label", "source", "shared"),
    Requirement: _map_keys(
        *("delay_bound_s", "survival_time_s", "downlink_delay_bound_s"),
        *("availability", "sensitivity", "period_s"),
    ),
    SensorClass: _map_keys(
        *("name", "rule", "objective", "estimator", "bandwidth_hz", "packet_bits", "noise_dbm_per_hz"),
        *("max_power_w", "queue_limit_s", "violation_probability", "age_exponent", "age_cost_limit"),
        "v_per_mw",
    ),
    RoundRequest: _map_keys(
        *("run", "round", "min_updates", "model_bytes", "timeout_s", "eligible", "bit_widths"),
        *("delta_download_bits", "noise_tolerance", "remaining_rounds"),
    ),
    Plan: _map_keys(
        *("run", "round", "devices", "min_updates", "download_bits", "upload_bits", "start_after_s"),
        *("timeout_s", "policy", "fallback", "protection", "avoided_by_guard", "added_by_floor"),
        *("floor_deferred", "reasons", "upload_noise", "expected_download_bits", "expected_upload_bits"),
    ),
    RoundOutcome: _map_keys("run", "round", "delay_s", "counted", "timed_out", "loss", "samples"),
}
"""For each record type, the attribute that each JSON key holds. Arrays are stored in Arrow columns."""


def encode_json(value: object) -> bytes:
    """Serialize `value`, writing each record under its `STORED_KEYS`. NaN becomes null."""
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_PASSTHROUGH_DATACLASS
    return orjson.dumps(value, default=_convert_to_dict, option=options)


def decode_record(record_type: type[RecordT], stored: Mapping[str, Any]) -> RecordT:
    """Build a record from parsed JSON. Missing and null keys get their defaults; unknown keys are ignored.

    Raises `ValueError` if a required key is missing or a value is invalid.
    """
    record: RecordT = _get_adapter(record_type).validate_python(map_to_attributes(record_type, stored))
    return record


def map_to_attributes(record_type: type, stored: Any) -> Any:
    """Replace the stored keys of a record, or of a list of records, with attribute names, recursively."""
    if isinstance(stored, list):
        return [map_to_attributes(record_type, element) for element in stored]
    nested_types = _find_nested_types(record_type)
    return {
        attribute: map_to_attributes(nested_types[attribute], value) if attribute in nested_types else value
        for key, attribute in STORED_KEYS[record_type].items()
        if key in stored and (value := stored[key]) is not None
    }


def _convert_to_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    return {key: getattr(value, attribute) for key, attribute in STORED_KEYS[type(value)].items()}


_get_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


@cache
def _find_nested_types(record_type: type) -> dict[str, type]:
    return {
        attribute: candidate
        for attribute, annotation in get_type_hints(record_type).items()
        for candidate in (annotation, *get_args(annotation))
        if candidate in STORED_KEYS
    }
