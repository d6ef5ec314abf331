"""The HTTP server for Prometheus. It runs on the event loop, so it reads site state without locks."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from airtakt.daemon.metrics.exposition import MetricsPage
from airtakt.daemon.metrics.time_slices import TimeSlicer
from airtakt.daemon.security.access import Access, Caller, UnknownCallerError
from airtakt.daemon.security.permissions import Permission

CONNECTION_TIMEOUT_S = 10
MAX_CONNECTIONS = 128
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Parse errors are not logged: they quote the request, which may contain a token.
_logger = logging.getLogger(__name__)
_logger.addFilter(lambda record: not isinstance(record.exc_info and record.exc_info[1], HttpProcessingError))


class MetricsServer(web.Server):
    """A protocol factory that serves `GET /metrics`, one request per connection."""

    def __init__(self, access: Access, render: Callable[[Caller], Awaitable[MetricsPage]]) -> None:
        super().__init__(self._handle_request, handler_cancellation=True, access_log=None, logger=_logger)
        self._access = access
        self._render = render
        self._render_lock = asyncio.Lock()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        """Start the connection's timeout, and evict the oldest so that idle ones cannot block a scrape."""
        super().connection_made(handler, transport)
        asyncio.get_running_loop().call_later(CONNECTION_TIMEOUT_S, transport.abort)
        for oldest in self.connections[:-MAX_CONNECTIONS]:
            if oldest.transport:
                oldest.transport.abort()

    async def _handle_request(self, request: web.BaseRequest) -> web.Response:
        response = await self._build_response(request)
        response.force_close()
        return response

    async def _build_response(self, request: web.BaseRequest) -> web.Response:
        if (request.method, request.path) != ("GET", "/metrics"):
            return web.Response(status=404, text="only GET /metrics is supported\n")
        try:
            caller = self._access.authenticate(
                request.headers.get("Authorization", ""), _get_certificate_names(request)
            )
            caller.require(Permission.READ)
        except UnknownCallerError as error:
            return web.Response(status=401, text=f"{error}\n", headers={"WWW-Authenticate": "Bearer"})
        except PermissionError as error:
            return web.Response(status=403, text=f"{error}\n")
        async with self._render_lock:
            page = await self._render(caller)
        headers = {"Content-Type": CONTENT_TYPE, "Content-Length": str(page.count_bytes())}
        return web.Response(body=_stream_page(page), headers=headers)


async def _stream_page(page: MetricsPage) -> AsyncIterator[bytes]:
    slicer = TimeSlicer()
    for chunk in page.iter_chunks():
        yield chunk
        await slicer.yield_if_due()


def _get_certificate_names(request: web.BaseRequest) -> list[str]:
    certificate = request.get_extra_info("peercert") or {}
    subject = dict(pair for part in certificate.get("subject", ()) for pair in part)
    return [*(name for _, name in certificate.get("subjectAltName", ())), subject.get("commonName", "")]
