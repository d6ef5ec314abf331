"""The measurements and rounds that calibration uses, from a recording or from a replay on the twin."""

from bisect import bisect_right
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.events import (
    BindingExpiry,
    Event,
    FinishedRound,
    InventoryChange,
    PlannedRound,
    SiteState,
    StartedRound,
    apply_event,
)
from airtakt.core.inventory import Device, Role
from airtakt.core.rounds import Plan, RoundOutcome, RoundRequest
from airtakt.core.state.inventory_index import InventoryIndex
from airtakt.core.state.network import select_radio_rows
from airtakt.core.state.site import get_flow_identity
from airtakt.core.telemetry import STATE_CHANGE, CellLoad, Packets, Radio, Telemetry, Transfers
from airtakt_twin.calibration.flow_counters import FlowCounters
from airtakt_twin.calibration.tail import RowBuffer

MAX_ROUNDS = 200
MAX_CELL_S = 1000.0
"""Limit on the cost of a replay: the total round duration in seconds times the cell count."""
MIN_ROUNDS = 10
"""This many rounds are retained regardless of `MAX_CELL_S`."""
MAX_REPLAYED_PAUSE_S = 1.0
"""A replay shortens longer pauses."""
PLACEHOLDER_LEARNER_COUNT = 4

DeviceRows = TypeVar("DeviceRows", Packets, Radio, Transfers)
_CELL_COLUMNS = ("cell", "neighbour_cell")


class CalibrationRound(NamedTuple):
    """A finished round with its request and plan."""

    number: int
    """The 1-based position of the plan in the recording."""
    request: RoundRequest
    plan: Plan
    outcome: RoundOutcome

    @property
    def duration_s(self) -> float:
        """The round's delay in seconds, excluding the pause before it."""
        return max(self.outcome.delay_s - self.plan.start_after_s, 1e-3)

    @property
    def replayed_pause_s(self) -> float:
        """The pause in seconds that precedes the round in a replay."""
        return min(self.plan.start_after_s, MAX_REPLAYED_PAUSE_S)


