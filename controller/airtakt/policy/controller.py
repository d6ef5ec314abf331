"""Round planning: applies deterministic constraints to a policy's scores.

For any policy output, a plan satisfies, in order of priority: n eligible learners, the availability guard,
the participation floor.
"""

from collections.abc import Collection
from math import expm1
from typing import NamedTuple

from airtakt.core.arrays import State, extract_state, merge_states
from airtakt.core.decision import Decision
from airtakt.core.features.reward import compute_reward
from airtakt.core.features.situation import Situation
from airtakt.core.rounds import Plan, Protection, RoundOutcome, RoundRequest
from airtakt.core.selection import select_devices
from airtakt.core.state.availability import compute_availability
from airtakt.core.state.format_1_rounds import convert_round_state
from airtakt.core.state.site import Site
from airtakt.core.state.unresolved import describe_unresolved_devices
from airtakt.policy.base import Policy, PolicyError, Proposal
from airtakt.policy.baselines import Balanced
from airtakt.policy.bits import assign_bits, assign_delta_rates
from airtakt.policy.constraints import constrain_selection
from airtakt.policy.floor import apply_backoff, compute_next_queues, dequeue_learners
from airtakt.policy.guard import GuardDecision, compute_guard_wait_s, evaluate_round, reserve_budget
from airtakt.policy.rules import Rules
from airtakt.policy.speed_check import SpeedVerdict, check_speed, record_round_speed

WAIT_TOLERANCE_S = 1e-3
HOLD_REASON = "hold: an operator has put training on hold"
FALLBACK = Balanced()


class _Constraints(NamedTuple):
    """What `decide` derives from a request and `commit` stores."""

    situation: Situation
    guard: GuardDecision


