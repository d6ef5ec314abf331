"""Last value, moving average and age of measurements that arrive at any rate, with missing values."""

from collections.abc import Sequence
from math import inf, nan
from typing import Any

import numpy as np

from airtakt.core.arrays import (
    Floats,
    Ints,
    Records,
    argsort_by_key_and_time,
    find_run_bounds,
    reindex_records,
)
from airtakt.core.records import make_default_record, restore_axis, restore_records
from airtakt.core.reductions import find_max, has_all
from airtakt.core.state.tracks import get_previous

MAX_REPORT_DELAY_S = 60.0
_SCALAR_FIELD_COUNT = 2
_LAST, _MEASURED_S, _MEAN, _WEIGHT = range(4)
"""The order of a record's array fields, which follow its scalar fields. Every value has 8 bytes."""


def _make_default_measurements(measure_count: int) -> Records:
    unmeasured = np.full(measure_count, nan)
    return make_default_record(
        {
            "source": -1,
            "newest_s": -inf,
            "last": unmeasured,
            "measured_s": unmeasured,
            "mean": unmeasured,
            "weight": np.zeros(measure_count),
        }
    )


class MeasurementTracker:
    """`records[row, direction]` holds the statistics of each of `measures`, NaN if never measured.

    The mean weights a report by exp(-age / `time_constant_s`), so it does not depend on batching.
    """

    def __init__(self, measures: tuple[str, ...], time_constant_s: float, directions: int = 2) -> None:
        self.measures, self._time_constant_s = measures, time_constant_s
        self._default_record = _make_default_measurements(len(measures))
        self.records: Records = np.full((0, directions), self._default_record)

    def get_last(self, measure: str) -> Floats:
        """Return the latest value of `measure`, shape `[row, direction]`."""
        values: Floats = self.records["last"][..., self.measures.index(measure)]
        return values

    def get_mean(self, measure: str) -> Floats:
        """Return the exponentially weighted mean of `measure`, shape `[row, direction]`."""
        values: Floats = self.records["mean"][..., self.measures.index(measure)]
        return values

    def reindex(self, previous_indices: Ints) -> None:
        """Reorder rows: row i had index `previous_indices[i]`, or is new if that is -1."""
        self.records = reindex_records(self.records, previous_indices, self._default_record)

    def restore(self, stored: Records, stored_measures: Sequence[str]) -> None:
        """Restore `records` by field name and measure name. Measures that were not stored are unmeasured.

        Raises `ValueError` if `stored_measures` does not match the length of the stored measure axis.
        """
        stored = restore_records(stored, _make_default_measurements(len(stored_measures)))
        self.records = np.full(stored.shape, self._default_record)
        for name in stored.dtype.names or ():
            values: Any = stored[name]
            if (default := self._default_record[name]).ndim:
                values = restore_axis(values, stored_measures, self.measures, np.asarray(default, float))
            self.records[name] = values

    def shift_clock(self, source: int, shift_s: float) -> None:
        """Add `shift_s` to the timestamps of `source`, which preserves ages after its clock is reset."""
        from_source = self.records["source"] == source
        self.records["measured_s"][from_source] += shift_s
        self.records["newest_s"][from_source] = -inf

    def remove_source(self, source: int) -> None:
        """Delete the measurements of `source`, so that another source can take its number."""
        self.records[self.records["source"] == source] = self._default_record

    def add(self, flat_index: Ints, end_s: Floats, values: Floats, source: int) -> None:
        """Record `values[measure, report]` at `flat_index`, which is `row * directions + direction`.

        A report that is not newer than the last one at its index is a duplicate or out of order, and is
        dropped.
        """
        if not len(flat_index):
            return
        records, order = self.records.reshape(-1), argsort_by_key_and_time(flat_index, end_s)
        sorted_index, sorted_s = flat_index[order], end_s[order]
        first_rows, last_rows = find_run_bounds(sorted_index)
        run_index, run_lengths, now_s = (
            sorted_index[first_rows],
            last_rows + 1 - first_rows,
            sorted_s[last_rows],
        )
        entries = records.take(run_index)
        newest_s = entries["newest_s"]
        # Timestamps of different sources are not comparable. After an outlier timestamp or a clock step, the
        # stored report is far ahead of all the new ones.
        newest_s[(entries["source"] != source) | (newest_s > find_max(now_s) + MAX_REPORT_DELAY_S)] = -inf
        previous_s = get_previous(sorted_s, first_rows, newest_s)
        if not has_all(sorted_s > previous_s):
            rows = order[sorted_s > np.maximum(previous_s, newest_s.repeat(run_lengths))]
            self.add(flat_index[rows], end_s[rows], values.take(rows, axis=1), source)
            return

        # Indexed by [field, measure, run], so that each operation covers contiguous memory.
        stored = entries.view(np.float64).reshape(len(entries), -1)[:, _SCALAR_FIELD_COUNT:].T
        statistics = stored.copy().reshape(-1, len(values), len(entries))
        statistics[_WEIGHT] *= np.exp((newest_s - now_s) / self._time_constant_s)
        weights = np.exp((sorted_s - now_s.repeat(run_lengths)) / self._time_constant_s)
        # Fast path: most measures are present in all reports of a batch or in none.
        complete, partial = _classify_measures(values)
        if len(complete):
            selected = values.take(complete, axis=0).take(order, axis=1)
            statistics[:, complete] = _add_complete(
                statistics.take(complete, axis=1), selected, weights, first_rows, last_rows, now_s
            )
        if len(partial):
            selected = values.take(partial, axis=0).take(order, axis=1)
            statistics[:, partial] = _add_partial(
                statistics.take(partial, axis=1), selected, weights, first_rows, sorted_s
            )
        stored[:] = statistics.reshape(stored.shape)
        entries["source"], entries["newest_s"] = source, now_s
        records.put(run_index, entries)


