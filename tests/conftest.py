import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

# A shell's background job ignores SIGINT and its children inherit that, but tests send them SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The command line and Flower each set this on import if it is unset, and child processes inherit it.
os.environ["GRPC_VERBOSITY"] = "NONE"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("fuzz", max_examples=5_000, deadline=None, database=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(scope="session")
def reference_dir():
    """The directory of external data, which contains `reference/` and `captures/`."""
    directory = Path(os.environ.get("AIRTAKT_REFERENCE_DIR", Path(__file__).parents[2] / "shared"))
    if not (directory / "reference").is_dir():
        pytest.skip("no reference data: set AIRTAKT_REFERENCE_DIR")
    return directory


@pytest.fixture
def start_daemon(tmp_path):
    """Return a factory of daemons on loopback. `config` is TOML text; paths are relative to `tmp_path`."""
    from airtakt.daemon.process import DaemonProcess

    with ExitStack() as stack:

        def start_process(config="", **options):
            path = tmp_path / "daemon.toml"
            path.write_text(config)
            return stack.enter_context(DaemonProcess(path, **options))

        yield start_process


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture(scope="module")
def shared_daemon():
    """One daemon per module. Each test must use its own site."""
    from airtakt.daemon.process import DaemonProcess

    with DaemonProcess() as daemon:
        yield daemon
        assert "Traceback" not in daemon.read_log()


@pytest.fixture
def client(shared_daemon, request):
    with shared_daemon.create_client(request.node.name[:128]) as client:
        yield client


@pytest.fixture
def airtakt():
    def run_cli(*arguments, **options):
        command = [sys.executable, "-m", "airtakt", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)

    return run_cli
