"""A search over cell loads that needs no network: the rule that `sac` has to beat."""

import numpy as np

from airtakt.core.arrays import Ints
from airtakt.core.features.finish_times import FinishTimes, compute_warm_up_order, estimate_finish_times
from airtakt.core.features.situation import Situation
from airtakt.core.selection import compute_cumulative_cell_load, scores_for
from airtakt.policy.base import Proposal

RETRY_ROUNDS, RETRY_PERIOD = (5, 6, 15), 30
"""Rounds that balance the cells again, because estimates improve and conditions change."""
LOADED_CELL_SHARE = 0.25
"""A selection loads a cell if it has this fraction of n more learners there than the balanced one."""
SPARE_SHARE = 0.5
"""Over-selection as a fraction of n if rounds consist of compute time only, where spares delay no one."""


class CellSearch:
    """Runs `sac`'s warm-up trials, then repeats the fastest one or balances the cells by finish time."""

    name = "cell-search"
    needs_radio = True

    def propose(self, situation: Situation, *, explore: bool = False) -> Proposal:
        """Select n learners in the warm-up, and then add spares against stragglers and compute jitter."""
        times, count = estimate_finish_times(situation), situation.request.min_updates
        # The floor's turns would confound the comparison of trial rounds.
        warm_up_order = compute_warm_up_order(situation, times, runs_trials=situation.queues is None)
        if warm_up_order is not None:
            return Proposal(scores_for(warm_up_order.argsort(kind="stable"), count))
        compute_share = float(np.median(times.compute_s / times.shared_s))
        uses_spares = situation.queues is not None or compute_share > 0.5
        spare_count = round(SPARE_SHARE * count * compute_share) if uses_spares else 0
        count += max(spare_count, situation.job.failures.compute_extra_count(count))
        return Proposal(scores_for(_rank_learners(situation, times), count))


def _rank_learners(situation: Situation, times: FinishTimes) -> Ints:
    cell = situation.cell
    if situation.queues is not None:  # Balance the cells around the learners that the floor will add.
        is_optional = situation.queues < 1
        queue_s = compute_cumulative_cell_load(times.airtime.airtime_s, cell, times.shared_s * is_optional)
        return np.lexsort((times.compute_s + queue_s, is_optional))
    best_log_s = situation.history["best_log_s"]
    in_best_round = best_log_s == np.fmin.reduce(best_log_s)
    excess_counts = np.bincount(cell, in_best_round) - np.bincount(cell, times.finish_s <= times.round_s)
    loads_a_cell = excess_counts.max() >= max(LOADED_CELL_SHARE * situation.request.min_updates, 1)
    if loads_a_cell and situation.job.counters.finished_rounds % RETRY_PERIOD not in RETRY_ROUNDS:
        return np.lexsort((times.finish_s, ~in_best_round))
    return times.finish_s.argsort(kind="stable")
