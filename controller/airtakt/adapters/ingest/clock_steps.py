"""Removes clock steps from a file's packets in row order, because sorting by time would scatter them.

A jump ahead of all flows keeps the time order, and is left to the site.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf, nan

import numpy as np

from airtakt.adapters.ingest.ordering import compute_stream_keys
from airtakt.adapters.parsers.context import ParseContext
from airtakt.core.arrays import Floats, Ints, find_run_bounds
from airtakt.core.state.rebasing import CLOCK_STEP_S, JITTER_INTERVALS
from airtakt.core.state.sequence_numbers import (
    INTERVAL_TOLERANCE,
    MAX_BURST_PACKETS,
    MAX_WRAP_COUNT,
    MODULI,
    infer_modulus,
)
from airtakt.core.telemetry import STATE_CHANGE, Packets

MIN_STEP_S = 0.05
MIN_OFFSET_S = 1.0
"""A smaller offset between neighbouring rows of two flows may be due to their delays."""
HOUR_S = 3600.0
MAX_REVERSED_SHARE = 0.1
"""If more of a flow's rows go back in time, the rows are not in send order."""
CONFIRMING_ROWS = 8
"""After this many rows of a flow that jumped ahead, other rows from before the jump are not merely late."""


@dataclass(slots=True)
class _FlowOffset:
    offset_s: float = 0.0
    """Added to the flow's timestamps."""
    interval_s: float = nan
    last_jump_s: float = 0.0
    """An unconfirmed jump ahead in the last row of the previous block."""


