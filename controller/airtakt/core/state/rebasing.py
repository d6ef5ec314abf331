"""Places the packets of one flow on a continuous timeline, across clock steps and outlier timestamps.

This is the slow path: it runs only for a flow whose timestamps and sequence numbers disagree.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import isnan, nan
from typing import Any, NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.state.sequence_numbers import INTERVAL_TOLERANCE, MAX_BURST_PACKETS, count_steps
from airtakt.core.telemetry import MIN_WALL_CLOCK_S

CLOCK_STEP_S = 10.0
"""A shorter jump ahead counts as elapsed time, because a stalled sender looks the same."""
APERIODIC_STEP_S = 600.0
APERIODIC_STEP_INTERVALS = 1000
"""A flow without a period may be idle, so its jump must exceed both of these."""
JITTER_INTERVALS = 3
"""A timestamp at most this many send intervals before its predecessor's is jitter, not a step."""
MAX_OUTAGE_S = 86_400.0
"""The longest time that is inferred from sequence numbers alone."""
MAX_SEGMENTS = 256
"""A batch with more discontinuities in one flow has no usable numbering, and keeps its timestamps."""


@dataclass(frozen=True, slots=True)
class FlowClock:
    """What is known about one flow before a batch. Times are on the flow's timeline."""

    last_sent_s: float
    """Of the last processed packet; NaN if there is none."""
    last_sequence: int
    offset_s: float
    """The timeline minus the flow's timestamps."""
    skew_s: float
    """The shift that puts the flow's timestamps on its source's clock."""
    interval_s: float
    modulus: int
    has_wrapped: bool
    is_periodic: bool
    is_resumed: bool
    """Records after the last packet may be missing, so sequence numbers imply nothing."""
    watermark_s: float
    """Before the batch."""
    horizon_s: float
    """The latest time at which a packet of the batch can have been sent."""
    has_source_stepped_back: bool
    is_final: bool
    discarded_s: float
    """The newest timestamp of the previous batch if all its packets were discarded; otherwise NaN."""
    has_other_packets: Callable[[float, float], bool]
    """Returns whether another flow of the batch has a packet between two times."""


class RebasedPackets(NamedTuple):
    """The corrected columns, in the order of the input."""

    sent_s: Floats
    sequence: Ints
    shift_s: float
    """The shift that applies to the flow's later packets."""
    steps_s: list[float]
    """The size of each clock step, and the error of each outlier."""


class _Ordering(NamedTuple):
    """One candidate for the send order. Element 0 of the columns is the last processed packet."""

    order: Ints
    sent_s: Floats
    sequence: Ints
    breaks: Ints
    outlier_errors_s: Floats
    cost: float
    """How implausible the order is."""


def estimate_interval_s(sent_s: Floats, sequence: Ints) -> float:
    """Return the median time between consecutively numbered (or unnumbered) packets, or NaN."""
    estimates = []
    for order in (np.arange(len(sent_s)), sent_s.argsort(), sequence.argsort(kind="stable")):
        elapsed_s = np.diff(sent_s[order])
        is_consecutive = (np.diff(sequence[order]) == 1) | (sequence[order][1:] < 0)
        estimates.append(elapsed_s[is_consecutive & (elapsed_s > 0)])
    elapsed_s = max(estimates, key=len)
    return float(np.median(elapsed_s)) if len(elapsed_s) > 2 else nan


