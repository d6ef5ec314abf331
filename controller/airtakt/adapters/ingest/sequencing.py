"""Assigns the epoch, sequence number and watermark to the batches of a live source."""

import time
from math import inf

from airtakt.adapters.ingest.batching import build_batch_fields
from airtakt.adapters.parsers.context import ParsedTables
from airtakt.core.state.rebasing import CLOCK_STEP_S
from airtakt.core.telemetry import Telemetry


class BatchSequencer:
    """Builds the consecutive batches of one live source."""

    def __init__(self, source: str) -> None:
        self._source, self._epoch = source, time.time_ns()
        self._sequence, self._watermark_s = 0, -inf

    @property
    def has_started(self) -> bool:
        """Whether a batch has been built in the current epoch."""
        return self._sequence > 0

    def restart(self) -> None:
        """Start a new epoch.

        The daemon counts the time until the next record as unobserved, not as downtime.
        """
        self._epoch, self._sequence, self._watermark_s = max(time.time_ns(), self._epoch + 1), 0, -inf

    def build_batch(
        self, rows: ParsedTables, labels: list[str], watermark_s: float = -inf, *, final: bool = False
    ) -> Telemetry:
        """Return the next batch. Its watermark decreases only by over `CLOCK_STEP_S`, at a clock step."""
        self._sequence += 1
        if not (watermark_s == -inf or 0 < self._watermark_s - watermark_s <= CLOCK_STEP_S):
            self._watermark_s = watermark_s
        return Telemetry(
            source=self._source,
            epoch=self._epoch,
            sequence=self._sequence,
            complete_until_s=self._watermark_s,
            final=final,
            **build_batch_fields(rows, labels),
        )
