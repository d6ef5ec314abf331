"""A site hosted by the daemon. Every event except telemetry is journaled before it is applied."""

from contextlib import suppress
from dataclasses import replace
from math import inf, nan
from time import monotonic, time

import numpy as np
import orjson
import structlog

from airtakt.core.controls import Controls
from airtakt.core.errors import InputError
from airtakt.core.events import (
    BindingExpiry,
    EndedSource,
    Event,
    FinishedRound,
    InventoryChange,
    PlannedRound,
    RoundHooks,
    SiteState,
    StartedRound,
    apply_event,
)
from airtakt.core.inventory import check_range
from airtakt.core.rounds import POLL_INTERVAL_S, Plan
from airtakt.core.state.site import Site
from airtakt.core.state.sources import Receipt
from airtakt.core.telemetry import MAX_DURATION_S, Telemetry
from airtakt.core.traffic_history import TrafficHistory
from airtakt.daemon.attachments import Attachments
from airtakt.daemon.config import Limits, SiteSettings
from airtakt.daemon.dead_sources import SourceMonitor
from airtakt.daemon.inventory import diff_inventories, has_effect, validate_change
from airtakt.daemon.metrics.round_counters import RoundCounters
from airtakt.daemon.policies import PolicySlot
from airtakt.daemon.security.ownership import Ownership
from airtakt.daemon.storage import journal
from airtakt.daemon.storage.snapshot import Snapshot, unpack_state
from airtakt.daemon.storage.store import EntryKind, JournalEntry, Store, StoreError
from airtakt.policy.controller import FALLBACK, Controller
from airtakt.v1 import controller_pb2
from airtakt.wire import convert
from airtakt.wire.event_json import decode_record, encode_json

MAX_ENTRIES_TO_REPLAY = 1_000
"""A checkpoint is due immediately after this many journal entries."""
MIN_CHECKPOINTED_PAUSE_S = 5.0
"""The debt behind a pause of this length is checkpointed at once, so that it survives a crash."""
NO_DEVICES_AFTER_S = 3.0

log = structlog.get_logger()


