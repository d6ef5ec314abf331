"""Describe `--json` keys and metrics by running every command on a small input.

Only documented interfaces are used, so this runs against any release.
"""

import json
import shlex
import subprocess
import sys
import time
from contextlib import chdir, closing, contextmanager
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from airtakt.cli.main import app

CONFIG = """
state_dir = "state"
[sites.default]
shadow_policy = "balanced"
recording = { path = "site.arrows" }
[sites.traces]
sources = [{ location = "trace.csv", name = "attached" }]
devices = [{ name = "trace", role = "urllc", requirement = { delay_bound_s = 0.02, survival_time_s = 0 } }]
"""
DEVICES = """
[[devices]]
name = "probe"
role = "sensor"
bindings = [{ label = "rnti:1:0x4601" }]
"""
TRACE = "sent_s,received_s\n0,0.001\n0.01,0.011\nbad,bad\n0.02,0.07\n0.03,0.031\n0.04,0.041\n"
SMALL_SCENARIO = "testbed --set training.model_bytes=1e5"
DATA_KEYED_OBJECTS = {"skipped_by_reason", "rounds_by_policy", "skipped"}


def iter_json_keys(value, path):
    """Yield the dotted path of each key, except in objects whose keys are data."""
    if isinstance(value, list):
        for item in value:
            yield from iter_json_keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in DATA_KEYED_OBJECTS:
                yield from iter_json_keys(item, f"{path}.{key}")


def describe_json(label, command_line):
    result = CliRunner().invoke(app, [*shlex.split(command_line), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return iter_json_keys(json.loads(result.stdout), f"{label}: ")


def describe_metrics(address):
    with closing(HTTPConnection(address, timeout=30)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    for family in text_string_to_metric_families(text):
        for sample in (sample for sample in family.samples if sample.name.startswith("airtakt_")):
            yield f"metric {sample.name} {family.type}"
            yield from (f"metric {sample.name} label {label}" for label in sample.labels)


@contextmanager
def run_daemon():
    """Yield the addresses that `serve --json` prints."""
    command = [sys.executable, "-m", "airtakt", "serve", "daemon.toml", "--json"]
    command += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.terminate()


def wait_for_metrics(address, timeout_s=60):
    """Return the metrics once the attached source is read and the background power table fit is done."""
    expected = {"airtakt_sensor_limit_out_of_reach", "airtakt_source_skipped_records_total"}
    deadline_s = time.monotonic() + timeout_s
    while True:
        lines = list(describe_metrics(address))
        if expected <= {line.split()[1] for line in lines} or time.monotonic() > deadline_s:
            return lines
        time.sleep(0.1)


def describe_daemon_outputs(directory):
    for name, text in {"daemon.toml": CONFIG, "devices.toml": DEVICES, "trace.csv": TRACE}.items():
        (directory / name).write_text(text)
    with chdir(directory):
        yield from describe_json("serve --check", "serve daemon.toml --check")
        yield from describe_json("inspect packets", "inspect trace.csv --delay-bound 20ms")
        yield from describe_json("inspect sensor", "inspect trace.csv --role sensor")
        with run_daemon() as addresses:
            yield from iter_json_keys(addresses, "serve: ")
            target = f"--to {addresses['listen']}"
            scenario = f"{SMALL_SCENARIO} --set sensors.count=20"
            yield from describe_json("feed scenario", f"feed {scenario} --rounds 6 {target}")
            yield from describe_json("feed capture", f"feed trace.csv --site traces {target}")
            yield from describe_json("devices --put", f"devices --put devices.toml {target}")
            yield from describe_json("devices", f"devices {target}")
            yield from wait_for_metrics(addresses["metrics_listen"])
            yield from describe_json("status", f"status {target}")
        (directory / "daemon.toml").write_text('state_dir = "replay-state"')
        with run_daemon() as addresses:
            yield from describe_json("feed recording", f"feed site.arrows --to {addresses['listen']}")
        yield from describe_json("inspect recording", "inspect site.arrows")
        yield from describe_json("calibrate", "calibrate site.arrows --out site.toml")


def describe_twin_outputs(directory):
    short_run = f"{SMALL_SCENARIO} --policy random --episodes 1 --rounds 2 --workers 1"
    command_lines = [
        f"evaluate {short_run}",
        f"learn {short_run} --idle-before 2",
        "sensors paper --rule max-power --packets 1000 --workers 1",
        "demo --rounds 1 --set training.model_bytes=1e5",
        "reproduce --only selection --episodes 2 --rounds 1 --workers 1 --set training.model_bytes=1e4",
        f"train {SMALL_SCENARIO} --rounds 1 --workers 1 --out policy.onnx",
    ]
    with chdir(directory):
        for command_line in command_lines:
            yield from describe_json(command_line.split()[0], command_line)
