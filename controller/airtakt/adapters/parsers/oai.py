"""Parses OpenAirInterface MAC statistics, from the gNB's output or from nrMAC_stats.log."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from airtakt.adapters.ingest.files import MAX_RECORD_BYTES, iter_complete_lines, normalize_text
from airtakt.adapters.parsers.context import ParseContext, ParsedTables
from airtakt.adapters.parsers.oai_lines import OaiReports, extract_reports, normalize_legacy_lines
from airtakt.adapters.parsers.oai_timeline import (
    BLOCK_FRAMES,
    COUNTERS,
    FRAME_S,
    REWRITE_INTERVAL_S,
    ReportInterval,
    ReportTimeline,
)
from airtakt.adapters.parsers.reports import build_radio_table, mask_unmeasured, register_rnti_labels
from airtakt.adapters.settings import SourceSettings
from airtakt.core.arrays import Floats, fill_nan
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Radio

MAX_GNBS = 64
MAX_COUNT_PER_BLOCK = 256
"""More measurements than a UE reports between two resets of the RSRP and SINR sums."""
MAX_TRACKED_UES = 10_000

# The prefix with which Docker Compose, kubectl or syslog identifies a line's program.
_ORIGIN = re.compile(rb"([\w.-]+) +\| |\[pod/(\S+)\] |\w{3} [ \d]\d [\d:]{8} (\S+ [^\s:\[]+)")
_STATISTICS = re.compile(rb"Frame\.Slot|UE RNTI |UE ID |lsch_rounds")


def parse_blocks(
    blocks: Iterable[bytes], settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    """Yield the radio rows of each block, with counters converted to per-interval deltas.

    Raises InputError if the log interleaves several gNBs without a prefix that names them.
    """
    parsers: dict[bytes, _GnbParser] = {}
    last_origin = b""
    for text in map(normalize_text, iter_complete_lines(blocks, context, require_final_newline=True)):
        texts, last_origin = _split_by_origin(text, last_origin)
        for origin, origin_text in texts.items():
            if origin not in parsers and _STATISTICS.search(origin_text):
                _add_gnb(parsers, origin, settings, context)
        yield [
            table
            for origin, parser in parsers.items()
            if origin in texts or not text
            for table in parser.parse_text(texts.get(origin, b""))
        ]
    yield [table for parser in parsers.values() for table in parser.parse_text(b"")]


def _split_by_origin(text: bytes, origin: bytes) -> tuple[dict[bytes, bytes], bytes]:
    """Return the lines of each program that a prefix names, and the last program.

    A line without a prefix continues the previous line's program, which at the start is `origin`.
    """
    first_match = next(filter(None, map(_ORIGIN.match, text[: 2**14].split(b"\n"))), None)
    if not (origin or first_match):
        return {b"": text}, b""
    lines_by_origin: dict[bytes, list[bytes]] = {}
    for line in text.splitlines(keepends=True):
        if match := _ORIGIN.match(line) or (None if origin else first_match):
            origin = match[1] or match[2] or match[3]
        lines_by_origin.setdefault(origin, []).append(line)
    return {name: b"".join(lines) for name, lines in lines_by_origin.items()}, origin


def _add_gnb(
    parsers: dict[bytes, "_GnbParser"], origin: bytes, settings: SourceSettings, context: ParseContext
) -> None:
    if len(parsers) == MAX_GNBS:
        raise InputError(f"the log names more than {MAX_GNBS} gNBs; split it by their prefixes")
    parsers[origin] = _GnbParser((settings.cell or 0) + len(parsers), context, is_live=settings.is_live)
    if len(parsers) > 1:
        cells = (
            f"{name.decode(errors='replace')!r} is cell {parser.cell}" for name, parser in parsers.items()
        )
        context.notes["gnbs"] = f"The log has several gNBs: {', '.join(cells)}."


class _GnbParser:
    """Parses the output of one gNB."""

    def __init__(self, cell: int, context: ParseContext, *, is_live: bool) -> None:
        self.cell, self._context = cell, context
        self._timeline = ReportTimeline(context, is_live=is_live)
        self._buffer = b""
        self._count_history: dict[tuple[int, str], tuple[float, int]] = {}
        """Each UE's last measurement count, and how often it has risen since it last fell."""

    def parse_text(self, text: bytes) -> ParsedTables:
        """Return the rows of the complete statistics blocks. An empty `text` completes the last block."""
        if not (text := self._take_complete_blocks(text)):
            return []
        timeline = self._timeline
        timeline.has_frame_numbers |= b"Frame.Slot" in text
        reports = extract_reports(normalize_legacy_lines(text), has_frame_numbers=timeline.has_frame_numbers)
        if not (intervals := timeline.assign_times(reports)):
            return []
        if not timeline.has_frame_numbers:
            self._discard_cumulative_means(reports, [row for row, *_ in intervals])
        return [_build_radio(reports, intervals, timeline.counters, self.cell, self._context)]

    def _take_complete_blocks(self, text: bytes) -> bytes:
        buffer = self._buffer + text
        last_block_start = buffer.rfind(b"Frame.Slot")
        if last_block_start < 0:
            last_block_start = max(buffer.rfind(b"UE RNTI "), buffer.rfind(b"UE ID "))
        end = (
            last_block_start
            if text and last_block_start >= 0 and len(buffer) < MAX_RECORD_BYTES
            else len(buffer)
        )
        self._buffer = buffer[end:]
        return buffer[:end]

    def _discard_cumulative_means(self, reports: OaiReports, rows: list[int]) -> None:
        """Zero the counts of RSRP and SINR means that reach back further than one block.

        Only the console output resets the sums, every 1.28 s, so a count never rises in two consecutive
        snapshots. Above `stats_max_ue` it stops. The means are too coarsely rounded to difference them.
        """
        if len(self._count_history) > MAX_TRACKED_UES:
            self._count_history.clear()
        for name in reports.values.keys() & {"rsrp_count", "sinr_count"}:
            counts = reports.values[name]
            for row in rows:
                key, count = (int(reports.rnti[row]), name), counts[row]
                last_count, rise_count = self._count_history.get(key, (np.inf, 0))
                rise_count = (
                    rise_count + 1
                    if count > last_count
                    else rise_count * (count == last_count and rise_count > 1)
                )
                self._count_history[key] = count, rise_count
                if rise_count > 1 or count > MAX_COUNT_PER_BLOCK:
                    counts[row] = 0
                    self._context.notes["means"] = (
                        "RSRP and SS-SINR were dropped where they are means since the UE attached; raise the "
                        "gNB's stats_max_ue above its UE count."
                    )


