"""The quantities that the paper reports. Two policies are always compared on the same episodes."""

from collections.abc import Mapping, Sequence

import numpy as np

from airtakt.core.arrays import Floats
from airtakt_twin.evaluation.episode_result import EpisodeResult
from airtakt_twin.reproduction.claims import Estimate, compute_estimate


class Measures:
    """Measures of one benchmark. All episodes must have equal round and device counts."""

    def __init__(self, results: Mapping[str, Sequence[EpisodeResult]], min_updates: int) -> None:
        self._results, self._min_updates = results, min_updates

    def compute_median_change(self, policy: str, baseline: str) -> Estimate:
        """Estimate the relative change of the median over all rounds, as in the paper's box plots."""
        policy_s, baseline_s = self._stack_field(policy, "delay_s"), self._stack_field(baseline, "delay_s")
        return compute_estimate(
            lambda indices: np.median(policy_s[indices]) / np.median(baseline_s[indices]) - 1, len(policy_s)
        )

    def compute_max_delay_s(self, policy: str) -> Estimate:
        """Return the longest round in seconds, with no interval: the bootstrap is invalid for a maximum."""
        return Estimate(float(self._stack_field(policy, "delay_s").max()))

    def compute_max_delay_change(self, policy: str, baseline: str) -> Estimate:
        """Return the relative change of the longest round from `baseline` to `policy`."""
        return Estimate(self.compute_max_delay_s(policy).value / self.compute_max_delay_s(baseline).value - 1)

    def compute_violation_share(self, policy: str) -> Estimate:
        """Estimate the share of availability samples below their requirement."""
        violated = self._compute_violations(policy)
        return compute_estimate(lambda indices: violated[indices].mean(), len(violated))

    def compute_violation_difference(self, policy: str, baseline: str) -> Estimate:
        """Estimate the violation share of `policy` minus that of `baseline`."""
        difference = self._compute_violations(policy) - self._compute_violations(baseline)
        return compute_estimate(lambda indices: difference[indices].mean(), len(difference))

    def compute_over_selection_share(self, policy: str) -> Estimate:
        """Estimate the share of rounds that select more than `min_updates` learners."""
        over_selected = self._stack_field(policy, "selected") > self._min_updates
        return compute_estimate(lambda indices: over_selected[indices].mean(), len(over_selected))

    def count_frequent_learners(self, policy: str) -> Estimate:
        """Estimate the count of learners selected in more than 90 % of the rounds."""
        shares = self._stack_field(policy, "selected_share")
        return compute_estimate(lambda indices: (shares[indices].mean(axis=0) > 0.9).sum(), len(shares))

    def compute_occasional_share(self, policy: str) -> Estimate:
        """Estimate the share of learners selected in 10 to 90 % of the rounds."""
        shares = self._stack_field(policy, "selected_share")
        return compute_estimate(
            lambda indices: (abs(shares[indices].mean(axis=0) - 0.5) <= 0.4).mean(), len(shares)
        )

    def _compute_violations(self, policy: str) -> Floats:
        return 1.0 * (self._stack_field(policy, "availability") < self._stack_field(policy, "required"))

    def _stack_field(self, policy: str, field: str) -> Floats:
        """Return `field` with one row per episode."""
        return np.array([getattr(result, field) for result in self._results[policy]])
