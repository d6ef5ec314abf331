"""isaac-net on the paper's workload. `twin.py` runs this in isaac-net's own environment.

Its workload is lighter: only the 25 transmitting devices, no setup time, and no rounds or telemetry.
"""

import json
import time

import torch
from isaac_net import NRConfig, make_engine
from isaac_net.core.traffic import TrafficModel

BATCH_SIZES = (1, 16, 64, 256)
ROBOTS, LEARNERS = list(range(10)), list(range(10, 25))
STEP_MS = 12.0
DURATION_S = 2.0

CONFIG = NRConfig(
    duplex="fdd",
    dl=True,
    bandwidth_mhz=40,
    carrier_ghz=2.6,
    channel="tr38901_inf_dh",
    n_cells=4,
    cell_positions_m=((10.0, 10.0), (30.0, 10.0), (10.0, 30.0), (30.0, 30.0)),
    noise_model="thermal",
    gnb_tx_dbm=27.0,
    control_step_ms=STEP_MS,
    traffic=[
        TrafficModel.periodic(64, period_ms=6).on(robots=ROBOTS),
        TrafficModel.periodic(80, period_ms=6, direction="dl").on(robots=ROBOTS),
        # 2 MB in each direction every 2.4 s, as constant-rate traffic.
        TrafficModel.periodic(10_000, period_ms=12).on(robots=LEARNERS),
        TrafficModel.periodic(10_000, period_ms=12, direction="dl").on(robots=LEARNERS),
    ],
)


@torch.inference_mode()
def measure_simulation_rate(batch_size):
    device_count = len(ROBOTS) + len(LEARNERS)
    network = make_engine("L2", batch_size, device_count, "cpu", CONFIG, seed=0)
    positions_m = 40 * torch.rand(batch_size, device_count, 2, generator=torch.Generator().manual_seed(0))
    network.step(None, positions_m)
    step_count, delivered_count, start_s = 0, 0, time.process_time()
    while (elapsed_s := time.process_time() - start_s) < DURATION_S:
        delivered_count += int(network.step(None, positions_m)["delivered"].sum())
        step_count += 1
    if not delivered_count:
        raise SystemExit("isaac-net delivered nothing")
    return batch_size * step_count * STEP_MS / 1e3 / elapsed_s


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps({batch_size: measure_simulation_rate(batch_size) for batch_size in BATCH_SIZES}))
