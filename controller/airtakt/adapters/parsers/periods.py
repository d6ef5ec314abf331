"""Estimates the report period from inter-arrival times, since most RAN reports have only a timestamp."""

from collections import deque
from dataclasses import replace
from statistics import median_low

import numpy as np

from airtakt.adapters.ingest.ordering import compute_stream_keys
from airtakt.adapters.parsers.context import ParsedTables
from airtakt.core.arrays import argsort_by_key_and_time, find_run_starts
from airtakt.core.telemetry import CellLoad, Radio

MAX_PERIOD_S = 60.0
MAX_INTERARRIVAL_COUNT = 63
MAX_STREAMS = 10_000


class ReportPeriodEstimator:
    """Uses the median of recent inter-arrival times, so that a dropout does not inflate the period."""

    def __init__(self) -> None:
        self._interarrivals_s: deque[float] = deque(maxlen=MAX_INTERARRIVAL_COUNT)
        self._last_report_s: dict[str, float] = {}

    @property
    def period_s(self) -> float | None:
        """The current estimate, or None until a device has reported twice."""
        return median_low(self._interarrivals_s) if self._interarrivals_s else None

    def apply_period(self, rows: ParsedTables, labels: list[str]) -> ParsedTables:
        """Update the estimate from `rows`, and return them with it instead of the default period."""
        for table in rows:
            if isinstance(table, Radio) and len(table):
                self._update_estimate(table, labels)
        if (period_s := self.period_s) is None:
            return rows
        updated: ParsedTables = []
        for table in rows:
            interval_s = np.full(len(table), period_s)
            if isinstance(table, Radio):  # `prbs` is a mean over the interval, so rescale it.
                prbs = np.minimum(table.prbs * table.interval_s / period_s, Radio.get_columns()["prbs"].high)
                table = replace(table, interval_s=interval_s, prbs=prbs)
            elif isinstance(table, CellLoad):
                table = replace(table, interval_s=interval_s)
            updated.append(table)
        return updated

    def _update_estimate(self, radio: Radio, labels: list[str]) -> None:
        order = argsort_by_key_and_time(keys := compute_stream_keys(radio), radio.end_s)
        end_s, stream_starts = radio.end_s[order], find_run_starts(keys[order])
        stream_labels = [labels[device] for device in radio.device[order[stream_starts]]]
        interarrivals_s = np.diff(end_s, prepend=np.nan)
        interarrivals_s[stream_starts] = end_s[stream_starts] - [
            self._last_report_s.get(label, np.nan) for label in stream_labels
        ]
        interarrivals_s = interarrivals_s[(interarrivals_s >= 1e-3) & (interarrivals_s <= MAX_PERIOD_S)]
        self._interarrivals_s.extend(
            interarrivals_s[:: len(interarrivals_s) // MAX_INTERARRIVAL_COUNT + 1].round(3).tolist()
        )
        if len(self._last_report_s) > MAX_STREAMS:
            self._last_report_s.clear()
        self._last_report_s.update(
            zip(stream_labels, np.maximum.reduceat(end_s, stream_starts).tolist(), strict=True)
        )
