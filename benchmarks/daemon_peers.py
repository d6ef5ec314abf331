"""Baseline servers for the daemon benchmark. Run as a script, this is the echo server."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import grpc
import psutil
import uvloop


class BaselineServer(NamedTuple):
    call: Callable[[], object]
    pids: list[int]


@contextmanager
def run_echo_server(payload: bytes) -> Iterator[BaselineServer]:
    [port] = _find_free_ports(1)
    with _run_server([sys.executable, __file__, str(port)], port, "/echo.Echo/Echo", payload) as baseline:
        yield baseline


@contextmanager
def run_mlserver(
    executable: Path, model: Path, learner_count: int, feature_count: int
) -> Iterator[BaselineServer]:
    """Run MLServer with default settings, except for its addresses and disabled request logging."""
    runtime = Path(__file__).with_name("mlserver_runtime.py")
    payload = subprocess.check_output(
        [executable.with_name("python"), runtime, str(learner_count), str(feature_count)]
    )
    ports = dict(zip(("grpc_port", "http_port", "metrics_port"), _find_free_ports(3), strict=True))
    settings = {"name": "policy", "implementation": "runtime.OnnxModel", "parameters": {"uri": str(model)}}
    with TemporaryDirectory() as directory:
        Path(directory, "runtime.py").write_text(runtime.read_text())
        Path(directory, "settings.json").write_text(json.dumps({"host": "127.0.0.1", "debug": False} | ports))
        Path(directory, "model-settings.json").write_text(json.dumps(settings))
        method = "/inference.GRPCInferenceService/ModelInfer"
        with _run_server(
            [executable, "start", "."], ports["grpc_port"], method, payload, directory
        ) as baseline:
            yield baseline


@contextmanager
def _run_server(
    command: list, port: int, method: str, payload: bytes, directory: str | None = None
) -> Iterator[BaselineServer]:
    discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen(
            command, cwd=directory, env=os.environ | {"OMP_NUM_THREADS": "1"}, **discard_output
        ) as server,
        grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        try:
            call = channel.unary_unary(method)
            for remaining_attempts in reversed(range(120)):
                try:
                    call(payload, timeout=60, wait_for_ready=True)
                    break
                except grpc.RpcError:  # The server listens before its model is loaded.
                    if not remaining_attempts or server.poll() is not None:
                        raise
                    time.sleep(0.5)
            workers = psutil.Process(server.pid).children(recursive=True)
            yield BaselineServer(
                lambda: call(payload, timeout=10), [server.pid, *(worker.pid for worker in workers)]
            )
        finally:
            server.terminate()


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


async def _serve_echo(port: str) -> None:
    async def handle_request(data: bytes, context: object) -> bytes:
        return data

    methods = {"Echo": grpc.unary_unary_rpc_method_handler(handle_request)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("echo.Echo", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve_echo(sys.argv[1]))
