"""Conversion between core types and protobuf messages. The core types validate decoded values.

Fields are mapped explicitly, so renaming a Python attribute cannot change the wire format.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from google.protobuf.message import Message

from airtakt.core.errors import InputError
from airtakt.core.inventory import MAX_NAME_LENGTH, Binding, Device, Requirement, Role, check_name
from airtakt.core.rounds import FULL_BITS, Plan, Protection, RoundOutcome, RoundRequest
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.table import ColumnTable
from airtakt.core.telemetry import Telemetry
from airtakt.v1 import controller_pb2, inventory_pb2, telemetry_pb2
from airtakt.wire.columns import count_rows, read_table, write_table
from airtakt.wire.sensors import encode_class

_TABLES = {
    field.name: type(field.default) for field in fields(Telemetry) if isinstance(field.default, ColumnTable)
}
ROLE_NUMBERS = {role: inventory_pb2.Role.Value(f"ROLE_{role.name}") for role in Role}
_ROLES = {number: role for role, number in ROLE_NUMBERS.items()}
_PROTECTION_NUMBERS = {
    protection: controller_pb2.Protection.Value(f"PROTECTION_{protection.name}") for protection in Protection
}
_PROTECTIONS = {number: protection for protection, number in _PROTECTION_NUMBERS.items()}


def _get_present_fields(message: Message, *names: str) -> dict[str, Any]:
    """Return the optional fields that are set, so that the others take the core type's defaults."""
    return {name: getattr(message, name) for name in names if message.HasField(name)}


def encode_telemetry(batch: Telemetry) -> telemetry_pb2.Telemetry:
    """Encode `batch`, omitting empty tables."""
    message = telemetry_pb2.Telemetry(
        source=batch.source,
        epoch=batch.epoch,
        sequence=batch.sequence,
        complete_until_s=batch.complete_until_s,
        final=batch.final,
        resumed=batch.resumed,
        names=batch.names,
        identities=batch.identities,
        ran_restarted=batch.ran_restarted,
    )
    for name in _TABLES:
        if len(table := getattr(batch, name)):
            write_table(table, getattr(message, name))
    return message


def count_telemetry_rows(message: telemetry_pb2.Telemetry) -> int:
    """Return the total row count of all tables, without decoding them."""
    return sum(map(count_rows, _get_present_fields(message, *_TABLES).values()))


def decode_telemetry(message: telemetry_pb2.Telemetry) -> Telemetry:
    """Decode a batch. Raises `InputError` for invalid names or columns."""
    names = tuple(message.names[:])
    if names and not (
        all(names) and max(map(len, names)) <= MAX_NAME_LENGTH and "".join(names).isprintable()
    ):
        for name in names:
            check_name("one of the batch's names", name)
    tables: dict[str, Any] = {
        name: read_table(_TABLES[name], table)
        for name, table in _get_present_fields(message, *_TABLES).items()
    }
    return Telemetry(
        source=message.source,
        epoch=message.epoch,
        sequence=message.sequence,
        complete_until_s=message.complete_until_s,
        final=message.final,
        resumed=message.resumed,
        names=names,
        identities=tuple(message.identities[:]),
        ran_restarted=message.ran_restarted,
        **tables,
    )


def encode_device(device: Device) -> inventory_pb2.Device:
    """Encode `device` with its requirement and bindings."""
    return inventory_pb2.Device(
        name=device.name,
        role=ROLE_NUMBERS[device.role],
        requirement=_encode_requirement(device.requirement) if device.requirement else None,
        sensor_class=device.sensor_class,
        bindings=[
            inventory_pb2.Binding(label=binding.label, source=binding.source, shared=binding.shared)
            for binding in device.bindings
        ],
    )


def decode_device(message: inventory_pb2.Device) -> Device:
    """Decode a device. Raises `InputError` for an invalid field."""
    if message.role not in _ROLES:
        raise InputError(f"device {message.name[:40]!r} has no role; set one of {', '.join(Role)}")
    return Device(
        name=message.name,
        role=_ROLES[message.role],
        requirement=_decode_requirement(message.requirement) if message.HasField("requirement") else None,
        sensor_class=message.sensor_class,
        bindings=tuple(
            Binding(label=binding.label, source=binding.source, shared=binding.shared)
            for binding in message.bindings
        ),
    )


def _encode_requirement(requirement: Requirement) -> inventory_pb2.Requirement:
    return inventory_pb2.Requirement(
        delay_bound_s=requirement.delay_bound_s,
        survival_time_s=requirement.survival_time_s,
        downlink_delay_bound_s=requirement.downlink_delay_bound_s,
        availability=requirement.availability,
        sensitivity=requirement.sensitivity,
        period_s=requirement.period_s,
    )


def _decode_requirement(message: inventory_pb2.Requirement) -> Requirement:
    return Requirement(
        delay_bound_s=message.delay_bound_s,
        survival_time_s=message.survival_time_s,
        **_get_present_fields(message, "downlink_delay_bound_s", "availability", "sensitivity", "period_s"),
    )


