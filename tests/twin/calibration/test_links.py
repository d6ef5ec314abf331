"""A scenario's measured links, against their link budget."""

import numpy as np
import pytest

from airtakt.core.errors import InputError
from airtakt.core.telemetry import Direction
from airtakt.policy.baselines import Balanced
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.episode import Episode
from airtakt_twin.sim.factory import Factory


def make_two_cell_scenario(*links):
    learners = {"count": len(links), "links": links}
    return Scenario.from_settings(
        {"cells": {"count": 2}, "learners": {"l": learners}, "training": {"min_updates": 1}}
    )


@pytest.mark.parametrize("seed", [0, 1])
def test_lowest_loss_determines_serving_cell_and_rsrp(seed):
    radio = (
        Factory(make_two_cell_scenario({"losses_db": [70, 76]}, {"losses_db": [95, 80]}), seed)
        .run_idle(20)
        .radio
    )
    element_dbm = 10 * np.log10(500 / (106 * 12))
    for device, cell, loss_db in ((0, 0, 70), (1, 1, 80)):
        downlink = radio.take((radio.device == device) & (radio.direction == Direction.DOWNLINK))
        assert set(downlink.cell) == {cell}
        assert downlink.rsrp_dbm.mean() == pytest.approx(element_dbm - loss_db, abs=0.2)


def test_uplink_loss_and_prb_limit_are_applied():
    def measure_upload(**settings):
        site = make_two_cell_scenario({"losses_db": [70, 120]} | settings).apply_overrides(
            {"learners.l.speed_m_per_s": 0}
        )
        episode = Episode(Factory(site, 0), Balanced())
        batch, _ = episode.factory.run_round(episode.controller.decide(episode.request).plan)
        uplink = batch.radio.take(batch.radio.direction == Direction.UPLINK)
        return np.nanmean(uplink.sinr_db), uplink.prbs.max()

    sinr_db, prbs = measure_upload(uplink_prbs=10)
    assert prbs == pytest.approx(10, rel=0.01)
    assert measure_upload(uplink_prbs=10, uplink_loss_db=10)[0] == pytest.approx(sinr_db - 10, abs=0.5)


def test_a_link_needs_a_loss_for_every_cell():
    with pytest.raises(InputError, match="1 losses_db but there are 2 cells"):
        make_two_cell_scenario({"losses_db": [70]})
