import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import replace

import pytest
from tests.support.hall import ARM, DEVICES, make_batch, make_outcome, make_request, run_rounds

from airtakt.core.inventory import Device, Role
from airtakt.core.telemetry import CellLoad, Packets, Telemetry
from airtakt.daemon.metrics.http import MAX_CONNECTIONS
from airtakt.wire.address import Address

SPECIAL_NAME = "a\"} 1 \\n'; DROP TABLE journal; -- ../<b>ü"


def test_unmeasured_values_have_no_series(client, shared_daemon):
    client.update_inventory(DEVICES)
    names = {
        sample.name for sample in shared_daemon.scrape_samples() if sample.labels.get("site") == client.site
    }

    assert "airtakt_devices" in names
    assert not [name for name in names if "availability" in name or "radio" in name or "median" in name]


def test_round_metrics_match_plans_and_outcomes(client, shared_daemon):
    client.update_inventory(DEVICES)
    client.report(make_batch(0))
    plans = [client.plan_round(make_request(number)) for number in range(3)]
    for plan, delay_s in zip(plans, (0.4, 2, 10), strict=True):
        client.finish_round(replace(make_outcome(plan, delay_s), timed_out=delay_s == 10))

    def get_site_metric(name, **labels):
        return shared_daemon.get_metric(f"airtakt_{name}", site=client.site, **labels)

    assert [get_site_metric("training_delay_seconds_bucket", le=le) for le in ("0.3", "2.0", "+Inf")] == [
        0,
        2,
        3,
    ]
    assert (
        get_site_metric("training_median_delay_seconds"),
        get_site_metric("rounds_total", result="timed_out"),
    ) == (2, 1)
    assert get_site_metric("guard_pause_seconds_total") == pytest.approx(
        sum(plan.start_after_s for plan in plans)
    )
    assert get_site_metric("floor_added_learners_total") == sum(len(plan.added_by_floor) for plan in plans)
    assert get_site_metric("urllc_budget_seconds") < 0
    assert get_site_metric("urllc_violating_flows") == 1


def test_special_characters_in_names_are_escaped(shared_daemon):
    with shared_daemon.create_client(SPECIAL_NAME) as client:
        client.update_inventory([replace(ARM, name=SPECIAL_NAME), *DEVICES[1:]])
        batch = make_batch(0, source=SPECIAL_NAME)
        client.report(replace(batch, names=(SPECIAL_NAME, *batch.names[1:])))
        assert client.plan_round(make_request(0, run=SPECIAL_NAME)).run == SPECIAL_NAME

    assert (
        shared_daemon.get_metric("airtakt_urllc_packets_total", site=SPECIAL_NAME, device=SPECIAL_NAME) == 100
    )
    assert shared_daemon.get_metric("airtakt_sensor_deliveries_total", site=SPECIAL_NAME) == 10
    assert SPECIAL_NAME in [json.loads(line).get("site") for line in shared_daemon.read_log().splitlines()]


def test_label_cardinality_is_bounded_and_includes_worst_device(start_daemon):
    daemon = start_daemon("[metrics]\nmax_devices = 2")
    names = tuple(f"arm-{number}" for number in range(6))
    packets = Packets(device=[*range(6)] * 2, sent_s=[0] * 6 + [1] * 6, delay_s=[0, 0, 0, 0, 5, 0] + [0] * 6)
    with daemon.create_client() as client:
        client.update_inventory(replace(ARM, name=name) for name in names)
        client.update_inventory(Device(name=f"cam-{number}", role=Role.LEARNER) for number in range(6))
        client.report(
            Telemetry(source="s", epoch=0, sequence=0, complete_until_s=1, names=names, packets=packets)
        )

    labeled_devices = {
        sample.labels["device"] for sample in daemon.scrape_samples() if "device" in sample.labels
    }
    assert labeled_devices == {"arm-4", "arm-0", "cam-0", "cam-1"}
    assert daemon.get_metric("airtakt_urllc_observed_flows") == 6


@pytest.mark.parametrize(
    "request_bytes", [b"GET / HTTP/1.1\r\n\r\n", b"\xff\x00\r\n\r\n", b"GET /metrics", b"x" * 70_000]
)
def test_invalid_http_requests_get_no_metrics(shared_daemon, request_bytes):
    address = Address.parse(shared_daemon.metrics_address)
    with socket.create_connection(address, timeout=20) as connection, suppress(OSError):
        connection.sendall(request_bytes)
        connection.shutdown(socket.SHUT_WR)
        assert b"200 OK" not in connection.recv(100)
    assert shared_daemon.get_metric("airtakt_state_writable") == 1


def test_idle_connections_do_not_block_a_scrape(shared_daemon):
    with ExitStack() as idle:
        for _ in range(MAX_CONNECTIONS + 10):
            idle.enter_context(socket.create_connection(Address.parse(shared_daemon.metrics_address)))
        assert shared_daemon.get_metric("airtakt_state_writable") == 1


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on the PATH")
def test_promtool_accepts_the_exposition(client, shared_daemon):
    client.update_inventory(DEVICES)
    run_rounds(client, range(3))
    load = CellLoad(cell=[7], direction=[0], end_s=[4], interval_s=[1], total_prbs=[106], used_prbs=[0])
    client.report(replace(make_batch(3), cells=load))

    assert shared_daemon.get_metric("airtakt_cell_used_prbs", site=client.site, cell="7") == 0
    subprocess.run(["promtool", "check", "metrics"], input=shared_daemon.scrape(), text=True, check=True)
