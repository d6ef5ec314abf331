"""Joins RAN reports with the core's UE contexts. Has no clock and no I/O: times are passed in.

NGAP IDs and RNTIs are reused, so one poll cannot identify a report. A batch is held until the next poll, and
a label is identified only if the same connection was listed both before the report was generated and after
it arrived. The identity is attached to that batch alone.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

import numpy as np

from airtakt.adapters.identity.core_view import CoreSnapshot, CoreView, update_first_seen
from airtakt.adapters.identity.ocudu_log import LoggedConnection
from airtakt.adapters.identity.reasons import UnresolvedReason
from airtakt.adapters.identity.settings import GnbSettings
from airtakt.core.arrays import Ints
from airtakt.core.clock_offset import ClockOffset
from airtakt.core.labels import is_rnti_label, parse_rnti
from airtakt.core.telemetry import Telemetry

MAX_REPORT_DELAY_S = 1.0
"""The assumed bound on the delay of a source's fastest recent report."""
MAX_REPORT_AGE_S = 10.0
CONFLICT_WINDOW_S = 1.5
"""Two labels with the same key within this time conflict. Exceeds the report period of the supported RANs."""
MAX_HOLD_S = 10.0
MAX_HELD_ROWS = 1_000_000
BATCH_OVERHEAD_ROWS = 100
MAX_ADDRESSES = 16
SOURCE_TIMEOUT_S = 30.0

_DEFAULT_GNB = GnbSettings()


class LabelResult(NamedTuple):
    """The outcome of the join for one label."""

    identity: str
    """An entry of `Telemetry.identities`; empty if `reason` is set."""
    reason: UnresolvedReason | None = None
    imsi_label: str = ""
    """The subscriber that `reason` concerns, if known."""


@dataclass
class _RanSource:
    """The join's state for one epoch of a source."""

    epoch: int
    clock: ClockOffset = field(default_factory=ClockOffset)
    received_s: float = -inf
    has_ended: bool = False
    last_labels: dict[int, tuple[str, float, float]] = field(default_factory=dict)
    """The last label with each key, and the arrival times of its first and last report."""
    conflicts_s: dict[int, float] = field(default_factory=dict)
    """The last time at which two labels had each key."""

    def register_keys(self, labels: Iterable[str], keys: Iterable[int]) -> float:
        """Record the batch that arrived at `received_s`. Return when its oldest connection first arrived."""
        oldest_s = now_s = self.received_s
        recent = {key: last for key, last in self.last_labels.items() if now_s - last[2] <= SOURCE_TIMEOUT_S}
        self.conflicts_s = {key: at_s for key, at_s in self.conflicts_s.items() if now_s - at_s <= MAX_HOLD_S}
        for label, key in zip(labels, keys, strict=True):
            last_label, first_s, last_s = recent.get(key) or (label, now_s, now_s)
            if last_label != label:
                first_s = now_s
                if now_s - last_s <= CONFLICT_WINDOW_S:
                    self.conflicts_s[key] = now_s
            recent[key] = (label, first_s, now_s)
            if first_s < oldest_s:
                oldest_s = first_s
        self.last_labels = recent
        return oldest_s


class _HeldBatch(NamedTuple):
    batch: Telemetry
    received_s: float
    source: _RanSource | None = None
    """None for a batch that needs no join, and is held to preserve the order of its source."""
    keys: tuple[int, ...] = ()
    """Each label's RNTI if the source has a log, otherwise its RAN UE NGAP ID; -1 if there is none."""
    running_since_s: float = inf
    """A time from which the gNB process that generated the batch is known to have been running."""