@dataclass(frozen=True, kw_only=True, eq=False)
class CalibrationWindow:
    """The last part of a recording. In its tables, `device` indexes `devices` and `cell` indexes `cells`."""

    devices: tuple[Device, ...]
    """URLLC devices, then learners."""
    cells: tuple[str, ...]
    cell_ids: tuple[int, ...]
    """The reported number of each cell, which is unique within its source."""
    rounds: tuple[CalibrationRound, ...]
    radio: Radio
    loads: CellLoad
    packets: Packets
    transfers: Transfers
    transfer_rounds: Ints
    """The number of the last plan before each transfer was reported."""
    availability: dict[tuple[str, int], float]
    """By device and direction, over the whole recording."""
    flow_totals: Floats
    """`FlowCounters.get_totals` of `devices`, over the whole recording."""
    unbound: tuple[str, ...]
    """Labels in radio reports that the inventory binds to no device."""
    unbound_radio: Radio
    """The reports of those that are not in `devices`. Its `device` indexes `unbound`."""
    placeholder_learners: tuple[str, ...]
    """Placeholder learners, if the recording has none."""

    @cached_property
    def transfer_rows(self) -> dict[tuple[int, str], int]:
        """Row indices by round and learner. A transfer belongs to the last round that selected its device."""
        selections: dict[str, list[int]] = defaultdict(list)
        for round_ in self.rounds:
            for name in round_.plan.devices:
                selections[name].append(round_.number)
        rows: dict[tuple[int, str], int] = {}
        for row, device in enumerate(self.transfers.device.tolist()):
            name = self.names[device]
            if earlier_count := bisect_right(selections[name], self.transfer_rounds[row]):
                rows.setdefault((selections[name][earlier_count - 1], name), row)
        return rows

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names of `devices`."""
        return tuple(device.name for device in self.devices)

    @property
    def first_learner(self) -> int:
        """The index of the first learner in `devices`."""
        return sum(device.role == Role.URLLC for device in self.devices)


class CalibrationData:
    """Accumulates a site's events, in order, in bounded memory."""

    def __init__(self) -> None:
        self._inventory, self._state = InventoryIndex({}), SiteState()
        """The site holds only the URLLC devices, to compute their availability."""
        self._device_names: list[str] = []
        """The device name for each number in the tables' `device`, or "" while its label is unbound."""
        self._number_by_name: dict[str, int] = {}
        self._unbound: dict[tuple[str, str], int] = {}
        """By source and label. A label's first binding also applies to its earlier measurements."""
        self._numbers_by_source: dict[str, tuple[tuple[str, ...], Ints]] = {}
        self._cells: dict[tuple[str, int], int] = {}
        self._radio, self._loads = RowBuffer(Radio()), RowBuffer(CellLoad())
        self._packets, self._transfers = RowBuffer(Packets()), RowBuffer(Transfers())
        self._flow_counters, self._plan_count = FlowCounters(), 0
        self._open_rounds: OrderedDict[tuple[str, int], tuple[int, RoundRequest, Plan]] = OrderedDict()
        self._rounds: deque[CalibrationRound] = deque(maxlen=MAX_ROUNDS)

    def add_event(self, event: Event) -> None:
        """Accumulate a recorded event. Events without measurements, devices or rounds are ignored."""
        match event:
            case Telemetry():
                self.add_telemetry(event)
            case BindingExpiry():
                self.update_inventory(event.remove_bindings(self._inventory).values())
            case InventoryChange():
                self.update_inventory(event.put, event.remove)
            case PlannedRound():
                self.add_plan(event.request, event.decision.plan)
            case StartedRound() if open_round := self._open_rounds.get((event.run, event.round)):
                self._open_rounds[event.run, event.round] = (
                    *open_round[:2],
                    event.update_plan(open_round[2]),
                )
            case FinishedRound():
                self.add_outcome(event.outcome)

    def update_inventory(self, put: Iterable[Device], remove: Iterable[str] = ()) -> None:
        """Add or replace the devices `put` and remove those named in `remove`. Raises `InputError`."""
        put, remove = tuple(put), tuple(remove)
        self._inventory = self._inventory.with_changes(put, remove)
        other_names = [device.name for device in put if device.role != Role.URLLC]
        urllc_devices = tuple(device for device in put if device.role == Role.URLLC)
        apply_event(self._state, InventoryChange(urllc_devices, (*remove, *other_names)))
        self._numbers_by_source.clear()
        for key, number in list(self._unbound.items()):
            if name := self._inventory.resolve_label(*key):
                self._device_names[number] = name
                del self._unbound[key]

    def add_telemetry(self, batch: Telemetry) -> None:
        """Accumulate the rows of `batch`, unless it is a duplicate."""
        if not self._flow_counters.apply_batch(
            self._state, replace(batch, radio=Telemetry.radio, cells=Telemetry.cells)
        ):
            return
        numbers, source, all_rows = self._get_device_numbers(batch), batch.source, slice(None)
        if len(radio := batch.radio):
            radio = select_radio_rows(radio, *self._get_link_numbers(batch, numbers))
            cells = {name: self._assign_cell_numbers(source, getattr(radio, name)) for name in _CELL_COLUMNS}
            self._radio.add(radio.take(all_rows, **cells), self._plan_count)
        if len(batch.cells):
            self._loads.add(batch.cells, self._plan_count)
        if len(packets := batch.packets.take(batch.packets.sequence != STATE_CHANGE)):
            self._packets.add(packets.take(all_rows, device=numbers[packets.device]), self._plan_count)
        if len(transfers := batch.transfers):
            self._transfers.add(transfers.take(all_rows, device=numbers[transfers.device]), self._plan_count)

    def add_plan(self, request: RoundRequest, plan: Plan) -> None:
        """Open a round, and drop the oldest open round past `MAX_ROUNDS`."""
        self._plan_count += 1
        self._flow_counters.begin_round(plan.start_after_s)
        self._open_rounds[plan.run, plan.round] = (self._plan_count, request, plan)
        if len(self._open_rounds) > MAX_ROUNDS:
            self._open_rounds.popitem(last=False)

    def add_outcome(self, outcome: RoundOutcome) -> None:
        """Close a round. An outcome without an open round is ignored."""
        if open_round := self._open_rounds.pop((outcome.run, outcome.round), None):
            self._rounds.append(CalibrationRound(*open_round, outcome))
            self._flow_counters.end_round(self._rounds[-1].duration_s)

    def build_window(self, reference: CalibrationWindow | None = None) -> CalibrationWindow:
        """Return the latest data. Given a reference window, use its devices and ignore `MAX_CELL_S`."""
        roster, rounds = self._inventory, tuple(self._rounds) if reference else self._select_latest_rounds()
        start = rounds[0].number if rounds and rounds[0].number > 1 else 0
        radio = self._radio.get_rows_since(start)[0]
        device_names, reported_numbers = list(self._device_names), set(np.unique(radio.device).tolist())
        unbound = {index: key for key, index in self._unbound.items() if index in reported_numbers}
        label_counts = Counter(label for _, label in unbound.values())
        for index, (source, label) in unbound.items():
            device_names[index] = label if label_counts[label] == 1 else f"{source}/{label}"
        unbound_names = tuple(sorted(device_names[index] for index in unbound))

        devices = [roster.devices[name] for name in roster.urllc + roster.learners]
        invented: tuple[str, ...] = ()
        if not roster.learners:
            if not unbound:
                candidate_names = (
                    f"learner-{index:02d}" for index in range(PLACEHOLDER_LEARNER_COUNT + len(roster.names))
                )
                invented = tuple(name for name in candidate_names if name not in roster.devices)[
                    :PLACEHOLDER_LEARNER_COUNT
                ]
            devices += [Device(name=name, role=Role.LEARNER) for name in unbound_names + invented]
        index_by_name = {
            device.name: index for index, device in enumerate(reference.devices if reference else devices)
        }
        indices = np.array([index_by_name.get(name, -1) for name in device_names], np.int32)

        unbound_indices = np.full(len(device_names), -1, np.int32)
        unbound_indices[sorted(unbound, key=device_names.__getitem__)] = np.arange(len(unbound))
        unbound_indices[indices >= 0] = -1

        serving = np.unique(
            radio.cell[(radio.cell >= 0) & (np.maximum(indices, unbound_indices)[radio.device] >= 0)]
        )
        renumbered = np.full(len(self._cells) + 1, -1, np.int32)
        renumbered[serving] = np.arange(len(serving))
        cells = {name: renumbered[getattr(radio, name)] for name in _CELL_COLUMNS}
        radio = radio.take(slice(None), **cells)
        cell_keys = [list(self._cells)[number] for number in serving]
        transfers, transfer_rounds = self._transfers.get_rows_since(start)
        flows = enumerate(self._state.site.availability.compute_cumulative().tolist())
        return CalibrationWindow(
            devices=reference.devices if reference else tuple(devices),
            cells=tuple(f"{source}:{cell_id}" for source, cell_id in cell_keys),
            cell_ids=tuple(cell_id for _, cell_id in cell_keys),
            rounds=rounds,
            radio=_reindex_devices(radio, indices),
            loads=self._loads.get_rows_since(start)[0],
            packets=_reindex_devices(self._packets.get_rows_since(0)[0], indices),
            transfers=_reindex_devices(transfers, indices),
            transfer_rounds=transfer_rounds[indices[transfers.device] >= 0],
            availability={
                get_flow_identity(self._state.site, flow): availability
                for flow, availability in flows
                if availability == availability
            },
            flow_totals=self._flow_counters.get_totals(tuple(index_by_name)),
            unbound=unbound_names,
            unbound_radio=_reindex_devices(radio, unbound_indices),
            placeholder_learners=invented,
        )

    def _select_latest_rounds(self) -> tuple[CalibrationRound, ...]:
        """Select the rounds since the last change of model size or the last round with a removed learner."""
        retained: list[CalibrationRound] = []
        cost = 0.0
        for round_ in reversed(self._rounds):
            cost += (round_.duration_s + round_.replayed_pause_s) * max(len(self._cells), 1)
            if (
                (cost > MAX_CELL_S and len(retained) >= MIN_ROUNDS)
                or round_.request.model_bytes != self._rounds[-1].request.model_bytes
                or not self._inventory.learner_index.keys() >= set(round_.plan.devices)
            ):
                break
            retained.append(round_)
        return tuple(sorted(retained, key=lambda round_: round_.number))

    def _get_device_numbers(self, batch: Telemetry) -> Ints:
        cached = self._numbers_by_source.get(batch.source)
        if cached is None or cached[0] != batch.names:
            numbers = [self._assign_device_number(batch.source, label) for label in batch.names]
            cached = self._numbers_by_source[batch.source] = (batch.names, np.array(numbers, np.int32))
        return cached[1]

    def _get_link_numbers(self, batch: Telemetry, numbers: Ints) -> tuple[Ints, Ints]:
        """Return pairs of a label's index and the number of a device on its UE, or its entry in `numbers`."""
        pairs = []
        for index, (label, identity) in enumerate(zip_longest(batch.names, batch.identities, fillvalue="")):
            names = self._inventory.find_link_devices(batch.source, label, identity)
            link_numbers = [self._assign_device_number("", name) for name in names] or [numbers[index]]
            pairs += [(index, number) for number in link_numbers]
        label_indices, link_numbers_by_pair = np.array(pairs, np.int32).T
        return label_indices, link_numbers_by_pair

    def _assign_device_number(self, source: str, label: str) -> int:
        name, next_number = self._inventory.resolve_label(source, label), len(self._device_names)
        number = (
            self._number_by_name.setdefault(name, next_number)
            if name
            else self._unbound.setdefault((source, label), next_number)
        )
        if number == next_number:
            self._device_names.append(name or "")
        return number

    def _assign_cell_numbers(self, source: str, cells: Ints) -> Ints:
        distinct, indices = np.unique(cells, return_inverse=True)
        numbers = [
            self._cells.setdefault((source, cell), len(self._cells)) if cell >= 0 else -1
            for cell in distinct.tolist()
        ]
        return np.array(numbers, np.int32)[indices]


def _reindex_devices(rows: DeviceRows, indices: Ints) -> DeviceRows:
    device = indices[rows.device]
    return rows.take(device >= 0, device=device[device >= 0])
