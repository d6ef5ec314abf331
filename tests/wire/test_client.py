import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from tests.support.hall import DEVICES, DOWNTIME_S, get_site_status, make_batch, make_outcome, make_request

from airtakt.core.errors import InputError
from airtakt.wire.address import Address
from airtakt.wire.async_client import AsyncClient


def test_calls_and_streams_resume_after_restart(start_daemon, tmp_path):
    daemon = start_daemon(state_dir=tmp_path)
    with daemon.create_client(retry_for_s=60) as client, ThreadPoolExecutor(1) as pool:
        client.update_inventory(DEVICES)
        with client.stream() as stream:
            stream.send(make_batch(0))
            stream.flush()
            daemon.stop()
            restarted = pool.submit(start_daemon, state_dir=tmp_path, listen=daemon.address)
            for number in range(1, 40):
                stream.send(make_batch(number))
        restarted.result().stop()
        pool.submit(start_daemon, state_dir=tmp_path, listen=daemon.address)

        [flow] = get_site_status(client).flows
    assert stream.totals.batches == 40
    assert (flow.packets, flow.downtime_s) == (4_000, pytest.approx(40 * DOWNTIME_S))


def test_unresponsive_daemon_causes_deadline_error(daemon):
    with daemon.create_client(timeout_s=0.2, retry_for_s=0.1) as client:
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(ConnectionError, match="DEADLINE_EXCEEDED"):
                client.status()
            with pytest.raises(ConnectionError, match="no answer"), client.stream() as stream:
                stream.send(make_batch(0))
        finally:
            daemon.process.send_signal(signal.SIGCONT)


def test_rejected_batch_ends_stream_with_its_error(daemon):
    with daemon.create_client() as client:
        with client.stream() as stream:
            stream.send(make_batch(0))
        with pytest.raises(InputError, match="printable"), client.stream() as stream:
            stream.send(replace(make_batch(1), names=("",) * 10))
        assert get_site_status(client).sources[0].batches == 1


def test_async_client_completes_round_across_restart(start_daemon, tmp_path):
    daemon = start_daemon(state_dir=tmp_path)

    async def run_round():
        async with AsyncClient(daemon.address, retry_for_s=60) as client:
            assert await client.update_inventory(DEVICES) == len(DEVICES)
            assert not (await client.report(make_batch(0))).duplicate
            plan = await client.plan_round(make_request(0))
            with pytest.raises(InputError, match="min_updates"):
                await client.plan_round(make_request(1, min_updates=9))
            daemon.stop()
            restart = asyncio.to_thread(start_daemon, state_dir=tmp_path, listen=daemon.address)
            await asyncio.gather(client.finish_round(make_outcome(plan)), restart)
            return await client.devices(), await client.status()

    devices, status = asyncio.run(run_round())
    assert devices == DEVICES
    assert sum(device.rounds_counted for device in status.sites[0].devices) == 3


@pytest.mark.parametrize(
    ("text", "loopback"),
    [("127.0.0.2:1", True), ("[::1]:0", True), ("localhost:9", True), ("0.0.0.0:1", False)],
)
def test_address_round_trips_and_detects_loopback(text, loopback):
    assert (str(Address.parse(text)), Address.parse(text).is_loopback) == (text, loopback)


@pytest.mark.parametrize("text", ["", "50551", ":50551", "host:", "host:65536", "host:-1", "http://host:1"])
def test_invalid_address_is_rejected(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        Address.parse(text)