def rebase_packets(sent_s: Floats, sequence: Ints, clock: FlowClock) -> RebasedPackets:
    """Return the packets of one flow, given in arrival order, with clock steps and outliers removed."""
    # A counter that wraps starts after the widest range of unused numbers.
    used = np.unique(np.append(sequence, max(clock.last_sequence, sequence[0])))
    by_sequence = (sequence - used[np.diff(used, prepend=used[-1] - clock.modulus).argmax()]) % clock.modulus
    orders = (np.arange(len(sent_s)), np.lexsort((sent_s, by_sequence)), np.lexsort((sequence, sent_s)))
    order, times_s, numbers, breaks, outlier_errors_s, _ = min(
        (_find_breaks(order, sent_s, sequence, clock) for order in orders),
        key=lambda ordering: ordering.cost,
    )
    if len(breaks) > MAX_SEGMENTS:
        return RebasedPackets(sent_s, sequence, 0.0, [])

    shift_s, steps_s, previous = 0.0, outlier_errors_s[:MAX_SEGMENTS].tolist(), 0
    # Sorting a file moves an outlier timestamp to one of its ends, away from its sequence neighbours.
    if isnan(clock.last_sent_s) and 2 in breaks and numbers[1] > numbers[2] >= 0:
        times_s[1] = max(times_s[1], times_s[2] - _get_jitter_s(clock) / JITTER_INTERVALS)
    for start, stop in pairwise([*np.union1d(1, breaks).tolist(), len(times_s)]):
        first_s, last_s = times_s[start] + shift_s, times_s[stop - 1] + shift_s
        junction = _Junction(times_s[previous], numbers[previous], first_s, numbers[start], last_s, shift_s)
        if step_s := _measure_step_s(junction, clock, is_first=previous == 0, is_last=stop == len(times_s)):
            shift_s -= step_s
            steps_s.append(step_s)
        times_s[start:stop] += shift_s
        # Jitter must not change the send order. Packets that were processed before keep their times.
        is_next = numbers[start] == numbers[previous] + 1
        if is_next and times_s[start] <= times_s[previous]:
            times_s[start] = np.nextafter(times_s[previous], np.inf)
        if numbers[start] >= 0:
            times_s[start:stop] = np.maximum.accumulate(times_s[start:stop])
        if not times_s[stop - 1] < times_s[previous]:
            previous = stop - 1
    inverse = order.argsort() + 1
    return RebasedPackets(times_s[inverse], numbers[inverse], shift_s, steps_s)


def _find_breaks(order: Ints, sent_s: Floats, sequence: Ints, clock: FlowClock) -> _Ordering:
    """Repair isolated outliers in `order`, and return the rows that do not continue their predecessor."""
    times_s, numbers = (
        np.append(clock.last_sent_s, sent_s[order]),
        np.append(clock.last_sequence, sequence[order]),
    )
    jitter_s = _get_jitter_s(clock)

    before_s, middle_s, after_s = times_s[:-2], times_s[1:-1], times_s[2:]
    span = (numbers[2:] - numbers[:-2]) % clock.modulus
    position = (numbers[1:-1] - numbers[:-2]) % clock.modulus
    has_neighbours = (span >= 2) & (span <= MAX_BURST_PACKETS) & (numbers[:-2] >= 0)
    is_numbered_between = has_neighbours & (position > 0) & (position < span)
    is_timed_between = (before_s < middle_s) & (middle_s < after_s)
    deviation_s = np.maximum(before_s - middle_s, middle_s - after_s)
    is_time_outlier = (before_s <= after_s) & np.where(
        numbers[1:-1] < 0, deviation_s > CLOCK_STEP_S, is_numbered_between & (deviation_s > jitter_s)
    )
    fraction = np.where(is_numbered_between, position / np.maximum(span, 1), 0.5)
    interpolated_s = (before_s + (after_s - before_s) * fraction)[is_time_outlier]
    outlier_errors_s, middle_s[is_time_outlier] = middle_s[is_time_outlier] - interpolated_s, interpolated_s
    is_number_outlier = has_neighbours & (position > span) & is_timed_between
    is_number_outlier &= after_s - before_s < CLOCK_STEP_S
    np.copyto(numbers[1:-1], (numbers[:-2] + 1) % clock.modulus, where=is_number_outlier)

    elapsed_s = np.diff(times_s)
    steps = _count_steps(numbers[:-1], numbers[1:], elapsed_s, clock)
    is_repeated = (elapsed_s == 0) & (numbers[1:] == numbers[:-1])
    is_break = (elapsed_s < -jitter_s) | (elapsed_s > CLOCK_STEP_S + jitter_s)
    if clock.skew_s:
        is_break |= _is_explained_by_skew(numbers[:-1], numbers[1:], elapsed_s, clock.skew_s, clock)
    is_break |= (steps == 0) & (numbers[1:] >= 0) & ~is_repeated & ~np.isnan(elapsed_s)
    # A gap is free if its duration and the arrival order confirm it. A break is cheapest without a gap.
    expected_s = steps * clock.interval_s
    is_confirmed = (np.abs(elapsed_s - expected_s) <= jitter_s + INTERVAL_TOLERANCE * expected_s) & (
        steps > 0
    )
    is_overtaking = (np.diff(order, prepend=-1) < 0) & (steps > 1)
    costs = np.where(is_break, 1 - 0.5 * (steps == 1), (steps > 1) + 0.5 * (steps > MAX_BURST_PACKETS))
    cost = np.where(is_confirmed, 0.75 * is_overtaking, costs).sum()
    return _Ordering(order, times_s, numbers, is_break.nonzero()[0] + 1, outlier_errors_s, cost)


