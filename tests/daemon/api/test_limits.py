import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from threading import Event

import grpc
import pytest
from tests.support.hall import DEVICES, get_site_status, make_batch, make_request, run_rounds, wait_until

from airtakt.core.errors import LimitError
from airtakt.core.inventory import Binding, Device, Role
from airtakt.daemon.api.rpc import MAX_CALLS_PER_CONNECTION, MAX_STREAMS_PER_CONNECTION
from airtakt.daemon.process import DaemonProcess
from airtakt.v1.telemetry_pb2 import StreamTelemetryRequest
from airtakt.wire.async_client import AsyncClient
from airtakt.wire.connection import MAX_MESSAGE_BYTES
from airtakt.wire.convert import encode_telemetry


@pytest.fixture(scope="module")
def limited_daemon(tmp_path_factory):
    config = tmp_path_factory.mktemp("limits") / "daemon.toml"
    config.write_text("limits = { rows = 118, devices = 10, sites = 2, streams = 2 }")
    with DaemonProcess(config) as daemon, daemon.create_client() as client:
        client.update_inventory(DEVICES)
        yield daemon


def test_row_limit_is_enforced(limited_daemon):
    with limited_daemon.create_client() as client:
        batch = make_batch(0)
        with pytest.raises(LimitError, match="218 rows"):
            client.report(replace(batch, packets=batch.packets.join([batch.packets] * 2)))
        assert not client.report(batch).duplicate


def test_device_and_binding_limits_are_enforced(limited_daemon):
    bindings = tuple(Binding(label=str(number)) for number in range(65))
    with limited_daemon.create_client() as client:
        with pytest.raises(LimitError, match="device count 11"):
            client.update_inventory([Device(name="more", role=Role.LEARNER)])
        with pytest.raises(LimitError, match="bindings"):
            client.update_inventory([replace(DEVICES[2], bindings=bindings)])
        assert client.devices() == DEVICES


def test_site_limit_is_enforced(limited_daemon):
    with (
        limited_daemon.create_client("second") as within_limit,
        limited_daemon.create_client("third") as over_limit,
    ):
        within_limit.update_inventory(DEVICES)
        with pytest.raises(LimitError, match=r"limits\.sites=2"):
            over_limit.update_inventory(DEVICES)
        within_limit.remove_site()
        over_limit.update_inventory(DEVICES)


def test_message_size_limit_is_enforced(limited_daemon):
    with limited_daemon.create_client() as client, pytest.raises(LimitError, match="larger than max"):
        client.set_policy("huge", bytes(MAX_MESSAGE_BYTES))


def open_streams(stack, client, count):
    for _ in range(count):
        stream = stack.enter_context(client.stream())
        stream.send(make_batch(0))
        stream.flush()


def test_stream_limit_is_enforced(limited_daemon):
    with limited_daemon.create_client() as client:
        with ExitStack() as streams:
            open_streams(streams, client, 2)
            with pytest.raises(LimitError, match=r"limits\.streams=2"), client.stream() as stream:
                stream.send(make_batch(0))
        wait_until(lambda: limited_daemon.get_metric("airtakt_open_streams") == 0)
        with ExitStack() as streams:
            open_streams(streams, client, 2)


def test_per_connection_stream_limit_leaves_capacity_for_other_clients(client, shared_daemon):
    with ExitStack() as streams, shared_daemon.create_client(client.site) as other:
        open_streams(streams, client, MAX_STREAMS_PER_CONNECTION)
        with pytest.raises(LimitError, match="per connection"), client.stream() as stream:
            stream.send(make_batch(0))
        open_streams(streams, other, 1)
        other.update_inventory(DEVICES)
        assert len(run_rounds(other, range(3))) == 3


def test_unread_receipts_do_not_block_other_clients(client, shared_daemon):
    client.update_inventory(DEVICES)
    batch = StreamTelemetryRequest(
        site=client.site, batch=encode_telemetry(make_batch(0))
    ).SerializeToString()
    with shared_daemon.create_client() as non_reading_client:
        call = non_reading_client.channel.stream_stream("/airtakt.v1.TelemetryService/StreamTelemetry")(
            iter(lambda: batch, None), metadata=non_reading_client.metadata
        )
        wait_until(lambda: get_site_status(client).sources)
        assert len(run_rounds(client, range(1, 6))) == 5
        call.cancel()
    assert call.code() == grpc.StatusCode.CANCELLED


def test_request_burst_delays_other_clients_by_a_bounded_call_count(client, shared_daemon):
    burst_size, sent = 1_000, Event()
    client.update_inventory(DEVICES)

    async def send_burst():
        async with AsyncClient(
            shared_daemon.address, client.site, timeout_s=120, retry_for_s=0
        ) as burst_client:
            await burst_client.devices()  # Receives the server's concurrent stream limit.
            calls = asyncio.gather(
                *(burst_client.plan_round(make_request(number)) for number in range(burst_size))
            )
            await asyncio.sleep(0.01)
            sent.set()
            await calls

    with ThreadPoolExecutor(1) as pool:
        burst_future, round_counts = pool.submit(asyncio.run, send_burst()), []
        sent.wait()
        while not burst_future.done():
            round_counts.append(get_site_status(client).rounds)
            time.sleep(0.001)
        burst_future.result()

    calls_between_polls = sorted(
        after - before for before, after in pairwise(round_counts) if 0 < before < burst_size
    )
    assert calls_between_polls[len(calls_between_polls) // 2] <= 2 * MAX_CALLS_PER_CONNECTION
