"""Communication service availability (Ganjalizadeh et al., eq. 4 to 6): the counters of a site's flows.

A flow is one device and direction. Each of its sources reports observed time and outages on the flow's
timeline. The counters hold their union, so that a second source neither hides a loss nor counts it twice.
"""

from collections.abc import Callable, Sequence
from math import nan

import numpy as np

from airtakt.core.arrays import (
    Bools,
    Floats,
    Ints,
    State,
    argsort_by_key_and_time,
    extract_state,
    merge_states,
    reindex_records,
)
from airtakt.core.inventory import Requirement
from airtakt.core.records import make_default_record, restore_records
from airtakt.core.reductions import count_true, has_all
from airtakt.core.state.intervals import Intervals, IntervalUnion, subtract_intervals
from airtakt.core.telemetry import MIN_WALL_CLOCK_S, Direction

DIRECTIONS = len(Direction)
WINDOW_BUCKETS = 30
MAX_HANDOVER_S = 600.0
"""A new source that starts this close to the end of a rebased timeline is assumed to share its clock."""

DEFAULT_FLOW_RECORD = make_default_record(
    {
        "packets": 0,
        "missed": 0,
        "outages": 0,
        "observed_s": 0.0,
        "downtime_s": 0.0,
        "in_maintenance": False,
        "has_open_source": False,
        "clock_offset_s": 0.0,  # The timeline minus the timestamps of the source that was rebased last.
        "bucket": np.full(WINDOW_BUCKETS, -1),
        "bucket_downtime_s": np.zeros(WINDOW_BUCKETS),
    }
)


