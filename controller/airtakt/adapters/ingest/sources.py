"""Reads a file or a live feed as a stream of telemetry batches."""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from math import inf, isfinite, isnan
from pathlib import Path

from airtakt.adapters.ingest import formats
from airtakt.adapters.ingest.batching import build_batch_fields, split_into_batches
from airtakt.adapters.ingest.clock_steps import FileClockRebaser
from airtakt.adapters.ingest.files import ProgressCallback, peek_first_block, read_blocks
from airtakt.adapters.ingest.ordering import TimeSorter, count_records, get_times_s, sort_and_deduplicate
from airtakt.adapters.ingest.sequencing import BatchSequencer
from airtakt.adapters.ingest.transports import TransportState, open_transport
from airtakt.adapters.parsers.context import ParseContext, ParsedTables
from airtakt.adapters.parsers.periods import ReportPeriodEstimator
from airtakt.adapters.probe.source import ProbeSource
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import InputError
from airtakt.core.state.rebasing import CLOCK_STEP_S
from airtakt.core.state.sources import REORDER_DEPTH
from airtakt.core.telemetry import MIN_WALL_CLOCK_S, Packets, Telemetry

BATCH_ROWS = 20_000
STALE_AFTER_S = 3.0
MAX_UNCONFIRMED_S = 0.05
"""How far one record can move a live watermark, if `lateness_s` is smaller."""


