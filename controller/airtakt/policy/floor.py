"""The participation floor: a virtual queue per learner guarantees a minimum share of counted updates.

A learner's queue grows by its share in each round for which it is eligible, and decreases by one when its
update is counted. A learner is due once its queue would reach one.
"""

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, fill_nan
from airtakt.core.features.situation import MAX_BACKOFF_EXPONENT, Situation
from airtakt.core.reductions import has_all, has_any
from airtakt.core.selection import compute_cumulative_cell_load
from airtakt.core.state.jobs import Job

DEFAULT_SHARE = 0.1
UTILITY_GAIN = 4.0
"""Additional shares for a learner with twice the mean utility."""
NOVELTY_GAIN = 2.0
"""Additional shares for a learner of median airtime that has never been selected."""
MAX_TOTAL_SHARE = 0.5


def compute_next_queues(situation: Situation, share: float | None) -> Floats:
    """Return the eligible learners' queues with this round's arrivals. `share=None` is the default share."""
    capacity, history = situation.request.min_updates / len(situation), situation.history
    share = min(DEFAULT_SHARE, capacity / 2) if share is None else min(share, capacity)
    queues = history["queue"]
    if situation.job.counters.open_round >= 0:  # That round expires, and counts as its learners' turn.
        queues = np.where(history["selected"], np.maximum(queues - 1, 0), queues)
    if has_any(is_new := np.isnan(queues)):
        queues = np.where(is_new, _compute_initial_queues(situation), queues)
    next_queues: Floats = queues + share + _compute_extra_share(situation, share)
    return next_queues


def dequeue_learners(job: Job, counted: Ints) -> None:
    """Decrement the queues of the learners in `counted`."""
    queues = job.learners["queue"]
    queues[counted] = np.maximum(queues[counted] - 1, 0)


def apply_backoff(job: Job, failed: Ints) -> None:
    """Apply exponential backoff to `failed`, so that one unresponsive device cannot block training."""
    exponents = np.minimum(job.learners["timeouts"][failed] - 1, MAX_BACKOFF_EXPONENT)
    job.learners["queue"][failed] = 1 - 2.0**exponents


def insert_due_learners(situation: Situation, selected: Ints, due: Ints, min_count: int) -> Ints:
    """Return `min_count` learners including all of `due`, so that few others can overtake a due one.

    `selected` is in descending score order, and due learners replace its last entries. It is returned
    unchanged, with any over-selection, if it contains all due learners and none of them has ever been
    selected without being counted.
    """
    is_due: Bools = np.zeros(len(situation), bool)
    is_due[due] = True
    others, history = selected[~is_due[selected]], situation.history
    always_counted = has_all(history["rounds_selected"][due] == history["rounds_counted"][due])
    if len(others) + len(due) == len(selected) and always_counted:
        return selected
    return np.concatenate([due, others[: min_count - len(due)]])


def _compute_initial_queues(situation: Situation) -> Floats:
    """Return staggered initial queues, so that each cell's learners become due fastest first.

    The slowest learners of all cells then share one round, which keeps the other rounds short.
    """
    rank = compute_cumulative_cell_load(np.ones(len(situation)), situation.cell, situation.airtime_s)
    initial_queues: Floats = 1 - (rank - 0.5) / situation.cell_sizes[situation.cell]
    return initial_queues


def _compute_extra_share(situation: Situation, share: float) -> Floats:
    """Return additional shares for learners with more examples or a higher loss.

    Fast learners that were never selected also get more, since the model has not seen their data. All shares
    sum to at most n, so no learner's report can reduce another's base share.
    """
    utility: Floats | float = 1.0
    for reported in (situation.history["samples"], situation.history["loss"]):
        if has_any(positive := reported > 0.0):
            utility = utility * fill_nan(np.maximum(reported, 0.0) / reported[positive].mean(), 1.0)
    gain = np.zeros(len(situation)) + UTILITY_GAIN * (utility - 1.0)
    if has_any(never_selected := situation.history["rounds_selected"] == 0):
        airtime_s = situation.airtime_s
        gain[never_selected] = (
            NOVELTY_GAIN * (np.sort(airtime_s)[len(airtime_s) // 2] / airtime_s[never_selected]) ** 2
        )
    requested = np.maximum(np.minimum(gain * share, MAX_TOTAL_SHARE - share), 0.0)
    spare_capacity = max(situation.request.min_updates - share * len(situation), 0)
    total = np.add.reduce(requested)
    extra: Floats = requested * (spare_capacity / total) if total > spare_capacity else requested
    return extra