class Availability:
    """Counters for every flow of the URLLC devices. Flow `3 * device + direction` is a row of `flows`."""

    def __init__(self, window_s: float) -> None:
        self.window_s = window_s
        self.downtime_listeners: list[Callable[[Intervals], None]] = []
        """Receive new downtime on each flow's observed-time clock, which is its `observed_s` counter."""
        self.flows = np.full(0, DEFAULT_FLOW_RECORD)
        self._unions = {name: IntervalUnion() for name in ("packets", "missed", "observed", "downtime")}
        self.reindex(np.zeros(0, int), [])

    def reindex(self, previous_indices: Ints, requirements: Sequence[Requirement]) -> Ints:
        """Apply an inventory change: device i had index `previous_indices[i]`, or is new if that is -1.

        Return the new index of each previous flow, which is negative if it was removed.
        """
        new_devices = np.full(len(self.flows) // DIRECTIONS, -1)
        new_devices[previous_indices[previous_indices >= 0]] = (previous_indices >= 0).nonzero()[0]
        new_flows: Ints = np.add.outer(new_devices * DIRECTIONS, np.arange(DIRECTIONS)).ravel()
        for union in self._unions.values():
            union.reindex(new_flows, len(previous_indices) * DIRECTIONS)
        self.flows = reindex_records(
            self.flows.reshape(-1, DIRECTIONS), previous_indices, DEFAULT_FLOW_RECORD
        ).ravel()
        self.bound_s = np.array(
            [
                (
                    requirement.delay_bound_s,
                    requirement.downlink_delay_bound_s or requirement.delay_bound_s,
                    requirement.delay_bound_s,
                )
                for requirement in requirements
            ]
        ).ravel()
        self.survival_s = np.repeat([requirement.survival_time_s for requirement in requirements], DIRECTIONS)
        self.period_s = np.repeat([requirement.period_s or nan for requirement in requirements], DIRECTIONS)
        self.required = np.repeat([requirement.availability for requirement in requirements], DIRECTIONS)
        self.error_budget_ratio = np.maximum(1 - self.required, 1e-9)
        """The tolerated downtime per observed second, which is positive even if `required` is 1."""
        self.sensitivity = np.repeat([requirement.sensitivity for requirement in requirements], DIRECTIONS)
        return new_flows

    def export_state(self) -> State:
        """Return a copy of the counters and of the counted time. The keys are part of the state format."""
        unions = {f"counted_{name}": union.export_state() for name, union in self._unions.items()}
        return {"flows": self.flows.copy(), **merge_states(**unions)}

    def restore(self, state: State) -> None:
        """Invert `export_state`. Call `reindex` afterwards to match the flows to the inventory."""
        self.flows = restore_records(state["flows"], DEFAULT_FLOW_RECORD)
        for name, union in self._unions.items():
            union.restore(extract_state(state, f"counted_{name}"), len(self.flows))

    def join_timelines(self, flow: Ints, first_s: Floats, last_s: Floats) -> Floats:
        """Return each timeline's offset from a new source, whose packets span `first_s` to `last_s`."""
        observed, offset_s = self._unions["observed"], self.flows["clock_offset_s"][flow]
        has_open_source = self.flows["has_open_source"][flow]
        lead_s = np.where(has_open_source, last_s, first_s) - observed.end_s[flow]
        offset_s *= np.abs(lead_s + offset_s) < np.minimum(np.abs(lead_s), MAX_HANDOVER_S)
        # Consecutive captures with relative timestamps cover different times, even if they all start at 0.
        is_appended = (first_s < MIN_WALL_CLOCK_S) & ~has_open_source
        if np.count_nonzero(is_appended & np.isfinite(observed.end_s[flow])):
            counted, end_s = observed.get_intervals(), np.full(len(self.flows), -np.inf)
            np.maximum.at(
                end_s, counted.flow, np.where(counted.end_s < MIN_WALL_CLOCK_S, counted.end_s, -np.inf)
            )
            offset_s = np.where(is_appended, np.maximum(end_s[flow] - first_s, 0), offset_s)
            self.flows["clock_offset_s"][flow] = offset_s
        return offset_s

    def add_packets(self, spans: Intervals, counts: Ints) -> None:
        """Count the packets that were sent in `spans`, at most one per flow."""
        counts = self._unions["packets"].add_counts(spans, counts)
        self.flows["packets"][spans.flow] += counts * ~self.flows["in_maintenance"][spans.flow]
        self.flows["has_open_source"][spans.flow] = True

    def add_missed(self, spans: Intervals, counts: Ints) -> None:
        """Count the missed packets that were sent in `spans`."""
        if not has_all(is_missed := counts > 0):
            spans, counts = spans.take(is_missed), counts[is_missed]
        counts = self._unions["missed"].add_counts(spans, counts)
        np.add.at(self.flows["missed"], spans.flow, counts * ~self.flows["in_maintenance"][spans.flow])

    def find_reported(self, spans: Intervals) -> Bools:
        """Return a mask of the `spans` for which any source has reported packets."""
        return self._unions["packets"].find_overlaps(spans)

    def add_time(self, observed: Intervals, outages: Intervals, unobserved: Intervals) -> None:
        """Count the `observed` time, one interval per flow in ascending order, and the `outages` in it.

        An outage may start before the observed time. Time in `unobserved` counts for neither.
        """
        flows = self.flows
        is_counted = (observed.end_s > observed.start_s) & ~flows["in_maintenance"][observed.flow]
        if (row_count := count_true(is_counted)) < len(is_counted):
            if not row_count:
                return
            observed = observed.take(is_counted)
        parts = subtract_intervals(observed, unobserved)[0] if len(unobserved.flow) else observed
        parts = self._unions["observed"].add(parts)[0]
        np.add.at(flows["observed_s"], parts.flow, parts.end_s - parts.start_s)
        if len(outages.flow):
            self._add_outages(observed, outages, unobserved)

    def compute_windowed(self) -> Floats:
        """Return each flow's availability over its last `window_s` of observed time, or NaN if unobserved."""
        width_s, observed_s = self.window_s / WINDOW_BUCKETS, self.flows["observed_s"]
        oldest_bucket = np.maximum(observed_s // width_s - WINDOW_BUCKETS + 1, 0)
        in_window = self.flows["bucket"] >= oldest_bucket[:, None]
        return compute_availability(
            self.flows["bucket_downtime_s"].sum(axis=1, where=in_window), observed_s - oldest_bucket * width_s
        )

    def compute_cumulative(self) -> Floats:
        """Return each flow's availability over its total observed time, or NaN if unobserved."""
        return compute_availability(self.flows["downtime_s"], self.flows["observed_s"])

    def _add_outages(self, observed: Intervals, outages: Intervals, unobserved: Intervals) -> None:
        flows, union = self.flows, self._unions["downtime"]
        row = np.minimum(observed.flow.searchsorted(outages.flow), len(observed.flow) - 1)
        downtime = Intervals(outages.flow, outages.start_s + self.survival_s[outages.flow], outages.end_s)
        start_s = np.maximum(downtime.start_s, observed.start_s[row])
        rows = ((observed.flow[row] == outages.flow) & (downtime.end_s > start_s)).nonzero()[0]
        if not len(rows):
            return
        rows = rows[argsort_by_key_and_time(downtime.flow[rows], start_s[rows])]
        downtime, parts = downtime.take(rows), Intervals(downtime.flow, start_s, downtime.end_s).take(rows)
        is_new = ~union.find_overlaps(downtime)
        if len(unobserved.flow):
            parts, rows = subtract_intervals(parts, unobserved)
            is_new &= np.bincount(rows, minlength=len(is_new)) > 0
        np.add.at(flows["outages"], downtime.flow[is_new], 1)

        flow, start_s, end_s = union.add(parts)[0]
        if not len(flow):
            return
        np.add.at(flows["downtime_s"], flow, end_s - start_s)
        shift_s = np.maximum(
            flows["observed_s"][flow] - observed.end_s[observed.flow.searchsorted(flow)], -start_s
        )
        shifted = Intervals(flow, start_s + shift_s, end_s + shift_s)
        self._add_to_window(*shifted)
        for listener in self.downtime_listeners:
            listener(shifted)

    def _add_to_window(self, flow: Ints, from_s: Floats, until_s: Floats) -> None:
        """Distribute intervals, in observed-time coordinates, over the ring buffer of buckets."""
        width_s = self.window_s / WINDOW_BUCKETS
        last = (until_s // width_s).astype(int)
        counts = np.minimum(last - (from_s // width_s).astype(int) + 1, WINDOW_BUCKETS)
        span = np.arange(len(flow)).repeat(counts)
        bucket = last[span] - (np.arange(len(span)) - (counts.cumsum() - counts)[span])
        overlap_s = np.minimum(until_s[span], (bucket + 1) * width_s) - np.maximum(
            from_s[span], bucket * width_s
        )
        index = (flow[span], bucket % WINDOW_BUCKETS)
        stored_buckets, downtime_s = self.flows["bucket"], self.flows["bucket_downtime_s"]
        previous_buckets = stored_buckets[index]
        np.maximum.at(stored_buckets, index, bucket)
        downtime_s[index] *= stored_buckets[index] == previous_buckets
        np.add.at(downtime_s, index, overlap_s * (stored_buckets[index] == bucket))


def compute_availability(downtime_s: Floats, observed_s: Floats) -> Floats:
    """Return 1 - `downtime_s` / `observed_s`, clipped to [0, 1], or NaN where `observed_s` is 0."""
    availability: Floats = np.minimum(
        np.maximum(1 - downtime_s / np.where(observed_s > 0, observed_s, nan), 0.0), 1.0
    )
    return availability