class IdentityJoin:
    """Adds `Telemetry.identities` to the batches of one site. Times are seconds on one monotonic clock."""

    def __init__(self, gnbs: Mapping[str, GnbSettings]) -> None:
        self.core = CoreView()
        self.results: dict[str, dict[str, LabelResult]] = {}
        """The outcome for each label of each source's last batch with radio reports."""
        self._gnbs = gnbs
        self._is_core_available, self._poll_started_s = False, -inf
        self._sources: dict[str, _RanSource] = {}
        self._logs: dict[str, Mapping[int, LoggedConnection]] = {}
        self._logged_since_s: dict[str, dict[LoggedConnection, float]] = {}
        self._held: deque[_HeldBatch] = deque()
        self._held_row_count = 0

    def submit_batch(self, batch: Telemetry, now_s: float) -> list[Telemetry]:
        """Return the batches to ingest now, in order: `batch` unless it is held, and any held too long."""
        if source := self._sources.get(batch.source):
            source.has_ended |= batch.final and batch.epoch == source.epoch
        entry = _HeldBatch(batch, now_s)
        if len(batch.radio) and not batch.identities and any(map(is_rnti_label, batch.names)):
            entry = self._register_batch(batch, now_s)
        is_behind_others = any(held.batch.source == batch.source for held in self._held)
        if max(entry.keys, default=-1) < 0 and not is_behind_others:
            return [self._identify_batch(entry, UnresolvedReason.NO_NGAP_ID)]
        self._held.append(entry)
        self._held_row_count += batch.row_count + BATCH_OVERHEAD_ROWS
        released = []
        while self._held and (
            now_s - self._held[0].received_s > MAX_HOLD_S or self._held_row_count > MAX_HELD_ROWS
        ):
            released.append(self._release_oldest(UnresolvedReason.LATE_REPORT))
        return released

    def apply_poll(
        self,
        snapshot: CoreSnapshot | None,
        logs: Mapping[str, Mapping[int, LoggedConnection]],
        started_s: float,
        finished_s: float,
    ) -> None:
        """Apply a poll that read the core (None if that failed) and each source's log, by RNTI."""
        self._is_core_available, self._logs, self._poll_started_s = (
            snapshot is not None,
            dict(logs),
            started_s,
        )
        if snapshot:
            self.core.update(snapshot, started_s, finished_s)
        self._logged_since_s = {
            name: update_first_seen(self._logged_since_s.get(name, {}), connections.values(), finished_s)
            for name, connections in logs.items()
        }
        for name, source in list(self._sources.items()):
            if started_s - source.received_s > SOURCE_TIMEOUT_S:
                del self._sources[name]
                self.results.pop(name, None)

    def prepare_batch(self) -> bool:
        """Identify the oldest batch if it arrived before the last poll started. Return whether it did.

        The batch stays held, so that a caller can yield before `release_batch` without reordering a source.
        """
        if not self._held or self._held[0].received_s >= self._poll_started_s:
            return False
        failure = None if self._is_core_available else UnresolvedReason.AMF_UNAVAILABLE
        self._held[0] = _HeldBatch(self._identify_batch(self._held[0], failure), self._held[0].received_s)
        return True

    def release_batch(self) -> Telemetry | None:
        """Return the oldest batch that arrived before the last poll started, or None."""
        return self._release_oldest(None) if self.prepare_batch() else None

    def release_all(self) -> list[Telemetry]:
        """Return all held batches without identities."""
        return [self._release_oldest(UnresolvedReason.LATE_REPORT) for _ in range(len(self._held))]

    def explain_labels(self, labels: Iterable[str]) -> dict[str, UnresolvedReason]:
        """Return, for each `imsi:` or `ip:` label, why no report would be attributed to it."""
        if not self._is_core_available:
            return dict.fromkeys(labels, UnresolvedReason.AMF_UNAVAILABLE)
        # A reason without a subscriber, stored under the empty label, may concern any connected UE.
        by_imsi = {"": UnresolvedReason.NOT_REPORTED} | {
            result.imsi_label: result.reason or UnresolvedReason.CONFIRMING
            for results in self.results.values()
            for result in results.values()
            if result.reason != UnresolvedReason.UNKNOWN_CONNECTION
        }
        return {
            label: ue
            if isinstance(ue := self.core.find_ue(label), UnresolvedReason)
            else by_imsi.get(ue.imsi_label, by_imsi[""])
            for label in labels
        }

    def _register_batch(self, batch: Telemetry, now_s: float) -> _HeldBatch:
        source = self._sources.get(batch.source)
        if source is None or source.epoch != batch.epoch or source.has_ended:
            source = self._sources[batch.source] = _RanSource(batch.epoch)
        source.received_s, source.has_ended = now_s, batch.final
        source.clock.add_sample(float(batch.radio.end_s.max()), now_s)
        keys: list[int] = (
            list(map(parse_rnti, batch.names))
            if self._gnbs.get(batch.source, _DEFAULT_GNB).log
            else _get_label_ids(batch, batch.radio.ran_ue_id).tolist()
        )
        return _HeldBatch(batch, now_s, source, tuple(keys), source.register_keys(batch.names, keys))

    def _release_oldest(self, failure: UnresolvedReason | None) -> Telemetry:
        entry = self._held.popleft()
        self._held_row_count -= entry.batch.row_count + BATCH_OVERHEAD_ROWS
        return self._identify_batch(entry, failure)

    def _identify_batch(self, entry: _HeldBatch, failure: UnresolvedReason | None) -> Telemetry:
        batch = entry.batch
        if entry.source is None:
            if not batch.names:
                self.results.pop(batch.source, None)
            return batch
        outcome = failure or self._join_labels(entry, entry.source)
        results = (
            [LabelResult("", outcome)] * len(batch.names)
            if isinstance(outcome, UnresolvedReason)
            else outcome
        )
        self.results[batch.source] = dict(zip(batch.names, results, strict=True))
        return replace(batch, identities=tuple([result.identity for result in results]))

    def _join_labels(self, entry: _HeldBatch, source: _RanSource) -> list[LabelResult] | UnresolvedReason:
        batch, core = entry.batch, self.core
        gnb = self._gnbs.get(batch.source, _DEFAULT_GNB)
        generated_s = float(batch.radio.end_s.min()) + source.clock.offset_s - MAX_REPORT_DELAY_S
        # The backlog of a source that has ended contains no recent report to measure its age against.
        if source.has_ended or generated_s < entry.received_s - MAX_REPORT_AGE_S:
            return UnresolvedReason.LATE_REPORT
        has_other_source = any(
            name != batch.source and not other.has_ended for name, other in self._sources.items()
        )
        cells = core.find_cells(gnb, is_only_source=not has_other_source)
        if isinstance(cells, UnresolvedReason):
            return cells
        log, logged_since_s = self._logs.get(batch.source, {}), self._logged_since_s.get(batch.source, {})

        # After a power loss, the AMF keeps the old process's contexts, whose RAN IDs a new one reuses.
        is_process_listed = core.has_listed_gnb_once(gnb, entry.running_since_s, generated_s)

        def join_label(key: int, amf_ue_id: int) -> LabelResult:
            ran_ue_id, since_s = key, -inf
            if gnb.log:
                if (logged := log.get(key)) is None:
                    return LabelResult("", UnresolvedReason.NOT_IN_LOG)
                ran_ue_id, amf_ue_id, since_s = logged.ran_ue_id, logged.amf_ue_id, logged_since_s[logged]
            if ran_ue_id < 0:
                return LabelResult("", UnresolvedReason.UNKNOWN_CONNECTION)
            ues = [
                ue
                for ue in core.ues_by_ran_id.get(ran_ue_id, ())
                if ue.cell_identity in cells and amf_ue_id in (-1, ue.amf_ue_id)
            ]
            if not ues:
                return LabelResult("", UnresolvedReason.UNKNOWN_CONNECTION)
            imsi_label = ues[0].imsi_label
            if len(ues) > 1 or source.conflicts_s.get(key, -inf) >= entry.received_s:
                return LabelResult("", UnresolvedReason.AMBIGUOUS_CONNECTION, imsi_label)
            if max(since_s, core.ue_since_s[ues[0]]) > generated_s or (
                amf_ue_id < 0 and not is_process_listed
            ):
                return LabelResult("", UnresolvedReason.CONFIRMING, imsi_label)
            identity = imsi_label
            for ip_label, assigned_s in core.addresses_by_imsi.get(imsi_label, [])[:MAX_ADDRESSES]:
                if assigned_s <= generated_s:
                    identity += f" {ip_label}"
            return LabelResult(identity, None, imsi_label)

        return list(map(join_label, entry.keys, _get_label_ids(batch, batch.radio.amf_ue_id).tolist()))


def _get_label_ids(batch: Telemetry, ids: Ints) -> Ints:
    """Return the value of the radio column `ids` for each label; -2 if its rows disagree."""
    by_label = np.full(len(batch.names), -1)
    by_label[batch.radio.device] = ids
    by_label[batch.radio.device[by_label[batch.radio.device] != ids]] = -2
    return by_label
