"""A job's traffic intervals on each flow's clock, and the downtime that its rounds are expected to cost.

Link adaptation relaxes during a pause, so the first rounds after one cost more than further rounds. Both
costs are learned per flow. Their difference decides how long a burst of rounds should be.
"""

import numpy as np

from airtakt.core.arrays import Bools, Floats
from airtakt.core.reductions import has_any
from airtakt.core.state.budgets import ErrorBudgets
from airtakt.core.state.jobs import Job

ROUND_DRAIN_S = 2.0
"""Time after a round that does not count as idle, because reports lag and stragglers keep sending."""
MAX_REPORT_LAG_S = 30.0
RESUMPTION_PAUSE_S = 1.0
"""A pause of at least this length ends a burst."""
RESUMPTION_ROUNDS = 10
"""The rounds after a pause in which link adaptation settles. The first half of them cost the most."""
MAX_COST_SAMPLES = 8
"""A new sample has a weight of at least 1 / this value."""
PEAK_DECAY = 0.8
MIN_AMORTIZATION, RELAXATION_TIME_S = 2.0, 4.5
"""A resumption whose extra downtime takes t seconds to repay extends its pause by t * (t / this time)**2.

Short pauses relax link adaptation little, so only long ones are worth extending for a longer burst.
"""
_COST_KINDS = ("resumption", "further")


def inherit_costs(job: Job, previous_job: Job) -> None:
    """Give the new `job` the cost estimates of `previous_job`, which its first own samples replace."""
    for name in ("resumption_cost_s", "further_cost_s"):
        job.flows[name] = previous_job.flows[name]
    job.counters.mean_duration_s = previous_job.counters.mean_duration_s


def schedule_traffic(job: Job, budgets: ErrorBudgets, pause_s: float) -> None:
    """Record that the job's open round starts `pause_s` from now and lasts until its timeout at most."""
    flows = job.flows
    flows["start_s"] = start_s = budgets.accounts["observed_s"] + pause_s
    flows["end_s"] = start_s + (job.counters.open_timeout_s + ROUND_DRAIN_S)


def close_round(job: Job, budgets: ErrorBudgets, duration_s: float | None) -> tuple[Floats, Floats]:
    """End the traffic of the job's open round and learn its cost. `duration_s` is None if it expired.

    Return each flow's downtime in this round, NaN if unobserved, and the late downtime of the previous one.
    """
    flows, counters, now_s = job.flows, job.counters, budgets.accounts["observed_s"]
    if duration_s is None:  # The client may not have waited, so its pause earns nothing.
        started_s = float((now_s - flows["start_s"]).max(initial=0))
        has_run = started_s > 0 or counters.open_pause_s == 0
        duration_s, elapsed_s, end_s = min(started_s, counters.open_timeout_s), 0.0, now_s
    else:
        has_run = True
        elapsed_s = max(counters.open_clock_s + counters.open_pause_s + duration_s - budgets.clock_s, 0)
        end_s = np.minimum(np.maximum(flows["start_s"] + duration_s, now_s), now_s + MAX_REPORT_LAG_S)
    budgets.clock_s += elapsed_s
    flows["end_s"] = np.minimum(flows["end_s"], end_s + ROUND_DRAIN_S)
    counters.open_round = -1

    raw_s, late_s = flows["round_downtime_s"].copy(), flows["late_downtime_s"].copy()
    cost_s = np.minimum(raw_s, budgets.compute_charge_limit_s(job))
    flows["round_downtime_s"] = flows["late_downtime_s"] = 0
    unmonitored = flows["unmonitored_at_plan"]
    is_observed = (now_s > flows["observed_at_plan_s"]) & ~budgets.in_long_outage & has_run
    if has_run:
        if counters.open_pause_s >= RESUMPTION_PAUSE_S:
            counters.burst_rounds = 0
        if has_any(is_unobserved := (now_s > 0) & ~is_observed):
            expected_s = _get_expected_cost_s(job) - budgets.accounts["background_rate"] * duration_s
            estimate_s = np.maximum(expected_s, 0) * is_unobserved
            budgets.charge_estimate(estimate_s, unmonitored & is_unobserved, elapsed_s)
            flows["reserved_s"] = np.maximum(flows["reserved_s"] - estimate_s, 0)
        _add_cost_sample(job, cost_s, raw_s, is_observed)
        counters.burst_rounds += 1
        weight = 1 / min(counters.planned_rounds, MAX_COST_SAMPLES)
        counters.mean_duration_s += weight * (duration_s - counters.mean_duration_s)
        update_requirements(job, budgets)
    return np.where(is_observed, np.maximum(cost_s - late_s, 0), np.nan), late_s


def update_requirements(job: Job, budgets: ErrorBudgets) -> None:
    """Derive the budget for the job's next round, and the accrual time for its next burst."""
    flows, counters = job.flows, job.counters
    accrued_s = (budgets.rate + budgets.accounts["background_rate"]) * counters.mean_duration_s
    flows["required_s"] = np.minimum(np.maximum(_get_expected_cost_s(job) - accrued_s, 0), budgets.capacity_s)
    # One flow's costs are noisy, so the share that is due to resuming is pooled over all flows.
    resumption_s, further_s = (float((flows[f"{kind}_cost_s"] / budgets.rate).sum()) for kind in _COST_KINDS)
    extra_share = max(1 - further_s / resumption_s, 0) if resumption_s else 0
    round_counts = np.minimum(np.maximum(flows["resumption_samples"], 1), RESUMPTION_ROUNDS // 2)
    debt_s = (flows["resumption_cost_s"] - accrued_s) * round_counts
    repayment_s = extra_share * float((debt_s / budgets.rate).max(initial=0))
    counters.burst_pause_s = repayment_s * max(MIN_AMORTIZATION, (repayment_s / RELAXATION_TIME_S) ** 2)
    mean_cost_s = flows["downtime_s"] / max(counters.planned_rounds, 1)
    counters.round_pause_s = float(((mean_cost_s - accrued_s) / budgets.rate).max(initial=0))


def forget_costs(job: Job, flow: int) -> None:
    """Discard the job's cost estimates for `flow`, after their cause was removed."""
    for name in ("resumption_cost_s", "resumption_samples", "further_cost_s", "further_samples"):
        job.flows[name][flow] = 0


def _get_expected_cost_s(job: Job) -> Floats:
    flows = job.flows
    if job.counters.burst_rounds < RESUMPTION_ROUNDS:
        cost_s: Floats = np.maximum(flows["resumption_cost_s"], flows["further_cost_s"])
        return cost_s
    return np.where(flows["further_samples"] > 0, flows["further_cost_s"], flows["resumption_cost_s"])


def _add_cost_sample(job: Job, cost_s: Floats, raw_s: Floats, is_observed: Bools) -> None:
    flows = job.flows
    kind = "resumption" if job.counters.burst_rounds < RESUMPTION_ROUNDS else "further"
    mean_s, samples = flows[f"{kind}_cost_s"], flows[f"{kind}_samples"]
    np.minimum(samples + is_observed, MAX_COST_SAMPLES, out=samples)
    mean_s += (cost_s - mean_s) * is_observed / np.maximum(samples, 1)
    decay = np.where(is_observed, PEAK_DECAY, 1)
    peak_s = flows["peak_s"] * decay
    flows["second_peak_s"] = np.maximum(flows["second_peak_s"] * decay, np.minimum(peak_s, raw_s))
    flows["peak_s"] = np.maximum(peak_s, raw_s)
