"""Turns the packets of one source into ordered rows on each flow's timeline.

Consistent packets pass through vectorised checks only. `rebasing` handles the other flows one at a time.
"""

from functools import cache
from math import inf, isfinite, nan
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from airtakt.core.arrays import (
    Bools,
    Floats,
    Ints,
    Records,
    argsort_by_key_and_time,
    fill_nan,
    find_run_bounds,
)
from airtakt.core.state.availability import Availability
from airtakt.core.state.rebasing import (
    APERIODIC_STEP_S,
    CLOCK_STEP_S,
    JITTER_INTERVALS,
    FlowClock,
    estimate_interval_s,
    rebase_packets,
)
from airtakt.core.state.sequence_numbers import (
    MAX_BURST_PACKETS,
    count_steps,
    find_8_bit_wraps,
    infer_modulus,
)
from airtakt.core.state.tracks import PacketRows, get_previous
from airtakt.core.telemetry import STATE_CHANGE, Telemetry

MAX_LEAD_INCREASE_S = APERIODIC_STEP_S
"""A larger increase of the packets' lead over the watermark is due to their clock, not to lateness."""


class OrderedPackets(NamedTuple):
    """Packets sorted by flow and time. A run is the rows of one flow."""

    rows: PacketRows
    order: Ints
    """The index of each row in the input."""
    first_rows: Ints
    last_rows: Ints
    track: Ints
    """The track of each run."""
    elapsed_s: Floats
    """The time since the previous packet of the flow; NaN for its first."""
    steps: Ints
    """The packets sent since the previous row, including this one; 0 at a discontinuity."""
    has_gaps: bool
    """False if all `steps` are 1."""

    def repeat_per_row(self, values: NDArray[Any]) -> NDArray[Any]:
        """Repeat one value per run for each of its rows."""
        return values.repeat(self.last_rows + 1 - self.first_rows)

    def take_prefixes(self, is_selected: Bools) -> Self | None:
        """Return the selected rows, which must be a prefix of each run, or None if there are none."""
        if not len(selected := is_selected.nonzero()[0]):
            return None
        rows, track = self.rows.take(selected), self.track[is_selected[self.first_rows]]
        order, elapsed_s, steps = self.order[selected], self.elapsed_s[selected], self.steps[selected]
        first_rows, last_rows = find_run_bounds(rows.flow)
        return type(self)(rows, order, first_rows, last_rows, track, elapsed_s, steps, self.has_gaps)


def order_packets(rows: PacketRows, tracks: Records, availability: Availability) -> OrderedPackets:
    """Sort the non-empty `rows`, and relate each to its predecessor. May set `has_wrapped` in `tracks`."""
    order = argsort_by_key_and_time(rows.flow, rows.sent_s)
    flow, sent_s, sequence, _ = rows = rows.take(order)
    first_rows, last_rows = find_run_bounds(flow)
    track = tracks["flow"].searchsorted(flow[first_rows])
    elapsed_s = sent_s - get_previous(sent_s, first_rows, tracks["last_sent_s"][track])
    last_sequence = np.where(tracks["is_resumed"], -1, tracks["last_sequence"])[track]
    previous = get_previous(sequence, first_rows, last_sequence)
    steps = sequence - previous
    if len(gaps := (steps != 1).nonzero()[0]):
        steps[gaps] = 1
        wraps = gaps[find_8_bit_wraps(previous[gaps], sequence[gaps])]
        tracks["has_wrapped"][tracks["flow"].searchsorted(flow[wraps])] = True
    if np.count_nonzero(has_wrapped := tracks["has_wrapped"][track]):
        # Consecutive 8-bit numbers may be whole cycles apart.
        cycle_s = np.where(has_wrapped, 2**8 * get_intervals_s(tracks, availability)[track], inf)
        gaps = np.union1d(gaps, (elapsed_s > cycle_s.repeat(last_rows + 1 - first_rows)).nonzero()[0])
    if len(gaps) and len(gaps := gaps[np.minimum(previous[gaps], sequence[gaps]) >= 0]):
        gap_track, before, after = tracks["flow"].searchsorted(flow[gaps]), previous[gaps], sequence[gaps]
        interval_s = get_intervals_s(tracks, availability)[gap_track]
        steps[gaps] = count_steps(
            before, after, elapsed_s[gaps], interval_s, tracks["has_wrapped"][gap_track]
        )
    return OrderedPackets(rows, order, first_rows, last_rows, track, elapsed_s, steps, len(gaps) > 0)


