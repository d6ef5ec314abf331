from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tests.support.sites import ScriptedSite

from airtakt.core.features.airtime import estimate_airtime
from airtakt.core.features.situation import Situation
from airtakt.core.rounds import RoundOutcome
from airtakt.core.selection import estimate_uncontended_airtime_s
from airtakt.core.telemetry import Telemetry, Transfers
from airtakt.policy.baselines import Balanced
from airtakt.policy.controller import Controller


def simulate_processor_sharing(uncontended_s, cell):
    """Return completion times under processor sharing, in closed form."""
    return (np.minimum.outer(uncontended_s, uncontended_s) * np.equal.outer(cell, cell)).sum(axis=1)


@given(st.lists(st.tuples(st.floats(0.01, 10), st.integers(0, 3)), min_size=1, max_size=12))
def test_airtimes_are_recovered_from_transfers_that_shared_a_cell(learners):
    uncontended_s, cell = map(np.array, zip(*learners, strict=True))
    assert estimate_uncontended_airtime_s(
        simulate_processor_sharing(uncontended_s, cell), cell
    ) == pytest.approx(uncontended_s)


def test_unfinished_transfer_has_nan_airtime_and_counts_as_contention():
    actual_s = estimate_uncontended_airtime_s(np.array([np.nan, 3.0, 5.0, 2.0]), np.array([0, 0, 0, 1]))
    assert actual_s == pytest.approx([np.nan, 1, 2, 2], nan_ok=True)


def make_situation_after_round(total_s, compute_s, bits=(32, 32, 32)):
    """Return the situation of four learners with identical reports, after a round with three of them."""
    scripted = ScriptedSite(np.full(4, 10.0))
    plan = Controller(scripted.site, Balanced()).decide(scripted.make_request(3)).plan
    plan = replace(plan, devices=scripted.names[:3], download_bits=bits, upload_bits=bits)
    scripted.site.begin_round(scripted.make_request(3), plan)
    transfers = Transfers(device=np.arange(3), end_s=total_s, total_s=total_s, compute_s=compute_s)
    scripted.site.ingest(
        Telemetry(
            source="app", epoch=0, sequence=1, complete_until_s=9, names=scripted.names, transfers=transfers
        )
    )
    scripted.site.end_round(plan, RoundOutcome(run="test", round=0, delay_s=9, counted=plan.devices))
    return Situation(scripted.site, scripted.make_request(3))


def test_transfer_times_distinguish_learners_with_identical_reports():
    """Learner 0 has half the rate of learner 1. Learner 2 has the same rate, but transfers at 8 bits."""
    compute_s = np.array([0, 5, 1])
    total_s = simulate_processor_sharing(np.array([2, 1, 0.25]), np.zeros(3)) + compute_s
    airtime_s, residual, _ = estimate_airtime(
        make_situation_after_round(total_s, compute_s, bits=(32, 32, 8))
    )
    assert residual[:3] - residual[1] == pytest.approx([np.log(2), 0, 0], abs=1e-6)
    assert airtime_s[0] > airtime_s[3] > airtime_s[1] == pytest.approx(airtime_s[2])


@pytest.mark.parametrize("compute_s", [[np.nan, 2, 2], [3, 2, 2], [9, 2, 2], [np.nan] * 3])
def test_missing_or_invalid_compute_time_does_not_bias_airtime(compute_s):
    situation = make_situation_after_round(np.full(3, 3.0), np.array(compute_s))
    assert estimate_airtime(situation).airtime_s == pytest.approx(situation.airtime_s)


def test_earlier_measurement_does_not_cancel_timeout_backoff():
    situation = make_situation_after_round(np.full(3, 3.0), np.ones(3))
    situation.job.learners["timeouts"][0] = 6
    assert estimate_airtime(situation).airtime_s == pytest.approx(situation.airtime_s)