def encode_change(
    put: Iterable[Device],
    remove: Iterable[str],
    sensor_classes: Iterable[SensorClass],
    remove_sensor_classes: Iterable[str],
    site: str = "",
) -> inventory_pb2.UpdateInventoryRequest:
    """Build the UpdateInventory request for `site`."""
    return inventory_pb2.UpdateInventoryRequest(
        site=site,
        put=map(encode_device, put),
        remove=remove,
        sensor_classes=map(encode_class, sensor_classes),
        remove_sensor_classes=remove_sensor_classes,
    )


def encode_request(request: RoundRequest, site: str = "") -> controller_pb2.PlanRoundRequest:
    """Build the PlanRound request for `site`, grouping learners with equal bit widths."""
    names_by_widths = defaultdict(list)
    for name, widths in request.bit_widths.items():
        names_by_widths[widths].append(name)
    return controller_pb2.PlanRoundRequest(
        site=site,
        run=request.run,
        round=request.round,
        min_updates=request.min_updates,
        model_bytes=request.model_bytes,
        timeout_s=request.timeout_s,
        eligible=None if request.eligible is None else controller_pb2.Learners(names=request.eligible),
        bit_widths=[
            controller_pb2.BitWidths(names=names, bits=bits) for bits, names in names_by_widths.items()
        ],
        delta_learners=request.delta_download_bits.keys(),
        delta_download_bits=request.delta_download_bits.values(),
        noise_tolerance=request.noise_tolerance,
        remaining_rounds=request.remaining_rounds,
    )


def decode_request(message: controller_pb2.PlanRoundRequest) -> RoundRequest:
    """Decode a PlanRound request. Raises `InputError` for an invalid field."""
    bit_widths: dict[str, tuple[int, ...]] = {}
    for group in message.bit_widths:
        if len(group.bits) > FULL_BITS:
            raise InputError(
                f"bit_widths lists {len(group.bits)} widths; list each of 1 to {FULL_BITS} once at most"
            )
        bit_widths |= dict.fromkeys(group.names[:], tuple(group.bits[:]))
    if len(message.delta_learners) != len(message.delta_download_bits):
        raise InputError("delta_learners and delta_download_bits differ in length; give one size per learner")
    return RoundRequest(
        run=message.run,
        round=message.round,
        min_updates=message.min_updates,
        eligible=tuple(message.eligible.names[:]) if message.HasField("eligible") else None,
        bit_widths=bit_widths,
        delta_download_bits=dict(zip(message.delta_learners[:], message.delta_download_bits[:], strict=True)),
        **_get_present_fields(message, "model_bytes", "timeout_s", "noise_tolerance", "remaining_rounds"),
    )


def encode_plan(plan: Plan) -> controller_pb2.Plan:
    """Encode `plan` as a `Plan` message."""
    return controller_pb2.Plan(
        run=plan.run,
        round=plan.round,
        devices=plan.devices,
        min_updates=plan.min_updates,
        download_bits=plan.download_bits,
        upload_bits=plan.upload_bits,
        start_after_s=plan.start_after_s,
        timeout_s=plan.timeout_s,
        policy=plan.policy,
        fallback=plan.fallback,
        protection=_PROTECTION_NUMBERS[plan.protection],
        avoided_by_guard=plan.avoided_by_guard,
        added_by_floor=plan.added_by_floor,
        floor_deferred=plan.floor_deferred,
        reasons=plan.reasons,
        upload_noise=plan.upload_noise,
        expected_download_bits=plan.expected_download_bits,
        expected_upload_bits=plan.expected_upload_bits,
    )


def decode_plan(message: controller_pb2.Plan) -> Plan:
    """Decode a `Plan` message."""
    return Plan(
        run=message.run,
        round=message.round,
        devices=tuple(message.devices),
        min_updates=message.min_updates,
        download_bits=tuple(message.download_bits),
        upload_bits=tuple(message.upload_bits),
        start_after_s=message.start_after_s,
        timeout_s=message.timeout_s,
        policy=message.policy,
        fallback=message.fallback,
        protection=_PROTECTIONS[message.protection],
        avoided_by_guard=tuple(message.avoided_by_guard),
        added_by_floor=tuple(message.added_by_floor),
        floor_deferred=tuple(message.floor_deferred),
        reasons=tuple(message.reasons),
        upload_noise=tuple(message.upload_noise),
        expected_download_bits=tuple(message.expected_download_bits),
        expected_upload_bits=tuple(message.expected_upload_bits),
    )


def encode_outcome(outcome: RoundOutcome, site: str = "") -> controller_pb2.FinishRoundRequest:
    """Build the FinishRound request for `site`."""
    return controller_pb2.FinishRoundRequest(
        site=site,
        run=outcome.run,
        round=outcome.round,
        delay_s=outcome.delay_s,
        counted=outcome.counted,
        timed_out=outcome.timed_out,
        loss=outcome.loss,
        samples=outcome.samples,
    )


def decode_outcome(message: controller_pb2.FinishRoundRequest) -> RoundOutcome:
    """Decode a FinishRound request. Raises `InputError` for an invalid field."""
    return RoundOutcome(
        run=message.run,
        round=message.round,
        delay_s=message.delay_s,
        counted=tuple(message.counted),
        timed_out=message.timed_out,
        loss=dict(message.loss),
        samples=dict(message.samples),
    )
