"""Outages from ordered packets (Ganjalizadeh et al., eq. 4 to 6). docs/availability.md has the definition."""

from math import inf, nan

import numpy as np

from airtakt.core.arrays import Floats, Ints, Records, find_run_starts
from airtakt.core.state.availability import Availability
from airtakt.core.state.intervals import NO_INTERVALS, Intervals
from airtakt.core.state.packet_ordering import OrderedPackets
from airtakt.core.telemetry import STATE_CHANGE

TIMESTAMP_TOLERANCE_S = 5e-7  # Epoch seconds in float64 have a resolution of 0.25 microseconds.
INSTANT_S = 1e-6
MAX_INTERVAL_COUNT = 1000
"""The weight of a track's history in its mean send interval, so that the mean follows a change of rate."""


def get_limits_s(tracks: Records, availability: Availability) -> tuple[Floats, Floats]:
    """Return each track's delay bound and period. An outage log has a bound of 0 and no period."""
    flow = tracks["flow"]
    bound_s, period_s = availability.bound_s[flow], availability.period_s[flow]
    if np.count_nonzero(is_outage_log := tracks["last_sequence"] == STATE_CHANGE):
        bound_s[is_outage_log], period_s[is_outage_log] = 0, nan
    return bound_s, period_s


def get_outage_start_s(tracks: Records, bound_s: Floats, period_s: Floats) -> Floats:
    """Return the start of the open outage or, for a periodic flow, of the one if no packet follows."""
    start_s: Floats = np.fmin(tracks["outage_start_s"], tracks["silent_since_s"] + bound_s + period_s)
    return start_s


def process_packets(packets: OrderedPackets, tracks: Records, availability: Availability) -> Intervals:
    """Count `packets`, advance `tracks` to their last rows, and return the outages that they end."""
    (flow, sent_s, sequence, delay_s), track = packets.rows, packets.track
    first_rows, last_rows, elapsed_s = packets.first_rows, packets.last_rows, packets.elapsed_s
    first_s, last_s, last_sequence = sent_s[first_rows], sent_s[last_rows], sequence[last_rows]
    silent_since_s = tracks["silent_since_s"][track]
    is_regular = elapsed_s >= 0
    if np.count_nonzero(tracks["is_resumed"]):
        is_regular[first_rows] &= ~tracks["is_resumed"][track]
        is_starting = np.isnan(silent_since_s)
        np.maximum.at(tracks["observed_until_s"], track[is_starting], first_s[is_starting])
        elapsed_s[first_rows], tracks["is_resumed"][track] = first_s - silent_since_s, False
    tracks["last_sent_s"][track] = tracks["silent_since_s"][track] = last_s
    tracks["last_sequence"][track], tracks["is_closed"][track] = last_sequence, False

    bounds_s, periods_s = get_limits_s(tracks, availability)
    is_timely = delay_s <= packets.repeat_per_row(bounds_s[track] + TIMESTAMP_TOLERANCE_S)
    is_after_silence = elapsed_s > packets.repeat_per_row((periods_s + bounds_s)[track])
    is_after_loss = is_after_silence | (packets.steps > 1) if packets.has_gaps else is_after_silence
    counts = last_rows + 1 - first_rows
    is_regular &= ~is_after_loss
    if np.count_nonzero(is_regular) == len(is_regular):
        _update_intervals(tracks, track, last_s - silent_since_s, counts)
    else:
        total_s = np.add.reduceat(np.where(is_regular, elapsed_s, 0), first_rows)
        _update_intervals(tracks, track, total_s, np.add.reduceat(is_regular, first_rows, dtype=np.intp))

    # The first packet of a track covers an instant, which another source may have counted.
    is_packet_run = last_sequence != STATE_CHANGE
    if packets.has_gaps:
        counts = np.add.reduceat(np.maximum(packets.steps, 1), first_rows)
    spans = Intervals(flow[first_rows], np.fmin(silent_since_s, first_s - INSTANT_S), last_s)
    availability.add_packets(spans, counts * is_packet_run)

    is_outage_row = is_after_loss | ~is_timely
    open_start_s = tracks["outage_start_s"][track]
    is_outage_row[first_rows] |= open_start_s < inf
    if not len(rows := is_outage_row.nonzero()[0]):
        return NO_INTERVALS
    run, steps = last_rows.searchsorted(rows), np.maximum(packets.steps[rows], 1)
    previous_s = np.where(rows == first_rows[run], silent_since_s[run], sent_s[rows - 1])
    missed = (steps - is_timely[rows]) * is_packet_run[run]
    spans = Intervals(flow[rows], np.fmin(previous_s, sent_s[rows] - INSTANT_S), sent_s[rows])
    availability.add_missed(spans, missed)

    # Per row, the deadline of the earliest missed packet that the row implies.
    missed_s = np.where(is_timely[rows], inf, sent_s[rows])
    missed_s = np.where(steps > 1, previous_s + elapsed_s[rows] / steps, missed_s)
    start_s = (
        np.where(is_after_silence[rows], previous_s + periods_s[track[run]], missed_s) + bounds_s[track[run]]
    )
    start_s = np.where(rows == first_rows[run], np.minimum(start_s, open_start_s[run]), start_s)

    # An outage ends with the next timely packet, or stays open at the end of its run.
    is_end = is_timely.copy()
    is_end[last_rows] = True
    end_rows = is_end.nonzero()[0]
    end_rows = end_rows[end_rows.searchsorted(rows)]
    groups = find_run_starts(end_rows)
    start_s, end_rows, outage_track = (
        np.minimum.reduceat(start_s, groups),
        end_rows[groups],
        track[run[groups]],
    )
    is_closed = is_timely[end_rows]
    tracks["outage_start_s"][track] = inf
    tracks["outage_start_s"][outage_track[~is_closed]] = start_s[~is_closed]
    end_rows = end_rows[is_closed]
    return Intervals(flow[end_rows], start_s[is_closed], sent_s[end_rows] + np.maximum(delay_s[end_rows], 0))


def _update_intervals(tracks: Records, track: Ints, total_s: Floats, counts: Ints) -> None:
    weight = np.minimum(tracks["interval_count"][track], MAX_INTERVAL_COUNT)
    total_s += tracks["interval_s"][track] * weight
    weight = (weight + counts) * (total_s > 0)  # Equal timestamps alone give no interval.
    tracks["interval_count"][track], tracks["interval_s"][track] = weight, total_s / np.maximum(weight, 1)
