"""Sends packet records from a running application to the daemon in a background thread."""

import time
from collections import deque
from math import isnan, nan
from threading import Event, Thread
from typing import Self

import numpy as np
import structlog

from airtakt.adapters.ingest.sequencing import BatchSequencer
from airtakt.adapters.parsers.context import ParseContext
from airtakt.core.arrays import Floats, find_run_bounds
from airtakt.core.errors import InputError
from airtakt.core.inventory import check_name, check_range
from airtakt.core.state.rebasing import CLOCK_STEP_S
from airtakt.core.telemetry import Direction, Packets, Telemetry
from airtakt.wire.client import Client

SEND_PERIOD_S = 0.2
MAX_QUEUED_RECORDS = 200_000
"""Queue capacity while the daemon is unreachable. A full queue is discarded."""
DEVICE_CLOCK_TIMEOUT_S = 60.0
"""A device that is silent for this much longer than another no longer holds back the watermark."""
DROPPED = "dropped"

_COLUMNS = ("direction", "sequence", "sent_s", "delay_s")

log = structlog.get_logger()


class _SenderClock:
    """Estimates the senders' clock, so that no single device or timestamp can move the watermark."""

    def __init__(self, max_change_s: float) -> None:
        self.offset_s = nan
        """Lower bound on the senders' clock minus this host's monotonic clock."""
        self._max_change_s = max_change_s
        self._devices: dict[int, tuple[float, float]] = {}
        """Each device's offset, and the monotonic time of its last record."""
        self._last_offsets_s: dict[int, float] = {}

    def update_offset(self, packets: Packets, offsets_s: Floats) -> bool:
        """Add each packet's send time minus its monotonic time. Return whether all clocks have stepped."""
        now_s, order = time.monotonic(), np.lexsort((offsets_s, packets.device))
        device, offsets_s = packets.device[order], offsets_s[order]
        for first, last in zip(*find_run_bounds(device), strict=True):
            # An offset far above the device's others is an outlier, until the next record confirms it.
            key, offset_s = device[last], offsets_s[last]
            other_s = offsets_s[last - 1] if last > first else self._last_offsets_s.get(key, nan)
            self._devices[key] = (other_s if offset_s > other_s + SEND_PERIOD_S else offset_s, now_s)
            self._last_offsets_s[key] = offset_s
        candidates_s = [
            offset_s for offset_s, seen_s in self._devices.values() if seen_s > now_s - DEVICE_CLOCK_TIMEOUT_S
        ]
        near_s = [
            offset_s for offset_s in candidates_s if abs(offset_s - self.offset_s) <= self._max_change_s
        ]
        self.offset_s = float(min(near_s or candidates_s))
        return not near_s


class PacketReporter:
    """Reports packet records to the daemon. Use it as a context manager; it is thread-safe.

    A record may be added up to `lateness_s` seconds after the records of packets sent later. Raises
    InputError for an invalid `source` or `lateness_s`.
    """

    def __init__(self, client: Client, source: str, *, lateness_s: float = 1.0) -> None:
        check_name("source", source)
        check_range("lateness_s", lateness_s, 0, 3_600)
        self.parse_context = ParseContext()
        """Counts of sent and skipped records."""
        self._client, self._lateness_s, self._sequencer = client, lateness_s, BatchSequencer(source)
        self._records: deque[tuple[str, float, tuple[float, ...]]] = deque(maxlen=MAX_QUEUED_RECORDS)
        self._unacknowledged_batch: Telemetry | None = None
        self._clock = _SenderClock(CLOCK_STEP_S + lateness_s)
        self._logged_warnings: set[str] = set()
        self._closing = Event()
        self._thread = Thread(target=self._run_send_loop, daemon=True)

    def add(
        self,
        device: str,
        sent_s: float,
        received_s: float | None,
        sequence: int = -1,
        direction: Direction = Direction.UPLINK,
    ) -> None:
        """Queue one packet record without blocking. Times are in seconds.

        Report a loss as `received_s=None`, or as a gap in the device's `sequence`.
        """
        delay_s = nan if received_s is None else received_s - sent_s
        self._records.append((device, time.monotonic(), (direction, int(sequence), float(sent_s), delay_s)))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Flush the queue. Raises the client's error if the final batch cannot be delivered."""
        self._closing.set()
        self._thread.join()
        self._flush_queue(final=True)

    def _run_send_loop(self) -> None:
        while not self._closing.wait(SEND_PERIOD_S):
            try:
                self._flush_queue(final=False)
            except (InputError, OSError) as error:
                self._warn_once("packet report failed; records remain queued", cause=str(error))

    def _flush_queue(self, *, final: bool) -> None:
        if self._unacknowledged_batch:
            self._send_batch(self._unacknowledged_batch)
        if len(self._records) == MAX_QUEUED_RECORDS:
            self.parse_context.skip(DROPPED, MAX_QUEUED_RECORDS)
            self._records.clear()
            self._sequencer.restart()
            self._warn_once("packet queue overflowed; the dropped records' interval counts as unobserved")
        now_s = time.monotonic()
        packets = self._drain_queue()
        # Advance the watermark even without records, so that an idle periodic flow accrues downtime. Before
        # the first record, this continues the outages that were open when the source last stopped.
        now_s = time.time() if isnan(self._clock.offset_s) else now_s + self._clock.offset_s
        labels = self.parse_context.labels
        self._send_batch(
            self._sequencer.build_batch([packets], labels, now_s - self._lateness_s, final=final)
        )

    def _drain_queue(self) -> Packets:
        records = [self._records.popleft() for _ in range(len(self._records))]
        if not records:
            return Packets()
        names, added_s, values = zip(*records, strict=True)
        columns = dict(zip(_COLUMNS, np.array(values, float).T, strict=True))
        columns["device"] = np.array([self.parse_context.register_label(str(name)) for name in names])
        packets = self.parse_context.build_table(Packets, columns)
        if len(packets):
            is_first = isnan(self._clock.offset_s)
            offsets_s = (columns["sent_s"] - added_s)[Packets.mask_valid_rows(columns)]
            has_stepped = self._clock.update_offset(packets, offsets_s)
            # The daemon recognises a step by sequence numbers. Without them, it needs a new epoch.
            if is_first or (has_stepped and packets.sequence.max() < 0):
                self._sequencer.restart()
        if len(packets) < len(records):
            self._warn_once("skipped records with an invalid device name or value; times must be in seconds")
        return packets

    def _send_batch(self, batch: Telemetry) -> None:
        is_first_attempt, self._unacknowledged_batch = self._unacknowledged_batch is None, batch
        receipt = self._client.report(batch)
        self._unacknowledged_batch = None
        self.parse_context.records += len(batch.packets)
        if receipt.duplicate and is_first_attempt:
            self._warn_once("batch rejected as a duplicate; give each reporter a unique source name")
        if receipt.unassigned_rows:
            self._warn_once("packets ignored: the device is not a URLLC device or sensor in the inventory")
        if receipt.late_packets:
            self._warn_once("packets dropped as late or duplicate; increase lateness_s")

    def _warn_once(self, event: str, **details: str) -> None:
        if event not in self._logged_warnings:
            self._logged_warnings.add(event)
            log.warning(event, **details)
