"""The gRPC boundary: authorization, RPC metrics, and the mapping of exceptions to status codes."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, NoReturn

import grpc
import structlog
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from grpc.aio import ServicerContext

from airtakt.core.errors import InputError, LimitError
from airtakt.daemon.api.request_size import check_request_size
from airtakt.daemon.config import Limits
from airtakt.daemon.metrics.rpc import RpcMetrics
from airtakt.daemon.security.access import Access, Caller, UnknownCallerError
from airtakt.daemon.security.permissions import Permission
from airtakt.daemon.sites import UnknownSiteError
from airtakt.daemon.storage.store import StoreError
from airtakt.wire.connection import DAEMON_ERROR_TRAILER

MAX_CALLS_PER_CONNECTION = 100
"""Further RPCs queue in the client, so one connection delays other clients by at most this many."""
MAX_STREAMS_PER_CONNECTION = 64
MAX_DETAILS_LENGTH = 600

RpcHandler = Callable[[Caller, Any], Any]
Context = ServicerContext[bytes, bytes]

log = structlog.get_logger()

# The first match wins.
_STATUS_CODES: tuple[tuple[type[Exception], grpc.StatusCode], ...] = (
    (LimitError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    (UnknownSiteError, grpc.StatusCode.NOT_FOUND),
    (InputError, grpc.StatusCode.INVALID_ARGUMENT),
    (DecodeError, grpc.StatusCode.INVALID_ARGUMENT),
    (UnknownCallerError, grpc.StatusCode.UNAUTHENTICATED),
    (PermissionError, grpc.StatusCode.PERMISSION_DENIED),
    (StoreError, grpc.StatusCode.UNAVAILABLE),
)


class Router:
    def __init__(self, access: Access, metrics: RpcMetrics, limits: Limits) -> None:
        self._access = access
        self._metrics = metrics
        self._limits = limits
        self._streams_by_peer: Counter[str] = Counter()
        self.services: dict[str, dict[str, grpc.RpcMethodHandler[bytes, bytes]]] = {}

    def add_method(self, name: str, permission: Permission, handle_request: RpcHandler) -> None:
        """Register the RPC with the full `name`, restricted to callers with `permission`.

        `handle_request` receives the caller and one request; for a stream it is called once per request.
        """
        method = descriptor_pool.Default().FindMethodByName(name)
        request_type = message_factory.GetMessageClass(method.input_type)
        success_count = self._metrics.call_count.labels(method.name, "OK")
        duration = self._metrics.duration.labels(method.name)

        async def process_request(caller: Caller, data: bytes) -> bytes:
            start_s = perf_counter()
            check_request_size(data, method.input_type, self._limits)
            result = handle_request(caller, request_type.FromString(data))
            response: Message = result if isinstance(result, Message) else await result
            duration.observe(perf_counter() - start_s)
            success_count.inc()
            return response.SerializeToString()

        async def handle_unary(_: object, context: Context) -> bytes:
            """Registered as client-streaming, so that authorization precedes reading the message."""
            try:
                caller = self._authorize(context, permission)
                if not isinstance(data := await context.read(), bytes):
                    raise InputError("the RPC has no request message; send one")
                return await process_request(caller, data)
            except Exception as error:
                await self._abort_with_error(method.name, context, error)

        async def handle_stream(_: object, context: Context) -> None:
            peer = context.peer()
            self._streams_by_peer[peer] += 1
            self._metrics.open_streams.inc()
            try:
                caller = self._authorize(context, permission)
                self._check_stream_limits(peer)
                data = await context.read()
                while isinstance(data, bytes):
                    # Both wait for gRPC's threads, so run them concurrently.
                    _, data = await asyncio.gather(
                        context.write(await process_request(caller, data)), context.read()
                    )
            except grpc.aio.BaseError:
                return  # The client disconnected.
            except Exception as error:
                await self._abort_with_error(method.name, context, error)
            finally:
                self._streams_by_peer -= Counter([peer])
                self._metrics.open_streams.dec()

        handler: Any = (
            grpc.stream_stream_rpc_method_handler(handle_stream)
            if method.client_streaming
            else grpc.stream_unary_rpc_method_handler(handle_unary)
        )
        self.services.setdefault(method.containing_service.full_name, {})[method.name] = handler

    def _authorize(self, context: Context, permission: Permission) -> Caller:
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        caller = self._access.authenticate(
            metadata.get("authorization", ""), _iter_certificate_names(context)
        )
        caller.require(permission)
        return caller

    def _check_stream_limits(self, peer: str) -> None:
        if self._streams_by_peer[peer] > MAX_STREAMS_PER_CONNECTION:
            raise LimitError(
                f"stream count exceeds {MAX_STREAMS_PER_CONNECTION} per connection; "
                "reuse a stream, or open another connection"
            )
        if self._streams_by_peer.total() > self._limits.streams:
            raise LimitError(
                f"stream count exceeds limits.streams={self._limits.streams}; close a stream, or increase it"
            )

    async def _abort_with_error(self, method: str, context: Context, error: Exception) -> NoReturn:
        code = next(
            (code for error_type, code in _STATUS_CODES if isinstance(error, error_type)),
            grpc.StatusCode.INTERNAL,
        )
        details = str(error)[:MAX_DETAILS_LENGTH]
        self._metrics.call_count.labels(method, code.name).inc()
        if code == grpc.StatusCode.INTERNAL:
            log.error("call failed", method=method, exc_info=error)
            details = "internal error; see the daemon's log for the cause"
        else:
            log.debug("call rejected", method=method, code=code.name, peer=context.peer(), cause=details)
        await context.abort(code, details, (DAEMON_ERROR_TRAILER,))


def _iter_certificate_names(context: Context) -> Iterable[str]:
    """Yield the client certificate's names lazily, as most callers authenticate with a token."""
    properties = context.auth_context()
    for key in ("x509_subject_alternative_name", "x509_common_name"):
        yield from (name.decode(errors="replace") for name in properties.get(key, ()))
