"""The radio state of a site: per-device link measurements and per-cell load, as the RAN reports them."""

from itertools import chain, compress, repeat
from math import nan

import numpy as np

from airtakt.core.arrays import (
    Floats,
    Ints,
    State,
    extract_state,
    find_run_starts,
    map_previous_indices,
    merge_states,
)
from airtakt.core.reductions import find_max, has_all, has_any
from airtakt.core.state.format_1 import get_axis_labels
from airtakt.core.state.inventory_index import InventoryIndex
from airtakt.core.state.measurement_tracker import MeasurementTracker
from airtakt.core.state.rnti_bindings import MAX_ABSENCE_S, RntiBindings
from airtakt.core.state.samples import SampleBuffer
from airtakt.core.telemetry import CellLoad, Radio, Telemetry

MAX_UNBOUND = 1024
MAX_CACHED_SOURCES = 256
MAX_CACHED_LABELS = 20_000
MAX_CELLS = 4096
RADIO_TIME_CONSTANT_S = 20.0

RADIO_MEASURES = (
    "sinr_db",
    "reference_sinr_db",
    "rsrp_dbm",
    "cqi",
    "mcs",
    "rank",
    "buffer_bytes",
    "throughput_bps",
    "prbs",
    "blocks",
    "block_errors",
)
LINK_MEASURES = (*RADIO_MEASURES, "cell", "neighbour_cell")
CELL_MEASURES = ("total_prbs", "used_prbs", "urllc_prbs", "learning_prbs")
_NO_CELL_ROWS = np.array([-1]), np.array([nan], np.float32)


