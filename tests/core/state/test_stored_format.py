"""State of format 1 restores by name, whatever the current order of record fields and measures."""

import sqlite3
import zlib
from contextlib import closing
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest

from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.records import make_default_record
from airtakt.core.state import availability, history, measurement_tracker, network
from airtakt.core.state.site import Site
from airtakt.policy.baselines import Balanced
from airtakt.policy.controller import Controller

STATE_PATH = Path(__file__).parents[2] / "fixtures/state_1/state.sqlite"
RECORD_KEYS = ("site.flows", "site.history")
CONVERTED_KEYS = ("ended_sources", "budgets", "queues", "site.run", "site.run_rounds")
TRACKER_KEYS = ("site.transfers", "site.network.links", "site.network.loads")


@pytest.fixture
def released_state():
    with closing(sqlite3.connect(f"{STATE_PATH.as_uri()}?immutable=1", uri=True)) as database:
        [data] = database.execute("SELECT data FROM parts WHERE name = 'state'").fetchone()
    return dict(np.load(BytesIO(zlib.decompress(data))))


def restore_controller(state):
    site, requirement = Site(), Requirement(delay_bound_s=0.005, survival_time_s=0.005)
    site.update_inventory(
        [Device(name=name, role=Role.URLLC, requirement=requirement) for name in state["site.urllc"].tolist()]
        + [Device(name=name, role=Role.LEARNER) for name in state["site.learners"].tolist()]
    )
    controller = Controller(site, Balanced())
    controller.restore(state)
    return controller


def reverse_and_extend(record):
    fields = {name: record[name] for name in reversed(record.dtype.names)}
    return make_default_record({"added": 7.5, **fields})


def assert_fields_equal(actual, expected):
    for name in set(expected.dtype.names).intersection(actual.dtype.names):
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def test_released_state_round_trips_unchanged(released_state):
    exported = restore_controller(released_state).export_state()
    for key, expected in released_state.items():
        if key in RECORD_KEYS + TRACKER_KEYS:
            assert_fields_equal(exported[key], expected)
        elif key not in CONVERTED_KEYS and not key.startswith("site.sensors."):
            np.testing.assert_array_equal(exported[key], expected, err_msg=key)


def test_released_history_queues_and_costs_become_one_job(released_state):
    site = restore_controller(released_state).site
    [job] = site.jobs.values()
    assert (job.run, job.counters.finished_rounds) == ("job", released_state["site.run_rounds"])
    for name in released_state["site.history"].dtype.names:
        records = job.learners if name in job.learners.dtype.names else site.history.learners
        np.testing.assert_array_equal(records[name], released_state["site.history"][name], err_msg=name)
    np.testing.assert_array_equal(job.learners["queue"], released_state["queues"])
    np.testing.assert_array_equal(job.flows["further_cost_s"], released_state["budgets"]["round_downtime_s"])


def test_reordered_and_added_record_fields_restore_by_name(released_state, monkeypatch):
    for module, name in (
        (availability, "DEFAULT_FLOW_RECORD"),
        (history, "DEFAULT_LEARNER_RECORD"),
    ):
        monkeypatch.setattr(module, name, reverse_and_extend(getattr(module, name)))
    make_default = measurement_tracker._make_default_measurements
    monkeypatch.setattr(
        measurement_tracker,
        "_make_default_measurements",
        lambda count: reverse_and_extend(make_default(count)),
    )
    exported = restore_controller(released_state).export_state()
    for key in RECORD_KEYS + TRACKER_KEYS:
        assert exported[key].size
        assert (exported[key]["added"] == 7.5).all()
        assert_fields_equal(exported[key], released_state[key])


def test_reordered_and_added_measures_restore_by_label(released_state, monkeypatch):
    for module, name in (
        (history, "TRANSFER_MEASURES"),
        (network, "LINK_MEASURES"),
        (network, "CELL_MEASURES"),
    ):
        monkeypatch.setattr(module, name, ("added", *reversed(getattr(module, name))))
    reordered = restore_controller(released_state).export_state()
    for key in TRACKER_KEYS:
        assert np.isfinite(released_state[key]["mean"]).any()
        for field, default in (("last", np.nan), ("mean", np.nan), ("measured_s", np.nan), ("weight", 0)):
            np.testing.assert_array_equal(reordered[key][field][..., :0:-1], released_state[key][field])
            np.testing.assert_array_equal(reordered[key][field][..., 0], default)

    monkeypatch.undo()  # The labels in `reordered` must take precedence over those of format 1.
    exported = restore_controller(reordered).export_state()
    for key in TRACKER_KEYS:
        assert_fields_equal(exported[key], released_state[key])


def test_missing_source_field_takes_default_and_unknown_field_is_ignored(released_state):
    released_state["site.sources.unknown"] = released_state.pop("site.sources.epoch")
    exported = restore_controller(dict(reversed(released_state.items()))).export_state()
    assert set(exported["site.sources.epoch"]) == {-1}
    for key in ("site.sources.name", "site.sources.rows", "site.sources.seen", "site.sources.watermark_s"):
        np.testing.assert_array_equal(exported[key], released_state[key])


def test_label_count_mismatch_is_rejected(released_state):
    with pytest.raises(ValueError, match="shape"):
        restore_controller(released_state | {"site.network.link_measures": np.array(["cqi"])})