class Controller:
    """Plans one site's rounds. `policy`, `shadow` and `rules` may be replaced between calls."""

    def __init__(
        self, site: Site, policy: Policy, rules: Rules | None = None, shadow: Policy | None = None
    ) -> None:
        self.site, self.policy, self.rules, self.shadow = site, policy, rules or Rules(), shadow
        self._last_constraints: _Constraints | None = None

    def build_situation(self, request: RoundRequest, stale_sources: Collection[str] = ()) -> Situation:
        """Return a policy's input under the current rules. Raises `InputError` as `decide` does."""
        rules = self.rules
        situation = Situation(
            self.site, request, stale_sources, rules.download_bits, rules.active_delta_noise
        )
        if rules.floor_share != 0:
            situation.queues = compute_next_queues(situation, rules.floor_share)
        return situation

    def decide(
        self, request: RoundRequest, stale_sources: Collection[str] = (), hold_s: float = 0.0
    ) -> Decision:
        """Compute a plan without changing state.

        `stale_sources` names the sources that stopped reporting, and `hold_s` is the rest of an operator's
        hold. Raises `InputError` if `request.eligible` contains a non-learner or fewer than `min_updates`
        learners.
        """
        rules = self.rules
        situation, guard = self._last_constraints = self._derive_constraints(request, stale_sources)
        proposal, fallback, cause = self._propose_with_fallback(self.policy, situation, explore=rules.explore)
        if proposal.is_speed_checked and rules.speed_check and not rules.explore:
            proposal, fallback, cause = _apply_speed_check(situation, proposal, self.policy.name)
        selection = constrain_selection(
            situation,
            proposal.scores,
            guard.excluded_learners,
            over_selects=rules.over_selection,
            uses_radio=self.policy.needs_radio and not cause,
        )
        download_bits, upload_bits = assign_bits(situation, selection.selected, rules)
        rates = assign_delta_rates(situation, selection.selected, rules, download_bits, upload_bits)
        plan = Plan(
            run=request.run,
            round=request.round,
            devices=situation.get_names(selection.selected),
            min_updates=request.min_updates,
            download_bits=download_bits,
            upload_bits=upload_bits,
            upload_noise=rates.upload_noise,
            expected_download_bits=rates.download_bits,
            expected_upload_bits=rates.upload_bits,
            start_after_s=max(guard.pause_s, rules.min_pause_s, hold_s),
            timeout_s=request.timeout_s,
            policy=FALLBACK.name if cause else self.policy.name,
            fallback=fallback,
            protection=guard.protection,
            avoided_by_guard=situation.get_names(selection.avoided),
            added_by_floor=situation.get_names(selection.added),
            floor_deferred=situation.get_names(selection.deferred),
            reasons=(
                f"{FALLBACK.name} answered because {cause}"
                if cause
                else f"{self.policy.name} proposed {selection.proposed_count} of {len(situation)} "
                "eligible learners",
                *(HOLD_REASON,) * (hold_s > 0),
                *guard.reasons,
                *describe_unresolved_devices(self.site, stale_sources),
                *selection.reasons,
            ),
        )
        shadow = self._select_with_shadow(situation)
        return Decision(plan, situation.names, proposal.scores, proposal.observation, shadow, cause)

    def commit(self, request: RoundRequest, plan: Plan, stale_sources: Collection[str] = ()) -> None:
        """Record that `plan` is being executed: open its round, and update the queues and reservations."""
        constraints, self._last_constraints = self._last_constraints, None
        if constraints is None or constraints.situation.request is not request:
            constraints = self._derive_constraints(request, stale_sources)
        situation, guard = constraints
        job = self.site.begin_round(request, plan, situation.unmonitored_flows)
        reserve_budget(self.site, job, guard)
        if situation.queues is not None:
            job.learners["queue"][situation.learners] = situation.queues
        if plan.floor_deferred:  # An excluded learner is owed one turn, not one per round.
            job.learners["queue"][self.site.get_learner_indices(plan.floor_deferred)] = 1

    def compute_wait_s(self, plan: Plan, waited_s: float, stale_sources: Collection[str] = ()) -> float:
        """Return how much longer the round of a committed `plan` must wait, `waited_s` after its request."""
        site, rules, wait_s = self.site, self.rules, plan.start_after_s - waited_s
        if job := site.find_open_job(plan.run, plan.round):
            unmonitored = site.find_unmonitored_flows(stale_sources)
            wait_s = compute_guard_wait_s(site, job, unmonitored, wait_s) if rules.guard else 0.0
            wait_s = max(min(wait_s, rules.max_pause_s - waited_s), rules.min_pause_s - waited_s)
        return wait_s if wait_s > WAIT_TOLERANCE_S else 0.0

    def finish(self, plan: Plan, outcome: RoundOutcome) -> float:
        """Record the `outcome` of a committed `plan` and return the round's reward.

        Raises `InputError` if `outcome` counts a device that is not in `plan`.
        """
        site = self.site
        job = site.find_job(plan.run)
        has_expired = job.counters.open_round != plan.round
        pause_s = job.counters.open_pause_s
        availability = compute_availability(*site.end_round(plan, outcome))
        if not has_expired:
            record_round_speed(
                job.counters, outcome.delay_s - pause_s, by_fallback=plan.policy == FALLBACK.name
            )
        if outcome.timed_out:
            apply_backoff(job, site.get_learner_indices(set(plan.devices).difference(outcome.counted)))
        elif not has_expired:
            dequeue_learners(job, site.get_learner_indices(outcome.counted))
        return compute_reward(availability, site.availability.required, outcome.delay_s, plan.timeout_s)

    def export_state(self) -> State:
        """Return a copy of the site's state. The keys are part of the state format."""
        return merge_states(site=self.site.export_state())

    def restore(self, state: State) -> None:
        """Restore the result of `export_state`. Set the site's inventory and sensor classes first.

        Raises `KeyError` or `ValueError` if `state` is malformed.
        """
        if "budgets" in state:
            state = state | merge_states(site=convert_round_state(state, self.site.devices))
        self.site.restore(extract_state(state, "site"))

    def _derive_constraints(self, request: RoundRequest, stale_sources: Collection[str]) -> _Constraints:
        rules, situation = self.rules, self.build_situation(request, stale_sources)
        guard = evaluate_round(situation, rules.max_pause_s) if rules.guard else GuardDecision(Protection.OFF)
        return _Constraints(situation, guard)

    @staticmethod
    def _propose_with_fallback(
        policy: Policy, situation: Situation, *, explore: bool
    ) -> tuple[Proposal, str, str]:
        """Return the proposal, and a fallback code and message that are empty if no fallback was used."""
        if policy.needs_radio and not situation.has_fresh_radio:
            fallback, cause = "stale_data", "no eligible learner has fresh radio data"
        else:
            try:
                return policy.propose(situation, explore=explore), "", ""
            except PolicyError as error:
                fallback, cause = "model_failed", str(error)
        return FALLBACK.propose(situation), fallback, cause

    def _select_with_shadow(self, situation: Situation) -> tuple[str, ...] | None:
        if self.shadow is None:
            return None
        proposal, fallback, _ = self._propose_with_fallback(self.shadow, situation, explore=False)
        return (
            None
            if fallback
            else situation.get_names(select_devices(proposal.scores, situation.request.min_updates))
        )


def _apply_speed_check(situation: Situation, proposal: Proposal, name: str) -> tuple[Proposal, str, str]:
    """Return `proposal` or the fallback's, with a fallback code and message. A comparison has no code."""
    counters = situation.job.counters
    match check_speed(counters):
        case SpeedVerdict.NETWORK:
            return proposal, "", ""
        case SpeedVerdict.COMPARISON:
            return FALLBACK.propose(situation), "", f"this round compares its speed with that of {name}"
        case SpeedVerdict.FALLBACK:
            slowdown = expm1(counters.policy_log_s - counters.fallback_log_s)
            cause = f"the rounds of {name} have been {slowdown:.0%} longer in this job"
            return FALLBACK.propose(situation), "model_slower", cause
