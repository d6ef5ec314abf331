"""Follows the flows of one source: their clocks, watermarks, sequence numbers and open outages."""

from math import inf, isfinite, isnan, nan
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, State, extract_state, merge_states
from airtakt.core.records import restore_records
from airtakt.core.state.availability import Availability
from airtakt.core.state.intervals import NO_INTERVALS, Intervals, join_intervals
from airtakt.core.state.outages import get_limits_s, get_outage_start_s, process_packets
from airtakt.core.state.packet_ordering import (
    BatchClocks,
    OrderedPackets,
    find_inconsistent_runs,
    follow_peer_steps,
    limit_lead_s,
    order_packets,
    remove_duplicates,
)
from airtakt.core.state.rebasing import CLOCK_STEP_S
from airtakt.core.state.tracks import DEFAULT_TRACK_RECORD, NO_PACKET_ROWS, PacketRows
from airtakt.core.telemetry import Telemetry, UnobservedSpans

STALE_FLOW_S = 60.0
"""An aperiodic flow without packets for this long is considered stale."""
MAX_UNOBSERVED_SPANS = 100_000
"""The most spans that are kept until the watermark passes them, summed over a source's flows."""


class TrackingResult(NamedTuple):
    """The effect of one batch."""

    processed: PacketRows
    discarded_count: int
    clock_step_s: float
    """By how much the source's clock stepped."""


