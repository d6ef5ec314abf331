"""When each learner would deliver its update, and the fixed rankings that are derived from that."""

from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.features.airtime import Airtime, estimate_airtime
from airtakt.core.features.situation import Situation, impute_median
from airtakt.core.selection import compute_cumulative_cell_load

DEFAULT_LOG_COMPUTE_S = -3.0
COARSE_WARM_UP_ROUNDS = 2
"""Warm-up rounds without reference SINR, where link quality is observable only under learning load."""
MAX_TRIALS, MAX_CELLS_FOR_TRIALS = 3, 6
MAX_WARM_UP_ROUNDS = COARSE_WARM_UP_ROUNDS + MAX_TRIALS
TRIAL_LOAD_FACTOR = 7.0
"""In a warm-up trial, the probed cell receives this multiple of the load of the other cells."""
TRIAL_HEADROOM = 2.5
"""A trial runs only if this multiple of the best round duration is below the timeout."""


class FinishTimes(NamedTuple):
    """Estimates per eligible learner. Compute time delays only its learner, and airtime its whole cell."""

    airtime: Airtime
    compute_s: Floats
    shared_s: Floats
    """The learner's round trip if the cells share n learners with its airtime equally."""
    queue_s: Floats
    """The airtime of the learner and of all in its cell with a lower `shared_s`."""
    finish_s: Floats
    """`compute_s + queue_s`."""
    round_s: float
    """The n-th smallest `finish_s`."""


def estimate_finish_times(situation: Situation) -> FinishTimes:
    """Estimate finish times from radio reports, payload sizes and measured compute times."""
    airtime, cell, n = estimate_airtime(situation), situation.cell, situation.request.min_updates
    compute_s = np.exp(impute_median(situation.transfer_mean("log_compute_s"), DEFAULT_LOG_COMPUTE_S))
    shared_s = airtime.airtime_s * n / len(situation.cell_sizes) + compute_s
    queue_s = compute_cumulative_cell_load(airtime.airtime_s, cell, shared_s)
    finish_s = compute_s + queue_s
    return FinishTimes(
        airtime, compute_s, shared_s, queue_s, finish_s, finish_s.item(finish_s.argsort()[n - 1])
    )


def compute_warm_up_order(situation: Situation, times: FinishTimes, *, runs_trials: bool) -> Floats | None:
    """Return the sort key of a job's warm-up round, lowest first, or None after the warm-up.

    A job starts with balanced cells. With `runs_trials` it then loads the least explored cells one at a time.
    """
    best_log_s, cell = situation.history["best_log_s"], situation.cell
    finished_rounds, cell_count = situation.job.counters.finished_rounds, len(situation.cell_sizes)
    if finished_rounds >= MAX_WARM_UP_ROUNDS:
        return None
    lacks_reference = np.isnan(situation.link_mean("reference_sinr_db")).all()
    trial = finished_rounds - (COARSE_WARM_UP_ROUNDS if lacks_reference else 1)
    if trial < 0:
        return times.finish_s
    if not (
        runs_trials
        and 1 < cell_count <= MAX_CELLS_FOR_TRIALS
        and trial < min(cell_count, MAX_TRIALS)
        and np.exp(np.fmin.reduce(best_log_s)) * TRIAL_HEADROOM < situation.request.timeout_s
    ):
        return None
    exploration_score = np.where(np.isnan(best_log_s), 1, 0.01) / (1 + (times.finish_s / times.round_s) ** 2)
    is_probed = cell == np.bincount(cell, exploration_score).argmax()
    return times.compute_s + np.where(is_probed, times.queue_s / TRIAL_LOAD_FACTOR, times.queue_s)
