"""The manual's commands and its example work, and it names every setting."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from airtakt.cli.main import app
from airtakt.wire.address import DEFAULT_ADDRESS
from airtakt_twin.scenario.sensors import SensorSettings

PAGE = (Path(__file__).parents[3] / "docs/sensors.md").read_text("utf-8")


def test_the_example_runs_against_a_daemon(daemon):
    [example], made = re.findall("```python\n(.*?)```", PAGE, re.DOTALL), {}
    exec(example.replace(DEFAULT_ADDRESS, daemon.address), made)
    assert made["own_power_w"] == pytest.approx(made["power_w"])
    assert made["feasible"].all()
    assert daemon.get_metric("airtakt_sensor_deliveries_total") == 1


@pytest.mark.parametrize("command", re.findall("^airtakt (sensors .*)", PAGE, re.MULTILINE))
def test_the_commands_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("times.csv").write_text("time\n0\n0.1\n0.15\n0.3\n")
    result = CliRunner().invoke(app, [*shlex.split(command), "--packets", "1000"], catch_exceptions=False)
    assert re.search(r"default +[\d.]+ ", result.stdout)


def test_every_setting_is_named():
    assert [name for name in SensorSettings.model_fields if f"`{name}`" not in PAGE] == []
