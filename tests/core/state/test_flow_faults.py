"""Single faults of clocks, counters and sources, with results worked out from the definition."""

from dataclasses import replace
from math import nan

import numpy as np
import pytest

from airtakt.adapters.ingest.sources import TelemetrySource
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import LimitError
from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.state import ingestion
from airtakt.core.state.site import Site
from airtakt.core.telemetry import STATE_CHANGE, Packets, Radio, Telemetry, UnobservedSpans

START_S, PERIOD_S = 1_750_000_000.0, 0.01
NAMES = ("robot-1", "robot-2")
RECOVERY_S = 0.02 + 0.01 - 0.004
"""A loss of n packets is downtime for n periods minus this: the bound and survival time, less the delay."""


def make_site(period_s=PERIOD_S):
    site, requirement = Site(), Requirement(delay_bound_s=0.02, survival_time_s=0.01, period_s=period_s)
    site.update_inventory(Device(name=name, role=Role.URLLC, requirement=requirement) for name in NAMES)
    return site


def restart_site(site):
    restarted = make_site()
    restarted.restore(site.export_state())
    return restarted


def get_counter(site, name, device=0):
    return site.availability.flows[name][3 * device]


def approx_s(time_s):
    return pytest.approx(time_s, abs=1e-3)


class PacketSource:
    """Builds batches with one packet per period and device, on a simulated clock."""

    def __init__(self, name="plc", device_count=1, is_numbered=True, start_s=START_S):
        self.name, self.is_numbered, self.now_s = name, is_numbered, start_s
        self.offsets_s, self.epoch, self.batch_count, self.packet_count = np.zeros(device_count), 9, 0, 0

    def advance(self, duration_s, lost_s=0.0, **fields):
        """Return the next batch. The packets of its first `lost_s` have no record."""
        count = round(duration_s / PERIOD_S)
        index, device = (
            grid.ravel() for grid in np.mgrid[round(lost_s / PERIOD_S) : count, : len(self.offsets_s)]
        )
        packets = Packets(
            device=device,
            sequence=self.packet_count + index if self.is_numbered else (),
            sent_s=self.now_s + (index + 0.5) * PERIOD_S + self.offsets_s[device],
            delay_s=np.full(len(index), 0.004),
        )
        self.now_s += count * PERIOD_S
        self.packet_count, self.batch_count = self.packet_count + count, self.batch_count + 1
        header = {"source": self.name, "epoch": self.epoch, "sequence": self.batch_count, "names": NAMES}
        return Telemetry(**header, complete_until_s=self.now_s, packets=packets, **fields)


def ingest_trace(site, sequence, sent_s, delay_s=0.004):
    packets = Packets(
        device=[0] * len(sent_s), sequence=sequence, sent_s=sent_s, delay_s=np.resize(delay_s, len(sent_s))
    )
    header = {"source": "file", "epoch": 0, "sequence": 0, "final": True, "names": NAMES}
    site.ingest(Telemetry(**header, complete_until_s=max(sent_s), packets=packets))
    return site


@pytest.mark.parametrize("period_s", [PERIOD_S, None])
@pytest.mark.parametrize("step_s", [-1.7e9, -3600, -37, -0.5, 3600, 86_400])
def test_source_clock_step_loses_nothing_and_later_losses_count(step_s, period_s):
    site, source = make_site(period_s), PacketSource(device_count=2)
    site.ingest(source.advance(10))
    source.now_s += step_s
    assert not any(site.ingest(source.advance(2, lost_s)).late_packets for lost_s in (0, 1, 0))
    assert get_counter(site, "downtime_s", 1) == approx_s(1 - RECOVERY_S)
    assert get_counter(site, "observed_s", 1) == pytest.approx(16, abs=0.02)
    assert site.find_live_flows()[[0, 3]].all()


def test_clock_step_during_an_outage_keeps_its_duration():
    site, source = make_site(), PacketSource()
    site.ingest(source.advance(10))
    site.ingest(source.advance(20, lost_s=20))
    source.now_s -= 3600
    for lost_s in (10, 10, 5):
        site.ingest(source.advance(10, lost_s))
    assert (get_counter(site, "downtime_s"), get_counter(site, "outages")) == (approx_s(45 - RECOVERY_S), 1)


