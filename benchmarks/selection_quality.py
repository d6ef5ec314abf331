"""Evaluation of the shipped policies and the guard, on seeds that training and validation never use.

    python benchmarks/selection_quality.py [STUDY ...] [--policy sac] [--workers N]

Each study takes a few minutes on two cores.
"""

import argparse
import os
from pathlib import Path

import numpy as np

from airtakt.cli.output import print_table, show_progress
from airtakt_twin.evaluation.comparison import evaluate_policies
from airtakt_twin.evaluation.statistics import (
    compute_bootstrap_interval,
    format_with_interval,
    summarize_policies,
)
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.workers import create_executor

LAYOUTS = range(5)
SEED = 1
WORST_POLICY = os.path.relpath(Path(__file__).with_name("worst_policy.py"))


def compare_policies(pool, preset, policies, overrides=(), episodes=10, rounds=50):
    with show_progress(" ".join([preset, *overrides])) as on_progress:
        scenario = load_scenario(preset, list(overrides))
        results = evaluate_policies(
            scenario, policies, pool, episodes=episodes, rounds=rounds, seed=SEED, report_progress=on_progress
        )
    return results, {summary.policy: summary for summary in summarize_policies(results)}


def run_layout_study(pool, preset, policy):
    """Measure the paper's median and maximum delay reductions in each of five layouts."""
    delay_policies = ["balanced", "cell-search", policy, "search", "search:downtime"]
    availability_policies = ["urllc-only", "random:15", policy, "search:downtime"]
    rows, violations = [], []
    for layout in LAYOUTS:
        _, summaries = compare_policies(
            pool,
            preset,
            ["random:15", "random:20", *delay_policies, *availability_policies],
            [f"layout={layout}"],
            episodes=6,
        )
        medians = [
            summaries[name].delay_median_s / summaries["random:15"].delay_median_s - 1
            for name in delay_policies
        ]
        rows.append([*medians, summaries[policy].delay_max_s / summaries["random:20"].delay_max_s - 1])
        violations.append([summaries[name].violation_share for name in availability_policies])
    labels = [*map(str, LAYOUTS), "median", "mean"]
    changes, shares = ([*entry, np.median(entry, 0), np.mean(entry, 0)] for entry in (rows, violations))
    print_table(
        f"{preset}: median round against random:15, longest against random:20, and violation shares",
        ["layout", *delay_policies, f"{policy}, longest", *availability_policies],
        [
            [label, *(f"{entry:+.1%}" for entry in change), *(f"{entry:.3f}" for entry in share)]
            for label, change, share in zip(labels, changes, shares, strict=True)
        ],
    )


def summarize_against(results, reference, balanced):
    """Return one table row: the changes from `reference`, and the worst hall's change from `balanced`."""

    def compute_log_ratios(statistic, others):
        return np.log([statistic(own) / statistic(other) for own, other in zip(results, others, strict=True)])

    def format_change(statistic):
        ratios = compute_log_ratios(statistic, reference)
        interval = compute_bootstrap_interval(lambda rows: np.expm1(ratios[rows].mean()), len(ratios))
        return format_with_interval(np.expm1(ratios.mean()), interval, "+.1%")

    durations = (lambda result: np.median(result.delay_s), lambda result: result.delay_s.sum())
    return [
        *map(format_change, durations),
        f"{np.mean([result.downtime_s.sum() for result in results]) * 1e3:.0f}",
        f"{np.mean(np.concatenate([result.availability < result.required for result in results])):.3f}",
        *(f"{np.expm1(compute_log_ratios(statistic, balanced).max()):+.1%}" for statistic in durations),
        f"{np.mean([result.selected.mean() for result in results]):.1f}",
    ]


def print_halls_table(results, suffixes):
    reference, balanced = results[f"cell-search{suffixes}"], results[f"balanced{suffixes}"]
    print_table(
        "halls: change from cell-search, and the worst hall's change from balanced",
        [
            "policy",
            "median round",
            "job",
            "downtime, ms",
            "violation share",
            "worst median",
            "worst job",
            "selected",
        ],
        [[name, *summarize_against(episodes, reference, balanced)] for name, episodes in results.items()],
    )


def run_halls_study(pool, policy):
    for suffixes in ("", "+floor+delta"):
        names = ["random", "balanced", "cell-search", policy, f"{policy}+unchecked"]
        results, _ = compare_policies(
            pool, "halls", [name + suffixes for name in names], episodes=60, rounds=30
        )
        print_halls_table(results, suffixes)


def compare_on_strict(pool, policies, episodes):
    results, summaries = compare_policies(pool, "strict", policies, episodes=episodes)
    print_table(
        "strict: means over episodes of 50 rounds",
        ["policy", "all rounds, s", "downtime of all flows, ms", "violation share", "unprotected plans"],
        [
            [
                name,
                f"{np.mean([entry.delay_s.sum() for entry in policy_values]):.0f}",
                f"{np.mean([entry.downtime_s.sum() for entry in policy_values]) * 1e3:.0f}",
                format_with_interval(
                    summaries[name].violation_share, summaries[name].violation_share_interval, ".3f"
                ),
                format_with_interval(summaries[name].unprotected_share, None, ".1%"),
            ]
            for name, policy_values in results.items()
        ],
    )


def run_downtime_study(pool, policy):
    compare_on_strict(
        pool, ["urllc-only", "random:15", "balanced", "cell-search", policy, "search:downtime"], episodes=20
    )


def run_guard_study(pool, policy):
    guarded = [f"{name}+floor+bits+guard" for name in (policy, WORST_POLICY)]
    paused = [f"{policy}+floor+bits+pause:{pause_s}" for pause_s in (0, 4, 8, 12, 16)]
    compare_on_strict(pool, ["urllc-only", *guarded, *paused], episodes=20)


STUDIES = {
    "paper": lambda pool, policy: run_layout_study(pool, "paper", policy),
    "paper-random": lambda pool, policy: run_layout_study(pool, "paper-random", policy),
    "halls": run_halls_study,
    "downtime": run_downtime_study,
    "guard": run_guard_study,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--policy", default="sac")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    with create_executor(arguments.workers) as pool:
        for study in arguments.studies or STUDIES:
            STUDIES[study](pool, arguments.policy)
