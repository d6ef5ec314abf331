import json
import subprocess
import sys
from contextlib import suppress

import pytest
from tests.support.captures import read_capture_file
from tests.support.mock_gnb import MockGnb
from typer.testing import CliRunner

from airtakt.cli.main import app
from airtakt.core.errors import InputError


@pytest.fixture
def write(tmp_path):
    def write_file(content, name="capture.txt"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def read_capture(write):
    return lambda content, file="capture.txt", **settings: read_capture_file(write(content, file), **settings)


@pytest.fixture
def airtakt():
    """Run a command in-process and return its parsed `--json` output, or its text with `as_json=False`."""

    def run_command(*arguments, as_json=True):
        result = CliRunner().invoke(
            app, [*map(str, arguments), *["--json"] * as_json], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if as_json else result.stdout

    return run_command


@pytest.fixture(scope="package")
def shared_daemon():
    from airtakt.daemon.process import DaemonProcess

    with DaemonProcess() as daemon:
        yield daemon
        assert "Traceback" not in daemon.read_log()


@pytest.fixture
def gnb():
    gnb = MockGnb()
    yield gnb
    gnb.stop()


@pytest.fixture
def spawn_python():
    """Start Python subprocesses with pipes, and kill them after the test."""
    processes = []

    def start_process(*arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def site(shared_daemon, airtakt, request):
    """A per-test site in the shared daemon."""

    class SiteFixture:
        name = request.node.name[:120]
        address = shared_daemon.address
        client = shared_daemon.create_client(name)

        def feed(self, *arguments):
            return airtakt("feed", *arguments, "--to", self.address, "--site", self.name)

        def get_status(self):
            return airtakt("status", "--to", self.address, "--site", self.name)["sites"][0]

        def get_metrics(self, **labels):
            """Return the samples of one scrape, keyed by metric name and direction."""
            return {
                (sample.name.removeprefix("airtakt_"), sample.labels.get("direction")): sample.value
                for sample in shared_daemon.scrape_samples()
                if (labels | {"site": self.name}).items() <= sample.labels.items()
            }

        def get_metric(self, metric_name, **labels):
            return shared_daemon.get_metric(f"airtakt_{metric_name}", site=self.name, **labels)

    with SiteFixture.client:
        yield SiteFixture()
        with suppress(InputError):  # Removing the site keeps later scrapes small.
            SiteFixture.client.remove_site()
