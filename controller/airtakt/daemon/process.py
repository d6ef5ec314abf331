"""Runs a daemon as a child process on ephemeral loopback ports, for the demo, benchmarks and tests."""

import json
import subprocess
import sys
from collections.abc import Mapping
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from airtakt.wire.address import DEFAULT_SITE
from airtakt.wire.client import Client

EPHEMERAL_ADDRESS = "127.0.0.1:0"
STOP_TIMEOUT_S = 10


class DaemonProcess:
    """Starts `airtakt serve` and waits until it is ready. Without a `state_dir`, the state is temporary."""

    def __init__(
        self,
        config: Path | None = None,
        *,
        state_dir: Path | None = None,
        listen: str = EPHEMERAL_ADDRESS,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._temporary_directory = TemporaryDirectory(prefix="airtakt-")
        self._log_path = Path(self._temporary_directory.name, "daemon.log")
        self.state_dir = state_dir or Path(self._temporary_directory.name, "state")
        command = [sys.executable, "-m", "airtakt", "serve", *([str(config)] if config else []), "--json"]
        command += [
            "--listen",
            listen,
            "--metrics-listen",
            EPHEMERAL_ADDRESS,
            "--state-dir",
            str(self.state_dir),
        ]
        with self._log_path.open("wb") as log_file:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log_file, env=env)
        assert self.process.stdout
        with self.process.stdout:
            ready_line = self.process.stdout.readline()
        if not ready_line:
            message = f"the daemon exited with code {self.process.wait()}: {self.read_log().strip()}"
            self.stop()
            raise ChildProcessError(message)
        addresses = json.loads(ready_line)
        self.address: str = addresses["listen"]
        self.metrics_address: str = addresses["metrics_listen"]
        self.metrics_url = f"http://{self.metrics_address}/metrics"

    def create_client(self, site: str = DEFAULT_SITE, **options: Any) -> Client:
        """Return a client for `site`. `options` are passed to `Client`."""
        return Client(self.address, site, **options)

    def scrape(self) -> str:
        """Return the body of `GET /metrics`."""
        connection = HTTPConnection(self.metrics_address, timeout=30)
        try:
            connection.request("GET", "/metrics")
            return connection.getresponse().read().decode()
        finally:
            connection.close()

    def scrape_samples(self) -> list[Sample]:
        """Scrape the daemon and return all samples."""
        return [
            sample for family in text_string_to_metric_families(self.scrape()) for sample in family.samples
        ]

    def get_metric(self, name: str, /, **labels: str) -> float | None:
        """Return the value of the first sample with this `name` and at least these `labels`, or None."""
        matches = (
            sample
            for sample in self.scrape_samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        )
        return next((sample.value for sample in matches), None)

    def read_log(self) -> str:
        """Return the daemon's standard error output so far."""
        return self._log_path.read_text()

    def stop(self) -> None:
        """Terminate the daemon and delete its temporary files.

        After `STOP_TIMEOUT_S`, kills it and raises `subprocess.TimeoutExpired`.
        """
        self.process.terminate()
        try:
            self.process.wait(STOP_TIMEOUT_S)
        finally:
            self.process.kill()
            self._temporary_directory.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
