import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from onnx import helper, parser
from tests.support.hall import DEVICES, get_site_status, make_batch, make_outcome, make_request, run_rounds

from airtakt.core.errors import InputError
from airtakt.core.features.set_state import SET_SCHEMA
from airtakt.policy.catalog import MODELS
from airtakt.policy.onnx import FORMAT_VERSION, METADATA_KEY
from airtakt.v1.admin_pb2 import RollBackPolicyRequest
from airtakt.v1.admin_pb2_grpc import AdminServiceStub

BUNDLED_MODEL = (MODELS / "sac.onnx").read_bytes()


def build_model_failing_for_eight_learners():
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        policy (int64[n] cell) => (float[n] mean, float[n] log_std) {
            count = Size(cell)
            real_count = Cast<to = 1>(count)
            eight = Constant<value_float = 8.0>()
            gap = Sub(real_count, eight)
            log_std = Cast<to = 1>(cell)
            mean = Div(log_std, gap)
        }""")
    metadata = {"format": FORMAT_VERSION, "schema": SET_SCHEMA.name, "fingerprint": SET_SCHEMA.fingerprint}
    helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    return model.SerializeToString()


@pytest.fixture(autouse=True)
def _populate_site(client):
    client.update_inventory(DEVICES)
    client.report(make_batch(0))


def test_overrides_roll_back_in_reverse_order(client):
    client.set_policy("tuned", BUNDLED_MODEL)
    client.set_policy("balanced")
    client.set_policy("balanced")

    for number, name in enumerate(["balanced", "tuned"]):
        assert client.plan_round(make_request(number)).policy == name
        client.roll_back_policy()
    assert client.plan_round(make_request(2)).policy == "sac"
    with pytest.raises(InputError, match="no swap to roll back"):
        client.roll_back_policy()


def test_rollback_is_idempotent_across_a_crash(start_daemon, tmp_path):
    for overrides in (["random", "balanced"], []):
        with start_daemon(state_dir=tmp_path) as daemon, daemon.create_client() as client:
            for name in overrides:
                client.set_policy(name)
            roll_back = AdminServiceStub(client.channel).RollBackPolicy
            assert client.call(roll_back, RollBackPolicyRequest(request_id="once")).policy == "random"
            daemon.process.kill()


def test_policy_replacement_drops_no_call(client, shared_daemon):
    done, policies = Event(), set()

    def plan_until_done():
        with shared_daemon.create_client(client.site, retry_for_s=0) as planner:
            for number in range(10**9):
                plan = planner.plan_round(make_request(number), stale_sources=[])
                planner.finish_round(make_outcome(plan))
                assert not plan.fallback
                policies.add(plan.policy)
                if done.is_set():
                    return

    with ThreadPoolExecutor(1) as pool:
        planning = pool.submit(plan_until_done)
        for number in range(10):
            client.set_policy(f"version-{number}", BUNDLED_MODEL)
        done.set()
        planning.result()
    assert len(policies - {"balanced"}) > 1


@pytest.mark.parametrize("model", [BUNDLED_MODEL[:1000], b"text"], ids=["truncated", "not-onnx"])
def test_corrupt_model_is_rejected_and_previous_policy_stays_active(client, model):
    with pytest.raises(InputError, match="not a usable ONNX model"):
        client.set_policy("broken", model)
    assert client.plan_round(make_request(0)).policy == "sac"


def test_corrupt_model_in_config_fails_startup(start_daemon, tmp_path):
    (tmp_path / "broken.onnx").write_bytes(BUNDLED_MODEL[:1000])
    with pytest.raises(ChildProcessError, match=r"code 2: .*site 'hall': broken.onnx is not a usable"):
        start_daemon('[sites.hall]\npolicy = "broken.onnx"')


def test_set_policy_does_not_open_file_paths(client, tmp_path):
    script = tmp_path / "mine.py"
    script.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="send the model itself"):
        client.set_policy(str(script))
    assert not (tmp_path / "ran").exists()


def test_model_failure_uses_fallback_and_is_reported(client, shared_daemon):
    client.set_policy("flawed", build_model_failing_for_eight_learners())
    plan = client.plan_round(make_request(0))

    assert (plan.policy, plan.fallback, len(plan.devices)) == ("balanced", "model_failed", 3)
    assert shared_daemon.get_metric("airtakt_fallbacks_total", site=client.site, cause="model_failed") == 1


def test_shadow_policy_is_logged_and_exported_but_not_served(client, shared_daemon):
    client.set_policy("balanced")
    client.set_policy("random:8", shadow=True)
    plan = client.plan_round(make_request(0))

    assert (plan.policy, len(plan.devices)) == ("balanced", 3)
    assert shared_daemon.get_metric("airtakt_shadow_overlap_ratio", site=client.site) == 3 / 8
    assert len(json.loads(shared_daemon.read_log().splitlines()[-1])["shadow"]) == 8
    assert client.roll_back_policy(shadow=True) == ""
    assert not get_site_status(client).HasField("shadow_policy")


def test_override_persists_until_the_configured_policy_changes(start_daemon, tmp_path):
    daemon = start_daemon(state_dir=tmp_path)
    with daemon.create_client() as client:
        client.set_policy("tuned", BUNDLED_MODEL)
    daemon.process.kill()
    daemon.process.wait()

    for config, name in (("", "tuned"), ('[sites.default]\npolicy = "balanced"', "balanced"), ("", "sac")):
        with start_daemon(config, state_dir=tmp_path) as daemon, daemon.create_client() as client:
            assert get_site_status(client).policy.name == name


def test_rules_are_loaded_from_config(start_daemon):
    daemon = start_daemon("""
        sites.unguarded.rules = { guard = false, floor_share = 0 }
        sites.exploring.rules = { guard = false, floor_share = 0, explore = true }
        sites.short_pause.rules = { max_pause_s = 0.5 }
    """)
    plans = {}
    for site in ("unguarded", "exploring", "short_pause"):
        with daemon.create_client(site) as client:
            client.update_inventory(DEVICES)
            plans[site] = run_rounds(client, range(20))

    assert {(plan.protection, plan.added_by_floor) for plan in plans["unguarded"]} == {("off", ())}
    assert [plan.devices for plan in plans["exploring"]] != [plan.devices for plan in plans["unguarded"]]
    assert [daemon.get_metric("airtakt_exploring", site=site) for site in ("unguarded", "exploring")] == [
        0,
        1,
    ]
    assert (plans["short_pause"][2].start_after_s, plans["short_pause"][2].protection) == (0.5, "unprotected")
