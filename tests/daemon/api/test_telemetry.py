"""Late, duplicate and out-of-order telemetry, and clock jumps."""

import os
from dataclasses import replace

import pytest
from tests.support.hall import ARM, DEVICES, DOWNTIME_S, get_site_status, make_batch, make_request, wait_until

from airtakt.core.errors import InputError
from airtakt.core.inventory import Binding, Device, Role
from airtakt.core.telemetry import Radio, Telemetry
from airtakt.v1.status_pb2 import Coverage


@pytest.fixture(autouse=True)
def _populate_site(client):
    client.update_inventory(DEVICES)


def test_duplicate_batch_counts_once(client):
    receipts = [client.report(make_batch(number)) for number in (0, 1, 1, 0, 2)]

    assert [receipt.duplicate for receipt in receipts] == [False, False, True, True, False]
    [flow] = get_site_status(client).flows
    assert (flow.packets, flow.downtime_s) == (300, pytest.approx(3 * DOWNTIME_S))


def test_out_of_order_batch_is_late_and_its_packets_count_as_lost(client):
    with client.stream() as stream:
        for number in (0, 2, 1):
            stream.send(make_batch(number))

    assert (stream.totals.batches, stream.totals.duplicates, stream.totals.late_packets) == (3, 0, 100)
    [flow] = get_site_status(client).flows
    missing_second_s = 2.005 - 1.01 - 0.01
    assert (flow.packets, flow.downtime_s) == (300, pytest.approx(2 * DOWNTIME_S + missing_second_s))


def test_row_order_does_not_affect_downtime(client):
    batch = make_batch(0)
    client.report(replace(batch, packets=batch.packets.take(slice(None, None, -1))))
    assert get_site_status(client).flows[0].downtime_s == pytest.approx(DOWNTIME_S)


@pytest.mark.parametrize("jump_s", [-5_000, 5_000])
def test_clock_reset_in_new_epoch_loses_no_data(client, jump_s):
    client.report(make_batch(0, start_s=10_000))
    client.report(make_batch(0, epoch=1, start_s=10_000 + jump_s))

    [flow] = get_site_status(client).flows
    assert (flow.downtime_s, flow.observed_s) == pytest.approx((2 * DOWNTIME_S, 2), abs=0.006)


@pytest.mark.parametrize("period_s", [None, 0.01])
@pytest.mark.parametrize("step_s", [-5_000, 5_000])
def test_clock_step_within_epoch_is_rebased(client, period_s, step_s):
    client.update_inventory([replace(ARM, requirement=replace(ARM.requirement, period_s=period_s))])
    client.report(make_batch(0, start_s=10_000))
    assert client.report(make_batch(1, start_s=10_001 + step_s)).late_packets == 0

    [flow] = get_site_status(client).flows
    assert (flow.downtime_s, flow.observed_s) == pytest.approx((2 * DOWNTIME_S, 1.995))


def test_dead_source_shows_in_its_flows_ages_inputs_and_the_log(start_daemon):
    daemon = start_daemon("[sites.default]\nstale_after_s = 0.05")
    with daemon.create_client() as client:
        client.update_inventory(DEVICES)
        client.report(make_batch(0))
        wait_until(lambda: "source disconnected" in daemon.read_log())
        status = get_site_status(client)
        assert status.flows[0].stale
        assert min(device.link.age_s for device in status.devices if device.link.HasField("age_s")) > 0.05
        assert {entry.coverage for entry in status.inputs} == {Coverage.COVERAGE_MISSING}
        names = {sample.name for sample in daemon.scrape_samples()}
        assert "airtakt_urllc_downtime_seconds_total" in names
        assert not names & {"airtakt_urllc_availability_ratio", "airtakt_radio_sinr_db"}

        client.report(replace(make_batch(1), final=True))
        assert daemon.get_metric("airtakt_urllc_availability_ratio") == pytest.approx(1 - DOWNTIME_S)


def test_daemon_wall_clock_does_not_affect_plans(start_daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import itertools, time\n"
        "years = itertools.cycle([1, 50, 3])\n"
        "time.time = lambda: 3e7 * next(years)\n"
        "time.time_ns = lambda: int(1e9 * time.time())\n"
    )
    with start_daemon(env=os.environ | {"PYTHONPATH": str(tmp_path)}).create_client() as client:
        client.update_inventory(DEVICES)
        for number in range(3):
            client.report(make_batch(number))
            assert not client.plan_round(make_request(number)).fallback


def test_stale_data_uses_fallback_and_is_reported(start_daemon):
    daemon = start_daemon("[sites.default]\nstale_after_s = 0.05")
    with daemon.create_client() as client:
        client.update_inventory(DEVICES)
        client.report(make_batch(0))
        wait_until(lambda: daemon.get_metric("airtakt_source_stale", source="gnb"))
        plan = client.plan_round(make_request(0))
        replayed = client.plan_round(make_request(1), stale_sources=[])

    assert (plan.policy, plan.fallback, plan.protection) == ("balanced", "stale_data", "unprotected")
    assert (replayed.fallback, replayed.protection) == ("", "protected")
    assert daemon.get_metric("airtakt_fallbacks_total", cause="stale_data") == 1
    assert daemon.get_metric("airtakt_plans_total", protection="unprotected") == 1
    assert "fallback policy used" in daemon.read_log()


def test_status_lists_unbound_rntis_until_they_are_bound(client, shared_daemon):
    radio = Radio(device=[0], direction=[1], end_s=[1], interval_s=[1], cell=[3], cqi=[12])
    label = "rnti:3:0x4601"
    client.report(
        Telemetry(source="du", epoch=0, sequence=0, complete_until_s=1, names=(label,), radio=radio)
    )

    [unbound] = get_site_status(client).unbound
    assert (unbound.source, unbound.label, unbound.link.cell, unbound.link.cqi) == ("du", label, 3, 12)
    assert not unbound.link.HasField("rsrp_dbm")
    assert shared_daemon.get_metric("airtakt_radio_cqi", site=client.site, device=label) == 12

    client.update_inventory([Device(name="new", role=Role.LEARNER, bindings=(Binding(label=label),))])
    status = get_site_status(client)
    coverage = {entry.name: Coverage.Name(entry.coverage) for entry in status.inputs}
    assert not status.unbound
    assert [coverage[name] for name in ("cqi", "link_sinr_db", "rsrp_dbm")] == [
        "COVERAGE_MEASURED",
        "COVERAGE_DERIVED",
        "COVERAGE_MISSING",
    ]


@pytest.mark.parametrize("name", ["", "two\nlines", "x" * 129])
def test_batch_with_invalid_name_is_rejected(client, name):
    with pytest.raises(InputError, match="printable"):
        client.report(Telemetry(source="du", epoch=0, sequence=0, complete_until_s=1, names=("arm", name)))
    assert not get_site_status(client).sources


def test_status_reports_pushed_source_without_devices(client):
    client.report(make_batch(0, source="busy"))
    client.report(Telemetry(source="idle", epoch=0, sequence=0, complete_until_s=0, names=()))
    assert [source.state for source in get_site_status(client).sources] == [
        "connected",
        "connected, no devices",
    ]
