"""The set network's state with what the rest of a plan depends on: floor, codec, budgets and drift.

Its columns are those of `SET_SCHEMA`, followed by the `PLANNING` block. The feature names are part of the
schema fingerprint and must not change.
"""

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.features.finish_times import FinishTimes, estimate_finish_times
from airtakt.core.features.observation import Feature, FeatureBlock, Schema
from airtakt.core.features.set_state import DOWN, LEARNERS, UP, compute_learner_features, compute_log_ranks
from airtakt.core.features.situation import Situation
from airtakt.core.reductions import find_max, has_any
from airtakt.core.selection import OVERDUE_QUEUE, compute_cumulative_cell_load, find_due_learners
from airtakt.core.state.network import LINK_MEASURES

BUDGET_SCALE_S = 0.01
"""Budgets are encoded linearly below this magnitude, and logarithmically above it."""
_BUDGET, _COUNT = Feature(0, 2, optional=True), Feature(0, 8)
_REFERENCE_SINR, _RSRP = map(LINK_MEASURES.index, ("reference_sinr_db", "rsrp_dbm"))

PLANNING = FeatureBlock(
    {
        "log_shared": Feature(0, 0.7),
        "download_bits": Feature(1.5, 1.2, optional=True),
        "compute_drift": Feature(0, 0.4),
        "link_drift_db": Feature(0, 3),
        "cell_budget": _BUDGET,
        "neighbour_budget": _BUDGET,
        "site_budget": _BUDGET,
        "failure_weight": Feature(0, 1),
        "extra_count": _COUNT,
        # These are zero or unmeasured without the floor.
        "queue": Feature(0.5, 0.4, optional=True),
        "turn_credit": Feature(0, 0.4),
        "due": Feature(),
        "due_share": Feature(0, 0.3),
        "due_limits_count": Feature(),
        "due_extra_count": _COUNT,
        "cell_due_load": Feature(0, 0.7),
        "log_due_round": Feature(0, 0.6),
        "log_finish_after_due": Feature(0, 0.6),
        "rank_after_due": Feature(0, 0.7),
    }
)
_WITHOUT_FLOOR = dict.fromkeys(PLANNING.features, 0.0) | {"queue": np.nan}


def compute_turn_credits(queues: Floats, times: FinishTimes) -> Floats:
    """Return the accrued part of each learner's next forced turn, times the log slowdown of that turn."""
    slowdown = np.maximum(np.log(times.shared_s / times.round_s), 0.0)
    credits: Floats = np.minimum(np.maximum(queues, 0.0), 1.0) * slowdown
    return credits


def _compute_features(situation: Situation) -> Floats:
    times, failures, queues = estimate_finish_times(situation), situation.job.failures, situation.queues
    extra_count = failures.compute_extra_count(situation.request.min_updates)
    transfers, links = situation.site.history.transfers, situation.links[:, DOWN]
    compute_drift = transfers.get_last("log_compute_s")[:, 0][situation.learners] - np.log(times.compute_s)
    last, mean = links["last"], links["mean"]
    link_drift_db = np.fmin(
        last[:, _REFERENCE_SINR] - mean[:, _REFERENCE_SINR], last[:, _RSRP] - mean[:, _RSRP]
    )
    values = {
        **(
            _WITHOUT_FLOOR
            if queues is None
            else _compute_floor_features(situation, times, queues, extra_count)
        ),
        "log_shared": np.log(times.shared_s / times.round_s),
        "download_bits": situation.delta_download_bits,
        "compute_drift": compute_drift,
        "link_drift_db": link_drift_db,
        **_compute_budget_features(situation),
        "failure_weight": np.log1p(failures.failure_weight),
        "extra_count": extra_count,
    }
    # The floor's turns would confound the comparison of trial rounds.
    learners = compute_learner_features(situation, times, runs_trials=queues is None)
    return np.concatenate([learners, PLANNING.scale(len(situation), values)], axis=1)


def _compute_floor_features(
    situation: Situation, times: FinishTimes, queues: Floats, extra_count: int
) -> dict[str, Floats | float]:
    """Describe the round that the due learners cause, and where the others would finish in it."""
    cell, n, history = situation.cell, situation.request.min_updates, situation.history
    due, is_due = find_due_learners(queues)[:n], np.zeros(len(situation))
    is_due[due] = 1.0
    airtime_s, is_other = times.airtime.airtime_s, 1.0 - is_due
    due_load_s = np.bincount(cell, airtime_s * is_due)[cell]
    other_queue_s = compute_cumulative_cell_load(airtime_s * is_other, cell, times.shared_s)
    finish_s = times.compute_s + due_load_s + other_queue_s * is_other
    due_round_s = max(find_max(finish_s * is_due), times.round_s)
    return {
        "queue": queues,
        "turn_credit": compute_turn_credits(queues, times),
        "due": is_due,
        "due_share": len(due) / n,
        "due_limits_count": has_any(history["rounds_selected"][due] != history["rounds_counted"][due]),
        "due_extra_count": extra_count * (find_max(queues) < OVERDUE_QUEUE),
        "cell_due_load": due_load_s / times.round_s,
        "log_due_round": np.log(due_round_s / times.round_s),
        "log_finish_after_due": np.log(finish_s / due_round_s),
        "rank_after_due": compute_log_ranks(finish_s * is_other, n),
    }


def _compute_budget_features(situation: Situation) -> dict[str, Floats | float]:
    """Return the smallest budget among the flows that each learner's downlink and uplink interfere with."""
    network, budget = situation.site.network, np.arcsinh(situation.budget_s / BUDGET_SCALE_S)
    by_cell = np.full((2, len(network.cells) + 1), np.nan)
    np.fmin.at(by_cell[DOWN], situation.link_neighbour_cell[: len(budget)], budget[:, DOWN])
    np.fmin.at(by_cell[UP], situation.link_cell[: len(budget)], budget[:, UP])
    by_cell[:, -1] = np.nan  # The entry of devices without a reported cell.
    return {
        "cell_budget": by_cell[DOWN][situation.site_cell],
        "neighbour_budget": by_cell[UP][situation.neighbour_cell],
        "site_budget": np.fmin.reduce(budget, axis=None, initial=np.nan),
    }


EXTENDED_SET_SCHEMA = Schema(
    "extended-set", 1, {"learners": LEARNERS, "planning": PLANNING}, _compute_features
)
