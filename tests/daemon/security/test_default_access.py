"""A daemon without `[[clients]]`: admin tokens, file modes and oversized requests."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest
from tests.support.hall import DEVICES, make_batch, make_request
from tests.support.rpc_methods import METHODS

from airtakt.core.errors import LimitError
from airtakt.daemon.api.request_size import check_request_size
from airtakt.daemon.config import Limits
from airtakt.v1.controller_pb2 import BitWidths, PlanRoundRequest
from airtakt.v1.inventory_pb2 import Binding, Device, UpdateInventoryRequest
from airtakt.v1.sensors_pb2 import AllocatePowerRequest
from airtakt.v1.telemetry_pb2 import ReportTelemetryRequest, Telemetry
from airtakt.wire.address import Address
from airtakt.wire.client import Client
from airtakt.wire.connection import Credentials, read_token
from airtakt.wire.local_token import find_token

ANONYMOUS = Credentials(token="not-a-token-of-this-daemon")


def test_admin_rpcs_reject_a_caller_without_a_token(client):
    rejected = set()
    for method in METHODS:
        try:
            list(client.channel.stream_stream(method.path)(iter([b""]), timeout=10))
        except grpc.RpcError as error:
            rejected |= {method.name} if error.code() == grpc.StatusCode.UNAUTHENTICATED else set()
    assert rejected >= {method.name for method in METHODS if "AdminService" in method.path}
    assert "UpdateInventory" in rejected
    assert not rejected & {"GetStatus", "ListDevices", "ReportTelemetry", "PlanRound"}


def test_anonymous_caller_cannot_report_for_the_administrator_even_after_a_restart(start_daemon, tmp_path):
    with start_daemon(state_dir=tmp_path / "state") as daemon, daemon.create_client() as admin:
        admin.update_inventory(DEVICES)
        with daemon.create_client(credentials=ANONYMOUS) as anonymous:
            assert not anonymous.report(replace(make_batch(0), source="early")).duplicate
        admin.report(make_batch(1))
        admin.plan_round(make_request(0))
    with start_daemon(state_dir=tmp_path / "state").create_client(credentials=ANONYMOUS) as anonymous:
        with pytest.raises(PermissionError, match=r"source .*admin\.token"):
            anonymous.report(replace(make_batch(2), epoch=2**60))
        with pytest.raises(PermissionError, match="device"):
            anonymous.report(replace(make_batch(2), source="other"))
        with pytest.raises(PermissionError, match="run"):
            anonymous.plan_round(make_request(1))
        with pytest.raises(PermissionError, match="stale_sources"):
            anonymous.plan_round(replace(make_request(0), run="other"), stale_sources=[])


def test_anonymous_rights_are_configurable(start_daemon):
    with start_daemon('anonymous_rights = ["admin"]').create_client(credentials=ANONYMOUS) as anonymous:
        assert anonymous.update_inventory(DEVICES) == len(DEVICES)
        with pytest.raises(PermissionError, match="'read'"):
            anonymous.status()


def test_token_file_and_command_line_have_admin_rights(shared_daemon, airtakt, tmp_path):
    credentials = Credentials(token=read_token(shared_daemon.state_dir / "admin.token"))
    with shared_daemon.create_client("temporary", credentials=credentials) as client:
        client.update_inventory(DEVICES)
    address = shared_daemon.address.replace("127.0.0.1", "localhost")
    other_environment = os.environ | {"HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    assert airtakt("forget", "temporary", "--to", address, env=other_environment).returncode == 0


def test_token_is_not_sent_to_a_server_that_takes_over_the_port(start_daemon):
    daemon, received_keys = start_daemon(), []
    address = Address.parse(daemon.address)

    def record_metadata(_, context):
        received_keys.extend(key for key, _ in context.invocation_metadata())
        return b""

    with Client(daemon.address) as client:
        client.update_inventory(DEVICES)
        assert not find_token(address._replace(host="127.0.0.2"))
        daemon.process.kill()
        daemon.process.wait()
        methods = {"UpdateInventory": grpc.unary_unary_rpc_method_handler(record_metadata)}
        handler = grpc.method_handlers_generic_handler("airtakt.v1.InventoryService", methods)
        server = grpc.server(ThreadPoolExecutor(1), [handler])
        server.add_insecure_port(daemon.address)
        server.start()
        client.update_inventory(DEVICES)
        server.stop(None).wait()
        assert received_keys
        assert "authorization" not in received_keys

        start_daemon(listen=daemon.address)
        assert client.update_inventory(DEVICES) == len(DEVICES)


def test_new_and_existing_files_are_private(start_daemon, tmp_path):
    config, state_directory = '[sites.default]\nrecording = { path = "state/a.arrows" }', tmp_path / "state"
    state_directory.mkdir(mode=0o755)
    for _ in range(2):
        with start_daemon(config, state_dir=state_directory) as daemon, daemon.create_client() as client:
            client.update_inventory(DEVICES)
            modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in state_directory.iterdir()}
        assert {"admin.token", "state.sqlite", "state.sqlite-wal", "a.arrows"} <= modes.keys()
        assert set(modes.values()) == {0o600}
        for name in ("admin.token", "state.sqlite"):
            (state_directory / name).chmod(0o644)


@pytest.mark.parametrize(
    "message",
    [
        UpdateInventoryRequest(put=[Device()] * 1_001),
        UpdateInventoryRequest(put=[Device(bindings=[Binding()] * 100)] * 500),
        UpdateInventoryRequest(remove=[""] * 30_000),
        PlanRoundRequest(bit_widths=[BitWidths(bits=[1] * 30_000)]),
        AllocatePowerRequest(sensors=[""] * 30_000),
        ReportTelemetryRequest(batch=Telemetry(names=[""] * 30_000)),
    ],
    ids=["devices", "bindings", "strings", "varints", "sensors", "names"],
)
def test_long_lists_are_rejected_before_parsing(message):
    message.site = "x" * 2**20
    check_request_size(message.SerializeToString(), message.DESCRIPTOR, Limits())
    with pytest.raises(LimitError, match="limits"):
        check_request_size(message.SerializeToString(), message.DESCRIPTOR, Limits(rows=1_000, devices=1_000))


def test_daemon_rejects_oversized_and_compressed_requests(client):
    update_inventory = client.channel.unary_unary("/airtakt.v1.InventoryService/UpdateInventory")
    with pytest.raises(grpc.RpcError, match="put has more elements"):
        update_inventory(b"\x12\x00" * 600_000, metadata=client.metadata)
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        update_inventory(b"\x12\x00" * 600_000, metadata=client.metadata, compression=grpc.Compression.Gzip)
