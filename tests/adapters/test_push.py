"""Tests of `PacketReporter` and of the packet example."""

import signal
import time
from pathlib import Path

import pytest
from tests.support.captures import TRACE_AVAILABILITY, wait_until

from airtakt.adapters import push
from airtakt.adapters.push import PacketReporter
from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.state.sources import Receipt

EXAMPLES = Path(__file__).parents[2] / "examples"


def make_arm_device(period_s=None):
    requirement = Requirement(delay_bound_s=0.02, survival_time_s=0.01, period_s=period_s)
    return Device(name="arm", role=Role.URLLC, requirement=requirement)


def add_packets(reporter, sequences):
    for sequence in sequences:
        reporter.add(
            "arm", sequence / 100, sequence / 100 + (0.03 if sequence in (40, 41, 42) else 0.005), sequence
        )


def test_records_are_counted_for_any_clock_origin_and_order(site):
    site.client.update_inventory([make_arm_device()])
    with PacketReporter(site.client, "plc", lateness_s=600) as reporter:
        add_packets(reporter, range(50, 100))
        reporter.add("arm", 1.75e12, None)
        wait_until(lambda: reporter.parse_context.records == 50)
        add_packets(reporter, range(50))
    assert site.get_metric("urllc_availability_ratio") == pytest.approx(TRACE_AVAILABILITY)
    assert reporter.parse_context.skipped == {"impossible value": 1}


def test_idle_periodic_flow_accrues_downtime(site):
    site.client.update_inventory([make_arm_device(period_s=0.01)])
    with PacketReporter(site.client, "plc", lateness_s=0.1) as reporter:
        add_packets(reporter, range(10))
        wait_until(lambda: (site.get_metric("urllc_downtime_seconds_total") or 0) > 0.2)
    observed_s = site.get_metric("urllc_observed_seconds_total")
    assert observed_s - site.get_metric("urllc_downtime_seconds_total") == pytest.approx(0.13)


class UnreliableClient:
    def __init__(self, client):
        self.client, self.is_unreachable, self.failed_attempts = client, False, 0

    def report(self, batch):
        if self.is_unreachable:
            self.failed_attempts += 1
            raise ConnectionError("daemon unreachable")
        return self.client.report(batch)


@pytest.mark.parametrize(("queue_size", "expected_packets"), [(100, 100), (20, 40)])
def test_records_are_queued_while_disconnected_and_overflow_is_not_packet_loss(
    site, monkeypatch, queue_size, expected_packets
):
    monkeypatch.setattr(push, "MAX_QUEUED_RECORDS", queue_size)
    site.client.update_inventory([make_arm_device()])
    client = UnreliableClient(site.client)
    with PacketReporter(client, "plc", lateness_s=600) as reporter:
        for start in (0, 15):
            add_packets(reporter, range(start, start + 15))
            wait_until(lambda start=start: reporter.parse_context.records == start + 15)
        client.is_unreachable = True
        wait_until(lambda: client.failed_attempts)
        add_packets(reporter, range(30, 90))
        client.is_unreachable = False
        wait_until(lambda: reporter.parse_context.skipped or reporter.parse_context.records == 90)
        add_packets(reporter, range(90, 100))
    assert site.get_metric("urllc_packets_total") == expected_packets
    assert site.get_metric("urllc_missed_packets_total") == (3 if expected_packets == 100 else 0)


def test_packet_example_reports_every_packet(site, spawn_python, airtakt):
    example_directory, target_options = EXAMPLES / "packets", ("--to", site.address, "--site", site.name)
    airtakt("devices", "--put", example_directory / "devices.toml", *target_options)
    # With this lateness no packet falls behind the watermark, even on a stalled host.
    receiver = spawn_python(
        example_directory / "receiver.py", "--port", 0, "--lateness", 600, *target_options
    )
    port = receiver.stdout.readline().split()[-1]
    assert (
        spawn_python(example_directory / "sender.py", "robot-1", "--port", port, "--packets", 30).wait() == 0
    )
    wait_until(lambda: site.get_metric("source_rows_total") == 30)
    receiver.send_signal(signal.SIGINT)
    assert receiver.wait() == 0
    assert site.get_metric("urllc_packets_total", device="robot-1") == 30
    assert site.get_metric("source_late_packets_total") == 0


class RecordingClient:
    def __init__(self):
        self.batches = []

    def report(self, batch):
        self.batches.append(batch)
        return Receipt()


@pytest.mark.parametrize("errors_s", [[0, 3600, 0], [0, -3600, 0], [0, 0, 5], [3600] * 3])
def test_one_device_does_not_move_the_watermark(errors_s):
    client = RecordingClient()
    with PacketReporter(client, "plc") as reporter:
        for sequence, error_s in enumerate(errors_s):
            reporter.add("arm", time.time(), None, sequence)
            reporter.add("press", time.time() + error_s, None, sequence)
            wait_until(lambda count=2 * sequence + 2: reporter.parse_context.records == count)
        end_s = time.time()
    watermarks_s = [batch.complete_until_s for batch in client.batches]
    assert end_s - 600 < min(watermarks_s) <= max(watermarks_s) < time.time() - 0.9