class HostedSite:
    """A site with its controller, policies and storage. Methods that write raise `StoreError` on failure."""

    def __init__(
        self, name: str, settings: SiteSettings, limits: Limits, store: Store, attachments: Attachments
    ) -> None:
        """Restore the site from `store`. Raises `StoreError` if its stored state is corrupt."""
        self.name, self.settings, self.limits = name, settings, limits
        self.feeds, self.recorder, self.core = attachments
        self.traffic_history = TrafficHistory()
        self.feed_failures: dict[str, str] = {}
        self.ownership = Ownership()
        self.ownership.claim_names({"source": [feed.name for feed in self.feeds]})
        self.site = Site(settings.availability_window_s)
        self.served = PolicySlot(store, name, settings.policy, shadow=False)
        self.shadow = PolicySlot(store, name, settings.shadow_policy, shadow=True)
        self.controller = Controller(self.site, FALLBACK, settings.rules)
        self.round_counters = RoundCounters(name)
        hooks = RoundHooks(self.controller.commit, self.controller.finish, self._find_plan)
        self._state = SiteState(self.site, hooks)
        self._store = store
        self._last_batch_s: dict[str, float] = {}
        self.source_monitor = SourceMonitor(name, self.site, self._last_batch_s, settings.stale_after_s)
        self._last_batch_with_devices_s: dict[str, float] = {}
        self._dirty_since_s, self._last_change_s = inf, -inf
        self._entry_count = self._inventory_entry_id = self._saved_entry_id = 0
        self._configured_inventory = InventoryChange()
        try:
            self._restore_state()
        except (KeyError, ValueError, IndexError) as error:
            raise store.make_corruption_error(f"site {name!r} cannot be restored: {error!r}") from error

    @property
    def ended_sources(self) -> set[str]:
        """The sources that have ended, and so are expected to be stale."""
        return {name for name, source in self.site.sources.items() if source.is_ended}

    @property
    def controls(self) -> Controls:
        """The hold and the maintenance windows."""
        return self._state.controls

    def get_hold_remaining_s(self) -> float:
        """Return the seconds until the hold ends: 0 without a hold, infinite for one without an end."""
        return self.controls.get_hold_remaining_s(time())

    def update_controls(self, controls: Controls) -> None:
        """Replace the hold and the maintenance windows, unless `controls` is equivalent."""
        if not controls.is_equivalent(self.controls):
            self.submit_event(controls)
            log.info("controls changed", site=self.name, hold=controls.hold, windows=len(controls.windows))

    def advance_controls(self) -> None:
        """Start and end the controls that are due by the wall clock. A failed write is retried later."""
        if self.controls.hold or self.controls.windows:
            with suppress(StoreError):
                self.update_controls(self.controls.advance_to(time()))

    def apply_config_changes(self) -> None:
        """Apply the config edits made since the last start. Changes made at run time are preserved."""
        self.served.delete_outdated_overrides()
        self.shadow.delete_outdated_overrides()
        self._record_event(InventoryChange.from_site(self.site))
        if self.controls.hold or self.controls.windows:
            self._record_event(self.controls)
        self.advance_controls()
        configured = InventoryChange(self.settings.devices, sensor_classes=self.settings.sensor_classes)
        if configured != self._configured_inventory:
            self.update_inventory(diff_inventories(self._configured_inventory, configured, self.site))
            snapshot = self.take_snapshot()
            parts = snapshot.pack_parts() | {"configured": journal.pack_inventory(configured)}
            self.write_checkpoint(snapshot, parts)

    def submit_event(self, event: Event) -> int:
        """Journal, apply and record a validated event, and return its journal entry id.

        Telemetry and rounds have their own methods, which also detect repeated requests.
        """
        entry_id = self._append_entry(*journal.encode_entry(event))
        apply_event(self._state, event)
        self._record_event(event)
        return entry_id

    def update_inventory(self, change: InventoryChange) -> None:
        """Apply `change` atomically. Raises `InputError` if it is invalid, `LimitError` past a limit."""
        if not has_effect(change, self.site):
            return
        validate_change(change, self.site, self.limits.devices)
        self._inventory_entry_id = self.submit_event(change)
        log.info("inventory changed", site=self.name, put=len(change.put), removed=len(change.remove))

    def ingest_batch(self, batch: Telemetry) -> Receipt:
        """Apply `batch` or, on a site with a core, hold it until its UEs are identified.

        Raises `LimitError` past a site limit. The receipt of a held batch is empty.
        """
        if self.core is None or self._is_duplicate(batch):
            return self.apply_batch(batch)
        receipt = Receipt()
        for ready in self.core.submit_batch(batch):
            receipt = self.apply_batch(ready)
        return receipt

    def apply_batch(self, batch: Telemetry) -> Receipt:
        """Apply and record `batch`, unless it is a duplicate. Raises `LimitError` past a site limit."""
        self._expire_bindings(batch)
        receipt = apply_event(self._state, batch)
        if not receipt.duplicate:
            now_s = monotonic()
            if receipt.late_packets < max(batch.row_count, 1):  # Discarded records do not make it fresh.
                self._last_batch_s[batch.source] = now_s
            if batch.names:
                self._last_batch_with_devices_s[batch.source] = now_s
            self.mark_dirty(urgent=batch.final)
            self._record_event(batch)
            self.traffic_history.add_batch(batch, self.site.network.unbound, now_s)
        return receipt

    def plan_round(self, message: controller_pb2.PlanRoundRequest) -> controller_pb2.Plan:
        """Plan a round, or return the stored plan of a repeated request.

        Raises `InputError` if the request is invalid, if the round was planned for a different request, or
        if a client that does not call `StartRound` asks during a hold without an end.
        """
        request, hold_s = convert.decode_request(message), self._get_planned_hold_s(message)
        if entry := self._store.find_entry(self.name, EntryKind.PLAN, request.run, request.round):
            stored_request, response = journal.unpack_plan(entry.data)
            if convert.decode_request(stored_request) != request:
                raise InputError(
                    f"round {request.round} of run {request.run!r} was planned for a different request; "
                    "use a new run name for a new job, or a new round number for a new attempt"
                )
            response.start_after_s = max(response.start_after_s, hold_s)
            return response
        self.controller.policy, self.controller.shadow = self.served.policy or FALLBACK, self.shadow.policy
        is_explicit = message.HasField("stale_sources")
        is_stale = set(message.stale_sources.names).__contains__ if is_explicit else self.is_stale
        stale_sources = tuple(filter(is_stale, self.site.sources))
        decision = self.controller.decide(request, stale_sources, hold_s)
        response = convert.encode_plan(decision.plan)
        self._append_entry(EntryKind.PLAN, journal.pack_plan(message, response), request.run, request.round)
        event = PlannedRound(request, decision, stale_sources)
        apply_event(self._state, event)
        self.mark_dirty(urgent=decision.plan.start_after_s >= MIN_CHECKPOINTED_PAUSE_S)
        self.round_counters.add_plan(decision)
        self._record_event(event)
        return response

    def start_round(self, message: controller_pb2.StartRoundRequest) -> float:
        """Return the seconds that a planned round must still wait. If that is 0, record its start.

        Raises `InputError` if the round has no stored plan or `waited_s` is out of range.
        """
        check_range("waited_s", message.waited_s, 0, MAX_DURATION_S)
        plan = self._find_plan(message.run, message.round)
        stale_sources = tuple(filter(self.is_stale, self.site.sources))
        guard_wait_s = self.controller.compute_wait_s(plan, message.waited_s, stale_sources)
        wait_s = max(guard_wait_s, self.get_hold_remaining_s())
        if wait_s == 0 and self.site.find_open_job(plan.run, plan.round):
            self.submit_event(StartedRound(plan.run, plan.round, message.waited_s))
        return wait_s

    def finish_round(self, message: controller_pb2.FinishRoundRequest) -> float:
        """Apply a round's outcome once and return its reward.

        Raises `InputError` if the round has no stored plan or the outcome contradicts the plan.
        """
        outcome = convert.decode_outcome(message)
        if entry := self._store.find_entry(self.name, EntryKind.OUTCOME, outcome.run, outcome.round):
            return nan if entry.reward is None else entry.reward
        self._find_plan_entry(outcome.run, outcome.round)  # Reject an unplanned round without writing.
        data = message.SerializeToString()
        entry_id = self._append_entry(EntryKind.OUTCOME, data, outcome.run, outcome.round)
        try:
            reward = apply_event(self._state, FinishedRound(outcome))
        except InputError:
            self._store.delete_entry(entry_id)
            raise
        with suppress(StoreError):  # The outcome is stored, and a replay recomputes its reward.
            self._store.set_reward(entry_id, reward)
        self.round_counters.add_outcome(outcome, reward)
        self._record_event(FinishedRound(outcome, reward))
        return reward

    def end_source(self, source: str) -> None:
        """Mark `source` as ended. Raises `InputError` if it has never sent a batch."""
        if source not in self.site.sources:
            raise InputError(f"there is no source {source[:40]!r}; `airtakt status` lists the sources")
        self.submit_event(EndedSource(source))
        log.info("source ended", site=self.name, source=source)

    def get_source_state(self, source: str) -> str:
        """Return the connection state as text. For a pushed source it is inferred from the batches."""
        if feed := next((feed for feed in self.feeds if feed.name == source), None):
            return self.feed_failures.get(source, feed.state)
        if source in self.ended_sources:
            return "ended"
        if self.is_stale(source):
            return ""
        without_devices_s = self._last_batch_s[source] - self._last_batch_with_devices_s.get(source, -inf)
        return "connected, no devices" if without_devices_s > NO_DEVICES_AFTER_S else "connected"

    def get_source_age_s(self, source: str) -> float:
        """Return the monotonic seconds since the last batch of `source`; infinite if none since start-up."""
        return monotonic() - self._last_batch_s.get(source, -inf)

    def is_stale(self, source: str) -> bool:
        """Return whether the last batch of `source` is older than `stale_after_s`."""
        return self.get_source_age_s(source) > self.settings.stale_after_s

    def list_source_names(self) -> list[str]:
        """Return the sorted names of the sources that have sent a batch or are configured."""
        return sorted({*self.site.sources, *(feed.name for feed in self.feeds)})

    def mark_dirty(self, *, urgent: bool = False) -> None:
        """Mark the state as needing a checkpoint, which `urgent` makes due immediately."""
        self._last_change_s = monotonic()
        self._dirty_since_s = -inf if urgent else min(self._dirty_since_s, self._last_change_s)

    @property
    def unsaved_s(self) -> float:
        """The age in seconds of the oldest change since the last checkpoint; negative if there is none."""
        return monotonic() - self._dirty_since_s

    def take_snapshot(self) -> Snapshot:
        """Copy the state for a checkpoint."""
        is_inventory_dirty = self._inventory_entry_id > self._saved_entry_id
        inventory = InventoryChange.from_site(self.site) if is_inventory_dirty else None
        self._entry_count = 0
        state = self.controller.export_state()
        state["controls"] = np.array(encode_json(self.controls).decode())
        state["owned_names"] = np.array(self.ownership.export_keys(), str)
        return Snapshot(state, inventory, self._store.last_entry_id, monotonic())

    def write_checkpoint(self, snapshot: Snapshot, parts: dict[str, bytes]) -> None:
        """Store the serialized `parts` of `snapshot`. The site may have changed since it was taken."""
        self._store.write_checkpoint(self.name, parts, snapshot.last_entry_id)
        self._saved_entry_id = snapshot.last_entry_id
        self._dirty_since_s = snapshot.created_s if self._last_change_s >= snapshot.created_s else inf

    def _get_planned_hold_s(self, message: controller_pb2.PlanRoundRequest) -> float:
        """Return the pause that keeps the sender of `message` from training during a hold."""
        if (hold_s := self.get_hold_remaining_s()) < inf:
            return hold_s
        if message.calls_start_round:
            return POLL_INTERVAL_S
        # Clients retry or train unguarded after any other status than that of an `InputError`.
        raise InputError(
            f"training on site {self.name!r} is on hold with no end time; run `airtakt resume`, or wait for "
            "that with StartRound (`Client.start_round`)"
        )

    def _is_duplicate(self, batch: Telemetry) -> bool:
        source = self.site.sources.get(batch.source)
        return source is not None and source.is_duplicate(batch)

    def _expire_bindings(self, batch: Telemetry) -> None:
        labels = self.site.network.rnti_bindings.find_expired(batch, self.site.inventory)
        if not labels or self._is_duplicate(batch):
            return
        event = BindingExpiry(labels)
        try:
            self._inventory_entry_id = self.submit_event(event)
        except StoreError:  # The batch must not be ingested under the old bindings. A checkpoint stores this.
            apply_event(self._state, event)
            self._record_event(event)
            self._inventory_entry_id = self._store.last_entry_id + 1
        log.warning(
            "RNTI bindings expired",
            site=self.name,
            source=batch.source,
            count=len(labels),
            reason=labels[0].reason,
        )

    def _record_event(self, event: Event) -> None:
        if self.recorder:
            self.recorder.record_event(event)

    def _append_entry(self, kind: str, data: bytes, run: str | None = None, round_: int = 0) -> int:
        entry_id = self._store.append_entry(self.name, kind, data, run, round_)
        self._entry_count += 1
        self.mark_dirty(urgent=self._entry_count >= MAX_ENTRIES_TO_REPLAY)
        return entry_id

    def _find_plan_entry(self, run: str, round_: int) -> JournalEntry:
        if entry := self._store.find_entry(self.name, EntryKind.PLAN, run, round_):
            return entry
        raise InputError(
            f"no stored plan for run={run!r}, round={round_} (never requested or expired); "
            "call PlanRound first"
        )

    def _find_plan(self, run: str, round_: int) -> Plan:
        return convert.decode_plan(journal.unpack_plan(self._find_plan_entry(run, round_).data)[1])

    def _restore_state(self) -> None:
        self._configured_inventory = journal.unpack_inventory(self._store.read_part(self.name, "configured"))
        apply_event(self._state, journal.unpack_inventory(self._store.read_part(self.name, "inventory")))
        if packed := self._store.read_part(self.name, "state"):
            state = unpack_state(packed)
            controls = decode_record(Controls, orjson.loads(str(state.pop("controls", "{}"))))
            self.ownership.restore_keys(state.pop("owned_names", np.zeros(0, str)).tolist())
            self.controller.restore(state)
            for source in state.get("ended_sources", np.zeros(0)).tolist():  # A key of state format 1.
                self.site.end_source(source)
            apply_event(self._state, controls)
        for entry in self._store.read_entries_since_checkpoint(self.name):
            self._replay_entry(entry)
            self.mark_dirty()

    def _replay_entry(self, entry: JournalEntry) -> None:
        event = journal.decode_entry(entry)
        if isinstance(event, FinishedRound):
            try:
                reward = apply_event(self._state, event)
            except InputError:  # The daemon crashed between rejecting the outcome and deleting its entry.
                self._store.delete_entry(entry.id)
            else:
                if entry.reward is None:
                    self._store.set_reward(entry.id, reward)
            return
        if isinstance(event, PlannedRound):  # The telemetry of this round is lost.
            event = replace(event, stale_sources=tuple(self.site.sources))
        apply_event(self._state, event)
        if isinstance(event, InventoryChange | BindingExpiry):
            self._inventory_entry_id = entry.id
