"""TLS, tokens and a real Prometheus, set up with the manual's own commands and files."""

import os
import re
import subprocess

import pytest
import yaml
from tests.support.deployment import AIRTAKT, DEPLOY, find_executable
from tests.support.hall import DEVICES, DOWNTIME_S, PEAK_AGE_S, run_rounds
from tests.support.prometheus import start_prometheus

from airtakt.daemon.process import DaemonProcess
from airtakt.wire.connection import Credentials, read_token

OPERATIONS, DEPLOYING = ((DEPLOY.parent / f"docs/{page}.md").read_text() for page in ("operations", "deploy"))


def find_code_block(page, substring):
    [found] = [text for text in re.findall(r"```\w+\n(.*?)```", page, re.DOTALL) if substring in text]
    return found


def run_shell(script, directory):
    path = os.pathsep.join([str(AIRTAKT.parent), os.environ["PATH"]])
    return subprocess.check_output(["sh", "-ec", script], cwd=directory, env={"PATH": path}, text=True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    find_executable("openssl")
    directory = tmp_path_factory.mktemp("secured")
    run_shell(find_code_block(OPERATIONS, "openssl req"), directory)
    (directory / "airtakt.toml").write_text(find_code_block(OPERATIONS, "clients = ["))
    return directory


@pytest.fixture(scope="module")
def secured_daemon(directory):
    token = read_token(directory / "operator.token")
    credentials = Credentials(ca=(directory / "ca.pem").read_bytes(), token=token)
    with DaemonProcess(directory / "airtakt.toml") as daemon:
        with daemon.create_client("hall", credentials=credentials) as client:
            client.update_inventory(DEVICES)
            run_rounds(client, range(3))
        yield daemon


def test_secret_files_are_private(directory):
    assert {
        path.stat().st_mode & 0o077 for path in [*directory.glob("*.key"), *directory.glob("*.token")]
    } == {0}


def test_operator_can_get_status(secured_daemon, directory):
    script = find_code_block(OPERATIONS, "export AIRTAKT_TO").replace(
        "daemon.example:50551", secured_daemon.address
    )
    assert "Site hall" in run_shell(script, directory)


def test_prometheus_reports_availability_delay_and_age(secured_daemon, directory):
    [job] = yaml.safe_load(find_code_block(DEPLOYING, "scrape_configs"))["scrape_configs"]
    with start_prometheus(secured_daemon, job, directory) as prometheus:
        prometheus.wait_for("airtakt_training_delay_seconds_count == 3")
        delay_s, age_s = (
            prometheus.query_scalar(f"airtakt_{name}_seconds_sum / airtakt_{name}_seconds_count")
            for name in ("training_delay", "sensor_peak_age")
        )
        availability = prometheus.query_scalar("airtakt_urllc_availability_ratio")
    assert (availability, delay_s, age_s) == pytest.approx((1 - 3 * DOWNTIME_S / 2.995, 1.5, PEAK_AGE_S))
