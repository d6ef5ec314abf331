"""The orderings of the paper's Figure 3, and the presets' purpose."""

from functools import cache

import numpy as np
from tests.support.twin import make_paper_factory, make_plan

from airtakt.core.telemetry import Direction
from airtakt_twin.evaluation.comparison import run_episode
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.evaluation.statistics import summarize_policies
from airtakt_twin.scenario import load_scenario
from airtakt_twin.scenario.frame import compute_least_bound_s


@cache
def summarize_policy(preset, policy, episodes, rounds, *overrides):
    results = [
        run_episode((EvaluatedPolicy(policy), seed), load_scenario(preset, list(overrides)), rounds)
        for seed in range(episodes)
    ]
    return summarize_policies({policy: results})[0]


def measure_median_delay_s(selected_count, episodes):
    delays_s = []
    for seed in range(episodes):
        factory, rng = make_paper_factory(seed).fork(0, radio_reports=False), np.random.default_rng(seed)
        for _ in range(50):
            delays_s.append(
                factory.run_round(make_plan(factory, rng.permutation(50)[:selected_count]))[1].delay_s
            )
    return np.median(delays_s)


def test_more_devices_make_rounds_longer():
    assert measure_median_delay_s(15, 1) < measure_median_delay_s(20, 6) < measure_median_delay_s(30, 6)


def test_learning_lowers_availability_and_slicing_protects_it_at_a_cost():
    alone, mixed, sliced = (
        summarize_policy("paper", policy, 5, 20) for policy in ("urllc-only", "random", "slicing")
    )
    assert sliced.delay_median_s > 1.1 * mixed.delay_median_s
    assert mixed.downtime_share > 5 * max(alone.downtime_share, sliced.downtime_share)
    assert max(alone.violation_share, sliced.violation_share) <= 0.02 < mixed.violation_share < 0.2


def test_the_strict_requirement_binds():
    alone, mixed = (summarize_policy("strict", policy, 3, 40) for policy in ("urllc-only", "random"))
    assert mixed.violation_share >= max(0.05, 5 * alone.violation_share)


def test_random_halls_are_feasible_without_learning_and_finish_their_rounds():
    # Background traffic or a vendor's stock settings can miss a requirement without learning.
    overrides = ("ran.profile=generic", "background={}")
    assert summarize_policy("halls", "urllc-only", 20, 3, *overrides).violation_share < 0.03
    # Background video can saturate a cell's uplink.
    assert summarize_policy("halls", "random", 20, 3, "background={}").timeout_share == 0


def test_three_uplink_attempts_fit_the_delay_bound():
    for scenario in map(load_scenario, ("paper", "paper-random")):
        robots, round_trip_s = scenario.urllc["robot"], scenario.mac.harq_round_trip_slots * 0.0005
        assert compute_least_bound_s(scenario, robots, Direction.UPLINK) + 2 * round_trip_s <= 0.006 + 1e-9
