import struct
from dataclasses import fields

import numpy as np
import pytest

from airtakt.core.errors import InputError
from airtakt.core.inventory import Binding, Device, Requirement, Role
from airtakt.core.rounds import Plan, Protection, RoundOutcome, RoundRequest
from airtakt.core.table import ColumnTable
from airtakt.core.telemetry import Packets, Radio, Telemetry
from airtakt.v1 import controller_pb2, inventory_pb2, telemetry_pb2
from airtakt.wire import convert
from airtakt.wire.columns import read_table

TABLES = {
    field.name: type(field.default) for field in fields(Telemetry) if isinstance(field.default, ColumnTable)
}
HEADER = {"source": "gnb", "epoch": 3, "sequence": 9, "complete_until_s": 2.5, "names": ("a", "b")}


@pytest.mark.parametrize(("name", "table_type"), TABLES.items())
def test_every_column_round_trips(name, table_type):
    columns = {
        column: [max(spec.low, 0), 1 if column == "device" else min(spec.high, 7)]
        for column, spec in table_type.get_columns().items()
    }
    message = convert.encode_telemetry(Telemetry(**HEADER, **{name: table_type(**columns)}))

    table = getattr(message, name)
    assert {field.name: list(getattr(table, field.name)) for field in table.DESCRIPTOR.fields} == columns
    decoded = convert.decode_telemetry(message)
    assert {column: values.tolist() for column, values in vars(getattr(decoded, name)).items()} == columns
    assert {key: getattr(decoded, key) for key in HEADER} == HEADER


def test_unmeasured_columns_are_omitted_and_decode_as_nan():
    radio = Radio(device=[0, 1], direction=[0, 0], end_s=[1, 1], interval_s=[1, 1], cqi=[np.nan, 0])
    message = convert.encode_telemetry(Telemetry(**HEADER, radio=radio))

    assert not message.radio.sinr_db
    decoded = convert.decode_telemetry(message).radio
    assert np.isnan(decoded.sinr_db).all()
    np.testing.assert_array_equal(decoded.cqi, [np.nan, 0])


def test_unpacked_and_fragmented_columns_are_decoded():
    unpacked_devices = struct.pack("<BiBi", 1 << 3 | 5, 1, 1 << 3 | 5, 0)
    fragments = [telemetry_pb2.Packets(sent_s=[time_s]).SerializeToString() for time_s in (0.5, 1.5)]
    packets = read_table(Packets, telemetry_pb2.Packets.FromString(unpacked_devices + b"".join(fragments)))
    assert (packets.device.tolist(), packets.sent_s.tolist()) == ([1, 0], [0.5, 1.5])


@pytest.mark.parametrize(
    ("packets", "cause"),
    [
        ({"device": [0, 1], "sent_s": [1]}, "sent_s has 1 values"),
        ({"device": [0], "sent_s": [np.inf]}, "sent_s is inf"),
        ({"device": [2], "sent_s": [1]}, "index into names"),
        ({"device": [0], "sent_s": [1], "direction": [256]}, "direction is 256"),
    ],
)
def test_invalid_columns_are_rejected(packets, cause):
    with pytest.raises(InputError, match=cause):
        convert.decode_telemetry(telemetry_pb2.Telemetry(**HEADER, packets=packets))


@pytest.mark.parametrize(
    "device",
    [
        Device(name="arm", role=Role.URLLC, requirement=Requirement(delay_bound_s=0.006, survival_time_s=0)),
        Device(name="cam", role=Role.LEARNER, bindings=(Binding(label="rnti:1:0x4601", source="gnb"),)),
        Device(name="probe", role=Role.SENSOR, sensor_class="slow"),
    ],
)
def test_devices_round_trip(device):
    assert convert.decode_device(convert.encode_device(device)) == device


def test_device_without_role_is_rejected():
    with pytest.raises(InputError, match="has no role"):
        convert.decode_device(inventory_pb2.Device(name="arm"))


@pytest.mark.parametrize("eligible", [None, (), ("a", "b")])
def test_requests_round_trip(eligible):
    widths = {"a": (8, 4), "b": (8,), "c": (8, 4)}
    request = RoundRequest(run="r", round=2, min_updates=1, eligible=eligible, bit_widths=widths)
    assert convert.decode_request(convert.encode_request(request)) == request


def test_absent_fields_have_documented_defaults():
    request = convert.decode_request(controller_pb2.PlanRoundRequest(run="r", min_updates=1))
    assert (request.model_bytes, request.timeout_s, request.eligible) == (2e6, 10, None)


def test_plans_and_outcomes_round_trip():
    plan = Plan(
        run="r",
        round=2,
        devices=("a", "b"),
        min_updates=1,
        download_bits=(8, 32),
        upload_bits=(4, 32),
        timeout_s=3,
        policy="p",
        protection=Protection.UNPROTECTED,
        reasons=("why",),
    )
    outcome = RoundOutcome(run="r", round=2, delay_s=1.5, counted=("b",), loss={"b": 0.25}, samples={"b": 7})
    assert convert.decode_plan(convert.encode_plan(plan)) == plan
    assert convert.decode_outcome(convert.encode_outcome(outcome)) == outcome
