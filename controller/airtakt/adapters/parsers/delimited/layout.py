"""Detects the separator, the header and the first data row from the head of a file."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from statistics import median_low
from unicodedata import normalize

from airtakt.adapters.parsers.context import UnknownFormatError

SAMPLE_LINES = 2_000
MAX_LINE_BYTES = 2**16
# A comma may be a decimal mark and a space may be part of a date, so they come last.
SEPARATORS = "\t;|, "

# A number, or a date and time, which may contain a month's name.
_VALUE = re.compile(
    r"[-+\u2212]?[.,]?\d[\d.,:/ '\u00a0\u202f+TZeE-]*(?:[mun]?s| ?[AP]M| UTC)?"
    r"|(?:[A-Za-z]{3,9},? )?(?:\d\d?[- ][A-Za-z]{3,9}[- ]|[A-Za-z]{3,9} \d\d?,? )"
    r"\d{2,4},? \d\d?:\d\d[\d:.,]*(?: [A-Z]{2,3})*"
)
_UNIT_CELL = re.compile(r"[\[(]?(-|%|#|[mun\u00b5]?s|sec|dBm?|[a-zA-Z]{0,2}|bytes|\w+/s|[kM]bps)[\])]?")
_UNIT = re.compile(
    r"(?:^|_)(?:in_)?(s|sec|secs|seconds|ms|msec|millis|milliseconds|us|usec|micros|microseconds|ns|nsec|nanos|nanoseconds)$"
)
_UNIT_BY_PREFIX = {"mic": "us", "u": "us", "m": "ms", "n": "ns", "s": "s"}


@dataclass(frozen=True)
class CsvLayout:
    """The detected structure of a delimited file."""

    separator: str
    header: tuple[str, ...]
    """Column names as written, or 1-based column numbers if there is no header row."""
    preamble_bytes: int
    """Size of the title rows and the header."""
    sample_rows: list[list[str]]
    """The first data rows."""
    misplaced_row_count: int
    """The number of data rows above the header."""


def normalize_header(header: str) -> str:
    """Return `header` in snake case: `Send.Time (µs)` and `sendTimeUs` become `send_time_us`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", re.sub("[\u03bc\u039c]", "u", normalize("NFKC", header)))
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")


def split_name_and_unit(header: str) -> tuple[str, str | None]:
    """Return the name without punctuation, and the time unit: `Send.Time (µs)` gives (`sendtime`, `us`)."""
    name, unit = normalize_header(header), None
    if match := _UNIT.search(name):
        name = name[: match.start()]
        unit = next(unit for prefix, unit in _UNIT_BY_PREFIX.items() if match[1].startswith(prefix))
    return name.replace("_", ""), unit


def find_layout(head: bytes) -> CsvLayout:
    """Return the layout of a file that starts with `head`.

    Raises InputError if it is not text, has no numeric row, or its header and rows differ in column
    count.
    """
    if 8 * head[:1024].count(b"\0") > len(head[:1024]) or b"\0" in head[:16]:
        raise UnknownFormatError("the input is binary, or UTF-16 without a byte-order mark; save it as UTF-8")
    raw_lines = head.splitlines(keepends=True)[:SAMPLE_LINES]
    lines = [line[:MAX_LINE_BYTES].decode("utf-8-sig", "replace").rstrip("\r\n") for line in raw_lines]
    candidates = {separator: [_split_line(line, separator) for line in lines] for separator in SEPARATORS}
    separator = _select_separator(candidates)
    rows = {line_index: row for line_index, row in enumerate(candidates[separator]) if any(row)}
    data_rows = {line_index: row for line_index, row in rows.items() if any(map(_VALUE.fullmatch, row))}
    if not data_rows:
        raise UnknownFormatError("the input has no row of numbers" if rows else "the input is empty")
    column_count = max(Counter(map(len, data_rows.values())).most_common(), key=lambda pair: pair[::-1])[0]
    header_index = _find_header_index(rows, data_rows, column_count)
    if header_index is None:
        first_data_index = next(
            line_index for line_index, row in data_rows.items() if len(row) == column_count
        )
        header = [str(line_index + 1) for line_index in range(column_count)]
    else:
        first_data_index, header = header_index + 1, rows[header_index]
        if len(header) > column_count and any(len(row) == len(header) for row in data_rows.values()):
            column_count = len(header)
        if (
            separator == " "
            and len(header) + 1 < column_count
            and ":" not in "".join(data_rows[max(data_rows)])
        ):
            # The logger writes more columns than its header names.
            header = header + [""] * (column_count - len(header))
        if any(header[column_count:]) or len(header) < column_count - any(
            row[-1] == "" for row in data_rows.values()
        ):
            raise UnknownFormatError(
                f"the header has {len(header)} columns but the rows have {column_count}; if numbers contain "
                "a decimal comma or timestamps a space, quote them or use semicolons"
            )
        header = [*header, ""][:column_count]
        if _is_units_row(units := rows.get(first_data_index, [])) and len(units) == column_count:
            pairs = zip(header, units, strict=True)
            first_data_index, header = (
                first_data_index + 1,
                [
                    f"{name} {unit}"
                    if split_name_and_unit(unit)[1] and not split_name_and_unit(name)[1]
                    else name
                    for name, unit in pairs
                ],
            )
    sample_rows = [
        row
        for line_index, row in data_rows.items()
        if line_index >= first_data_index and len(row) == column_count
    ]
    misplaced_row_count = sum(
        line_index < first_data_index
        and len(row) == column_count
        and sum(bool(_VALUE.fullmatch(cell)) for cell in row) > 1
        for line_index, row in data_rows.items()
    )
    preamble_bytes = sum(map(len, raw_lines[:first_data_index]))
    return CsvLayout(separator, tuple(header), preamble_bytes, sample_rows, misplaced_row_count)


