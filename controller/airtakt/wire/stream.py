"""A telemetry stream that reconnects after a daemon restart."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Condition, Thread
from typing import Any, Self

import grpc

from airtakt.core.telemetry import Telemetry
from airtakt.v1.telemetry_pb2 import Receipt, StreamTelemetryRequest
from airtakt.v1.telemetry_pb2_grpc import TelemetryServiceStub
from airtakt.wire.connection import Connection
from airtakt.wire.convert import encode_telemetry

MAX_PENDING_BATCHES = 16
"""The maximum number of unacknowledged batches."""


@dataclass
class StreamTotals:
    """The sum of a stream's receipts."""

    batches: int = 0
    duplicates: int = 0
    late_packets: int = 0
    unassigned_rows: int = 0

    def add(self, receipt: Receipt) -> None:
        """Add one receipt to the totals."""
        self.batches += 1
        self.duplicates += receipt.duplicate
        self.late_packets += receipt.late_packets
        self.unassigned_rows += receipt.unassigned_rows


class TelemetryStream:
    """Pipelines batches, and resends the unacknowledged ones after a reconnect.

    A rejected batch raises from a later `send`, or from `flush`. Leaving the `with` block flushes.
    """

    def __init__(self, connection: Connection) -> None:
        self.totals = StreamTotals()
        self._connection = connection
        self._retry_policy = connection.create_retry_policy()
        self._pending: deque[StreamTelemetryRequest] = deque()
        self._condition = Condition()
        self._open_call()

    def send(self, batch: Telemetry) -> None:
        """Queue `batch`, blocking while over `MAX_PENDING_BATCHES` batches are unacknowledged."""
        request = StreamTelemetryRequest(site=self._connection.site, batch=encode_telemetry(batch))
        self._pending.append(request)
        self._send_queue.put(request)
        self._wait_for_receipts(MAX_PENDING_BATCHES)

    def flush(self) -> None:
        """Block until every batch is acknowledged."""
        self._wait_for_receipts(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self.flush()
        finally:
            self._close_call()

    def _open_call(self) -> None:
        self._send_queue: SimpleQueue[StreamTelemetryRequest | None] = SimpleQueue()
        for request in self._pending:
            self._send_queue.put(request)
        stub = TelemetryServiceStub(self._connection.channel)
        self._disconnected = False
        self._metadata = self._connection.metadata
        self._call: Any = stub.StreamTelemetry(iter(self._send_queue.get, None), metadata=self._metadata)
        self._reader = Thread(target=self._read_receipts, daemon=True)
        self._reader.start()

    def _close_call(self) -> None:
        self._call.cancel()
        self._send_queue.put(None)
        self._reader.join()

    def _read_receipts(self) -> None:
        with suppress(grpc.RpcError):  # The status remains available from `self._call`.
            for response in self._call:
                with self._condition:
                    self._pending.popleft()
                    self.totals.add(response.receipt)
                    self._retry_policy = self._connection.create_retry_policy()
                    self._condition.notify()
        with self._condition:
            self._disconnected = True
            self._condition.notify()

    def _wait_for_receipts(self, max_pending: int) -> None:
        while True:
            with self._condition:
                while len(self._pending) > max_pending and not self._disconnected:
                    if not self._condition.wait(self._connection.timeout_s):
                        self._call.cancel()
                if not (self._disconnected and self._pending):
                    return
            self._close_call()
            if not self._connection.is_token_outdated(self._call, self._metadata):
                time.sleep(self._retry_policy.compute_backoff_s(self._call))
            self._open_call()
