"""Daemon start-up, background tasks and graceful shutdown."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack, closing, suppress

import grpc
import structlog
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from airtakt.core.errors import InputError
from airtakt.daemon import VERSION
from airtakt.daemon.api.rpc import MAX_CALLS_PER_CONNECTION, Router
from airtakt.daemon.api.sensors import refit_periodically
from airtakt.daemon.api.service import register_handlers
from airtakt.daemon.attachments import Attachments, Feed
from airtakt.daemon.config import Config, Listener, MetricsListener
from airtakt.daemon.hosted_site import HostedSite
from airtakt.daemon.identity import apply_held_batches, poll_core
from airtakt.daemon.metrics.http import MetricsServer
from airtakt.daemon.metrics.registry import DaemonMetrics
from airtakt.daemon.security.access import Access
from airtakt.daemon.security.admin_token import create_admin_tokens
from airtakt.daemon.security.ownership import get_batch_names
from airtakt.daemon.security.tls import ReloadingCertificate
from airtakt.daemon.sites import Sites
from airtakt.daemon.storage.store import Store
from airtakt.wire.address import Address
from airtakt.wire.connection import MAX_MESSAGE_BYTES
from airtakt.wire.local_token import LOCALHOST_ADDRESSES

STOP_GRACE_S = 0.25
MAINTENANCE_PERIOD_S = 0.5
GIL_SWITCH_INTERVAL_S = 0.0005
"""The longest that an RPC waits to reacquire the GIL while a thread reads a source or fits a table."""

_SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second daemon would silently share the port.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Uncompressed only: gRPC inflates a message before it checks the size.
    ("grpc.compression_enabled_algorithms_bitset", 1),
    ("grpc.max_concurrent_streams", MAX_CALLS_PER_CONNECTION),
    # Otherwise completed RPCs count against the limit until they are freed, and a client within the
    # limit has some RPCs rejected.
    ("grpc.http.overload_protection", 0),
    ("grpc.keepalive_time_ms", 60_000),  # Releases the streams of an unreachable client.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
)

log = structlog.get_logger()


async def run_daemon(
    config: Config,
    open_attachments: Callable[[], Mapping[str, Attachments]],
    on_ready: Callable[[Address, Address], None],
) -> None:
    """Serve until SIGTERM or SIGINT. `on_ready` receives the bound gRPC and metrics addresses.

    Raises `InputError` if a listener cannot be bound, and `StoreError` if the state cannot be opened.
    """
    os.umask(0o077)  # State, backups and recordings are private.
    stop = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    access = Access(config.clients, config.anonymous_rights)
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    grpc_tls, metrics_tls = (
        ReloadingCertificate(tls) if tls else None for tls in (config.grpc.tls, config.metrics.tls)
    )
    bound_addresses = _bind_grpc_ports(server, config.grpc, grpc_tls)
    address = Address(config.grpc.address.host, bound_addresses[0].port)

    async with AsyncExitStack() as stack:
        store = stack.enter_context(closing(Store(config.state_dir)))
        attachments = open_attachments()  # Requires the state directory's lock.
        for recorder in filter(None, (attachment.recorder for attachment in attachments.values())):
            stack.callback(recorder.close)
        sites = Sites(config, store, attachments)
        stack.push_async_callback(_save_at_exit, sites)

        metrics = DaemonMetrics(sites)
        metrics_access = access if config.clients and config.metrics.authenticate else Access(())
        metrics_server = await _start_metrics_server(config.metrics, metrics_tls, metrics_access, metrics)
        stack.callback(metrics_server.close)
        router = Router(access, metrics.rpc, config.limits)
        register_handlers(router, sites)
        health_reporter = _HealthReporter(server, router)
        await health_reporter.set_status(ready=True)
        if not config.clients:
            stack.enter_context(create_admin_tokens(access, config.state_dir, bound_addresses))
        await server.start()
        stack.push_async_callback(server.stop, STOP_GRACE_S)
        stack.push_async_callback(health_reporter.begin_shutdown)

        sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)
        gc.freeze()  # Otherwise each full collection traverses all imported objects, delaying an RPC.
        metrics_address = Address(config.metrics.address.host, metrics_server.sockets[0].getsockname()[1])
        log.info(
            "ready",
            version=VERSION,
            grpc=str(address),
            metrics=str(metrics_address),
            state=str(store.path),
        )
        on_ready(address, metrics_address)
        await _run_background_tasks(stop, sites, health_reporter, filter(None, (grpc_tls, metrics_tls)))
        log.info("stopping")


class _HealthReporter:
    """Registers the API and reflection services, and serves their health checks."""

    def __init__(self, server: grpc.aio.Server, router: Router) -> None:
        self._health = health.aio.HealthServicer()
        self._services = list(router.services)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(name, methods) for name, methods in router.services.items()]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )

    async def set_status(self, *, ready: bool) -> None:
        """Report every service as SERVING if `ready`, otherwise as NOT_SERVING."""
        statuses = health_pb2.HealthCheckResponse
        for service in ["", *self._services]:
            await self._health.set(service, statuses.SERVING if ready else statuses.NOT_SERVING)

    async def begin_shutdown(self) -> None:
        """Report every service as NOT_SERVING permanently."""
        await self._health.enter_graceful_shutdown()


async def _run_background_tasks(
    stop: asyncio.Event,
    sites: Sites,
    health_reporter: _HealthReporter,
    certificates: Iterable[ReloadingCertificate],
) -> None:
    async with asyncio.TaskGroup() as group:
        coroutines = [
            _checkpoint_periodically(sites, health_reporter),
            refit_periodically(lambda: {name: hosted.site.sensors for name, hosted in sites.hosted.items()}),
            *(_ingest_feed(hosted, feed) for hosted in sites.hosted.values() for feed in hosted.feeds),
            *(poll_core(hosted, hosted.core) for hosted in sites.hosted.values() if hosted.core),
            *(certificate.reload_periodically() for certificate in certificates),
        ]
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
        await stop.wait()
        for task in tasks:
            task.cancel()


async def _checkpoint_periodically(sites: Sites, health_reporter: _HealthReporter) -> None:
    period_s, failing = sites.config.checkpoint_period_s, False
    while True:
        await asyncio.sleep(min(period_s, MAINTENANCE_PERIOD_S))
        for hosted in sites.hosted.values():
            hosted.advance_controls()
            hosted.source_monitor.log_changes()
        await sites.write_checkpoints(older_than_s=period_s)
        if failing != bool(sites.store.failure):
            failing = not failing
            await health_reporter.set_status(ready=not failing)
            if failing:
                log.error("state is not writable; plans and updates are rejected", cause=sites.store.failure)
            else:
                log.info("state is writable again")


async def _save_at_exit(sites: Sites) -> None:
    for hosted in sites.hosted.values():
        apply_held_batches(hosted, hosted.core.release_all() if hosted.core else ())
    await sites.write_checkpoints(older_than_s=0)
    if sites.store.failure:
        log.error("measurements since the last checkpoint are lost", cause=sites.store.failure)


async def _ingest_feed(hosted: HostedSite, feed: Feed) -> None:
    """Ingest the batches of `feed`. A failure is recorded and logged, and affects no other task."""
    source_log = log.bind(site=hosted.name, source=feed.name)
    try:
        async for batch in feed.stream():
            try:
                hosted.ingest_batch(batch)
                labels = batch.names if len(batch.packets) else ()
                hosted.ownership.claim_names(get_batch_names(batch.source, labels, hosted.site.inventory))
            except InputError as error:
                source_log.warning("batch rejected", cause=str(error))
            await asyncio.sleep(0)
    except Exception as error:
        hosted.feed_failures[feed.name] = f"failed: {error}"
        source_log.error(
            "source failed", cause=str(error), exc_info=not isinstance(error, InputError | OSError)
        )
    else:
        source_log.info("source ended")


def _bind_grpc_ports(
    server: grpc.aio.Server, listener: Listener, tls: ReloadingCertificate | None
) -> list[Address]:
    """Bind `listener`, and return the addresses at which a local client certainly reaches this process."""
    credentials = tls.create_grpc_credentials() if tls else None

    def bind_address(host: str, port: int) -> int:
        target = str(Address(host, port))
        return (
            server.add_secure_port(target, credentials) if credentials else server.add_insecure_port(target)
        )

    # Given a name, gRPC succeeds even if another process holds one of its addresses.
    hosts = LOCALHOST_ADDRESSES if listener.address.host == "localhost" else (listener.address.host,)
    try:
        port = bind_address(hosts[0], listener.address.port)
    except RuntimeError:
        raise _make_bind_error(listener, "--listen") from None
    addresses = [Address("127.0.0.1" if hosts[0] in ("0.0.0.0", "::") else hosts[0], port)]
    for host in hosts[1:]:
        with suppress(RuntimeError):
            addresses.append(Address(host, bind_address(host, port)))
    return addresses


async def _start_metrics_server(
    listener: MetricsListener, tls: ReloadingCertificate | None, access: Access, metrics: DaemonMetrics
) -> asyncio.Server:
    protocol_factory = MetricsServer(access, metrics.render)
    try:
        return await asyncio.get_running_loop().create_server(
            protocol_factory, *listener.address, ssl=tls.context if tls else None
        )
    except OSError:
        raise _make_bind_error(listener, "--metrics-listen") from None


def _make_bind_error(listener: Listener, option: str) -> InputError:
    return InputError(
        f"cannot listen on {listener.listen}: the port is in use or the address is not local; "
        f"stop the other process, or change {option}"
    )
