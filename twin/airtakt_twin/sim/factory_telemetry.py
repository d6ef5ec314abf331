"""Conversion of the slot loop's tables to raw telemetry batches."""

import numpy as np

from airtakt.core.telemetry import CellLoad, Packets, Radio, Telemetry, Transfers
from airtakt_twin.engine.rlc import drain_packets
from airtakt_twin.engine.setup import get_network_record
from airtakt_twin.engine.sources import compute_packet_lifetime_s
from airtakt_twin.engine.state import NEVER, World
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.factory_reports import Columns, RanReports

SOURCE = "twin"
_PACKET_COLUMNS = {
    name: Packets.get_columns()[name].dtype
    for name in ("device", "direction", "sequence", "sent_s", "delay_s")
}


class TelemetryCollector:
    """Drains the engine's ring buffers before they overflow, and builds telemetry batches."""

    def __init__(self, scenario: Scenario, world: World, reports: RanReports | None) -> None:
        self._world, self._network, self._reports = world, get_network_record(world), reports
        self._names = scenario.urllc_names + scenario.learner_names
        self._tick_s, self._transport_s = scenario.carrier.tick_s, scenario.mac.transport_delay_s
        self._lifetime_ticks = compute_packet_lifetime_s(scenario) / self._tick_s
        self._flows = world.bearers[world.bearers.packet_bytes > 0].view(np.ndarray)
        self._flows = self._flows[np.lexsort((self._flows["direction"], self._flows["device_index"]))].view(
            np.recarray
        )
        self._next_packet = np.zeros(len(self._flows), np.int64)
        self._reported_tick = np.full(len(world.learners), NEVER)
        self._sequence = 0
        self._packets: list[Columns] = []
        self._radio: list[Columns] = []
        self._load: list[Columns] = []
        self._transfers: list[Columns] = []
        self.full_at_tick = int(world.network[0].max_run_ticks)

    def collect_pending(self) -> None:
        """Collect pending records. Call after each `run_slots`, which must stop at `full_at_tick`."""
        if self._reports:
            self._take_transfers()
        if self._network["tick"] >= self.full_at_tick:
            self._drain_ring_buffers()

    def build_batch(self) -> Telemetry:
        """Return all telemetry accumulated since the previous batch."""
        complete_until_s = self._drain_ring_buffers()
        self._sequence += 1
        return Telemetry(
            source=SOURCE,
            epoch=0,
            sequence=self._sequence,
            complete_until_s=complete_until_s,
            names=self._names,
            packets=Packets(**_drain_parts(self._packets)),
            radio=Radio(**_drain_parts(self._radio)),
            cells=CellLoad(**_drain_parts(self._load)),
            transfers=Transfers(**_drain_parts(self._transfers)),
        )

    def _drain_ring_buffers(self) -> float:
        """Drain reports and packets, and return the watermark in seconds."""
        network = self._network
        self.full_at_tick = int(network["tick"] + network["max_run_ticks"])
        if self._reports and network["report_row"]:
            radio, load = self._reports.take()
            self._radio.append(radio)
            self._load.append(load)
        return self._take_packets(float(network["tick"] - self._lifetime_ticks))

    def _take_packets(self, until_tick: float) -> float:
        flows = self._flows.view(np.ndarray)
        # The tolerance includes a packet generated exactly at the watermark, despite rounding error.
        ends = (
            np.floor((until_tick + 1e-4 - flows["phase_ticks"]) / flows["period_ticks"]).astype(np.int64) + 1
        )
        counts = np.maximum(ends - self._next_packet, 0)

        row_count = sum(counts.tolist())
        columns = {name: np.empty(row_count, dtype) for name, dtype in _PACKET_COLUMNS.items()}
        self._packets.append(columns)
        drain_packets(
            self._world.packets, self._flows, self._next_packet, counts, self._tick_s, *columns.values()
        )
        columns["delay_s"] += self._transport_s
        return (until_tick + 1e-4) * self._tick_s

    def _take_transfers(self) -> None:
        learners = self._world.learners.view(np.ndarray)
        uploaded_tick = learners["uploaded_tick"]
        rows = ((uploaded_tick != self._reported_tick) & (uploaded_tick < NEVER)).nonzero()[0]
        if not len(rows):
            return
        rows = rows[uploaded_tick[rows].argsort(kind="stable")]
        self._reported_tick[rows], completed, tick_s = uploaded_tick[rows], learners.take(rows), self._tick_s
        self._transfers.append(
            {
                "device": rows + len(self._names) - len(learners),
                "end_s": completed["uploaded_tick"] * tick_s,
                "download_s": (completed["downloaded_tick"] - completed["start_tick"]) * tick_s,
                "compute_s": completed["compute_ticks"] * tick_s,
                "upload_s": (
                    completed["uploaded_tick"] - completed["downloaded_tick"] - completed["compute_ticks"]
                )
                * tick_s,
                "total_s": (completed["uploaded_tick"] - completed["start_tick"]) * tick_s,
                "download_bytes": completed["download_bytes"],
                "upload_bytes": completed["upload_bytes"],
            }
        )


def _drain_parts(parts: list[Columns]) -> Columns:
    """Concatenate `parts` and clear the list."""
    if len(parts) == 1:
        return parts.pop()
    joined = {name: np.concatenate([part[name] for part in parts]) for name in next(iter(parts), ())}
    parts.clear()
    return joined
