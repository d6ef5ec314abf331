"""Fixed-size histograms of packet latency and SINR, so that memory does not grow with an episode."""

from dataclasses import dataclass, field

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.telemetry import Direction, Telemetry

DIRECTIONS = (Direction.UPLINK, Direction.DOWNLINK)
LATENCY_EDGES_S = np.geomspace(1e-5, 100, 7 * 100 + 1)
SINR_EDGES_DB = np.arange(-30, 70.25, 0.5)


def _make_counts(edges: Floats) -> Ints:
    return np.zeros((len(DIRECTIONS), len(edges) + 1), int)


@dataclass(frozen=True)
class TelemetryHistograms:
    """Counts by direction. Bin i holds values up to edge i; the last bin holds larger ones and losses."""

    latency_counts: Ints = field(default_factory=lambda: _make_counts(LATENCY_EDGES_S))
    sinr_counts: Ints = field(default_factory=lambda: _make_counts(SINR_EDGES_DB))
    """Of the RAN's per-device reports, for URLLC devices and learners together."""

    def add_batch(self, batch: Telemetry) -> None:
        """Count the packets and radio reports of `batch`."""
        _add_values(self.latency_counts, LATENCY_EDGES_S, batch.packets.direction, batch.packets.delay_s)
        is_measured = ~np.isnan(batch.radio.sinr_db)
        directions, sinr_db = batch.radio.direction[is_measured], batch.radio.sinr_db[is_measured]
        _add_values(self.sinr_counts, SINR_EDGES_DB, directions, sinr_db)


def _add_values(counts: Ints, edges: Floats, directions: Ints, values: Floats) -> None:
    np.add.at(counts, (directions, edges.searchsorted(values)), 1)  # NaN sorts into the last bin.
