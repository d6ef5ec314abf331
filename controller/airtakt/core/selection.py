"""Conversion between continuous scores and device selections."""

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.reductions import count_true

OVERDUE_QUEUE = 2.0
"""From this floor queue length a round gives up its over-selection, so that no other learner can overtake."""


def ranked(scores: Floats) -> Ints:
    """Return indices by descending score. Ties keep their order, and NaN sorts last."""
    return (-scores).argsort(kind="stable")


def select_devices(scores: Floats, min_updates: int) -> Ints:
    """Return the devices with score >= 0, and at least `min_updates` (Ganjalizadeh et al., eq. 13).

    Indices are in descending score order. Unlike the published equation, a tie at rank n adds no devices.
    """
    return ranked(scores)[: max(min_updates, count_true(scores >= 0.0))]


def find_due_learners(queues: Floats) -> Ints:
    """Return the indices of the learners that are due under the participation floor, longest queue first."""
    return ranked(queues)[: count_true(queues >= 1.0)]


def scores_for(order: Ints, count: int) -> Floats:
    """Return scores in (-1, 1) that select the first `count` devices of `order`, a ranking of all."""
    scores = np.empty(len(order))
    scores[order] = (count - 0.5 - np.arange(len(order))) / len(order)
    return scores


def compute_cumulative_cell_load(cost: Floats, cell: Ints, priority: Floats) -> Floats:
    """Return each device's cumulative `cost` within its cell, summed in ascending `priority` order."""
    order = np.lexsort((priority, cell))
    sorted_cost, sorted_cell = cost[order], cell[order]
    total = np.add.accumulate(sorted_cost)
    load = np.empty(len(cost))
    load[order] = total - (total - sorted_cost)[sorted_cell.searchsorted(sorted_cell)]
    return load


def estimate_uncontended_airtime_s(elapsed_s: Floats, cell: Ints) -> Floats:
    """Return the duration of each transfer without contention, by inverting processor sharing.

    Assumes that transfers started together and shared their cell equally. NaN marks an unfinished transfer.
    """
    order = np.lexsort((elapsed_s, cell))
    sorted_s, sorted_cell = elapsed_s[order], cell[order]
    first_rows, rows = sorted_cell.searchsorted(sorted_cell), np.arange(len(cell))
    since_previous_s = np.where(rows > first_rows, sorted_s - sorted_s[rows - 1], sorted_s)
    service_s = np.empty(len(cell))
    service_s[order] = since_previous_s / (sorted_cell.searchsorted(sorted_cell, "right") - rows)
    is_unfinished = np.isnan(elapsed_s)
    service_s[is_unfinished] = 0.0
    return np.where(is_unfinished, np.nan, compute_cumulative_cell_load(service_s, cell, elapsed_s))
