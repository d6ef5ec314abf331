"""Plans under learner failures and stale radio reports."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import binom
from tests.support.sites import ScriptedSite

from airtakt.core.rounds import RoundOutcome
from airtakt.core.state.over_selection import FailureEstimator
from airtakt.core.telemetry import Radio, Telemetry, Transfers
from airtakt.policy.catalog import load_policy
from airtakt.policy.controller import Controller
from airtakt.policy.rules import Rules


@pytest.mark.parametrize(("rate", "min_updates"), [(0.02, 15), (0.08, 15), (0.04, 50), (0.08, 4)])
def test_over_selection_is_the_binomial_quantile_of_a_known_rate(rate, min_updates):
    estimator = FailureEstimator()
    for _ in range(50):
        estimator.add_round(100, round(100 * rate), is_upper_bound=False)
    expected = next(extra for extra in range(50) if binom.sf(extra, min_updates + extra, rate) <= 0.03)
    assert estimator.compute_extra_count(min_updates) == expected


@pytest.mark.parametrize(("failure_rate", "max_lost", "max_mean_count"), [(0, 0, 15), (0.02, 15, 17.5)])
def test_failures_lose_few_rounds_and_the_floor_holds(failure_rate, max_lost, max_mean_count):
    """Learners deliver in the order of their SINR, so over-selected ones overtake the slowest."""
    scripted, rng = ScriptedSite(np.linspace(20, 0, 50)), np.random.default_rng(0)
    controller = Controller(scripted.site, load_policy("balanced"))
    results = [
        scripted.run_round(
            controller, 15, unresponsive=[name for name in scripted.names if rng.random() < failure_rate]
        )
        for _ in range(200)
    ]
    assert sum(outcome.timed_out for _, outcome in results) <= max_lost  # 52 are expected without any.
    assert np.mean([len(plan.devices) for plan, _ in results]) <= max_mean_count
    counted = Counter(name for _, outcome in results if not outcome.timed_out for name in outcome.counted)
    assert min(counted[name] for name in scripted.names) >= 15


@pytest.mark.parametrize(("slow_part", "expected_count"), [("compute_s", 7), ("upload_s", 5)])
def test_stragglers_cause_over_selection_but_slow_links_do_not(slow_part, expected_count):
    scripted = ScriptedSite(np.linspace(20, 0, 10))
    controller = Controller(scripted.site, load_policy("balanced"), Rules(floor_share=0))
    for scripted.rounds in range(6):
        controller.commit(request := scripted.make_request(5), plan := controller.decide(request).plan)
        times_s = {"download_s": [0.2] * 5, "compute_s": [0.2] * 5, "upload_s": [0.2] * 5}
        times_s[slow_part][4] = 3.0
        transfers = Transfers(device=range(5), end_s=[scripted.rounds] * 5, **times_s)
        scripted.site.ingest(
            Telemetry(
                source="job",
                epoch=0,
                sequence=plan.round,
                complete_until_s=plan.round,
                names=plan.devices[:5],
                transfers=transfers,
            )
        )
        controller.finish(
            plan, RoundOutcome(run="test", round=plan.round, delay_s=3.4, counted=plan.devices[:5])
        )
    assert len(plan.devices) == expected_count


@pytest.mark.parametrize("policy", ["sac", "balanced"])
def test_learners_whose_radio_reports_stopped_are_not_preferred(policy):
    scripted = ScriptedSite(np.linspace(20, 0, 8))
    radio = Radio(
        device=range(5),
        direction=[1] * 5,
        end_s=[600] * 5,
        interval_s=[1] * 5,
        cell=[0] * 5,
        reference_sinr_db=scripted.sinr_db[3:],
    )
    scripted.site.ingest(
        Telemetry(
            source="hall", epoch=0, sequence=9, complete_until_s=600, names=scripted.names[3:], radio=radio
        )
    )
    controller = Controller(scripted.site, load_policy(policy), Rules(floor_share=0))
    plan = controller.decide(scripted.make_request(3)).plan
    assert not set(plan.devices) & set(scripted.names[:3])
