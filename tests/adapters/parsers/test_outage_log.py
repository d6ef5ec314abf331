# ruff: noqa: E501  (one variant per line)
"""Outage logs, from the file to the availability."""

from random import Random

import numpy as np
import pytest

from airtakt.core.errors import InputError

SHIFT = ("--observed-from", "2025-06-14T06:00", "--observed-until", "2025-06-14T14:00")
SHIFT_S = 8 * 3600
LOG = """device,start,end
press,2025-06-14 07:00:00,2025-06-14 07:00:30
agv,2025-06-14 08:00:00,2025-06-14 08:02:00
press,2025-06-14 09:00:00,2025-06-14 09:00:10
"""


@pytest.fixture
def inspect_log(write, airtakt):
    """Return the outage count, downtime and observed time of each device."""

    def inspect_content(content, *options):
        result = airtakt("inspect", write(content, "export.csv"), *options)
        assert result["format"] == "outages"
        return {
            device["name"]: pytest.approx(
                [device["flows"][0][key] for key in ("outages", "downtime_s", "observed_s")]
            )
            for device in result["devices"]
        }

    return inspect_content


LOG_VARIANTS = {
    "plain": (LOG, ()),
    "German": (LOG.replace(",", ";").replace("2025-06-14", "14.06.2025").replace("device;start;end", "Anlage;Beginn;Ende"), ("--column", "device=Anlage", "--column", "start=Beginn", "--column", "end=Ende")),
    "month by name": (LOG.replace("2025-06-14", "14 Jun 2025"), ()),
    "other names": (LOG.replace("device,start,end", "Machine,Outage Start,Outage End"), ()),
    "minutes": ("device,start,duration (min)\npress,1749884400,0.5\nagv,1749888000,2\npress,1749891600,0.16666667\n", ()),
    "clock durations": ("device,start,duration\npress,1749884400,0:00:30\nagv,1749888000,0:02:00\npress,1749891600,0:00:10\n", ()),
    "overlapping and repeated": (LOG + "press,2025-06-14 07:00:10,2025-06-14 07:00:20\n" + LOG.splitlines(True)[2], ()),
    "split date and time": ("device,start date,start time,end date,end time\n" + LOG.partition("\n")[2].replace(" ", ","), ()),
}  # fmt: skip


@pytest.mark.parametrize("variant", LOG_VARIANTS)
def test_log_gives_downtime_over_the_observed_span(inspect_log, variant):
    text, options = LOG_VARIANTS[variant]
    assert inspect_log(text, *SHIFT, *options) == {"press": [2, 40, SHIFT_S], "agv": [1, 120, SHIFT_S]}


def test_span_defaults_to_the_outages_with_a_note(write, airtakt):
    result = airtakt("inspect", write(LOG))
    assert [device["availability"] for device in result["devices"]] == pytest.approx(
        [1 - 120 / 7210, 1 - 40 / 7210]
    )
    assert (result["records"], "--observed-from" in result["notes"][-1]) == (3, True)


def test_log_shows_downtime_and_no_packet_counts(write, airtakt):
    flow = airtakt("inspect", write(LOG))["devices"][0]["flows"][0]
    assert [flow[key] for key in ("packets", "missed", "lost", "downtime_s")] == [None, None, None, 120]
    text = airtakt("inspect", write(LOG), as_json=False)
    assert ("packets" in text.lower(), "downtime s" in text) == (False, True)


def test_survival_time_applies_but_delay_bound_and_period_do_not(inspect_log):
    options = ("--delay-bound", "5s", "--period", "10ms", "--survival-time", "20s")
    assert inspect_log(LOG, *SHIFT, *options) == {"press": [1, 10, SHIFT_S], "agv": [1, 100, SHIFT_S]}


def test_open_clipped_and_absent_outages(inspect_log):
    text = (
        "device,start,end\nopen,2025-06-14 13:00:00,\nearly,2025-06-14 05:00:00,2025-06-14 06:00:05\nnone,,\n"
    )
    assert inspect_log(text, *SHIFT) == {
        "open": [1, 3600, SHIFT_S],
        "early": [1, 5, SHIFT_S],
        "none": [0, 0, SHIFT_S],
    }


def test_random_overlapping_outages_match_a_per_second_count(inspect_log):
    random, is_down = Random(0), np.zeros(10_000, bool)
    spans = [(start := random.randrange(9_900), start + random.randrange(1, 100)) for _ in range(100)]
    for start, end in spans:
        is_down[start:end] = True
    text = "down_s,up_s\n" + "".join(f"{start},{end}\n" for start, end in spans)
    outage_count = np.count_nonzero(np.diff(is_down, prepend=False) & is_down)
    assert inspect_log(text) == {"export": [outage_count, is_down.sum(), np.ptp(spans)]}


def test_feed_exports_availability_and_counts_no_packets(site, write):
    site.feed(write(LOG), "--delay-bound", "20ms", *SHIFT)
    assert site.get_metric("urllc_downtime_seconds_total", device="agv") == pytest.approx(120)
    assert site.get_metric("urllc_observed_seconds_total", device="agv") == pytest.approx(SHIFT_S)
    assert not site.get_metric("urllc_packets_total", device="agv")


@pytest.mark.parametrize("start", ["2025-06-14 08:30:00", "unknown", ""])
def test_outage_with_an_invalid_time_is_refused(read_capture, start):
    with pytest.raises(InputError, match="data row 4 has an invalid"):
        read_capture(LOG + f"agv,{start},2025-06-14 08:29:00\n")


def test_footer_is_skipped_and_counted(read_capture):
    result = read_capture(LOG + "Total,three outages,two devices\n")
    assert (result.context.records, result.context.skipped) == (3, {"malformed": 1})


def test_closely_spaced_rows_need_a_format(read_capture):
    text = "start,end\n" + "".join(f"{1750000000 + n / 100},{1750000000.004 + n / 100}\n" for n in range(9))
    with pytest.raises(InputError, match="--format outages, or --format csv"):
        read_capture(text)
    assert read_capture(text, format="csv").packets.delay_s == pytest.approx([0.004] * 9)
    assert read_capture(text, format="outages").context.records == 9


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("start,duration\n1750000000,5\n", {}, "'duration' names no unit"),
        ("start,value\n1750000000,5\n", {"format": "outages"}, "needs a start, and an end or a duration"),
        (LOG, {"observed_from": "2025-06-15T00:00"}, "covers no time"),
        ("sent,delay_ms\n1750000000,5\n", {"observed_from": "2025-06-15T00:00"}, "only to an outage log"),
    ],
)
def test_incomplete_log_is_refused(read_capture, text, settings, message):
    with pytest.raises(InputError, match=message):
        read_capture(text, **settings)
