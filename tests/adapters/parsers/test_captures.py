"""Feeds real captures to a real daemon. Expected values are parsed independently of the adapters."""

import csv
import json
import re
from itertools import pairwise
from statistics import mean

import pytest

from airtakt.core.rounds import RoundRequest

REQUIREMENT_OPTIONS = ("--delay-bound", "20ms", "--survival-time", "10ms")


@pytest.fixture
def captures_directory(reference_dir):
    return reference_dir / "captures"


def load_edaf(path):
    rows = csv.DictReader(path.read_text().splitlines())
    return [(int(row["seqno"]), float(row["send.timestamp"]), float(row["e2e_delay"]) / 1e3) for row in rows]


def load_nlmt(path):
    trips = [trip for trip in json.loads(path.read_text())["oneway_trips"] if trip["delay"]]
    return [
        (trip["seqno"], trip["timestamps"]["client"]["send"]["wall"] / 1e9, trip["delay"]["send"] / 1e9)
        for trip in trips
    ]


def load_cicv5g(path):
    rows = [line.split() for line in path.read_text().splitlines()[1:]]
    return [(sequence, int(row[0]) / 1e3, int(row[2]) / 1e3) for sequence, row in enumerate(rows)]


TRACES = {
    "edaf_oai_uplink.csv": (load_edaf, "uplink"),
    "nlmt_oai_uplink.json": (load_nlmt, "uplink"),
    "cicv5g_rtt_weak_signal.txt": (load_cicv5g, "round_trip"),
}


def compute_availability(packets, bound_s=0.02, survival_s=0.01):
    """Reference implementation of availability, evaluated packet by packet."""
    downtime_s, outage_start_s = 0, None
    for (previous_sequence, previous_sent_s, _), (sequence, sent_s, delay_s) in pairwise(
        [packets[0], *packets]
    ):
        if sequence > previous_sequence + 1:
            outage_start_s = (
                outage_start_s
                or previous_sent_s + (sent_s - previous_sent_s) / (sequence - previous_sequence) + bound_s
            )
        if delay_s > bound_s:
            outage_start_s = outage_start_s or sent_s + bound_s
        elif outage_start_s:
            downtime_s, outage_start_s = (
                downtime_s + max(sent_s + delay_s - outage_start_s - survival_s, 0),
                None,
            )
    end_s = packets[-1][1] + bound_s
    downtime_s += max(end_s - (outage_start_s or end_s) - survival_s, 0)
    return 1 - downtime_s / (end_s - packets[0][1])


@pytest.mark.parametrize("name", TRACES)
def test_trace_availability_matches_reference(captures_directory, site, airtakt, name):
    path, (load, direction) = captures_directory / "latency" / name, TRACES[name]
    packets = sorted(load(path))
    expected = pytest.approx(compute_availability(packets), abs=1e-6)
    assert site.feed(path, *REQUIREMENT_OPTIONS)["records"] == len(packets)
    metrics = site.get_metrics(device=path.stem)
    assert metrics["urllc_availability_ratio", direction] == expected
    assert metrics["urllc_packets_total", direction] == packets[-1][0] + 1
    assert airtakt("inspect", path, *REQUIREMENT_OPTIONS)["devices"][0]["availability"] == expected


@pytest.mark.parametrize("batch_rows", [1, 7, 1000, 100_000])
def test_availability_is_invariant_to_batch_size_and_refeeding(captures_directory, site, batch_rows):
    for rows in (batch_rows, 333):
        site.feed(
            captures_directory / "latency/edaf_oai_uplink.csv", *REQUIREMENT_OPTIONS, "--batch-size", rows
        )
        assert round(site.get_metric("urllc_availability_ratio"), 6) == 0.886018
        assert site.get_metric("urllc_packets_total") == 2815


@pytest.mark.parametrize("name", TRACES)
def test_sensor_peak_age_matches_reference(captures_directory, site, airtakt, name):
    path = captures_directory / "latency" / name
    peaks_s, freshest_s = [], None
    for arrival_s, sent_s in sorted(
        (sent_s + delay_s, sent_s) for _, sent_s, delay_s in TRACES[name][0](path)
    ):
        if freshest_s is None or sent_s > freshest_s:
            peaks_s += [arrival_s - freshest_s] if freshest_s else []
            freshest_s = sent_s
    site.feed(path, "--role", "sensor", "--batch-size", 300)
    total_s, count = (site.get_metric(f"sensor_peak_age_seconds_{part}") for part in ("sum", "count"))
    assert (count, total_s / count) == (len(peaks_s), pytest.approx(mean(peaks_s), abs=1e-6))
    actual = airtakt("inspect", path, "--role", "sensor")
    assert actual["devices"][0]["peak_aoi_s"] == pytest.approx(mean(peaks_s), abs=1e-6)


