"""Calibration recovers the settings of a simulated factory from its recording alone."""

from dataclasses import replace

import numpy as np
import pytest
from benchmarks.calibration import evaluate_median_delays_s, write_recording

from airtakt.core.errors import InputError
from airtakt.core.telemetry import CellLoad, Radio
from airtakt.workflows.calibrate import read_calibration_data
from airtakt_twin.calibration import calibrate_scenario
from airtakt_twin.scenario import Scenario, load_scenario
from airtakt_twin.sim.factory import Factory
from airtakt_twin.sim.workers import ignore_progress

TESTBED = load_scenario("testbed", ["layout=1", "training.model_bytes=1e6"])
WEAK_LINK_SITE = TESTBED.apply_overrides({"layout": 21})
"""Its last learner cannot finish a round."""


@pytest.fixture
def record_site(tmp_path):
    def record_and_read(site, rounds=20, **options):
        return read_calibration_data(
            write_recording(site, tmp_path / "site.arrows", rounds, **options), ignore_progress
        )[0]

    return record_and_read


def index_assumptions(result):
    return {each.setting: each for each in result.assumptions}


def drop_directional_times(batch):
    unknown = np.full(len(batch.transfers), np.nan)
    return replace(batch, transfers=replace(batch.transfers, download_s=unknown, upload_s=unknown))


def test_the_workload_and_the_carrier_are_recovered(record_site):
    learner = {"compute_s": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6], "compute_spread": 0, "bit_widths": [8]}
    site = TESTBED.apply_overrides(
        {
            "carrier": {"bandwidth_mhz": 60, "tdd_pattern": "DDSUU"},
            "learners.learner": learner | {"straggler_probability": 0.1, "absent_probability": 0.2},
            "urllc.robot": {"uplink_bytes": 120, "downlink_bytes": 0, "availability": 0.999},
            "training.aggregation_s": 0.25,
            "reports.drop_probability": 0.2,
        }
    )
    result = calibrate_scenario(record_site(site, 60, policy="random"))
    twin = result.scenario
    assert result.fit == "good"
    assert (twin.carrier.bandwidth_mhz, twin.carrier.tdd_pattern) == (60, "DDSUU")
    assert twin.training == site.training
    assert Factory(twin, 0).inventory == Factory(site, 0).inventory
    [learners], [robots] = twin.learners.values(), twin.urllc.values()
    assert learners.compute_s == pytest.approx(learner["compute_s"], rel=0.06)
    assert learners.compute_jitter == pytest.approx(0.1, abs=0.02)
    assert learners.straggler_probability == pytest.approx(0.1, abs=0.05)
    assert learners.straggler_factor == pytest.approx(5, rel=0.1)
    assert learners.absent_probability == pytest.approx(0.2, abs=0.05)
    assert learners.bit_widths == (8,)
    assert (robots.uplink_bytes, robots.downlink_bytes) == (120, 0)
    assert (twin.reports.interval_s, twin.reports.unmeasured) == (1, site.reports.unmeasured)
    assert twin.reports.drop_probability == pytest.approx(0.2, abs=0.08)


def test_carrier_is_estimated_without_load_reports(record_site):
    site = TESTBED.apply_overrides(
        {"reports.grade": "oai", "carrier": {"bandwidth_mhz": 20, "tdd_pattern": "DDDSU"}}
    )
    result = calibrate_scenario(record_site(site, policy="random"))
    carrier = result.scenario.carrier
    offered_prbs = [
        carrier.prbs * carrier.tdd_pattern.count(direction) / len(carrier.tdd_pattern) for direction in "DU"
    ]
    assert offered_prbs == pytest.approx([51 * 3 / 5, 51 / 5], rel=0.2)
    assert "estimated" in index_assumptions(result)["carrier.tdd_pattern"].reason


def test_cells_and_their_interference_are_recovered(record_site):
    site = Scenario.from_settings(
        {
            "layout": 21,
            "cells": {"count": 3},
            "hall": {"length_m": 75, "width_m": 25},
            "learners": {"learner": {"count": 18}},
            "training": {"min_updates": 6, "model_bytes": 1e6},
            "reports": {"grade": "ocudu"},
        }
    )
    twin = calibrate_scenario(record_site(site, 50)).scenario
    true, fitted = Factory(site, 0).channel, Factory(twin, 0).channel
    assert fitted.serving.tolist() == true.serving.tolist()

    def compute_isolation_db(channel):
        serving = channel.mean_gain_lin[np.arange(18), channel.serving]
        return 10 * np.log10(serving / (channel.mean_gain_lin.sum(axis=1) - serving))

    assert np.corrcoef(compute_isolation_db(true), compute_isolation_db(fitted))[0, 1] > 0.8
    policies = ["random", "random:9"]
    assert evaluate_median_delays_s(twin, policies) == pytest.approx(
        evaluate_median_delays_s(site, policies), rel=0.15
    )


def test_links_are_fitted_from_round_trip_times_alone(record_site):
    def drop_ran_reports(batch):
        return replace(drop_directional_times(batch), radio=Radio(), cells=CellLoad())

    result = calibrate_scenario(
        record_site(WEAK_LINK_SITE, 30, policy="random", alter=drop_ran_reports), TESTBED
    )
    assert result.fit == "good"
    assert "cells.count" in index_assumptions(result)
    *finishing, timed_out = (learner.total_s for learner in result.devices[2:])
    for total_s in finishing:
        assert total_s.twin == pytest.approx(total_s.recorded, rel=0.35)
    assert np.isnan(timed_out.recorded)
    assert not timed_out.twin < WEAK_LINK_SITE.training.timeout_s


def test_non_network_delay_is_not_attributed_to_links(record_site):
    """Nodes that poll: every round trip takes 2 s longer than its transfers and its training."""

    def add_polling_delay(batch):
        batch = drop_directional_times(batch)
        return replace(batch, transfers=replace(batch.transfers, total_s=batch.transfers.total_s + 2))

    result = calibrate_scenario(
        record_site(TESTBED.apply_overrides({"training.aggregation_s": 2}), alter=add_polling_delay)
    )
    assert result.scenario.training.aggregation_s == pytest.approx(2, abs=0.15)
    assert "fixed wait" in index_assumptions(result)["training.aggregation_s"].reason


def test_fixed_setting_is_kept_even_if_the_fit_is_poor(record_site):
    result = calibrate_scenario(
        record_site(TESTBED, policy="random"),
        fixed_settings={"carrier.bandwidth_mhz": 5, "training.min_updates": 2},
    )
    assert (result.scenario.carrier.bandwidth_mhz, result.scenario.training.min_updates) == (5, 2)
    assert result.fit == "poor"
    assert result.rounds.median_error > 0.2
    assert "the cells report" in index_assumptions(result)["carrier"].reason


@pytest.mark.parametrize(
    ("base", "held", "message"),
    [
        ("halls", {}, "draws a new hall"),
        ("paper", {"cells.count": 3}, "come from the recording"),
        ("paper", {"carrier.width": 3}, "is not a known key"),
    ],
)
def test_invalid_settings_are_rejected(record_site, base, held, message):
    with pytest.raises(InputError, match=message):
        calibrate_scenario(record_site(TESTBED, 1), load_scenario(base), held)
