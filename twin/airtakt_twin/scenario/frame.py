"""The frame structure: when each direction can transmit, and the least delay bound that this permits.

Times are in ticks, the simulation's time step: one slot, or one symbol with mini-slots.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from airtakt.core.telemetry import Direction
from airtakt_twin.scenario.devices import UrllcGroup
from airtakt_twin.scenario.network import SYMBOLS_PER_SLOT, Carrier
from airtakt_twin.scenario.scenario import Scenario

ALIGNED_PACKET_COUNT = 10_000
"""Number of consecutive packets whose phases are checked for flows with `phases = "aligned"`."""


class TransmissionInterval(NamedTuple):
    """A transmission time interval (TTI), relative to the start of the duplex pattern."""

    start_tick: int
    end_tick: int
    symbol_count: int


@dataclass(frozen=True)
class InfeasibleBound:
    """A delay bound that some packets exceed even if their first attempt succeeds in an idle cell."""

    key: str
    bound_s: float
    least_bound_s: float

    def __str__(self) -> str:
        return (
            f"{self.key} is {self.bound_s:g}, which the frame structure cannot meet: the least feasible "
            f"bound is {self.least_bound_s:g}; increase it, or change carrier.tdd_pattern, "
            "carrier.mini_slot_symbols or mac.uplink_grant_slots"
        )


def list_transmission_intervals(carrier: Carrier, direction: int) -> list[TransmissionInterval]:
    """Return the TTIs of `direction` in one period of the duplex pattern, in time order."""
    downlink_symbols, uplink_symbols = carrier.special_slot_symbols
    symbol_ranges = (
        {"U": (0, SYMBOLS_PER_SLOT), "S": (SYMBOLS_PER_SLOT - uplink_symbols, SYMBOLS_PER_SLOT), "D": (0, 0)}
        if direction == Direction.UPLINK
        else {"D": (0, SYMBOLS_PER_SLOT), "S": (0, downlink_symbols), "U": (0, 0)}
    )
    max_symbols, intervals = carrier.mini_slot_symbols or SYMBOLS_PER_SLOT, []
    symbols_per_tick = SYMBOLS_PER_SLOT // carrier.ticks_per_slot
    for slot, kind in enumerate(carrier.tdd_pattern or "F"):
        first, end = (slot * SYMBOLS_PER_SLOT + s for s in symbol_ranges.get(kind, (0, SYMBOLS_PER_SLOT)))
        for start in range(first, end, max_symbols):
            # A shared channel allocation has at least two symbols (TS 38.214, Table 5.1.2.1-1).
            if (count := min(max_symbols, end - start)) >= 2:
                end_tick = math.ceil((start + count) / symbols_per_tick)
                intervals.append(TransmissionInterval(start // symbols_per_tick, end_tick, count))
    return intervals


def compute_least_bound_s(scenario: Scenario, group: UrllcGroup, direction: int) -> float:
    """Return the maximum delay over packet phases of a successful first attempt, rounded up to 1 us."""
    carrier, mac = scenario.carrier, scenario.mac
    period_ticks = carrier.pattern_ticks
    if group.phases == "aligned":
        generation_tick = np.arange(ALIGNED_PACKET_COUNT) * round(group.period_s / carrier.tick_s, 9)
        ready_tick = np.ceil(generation_tick)
    else:  # The worst phase is just after the start of a tick.
        generation_tick = np.arange(period_ticks, dtype=float)
        ready_tick = generation_tick + 1
    ready_tick += carrier.convert_slots_to_ticks(mac.uplink_grant_slots) * (direction == Direction.UPLINK)
    start_tick, end_tick, _ = np.array(list_transmission_intervals(carrier, direction)).T
    period, offset = np.divmod(ready_tick, period_ticks)
    end_tick = np.append(end_tick, end_tick[0] + period_ticks)[start_tick.searchsorted(offset)]
    arrival_tick = period * period_ticks + end_tick + carrier.convert_slots_to_ticks(mac.decode_slots)
    delay_s = float((arrival_tick - generation_tick).max()) * carrier.tick_s + mac.transport_delay_s
    return math.ceil(delay_s * 1e6 - 1e-3) / 1e6


def find_infeasible_bounds(scenario: Scenario) -> list[InfeasibleBound]:
    """Return the URLLC delay bounds below their least feasible value. For a random hall, sample it first."""
    bounds = [
        InfeasibleBound(f"urllc.{name}.{key}", bound_s, compute_least_bound_s(scenario, group, direction))
        for name, group in scenario.urllc.items()
        for direction, key, size_bytes, bound_s in (
            (Direction.UPLINK, "uplink_delay_bound_s", group.uplink_bytes, group.uplink_delay_bound_s),
            (
                Direction.DOWNLINK,
                "downlink_delay_bound_s",
                group.downlink_bytes,
                group.downlink_delay_bound_s,
            ),
        )
        if group.count and size_bytes
    ]
    return [bound for bound in bounds if bound.bound_s < bound.least_bound_s]
