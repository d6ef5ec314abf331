"""In-process coupling of the twin and the daemon's controller."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from airtakt.core.decision import Decision
from airtakt.core.errors import InputError
from airtakt.core.rounds import Plan, RoundOutcome, RoundRequest, compute_poll_interval_s
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Telemetry
from airtakt.policy.base import Policy
from airtakt.policy.controller import Controller
from airtakt.policy.rules import BARE, Rules
from airtakt_twin.sim.factory import Factory

LEAD_IN_S = 2.0
"""Duration of URLLC-only traffic before the first round, so that every device has reported."""


@dataclass(frozen=True, slots=True)
class EpisodeRound:
    decision: Decision
    outcome: RoundOutcome
    reward: float


class Episode:
    def __init__(self, factory: Factory, policy: Policy, rules: Rules = BARE) -> None:
        self.factory, self.site = factory, Site()
        self.controller = Controller(self.site, policy, rules)
        self.on_telemetry: Callable[[Telemetry], None] | None = None
        self.site.update_inventory(factory.inventory)
        self.site.ingest(factory.run_idle(LEAD_IN_S))
        self.request: RoundRequest = factory.request()
        """The request for the next round."""

    def ingest_batch(self, batch: Telemetry) -> None:
        """Pass `batch` to the site and to `on_telemetry`."""
        self.site.ingest(batch)
        if self.on_telemetry:
            self.on_telemetry(batch)

    def step(
        self,
        train: Callable[[Plan, RoundOutcome], RoundOutcome] | None = None,
        remaining_rounds: int | None = None,
    ) -> EpisodeRound:
        """Run one round. The optional `train` callback runs the training and adds losses to the outcome.

        Raises `InputError` if the policy fails.
        """
        if remaining_rounds:
            self.request = replace(self.request, remaining_rounds=remaining_rounds)
        decision = self.controller.decide(self.request)
        if decision.plan.fallback == "model_failed":  # Do not evaluate the fallback silently.
            raise InputError(decision.fallback_cause)
        self.controller.commit(self.request, decision.plan)
        waited_s = self._wait_for_start(decision.plan)
        telemetry, outcome = self.factory.run_round(replace(decision.plan, start_after_s=0))
        self.ingest_batch(telemetry)
        if waited_s:
            decision = replace(decision, plan=replace(decision.plan, start_after_s=waited_s))
            outcome = replace(outcome, delay_s=waited_s + outcome.delay_s)
        outcome = train(decision.plan, outcome) if train else outcome
        reward = self.controller.finish(decision.plan, outcome)
        self.request = self.factory.request()
        return EpisodeRound(decision, outcome, reward)

    def _wait_for_start(self, plan: Plan) -> float:
        """Simulate the pause of `plan` as a waiting client does, and return its real length."""
        requested_s, waited_s, wait_s = self.factory.time_s, 0.0, plan.start_after_s
        while wait_s > 0:
            self.ingest_batch(self.factory.run_idle(compute_poll_interval_s(wait_s)))
            waited_s = self.factory.time_s - requested_s
            wait_s = self.controller.compute_wait_s(plan, waited_s)
        if plan.start_after_s > 0:
            self.site.start_round(plan.run, plan.round, waited_s)
        return waited_s
