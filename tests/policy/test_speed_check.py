"""The controller uses the fallback in a job where the set network's rounds are longer."""

import numpy as np
import pytest
from tests.support.sites import ScriptedSite

from airtakt.daemon.metrics.round_counters import RoundCounters
from airtakt.policy.catalog import load_policy, split_spec
from airtakt.policy.controller import Controller


class ScriptedJob:
    def __init__(self, spec="sac", noise=0.03):
        name, rules = split_spec(spec)
        self.scripted = ScriptedSite(np.linspace(20, 0, 9), np.arange(9) % 2)
        self.controller = Controller(self.scripted.site, load_policy(name), rules)
        self._noise, self._rng = noise, np.random.default_rng(0)

    def run_rounds(self, round_count, network_s):
        """Return the plans of rounds that take about `network_s`, or 1 s if `balanced` plans them."""

        def draw_duration_s(plan):
            return (1 if plan.policy == "balanced" else network_s) * self._rng.lognormal(0, self._noise)

        return [
            self.scripted.run_round(self.controller, 3, round_duration_s=draw_duration_s)[0]
            for _ in range(round_count)
        ]


def compute_network_share(plans):
    return np.mean([plan.policy != "balanced" for plan in plans])


@pytest.mark.parametrize(("network_s", "noise"), [(1.37, 0.03), (1.12, 0.03), (1.5, 0.25)])
def test_a_slower_network_is_replaced(network_s, noise):
    plans = ScriptedJob(noise=noise).run_rounds(100, network_s)
    assert compute_network_share(plans[40:]) < 0.1
    assert "model_slower" in {plan.fallback for plan in plans}


def test_a_faster_network_gives_up_only_comparison_rounds():
    plans = ScriptedJob().run_rounds(100, 0.8)
    assert [plan.round for plan in plans if plan.policy == "balanced"] == [7, 31, 55, 79]
    assert not any(plan.fallback for plan in plans)
    assert plans[7].reasons[0] == "balanced answered because this round compares its speed with that of sac"


def test_the_network_returns_when_it_is_faster_again():
    job = ScriptedJob()
    job.run_rounds(30, 1.37)
    assert compute_network_share(job.run_rounds(100, 0.8)[50:]) > 0.9


def test_the_switch_is_explained_counted_and_restored():
    job = ScriptedJob(noise=0)
    job.run_rounds(12, 1.37)
    restored = ScriptedJob()
    restored.controller.restore(job.controller.export_state())
    decision, counters = restored.controller.decide(job.scripted.make_request(3)), RoundCounters("hall")
    counters.add_plan(decision)
    assert decision.fallback_cause == "the rounds of sac have been 37% longer in this job"
    assert counters.fallbacks["model_slower"] == 1


@pytest.mark.parametrize("spec", ["sac+unchecked", "sac:4", "cell-search", "random"])
def test_other_policies_are_not_replaced(spec):
    assert compute_network_share(ScriptedJob(spec).run_rounds(12, 2.0)) == 1
