"""End-to-end tests of the documented calibration workflow and of real captures."""

import json
import re
import shlex
from pathlib import Path

import pytest
from benchmarks.calibration import write_recording
from typer.testing import CliRunner

from airtakt.cli.main import app
from airtakt.core.errors import InputError
from airtakt_twin.scenario import load_scenario

MANUAL_PAGE = (Path(__file__).parents[2] / "docs/calibration.md").read_text()
CONFIG = re.findall("```toml\n(.*?)```", MANUAL_PAGE, re.DOTALL)[0]
RECORDING = "hall.arrows"


@pytest.fixture(autouse=True)
def _change_to_daemon_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_documented_command(prefix, *extra_arguments):
    [line, *_] = re.findall(f"^airtakt ({prefix}.*?)(?: +#.*)?$", MANUAL_PAGE, re.MULTILINE)
    return run_command(*shlex.split(line), *extra_arguments)


def evaluate_median_delays_s(scenario, *extra_arguments):
    options = ["--policy", "random", "--policy", "random:5", "--rounds", 20, "--workers", 1, "--json"]
    return [
        entry["delay_median_s"]
        for entry in json.loads(run_command("evaluate", scenario, *options, *extra_arguments))["results"]
    ]


def test_documented_workflow_from_recording_to_policy_override(start_daemon):
    daemon = start_daemon(CONFIG)
    run_documented_command("feed", "--to", daemon.address)
    daemon.stop()

    assert "The fit is good" in run_documented_command("calibrate")
    assert evaluate_median_delays_s("hall.toml") == pytest.approx(
        evaluate_median_delays_s("testbed", "--set", "layout=7"), rel=0.15
    )

    pytest.importorskip("torch")
    run_documented_command("train", "--rounds", 50, "--workers", 1)
    comparisons = json.loads(
        run_documented_command("evaluate", "--episodes", 2, "--rounds", 5, "--workers", 1, "--json")
    )
    assert comparisons["results"][1]["verdict"]

    daemon = start_daemon(CONFIG)
    for prefix in (r"policy \S+ --shadow", r"policy hall.onnx(?! --)", "policy --roll-back"):
        run_documented_command(prefix, "--to", daemon.address)


@pytest.mark.parametrize(
    "feeds",
    [
        ["ocudu/ws_frames_2026-05.jsonl"],
        ["oai/gnb_stdout_2024-01_no_snr.log"],
        ["oai/gnb_stdout_2025-02.log", "latency/edaf_oai_uplink.csv --delay-bound 20ms --survival-time 10ms"],
        ["scope/1010123456002_metrics.csv", "scope/1010123456007_metrics.csv"],
    ],
    ids=lambda feeds: feeds[0],
)
def test_capture_without_rounds_yields_usable_scenario(feeds, start_daemon, reference_dir):
    daemon = start_daemon(CONFIG)
    for name, *options in map(str.split, feeds):
        run_command("feed", reference_dir / "captures" / name, *options, "--to", daemon.address)
    daemon.stop()

    result = json.loads(run_documented_command("calibrate .*--set", "--json"))
    assumed_settings = {entry["setting"] for entry in result["assumptions"]}
    assert (result["fit"], result["rounds"]) == ("unchecked", None)
    assert {"learners", "learners.*.compute_s", "training.min_updates"} <= assumed_settings
    assert not {"carrier.bandwidth_mhz", "training.model_bytes"} & assumed_settings
    keys = ("downlink_mcs",) if "no_snr" in feeds[0] else ("cqi", "uplink_sinr_db")
    comparisons = [device[key] for device in result["devices"] for key in keys]
    comparisons = [pair for pair in comparisons if pair["recorded"] is not None]
    assert comparisons
    for pair in comparisons:
        assert pair["twin"] == pytest.approx(pair["recorded"], abs=2)
    for flow in result["flows"]:
        assert flow["availability"]["recorded"] == pytest.approx(0.886018, abs=1e-6)
        assert flow["delay_median_s"] == pytest.approx({"recorded": 0.0134, "twin": 0.0134}, abs=0.001)
        assert "disagree on whether the availability is met" in Path("hall.toml").read_text()
    options = ["--policy", "balanced", "--episodes", 1, "--rounds", 3, "--workers", 1, "--json"]
    assert json.loads(run_command("evaluate", "hall.toml", *options))["results"][0]["timeout_share"] == 0


def test_truncated_recording_is_read_up_to_truncation(tmp_path):
    site = load_scenario("testbed", ["training.model_bytes=1e5"])
    with write_recording(site, tmp_path / RECORDING, 3).open("ab") as file:
        file.write(b"\xff\xff\xff\xff\x40\0\0\0cut")
    result = json.loads(run_command("calibrate", RECORDING, "--out", "a.toml", "--json"))
    assert (result["fit"], result["rounds"]["count"]) == ("unchecked", 3)
    assert "truncated or corrupt" in result["notes"][0]

    original_text = Path("a.toml").read_text()
    run_command("calibrate", RECORDING, "--out", "a.toml", "--overwrite")
    assert Path("a.toml").read_text() == original_text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gnb.log --out mine.toml", "exists; choose another"),
        ("gnb.log --out gnb.log --overwrite", "name a .toml file"),
        ("gnb.log --out nowhere/new.toml", "an existing directory"),
        ("absent.arrows --out new.toml", "is not a file"),
        ("gnb.log --out mine.toml --overwrite", "feed it to a daemon"),
    ],
)
def test_invalid_input_is_rejected_without_modifying_files(arguments, message):
    for name in ("gnb.log", "mine.toml"):
        Path(name).write_text("mine")
    with pytest.raises(InputError, match=message):
        run_command("calibrate", *arguments.split())
    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "gnb.log": "mine",
        "mine.toml": "mine",
    }
