import json
import socket
from importlib.metadata import version

import pytest
from tests.support.hall import DEVICES, DOWNTIME_S, get_site_status, make_batch, run_rounds

from airtakt.policy.catalog import MODELS


@pytest.fixture
def run_command(airtakt, client, shared_daemon):
    def run_command(*arguments):
        result = airtakt(*arguments, "--to", shared_daemon.address, "--site", client.site)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run_command


def test_status_reports_site_as_json_and_text(client, run_command):
    client.update_inventory(DEVICES)
    run_rounds(client, range(2))

    [site] = json.loads(run_command("status", "--json"))["sites"]
    assert (site["rounds"], site["shadow_policy"], site["device_counts"]["learner"]) == (2, None, 8)
    assert site["flows"][0]["downtime_s"] == pytest.approx(2 * DOWNTIME_S)
    assert {"name": "cqi", "coverage": "missing"} in site["inputs"]
    text = run_command("status")
    assert all(word in text for word in ("sac", "gnb", "cam-7", "21.0 dB", "0.964912", "derived"))


def test_devices_are_put_bound_and_removed(client, run_command, tmp_path):
    file = tmp_path / "devices.toml"
    file.write_text('devices = [{ name = "a", role = "learner" }, { name = "[b]", role = "sensor" }]')
    run_command("devices", "--put", file)
    run_command("devices", "--bind", "a=rnti:1:0x0001", "--bind", "a=flower:7", "--bind", "c=rnti:1:0x0002")
    assert "[b]" in run_command("devices")
    run_command("devices", "--bind", "a=rnti:1:0x0002", "--move", "--remove", "[b]")

    bindings = {device.name: [binding.label for binding in device.bindings] for device in client.devices()}
    assert bindings == {"a": ["flower:7", "rnti:1:0x0002"], "c": []}


def test_misspelled_device_name_is_reported(client, run_command, airtakt, shared_daemon):
    client.update_inventory(DEVICES)
    assert run_command("devices", "--bind", "cma-7=rnti:1:0x0fff").endswith("added as learners: cma-7\n")
    connection_options = ["--to", shared_daemon.address, "--site", client.site]
    result = airtakt("devices", "--remove", "cma-7", "--remove", "nobody", *connection_options)
    assert (result.returncode, "no device 'nobody'" in result.stderr) == (2, True)
    assert len(client.devices()) == len(DEVICES) + 1


def test_version_and_missing_file_message(airtakt, tmp_path):
    assert airtakt("--version").stdout == f"airtakt {version('airtakt')}\n"
    result = airtakt("inspect", "trace.csv", cwd=tmp_path)
    assert result.stderr.endswith("airtakt: trace.csv: No such file or directory\n")


def test_help_does_not_escape_default_brackets(airtakt):
    assert " [default: 50" in " ".join(airtakt("evaluate", "--help").stdout.split())


def test_policy_override_and_rollback(run_command):
    assert run_command("policy", MODELS / "sac.onnx").endswith("in service is sac.onnx\n")
    assert run_command("policy", "--roll-back").endswith("in service is sac\n")


def test_python_policy_override_is_rejected(airtakt, shared_daemon):
    assert "in its config" in airtakt("policy", "mine.py", "--to", shared_daemon.address).stderr


def test_forget_ends_source_and_deletes_site(client, airtakt, shared_daemon):
    forget_arguments = ["forget", client.site, "--to", shared_daemon.address]
    client.report(make_batch(0))
    assert airtakt(*forget_arguments, "--source", "gnb").returncode == 0
    assert get_site_status(client).sources[0].state == "ended"
    assert airtakt(*forget_arguments).returncode == 0
    assert client.site not in shared_daemon.scrape()


def test_config_check_creates_no_state(airtakt, tmp_path):
    config = tmp_path / "daemon.toml"
    config.write_text('state_dir = "state"')
    assert airtakt("serve", config, "--check").returncode == 0
    result = airtakt("serve", config, "--check", "--json")
    assert json.loads(result.stdout) == {"config": str(config), "sound": True}
    assert not (tmp_path / "state").exists()

    missing_result = airtakt("serve", tmp_path / "other.toml", "--check")
    assert (missing_result.returncode, "other.toml" in missing_result.stderr) == (2, True)


def test_status_reports_unreachable_daemon(airtakt):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        result = airtakt("status", "--to", f"127.0.0.1:{closed_socket.getsockname()[1]}")
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert "check that `airtakt serve` runs at that address" in line
