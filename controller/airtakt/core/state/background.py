"""Each flow's downtime rate without learning traffic, estimated so that isolated events do not count."""

import numpy as np

from airtakt.core.arrays import Floats, Ints, Records, reindex_records
from airtakt.core.records import make_default_record

BLOCK_S, BLOCK_COUNT = 10.0, 60
"""The estimate covers the last `BLOCK_COUNT` blocks of `BLOCK_S` seconds of idle time."""
OUTLIER_BLOCKS = 3
"""This many of the worst blocks count only as much as the next worst (winsorized mean)."""

DEFAULT_BACKGROUND_RECORD = make_default_record({"idle_s": 0.0, "block_downtime_s": np.zeros(BLOCK_COUNT)})
"""A stored record: the flow's total idle time, and a ring buffer of downtime by block of idle time."""


class BackgroundEstimator:
    """The idle downtime of a site's flows. Time is counted in idle seconds, so training ages nothing."""

    def __init__(self) -> None:
        self.flows: Records = np.full(0, DEFAULT_BACKGROUND_RECORD)

    def reindex(self, previous_flows: Ints) -> None:
        """Apply an inventory change: flow i had index `previous_flows[i]`, or is new if that is -1."""
        self.flows = reindex_records(self.flows, previous_flows, DEFAULT_BACKGROUND_RECORD)

    def add_idle_time(self, flow: Ints, idle_s: Floats) -> None:
        """Add `idle_s` to each of the distinct flows in `flow`, and clear the blocks that this starts."""
        previous_s = self.flows["idle_s"][flow]
        self.flows["idle_s"][flow] = previous_s + idle_s
        previous_block = previous_s // BLOCK_S
        new_counts = (previous_s + idle_s) // BLOCK_S - previous_block
        if len(rows := new_counts.nonzero()[0]):
            distance = (np.arange(BLOCK_COUNT) - previous_block[rows, None] - 1) % BLOCK_COUNT
            self.flows["block_downtime_s"][flow[rows]] *= distance >= new_counts[rows, None]

    def add_downtime(self, flow: Ints, position_s: Floats, downtime_s: Floats) -> None:
        """Add the `downtime_s` of outages that began when the flow's `idle_s` was `position_s`."""
        now_s, block = self.flows["idle_s"][flow], (position_s // BLOCK_S).astype(np.intp)
        is_recent = now_s // BLOCK_S - block < BLOCK_COUNT
        np.add.at(self.flows["block_downtime_s"], (flow, block % BLOCK_COUNT), downtime_s * is_recent)

    def set_mean(self, idle_s: Floats, downtime_s: Floats) -> None:
        """Replace all blocks with those of a constant rate of `downtime_s` in `idle_s`."""
        self.flows["idle_s"] = covered_s = np.minimum(idle_s, BLOCK_S * (BLOCK_COUNT - 1))
        block_s = np.clip(covered_s[:, None] - BLOCK_S * np.arange(BLOCK_COUNT), 0, BLOCK_S)
        self.flows["block_downtime_s"] = block_s * (downtime_s / np.maximum(idle_s, BLOCK_S))[:, None]

    def compute_rates(self, flow: Ints) -> Floats:
        """Return the downtime per idle second of each of `flow`; 0 unless it recurs in several blocks."""
        blocks_s, idle_s = self.flows["block_downtime_s"][flow], self.flows["idle_s"][flow]
        limit_s = np.partition(blocks_s, -OUTLIER_BLOCKS - 1, axis=1)[:, -OUTLIER_BLOCKS - 1, None]
        covered_s = np.minimum(idle_s, BLOCK_S * (BLOCK_COUNT - 1) + idle_s % BLOCK_S)
        rates: Floats = np.minimum(blocks_s, limit_s).sum(axis=1) / np.maximum(covered_s, BLOCK_S)
        return rates
