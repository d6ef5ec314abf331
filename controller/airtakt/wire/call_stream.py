"""Sends a rapid series of calls on one bidirectional stream, which costs less than a call each."""

import time
import weakref
from math import inf
from queue import SimpleQueue
from threading import Lock
from typing import Any, Generic

import grpc

from airtakt.wire.connection import Connection, Request, Response

REUSE_S = 1.0
"""A stream takes calls for this long. Its deadline, `timeout_s` later, bounds them and ends it if idle."""
MIN_CALLS_TO_STREAM = 20
"""Within `REUSE_S`."""


class CallStream(Generic[Request, Response]):
    """An idempotent unary method and its streaming equivalent. Thread-safe."""

    def __init__(
        self,
        connection: Connection,
        unary_method: "grpc.UnaryUnaryMultiCallable[Request, Response]",
        stream_method: "grpc.StreamStreamMultiCallable[Request, Response]",
    ) -> None:
        self._connection, self._unary_method, self._stream_method = connection, unary_method, stream_method
        self._lock = Lock()
        self._interval_end_s, self._call_count = -inf, 0
        self._responses: Any = None

    def call(self, request: Request) -> Response:
        """Return the response. Errors and retries are those of `Connection.call`."""
        if self._lock.acquire(blocking=False):
            response = None
            try:
                response = self._call_on_stream(request)
            except (grpc.RpcError, StopIteration):
                self._call_count = 0
            finally:
                if response is None:  # Also after an interrupt, whose response must not answer a later call.
                    self._close_stream()
                self._lock.release()
            if response is not None:
                return response
        return self._connection.call(self._unary_method, request)

    def _call_on_stream(self, request: Request) -> Response | None:
        if (now_s := time.monotonic()) > self._interval_end_s:
            self._close_stream()
            is_rapid = self._call_count >= 2 * MIN_CALLS_TO_STREAM and now_s < self._interval_end_s + REUSE_S
            self._interval_end_s, self._call_count = now_s + REUSE_S, MIN_CALLS_TO_STREAM * is_rapid
        self._call_count += 1
        if self._call_count <= MIN_CALLS_TO_STREAM:
            return None
        if self._responses is None:
            self._requests: SimpleQueue[Request | None] = SimpleQueue()
            self._end_requests = weakref.finalize(self, self._requests.put, None)
            self._responses = self._stream_method(
                iter(self._requests.get, None),
                timeout=self._connection.timeout_s + REUSE_S,
                metadata=self._connection.metadata,
            )
        self._requests.put(request)
        response: Response = next(self._responses)
        return response

    def _close_stream(self) -> None:
        if self._responses is not None:
            self._end_requests()
            self._responses.cancel()
            self._responses = None
