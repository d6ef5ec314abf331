"""The manual's snippet and commands run, the commands with fewer rounds."""

import json
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from airtakt.cli.main import app

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs/learning.md").read_text().replace("\\\n", "")


def test_the_codecs_snippet_runs():
    (snippet,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    exec(snippet, names := {})
    assert abs(names["updated"]["weight"] - names["model"]["weight"]).mean() < 0.05


@pytest.mark.parametrize("command", re.findall(r"^airtakt (learn .*)", MANUAL, re.MULTILINE))
def test_the_commands_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = command.replace("examples/", f"{ROOT}/examples/")
    arguments = shlex.split(f"{command} --episodes 1 --rounds 2 --idle-before 2 --workers 1 --json")
    results = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)["results"]
    assert [result["policy"] for result in results] == re.findall(r"--policy (\S+)", command)
