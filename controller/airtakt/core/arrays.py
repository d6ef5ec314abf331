"""Array type aliases and array helpers shared by the core."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.signedinteger[Any]]
Bools: TypeAlias = NDArray[np.bool_]
State: TypeAlias = dict[str, NDArray[Any]]
"""Persistent state: named numeric or string arrays, never Python objects."""
Records: TypeAlias = NDArray[np.void]


def map_previous_indices(old_keys: Iterable[Hashable], new_keys: Iterable[Hashable]) -> Ints:
    """Return the first index in `old_keys` of each key in `new_keys`, or -1 if absent."""
    indices = {key: index for index, key in reversed(list(enumerate(old_keys)))}
    return np.array([indices.get(key, -1) for key in new_keys], np.intp)


def reindex_records(records: Records, previous_indices: Ints, default: Records) -> Records:
    """Return the rows of `records` at `previous_indices`. Rows with index -1 are set to `default`."""
    reindexed = np.full((len(previous_indices), *records.shape[1:]), default)
    reindexed[previous_indices >= 0] = records[previous_indices[previous_indices >= 0]]
    return reindexed


def find_run_starts(sorted_keys: Ints) -> Ints:
    """Return the first index of each run of equal keys."""
    return find_run_bounds(sorted_keys)[0]


def find_run_bounds(sorted_keys: Ints) -> tuple[Ints, Ints]:
    """Return the first and the last index of each run of equal keys."""
    is_boundary = np.empty(len(sorted_keys) + 1, bool)
    is_boundary[0] = is_boundary[-1] = True
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_boundary[1:-1])
    boundaries = is_boundary.nonzero()[0]
    return boundaries[:-1], boundaries[1:] - 1


def argsort_by_key_and_time(keys: Ints, times_s: Floats) -> Ints:
    """Return the indices that sort by key, then by time. Fastest if each key's rows are in time order."""
    # NumPy uses radix sort for 16-bit keys.
    compact_keys = keys.astype(np.uint16) if keys.max(initial=0) < 2**16 else keys
    order = compact_keys.argsort(kind="stable")
    sorted_keys, sorted_times_s = compact_keys[order], times_s[order]
    is_out_of_order = (sorted_times_s[1:] < sorted_times_s[:-1]) & (sorted_keys[1:] == sorted_keys[:-1])
    return np.lexsort((times_s, compact_keys)) if is_out_of_order.any() else order


def fill_nan(values: Floats, fill_value: Floats | float) -> Floats:
    """Return `values` with NaN replaced by `fill_value`."""
    return np.where(np.isnan(values), fill_value, values)


def merge_states(**parts: State) -> State:
    """Merge the states in `parts`, prefixing each key with its part's name and a dot."""
    return {f"{part}.{name}": array for part, state in parts.items() for name, array in state.items()}


def extract_state(state: State, part: str) -> State:
    """Return the entries of `state` whose keys start with `part` and a dot, without that prefix."""
    return {
        name.removeprefix(f"{part}."): array for name, array in state.items() if name.startswith(f"{part}.")
    }
