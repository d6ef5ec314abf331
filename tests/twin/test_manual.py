"""The manual's commands and examples run, and it documents every setting."""

import json
import re
import shlex
from pathlib import Path
from typing import get_args

import pytest
from typer.testing import CliRunner

from airtakt.cli.main import app
from airtakt_twin.scenario import PRESETS, Scenario
from airtakt_twin.scenario.reports import Measure
from airtakt_twin.scenario.section import ScenarioSection

SCENARIOS, TWIN = (
    (Path(__file__).parents[2] / f"docs/{page}.md").read_text("utf-8") for page in ("scenarios", "twin")
)


@pytest.mark.parametrize("command", re.findall("^airtakt (.*)", SCENARIOS + TWIN, re.MULTILINE))
def test_the_commands_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hall.toml").write_text(re.search("```toml\n(.*?)```", SCENARIOS, re.DOTALL)[1])
    short_run_options = ["--episodes=1", "--rounds=1", "--workers=1", "--json"]
    result = CliRunner().invoke(app, [*shlex.split(command), *short_run_options], catch_exceptions=False)
    assert len(json.loads(result.stdout)["results"]) == command.count("--policy")


def test_the_example_runs():
    namespace = {}
    exec(re.search("```python\n(.*?)```", TWIN, re.DOTALL)[1], namespace)
    assert len(namespace["outcome"].counted) == 15
    assert len(namespace["telemetry"].packets) == pytest.approx(
        20 * namespace["outcome"].delay_s / 0.006, rel=0.03
    )


def list_section_classes(kind=ScenarioSection):
    return [
        section_class
        for subclass in kind.__subclasses__()
        if subclass.__module__.startswith("airtakt_twin")
        for section_class in (subclass, *list_section_classes(subclass))
    ]


def test_every_setting_and_preset_is_named():
    names = {name for section in list_section_classes() for name in section.model_fields}
    tables = {*Scenario.model_fields, "learning"} - {"version", "name", "layout", "random_hall"}
    assert [
        name for name in [*names - tables, *get_args(Measure), *PRESETS] if f"`{name}`" not in SCENARIOS
    ] == []
