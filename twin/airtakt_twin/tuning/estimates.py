"""Round time and each flow's risk of violating its requirement, estimated from short trials.

Outages are too rare to count in a short trial. Single missed packets, which the survival time absorbs, are
their near misses and far more frequent. A flow's downtime is therefore a gamma-Poisson estimate whose prior
mean is proportional to its missed packets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import gammaincc

from airtakt.core.arrays import Floats
from airtakt_twin.radio.positions import get_device_values
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.episode import LEAD_IN_S
from airtakt_twin.tuning.trials import FLOW_COUNTERS, TrialResult

JOB_ROUND_COUNT = 50
"""A requirement applies to a job of this many rounds, like an episode of `airtakt evaluate`."""
MISS_CONTINUATION_PROBABILITY = 0.05
"""Prior probability that the packet after a missed one is missed too."""
PRIOR_OUTAGE_COUNT = 0.3
"""The weight of the prior, in observed outages."""
EPISODE_VARIATION = 0.7
"""Coefficient of variation of a flow's expected downtime between episodes, whose fading differs."""
TIMEOUT_FACTOR = 3.0
"""A round that timed out counts as this many timeouts, because its true duration is unknown."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CandidateEstimate:
    round_s: float
    """The mean, which determines the training time. NaN without rounds."""
    transfer_s: Floats
    """`[direction]`: the mean of each round's longest transfer."""
    downtime_share: Floats
    """`[direction, URLLC device]`, like the next two fields."""
    budget_ratio: Floats
    """`downtime_share` over the share that the requirement allows."""
    violation_probability: Floats
    background_share: Floats
    """`[direction, background group]`: the delivered share of the offered bits; 1 if none are offered."""

    @classmethod
    def from_results(
        cls, results: Sequence[TrialResult], scenario: Scenario, job_s: float | None = None
    ) -> Self:
        """Pool `results` of one configuration. `job_s` defaults to `JOB_ROUND_COUNT` of their rounds."""
        delay_s = np.concatenate([result.delay_s for result in results])
        weights = np.where(np.concatenate([result.timed_out for result in results]), TIMEOUT_FACTOR, 1.0)
        weights /= max(len(weights), 1)
        flows = {name: np.sum([result.flows[name] for result in results], axis=0) for name in FLOW_COUNTERS}
        downtime_s, outage_s = _estimate_downtime_s(flows, scenario)
        share = downtime_s / np.maximum(flows["observed_s"], 1e-9)
        budget_share = np.maximum(1 - get_device_values(scenario, "availability"), 1e-12)

        # A job's downtime is compound Poisson, approximated by the gamma distribution with its two moments.
        job_s = job_s or LEAD_IN_S + JOB_ROUND_COUNT * float(delay_s.mean())
        scale_s = 2 * outage_s + EPISODE_VARIATION**2 * share * job_s
        offered_bits, delivered_bits = np.sum([result.background_bits for result in results], axis=0)
        return cls(
            round_s=float(weights @ delay_s) if len(delay_s) else np.nan,
            transfer_s=weights @ np.concatenate([result.transfer_s for result in results]),
            downtime_share=share,
            budget_ratio=share / budget_share,
            violation_probability=gammaincc(share * job_s / scale_s, budget_share * job_s / scale_s),
            background_share=(delivered_bits + 1) / (offered_bits + 1),
        )


def _estimate_downtime_s(flows: dict[str, Floats], scenario: Scenario) -> tuple[Floats, Floats]:
    """Return each flow's expected downtime in its observed time, and the mean downtime of one outage."""

    def sum_direction(values: Floats) -> Floats:
        return np.asarray(values.sum(axis=1, keepdims=True))

    period_s, downtime_s = get_device_values(scenario, "period_s"), flows["downtime_s"]
    outage_s = (downtime_s + period_s / 2) / (flows["outages"] + 1)
    tolerated_misses = np.minimum(get_device_values(scenario, "survival_time_s") / period_s + 1e-9, 3) // 1
    prior_s = flows["missed"] * period_s * MISS_CONTINUATION_PROBABILITY**tolerated_misses
    # Scale the prior by the direction's outages, then by the flow's own.
    # A flow's weight in the first step is bounded, so that one broken link does not condemn the others.
    weights = 1 / (period_s + prior_s)
    prior_s = (
        prior_s
        * (sum_direction(weights * downtime_s) + PRIOR_OUTAGE_COUNT)
        / (sum_direction(weights * prior_s) + PRIOR_OUTAGE_COUNT)
    )
    weight_s = PRIOR_OUTAGE_COUNT * outage_s
    return prior_s * (downtime_s + weight_s) / (prior_s + weight_s), outage_s