class NetworkState:
    """Rows of `links` are the inventory's URLLC devices and learners, then the labels in `unbound`."""

    def __init__(self) -> None:
        self.links = MeasurementTracker(LINK_MEASURES, RADIO_TIME_CONSTANT_S)
        self.loads = MeasurementTracker(CELL_MEASURES, RADIO_TIME_CONSTANT_S)
        self.sinr_samples = SampleBuffer()
        self.unbound: dict[tuple[str, str], int] = {}
        """The row of each (source, label) without a device. The oldest entries are evicted first."""
        self.cells: dict[tuple[str, int], int] = {}
        """The row of `loads` for each (source, cell). A link's `cell` measure holds this row index."""
        self.rnti_bindings = RntiBindings()
        self.has_core = False
        """Whether a batch has had `identities`."""
        self._device_names: tuple[str, ...] = ()
        self._device_row_cache: dict[tuple[str, str, str], tuple[int, ...]] = {}
        self._link_cache: dict[str, tuple[object, tuple[Ints, Ints]]] = {}
        self._cell_row_cache: dict[str, tuple[Ints, Floats]] = {}
        """By source, its cell IDs in ascending order and their rows of `loads`."""

    def apply_inventory(self, roster: InventoryIndex) -> None:
        """Apply an inventory change. A newly bound label's measurements move to its device."""
        device_names = roster.names[: roster.first_sensor]
        bound = {key: names for key in self.unbound if (names := roster.find_link_devices(*key))}
        still_unbound = [key for key in self.unbound if key not in bound]
        previous_indices = map_previous_indices(
            [*self._device_names, *self.unbound], [*device_names, *still_unbound]
        )
        for key, names in bound.items():
            rows = [row for name in names if (row := roster.rows[name]) < roster.first_sensor]
            previous_indices[rows] = self.unbound[key]
        self._reindex_links(device_names, still_unbound, previous_indices)
        self.sinr_samples.clear()
        self._device_row_cache.clear()
        self.rnti_bindings.apply_inventory(roster)

    def add_reports(self, batch: Telemetry, inventory: InventoryIndex, source_number: int) -> None:
        """Record the cell load of `batch`, and each radio report for every device on its UE."""
        if len(batch.cells):
            self.add_load(batch.cells, batch.source, source_number)
        if batch.ran_restarted:
            self._update_unbound([], {key for key in self.unbound if key[0] == batch.source})
        self.has_core |= bool(batch.identities)
        self.rnti_bindings.add_reports(batch, inventory)
        label_indices, link_rows = self._assign_link_rows(batch, inventory)
        if len(batch.radio) and len(radio := select_radio_rows(batch.radio, label_indices, link_rows)):
            self.add_radio(radio, batch.source, source_number)
        if batch.identities and self.unbound:  # Each reconnect leaves an RNTI that was not yet confirmed.
            self._remove_departed_labels(batch, source_number)

    def _assign_link_rows(self, batch: Telemetry, inventory: InventoryIndex) -> tuple[Ints, Ints]:
        """Return pairs of an index into `batch.names`, in ascending order, and a row of `links`."""
        cached = self._link_cache.get(batch.source)
        if cached and cached[0] == (batch.names, batch.identities):
            return cached[1]
        rows_by_label = self._find_device_rows(batch, inventory)
        unknown = {(batch.source, batch.names[i]): i for i, rows in enumerate(rows_by_label) if not rows}
        # Earlier reports of a label that the core now identifies may belong to another UE.
        identified = set(compress(batch.names, rows_by_label))
        self._update_unbound(
            list(unknown), {key for key in self.unbound if key[0] == batch.source and key[1] in identified}
        )
        for key, index in unknown.items():
            rows_by_label[index] = (self.unbound.get(key, -1),)
        link_rows = np.fromiter(chain.from_iterable(rows_by_label), np.int32)
        label_indices = np.repeat(np.arange(len(rows_by_label)), list(map(len, rows_by_label)))
        label_indices, link_rows = label_indices[link_rows >= 0], link_rows[link_rows >= 0]
        if len(self._link_cache) >= MAX_CACHED_SOURCES:
            self._link_cache.clear()
        self._link_cache[batch.source] = ((batch.names, batch.identities), (label_indices, link_rows))
        return label_indices, link_rows

    def _find_device_rows(self, batch: Telemetry, inventory: InventoryIndex) -> list[tuple[int, ...]]:
        """Return the link rows of each label's devices; -1 for a sensor, which has its own band."""
        known, rows_by_label = self._device_row_cache, []
        if len(known) > MAX_CACHED_LABELS:
            known.clear()
        for key in zip(repeat(batch.source), batch.names, batch.identities or repeat("")):
            if (rows := known.get(key)) is None:
                names = inventory.find_link_devices(*key)
                rows = known[key] = tuple(
                    row if (row := inventory.rows[name]) < inventory.first_sensor else -1 for name in names
                )
                for name in names:
                    self.rnti_bindings.expiry_reasons.pop(name, None)
            rows_by_label.append(rows)
        return rows_by_label

    def _remove_departed_labels(self, batch: Telemetry, source_number: int) -> None:
        """Remove the source's unbound labels that have had no report for `MAX_ABSENCE_S`."""
        records = self.links.records[len(self._device_names) :]
        is_departed = (records["source"].max(axis=1) == source_number) & (
            records["newest_s"].max(axis=1) < batch.complete_until_s - MAX_ABSENCE_S
        )
        if is_departed.any():
            self._update_unbound([], set(compress(self.unbound, is_departed.tolist())))

    def _update_unbound(self, added: list[tuple[str, str]], removed: set[tuple[str, str]]) -> None:
        keys = [key for key in dict.fromkeys([*self.unbound, *added]) if key not in removed][-MAX_UNBOUND:]
        if keys != list(self.unbound):
            previous_rows = np.array([self.unbound.get(key, -1) for key in keys], np.intp)
            previous_indices = np.append(np.arange(len(self._device_names)), previous_rows)
            self._reindex_links(self._device_names, keys, previous_indices)

    def add_radio(self, radio: Radio, source: str, source_number: int) -> None:
        """Record `radio`, whose `device` column holds rows of `links`."""
        flat_index = radio.device * 2 + radio.direction
        cells = self._allocate_cell_rows(source, np.array([radio.cell, radio.neighbour_cell]))
        values = np.array([*(getattr(radio, name) for name in RADIO_MEASURES), *cells], np.float32)
        self.links.add(flat_index, radio.end_s, values, source_number)
        self.sinr_samples.add(flat_index, radio.sinr_db)

    def add_load(self, load: CellLoad, source: str, source_number: int) -> None:
        """Record `load`. Cells beyond `MAX_CELLS` are ignored."""
        row = self._allocate_cell_rows(source, load.cell)
        if has_any(is_ignored := np.isnan(row)):
            load, row = load.take(~is_ignored), row[~is_ignored]
        values = np.array([getattr(load, name) for name in CELL_MEASURES])
        self.loads.add(row.astype(int) * 2 + load.direction, load.end_s, values, source_number)

    def get_cell_rows(self, measure: str = "cell") -> Ints:
        """Return each link's serving cell (or `neighbour_cell`) as a row of `loads`; -1 if not reported."""
        cell = self.links.get_last(measure)
        return np.fmax(np.fmax(cell[:, 0], cell[:, 1]), -1.0).astype(np.intp)

    def export_state(self) -> State:
        """Return a copy of the measurements, without unbound labels. Keys are part of the state format."""
        return {
            "links": self.links.records[: len(self._device_names)].copy(),
            "loads": self.loads.records.copy(),
            "link_measures": np.array(self.links.measures, str),
            "cell_measures": np.array(self.loads.measures, str),
            "cell_sources": np.array([source for source, _ in self.cells], str),
            "cell_numbers": np.array([number for _, number in self.cells], int),
            "has_core": np.array(self.has_core),
            **merge_states(rnti_bindings=self.rnti_bindings.export_state()),
        }

    def restore(self, state: State, names: tuple[str, ...]) -> None:
        """Restore exported state, whose link rows belong to `names`. Call `apply_inventory` afterwards."""
        self._device_names, self.unbound = names, {}
        self.links.restore(state["links"], get_axis_labels(state, "link_measures"))
        self.loads.restore(state["loads"], get_axis_labels(state, "cell_measures"))
        self.has_core = bool(state.get("has_core", False))
        self.rnti_bindings.restore(extract_state(state, "rnti_bindings"))
        keys = zip(state["cell_sources"].tolist(), state["cell_numbers"].tolist(), strict=True)
        self.cells = {key: row for row, key in enumerate(keys)}
        self._cell_row_cache.clear()

    def _reindex_links(
        self, device_names: tuple[str, ...], unbound: list[tuple[str, str]], previous_indices: Ints
    ) -> None:
        self.links.reindex(previous_indices)
        self._link_cache.clear()
        self._device_names, self.unbound = (
            device_names,
            {key: row for row, key in enumerate(unbound, len(device_names))},
        )

    def _allocate_cell_rows(self, source: str, cell: Ints) -> Floats:
        """Return the `loads` rows of `cell`, allocating new ones; NaN if unreported or over the limit."""
        numbers, rows = self._cell_row_cache.get(source, _NO_CELL_ROWS)
        if not has_all(numbers.take(indices := numbers.searchsorted(cell), mode="clip") == cell):
            numbers = np.sort(np.append(numbers, cell))
            numbers = numbers[find_run_starts(numbers)]  # Several times faster than np.unique.
            for number in numbers.tolist():
                if number >= 0 and len(self.cells) < MAX_CELLS:
                    self.cells.setdefault((source, number), len(self.cells))
            if (row_count := len(self.loads.records)) < len(self.cells):
                self.loads.reindex(map_previous_indices(range(row_count), range(len(self.cells))))
            rows = np.array(
                [self.cells.get((source, number), nan) for number in numbers.tolist()], np.float32
            )
            if len(self._cell_row_cache) >= MAX_CACHED_SOURCES:
                self._cell_row_cache.clear()
            if len(numbers) <= MAX_CELLS:
                self._cell_row_cache[source] = numbers, rows
            indices = numbers.searchsorted(cell)
        return rows.take(indices)


def select_radio_rows(radio: Radio, label_indices: Ints, devices: Ints) -> Radio:
    """Return one copy of each report for each entry of the sorted `label_indices` that equals its `device`.

    The copy's `device` is the corresponding entry of `devices`.
    """
    counts = np.bincount(label_indices, minlength=find_max(radio.device) + 1)
    if has_all(counts == 1):
        return radio.take(slice(None), device=devices.take(radio.device))
    copies = counts[radio.device]
    rows = np.repeat(np.arange(len(radio)), copies)
    offsets = np.arange(len(rows)) - np.repeat(np.cumsum(copies) - copies, copies)
    return radio.take(rows, device=devices[(np.cumsum(counts) - counts)[radio.device[rows]] + offsets])
