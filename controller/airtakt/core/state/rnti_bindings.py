"""Detects when an RNTI that is bound to a device may have been assigned to another UE."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import State, argsort_by_key_and_time, find_run_bounds
from airtakt.core.state.inventory_index import InventoryIndex
from airtakt.core.telemetry import MIN_WALL_CLOCK_S, Telemetry

MAX_ABSENCE_S = 10.0
MAX_ABSENCE_WITH_NGAP_ID_S = 60.0
"""An unchanged NGAP ID confirms the connection, and OpenAirInterface has no new report for a silent UE."""
MAX_SOURCE_RESTART_S = 5.0
"""Assumed to be less than a gNB needs to restart and admit a UE."""
MIN_ABSENT_REPORTS = 3
MAX_SOURCES = 256

RNTI_ABSENT = "rnti_absent"
NGAP_ID_CHANGED = "ngap_id_changed"
GNB_RESTARTED = "gnb_restarted"
EXPIRY_REASONS = {
    RNTI_ABSENT: "its RNTI was no longer reported",
    NGAP_ID_CHANGED: "its RNTI was assigned to another connection",
    GNB_RESTARTED: "the gNB or its source restarted",
}


@dataclass(frozen=True, slots=True)
class ExpiredLabel:
    """An RNTI label of `source` that no longer identifies its devices."""

    source: str
    label: str
    reason: str
    """A key of `EXPIRY_REASONS`."""


class _LastReport(NamedTuple):
    epoch: int
    end_s: float
    interval_s: float
    ran_ue_id: int


class _LabelReports(NamedTuple):
    """A summary of one label's reports in one batch."""

    first_s: float
    max_gap_s: float
    has_id_change: bool
    last: _LastReport


class RntiBindings:
    """The last report of each bound RNTI label, and the devices whose binding has expired."""

    def __init__(self) -> None:
        self.expiry_reasons: dict[str, str] = {}
        """By device name, until the device is bound or identified again."""
        self._last_reports: dict[str, dict[str, _LastReport]] = {}
        """By source, then label."""

    def find_expired(self, batch: Telemetry, inventory: InventoryIndex) -> tuple[ExpiredLabel, ...]:
        """Return the bound labels that must expire before `batch` is ingested."""
        if not inventory.rnti_bindings:
            return ()
        last_reports = self._last_reports.get(batch.source, {})
        if batch.ran_restarted:
            reported_elsewhere = {
                label
                for source, reports in self._last_reports.items()
                if source != batch.source
                for label in reports
            }
            labels = {
                label
                for source, label in inventory.rnti_bindings
                if source == batch.source or not (source or label in reported_elsewhere)
            }
            return tuple(
                ExpiredLabel(batch.source, label, GNB_RESTARTED) for label in sorted({*labels, *last_reports})
            )
        current = dict(_summarize_reports(batch, inventory))
        now_s = float(batch.radio.end_s.max()) if len(batch.radio) else batch.complete_until_s
        absent = _LabelReports(now_s, 0.0, False, _LastReport(batch.epoch, now_s, 0.0, -1))
        return tuple(
            ExpiredLabel(batch.source, label, reason)
            for label in {**last_reports, **current}
            if (reason := _find_expiry_reason(last_reports.get(label), current.get(label, absent)))
        )

    def add_reports(self, batch: Telemetry, inventory: InventoryIndex) -> None:
        """Record the last report of each bound label in `batch`."""
        if not inventory.rnti_bindings:
            return
        last_reports = self._last_reports.pop(batch.source, {})
        for label, previous in last_reports.items():
            if previous.epoch != batch.epoch and previous.end_s < MIN_WALL_CLOCK_S:
                last_reports[label] = previous._replace(epoch=batch.epoch, end_s=batch.complete_until_s)
        for label, reports in _summarize_reports(batch, inventory):
            previous = last_reports.get(label, reports.last)
            if reports.last.end_s >= previous.end_s or reports.last.epoch != previous.epoch:
                ran_ue_id = reports.last.ran_ue_id if reports.last.ran_ue_id >= 0 else previous.ran_ue_id
                last_reports[label] = reports.last._replace(ran_ue_id=ran_ue_id)
        if last_reports:
            self._last_reports[batch.source] = last_reports
        if len(self._last_reports) > MAX_SOURCES:
            del self._last_reports[next(iter(self._last_reports))]

    def apply_inventory(self, inventory: InventoryIndex) -> None:
        """Discard the state of labels that are no longer bound, and of removed or rebound devices."""
        self._last_reports = {
            source: {label: last for label, last in reports.items() if inventory.has_rnti(source, label)}
            for source, reports in self._last_reports.items()
        }
        rebound = {name for names in inventory.rnti_bindings.values() for name in names}
        self.expiry_reasons = {
            name: reason
            for name, reason in self.expiry_reasons.items()
            if name in inventory.devices and name not in rebound
        }

    def export_state(self) -> State:
        """Return a copy of the state. The keys are part of the state format."""
        keys = [(source, label) for source, reports in self._last_reports.items() for label in reports]
        reports = [self._last_reports[source][label] for source, label in keys]
        return {
            "expiry_reasons": np.array(list(self.expiry_reasons.items()), str),
            "labels": np.array(keys, str),
            "epoch": np.array([report.epoch for report in reports], np.int64),
            "end_s": np.array([report.end_s for report in reports], float),
            "interval_s": np.array([report.interval_s for report in reports], float),
            "ran_ue_id": np.array([report.ran_ue_id for report in reports], np.int64),
        }

    def restore(self, state: State) -> None:
        """Restore the result of `export_state`. An empty `state` gives the initial state."""
        self.expiry_reasons, self._last_reports = {}, {}
        if state:
            self.expiry_reasons.update(state["expiry_reasons"].tolist())
            columns = (state[key].tolist() for key in ("labels", "epoch", "end_s", "interval_s", "ran_ue_id"))
            for (source, label), *fields in zip(*columns, strict=True):
                self._last_reports.setdefault(source, {})[label] = _LastReport(*fields)


