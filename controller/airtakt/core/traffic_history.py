"""A bounded history of learners' transfers and of unbound RNTIs' throughput, for binding suggestions."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.clock_offset import ClockOffset
from airtakt.core.labels import is_rnti_label
from airtakt.core.telemetry import Telemetry, Transfers

MAX_SOURCES = 32
MAX_REPORT_ROWS = 1_000_000
"""Shared by all sources."""
MAX_TRANSFER_ROWS = 20_000
CHUNK_OVERHEAD_ROWS = 30


class ThroughputChunk(NamedTuple):
    """Columns of one batch's `Radio` table."""

    labels: tuple[str, ...]
    device: Ints
    direction: Ints
    end_s: Floats
    interval_s: Floats
    throughput_bps: Floats


@dataclass
class SourceTraffic:
    """The history of one epoch of a source, on its own clock."""

    epoch: int
    clock: ClockOffset = field(default_factory=ClockOffset)
    reports: deque[ThroughputChunk] = field(default_factory=deque)
    transfers: deque[tuple[tuple[str, ...], Transfers]] = field(default_factory=deque)
    report_row_count: int = 0
    transfer_row_count: int = 0
    offset_s: float = 0.0
    """The latest value of `clock`."""


class TrafficHistory:
    """Retains nothing while the site has no unbound label."""

    def __init__(self) -> None:
        self._sources: dict[str, SourceTraffic] = {}

    def add_batch(self, batch: Telemetry, unbound: Collection[tuple[str, str]], arrival_s: float) -> None:
        """Retain the relevant rows of `batch`. `unbound` holds the (source, label) pairs without a device."""
        if batch.ran_restarted or not unbound:
            self._sources.pop(batch.source, None)
        if not unbound or not (len(batch.transfers) or len(batch.radio)):
            return
        traffic = self._sources.pop(batch.source, None)
        if traffic is None or traffic.epoch != batch.epoch:
            traffic = SourceTraffic(batch.epoch)
        self._sources[batch.source] = traffic
        if len(self._sources) > MAX_SOURCES:
            del self._sources[next(iter(self._sources))]
        traffic.clock.add_sample(batch.complete_until_s, arrival_s)
        traffic.offset_s = traffic.clock.offset_s
        if len(batch.transfers):
            traffic.transfers.append((batch.names, batch.transfers))
            traffic.transfer_row_count += len(batch.names) + len(batch.transfers)
            while traffic.transfer_row_count > MAX_TRANSFER_ROWS:
                names, transfers = traffic.transfers.popleft()
                traffic.transfer_row_count -= len(names) + len(transfers)
        is_candidate = [(batch.source, name) in unbound and is_rnti_label(name) for name in batch.names]
        if len(radio := batch.radio) and any(is_candidate):
            rows = np.array(is_candidate)[radio.device] & ~np.isnan(radio.throughput_bps)
            columns = (radio.device, radio.direction, radio.end_s, radio.interval_s, radio.throughput_bps)
            is_repeated = traffic.reports and traffic.reports[-1].labels == batch.names
            labels = traffic.reports[-1].labels if is_repeated else batch.names  # Shares the strings.
            traffic.reports.append(ThroughputChunk(labels, *(column[rows] for column in columns)))
            traffic.report_row_count += _count_chunk_rows(traffic.reports[-1])
        while traffic.report_row_count > MAX_REPORT_ROWS / len(self._sources):
            traffic.report_row_count -= _count_chunk_rows(traffic.reports.popleft())

    def copy_sources(self) -> dict[str, SourceTraffic]:
        """Return a copy of each source's history that another thread can read."""
        return {
            name: replace(traffic, reports=traffic.reports.copy(), transfers=traffic.transfers.copy())
            for name, traffic in self._sources.items()
        }


def _count_chunk_rows(chunk: ThroughputChunk) -> int:
    return len(chunk.labels) + len(chunk.end_s) + CHUNK_OVERHEAD_ROWS
