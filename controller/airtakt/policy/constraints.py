"""Turns a policy's scores into a selection that obeys the guard, the floor and the failure rate."""

from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.features.situation import STALE_AFTER_S, Situation
from airtakt.core.formatting import format_count, format_names
from airtakt.core.reductions import count_true, has_any
from airtakt.core.selection import OVERDUE_QUEUE, find_due_learners, ranked
from airtakt.core.state.attribution import NO_LEARNERS
from airtakt.policy.floor import insert_due_learners


class ConstrainedSelection(NamedTuple):
    """A selection, and how it differs from the proposal. Arrays hold indices of eligible learners."""

    selected: Ints
    proposed_count: int
    avoided: Ints
    added: Ints
    deferred: Ints
    reasons: list[str]


def constrain_selection(
    situation: Situation,
    scores: Floats,
    excluded: Ints,
    *,
    over_selects: bool,
    uses_radio: bool,
) -> ConstrainedSelection:
    """Return the learners of the plan.

    `excluded` is honoured in order, while `min_updates` others remain.
    If the `scores` come from radio reports (`uses_radio`), learners with stale reports are ranked last.
    """
    min_updates, queues, reasons = situation.request.min_updates, situation.queues, []
    ranking, proposed_count = ranked(scores), max(min_updates, count_true(scores >= 0.0))
    if uses_radio and has_any(is_stale := situation.has_stale_radio):
        ranking = ranking[is_stale[ranking].argsort(kind="stable")]
        names = format_names(situation.get_names(is_stale.nonzero()[0]))
        reasons.append(f"radio: ranked last, with no report for {STALE_AFTER_S:g} s: {names}")

    due = NO_LEARNERS if queues is None else find_due_learners(queues)
    avoided = deferred = NO_LEARNERS
    if len(excluded := excluded[: len(situation) - min_updates]):
        is_excluded = np.zeros(len(situation), bool)
        is_excluded[excluded] = True
        avoided, deferred = (
            ranking[:proposed_count][is_excluded[ranking[:proposed_count]]],
            due[is_excluded[due]],
        )
        ranking, due = ranking[~is_excluded[ranking]], due[~is_excluded[due]]
    due = due[:min_updates]

    extra_count = situation.job.failures.compute_extra_count(min_updates) if over_selects else 0
    selected = candidates = ranking[: max(proposed_count, min_updates + extra_count)]
    added = NO_LEARNERS
    if queues is not None and len(due):
        is_overdue = queues[due[0]] >= OVERDUE_QUEUE
        selected = insert_due_learners(
            situation, candidates, due, min_updates + extra_count * (not is_overdue)
        )
        candidate_set = set(candidates.tolist())
        added = np.array([index for index in due.tolist() if index not in candidate_set], np.intp)

    backoff_count = 0 if queues is None else count_true(situation.history["queue"] < 0.0)
    changes = (
        (len(avoided), "guard: left out {} whose rounds have harmed URLLC"),
        (len(selected) - proposed_count, "over-selection: added {}, because learners have been failing"),
        (len(added), "floor: brought in {} whose turn it is"),
        (
            len(candidates) - len(selected),
            "floor: sent to {} fewer, so that none overtakes one whose turn it is",
        ),
        (len(deferred), "floor: the guard kept out {} whose turn it is"),
        (backoff_count, "floor: {} must wait longer, after rounds that timed out"),
    )
    reasons += [text.format(format_count(count, "learner")) for count, text in changes if count > 0]
    return ConstrainedSelection(selected, proposed_count, avoided, added, deferred, reasons)
