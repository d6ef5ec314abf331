"""What `airtakt tune` achieves on episodes that its search never saw, with `random+bits` and no guard.

    python benchmarks/tuning.py strict              # about 2 CPU minutes
    python benchmarks/tuning.py halls --count 27    # about 30
    python benchmarks/tuning.py loop --count 10     # about 8: record, calibrate, tune, apply

Each site's result is appended to `--checkpoint`, and a repeated command resumes from it.
"""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import numpy as np
from calibration import write_recording

from airtakt.cli.output import print_table
from airtakt.workflows.calibrate import read_calibration_data
from airtakt_twin.calibration import calibrate_scenario
from airtakt_twin.evaluation.comparison import evaluate_policies
from airtakt_twin.scenario import Scenario, load_scenario
from airtakt_twin.scenario.ran import DIRECTION_NAMES, MIN_RANGE_PRBS
from airtakt_twin.sim.workers import create_executor, ignore_progress
from airtakt_twin.tuning.configuration import Configuration
from airtakt_twin.tuning.estimates import JOB_ROUND_COUNT
from airtakt_twin.tuning.result import measure_performance, tune_scenario
from airtakt_twin.tuning.trials import Trial, run_trial

VENDORS = ("ocudu", "oai", "amarisoft")
FIRST_HALL, FIRST_HIDDEN_SITE, STRICT_LAYOUTS = 1001, 2001, (0, 101, 102)
RECORDED_POLICY, RECORDED_ROUNDS = "random+bits", 100
FIXED_LINK_ADAPTATION = {
    "ocudu": {"target_bler": 0.001, "outer_loop_limit_db": 20},
    "oai": {"target_bler": 0.01, "min_mcs": 9},
    "amarisoft": {"target_bler": 0.01, "outer_loop_limit_db": 20},
}


