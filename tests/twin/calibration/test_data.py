from dataclasses import replace

import numpy as np
import pytest

from airtakt.core.errors import InputError
from airtakt.core.events import BindingExpiry
from airtakt.core.inventory import Binding, Device, Requirement, Role
from airtakt.core.rounds import Plan, RoundOutcome, RoundRequest
from airtakt.core.state.rnti_bindings import ExpiredLabel
from airtakt.core.telemetry import Direction, Packets, Radio, Telemetry
from airtakt.policy.baselines import Balanced
from airtakt_twin.calibration import CalibrationData, calibrate_scenario, tail
from airtakt_twin.sim.episode import Episode
from airtakt_twin.sim.factory import Factory

RNTI = "rnti:1:0x4601"


def make_radio_batch(time_s, cqi=9, label=RNTI, source="gnb"):
    radio = Radio(device=[0], direction=[1], end_s=[time_s], interval_s=[1], cell=[1], cqi=[cqi])
    return Telemetry(
        source=source, epoch=0, sequence=time_s, complete_until_s=time_s, names=(label,), radio=radio
    )


def make_learner(name, *labels):
    return Device(name=name, role=Role.LEARNER, bindings=tuple(Binding(label=label) for label in labels))


def add_round(data, number, name, model_bytes=1e5):
    key = {"run": "run", "round": number}
    widths = {"download_bits": (32,), "upload_bits": (32,)}
    plan = Plan(**key, **widths, devices=(name,), min_updates=1, timeout_s=86_400, policy="random")
    data.add_plan(RoundRequest(**key, min_updates=1, model_bytes=model_bytes, timeout_s=86_400), plan)
    data.add_outcome(RoundOutcome(**key, delay_s=3, counted=(name,)))


def test_label_resolves_to_its_current_or_first_later_binding():
    data = CalibrationData()
    data.add_telemetry(make_radio_batch(1, cqi=4))
    data.update_inventory([make_learner("a", RNTI), make_learner("b")])
    data.add_telemetry(make_radio_batch(2, cqi=5))
    data.add_telemetry(make_radio_batch(2, cqi=5))
    assert data.build_window().radio.device.tolist() == [0, 0]
    data.update_inventory([make_learner("a"), make_learner("b", RNTI)])
    data.add_telemetry(make_radio_batch(3, cqi=12))
    data.add_telemetry(make_radio_batch(4, label="rnti:1:0x4602"))
    window = data.build_window()
    assert window.radio.device.tolist() == [0, 0, 1]
    assert (window.names, window.unbound) == (("a", "b"), ("rnti:1:0x4602",))


def test_identities_and_expired_bindings_are_followed():
    data = CalibrationData()
    data.update_inventory([make_learner("a", RNTI), make_learner("b", "imsi:7"), make_learner("c", "imsi:7")])
    batch = make_radio_batch(1)
    data.add_event(batch)
    data.add_event(BindingExpiry((ExpiredLabel(batch.source, RNTI, "gnb_restarted"),)))
    data.add_event(replace(make_radio_batch(2), identities=("imsi:7",)))
    assert data.build_window().radio.device.tolist() == [0, 1, 2]


def test_one_label_in_two_sources_is_two_devices_in_two_cells():
    data = CalibrationData()
    for source in ("east", "west"):
        data.add_telemetry(make_radio_batch(1, source=source))
    window = data.build_window()
    assert (window.names, window.cells) == ((f"east/{RNTI}", f"west/{RNTI}"), ("east:1", "west:1"))


def test_window_starts_after_model_change_or_removed_learner():
    data = CalibrationData()
    data.update_inventory([make_learner("a"), make_learner("b")])
    for number, (name, model_bytes) in enumerate([("a", 5e6), ("b", 1e5), ("a", 1e5), ("a", 1e5)]):
        add_round(data, number, name, model_bytes)
    assert len(data.build_window().rounds) == 3
    data.update_inventory([], ["b"])
    assert len(data.build_window().rounds) == 2


def test_outcomes_alone_give_a_twin_with_the_same_round_time():
    data = CalibrationData()
    data.update_inventory([make_learner("a")])
    for number in range(10):
        add_round(data, number, "a")
    result = calibrate_scenario(data)
    assert result.rounds.median_s.twin == pytest.approx(3, rel=0.03)
    assert result.scenario.training.timeout_s == 3600
    assert Episode(Factory(result.scenario, 0), Balanced()).step().outcome.delay_s == pytest.approx(
        3, rel=0.03
    )
    assert "training.timeout_s" in [assumption.setting for assumption in result.assumptions]


def test_round_trips_are_split_and_their_delay_is_matched():
    data, requirement = CalibrationData(), Requirement(delay_bound_s=0.05, survival_time_s=0.02)
    data.update_inventory([Device(name="agv", role=Role.URLLC, requirement=requirement)])
    sequence = np.delete(np.arange(500), np.s_[::7])
    constant = np.ones(len(sequence), int)
    packets = Packets(
        device=0 * constant,
        direction=Direction.ROUND_TRIP * constant,
        sequence=sequence,
        sent_s=0.02 * sequence,
        delay_s=0.03 * constant,
    )
    data.add_telemetry(
        Telemetry(source="ping", epoch=0, sequence=1, complete_until_s=10, names=("agv",), packets=packets)
    )
    result = calibrate_scenario(data)
    [group], [flow] = result.scenario.urllc.values(), result.flows
    assert (group.period_s, group.uplink_delay_bound_s, group.downlink_delay_bound_s) == (0.02, 0.025, 0.025)
    assert flow.delay_median_s.twin == pytest.approx(0.03, abs=0.002)


def test_only_the_latest_rows_are_kept(monkeypatch):
    monkeypatch.setattr(tail, "MAX_ROWS", 80)
    data = CalibrationData()
    for time_s in range(1000):
        data.add_telemetry(make_radio_batch(time_s))
    end_s = data.build_window().radio.end_s
    assert 80 <= len(end_s) <= 100
    assert end_s.tolist() == list(range(1000 - len(end_s), 1000))


def test_inventory_without_measurements_is_rejected():
    data = CalibrationData()
    data.update_inventory([make_learner("a")])
    with pytest.raises(InputError, match="no round, no radio report"):
        calibrate_scenario(data)