def _split_line(line: str, separator: str) -> list[str]:
    line = line.removeprefix("#").strip(" ") if separator != " " else line.lstrip("#").expandtabs().strip()
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    for index in range(len(cells) - 1, 0, -1) if separator == " " and (" (" in line or " [" in line) else ():
        if cells[index].startswith(("(", "[")):  # Unit of the preceding column name.
            cells[index - 1 : index + 1] = [f"{cells[index - 1]} {cells[index]}"]
    return [cell.strip() for cell in cells]


def _select_separator(candidates: dict[str, list[list[str]]]) -> str:
    """Return the first separator that gives a constant column count on nearly the most lines."""
    consistent_counts = {
        separator: max(Counter(len(row) for row in rows if len(row) > 1 and any(row)).values(), default=0)
        for separator, rows in candidates.items()
    }
    space_count, line_count = consistent_counts.pop(" "), sum(map(any, candidates[" "]))
    if (
        2 * max(consistent_counts.values()) >= space_count
        and 4 * max(consistent_counts.values()) >= line_count
    ):
        best = next(
            separator
            for separator, count in consistent_counts.items()
            if 2 * count >= max(consistent_counts.values())
        )
        # Space-separated rows with decimal commas also split consistently at commas; their header does not.
        return (
            " "
            if best == ","
            and space_count > consistent_counts[best]
            and _has_space_separated_values(candidates[","])
            else best
        )
    return " " if 4 * space_count >= line_count and _has_space_separated_values(candidates[";"]) else ";"


def _has_space_separated_values(rows: list[list[str]]) -> bool:
    """Return whether spaces separate values, ignoring the space between a date and its time."""
    return any(re.search(r"\d +(?!\d?\d:)[-\w]", cell) for row in rows[-5:] for cell in row)


def _find_header_index(
    rows: dict[int, list[str]], data_rows: dict[int, list[str]], column_count: int
) -> int | None:
    """Return the index of the non-numeric row with the most cells, or None if there is no header.

    Among equal candidates, a title precedes the header and a repeated header follows it.
    """
    median_text_count = median_low(
        sum(bool(cell) and not _VALUE.fullmatch(cell) for cell in row) for row in data_rows.values()
    )
    median_data_index = sorted(data_rows)[len(data_rows) // 2]
    text_counts = {
        line_index: sum(map(bool, row)) for line_index, row in rows.items() if line_index not in data_rows
    }
    text_counts = {
        line_index: count
        for line_index, count in text_counts.items()
        if not (line_index - 1 in text_counts and _is_units_row(rows[line_index]))
    }
    text_counts = {
        line_index: count
        for line_index, count in text_counts.items()
        if line_index < median_data_index and count > median_text_count
    }
    text_counts = {
        line_index: count
        for line_index, count in text_counts.items()
        if not _is_title(rows[line_index], column_count)
    }
    if not text_counts:
        return None
    best = max(
        text_counts,
        key=lambda index: (
            len(rows[index]) == column_count,
            text_counts[index],
            _is_followed_by_data(index, rows, data_rows),
            -index,
        ),
    )
    if sum(line_index < best and len(row) == column_count for line_index, row in data_rows.items()) > 10:
        return None
    return best


def _is_title(row: list[str], column_count: int) -> bool:
    return row[0].lower().startswith("sep=") or (len(row) != column_count and sum(map(bool, row)) == 1)


def _is_units_row(row: list[str]) -> bool:
    return all(map(_UNIT_CELL.fullmatch, row)) and any(
        cell == "-" or split_name_and_unit(cell)[1] for cell in row
    )


def _is_followed_by_data(
    line_index: int, rows: dict[int, list[str]], data_rows: dict[int, list[str]]
) -> bool:
    return next((next_index in data_rows for next_index in rows if next_index > line_index), False)
