"""Interoperability with independent gRPC clients."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from tests.support.hall import DEVICES, make_request

NODE_CLIENT = Path(__file__).parent / "node"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_gets_a_plan_through_reflection(client, shared_daemon):
    def run_grpcurl(*arguments, body=None):
        options = ["-d", json.dumps(body)] if body else []
        return subprocess.check_output(
            ["grpcurl", "-plaintext", *options, shared_daemon.address, *arguments], text=True
        )

    client.update_inventory(DEVICES)
    body = {"site": client.site, "run": "job", "round": 0, "min_updates": 3}
    response = json.loads(run_grpcurl("airtakt.v1.ControllerService/PlanRound", body=body))

    assert tuple(response["plan"]["devices"]) == client.plan_round(make_request(0)).devices
    assert "airtakt.v1.TelemetryService" in run_grpcurl("list")
    assert "rpc GetStatus" in run_grpcurl("describe")
    assert "SERVING" in run_grpcurl("grpc.health.v1.Health/Check")


@pytest.mark.skipif(
    not (shutil.which("node") and (NODE_CLIENT / "node_modules").is_dir()),
    reason="needs Node, and `npm install` in tests/daemon/node",
)
def test_a_node_client_gets_a_plan(client, shared_daemon):
    script = NODE_CLIENT / "plan.js"
    env = os.environ | {"AIRTAKT_TOKEN": (shared_daemon.state_dir / "admin.token").read_text().strip()}
    plan = json.loads(
        subprocess.check_output(["node", script, shared_daemon.address, client.site], timeout=60, env=env)
    )

    assert (plan["policy"], plan["protection"]) == ("sac", "PROTECTION_OFF")
    assert len(set(plan["devices"]) & {"far", "near", "nearest"}) >= 2
    assert shared_daemon.get_metric("airtakt_radio_sinr_db", site=client.site, device="far") == -4
