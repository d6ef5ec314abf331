import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import SAC
from tests.support.scenarios import make_small_scenario

from airtakt.core.errors import InputError
from airtakt_twin.sim.convergence import NonConvex, parse_convergence
from airtakt_twin.sim.env import FactoryEnv


@pytest.mark.parametrize("state", ["paper", "set"])
def test_passes_gymnasiums_checks(state):
    env = gymnasium.make("airtakt/Factory-v0", scenario=make_small_scenario(), state=state)
    check_env(env.unwrapped)
    assert env.action_space.shape == (8,)


def test_random_halls_have_fixed_spaces():
    env = FactoryEnv("halls", rounds=1)
    learner_counts = set()
    for seed in range(3):
        observation, info = env.reset(seed=seed)
        assert observation in env.observation_space
        assert set(env.step(np.ones(200))[4]["selected"]) <= set(info["learners"])
        learner_counts.add(len(info["learners"]))
    assert len(learner_counts) > 1


def test_the_reward_function_receives_each_flows_availability():
    env = FactoryEnv(make_small_scenario(), reward=lambda info: min(info["availability"].values()) - 5)
    env.reset(seed=0)
    _, reward, _, _, info = env.step(np.ones(8))
    assert len(info["availability"]) == 4
    assert reward == min(info["availability"].values()) - 5 <= -4
    downtime_s = sum(1 - value for value in info["availability"].values()) * info["delay_s"]
    assert info["downtime_s"] == pytest.approx(downtime_s, rel=0.2)


def test_trains_under_stable_baselines3():
    agent = SAC(
        "MlpPolicy", FactoryEnv(make_small_scenario(), rounds=10), learning_starts=10, buffer_size=100, seed=0
    )
    before = [weights.detach().clone() for weights in agent.actor.parameters()]
    agent.learn(30)
    assert [episode["l"] for episode in agent.ep_info_buffer] == [10, 10, 10]
    assert any((old != new).any() for old, new in zip(before, agent.actor.parameters(), strict=True))


def test_the_action_selects_as_in_equation_13():
    env = FactoryEnv(make_small_scenario())
    names = env.reset(seed=1)[1]["learners"]
    for scores, expected in [
        ([-0.9, -0.1, -0.8, -0.2, -0.7, -0.3, -0.6, -0.5], {1, 3, 5}),
        ([0.0, 0.1, -0.8, 0.2, -0.7, 0.3, -0.6, 0.9], {0, 1, 3, 5, 7}),
    ]:
        assert set(env.step(np.array(scores))[4]["selected"]) == {names[index] for index in expected}
    with pytest.raises(InputError, match="give 8 scores"):
        env.step(np.zeros(3))


def test_an_episode_ends_when_training_has_converged():
    env = FactoryEnv(make_small_scenario(), convergence=NonConvex(epsilon=1.5, distance=4, noise=1.5))
    env.reset(seed=0)
    assert [env.step(-np.ones(8))[2] for _ in range(4)] == [False, False, False, True]


@pytest.mark.parametrize(
    ("text", "rounds"),
    [
        ("convex:epsilon=0.2,distance=100,noise=1,base=2", 11),  # log2(100 / 0.1) + 1
        ("nonconvex:epsilon=0.4,distance=5,noise=1", 17),  # 5 / 0.3
        ("fedavg:epsilon=0.5,local_steps=5,gradient=2,noise=4", 29),  # (11 + 1.2 + 2) / 0.5
    ],
)
def test_round_counts_of_equations_9_to_11(text, rounds):
    assert parse_convergence(text).count_rounds(10) == rounds


@pytest.mark.parametrize(
    ("text", "message"),
    [("nonconvex:epsilon=0.05,distance=5,noise=1", "increase epsilon"), ("nonconvex:epsilon=1", "distance")],
)
def test_impossible_convergence_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_convergence(text).count_rounds(10)