def assert_reported_and_planned(site, label, expected):
    """`expected` maps (measurement, direction) to its value, or to None if it is never measured."""
    metrics = site.get_metrics(device=label)
    actual = {(name, direction): metrics.get((f"radio_{name}", direction)) for name, direction in expected}
    assert actual == pytest.approx(expected)
    plan = site.client.plan_round(RoundRequest(run=label, round=0, min_updates=1, eligible=(label,)))
    assert (plan.devices, plan.fallback) == ((label,), "")


def test_ocudu_capture_matches_expected_metrics(captures_directory, site):
    site.feed(captures_directory / "ocudu/ws_frames_2026-05.jsonl", "--role", "learner")
    uplink = {"sinr_db": 27.128481, "mcs": 27, "throughput_bps": 169_600, "blocks": 25, "buffer_bytes": 0}
    downlink = {
        "sinr_db": None,
        "cqi": 14,
        "throughput_bps": 11_312_392,
        "block_errors": 0,
        "buffer_bytes": 3008,
    }
    expected = {(name, "uplink"): uplink[name] for name in uplink} | {
        (name, "downlink"): downlink[name] for name in downlink
    }
    assert_reported_and_planned(site, "rnti:1:0x4601", expected)
    assert site.get_metric("cell_used_prbs", direction="downlink") == pytest.approx(63 / 10)


@pytest.mark.parametrize("name", ["2024-01_no_snr", "2025-02", "2025-11_out_of_sync"])
def test_openairinterface_capture_matches_expected_metrics(captures_directory, site, airtakt, name):
    path = captures_directory / f"oai/gnb_stdout_{name}.log"
    text = path.read_text()
    assert site.feed(path, "--role", "learner")["records"] == text.count("UE RNTI")
    rnti = re.findall(r"UE RNTI (\w+)", text)[-1]

    def extract_numbers(pattern):
        return [[*map(float, match.split("/"))] for match in re.findall(f"{rnti}.*{pattern}", text)]

    expected = {
        ("sinr_db", "uplink"): None if "no_snr" in name else extract_numbers(r"SNR (\S+)")[-1][0],
        ("rsrp_dbm", "downlink"): extract_numbers(r"RSRP (\S+)")[-1][0],
        ("buffer_bytes", "uplink"): None,
    }
    for direction, prefix, bytes_pattern in (
        ("uplink", "ul", r"(?:_received|MAC:.*RX) +(\d+)"),
        ("downlink", "dl", r"(?:dlsch_total_bytes|MAC: +TX) +(\d+)"),
    ):
        rounds, sent = extract_numbers(rf"{prefix}sch_rounds ([\d/]+)"), extract_numbers(bytes_pattern)
        expected["blocks", direction] = sum(rounds[-1]) - sum(rounds[-2])
        expected["throughput_bps", direction] = 8 * (sent[-1][0] - sent[-2][0]) / 1.28
        expected["mcs", direction] = extract_numbers(rf"{prefix}sch_rounds.* MCS (?:\(\d\) )?(\d+)")[-1][0]
    assert_reported_and_planned(site, f"rnti:0:0x{rnti}", expected)

    for device in airtakt("inspect", path)["devices"]:
        rnti = device["name"][-4:]
        rounds = extract_numbers(r"ulsch_rounds ([\d/]+)")
        assert device["uplink"]["blocks"] == sum(rounds[-1]) - sum(rounds[0])


@pytest.mark.parametrize("imsi_suffix", ["002", "003", "007", "010"])
def test_scope_capture_matches_expected_metrics(captures_directory, site, imsi_suffix):
    path = captures_directory / f"scope/1010123456{imsi_suffix}_metrics.csv"
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert site.feed(path, "--role", "learner")["records"] == len(rows)

    def get_last_value(column, *missing):
        return [float(row[column]) for row in rows if float(row[column]) not in missing][-1]

    expected = {
        ("sinr_db", "uplink"): get_last_value("ul_sinr", 0),
        ("cqi", "downlink"): get_last_value("dl_cqi", 0, 0.1),
        ("throughput_bps", "downlink"): get_last_value("tx_brate downlink [Mbps]") * 1e6,
        ("buffer_bytes", "downlink"): get_last_value("dl_buffer [bytes]"),
        ("prbs", "downlink"): get_last_value("sum_granted_prbs") / 250,
        ("rsrp_dbm", "downlink"): None,
    }
    assert_reported_and_planned(site, f"imsi:1010123456{imsi_suffix}", expected)
