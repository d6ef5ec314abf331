"""The daemon through gRPC and /metrics, compared with its health check and MLServer. Linux only.

MLServer needs a separate environment: `pip install mlserver onnxruntime uvloop==0.21.0`. Pass that
environment's `mlserver` executable with --mlserver or $MLSERVER, or have it on the PATH.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from multiprocessing.synchronize import Event
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, build_opener

import daemon_peers
import numpy as np
from commands import run_airtakt
from daemon_load import SyntheticSite, make_outcome, read_cpu_time_s

from airtakt.cli.output import print_table
from airtakt.daemon.process import DaemonProcess
from airtakt.policy.catalog import MODELS, load_shipped_policy
from airtakt.v1.controller_pb2 import PlanRoundResponse
from airtakt.wire import convert
from airtakt.wire.client import Client

Row = tuple[str, str]

PLAN, HEALTH_CHECK, MLSERVER = "a whole plan, 70 devices", "health check", "MLServer, the model alone"


class CallTimer:
    """Records the wall time of calls and the CPU time that the given processes use during them."""

    def __init__(self, *pids: int) -> None:
        self._pids = pids
        self._cpu_s = 0.0
        self.times_s: list[float] = []

    def measure_call(self, call: Callable, *arguments: object):
        cpu_before_s, start_s = sum(map(read_cpu_time_s, self._pids)), time.perf_counter()
        result = call(*arguments)
        self.times_s.append(time.perf_counter() - start_s)
        self._cpu_s += sum(map(read_cpu_time_s, self._pids)) - cpu_before_s
        return result

    def compute_percentile_ms(self, percent: float) -> float:
        return 1e3 * np.percentile(self.times_s, percent)

    def __str__(self) -> str:
        p50_ms, p99_ms = map(self.compute_percentile_ms, (50, 99))
        cpu = f", server CPU {1e3 * self._cpu_s / len(self.times_s):.2f} ms" if self._pids else ""
        return f"p50 {p50_ms:.2f} ms, p99 {p99_ms:.2f} ms{cpu}"


def populate_site(client: Client, synthetic_site: SyntheticSite) -> None:
    client.update_inventory(synthetic_site.devices)
    client.report(
        next(synthetic_site.generate_batches(len(synthetic_site.names) * 4, len(synthetic_site.names) * 2))
    )


def run_round(client: Client, synthetic_site: SyntheticSite, timer: CallTimer) -> None:
    plan = timer.measure_call(client.plan_round, synthetic_site.make_request())
    assert not plan.fallback
    client.finish_round(make_outcome(plan))


def format_peak_memory(daemon: DaemonProcess) -> str:
    [peak_kib] = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())
    return f"peak {int(peak_kib) * 1024 / 1e6:.0f} MB"


def measure_status_command(daemon: DaemonProcess) -> str:
    usage = run_airtakt("status", "--to", daemon.address)
    return f"{usage.wall_s:.2f} s, peak {usage.peak_mb:.0f} MB"


def measure_shutdown(daemon: DaemonProcess, site_id: str) -> str:
    with daemon.create_client(site_id) as client, client.stream() as stream:
        stream.send(next(SyntheticSite().generate_batches(0, 1, "last")))
        stream.flush()
        start_s = time.perf_counter()
        daemon.process.terminate()
        assert daemon.process.wait() == 0
        return f"{time.perf_counter() - start_s:.2f} s"


def measure_startup() -> Iterator[Row]:
    times_s = []
    for _ in range(3):
        start_s = time.perf_counter()
        with DaemonProcess() as daemon:
            times_s.append(time.perf_counter() - start_s)
            resources = (
                f"server CPU {read_cpu_time_s(daemon.process.pid):.2f} s, {format_peak_memory(daemon)}"
            )
    yield "ready", f"{median(times_s):.2f} s, {resources}"


def compare_with_baselines(mlserver: Path | None) -> Iterator[Row]:
    """Interleave the servers. Requests are serialized beforehand, to exclude client time."""
    synthetic_site = SyntheticSite()
    with ExitStack() as stack:
        daemon = stack.enter_context(DaemonProcess())
        client = stack.enter_context(daemon.create_client())
        baselines = {
            "echo": daemon_peers.run_echo_server(
                convert.encode_request(synthetic_site.make_request()).SerializeToString()
            )
        }
        if mlserver:
            feature_count = sum(block.width for block in load_shipped_policy("sac").schema.blocks.values())
            baselines[MLSERVER] = daemon_peers.run_mlserver(mlserver, MODELS / "sac.onnx", 50, feature_count)
        baselines = {name: stack.enter_context(baseline) for name, baseline in baselines.items()}
        check_health = client.channel.unary_unary("/grpc.health.v1.Health/Check")
        baselines[HEALTH_CHECK] = daemon_peers.BaselineServer(
            partial(check_health, b"", 10), [daemon.process.pid]
        )
        timers = {name: CallTimer(*baseline.pids) for name, baseline in baselines.items()}
        raw_timer, typed_timer = CallTimer(daemon.process.pid), CallTimer(daemon.process.pid)
        plan_round = partial(
            client.channel.unary_unary("/airtakt.v1.ControllerService/PlanRound"), metadata=client.metadata
        )
        for _ in range(20):
            populate_site(client, synthetic_site)
            for name, baseline in baselines.items():
                for _ in range(50):
                    timers[name].measure_call(baseline.call)
            for _ in range(50):
                response = raw_timer.measure_call(
                    plan_round, convert.encode_request(synthetic_site.make_request()).SerializeToString(), 10
                )
                client.finish_round(
                    make_outcome(convert.decode_plan(PlanRoundResponse.FromString(response).plan))
                )
            for _ in range(25):
                run_round(client, synthetic_site, typed_timer)
    timers |= {PLAN: raw_timer, "the same through the typed client": typed_timer}
    yield from ((name, str(timer)) for name, timer in timers.items())
    for name in filter(timers.__contains__, (MLSERVER, HEALTH_CHECK, "echo")):
        ratio = raw_timer.compute_percentile_ms(50) / timers[name].compute_percentile_ms(50)
        yield f"RATIO plan / {name}", f"{ratio:.2f} (p50)"
    if not mlserver:
        yield "MLServer", "not found: see --help"


def measure_ingest() -> Iterator[Row]:
    for packets, radio in ((1_000, 0), (0, 1_000), (860, 140)):
        synthetic_site = SyntheticSite()
        batches = list(islice(synthetic_site.generate_batches(packets, radio), 2_000))
        with DaemonProcess() as daemon, daemon.create_client() as client:
            client.update_inventory(synthetic_site.devices)
            cpu_before_s, start_s = read_cpu_time_s(daemon.process.pid), time.perf_counter()
            with client.stream() as stream:
                for batch in batches:
                    stream.send(batch)
            wall_s, server_cpu_s = (
                time.perf_counter() - start_s,
                read_cpu_time_s(daemon.process.pid) - cpu_before_s,
            )
        assert stream.totals.late_packets == stream.totals.unassigned_rows == stream.totals.duplicates == 0
        yield (
            f"ingest, batches of {packets} packets and {radio} radio rows",
            f"{2 / wall_s:.2f} million rows/s, {2 / server_cpu_s:.2f} million per server CPU second",
        )


def stream_at_fixed_rate(address: str, started: Event, stop: Event) -> None:
    with Client(address) as client, client.stream() as stream:
        start_s = time.perf_counter()
        for batch_index, batch in enumerate(SyntheticSite().generate_batches(860, 140)):
            if stop.wait(max(start_s + batch_index / 100 - time.perf_counter(), 0)):
                return
            stream.send(batch)
            started.set()


def scrape_continuously(metrics_url: str, started: Event, stop: Event) -> None:
    opener, buffer = build_opener(ProxyHandler({})), bytearray(2**16)
    while not stop.is_set():
        with opener.open(metrics_url) as response:
            while response.readinto(buffer):
                pass
        started.set()


@contextmanager
def run_load_process(generate_load: Callable[[str, Event, Event], None], address: str) -> Iterator[None]:
    """Run `generate_load` in another process, so that it does not compete for the timed client's GIL."""
    context = multiprocessing.get_context("spawn")
    started, stop = context.Event(), context.Event()
    process = context.Process(target=generate_load, args=(address, started, stop), daemon=True)
    process.start()
    try:
        assert started.wait(60)
        yield
    finally:
        stop.set()
        process.join()


