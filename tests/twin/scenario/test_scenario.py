import re

import numpy as np
import pytest
from tests.support.twin import make_plan

from airtakt.core.errors import InputError
from airtakt_twin.scenario import PRESETS, load_scenario, to_toml
from airtakt_twin.sim.factory import Factory


def test_the_paper_preset_has_table_one():
    paper = load_scenario("paper")
    robots, services = paper.urllc["robot"], paper.services
    assert (paper.cells.count, paper.cells.height_m, paper.cells.power_w, robots.power_w) == (4, 8, 0.5, 0.2)
    assert (paper.carrier.frequency_ghz, paper.carrier.prbs, paper.carrier.slot_s) == (2.6, 106, 0.0005)
    assert (services.urllc.uplink_attempts, services.urllc.downlink_attempts) == (3, 2)
    assert (services.learning.uplink_attempts, paper.mac.rlc_attempts) == (10, 8)
    assert (robots.uplink_delay_bound_s, robots.downlink_delay_bound_s) == (0.006, 0.004)
    assert (len(paper.learner_names), paper.training.min_updates, paper.training.timeout_s) == (50, 15, 10)
    assert Factory(paper, 0).cell_positions_m.tolist() == [[10, 10], [30, 10], [10, 30], [30, 30]]


@pytest.mark.parametrize("preset", PRESETS)
def test_toml_round_trip_preserves_the_scenario(preset, tmp_path):
    scenario, path = load_scenario(preset), tmp_path / "copy.toml"
    path.write_text(to_toml(scenario), "utf-8-sig", newline="\r\n")
    assert (
        load_scenario(path).sample_for_episode(1).model_dump() == scenario.sample_for_episode(1).model_dump()
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("training.min_updates=60", "training.min_updates is 60 but there are 50 learners"),
        ("hall.lenght_m=3", "hall.lenght_m is not a known key; try length_m"),
        ("urllc.robot.perod_s=3", "try period_s"),
        ("urllc.robot.links=[{losses_db=[1],uplink_prb=3}]", "try uplink_prbs"),
        ("urllc.crane.period_s=1", "urllc has no group 'crane'"),
        ("hall.length_m=-1", "hall.length_m is -1"),
        ("hall.length_m=nan", "hall.length_m is nan"),
        ("hall.clutter=dense", "hall.clutter is 'dense'"),
        ("hall.height_m=5", "cells.height_m is 8.0"),
        ("cells.height_m=1", "increase cells.height_m"),
        ("cells.positions_m=[[50,1]]", "cells.positions_m has [50.0, 1.0], outside the hall"),
        ("carrier.bandwidth_mhz=41", "bandwidth_mhz is 41"),
        ("carrier.tdd_pattern=DDDS", "tdd_pattern is 'DDDS'"),
        ("carrier.urllc_slice=0.001", "urllc_slice is 0.001"),
        ("phy.cqi_delay_s=0.5", "cqi_delay_s is 0.5"),
        ("learners.learner.compute_s=[1,2]", "compute_s has 2 entries but count is 50"),
        ("learners.robot={count=1}", "2 devices are named 'robot-00'"),
        ("version=2", "version is 2"),
        ("layout", "not KEY=VALUE"),
        ("cells.count=1000", "cells.count is 1000"),
        ("learners.learner.count=1000000000", "learners.learner.count is 1000000000"),
        ("learners.learner.count=2000", "2,010 devices"),
        ("urllc.robot.count=100 urllc.robot.period_s=0.00025", "increase a group's period_s"),
        (
            "urllc.robot.count=1500 urllc.robot.period_s=1 urllc.robot.track_m=10",
            "decrease a group's track_m",
        ),
        ("learners.learner.count=200 reports.period_s=0.0005", "increase reports.period_s"),
        ("urllc.robot.count=100 training.timeout_s=3600", "decrease training.timeout_s"),
    ],
)
def test_an_impossible_or_oversized_scenario_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_scenario("paper", settings.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "one of halls"),
        (b"[hall]\nlength_m = 1,5", "line 2"),
        ("layout = 1".encode("utf-16"), "save it as UTF-8"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * 2_000_000, "over 1,000,000 bytes"),
        (b"", "add devices under [learners.NAME]"),
    ],
    ids=["absent", "decimal comma", "utf-16", "nested", "large", "empty"],
)
def test_a_bad_file_is_refused_with_its_cause(content, message, tmp_path):
    path = tmp_path / "hall.toml"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=f"hall.toml: .*{re.escape(message)}"):
        load_scenario(path)


