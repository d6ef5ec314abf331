"""Throughput of the background traffic."""

from dataclasses import dataclass

from airtakt_twin.engine.state import World
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.ran import DIRECTION_NAMES


@dataclass(frozen=True, slots=True, kw_only=True)
class BackgroundFlow:
    """One device's background traffic in one direction. Rates are means since time 0."""

    name: str
    group: str
    direction: str
    offered_bps: float
    throughput_bps: float


def measure_background_flows(scenario: Scenario, world: World) -> tuple[BackgroundFlow, ...]:
    """Return the offered and delivered rate of each background source."""
    devices = [(name, key) for key, group in scenario.groups for name in group.get_device_names(key)]
    bits_per_byte_s = 8 / (max(int(world.network[0].tick), 1) * scenario.carrier.tick_s)
    return tuple(
        BackgroundFlow(
            name=devices[bearer.device_index][0],
            group=devices[bearer.device_index][1],
            direction=DIRECTION_NAMES[bearer.direction],
            offered_bps=int(source.offered_bytes) * bits_per_byte_s,
            throughput_bps=int(bearer.received_bytes) * bits_per_byte_s,
        )
        for source, bearer in zip(world.sources, world.bearers[world.sources.bearer], strict=True)
    )
