"""The paper's flat agent: its action mapping, and the layout that its policy file records."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tests.support.scenarios import make_small_scenario

from airtakt.core.errors import InputError
from airtakt.core.features.observation import Observation
from airtakt.core.features.paper_state import PAPER_SCHEMA
from airtakt.core.features.situation import Situation
from airtakt.core.selection import select_devices
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.workers import create_executor
from airtakt_twin.train.agent_config import AGENT_CONFIGS
from airtakt_twin.train.export import export_policy
from airtakt_twin.train.flat_agent import FlatActor, ThresholdSelection
from airtakt_twin.train.networks import ObservationBatch
from airtakt_twin.train.trainer import Trainer, TrainingJob


def make_batch(size, min_updates):
    observation = Observation(np.zeros(3, np.float32), np.zeros(0, int))
    return ObservationBatch.from_observations([observation] * size, [min_updates] * size)


def test_the_critic_input_equals_the_served_selection():
    scores = torch.tanh(torch.randn(40, 50) + torch.linspace(-2, 1, 40)[:, None])
    masks = ThresholdSelection().to_critic_input(scores, make_batch(40, 15))
    for mask, sample_scores in zip(masks, scores.numpy(), strict=True):
        assert set(np.flatnonzero(mask > 0.5)) == set(select_devices(sample_scores, 15))
    assert masks[0].sum().round() == 15 < masks[-1].sum()


def test_the_selection_size_has_a_gradient_only_with_over_selection():
    scores = torch.tensor([[-0.1, -0.2, -0.3, -0.4], [0.3, 0.2, 0.1, -0.1]], requires_grad=True)
    ThresholdSelection().to_critic_input(scores, make_batch(2, 2)).sum().backward()
    assert scores.grad[0].tolist() == pytest.approx([0] * 4, abs=1e-5)
    assert scores.grad[1].min() > 0.5


@pytest.mark.parametrize("preset", ["paper", "paper-random"])
@pytest.mark.parametrize("override", ["layout=1", "hall.length_m=50", "hall.clutter=SH", "cells.height_m=6"])
def test_the_shipped_agent_is_refused_on_another_layout(preset, override):
    with pytest.raises(InputError, match=r"another layout.*airtakt train --network paper"):
        EvaluatedPolicy("paper-sac").check(load_scenario(preset, [override]), 0)


def test_a_trained_policy_file_runs_only_on_its_layout(tmp_path):
    config = replace(
        AGENT_CONFIGS["paper"],
        episode_rounds=2,
        episodes_per_step=1,
        validation_episodes=1,
        validation_rounds=1,
    )
    trainer = Trainer(
        TrainingJob(scenario=make_small_scenario("layout=3"), agent_config=config, rounds=2), tmp_path
    )
    with create_executor(workers=1) as pool:
        trainer.run(pool)
    path = tmp_path / "flat.onnx"
    path.write_bytes(trainer.export_best_policy({}))
    EvaluatedPolicy(str(path)).check(make_small_scenario("layout=3", "training.model_bytes=1e5"), 5)
    with pytest.raises(InputError, match="another layout"):
        EvaluatedPolicy(str(path)).check(make_small_scenario(), 5)


def test_a_policy_file_without_a_layout_runs_and_keeps_its_scores_for_fine_tuning(tmp_path):
    scenario, path = make_small_scenario("layout=2"), tmp_path / "released.onnx"
    episode = EvaluatedPolicy("balanced").create_episode(scenario, 0)
    observation = PAPER_SCHEMA.observe(Situation(episode.site, episode.request))
    actor = FlatActor(len(observation.features), 8, 128, state_scale=0.003)
    released = export_policy(actor, PAPER_SCHEMA, [observation], {})
    path.write_bytes(released.model)
    EvaluatedPolicy(str(path)).check(scenario, 0)
    job = TrainingJob(scenario=scenario, agent_config=AGENT_CONFIGS["paper"], rounds=1, start_from=released)
    initial = Trainer(job, tmp_path / "checkpoint").export_current_policy()
    assert initial.run(observation)[0] == pytest.approx(released.run(observation)[0], abs=1e-6)