class FlowTracker:
    """The tracks of one source, sorted by flow. Its methods add their results to `availability`."""

    def __init__(self) -> None:
        self.tracks = np.full(0, DEFAULT_TRACK_RECORD)
        self.pending = NO_PACKET_ROWS
        """Packets after their flow's watermark, buffered because earlier packets may still arrive."""
        self._unobserved = NO_INTERVALS
        self._lead_s = nan
        """How far the newest packets of the last batch led the watermark."""
        self._has_gap = False

    def add_batch(
        self,
        rows: PacketRows,
        batch: Telemetry,
        previous_s: float,
        availability: Availability,
    ) -> TrackingResult:
        """Process `rows`, the packets of `batch`. `previous_s` is the source's watermark before it."""
        watermark_s, new_flows = batch.complete_until_s, rows.flow if len(self.pending.flow) else None
        rows = self._place_on_timelines(rows, availability)
        row_count = len(rows.flow)
        clocks = BatchClocks(self.tracks, previous_s, batch, self._lead_s)
        packets = self._order_rows(rows, clocks, availability)
        if packets and packets.has_gaps:
            follow_peer_steps(packets, self.tracks, availability)
        discarded_count = row_count - (len(packets.order) if packets else 0)
        self._follow_watermark(clocks, packets, watermark_s - previous_s, has_resent=discarded_count > 0)
        previous_s += clocks.source_step_s
        watermark_s = max(watermark_s, previous_s)

        tracks = self.tracks
        watermarks_s = watermark_s + tracks["watermark_offset_s"]
        if packets:
            self._align_watermarks(packets, new_flows, previous_s, watermarks_s)
            if previous_s == -inf and not batch.final:
                self._defer_early_flows(packets, watermarks_s, availability)
        if self._has_gap:
            self._resume_silent_flows(packets, watermarks_s, availability)
        tracks["watermark_s"] = watermarks_s
        if len(batch.unobserved):
            self._add_unobserved(batch.unobserved, availability)
        processed = self._release_packets(packets, watermarks_s, availability, is_final=False)
        return TrackingResult(processed, discarded_count, clocks.source_step_s)

    def flush(self, availability: Availability, *, is_final: bool) -> PacketRows:
        """Process the buffered packets. If `is_final`, observe each flow up to its last deadline."""
        packets = order_packets(self.pending, self.tracks, availability) if len(self.pending.flow) else None
        return self._release_packets(packets, np.full(len(self.tracks), inf), availability, is_final=is_final)

    def mark_gap(self, availability: Availability, selected: Bools | slice = slice(None)) -> None:
        """Leave the time until the next batch unobserved for the `selected` tracks. Outages stay open."""
        tracks = self.tracks
        tracks["outage_start_s"][selected] = np.where(
            self._find_outages(availability),
            self._get_outage_start_s(availability),
            tracks["outage_start_s"],
        )[selected]
        tracks["silent_since_s"][selected], tracks["is_resumed"][selected] = nan, True
        self._has_gap = True

    def close(self, availability: Availability) -> PacketRows:
        """Process the buffered packets of a source that has ended."""
        processed = self.flush(availability, is_final=True)
        self.tracks["is_closed"] = ~self._find_outages(availability)
        availability.flows["has_open_source"][self.tracks["flow"]] = False
        return processed

    def _find_outages(self, availability: Availability) -> Bools:
        is_in_outage: Bools = self.tracks["observed_until_s"] > self._get_outage_start_s(availability)
        return is_in_outage

    def count_pending(self, watermark_s: float) -> int:
        """Return how many buffered packets remain after the source's watermark reaches `watermark_s`."""
        offsets_s = self.tracks["watermark_offset_s"][self.tracks["flow"].searchsorted(self.pending.flow)]
        return int(np.count_nonzero(self.pending.sent_s > watermark_s + offsets_s))

    def get_fresh_flows(self) -> Ints:
        """Return the flows that were observed within `STALE_FLOW_S`, and whose packets are not discarded."""
        tracks = self.tracks
        is_recent = tracks["watermark_s"] < tracks["observed_until_s"] + STALE_FLOW_S
        flow: Ints = tracks["flow"][is_recent & np.isnan(tracks["discarded_s"])]
        return flow

    def reindex(self, new_flows: Ints) -> None:
        """Renumber flow i as `new_flows[i]`, or delete it if that is negative."""
        self.tracks["flow"] = flow = new_flows[self.tracks["flow"]]
        self.tracks = self.tracks[flow.argsort()[np.count_nonzero(flow < 0) :]]
        pending = self.pending._replace(flow=new_flows[self.pending.flow])
        unobserved = self._unobserved._replace(flow=new_flows[self._unobserved.flow])
        self.pending, self._unobserved = (
            pending.take(pending.flow >= 0),
            unobserved.take(unobserved.flow >= 0),
        )

    def export_state(self) -> State:
        """Return a copy of the state. The keys are part of the state format."""
        return {
            "tracks": self.tracks.copy(),
            "lead_s": np.array(self._lead_s),
            "has_gap": np.array(self._has_gap),
            **merge_states(pending=self.pending._asdict(), unobserved=self._unobserved._asdict()),
        }

    def restore(self, state: State) -> None:
        """Invert `export_state`. Every key but `tracks` is optional."""
        self.tracks = restore_records(state["tracks"], DEFAULT_TRACK_RECORD)
        self._lead_s, self._has_gap = float(state.get("lead_s", nan)), bool(state.get("has_gap", False))
        self.pending = NO_PACKET_ROWS._replace(**extract_state(state, "pending"))
        self._unobserved = NO_INTERVALS._replace(**extract_state(state, "unobserved"))

    def _get_outage_start_s(self, availability: Availability) -> Floats:
        return get_outage_start_s(self.tracks, *get_limits_s(self.tracks, availability))

    def _place_on_timelines(self, rows: PacketRows, availability: Availability) -> PacketRows:
        """Return the buffered rows and `rows`, with their flows' offsets. Creates the missing tracks."""
        if not len(rows.flow):
            return self.pending
        offsets_s = np.full(len(availability.flows), nan)
        offsets_s[self.tracks["flow"]] = self.tracks["packet_offset_s"]
        sent_s = rows.sent_s + offsets_s[rows.flow]
        if isnan(sent_s.sum()):
            first_s, last_s = np.full(len(offsets_s), inf), np.full(len(offsets_s), -inf)
            np.minimum.at(first_s, rows.flow, rows.sent_s)
            np.maximum.at(last_s, rows.flow, rows.sent_s)
            flow = (np.isnan(offsets_s) & (first_s < inf)).nonzero()[0]
            added = np.full(len(flow), DEFAULT_TRACK_RECORD)
            offsets_s[flow] = availability.join_timelines(flow, first_s[flow], last_s[flow])
            added["flow"], added["packet_offset_s"] = flow, offsets_s[flow]
            added["watermark_offset_s"] = offsets_s[flow]
            self.tracks = np.insert(self.tracks, self.tracks["flow"].searchsorted(flow), added)
            sent_s = rows.sent_s + offsets_s[rows.flow]
        rows = PacketRows(rows.flow, sent_s, rows.sequence, rows.delay_s)
        if len(self.pending.flow):
            rows = PacketRows._make(map(np.concatenate, zip(self.pending, rows, strict=True)))
        return rows

    def _order_rows(
        self, rows: PacketRows, clocks: BatchClocks, availability: Availability
    ) -> OrderedPackets | None:
        """Return `rows` in order, without clock steps and duplicates, or None if no row remains."""
        if not len(rows.flow):
            return None
        tracks = self.tracks
        packets = order_packets(rows, tracks, availability)
        runs = find_inconsistent_runs(packets, tracks, clocks.horizon_s, availability).nonzero()[0]
        if not len(runs):
            tracks["discarded_s"][packets.track] = nan
            return packets
        rows = clocks.rebase_runs(packets, runs, availability)
        availability.flows["clock_offset_s"][tracks["flow"]] = tracks["packet_offset_s"]
        tracks["discarded_s"][packets.track] = np.maximum.reduceat(rows.sent_s, packets.first_rows)
        if not len((rows := remove_duplicates(rows, tracks)).flow):
            return None
        packets = order_packets(rows, tracks, availability)
        tracks["discarded_s"][packets.track] = nan
        return packets

    def _follow_watermark(
        self, clocks: BatchClocks, packets: OrderedPackets | None, advance_s: float, *, has_resent: bool
    ) -> None:
        """Detect a step of the source's clock that no flow of this batch revealed."""
        if clocks.source_step_s or not isfinite(advance_s) or 0 <= advance_s <= CLOCK_STEP_S:
            return
        track = packets.track if packets else np.zeros(0, np.intp)
        clocks.follow_source_step(track, packets.rows.sent_s[packets.last_rows] if packets else np.zeros(0))
        tolerance_s = 0 if self._has_gap else CLOCK_STEP_S
        if not clocks.source_step_s and advance_s < -tolerance_s and not has_resent:
            clocks.apply_source_step(advance_s)

    def _align_watermarks(
        self, packets: OrderedPackets, new_flows: Ints | None, previous_s: float, watermarks_s: Floats
    ) -> None:
        """Adjust `watermarks_s` for the flows whose clocks are ahead of or behind the source's.

        `new_flows` are those of the rows that were not buffered, or None if no row was.
        """
        track, sent_s, offsets_s = packets.track, packets.rows.sent_s, self.tracks["watermark_offset_s"]
        leads_s = new_leads_s = sent_s[packets.last_rows] - watermarks_s[track]
        if new_flows is not None:
            flow = packets.rows.flow[packets.last_rows]
            new_leads_s = leads_s[np.bincount(new_flows, minlength=flow[-1] + 1)[flow] > 0]
        if not len(new_leads_s):
            return
        lead_s = max(new_leads_s.item(new_leads_s.argmin()), 0)
        limit_s = limit_lead_s(lead_s, self._lead_s)
        self._lead_s = min(lead_s, limit_s)
        lags_s = sent_s[packets.first_rows] - offsets_s[track] - previous_s
        is_ahead, is_behind = leads_s > limit_s + CLOCK_STEP_S, lags_s <= 0
        if np.count_nonzero(is_ahead | is_behind):
            shifts_s = np.where(is_behind, np.minimum(lags_s, leads_s), (leads_s - limit_s) * is_ahead)
            offsets_s[track] += shifts_s
            watermarks_s[track] += shifts_s

    def _defer_early_flows(
        self, packets: OrderedPackets, watermarks_s: Floats, availability: Availability
    ) -> None:
        """Hold back the watermarks of the flows that precede the others in a source's first batch.

        Such a flow has stopped, or its clock is behind. The next batch tells which.
        """
        track, sent_s = packets.track, packets.rows.sent_s
        flow, leads_s = self.tracks["flow"][track], sent_s[packets.last_rows] - watermarks_s[track]
        first_s = sent_s[packets.first_rows] - watermarks_s[track]
        is_early = (
            first_s[leads_s.argmax()] - first_s > availability.period_s[flow] + availability.bound_s[flow]
        )
        watermarks_s[track] += np.minimum(leads_s, 0) * is_early

    def _resume_silent_flows(
        self, packets: OrderedPackets | None, watermarks_s: Floats, availability: Availability
    ) -> None:
        """After a gap, expect the packets of periodic flows again from where the batch starts."""
        tracks, self._has_gap = self.tracks, False
        resumed_s = watermarks_s.copy()
        first_s = np.full(len(tracks), inf)
        if packets:
            first_s[packets.track] = packets.rows.sent_s[packets.first_rows]
            resumed_s += (first_s - watermarks_s).min()
        # Lost batches may have held packets after their watermarks.
        resumed_s = np.minimum(resumed_s + np.nan_to_num(self._lead_s), first_s)
        is_expected = np.isnan(tracks["silent_since_s"]) & np.isfinite(tracks["last_sent_s"])
        is_expected &= ~tracks["is_closed"] & np.isfinite(get_limits_s(tracks, availability)[1])
        resumed_s = np.maximum(resumed_s, tracks["observed_until_s"])[is_expected]
        tracks["silent_since_s"][is_expected] = tracks["observed_until_s"][is_expected] = resumed_s

    def _add_unobserved(self, spans: UnobservedSpans, availability: Availability) -> None:
        """Keep `spans` for each track, extended until the first packet after them can be overdue."""
        tracks = self.tracks
        bound_s, period_s = get_limits_s(tracks, availability)
        extension_s = np.nan_to_num(period_s) + bound_s + availability.survival_s[tracks["flow"]]
        offsets_s = tracks["watermark_offset_s"]
        rows = slice(-1 - MAX_UNOBSERVED_SPANS // max(len(tracks), 1), None)
        start_s, end_s = spans.start_s[rows, None], np.maximum(spans.end_s, spans.start_s)[rows, None]
        extension_s = extension_s * (end_s - start_s >= bound_s)  # A shorter span makes no packet overdue.
        start_s, end_s = (start_s + offsets_s).ravel(), (end_s + offsets_s + extension_s).ravel()
        added = Intervals(np.resize(tracks["flow"], len(start_s)), start_s, end_s)
        self._unobserved = join_intervals(self._unobserved, added).take(slice(-MAX_UNOBSERVED_SPANS, None))

    def _release_packets(
        self, packets: OrderedPackets | None, limits_s: Floats, availability: Availability, *, is_final: bool
    ) -> PacketRows:
        """Process the packets up to each track's limit, buffer the others, and count the observed time."""
        tracks, outages, self.pending = self.tracks, NO_INTERVALS, NO_PACKET_ROWS
        if packets and np.count_nonzero(packets.rows.sent_s[packets.last_rows] > limits_s[packets.track]):
            is_ready = packets.rows.sent_s <= packets.repeat_per_row(limits_s[packets.track])
            self.pending, packets = packets.rows.take(~is_ready), packets.take_prefixes(is_ready)
        if packets:
            outages = process_packets(packets, tracks, availability)
        if len(tracks):
            self._count_time(outages, availability, is_final=is_final)
        return packets.rows if packets else NO_PACKET_ROWS

    def _count_time(self, outages: Intervals, availability: Availability, *, is_final: bool) -> None:
        """Count the time up to each watermark, with the closed `outages` and those that are open."""
        tracks = self.tracks
        flow, watermark_s, from_s = tracks["flow"], tracks["watermark_s"], tracks["observed_until_s"].copy()
        bound_s, period_s = get_limits_s(tracks, availability)
        deadline_s = tracks["silent_since_s"] + bound_s
        # A periodic flow is observed after its last deadline, unless another source has its packets.
        is_expected = deadline_s + period_s < watermark_s
        if np.count_nonzero(is_expected):
            silences = Intervals(flow, deadline_s + period_s, watermark_s).take(is_expected)
            is_superseded = is_expected.nonzero()[0][availability.find_reported(silences)]
            period_s[is_superseded] = nan
        until_s = np.where(np.isnan(period_s + deadline_s), np.minimum(deadline_s, watermark_s), watermark_s)
        until_s = np.fmax(np.fmax(until_s, deadline_s if is_final else tracks["silent_since_s"]), from_s)
        if len(outages.flow):
            np.maximum.at(until_s, flow.searchsorted(outages.flow), outages.end_s)
        start_s = get_outage_start_s(tracks, bound_s, period_s)
        if np.count_nonzero(is_open := start_s < until_s):
            outages = join_intervals(outages, Intervals(flow, start_s, until_s).take(is_open))
        tracks["observed_until_s"] = until_s
        availability.add_time(Intervals(flow, from_s, until_s), outages, self._unobserved)
        if len(unobserved := self._unobserved.flow):
            self._unobserved = self._unobserved.take(
                self._unobserved.end_s > until_s[flow.searchsorted(unobserved)]
            )