def test_unnumbered_flow_follows_a_step_back():
    site, source = make_site(), PacketSource(is_numbered=False)
    site.ingest(source.advance(10))
    source.now_s -= 3600
    assert not any(site.ingest(source.advance(2, lost_s)).late_packets for lost_s in (0, 1, 0))
    assert get_counter(site, "downtime_s") == approx_s(1 - RECOVERY_S)


@pytest.mark.parametrize("is_numbered", [True, False])
@pytest.mark.parametrize("from_start", [True, False])
@pytest.mark.parametrize("offset_s", [-3600, -20, 20, 3600])
def test_device_clock_offset_affects_no_flow(offset_s, from_start, is_numbered):
    site, source = make_site(), PacketSource(device_count=2, is_numbered=is_numbered)
    if not from_start:
        site.ingest(source.advance(1))
    source.offsets_s[1] = offset_s
    assert not any(site.ingest(source.advance(1, lost_s)).late_packets for lost_s in (0, 0, 0.5, 0))
    for device in range(2):
        assert get_counter(site, "downtime_s", device) == approx_s(0.5 - RECOVERY_S)
        assert get_counter(site, "observed_s", device) == pytest.approx(5 - from_start, abs=0.02)


def test_outlier_that_moves_the_watermark_affects_no_flow():
    site, source = make_site(), PacketSource(device_count=2)
    site.ingest(source.advance(1))
    batch = source.advance(1)
    batch.packets.sent_s[41] += 3600
    site.ingest(replace(batch, complete_until_s=batch.packets.sent_s[41]))
    site.ingest(source.advance(1))
    assert (site.availability.flows["downtime_s"] == 0).all()
    assert get_counter(site, "observed_s") == pytest.approx(3, abs=0.02)


def test_stall_that_watermarks_cover_is_an_outage_despite_consecutive_numbers():
    site, source = make_site(), PacketSource()
    site.ingest(source.advance(1))
    for _ in range(5):
        site.ingest(source.advance(20, lost_s=20))
    source.packet_count = 100
    site.ingest(source.advance(30))
    assert get_counter(site, "downtime_s") == approx_s(100 - RECOVERY_S)


def test_flow_whose_records_are_discarded_is_not_fresh():
    site, source = make_site(None), PacketSource()
    old = source.advance(5).packets
    site.ingest(replace(source.advance(0), packets=old))
    receipt = site.ingest(replace(source.advance(0), packets=old.take(slice(100))))
    assert (receipt.late_packets, site.find_live_flows()[0], get_counter(site, "packets")) == (
        100,
        False,
        500,
    )
    site.ingest(source.advance(1))
    assert site.find_live_flows()[0]


@pytest.mark.parametrize("period_s", [PERIOD_S, None])
@pytest.mark.parametrize(
    ("bits", "lost_count"), [(8, 20), (8, 200), (8, 1000), (16, 200), (16, 40_000), (16, 70_000), (32, 200)]
)
def test_losses_across_a_sequence_wrap_count(bits, lost_count, period_s):
    index = np.r_[0:400, 400 + lost_count : 800 + lost_count]
    site = ingest_trace(make_site(period_s), (index - 410) % 2**bits, START_S + index * PERIOD_S)
    assert (get_counter(site, "missed"), get_counter(site, "outages")) == (lost_count, 1)
    assert get_counter(site, "downtime_s") == approx_s(lost_count * PERIOD_S - RECOVERY_S)


@pytest.mark.parametrize(("silent_count", "missed_count"), [(256, 256), (768, 768), (260, 0)])
def test_consecutive_8_bit_numbers_are_a_loss_only_whole_cycles_apart(silent_count, missed_count):
    index = np.r_[0:400, 400 + silent_count : 800 + silent_count]
    site = ingest_trace(make_site(None), np.arange(800) % 2**8, START_S + index * PERIOD_S)
    assert get_counter(site, "missed") == missed_count


@pytest.mark.parametrize("step_s", [-5, -37, -100])
def test_step_back_with_an_8_bit_counter_adds_no_outage(step_s):
    index = np.arange(480)
    site = ingest_trace(
        make_site(None), (index + 244) % 2**8, START_S + index * PERIOD_S + step_s * (index > 144)
    )
    assert [get_counter(site, name) for name in ("missed", "downtime_s", "observed_s")] == approx_s(
        [0, 0, 4.81]
    )


