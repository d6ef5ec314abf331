"""Conversion between sensor types and protobuf messages."""

from enum import StrEnum
from typing import Any

from airtakt.core.errors import InputError
from airtakt.core.sensors.allocation import TableOffer
from airtakt.core.sensors.classes import Estimator, Objective, Rule, SensorClass, SensorLink
from airtakt.core.sensors.rules import PowerTable
from airtakt.core.sensors.tail import TailModel
from airtakt.v1 import sensors_pb2
from airtakt.wire.columns import read_columns, write_columns

_ENUMS: dict[str, dict[int, StrEnum]] = {
    "rule": {sensors_pb2.PowerRule.Value(f"POWER_RULE_{member.name}"): member for member in Rule},
    "objective": {
        sensors_pb2.PowerObjective.Value(f"POWER_OBJECTIVE_{member.name}"): member for member in Objective
    },
    "estimator": {
        sensors_pb2.TailEstimator.Value(f"TAIL_ESTIMATOR_{member.name}"): member for member in Estimator
    },
}
_NUMBERS = {name: {member: number for number, member in members.items()} for name, members in _ENUMS.items()}


def encode_class(spec: SensorClass) -> sensors_pb2.SensorClass:
    """Encode a sensor class with every field set."""
    numbers: dict[str, Any] = {
        "rule": _NUMBERS["rule"][spec.rule],
        "objective": _NUMBERS["objective"][spec.objective],
        "estimator": _NUMBERS["estimator"][spec.estimator],
    }
    return sensors_pb2.SensorClass(
        name=spec.name,
        bandwidth_hz=spec.bandwidth_hz,
        packet_bits=spec.packet_bits,
        noise_dbm_per_hz=spec.noise_dbm_per_hz,
        max_power_w=spec.max_power_w,
        queue_limit_s=spec.queue_limit_s,
        violation_probability=spec.violation_probability,
        age_exponent=spec.age_exponent,
        age_cost_limit=spec.age_cost_limit,
        v_per_mw=spec.v_per_mw,
        **numbers,
    )


def decode_class(message: sensors_pb2.SensorClass) -> SensorClass:
    """Decode a sensor class; absent fields take their defaults. Raises `InputError` for an invalid field."""
    values: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    for name in _ENUMS.keys() & values.keys():
        if values[name] not in _ENUMS[name]:
            raise InputError(f"{name} is {values[name]}; use one of {', '.join(_ENUMS[name].values())}")
        values[name] = _ENUMS[name][values[name]]
    values["name"] = message.name
    return SensorClass(**values)


def encode_power_table(offer: TableOffer) -> sensors_pb2.GetPowerTableResponse:
    """Encode a power table with its version and infeasible limits."""
    table = offer.table
    layers, rows, columns = table.airtime_s.shape
    message = sensors_pb2.GetPowerTableResponse(
        layers=layers,
        rows=rows,
        columns=columns,
        version=offer.version,
        out_of_reach=offer.out_of_reach,
        nat_airtime_s=table.link.nat_airtime_s,
        noise_w=table.link.noise_w,
        max_power_w=table.link.max_power_w,
        gap_step_s=table.gap_step_s,
        queue_step_s=table.queue_step_s,
        first_gain_db=table.first_gain_db,
        gain_step_db=table.gain_step_db,
        deadline_s=table.deadline_s,
        keeps_deadline=table.keeps_deadline,
    )
    write_columns({"airtime_s": table.airtime_s}, message)
    return message


def decode_power_table(message: sensors_pb2.GetPowerTableResponse) -> TableOffer:
    """Decode a power table with its version and infeasible limits."""
    table = PowerTable(
        airtime_s=read_columns(message)["airtime_s"].reshape(message.layers, message.rows, message.columns),
        link=SensorLink(
            nat_airtime_s=message.nat_airtime_s, noise_w=message.noise_w, max_power_w=message.max_power_w
        ),
        gap_step_s=message.gap_step_s,
        queue_step_s=message.queue_step_s,
        first_gain_db=message.first_gain_db,
        gain_step_db=message.gain_step_db,
        deadline_s=message.deadline_s,
        keeps_deadline=message.keeps_deadline,
    )
    return TableOffer(table, message.version, tuple(message.out_of_reach))


def encode_tail_model(sensor_class: str, model: TailModel) -> sensors_pb2.TailModel:
    """Encode the tail model of `sensor_class`."""
    return sensors_pb2.TailModel(
        sensor_class=sensor_class,
        threshold=model.threshold,
        tail_probability=model.tail_probability,
        scale=model.scale,
        shape=model.shape,
        shortest_gap_s=model.shortest_gap_s,
        exceedances=model.exceedances,
    )


def decode_tail_model(message: sensors_pb2.TailModel) -> TailModel:
    """Decode a tail model, without its class name."""
    return TailModel(
        threshold=message.threshold,
        tail_probability=message.tail_probability,
        scale=message.scale,
        shape=message.shape,
        shortest_gap_s=message.shortest_gap_s,
        exceedances=message.exceedances,
    )