def _build_radio(
    reports: OaiReports, intervals: list[ReportInterval], counters: Floats, cell: int, context: ParseContext
) -> Radio:
    rows, end_s, previous, previous_s = map(np.array, zip(*intervals, strict=True))
    interval_s = end_s - previous_s

    def get_field(name: str) -> Floats:
        return np.asarray(reports[name][rows])

    counter_deltas = (counters[rows] - counters[previous]).T
    # A counter that decreases indicates that the RNTI was reassigned.
    counter_deltas[:, (counter_deltas < 0).any(axis=0)] = np.nan
    deltas = dict(zip(COUNTERS, counter_deltas, strict=True))
    in_sync = get_field("out_of_sync") == 0

    def build_link_columns(prefix: str) -> dict[str, Floats]:
        blocks = deltas[f"{prefix}_first"] + deltas[f"{prefix}_rounds"]
        # The gNB keeps printing the last values of an idle link.
        is_active = in_sync & (fill_nan(blocks, get_field(f"{prefix}_first")) > 0)
        rank = get_field(f"{prefix}_rank")
        return {
            "blocks": blocks,
            "block_errors": np.minimum(deltas[f"{prefix}_rounds"] + deltas[f"{prefix}_errors"], blocks),
            "throughput_bps": fill_nan(
                8 * deltas[f"{prefix}_bytes"] / interval_s, get_field(f"{prefix}_mbps") * 1e6
            ),
            "mcs": mask_unmeasured(is_active, get_field(f"{prefix}_mcs")),
            "sinr_db": mask_unmeasured(is_active, get_field(f"{prefix}_snr_db")),
            "rank": mask_unmeasured(in_sync & (rank != 0), rank),
        }

    uplink, downlink = build_link_columns("ul"), build_link_columns("dl")
    # Releases that omit the sync state also print CQI 0, RI 1 before the first CSI report.
    has_csi = in_sync & ((get_field("cqi") != 0) | (get_field("has_sync_state") == 1))
    downlink |= {
        "cqi": mask_unmeasured(has_csi, get_field("cqi")),
        "rank": mask_unmeasured(has_csi, downlink["rank"]),
        "rsrp_dbm": mask_unmeasured(in_sync & (get_field("rsrp_count") > 0), get_field("rsrp_dbm")),
        "reference_sinr_db": mask_unmeasured(in_sync & (get_field("sinr_count") > 0), get_field("sinr_db")),
    }
    cells = np.full(len(rows), float(cell))
    shared = {
        "device": register_rnti_labels(cells, reports.rnti[rows].astype(float), context),
        "cell": cells,
        "end_s": end_s,
        "ran_ue_id": fill_nan(get_field("ran_ue_id"), -1),
        "interval_s": fill_nan(interval_s, BLOCK_FRAMES * FRAME_S if reports.frames else REWRITE_INTERVAL_S),
    }
    return build_radio_table(context, shared, uplink, downlink)
