"""Calibration time, and the calibrated twin's prediction error for policies absent from the recording.

    python benchmarks/calibration.py               # time and memory, for 50 and 500 rounds
    python benchmarks/calibration.py --accuracy    # a few minutes

The calibrator receives only the recording and, for a vendor's gNB, its settings.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
from commands import run_airtakt

from airtakt.adapters.recording import Recorder
from airtakt.cli.output import print_table
from airtakt.core.events import FinishedRound, InventoryChange, PlannedRound
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Telemetry
from airtakt.policy.catalog import load_policy, split_spec
from airtakt.policy.controller import Controller
from airtakt.workflows.calibrate import read_calibration_data
from airtakt_twin.calibration import calibrate_scenario
from airtakt_twin.calibration.fit import make_default_base
from airtakt_twin.evaluation.comparison import evaluate_policies
from airtakt_twin.evaluation.statistics import summarize_policies
from airtakt_twin.scenario import Scenario, load_scenario
from airtakt_twin.sim.episode import LEAD_IN_S
from airtakt_twin.sim.factory import Factory
from airtakt_twin.sim.workers import create_executor, ignore_progress

RECORDED_POLICY = "balanced+floor+bits"
RECORDED_ROUNDS, EPISODES, ROUNDS = 60, 6, 15
LAYOUT_SEEDS = {"testbed": range(301, 307), "paper": range(301, 303), "halls": range(301, 307)}
MAX_RELATIVE_ERROR = 0.15


def write_recording(
    scenario: Scenario,
    path: Path,
    rounds: int,
    policy: str = RECORDED_POLICY,
    seed: int = 0,
    alter: Callable[[Telemetry], Telemetry] = lambda batch: batch,
) -> Path:
    """Simulate `scenario` and write a daemon recording to `path`. `alter` transforms each batch."""
    factory, site, (name, rules) = Factory(scenario, seed), Site(), split_spec(policy)
    controller = Controller(site, load_policy(name, seed), rules)
    with Recorder(path) as recorder:

        def ingest_and_record(batch: Telemetry) -> None:
            site.ingest(batch := alter(batch))
            recorder.record_event(batch)

        site.update_inventory(factory.inventory)
        recorder.record_event(InventoryChange(tuple(factory.inventory)))
        ingest_and_record(factory.run_idle(LEAD_IN_S))
        for _ in range(rounds):
            decision = controller.decide(request := factory.request())
            controller.commit(request, decision.plan)
            recorder.record_event(PlannedRound(request, decision))
            batch, outcome = factory.run_round(decision.plan)
            ingest_and_record(batch)
            recorder.record_event(FinishedRound(outcome, controller.finish(decision.plan, outcome)))
    return path


def evaluate_median_delays_s(scenario: Scenario, policies: list[str]) -> np.ndarray:
    """Return each policy's median round delay. A fixed seed gives a site and its twin equal selections."""
    with create_executor(1) as pool:
        results = evaluate_policies(scenario, policies, pool, episodes=EPISODES, rounds=ROUNDS)
    return np.array([summary.delay_median_s for summary in summarize_policies(results)])


def measure_speed(directory: Path, preset: str, rounds: int) -> list[str]:
    path = write_recording(
        load_scenario(preset, ["reports.grade=ocudu"]), directory / f"{preset}-{rounds}.arrows", rounds
    )
    start_s = process_time()
    calibration_data = read_calibration_data(path, ignore_progress)[0]
    read_end_s = process_time()
    calibrate_scenario(calibration_data)
    times_s = [read_end_s - start_s, process_time() - read_end_s]
    usage = run_airtakt("calibrate", path, "--out", path.with_suffix(".toml"))
    columns = [path.stat().st_size / 1e6, *times_s, usage.cpu_s]
    return [preset, f"{rounds:,}", *(f"{value:.2f}" for value in columns), f"{usage.peak_mb:.0f}"]


def generate_sites() -> Iterator[tuple[str, Scenario]]:
    """Yield named scenarios. Every third reports OpenAirInterface measurements, the others OCUDU's."""
    for preset, seeds in LAYOUT_SEEDS.items():
        for seed in seeds:
            grade = "ocudu" if seed % 3 else "oai"
            scenario = load_scenario(preset, [f"reports.grade={grade}", f"layout={seed}"])
            yield f"{preset} {seed}", scenario.sample_for_episode(seed)


def measure_accuracy(directory: Path) -> None:
    errors = []
    print("site, cells, learners, reports, fit; then true s and error for random, over-selection, balanced")
    for title, site in generate_sites():
        learner_count, min_updates = len(site.learner_names), site.training.min_updates
        path = write_recording(site, directory / f"{title}.arrows", RECORDED_ROUNDS, seed=site.layout)
        ran = site.ran.model_dump() | {"cell_ids": list(range(site.cells.size))}
        carrier = {"bandwidth_mhz": site.carrier.bandwidth_mhz} if site.ran.has_prb_ranges else {}
        base = make_default_base().apply_overrides(
            {"ran": ran, "cells.count": site.cells.size, "carrier": carrier}
        )
        result = calibrate_scenario(read_calibration_data(path, ignore_progress)[0], base)
        policies = ["random", f"random:{min(round(1.4 * min_updates + 0.1), learner_count)}", "balanced"]
        true_s = evaluate_median_delays_s(site, policies)
        errors.append(evaluate_median_delays_s(result.scenario, policies) / true_s - 1)
        columns = "  ".join(
            f"{time_s:6.2f} {error:+6.1%}" for time_s, error in zip(true_s, errors[-1], strict=True)
        )
        print(
            f"{title:12}{site.cells.size:3}{learner_count:5}  {site.reports.grade:6}{result.fit:6}{columns}",
            flush=True,
        )
    absolute_errors = np.abs(errors)
    print(
        f"{np.sum(absolute_errors <= MAX_RELATIVE_ERROR)} of {absolute_errors.size} predictions "
        f"are within {MAX_RELATIVE_ERROR:.0%}; "
        f"the median error is {np.median(absolute_errors):.1%} and the largest {absolute_errors.max():.1%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", action="store_true")
    with TemporaryDirectory() as name:
        if parser.parse_args().accuracy:
            measure_accuracy(Path(name))
        else:
            print_table(
                "CPU seconds",
                ["site", "rounds", "recording, MB", "library: read", "library: fit", "command", "peak MB"],
                [
                    measure_speed(Path(name), preset, rounds)
                    for preset in ("testbed", "paper")
                    for rounds in (50, 500)
                ],
            )