def _summarize_reports(batch: Telemetry, inventory: InventoryIndex) -> Iterator[tuple[str, _LabelReports]]:
    radio = batch.radio
    if not len(radio):
        return
    is_bound = np.array([inventory.has_rnti(batch.source, label) for label in batch.names])
    rows = is_bound[radio.device].nonzero()[0]
    if not len(rows):
        return
    rows = rows[argsort_by_key_and_time(radio.device[rows], radio.end_s[rows])]
    device, end_s, ran_ue_id = radio.device[rows], radio.end_s[rows], radio.ran_ue_id[rows]
    first, last = find_run_bounds(device)
    gap_s = np.diff(end_s, prepend=0)
    gap_s[first] = 0
    max_id = np.maximum.reduceat(ran_ue_id, first)
    min_id = np.minimum.reduceat(np.where(ran_ue_id < 0, max_id.max(), ran_ue_id), first)
    columns = (
        *(device[first], end_s[first], np.maximum.reduceat(gap_s, first), min_id < max_id),
        *(end_s[last], radio.interval_s[rows[last]], max_id),
    )
    for index, first_s, max_gap_s, has_id_change, *last_report in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        yield (
            batch.names[index],
            _LabelReports(first_s, max_gap_s, has_id_change, _LastReport(batch.epoch, *last_report)),
        )


def _find_expiry_reason(previous: _LastReport | None, current: _LabelReports) -> str:
    """Return a key of `EXPIRY_REASONS`, or an empty string if the reports belong to one connection."""
    previous = previous or current.last._replace(end_s=current.first_s)
    has_id, is_same_epoch = previous.ran_ue_id >= 0, previous.epoch == current.last.epoch
    if current.has_id_change or (has_id and current.last.ran_ue_id not in (-1, previous.ran_ue_id)):
        return NGAP_ID_CHANGED
    gap_s = current.first_s - previous.end_s
    if not is_same_epoch and previous.end_s < MIN_WALL_CLOCK_S:
        # The gap is unknown. Of the supported RANs, only OpenAirInterface has no wall clock. Its RNTIs are
        # random, so an RNTI with an unchanged NGAP ID is the same connection.
        if not has_id:
            return GNB_RESTARTED
        gap_s = 0.0
    min_absence_s = MIN_ABSENT_REPORTS * previous.interval_s
    if not is_same_epoch and abs(gap_s) > max(MAX_SOURCE_RESTART_S, min_absence_s):
        return GNB_RESTARTED
    max_absence_s = max(MAX_ABSENCE_WITH_NGAP_ID_S if has_id else MAX_ABSENCE_S, min_absence_s)
    return RNTI_ABSENT if max(gap_s, current.max_gap_s) > max_absence_s else ""
