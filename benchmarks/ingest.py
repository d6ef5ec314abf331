"""CPU time of packet ingestion in process, for several batch shapes and loss rates."""

import time

import numpy as np

from airtakt.cli.output import print_table
from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.state.site import Site
from airtakt.core.telemetry import Packets, Telemetry

PERIOD_S = 0.01
REQUIREMENT = Requirement(delay_bound_s=0.02, survival_time_s=0.005, period_s=PERIOD_S)
BATCH_COUNT = 30
CASES = (
    ("Small batches", 20, 50, 0.0, 1),
    ("No loss", 100, 200, 0.0, 1),
    ("5 % loss", 100, 200, 0.05, 1),
    ("50 % loss", 100, 200, 0.5, 1),
    ("Many flows", 5000, 4, 0.01, 1),
    ("Two sources", 100, 200, 0.05, 2),
)
"""Label, flows, packets per flow and batch, loss rate and sources."""


def measure_ingest(
    flow_count: int, packet_count: int, loss_rate: float, source_count: int
) -> tuple[str, str]:
    """Return the CPU time per batch and the row rate, formatted."""
    rng, names = np.random.default_rng(0), tuple(f"robot-{index}" for index in range(flow_count))
    index, device = (grid.ravel() for grid in np.mgrid[:packet_count, :flow_count])
    batches = []
    for number in range(BATCH_COUNT):
        sequence = index + number * packet_count
        packets = Packets(
            device=device, sequence=sequence, sent_s=sequence * PERIOD_S, delay_s=0.004 + 0 * index
        )
        batches += [
            Telemetry(
                source=f"plc-{source}",
                epoch=0,
                sequence=number,
                complete_until_s=sequence[-1] * PERIOD_S,
                names=names,
                packets=packets.take(rng.random(len(packets)) >= loss_rate),
            )
            for source in range(source_count)
        ]
    site = Site()
    site.update_inventory(Device(name=name, role=Role.URLLC, requirement=REQUIREMENT) for name in names)
    start_s = time.process_time()
    for batch in batches:
        site.ingest(batch)
    cpu_s, row_count = time.process_time() - start_s, sum(batch.row_count for batch in batches)
    return f"{cpu_s / len(batches) * 1e3:.2f}", f"{row_count / cpu_s / 1e6:.1f}"


if __name__ == "__main__":
    rows = [(label, *measure_ingest(*parameters)) for label, *parameters in CASES]
    print_table("Packet ingestion", ("case", "ms per batch", "million rows per second"), rows)
