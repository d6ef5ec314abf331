"""Converts text cells to epoch seconds: numbers in any time unit, or dates in common formats."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airtakt.adapters.parsers.dates import DATE_FORMATS, parse_date_s
from airtakt.adapters.parsers.delimited.numbers import is_blank, normalize_cells
from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError

UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
EPOCH_RANGE_S = (1e9, 4e9)  # The years 2001 to 2096.

SECONDS_PER_LONG_UNIT = {
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86_400.0),
}
"""These apply to timestamps and durations only: in the name of a delay, `min` is a minimum."""

TIME_OF_DAY = re.compile(r"(?i)\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|[-+]\d\d:?\d\d)?")
_DATETIME_PATTERN = (
    r"^(?P<day>[^:]*?\d\.?)(?:,?[t_ ] *(?P<h>\d\d?):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))?"
    r"\s*(?P<half>[ap]m)?\s*(?:z|utc|gmt)?\s*(?:(?P<sign>[-+])(?P<zh>\d\d):?(?P<zm>\d\d)?)?)?$"
)


def get_units_per_second(unit: str) -> float:
    """Return how many of `unit` make a second. Raises InputError for an unknown unit."""
    if unit not in UNITS_PER_SECOND | SECONDS_PER_LONG_UNIT:
        raise InputError(f"time unit {unit!r} is unknown; use ns, us, ms, s, min, h or d")
    return UNITS_PER_SECOND.get(unit) or 1 / SECONDS_PER_LONG_UNIT[unit]


def parse_clock_durations_s(cells: pa.Array) -> Floats:
    """Return the seconds of cells such as `1:02:03.5`. Empty becomes NaN, and invalid infinity."""
    cells = normalize_cells(cells)
    match = pc.extract_regex(cells, r"^(?P<h>\d{1,9}):(?P<m>\d\d):(?P<s>\d\d(?:[.,]\d+)?)$")
    hours, minutes, seconds = (_parse_time_field(group.fill_null("")) for group in match.flatten())
    durations_s = np.where(match.is_valid(), hours * 3600 + minutes * 60 + seconds, np.inf)
    return np.where(is_blank(cells), np.nan, durations_s)


def is_date_like(cell: str) -> bool:
    """Return whether `cell` resembles a date or a time of day."""
    return bool(
        re.search(
            r"\d:\d\d|^\d+([-/])\d+\1\d+$|^\d\d?\.\d\d?\.\d{4}$|\d[- ][A-Za-z]{3}|^[A-Za-z]{3,} \d", cell
        )
    )


def infer_epoch_unit(values: Floats) -> str | None:
    """Return the unit that puts the median of `values` within `EPOCH_RANGE_S`, or None."""
    positive_values = values[np.isfinite(values) & (values > 0)]
    median = np.median(positive_values) if len(positive_values) else 0.0
    low_s, high_s = EPOCH_RANGE_S
    return next((unit for unit, per_s in UNITS_PER_SECOND.items() if low_s <= median / per_s <= high_s), None)


def infer_date_format(header: str, cells: Sequence[str]) -> str:
    """Return the format that parses the most dates. Raises InputError if none does, or if a tie disagrees."""
    days = {match["day"] for cell in cells if (match := re.match(_DATETIME_PATTERN, cell.lower()))}
    is_dotted = any("." in day for day in days)  # Dotted dates are never month-first.
    parsed_by_format = {
        date_format: np.array([parse_date_s(day, date_format) for day in days])
        for date_format in DATE_FORMATS
        if not (is_dotted and date_format.startswith("%m"))
    }
    counts = {date_format: np.isfinite(seconds).sum() for date_format, seconds in parsed_by_format.items()}
    best, *tied_formats = (
        date_format for date_format, count in counts.items() if count == max(counts.values())
    )
    example = next(filter(is_date_like, cells))
    if not counts[best]:
        raise InputError(
            f"column {header!r} contains {example!r}; write times with their date, as 2025-01-31 14:05:09.25"
        )
    if any(not np.array_equal(parsed_by_format[best], parsed_by_format[other]) for other in tied_formats):
        raise InputError(
            f"in column {header!r} the date {example!r} may have its day or its month first; "
            "write dates as 2025-01-31"
        )
    return best


def parse_datetimes_s(cells: pa.Array, date_format: str) -> Floats:
    """Return epoch seconds; the default time zone is UTC. Empty becomes NaN, and invalid infinity."""
    # Ordered from fastest to most tolerant. A failed cast is slow, so try each on one cell first.
    for parse in (
        partial(_parse_iso_s, zone="UTC"),
        _parse_iso_s,
        partial(_parse_date_and_time_s, date_format=date_format),
    ):
        with suppress(pa.ArrowInvalid):
            parse(cells[:1])
            return parse(cells)
    return _parse_with_regex_s(normalize_cells(cells), date_format)


def _parse_iso_s(cells: pa.Array, zone: str | None = None) -> Floats:
    epoch_ns = pc.cast(pc.cast(cells, pa.timestamp("ns", zone)), pa.int64())
    return np.asarray(epoch_ns.to_numpy(zero_copy_only=False) / 1e9)


def _parse_date_and_time_s(cells: pa.Array, date_format: str) -> Floats:
    parts = pc.split_pattern(cells, " ", max_splits=1, reverse=True)
    time_of_day = pc.replace_substring(pc.list_element(parts, 1), ",", ".")
    time_of_day_s = _parse_iso_s(pc.binary_join_element_wise("1970-01-01", time_of_day, " "))
    return _parse_dates_s(pc.list_element(parts, 0), date_format) + time_of_day_s


def _parse_with_regex_s(cells: pa.Array, date_format: str) -> Floats:
    match = pc.extract_regex(cells, _DATETIME_PATTERN)
    parts = {
        field.name: group.fill_null("") for field, group in zip(match.type, match.flatten(), strict=True)
    }
    day_s = _parse_dates_s(parts["day"], date_format)
    hours, minutes, seconds, zone_h, zone_m = (
        _parse_time_field(parts[name]) for name in ("h", "m", "s", "zh", "zm")
    )
    meridiem, sign = (parts[name].to_numpy(zero_copy_only=False) for name in ("half", "sign"))
    day_s[(hours > 24) | (minutes > 59) | (seconds > 61)] = np.inf
    hours = np.where(meridiem == "", hours, hours % 12 + 12 * (meridiem == "pm"))
    zone_s = np.where(sign == "-", -1, 1) * (zone_h * 3600 + zone_m * 60)
    total_s = day_s + (hours * 3600 + minutes * 60 - zone_s) + seconds
    return np.where(is_blank(cells).to_numpy(zero_copy_only=False), np.nan, total_s)


def _parse_dates_s(cells: pa.Array, date_format: str) -> Floats:
    days = cells.fill_null("").dictionary_encode()
    unique_dates_s = np.array([parse_date_s(day, date_format) for day in days.dictionary.to_pylist()], float)
    return np.asarray(unique_dates_s[days.indices.to_numpy()])


def _parse_time_field(digits: pa.Array) -> Floats:
    padded = pc.utf8_lpad(pc.replace_substring(digits, ",", "."), 1, "0")
    return np.asarray(pc.cast(padded, pa.float64()))