class TelemetrySource:
    """One configured input, with its parse statistics and connection state."""

    def __init__(self, settings: SourceSettings) -> None:
        self.settings = settings
        self.name = settings.display_name
        """For a file without `settings.name`, a content hash is appended once the file has been read."""
        self.parse_context = ParseContext()
        self.total_rows = 0
        """A file's row count, including duplicates. Like its labels, known from the first batch on."""
        self._transport_state = TransportState()
        self._period_estimator = ReportPeriodEstimator()
        self._last_record_received_s = -inf
        self._final_state = ""

    @property
    def state(self) -> str:
        """The status text, such as `reading`, `connected, no devices` or `ended`."""
        if self._final_state or not self.settings.is_live:
            return self._final_state or "reading"
        is_stale = time.monotonic() - self._last_record_received_s > max(
            STALE_AFTER_S, 3 * (self._period_estimator.period_s or 0)
        )
        is_unreadable = (
            self.parse_context.skipped
            and not self.parse_context.records
            and isnan(self.parse_context.last_report_time_s)
        )
        stale_reason = "nothing readable" if is_unreadable else "no devices"
        return self._transport_state.unavailable_reason or (
            f"connected, {stale_reason}" if is_stale else "connected"
        )

    def stop(self) -> None:
        """Request shutdown; thread-safe. A live stream then ends with its final batch."""
        self._transport_state.stop_event.set()

    def iter_batches(
        self, max_rows: int = BATCH_ROWS, max_span_s: float = inf, progress: ProgressCallback | None = None
    ) -> Generator[Telemetry, None, None]:
        """Yield time-ordered batches of at most `max_rows` rows, blocking while waiting for input.

        A file is fully read and validated before its first batch. `max_span_s` and `progress` apply to files
        only. Raises InputError for invalid input, and OSError if the file cannot be read.
        """
        try:
            yield from (
                self._iter_live_batches(max_rows)
                if self.settings.is_live
                else self._iter_file_batches(max_rows, max_span_s, progress)
            )
        except InputError as error:
            self._final_state = f"failed: {error}"
            location = self.settings.display_name if self.settings.scheme else self.settings.location
            raise type(error)(f"cannot read {location}: {error}") from None
        self._final_state = "ended"

    async def stream(self) -> AsyncIterator[Telemetry]:
        """Yield the same batches, read in a worker thread. Cancelling the consumer stops the source."""
        batches, loop = self.iter_batches(), asyncio.get_running_loop()
        executor = ThreadPoolExecutor(1, thread_name_prefix="source")
        try:
            while batch := await loop.run_in_executor(executor, lambda: next(batches, None)):
                yield batch
        finally:
            self.stop()
            executor.submit(batches.close)
            executor.shutdown(wait=False)

    def _iter_file_batches(
        self, max_rows: int, max_span_s: float, progress: ProgressCallback | None
    ) -> Iterator[Telemetry]:
        head, blocks = peek_first_block(
            read_blocks(Path(self.settings.location), self.parse_context, progress)
        )
        with TimeSorter() as sorter:
            record_count, rebaser = 0, FileClockRebaser(self.parse_context)
            for rows in formats.parse_input(blocks, self.settings, self.parse_context):
                if self._transport_state.stop_event.is_set():
                    return
                sorter.add(
                    [rebaser.rebase_block(table) if isinstance(table, Packets) else table for table in rows]
                )
                self.total_rows += sum(map(len, rows))
                record_count += sum(map(count_records, rows))
            if not record_count:
                raise InputError(self._describe_empty_input())
            windows = map(self._finalize_rows, sorter.iter_windows(self.parse_context))
            first_window = next(windows)
            epoch = self._derive_identity(min(float(get_times_s(table)[0]) for table in first_window), head)
            pending_batch, sent_row_count = None, 0
            for tables, watermark_s in split_into_batches(
                chain([first_window], windows), max_rows, max_span_s
            ):
                if pending_batch:
                    yield pending_batch
                sent_row_count += sum(map(len, tables))
                # Sequence numbers derive from the row count and are at least REORDER_DEPTH apart, so the
                # daemon detects a repeated feed as a duplicate, not as reordering, for any batch size.
                pending_batch = Telemetry(
                    source=self.name,
                    epoch=epoch,
                    sequence=sent_row_count * REORDER_DEPTH,
                    complete_until_s=watermark_s,
                    **build_batch_fields(tables, self.parse_context.labels),
                )
            if pending_batch:
                yield replace(pending_batch, final=True)

    def _derive_identity(self, first_s: float, head: bytes) -> int:
        """Set `name` and return the epoch, both derived from the content so that re-feeding is idempotent."""
        is_wall_clock = first_s >= MIN_WALL_CLOCK_S
        if not self.settings.name:
            settings_key = f"{self.settings.device} {self.settings.direction} {self.settings.cell} ".encode()
            content_hash = zlib.crc32(settings_key + (f"{first_s:.3f}".encode() if is_wall_clock else head))
            self.name = f"{self.settings.display_name}#{content_hash:08x}"
        return round(first_s * 1e3) if is_wall_clock else 0

    def _describe_empty_input(self) -> str:
        if not isnan(self.parse_context.last_report_time_s) and not self.parse_context.skipped:
            return (
                "the gNB was connected, no devices were reported; capture again with a UE attached "
                "and scheduler metrics enabled"
            )
        if self.parse_context.format == "oai" and not self.parse_context.skipped:
            return "the log contains no per-UE MAC statistics; capture again with a UE attached"
        message = f"the input contains {self.parse_context.describe()}; check the file, or set --format."
        return " ".join([message, *self.parse_context.notes.values(), formats.SUPPORTED_FORMATS])

    def _iter_live_batches(self, max_rows: int) -> Iterator[Telemetry]:
        if self.settings.scheme == "stamp":
            probe = ProbeSource(self.settings, self.parse_context, self._transport_state)
            self._last_record_received_s = inf  # The probe reports missing replies itself.
            yield from probe.iter_batches(max_rows)
            return
        sequencer, context, newest_s = BatchSequencer(self.name), self.parse_context, -inf
        for rows in formats.parse_input(
            open_transport(self.settings, self._transport_state), self.settings, context
        ):
            rows = (
                []
                if self._transport_state.is_reading_backlog
                else [sort_and_deduplicate(table, context) for table in rows if table]
            )
            now_s = max((float(get_times_s(table)[-1]) for table in rows), default=context.last_report_time_s)
            if rows or (
                now_s != newest_s and not isnan(now_s) and not self._transport_state.is_reading_backlog
            ):
                lag_s, previous_s, newest_s = 0.0, newest_s, now_s
                if packets := next((table for table in rows if isinstance(table, Packets)), None):
                    # One outlier timestamp must not move the watermark of all flows.
                    confirmed_s = packets.sent_s[-2] if len(packets) > 1 else previous_s
                    lag_s = self.settings.lateness_s
                    if isfinite(confirmed_s):
                        now_s = min(now_s, confirmed_s + max(lag_s, MAX_UNCONFIRMED_S))
                elif now_s < previous_s - CLOCK_STEP_S:  # Over UDP, only its clock shows a gNB's restart.
                    context.has_ran_restarted = True
                for tables, watermark_s in (
                    split_into_batches([self._finalize_rows(rows)], max_rows) if rows else [([], now_s)]
                ):
                    yield self._mark_restart(
                        sequencer.build_batch(tables, context.labels, min(watermark_s, now_s) - lag_s)
                    )
            context.clear_labels()
        if sequencer.has_started:
            yield sequencer.build_batch([], [], final=True)
        if not (context.records or self._transport_state.stop_event.is_set()):
            raise InputError(self._describe_empty_input() if context.format else "the input is empty")

    def _mark_restart(self, batch: Telemetry) -> Telemetry:
        """Set `ran_restarted` in the first batch after the transport or the parser detected a restart."""
        if not (self._transport_state.has_ran_restarted or self.parse_context.has_ran_restarted):
            return batch
        self._transport_state.has_ran_restarted = self.parse_context.has_ran_restarted = False
        return replace(batch, ran_restarted=True)

    def _finalize_rows(self, rows: ParsedTables) -> ParsedTables:
        """Update the parse statistics and, for formats that omit it, set the report period."""
        if record_count := sum(map(count_records, rows)):
            self.parse_context.records += record_count
            self._last_record_received_s = time.monotonic()
        for table in rows:
            if isinstance(table, Packets):
                self.parse_context.update_clock_offset(table.delay_s)
        needs_period_estimate = self.parse_context.format in ("srsran", "scope")
        return (
            self._period_estimator.apply_period(rows, self.parse_context.labels)
            if needs_period_estimate
            else rows
        )
