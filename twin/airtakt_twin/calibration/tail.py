"""A bounded buffer of the latest rows of a table that arrives in batches."""

from collections import deque
from typing import Generic, TypeVar

import numpy as np

from airtakt.core.arrays import Ints
from airtakt.core.table import ColumnTable

Rows = TypeVar("Rows", bound=ColumnTable)

MAX_ROWS = 400_000
BATCHES_PER_CHUNK = 256  # A small batch uses far more memory than its rows.


class RowBuffer(Generic[Rows]):
    """Stores each row with the count of rounds planned before it arrived."""

    def __init__(self, empty: Rows) -> None:
        self._empty = empty
        self._chunks: deque[tuple[Rows, Ints]] = deque()
        self._batches: list[tuple[Rows, Ints]] = []
        self._chunk_rows = self._batch_rows = 0

    def add(self, rows: Rows, plan_count: int) -> None:
        """Append `rows`, evicting the oldest chunks while at least `MAX_ROWS` rows remain."""
        self._batches.append((rows, np.full(len(rows), plan_count, np.int32)))
        self._batch_rows += len(rows)
        if len(self._batches) < BATCHES_PER_CHUNK and self._batch_rows < MAX_ROWS // 8:
            return
        self._chunks.append(self._join(self._batches))
        self._chunk_rows += self._batch_rows
        self._batches, self._batch_rows = [], 0
        while self._chunk_rows - len(self._chunks[0][0]) >= MAX_ROWS:
            self._chunk_rows -= len(self._chunks.popleft()[0])

    def get_rows_since(self, plan_count: int) -> tuple[Rows, Ints]:
        """Return the rows added at or after `plan_count` plans, and the plan count of each."""
        rows, rounds = self._join([(self._empty, np.zeros(0, np.int32)), *self._chunks, *self._batches])
        kept = slice(rounds.searchsorted(plan_count), None)
        return rows.take(kept), rounds[kept]

    def _join(self, parts: list[tuple[Rows, Ints]]) -> tuple[Rows, Ints]:
        tables, rounds = zip(*parts, strict=True)
        return self._empty.join(tables), np.concatenate(rounds)
