"""Calibration of a vendor's gNB, of missed packets, of background traffic and of roaming devices."""

from dataclasses import replace

import numpy as np
import pytest
from tests.support.twin import make_paper_factory, make_plan

from airtakt.core.telemetry import Direction
from airtakt_twin.calibration import CalibrationData, calibrate_scenario, fit, links
from airtakt_twin.calibration.flow_counters import IDLE, LEARNING, MISSED, OBSERVED_S, PACKETS
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.factory import Factory

SITE = {
    "hall": {"length_m": 40, "width_m": 20},
    "cells": {"count": 2},
    "urllc": {"robot": {"count": 1}},
    "learners": {"learner": {"positions_m": [[10, 10], [30, 10]]}},
    "training": {"min_updates": 2, "model_bytes": 1e6},
}


def record_site(factory, round_count, inventory=None, alter=lambda batch: batch):
    data = CalibrationData()
    data.update_inventory(inventory or factory.inventory)
    data.add_telemetry(alter(factory.run_idle(2)))
    for _ in range(round_count):
        data.add_plan(factory.request(), plan := make_plan(factory))
        batch, outcome = factory.run_round(plan)
        data.add_telemetry(alter(batch))
        data.add_outcome(outcome)
    return data


def make_factory(**sections):
    return Factory(Scenario.from_settings(SITE | sections), 0)


@pytest.fixture
def few_replays(monkeypatch):
    monkeypatch.setattr(fit, "RADIO_GAINS", (1.0,))
    monkeypatch.setattr(fit, "TIME_GAINS", ())


def test_misses_are_counted_with_and_without_learning():
    def lose_every_tenth_packet_after_two_seconds(batch):
        packets = batch.packets
        is_lost = (packets.sequence % 10 == 0) & (packets.sent_s > 2)
        return replace(batch, packets=replace(packets, delay_s=np.where(is_lost, np.nan, 0.001)))

    factory = make_paper_factory()
    totals = (
        record_site(factory, 2, alter=lose_every_tenth_packet_after_two_seconds).build_window().flow_totals
    )
    idle, learning = totals[[IDLE, LEARNING], :, Direction.UPLINK, 0]
    assert (idle[MISSED], idle[OBSERVED_S]) == pytest.approx((0, 2), abs=0.05)
    assert learning[MISSED] / learning[PACKETS] == pytest.approx(0.1, abs=0.005)
    assert learning[OBSERVED_S] == pytest.approx(factory.time_s - 2, abs=0.05)


def test_misses_alone_reveal_a_link_at_the_cell_edge(monkeypatch):
    """The robot is in no radio report, so its link starts as that of the well isolated learners."""

    def drop_robot_reports(batch):
        return replace(batch, radio=batch.radio.take(batch.radio.device > 0))

    factory = make_factory(
        ran={"profile": "amarisoft"},
        urllc={"robot": {"count": 1, "links": [{"losses_db": [70, 71]}]}},
        learners={"learner": {"count": 2, "links": [{"losses_db": [70, 90]}, {"losses_db": [90, 70]}]}},
    )
    data = record_site(factory, 10, alter=drop_robot_reports)

    def compute_miss_ratio():
        flow = calibrate_scenario(data, fixed_settings={"ran.profile": "amarisoft"}).flows[Direction.DOWNLINK]
        return flow.miss_rate[LEARNING].twin / flow.miss_rate[LEARNING].recorded

    fitted_error = abs(np.log(compute_miss_ratio()))
    monkeypatch.setattr(links, "MAX_MISS_WEIGHT", 0)
    assert fitted_error < 0.8 * abs(np.log(compute_miss_ratio()))


@pytest.mark.usefixtures("few_replays")
def test_prb_ranges_follow_the_cell_ids():
    ranges = {"prb_ranges": [[0, 40], [40, 106]]}
    factory = make_factory(ran={"profile": "ocudu", "uplink": ranges, "downlink": ranges})
    reversed_ranges = {"prb_ranges": ranges["prb_ranges"][::-1]}
    base = factory.scenario.apply_overrides(
        {"ran": {"cell_ids": [1, 0], "uplink": reversed_ranges, "downlink": reversed_ranges}}
    )
    ran = calibrate_scenario(record_site(factory, 2), base).scenario.ran
    assert (ran.profile, ran.cell_ids) == ("ocudu", (0, 1))
    assert ran.downlink.prb_ranges == ((0, 40), (40, 106))


@pytest.mark.usefixtures("few_replays")
def test_an_unbound_label_becomes_background_traffic():
    camera = {"positions_m": [[31, 10]], "period_s": 0.01, "uplink_bytes": 5000, "downlink_bytes": 0}
    factory = make_factory(urllc=SITE["urllc"] | {"camera": camera})
    inventory = [device for device in factory.inventory if device.name != "camera-00"]
    [group] = calibrate_scenario(record_site(factory, 2, inventory)).scenario.background.values()
    assert (group.uplink_bps, group.downlink_bps) == pytest.approx((4e6, 0), rel=0.05)
    assert np.argmin(group.links[0].losses_db) == 1


@pytest.mark.usefixtures("few_replays")
def test_a_roaming_device_is_fitted_and_named():
    factory = make_factory(urllc={"robot": {"count": 1, "route_m": [[2, 10], [38, 10]], "speed_m_per_s": 15}})
    result = calibrate_scenario(record_site(factory, 6), factory.scenario)
    assert factory.handover_count
    assert [each.devices for each in result.assumptions if "roams" in each.reason] == [("robot-00",)]
