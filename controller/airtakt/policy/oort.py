"""Oort, as a baseline: Lai et al., "Oort: Efficient Federated Learning via Guided Participant Selection".

It prefers learners with a high training loss, and penalizes those slower than a preferred round duration.
Constants and scaling are those of the authors' release. One deviation: a learner reports its mean loss, where
Oort uses the root mean square over its examples.
"""

from collections import deque

import numpy as np

from airtakt.core.arrays import Bools, Floats, fill_nan
from airtakt.core.features.situation import Situation, impute_median
from airtakt.core.selection import ranked, scores_for
from airtakt.policy.base import Proposal, make_round_rng

INITIAL_EXPLORATION, EXPLORATION_DECAY, MIN_EXPLORATION = 0.9, 0.98, 0.2
STRAGGLER_PENALTY = 2.0
UTILITY_CLIP, CUT_OFF = 0.95, 0.95
PACER_ROUNDS, PACER_STEP = 20, 0.1


class Pacer:
    """The preferred round duration, as a quantile of the learners' durations. Increases when utility drops.

    This is Oort's only state. It is updated once per round, regardless of the number of calls.
    """

    def __init__(self) -> None:
        self.quantile = PACER_STEP
        self._utilities: deque[float] = deque(maxlen=2 * PACER_ROUNDS)
        self._rounds = 0

    def observe(self, rounds: int, last_rounds_utility: float) -> None:
        """Record the last round's utility. Does nothing if `rounds` equals that of the previous call."""
        if rounds == self._rounds:
            return
        self._rounds = rounds
        self._utilities.append(last_rounds_utility)
        if rounds % PACER_ROUNDS == 0 and len(self._utilities) == self._utilities.maxlen:
            earlier, recent = np.reshape(self._utilities, (2, -1)).sum(axis=1)
            if recent < earlier:
                self.quantile = min(self.quantile + PACER_STEP, 1.0)


class Oort:
    """Selects `count` learners, or `min_updates` if `count` is None."""

    needs_radio = False

    def __init__(self, count: int | None = None, seed: int = 0) -> None:
        self.name = "oort" if count is None else f"oort:{count}"
        self.count, self.seed, self.pacer = count, seed, Pacer()

    def propose(self, situation: Situation, *, explore: bool = False) -> Proposal:
        """Select previously used learners by utility, and unexplored learners by inverse airtime."""
        history, rounds = situation.history, situation.job.counters.planned_rounds
        statistical = impute_median(history["samples"], 1) * impute_median(history["loss"], 1)
        self.pacer.observe(rounds, float(statistical[history["counted"]].sum()))

        count = min(self.count or situation.request.min_updates, len(situation))
        explored: Bools = history["rounds_selected"] > 0
        exploration = max(INITIAL_EXPLORATION * EXPLORATION_DECAY**rounds, MIN_EXPLORATION)
        exploit_count = min(
            max(int(count * (1 - exploration)), count - int((~explored).sum())), int(explored.sum())
        )

        # Sorting by weight over an exponential draw samples in proportion to weight, without replacement.
        draw = make_round_rng(situation.request, self.seed).exponential(size=len(situation))
        priority = np.zeros(len(situation))
        if exploit_count:
            utility = np.where(explored, self._compute_utility(situation, statistical, explored), -1)
            admitted = explored & (utility >= CUT_OFF * np.sort(utility)[-exploit_count])
            priority[ranked(np.where(admitted, utility / draw, -1))[:exploit_count]] = 1
        priority[ranked(np.where(explored, -1, 1 / situation.airtime_s / draw))[: count - exploit_count]] = 1
        return Proposal(scores_for(ranked(priority), count))

    def _compute_utility(self, situation: Situation, statistical: Floats, explored: Bools) -> Floats:
        min_utility = statistical[explored].min()
        clipped = np.minimum(statistical, np.quantile(statistical[explored], UTILITY_CLIP))
        scaled = (clipped - min_utility) / max(np.ptp(statistical[explored]), 1e-12)
        last_round = np.maximum(situation.history["last_round"] + 1, 1)
        staleness = np.sqrt(0.1 * np.log(situation.job.counters.planned_rounds + 1) / last_round)

        duration_s = np.maximum(
            fill_nan(situation.transfer_mean("total_s"), situation.request.timeout_s), 1e-6
        )
        preferred_s = np.quantile(duration_s[explored], self.pacer.quantile)
        utility: Floats = (scaled + staleness) * np.minimum(preferred_s / duration_s, 1) ** STRAGGLER_PENALTY
        return utility
