"""Assigns times to OpenAirInterface MAC statistics, from frame numbers or from the order of snapshots."""

import time
from collections import deque
from itertools import groupby, zip_longest
from typing import NamedTuple, TypeAlias

import numpy as np

from airtakt.adapters.parsers.context import MALFORMED, REPEATED, ParseContext
from airtakt.adapters.parsers.oai_lines import OaiReports
from airtakt.core.errors import InputError

FRAME_S = 0.01
FRAME_NUMBER_MODULUS = 1024
BLOCK_FRAMES = 128
REWRITE_INTERVAL_S = 1.0
"""Interval at which the gNB rewrites nrMAC_stats.log, which has no frame numbers."""
UE_EXPIRY_S = 60.0
MAX_BLOCK_HASHES = 100_000

COUNTERS = [
    f"{prefix}_{counter}" for prefix in ("ul", "dl") for counter in ("first", "rounds", "errors", "bytes")
]


def _split_at_repeated_rnti(rows: list[int], rnti: list[int]) -> list[list[int]]:
    """Split a block's reports into groups, starting a new group at each repeated RNTI."""
    groups: list[dict[int, int]] = [{}]
    for row in rows:
        if rnti[row] in groups[-1]:
            groups.append({})
        groups[-1][rnti[row]] = row
    return [list(group.values()) for group in groups]


class _LastOaiReport(NamedTuple):
    """A UE's last accepted report."""

    time_s: float
    attempts: float
    row_index: int
    """Row index in `ReportTimeline.counters`."""
    decreased_attempts: float = np.nan


ReportInterval: TypeAlias = tuple[int, float, int, float]
"""A report's row index and time, followed by those of the same UE's previous report."""

_NO_REPORT = _LastOaiReport(np.nan, np.nan, -1)


