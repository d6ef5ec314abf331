"""Sorts rows by time and removes duplicates, for input of any order and size."""

from collections.abc import Iterator
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO, Self

import numpy as np

from airtakt.adapters.parsers.context import REPEATED, ParseContext, ParsedTables, TableT
from airtakt.core.arrays import Floats, Ints, argsort_by_key_and_time
from airtakt.core.table import ColumnTable

RUN_BYTES = 2**23
INDEX_STRIDE_ROWS = 2**10
WINDOW_INDEX_ENTRIES = 2**6
IN_MEMORY_BYTES = 2**22


def get_times_s(table: ColumnTable) -> Floats:
    """Return each row's timestamp in seconds: `sent_s` for packets, `end_s` for reports."""
    columns = vars(table)
    return np.asarray(columns["sent_s"] if "sent_s" in columns else columns["end_s"])


def compute_stream_keys(table: ColumnTable) -> Ints:
    """Return an integer key per row that identifies its device (or cell) and direction."""
    columns = vars(table)
    entity_index: Ints = columns["device"] if "device" in columns else columns["cell"]
    return entity_index.astype(np.int64) * 3 + np.asarray(columns["direction"], np.int8)


def sort_and_deduplicate(table: TableT, context: ParseContext) -> TableT:
    """Sort `table` by time and remove duplicates, counting them in `context`.

    Duplicates have equal time, stream key and sequence number; the earliest arrival is kept.
    """
    table = _sort_by_time(table)
    time_s = get_times_s(table)
    if not (time_s[1:] == time_s[:-1]).any():
        return table
    keys = compute_stream_keys(table)
    order = argsort_by_key_and_time(keys, time_s)
    is_tied = (np.diff(keys[order]) == 0) & (np.diff(time_s[order]) == 0)
    if not is_tied.any():
        return table
    tied_indices = order[np.append(is_tied, False) | np.append(False, is_tied)]
    columns = vars(table)
    identity = [time_s[tied_indices], keys[tied_indices]] + (
        [columns["sequence"][tied_indices]] if "sequence" in columns else []
    )
    # Sorting on every column makes the choice among conflicting duplicates independent of input order.
    order = np.lexsort([*(values[tied_indices] for values in columns.values()), *identity])
    duplicate_indices = tied_indices[
        order[1:][np.logical_and.reduce([np.diff(key[order]) == 0 for key in identity])]
    ]
    context.skip(REPEATED, count_records(table.take(duplicate_indices)))
    return table.take(np.delete(np.arange(len(table)), duplicate_indices))


def count_records(table: ColumnTable) -> int:
    """Return the record count: one per packet, or one per device report (an uplink and a downlink row)."""
    columns = vars(table)
    if "sent_s" in columns:
        return len(table)
    return int(np.count_nonzero(columns["direction"])) if "device" in columns else 0


def _sort_by_time(table: TableT) -> TableT:
    time_s = get_times_s(table)
    return table.take(time_s.argsort(kind="stable")) if (time_s[1:] < time_s[:-1]).any() else table


@dataclass
class _SortedRun:
    """A time-ordered run of rows in the temporary file, stored in column-major order."""

    table_type: type[ColumnTable]
    offset: int
    row_count: int
    index_times_s: Floats
    """Sparse index: the timestamp of every `INDEX_STRIDE_ROWS`-th row."""
    consumed_count: int = 0

    def read_before(self, end_s: float, file: IO[bytes]) -> ColumnTable | None:
        """Consume and return the unread rows earlier than `end_s`, or None if the index shows none."""
        stop = min(int(self.index_times_s.searchsorted(end_s)) * INDEX_STRIDE_ROWS, self.row_count)
        if stop <= self.consumed_count:
            return None
        columns, offset = {}, self.offset
        for name, column in self.table_type.get_columns().items():
            item_bytes = column.dtype.itemsize
            file.seek(offset + self.consumed_count * item_bytes)
            columns[name] = np.frombuffer(file.read((stop - self.consumed_count) * item_bytes), column.dtype)
            offset += self.row_count * item_bytes
        table = self.table_type(**columns)
        row_count = int(get_times_s(table).searchsorted(end_s))
        self.consumed_count += row_count
        return table.take(slice(row_count))


class TimeSorter:
    """An external merge sort: spills sorted runs to a temporary file and merges them by time window."""

    def __init__(self) -> None:
        self._pending: dict[type[ColumnTable], list[ColumnTable]] = {}
        self._runs: list[_SortedRun] = []

    def __enter__(self) -> Self:
        self._file = SpooledTemporaryFile(IN_MEMORY_BYTES)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, rows: ParsedTables) -> None:
        """Buffer the tables, spilling a run whenever one table type reaches `RUN_BYTES`."""
        for table in filter(len, rows):
            parts = self._pending.setdefault(type(table), [])
            parts.append(table)
            if sum(map(len, parts)) * sum(column.itemsize for column in vars(table).values()) >= RUN_BYTES:
                self._write_run(type(table))

    def iter_windows(self, context: ParseContext) -> Iterator[ParsedTables]:
        """Yield all rows sorted and deduplicated. Rows with equal timestamps are in the same window."""
        for table_type in list(self._pending):
            self._write_run(table_type)
        index_times_s = np.sort(np.concatenate([[], *(run.index_times_s for run in self._runs)]))
        for end_s in [*index_times_s[WINDOW_INDEX_ENTRIES::WINDOW_INDEX_ENTRIES], np.inf]:
            parts: dict[type[ColumnTable], list[ColumnTable]] = {}
            for run in self._runs:
                if part := run.read_before(end_s, self._file):
                    parts.setdefault(run.table_type, []).append(part)
            if parts:
                yield [
                    sort_and_deduplicate(table_type.join(tables), context)
                    for table_type, tables in parts.items()
                ]

    def _write_run(self, table_type: type[ColumnTable]) -> None:
        table = _sort_by_time(table_type.join(self._pending.pop(table_type)))
        self._runs.append(
            _SortedRun(
                table_type, self._file.tell(), len(table), get_times_s(table)[::INDEX_STRIDE_ROWS].copy()
            )
        )
        for name in table_type.get_columns():
            self._file.write(getattr(table, name).tobytes())
