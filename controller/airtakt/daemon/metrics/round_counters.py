"""Counts and logs a site's plans and outcomes since the daemon started."""

from collections import Counter, deque
from math import nan

import structlog

from airtakt.core.decision import Decision
from airtakt.core.rounds import Plan, RoundOutcome

DELAY_BUCKETS_S = (
    0.1,
    0.2,
    0.3,
    0.5,
    0.7,
    1,
    1.5,
    2,
    2.5,
    3,
    4,
    5,
    7,
    10,
    15,
    20,
    30,
    60,
    120,
    300,
    600,
    1800,
)
RECENT_ROUNDS = 1_000


class RoundCounters:
    def __init__(self, site: str) -> None:
        self._log = structlog.get_logger().bind(site=site)
        self.last_plan: Plan | None = None
        self.protections: Counter[str] = Counter()
        self.fallbacks = Counter({"stale_data": 0, "model_failed": 0, "model_slower": 0})
        self.pause_s = 0.0
        self.avoided_by_guard = self.added_by_floor = self.floor_deferred = 0
        self.shadow_plans = 0
        self.shadow_overlap = nan
        self.completed = self.timed_out = 0
        self.delay_sum_s = 0.0
        self.delay_bucket_counts = dict.fromkeys(DELAY_BUCKETS_S, 0)
        self.recent_delays_s: deque[float] = deque(maxlen=RECENT_ROUNDS)
        self.last_reward = nan

    def add_plan(self, decision: Decision) -> None:
        """Count a new plan, and log fallbacks, shadow selections and changes of policy or protection."""
        plan, previous_plan = decision.plan, self.last_plan
        self.last_plan = plan
        self.protections[plan.protection] += 1
        if plan.fallback:
            self.fallbacks[plan.fallback] += 1
        self.pause_s += plan.start_after_s
        self.avoided_by_guard += len(plan.avoided_by_guard)
        self.added_by_floor += len(plan.added_by_floor)
        self.floor_deferred += len(plan.floor_deferred)

        if plan.fallback:
            self._log.warning("fallback policy used", run=plan.run, round=plan.round, reasons=plan.reasons)
        elif previous_plan is None or (previous_plan.policy, previous_plan.protection) != (
            plan.policy,
            plan.protection,
        ):
            self._log.info(
                "planning", policy=plan.policy, protection=plan.protection.value, reasons=plan.reasons
            )
        if decision.shadow is not None:
            served, shadow = set(plan.devices), set(decision.shadow)
            self.shadow_plans += 1
            self.shadow_overlap = len(served & shadow) / len(served | shadow)
            self._log.info(
                "shadow selection",
                run=plan.run,
                round=plan.round,
                served=plan.devices,
                shadow=decision.shadow,
            )

    def add_outcome(self, outcome: RoundOutcome, reward: float) -> None:
        """Count a finished round, and record its delay and `reward`."""
        self.timed_out += outcome.timed_out
        self.completed += not outcome.timed_out
        self.delay_sum_s += outcome.delay_s
        for bound_s in DELAY_BUCKETS_S:
            self.delay_bucket_counts[bound_s] += outcome.delay_s <= bound_s
        self.recent_delays_s.append(outcome.delay_s)
        self.last_reward = reward
