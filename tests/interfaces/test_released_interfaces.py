"""Everything in the released interfaces still exists. Additions need no change to the snapshots."""

import pytest
from tests.interfaces import describe, describe_outputs


def find_missing_lines(snapshot_name, current_lines):
    released_lines = (describe.SNAPSHOT_DIRECTORY / f"{snapshot_name}.txt").read_text().splitlines()
    assert released_lines
    return sorted(set(released_lines) - set(current_lines))


def test_commands_and_options():
    assert find_missing_lines("commands", describe.describe_commands()) == []


def test_toml_keys():
    assert find_missing_lines("toml_keys", describe.describe_toml_keys()) == []


def test_documented_imports():
    pytest.importorskip("flwr")
    assert find_missing_lines("imports", describe.describe_imports()) == []


def test_metrics_and_json_keys_of_daemon_commands(tmp_path):
    assert find_missing_lines("daemon_outputs", describe_outputs.describe_daemon_outputs(tmp_path)) == []


def test_json_keys_of_twin_commands(tmp_path):
    pytest.importorskip("torch")
    assert find_missing_lines("twin_outputs", describe_outputs.describe_twin_outputs(tmp_path)) == []
