"""The events that change a site's state, and the one function that applies them.

To add an event, define its dataclass, add it to `Event` and to `apply_event`, and declare its stored
name and keys in `airtakt.wire.event_json`. The journal and recordings then store it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import nan
from typing import Self, assert_never, overload

from airtakt.core.controls import Controls
from airtakt.core.decision import Decision
from airtakt.core.inventory import Device
from airtakt.core.rounds import Plan, RoundOutcome, RoundRequest
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.state.inventory_index import InventoryIndex
from airtakt.core.state.rnti_bindings import ExpiredLabel
from airtakt.core.state.site import Site
from airtakt.core.state.sources import Receipt
from airtakt.core.telemetry import Telemetry

MAX_OPEN_PLANS = 1_000


@dataclass(frozen=True, slots=True)
class InventoryChange:
    """Devices and sensor classes to add or replace, and the names of those to remove."""

    put: tuple[Device, ...] = ()
    remove: tuple[str, ...] = ()
    sensor_classes: tuple[SensorClass, ...] = ()
    remove_sensor_classes: tuple[str, ...] = ()

    @classmethod
    def from_site(cls, site: Site) -> Self:
        """Return the change that gives an empty site the inventory of `site`."""
        return cls(tuple(site.devices.values()), sensor_classes=tuple(site.sensors.classes.values()))

    def merge_sensor_classes(self, site: Site, *, with_removals: bool) -> list[SensorClass]:
        """Return the sensor classes of `site` after this change's additions and, optionally, removals."""
        dropped = {spec.name for spec in self.sensor_classes}
        dropped.update(self.remove_sensor_classes if with_removals else ())
        retained = [spec for name, spec in site.sensors.classes.items() if name not in dropped]
        return [*retained, *self.sensor_classes]


@dataclass(frozen=True, slots=True)
class PlannedRound:
    """A plan was issued for `request`, while `stale_sources` were stale."""

    request: RoundRequest
    decision: Decision
    stale_sources: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class StartedRound:
    """A waiting client was allowed to start its round, `waited_s` after its request."""

    run: str
    round: int
    waited_s: float

    def update_plan(self, plan: Plan) -> Plan:
        """Return the round's `plan` with the pause that was really taken."""
        return replace(plan, start_after_s=self.waited_s)


@dataclass(frozen=True, slots=True)
class FinishedRound:
    """A round's outcome was reported. `reward` is NaN if it is undefined or not yet computed."""

    outcome: RoundOutcome
    reward: float = nan


@dataclass(frozen=True, slots=True)
class EndedSource:
    """An operator declared that `source` sends no more batches."""

    source: str


@dataclass(frozen=True, slots=True)
class BindingExpiry:
    """RNTI labels no longer identify their devices, so their bindings are removed."""

    labels: tuple[ExpiredLabel, ...]

    def remove_bindings(self, inventory: InventoryIndex) -> dict[str, Device]:
        """Return the affected devices of `inventory` without the expired bindings, by name."""
        devices: dict[str, Device] = {}
        for expired in self.labels:
            for name in inventory.find_bound_devices(expired.source, expired.label):
                device = devices.get(name, inventory.devices[name])
                devices[name] = device.without_label(expired.source, expired.label)
        return devices


Event = (
    Telemetry
    | BindingExpiry
    | InventoryChange
    | PlannedRound
    | StartedRound
    | FinishedRound
    | EndedSource
    | Controls
)


@dataclass(frozen=True, slots=True)
class RoundHooks:
    """The functions through which a controller takes over the round events of its site."""

    commit_plan: Callable[[RoundRequest, Plan, tuple[str, ...]], None]
    """Also receives the stale sources."""
    finish_round: Callable[[Plan, RoundOutcome], float]
    """Returns the reward."""
    find_plan: Callable[[str, int], Plan]
    """Receives a run and a round number. Raises `InputError` if that round has no plan."""


class SiteState:
    """The state that events change. Without `hooks`, round events update `site` directly."""

    def __init__(self, site: Site | None = None, hooks: RoundHooks | None = None) -> None:
        self.site, self.hooks = site or Site(), hooks
        self.controls = Controls()
        self.open_plans: dict[tuple[str, int], Plan] = {}
        """Plans without an outcome, by run and round. Unused if `hooks` is set."""


@overload
def apply_event(state: SiteState, event: Telemetry) -> Receipt: ...
@overload
def apply_event(state: SiteState, event: FinishedRound) -> float: ...
@overload
def apply_event(state: SiteState, event: Event) -> Receipt | float | None: ...
def apply_event(state: SiteState, event: Event) -> Receipt | float | None:
    """Apply `event` to `state`. Return the receipt of a batch, the reward of a finished round, or None.

    Raises `InputError` if the event is inconsistent with the state, and `LimitError` past a site limit.
    """
    site = state.site
    match event:
        case Telemetry():
            return site.ingest(event)
        case InventoryChange():
            # A class must exist before its sensors are added, and until they are removed.
            site.sensors.set_classes(event.merge_sensor_classes(site, with_removals=False))
            site.update_inventory(event.put, event.remove)
            site.sensors.set_classes(event.merge_sensor_classes(site, with_removals=True))
        case PlannedRound():
            _begin_round(state, event.request, event.decision.plan, event.stale_sources)
        case StartedRound():
            site.start_round(event.run, event.round, event.waited_s)
        case FinishedRound():
            return _finish_round(state, event)
        case EndedSource():
            site.end_source(event.source)
        case BindingExpiry():
            _remove_bindings(site, event)
        case Controls():
            state.controls = event
            site.set_maintenance(event.devices_in_maintenance)
        case _:
            assert_never(event)
    return None


def _remove_bindings(site: Site, event: BindingExpiry) -> None:
    reasons = {
        name: expired.reason
        for expired in event.labels
        for name in site.inventory.find_bound_devices(expired.source, expired.label)
    }
    site.update_inventory(event.remove_bindings(site.inventory).values())
    site.network.rnti_bindings.expiry_reasons.update(reasons)


def _begin_round(state: SiteState, request: RoundRequest, plan: Plan, stale_sources: tuple[str, ...]) -> None:
    if state.hooks:
        state.hooks.commit_plan(request, plan, stale_sources)
        return
    state.site.begin_round(request, plan, state.site.find_unmonitored_flows(stale_sources))
    state.open_plans[plan.run, plan.round] = plan
    if len(state.open_plans) > MAX_OPEN_PLANS:
        del state.open_plans[next(iter(state.open_plans))]


def _finish_round(state: SiteState, event: FinishedRound) -> float:
    outcome = event.outcome
    if state.hooks:
        return state.hooks.finish_round(state.hooks.find_plan(outcome.run, outcome.round), outcome)
    # A recording can start between a plan and its outcome.
    if plan := state.open_plans.pop((outcome.run, outcome.round), None):
        state.site.end_round(plan, outcome)
    return event.reward