def run_poisson_rounds(
    client: Client, synthetic_site: SyntheticSite, timer: CallTimer, duration_s: float
) -> None:
    """Run rounds at random times, so that they are not synchronized with other load."""
    rng, deadline_s = np.random.default_rng(len(timer.times_s)), time.perf_counter() + duration_s
    while time.perf_counter() < deadline_s:
        time.sleep(rng.exponential(0.003))
        run_round(client, synthetic_site, timer)


def measure_plans_under_load() -> Iterator[Row]:
    synthetic_site, timer = SyntheticSite(), CallTimer()
    with DaemonProcess() as daemon, daemon.create_client() as client, ThreadPoolExecutor(1) as scraper:
        populate_site(client, synthetic_site)
        with run_load_process(stream_at_fixed_rate, daemon.address):
            for _ in range(12):
                scraper.submit(daemon.scrape)
                run_poisson_rounds(client, synthetic_site, timer, 1)
        yield "a plan, under 100,000 rows and a scrape per second", f"{timer}, {format_peak_memory(daemon)}"
        memory_map = Path(f"/proc/{daemon.process.pid}/maps").read_text()
        yield "torch or Numba loaded", "yes" if re.search("libtorch|numba|llvmlite", memory_map) else "no"


def measure_scrape_delay(daemon: DaemonProcess, synthetic_site: SyntheticSite, label: str) -> Iterator[Row]:
    """Compare plans on an otherwise idle daemon with plans during uninterrupted scrapes."""
    idle_timer, scraped_timer = CallTimer(), CallTimer()
    time.sleep(8)  # Until the checkpoints of the new sites are written.
    with daemon.create_client("hall-0") as client:
        populate_site(client, synthetic_site)
        run_poisson_rounds(client, synthetic_site, idle_timer, 1.5)
        with run_load_process(scrape_continuously, daemon.metrics_url):
            populate_site(client, synthetic_site)
            run_poisson_rounds(client, synthetic_site, scraped_timer, 1.5)
    for name, timer in (("without scrapes", idle_timer), ("during scrapes", scraped_timer)):
        max_ms = timer.compute_percentile_ms(100)
        yield f"a plan {name}, {label}", f"{timer}, max {max_ms:.2f} ms of {len(timer.times_s)}"
    p50_ms, p99_ms, max_ms = (
        scraped_timer.compute_percentile_ms(percent) - idle_timer.compute_percentile_ms(50)
        for percent in (50, 99, 100)
    )
    yield (
        "DELAY during scrapes, over the p50 without",
        f"p50 {p50_ms:.2f} ms, p99 {p99_ms:.2f} ms, max {max_ms:.2f} ms",
    )


