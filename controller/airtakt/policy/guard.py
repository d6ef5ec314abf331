"""The availability guard: the pauses and exclusions that keep each URLLC flow within its error budget.

A job's round starts at once while every budget covers its expected downtime. Otherwise the job reserves the
budget for a burst of rounds and pauses until that has accrued. Reservations are served in order and have the
same size for all jobs (deficit round robin), so jobs share the budgets equally.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints
from airtakt.core.features.situation import Situation
from airtakt.core.formatting import format_count, format_names
from airtakt.core.reductions import has_all, has_any
from airtakt.core.rounds import Protection
from airtakt.core.state.attribution import NO_LEARNERS
from airtakt.core.state.jobs import Job
from airtakt.core.state.site import Site, get_flow_identity
from airtakt.core.telemetry import MAX_DURATION_S, Direction

MAX_BURST_PAUSE_WINDOWS = 0.9
"""A pause is extended for a longer burst only up to this fraction of the availability window."""
MIN_HORIZON_ROUNDS = 50
"""A job of unknown length is assumed to have as many rounds left as it has had, and at least this many."""
PROBATION_ROUNDS = 3
"""For this many rounds a new job also answers for the debt of other jobs, so renaming a job clears none."""


@dataclass(frozen=True, slots=True)
class GuardDecision:
    """The guard's constraints on one plan."""

    protection: Protection
    pause_s: float = 0.0
    reservation_s: Floats | None = None
    """Per flow, the budget that the pause sets aside for the job. None without a pause."""
    excluded_learners: Ints = field(default_factory=lambda: np.zeros(0, np.intp))
    """Indices of the eligible learners to exclude: the harmful ones, then the suspects of a test."""
    reasons: tuple[str, ...] = ()


class _Claim(NamedTuple):
    """Per flow, the budget that a job can use."""

    free_s: Floats
    """What the other jobs have not reserved."""
    funded_s: Floats
    """What the reservations ahead of the job's own leave."""
    available_s: Floats
    caused_s: Floats
    """The downtime for which the job answers."""


def evaluate_round(situation: Situation, max_pause_s: float) -> GuardDecision:
    """Return the protection status, the pause (at most `max_pause_s`) and the learners to exclude."""
    site, job, unmonitored = situation.site, situation.job, situation.unmonitored_flows
    if not site.inventory.urllc:
        return GuardDecision(Protection.OFF)
    reasons = _describe_missing_protection(site, unmonitored)
    protection = Protection.UNPROTECTED if reasons else Protection.PROTECTED
    excluded_learners = _find_excluded_learners(situation, reasons)
    claim, required_s = _compute_claim(site, job, unmonitored), job.flows["required_s"]
    if has_all(claim.available_s >= required_s):
        return GuardDecision(protection, 0.0, None, excluded_learners, tuple(reasons))

    rate, target_s = site.budgets.rate, _compute_burst_budget_s(situation) * (claim.caused_s + required_s > 0)
    worst = (required_pauses_s := (required_s - claim.free_s) / rate).argmax()
    required_pause_s = float(required_pauses_s[worst])
    burst_pause_s = float(((target_s - claim.free_s) / rate).max())
    pause_s = max(required_pause_s, min(burst_pause_s, MAX_BURST_PAUSE_WINDOWS * site.availability.window_s))
    pause_s = min(pause_s, max_pause_s, MAX_DURATION_S / 2)
    reasons.append(f"guard: paused {pause_s:.4g} s to restore the budget of {_format_flow(site, worst)}")
    if required_pause_s > pause_s:
        protection = Protection.UNPROTECTED
        reasons.append(f"guard: that is the longest pause allowed, and {required_pause_s:.4g} s were needed")
    reservation_s = np.minimum(np.maximum(claim.free_s + rate * pause_s, 0), target_s)
    return GuardDecision(protection, pause_s, reservation_s, excluded_learners, tuple(reasons))


def reserve_budget(site: Site, job: Job, decision: GuardDecision) -> None:
    """Apply the reservation of `decision` to the round that `job` has just opened."""
    if decision.reservation_s is not None:
        job.flows["reserved_s"], job.counters.open_guard_pause_s = decision.reservation_s, decision.pause_s
        job.counters.queue_position = site.history.rounds


def compute_guard_wait_s(site: Site, job: Job, unmonitored: Bools, planned_wait_s: float) -> float:
    """Return how much longer the open round of `job` must wait, of which its plan leaves `planned_wait_s`.

    Measured budgets can shorten the wait or extend it. Those of `unmonitored` flows can do neither.
    """
    budgets, claim = site.budgets, _compute_claim(site, job, unmonitored)
    required_waits_s = (job.flows["required_s"] - claim.available_s) / budgets.rate
    burst_waits_s = (job.flows["reserved_s"] - claim.funded_s) / budgets.rate
    wait_s = min(float(np.maximum(burst_waits_s, required_waits_s).max(initial=0)), planned_wait_s)
    return max(wait_s, float(required_waits_s.max(initial=0, where=~unmonitored)))