@pytest.mark.parametrize("row", [1, 50, 99])
@pytest.mark.parametrize("number", [5000, 2**32 - 1, 2**61])
def test_corrupt_sequence_number_adds_no_loss(number, row):
    sequence = np.arange(100)
    sequence[row] = number
    site = ingest_trace(make_site(None), sequence, START_S + np.arange(100) * PERIOD_S)
    assert (get_counter(site, "packets"), get_counter(site, "missed")) == (100, 0)


@pytest.mark.parametrize("last_number", [99, 40_000, 10**6])
def test_counter_restart_adds_no_loss(last_number):
    sequence = np.r_[last_number - 99 : last_number + 1, 0:100]
    site = ingest_trace(make_site(None), sequence, START_S + np.arange(200) * PERIOD_S)
    assert (get_counter(site, "packets"), get_counter(site, "missed")) == (200, 0)


def test_outage_that_is_open_at_the_end_counts():
    site = ingest_trace(make_site(None), range(5), START_S + np.arange(5), [0.005, 0.005, nan, nan, nan])
    assert (get_counter(site, "outages"), get_counter(site, "downtime_s")) == (1, approx_s(1.99))


def test_outage_log_has_downtime_but_no_packets():
    site = ingest_trace(
        make_site(), [STATE_CHANGE] * 4, START_S + np.array([0, 5000, 5030, 9000]), [0, nan, 0, 0]
    )
    counters = [
        get_counter(site, name) for name in ("observed_s", "downtime_s", "outages", "packets", "missed")
    ]
    assert counters == approx_s([9000, 29.99, 1, 0, 0])


@pytest.mark.parametrize(
    ("kind", "expected_s"), [("restore", 60), ("lost batch", 40), ("epoch", 50), ("final and epoch", 50)]
)
def test_open_outage_continues_after_a_restart(kind, expected_s):
    site, source = make_site(), PacketSource()
    site.ingest(source.advance(5))
    site.ingest(source.advance(1, lost_s=1, final=kind == "final and epoch"))
    site, source.epoch = restart_site(site), source.epoch - ("epoch" in kind)
    for batch in [source.advance(10, lost_s=10) for _ in range(6)][kind == "lost batch" :]:
        site.ingest(batch)
    assert get_counter(site, "downtime_s") == pytest.approx(1 + expected_s, abs=0.04)
    assert get_counter(site, "observed_s") == pytest.approx(6 + expected_s, abs=0.01)
    assert get_counter(site, "outages") == 1


def test_two_sources_report_the_union_of_their_losses():
    site, first, second = make_site(), PacketSource("first"), PacketSource("second")
    for first_lost_s, second_lost_s in [(0, 0), (1, 0), (0, 0.5), (0.3, 0.3), (0, 0)]:
        site.ingest(first.advance(2, first_lost_s))
        site.ingest(second.advance(2, second_lost_s))
    counters = [
        get_counter(site, name) for name in ("downtime_s", "observed_s", "outages", "missed", "packets")
    ]
    assert counters == approx_s([1.8 - 3 * RECOVERY_S, 9.995, 3, 180, 1000])


def test_flow_that_moves_to_another_source_has_no_outage():
    site, first = make_site(), PacketSource("first")
    site.ingest(first.advance(5))
    second = PacketSource("second", start_s=first.now_s)
    for _ in range(5):
        site.ingest(second.advance(5))
        site.ingest(first.advance(5, lost_s=5))
    assert get_counter(site, "downtime_s") == 0


@pytest.mark.parametrize("starts_s", [(0, 0), (START_S, START_S - 3600)])
def test_consecutive_captures_add_up(starts_s):
    site = make_site()
    for name, start_s in zip("ab", starts_s, strict=True):
        source = PacketSource(name, start_s=start_s)
        site.ingest(source.advance(5))
        site.ingest(source.advance(5, lost_s=1, final=True))
    assert get_counter(site, "downtime_s") == approx_s(2 * (1 - RECOVERY_S))
    assert get_counter(site, "observed_s") == approx_s(2 * 10.01)


def test_lower_epoch_counts_and_batches_of_both_epochs_count_once():
    site, source = make_site(), PacketSource()
    batches = [source.advance(1)]
    source.epoch, source.batch_count = 2, 0
    batches.append(source.advance(1))
    assert not any(site.ingest(batch).duplicate for batch in batches)
    site = restart_site(site)
    assert all(site.ingest(batch).duplicate for batch in batches)
    assert get_counter(site, "packets") == 200