def test_letter_case_does_not_matter_in_a_choice():
    scenario = load_scenario("paper", ["hall.clutter=sh", "carrier.tdd_pattern=ddsu", "reports.grade=OAI"])
    assert (scenario.hall.clutter, scenario.carrier.tdd_pattern, scenario.reports.grade) == (
        "SH",
        "DDSU",
        "oai",
    )


def test_random_halls_cover_the_parameter_ranges():
    halls = [load_scenario("halls").sample_for_episode(seed) for seed in range(300)]
    learners = [hall.learners["learner"] for hall in halls]
    assert {hall.cells.count for hall in halls} == {1, 2, 3, 4, 6, 8, 9, 12}
    assert np.percentile([group.count for group in learners], (0, 100)).tolist() == [4, 200]
    assert {hall.hall.clutter for hall in halls} == {"SL", "DL", "SH", "DH"}
    assert {hall.urllc["robot"].availability for hall in halls} == {0.99, 0.999, 0.9999}
    assert {hall.reports.grade for hall in halls} == {"full", "ocudu", "oai"}
    assert 0.3 < np.mean([not hall.carrier.tdd_pattern for hall in halls]) < 0.7
    for setting in ("compute_spread", "compute_jitter", "straggler_probability", "absent_probability"):
        assert 0.2 < np.mean([getattr(group, setting) > 0 for group in learners]) < 0.8


def test_overrides_apply_to_every_random_hall():
    scenario = load_scenario("halls", ["cells.count=5", "training.min_updates=40", "hall.clutter=SL"])
    for hall in map(scenario.sample_for_episode, range(20)):
        assert (hall.cells.count, hall.training.min_updates, hall.hall.clutter) == (5, 40, "SL")


@pytest.mark.parametrize(
    "settings",
    [
        "carrier.bandwidth_mhz=5 carrier.urllc_slice=0.3",
        "carrier.bandwidth_mhz=100 carrier.subcarrier_spacing_khz=60 carrier.frequency_ghz=7",
        "carrier.subcarrier_spacing_khz=15 urllc.robot.period_s=0.00025 reports.period_s=0.0005",
        "urllc.robot.count=0 cells.count=1",
        "urllc.robot.uplink_bytes=0 urllc.robot.speed_m_per_s=0 learners.learner.track_m=0",
        "mac.grants_per_slot=1 mac.harq_round_trip_slots=64 phy.data_symbols=4 phy.pilots_per_prb=36",
        "mac.grants_per_slot=64 learners.learner.extra_loss_db=200 urllc.robot.extra_loss_db=-60",
        "cells.positions_m=[[0,0],[0,0]] hall.clutter=SL cells.height_m=1.5 "
        "urllc.robot={count=1,positions_m=[[0,0]]}",
    ],
)
def test_extreme_settings_give_valid_telemetry(settings):
    factory = Factory(load_scenario("paper", settings.split()), 0)
    batch, outcome = factory.run_round(make_plan(factory, timeout_s=0.5))
    assert outcome.delay_s == pytest.approx(0.5)
    assert batch.radio.blocks.sum() > 0
    assert (batch.cells.used_prbs <= batch.cells.total_prbs * 1.00001).all()
    assert not (batch.packets.delay_s <= 0).any()
