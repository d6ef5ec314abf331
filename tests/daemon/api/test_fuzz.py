"""Fuzz tests of every RPC and parser. HYPOTHESIS_PROFILE=fuzz makes the run 50 times as long."""

import json
from contextlib import closing, suppress
from dataclasses import fields
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tests.support.hall import (
    DEVICES,
    NAMES,
    get_site_status,
    make_batch,
    make_outcome,
    make_request,
    run_rounds,
)
from tests.support.rpc_methods import METHODS

from airtakt.core.errors import InputError
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.table import ColumnTable
from airtakt.core.telemetry import Telemetry
from airtakt.daemon import config
from airtakt.daemon.attachments import Attachments
from airtakt.daemon.check import check_config
from airtakt.daemon.hosted_site import HostedSite
from airtakt.daemon.process import DaemonProcess
from airtakt.daemon.storage.store import Store, StoreError
from airtakt.v1.controller_pb2 import PlanRoundResponse
from airtakt.v1.telemetry_pb2 import ReportTelemetryRequest
from airtakt.wire import convert
from airtakt.wire.address import Address

REJECTION_CODES = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
}
METHODS_BY_NAME = {method.name: method for method in METHODS}
reduced_examples = settings(
    max_examples=settings().max_examples // 4, suppress_health_check=list(HealthCheck)
)
sequence_numbers = count(1)

TEXT = st.sampled_from([*NAMES, "job", "gnb", "default", "balanced", "random:0", ""]) | st.text(max_size=8)
REAL = st.sampled_from([0, 1e-300, 1e-6, 0.5, 1, 3, 1e7]) | st.floats()
SCALARS = {
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_DOUBLE: REAL,
    Field.CPPTYPE_FLOAT: st.floats(width=32),
    Field.CPPTYPE_ENUM: st.integers(-1, 6),
    Field.CPPTYPE_INT32: st.integers(0, 8) | st.integers(-(2**31), 2**31 - 1),
    Field.CPPTYPE_INT64: st.integers(0, 8) | st.integers(-(2**63), 2**63 - 1),
    Field.CPPTYPE_UINT32: st.integers(0, 2**32 - 1),
    Field.CPPTYPE_UINT64: st.integers(0, 2**64 - 1),
    Field.CPPTYPE_STRING: TEXT,
}


