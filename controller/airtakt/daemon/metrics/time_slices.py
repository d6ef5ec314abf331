"""Divides a long task on the event loop into slices, so that RPCs run between them."""

import asyncio
from time import perf_counter

SLICE_S = 0.0004
ITERATIONS_PER_CALL = 12
"""gRPC needs several iterations of the event loop to accept a call, read its request and answer it."""
MAX_YIELD_S = 0.002
"""The task resumes after other work has taken this long, so that a saturated daemon still completes it."""


class TimeSlicer:
    """Tracks the current slice of one task."""

    def __init__(self) -> None:
        self._start_s = perf_counter()

    async def yield_if_due(self) -> None:
        """Let waiting RPCs complete if the current slice has lasted `SLICE_S`."""
        if (now_s := perf_counter()) < self._start_s + SLICE_S:
            return
        for _ in range(ITERATIONS_PER_CALL):
            await asyncio.sleep(0)
            if perf_counter() > now_s + MAX_YIELD_S:
                break
        self._start_s = perf_counter()
