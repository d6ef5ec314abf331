"""A state file of format 1, written by the first release, restores with the values that release reported.

Its site `hall` has a snapshot after seven rounds (two sensor classes, exceeded guard budgets), followed
by journal entries: an inventory change, round 7, an ended source and the plan of the unfinished round 8.
`expected.json` holds the responses of the first release after starting from this file.
"""

import json
import os
import shutil
from dataclasses import asdict
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict

from airtakt.core.rounds import RoundOutcome, RoundRequest
from airtakt.core.sensors.allocation import Samples
from airtakt.wire.sensor_client import SensorClient

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures/state_1"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
# The policy version is not stored: it is the digest of the model that the running release ships.
EXPECTED["status"]["policy"]["version"] = sha256(
    (files("airtakt.policy") / "models/sac.onnx").read_bytes()
).hexdigest()[:12]


def make_request(round_number):
    return RoundRequest(
        run="job",
        round=round_number,
        min_updates=2,
        model_bytes=1e6,
        timeout_s=20,
        bit_widths={"cam-0": (8, 16)},
    )


def assert_contains(actual, expected):
    """Compare recursively, allowing `actual` to have keys that later releases added."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == pytest.approx(expected)


def assert_restored_values(daemon):
    with daemon.create_client("hall") as client:
        [status] = client.status().sites
        assert_contains(MessageToDict(status, preserving_proto_field_name=True), EXPECTED["status"])
        for name, owed_rounds in EXPECTED["owed_rounds"].items():
            assert daemon.get_metric("airtakt_learner_owed_rounds", device=name) == pytest.approx(owed_rounds)
        samples = Samples(gain_lin=[1e-9, 3e-10, 2e-9] * 2, queue_delay_s=[0, 0.05, 0.1] * 2)
        allocation = SensorClient(client).allocate(["probe"] * 3 + ["gauge"] * 3, samples)
        assert allocation.power_w.tolist() == pytest.approx(EXPECTED["power_w"])
        for number, plan in enumerate(EXPECTED["plans"]):
            assert_contains(asdict(client.plan_round(make_request(number))), plan)
        for number, reward in enumerate(EXPECTED["rewards"]):
            assert client.finish_round(RoundOutcome(run="job", round=number, delay_s=1, counted=())) == reward


@pytest.fixture
def env(tmp_path):
    """Return the environment of a daemon that never refits, and so keeps the restored power tables."""
    code = "from airtakt.daemon.api import sensors\nsensors.REFIT_PERIOD_S = 1e6\n"
    (tmp_path / "sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": str(tmp_path)}


def test_released_state_restores_and_survives_a_new_snapshot(start_daemon, tmp_path, env):
    state_directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "state")
    with start_daemon("[sites.hall]", state_dir=state_directory, env=env) as daemon:
        assert_restored_values(daemon)
    with (
        start_daemon("[sites.hall]", state_dir=state_directory, env=env) as daemon,
        daemon.create_client("hall") as client,
    ):
        assert_restored_values(daemon)
        plan = client.plan_round(make_request(9), stale_sources=())
        assert (plan.policy, plan.protection) == ("sac", "protected")
        assert "to restore the budget of arm (uplink)" in " ".join(plan.reasons)
