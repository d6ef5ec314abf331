"""Policy files of format 1 load and give the scores that the first release computed."""

import json
from pathlib import Path

import numpy as np
import pytest
from tests.support.sites import ScriptedSite

from airtakt.core.features.extended_set_state import EXTENDED_SET_SCHEMA
from airtakt.policy.baselines import Balanced
from airtakt.policy.catalog import load_policy
from airtakt.policy.controller import Controller
from airtakt.policy.rules import BARE, Rules
from airtakt_twin.train.export import export_policy, load_weights
from airtakt_twin.train.networks import SetActor

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/policy_1"


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [
        (str(FIXTURE_DIRECTORY / "policy.onnx"), "304672bc4dda2102"),
        ("sac", "07d0a637ee2ec4c2"),
        ("paper-sac", "de7c5402b07da3f0"),
        ("paper-sac-random", "de7c5402b07da3f0"),
    ],
    ids=["released", "sac", "paper-sac", "paper-sac-random"],
)
def test_schema_fingerprint_is_unchanged(name, fingerprint):
    assert load_policy(name).schema.fingerprint == fingerprint


def test_released_policy_file_gives_released_scores():
    """The fixture is a set network with 8 hidden units and random weights. The rounds cover the warm-up."""
    scripted = ScriptedSite(np.linspace(20, 0, 9), np.arange(9) % 2, required=0.99)
    policy = load_policy(str(FIXTURE_DIRECTORY / "policy.onnx"))
    released_pauses_s = [0.0, 3.566, 4.677, 4.732, 4.738, 4.698]
    released_scores = json.loads((FIXTURE_DIRECTORY / "scores.json").read_text())
    for pause_s, expected in zip(released_pauses_s, released_scores, strict=True):
        controller = Controller(scripted.site, Balanced(), Rules(guard=False, min_pause_s=pause_s))
        decision = Controller(scripted.site, policy).decide(scripted.make_request(3))
        assert decision.action.tolist() == pytest.approx(expected, abs=1e-5)
        scripted.run_round(controller, 3, lambda plan: 0.05)


def test_training_from_a_released_policy_file_starts_with_its_scores():
    scripted = ScriptedSite(np.linspace(20, 0, 9), np.arange(9) % 2, required=0.99)
    released = load_policy(str(FIXTURE_DIRECTORY / "policy.onnx"))
    controller = Controller(scripted.site, released, BARE)
    for _ in range(4):
        scripted.run_round(controller, 3, lambda plan: 0.05)
    situation = controller.build_situation(scripted.make_request(3))
    observation = EXTENDED_SET_SCHEMA.observe(situation)
    actor = SetActor(observation.features.shape[1], hidden=8)
    load_weights(actor, released)
    extended = export_policy(actor, EXTENDED_SET_SCHEMA, [observation], {})
    assert extended.propose(situation).scores == pytest.approx(released.propose(situation).scores, abs=1e-5)
