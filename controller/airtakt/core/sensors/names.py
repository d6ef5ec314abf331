"""Vectorized lookup of row indices by name."""

from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256

import numpy as np

from airtakt.core.arrays import Ints


class NameIndex:
    """Maps names to row indices by binary search on their sorted 64-bit hashes.

    A large dict incurs several CPU cache misses per name, which doubles the cost of a decision. With a
    million names, the collision probability is below 1e-7 per process. Hashes differ between processes, so a
    copy is rebuilt from the names.
    """

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        hashes = _hash_names(names)
        order = hashes.argsort()
        self._hashes = np.append(hashes[order], np.iinfo(np.int64).max)
        self._rows = np.append(order, -1)

    def __reduce__(self) -> tuple[type["NameIndex"], tuple[tuple[str, ...]]]:
        return NameIndex, (self.names,)

    @cached_property
    def digest(self) -> int:
        """A 64-bit digest of the names and their order that is stable across processes."""
        return int.from_bytes(sha256("\n".join(self.names).encode()).digest()[:8])

    def find(self, names: Sequence[str]) -> Ints:
        """Return the row index of each name, or -1 if it is unknown."""
        query_hashes = _hash_names(names)
        order, positions = query_hashes.argsort(), np.empty(len(query_hashes), np.intp)
        positions[order] = self._hashes.searchsorted(query_hashes[order])
        return np.where(self._hashes[positions] == query_hashes, self._rows[positions], -1)


def _hash_names(names: Sequence[str]) -> Ints:
    return np.fromiter(map(hash, names), np.int64, len(names))
