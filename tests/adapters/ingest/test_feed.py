"""Tests of the effects of `airtakt feed` on a site, and of its input validation."""

import pytest
from tests.support.captures import (
    START_S,
    TRACE_AVAILABILITY,
    make_cells_frame,
    make_legacy_frame,
    make_trace,
    make_ue_metrics,
)

from airtakt.adapters.ingest import pacing
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Telemetry

REQUIREMENT_OPTIONS = ("--delay-bound", "20ms", "--survival-time", "10ms")


def test_trace_registers_its_device_and_refeeding_is_idempotent(site, write):
    path = write(make_trace(), "press.csv")
    assert site.feed(path, *REQUIREMENT_OPTIONS)["entered"] == ["press"]
    assert "Nothing was counted" in site.feed(path)["summary"]
    assert site.get_metric("urllc_availability_ratio", device="press") == pytest.approx(TRACE_AVAILABILITY)
    assert site.get_metric("urllc_packets_total") == 100


def test_packets_of_unregistered_device_are_rejected(site, write):
    with pytest.raises(InputError, match="no URLLC device or sensor 'press'"):
        site.feed(write(make_trace(), "press.csv"))


def test_configured_device_is_modified_only_with_overwrite(site, write):
    path = write(make_trace(device="arm"))
    site.feed(path, *REQUIREMENT_OPTIONS)
    with pytest.raises(InputError, match=r"configured as URLLC \(delay bound 20 ms"):
        site.feed(path, "--delay-bound", "5ms")
    site.feed(path, "--delay-bound", "5ms", "--overwrite")
    assert site.client.devices()[0].requirement.delay_bound_s == 0.005


def test_error_at_end_of_file_leaves_inventory_unchanged(site, write):
    site.feed(write(make_trace(device="arm")), *REQUIREMENT_OPTIONS)
    with pytest.raises(InputError, match="one device or two"):
        site.feed(write(make_trace(device="agv") + f"100,{START_S + 1},5,AGV\n"), *REQUIREMENT_OPTIONS)
    assert [device.name for device in site.client.devices()] == ["arm"]


def test_clock_offset_is_exported_as_metric(site, write):
    result = site.feed(write(make_trace().replace(",5\n", ",-3\n")), *REQUIREMENT_OPTIONS)
    assert result["clock_offset_s"] == site.get_metric("source_clock_offset_seconds") == -0.003


def test_sensor_packets_update_peak_age(site, write):
    site.feed(write(make_trace(late=())), "--role", "sensor")
    assert site.get_metric("sensor_peak_age_seconds_count") == 99
    assert site.get_metric("sensor_peak_age_seconds_sum") == pytest.approx(99 * 0.015, abs=1e-4)


def test_unbound_rntis_are_listed(site, write):
    assert site.feed(write(make_cells_frame(0, make_ue_metrics())))["unknown_devices"] == ["rnti:1:0x4601"]
    assert [entry["label"] for entry in site.get_status()["unbound"]] == ["rnti:1:0x4601"]


def test_pacer_scales_intervals_and_caps_long_pauses(monkeypatch):
    class FakeClock:
        now_s = 0.0

        def monotonic(self):
            return self.now_s

        def sleep(self, seconds):
            self.now_s += seconds

    monkeypatch.setattr(pacing, "time", clock := FakeClock())
    pacer, due_s = pacing.ReplayPacer(2), []
    for time_s in (100, 101, 104, 86_400):
        pacer.wait_until_due(time_s)
        due_s.append(clock.now_s)
    assert due_s == [0, 0.5, 2, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "missing.csv"),
        (["http://127.0.0.1:1"], "use a file, ws://"),
        (["ws://127.0.0.1:port"], "[Pp]ort"),
        (["a.csv", "--column", "when=time"], "--column is 'when'"),
        (["a.csv", "--survival-time", "10ms"], "needs a delay bound"),
        (["a.csv", "--rounds", "3"], "--rounds does not apply to a capture"),
        (["testbed", "--delay-bound", "5ms"], "--delay-bound does not apply to a scenario"),
    ],
)
def test_invalid_arguments_raise_specific_errors(site, arguments, message):
    with pytest.raises((InputError, OSError), match=message):
        site.feed(*arguments)


def test_non_loopback_listener_requires_open_to_network():
    with pytest.raises(ValueError, match="open_to_network"):
        SourceSettings(location="udp://0.0.0.0:55555")


def test_live_feed_reports_source_name_conflict(site, monkeypatch):
    def open_mock_transport(*_):
        for second in range(100):
            if second == 2:
                site.client.report(Telemetry(source="gnb", epoch=2**62, sequence=0, complete_until_s=0))
            yield make_legacy_frame(second, make_ue_metrics()).encode()

    monkeypatch.setattr("airtakt.adapters.ingest.sources.open_transport", open_mock_transport)
    with pytest.raises(InputError, match="another feed has taken the name 'gnb'"):
        site.feed("ws://127.0.0.1:8001", "--name", "gnb")
    assert len({SourceSettings(location="-", device=device).display_name for device in ("agv", "arm")}) == 2


def test_scenario_feed_runs_requested_rounds(site):
    assert site.feed("testbed", "--rounds", 2)["rounds"] == site.get_status()["rounds"] == 2
