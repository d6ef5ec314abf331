import json

import numpy as np
import pytest
from typer.testing import CliRunner

from airtakt.cli.main import app
from airtakt.core.errors import InputError


def run_sensors(*arguments):
    arguments = ["sensors", "paper", "--packets", "5e4", *map(str, arguments)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_results_follow_rule_option_order():
    results = json.loads(run_sensors("--rule", "paper", "--rule", "default", "--json"))["results"]
    assert [result["rule"] for result in results] == ["paper", "default"]
    assert results[1]["mean_power_w"] < 0.7 * results[0]["mean_power_w"]
    assert {"mean_energy_j", "peak_aoi_s", "violation_rate", "warm_up_power_w"} <= results[0].keys()


def test_trace_accepts_unsorted_and_duplicate_timestamps(tmp_path):
    times_s = np.arange(1000) // 2 * 0.3
    (tmp_path / "trace.csv").write_text("time_s\n" + "\n".join(map(str, times_s[::-1])))
    report = json.loads(run_sensors("--rule", "max-power", "--arrivals", tmp_path / "trace.csv", "--json"))
    assert report["mean_gap_s"] == pytest.approx(0.15, rel=0.01)
    # Each pair is sent back to back, so peaks are 0.3 s and one airtime, then two airtimes.
    assert report["results"][0]["peak_aoi_s"] == pytest.approx(0.15 + 1.5 * 0.0257, rel=0.01)


def test_invalid_timestamps_are_counted(tmp_path):
    (tmp_path / "trace.csv").write_text("time_s,size\n0,1\nn/a,1\n0.5,1\n2,1\n")
    options = ["--rule", "max-power", "--packets", "1", "--arrivals", str(tmp_path / "trace.csv")]
    result = CliRunner().invoke(app, ["sensors", "paper", *options], catch_exceptions=False)
    assert "Read 3 arrivals over 2 s (skipped: 1 impossible value)" in result.stderr


@pytest.mark.parametrize(
    ("name", "expected_infeasible"),
    [
        ("lidar_frames", ["queue_delay", "age"]),
        ("background_packets", ["queue_delay", "age"]),
        ("nab_TravelTime_387", ["age"]),
    ],
)
def test_real_traces_report_infeasible_limits(reference_dir, name, expected_infeasible):
    trace = reference_dir / f"captures/sensors/{name}.csv"
    (result,) = json.loads(run_sensors("--rule", "default", "--arrivals", trace, "--json"))["results"]
    assert result["out_of_reach"] == expected_infeasible
    assert 0 < result["mean_power_w"] <= 0.01 * (1 + 1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--hurst", "1"], "hurst"),
        (["--packets", "nan"], "--packets is nan"),
        (["--set", "sensors.count=0"], "no sensors"),
        (["--set", "sensors.queue_limit_s=-1"], "queue_limit_s is -1"),
        (["--hurst", "0.6", "--arrivals", "x.csv"], "pass only one"),
        (["--set", "sensors.packet_bits=1e10"], "airtime is shorter than the inter-arrival time"),
    ],
)
def test_invalid_input_error_names_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        run_sensors("--rule", "default", *arguments)