def measure_large_sites(*shapes: tuple[int, int, int]) -> Iterator[Row]:
    for urllc, learners, sites in shapes:
        synthetic_site = SyntheticSite(urllc, learners, urllc // 5, learners * 3 // 100 + 14)
        with DaemonProcess() as daemon:
            plan_timer, scrape_timer = CallTimer(daemon.process.pid), CallTimer(daemon.process.pid)
            for site_id in range(sites):
                with daemon.create_client(f"hall-{site_id}") as client:
                    populate_site(client, synthetic_site)
                    for _ in range(100 // sites + 1):
                        run_round(client, synthetic_site, plan_timer)
            label = f"{sites} x {len(synthetic_site.names):,} devices"
            for _ in range(10):
                exposition = scrape_timer.measure_call(daemon.scrape)
            if sites > 1:
                yield from measure_scrape_delay(daemon, synthetic_site, label)
            yield f"a plan, {label}", f"{plan_timer}, {format_peak_memory(daemon)}"
            yield f"a scrape, {label}", f"{scrape_timer}, {exposition.count(chr(10)):,} lines"
            yield f"airtakt status, {label}", measure_status_command(daemon)
            yield f"SIGTERM with a stream open, {label}", measure_shutdown(daemon, "hall-0")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_executable = os.environ.get("MLSERVER") or shutil.which("mlserver")
    parser.add_argument("--mlserver", type=Path, default=default_executable, help="the `mlserver` executable")
    parser.add_argument("--only", choices=["start", "peers", "ingest", "load", "large", "sites"])
    arguments = parser.parse_args()
    benchmarks = {
        "start": measure_startup(),
        "peers": compare_with_baselines(arguments.mlserver),
        "ingest": measure_ingest(),
        "load": measure_plans_under_load(),
        "large": measure_large_sites((200, 800, 1), (2_000, 8_000, 1)),
        "sites": measure_large_sites((20, 50, 100)),
    }
    rows = [
        row for name, benchmark in benchmarks.items() if arguments.only in (None, name) for row in benchmark
    ]
    print_table("The daemon", ("benchmark", "result"), rows)


if __name__ == "__main__":
    main()
