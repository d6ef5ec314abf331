"""Static checks of the Compose file, the image's build context and the systemd unit."""

import json
import os
import re
import tomllib
from pathlib import Path

import pytest
import yaml
from tests.support.deployment import AIRTAKT, DEPLOY, get_output, run_command

from airtakt.daemon.config import load_config

COMPOSE = ("docker-compose", "--file", DEPLOY / "compose.yaml", "--env-file", os.devnull, "config")


@pytest.fixture(scope="module")
def stack():
    if get_output("docker-compose", "version", "--short").startswith("1."):
        pytest.skip("docker-compose is older than version 2")
    return json.loads(get_output(*COMPOSE, "--format", "json", env={"GRAFANA_PASSWORD": "chosen"}))


@pytest.mark.usefixtures("stack")
def test_stack_has_no_default_password():
    result = run_command(*COMPOSE, env={})
    assert result.returncode != 0
    assert "GRAFANA_PASSWORD" in result.stderr


def test_only_grafana_is_published_and_only_on_loopback(stack):
    services = stack["services"]
    published = [(name, port["host_ip"]) for name in services for port in services[name].get("ports", [])]
    assert published == [("grafana", "127.0.0.1")]
    routed = {name for name, network in stack["networks"].items() if not network.get("internal")}
    assert [name for name in services if routed & set(services[name].get("networks", ()))] == ["grafana"]


def test_bind_mounts_exist_and_are_read_only(stack):
    mounts = [mount for service in stack["services"].values() for mount in service["volumes"]]
    bind_mounts = [mount for mount in mounts if mount["type"] == "bind"]
    assert bind_mounts
    assert all(mount["read_only"] and Path(mount["source"]).exists() for mount in bind_mounts)


def test_twin_and_prometheus_use_the_daemon_ports(monkeypatch):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    for name, value in services["daemon"]["environment"].items():
        monkeypatch.setenv(name, value)
    config = load_config(None)
    assert config.grpc.listen in services["twin"]["command"]
    assert services["twin"]["network_mode"] == "service:daemon"
    [job] = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"daemon:{config.metrics.address.port}"]}]


def test_build_context_matches_package_sources():
    patterns = re.findall(r"^[^#\n]+", (DEPLOY.parent / ".dockerignore").read_text(), re.MULTILINE)
    project = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    expected = {
        "pyproject.toml",
        "LICENSE",
        project["project"]["readme"],
        *(Path(p).parts[0] for p in packages),
    }
    assert patterns[0] == "*"
    assert {pattern[1:] for pattern in patterns if pattern.startswith("!")} == expected


@pytest.fixture
def unit(tmp_path):
    path = tmp_path / "airtakt.service"
    path.write_text(
        (DEPLOY / "systemd" / path.name).read_text().replace("/opt/airtakt/bin/airtakt", str(AIRTAKT))
    )
    return path


def test_systemd_unit_is_valid(unit):
    assert get_output("systemd-analyze", "verify", "--recursive-errors=no", unit) == ""


def test_systemd_unit_restarts_without_limit_after_a_bind_failure():
    lines = (DEPLOY / "systemd/airtakt.service").read_text().splitlines()
    assert {"Restart=always", "StartLimitIntervalSec=0"} <= set(lines)
    assert not any(line.startswith("RestartPreventExitStatus") for line in lines)


def test_systemd_unit_is_hardened(unit):
    report = get_output("systemd-analyze", "security", "--offline=true", unit)
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", report)[1]) <= 1.5  # Scale: 0 to 10.


def test_systemd_config_is_valid_and_uses_loopback():
    path = DEPLOY / "systemd/airtakt.toml"
    assert "is valid" in get_output(AIRTAKT, "serve", path, "--check")
    config = load_config(path)
    assert config.grpc.address.is_loopback
    assert config.metrics.address.is_loopback
