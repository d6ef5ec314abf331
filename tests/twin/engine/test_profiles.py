"""RAN profiles in the slot loop, against closed forms and the gNBs' documented behaviour."""

import numpy as np
import pytest
from tests.support.twin import make_flat_cell_factory, make_plan

from airtakt.core.errors import InputError
from airtakt_twin.engine.state import DOWNLINK, UPLINK
from airtakt_twin.scenario import Scenario, load_scenario, to_toml
from airtakt_twin.scenario.link_adaptation import resolve_link_adaptation
from airtakt_twin.sim.factory import Factory

ENDLESS_DOWNLOAD = {"min_updates": 1, "model_bytes": 1e9}
HALVES = [[0, 53], [53, 106]]


def get_download_reports(factory, **plan_fields):
    radio = factory.run_round(make_plan(factory, **plan_fields))[0].radio
    return radio.take((radio.direction == DOWNLINK) & (radio.device == 0) & (radio.blocks > 0))


def make_two_cell_factory(profile, **link):
    """Each learner is almost as close to the other cell as to its own."""
    links = [{"losses_db": [70, 71]}, {"losses_db": [71, 70]}]
    settings = {
        "cells": {"count": 2},
        "learners": {"learner": {"count": 2, "links": links}},
        "training": ENDLESS_DOWNLOAD | {"min_updates": 2},
        "ran": {"profile": profile, "uplink": link, "downlink": link},
    }
    return Factory(Scenario.from_settings(settings), 0)


@pytest.mark.parametrize("profile", ["generic", "ocudu", "oai", "amarisoft"])
def test_disjoint_prb_ranges_remove_the_interference(profile):
    shared = get_download_reports(make_two_cell_factory(profile), timeout_s=1)
    split = get_download_reports(make_two_cell_factory(profile, prb_ranges=HALVES), timeout_s=1)
    assert shared.prbs[-1] == pytest.approx(106, abs=1)
    assert split.prbs[-1] == pytest.approx(53, abs=1)
    assert shared.sinr_db.mean() < 10 < 40 < split.sinr_db.mean()
    # Only OCUDU's CSI-RS spans the carrier, where the other cell still transmits.
    assert (split.cqi[-1] < 12) == (profile == "ocudu")


def test_mcs_limits_bound_the_rate():
    capped = make_flat_cell_factory(70, training=ENDLESS_DOWNLOAD, ran={"downlink": {"max_mcs": 9}})
    assert get_download_reports(capped, timeout_s=1).mcs == pytest.approx(9)
    floored = make_flat_cell_factory(0, training=ENDLESS_DOWNLOAD, ran={"downlink": {"min_mcs": 9}})
    assert get_download_reports(floored, timeout_s=1).mcs[1:] == pytest.approx(9)


def test_ocudu_holds_its_bler_target_within_the_offset_limit():
    factory = make_flat_cell_factory(12, training=ENDLESS_DOWNLOAD, ran={"profile": "ocudu"})
    radio = get_download_reports(factory).take(slice(10, None))
    assert radio.block_errors.sum() / radio.blocks.sum() == pytest.approx(0.01, abs=0.003)

    limited = {"profile": "ocudu", "downlink": {"outer_loop_limit_db": 0.1}}
    factory = make_flat_cell_factory(12, training=ENDLESS_DOWNLOAD, ran=limited)
    get_download_reports(factory)
    assert np.abs(factory.world.bearers.offset_db).max() <= 0.1


def test_oai_raises_the_uplink_mcs_by_one_per_window():
    factory = make_flat_cell_factory(
        70, training={"min_updates": 1, "model_bytes": 2e7}, ran={"profile": "oai"}
    )
    radio = factory.run_round(make_plan(factory))[0].radio
    mcs = radio.mcs[(radio.direction == UPLINK) & (radio.blocks > 0)]
    assert mcs[0] < 2
    assert np.diff(mcs[1:10]) == pytest.approx(2, abs=0.01)  # Two windows of 0.1 s per report.


def test_the_power_offset_moves_the_uplink_sinr():
    def measure_sinr_db(offset_db):
        ran = {"uplink": {"power_offset_db": offset_db}}
        factory = make_flat_cell_factory(70, urllc={"robot": {"count": 1}}, ran=ran)
        radio = factory.run_idle(1).radio
        return np.nanmean(radio.sinr_db[radio.direction == UPLINK])

    assert measure_sinr_db(-6) - measure_sinr_db(0) == pytest.approx(-6, abs=0.01)


@pytest.mark.parametrize("profile", ["ocudu", "oai", "amarisoft"])
@pytest.mark.parametrize("preset", ["strict", "halls"])
def test_a_vendor_has_one_link_adaptation_for_all_devices(preset, profile, tmp_path):
    scenario = load_scenario(preset, [f"ran.profile={profile}"])
    (path := tmp_path / "saved.toml").write_text(to_toml(scenario))
    site = load_scenario(path).sample_for_episode(3)
    for direction in (UPLINK, DOWNLINK):
        urllc, learning = (resolve_link_adaptation(site, direction, urllc=flag) for flag in (True, False))
        assert urllc == learning


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("ran.profile=ocudu ran.uplink.urllc_max_mcs=6", "OCUDU has no setting for uplink.urllc_max_mcs"),
        ("ran.profile=ocudu services.urllc.mcs_table=3", "OCUDU has no setting for services.urllc"),
        ("ran.profile=ocudu carrier.urllc_slice=0.25", "OCUDU has no setting for carrier.urllc_slice"),
        ("ran.profile=amarisoft ran.downlink.max_mcs=6", "Amarisoft has no setting for downlink.max_mcs"),
        ("ran.profile=oai ran.uplink.mcs_table=3", r"OpenAirInterface has the tables \[1, 2\]"),
        ("ran.profile=oai cells.count=1 ran.uplink.prb_ranges=[[0,50]]", "same PRB ranges"),
        ("ran.downlink.power_offset_db=2", "no setting for downlink.power_offset_db"),
        ("ran.uplink.prb_ranges=[[0,50]]", "1 entries but there are 4 cells"),
        ("cells.count=1 ran.uplink.prb_ranges=[[50,107]]", "from 0 to 106"),
        ("cells.count=1 ran.uplink.urllc_prb_ranges=[[50,60]]", "must start at the same PRB"),
        ("ran.uplink.min_mcs=9 ran.uplink.max_mcs=4", "must not exceed max_mcs"),
    ],
)
def test_invalid_settings_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_scenario("strict", overrides.split())
