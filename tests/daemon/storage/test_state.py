"""State persistence across shutdowns, crashes, a full disk and file corruption."""

import os
import random
import resource
import sqlite3
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import count

import pytest
from tests.support.hall import (
    DEVICES,
    DOWNTIME_S,
    get_site_status,
    is_serving,
    make_batch,
    make_outcome,
    make_request,
    run_rounds,
    wait_until,
)

from airtakt.core.errors import InputError
from airtakt.core.inventory import Device, Role
from airtakt.core.sensors.classes import SensorClass
from airtakt.daemon.storage import store
from airtakt.daemon.storage.store import EntryKind, Store, StoreError

KILLS = int(os.environ.get("AIRTAKT_KILLS", 4))


@pytest.fixture
def start_with_state(start_daemon, tmp_path):
    return lambda config="": start_daemon(config, state_dir=tmp_path / "state")


def kill_daemon(daemon):
    daemon.process.kill()
    daemon.process.wait()


def test_clean_shutdown_preserves_state(start_with_state):
    with start_with_state() as daemon, daemon.create_client("hall") as client:
        client.update_inventory(DEVICES, sensor_classes=[SensorClass(queue_limit_s=0.3)])
        plans = run_rounds(client, range(5))
        before, owed = (
            get_site_status(client),
            daemon.get_metric("airtakt_learner_owed_rounds", device="cam-0"),
        )

    daemon = start_with_state()
    with daemon.create_client("hall") as client:
        after = get_site_status(client)
        assert client.devices() == DEVICES
        assert (after.flows, after.devices, after.rounds) == (before.flows, before.devices, 5)
        assert after.sensor_classes[0].deliveries == 50
        assert daemon.get_metric("airtakt_learner_owed_rounds", device="cam-0") == owed
        assert [client.plan_round(make_request(number)) for number in range(5)] == plans
        assert after.sources[0].stale
        assert client.report(make_batch(4)).duplicate


def test_restart_resets_counters_and_preserves_availability(start_with_state):
    with start_with_state() as daemon, daemon.create_client() as client:
        client.update_inventory(DEVICES)
        run_rounds(client, range(3))
        availability = daemon.get_metric("airtakt_urllc_availability_ratio")

    daemon = start_with_state()
    assert daemon.get_metric("airtakt_urllc_availability_ratio") == availability
    with daemon.create_client() as client:
        client.report(make_batch(3))
    assert daemon.get_metric("airtakt_urllc_downtime_seconds_total") == pytest.approx(DOWNTIME_S)
    assert daemon.get_metric("airtakt_sensor_peak_age_seconds_count") == 10


def test_ended_sources_are_not_stale_after_restart(start_with_state):
    with start_with_state() as daemon, daemon.create_client() as client:
        client.report(make_batch(0, source="gnb"))
        client.report(replace(make_batch(0, source="capture"), final=True))
        client.report(make_batch(0, source="gone"))
    with start_with_state() as daemon, daemon.create_client() as client:
        client.end_source("gone")
        kill_daemon(daemon)

    daemon = start_with_state()
    stale = {
        name: daemon.get_metric("airtakt_source_stale", source=name) for name in ("gnb", "capture", "gone")
    }
    assert stale == {"gnb": 1, "capture": 0, "gone": 0}


