"""Speed and memory of device selection: plans and the Gymnasium environment in process, and the commands."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from timeit import timeit

import numpy as np
from commands import run_airtakt

from airtakt.cli.output import print_table
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.env import FactoryEnv

COMMANDS = (
    "--help",
    "demo",
    "evaluate paper --policy default --episodes 2",
    "evaluate paper --policy default --episodes 20",
    "evaluate halls --policy search --episodes 4",
    "train halls --rounds 1000 --out {}/policy.onnx",
)


def measure_in_process(learner_count):
    scenario = load_scenario("paper", [f"learners.learner.count={learner_count}"])
    episode, env = EvaluatedPolicy("default").create_episode(scenario, 0), FactoryEnv(scenario)
    for _ in range(3):
        episode.step()
    rng = np.random.default_rng(0)
    calls = (
        (partial(episode.controller.decide, episode.request), 500),
        (lambda: env.step(rng.uniform(-1, 0, learner_count)), 40),
    )
    return [
        str(learner_count),
        *(
            f"{timeit(call, timer=process_time, number=call_count) / call_count * 1e3:.2f}"
            for call, call_count in calls
        ),
    ]


def measure_command(command_line, directory):
    usage = run_airtakt(*command_line.format(directory).split())
    return [command_line.format("."), f"{usage.wall_s:.2f}", f"{usage.cpu_s:.1f}", f"{usage.peak_mb:.0f}"]


if __name__ == "__main__":
    print_table(
        "In process, CPU ms", ["learners", "a plan", "a Gymnasium step"], map(measure_in_process, (50, 500))
    )
    with TemporaryDirectory() as directory:
        rows = [measure_command(command_line, Path(directory)) for command_line in COMMANDS]
    print_table("Commands", ["airtakt", "wall s", "CPU s", "largest process, MB"], rows)
