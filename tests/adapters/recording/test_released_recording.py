"""A recording of the first release restores its values, also after fields are added, renamed or reordered."""

import shutil
from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path
from typing import get_args

import numpy as np
import orjson
import pyarrow as pa
import pytest

from airtakt.adapters.recording import Recorder, read_events
from airtakt.adapters.recording.schema import TABLE_TYPES, decode_table
from airtakt.core.events import EndedSource, Event, FinishedRound, InventoryChange, PlannedRound
from airtakt.core.inventory import Binding, Requirement
from airtakt.core.rounds import RoundOutcome
from airtakt.core.table import define_column
from airtakt.core.telemetry import Packets, Telemetry
from airtakt.wire.event_json import EVENT_NAMES, STORED_KEYS, decode_record, encode_json

FIXTURE = Path(__file__).parents[2] / "fixtures/recording_1.arrows"
STORED = pa.ipc.open_stream(FIXTURE).read_all()


def assert_fixture_values(events):
    """Compare with the rows as pyarrow alone reads them."""
    for (recorded_s, event), row in zip(events, STORED.to_pylist(), strict=True):
        detail = orjson.loads(row["detail"])
        assert (recorded_s, EVENT_NAMES[type(event)]) == (row["recorded_s"], row["event"])
        restored = event
        if isinstance(event, PlannedRound):
            decision = event.decision
            restored = {"request": event.request, "plan": decision.plan, "eligible": decision.eligible}
            detail = {key: detail[key] for key in restored}
            assert decision.action.tolist() == row["action"]
            assert (decision.observation.features.ravel().tolist() if decision.observation else []) == row[
                "features"
            ]
        assert_contains(orjson.loads(encode_json(restored)), detail)
        for name in TABLE_TYPES.keys() & row.keys():
            for key in row[name][0] if row[name] else ():
                expected = [values[key] for values in row[name]]
                np.testing.assert_array_equal(getattr(getattr(event, name), key), expected)


def assert_contains(actual, expected):
    """Compare JSON values, allowing additional keys in `actual`."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


def test_fixture_restores_its_values():
    assert_fixture_values(read_events(FIXTURE))
    events = [event for _, event in read_events(FIXTURE)]
    assert Counter(map(type, events)) == {
        Telemetry: 10,
        PlannedRound: 9,
        FinishedRound: 8,
        InventoryChange: 4,
    }
    arm, vibration = events[1].put[0], events[1].sensor_classes[0]
    assert arm.bindings == (Binding(label="rnti:7:0x4601", source="gnb"),)
    assert arm.requirement == Requirement(
        delay_bound_s=0.01,
        survival_time_s=0.01,
        downlink_delay_bound_s=0.02,
        availability=0.98,
        sensitivity=0.03,
        period_s=0.01,
    )
    assert (vibration.name, vibration.packet_bits, vibration.queue_limit_s) == ("vibration", 4000, 0.3)
    outcome = RoundOutcome(
        run="job",
        round=0,
        delay_s=1.5,
        counted=("cam-0", "cam-5"),
        loss={"cam-0": 0.5},
        samples={"cam-0": 100},
    )
    assert FinishedRound(outcome, 0.6986832763705086) in events


@pytest.fixture(params=["released", "reordered"])
def old_path(request, tmp_path):
    """The fixture, or a copy with columns and struct fields reversed and unknown ones added."""
    path = tmp_path / "old.arrows"
    if request.param == "released":
        return shutil.copy(FIXTURE, path)
    columns = {"unknown": pa.array(range(STORED.num_rows))}
    for name in reversed(STORED.column_names):
        columns[name] = lists = STORED[name].combine_chunks()
        if name in TABLE_TYPES:
            keys = [field.name for field in lists.values.type][::-1]
            children = [pa.array(np.zeros(len(lists.values))), *map(lists.values.field, keys)]
            structs = pa.StructArray.from_arrays(children, ["unknown", *keys])
            columns[name] = pa.ListArray.from_arrays(lists.offsets, structs)
    table = pa.table(columns, metadata=STORED.schema.metadata)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)
    return path


def test_older_schema_is_read_and_migrated_with_a_backup(old_path):
    original = old_path.read_bytes()
    assert_fixture_values(read_events(old_path))
    for _ in range(2):
        with Recorder(old_path) as recorder:
            recorder.record_event(EndedSource("gnb"))
    events = list(read_events(old_path))
    assert_fixture_values(events[:-2])
    assert [event for _, event in events[-2:]] == [EndedSource("gnb")] * 2
    assert [path.read_bytes() for path in old_path.parent.glob("*.bak")] == [original]


def test_new_telemetry_column_gets_its_default():
    @dataclass(frozen=True, kw_only=True, eq=False)
    class ExtendedPackets(Packets):
        hop_count: np.ndarray = define_column(np.int32, 0, 255, missing=7)

    structs = STORED["packets"].combine_chunks().values
    packets = decode_table(structs, ExtendedPackets)
    assert set(packets.hop_count.tolist()) == {7}
    assert packets.sent_s.tolist() == structs.field("sent_s").to_pylist()


def test_renamed_reordered_and_added_attributes_are_restored(monkeypatch):
    @dataclass
    class ChangedBinding:
        priority: int = 3
        source_name: str = ""
        label: str = ""

    keys = {"label": "label", "source": "source_name", "priority": "priority"}
    monkeypatch.setitem(STORED_KEYS, ChangedBinding, keys)
    [stored] = orjson.loads(STORED["detail"][1].as_py())["put"][0]["bindings"]
    assert decode_record(ChangedBinding, stored) == ChangedBinding(3, "gnb", "rnti:7:0x4601")


def test_every_event_and_attribute_has_a_stored_name():
    assert set(get_args(Event)) == set(EVENT_NAMES)
    assert set(EVENT_NAMES) - set(STORED_KEYS) == {PlannedRound}
    for record_type, keys in STORED_KEYS.items():
        attributes = {field.name for field in fields(record_type) if field.init}
        assert set(keys.values()) == attributes - set(TABLE_TYPES if record_type is Telemetry else ())
