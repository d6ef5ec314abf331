"""Handover against closed forms, in a hall with line of sight everywhere and no shadowing."""

import math

import numpy as np
import pytest
from scipy.optimize import brentq
from tests.support.twin import make_plan

from airtakt.core.state.site import Site
from airtakt_twin.scenario import Scenario, load_scenario
from airtakt_twin.scenario.scenario import merge_settings
from airtakt_twin.sim.factory import Factory

CELL_X_M = (10, 50)
LAP_S = 20
ROUTE = {"route_m": [[10, 10], [50, 10]], "speed_m_per_s": 4}


def make_corridor_factory(mobility=ROUTE, seed=0, **sections):
    settings = {
        "hall": {"length_m": 60, "width_m": 20, "clutter_density": 0, "shadowing": False},
        "cells": {"positions_m": [[x_m, 10] for x_m in CELL_X_M]},
        "services": {"urllc": {"max_rank": 1, "target_bler": 0.001}},
        "urllc": {"vehicle": {"count": 1, "period_s": 0.002, "survival_time_s": 0.01} | mobility},
        "learners": {"learner": {"positions_m": [[5, 5]]}},
        "training": {"min_updates": 1},
        "reports": {"period_s": 0.01},
    }
    return Factory(Scenario.from_settings(merge_settings(settings, sections)), seed)


def compute_margin_db(x_m):
    """Return the second cell's gain over the first, from the line-of-sight exponent of TR 38.901."""
    return 21.5 * math.log10(math.hypot(x_m - CELL_X_M[0], 6.5) / math.hypot(x_m - CELL_X_M[1], 6.5))


@pytest.mark.parametrize(("hysteresis_db", "trigger_s"), [(0, 0), (3, 0.16), (6, 0.64)])
def test_handover_position_follows_hysteresis_and_time_to_trigger(hysteresis_db, trigger_s):
    factory = make_corridor_factory(handover={"hysteresis_db": hysteresis_db, "time_to_trigger_s": trigger_s})
    radio = factory.run_idle(LAP_S).radio
    rows = radio.take((radio.device == 0) & (radio.direction == 1))
    handover_s = rows.end_s[np.flatnonzero(np.diff(rows.cell))]
    entering_x_m = brentq(lambda x_m: compute_margin_db(x_m) - hysteresis_db, 20, 45)
    expected_s = (entering_x_m - CELL_X_M[0]) / 4 + trigger_s
    assert handover_s == pytest.approx([expected_s, expected_s + LAP_S / 2], abs=0.021)
    assert factory.handover_count == 2
    assert (rows.neighbour_cell == 1 - rows.cell).all()
    # The vehicle starts 6.5 m below the first cell, and is halfway between the cells after 5 s.
    assert rows.rsrp_dbm[:10].mean() - rows.rsrp_dbm[495:505].mean() == pytest.approx(
        21.5 * math.log10(math.hypot(20, 6.5) / 6.5), abs=0.7
    )


@pytest.mark.parametrize("interruption_s", [0, 0.03, 0.2])
def test_downtime_is_the_interruption_minus_delay_bound_and_survival_time(interruption_s):
    factory, site = make_corridor_factory(handover={"interruption_s": interruption_s}), Site()
    site.update_inventory(factory.inventory)
    site.ingest(factory.run_idle(LAP_S))
    # The outage lasts from the first missed deadline until a packet arrives after the interruption.
    expected_s = [max(interruption_s - bound_s - 0.01, 0) for bound_s in (0.006, 0.004)]
    downtime_s = site.availability.flows["downtime_s"][:2]
    assert downtime_s / 2 == pytest.approx(expected_s, abs=0.004)


def test_a_short_track_across_a_cell_edge_hands_over_unless_disabled():
    track = {"positions_m": [[30, 10]], "track_m": 10, "speed_m_per_s": 2}
    counts = []
    for handover in ({"hysteresis_db": 0.5}, {"hysteresis_db": 6}, {"hysteresis_db": 0.5, "enabled": False}):
        factory = make_corridor_factory(track, handover=handover)
        factory.run_idle(10)
        initial_count = factory.handover_count
        factory.run_idle(20)
        counts.append(factory.handover_count - initial_count)
    assert compute_margin_db(35) < 6
    assert counts == [4, 0, 0]


def test_the_default_tracks_hand_over_only_if_min_track_m_includes_them():
    overrides = ["handover.hysteresis_db=0.5", "handover.time_to_trigger_s=0.04", "urllc.robot.count=30"]
    default, included = (
        Factory(load_scenario("paper", [*overrides, *extra]), 0) for extra in ([], ["handover.min_track_m=2"])
    )
    for factory in (default, included):
        factory.run_idle(2)
    assert default.handover_count == 0 < included.handover_count


@pytest.mark.parametrize("profile", ["generic", "ocudu", "oai", "amarisoft"])
def test_transfers_survive_handovers_and_queues_stay_consistent(profile):
    overrides = ["learners.learner.random_waypoints=true", "learners.learner.speed_m_per_s=20"]
    overrides += ["handover.time_to_trigger_s=0.02", "training.model_bytes=1000001", f"ran.profile={profile}"]
    factory = Factory(load_scenario("paper", overrides), 0)
    plan = make_plan(factory, timeout_s=30)
    counterfactual = factory.simulate_counterfactual(plan)
    telemetry, outcome = factory.run_round(plan)
    assert outcome == counterfactual
    assert not outcome.timed_out
    assert factory.handover_count > 20
    received_bytes = sum(
        np.bincount(2 * radio.device + radio.direction, radio.throughput_bps * radio.interval_s / 8, 120)
        for radio in (telemetry.radio, factory.run_idle(1).radio)
    )
    assert received_bytes[20:] == pytest.approx([1_000_001] * 30 + [0] * 70, rel=1e-6)
    assert (telemetry.cells.used_prbs <= telemetry.cells.total_prbs + 1e-3).all()
    world = factory.world
    assert sorted(world.members) == list(range(120))
    for queue in world.queues:
        assert (
            world.bearers.queue[world.members[queue.first_member : queue.end_member]] == queue.index
        ).all()
    assert (world.queues.end_member - world.queues.first_member).sum() == 120


def test_results_do_not_depend_on_how_time_is_divided_into_calls():
    whole, divided = make_corridor_factory(), make_corridor_factory()
    whole.run_idle(14)
    for _ in range(20):
        divided.run_idle(0.7)
    assert (whole.world.bearers == divided.world.bearers).all()