def generate_values(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(*map(generate_values, field.message_type.fields), max_size=3)
    element = SCALARS.get(field.cpp_type) if not field.message_type else generate_messages(field.message_type)
    element = st.binary(max_size=20) if field.type == Field.TYPE_BYTES else element
    return st.lists(element, max_size=3) if field.is_repeated else element


def generate_messages(descriptor):
    return st.fixed_dictionaries(
        {}, optional={field.name: generate_values(field) for field in descriptor.fields}
    )


def make_valid_request(name):
    """Return a valid request to mutate: most random messages fail the first validation check."""
    plan = {"run": "job", "round": next(sequence_numbers), "min_updates": 2}
    batch = convert.encode_telemetry(make_batch(next(sequence_numbers)))
    content = {
        "PlanRound": plan,
        "FinishRound": {"run": "job", "round": 0, "delay_s": 1, "counted": ["cam-7"]},
        "ReportTelemetry": {"batch": batch},
        "StreamTelemetry": {"batch": batch},
        "UpdateInventory": {"put": map(convert.encode_device, DEVICES[:3])},
        "AllocatePower": {"sensors": ["probe"], "queue_delay_s": [0.1], "gain_lin": [1e-9]},
        "ExchangeTails": {"sensors": ["probe"], "samples": [900], "threshold": [4], "exceedances": [9]}
        | {"excess_sum": [9], "excess_square_sum": [18]},
        "SetPolicy": {"name": "random"},
        "EndSource": {"source": "gnb"},
    }
    return METHODS_BY_NAME[name].request_type(**content.get(name, {}))


def mutate_field(message, data):
    field = data.draw(st.sampled_from(list(message.DESCRIPTOR.fields)))
    current_value = getattr(message, field.name)
    if (
        field.message_type
        and not field.message_type.GetOptions().map_entry
        and (current_value or not field.is_repeated)
    ):
        mutate_field(current_value[0] if field.is_repeated else current_value, data)
    elif field.is_repeated and current_value and not field.message_type:
        current_value[-1] = data.draw(SCALARS[field.cpp_type])
    else:
        message.ClearField(field.name)
        message.MergeFrom(type(message)(**{field.name: data.draw(generate_values(field))}))


@st.composite
def generate_valid_batches(draw):
    """Generate batches with arbitrary values within each column's valid range."""
    tables = {}
    for entry in (entry for entry in fields(Telemetry) if isinstance(entry.default, ColumnTable)):
        rows, columns = draw(st.integers(0, 4)), {}
        for name, spec in entry.default.get_columns().items() if rows else ():
            low, high = spec.low, len(NAMES) - 1 if name == "device" else spec.high
            typical = st.integers(max(int(low), 0), int(min(high, 3))) if high >= 0 else st.just(high)
            extreme = st.floats(low, high) if spec.dtype.kind == "f" else st.integers(int(low), int(high))
            if spec.missing is None or draw(st.booleans()):
                columns[name] = draw(st.lists(typical | extreme, min_size=rows, max_size=rows))
        tables[entry.name] = columns
    header = {
        "source": draw(st.sampled_from(["gnb", "other"])),
        "epoch": draw(st.sampled_from([0, 0, next(sequence_numbers)])),
        "sequence": next(sequence_numbers),
        "complete_until_s": draw(st.floats(0, 5) | st.floats(-1e11, 1e11)),
        "final": draw(st.booleans()),
    }
    return header | tables | {"names": NAMES}


@pytest.fixture(scope="module")
def fuzz_target(tmp_path_factory):
    """A daemon that must log no exception, and must restart after SIGKILL at teardown."""
    state_dir = tmp_path_factory.mktemp("fuzz")
    with DaemonProcess(state_dir=state_dir) as daemon, daemon.create_client("fuzz", retry_for_s=0) as client:
        yield daemon, client
        assert [line for line in daemon.read_log().splitlines() if "exception" in json.loads(line)] == []
        assert daemon.scrape_samples()
        daemon.process.kill()
    with DaemonProcess(state_dir=state_dir) as daemon:
        assert daemon.scrape_samples()


def reset_site(client):
    client.remove_site()
    client.update_inventory(DEVICES, sensor_classes=[SensorClass(name="job")])
    client.report(make_batch(0))
    client.plan_round(make_request(0, min_updates=8))


def get_site_state(client):
    status = get_site_status(client)
    for field in ("dead_sensors", "dead_sensor_count"):  # They follow the clock.
        status.ClearField(field)
    for source in status.sources:
        source.ClearField("silent_s")
    for sensor_class in status.sensor_classes:  # Tables are fitted in the background.
        sensor_class.ClearField("table_version")
        sensor_class.ClearField("out_of_reach")
    return str(status), client.devices()


def send_raw_request(client, name, data):
    """Return the response bytes, or None for a rejection, after asserting that the state is unchanged."""
    before = get_site_state(client)
    try:
        return next(
            client.channel.stream_stream(METHODS_BY_NAME[name].path)(
                iter([data]), timeout=30, metadata=client.metadata
            )
        )
    except grpc.RpcError as error:
        code, details = error.code(), error.details()
    assert code in REJECTION_CODES, details
    assert details
    assert get_site_state(client) == before
    return None


@pytest.mark.parametrize("name", METHODS_BY_NAME)
@reduced_examples
@given(data=st.data())
def test_any_request_succeeds_or_is_rejected_without_side_effects(fuzz_target, name, data):
    _, client = fuzz_target
    reset_site(client)
    message = make_valid_request(name)
    message.site = client.site
    if data.draw(st.integers(0, 3)) == 0:
        message = type(message)(**data.draw(generate_messages(message.DESCRIPTOR)) | {"site": client.site})
    for _ in range(data.draw(st.integers(1, 3))):
        mutate_field(message, data)
    encoded = bytearray(message.SerializeToString())
    for position, byte in data.draw(
        st.lists(st.tuples(st.integers(0, 9_999), st.integers(0, 255)), max_size=1)
    ):
        encoded[position % (len(encoded) + 1) :] = (
            bytes([byte]) + encoded[position % (len(encoded) + 1) + 1 :]
        )

    if send_raw_request(client, name, bytes(encoded)) is not None and name != "RemoveSite":
        client.update_inventory(DEVICES[2:])
        client.resume_training()
        assert len(run_rounds(client, [10**9 + next(sequence_numbers)])[0].devices) >= 3


@reduced_examples
@given(batches=st.lists(generate_valid_batches(), min_size=1, max_size=4))
def test_planning_and_scraping_work_after_any_valid_telemetry(fuzz_target, batches):
    daemon, client = fuzz_target
    reset_site(client)
    for batch in batches:
        send_raw_request(
            client,
            "ReportTelemetry",
            ReportTelemetryRequest(site=client.site, batch=batch).SerializeToString(),
        )
        plan_request = convert.encode_request(
            make_request(next(sequence_numbers)), client.site
        ).SerializeToString()
        plan = convert.decode_plan(
            PlanRoundResponse.FromString(send_raw_request(client, "PlanRound", plan_request)).plan
        )
        assert len(set(plan.devices)) >= 3
        assert 0 <= plan.start_after_s < float("inf")
        assert abs(client.finish_round(make_outcome(plan))) < 1e300
    assert 'airtakt_plans_total{site="fuzz"' in daemon.scrape()


@pytest.fixture(scope="module")
def state_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("valid")
    with DaemonProcess(state_dir=directory) as daemon, daemon.create_client() as client:
        client.update_inventory(DEVICES)
        client.set_policy("balanced")
        run_rounds(client, range(3))
    return directory / "state.sqlite"


@given(data=st.data())
def test_corrupted_state_file_restores_correctly_or_is_rejected_unmodified(state_file, data):
    corrupted = bytearray(state_file.read_bytes())
    corrupted[data.draw(st.sampled_from(np.flatnonzero(corrupted).tolist()))] ^= data.draw(
        st.integers(1, 255)
    )
    with TemporaryDirectory() as directory:
        path = Path(directory, "state.sqlite")
        path.write_bytes(corrupted)
        try:
            with closing(Store(path.parent)) as store:
                hosted = HostedSite("default", config.SiteSettings(), config.Limits(), store, Attachments())
        except StoreError:
            assert path.read_bytes() == corrupted
        else:
            assert list(hosted.site.devices.values()) == DEVICES
            assert (hosted.site.history.rounds, hosted.served.policy.name) == (3, "balanced")


KEYS = sorted(
    {
        name
        for model in vars(config).values()
        if isinstance(model, type) and issubclass(model, config.Settings)
        for name in model.model_fields
    }
    | {"role", "requirement", "bindings", "label", "floor_share", "hall"}
)
SETTINGS = st.recursive(
    st.booleans() | st.integers() | st.floats() | TEXT | st.dates(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)


@given(
    key=st.sampled_from(KEYS), value=SETTINGS, position=st.sampled_from(["top", "site", "device", "listener"])
)
def test_any_settings_load_or_raise_input_error(key, value, position):
    values = {
        "top": {key: value},
        "site": {"sites": {"hall": {key: value}}},
        "device": {"sites": {"hall": {"devices": [{"name": "a", "role": "learner", key: value}]}}},
        "listener": {"metrics": {key: value}},
    }
    with suppress(InputError):
        check_config(config.validate_settings(config.Config, values[position], None))


@given(content=st.binary(max_size=40) | st.text("[]{}=.,\"'\n abc1", max_size=40).map(str.encode))
def test_any_config_file_loads_or_raises_input_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.toml"
    path.write_bytes(content)
    with suppress(InputError):
        assert config.load_config(path).grpc.address.is_loopback


ADDRESS_TEXT = st.text("[]:.%a1 ²", max_size=12)


@given(text=ADDRESS_TEXT | st.builds("{}:{}".format, ADDRESS_TEXT, st.integers(0, 65_535)))
def test_any_parsed_address_round_trips(text):
    try:
        address = Address.parse(text)
    except InputError:
        return
    assert Address.parse(str(address)) == address