def get_intervals_s(tracks: Records, availability: Availability) -> Floats:
    """Return each track's measured send interval, or else its configured period, or else NaN."""
    return np.where(tracks["interval_count"] > 0, tracks["interval_s"], availability.period_s[tracks["flow"]])


def find_inconsistent_runs(
    packets: OrderedPackets, tracks: Records, horizon_s: float, availability: Availability
) -> Bools:
    """Return a mask of the runs with a jump in time, a sequence discontinuity or a packet in the past.

    `horizon_s` is the latest plausible send time, on the source's clock.
    """
    (flow, sent_s, sequence, _), elapsed_s, steps = packets.rows, packets.elapsed_s, packets.steps
    is_inconsistent: Bools = sent_s[packets.first_rows] <= tracks["watermark_s"][packets.track]
    is_suspect = (elapsed_s <= 0) | (elapsed_s > CLOCK_STEP_S)
    if packets.has_gaps:
        is_suspect |= (steps == 0) | (steps > MAX_BURST_PACKETS)
        if np.count_nonzero(needs_interval := tracks["has_wrapped"] & (tracks["interval_count"] == 0)):
            is_inconsistent |= needs_interval[packets.track]
        if np.count_nonzero(has_wrapped := tracks["has_wrapped"][packets.track]):
            # With 8 bits, sorting by time turns a step back into a plausible gap. The arrival order shows it.
            is_overtaking = packets.order < get_previous(packets.order, packets.first_rows, -1)
            is_inconsistent |= has_wrapped & np.logical_or.reduceat(
                is_overtaking & (steps > 1), packets.first_rows
            )
    if np.count_nonzero(skews_s := tracks["watermark_offset_s"] - tracks["packet_offset_s"]):
        # A flow whose clock differs from its source's may step back to it.
        intervals_s = get_intervals_s(tracks, availability)
        skew_s, interval_s = (packets.repeat_per_row(each[packets.track]) for each in (skews_s, intervals_s))
        tolerance_s = np.abs(skew_s) * (np.abs(skew_s) > JITTER_INTERVALS * interval_s) / 4
        is_suspect |= np.abs(elapsed_s + skew_s - steps * interval_s) < tolerance_s
    if len(rows := is_suspect.nonzero()[0]):
        run, elapsed_s, steps = packets.last_rows.searchsorted(rows), elapsed_s[rows], steps[rows]
        expected_s = get_intervals_s(tracks, availability)[packets.track[run]] * steps
        is_slow = np.abs(elapsed_s - expected_s) < expected_s / 10
        is_idle = np.isnan(availability.period_s[flow[rows]]) & (elapsed_s > CLOCK_STEP_S)
        is_idle &= (elapsed_s < APERIODIC_STEP_S) & (skews_s[packets.track[run]] == 0)
        is_idle &= sent_s[rows] < horizon_s + tracks["watermark_offset_s"][packets.track[run]]
        has_coarse_time = (elapsed_s == 0) & (sequence[rows] > 0)
        is_explained = (is_slow | is_idle | has_coarse_time) & (steps > 0) & (steps <= MAX_BURST_PACKETS)
        is_inconsistent[run[~is_explained]] = True
    return is_inconsistent


