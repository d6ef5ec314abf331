"""Bits per weight, accuracy and time to target on three PyTorch tasks. Takes about 25 CPU minutes.

Usage: python benchmarks/learning_tasks.py CACHE_DIRECTORY [TASK ...]
Each finished episode is kept in the directory, so an interrupted run resumes.
"""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from airtakt.cli.output import print_table
from airtakt.workflows.learn import prepare_learning
from airtakt_twin.evaluation.comparison import get_episode_seeds
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.learning.comparison import Curve, format_summary_table, summarize_curves, train_episode
from airtakt_twin.learning.federation import LearningJob
from airtakt_twin.scenario import load_scenario

ROOT = Path(__file__).parents[1]
SEED, SKEWS = 8, (None, 0.3)
POLICIES = ("oort+bits", "default", "random", "random+delta", "oort+bits:4")
ABLATIONS = ("oort+delta", "sac+delta")


class TaskCase(NamedTuple):
    path: str
    rounds: int
    episodes: int
    overrides: tuple[str, ...]
    policies: tuple[str, ...] = POLICIES


PAPER_SIZE = ("training.model_bytes=2e6",)
SMALL_FLEET = ("learners.learner.count=12", "training.min_updates=4", "training.timeout_s=120")
CASES = {
    "cnn": TaskCase("examples/tasks/cnn.py", 60, 1, PAPER_SIZE, POLICIES + ABLATIONS),
    "transformer": TaskCase("benchmarks/tasks/transformer.py", 60, 1, PAPER_SIZE),
    "resnet18": TaskCase("benchmarks/tasks/resnet18.py", 24, 1, SMALL_FLEET),
}


def load_or_train_curve(path, policy, seed, scenario, job):
    if not path.exists():
        curve = train_episode((EvaluatedPolicy(policy), seed), scenario, job)
        path.write_text(json.dumps(asdict(replace(curve, episode_result=None)), default=np.ndarray.tolist))
    stored = json.loads(path.read_text())
    return Curve(**stored | {key: np.array(stored[key]) for key in ("time_s", "accuracy")})


def run_case(directory, name, skew):
    case = CASES[name]
    job = LearningJob(task_path=str(ROOT / case.path), skew=skew, rounds=case.rounds)
    setup = prepare_learning(load_scenario("paper", case.overrides), job)
    curves = {
        policy: [
            load_or_train_curve(
                directory / f"{name}-{skew}-{policy}-{seed}.json", policy, seed, setup.scenario, job
            )
            for seed in get_episode_seeds(SEED, case.episodes)
        ]
        for policy in case.policies
    }
    title = f"{name}, {setup.weight_count:,} weights, skew {skew}, to {setup.default_target:.0%}"
    print_table(title, *format_summary_table(summarize_curves(curves, setup.default_target)))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    cache_directory = Path(sys.argv[1])
    cache_directory.mkdir(parents=True, exist_ok=True)
    for task_name in sys.argv[2:] or CASES:
        for task_skew in SKEWS:
            run_case(cache_directory, task_name, task_skew)
