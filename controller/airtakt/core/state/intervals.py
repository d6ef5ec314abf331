"""Set operations on the time intervals of many flows at once."""

from math import inf
from typing import NamedTuple, Self

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, State, find_run_bounds
from airtakt.core.reductions import has_any

MAX_STORED_INTERVALS = 4096
"""The history of an `IntervalUnion`, in addition to each flow's latest interval."""


class Intervals(NamedTuple):
    """Time intervals of flows. A flow may have several."""

    flow: Ints
    start_s: Floats
    end_s: Floats

    def take(self, rows: Ints | Bools | slice) -> Self:
        """Return the selected `rows`."""
        return type(self)(self.flow[rows], self.start_s[rows], self.end_s[rows])


NO_INTERVALS = Intervals(np.zeros(0, np.intp), np.zeros(0), np.zeros(0))


def join_intervals(*parts: Intervals) -> Intervals:
    """Concatenate `parts` in order."""
    return Intervals(*map(np.concatenate, zip(*parts, strict=True)))


def merge_intervals(intervals: Intervals) -> Intervals:
    """Return the union of `intervals` as disjoint intervals, sorted by flow and time."""
    flow, time_s, order = _sort_endpoints(intervals)
    change = np.where(order < len(intervals.flow), 1, -1)
    depth = change.cumsum()
    is_start = (depth == 1) & (change == 1)
    return Intervals(flow[is_start], time_s[is_start], time_s[depth == 0])


def subtract_intervals(intervals: Intervals, removed: Intervals) -> tuple[Intervals, Ints]:
    """Return the parts of the disjoint `intervals` outside `removed`, and the row that each is part of."""
    row_count = len(intervals.flow)
    flow, time_s, order = _sort_endpoints(join_intervals(intervals, removed))
    # The running sum is row + 1 inside only that row, and not positive anywhere else.
    weights = np.concatenate([np.arange(1, row_count + 1), np.full(len(removed.flow), -row_count)])
    level = np.concatenate([weights, -weights])[order].cumsum()
    kept = ((level[:-1] > 0) & (time_s[1:] > time_s[:-1])).nonzero()[0]
    return Intervals(flow[kept], time_s[kept], time_s[kept + 1]), level[kept] - 1


def _sort_endpoints(intervals: Intervals) -> tuple[Ints, Floats, Ints]:
    """Sort the starts and ends by flow and time. At equal times, starts come first."""
    flow, time_s = (
        np.concatenate([intervals.flow, intervals.flow]),
        np.concatenate([intervals.start_s, intervals.end_s]),
    )
    order = np.lexsort((time_s, flow))
    return flow[order], time_s[order], order


class IntervalUnion:
    """The time that has been counted for each flow, so that no second source counts it again.

    Its history is bounded: time that has been evicted counts again. The arguments of its methods must be
    disjoint and sorted by time within each flow. Intervals after `end_s` need no search.
    """

    def __init__(self) -> None:
        self.end_s: Floats = np.zeros(0)
        """The end of each flow's latest interval."""
        self._chunks, self._row_count = [NO_INTERVALS], 0

    def add(self, intervals: Intervals) -> tuple[Intervals, Ints | None]:
        """Add `intervals`. Return their new parts and each part's row, or None if all of them are new."""
        flow, start_s, end_s = intervals
        previous_end_s, rows = self.end_s[flow], None
        if has_any(start_s < previous_end_s):
            intervals, rows = subtract_intervals(intervals, self.get_intervals())
        np.maximum.at(self.end_s, flow, end_s)
        self._chunks.append(intervals)
        self._row_count += len(intervals.flow) + 8  # A chunk has overhead even if it is empty.
        if self._row_count > MAX_STORED_INTERVALS + 4 * len(self.end_s):
            self.get_intervals()
        return intervals, rows

    def add_counts(self, intervals: Intervals, counts: Ints) -> Ints:
        """Add `intervals`, and return their `counts` in proportion to the time that is new."""
        parts, rows = self.add(intervals)
        if rows is None:
            return counts
        new_s = np.bincount(rows, parts.end_s - parts.start_s, len(counts))
        new_counts: Ints = np.rint(counts * new_s / np.maximum(intervals.end_s - intervals.start_s, 1e-9))
        return new_counts.astype(int)

    def find_overlaps(self, intervals: Intervals) -> Bools:
        """Return a mask of the `intervals` that contain counted time."""
        overlaps: Bools = intervals.start_s < self.end_s[intervals.flow]
        if has_any(is_uncertain := overlaps & (intervals.end_s < self.end_s[intervals.flow])):
            uncertain = intervals.take(is_uncertain)
            parts, rows = subtract_intervals(uncertain, self.get_intervals())
            new_s = np.bincount(rows, parts.end_s - parts.start_s, len(uncertain.flow))
            overlaps[is_uncertain] = new_s < uncertain.end_s - uncertain.start_s
        return overlaps

    def get_intervals(self) -> Intervals:
        """Return the stored intervals, after merging them and evicting the oldest."""
        if len(self._chunks) > 1:
            merged = merge_intervals(join_intervals(*self._chunks))
            if len(merged.flow) > MAX_STORED_INTERVALS:
                _, last_rows = find_run_bounds(merged.flow)
                rows = np.arange(len(merged.flow))
                rank_from_latest = last_rows[last_rows.searchsorted(rows)] - rows
                kept = rank_from_latest.argsort(kind="stable")[: MAX_STORED_INTERVALS + len(last_rows)]
                merged = merged.take(np.sort(kept))
            self._chunks, self._row_count = [merged], 0
        return self._chunks[0]

    def reindex(self, new_flows: Ints, flow_count: int) -> None:
        """Renumber flow i as `new_flows[i]`, or delete it if that is negative."""
        intervals = self.get_intervals()
        intervals = intervals._replace(flow=new_flows[intervals.flow])
        self._set_intervals(intervals.take(intervals.flow >= 0), flow_count)

    def export_state(self) -> State:
        """Return the stored intervals. The keys are part of the state format."""
        flow, start_s, end_s = self.get_intervals()
        return {"flow": flow, "start_s": start_s, "end_s": end_s}

    def restore(self, state: State, flow_count: int) -> None:
        """Invert `export_state`. An empty `state` gives an empty union."""
        intervals = Intervals(state["flow"], state["start_s"], state["end_s"]) if state else NO_INTERVALS
        self._set_intervals(intervals, flow_count)

    def _set_intervals(self, intervals: Intervals, flow_count: int) -> None:
        self._chunks, self._row_count = [intervals], 0
        self.end_s = np.full(flow_count, -inf)
        np.maximum.at(self.end_s, intervals.flow, intervals.end_s)
