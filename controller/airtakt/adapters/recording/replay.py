"""Replays a recording to a daemon, and compares the daemon's plans with the recorded ones."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import assert_never

from airtakt.adapters.identity.registration import fetch_inventory_index, reject_device_changes
from airtakt.adapters.ingest.pacing import ReplayPacer
from airtakt.adapters.recording.columns import RecordedEvent
from airtakt.adapters.recording.replay_controls import ControlReplayer
from airtakt.core.controls import Controls
from airtakt.core.events import (
    BindingExpiry,
    EndedSource,
    FinishedRound,
    InventoryChange,
    PlannedRound,
    StartedRound,
)
from airtakt.core.telemetry import Telemetry
from airtakt.v1.controller_pb2 import StartRoundRequest
from airtakt.v1.controller_pb2_grpc import ControllerServiceStub
from airtakt.v1.inventory_pb2_grpc import InventoryServiceStub
from airtakt.wire.client import Client
from airtakt.wire.inventory import encode_inventory_change


@dataclass
class ReplayResult:
    """The counters of a replay."""

    batches: int = 0
    duplicates: int = 0
    rounds: int = 0
    same_plans: int = 0
    first_difference: str | None = None
    """The run and round of the first plan that differs."""


def replay_events(
    events: Iterable[RecordedEvent], client: Client, speed: float | None = None, *, overwrite: bool = False
) -> ReplayResult:
    """Send `events` to `client`, at `speed` times real time or, if it is None, without pacing.

    The plans equal the recorded ones if the initial state, policy and rules are equal. Raises `InputError`
    if an event would modify an existing device and `overwrite` is false.
    """
    result, pacer = ReplayResult(), ReplayPacer(speed)
    configured = {} if overwrite else dict(fetch_inventory_index(client).devices)
    planned_devices: dict[tuple[str, int], tuple[str, ...]] = {}
    sent_sources: set[str] = set()
    with closing(ControlReplayer(client)) as control_replayer, client.stream() as stream:
        for recorded_s, event in events:
            pacer.wait_until_due(recorded_s)
            if isinstance(event, Telemetry):
                stream.send(event)
                sent_sources.add(event.source)
                continue
            stream.flush()  # A call must not overtake the telemetry before it.
            match event:
                case InventoryChange(put, remove):
                    reject_device_changes(configured, put, remove)
                    message = encode_inventory_change(event, client.site)
                    client.call(InventoryServiceStub(client.channel).UpdateInventory, message)
                case EndedSource(source):
                    # The recording may have started after this source's last batch.
                    if source in sent_sources:
                        client.end_source(source)
                case PlannedRound(request, decision, stale_sources):
                    plan = client.plan_round(request, stale_sources)
                    planned_devices[plan.run, plan.round] = plan.devices
                    result.rounds += 1
                    result.same_plans += plan == decision.plan
                    if plan != decision.plan and not result.first_difference:
                        result.first_difference = f"round {plan.round} of run {plan.run!r}"
                case StartedRound(run, round_, waited_s):
                    if (run, round_) in planned_devices:
                        start = StartRoundRequest(site=client.site, run=run, round=round_, waited_s=waited_s)
                        client.call(ControllerServiceStub(client.channel).StartRound, start)
                case FinishedRound(outcome):
                    # An outcome that counts devices outside the new plan does not apply to it.
                    devices = planned_devices.pop((outcome.run, outcome.round), None)
                    if devices is not None and set(outcome.counted) <= set(devices):
                        client.finish_round(outcome)
                case BindingExpiry():
                    pass  # The daemon derives it from the next batch.
                case Controls():
                    control_replayer.apply_controls(event)
                case _:
                    assert_never(event)
    result.batches, result.duplicates = stream.totals.batches, stream.totals.duplicates
    return result