class LoadGenerator:
    """Sends requests of two jobs until the daemon is killed, and tracks the acknowledged changes."""

    def __init__(self):
        self.added, self.plans, self.finished = set(), {}, 0
        self.hold_reasons = {None}
        """The holds that the daemon may have: the last acknowledged one, and one in flight."""

    @staticmethod
    def make_job_request(index):
        return make_request(index // 2, run=f"job-{index % 2}")

    def set_hold(self, client, reason):
        self.hold_reasons.add(reason)
        client.hold_training(reason=reason) if reason else client.resume_training()
        self.hold_reasons = {reason}

    def run_rounds(self, client, rounds=10**9):
        """Alternate between the jobs. One's round stays open while the other's is planned."""
        for index in range(self.finished, self.finished + rounds):
            if index % 8 == 0:
                client.update_inventory([Device(name=f"probe-{index}", role=Role.SENSOR)])
                self.added.add(f"probe-{index}")
            if index % 3 == 0:
                self.set_hold(client, f"hold-{index}")
                with pytest.raises(InputError, match="on hold"):
                    client.plan_round(self.make_job_request(index + 2))
                self.set_hold(client, None)
            for planned_index in (index, index + 1):
                plan = client.plan_round(self.make_job_request(planned_index))
                assert self.plans.setdefault(planned_index, plan) == plan
            client.finish_round(make_outcome(self.plans[index]))
            self.finished += 1

    @staticmethod
    def stream(client):
        retained = sum(source.batches for source in get_site_status(client).sources)
        with client.stream() as stream:
            for number in count(max(retained - 5, 0)):
                stream.send(make_batch(number))
                stream.flush()

    def verify_state(self, client):
        assert self.added <= {device.name for device in client.devices()}
        assert get_site_status(client).rounds - len(self.plans) in (
            0,
            1,
        )  # One response may have been in flight.
        controls = get_site_status(client).controls
        assert (controls.hold.reason if controls.HasField("hold") else None) in self.hold_reasons
        self.set_hold(client, None)
        for index in sorted(self.plans)[-20:]:
            assert client.plan_round(self.make_job_request(index)) == self.plans[index]
        self.run_rounds(client, 2)

        status, finished_plans = (
            get_site_status(client),
            [self.plans[index] for index in range(self.finished)],
        )
        selected = Counter(name for plan in self.plans.values() for name in plan.devices)
        counted = Counter(name for plan in finished_plans for name in make_outcome(plan).counted)
        assert status.rounds == len(self.plans)
        assert {job.run: job.rounds for job in status.jobs} == Counter(plan.run for plan in finished_plans)
        assert Counter({device.name: device.rounds_selected for device in status.devices}) == selected
        assert Counter({device.name: device.rounds_counted for device in status.devices}) == counted
        for source, flow in zip(status.sources, status.flows, strict=True):
            assert flow.packets == 100 * source.batches
            assert flow.downtime_s == pytest.approx(DOWNTIME_S * source.batches)


def test_kills_under_load_lose_no_acknowledged_change_and_count_nothing_twice(start_with_state):
    generator, rng = LoadGenerator(), random.Random(0)
    for _ in range(KILLS + 1):
        daemon = start_with_state(f"checkpoint_period_s = {rng.choice([0.01, 0.1, 5])}")
        with daemon.create_client(retry_for_s=0) as client, ThreadPoolExecutor() as pool:
            client.update_inventory(DEVICES if not generator.plans else ())
            generator.verify_state(client)
            loads = [pool.submit(job, client) for job in (generator.run_rounds, generator.stream)]
            time.sleep(rng.uniform(0.02, 0.4))
            kill_daemon(daemon)
            assert [type(load.exception()) for load in loads] == [ConnectionError] * 2
    assert len(generator.plans) > KILLS


def test_a_full_disk_refuses_changes_and_the_daemon_recovers(start_with_state):
    daemon = start_with_state("checkpoint_period_s = 0.05")
    with daemon.create_client(retry_for_s=0) as client:
        client.update_inventory(DEVICES)
        [first] = run_rounds(client, [0])
        unlimited = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))

        with pytest.raises(ConnectionError, match=r"cannot serve: cannot write .* free disk space"):
            client.plan_round(make_request(1))
        with pytest.raises(ConnectionError, match="cannot write"):
            client.update_inventory(remove=["cam-0"])
        wait_until(lambda: not is_serving(client))
        assert daemon.get_metric("airtakt_state_writable") == 0
        assert (client.devices(), get_site_status(client).rounds) == (DEVICES, 1)
        assert client.plan_round(make_request(0)) == first
        assert not client.report(make_batch(1)).duplicate

        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, unlimited)
        wait_until(lambda: is_serving(client))
        second_plan = client.plan_round(make_request(1))
        assert get_site_status(client).flows[0].packets == 200
    kill_daemon(daemon)

    with start_with_state().create_client() as client:
        assert client.plan_round(make_request(1)) == second_plan
        assert (client.devices(), get_site_status(client).rounds) == (DEVICES, 2)


def write_invalid_header(path):
    path.write_bytes(b"not a database!!" + path.read_bytes()[16:])


def truncate_file(path):
    os.truncate(path, 9_000)


def clear_file(path):
    os.truncate(path, 0)


def replace_stored_name(path):
    path.write_bytes(path.read_bytes().replace(b"cam-3", b"cam-9"))


