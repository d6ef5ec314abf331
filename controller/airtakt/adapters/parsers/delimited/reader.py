"""Reads selected columns of delimited text, block by block."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from airtakt.adapters.ingest.files import iter_complete_lines, peek_first_block
from airtakt.adapters.parsers.context import MALFORMED, ParseContext
from airtakt.adapters.parsers.delimited import times
from airtakt.adapters.parsers.delimited.layout import find_layout, normalize_header, split_name_and_unit
from airtakt.adapters.parsers.delimited.numbers import infer_decimal_mark, to_numbers
from airtakt.adapters.parsers.delimited.quotes import join_quoted_lines
from airtakt.core.arrays import Floats, Ints
from airtakt.core.errors import InputError

CellBlock: TypeAlias = dict[int, pa.Array]
"""Text cells, keyed by column index."""
ColumnConverter: TypeAlias = Callable[[CellBlock], Floats]
"""Returns NaN for an empty cell and infinity for an invalid one."""

SPREADSHEET_DAY_RANGE = (36_526, 54_789)  # The years 2000 to 2049.

_SUFFIX = re.compile(r"\d ?([mun]?s)$")
_SUMMARY_ROWS = re.compile(rb'(?i)([\r\n]"?(total|sum|mean|average):?"?[,;|\t ][^\r\n]*\r?)+\s*\Z')


class CsvReader:
    """Reads delimited text. The first block must contain the header and the rows used to infer formats."""

    def __init__(self, blocks: Iterable[bytes], context: ParseContext) -> None:
        head, self._blocks = peek_first_block(
            join_quoted_lines(iter_complete_lines(blocks, context), context)
        )
        if len(head.splitlines()) < 3:  # An unterminated last line of a short file is a separate block.
            head = next(self._blocks) + next(self._blocks, b"")
        else:
            next(self._blocks)
        self._context = context
        self._partner_columns: set[int] = set()
        """Columns that complete a requested one, such as the date of a time of day."""
        self._layout = find_layout(head)
        context.skip(MALFORMED, self._layout.misplaced_row_count)
        self._first_block = head[self._layout.preamble_bytes :].removeprefix(b"\xef\xbb\xbf")
        self.header = self._layout.header
        self._sample_cells = [
            pa.array(self.get_sample(index), pa.string()) for index in range(len(self.header))
        ]

    def find_column(self, names: Sequence[str]) -> int | None:
        """Return the index of the first of `names` present, ignoring case, punctuation and unit, or None.

        Raises InputError if two columns have that name and differ in content.
        """
        normalized_names = [split_name_and_unit(header)[0] for header in self.header]
        name = next((name for name in names if name in normalized_names), None)
        if name is None:
            return None
        column_index = normalized_names.index(name)
        for other_index in range(column_index + 1, len(normalized_names)):
            if self.header[other_index] == self.header[column_index] and self.get_sample(
                other_index
            ) != self.get_sample(column_index):
                raise InputError(f"two columns are named {self.header[column_index]!r}; rename one")
        return column_index

    def resolve_column(self, name_or_number: str) -> int:
        """Return the index of a column given by name or 1-based number. Raises InputError if it is absent."""
        normalized_names = [normalize_header(header) for header in self.header]
        if normalize_header(name_or_number) in normalized_names:
            return normalized_names.index(normalize_header(name_or_number))
        if name_or_number.isdecimal() and 0 < int(name_or_number) <= len(normalized_names):
            return int(name_or_number) - 1
        raise InputError(f"there is no column {name_or_number!r}; {self.describe_columns()}")

    def describe_columns(self) -> str:
        """Return the list of column names, formatted for an error message."""
        return "the columns are " + ", ".join(repr(header[:40]) for header in self.header[:40] if header)

    def describe_mapping(self, columns: Iterable[tuple[str, int]]) -> str:
        """Return a note that names the column of each field."""
        return "Columns: " + ", ".join(f"{field} = {self.header[column]!r}" for field, column in columns)

    def get_time_unit(self, column: int) -> str | None:
        """Return the time unit in the column's cells or header, or None.

        Raises InputError for mixed units.
        """
        return self._detect_unit_suffix(column) or split_name_and_unit(self.header[column])[1]

    def _detect_unit_suffix(self, column: int) -> str:
        cells = [cell for cell in self.get_sample(column) if cell]
        units = [match[1] for cell in cells if cell[-1] == "s" and (match := _SUFFIX.search(cell))]
        if 2 * len(units) <= len(cells):
            return ""
        if len(unique_units := sorted(set(units))) > 1:
            raise InputError(
                f"column {self.header[column]!r} mixes {' and '.join(unique_units)}; use one unit"
            )
        return units[0]

    def get_sample(self, column: int) -> list[str]:
        """Return the column's cells in the sampled rows."""
        return [row[column] for row in self._layout.sample_rows]

    def convert_sample(self, convert_block: ColumnConverter) -> Floats:
        """Apply `convert_block` to the sampled rows."""
        return convert_block(dict(enumerate(self._sample_cells)))

    def make_number_converter(self, column: int, *, allow_words: bool = False) -> ColumnConverter:
        """Return a converter to floats.

        Raises InputError if the column is ambiguous or mostly non-numeric. With `allow_words`, cells without
        a digit do not count as non-numeric.
        """
        all_cells = [cell for row in self._layout.sample_rows[:200] for cell in row]
        suffix = self._detect_unit_suffix(column)
        cells = [cell.removesuffix(suffix).strip() for cell in self.get_sample(column)]
        cells = [cell for cell in cells if not allow_words or re.search(r"\d", cell)]
        mark = infer_decimal_mark(self.header[column], cells, all_cells, self._layout.separator)
        sample_values = to_numbers(pa.array(cells, pa.string()), mark)
        if np.isinf(sample_values).sum() > max(np.isfinite(sample_values).sum(), 1):
            example = cells[int(np.isinf(sample_values).argmax())]
            raise InputError(f"column {self.header[column]!r} contains non-numeric {example[:40]!r}")
        if suffix:
            return lambda block: to_numbers(pc.replace_substring(block[column], suffix, ""), mark)
        return lambda block: to_numbers(block[column], mark)

    def has_dates(self, column: int) -> bool:
        """Return whether most of the column's sampled cells are dates."""
        cells = [cell for cell in self.get_sample(column) if re.search(r"\d", cell)]
        return 2 * sum(map(times.is_date_like, cells)) > len(cells)

    def is_time_of_day(self, column: int) -> bool:
        """Return whether most of the column's sampled cells are times without a date."""
        cells = [cell for cell in self.get_sample(column) if cell]
        return 2 * sum(bool(times.TIME_OF_DAY.fullmatch(cell)) for cell in cells) > len(cells)

    def is_date_only(self, column: int) -> bool:
        """Return whether the column has dates for which no column gives a time of day."""
        return self.has_dates(column) and not any(
            ":" in "".join(self.get_sample(index)) for index in self._find_datetime_columns(column)
        )

    def make_duration_converter(self, column: int, unit: str | None = None) -> ColumnConverter:
        """Return a converter from durations, as numbers or as H:MM:SS, to seconds.

        Raises InputError if numbers have no unit.
        """
        if self.is_time_of_day(column):
            return lambda block: times.parse_clock_durations_s(block[column])
        if not (unit := unit or self.get_time_unit(column) or self._find_long_unit(column)):
            header = self.header[column]
            raise InputError(
                f"column {header!r} names no unit; set --delay-unit, or rename it to '{header} (s)'"
            )
        convert_numbers, per_second = self.make_number_converter(column), times.get_units_per_second(unit)
        return lambda block: convert_numbers(block) / per_second

    def _make_fraction_converter(self, column: int) -> ColumnConverter | None:
        """Return a converter of the next column to seconds, if the two are like `sec` and `nanosec`."""
        names = " ".join(map(normalize_header, self.header[column : column + 2]))
        if not (match := re.fullmatch(r"(\w*)secs? \1(n|nano|u|micro)secs?", names)):
            return None
        self._partner_columns.add(column + 1)
        return self.make_duration_converter(column + 1, "ns" if match[2][0] == "n" else "us")

    def _find_long_unit(self, column: int) -> str | None:
        last_word = normalize_header(self.header[column]).rpartition("_")[2]
        return last_word if last_word in times.SECONDS_PER_LONG_UNIT else None

    def _find_datetime_columns(self, column: int) -> list[int]:
        """Return `column` alone, or the columns of the date, the time of day and any AM or PM."""
        columns = range(len(self.header))
        date_columns = [
            index for index in columns if self.has_dates(index) and ":" not in "".join(self.get_sample(index))
        ]
        if self.is_time_of_day(column) and date_columns:
            parts = [min(date_columns, key=lambda index: (abs(index - column), index)), column]
        elif column in date_columns and (time_columns := list(filter(self.is_time_of_day, columns))):
            parts = [column, min(time_columns, key=lambda index: (abs(index - column), -index))]
        else:
            return [column]
        has_meridiem = parts[1] + 1 in columns and set(map(str.lower, self.get_sample(parts[1] + 1))) & {
            "am",
            "pm",
        }
        return [*parts, parts[1] + 1] if has_meridiem else parts

    def _make_datetime_converter(self, column: int) -> ColumnConverter:
        parts = self._find_datetime_columns(column)
        self._partner_columns.update(parts)
        date_format = times.infer_date_format(self.header[column], self.get_sample(parts[0]))
        if len(parts) == 1:
            return lambda block: times.parse_datetimes_s(block[column], date_format)
        return lambda block: times.parse_datetimes_s(
            pc.binary_join_element_wise(*(pc.utf8_trim_whitespace(block[index]) for index in parts), " "),
            date_format,
        )

    def make_time_converter(
        self,
        column: int,
        unit: str | None = None,
        *,
        allow_words: bool = False,
        infer_unit: Callable[[], str | None] = lambda: None,
    ) -> ColumnConverter:
        """Return a converter from a timestamp column to seconds. A date and a time of day are combined.

        The unit is `unit`, the column's own, the one that epoch values imply or, for fractional values, the
        result of `infer_unit`. Raises InputError if the unit or the date format is ambiguous.
        """
        header = self.header[column]
        if self.has_dates(column):
            return self._make_datetime_converter(column)
        numbers = self.make_number_converter(column, allow_words=allow_words)
        sample_values = self.convert_sample(numbers)
        epoch_unit = times.infer_epoch_unit(sample_values)
        unit = unit or self.get_time_unit(column) or epoch_unit or self._find_long_unit(column)
        if unit is None:
            if re.search(r"[(\[].*[)\]]$", header):
                raise InputError(f"column {header!r} names an unknown unit; set --time-unit")
            finite_values = sample_values[np.isfinite(sample_values)]
            if len(finite_values) and (finite_values == finite_values.round()).all():
                raise InputError(
                    f"column {header!r} contains integers such as {finite_values[-1]:.0f} and names no unit; "
                    f"add it to the header, as in '{header} (ms)', or set --time-unit"
                )
            if (
                len(finite_values)
                and SPREADSHEET_DAY_RANGE[0] < np.median(finite_values) < SPREADSHEET_DAY_RANGE[1]
            ):
                raise InputError(
                    f"column {header!r} contains {finite_values[0]}, which may be seconds or spreadsheet "
                    "days; save the times as 2025-01-31 14:05:09.25, or set --time-unit"
                )
            if (unit := infer_unit()) is not None:
                self._context.notes["time unit"] = (
                    f"Column {header!r} names no unit; its values imply {unit}."
                )
            elif len(finite_values):
                raise InputError(
                    f"column {header!r} names no unit, and values such as {finite_values[-1]:g} fit several; "
                    f"add it to the header, as in '{header} (s)', or set --time-unit"
                )
        per_second = times.get_units_per_second(unit or "s")
        low_s, high_s = times.EPOCH_RANGE_S if unit and unit == epoch_unit else (-np.inf, np.inf)

        convert_fractions = self._make_fraction_converter(column)

        def convert_block(block: CellBlock) -> Floats:
            seconds = numbers(block) / per_second
            if convert_fractions:
                seconds += convert_fractions(block)
            if low_s > 0:  # In epoch timestamps, 0 and -1 mean missing, and a truncated number is invalid.
                seconds[(seconds <= 0) & (seconds >= -1)] = np.nan
                seconds[(seconds < low_s) | (seconds > high_s)] = np.inf
            return seconds

        return convert_block

    def iter_blocks(self, columns: Iterable[int]) -> Iterator[CellBlock]:
        """Yield the cells of `columns` per block. Rows with the wrong cell count are skipped and counted."""
        requested_columns = sorted({*columns, *self._partner_columns})
        for text in chain([self._first_block], self._blocks):
            table = self._parse_block(text, [str(index) for index in requested_columns])
            yield {index: table[str(index)].combine_chunks() for index in requested_columns}

    def _parse_block(self, text: bytes, requested_columns: list[str]) -> pa.Table:
        if not text.isascii():
            text = text.decode(errors="replace").encode()
        if summary := _SUMMARY_ROWS.search(text, max(len(text) - 4096, 0)):
            self._context.skip(MALFORMED, len(summary[0].strip().splitlines()))
            text = text[: summary.start()]
        separator = self._layout.separator
        if separator == " " and any(
            whitespace in text for whitespace in (b"  ", b"\t", b"\n ", b" \n", b" \r")
        ):
            text = b"\n".join(b" ".join(line.split()) for line in text.splitlines())

        def skip_invalid_row(row: csv.InvalidRow) -> str:
            self._context.skip(MALFORMED, bool(re.search(r"\w", row.text)))
            return "skip"

        names = [str(index) for index in range(len(self.header))]
        table = csv.read_csv(
            pa.BufferReader(text.lstrip(b" ") + b"\n"),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 2),
            csv.ParseOptions(delimiter=separator, invalid_row_handler=skip_invalid_row),
            csv.ConvertOptions(
                include_columns=requested_columns,
                column_types=dict.fromkeys(requested_columns, pa.string()),
                strings_can_be_null=True,
                null_values=[""],
                check_utf8=False,
            ),
        )
        if all(column.null_count for column in table.columns):  # Drop rows that contain only separators.
            return table.filter(np.logical_or.reduce([column.is_valid() for column in table.columns]))
        return table


def map_cells(cells: pa.Array, mapper: Callable[[str], int]) -> Ints:
    """Return `mapper` of each cell, with its whitespace normalized, calling it once per distinct cell."""
    encoded = cells.fill_null("").dictionary_encode()
    mapped = np.array([mapper(" ".join(cell.split())) for cell in encoded.dictionary.to_pylist()], np.int32)
    return np.asarray(mapped[encoded.indices.to_numpy()])
