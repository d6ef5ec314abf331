"""Parses delimited text with one row per outage, as a PLC exports it, into changes of each flow's state."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf

import numpy as np

from airtakt.adapters.parsers.context import IMPOSSIBLE, ParseContext, ParsedTables
from airtakt.adapters.parsers.delimited import CsvReader
from airtakt.adapters.parsers.delimited.layout import normalize_header
from airtakt.adapters.parsers.delimited.times import SECONDS_PER_LONG_UNIT
from airtakt.adapters.parsers.flow_columns import DEVICE_NAMES, MACHINE_NAMES, FlowConverter
from airtakt.adapters.parsers.packet_columns import KNOWN_COLUMN_NAMES
from airtakt.adapters.settings import ColumnField, SourceSettings
from airtakt.core.arrays import Floats, Ints
from airtakt.core.errors import InputError
from airtakt.core.telemetry import MAX_TIME_S, STATE_CHANGE, Direction, Packets

MAX_PACKET_INTERVAL_S = 1.0
"""If a device's rows are typically this close, they may be packets with a start and an end."""
MIN_DURATION_S = 1e-6


def _make_column_names(*words: str) -> list[str]:
    templates = ("{}", "{}time", "{}timestamp", "{}ts", "{}at", "{}date", "{}datetime", "{}utc", "time{}")
    subjects = ("outage", "downtime", "fault", "failure", "alarm", "event", "")
    return [
        subject + template.format(word) for subject in subjects for word in words for template in templates
    ]


_COLUMN_NAMES: dict[ColumnField, list[str]] = {
    "start": _make_column_names("start", "started", "begin", "from", "since", "down", "raised", "came"),
    "end": _make_column_names("end", "ended", "stop", "to", "until", "up", "cleared", "restored", "went"),
    "duration": [
        name + unit
        for name in ("duration", "outageduration", "downtime", "outage")
        for unit in ("", *SECONDS_PER_LONG_UNIT)
    ],
    "device": [*DEVICE_NAMES, *MACHINE_NAMES],
    "direction": KNOWN_COLUMN_NAMES["direction"],
}
_COLUMN_NAMES["start"].remove("downtime")
_COLUMN_NAMES["end"].remove("uptime")
_OUTAGE_WORD = re.compile(r"outage|downtime|fault|failure|alarm|restored|cleared|(^|_)down(_|$)")


@dataclass(frozen=True)
class _Outages:
    """One entry per row. `end_s` is NaN for an outage that has not ended, as is `start_s` for no outage."""

    device: Ints
    direction: Ints
    start_s: Floats
    end_s: Floats