def set_newer_version(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (write_invalid_header, "is corrupt"),
        (truncate_file, "is corrupt"),
        (clear_file, "it is empty"),
        (replace_stored_name, "checksum"),
        (set_newer_version, "has format 99"),
    ],
)
def test_invalid_file_is_rejected_and_unmodified(start_with_state, tmp_path, corrupt_file, message):
    with start_with_state() as daemon, daemon.create_client() as client:
        client.update_inventory(DEVICES)
    path = tmp_path / "state/state.sqlite"
    corrupt_file(path)
    corrupt_bytes = path.read_bytes()

    with pytest.raises(ChildProcessError, match=f"code 2: airtakt: .*{message}"):
        start_with_state()
    assert path.read_bytes() == corrupt_bytes


def test_a_backup_made_while_running_starts_a_daemon(start_with_state, start_daemon, tmp_path):
    (backup := tmp_path / "backup").mkdir()
    with (
        start_with_state().create_client() as client,
        closing(sqlite3.connect(tmp_path / "state/state.sqlite")) as db,
    ):
        client.update_inventory(DEVICES)
        plans = run_rounds(client, range(2))
        db.execute("VACUUM INTO ?", [str(backup / "state.sqlite")])
    with start_daemon(state_dir=backup).create_client() as client:
        assert (client.devices(), client.plan_round(make_request(1))) == (DEVICES, plans[1])


def test_foreign_database_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.sqlite")) as db:
        db.execute("CREATE TABLE theirs (x)")
    with pytest.raises(StoreError, match="another program"):
        Store(tmp_path)


@pytest.mark.parametrize(("size", "retained"), [(10, store.HISTORY_ENTRIES), (store.HISTORY_BYTES // 20, 20)])
def test_history_is_bounded_by_count_and_by_size(tmp_path, size, retained):
    with closing(Store(tmp_path)) as stored:
        stored.append_entry("other", EntryKind.PLAN, b"", "job", 0)
        for number in range(retained + 5):
            stored.append_entry("hall", EntryKind.PLAN, bytes(size), "job", number)
        stored.write_checkpoint("hall", {}, stored.last_entry_id)

        assert [bool(stored.find_entry("hall", EntryKind.PLAN, "job", number)) for number in (4, 5)] == [
            False,
            True,
        ]
        assert stored.find_entry("other", EntryKind.PLAN, "job", 0)


def test_rounds_are_found_in_any_order_and_after_reopening(tmp_path):
    rounds = (0, 7, 3, 8)
    with closing(Store(tmp_path)) as stored:
        for number in rounds:
            assert stored.find_entry("hall", EntryKind.PLAN, "job", number) is None
            stored.append_entry("hall", EntryKind.PLAN, bytes([number]), "job", number)
            assert stored.find_entry("hall", EntryKind.PLAN, "job", number).data == bytes([number])
    with closing(Store(tmp_path)) as stored:
        found = [number for number in range(10) if stored.find_entry("hall", EntryKind.PLAN, "job", number)]

    assert found == sorted(rounds)


def test_config_edits_preserve_runtime_changes(start_with_state):
    def make_config(**roles):
        return "".join(
            f'[[sites.default.devices]]\nname = "{name}"\nrole = "{role}"\n' for name, role in roles.items()
        )

    with (
        start_with_state(make_config(a="learner", b="learner", c="learner")) as daemon,
        daemon.create_client() as client,
    ):
        client.update_inventory(Device(name=name, role=Role.SENSOR) for name in "az")
    with start_with_state(make_config(a="learner", b="sensor", d="learner")).create_client() as client:
        roles = {device.name: device.role for device in client.devices()}
    assert roles == {"a": "sensor", "b": "sensor", "d": "learner", "z": "sensor"}


def test_a_removed_site_stays_removed_and_an_unnamed_one_is_kept(start_with_state):
    with (
        start_with_state() as daemon,
        daemon.create_client("old") as old,
        daemon.create_client("kept") as retained,
    ):
        old.update_inventory(DEVICES)
        retained.update_inventory(DEVICES)
        old.remove_site()
    with (
        start_with_state("[sites.hall]") as daemon,
        daemon.create_client("kept") as retained,
        daemon.create_client("hall") as hall,
    ):
        with pytest.raises(InputError, match=r"no site 'kept'.*'hall'"):
            retained.update_inventory(DEVICES)
        with pytest.raises(InputError, match="always served"):
            hall.remove_site()
    with start_with_state().create_client("") as client:
        assert [site.name for site in client.status().sites] == ["default", "kept"]
