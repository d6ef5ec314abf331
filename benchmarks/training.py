"""CPU time until a policy reduces the median delay on `paper` by 30 %: airtakt and Stable-Baselines3 SAC.

Both train from scratch on one thread, with the same twin and features. The baseline uses default settings
and is stopped at five times airtakt's CPU time. Evaluation time is excluded.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
from stable_baselines3 import SAC

from airtakt.cli.output import print_table
from airtakt.core.features.extended_set_state import EXTENDED_SET_SCHEMA
from airtakt.policy.baselines import FunctionPolicy, Random
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.env import FactoryEnv
from airtakt_twin.sim.episode import Episode
from airtakt_twin.sim.factory import Factory
from airtakt_twin.sim.workers import create_executor
from airtakt_twin.train.agent_config import AGENT_CONFIGS
from airtakt_twin.train.trainer import Trainer, TrainingJob

TARGET_DELAY_CHANGE = -0.3
BASELINE_TIME_FACTOR = 5
BASELINE_ROUNDS_PER_EVALUATION = 500
SCENARIO = load_scenario("paper")


class StopTraining(Exception):
    pass


def evaluate_median_delay_s(policy, factories):
    episodes = [Episode(factory.fork(0), policy) for factory in factories]
    return np.median([episode.step().outcome.delay_s for episode in episodes for _ in range(20)])


class TrainingMonitor:
    """Tracks CPU time excluding evaluation. Raises `StopTraining` at the target or at `timeout_s`."""

    def __init__(self, evaluate_delay_change, timeout_s):
        self.evaluate_delay_change, self.timeout_s = evaluate_delay_change, timeout_s
        self.elapsed_s, self.best_change, self.rounds = 0.0, np.inf, 0
        self.resumed_s = process_time()

    def evaluate_policy(self, policy, rounds):
        self.elapsed_s += process_time() - self.resumed_s
        self.best_change, self.rounds = min(self.best_change, self.evaluate_delay_change(policy)), rounds
        if self.best_change <= TARGET_DELAY_CHANGE or self.elapsed_s >= self.timeout_s:
            raise StopTraining
        self.resumed_s = process_time()


def train_airtakt_sac(monitor):
    agent_config = replace(AGENT_CONFIGS["set"], validation_episodes=1)
    with TemporaryDirectory() as directory, create_executor(1) as pool:
        trainer = Trainer(
            TrainingJob(scenario=SCENARIO, agent_config=agent_config, rounds=agent_config.rounds),
            Path(directory),
        )

        def evaluate_after_step(step, steps):
            monitor.evaluate_policy(
                trainer.export_current_policy(),
                step * agent_config.episodes_per_step * agent_config.episode_rounds,
            )

        trainer.run(pool, evaluate_after_step)


def train_baseline_sac(monitor):
    agent = SAC("MlpPolicy", FactoryEnv(SCENARIO, state=EXTENDED_SET_SCHEMA.name), buffer_size=50_000, seed=0)

    def compute_scores(situation):
        return agent.predict(EXTENDED_SET_SCHEMA.features(situation).ravel(), deterministic=True)[0]

    while True:
        agent.learn(BASELINE_ROUNDS_PER_EVALUATION, reset_num_timesteps=False)
        monitor.evaluate_policy(FunctionPolicy("baseline", compute_scores), agent.num_timesteps)


def main():
    factories = [Factory(SCENARIO, seed) for seed in range(4)]
    random_delay_s, rows, timeout_s = evaluate_median_delay_s(Random(15), factories), [], 600.0
    for name, train in (("airtakt", train_airtakt_sac), ("Stable-Baselines3", train_baseline_sac)):
        monitor = TrainingMonitor(
            lambda policy: evaluate_median_delay_s(policy, factories) / random_delay_s - 1, timeout_s
        )
        with suppress(StopTraining):
            train(monitor)
        rows.append([name, f"{monitor.elapsed_s:.0f}", f"{monitor.rounds:,}", f"{monitor.best_change:+.1%}"])
        timeout_s = BASELINE_TIME_FACTOR * monitor.elapsed_s
    print_table("Training on `paper`", ["SAC of", "CPU s", "rounds", "best against random:15"], rows)


if __name__ == "__main__":
    main()
