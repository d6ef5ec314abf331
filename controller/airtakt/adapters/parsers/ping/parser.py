"""Assigns the lines of ping output to targets and runs, and reconciles each run with its summary."""

import re
from collections.abc import Iterable, Iterator
from math import isnan, nan

import numpy as np

from airtakt.adapters.ingest.files import iter_complete_lines, normalize_text
from airtakt.adapters.parsers.context import MALFORMED, REPEATED, UNRECOGNIZED, ParseContext, ParsedTables
from airtakt.adapters.parsers.ping.lines import LineKind, PingLine, classify_line
from airtakt.adapters.parsers.ping.prefixes import PrefixParser
from airtakt.adapters.parsers.ping.runs import DEFAULT_PERIOD_S, HALF_RANGE, PingRun, PingTarget
from airtakt.adapters.parsers.ping.targets import TargetSelector
from airtakt.adapters.settings import SourceSettings
from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Direction, Packets

SAMPLE_LINES = 200
MAX_LINE_LENGTH = 2**10
"""Bounds the cost of the patterns. Only the delay list of fping is longer."""

# A fast path for the most frequent line. `classify_line` gives the same result.
_PLAIN_REPLY = re.compile(
    r"(?:\[(\d{10}\.\d{6})\] )?\d+ bytes from (\d+\.\d+\.\d+\.\d+): icmp_seq=(\d{1,5}) ttl=\d+ "
    r"time=(\d{1,9}(?:\.\d+)?) ms"
)


