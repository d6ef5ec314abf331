"""Tests of the E2SM-KPM example."""

import io
import json
import runpy
from datetime import datetime
from math import nan
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.support.captures import START_S

from airtakt.core.inventory import Device, Role
from airtakt.core.rounds import RoundRequest

EXAMPLE_PATH = str(Path(__file__).parents[2] / "examples/xapp/kpm.py")
KpmForwarder = runpy.run_path(EXAMPLE_PATH)["KpmForwarder"]
HEADER = {"colletStartTime": datetime(2025, 6, 15, 15, 6, 40)}


def make_indication(*ue_values, period_ms=1000):
    ues = {ue_id: {"measData": values, "granulPeriod": period_ms} for ue_id, values in enumerate(ue_values)}
    return {"ueMeasData": ues}


def make_forwarder(**options):
    batches = []
    return KpmForwarder(SimpleNamespace(report=batches.append), "du", **options), batches


def test_script_forwards_synthetic_and_piped_indications(site, shared_daemon, monkeypatch, capsys):
    def get_throughput_bps():
        return shared_daemon.get_metric(
            "airtakt_radio_throughput_bps", site="default", device="kpm:0", direction="uplink"
        )

    monkeypatch.setattr("sys.argv", ["kpm.py", site.address])
    runpy.run_path(EXAMPLE_PATH, run_name="__main__")
    assert get_throughput_bps() == 170e3

    line = json.dumps([HEADER["colletStartTime"], make_indication({"DRB.UEThpUl": [5]})], default=str)
    monkeypatch.setattr("sys.argv", ["kpm.py", site.address, "--stdin"])
    monkeypatch.setattr("sys.stdin", io.StringIO(f"Subscribe to E2 node\n{line}\n"))
    runpy.run_path(EXAMPLE_PATH, run_name="__main__")
    assert (get_throughput_bps(), capsys.readouterr().err) == (5e3, "Subscribe to E2 node\n")


def test_missing_values_are_unmeasured_and_reports_serve_plans(site):
    forwarder = KpmForwarder(site.client, "du")
    values = {"DRB.UEThpUl": [170, 0], "CQI": [9, None], "RRU.PrbUsedDl": [None, None], "RSRQ": [1, 1]}
    forwarder.forward(HEADER, {})
    forwarder.forward(HEADER, make_indication(values, period_ms=500))
    assert site.get_metrics(device="kpm:0") == {
        ("radio_throughput_bps", "uplink"): 0,
        ("radio_cqi", "downlink"): 9,
    }
    site.client.update_inventory([Device(name="kpm:0", role=Role.LEARNER)])
    assert site.client.plan_round(RoundRequest(run="job", round=0, min_updates=1)).fallback == ""


def test_out_of_range_value_is_omitted_alone():
    forwarder, batches = make_forwarder()
    forwarder.forward(HEADER, make_indication({"CQI": [900], "DRB.UEThpDl": [1000]}, {"CQI": [9]}))
    assert batches[0].radio.cqi == pytest.approx([nan, 9], nan_ok=True)
    assert (batches[0].radio.throughput_bps[0], forwarder.invalid_value_count) == (1e6, 1)


def test_reports_within_one_second_get_distinct_times():
    forwarder, batches = make_forwarder()
    for number in range(8):
        header = {"colletStartTime": HEADER["colletStartTime"].replace(second=40 + number // 4)}
        forwarder.forward(header, make_indication({"DRB.UEThpUl": [1]}, period_ms=250))
    assert [batch.radio.end_s[0] - START_S for batch in batches] == [number / 4 for number in range(1, 9)]


@pytest.mark.parametrize(("options", "expected_prbs"), [({}, nan), ({"slot_shares": (0.2, 0.8)}, 10)])
def test_uplink_prbs_are_rescaled_to_all_slots(options, expected_prbs):
    forwarder, batches = make_forwarder(**options)
    forwarder.forward(HEADER, make_indication({"RRU.PrbUsedUl": [50]}))
    assert batches[0].radio.prbs == pytest.approx([expected_prbs], nan_ok=True)