class FileClockRebaser:
    """Rebases the flows of one file, block by block."""

    def __init__(self, context: ParseContext) -> None:
        self._context = context
        self._flows: defaultdict[int, _FlowOffset] = defaultdict(_FlowOffset)
        self._last_rows: tuple[Ints, Ints, Floats] = (np.zeros(0, int), np.zeros(0, int), np.zeros(0))
        """The stream key, sequence number and timestamp of each flow's last row."""
        self._is_time_ordered, self._newest_s = True, -inf
        self._last_step_s, self._step_count = nan, 0
        self._aligned_keys: set[int] = set()

    def rebase_block(self, packets: Packets) -> Packets:
        """Return the next block of the file with corrected send times, and add a note if any changed."""
        if not len(packets) or packets.sequence[0] == STATE_CHANGE:
            return packets
        keys = np.append(self._last_rows[0], compute_stream_keys(packets))
        sequence = np.append(self._last_rows[1], packets.sequence)
        sent_s = np.append(self._last_rows[2], packets.sent_s)
        last_rows = np.full(keys.max() + 1, -1)
        np.maximum.at(last_rows, keys, np.arange(len(keys)))
        last_rows = last_rows[last_rows >= 0]
        self._last_rows = (keys[last_rows], sequence[last_rows], sent_s[last_rows])
        if self._is_time_ordered:
            self._is_time_ordered = np.diff(packets.sent_s, prepend=self._newest_s).min() > -MIN_STEP_S
            self._newest_s = packets.sent_s[-1]
            if self._is_time_ordered:
                self._aligned_keys.update(self._last_rows[0].tolist())
                return packets

        order = keys.astype(np.min_scalar_type(keys.max())).argsort(kind="stable")
        first_rows, last_rows = find_run_bounds(keys[order])
        run_keys = keys[order[first_rows]].tolist()
        elapsed_s = np.diff(sent_s[order], prepend=0)
        elapsed_s[first_rows] = 0
        min_elapsed_s = np.minimum.reduceat(elapsed_s, first_rows)
        is_suspect = (min_elapsed_s < -MIN_STEP_S) | (
            np.maximum.reduceat(elapsed_s, first_rows) > MIN_OFFSET_S
        )
        if not self._aligned_keys.issuperset(run_keys):
            self._align_new_flows(dict(zip(run_keys, np.split(order, first_rows[1:]), strict=True)), sent_s)
        if not (self._step_count or is_suspect.any()):
            return packets
        shifts_s = np.zeros(len(keys))
        # Flows that show a step go first, because the others may have the same step inside a loss.
        for run in min_elapsed_s.argsort().tolist():
            if self._step_count or is_suspect[run]:
                rows = order[first_rows[run] : last_rows[run] + 1]
                shifts_s[rows] = self._compute_shifts_s(self._flows[run_keys[run]], rows, sequence, sent_s)
        if self._step_count:
            self._context.notes["clock steps"] = (
                f"The row order shows clock steps, offsets or outlier timestamps ({self._step_count:,} over "
                "all flows), which were corrected."
            )
        return replace(packets, sent_s=packets.sent_s + shifts_s[-len(packets) :])

    def _align_new_flows(self, rows_by_key: Mapping[int, Ints], sent_s: Floats) -> None:
        """Set the offset of each new flow whose rows alternate with the largest flow's at a constant lag."""
        reference_key = max(rows_by_key, key=lambda key: (key in self._aligned_keys, len(rows_by_key[key])))
        reference_rows = rows_by_key[reference_key]
        reference_s = sent_s[reference_rows] + self._flows[reference_key].offset_s
        for key in rows_by_key.keys() - self._aligned_keys - {reference_key}:
            rows = rows_by_key[key][: 2 * CONFIRMING_ROWS]
            lags_s = np.interp(rows, reference_rows, reference_s, nan, nan) - sent_s[rows]
            lags_s = lags_s[np.isfinite(lags_s)]
            is_alternating = np.ptp(reference_rows.searchsorted(rows)) > 1
            if is_alternating and len(lags_s) >= CONFIRMING_ROWS:
                is_constant = np.ptp(lags_s) < max(np.ptp(sent_s[rows]) / 4, MIN_STEP_S)
                if is_constant and abs(lag_s := float(lags_s.mean())) > MIN_OFFSET_S + np.ptp(sent_s[rows]):
                    self._flows[key].offset_s, self._step_count = lag_s, self._step_count + 1
        self._aligned_keys.update(rows_by_key)

    def _compute_shifts_s(self, flow: _FlowOffset, rows: Ints, sequence: Ints, sent_s: Floats) -> Floats:
        """Return the correction of each of the flow's `rows` in the block, and update `flow`."""
        shifts_s, numbers, elapsed_s = (
            np.full(len(rows), flow.offset_s),
            sequence[rows],
            np.diff(sent_s[rows]),
        )
        jump_s, jump_row, flow.last_jump_s = flow.last_jump_s, 0, 0.0
        if np.count_nonzero(elapsed_s < -MIN_STEP_S) > MAX_REVERSED_SHARE * len(rows) + 1:
            return shifts_s
        is_numbered = np.minimum(numbers[1:], numbers[:-1]) >= 0
        modulus = np.where(is_numbered, infer_modulus(np.maximum(numbers[1:], numbers[:-1])), MODULI[-1])
        steps = np.where(is_numbered, np.diff(numbers) % modulus, 1)
        if len(intervals_s := elapsed_s[(steps == 1) & (elapsed_s > 0)]) > 2:
            flow.interval_s = float(np.median(intervals_s))
        expected_s = steps * flow.interval_s
        errors_s = elapsed_s - expected_s
        tolerances_s = max(JITTER_INTERVALS * flow.interval_s, MIN_STEP_S) + INTERVAL_TOLERANCE * expected_s
        # An error of whole counter cycles is a long loss, or a repeated or reordered part of the file.
        cycles_s = modulus * flow.interval_s
        wrap_counts = np.clip(np.rint(errors_s / cycles_s), -MAX_WRAP_COUNT, MAX_WRAP_COUNT)
        is_error = (np.abs(errors_s - wrap_counts * cycles_s) > tolerances_s) & (steps > 0)
        # Without numbers, only a step back by whole hours is evident: the end of daylight saving time.
        hours = np.rint(errors_s / HOUR_S)
        is_error &= is_numbered | ((hours < 0) & (np.abs(errors_s - hours * HOUR_S) < tolerances_s))
        for index in is_error.nonzero()[0].tolist():
            row, step_s, tolerance_s = index + 1, float(errors_s[index]), tolerances_s[index]
            is_short = steps[index] <= MAX_BURST_PACKETS
            if flow.offset_s and abs(step_s - flow.offset_s) < tolerance_s:
                step_s = flow.offset_s  # The clock is correct again.
            elif is_short and elapsed_s[index] < -tolerance_s:
                if abs(step_s + jump_s) < tolerance_s:  # The step undoes a jump ahead.
                    shifts_s[jump_row:row] -= jump_s
                    jump_s, self._step_count = 0.0, self._step_count + 1
                    continue
                self._last_step_s = step_s
            elif not flow.offset_s and abs(step_s - self._last_step_s) < min(tolerance_s, CLOCK_STEP_S):
                step_s = self._last_step_s
            elif not (is_short and step_s > MIN_OFFSET_S and _has_older_rows(rows[index:], sent_s)):
                if is_short and step_s > 0:
                    jump_s, jump_row = step_s, row
                continue
            shifts_s[row:] -= step_s
            flow.offset_s, self._step_count = flow.offset_s - step_s, self._step_count + 1
        flow.last_jump_s = jump_s * (jump_row == len(rows) - 1)
        return shifts_s


def _has_older_rows(rows: Ints, sent_s: Floats) -> bool:
    """Return whether the file goes on with times inside the jump from the first to the second of `rows`."""
    start, stop = rows[np.minimum([CONFIRMING_ROWS, 2 * CONFIRMING_ROWS], len(rows) - 1)]
    times_s = sent_s[start:stop]
    return bool(((times_s > sent_s[rows[0]]) & (times_s < sent_s[rows[:2]].mean())).any())
