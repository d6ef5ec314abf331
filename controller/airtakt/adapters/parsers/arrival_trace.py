"""Reads the arrival times of sensor samples from delimited text."""

import re
from pathlib import Path

import numpy as np

from airtakt.adapters.ingest.files import convert_utf16, read_blocks
from airtakt.adapters.parsers.context import IMPOSSIBLE, ParseContext
from airtakt.adapters.parsers.delimited import CsvReader
from airtakt.adapters.parsers.delimited.layout import normalize_header
from airtakt.adapters.parsers.delimited.relative_units import compute_intervals, infer_unit_from_durations
from airtakt.adapters.parsers.delimited.times import infer_epoch_unit
from airtakt.adapters.parsers.flow_columns import DEVICE_NAMES, MACHINE_NAMES, FlowConverter
from airtakt.adapters.settings import ColumnField
from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Direction

TIME_NAMES = ("time", "timestamp", "t", "ts", "datetime", "date", "epoch", "unixtime", "epochtime")
SENSOR_NAMES = ("sensor", "sensorid", "entityid", "topic", "tag", "moteid", *DEVICE_NAMES, *MACHINE_NAMES)

_TIME_WORD = re.compile(r"(^|_)(time|timestamp|t|ts|elapsed|arrivals?|sent|seconds|minutes|hours)(_|$)")
_INTERVAL_WORD = re.compile(
    r"inter_?arrival|(^|_)(gaps?|delta|dt|iat|interval|period|between|diff|since_(last|prev\w*))(_|$)"
)


def read_arrival_times_s(
    path: Path, column: str | None, unit: str | None, sensor_column: str | None, context: ParseContext
) -> list[Floats]:
    """Return each sensor's arrival times in seconds, in file order, and count the rows in `context`.

    `column`, `unit` and `sensor_column` are detected if None; an empty `sensor_column` means one sensor. A
    column of inter-arrival times is accumulated. Raises InputError if a column or the unit is absent or
    ambiguous.
    """
    try:
        reader = CsvReader(convert_utf16(read_blocks(path, context)), context)
        time_column = reader.resolve_column(column) if column else _find_time_column(reader)
        if sensor_column is None:
            sensor_index = _find_sensor_column(reader, time_column, context)
        else:
            sensor_index = reader.resolve_column(sensor_column) if sensor_column else None
        return _read_sensors(reader, time_column, sensor_index, unit, context)
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _read_sensors(
    reader: CsvReader, time_column: int, sensor_column: int | None, unit: str | None, context: ParseContext
) -> list[Floats]:
    header, cells = reader.header[time_column], reader.get_sample(time_column)
    has_intervals = _is_interval_column(header) and not reader.has_dates(time_column)
    if reader.is_date_only(time_column) and len(set(cells)) < len(cells) and sensor_column is None:
        raise InputError(
            f"column {header!r} repeats dates without a time of day; write times as 2025-01-31 14:05:09"
        )

    def infer_unit() -> str | None:
        values = reader.convert_sample(reader.make_number_converter(time_column))
        key_columns = [] if sensor_column is None else [reader.get_sample(sensor_column)]
        return infer_unit_from_durations(values if has_intervals else compute_intervals(values, key_columns))

    convert_times = reader.make_time_converter(time_column, unit, infer_unit=infer_unit)
    indices: dict[ColumnField, int] = {} if sensor_column is None else {"device": sensor_column}
    flow_converter = FlowConverter(indices, "sensor", Direction.UPLINK, context)
    parts = [
        (convert_times(block), flow_converter.convert(block)["device"])
        for block in reader.iter_blocks([time_column, *indices.values()])
    ]
    times_s, sensors = map(np.concatenate, zip(*parts, strict=True))
    is_valid = np.isfinite(times_s) & ((times_s >= 0) | (not has_intervals))
    if not is_valid.any():
        raise InputError(f"column {header!r} contains no valid time; {reader.describe_columns()}")
    context.skip(IMPOSSIBLE, int(np.count_nonzero(~is_valid)))
    context.records = int(np.count_nonzero(is_valid))
    order = is_valid.nonzero()[0][sensors[is_valid].argsort(kind="stable")]
    times_by_sensor = np.split(times_s[order], np.diff(sensors[order]).nonzero()[0] + 1)
    context.notes["columns"] = f"Column {header!r} was read as {'inter-' * has_intervals}arrival times."
    if sensor_column is not None and len(times_by_sensor) > 1:
        context.notes["sensors"] = (
            f"Column {reader.header[sensor_column]!r} names {len(times_by_sensor):,} sensors; inter-arrival "
            "times are taken for each separately."
        )
    return [np.cumsum([0, *part]) for part in times_by_sensor] if has_intervals else times_by_sensor


