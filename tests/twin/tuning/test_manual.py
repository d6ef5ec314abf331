"""The guide's commands, from a recording to the comparison of two recordings."""

import json
import re
import shlex
from pathlib import Path

import pytest
from benchmarks.calibration import write_recording
from typer.testing import CliRunner

from airtakt.cli.main import app
from airtakt.core.errors import InputError
from airtakt_twin.scenario import Scenario, load_scenario

GUIDE = (Path(__file__).parents[3] / "docs/tuning.md").read_text("utf-8")
CONFIG = "cell_cfg:\n  common_scs: 30  # Keep.\ncells:\n  - pci: 1\n  - pci: 0\n"
SITE = {
    "hall": {"length_m": 30, "width_m": 15},
    "cells": {"count": 2},
    "carrier": {"bandwidth_mhz": 20},
    "ran": {"profile": "ocudu"},
    "urllc": {"robot": {"count": 3, "availability": 0.999}},
    "learners": {"learner": {"count": 6}},
    "training": {"min_updates": 3},
    "reports": {"grade": "ocudu"},
}


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gnb.yml").write_text(CONFIG)


def run_command(line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_documented_command(prefix, options=""):
    return run_command(f"{re.search(f'^airtakt ({prefix}.*)', GUIDE, re.MULTILINE)[1]} {options}")


@pytest.mark.usefixtures("short_search")
def test_the_loop_removes_the_downtime_of_a_hidden_site():
    site = Scenario.from_settings(SITE)
    write_recording(site, Path("before.arrows"), 25, "random+bits")
    flows = json.loads(run_documented_command("calibrate", "--json"))["flows"]
    recorded, twin = (
        sum(flow["miss_rate"]["learning"][side] for flow in flows) for side in ("recorded", "twin")
    )
    assert recorded / 3 < twin < 3 * recorded

    output = run_documented_command("tune hall.toml", "--workers 1")
    assert re.search(r"^\+ +start_rb: 0$", output, re.MULTILINE)
    assert "not tried on a live RAN" in output
    assert Path("gnb.yml").read_text() == CONFIG
    assert "# Keep." in Path("gnb.tuned.yml").read_text()
    assert Path("tuned.html").read_text().count("<img") == 2

    write_recording(
        site.apply_overrides({"ran": load_scenario("tuned.toml").ran.model_dump()}),
        Path("after.arrows"),
        25,
        "random+bits",
        1,
    )
    assert re.search("Downtime share .* lower", run_documented_command("inspect"))
    reverse = json.loads(run_command("inspect before.arrows --against after.arrows --json"))
    assert reverse["downtime_per_round_s"]["verdict"] == "higher"


@pytest.mark.usefixtures("short_search")
def test_a_preset_is_tuned_for_another_vendor():
    options = "--set learners.learner.count=4 --set training.min_updates=2 --set urllc.robot.count=2"
    result = json.loads(run_documented_command("tune strict", f"{options} --workers 1 --json"))
    assert result["after"]["violation_share"] < result["before"]["violation_share"]
    assert "bwp_list" in result["vendor_settings"]
    assert (
        load_scenario("tuned.toml").ran.model_dump(mode="json", exclude_none=True) == result["after"]["ran"]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune strict --out t.toml --ran nokia", "ran.profile is 'nokia'"),
        ("tune strict --out t.toml --ran oai --config gnb.yml", "use it with --ran ocudu"),
        ("tune strict --out t.toml --ran oai --set ran.profile=ocudu", "remove one of them"),
        ("tune strict --out t.toml --config gnb.yml", "2 cells but the scenario has 4"),
        ("tune strict --out t.toml --config gnb.yml --config gnb.yml", "rename one"),
        ("inspect gnb.yml --against gnb.yml", "not an airtakt recording"),
    ],
)
def test_invalid_input_writes_nothing(line, message):
    with pytest.raises(InputError, match=message):
        run_command(line)
    assert [path.name for path in Path().iterdir()] == ["gnb.yml"]
