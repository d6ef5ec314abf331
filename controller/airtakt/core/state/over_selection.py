"""The number of learners to select beyond `min_updates`, from a job's observed failure rate.

A learner fails if it misses the timeout or straggles. A round that ends normally shows only that the failures
did not exceed its over-selection, so the rate is a posterior over a grid, with censored observations.
"""

from functools import lru_cache

import numpy as np

from airtakt.core.arrays import Floats

FAILURE_RATES = np.array([1e-4, 0.003, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3])
"""The hypotheses. They label a stored axis."""
_LOG_PRIOR = np.log([0.5, 0.15, 0.12, 0.1, 0.06, 0.04, 0.02, 0.01])
MAX_LOSS_PROBABILITY = 0.03
"""The tolerated probability that failures exceed the over-selection."""
EVIDENCE_DECAY = 0.98
MIN_FAILURE_WEIGHT = 0.1
"""Below this decayed count of failures there is no over-selection."""


class FailureEstimator:
    """The evidence about one job's failure rate."""

    def __init__(self) -> None:
        self.log_likelihood = np.zeros(len(FAILURE_RATES))
        self.failure_weight = 0.0

    def add_round(self, selected_count: int, failure_count: int, *, is_upper_bound: bool) -> None:
        """Record that `failure_count` of `selected_count` learners failed, or at most that many."""
        probabilities = _compute_binomial_probabilities(selected_count, failure_count)
        likelihood = probabilities.sum(axis=0) if is_upper_bound else probabilities[-1]
        self.log_likelihood = EVIDENCE_DECAY * self.log_likelihood + np.log(likelihood + 1e-300)
        self.failure_weight = EVIDENCE_DECAY * self.failure_weight + (0 if is_upper_bound else failure_count)

    def compute_extra_count(self, min_updates: int) -> int:
        """Return the smallest over-selection that meets `MAX_LOSS_PROBABILITY`, at most about half of n."""
        if self.failure_weight < MIN_FAILURE_WEIGHT:
            return 0
        log_posterior = self.log_likelihood + _LOG_PRIOR
        posterior = np.exp(log_posterior - log_posterior.max())
        success = _compute_success_probabilities(min_updates) @ (posterior / posterior.sum())
        return int((success < 1 - MAX_LOSS_PROBABILITY).sum())


@lru_cache(maxsize=64)
def _compute_success_probabilities(min_updates: int) -> Floats:
    """Return `[extra, rate]`: the probability of n updates from n + extra learners."""
    # The failures before the n-th success have a negative binomial distribution.
    extra = np.arange(1, max(2, min_updates // 2))[:, None]
    ratios = np.log((min_updates + extra - 1) / extra * FAILURE_RATES)
    first = min_updates * np.log1p(-FAILURE_RATES)
    success: Floats = np.exp(np.vstack([first, ratios]).cumsum(axis=0)).cumsum(axis=0)
    return success


@lru_cache(maxsize=256)
def _compute_binomial_probabilities(selected_count: int, max_failures: int) -> Floats:
    """Return `[failures, rate]`: the probability of 0 to `max_failures` failures."""
    failures = np.arange(1, max_failures + 1)[:, None]
    ratios = np.log((selected_count - failures + 1) / failures * FAILURE_RATES / (1 - FAILURE_RATES))
    probabilities: Floats = np.exp(
        np.vstack([selected_count * np.log1p(-FAILURE_RATES), ratios]).cumsum(axis=0)
    )
    return probabilities
