"""The wait between a plan and the start of its round, shared by the synchronous and the asyncio client."""

from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from airtakt.core.rounds import Plan, compute_poll_interval_s
from airtakt.v1.controller_pb2 import StartRoundRequest, StartRoundResponse


class RoundWait:
    """Tracks one round from its request until the daemon lets it start."""

    def __init__(self, site: str, waited_s: float = 0.0, clock: Callable[[], float] = monotonic) -> None:
        """`waited_s` is the time since the round was first requested."""
        self._site, self._clock, self._requested_s = site, clock, clock() - waited_s
        self._is_retry = waited_s > 0
        self.sleep_s: float | None = None
        """How long to sleep before the next `StartRound` call. None once the round may start."""

    def set_plan(self, plan: Plan) -> None:
        """Begin the pause of `plan`. A first attempt without a pause needs no `StartRound` call."""
        self.plan = plan
        """After the wait, its `start_after_s` is the time that was waited."""
        if plan.start_after_s > 0 or self._is_retry:
            self.sleep_s = compute_poll_interval_s(plan.start_after_s)

    def make_request(self) -> StartRoundRequest:
        """Return the next `StartRound` request."""
        self.plan = plan = replace(self.plan, start_after_s=self._clock() - self._requested_s)
        return StartRoundRequest(site=self._site, run=plan.run, round=plan.round, waited_s=plan.start_after_s)

    def apply_response(self, response: StartRoundResponse) -> None:
        """Update `sleep_s` from the daemon's answer."""
        self.sleep_s = None if response.may_start else compute_poll_interval_s(response.wait_s)
