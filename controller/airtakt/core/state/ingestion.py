"""The inventory of one site, and the ingestion of its telemetry."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import compress
from math import inf, isfinite, nan
from typing import TypeVar

import numpy as np

from airtakt.core.arrays import (
    Bools,
    Floats,
    Ints,
    Records,
    State,
    extract_state,
    map_previous_indices,
    merge_states,
)
from airtakt.core.errors import LimitError
from airtakt.core.inventory import Device
from airtakt.core.reductions import find_max, find_min
from airtakt.core.sensors.fleet import Fleet
from airtakt.core.state.availability import DIRECTIONS, Availability
from airtakt.core.state.history import History
from airtakt.core.state.inventory_index import InventoryIndex
from airtakt.core.state.measurement_tracker import MeasurementTracker
from airtakt.core.state.network import NetworkState
from airtakt.core.state.samples import SampleBuffer
from airtakt.core.state.sources import Receipt, SourceState, export_sources, restore_sources
from airtakt.core.state.tracks import NO_PACKET_ROWS, PacketRows, convert_released_flows
from airtakt.core.telemetry import Deliveries, Packets, Radio, Telemetry, Transfers

MAX_SOURCES = 256
MAX_EVICTED_SOURCES = 4096
"""How many evicted sources keep their last batch number, so that feeding a file again has no effect."""
MAX_PENDING_PACKETS = 1_000_000

DeviceTable = TypeVar("DeviceTable", Packets, Radio, Transfers, Deliveries)


class MeasuredSite:
    """The inventory of a site and the state derived from its telemetry. `Site` adds the rounds."""

    def __init__(self, window_s: float = 300.0) -> None:
        """`window_s` is the length of the availability window, in observed time."""
        self.inventory = InventoryIndex({})
        self.sources: dict[str, SourceState] = {}
        self.availability = Availability(window_s)
        self.network = NetworkState()
        self.history = History()
        self.sensors = Fleet()
        self.delay_samples = SampleBuffer()
        self._evicted_sources: dict[str, tuple[int, int]] = {}
        """The last epoch and sequence number of each."""
        self._batch_count = 0
        self._maintenance: Collection[str] | None = ()
        self._row_cache: dict[str, tuple[tuple[str, ...], Ints]] = {}

    @property
    def devices(self) -> Mapping[str, Device]:
        return self.inventory.devices

    def update_inventory(self, put: Iterable[Device] = (), remove: Iterable[str] = ()) -> None:
        """Atomically add or replace the devices in `put` and delete those in `remove`.

        Other devices keep their state. Raises `InputError` for conflicting entries or an unknown sensor
        class.
        """
        roster = self.inventory.with_changes(put, remove)
        self.sensors.set_sensors(
            {name: roster.devices[name].sensor_class or "default" for name in roster.sensors}
        )
        self._apply_inventory(roster, self.inventory.urllc, self.inventory.learners)

    def ingest(self, batch: Telemetry) -> Receipt:
        """Apply one batch. Raises `LimitError` above `MAX_SOURCES` or `MAX_PENDING_PACKETS`."""
        source = self.sources.get(batch.source) or self._make_source(batch.source)
        if source.is_duplicate(batch):
            source.duplicate_batches += 1
            return Receipt(duplicate=True)
        _check_pending_limit(batch, source)
        if batch.source not in self.sources:
            self._add_source(batch.source, source)
        late_count, unassigned_count = source.late_packets, source.unassigned_rows
        for ready_batch in source.reorder_batches(batch):
            self._apply_batch(ready_batch, source)
        return Receipt(False, source.late_packets - late_count, source.unassigned_rows - unassigned_count)

    def end_source(self, name: str) -> None:
        """Process the buffered records of the source `name`, if it exists, and mark it as ended."""
        if source := self.sources.get(name):
            for sequence in sorted(source.held_batches):
                self._apply_batch(source.held_batches.pop(sequence), source)
            self._add_delay_samples(source.tracker.close(self.availability), source)
            source.is_ended = True

    def set_maintenance(self, names: Collection[str] | None) -> None:
        """Count no time for the URLLC devices in `names`, or for all if it is None, until the next call."""
        self._maintenance, flows = names, self.availability.flows
        in_maintenance = np.repeat(
            [names is None or name in names for name in self.inventory.urllc], DIRECTIONS
        )
        has_ended = flows["in_maintenance"] > in_maintenance
        flows["in_maintenance"] = in_maintenance
        for source in self.sources.values():
            if (selected := has_ended[source.tracker.tracks["flow"]]).any():
                source.tracker.mark_gap(self.availability, selected)
                source.tracker.tracks["outage_start_s"][selected] = inf

    def compute_age_s(self, records: Records, stale_sources: Iterable[str] = ()) -> Floats:
        """Return the age of measurements on their source's clock: NaN if unmeasured, infinite if stale."""
        now_s = self._get_source_times_s(stale_sources)
        age_s: Floats = np.maximum(now_s[records["source"]][..., None] - records["measured_s"], 0)
        return age_s

    def find_from_sources(self, records: Records, names: Iterable[str]) -> Bools:
        """Return a mask of the measurement `records` that one of the sources in `names` reported."""
        is_named = np.zeros(len(self.sources) + 1, bool)  # The last entry is for source index -1.
        for name in names:
            is_named[self.sources[name].number] = True
        is_reported: Bools = is_named[records["source"]]
        return is_reported

    def find_live_flows(self, stale_sources: Iterable[str] = ()) -> Bools:
        """Return a mask of the flows that a non-stale source is measuring, or that are in maintenance."""
        is_live: Bools = self.availability.flows["in_maintenance"].copy()
        for name in self.sources.keys() - stale_sources:
            is_live[self.sources[name].tracker.get_fresh_flows()] = True
        return is_live

    def export_state(self) -> State:
        """Return a copy of all measurements, without the inventory. The keys are part of the state format."""
        return {
            "urllc": np.array(self.inventory.urllc, str),
            "learners": np.array(self.inventory.learners, str),
            "evicted_sources": np.array(list(self._evicted_sources), str),
            "evicted_batches": np.array(list(self._evicted_sources.values()), np.int64),
            **self.availability.export_state(),
            **self.history.export_state(),
            **merge_states(
                sources=export_sources(self.sources),
                network=self.network.export_state(),
                sensors=self.sensors.export_state(),
            ),
        }

    def restore(self, state: State) -> None:
        """Restore the result of `export_state` for the devices of the current inventory, matching by name.

        Raises `KeyError` or `ValueError` if `state` is malformed.
        """
        urllc, learners = tuple(state["urllc"].tolist()), tuple(state["learners"].tolist())
        self.sources = restore_sources(extract_state(state, "sources"))
        self._batch_count = max((source.last_batch_index for source in self.sources.values()), default=0)
        names, batches = (
            state.get(key, np.zeros(0)).tolist() for key in ("evicted_sources", "evicted_batches")
        )
        self._evicted_sources = dict(zip(names, map(tuple, batches), strict=True))
        self.availability.restore(state)
        if "judged_until_s" in (state["flows"].dtype.names or ()):
            for source in self.sources.values():
                source.tracker.restore({"tracks": convert_released_flows(state["flows"], source.number)})
        self._maintenance = set(compress(urllc, self.availability.flows["in_maintenance"][::DIRECTIONS]))
        self.history.restore_state(state)
        self.network.restore(extract_state(state, "network"), urllc + learners)
        self.sensors.restore(extract_state(state, "sensors"))
        self._apply_inventory(self.inventory, urllc, learners)

    def _get_source_times_s(self, stale_sources: Iterable[str]) -> Floats:
        """Return each source's watermark (infinite if stale), followed by NaN for source index -1."""
        stale = set(stale_sources)
        return np.array(
            [inf if name in stale else each.watermark_s for name, each in self.sources.items()] + [nan]
        )

    def _apply_inventory(
        self, roster: InventoryIndex, old_urllc: tuple[str, ...], old_learners: tuple[str, ...]
    ) -> None:
        requirements = [
            requirement for name in roster.urllc if (requirement := roster.devices[name].requirement)
        ]
        new_flows = self.availability.reindex(map_previous_indices(old_urllc, roster.urllc), requirements)
        self.history.reindex(map_previous_indices(old_learners, roster.learners))
        self.network.apply_inventory(roster)
        for source in self.sources.values():
            source.tracker.reindex(new_flows)
        self.inventory = roster
        self.set_maintenance(self._maintenance)
        self._row_cache.clear()
        self.delay_samples.clear()

    def _make_source(self, name: str) -> SourceState:
        source = SourceState(len(self.sources))
        if name in self._evicted_sources:
            epoch, sequence = self._evicted_sources[name]
            source.superseded_epochs, source.is_ended = {epoch: sequence}, True
        return source

    def _add_source(self, name: str, source: SourceState) -> None:
        """Add `source`. At `MAX_SOURCES`, it takes the number of the source that ended first."""
        if len(self.sources) >= MAX_SOURCES:
            ended = [(other.last_batch_index, key) for key, other in self.sources.items() if other.is_ended]
            if not ended:
                raise LimitError(
                    f"source {name!r} exceeds the limit of {MAX_SOURCES} open sources per site; end one with "
                    "`airtakt forget SITE --source NAME`, or reuse a source name with a new epoch"
                )
            source.number = self._evict_source(min(ended)[1])
        self._evicted_sources.pop(name, None)
        self.sources = dict(sorted([*self.sources.items(), (name, source)], key=lambda item: item[1].number))

    def _evict_source(self, name: str) -> int:
        source = self.sources.pop(name)
        self._evicted_sources[name] = (source.epoch, source.sequence)
        if len(self._evicted_sources) > MAX_EVICTED_SOURCES:
            del self._evicted_sources[next(iter(self._evicted_sources))]
        self._row_cache.pop(name, None)
        for measurements in self._list_measurement_trackers():
            measurements.remove_source(source.number)
        return source.number

    def _list_measurement_trackers(self) -> tuple[MeasurementTracker, ...]:
        return self.network.links, self.network.loads, self.history.transfers

    def _apply_batch(self, batch: Telemetry, source: SourceState) -> None:
        is_new_epoch, tracker = batch.epoch != source.epoch, source.tracker
        if is_new_epoch or ((source.is_restored or batch.resumed) and batch.sequence > source.sequence + 1):
            self._add_delay_samples(tracker.flush(self.availability, is_final=is_new_epoch), source)
            tracker.mark_gap(self.availability)
        if is_new_epoch:
            source.restart(batch.epoch)
        elif batch.sequence < source.sequence:  # An overtaken batch's watermark is not a clock step.
            batch = replace(batch, complete_until_s=source.watermark_s)
        source.accept(batch)
        source.last_batch_index = self._batch_count = self._batch_count + 1

        roster, rows = self.inventory, self._resolve_rows(batch)
        packets = _select_device_rows(batch.packets, rows, 0, len(roster.urllc))
        step_s = self._track_packets(packets, batch, source)
        if is_new_epoch and isfinite(source.watermark_s):
            step_s = batch.complete_until_s - source.watermark_s
        if step_s or is_new_epoch:
            for measurements in self._list_measurement_trackers():
                measurements.shift_clock(source.number, step_s)
        source.watermark_s = max(source.watermark_s + step_s, batch.complete_until_s)

        transfers = _select_device_rows(batch.transfers, rows, len(roster.urllc), roster.first_sensor)
        if len(transfers):
            self.history.add_transfers(transfers, source.number)
        assigned_count = (
            len(packets)
            + len(transfers)
            + (self._ingest_sensor_rows(batch, rows, source.number) if roster.sensors else 0)
        )
        self.network.add_reports(batch, self.inventory, source.number)
        source.unassigned_rows += (
            len(batch.packets) + len(batch.transfers) + len(batch.deliveries) - assigned_count
        )

    def _resolve_rows(self, batch: Telemetry) -> Ints:
        """Return the inventory row of each of `batch.names`, or -1. Cached, as most sources repeat names."""
        cached = self._row_cache.get(batch.source)
        if cached is None or cached[0] != batch.names:
            roster = self.inventory
            rows = [
                roster.rows.get(roster.resolve_label(batch.source, label) or "", -1) for label in batch.names
            ]
            cached = self._row_cache[batch.source] = (batch.names, np.array(rows, np.int32))
        return cached[1]

    def _track_packets(self, packets: Packets, batch: Telemetry, source: SourceState) -> float:
        """Pass `packets` to the source's tracker, and return by how much the source's clock stepped."""
        rows = NO_PACKET_ROWS
        if len(packets):
            flow = packets.device.astype(np.intp) * DIRECTIONS + packets.direction
            rows = PacketRows(flow, packets.sent_s, packets.sequence, packets.delay_s)
        result = source.tracker.add_batch(rows, batch, source.watermark_s, self.availability)
        source.late_packets += result.discarded_count
        self._add_delay_samples(result.processed, source)
        if batch.final:
            self._add_delay_samples(source.tracker.close(self.availability), source)
        return result.clock_step_s

    def _add_delay_samples(self, rows: PacketRows, source: SourceState) -> None:
        if len(rows.flow):
            self.delay_samples.add(rows.flow, rows.delay_s)
            source.clock_offset_s = float(np.fmin.reduce(rows.delay_s, initial=source.clock_offset_s))

    def _ingest_sensor_rows(self, batch: Telemetry, rows: Ints, source_number: int) -> int:
        """Pass sensor deliveries and packet records to `sensors`, and return their row count."""
        span = (self.inventory.first_sensor, len(self.inventory.names))
        deliveries, packets = (
            _select_device_rows(batch.deliveries, rows, *span),
            _select_device_rows(batch.packets, rows, *span),
        )
        if len(deliveries):
            self.sensors.deliver(self.inventory.sensors, deliveries, source_number)
        if len(packets):
            arrived = packets.take(~np.isnan(packets.delay_s))
            arrival_s = np.minimum(
                arrived.sent_s + arrived.delay_s, Deliveries.get_columns()["delivered_s"].high
            )
            samples = Deliveries(device=arrived.device, sampled_s=arrived.sent_s, delivered_s=arrival_s)
            self.sensors.deliver(self.inventory.sensors, samples, source_number)
        return len(deliveries) + len(packets)


def _check_pending_limit(batch: Telemetry, source: SourceState) -> None:
    pending_s = source.tracker.pending.sent_s
    if len(pending_s) + len(batch.packets) <= MAX_PENDING_PACKETS or batch.final:
        return
    pending_count = np.count_nonzero(batch.packets.sent_s > batch.complete_until_s)
    if batch.epoch == source.epoch:
        pending_count += source.tracker.count_pending(batch.complete_until_s)
    if pending_count > MAX_PENDING_PACKETS:
        raise LimitError(
            f"source {batch.source!r} has more than {MAX_PENDING_PACKETS:,} packets after its watermark; "
            "advance complete_until_s"
        )


def _select_device_rows(table: DeviceTable, rows: Ints, first: int, stop: int) -> DeviceTable:
    """Return the rows whose device maps into [`first`, `stop`), with `device` relative to `first`."""
    if not len(table):
        return table
    device = (rows - first).take(table.device)
    is_complete = find_min(device) >= 0 and find_max(device) < stop - first
    selection = slice(None) if is_complete else ((device >= 0) & (device < stop - first)).nonzero()[0]
    return table.take(selection, device=device[selection])
