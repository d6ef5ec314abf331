"""Soak test: ingest at maximum rate, with rounds and scrapes, and report memory and disk use over time."""

import argparse
import time

import numpy as np
from daemon_load import SyntheticSite, make_outcome

from airtakt.cli.output import print_table, show_progress
from airtakt.core.inventory import Device, Role
from airtakt.core.telemetry import Deliveries, Radio, Telemetry, format_rnti_label
from airtakt.daemon.process import DaemonProcess

SENSORS = [Device(name=f"probe-{index}", role=Role.SENSOR) for index in range(50)]
BATCHES_PER_ROUND = 10
TABLE_ROW_COUNT = 10


def make_sensor_and_unbound_batch(batch_index: int, rng: np.random.Generator) -> Telemetry:
    """Return one sample per sensor and a radio report for an unbound RNTI that repeats every 2**16 calls."""
    sampled_s = 0.1 * (batch_index + rng.uniform(0, 0.9, len(SENSORS)))
    return Telemetry(
        source="others",
        epoch=0,
        sequence=batch_index,
        complete_until_s=0.1 * batch_index,
        names=(*(sensor.name for sensor in SENSORS), format_rnti_label(1, batch_index % 2**16)),
        radio=Radio(
            device=[len(SENSORS)], direction=[0], end_s=[0.1 * batch_index], interval_s=[0.1], cqi=[9]
        ),
        deliveries=Deliveries(
            device=np.arange(len(SENSORS)),
            sampled_s=sampled_s,
            delivered_s=sampled_s + 0.02,
            power_w=np.full(len(SENSORS), 2e-5),
            gain_lin=rng.exponential(1e-9, len(SENSORS)),
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    duration_s = 60 * parser.parse_args().minutes
    synthetic_site, rng, table = SyntheticSite(), np.random.default_rng(0), []
    with (
        DaemonProcess() as daemon,
        daemon.create_client(timeout_s=60) as client,
        client.stream() as stream,
        show_progress("Soak") as on_progress,
    ):
        client.update_inventory([*synthetic_site.devices, *SENSORS])
        start_s = last_scrape_s = time.monotonic()
        for batch_index, batch in enumerate(synthetic_site.generate_batches(860, 140)):
            stream.send(batch)
            if batch_index % BATCHES_PER_ROUND:
                continue
            round_count = batch_index // BATCHES_PER_ROUND
            stream.send(make_sensor_and_unbound_batch(round_count, rng))
            client.finish_round(make_outcome(client.plan_round(synthetic_site.make_request())))
            if (now_s := time.monotonic()) - last_scrape_s < 1:
                continue
            last_scrape_s, memory_mb = now_s, daemon.get_metric("process_resident_memory_bytes") / 1e6
            on_progress(min(now_s - start_s, duration_s), duration_s)
            if now_s - start_s >= duration_s * (len(table) + 1) / TABLE_ROW_COUNT:
                disk_mb = sum(file.stat().st_size for file in daemon.state_dir.iterdir()) / 1e6
                values = ((now_s - start_s) / 60, batch_index / 1e3, round_count / 1e3, memory_mb, disk_mb)
                table.append([f"{value:.1f}" for value in values])
            if len(table) == TABLE_ROW_COUNT:
                break
    print_table("Soak", ("minutes", "million rows", "thousand rounds", "memory, MB", "disk, MB"), table)


if __name__ == "__main__":
    main()