def parse_blocks(
    blocks: Iterable[bytes], settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    """Yield the state changes of the whole input. Raises InputError as `parse_outages` does."""
    return parse_outages(CsvReader(blocks, context), settings, context)


def is_outage_log(reader: CsvReader, settings: SourceSettings) -> bool:
    """Return whether the columns describe outages. Raises InputError if they may also describe packets."""
    if settings.columns.keys() - {"device", "direction"}:
        return bool(settings.columns.keys() & {"start", "end", "duration"})
    indices = _find_columns(reader, settings)
    if not _has_time_columns(indices) or reader.find_column(KNOWN_COLUMN_NAMES["delay"]) is not None:
        return False
    if _OUTAGE_WORD.search(normalize_header(" ".join([settings.display_name, *reader.header]))):
        return True
    if reader.find_column(KNOWN_COLUMN_NAMES["sequence"]) is not None:
        return False
    start_s = reader.convert_sample(reader.make_time_converter(indices["start"], settings.time_unit))
    devices = np.array(reader.get_sample(indices["device"]) if "device" in indices else [""] * len(start_s))
    order = np.lexsort([start_s, devices])
    with np.errstate(invalid="ignore"):
        intervals_s = np.diff(start_s[order])[devices[order][1:] == devices[order][:-1]]
    if 2 * np.count_nonzero(intervals_s <= MAX_PACKET_INTERVAL_S) > max(len(intervals_s), 2):
        raise InputError(
            f"times in column {reader.header[indices['start']]!r} are at most {MAX_PACKET_INTERVAL_S:g} s "
            "apart, so rows may be outages or packets; set --format outages, or --format csv for packets"
        )
    return True


def parse_outages(
    reader: CsvReader, settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    """Yield the state changes of all rows as one table.

    Raises InputError if the start and the end or duration are missing or ambiguous, or for a followed file.
    """
    context.format = "outages"
    if settings.follow:
        raise InputError(
            "an outage log cannot be followed, since it shows an outage only afterwards; omit follow"
        )
    indices = _find_columns(reader, settings)
    if not _has_time_columns(indices):
        raise InputError(
            f"an outage log needs a start, and an end or a duration; {reader.describe_columns()}. "
            "Specify them with --column start=NAME and end=NAME"
        )
    if "end" in indices:
        indices.pop("duration", None)
    context.notes["columns"] = reader.describe_mapping(indices.items())
    outages = _read_outages(reader, indices, settings, context)
    if len(outages.device):
        yield [_build_state_changes(outages, *_get_observed_span_s(outages, settings, context), context)]


def _find_columns(reader: CsvReader, settings: SourceSettings) -> dict[ColumnField, int]:
    indices = {}
    for field, names in _COLUMN_NAMES.items():
        if field not in settings.columns:
            column = reader.find_column(names)
        else:
            column = reader.resolve_column(settings.columns[field]) if settings.columns[field] else None
        if column is not None:
            indices[field] = column
    return indices


def _has_time_columns(indices: dict[ColumnField, int]) -> bool:
    return "start" in indices and bool(indices.keys() & {"end", "duration"})


def _read_outages(
    reader: CsvReader, indices: dict[ColumnField, int], settings: SourceSettings, context: ParseContext
) -> _Outages:
    start_unit = settings.time_unit or reader.get_time_unit(indices["start"])
    convert_start = reader.make_time_converter(indices["start"], start_unit)
    if "end" in indices:
        end_unit = settings.time_unit or reader.get_time_unit(indices["end"]) or start_unit
        convert_end = reader.make_time_converter(indices["end"], end_unit)
    else:
        convert_end = reader.make_duration_converter(indices["duration"], settings.delay_unit)
    flow_converter = FlowConverter(
        indices, settings.device_name, settings.get_direction(Direction.ROUND_TRIP), context
    )
    parts, row_count = [], 0
    for block in reader.iter_blocks(indices.values()):
        flows, start_s, end_s = flow_converter.convert(block), convert_start(block), convert_end(block)
        is_valid = (flows["device"] >= 0) & (flows["direction"] >= 0) & ~np.isinf(start_s) & ~np.isinf(end_s)
        is_valid &= np.isnan(end_s) | ~np.isnan(start_s)
        # A row without a readable timestamp is a footer or a repeated header.
        is_outage = np.isfinite(start_s) | (np.isfinite(end_s) & ("end" in indices))
        end_s = end_s if "end" in indices else np.where(is_valid, start_s, 0) + end_s
        is_valid &= ~((end_s < start_s) | (np.fmax(abs(start_s), abs(end_s)) > MAX_TIME_S))
        if len(invalid_rows := np.flatnonzero(is_outage & ~is_valid)):
            raise InputError(
                f"data row {row_count + invalid_rows[0] + 1} has an invalid device, direction or time, or "
                "ends before it starts; correct it, since skipping it would overestimate availability"
            )
        row_count += len(is_valid)
        context.skip(IMPOSSIBLE, int(np.count_nonzero(~is_valid)))
        parts.append([column[is_valid] for column in (flows["device"], flows["direction"], start_s, end_s)])
    return _Outages(*map(np.concatenate, zip(*parts, strict=True)))


def _get_observed_span_s(
    outages: _Outages, settings: SourceSettings, context: ParseContext
) -> tuple[float, float]:
    times_s = np.append(outages.start_s, outages.end_s)
    from_s, until_s = (
        default_s if moment is None else moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        for moment, default_s in (
            (settings.observed_from, np.fmin.reduce(times_s, initial=inf)),
            (settings.observed_until, np.fmax.reduce(times_s, initial=-inf)),
        )
    )
    if not from_s < until_s:
        raise InputError("the log covers no time; set --observed-from and a later --observed-until")
    if settings.observed_from is None or settings.observed_until is None:
        context.notes["span"] = (
            f"The log is taken to cover {_format_time(from_s)} to {_format_time(until_s)}, as its outages "
            "do. For the availability of a shift or a day, set --observed-from and --observed-until."
        )
    return float(from_s), float(until_s)


def _format_time(time_s: float) -> str:
    return f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%d %H:%M:%S}" if time_s > 1e9 else f"{time_s:g} s"


def _build_state_changes(outages: _Outages, from_s: float, until_s: float, context: ParseContext) -> Packets:
    """Return each flow's state at `from_s`, at `until_s`, and at each change. Overlapping outages merge."""
    is_outside = (outages.end_s < from_s) | (outages.start_s > until_s)
    context.skip("outside the observed span", int(np.count_nonzero(is_outside)))
    spans_by_flow: dict[tuple[int, int], list[list[float]]] = {}
    for row in outages.start_s.argsort().tolist():
        spans = spans_by_flow.setdefault((outages.device[row], outages.direction[row]), [])
        start_s = max(outages.start_s[row], from_s)
        end_s = inf if np.isnan(outages.end_s[row]) else outages.end_s[row]
        if not (start_s < until_s and end_s - start_s >= MIN_DURATION_S):
            continue
        if spans and start_s <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], end_s)
        else:
            spans.append([start_s, end_s])
    rows = []
    for flow, spans in spans_by_flow.items():
        delays_by_time_s = {from_s: 0.0, until_s: 0.0}
        for start_s, end_s in spans:
            delays_by_time_s |= {start_s: np.nan, min(end_s, until_s): np.nan if end_s > until_s else 0.0}
        rows += [(*flow, *change) for change in delays_by_time_s.items()]
    # The source adds one record per emitted row, but the records of this format are its outages.
    context.records += int(np.count_nonzero(~is_outside)) - len(rows)
    device, direction, sent_s, delay_s = np.array(rows).T
    return Packets(
        device=device,
        direction=direction,
        sequence=np.full(len(rows), STATE_CHANGE),
        sent_s=sent_s,
        delay_s=delay_s,
    )
