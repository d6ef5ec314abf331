"""The daemon's CPU share and plan latency with 1,000 UEs on a mock OCUDU gNB, with and without a core."""

import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from daemon_load import make_outcome, read_cpu_time_s

from airtakt.core.inventory import Binding, Device, Role
from airtakt.core.rounds import RoundRequest
from airtakt.core.telemetry import format_rnti_label
from airtakt.daemon.process import DaemonProcess

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.mock_network import MockNetwork, format_imsi
from tests.support.mock_servers import MockSiteServers

UE_COUNT = 1_000
DURATION_S = 10
RECONNECTS_PER_S = 10
PLAN_PERIOD_S = 0.02
# Brings each item to the size and object count of the examples in Open5GS's source.
PADDING = {
    "ue-info": {f"field_{index}": {"sst": 1, "sd": "ffffff", "text": "x" * 30} for index in range(12)},
    "pdu-info": {f"field_{index}": {"teid": 76, "addr": "[192.0.2.5]:2152"} for index in range(4)},
}


def measure_daemon(directory: Path, *, has_core: bool, reconnect_count: int) -> str:
    """Return the CPU share without plans, the number of devices with a link, and the latency of plans."""
    network, rng = MockNetwork("ocudu"), random.Random(0)
    for ue in range(UE_COUNT):
        network.attach_ue(ue)
    with MockSiteServers(network, directory, period_s=1, padding=PADDING) as servers:
        config, config_path = servers.render_site_config(), directory / "site.toml"
        config_path.write_text(config if has_core else config.partition("[sites.default.core]")[0])
        labels = {
            ue: f"imsi:{format_imsi(ue)}" if has_core else format_rnti_label(1, connection.rnti)
            for ue, connection in network.contexts.items()
        }

        def reconnect_ues() -> None:
            with servers.lock:
                for ue in rng.sample(range(UE_COUNT), reconnect_count):
                    network.attach_ue(ue)

        with DaemonProcess(config_path) as daemon, daemon.create_client() as client:
            client.update_inventory(
                Device(name=f"learner-{ue}", role=Role.LEARNER, bindings=(Binding(label=label),))
                for ue, label in labels.items()
            )
            time.sleep(5)
            start_s, start_cpu_s = time.monotonic(), read_cpu_time_s(daemon.process.pid)
            for _ in range(DURATION_S):
                reconnect_ues()
                time.sleep(1)
            cpu_share = (read_cpu_time_s(daemon.process.pid) - start_cpu_s) / (time.monotonic() - start_s)
            unresolved_count = len(client.status().sites[0].unresolved)
            latencies_s = []
            for index in range(round(DURATION_S / PLAN_PERIOD_S)):
                if index % round(1 / PLAN_PERIOD_S) == 0:
                    reconnect_ues()
                start_s = time.perf_counter()
                plan = client.plan_round(RoundRequest(run="job", round=index, min_updates=15))
                latencies_s.append(time.perf_counter() - start_s)
                client.finish_round(make_outcome(plan))
                time.sleep(PLAN_PERIOD_S)
    median_ms, p99_ms = np.percentile(latencies_s, [50, 99]) * 1e3
    return (
        f"{cpu_share:.1%} of a core, {unresolved_count} unresolved; "
        f"plans {median_ms:.1f} ms median, {p99_ms:.1f} ms p99"
    )


if __name__ == "__main__":
    for name, has_core, reconnect_count in (
        ("RNTI bindings, no core", False, 0),
        ("core", True, 0),
        (f"core, {RECONNECTS_PER_S} reconnects a second", True, RECONNECTS_PER_S),
    ):
        with TemporaryDirectory() as directory:
            result = measure_daemon(Path(directory), has_core=has_core, reconnect_count=reconnect_count)
        print(f"{UE_COUNT:,} UEs, {name}: {result}", flush=True)
