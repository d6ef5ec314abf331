"""Several jobs on one site, and plans that are never finished."""

from collections import Counter
from math import ceil

import numpy as np
import pytest
from tests.support.sites import ScriptedSite

from airtakt.core.rounds import RoundOutcome, RoundRequest
from airtakt.core.state.site import MAX_INACTIVE_JOBS, MAX_JOBS, Site
from airtakt.policy.baselines import Balanced
from airtakt.policy.catalog import load_policy
from airtakt.policy.controller import Controller


def simulate_jobs(downtime_s_by_run, duration_s=1500):
    """Run concurrent jobs with rounds of 2 s. Return the round count by run, and the availability."""
    scripted = ScriptedSite(np.zeros(2), required=0.99)
    controller, round_counts, open_rounds = Controller(scripted.site, Balanced()), Counter(), {}
    for now_s in range(duration_s):
        for run in downtime_s_by_run:
            if run not in open_rounds:
                request = RoundRequest(run=run, round=round_counts[run], min_updates=2)
                controller.commit(request, plan := controller.decide(request).plan)
                open_rounds[run] = plan, now_s, now_s + ceil(plan.start_after_s) + 2
        ending = [run for run, (_, _, end_s) in open_rounds.items() if end_s == now_s + 1]
        scripted.advance_time(1, sum(downtime_s_by_run[run] for run in ending))
        for run in ending:
            plan, start_s, end_s = open_rounds.pop(run)
            outcome = RoundOutcome(run=run, round=plan.round, delay_s=end_s - start_s, counted=plan.devices)
            controller.finish(plan, outcome)
            round_counts[run] += 1
    return round_counts, scripted.site.availability.compute_cumulative()[0]


@pytest.mark.parametrize("downtimes_s", [(0.1, 0.1), (0.2, 0.05), (0.1, 0.1, 0.1, 0.2, 0.05)])
def test_jobs_share_the_budget_and_keep_the_requirement(downtimes_s):
    downtime_s_by_run = {f"job-{index}": downtime_s for index, downtime_s in enumerate(downtimes_s)}
    round_counts, availability = simulate_jobs(downtime_s_by_run)
    assert 0.9899 <= availability <= 0.9925
    spent_s = np.array([round_counts[run] * downtime_s for run, downtime_s in downtime_s_by_run.items()])
    assert spent_s.min() >= 0.5 * spent_s.mean()


def test_alternating_jobs_get_the_plans_of_a_single_job():
    def collect_selections(runs):
        scripted = ScriptedSite(np.linspace(20, 0, 20), np.arange(20) % 2)
        controller = Controller(scripted.site, load_policy("sac"))
        return [scripted.run_round(controller, 6, run=run)[0].devices for _ in range(12) for run in runs]

    assert collect_selections(["a", "b"])[1::2] == collect_selections(["b"])


def test_a_new_run_name_does_not_clear_the_debt():
    scripted = ScriptedSite(np.zeros(2), required=0.99)
    controller = Controller(scripted.site, Balanced())
    for index in range(40):
        scripted.run_round(controller, 2, lambda plan: 0.1, run=f"job-{index}")
    assert scripted.site.availability.compute_cumulative()[0] >= 0.989


def test_unfinished_plans_neither_starve_learners_nor_leave_debt():
    scripted = ScriptedSite(np.linspace(20, 0, 20))
    controller, selection_counts = Controller(scripted.site, Balanced()), Counter()
    for scripted.rounds in range(100):
        controller.commit(request := scripted.make_request(5), plan := controller.decide(request).plan)
        selection_counts.update(plan.devices)
    assert min(selection_counts[name] for name in scripted.names) >= 9
    assert scripted.site.jobs["test"].learners["queue"].max() < 1.5
    assert not controller.decide(scripted.make_request(5, run="next")).plan.floor_deferred


def test_abandoned_plan_releases_its_reservation():
    scripted = ScriptedSite(np.zeros(2), required=0.99)
    controller = Controller(scripted.site, Balanced())
    scripted.run_round(controller, 2, lambda plan: 0.5)
    controller.commit(request := scripted.make_request(2), plan := controller.decide(request).plan)
    assert controller.decide(scripted.make_request(2, run="other")).plan.start_after_s > plan.start_after_s
    scripted.advance_time(plan.start_after_s + plan.timeout_s + 35)
    assert controller.decide(scripted.make_request(2, run="other")).plan.start_after_s == 0


@pytest.mark.parametrize(("required", "max_count"), [(None, MAX_JOBS), (0.99, MAX_INACTIVE_JOBS + 3)])
def test_job_count_is_bounded(required, max_count):
    scripted = ScriptedSite(np.zeros(2), required=required)
    controller = Controller(scripted.site, Balanced())
    for index in range(max_count + 10):
        scripted.run_round(controller, 2, run=f"job-{index}")
        scripted.advance_time(20)
    assert len(scripted.site.jobs) <= max_count


def test_restored_site_has_the_same_state():
    scripted = ScriptedSite(np.linspace(20, 0, 8), required=0.99)
    controller = Controller(scripted.site, Balanced())
    for index in range(40):
        scripted.run_round(controller, 3, lambda plan: 0.1 * ("l001" in plan.devices), run=f"job-{index % 2}")
    state, restored = controller.export_state(), Controller(Site(), Balanced())
    restored.site.update_inventory(scripted.site.devices.values())
    restored.restore(state)
    assert len(state["site.attribution.findings"]) == 1
    for key, values in restored.export_state().items():
        if key.startswith(("site.jobs.", "site.budgets.", "site.attribution.")):
            for name in values.dtype.names or [...]:
                np.testing.assert_array_equal(values[name], state[key][name], err_msg=f"{key} {name}")