def configure_fixed(site: Scenario, reuse: int, link_adaptation: dict) -> Scenario:
    """Return `site` with equal PRB ranges assigned by cell index, which needs no twin."""
    reuse = min(reuse, site.cells.size, site.carrier.prbs // MIN_RANGE_PRBS)
    edges = np.linspace(0, site.carrier.prbs, reuse + 1).astype(int).tolist()
    link = link_adaptation | {"prb_ranges": [edges[cell % reuse :][:2] for cell in range(site.cells.size)]}
    return site.apply_overrides({f"ran.{name}": link for name in DIRECTION_NAMES})


def evaluate_configurations(site: Scenario, scenarios: dict[str, Scenario], episode_count: int) -> dict:
    """Run each scenario's gNB configuration at `site`, on the seeds of `airtakt evaluate`."""
    results = {name: [] for name in scenarios}
    for seed in range(episode_count):
        for name, scenario in scenarios.items():
            trial = Trial(Configuration.from_scenario(scenario), seed, JOB_ROUND_COUNT, math.inf)
            results[name].append(run_trial(trial, site))
    performances = {name: measure_performance(trials, site) for name, trials in results.items()}
    return {
        name: {
            "round_s": each.round_median_s,
            "violation": each.violation_share,
            "downtime": each.downtime_share,
        }
        for name, each in performances.items()
    }


def tune_site(site: Scenario) -> tuple[Scenario, dict]:
    start_s = process_time()
    with create_executor(1) as pool:
        result = tune_scenario(site, pool)
    details = {
        "cells": site.cells.size,
        "cpu_s": process_time() - start_s,
        "unmet": [flow.cause for flow in result.unmet_flows],
        "ran": result.after.scenario.ran.model_dump(exclude_none=True),
    }
    return result.after.scenario, details


def measure_strict(layout: int) -> dict:
    site = load_scenario("strict", ["ran.profile=ocudu", f"layout={layout}"])
    tuned, details = tune_site(site)
    results = evaluate_configurations(site, {"untuned": site, "tuned": tuned}, 10)
    for other_layout in range(layout + 1000, layout + 1005):
        other = evaluate_configurations(site.apply_overrides({"layout": other_layout}), {"": tuned}, 2)[""]
        details.setdefault("other_layouts", []).append(other["violation"])
    with create_executor(1) as pool:
        episodes = evaluate_policies(tuned, ["default", "sac+floor+delta"], pool, episodes=5)
    details["job_s"] = {name: np.mean([each.delay_s.sum() for each in own]) for name, own in episodes.items()}
    return details | {"results": results}


def measure_hall(seed: int, vendor: str) -> dict:
    site = load_scenario("halls", [f"ran.profile={vendor}"]).sample_for_episode(seed)
    tuned, details = tune_site(site)
    careful = FIXED_LINK_ADAPTATION[vendor]
    scenarios = {
        "untuned": site,
        "tuned": tuned,
        "reuse 4": configure_fixed(site, 4, {}),
        "reuse 4, fixed link adaptation": configure_fixed(site, 4, careful),
        "a range per cell, fixed link adaptation": configure_fixed(site, site.cells.size, careful),
    }
    return details | {"results": evaluate_configurations(site, scenarios, 3)}


def measure_loop(seed: int) -> dict:
    site = load_scenario("halls", ["ran.profile=ocudu", "reports.grade=ocudu"]).sample_for_episode(seed)
    with TemporaryDirectory() as directory:
        path = write_recording(site, Path(directory) / "site.arrows", RECORDED_ROUNDS, RECORDED_POLICY, seed)
        data = read_calibration_data(path, ignore_progress)[0]
    calibration = calibrate_scenario(data, fixed_settings={"ran.profile": "ocudu"})
    tuned, details = tune_site(calibration.scenario)
    # Only the gNB's settings reach the site. A cell that served nobody is unknown, and keeps its PRBs.
    changes = {"carrier.tdd_pattern": tuned.carrier.tdd_pattern}
    if tuned.carrier.tdd_pattern == calibration.scenario.carrier.tdd_pattern:
        changes = {}
    for name, link in zip(DIRECTION_NAMES, tuned.ran.directions, strict=True):
        changes[f"ran.{name}"] = settings = link.model_dump()
        if link.prb_ranges:
            ranges = dict(zip(tuned.ran.cell_ids, link.prb_ranges, strict=True))
            settings["prb_ranges"] = [
                ranges.get(cell, (0, site.carrier.prbs)) for cell in range(site.cells.size)
            ]
    scenarios = {"untuned": site, "tuned": site.apply_overrides(changes)}
    return details | {"fit": calibration.fit, "results": evaluate_configurations(site, scenarios, 5)}


def iter_sites(benchmark: str, count: int) -> Iterator[tuple[str, str, Callable[[], dict]]]:
    """Yield each site's group, its name, and the function that measures it."""
    if benchmark == "strict":
        yield from (("strict", str(layout), partial(measure_strict, layout)) for layout in STRICT_LAYOUTS)
    elif benchmark == "loop":
        for seed in range(FIRST_HIDDEN_SITE, FIRST_HIDDEN_SITE + count):
            yield "loop", str(seed), partial(measure_loop, seed)
    else:
        for seed in range(FIRST_HALL, FIRST_HALL + count):
            yield from ((vendor, str(seed), partial(measure_hall, seed, vendor)) for vendor in VENDORS)


def print_summary(group: str, sites: list[dict]) -> None:
    rows = []
    for name in sites[0]["results"]:
        own, untuned = (
            {
                key: np.array([site["results"][label][key] for site in sites])
                for key in ("round_s", "violation")
            }
            for label in (name, "untuned")
        )
        ratios = own["round_s"] / untuned["round_s"]
        is_protected = own["violation"] <= np.maximum(untuned["violation"] / 10, 0.02)
        counts = (is_protected, is_protected & (ratios <= 1.1), own["violation"] > untuned["violation"])
        rows.append(
            [name, f"{own['violation'].mean():.4f}", f"{np.median(ratios):.2f}", f"{ratios.max():.2f}"]
            + [str(mask.sum()) for mask in counts]
        )
    cpu_s = [site["cpu_s"] for site in sites]
    print_table(
        f"{group}: {len(sites)} sites; tuning CPU s: median {np.median(cpu_s):.0f}, max {max(cpu_s):.0f}",
        ["", "violation share", "round ratio", "largest", "to 0.02 or a tenth", "and ratio <= 1.1", "worse"],
        rows,
    )
    for site in sites:
        if "job_s" in site:
            print(f"layout {site['site']}: other layouts {site['other_layouts']}, 50 rounds {site['job_s']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=("strict", "halls", "loop"))
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--checkpoint", type=Path, default=Path("tuning-benchmark.jsonl"))
    arguments = parser.parse_args()
    arguments.checkpoint.touch()
    stored = {
        (row["group"], row["site"]): row
        for row in map(json.loads, arguments.checkpoint.read_text().splitlines())
    }
    groups: dict[str, list[dict]] = {}
    for group, site_name, measure_site in iter_sites(arguments.benchmark, arguments.count):
        if (row := stored.get((group, site_name))) is None:
            row = {"group": group, "site": site_name} | measure_site()
            with arguments.checkpoint.open("a") as file:
                print(json.dumps(row), file=file)
        groups.setdefault(group, []).append(row)
    for group, sites in groups.items():
        print_summary(group, sites)
