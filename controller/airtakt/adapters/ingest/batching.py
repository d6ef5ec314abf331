"""Splits time-ordered rows into telemetry batches."""

from collections.abc import Iterable, Iterator
from math import inf, nextafter
from typing import Any

import numpy as np

from airtakt.adapters.ingest.ordering import get_times_s
from airtakt.adapters.parsers.context import ParsedTables
from airtakt.core.table import ColumnTable
from airtakt.core.telemetry import CellLoad, Packets, Radio

_FIELD_BY_TABLE_TYPE: dict[type[ColumnTable], str] = {Packets: "packets", Radio: "radio", CellLoad: "cells"}


def split_into_batches(
    windows: Iterable[ParsedTables], max_rows: int, max_span_s: float = inf
) -> Iterator[tuple[ParsedTables, float]]:
    """Yield `(tables, watermark_s)` for batches of at most `max_rows` rows and `max_span_s` seconds.

    No later batch contains a row at or before `watermark_s`.
    """
    for window in windows:
        time_s = np.concatenate([[], *map(get_times_s, window)])
        order = time_s.argsort(kind="stable")
        time_s, table_index = time_s[order], np.repeat(np.arange(len(window)), list(map(len, window)))[order]
        start, start_offsets = 0, np.zeros(len(window), int)
        while start < len(time_s):
            stop = min(start + max_rows, int(time_s.searchsorted(time_s[start] + max_span_s, "right")))
            stop_offsets = start_offsets + np.bincount(table_index[start:stop], minlength=len(window))
            last_s = float(time_s[stop - 1])
            splits_equal_timestamps = stop < len(time_s) and time_s[stop] == last_s
            tables = [
                table.take(slice(*span))
                for table, *span in zip(window, start_offsets, stop_offsets, strict=True)
            ]
            yield tables, nextafter(last_s, -inf) if splits_equal_timestamps else last_s
            start, start_offsets = stop, stop_offsets


def build_batch_fields(rows: ParsedTables, labels: list[str]) -> dict[str, Any]:
    """Return the table fields and `names` of a `Telemetry`, with `names` reduced to the labels in use."""
    is_used = np.zeros(len(labels), bool)
    for table in rows:
        if isinstance(table, Packets | Radio):
            is_used[table.device] = True
    compact_index = (np.cumsum(is_used) - 1).astype(np.int32)
    fields: dict[str, Any] = {"names": tuple(labels[index] for index in is_used.nonzero()[0])}
    for table in rows:
        reindexed = {"device": compact_index[table.device]} if isinstance(table, Packets | Radio) else {}
        fields[_FIELD_BY_TABLE_TYPE[type(table)]] = table.take(slice(None), **reindexed)
    return fields
