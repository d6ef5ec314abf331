"""Raw samples since the last plan, for the percentiles of the paper's state."""

from collections import deque
from collections.abc import Sequence
from math import nan

import numpy as np

from airtakt.core.arrays import Floats, Ints

MAX_SAMPLES = 100_000


class SampleBuffer:
    """Holds approximately the newest `MAX_SAMPLES` values. Sorts only when percentiles are requested."""

    def __init__(self) -> None:
        self._chunks: deque[tuple[Ints, Floats]] = deque()
        self._count = 0

    def add(self, keys: Ints, values: Floats) -> None:
        """Append `values` with their `keys`, evicting the oldest chunks."""
        self._chunks.append((keys[-MAX_SAMPLES:].astype(np.int32), values[-MAX_SAMPLES:].astype(np.float32)))
        self._count += len(self._chunks[-1][0])
        while self._count - len(self._chunks[0][0]) >= MAX_SAMPLES or len(self._chunks) > MAX_SAMPLES // 20:
            self._count -= len(self._chunks.popleft()[0])

    def clear(self) -> None:
        """Remove all samples."""
        self._chunks.clear()
        self._count = 0

    def compute_percentiles(self, key_count: int, percents: Sequence[float]) -> Floats:
        """Return nearest-rank percentiles, shape `[key, percent]`; NaN for a key without samples."""
        result = np.full((key_count, len(percents)), nan)
        if not self._count:
            return result
        keys, values = map(np.concatenate, zip(*self._chunks, strict=True))
        is_valid = ~np.isnan(values) & (keys < key_count)
        keys, values = keys[is_valid], values[is_valid]
        values = values[np.lexsort((values, keys))]
        counts = np.bincount(keys, minlength=key_count)
        ranks = np.maximum(np.ceil(np.outer(counts, percents) / 100).astype(int) - 1, 0)
        result[counts > 0] = values[((np.cumsum(counts) - counts)[:, None] + ranks)[counts > 0]]
        return result
