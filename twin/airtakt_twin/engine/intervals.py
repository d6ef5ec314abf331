"""The table of transmission time intervals (TTIs) of the duplex pattern."""

import numpy as np

from airtakt.core.arrays import Ints
from airtakt_twin.engine.state import DOWNLINK, INTERVAL, UPLINK, RecordTable, make_table
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.frame import list_transmission_intervals
from airtakt_twin.scenario.network import SYMBOLS_PER_SLOT, Phy


def build_intervals(scenario: Scenario) -> tuple[RecordTable, Ints]:
    """Return `World.intervals`, and the `[TTI format, service]` data resource elements per PRB."""
    carrier, phy = scenario.carrier, scenario.phy
    by_direction = [np.transpose(list_transmission_intervals(carrier, link)) for link in (UPLINK, DOWNLINK)]
    symbol_counts = np.unique(np.hstack(by_direction)[2])[::-1]
    intervals = make_table(INTERVAL, carrier.pattern_ticks, 2)
    decode_ticks = carrier.convert_slots_to_ticks(scenario.mac.decode_slots)
    for direction, (start_tick, end_tick, symbol_count) in enumerate(by_direction):
        intervals.arrival_ticks[start_tick, direction] = end_tick - start_tick + decode_ticks
        intervals.airtime_ticks[start_tick, direction] = (
            symbol_count * carrier.ticks_per_slot / SYMBOLS_PER_SLOT
        )
        intervals.format[start_tick, direction] = np.searchsorted(-symbol_counts, -symbol_count)
    urllc_elements = other_elements = _count_data_elements(phy, symbol_counts)
    if carrier.mini_slot_symbols:
        # Only URLLC sends pilots in each mini-slot. Other traffic keeps the overhead of a whole slot.
        other_elements = (
            _count_data_elements(phy, np.array(SYMBOLS_PER_SLOT)) * symbol_counts // SYMBOLS_PER_SLOT
        )
    return intervals, np.column_stack([urllc_elements, other_elements])


def _count_data_elements(phy: Phy, symbol_counts: Ints) -> Ints:
    """Return the data resource elements per PRB. Pilots take at most half of a TTI shorter than a slot."""
    elements = 12 * phy.data_symbols * symbol_counts // SYMBOLS_PER_SLOT
    max_pilots = np.where(symbol_counts < SYMBOLS_PER_SLOT, elements // 2, elements)
    return np.asarray(elements - np.minimum(phy.pilots_per_prb, max_pilots))
