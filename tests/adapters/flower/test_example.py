"""Runs with a real SuperLink, real SuperNodes and a real daemon."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

RUNNER_PATH = Path(__file__).parents[3] / "examples/flower/run.py"
LOOPBACK_ONLY = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def get_isolation_prefix():
    """A network namespace that has only loopback, where the system allows one."""
    is_supported = (
        shutil.which("unshare")
        and not subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode
    )
    return LOOPBACK_ONLY if is_supported else []


def test_accuracy_increases_despite_a_straggler_and_a_killed_node():
    options = ["--policy", "random:5", "--rounds", "3", "--timeout", "120", "--json"]
    command = [*get_isolation_prefix(), sys.executable, RUNNER_PATH, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as example:
        try:
            summary = json.loads(example.communicate(timeout=600)[0])
        finally:
            example.terminate()

    plans, outcomes = ([record[part] for record in summary["rounds"]] for part in ("plan", "outcome"))
    assert len(plans) == 3
    assert sorted(plans[0]["devices"]) == ["agv", "crane", "lathe", "press", "welder"]
    assert sorted(outcomes[0]["counted"]) == ["lathe", "press", "welder"]
    assert "crane" not in plans[1]["devices"]
    assert not any("agv" in plan["devices"] for plan in plans[1:])
    assert {bits for plan in plans for bits in plan["download_bits"]} == {8}
    assert summary["accuracy"][0] < 0.2
    assert summary["accuracy"][-1] > 0.85

    counted = {
        sample.labels["device"]: sample.value
        for family in text_string_to_metric_families(summary["metrics"])
        for sample in family.samples
        if sample.name.endswith("counted_rounds_total")
    }
    assert counted["agv"] == 0
    assert sum(counted.values()) == 3 * 3


def test_delta_codec_survives_a_node_restart_and_sends_few_bytes(tmp_path):
    command = [
        *get_isolation_prefix(),
        sys.executable,
        Path(__file__).parent / "restart_app/run.py",
        tmp_path,
    ]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(RUNNER_PATH.parent)}) as runner:
        try:
            runner.wait(timeout=580)
        finally:
            runner.terminate()

    summary = json.loads((tmp_path / "summary.json").read_text())
    download_bits, upload_bits = (
        8 * np.reshape(summary[key], (3, 4)) / 200_000 for key in ("downloads", "uploads")
    )
    assert (download_bits[0] < 4.3).all()
    assert (download_bits[1] < 1.5).all()
    assert sorted(download_bits[2] > 3) == [False, False, False, True]
    assert upload_bits[1:].mean() < 1
    assert [len(set(checksums)) for checksums in np.reshape(summary["checksums"], (3, 4))] == [1, 1, 1]
    expected = sum(
        0.01 * np.random.default_rng(round_).standard_normal((400, 500), np.float32) for round_ in (1, 2, 3)
    )
    assert np.vdot(np.load(tmp_path / "change.npy"), expected) / np.vdot(expected, expected) == pytest.approx(
        1, abs=0.02
    )
