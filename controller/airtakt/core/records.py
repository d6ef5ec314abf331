"""Structured-array records with explicit field names, and their restoration by name."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from airtakt.core.arrays import Floats, Records, map_previous_indices


def make_default_record(defaults: Mapping[str, Any]) -> Records:
    """Return a scalar record with the values, dtypes and shapes of `defaults`.

    The keys of a stored record are part of the state format: renaming one requires a migration.
    """
    values = {name: np.asarray(value) for name, value in defaults.items()}
    dtype = np.dtype([(name, value.dtype, value.shape) for name, value in values.items()], align=True)
    return np.array(tuple(values.values()), dtype)


def restore_records(stored: Records, default: Records) -> Records:
    """Return a copy of `stored` with the dtype of `default`, matching fields by name.

    NumPy's own assignment matches by position. Fields absent from `stored` take their value in `default`;
    fields absent from `default` are dropped. Raises `ValueError` if a field's shape differs.
    """
    restored = np.full(stored.shape, default)
    for name in set(default.dtype.names or ()).intersection(stored.dtype.names or ()):
        if stored[name].shape != restored[name].shape:
            raise ValueError(
                f"stored field {name!r} has shape {stored[name].shape}, expected {restored[name].shape}"
            )
        restored[name] = stored[name]
    return restored


def restore_axis(
    stored: Floats, stored_labels: Sequence[Hashable], labels: Sequence[Hashable], default: Floats | float
) -> Floats:
    """Return `stored` with its last axis reordered from `stored_labels` to `labels`.

    Labels absent from `stored_labels` take `default`. Raises `ValueError` if the axis length is not
    `len(stored_labels)`.
    """
    if stored.shape[-1] != len(stored_labels):
        raise ValueError(f"stored axis has {stored.shape[-1]} entries but {len(stored_labels)} labels")
    indices = map_previous_indices(stored_labels, labels)
    restored = np.full((*stored.shape[:-1], len(labels)), default, stored.dtype)
    restored[..., indices >= 0] = stored[..., indices[indices >= 0]]
    return restored
