"""The daemon, a SuperLink and SuperNodes as child processes. They use only 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

HOST = "127.0.0.1"
START_TIMEOUT_S = 120
OFFLINE_ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "NO_PROXY": HOST,
    "no_proxy": HOST,
}


class LocalFederation:
    def __init__(self, directory: Path) -> None:
        """`directory` receives the logs, the daemon's state and Flower's files (instead of ~/.flwr)."""
        self._directory = directory
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        self._env = (
            os.environ
            | OFFLINE_ENVIRONMENT
            | {"FLWR_HOME": str(directory), "PATH": path, "PYTHONUNBUFFERED": "1"}
        )
        self._port = _find_free_port()

    def start_daemon(self, config_path: Path) -> dict[str, str]:
        """Run `airtakt serve` on free ports. Return its addresses, `listen` and `metrics_listen`."""
        options = ["--listen", f"{HOST}:0", "--metrics-listen", f"{HOST}:0", "--json"]
        options += ["--state-dir", str(self._directory / "state")]
        self._start("daemon", sys.executable, "-m", "airtakt", "serve", str(config_path), *options)
        self.wait_for_log_line("daemon", '"metrics_listen"')
        lines = self.read_log("daemon").splitlines()
        return json.loads(next(line for line in lines if '"metrics_listen"' in line))

    def start_link(self) -> None:
        connection = f'[superlink.here]\naddress = "{HOST}:{self._port}"\ninsecure = true\n'
        (self._directory / "config.toml").write_text(f'[superlink]\ndefault = "here"\n\n{connection}')
        options = ["--host", HOST, "--port", str(self._port), "--disable-runtime-dependency-installation"]
        self._start("link", "flower-superlink", "--insecure", *options)
        self.wait_for_log_line("link", "Uvicorn running")

    def start_node(self, name: str, config: Mapping[str, str | float]) -> None:
        options = ["--superlink", f"{HOST}:{self._port}", "--host", HOST, "--port", str(_find_free_port())]
        self._start(name, "flower-supernode", "--insecure", *options, "--node-config", _format_config(config))

    def start_run(self, app: Path, config: Mapping[str, str | float]) -> subprocess.Popen[bytes]:
        """The ServerApp's log goes to standard error."""
        command = ["flwr", "run", str(app), "here", "--stream", "--run-config", _format_config(config)]
        run = subprocess.Popen(command, stdout=sys.stderr, env=self._env, start_new_session=True)
        self._processes["run"] = run
        return run

    def read_log(self, name: str) -> str:
        return (self._directory / f"{name}.log").read_text(errors="replace")

    def wait_for_log_line(self, name: str, text: str) -> None:
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while text not in self.read_log(name):
            if self._processes[name].poll() is not None or time.monotonic() > deadline_s:
                raise ChildProcessError(f"{name} did not start:\n{self.read_log(name)}")
            time.sleep(0.2)

    def kill(self, name: str) -> None:
        """Send SIGKILL to the process and all its children, as in a power failure."""
        process = self._processes.pop(name)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def _start(self, name: str, *command: str) -> None:
        with (self._directory / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                command, stdout=log, stderr=log, env=self._env, start_new_session=True
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._processes):
            self.kill(name)


def _find_free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def _format_config(config: Mapping[str, str | float]) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
