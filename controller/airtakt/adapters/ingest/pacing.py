"""Replays data at its original rate, scaled by a speed factor."""

import time

MAX_PAUSE_S = 5.0
"""Caps the delay between batches, because a capture may contain gaps of hours."""


class ReplayPacer:
    """Maps data timestamps to deadlines on the monotonic clock."""

    def __init__(self, speed: float | None) -> None:
        """`speed` is a multiple of real time; None disables pacing."""
        self._speed = speed
        self._last_s: float | None = None
        self._due_s = time.monotonic()

    def wait_until_due(self, time_s: float) -> None:
        """Sleep until the data with timestamp `time_s` is due."""
        if self._speed is None:
            return
        if self._last_s is None:
            self._due_s = time.monotonic()
        else:
            self._due_s += min(max(time_s - self._last_s, 0), MAX_PAUSE_S * max(self._speed, 1)) / self._speed
        self._last_s = time_s
        time.sleep(max(self._due_s - time.monotonic(), 0))