class _Junction(NamedTuple):
    """The newest packet so far, and the segment of consistent packets that follows it."""

    previous_s: float
    previous_sequence: int
    first_s: float
    first_sequence: int
    last_s: float
    shift_s: float
    """The shift that is already applied to the segment."""


def _measure_step_s(junction: _Junction, clock: FlowClock, *, is_first: bool, is_last: bool) -> float:
    """Return by how much the flow's clock stepped at `junction`, or 0."""
    previous_s, previous_sequence, first_s, first_sequence, _, shift_s = junction
    if isnan(elapsed_s := first_s - previous_s):
        return 0.0
    is_resumed = clock.is_resumed and is_first
    steps = 0
    is_numbered, skew_s = min(previous_sequence, first_sequence) >= 0, clock.skew_s - shift_s
    if is_numbered and _is_explained_by_skew(previous_sequence, first_sequence, elapsed_s, skew_s, clock):
        steps = int(_count_steps(previous_sequence, first_sequence, elapsed_s + skew_s, clock))
        step_s = elapsed_s - steps * clock.interval_s
        is_confirmed = abs(step_s + skew_s) < INTERVAL_TOLERANCE * steps * clock.interval_s
        return -skew_s if is_confirmed or is_resumed else step_s
    if is_numbered and not is_resumed:
        # A step back hides the elapsed time, so that it cannot bound the number of lost packets.
        bound_s = max(elapsed_s, 0.0)
        steps = int(_count_steps(previous_sequence, first_sequence, bound_s, clock))
        distance = first_sequence - previous_sequence
        if distance % clock.modulus <= clock.modulus // 8:
            distance %= clock.modulus
        if elapsed_s < 0 < distance and not distance * clock.interval_s > MAX_OUTAGE_S:
            steps = 0 if _is_resent(junction, clock) and distance > clock.modulus // 2 else distance
    interval_s = 1e-6 if isnan(clock.interval_s) else clock.interval_s
    expected_s = previous_s + max(steps, 1) * interval_s

    if elapsed_s < -_get_jitter_s(clock):
        is_step = steps > 0 or _is_restarted_clock(junction, clock, is_resumed=is_resumed, is_last=is_last)
    elif steps:
        is_step = _is_jump_ahead(expected_s, junction, clock)
    else:
        is_step = elapsed_s > CLOCK_STEP_S and first_s > clock.horizon_s + CLOCK_STEP_S
        is_lone = clock.is_final and is_last and junction.last_s == first_s
        if is_lone and elapsed_s > CLOCK_STEP_S and 1 < first_sequence < previous_sequence:
            is_step |= not _count_steps(previous_sequence, first_sequence, elapsed_s, clock)
        is_step |= is_resumed and elapsed_s > 0 and first_s < clock.watermark_s - CLOCK_STEP_S
    if not is_step:
        return 0.0
    if steps:
        return first_s - expected_s

    # Without sequence numbers, prefer the source's clock, and otherwise assume the shortest possible gap.
    on_source_clock_s = first_s - shift_s + clock.skew_s
    earliest_s = max(previous_s, clock.watermark_s)
    fits = max(previous_s, earliest_s - CLOCK_STEP_S) < on_source_clock_s <= clock.horizon_s + CLOCK_STEP_S
    if fits and clock.skew_s != shift_s:
        return first_s - on_source_clock_s
    return first_s - max(expected_s, np.nextafter(earliest_s, np.inf))


