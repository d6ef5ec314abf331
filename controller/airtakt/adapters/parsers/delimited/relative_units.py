"""Infers the unit of times since a start, where their differences decide it."""

from collections.abc import Sequence

import numpy as np

from airtakt.adapters.parsers.delimited.times import UNITS_PER_SECOND
from airtakt.core.arrays import Floats

MIN_DURATION_MS = 0.125
"""A slot at 120 kHz. A shorter send interval or delay rules out milliseconds and smaller units."""


def compute_intervals(times: Floats, key_columns: Sequence[Sequence[str]]) -> Floats:
    """Return the differences between successive `times` of the rows that agree in all `key_columns`."""
    keys = [np.unique(cells, return_inverse=True)[1] for cells in key_columns]
    order = np.lexsort([times, *keys])
    is_same_key = np.ones(max(len(times) - 1, 0), bool)
    for key in keys:
        is_same_key &= np.diff(key[order]) == 0
    with np.errstate(invalid="ignore"):
        return np.diff(times[order])[is_same_key]


def match_unit(ratios: Floats) -> str | None:
    """Return the unit that the median of `ratios`, each a duration divided by its seconds, implies."""
    ratio = _compute_positive_median(ratios)
    return next(
        (unit for unit, per_second in UNITS_PER_SECOND.items() if 0.4 < ratio / per_second < 2.5), None
    )


def infer_unit_from_durations(durations: Floats) -> str | None:
    """Return "s" if `durations`, which are send intervals or delays, are too small for any other unit."""
    return "s" if _compute_positive_median(durations) < MIN_DURATION_MS else None


def _compute_positive_median(values: Floats) -> float:
    values = values[np.isfinite(values) & (values > 0)]
    return float(np.median(values)) if len(values) else np.nan
