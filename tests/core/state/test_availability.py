import csv
from math import nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Packets, Telemetry


def make_urllc_site(bound_s=0.02, survival_s=0.01, period_s=None, window_s=300.0):
    site = Site(window_s)
    requirement = Requirement(delay_bound_s=bound_s, survival_time_s=survival_s, period_s=period_s)
    site.update_inventory([Device(name="robot", role=Role.URLLC, requirement=requirement)])
    return site


def make_batch(number, rows, until_s, final=False, epoch=0):
    sequence, sent_s, delay_s = zip(*rows, strict=True) if len(rows) else ((), (), ())
    packets = Packets(device=[0] * len(rows), sequence=sequence, sent_s=sent_s, delay_s=delay_s)
    return Telemetry(
        source="app",
        epoch=epoch,
        sequence=number,
        complete_until_s=until_s,
        final=final,
        names=("robot",),
        packets=packets,
    )


def ingest_rows(site, rows, batch_size):
    for start in range(0, len(rows), batch_size):
        part = rows[start : start + batch_size]
        site.ingest(make_batch(start, part, part[-1][1], final=start + batch_size >= len(rows)))
    return site.availability.flows[0]


def compute_reference_downtime(rows, bound_s, survival_s):
    """Return downtime and observed time from a per-packet reference implementation."""
    numbers, sent_s, _ = zip(*rows, strict=True)
    delays_s = {number: delay_s for number, _, delay_s in rows}
    downtime_s, outage_start_s = 0.0, None
    for number in range(numbers[0], numbers[-1] + 1):
        send_time_s, delay_s = np.interp(number, numbers, sent_s), delays_s.get(number, nan)
        if delay_s <= bound_s and outage_start_s is not None:
            downtime_s += max(send_time_s + delay_s - outage_start_s - survival_s, 0)
            outage_start_s = None
        elif not delay_s <= bound_s and outage_start_s is None:
            outage_start_s = send_time_s + bound_s
    end_s = sent_s[-1] + bound_s
    if outage_start_s is not None:
        downtime_s += max(end_s - outage_start_s - survival_s, 0)
    return downtime_s, end_s - sent_s[0]


steps = st.tuples(
    st.sampled_from([1, 1, 1, 2, 7]), st.floats(0.002, 0.03), st.sampled_from([0.001, 0.019, 0.05, nan])
)


@given(st.lists(steps, min_size=1, max_size=60), st.integers(1, 20), st.sampled_from([0, 0.01, 0.04]))
def test_any_batching_matches_reference_implementation(steps, batch_size, survival_s):
    numbers, interarrivals_s, delays_s = zip(*steps, strict=True)
    rows = list(zip(np.cumsum(numbers).tolist(), np.cumsum(interarrivals_s).tolist(), delays_s, strict=True))
    site = make_urllc_site(survival_s=survival_s)
    flow = ingest_rows(site, rows, batch_size)
    downtime_s, observed_s = compute_reference_downtime(rows, 0.02, survival_s)
    assert (flow["downtime_s"], flow["observed_s"]) == pytest.approx((downtime_s, observed_s), abs=1e-9)
    assert site.availability.compute_windowed()[0] == pytest.approx(1 - downtime_s / observed_s)


@pytest.mark.parametrize("batch_size", [1, 7, 1000, 10_000])
def test_real_uplink_trace(reference_dir, batch_size):
    with (reference_dir / "captures/latency/edaf_oai_uplink.csv").open() as file:
        rows = [
            (int(r["seqno"]), float(r["send.timestamp"]), float(r["e2e_delay"]) / 1e3)
            for r in csv.DictReader(file)
        ]
    site = make_urllc_site()
    ingest_rows(site, rows, batch_size)
    assert (
        round(site.availability.compute_cumulative()[0], 6)
        == round(site.availability.compute_windowed()[0], 6)
        == 0.886018
    )


def test_unobserved_flow_has_nan_availability():
    site = make_urllc_site(period_s=0.01)
    site.ingest(make_batch(0, [], 100.0))
    assert np.isnan(site.availability.compute_windowed()).all()


@pytest.mark.parametrize("watermarks_s", [[], [0.3, 0.7]])
def test_periodic_flow_without_packets_has_one_outage(watermarks_s):
    site = make_urllc_site(period_s=0.01)
    site.ingest(make_batch(0, [(0, 0.0, 0.001)], 0.0))
    for number, until_s in enumerate(watermarks_s, 1):
        site.ingest(make_batch(number, [], until_s))
        assert site.availability.flows[0]["downtime_s"] == pytest.approx(until_s - 0.04)
    site.ingest(make_batch(9, [(1, 1.0, 0.005)], 1.0))
    flow = site.availability.flows[0]
    assert (flow["downtime_s"], flow["outages"]) == (pytest.approx(1.005 - 0.04), 1)


def test_packets_are_buffered_until_watermark_and_late_packets_dropped():
    site = make_urllc_site()
    site.ingest(make_batch(0, [(0, 0.0, 0.001), (9, 0.09, 0.001)], 0.0))
    site.ingest(make_batch(1, [(n, n / 100, 0.001) for n in (8, 3, 1, 2, 2, 4, 5, 6, 7)], 0.09))
    assert site.ingest(make_batch(2, [(4, 0.04, nan)], 0.09)).late_packets == 1
    flow = site.availability.flows[0]
    assert (flow["packets"], flow["missed"], site.sources["app"].late_packets) == (10, 0, 2)


def test_duplicate_batch_is_ignored_and_new_epoch_may_reset_clock():
    site = make_urllc_site()
    first = make_batch(5, [(0, 50.0, 0.001), (1, 51.0, 0.001)], 51.0, epoch=1)
    assert [site.ingest(first).duplicate for _ in range(2)] == [False, True]
    site.ingest(make_batch(0, [(70, 0.0, 0.001), (71, 2.0, 0.001)], 2.0, epoch=2))
    assert site.ingest(first).duplicate
    flow = site.availability.flows[0]
    assert (flow["observed_s"], flow["downtime_s"], flow["packets"]) == (pytest.approx(3.02), 0, 4)


@pytest.mark.parametrize("batch_size", [13, 100_000])
def test_window_excludes_old_outages(batch_size):
    rows = [(n, n / 100, nan if 100 <= n < 600 or 9000 <= n < 9100 else 0.0) for n in range(9990)]
    site = make_urllc_site(window_s=30.0)
    ingest_rows(site, rows, batch_size)
    assert site.availability.compute_windowed()[0] == pytest.approx(1 - 0.97 / 29.91)
    assert site.availability.compute_cumulative()[0] == pytest.approx(1 - (4.97 + 0.97) / 99.91)


def test_records_lost_in_a_restart_are_no_outage():
    site, restarted = make_urllc_site(period_s=0.01), make_urllc_site(period_s=0.01)
    site.ingest(make_batch(0, [(0, 0.0, 0.001), (1, 0.01, 0.001)], 0.01))
    restarted.restore(site.export_state())
    restarted.ingest(make_batch(7, [(500, 5.0, 0.001), (501, 5.01, 0.001)], 5.01))
    flow = restarted.availability.flows[0]
    assert (flow["downtime_s"], flow["observed_s"]) == (0, pytest.approx(0.02))
