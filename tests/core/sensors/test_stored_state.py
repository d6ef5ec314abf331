"""Sensor state written by the first release restores whole, also after the record types change."""

import re
import shutil
import sqlite3
import zlib
from contextlib import closing
from copy import copy
from dataclasses import field, fields, make_dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest

from airtakt.core.sensors import fleet as fleet_module
from airtakt.core.sensors import group as group_module
from airtakt.core.sensors import stored_classes
from airtakt.core.sensors.allocation import Samples
from airtakt.core.sensors.classes import Estimator, Objective, Rule, SensorClass
from airtakt.core.sensors.counters import SensorCounters
from airtakt.core.sensors.stored_classes import parse_sensor_class, serialize_sensor_class

STATE_FILE = Path(__file__).parents[2] / "fixtures/state_1/state.sqlite"
FITTED_STATE_FILE = STATE_FILE.parents[1] / "fitted_sensors_1.npz"
"""The first release's export of a fleet with two fitted classes."""
SENSOR_CLASS_NAMES = {"gauge": "vibration", "probe": ""}


def load_fitted_state():
    with np.load(FITTED_STATE_FILE) as arrays:
        return dict(arrays)


@pytest.fixture(params=["state_file", "fitted_tables"])
def released_state(request, tmp_path):
    """The fixture's sensor arrays, read without the daemon's storage code."""
    if request.param == "fitted_tables":
        return load_fitted_state()
    with closing(sqlite3.connect(shutil.copy(STATE_FILE, tmp_path))) as database:
        [data] = database.execute("SELECT data FROM parts WHERE name = 'state'").fetchone()
    arrays = np.load(BytesIO(zlib.decompress(data)))
    return {
        key.removeprefix("site.sensors."): arrays[key] for key in arrays if key.startswith("site.sensors.")
    }


def restore_fleet(state, class_type=SensorClass):
    """Configure a fleet from the stored class texts, evaluated independently of the parser, and restore."""
    texts = [re.sub(r"<[\w.]+: ('[\w-]+')>", r"\1", text) for text in state["specs"].tolist()]
    fleet = fleet_module.Fleet()
    fleet.set_classes([eval(text, {"SensorClass": class_type}) for text in texts])
    fleet.set_sensors(SENSOR_CLASS_NAMES)
    fleet.restore(state)
    return fleet


def assert_state_restored(fleet, expected):
    actual = fleet.export_state()
    for key in expected.keys() - {"specs"}:
        for name in expected[key].dtype.names or [...]:
            np.testing.assert_array_equal(actual[key][name], expected[key][name], err_msg=f"{key} {name}")


def make_extended_dataclass(original, **options):
    """Return a copy of dataclass `original` with a new first field and the others in reverse order."""
    specs = [("added", float, field(default=7.0, metadata={"stored_key": "added"}))] + [
        (spec.name, spec.type, copy(spec)) for spec in reversed(fields(original))
    ]
    members = {
        name: value
        for name, value in vars(original).items()
        if name == "__post_init__" or not (name.startswith("__") or name in original.__dataclass_fields__)
    }
    return make_dataclass("Extended", specs, namespace=members, **options)


def test_released_state_restores_every_array(released_state):
    assert_state_restored(restore_fleet(released_state), released_state)


@pytest.mark.parametrize(
    ("constant", "key"), [("_DEFAULT_SENSOR", "sensors"), ("_DEFAULT_SUMMARY", "summaries")]
)
def test_record_fields_can_be_reordered_and_added(released_state, monkeypatch, constant, key):
    record = getattr(fleet_module, constant)
    names = record.dtype.names[::-1]
    dtype = [("added", float), *((name, record.dtype[name]) for name in names)]
    monkeypatch.setattr(fleet_module, constant, np.array((7.0, *(record[name] for name in names)), dtype))
    fleet = restore_fleet(released_state)
    assert_state_restored(fleet, released_state)
    assert fleet.export_state()[key]["added"].tolist() == [7, 7]


def test_sensor_class_fields_can_be_reordered_and_added(released_state, monkeypatch):
    extended = make_extended_dataclass(SensorClass, frozen=True, kw_only=True)
    monkeypatch.setattr(stored_classes, "SensorClass", extended)
    monkeypatch.setitem(stored_classes.STORED_CLASS_FIELDS, "added", "added")
    assert_state_restored(restore_fleet(released_state, extended), released_state)


def test_counter_fields_can_be_reordered_and_added(released_state, monkeypatch):
    monkeypatch.setattr(group_module, "SensorCounters", make_extended_dataclass(SensorCounters))
    fleet = restore_fleet(released_state)
    assert_state_restored(fleet, released_state)
    assert fleet.export_state()["class0.ledger.added"] == 7


def test_restored_tables_allocate_the_same_power_as_the_release():
    fleet = restore_fleet(load_fitted_state())
    assert [group.version for group in fleet.groups.values()] == [1, 1]
    allocation = fleet.allocate(["gauge", "probe"], Samples(queue_delay_s=[0.05] * 2, gain_lin=[1e-8] * 2))
    assert allocation.power_w.tolist() == pytest.approx(
        [4.192518557374604e-08, 5.131111992609685e-07], rel=1e-9, abs=0
    )


def test_every_sensor_class_field_has_a_stored_key():
    assert set(stored_classes.STORED_CLASS_FIELDS.values()) == {spec.name for spec in fields(SensorClass)}


@pytest.mark.parametrize("name", ["plain", "a,b)", "rule='paper'", "it's\"x\\"])
def test_sensor_class_text_round_trips(name):
    spec = SensorClass(name=name, rule=Rule.LONG_RUN, objective=Objective.ENERGY, estimator=Estimator.FEDAVG)
    assert parse_sensor_class(serialize_sensor_class(spec)) == parse_sensor_class(repr(spec)) == spec
