"""Age of information from delivery reports (eq. 2 to 4), independent of the order of the reports."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, argsort_by_key_and_time, fill_nan, find_run_starts
from airtakt.core.telemetry import Deliveries


@dataclass(frozen=True, kw_only=True)
class AgeUpdates:
    """Deliveries that reduced the age of information, grouped by sensor and sorted by time.

    Columns that depend on a previous delivery are NaN for a sensor's first delivery, and for the first after
    a clock reset.
    """

    sensor: Ints
    gap_s: Floats
    queue_delay_s: Floats
    airtime_s: Floats
    peak_age_s: Floats
    interval_s: Floats
    """Time since the previous delivery, during which the age rose linearly to `peak_age_s`."""
    power_w: Floats
    gain_lin: Floats

    def take(self, rows: Bools | slice) -> Self:
        """Return the rows selected by `rows`."""
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})


def compute_age_updates(
    sensor: Ints, reports: Deliveries, last_sampled_s: Floats, last_delivered_s: Floats
) -> AgeUpdates:
    """Pair each report with its sensor's previous delivery and return the resulting age updates.

    Mutates `last_sampled_s` and `last_delivered_s`, which are initially NaN. Drops duplicates, samples
    delivered after a newer sample, and reports with `delivered_s` < `sampled_s`.
    """
    rows = _find_valid_rows(sensor, reports)
    rows = rows[
        (reports.sampled_s[rows] != last_sampled_s[sensor[rows]])
        | (reports.delivered_s[rows] != last_delivered_s[sensor[rows]])
    ]
    sensor, reports = sensor[rows], reports.take(rows)
    first_rows, last_rows = _find_sensor_bounds(sensor)

    def shift_times_s(times_s: Floats, stored_s: Floats) -> Floats:
        previous_s = np.roll(times_s, 1)
        previous_s[first_rows] = stored_s[sensor[first_rows]]
        stored_s[sensor[last_rows]] = times_s[last_rows]
        return previous_s

    gap_s = reports.sampled_s - shift_times_s(reports.sampled_s, last_sampled_s)
    interval_s = reports.delivered_s - shift_times_s(reports.delivered_s, last_delivered_s)
    is_clock_reset = (gap_s < 0) | (interval_s < 0)
    gap_s[is_clock_reset] = interval_s[is_clock_reset] = np.nan

    delay_s = reports.delivered_s - reports.sampled_s
    # If `queue_delay_s` is not reported, assume that the sample was queued until the previous delivery.
    queue_delay_s = fill_nan(reports.queue_delay_s, np.fmax(delay_s - interval_s, 0))
    return AgeUpdates(
        sensor=sensor,
        gap_s=gap_s,
        queue_delay_s=queue_delay_s,
        airtime_s=np.maximum(delay_s - queue_delay_s, 0),
        peak_age_s=gap_s + delay_s,
        interval_s=interval_s,
        power_w=reports.power_w,
        gain_lin=reports.gain_lin,
    )


def _find_sensor_bounds(sensor: Ints) -> tuple[Ints, Ints]:
    """Return the first and the last row index of each sensor in the sorted array `sensor`."""
    first_rows = find_run_starts(sensor)
    return first_rows, np.append(first_rows, len(sensor))[1:] - 1


def _find_valid_rows(sensor: Ints, reports: Deliveries) -> Ints:
    rows = np.flatnonzero(reports.delivered_s >= reports.sampled_s)
    rows = rows[argsort_by_key_and_time(sensor[rows], reports.sampled_s[rows])]
    if ((np.diff(reports.delivered_s[rows]) > 0) | (np.diff(sensor[rows]) > 0)).all():
        return rows
    rows = rows[np.lexsort((reports.delivered_s[rows], reports.sampled_s[rows], sensor[rows]))]
    arrival_rank = np.argsort(np.lexsort((reports.delivered_s[rows], sensor[rows])))
    rows = rows[arrival_rank == np.minimum.accumulate(arrival_rank[::-1])[::-1]]
    differs = [
        np.diff(values[rows], prepend=-np.inf) != 0
        for values in (sensor, reports.sampled_s, reports.delivered_s)
    ]
    return np.compress(np.any(differs, axis=0), rows)


def advance_backlog(backlog: Floats, sensor: Ints, excess: Floats) -> None:
    """Apply eq. 9, Z = max(Z + excess, 0), to each sensor's consecutive rows. Mutates `backlog`."""
    first_rows, last_rows = _find_sensor_bounds(sensor)
    # A cumulative sum across sensors would lose precision if one sensor's excess is very large.
    lengths = last_rows - first_rows + 1
    for length in np.unique(lengths):
        starts = first_rows[lengths == length]
        sums = np.cumsum(excess[starts[:, None] + np.arange(length)], axis=1)
        backlog[sensor[starts]] = sums[:, -1] + np.maximum(backlog[sensor[starts]], -sums.min(axis=1))
