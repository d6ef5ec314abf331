"""Per-source ingestion state: epochs, batch deduplication and reordering, and the watermark."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any

import numpy as np

from airtakt.core.arrays import State, extract_state, merge_states
from airtakt.core.state.flow_tracker import FlowTracker
from airtakt.core.telemetry import Telemetry

REORDER_DEPTH = 62
"""A batch at least this many sequence numbers behind the newest is treated as a duplicate."""
MAX_HELD_BATCHES = 4
"""How many batches of a consecutively numbered packet source wait for a missing predecessor."""
MAX_SUPERSEDED_EPOCHS = 64


@dataclass(frozen=True, slots=True)
class Receipt:
    """The result of ingesting one batch."""

    duplicate: bool = False
    """The batch was already received or has a superseded epoch, and was ignored."""
    late_packets: int = 0
    """Packets dropped because they are duplicates or precede a processed packet of their flow."""
    unassigned_rows: int = 0
    """Packet, transfer and delivery rows whose device is unknown or has a different role."""


@dataclass(slots=True)
class SourceState:
    """The ingestion state and counters of one telemetry source."""

    number: int
    epoch: int = -1
    sequence: int = -1
    received_mask: int = 0
    """Bit i is set if batch `sequence - i` has been counted."""
    batches: int = 0
    duplicate_batches: int = 0
    rows: int = 0
    late_packets: int = 0
    unassigned_rows: int = 0
    watermark_s: float = -inf
    clock_offset_s: float = 0.0
    """The most negative delay of this epoch: a lower bound on how far the receiver's clock lags."""
    is_ended: bool = False
    """The last batch was final, or an operator ended the source."""
    last_batch_index: int = 0
    """The site's batch count at this source's last batch."""
    is_consecutive: bool = False
    """The newest batch had the sequence number after its predecessor's."""
    is_restored: bool = False
    """No batch has arrived since the state was restored, so later batches may have been lost."""
    superseded_epochs: dict[int, int] = field(default_factory=dict)
    """The last sequence number of each earlier epoch."""
    held_batches: dict[int, Telemetry] = field(default_factory=dict, compare=False)
    tracker: FlowTracker = field(default_factory=FlowTracker, compare=False)

    def is_duplicate(self, batch: Telemetry) -> bool:
        """Return whether `batch` is a duplicate, has a superseded epoch or exceeds `REORDER_DEPTH`.

        Any new epoch supersedes the current one. Of two senders that both continue, the higher epoch wins.
        """
        if batch.epoch != self.epoch:
            if (last_sequence := self.superseded_epochs.get(batch.epoch)) is None:
                return False
            return batch.sequence <= last_sequence or (batch.epoch < self.epoch and not self.is_ended)
        lag = self.sequence - batch.sequence
        is_received = lag >= REORDER_DEPTH or (lag >= 0 and bool(self.received_mask >> lag & 1))
        return is_received or batch.sequence in self.held_batches

    def reorder_batches(self, batch: Telemetry) -> list[Telemetry]:
        """Return the batches to apply now, in order. Holds `batch` if it has overtaken a predecessor."""
        held = self.held_batches
        if batch.epoch != self.epoch:
            self.held_batches = {}
            return [*(held[sequence] for sequence in sorted(held)), batch]
        held[batch.sequence] = batch
        can_wait = self.is_consecutive and not (batch.final or batch.resumed or self.is_restored)
        can_wait &= len(self.tracker.tracks) > 0 and batch.sequence <= self.sequence + 1 + MAX_HELD_BATCHES
        ready, next_sequence = [], self.sequence + 1
        for sequence in sorted(held):
            if sequence <= next_sequence or not can_wait:
                ready.append(held.pop(sequence))
                next_sequence = max(next_sequence, sequence + 1)
        return ready

    def restart(self, epoch: int) -> None:
        """Supersede the current epoch with `epoch`."""
        if self.epoch >= 0:
            self.superseded_epochs[self.epoch] = self.sequence
        self.sequence = self.superseded_epochs.pop(epoch, -1)
        self.superseded_epochs = dict(list(self.superseded_epochs.items())[-MAX_SUPERSEDED_EPOCHS:])
        self.epoch, self.clock_offset_s = epoch, 0.0
        self.received_mask = 0 if self.sequence < 0 else 2**REORDER_DEPTH - 1

    def accept(self, batch: Telemetry) -> None:
        """Mark `batch` as received, and update the counters."""
        lead = batch.sequence - self.sequence
        if lead > 0:
            self.received_mask = (self.received_mask << min(lead, REORDER_DEPTH) | 1) % 2**REORDER_DEPTH
            self.is_consecutive, self.is_restored = lead == 1 and self.sequence >= 0, False
            self.sequence, self.is_ended = batch.sequence, batch.final
        else:
            self.received_mask |= 1 << -lead
        self.batches += 1
        self.rows += batch.row_count


