"""Compares the durations of a network's rounds with the fallback policy's, within one job.

The fallback's speed is known only from rounds that it plans, so every `COMPARISON_PERIOD`-th round goes to
whichever of the two is not in use. The statistics are of log durations without pauses.
"""

from enum import Enum, auto
from math import log, sqrt

from airtakt.core.features.finish_times import MAX_WARM_UP_ROUNDS
from airtakt.core.state.jobs import JobCounters

FIRST_COMPARISON_ROUND, COMPARISON_PERIOD = MAX_WARM_UP_ROUNDS + 2, 24
EVIDENCE_DECAY = 0.97
"""Per-round decay of all sample weights, so that a decision expires when conditions change."""
PRIOR_VARIANCE = 0.1**2
"""Of a log duration. It has the weight of one sample."""
TOLERATED_LOG_SLOWDOWN = 0.02
SUSPECTED_Z_SCORE, CONFIRMED_Z_SCORE = 0.5, 1.5


class SpeedVerdict(Enum):
    """Who plans the next round."""

    NETWORK = auto()
    COMPARISON = auto()
    """The fallback, to measure it."""
    FALLBACK = auto()
    """The fallback, because the network is slower."""


def record_round_speed(counters: JobCounters, duration_s: float, *, by_fallback: bool) -> None:
    """Add a finished round to the job's statistics, unless it may be a warm-up round."""
    if counters.finished_rounds <= MAX_WARM_UP_ROUNDS:
        return
    counters.policy_weight *= EVIDENCE_DECAY
    counters.fallback_weight *= EVIDENCE_DECAY
    weight = counters.fallback_weight if by_fallback else counters.policy_weight
    mean_log_s = counters.fallback_log_s if by_fallback else counters.policy_log_s
    deviation = log(max(duration_s, 1e-3)) - mean_log_s
    # Welford's update, with the squared deviations of both policies pooled.
    counters.squared_deviations = EVIDENCE_DECAY * counters.squared_deviations + deviation**2 * weight / (
        weight + 1
    )
    updated = weight + 1, mean_log_s + deviation / (weight + 1)
    if by_fallback:
        counters.fallback_weight, counters.fallback_log_s = updated
    else:
        counters.policy_weight, counters.policy_log_s = updated


def check_speed(counters: JobCounters) -> SpeedVerdict:
    """Return who plans the job's next round."""
    z_score = _compute_slowdown_z_score(counters)
    rounds_since_first = counters.finished_rounds - FIRST_COMPARISON_ROUND
    if rounds_since_first >= 0 and rounds_since_first % COMPARISON_PERIOD == 0:
        return SpeedVerdict.NETWORK if z_score > SUSPECTED_Z_SCORE else SpeedVerdict.COMPARISON
    if z_score > CONFIRMED_Z_SCORE:
        return SpeedVerdict.FALLBACK
    return SpeedVerdict.COMPARISON if z_score > SUSPECTED_Z_SCORE else SpeedVerdict.NETWORK


def _compute_slowdown_z_score(counters: JobCounters) -> float:
    policy_weight, fallback_weight = counters.policy_weight, counters.fallback_weight
    if min(policy_weight, fallback_weight) < 1e-9:
        return 0.0
    variance = (PRIOR_VARIANCE + counters.squared_deviations) / max(policy_weight + fallback_weight - 1, 1)
    slowdown = counters.policy_log_s - counters.fallback_log_s - TOLERATED_LOG_SLOWDOWN
    return slowdown / sqrt(variance * (1 / policy_weight + 1 / fallback_weight))
