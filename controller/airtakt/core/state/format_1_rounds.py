"""Converts the round state of format 1, which had one job per site, to budgets and jobs."""

from collections.abc import Mapping

import numpy as np

from airtakt.core.arrays import State, merge_states
from airtakt.core.inventory import Device
from airtakt.core.records import restore_records
from airtakt.core.state.attribution import HarmAttribution
from airtakt.core.state.availability import DIRECTIONS
from airtakt.core.state.background import BackgroundEstimator
from airtakt.core.state.budgets import DEFAULT_BUDGET_RECORD
from airtakt.core.state.jobs import DEFAULT_JOB_LEARNER_RECORD, Job, export_jobs

_USABLE_FRACTION = 0.9


def convert_round_state(state: State, devices: Mapping[str, Device]) -> State:
    """Return the entries that `Site.restore` needs in addition to those of `state`, a format 1 snapshot."""
    flows, budgets, history = state["site.flows"], state["budgets"], state["site.history"]
    new_flows = np.full(len(flows), -1)

    # The budgets were settled at each plan, so the time since the last one is still to be accrued.
    names = state["site.urllc"].tolist()
    requirements = [devices[name].requirement if name in devices else None for name in names]
    required = np.repeat([each.availability if each else 1.0 for each in requirements], DIRECTIONS)
    accounts = restore_records(budgets, DEFAULT_BUDGET_RECORD)
    accounts["observed_s"] = flows["observed_s"]
    accounts["budget_s"] += _USABLE_FRACTION * (1 - required) * (flows["observed_s"] - budgets["observed_s"])
    accounts["budget_s"] -= flows["downtime_s"] - budgets["downtime_s"]
    accounts["rounds_downtime_s"] = flows["downtime_s"] - flows["quiet_downtime_s"]
    accounts["learning_budget_s"] = np.maximum(accounts["budget_s"], -accounts["rounds_downtime_s"])
    background = BackgroundEstimator()
    background.reindex(new_flows)
    background.set_mean(flows["recent_quiet_s"], flows["recent_quiet_downtime_s"])
    accounts["background_rate"] = background.compute_rates(np.arange(len(flows)))

    job = Job(str(state["site.run"]), len(history), len(flows))
    job.learners = restore_records(history, DEFAULT_JOB_LEARNER_RECORD)
    job.learners["queue"] = state["queues"]
    job.flows["resumption_cost_s"] = job.flows["further_cost_s"] = budgets["round_downtime_s"]
    job.flows["downtime_s"] = accounts["rounds_downtime_s"]
    job.counters.planned_rounds = int(state["site.rounds"])
    job.counters.finished_rounds = int(state["site.run_rounds"])

    attribution = HarmAttribution()
    attribution.reindex(np.full(len(history), -1), new_flows)
    return merge_states(
        budgets={"accounts": accounts, "background": background.flows, "clock_s": np.array(0.0)},
        attribution=attribution.export_state(),
        jobs=export_jobs([job] if job.run else []),
    )