def _compute_claim(site: Site, job: Job, unmonitored: Bools) -> _Claim:
    flows, is_new = job.flows, job.counters.planned_rounds < PROBATION_ROUNDS
    # A job owes a flow no more than it has caused, so a harmless job never pauses.
    caused_s = site.budgets.accounts["rounds_downtime_s"] if is_new else flows["downtime_s"]
    free_s = funded_s = np.maximum(site.budgets.compute_available_s(unmonitored), -caused_s)
    if not (others := [other for other in site.active_jobs if other is not job]):
        return _Claim(free_s, funded_s, free_s, caused_s)
    for other in others:
        free_s = free_s - other.flows["reserved_s"]
        if other.counters.queue_position < job.counters.queue_position:
            funded_s = funded_s - other.flows["reserved_s"]
    min_s = np.where(flows["required_s"] > 0, -np.inf, -caused_s)
    free_s, funded_s = np.maximum(free_s, min_s), np.maximum(funded_s, min_s)
    return _Claim(free_s, funded_s, np.maximum(free_s, np.minimum(flows["reserved_s"], funded_s)), caused_s)


def _compute_burst_budget_s(situation: Situation) -> Floats:
    """Return the size of a reservation: the largest that any competing job needs, within an equal share."""
    site, job, budgets = situation.site, situation.job, situation.site.budgets
    jobs = [
        job,
        *(other for other in site.active_jobs if other is not job and other.flows["reserved_s"].any()),
    ]
    remaining_rounds = situation.request.remaining_rounds or max(
        job.counters.planned_rounds, MIN_HORIZON_ROUNDS
    )
    remaining_pause_s = job.counters.round_pause_s * (remaining_rounds - 1)
    burst_s = budgets.rate * min(max(each.counters.burst_pause_s for each in jobs), remaining_pause_s)
    round_s = np.maximum.reduce([each.flows["required_s"] for each in jobs])
    budget_s: Floats = np.maximum(
        np.minimum(round_s + burst_s, budgets.capacity_s / len(jobs)), job.flows["required_s"]
    )
    return budget_s


def _find_excluded_learners(situation: Situation, reasons: list[str]) -> Ints:
    """Return the eligible learners to exclude, and append the reasons."""
    site, attribution = situation.site, situation.site.attribution
    if not len(attribution.findings) and not len(attribution.suspects):
        return NO_LEARNERS
    names = site.inventory.learners
    reasons.extend(
        f"guard: {names[finding['learner']]} adds {finding['downtime_s']:.3g} s of downtime a round to "
        f"{_format_flow(site, finding['flow'])}"
        for finding in attribution.findings[:3]
    )
    if len(attribution.suspects):
        suspects = format_names([names[learner] for learner in attribution.suspects.tolist()])
        reasons.append(f"guard: testing whether URLLC recovers without {suspects}")
    learners = np.array([*dict.fromkeys([*attribution.findings["learner"], *attribution.suspects])], np.intp)
    indices = np.minimum(situation.learners.searchsorted(learners), len(situation) - 1)
    excluded: Ints = indices[situation.learners[indices] == learners]
    return excluded


def _describe_missing_protection(site: Site, unmonitored: Bools) -> list[str]:
    budgets, reasons = site.budgets, []
    if (
        has_any(unmonitored)
        and (unmonitored := unmonitored & ~site.availability.flows["in_maintenance"]).any()
    ):
        reasons.append(
            f"guard: keeping the last pacing of {format_count(int(unmonitored.sum()), 'URLLC flow')} without "
            f"fresh packet records or in a long outage, such as {_format_flow(site, unmonitored.argmax())}"
        )
    if len(devices := budgets.unobserved_devices):
        device_count = format_count(len(devices), "URLLC device")
        example = site.inventory.urllc[devices[0]]
        reasons.append(f"guard: no packet records of {device_count}, such as {example}")
    if has_any(budgets.unreachable):
        flow = _format_flow(site, budgets.unreachable.argmax())
        reasons.append(f"guard: {flow} misses its requirement even without learning")
    return reasons


def _format_flow(site: Site, flow: np.intp) -> str:
    device, direction = get_flow_identity(site, int(flow))
    return f"{device} ({Direction(direction).name.lower().replace('_', ' ')})"