def _classify_measures(values: Floats) -> tuple[Ints, Ints]:
    """Return the rows of `values` without NaN, and those with both NaN and numbers."""
    is_missing, report_count = np.isnan(values).tobytes(), values.shape[1]
    complete, partial = [], []
    for measure, start in enumerate(range(0, len(is_missing), report_count)):
        if 1 not in (row := is_missing[start : start + report_count]):
            complete.append(measure)
        elif 0 in row:
            partial.append(measure)
    return np.array(complete, np.intp), np.array(partial, np.intp)


def _add_complete(
    statistics: Floats, values: Floats, weights: Floats, first_rows: Ints, last_rows: Ints, now_s: Floats
) -> Floats:
    """Update and return `statistics` from `values[measure, report]`, which contains no NaN."""
    mean, weight = statistics[_MEAN], statistics[_WEIGHT]
    total = np.add.reduceat(values * weights, first_rows, axis=1)
    total += np.where(weight > 0.0, mean * weight, 0.0)
    weight += np.add.reduceat(weights, first_rows)
    np.divide(total, weight, out=mean)
    statistics[_LAST], statistics[_MEASURED_S] = values.take(last_rows, axis=1), now_s
    return statistics


def _add_partial(
    statistics: Floats, values: Floats, weights: Floats, first_rows: Ints, end_s: Floats
) -> Floats:
    """Update and return `statistics` from `values[measure, report]`, which may be NaN for a whole run."""
    last, measured_s, mean, weight = (statistics[field] for field in (_LAST, _MEASURED_S, _MEAN, _WEIGHT))
    is_missing = np.isnan(values)
    np.putmask(values, is_missing, 0.0)
    weights = np.where(is_missing, 0.0, weights)
    added_weight = np.add.reduceat(weights, first_rows, axis=1)
    total = np.add.reduceat(values * weights, first_rows, axis=1)
    total += np.where(weight > 0.0, mean * weight, 0.0)
    weight += added_weight
    positions = np.arange(values.size).reshape(values.shape)
    np.putmask(positions, is_missing, -1)
    latest = np.maximum.reduceat(positions, first_rows, axis=1)
    is_measured = latest >= 0
    np.putmask(last, is_measured, values.take(latest))
    np.putmask(measured_s, is_measured, end_s.take(latest, mode="wrap"))
    np.putmask(mean, is_measured, last)  # The result if all weights have underflowed.
    np.divide(total, weight, out=mean, where=added_weight > 0.0)
    return statistics
