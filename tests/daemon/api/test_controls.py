"""Holds and maintenance windows, through the client, the command line, restarts and recordings."""

import json
import time
from dataclasses import replace
from datetime import UTC, datetime
from math import inf, nan

import pytest
from tests.support.hall import ARM, DEVICES, DOWNTIME_S, get_site_status, make_batch, wait_until

from airtakt.adapters.recording import read_events
from airtakt.core.controls import Controls, Hold, MaintenanceWindow
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Packets


def test_controls_start_and_expire_with_time():
    window = MaintenanceWindow(start_s=10, end_s=20)
    controls = Controls(hold=Hold(start_s=0, end_s=15)).add_windows(["arm"], window)
    assert [controls.get_hold_remaining_s(now_s) for now_s in (5, 15, 16)] == [10, 0, 0]
    assert [controls.advance_to(now_s).devices_in_maintenance for now_s in (9, 10, 20)] == [
        set(),
        {"arm"},
        set(),
    ]
    assert controls.add_windows(["arm"], window) == controls
    assert controls.remove_windows(["arm"], include_scheduled=False) == controls
    assert controls.add_windows([""], window).advance_to(10).devices_in_maintenance is None
    assert Controls(hold=Hold(start_s=0)).get_hold_remaining_s(1e10) == inf


def test_commands_set_and_clear_controls(client, shared_daemon, airtakt):
    def run_command(*arguments):
        result = airtakt(*arguments, "--to", shared_daemon.address, "--site", client.site)
        assert result.returncode == 0, result.stderr
        return result.stdout

    client.update_inventory(DEVICES)
    hold = json.loads(run_command("hold", "--for", "30min", "--reason", "[b]audit", "--json"))["hold"]
    assert hold["end_s"] - hold["start_s"] == pytest.approx(1_800)
    assert "[b]audit" in run_command("status")
    assert shared_daemon.get_metric("airtakt_hold_active", site=client.site) == 1
    assert "not held" in run_command("resume")
    assert shared_daemon.get_metric("airtakt_hold_active", site=client.site) == 0

    assert "scheduled" in run_command("maintenance", "--start", "2090-01-31T06:00+01:00", "--for", "2h")
    assert "arm is in maintenance" in run_command("maintenance", "--device", "arm", "--for", "1h")
    assert shared_daemon.get_metric("airtakt_maintenance_active", site=client.site, device="arm") == 1
    [scheduled] = json.loads(run_command("maintenance", "--end", "--json"))["maintenance"]
    assert scheduled["end_s"] == datetime(2090, 1, 31, 7, tzinfo=UTC).timestamp()
    assert not client.end_maintenance(include_scheduled=True).maintenance


def test_invalid_controls_are_rejected(client):
    with pytest.raises(InputError, match="no site"):
        client.hold_training()
    client.update_inventory(DEVICES)
    for duration_s in (0, -1, nan, inf):
        with pytest.raises(InputError, match="duration_s"):
            client.hold_training(duration_s)
    with pytest.raises(InputError, match="no device 'amr'"):
        client.schedule_maintenance(60, ["amr"])
    with pytest.raises(InputError, match="past"):
        client.schedule_maintenance(60, start_s=time.time() - 120)
    assert not get_site_status(client).controls.ListFields()


def test_controls_expire_survive_restarts_and_replay(start_daemon, tmp_path, airtakt, shared_daemon):
    config = '[sites.default]\nrecording = { path = "site.arrows" }'
    daemon = start_daemon(config, state_dir=tmp_path / "state")
    with daemon.create_client() as client:
        client.update_inventory(DEVICES)
        client.hold_training(0.01)
        wait_until(lambda: not get_site_status(client).controls.HasField("hold"))
        client.hold_training(reason="audit")
        expected = client.schedule_maintenance(3_600, ["arm"])
    for stop_process in ("kill", "terminate"):
        getattr(daemon.process, stop_process)()
        daemon.process.wait()
        daemon = start_daemon(config, state_dir=tmp_path / "state")
        with daemon.create_client() as client:
            assert get_site_status(client).controls == expected
    daemon.stop()

    recorded = [event for _, event in read_events(tmp_path / "site.arrows") if isinstance(event, Controls)]
    assert (recorded[-1].hold.reason, recorded[-1].devices_in_maintenance) == ("audit", {"arm"})
    result = airtakt("feed", tmp_path / "site.arrows", "--to", shared_daemon.address, "--site", "replayed")
    assert result.returncode == 0, result.stderr
    assert "reason='replay'" in shared_daemon.read_log()
    with shared_daemon.create_client("replayed") as client:
        assert not get_site_status(client).controls.ListFields()


@pytest.mark.parametrize("devices", [["arm"], []], ids=["device", "site"])
def test_silence_during_maintenance_is_not_downtime(client, devices):
    client.update_inventory([replace(ARM, requirement=replace(ARM.requirement, period_s=0.01))])
    client.report(make_batch(0))
    client.schedule_maintenance(3_600, devices)
    client.report(replace(make_batch(600), sequence=1, packets=Packets()))
    client.end_maintenance()
    client.report(replace(make_batch(601), sequence=2))
    [flow] = get_site_status(client).flows
    assert flow.downtime_s == pytest.approx(2 * DOWNTIME_S)
    assert flow.observed_s == pytest.approx(2, abs=0.1)
