from contextlib import suppress
from random import Random

import pyarrow as pa
import pytest
from tests.support.captures import wait_until
from tests.support.hall import DEVICES, DOWNTIME_S, get_site_status, make_batch, run_rounds

from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.recording import Recorder, read_events
from airtakt.adapters.recording.schema import SCHEMA
from airtakt.core.errors import InputError
from airtakt.core.events import (
    EndedSource,
    FinishedRound,
    InventoryChange,
    PlannedRound,
    SiteState,
    apply_event,
)
from airtakt.core.sensors.classes import SensorClass
from airtakt.daemon.process import DaemonProcess
from airtakt.v1.inventory_pb2_grpc import InventoryServiceStub
from airtakt.wire.inventory import encode_inventory_change

ROUNDS = 6
CONFIG = """
[sites.recorded]
recording = { path = "hall.arrows" }
shadow_policy = "balanced"
rules = { explore = true }

[sites.quick]
rules = { explore = true }

[sites.paced]
rules = { explore = true }

[sites.other]
policy = "random"
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A daemon that has recorded some exploring rounds, and has empty sites to replay them to."""
    config = tmp_path_factory.mktemp("recording") / "daemon.toml"
    config.write_text(CONFIG)
    with DaemonProcess(config) as daemon, daemon.create_client("recorded") as client:
        client.update_inventory(DEVICES)
        daemon.plans, daemon.path = run_rounds(client, range(ROUNDS)), config.with_name("hall.arrows")
        wait_until(lambda: len(read_events_of_type(daemon.path, FinishedRound)) == ROUNDS)
        yield daemon


def read_events_of_type(path, event_type):
    return [event.event for event in read_events(path) if isinstance(event.event, event_type)]


def test_rounds_are_recorded_with_observation_action_and_reward(recorded):
    rounds = read_events_of_type(recorded.path, PlannedRound)
    assert [planned_round.decision.plan for planned_round in rounds] == recorded.plans
    for decision in (planned_round.decision for planned_round in rounds):
        assert len(decision.observation.features) == len(decision.eligible) == 8
        assert len(set(decision.action.tolist())) > 2
        assert len(decision.shadow) >= 3
    reward = recorded.get_metric("airtakt_training_last_reward", site="recorded")
    assert read_events_of_type(recorded.path, FinishedRound)[-1].reward == pytest.approx(reward)


@pytest.mark.parametrize(("name", "speed"), [("quick", ()), ("paced", ("--speed", 2))])
def test_a_replay_at_any_speed_gives_the_same_decisions(recorded, airtakt, name, speed):
    result = airtakt("feed", recorded.path, "--to", recorded.address, "--site", name, *speed)
    assert (result["rounds"], result["same_plans"]) == (ROUNDS, ROUNDS)
    for metric in ("urllc_downtime_seconds_total", "training_last_reward", "sensor_peak_age_seconds_sum"):
        values = {recorded.get_metric(f"airtakt_{metric}", site=site) for site in ("recorded", name)}
        assert len(values - {None}) == len(values) == 1


def test_replay_reports_first_different_plan(recorded, airtakt):
    result = airtakt("feed", recorded.path, "--to", recorded.address, "--site", "other")
    assert (result["same_plans"], result["first_difference"]) == (0, "round 0 of run 'job'")


def test_delay_bound_option_is_rejected(recorded, airtakt):
    for command in (["inspect"], ["feed", "--to", recorded.address]):
        with pytest.raises(InputError, match="--delay-bound does not apply to a recording"):
            airtakt(*command, recorded.path, "--delay-bound", "1ms")


def test_inspect_and_plain_arrow_read_it(recorded, airtakt):
    findings = airtakt("inspect", recorded.path)
    assert (findings["format"], findings["rounds"], findings["delay_median_s"]) == ("recording", ROUNDS, 1.5)
    assert findings["devices"][0]["availability"] == pytest.approx(1 - 0.035, abs=1e-3)
    assert "Rounds: 6" in airtakt("inspect", recorded.path, as_json=False)
    table = pa.ipc.open_stream(recorded.path).read_all()
    assert len(table["packets"].combine_chunks().flatten()) == 100 * ROUNDS