def _find_time_column(reader: CsvReader) -> int:
    """Return the column that the values or the header identify. Raises InputError unless it is unique."""
    columns = range(len(reader.header))
    named_column = reader.find_column(TIME_NAMES)
    samples = [_get_numeric_sample(reader, column) for column in columns]
    absolute_columns = [
        column
        for column in columns
        if (reader.has_dates(column) and not reader.is_time_of_day(column))
        or (infer_epoch_unit(samples[column]) and np.ptp(samples[column]))
    ]
    if named_column is not None and (
        named_column in absolute_columns or reader.has_dates(named_column) or not absolute_columns
    ):
        return named_column
    increasing_columns = [
        column
        for column in columns
        if (steps := np.diff(samples[column])).any() and (steps >= 0).mean() > 0.9
    ]
    time_word_columns = [
        column
        for column in increasing_columns
        if not _is_interval_column(header := reader.header[column])
        and (_TIME_WORD.search(normalize_header(header)) or reader.get_time_unit(column))
    ]
    interval_columns = [column for column in columns if _is_interval_column(reader.header[column])]
    unnamed_columns = [column for column in increasing_columns if reader.header[column].isdecimal()]
    # Beside a column of fractional times, one of increasing integers is a counter.
    fractional_columns = [column for column in unnamed_columns if (samples[column] % 1).any()]
    candidates = (
        absolute_columns or time_word_columns or interval_columns or fractional_columns or unnamed_columns
    )
    if len({tuple(reader.get_sample(column)) for column in candidates}) == 1:
        return candidates[0]
    names = " and ".join(repr(reader.header[column]) for column in candidates[:4])
    cause = (
        f"columns {names} may each contain the times" if candidates else "no column evidently contains times"
    )
    raise InputError(f"{cause}; {reader.describe_columns()}. Select one with --column")


def _find_sensor_column(reader: CsvReader, time_column: int, context: ParseContext) -> int | None:
    """Return the column that names sensors, by its header or by the order of the times.

    Raises InputError if a file without a header has a column that may name sensors.
    """
    named_column = _find_named_sensor_column(reader)
    if named_column is not None and len(set(reader.get_sample(named_column))) > 1:
        return named_column
    columns = [
        column
        for column in range(len(reader.header))
        if column != time_column and _has_repeated_labels(reader, column)
    ]
    if columns and not _is_interval_column(reader.header[time_column]):
        times = reader.convert_sample(reader.make_time_converter(time_column, "s"))
        if not _is_increasing(times):
            for column in columns:
                labels = np.array(reader.get_sample(column))
                if all(_is_increasing(times[labels == label]) for label in np.unique(labels)):
                    return column
    if columns:
        header = reader.header[columns[0]]
        if header.isdecimal():
            raise InputError(
                f"column {header} repeats {len(set(reader.get_sample(columns[0])))} values, which may name "
                f"sensors; set --sensor-column {header}, or --sensor-column '' for one sensor"
            )
        context.notes["sensors"] = (
            f"All rows count as one sensor. If column {header!r} names several, set --sensor-column."
        )
    return named_column


def _is_increasing(times: Floats) -> bool:
    return bool((np.diff(times[np.isfinite(times)]) > 0).all())


def _find_named_sensor_column(reader: CsvReader) -> int | None:
    """Return the first column that names sensors and distinguishes some rows, but not all."""
    columns = [column for name in SENSOR_NAMES if (column := reader.find_column([name])) is not None]
    name_counts = {column: len(set(reader.get_sample(column))) for column in columns}
    row_count = len(reader.get_sample(0))
    repeating_columns = [column for column in columns if name_counts[column] < row_count]
    # A column that is constant in the sample may still change later in the file.
    return min(repeating_columns, key=lambda column: name_counts[column] == 1, default=None)


def _has_repeated_labels(reader: CsvReader, column: int) -> bool:
    """Return whether the column has a few repeated words or integers: names, states or coarse values."""
    labels = [cell for cell in reader.get_sample(column) if cell]
    has_fractions = (_get_numeric_sample(reader, column) % 1).any()
    return 1 < len(set(labels)) <= len(labels) / 2 and not (has_fractions or reader.has_dates(column))


def _get_numeric_sample(reader: CsvReader, column: int) -> Floats:
    try:
        values = reader.convert_sample(reader.make_number_converter(column))
    except InputError:
        return np.zeros(0)
    return values[np.isfinite(values)]


def _is_interval_column(header: str) -> bool:
    return bool(_INTERVAL_WORD.search(normalize_header(header)))
