"""Relates a source's clock to the receiver's, from the arrival times of its reports."""

from collections import deque
from math import inf

WINDOW_S = 8.0
MAX_COUNTED_GAP_S = 1.5
"""A longer gap counts as this, so that the reports after any stall are compared with those before it."""
MAX_JITTER_S = 0.25
MIN_STEADY_S = 2.0
MIN_STEADY_SAMPLES = 3


class ClockOffset:
    """The minimum of arrival time minus source time over `WINDOW_S`, which excludes queueing delays.

    An offset that rises and then stays constant is a step of the source's clock, and is adopted earlier.
    """

    def __init__(self) -> None:
        self._minima: deque[tuple[float, float]] = deque()
        """(`_active_s`, offset), both ascending."""
        self._active_s, self._last_arrival_s = 0.0, -inf
        self._steady_since_s, self._steady_offset_s, self._steady_count = 0.0, inf, 0

    def add_sample(self, source_s: float, arrival_s: float) -> None:
        """Record that a report with the timestamp `source_s` arrived at `arrival_s`."""
        offset_s = arrival_s - source_s
        self._active_s += min(arrival_s - self._last_arrival_s, MAX_COUNTED_GAP_S)
        self._last_arrival_s = arrival_s
        while self._minima and self._minima[-1][1] >= offset_s:
            self._minima.pop()
        self._minima.append((self._active_s, offset_s))
        if abs(offset_s - self._steady_offset_s) > MAX_JITTER_S:
            self._steady_since_s, self._steady_offset_s, self._steady_count = self._active_s, offset_s, 0
        self._steady_count += 1
        start_s = self._active_s - WINDOW_S
        if self._steady_count >= MIN_STEADY_SAMPLES and self._active_s - self._steady_since_s >= MIN_STEADY_S:
            start_s = max(start_s, self._steady_since_s)
        while self._minima[0][0] < start_s:
            self._minima.popleft()

    @property
    def offset_s(self) -> float:
        """The value to add to a source timestamp. Requires at least one sample."""
        return self._minima[0][1]