def write_recording(path, numbers, **options):
    with Recorder(path, **options) as recorder:
        for number in numbers:
            recorder.record_event(make_batch(number))
            recorder.flush()
    return recorder


def read_sequences(path, reading=None):
    return [event.event.sequence for event in read_events(path, reading)]


def test_recorder_stops_at_max_bytes(tmp_path):
    path = tmp_path / "capped.arrows"
    assert write_recording(path, range(50), max_bytes=50_000).full
    assert 40_000 < path.stat().st_size <= 50_000
    assert read_sequences(path) == list(range(len(read_sequences(path))))


def test_truncated_tail_is_skipped_and_restart_appends(tmp_path):
    path, reading = tmp_path / "cut.arrows", ParseContext()
    write_recording(path, range(3))
    path.write_bytes(path.read_bytes()[:-100])
    assert (read_sequences(path, reading), reading.skipped) == ([0, 1], {"malformed": 1})
    write_recording(path, [7])
    assert read_sequences(path) == [0, 1, 7]


def test_foreign_file_and_newer_version_are_rejected(tmp_path, write):
    notes = write("my notes, which are no recording")
    with pytest.raises(InputError, match="not an airtakt recording"):
        Recorder(notes)
    assert notes.read_text() == "my notes, which are no recording"
    with pa.ipc.new_stream(tmp_path / "later", SCHEMA.with_metadata({"airtakt.recording": "99"})):
        pass
    with pytest.raises(InputError, match="version 99"):
        read_sequences(tmp_path / "later")
    original = (tmp_path / "later").read_bytes()
    with pytest.raises(InputError, match="version 99"):
        Recorder(tmp_path / "later")
    assert (tmp_path / "later").read_bytes() == original


def test_class_removals_and_ended_sources_are_recorded_and_replayed(tmp_path, airtakt):
    config, path = tmp_path / "daemon.toml", tmp_path / "hall.arrows"
    config.write_text(CONFIG)
    removal = InventoryChange(remove_sensor_classes=("obsolete",))
    with (
        DaemonProcess(config) as daemon,
        daemon.create_client("recorded") as client,
        daemon.create_client("quick") as copy,
    ):
        client.update_inventory(sensor_classes=[SensorClass(name="obsolete")])
        message = encode_inventory_change(removal, "recorded")
        client.call(InventoryServiceStub(client.channel).UpdateInventory, message)
        client.report(make_batch(0, source="gnb"))
        client.end_source("gnb")
        wait_until(lambda: read_events_of_type(path, EndedSource) == [EndedSource("gnb")])
        assert read_events_of_type(path, InventoryChange)[-1] == removal

        airtakt("feed", path, "--to", daemon.address, "--site", "quick")
        status = get_site_status(copy)
        assert [source.state for source in status.sources] == ["ended"]
        assert "obsolete" not in [sensor_class.name for sensor_class in status.sensor_classes]


def test_bit_flip_gives_input_error_or_valid_prefix(recorded, write, airtakt):
    original, random = recorded.path.read_bytes(), Random(0)
    for _ in range(40):
        corrupted = bytearray(original)
        corrupted[random.randrange(4, len(original))] ^= 1 << random.randrange(8)
        with suppress(InputError):
            assert airtakt("inspect", write(bytes(corrupted)))["rounds"] <= ROUNDS


@pytest.mark.parametrize(("resumed_number", "observed_s"), [(2, 3.995), (50, 3.99)])
def test_gap_between_recorders_replays_as_unobserved_time(tmp_path, resumed_number, observed_s):
    path, state = tmp_path / "hall.arrows", SiteState()
    for first_number in (0, resumed_number):
        with Recorder(path) as recorder:
            recorder.record_event(InventoryChange(tuple(DEVICES)))
            for number in (first_number, first_number + 1):
                recorder.record_event(make_batch(number))
    for recorded_event in read_events(path):
        apply_event(state, recorded_event.event)
    flow = state.site.availability.flows[0]
    assert (flow["observed_s"], flow["downtime_s"]) == pytest.approx((observed_s, 4 * DOWNTIME_S))
    assert (flow["missed"], path.stat().st_mode & 0o777) == (20, 0o600)
