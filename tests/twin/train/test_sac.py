from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from scipy.stats import norm
from tests.support.sites import ScriptedSite
from torch.distributions import Normal

from airtakt.core.features.extended_set_state import EXTENDED_SET_SCHEMA
from airtakt.core.features.observation import Observation
from airtakt.core.selection import select_devices
from airtakt.policy.baselines import FunctionPolicy
from airtakt.policy.controller import Controller
from airtakt.policy.rules import Rules
from airtakt_twin.train.actions import Continuous, SampledSelections
from airtakt_twin.train.agent_config import AGENT_CONFIGS
from airtakt_twin.train.flat_agent import FlatActor, FlatCritic
from airtakt_twin.train.networks import ObservationBatch
from airtakt_twin.train.replay import (
    ReplayBuffer,
    Trajectory,
    Transition,
    pack_trajectories,
    unpack_trajectories,
)
from airtakt_twin.train.sac import MAX_MULTIPLIER, Sac, SacSettings

NO_CELLS = np.zeros(0, int)


def test_solves_pendulum():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    settings = SacSettings(
        discount=0.98,
        batch_size=128,
        learning_rate=2e-3,
        target_rate=0.02,
        initial_temperature=0.2,
        temperature_rate=2e-3,
    )
    sac = Sac(FlatActor(3, 1, 64), lambda: FlatCritic(3, 1, 64, parts=2), settings, Continuous())
    replay, env = ReplayBuffer(settings.replay_size, settings.priority_alpha), gymnasium.make("Pendulum-v1")

    def run_episode(seed, noise):
        observations, actions, rewards = [Observation(env.reset(seed=seed)[0], NO_CELLS)], [], []
        for _ in range(200):
            with torch.no_grad():
                mean, log_std = sac.actor(ObservationBatch.from_observations(observations[-1:], [1]))
            actions.append(torch.tanh(mean + noise * log_std.exp() * torch.randn(1))[0].numpy())
            state, reward, *_ = env.step(2 * actions[-1])
            observations.append(Observation(state, NO_CELLS))
            rewards.append(float(reward))
        return Trajectory(observations, actions, np.array(rewards)[:, None], np.zeros((200, 1)), 1)

    for episode in range(35):
        replay.add(run_episode(episode, noise=1).to_transitions())
        for _ in range(200 * (episode > 2)):
            indices, transitions, weights = replay.sample(settings.batch_size, settings.priority_beta, rng)
            replay.update(indices, sac.update(transitions, weights))
    assert np.mean([run_episode(seed, noise=0).rewards.sum() for seed in range(1000, 1030)]) > -200


def test_replay_draws_by_priority_and_weights_undo_it():
    replay = ReplayBuffer(capacity=3, alpha=1.0)
    replay.add([Transition(None, 1, None, reward, None, False, None) for reward in (-1.0, 0.0, 1.0, 2.0)])
    replay.update(np.arange(3), np.array([1.0, 1.0, 8.0]))
    _, drawn, weights = replay.sample(10_000, 1.0, np.random.default_rng(0))
    rewards = np.array([transition.reward for transition in drawn])
    assert (rewards == 2).mean() == pytest.approx(0.8, abs=0.01)
    assert np.average(rewards, weights=weights) == pytest.approx(1.0, abs=0.01)


@pytest.mark.parametrize("floor_share", [0, None])
def test_the_critic_input_equals_the_planned_selection(floor_share):
    rng, observations, scores, expected = np.random.default_rng(0), [], [], []
    scripted = ScriptedSite(rng.uniform(0, 25, 24), rng.integers(0, 3, 24))
    rules = Rules(guard=False, floor_share=floor_share, over_selection=floor_share is None)
    controller = Controller(scripted.site, FunctionPolicy("random", lambda situation: scores[-1]), rules)
    for _ in range(80):
        scores.append(np.tanh(rng.normal(-0.7, 1, 24)).astype(np.float32))
        observations.append(EXTENDED_SET_SCHEMA.observe(controller.build_situation(scripted.make_request(6))))
        plan, _ = scripted.run_round(controller, 6, unresponsive=rng.choice(scripted.names, 1))
        expected.append(np.isin(scripted.names, plan.devices))
    batch = ObservationBatch.from_observations(observations, [6] * 80)
    masks = SampledSelections().to_critic_input(torch.from_numpy(np.concatenate(scores))[:, None], batch)
    np.testing.assert_array_equal(masks.view(80, 24), expected)


def make_single_cell_observation(learner_count):
    features = np.zeros((learner_count, len(EXTENDED_SET_SCHEMA.columns)), np.float32)
    return Observation(features, np.zeros(learner_count, int))


def test_the_sampled_gradient_matches_its_closed_form():
    """One of two learners is selected. The first has value 1, so the expected value is Phi(gap / spread)."""
    torch.manual_seed(0)
    count, gap, std = 4000, 0.3, 0.4
    batch = ObservationBatch.from_observations([make_single_cell_observation(2)] * count, [1] * count)
    means, spread = torch.tensor([-3 + gap, -3], requires_grad=True), torch.tensor(std, requires_grad=True)
    gaussian = Normal(means.repeat(count)[:, None], spread)
    SampledSelections().compute_actor_objective(
        gaussian, gaussian.loc.tanh(), batch, lambda masks: masks[::2]
    ).mean().backward()
    slope = norm.pdf(gap, scale=std * 2**0.5)
    assert means.grad.tolist() == pytest.approx([slope, -slope], rel=0.05)
    assert spread.grad.item() == pytest.approx(-slope * gap / std, rel=0.1)


@pytest.mark.parametrize(("cost_limit", "expected_index"), [(1.0, 0), (0.0, 1)])
def test_the_multiplier_trades_delay_for_the_cost_limit(cost_limit, expected_index):
    """The first of two learners is faster by 0.1 and has a cost of 0.8."""
    torch.manual_seed(0)
    observation, config = make_single_cell_observation(2), AGENT_CONFIGS["set"]
    observation.features[:, 1] = [1, -1]
    settings = replace(config.sac, hidden=16, discount=0, learning_rate=5e-3, cost_limit=cost_limit)
    sac = replace(config, sac=settings).build_agent(observation)
    transitions = [
        Transition(observation, 1, np.array([mask]).T, reward, observation, True, [0])
        for mask, reward in (([1, 0], [0.1, -0.8]), ([0, 1], [0, 0]), ([1, 1], [-0.5, -0.8]))
    ]
    for step in range(150):
        sac.update(transitions * 4, np.ones(12), train_actor=step >= 80)
        sac.update_multiplier(0.4)
    assert sac.multiplier == (0 if cost_limit else MAX_MULTIPLIER)
    means, _ = sac.actor(ObservationBatch.from_observations([observation], [1]))
    assert select_devices(means[:, 0].detach().numpy(), 1).tolist() == [expected_index]


def test_pack_and_unpack_round_trip():
    rng = np.random.default_rng(0)
    trajectories = [
        Trajectory(
            [Observation(rng.random((size + k, 3)), np.arange(size + k)) for k in range(rounds + 1)],
            [rng.random(size + k) for k in range(rounds)],
            rng.random((rounds, 2)),
            rng.random((rounds, 5)),
            size,
            rounds == 1,
        )
        for size, rounds in ((4, 3), (2, 0), (9, 1))
    ]
    np.testing.assert_equal(
        [vars(trajectory) for trajectory in unpack_trajectories(pack_trajectories(trajectories))],
        [vars(trajectory) for trajectory in trajectories],
    )
