"""A real Prometheus on loopback, with the shipped rules."""

import json
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from urllib.parse import urlencode

import pytest
import yaml
from tests.support.deployment import RULE_FILES, find_executable

GRAFANA_VARIABLES = {"$site": "default", "$device": ".+", "$__rate_interval": "1m"}


class Prometheus:
    def __init__(self, address):
        self.address = address

    def query(self, expression):
        for name, value in GRAFANA_VARIABLES.items():
            expression = expression.replace(name, value)
        with closing(HTTPConnection(self.address, timeout=30)) as connection:
            connection.request("GET", f"/api/v1/query?{urlencode({'query': expression})}")
            response = connection.getresponse()
            if response.status == 503:
                raise ConnectionError("not ready")
            body = json.load(response)
        assert body["status"] == "success", body
        return [(series["metric"], float(series["value"][1])) for series in body["data"]["result"]]

    def query_scalar(self, expression):
        [(_, value)] = self.query(expression)
        return value

    def wait_for(self, expression, on_poll=lambda: None):
        deadline_s = time.monotonic() + 180
        while time.monotonic() < deadline_s:
            with suppress(ConnectionError):
                if self.query(expression):
                    return
            on_poll()
            time.sleep(0.3)
        pytest.fail(f"timed out waiting for a result of {expression}")


@contextmanager
def start_prometheus(daemon, job, directory):
    """Run Prometheus with `job` scraping `daemon` every second. Paths are relative to `directory`."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": list(map(str, RULE_FILES)),
        "scrape_configs": [job | {"static_configs": [{"targets": [daemon.metrics_address]}]}],
    }
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        address = f"127.0.0.1:{probe_socket.getsockname()[1]}"
    command = [
        find_executable("prometheus"),
        f"--config.file={directory / 'prometheus.yml'}",
        f"--storage.tsdb.path={directory / 'data'}",
        f"--web.listen-address={address}",
        "--log.level=error",
    ]
    with subprocess.Popen(command) as process:
        try:
            yield Prometheus(address)
        finally:
            process.kill()