def export_sources(sources: Mapping[str, SourceState]) -> State:
    """Return one array per stored field, with one entry per source, and the state of each source's flows."""
    records = [_to_record(source) for source in sources.values()]
    columns = {
        key: np.array([record[key] for record in records]) for key in _to_record(SourceState(number=0))
    }
    epochs = [
        (source.number, *item) for source in sources.values() for item in source.superseded_epochs.items()
    ]
    trackers = {
        f"tracker_{source.number}": source.tracker.export_state()
        for source in sources.values()
        if len(source.tracker.tracks)
    }
    return {
        **columns,
        "name": np.array(list(sources), str),
        "superseded_epochs": np.array(epochs, np.int64).reshape(-1, 3),
        **merge_states(**trackers),
    }


def restore_sources(state: State) -> dict[str, SourceState]:
    """Invert `export_sources`. Fields absent from `state` take their defaults; unknown ones are ignored."""
    columns = {key: state[key].tolist() for key in _to_record(SourceState(number=0)).keys() & state.keys()}
    sources = [
        _from_record(
            _to_record(SourceState(number=index)) | {key: values[index] for key, values in columns.items()}
        )
        for index in range(len(state["name"]))
    ]
    for number, epoch, sequence in state.get("superseded_epochs", np.zeros(0)).tolist():
        sources[number].superseded_epochs[epoch] = sequence
    for source in sources:
        if f"tracker_{source.number}.tracks" in state:
            source.tracker.restore(extract_state(state, f"tracker_{source.number}"))
    return dict(zip(state["name"].tolist(), sources, strict=True))


def _to_record(source: SourceState) -> dict[str, Any]:
    """Return the stored fields. The keys are part of the state format: renaming one requires a migration."""
    return {
        "number": source.number,
        "epoch": source.epoch,
        "sequence": source.sequence,
        "seen": source.received_mask,
        "batches": source.batches,
        "duplicate_batches": source.duplicate_batches,
        "rows": source.rows,
        "late_packets": source.late_packets,
        "unassigned_rows": source.unassigned_rows,
        "watermark_s": source.watermark_s,
        "clock_offset_s": source.clock_offset_s,
        "ended": source.is_ended,
        "last_batch_index": source.last_batch_index,
    }


def _from_record(record: Mapping[str, Any]) -> SourceState:
    return SourceState(
        number=record["number"],
        epoch=record["epoch"],
        sequence=record["sequence"],
        received_mask=record["seen"],
        batches=record["batches"],
        duplicate_batches=record["duplicate_batches"],
        rows=record["rows"],
        late_packets=record["late_packets"],
        unassigned_rows=record["unassigned_rows"],
        watermark_s=record["watermark_s"],
        clock_offset_s=record["clock_offset_s"],
        is_ended=record["ended"],
        last_batch_index=record["last_batch_index"],
        is_restored=True,
    )