def follow_peer_steps(packets: OrderedPackets, tracks: Records, availability: Availability) -> None:
    """Rebase each flow with a loss that is too short for its numbers by exactly another flow's step back.

    Mutates `packets` and `tracks`.
    """
    offsets_s = tracks["packet_offset_s"]
    shifts_s = offsets_s - tracks["watermark_offset_s"]
    if not np.count_nonzero(has_stepped := (shifts_s > 0) & (offsets_s > 0)):
        return
    rows = (packets.steps > 1).nonzero()[0]
    track = packets.track[runs := packets.last_rows.searchsorted(rows)]
    interval_s = get_intervals_s(tracks, availability)[track]
    deficits_s = packets.steps[rows] * interval_s - packets.elapsed_s[rows]
    peer_shifts_s = np.append(np.sort(shifts_s[has_stepped]), inf)
    matches_s = peer_shifts_s[peer_shifts_s[:-1].searchsorted(deficits_s - interval_s / 2)]
    is_match = (matches_s < deficits_s + interval_s / 2) & (deficits_s > JITTER_INTERVALS * interval_s)
    for index in is_match.nonzero()[0].tolist():
        if not has_stepped[track[index]]:
            packets.rows.sent_s[rows[index] : packets.last_rows[runs[index]] + 1] += matches_s[index]
            packets.elapsed_s[rows[index]] += matches_s[index]
            offsets_s[track[index]] += matches_s[index]
            has_stepped[track[index]] = True


def remove_duplicates(rows: PacketRows, tracks: Records) -> PacketRows:
    """Return the earliest arrival of each packet in `rows` that was not processed before."""
    track = tracks["flow"].searchsorted(rows.flow)
    last_sent_s = tracks["last_sent_s"][track]
    is_old = (rows.sent_s < last_sent_s) | (
        (rows.sent_s == last_sent_s) & (rows.sequence <= tracks["last_sequence"][track])
    )
    rows = rows.take(~is_old)
    rows = rows.take(np.lexsort((rows.delay_s, rows.sequence, rows.sent_s, rows.flow)))
    is_first = np.ones(len(rows.flow), bool)
    is_first[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in rows[:3]])
    return rows.take(is_first)


