"""Reductions for the code that runs for every batch and plan.

On short arrays, NumPy's `any`, `all`, `min` and `max` spend most of their time constructing an iterator.
These equivalents construct none, and take a quarter of the time or less.
"""

from typing import Any

from numpy.typing import NDArray

from airtakt.core.arrays import Bools


def has_any(mask: Bools) -> bool:
    """Return `mask.any()`. The dtype must be bool."""
    return 1 in mask.tobytes()


def has_all(mask: Bools) -> bool:
    """Return `mask.all()`. The dtype must be bool."""
    return 0 not in mask.tobytes()


def count_true(mask: Bools) -> int:
    """Return `mask.sum()`. The dtype must be bool."""
    return mask.tobytes().count(1)


def find_min(values: NDArray[Any]) -> Any:
    """Return `values.min()` as a Python number. Raises `ValueError` if `values` is empty."""
    return values.item(values.argmin())


def find_max(values: NDArray[Any]) -> Any:
    """Return `values.max()` as a Python number. Raises `ValueError` if `values` is empty."""
    return values.item(values.argmax())