def test_ended_source_frees_its_slot_and_stays_a_duplicate(monkeypatch):
    monkeypatch.setattr(ingestion, "MAX_SOURCES", 2)
    site, radio = make_site(), Radio(device=[0], direction=[0], end_s=[START_S], interval_s=[1], cqi=[9])
    ended = PacketSource("ended").advance(1, final=True, radio=radio)
    for batch in (ended, PacketSource("open").advance(1), PacketSource("third").advance(1)):
        site.ingest(batch)
    site = restart_site(site)
    assert (list(site.sources), site.ingest(ended).duplicate) == (["third", "open"], True)
    assert np.isnan(site.network.links.get_last("cqi")).all()
    with pytest.raises(LimitError, match="airtakt forget"):
        site.ingest(PacketSource("fourth").advance(1))
    site.end_source("open")
    assert not site.ingest(PacketSource("fourth").advance(1)).duplicate


def test_unobserved_span_is_neither_observed_nor_downtime():
    site, source = make_site(), PacketSource()
    site.ingest(source.advance(1))
    span = UnobservedSpans(start_s=[source.now_s], end_s=[source.now_s + 3])
    site.ingest(source.advance(1, lost_s=1, unobserved=span))
    source.packet_count -= 300
    site.ingest(source.advance(3, lost_s=2))
    assert (get_counter(site, "downtime_s"), get_counter(site, "outages")) == (0, 0)
    assert get_counter(site, "observed_s") == approx_s(4.995 - 3.04)


@pytest.mark.parametrize("names", [None, {"robot-1"}])
def test_silence_counts_only_after_maintenance(names):
    site, source = make_site(), PacketSource()
    site.ingest(source.advance(1))
    site.set_maintenance(names)
    site.ingest(source.advance(100, lost_s=100))
    site = restart_site(site)
    site.ingest(source.advance(100, lost_s=100))
    assert (get_counter(site, "observed_s"), site.find_live_flows()[0]) == (approx_s(0.995), True)
    site.set_maintenance(())
    for lost_s in (1, 1, 0):
        site.ingest(source.advance(1, lost_s))
    assert get_counter(site, "downtime_s") == pytest.approx(1, abs=0.04)
    assert get_counter(site, "missed") == 0


def test_inventory_change_keeps_buffered_packets_and_open_outages():
    site, source = make_site(), PacketSource(device_count=2)
    site.ingest(replace(source.advance(2), complete_until_s=START_S + 1))
    site.update_inventory(remove=["robot-1"])
    site.ingest(source.advance(2, lost_s=1))
    assert (get_counter(site, "packets"), get_counter(site, "missed")) == (400, 100)


def test_radio_reports_continue_after_a_clock_step_back():
    site = make_site()
    for number, (end_s, cqi) in enumerate([(START_S, 3), (START_S - 30, 9)]):
        radio = Radio(device=[0], direction=[0], end_s=[end_s], interval_s=[1], cqi=[cqi])
        site.ingest(
            Telemetry(
                source="gnb", epoch=0, sequence=number, complete_until_s=end_s, names=NAMES, radio=radio
            )
        )
    assert site.network.links.get_last("cqi")[0, 0] == 9
    assert np.nanmax(site.compute_age_s(site.network.links.records)) == 0


@pytest.mark.parametrize("max_rows", [700, 20_000])
@pytest.mark.parametrize("error_s", [-3600, 3600])
def test_outlier_timestamp_in_a_file_adds_no_outage(tmp_path, error_s, max_rows):
    rows = [
        f"{name},{index},{START_S + index * PERIOD_S + error_s * (index == 500 and name == NAMES[1]):.2f},4"
        for index in range(1000)
        for name in NAMES
    ]
    (path := tmp_path / "trace.csv").write_text("\n".join(["device,seq,sent,delay_ms", *rows]))
    site = make_site()
    for batch in TelemetrySource(SourceSettings(location=str(path))).iter_batches(max_rows):
        site.ingest(batch)
    assert site.availability.flows["downtime_s"].max() == 0
    assert site.availability.flows["observed_s"][[0, 3]] == pytest.approx([10, 10], abs=0.05)