class BatchClocks:
    """Reconciles the clocks of a source's flows with its watermark, for one batch. Mutates `tracks`."""

    def __init__(self, tracks: Records, previous_s: float, batch: Telemetry, lead_s: float) -> None:
        """`previous_s` is the source's watermark before `batch`.

        `lead_s` is how far packets led the watermark in the previous batch, or NaN.
        """
        watermark_s, self._is_final = batch.complete_until_s, batch.final
        self._tracks, self._watermark_s, self._lead_s = tracks, watermark_s, lead_s
        self._advance_s = watermark_s - previous_s
        self._flow_steps_s: list[float] = []
        self.horizon_s = watermark_s + (lead_s if isfinite(lead_s) else 0)
        """The latest plausible send time by the previous batch's lead, on the source's clock."""
        self.source_step_s = 0.0
        """By how much the source's clock stepped."""

    def rebase_runs(self, packets: OrderedPackets, runs: Ints, availability: Availability) -> PacketRows:
        """Return the rows of `packets` with the clock steps and outliers of `runs` removed."""
        tracks, (_, sent_s, sequence, _) = self._tracks, packets.rows
        source_times_s = sent_s - packets.repeat_per_row(tracks["watermark_offset_s"][packets.track])
        sort_source_times_s = cache(lambda: np.sort(source_times_s))
        newest_s = source_times_s[packets.last_rows].min()
        lead_s = limit_lead_s(max(newest_s - self._watermark_s, 0), self._lead_s)
        horizon_s = self._watermark_s + lead_s if self._advance_s >= 0 else inf

        def rebase_run(run: int) -> None:
            rows = np.arange(packets.first_rows[run], packets.last_rows[run] + 1)
            rows, track = rows[packets.order[rows].argsort()], tracks[packets.track[run]]
            period_s, own_times_s = availability.period_s[track["flow"]], source_times_s[rows]
            origin_s = track["watermark_offset_s"] + self.source_step_s

            def has_other_packets(start_s: float, end_s: float) -> bool:
                start_s, end_s = start_s - origin_s, end_s - origin_s
                first, stop = sort_source_times_s().searchsorted([start_s, end_s])
                return bool(stop - first > ((own_times_s >= start_s) & (own_times_s < end_s)).sum())

            if track["interval_count"] < len(rows) and isfinite(
                interval_s := estimate_interval_s(sent_s[rows], sequence[rows])
            ):
                track["interval_s"], track["interval_count"] = interval_s, max(track["interval_count"], 1)
            clock = FlowClock(
                last_sent_s=track["last_sent_s"],
                last_sequence=track["last_sequence"],
                offset_s=track["packet_offset_s"],
                skew_s=track["watermark_offset_s"] - track["packet_offset_s"],
                interval_s=track["interval_s"] if track["interval_count"] else period_s,
                modulus=int(infer_modulus(sequence[rows].max(initial=track["last_sequence"]))),
                has_wrapped=track["has_wrapped"],
                is_periodic=isfinite(period_s),
                is_resumed=track["is_resumed"],
                watermark_s=track["watermark_s"],
                horizon_s=horizon_s + track["watermark_offset_s"],
                has_source_stepped_back=self._advance_s < 0,
                is_final=self._is_final,
                discarded_s=track["discarded_s"],
                has_other_packets=has_other_packets,
            )
            sent_s[rows], sequence[rows], shift_s, steps_s = rebase_packets(
                sent_s[rows], sequence[rows], clock
            )
            track["packet_offset_s"] += shift_s
            if abs(clock.skew_s - shift_s) < abs(clock.skew_s) / 4:  # The flow is back on its source's clock.
                track["watermark_offset_s"] = track["packet_offset_s"]
            self._flow_steps_s += [*steps_s, -shift_s] if steps_s else []

        def rebase_each(runs: Ints) -> None:
            for run in runs[kinds[runs] != STATE_CHANGE].tolist():
                rebase_run(run)
            newest_s = np.maximum.reduceat(sent_s, packets.first_rows)
            is_evidence = is_placed & ~(
                is_unverified & (tracks["packet_offset_s"][packets.track] == offsets_s)
            )
            self.follow_source_step(packets.track[is_evidence], newest_s[is_evidence])

        # Only numbered flows reveal a step ahead. The other flows then follow the source's clock.
        kinds, offsets_s = sequence[packets.last_rows], tracks["packet_offset_s"][packets.track]
        is_placed = np.ones(len(kinds), bool)
        is_placed[runs] = kinds[runs] >= 0
        # Across a restart or with 8 bits, numbers cannot verify a silence that spans the watermark's jump.
        silences_s = np.maximum.reduceat(fill_nan(packets.elapsed_s, inf), packets.first_rows)
        is_unverified = (tracks["is_resumed"] | tracks["has_wrapped"])[packets.track]
        is_unverified &= (silences_s > self._advance_s / 2) & (self._advance_s > CLOCK_STEP_S)
        rebase_each(runs[kinds[runs] >= 0])
        if self.source_step_s:
            runs = (tracks["packet_offset_s"][packets.track] == offsets_s).nonzero()[0]
        else:
            runs = runs[kinds[runs] < 0]
        is_placed[:], is_unverified[:] = True, False
        rebase_each(runs)
        return packets.rows

    def follow_source_step(self, track: Ints, newest_s: Floats) -> None:
        """Rebase the watermark if it stepped as a flow did. `newest_s` holds each `track`'s last packet."""
        tracks, advance_s = self._tracks, self._advance_s
        if self.source_step_s or not (self._flow_steps_s or CLOCK_STEP_S < abs(advance_s) < inf):
            return
        # A flow may have stepped in an earlier batch, because the watermark lags.
        skews_s = tracks["watermark_offset_s"] - tracks["packet_offset_s"]
        steps_s = np.append(skews_s[np.abs(advance_s - skews_s) < abs(advance_s) / 2], self._flow_steps_s)
        steps_s = np.append(0.0, steps_s[advance_s - steps_s >= -CLOCK_STEP_S])
        target_s = self._watermark_s - advance_s
        if len(track):
            target_s = (newest_s - tracks["watermark_offset_s"][track]).max() - np.nan_to_num(self._lead_s)
        self.apply_source_step(steps_s[np.abs(self._watermark_s - steps_s - target_s).argmin()])

    def apply_source_step(self, step_s: float) -> None:
        """Keep each flow's watermark continuous across a step of the source's clock."""
        self.source_step_s += float(step_s)
        self._tracks["watermark_offset_s"] -= step_s


def limit_lead_s(lead_s: float, previous_lead_s: float = nan) -> float:
    """Return by how much a source's packets can lead its watermark, from this and the previous batch."""
    if lead_s > previous_lead_s + MAX_LEAD_INCREASE_S or lead_s < previous_lead_s:
        return previous_lead_s
    return lead_s
