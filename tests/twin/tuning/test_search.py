"""The search, its frequency plans and its estimates."""

from itertools import product

import numpy as np
import pytest

from airtakt.core.errors import InputError
from airtakt_twin.evaluation.comparison import evaluate_policies
from airtakt_twin.evaluation.statistics import summarize_policies
from airtakt_twin.radio.channel import build_channel
from airtakt_twin.scenario import Scenario, load_scenario
from airtakt_twin.sim.workers import create_executor
from airtakt_twin.tuning import search
from airtakt_twin.tuning.configuration import SearchSpace
from airtakt_twin.tuning.estimates import CandidateEstimate
from airtakt_twin.tuning.frequency_plans import colour_graph, list_frequency_plans
from airtakt_twin.tuning.result import measure_performance, tune_scenario
from airtakt_twin.tuning.trials import TrialResult

TWO_CELLS = {
    "hall": {"length_m": 30, "width_m": 15},
    "cells": {"count": 2},
    "carrier": {"bandwidth_mhz": 20},
    "ran": {"profile": "ocudu"},
    "urllc": {"robot": {"count": 2, "availability": 0.999}},
    "learners": {"learner": {"count": 6}},
    "training": {"min_updates": 3},
}

pytestmark = pytest.mark.usefixtures("short_search")


def tune_two_cells(settings, **options):
    with create_executor(1) as pool:
        return tune_scenario(Scenario.from_settings(TWO_CELLS | settings), pool, **options)


def make_result(*, packets, missed=0, outages=0, downtime_s=0.0):
    """One robot whose two flows have equal counters, and a round of one second."""
    counters = {"packets": packets, "missed": missed, "outages": outages, "downtime_s": downtime_s}
    return TrialResult(
        delay_s=np.ones(1),
        timed_out=np.zeros(1, bool),
        transfer_s=np.ones((1, 2)),
        flows={
            name: np.full((2, 1), value, float)
            for name, value in (counters | {"observed_s": packets * 0.006}).items()
        },
        background_bits=np.zeros((2, 2, 0)),
    )


def test_the_colouring_is_the_best_of_all():
    weights = np.random.default_rng(0).exponential(size=(7, 7)) ** 2
    weights = (weights + weights.T) * (1 - np.eye(7))

    def compute_conflict(colours):
        return weights[np.equal.outer(colours, colours)].sum()

    best = min(map(compute_conflict, product(range(3), repeat=7)))
    assert compute_conflict(colour_graph(weights, 3)) == pytest.approx(best)


def test_reuse_follows_adjacency_instead_of_the_cell_index():
    """In the order of their positions, the cells are 0, 2, 1 and 3."""
    scenario = Scenario.from_settings(
        {
            "hall": {"length_m": 200, "width_m": 20},
            "cells": {"positions_m": [[25, 10], [125, 10], [75, 10], [175, 10]]},
            "learners": {"learner": {"count": 80, "speed_m_per_s": 0}},
        }
    )
    ranges = list_frequency_plans(scenario, build_channel(scenario, 0))[1].prb_ranges
    assert ranges[0] == ranges[1] != ranges[2] == ranges[3]
    assert (ranges[0][0], ranges[0][1], ranges[2][1]) == (0, ranges[2][0], 106)


def test_near_misses_rank_configurations_without_outages():
    scenario = load_scenario("strict", ["urllc.robot.count=1"])

    def estimate_flows(**counters):
        return CandidateEstimate.from_results([make_result(**counters)], scenario)

    risks = [estimate_flows(packets=2000, missed=missed).violation_probability[0, 0] for missed in (0, 2, 20)]
    assert 0 == risks[0] < risks[1] < risks[2]
    # Many outages outweigh the prior.
    measured = estimate_flows(packets=1e6, missed=1e5, outages=2000, downtime_s=6.0)
    assert measured.downtime_share == pytest.approx(1e-3, rel=0.01)


def test_no_violation_in_few_flows_has_a_wide_interval():
    performance = measure_performance(
        [make_result(packets=1000)] * 5, load_scenario("strict", ["urllc.robot.count=1"])
    )
    assert performance.violation_share_interval == pytest.approx((0, 1 - 0.025 ** (1 / 10)))


@pytest.mark.parametrize("profile", ["generic", "ocudu", "oai", "amarisoft"])
def test_moves_keep_the_fixed_settings(profile):
    overrides = [f"ran.profile={profile}", "ran.uplink.target_bler=0.05", "carrier.tdd_pattern=DDSU"]
    scenario = load_scenario("strict", overrides)
    plans = list_frequency_plans(scenario, build_channel(scenario, 0))
    space = SearchSpace(scenario, plans, [override.partition("=")[0] for override in overrides])
    origin = space.list_starting_points()[-1]
    moves = [origin, *space.list_link_moves(origin), *space.list_carrier_moves(origin)]
    assert len(set(moves)) > 8
    assert {(move.links[0].target_bler, move.tdd_pattern) for move in moves} == {(0.05, "DDSU")}


def test_a_rank_limit_is_never_raised():
    scenario = load_scenario("strict", ["ran.profile=ocudu", "ran.downlink.max_rank=1"])
    space = SearchSpace(scenario, [], ())
    assert {move.links[1].max_rank for move in space.list_link_moves(space.present)} == {1}


def test_the_tuned_configuration_protects_unseen_episodes():
    result = tune_two_cells({})
    assert not result.unmet_flows
    assert result.after.capacity[1].prb_share == pytest.approx(0.5)
    with create_executor(1) as pool:
        before, after = (
            summarize_policies(
                evaluate_policies(each.scenario, ["random+bits"], pool, episodes=2, rounds=25)
            )[0]
            for each in (result.before, result.after)
        )
    assert before.violation_share >= 0.5
    assert after.violation_share == 0


def test_background_traffic_keeps_its_throughput(monkeypatch):
    """The camera needs more than half of its cell's band, so ranges that protect URLLC would starve it."""
    camera = {"positions_m": [[7, 7]], "uplink_bps": 1.2e8, "priority": "low", "model": "constant"}
    settings = {"background": {"camera": camera}, "training": {"min_updates": 3, "model_bytes": 2e5}}
    result = tune_two_cells(settings)
    assert result.after.nominal.background_share >= 0.95 * result.before.nominal.background_share
    monkeypatch.setattr(search, "BACKGROUND_PENALTY", 0)
    monkeypatch.setattr(search, "MAX_BACKGROUND_LOSS", 1)
    assert (
        tune_two_cells(settings).after.nominal.background_share < 0.9 * result.before.nominal.background_share
    )


def test_unreachable_requirements_are_named_with_their_cause():
    groups = {
        "fast": {"count": 1, "downlink_bytes": 0, "uplink_delay_bound_s": 0.001},
        "remote": {"count": 1, "downlink_bytes": 0, "extra_loss_db": 90},
    }
    result = tune_two_cells({"cells": {"count": 1}, "urllc": groups})
    causes = {(flow.device, flow.direction): flow.cause for flow in result.unmet_flows}
    assert causes.keys() == {("fast-00", "uplink"), ("remote-00", "uplink")}
    assert "at least 0.0025 s" in causes["fast-00", "uplink"]
    assert "its own link" in causes["remote-00", "uplink"]


def test_a_scenario_without_urllc_is_refused():
    with pytest.raises(InputError, match="no URLLC flow"):
        tune_two_cells({"urllc": {}})