class ReportTimeline:
    """Assigns timestamps to reports, which have none in the log, and discards duplicates."""

    def __init__(self, context: ParseContext, *, is_live: bool) -> None:
        self.has_frame_numbers = False
        self.counters = np.full((1, len(COUNTERS)), np.nan)
        self._context, self._is_live = context, is_live
        self._time_s, self._frame = 0.0, -1
        self._rewritten_s = time.monotonic()
        self._last_reports: dict[int, _LastOaiReport] = {}
        self._block_hashes: set[int] = set()
        self._in_duplicate_run = False
        self._recent_blocks: deque[tuple[int, set[int]]] = deque(maxlen=8)

    def assign_times(self, reports: OaiReports) -> list[ReportInterval]:
        """Return the intervals of the new reports; count incomplete and duplicate reports as skipped."""
        attempts = sum(
            reports[f"{prefix}_{counter}"] for prefix in ("ul", "dl") for counter in ("first", "rounds")
        )
        is_complete = np.isfinite(attempts + reports["out_of_sync"])
        has_fields = np.isfinite([reports[name] for name in ("ul_first", "dl_first", "out_of_sync")]).any(
            axis=0
        )
        self._context.skip(MALFORMED, int(np.count_nonzero(has_fields & ~is_complete)))
        self._rnti, self._attempts = reports.rnti.tolist(), np.asarray(attempts).tolist()
        # Rows: the new reports' counters, each known UE's last counters, and a NaN row for new UEs.
        previous_counters = self.counters[
            [*(last_report.row_index for last_report in self._last_reports.values()), -1]
        ]
        self.counters = np.vstack([np.column_stack([reports[name] for name in COUNTERS]), previous_counters])
        self._last_reports = {
            rnti: last_report._replace(row_index=index)
            for index, (rnti, last_report) in enumerate(self._last_reports.items(), len(self._rnti))
        }

        rows, block = is_complete.nonzero()[0].tolist(), reports.block.tolist()
        if self.has_frame_numbers:
            by_block = {block_index: list(group) for block_index, group in groupby(rows, block.__getitem__)}
            intervals = self._accept_reports(by_block.get(0, []))
            for block_index, (frame, next_frame) in enumerate(
                zip_longest(reports.frames, reports.frames[1:]), 1
            ):
                first, *others = _split_at_repeated_rnti(by_block.get(block_index, []), self._rnti)
                intervals += self._process_block(frame, first)
                for extra_rows in others:  # A duplicate, or a block whose `Frame.Slot` line is missing.
                    has_frame_gap = (
                        next_frame is not None
                        and (next_frame - self._frame) % FRAME_NUMBER_MODULUS > BLOCK_FRAMES
                    )
                    if has_frame_gap or any(self._compute_attempt_delta(row) > 0 for row in extra_rows):
                        intervals += self._process_block(
                            (self._frame + BLOCK_FRAMES) % FRAME_NUMBER_MODULUS, extra_rows
                        )
        else:
            intervals = self._process_snapshots(rows)
        self._context.skip(REPEATED, len(rows) - len(intervals))
        self._last_reports = {
            rnti: last_report
            for rnti, last_report in self._last_reports.items()
            if self._time_s - last_report.time_s < UE_EXPIRY_S
        }
        if self._frame >= 0 or intervals:
            self._context.last_report_time_s = self._time_s
        return intervals

    def _process_block(self, frame: int, rows: list[int]) -> list[ReportInterval]:
        if self._is_duplicate_block(frame, rows):
            return []
        self._reject_interleaved_gnbs(frame, {self._rnti[row] for row in rows})
        frame_delta = (frame - self._frame) % FRAME_NUMBER_MODULUS if self._frame >= 0 else 0
        if (
            frame_delta >= FRAME_NUMBER_MODULUS - 2 * BLOCK_FRAMES
            and rows
            and all(self._compute_attempt_delta(row) <= 0 for row in rows)
        ):
            return []  # A reordered earlier block, not a wraparound of the frame number.
        if frame_delta == 0 and any(
            self._compute_attempt_delta(row) > 0 and self._is_current(row) for row in rows
        ):
            frame_delta = FRAME_NUMBER_MODULUS
        self._frame, self._time_s = frame, round(self._time_s + frame_delta * FRAME_S, 2)
        return self._accept_reports(rows)

    def _reject_interleaved_gnbs(self, frame: int, rntis: set[int]) -> None:
        """Raise InputError if other UEs with another frame number lie between consecutive blocks of these."""
        has_other_gnb = False
        for earlier_frame, earlier_rntis in reversed(self._recent_blocks):
            is_consecutive = (frame - earlier_frame) % FRAME_NUMBER_MODULUS == BLOCK_FRAMES
            if earlier_rntis & rntis:
                if has_other_gnb and is_consecutive:
                    raise InputError(
                        "the log interleaves the statistics of several gNBs without naming them; save each "
                        "gNB's output to its own file"
                    )
                break
            has_other_gnb |= bool(earlier_rntis) and earlier_frame != frame and not is_consecutive
        self._recent_blocks.append((frame, rntis))

    def _is_duplicate_block(self, frame: int, rows: list[int]) -> bool:
        """Detect a duplicate block.

        Idle UEs also print identical blocks, but their counters never decrease.
        """
        if rows:
            block_hash = hash((frame, *((self._rnti[row], self._attempts[row]) for row in rows)))
            if len(self._block_hashes) == MAX_BLOCK_HASHES:
                self._block_hashes.clear()
            self._in_duplicate_run = block_hash in self._block_hashes and (
                self._in_duplicate_run or not all(self._compute_attempt_delta(row) >= 0 for row in rows)
            )
            self._block_hashes.add(block_hash)
        return self._in_duplicate_run

    def _process_snapshots(self, rows: list[int]) -> list[ReportInterval]:
        """Assign times without frame numbers: a UE's next report starts the next snapshot."""
        intervals = []
        if self._is_live and rows:
            elapsed_s = time.monotonic() - self._rewritten_s
            self._time_s += round(elapsed_s / REWRITE_INTERVAL_S) * REWRITE_INTERVAL_S
            self._rewritten_s += elapsed_s if elapsed_s > REWRITE_INTERVAL_S / 2 else 0
        for row in rows:
            rnti, delta = self._rnti[row], self._compute_attempt_delta(row)
            last_report = self._last_reports.get(rnti, _NO_REPORT)
            if delta == 0:
                self._last_reports[rnti] = last_report._replace(time_s=self._time_s)
            elif delta < 0 and not self._attempts[row] > last_report.decreased_attempts:
                # Lower counters are residual text of a longer snapshot, unless they then increase.
                self._last_reports[rnti] = last_report._replace(decreased_attempts=self._attempts[row])
            else:
                self._time_s += REWRITE_INTERVAL_S * (last_report.time_s == self._time_s)
                intervals += self._accept_reports([row])
        return intervals

    def _compute_attempt_delta(self, row: int) -> float:
        """Return the UE's transmission count since its previous report, or NaN for a new UE."""
        return float(self._attempts[row] - self._last_reports.get(self._rnti[row], _NO_REPORT).attempts)

    def _is_current(self, row: int) -> bool:
        return self._last_reports.get(self._rnti[row], _NO_REPORT).time_s == self._time_s

    def _accept_reports(self, rows: list[int]) -> list[ReportInterval]:
        intervals, last_reports, time_s = [], self._last_reports, self._time_s
        for row in rows:
            previous = last_reports.get(rnti := self._rnti[row], _NO_REPORT)
            if previous.time_s != time_s:
                last_reports[rnti] = _LastOaiReport(time_s, self._attempts[row], row)
                intervals.append((row, time_s, previous.row_index, previous.time_s))
        return intervals