def parse_blocks(
    blocks: Iterable[bytes], settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    """Yield the packets that each block settles.

    Raises InputError if a file contradicts its summary or lacks the interval, or if `settings.device` is
    set for a file with several targets.
    """
    parser = None
    for block in iter_complete_lines(blocks, context):
        lines = _split_lines(block)
        parser = parser or (_PingParser(settings, context, lines) if lines else None)
        yield parser.parse_lines(lines) if parser else []
    if parser:
        yield parser.finish_input()


def is_ping_output(head: bytes) -> bool:
    """Return whether `head` contains a reply, or a header and the outcome of a request."""
    kinds = {line.kind for _, line in _classify_sample(_split_lines(head))}
    return bool(kinds & {LineKind.REPLY, LineKind.DELAY_LIST}) or (
        LineKind.HEADER in kinds and bool(kinds & {LineKind.FAILURE, LineKind.SEND_ERROR, LineKind.SUMMARY})
    )


def _split_lines(block: bytes) -> list[str]:
    return normalize_text(block).decode(errors="replace").split("\n")[: None if block else 0]


def _classify_sample(lines: list[str]) -> list[tuple[float, PingLine]]:
    split_lines = map(PrefixParser().split_line, lines[:SAMPLE_LINES])
    return [(time_s, classify_line(text[:MAX_LINE_LENGTH])) for _, time_s, text in split_lines if text]


class _PingParser:
    def __init__(self, settings: SourceSettings, context: ParseContext, first_lines: list[str]) -> None:
        self._settings, self._context, self._prefixes = settings, context, PrefixParser()
        self._is_live = settings.is_live
        self._selector, self._follows_summary = TargetSelector(settings, context), False
        self._failure_texts = {"Request timed out."}
        self._warm_up_count, self._origin = 0, ""
        self._emitted: list[tuple[PingTarget, Floats]] = []
        sample = _classify_sample(first_lines)
        self._clock_s = nan
        self._first_timestamp_s = next((time_s for time_s, _ in sample if not isnan(time_s)), nan)
        self._is_unnumbered_without_header = not any(
            line.kind == LineKind.HEADER for _, line in sample
        ) and any(line.kind == LineKind.REPLY and line.sequence is None for _, line in sample)

    def parse_lines(self, lines: list[str]) -> ParsedTables:
        """Process `lines`, and return the packets that no later line can change."""
        for line in lines:
            if match := _PLAIN_REPLY.fullmatch(line):
                timestamp, address, sequence, delay_ms = match.groups()
                timestamp_s, delay_s = float(timestamp or nan), float(delay_ms) * 1e-3
                run = self._selector.select_by_address(address).run
                if not (run and run.add_next_reply(int(sequence), timestamp_s, delay_s)):
                    self._add_request(PingLine(LineKind.REPLY, address, int(sequence), delay_s), timestamp_s)
            else:
                origin, timestamp_s, text = self._prefixes.split_line(line)
                if text:
                    self._process_line(origin, timestamp_s, text)
        for target in self._selector.targets:
            if target.run and self._is_live:
                self._emit_packets(target, target.run, timeout_s=self._settings.lateness_s)
            elif target.run and target.run.pending_count > 2 * HALF_RANGE:
                if isnan(target.run.estimate_period_s()):
                    raise InputError("the output has no timestamps; set --period to ping's interval")
                self._emit_packets(target, target.run, reorder_count=HALF_RANGE)
        return self._build_tables()

    def finish_input(self) -> ParsedTables:
        """Return the packets of all open runs."""
        for target in self._selector.targets:
            self._close_run(target)
        return self._build_tables()

    def _process_line(self, origin: str, timestamp_s: float, text: str) -> None:
        is_too_long = len(text) > MAX_LINE_LENGTH and not re.fullmatch(r"\S+ +: [-\d., ]+", text)
        line = PingLine(LineKind.UNRECOGNIZED) if is_too_long else classify_line(text)
        if origin and line.kind in (LineKind.HEADER, LineKind.REPLY):
            self._origin = self._origin or origin
            if origin != self._origin:
                raise InputError(
                    f"the log has pings from {self._origin} and {origin}; give each its own file"
                )
        match line.kind:
            case LineKind.HEADER:
                self._start_run(line, timestamp_s)
            case LineKind.FAILURE if line.sequence is None:
                self._add_unnumbered_failure(line, timestamp_s, text)
            case LineKind.REPLY | LineKind.OUTSTANDING | LineKind.FAILURE:
                self._add_request(line, timestamp_s)
            case LineKind.SEND_ERROR:
                if (
                    self._selector.current
                    and self._selector.current.run
                    and not self._selector.is_interleaved
                ):
                    self._selector.current.run.add_send_error()
            case LineKind.SUMMARY_TITLE:
                self._selector.select_if_known(line.host_name)
            case LineKind.SUMMARY:
                self._reconcile_summary(line)
            case LineKind.DELAY_LIST:
                self._add_delay_list(line)
            case LineKind.INFORMATION:
                if match := re.search(r"\(warmup (\d{1,9})\)", text):  # PsPing omits these from its totals.
                    self._warm_up_count = int(match[1])
            case kind:
                reasons = {LineKind.DUPLICATE: REPEATED, LineKind.MALFORMED: MALFORMED}
                self._context.skip(reasons.get(kind, UNRECOGNIZED))

    def _start_run(self, header: PingLine, timestamp_s: float) -> None:
        target = self._selector.select_by_name(header.host_name, header.address)
        self._close_run(target)
        run = self._open_run(target)
        run.has_header, run.is_unnumbered, run.first_number = (
            True,
            header.sequence is None,
            header.sequence or 0,
        )
        self._follows_summary = False
        if not isnan(timestamp_s):
            target.next_sent_s = timestamp_s

    def _add_request(self, line: PingLine, timestamp_s: float) -> None:
        if line.host_name:
            target = self._selector.select_by_name(line.host_name, is_named=True)
        elif line.address or not self._selector.is_interleaved:
            target = self._selector.select_by_address(line.address)
        else:
            return  # The line names no target. A sequence gap or the summary shows the loss.
        run, number = self._locate_request(target, line.sequence, timestamp_s, line.delay_s)
        if line.kind == LineKind.REPLY:
            run.add_reply(number, timestamp_s, line.delay_s)
        elif line.kind == LineKind.OUTSTANDING:
            run.add_outstanding(number, timestamp_s)
        else:
            run.add_failure(number, timestamp_s)

    def _add_unnumbered_failure(self, line: PingLine, timestamp_s: float, text: str) -> None:
        run = self._selector.current and self._selector.current.run
        is_expected = run.is_unnumbered if run else self._is_unnumbered_without_header
        if not is_expected or (self._follows_summary and text not in self._failure_texts):
            self._context.skip(UNRECOGNIZED)
            return
        if self._selector.is_interleaved and not self._is_unnumbered_without_header:
            raise InputError(
                f"the line {text[:60]!r} names no target, and several pings write to the input at once; "
                "give each its own file"
            )
        if len(self._failure_texts) < SAMPLE_LINES:
            self._failure_texts.add(text)
        run, number = self._locate_request(self._selector.select_by_address(""), None, timestamp_s, nan)
        run.error_reply_count += bool(line.address)
        run.add_failure(number, timestamp_s)

    def _add_delay_list(self, line: PingLine) -> None:
        target = self._selector.select_by_name(line.host_name, is_named=True)
        if not target.run:
            run = self._open_run(target)
            for number, delay_s in enumerate(line.values):
                if not isnan(delay_s):
                    run.add_reply(number, nan, delay_s)
        received_count = sum(not isnan(delay_s) for delay_s in line.values)
        self._reconcile_summary(line._replace(values=(len(line.values), received_count, nan)))

    def _locate_request(
        self, target: PingTarget, sequence: int | None, timestamp_s: float, delay_s: float
    ) -> tuple[PingRun, int]:
        """Return the run and the number of a request, starting a new run if its `sequence` restarted."""
        if not isnan(timestamp_s):
            self._clock_s = timestamp_s
        run = target.run or self._open_run(target)
        if sequence is None:
            run.is_unnumbered = True
            return run, run.highest_number + 1
        number = run.unwrap_sequence(sequence, timestamp_s, delay_s)
        if number is None:
            self._close_run(target)
            return self._open_run(target), sequence
        return run, number

    def _reconcile_summary(self, summary: PingLine) -> None:
        target = (
            self._selector.select_by_name(summary.host_name, is_named=True)
            if summary.host_name
            else self._selector.select_by_address("")
        )
        run = target.run or self._open_run(target)
        sent_count, received_count, duration_s = (
            int(summary.values[0]),
            int(summary.values[1]),
            summary.values[2],
        )
        if received_count and not run.reply_count + run.error_reply_count:
            raise InputError("ping received replies but printed no times; omit -q, -f and -s below 16")
        if run.lowest_number == 0 or run.first_number is None:
            # Of the implementations with a summary, only iputils counts from 1 and states a duration.
            run.first_number = int(run.lowest_number != 0 and not isnan(duration_s))
        line_count = max(run.highest_number - run.first_number + 1, 0)
        # Windows counts an ICMP error as received, and prints no line for a request that Ctrl-C interrupts.
        missing_replies = received_count - run.reply_count
        if (
            line_count > sent_count + self._warm_up_count
            or not -self._warm_up_count <= missing_replies <= run.error_reply_count
            or (run.is_unnumbered and line_count < sent_count - 1)
        ):
            self._report_mismatch(
                f"the summary of {target.host_name or 'ping'} states {sent_count:,} sent and "
                f"{received_count:,} received, but the lines show {line_count:,} sent and "
                f"{run.reply_count:,} received"
            )
        else:
            run.extend_to(run.first_number + sent_count - 1)
        if sent_count > 1:
            run.summary_period_s = duration_s / (sent_count - 1)
        self._follows_summary = True
        if not run.is_unnumbered:  # On Windows, Ctrl-Break prints a summary and the run continues.
            self._close_run(target, has_summary=True)

    def _report_mismatch(self, description: str) -> None:
        if not self._is_live:
            raise InputError(f"{description}; use the complete output, or delete the summary")
        self._context.notes["summary"] = f"Lines are missing or repeated: {description}."

    def _open_run(self, target: PingTarget) -> PingRun:
        target.run = PingRun(target, self._context, self._settings.period_s)
        return target.run

    def _close_run(self, target: PingTarget, *, has_summary: bool = False) -> None:
        if run := target.run:
            if not has_summary:
                run.extend_to(run.last_unsent_number)
            if self._is_live or not (has_summary or run.is_unnumbered):
                run.discard_in_flight()
            self._emit_packets(target, run)
            target.run = None

    def _emit_packets(
        self, target: PingTarget, run: PingRun, *, reorder_count: int = 0, timeout_s: float | None = None
    ) -> None:
        if not run.pending_count:
            return
        period_s = run.estimate_period_s()
        # With `ping -D`, a run without replies has no timestamp, so it takes its time from the other runs.
        duration_s = run.pending_count * (DEFAULT_PERIOD_S if isnan(period_s) else period_s)
        starts_s = (target.next_sent_s, self._clock_s, self._first_timestamp_s - duration_s)
        start_s = next((time_s for time_s in starts_s if not isnan(time_s)), nan)
        columns = run.emit_packets(reorder_count=reorder_count, timeout_s=timeout_s, start_s=start_s)
        if columns.size:
            self._emitted.append((target, columns))
            if isnan(period_s) and isnan(run.first_timestamp_s):
                self._context.notes["period"] = (
                    "No timestamps: requests are assumed to be 1 s apart. Set --period for another interval."
                )

    def _build_tables(self) -> ParsedTables:
        emitted, self._emitted = self._emitted, []
        if not emitted:
            return []
        sequence, sent_s, delay_s = np.hstack([columns for _, columns in emitted])
        devices = [self._context.register_label(target.label) for target, _ in emitted]
        columns = {
            "device": np.repeat(devices, [columns.shape[1] for _, columns in emitted]),
            "direction": np.full(len(sequence), self._settings.get_direction(Direction.ROUND_TRIP)),
            "sequence": sequence,
            "sent_s": sent_s,
            "delay_s": delay_s,
        }
        return [self._context.build_table(Packets, columns)]