def _is_explained_by_skew(
    previous: Any, sequence: Any, elapsed_s: Any, skew_s: float, clock: FlowClock
) -> Any:
    """Return whether sequence numbers fit the elapsed time only if the flow stepped with its source."""
    expected_s = _count_steps(previous, sequence, elapsed_s + skew_s, clock) * clock.interval_s
    error_s = np.abs(elapsed_s + skew_s - expected_s)
    is_explained = error_s < min(abs(skew_s) / 4, CLOCK_STEP_S)
    # If the skew is near a multiple of the counter's cycle, the elapsed time fits without it as well.
    unskewed_s = _count_steps(previous, sequence, elapsed_s, clock) * clock.interval_s
    is_explained &= (error_s < np.abs(elapsed_s - unskewed_s)) | (unskewed_s == 0)
    return is_explained & (expected_s > 0) & (previous >= 0) & (abs(skew_s) > _get_jitter_s(clock))


def _is_jump_ahead(expected_s: float, junction: _Junction, clock: FlowClock) -> bool:
    """Return whether the time beyond `expected_s` is a clock step: nothing shows that it has elapsed."""
    excess_s = junction.first_s - expected_s
    limit_s = max(APERIODIC_STEP_INTERVALS * clock.interval_s, APERIODIC_STEP_S)
    if excess_s <= CLOCK_STEP_S + (expected_s - junction.previous_s) / 10:
        return False
    if junction.first_s > clock.horizon_s + CLOCK_STEP_S:
        return True
    # A long outage hides many wraps of an 8-bit counter, which timestamps cannot always confirm.
    may_have_wrapped = (
        clock.has_wrapped and (junction.first_sequence - junction.previous_sequence) % 2**8 != 1
    )
    if may_have_wrapped or not (clock.is_periodic or excess_s > limit_s):
        return False
    margin_s = excess_s / 4 + expected_s - junction.previous_s
    return clock.watermark_s < expected_s + CLOCK_STEP_S / 10 and not clock.has_other_packets(
        junction.previous_s + margin_s - junction.shift_s, junction.first_s - margin_s - junction.shift_s
    )


def _is_restarted_clock(junction: _Junction, clock: FlowClock, *, is_resumed: bool, is_last: bool) -> bool:
    """Return whether a segment in the past, with no continuing sequence, is new instead of late or resent."""
    is_wall_clock = junction.first_s - junction.shift_s - clock.offset_s >= MIN_WALL_CLOCK_S
    is_resent = _is_resent(junction, clock)
    # A sender that restarts both a relative clock and its counter looks like one that resends.
    if is_resent and is_wall_clock:
        return False
    if clock.has_source_stepped_back:
        return True
    if not is_last or (is_resumed and junction.last_s > junction.previous_s):
        return False
    is_far_behind = junction.last_s < junction.previous_s - CLOCK_STEP_S
    return (is_far_behind and not is_resent) or clock.discarded_s < junction.first_s


def _is_resent(junction: _Junction, clock: FlowClock) -> bool:
    """Return whether the segment starts where an earlier packet with its sequence number was sent."""
    if min(junction.previous_sequence, junction.first_sequence) < 0:
        return False
    age_s = junction.previous_s - junction.first_s
    steps = int(_count_steps(junction.first_sequence, junction.previous_sequence, age_s, clock))
    return steps > 0 and not abs(steps * clock.interval_s - age_s) > age_s / 2 + _get_jitter_s(clock)


def _count_steps(
    previous: Ints | int, sequence: Ints | int, elapsed_s: Floats | float, clock: FlowClock
) -> Ints:
    return count_steps(*map(np.asarray, (previous, sequence, elapsed_s, clock.interval_s, clock.has_wrapped)))


def _get_jitter_s(clock: FlowClock) -> float:
    return 0.0 if isnan(clock.interval_s) else JITTER_INTERVALS * clock.interval_s
