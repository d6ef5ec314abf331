"""Simulated seconds per CPU second of the twin, on one thread, compared with isaac-net.

Episodes include channel setup, rounds with n randomly selected learners, and telemetry. The baseline needs
a separate environment (`pip install isaac-net`): pass its Python with --isaac-net or $ISAAC_NET_PYTHON.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

from commands import run_airtakt, run_python

from airtakt.cli.output import print_table

TENFOLD_OVERRIDES = {
    "paper": [
        "hall={length_m=160, width_m=100}",
        "cells.count=40",
        "urllc.robot.count=100",
        "learners.learner.count=500",
        "training={min_updates=150, timeout_s=30}",
    ],
    "warehouse": [
        "hall={length_m=400, width_m=150}",
        "cells.count=60",
        "urllc.shuttle={count=120, route_m=[[20, 18], [380, 18], [380, 132], [20, 132]]}",
        "urllc.forklift={count=80, route_m=[[50, 54], [350, 54], [350, 96], [50, 96]]}",
        "urllc.machine.count=100",
        "background.camera={count=40, positions_m=[]}",
        "learners.edge.count=300",
        "training={min_updates=100, timeout_s=100}",
    ],
}
# Interface, preset, scale, episodes, rounds.
RUNS = [
    ("twin", "paper", 1, 5, 50),
    ("twin and controller", "paper", 1, 5, 50),
    ("twin and controller", "paper", 1, 1, 500),
    ("airtakt evaluate", "paper", 1, 10, 50),
    ("twin", "paper", 10, 1, 10),
    ("twin and controller", "paper", 10, 1, 10),
    ("airtakt evaluate", "paper", 10, 1, 10),
    ("twin and controller", "warehouse", 1, 1, 4),
    ("twin and controller", "warehouse", 1, 1, 40),
    ("twin and controller", "warehouse", 10, 1, 1),
]


def run_twin_episode(scenario, seed, rounds):
    import numpy as np

    from airtakt.core.rounds import FULL_BITS, Plan
    from airtakt_twin.sim.factory import Factory

    factory, rng = Factory(scenario, seed), np.random.default_rng(seed)
    for _ in range(rounds):
        request = factory.request()
        bits = (FULL_BITS,) * request.min_updates
        plan = Plan(
            run=request.run,
            round=request.round,
            devices=tuple(rng.choice(request.eligible, request.min_updates, replace=False).tolist()),
            min_updates=request.min_updates,
            download_bits=bits,
            upload_bits=bits,
            timeout_s=request.timeout_s,
            policy="random",
        )
        factory.run_round(plan)
    return factory.time_s


def run_controller_episode(scenario, seed, rounds):
    from airtakt_twin.evaluation.comparison import run_episode
    from airtakt_twin.evaluation.policies import EvaluatedPolicy

    return run_episode((EvaluatedPolicy("random"), seed), scenario, rounds).simulated_s


def measure_library_rate(interface, preset, scale, episodes, rounds):
    from airtakt_twin.scenario import load_scenario

    run_once = run_twin_episode if interface == "twin" else run_controller_episode
    run_once(load_scenario("testbed"), 0, 1)  # Loads the compiled slot loop.
    scenario, start_s = load_scenario(preset, get_overrides(preset, scale)), time.process_time()
    simulated_s = sum(run_once(scenario, seed, rounds) for seed in range(episodes))
    return simulated_s / (time.process_time() - start_s)


def get_overrides(preset, scale):
    return TENFOLD_OVERRIDES[preset] if scale == 10 else []


def measure_run(index):
    """Return the simulation rate and peak memory (MB) of `RUNS[index]`, run in a subprocess."""
    interface, preset, scale, episodes, rounds = RUNS[index]
    if interface != "airtakt evaluate":
        usage = run_python(__file__, "--run", index)
        return float(usage.output), usage.peak_mb
    options = f"--policy random --workers 1 --json --episodes {episodes} --rounds {rounds}".split()
    usage = run_airtakt(
        "evaluate", preset, *options, *(f"--set={override}" for override in get_overrides(preset, scale))
    )
    return json.loads(usage.output)["results"][0]["simulated_s"] / usage.cpu_s, usage.peak_mb


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isaac-net", metavar="PYTHON", default=os.environ.get("ISAAC_NET_PYTHON"))
    parser.add_argument("--run", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run is not None:
        print(measure_library_rate(*RUNS[arguments.run]))
        return

    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    best_baseline_rate = None
    if arguments.isaac_net:
        script = Path(__file__).with_name("twin_peer.py")
        rates_by_batch_size = json.loads(subprocess.check_output([arguments.isaac_net, script]))
        print(
            "isaac-net:",
            ", ".join(f"{rate:.2f} in a batch of {size}" for size, rate in rates_by_batch_size.items()),
        )
        best_baseline_rate = max(rates_by_batch_size.values())
    else:
        print("isaac-net is skipped: pass its Python with --isaac-net")

    run_airtakt("evaluate", "testbed", "--policy=random", "--workers=1", "--episodes=1")  # Compiles.
    rows, base_rates = [], {}
    for index, (interface, preset, scale, episodes, rounds) in enumerate(RUNS):
        rate, peak_mb = measure_run(index)
        slowdown = base_rates.setdefault((interface, preset), rate) / rate
        is_comparable = best_baseline_rate and (preset, scale) == ("paper", 1)
        speedup = f"{rate / best_baseline_rate:.0f}" if is_comparable else "-"
        rows.append(
            [
                interface,
                f"{preset} x {scale}",
                f"{episodes} x {rounds}",
                f"{rate:.0f}",
                speedup,
                f"{slowdown:.1f}",
                f"{peak_mb:.0f}",
            ]
        )
    header = ("interface", "hall", "rounds", "rate", "speedup", "slowdown", "peak MB")
    print_table("Simulated s per CPU s. Command rates include startup.", header, rows)


if __name__ == "__main__":
    main()
