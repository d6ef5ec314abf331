"""Parses delimited text with one row per packet."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from airtakt.adapters.ingest.ordering import compute_stream_keys
from airtakt.adapters.parsers.context import ParseContext, ParsedTables
from airtakt.adapters.parsers.delimited import CsvReader
from airtakt.adapters.parsers.delimited.reader import CellBlock, ColumnConverter
from airtakt.adapters.parsers.delimited.relative_units import (
    compute_intervals,
    infer_unit_from_durations,
    match_unit,
)
from airtakt.adapters.parsers.delimited.times import UNITS_PER_SECOND
from airtakt.adapters.parsers.flow_columns import FlowConverter, parse_direction
from airtakt.adapters.parsers.loss_markers import LossClassifier
from airtakt.adapters.parsers.outage_log import is_outage_log, parse_outages
from airtakt.adapters.parsers.packet_columns import PacketColumns, find_columns
from airtakt.adapters.settings import ColumnField, SourceSettings
from airtakt.core.arrays import Bools, Floats, fill_nan
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Direction, Packets

_FLOW_FIELDS: tuple[ColumnField, ...] = ("device", "direction")
SEQUENCE_CHECK_ROWS = 2_000
MISSING_ARRIVAL_MARKERS_S = (0, *(-1 / per_second for per_second in UNITS_PER_SECOND.values()))


def parse_blocks(
    blocks: Iterable[bytes], settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    """Yield the packets of each block, or the state changes if the columns are those of an outage log.

    Raises InputError for missing or ambiguous columns, units, status values or flows.
    """
    reader = CsvReader(blocks, context)
    if settings.format is None and is_outage_log(reader, settings):
        return parse_outages(reader, settings, context)
    return _parse_packets(reader, settings, context)


def _parse_packets(
    reader: CsvReader, settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    columns = find_columns(reader, settings)
    indices = columns.indices
    further_columns = [("lost", column) for column in columns.status_columns if column != indices.get("lost")]
    context.notes["columns"] = reader.describe_mapping([*indices.items(), *further_columns])
    if (
        "direction" in indices
        and max(map(parse_direction, cells := reader.get_sample(indices["direction"])), default=0) < 0
    ):
        raise InputError(f"direction {cells[0]!r} is unknown; use uplink, downlink or round-trip")
    timing = _TimingConverter(reader, columns, settings)
    convert_numbers = reader.make_number_converter(indices["sequence"]) if "sequence" in indices else None
    flow_converter = FlowConverter(indices, settings.device_name, columns.direction, context)
    for block_index, block in enumerate(reader.iter_blocks([*indices.values(), *columns.status_columns])):
        sequence = (
            convert_numbers(block) if convert_numbers else np.full(len(next(iter(block.values()))), np.nan)
        )
        with np.errstate(invalid="ignore"):
            sent_s, delay_s = timing.convert(block, sequence)
        flows = flow_converter.convert(block)
        # A round trip is timed on one clock, so a negative delay is invalid.
        delay_s[(delay_s < 0) & (flows["direction"] == Direction.ROUND_TRIP)] = np.inf
        if (
            not columns.status_columns
            and ((delay_s == 0) & (flows["direction"] == Direction.ROUND_TRIP)).any()
        ):
            context.notes["zero"] = (
                "Round trips of 0 count as delivered. If they are losses, set --lost-value 0."
            )
        sequence[(sequence > np.floor(sequence)) | (sequence < -1)] = np.inf
        values = {"sequence": fill_nan(sequence, -1), "sent_s": sent_s, "delay_s": delay_s}
        packets = context.build_table(Packets, flows | values)
        if block_index == 0 and convert_numbers:
            numbered = packets.take((packets.sequence >= 0).nonzero()[0][:SEQUENCE_CHECK_ROWS])
            _reject_shared_counter(numbered, reader.header[indices["sequence"]])
            _reject_mixed_flows(numbered, reader.header[indices["sequence"]], reader)
        yield [packets]


class _TimingConverter:
    """Derives send times and delays from the available send time, receive time and delay columns."""

    def __init__(self, reader: CsvReader, columns: PacketColumns, settings: SourceSettings) -> None:
        indices = columns.indices
        time_columns = [indices.get("sent"), indices.get("received")]
        declared_units = [
            unit for column in time_columns if column is not None and (unit := reader.get_time_unit(column))
        ]
        self._reader, self._indices, self._is_live = reader, indices, settings.is_live
        self._losses = LossClassifier("", settings.lost_values)
        self._classifiers_by_column = {
            column: LossClassifier(reader.header[column], settings.lost_values)
            for column in columns.status_columns
        }
        self._convert_sent, self._convert_received = (
            None
            if column is None
            else reader.make_time_converter(
                column,
                settings.time_unit or reader.get_time_unit(column) or next(iter(declared_units), None),
                allow_words=column == indices.get("received"),
                infer_unit=lambda: _infer_time_unit(reader, indices, settings),
            )
            for column in time_columns
        )
        self._period_s = settings.period_s or np.nan
        self._convert_delay = None
        if "delay" in indices:
            unit = settings.delay_unit or reader.get_time_unit(indices["delay"])
            self._convert_delay = self._make_delay_converter(reader, indices["delay"], unit)

    def convert(self, block: CellBlock, sequence: Floats) -> tuple[Floats, Floats]:
        """Return the send times and delays of `block`, in seconds."""
        received_s = self._convert_received(block) if self._convert_received else None
        delay_s = self._convert_delay(block) if self._convert_delay else np.full(len(sequence), np.nan)
        for field, values in (("received", received_s), ("delay", delay_s)):
            if values is not None and field in self._indices:
                values[self._losses.find_loss_markers(block[self._indices[field]], values)] = np.nan
        if self._convert_sent:
            sent_s = self._convert_sent(block)
        else:
            sent_s = sequence * self._period_s if received_s is None else received_s - delay_s
        if received_s is not None and self._convert_sent:
            # Without a receive time, a delay of zero or less is also a placeholder.
            is_missing = np.isnan(received_s) | ((received_s <= 0) & (received_s != sent_s))
            is_missing[is_missing] = np.isnan(received_s[is_missing]) | np.isin(
                received_s[is_missing], MISSING_ARRIVAL_MARKERS_S
            )
            difference_s = np.where(is_missing, np.nan, (received_s - sent_s).round(6))
            delay_s = np.where(np.isnan(delay_s) | (is_missing & (delay_s <= 0)), difference_s, delay_s)
            sent_s = fill_nan(sent_s, received_s - delay_s)
        for column, classifier in self._classifiers_by_column.items():
            delay_s[classifier.find_lost_rows(block[column], delay_s)] = np.nan
        if not self._is_live and (is_unreadable := np.isinf(delay_s) & np.isfinite(sent_s)).any():
            self._reject_unknown_words(block, is_unreadable)
        return sent_s, delay_s

    def _reject_unknown_words(self, block: CellBlock, is_unreadable: Bools) -> None:
        """A word instead of a delay may mean a loss, which skipping its row would hide."""
        column = self._indices["delay" if "delay" in self._indices else "received"]
        for cell in block[column].filter(is_unreadable).drop_null().unique().to_pylist():
            if not any(map(str.isdigit, cell)) and any(map(str.isalpha, cell)):
                raise InputError(
                    f"column {self._reader.header[column]!r} contains non-numeric {cell[:40]!r}; if it "
                    "means a lost packet, name it with --lost-value"
                )

    def _make_delay_converter(self, reader: CsvReader, column: int, unit: str | None) -> ColumnConverter:
        header, convert_numbers = (
            reader.header[column],
            reader.make_number_converter(column, allow_words=True),
        )
        sample_delays = reader.convert_sample(convert_numbers)
        inferred_unit = self._infer_delay_unit(reader, sample_delays)
        if unit and inferred_unit and unit != inferred_unit:
            raise InputError(
                f"column {header!r} is declared in {unit}, but the timestamps imply {inferred_unit}; "
                "set --time-unit or --delay-unit"
            )
        if not (unit := unit or inferred_unit):
            raise InputError(
                f"column {header!r} names no unit; set --delay-unit, or rename it to '{header} (ms)'"
            )
        # -1 marks a loss, unless other negative delays indicate a clock offset.
        has_loss_marker = not ((sample_delays < 0) & (sample_delays != -1)).any() and not (
            self._convert_sent and self._convert_received
        )

        def convert_block(block: CellBlock) -> Floats:
            values = convert_numbers(block)
            if has_loss_marker:
                values[values == -1] = np.nan
            return values / UNITS_PER_SECOND[unit]

        return convert_block

    def _infer_delay_unit(self, reader: CsvReader, delays: Floats) -> str | None:
        if not (self._convert_sent and self._convert_received):
            return None
        with np.errstate(invalid="ignore", divide="ignore"):
            ratios = delays / (
                reader.convert_sample(self._convert_received) - reader.convert_sample(self._convert_sent)
            )
        return match_unit(ratios)


def _infer_time_unit(
    reader: CsvReader, indices: Mapping[ColumnField, int], settings: SourceSettings
) -> str | None:
    """Return the unit of relative timestamps that the delays, the period or the send rate imply, or None."""

    def read_sample(field: ColumnField) -> Floats:
        return reader.convert_sample(reader.make_number_converter(indices[field], allow_words=True))

    times = read_sample("sent" if "sent" in indices else "received")
    key_columns = [reader.get_sample(indices[field]) for field in _FLOW_FIELDS if field in indices]
    intervals, unit = compute_intervals(times, key_columns), None
    if {"sent", "received"} <= indices.keys():
        with np.errstate(invalid="ignore", divide="ignore"):
            delays = read_sample("received") - times
            if "delay" in indices and (
                delay_unit := settings.delay_unit or reader.get_time_unit(indices["delay"])
            ):
                unit = match_unit(delays / read_sample("delay") * UNITS_PER_SECOND[delay_unit])
        unit = unit or infer_unit_from_durations(delays)
    return (
        unit or match_unit(intervals / (settings.period_s or np.nan)) or infer_unit_from_durations(intervals)
    )


def _reject_shared_counter(packets: Packets, header: str) -> None:
    """Reject a sequence counter shared by several flows, whose gaps would be counted as losses."""
    pairs = np.unique(np.column_stack([packets.sequence, compute_stream_keys(packets)]), axis=0)
    steps, flows = np.diff(pairs[:, 0]), pairs[:, 1]
    flow_change_count = np.count_nonzero(np.diff(flows))
    if (
        flow_change_count >= max(len(set(flows)), 2)
        and steps.all()
        and 2 * np.count_nonzero(steps == 1) > len(steps)
    ):
        raise InputError(
            f"column {header!r} counts across devices or directions, so a gap would not be a loss; "
            "number each flow separately, or ignore the column with --column sequence="
        )


def _reject_mixed_flows(packets: Packets, header: str, reader: CsvReader) -> None:
    """Reject several sequence counters within one flow, which would also produce spurious losses."""
    rows = np.unique(
        np.column_stack([compute_stream_keys(packets), packets.sent_s, packets.sequence]), axis=0
    )
    steps = np.diff(rows, axis=0)
    non_increasing_count = np.count_nonzero((steps[:, 0] == 0) & (steps[:, 2] <= 0))
    if non_increasing_count > max(len(steps) / 4, 2):
        raise InputError(
            f"column {header!r} does not increase with time, which indicates mixed flows; "
            f"{reader.describe_columns()}. Separate them with --column device=NAME or direction=NAME, "
            "or set --column sequence="
        )
