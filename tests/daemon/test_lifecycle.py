import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tests.support.hall import DEVICES, get_site_status, make_batch, run_rounds, wait_until
from tests.support.rpc_methods import SERVICES

from airtakt.adapters.recording.reader import read_events
from airtakt.wire.client import Client

EPHEMERAL_PORT_OPTIONS = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]


def test_default_state_directory_is_private_and_follows_xdg(tmp_path):
    command = [sys.executable, "-m", "airtakt", "serve", "--json", *EPHEMERAL_PORT_OPTIONS]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    ) as daemon:
        try:
            with Client(json.loads(daemon.stdout.readline())["listen"]) as client:
                assert get_site_status(client).name == "default"
        finally:
            daemon.terminate()
    assert (tmp_path / "airtakt/state.sqlite").exists()
    assert (tmp_path / "airtakt").stat().st_mode & 0o077 == 0


def test_daemon_does_not_load_torch_numba_or_pyarrow(client, shared_daemon):
    client.update_inventory(DEVICES)
    run_rounds(client, range(2))
    mapped = Path(f"/proc/{shared_daemon.process.pid}/maps").read_text()
    assert [name for name in ("numpy", "torch", "numba", "pyarrow") if f"/{name}/" in mapped] == ["numpy"]


def test_reflection_and_health_cover_every_service(client):
    reflection = ProtoReflectionDescriptorDatabase(client.channel)
    for service in SERVICES:
        assert service.full_name in reflection.get_services()
        assert reflection.FindFileContainingSymbol(service.full_name).name == service.file.name
        health = HealthStub(client.channel).Check(HealthCheckRequest(service=service.full_name))
        assert health.status == HealthCheckResponse.SERVING


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signal_ends_streams_and_exits_cleanly(daemon, number):
    with daemon.create_client(retry_for_s=0) as client, client.stream() as stream:
        stream.send(make_batch(0))
        stream.flush()
        health = HealthStub(client.channel).Watch(HealthCheckRequest())
        assert next(health).status == HealthCheckResponse.SERVING

        daemon.process.send_signal(number)
        assert next(health).status == HealthCheckResponse.NOT_SERVING
        assert daemon.process.wait(timeout=30) == 0
    assert [json.loads(line)["level"] for line in daemon.read_log().splitlines()] == ["info", "info"]


def test_exit_is_clean_while_source_waits_for_unresponsive_peer(start_daemon):
    with socket.create_server(("127.0.0.1", 0)) as gnb:
        daemon = start_daemon(
            f'sites.hall.sources = [{{ location = "ws://127.0.0.1:{gnb.getsockname()[1]}" }}]'
        )
        with gnb.accept()[0]:
            daemon.process.terminate()
            assert daemon.process.wait(timeout=30) == 0


def test_second_daemon_on_same_port_or_state_fails_immediately(shared_daemon, airtakt, tmp_path, monkeypatch):
    monkeypatch.delenv("GRPC_VERBOSITY")  # The daemon must suppress gRPC's log output itself.
    for option, value_in_use, message in (
        ("--listen", shared_daemon.address, "cannot listen"),
        ("--metrics-listen", shared_daemon.metrics_address, "cannot listen"),
        ("--state-dir", shared_daemon.state_dir, "another daemon uses"),
    ):
        second_daemon = airtakt(
            "serve", *EPHEMERAL_PORT_OPTIONS, "--state-dir", tmp_path, option, value_in_use
        )
        assert second_daemon.returncode == 2
        [line] = second_daemon.stderr.splitlines()
        assert message in line
        assert option in line


def test_sources_and_recording_are_loaded_from_config(start_daemon, tmp_path):
    (tmp_path / "arm.csv").write_text("sent_s,delay_s\n0,0.001\n1,0.001\nbad,0.001\n2,5\n3,0.001\n")
    (tmp_path / "other.csv").write_text("nothing that is known\n")
    daemon = start_daemon("""
        [sites.default]
        recording = { path = "hall.arrows" }
        sources = [{ location = "arm.csv", name = "arm" }, { location = "other.csv" }]
        [[sites.default.devices]]
        name = "arm"
        role = "URLLC"
        requirement = { delay_bound_s = 0.01, survival_time_s = 0.091 }
    """)
    with daemon.create_client() as client:
        wait_until(
            lambda: [source.state[:5] for source in get_site_status(client).sources] == ["ended", "faile"]
        )
        assert daemon.get_metric("airtakt_urllc_downtime_seconds_total") == pytest.approx(0.9)
        assert daemon.get_metric("airtakt_source_skipped_records_total", source="arm") == 1
        client.update_inventory(DEVICES)
        run_rounds(client, range(2))
        assert get_site_status(client).recording == "on"
    daemon.stop()

    kinds = [type(event.event).__name__ for event in read_events(tmp_path / "hall.arrows")]
    assert kinds[-7:] == ["InventoryChange", *["Telemetry", "PlannedRound", "FinishedRound"] * 2]
