"""Initial state of the traffic sources: periodic URLLC flows and background arrival processes."""

import math

import numpy as np

from airtakt_twin.engine.state import DOWNLINK, SOURCE, UPLINK, RecordTable, make_table
from airtakt_twin.engine.traffic import CONSTANT, FTP3, RANDOM_MODULUS, VIDEO
from airtakt_twin.scenario import Scenario

CONSTANT_PACKET_BYTES = 1500
PRIORITY_WEIGHTS = {"high": 1e30, "equal": 1.0, "low": 1e-30}
"""Factors beyond the range of the proportional-fair metric, which make the priority strict."""


def init_periodic_flows(
    bearers: RecordTable, scenario: Scenario, network: np.record, rng: np.random.Generator
) -> int:
    """Initialize the URLLC rows of `bearers[direction, device]`; return the ring buffers' row count."""
    tick_s, first_device, rows = scenario.carrier.tick_s, 0, 0
    for group in scenario.urllc.values():
        for direction, size_bytes, bound_s in (
            (UPLINK, group.uplink_bytes, group.uplink_delay_bound_s),
            (DOWNLINK, group.downlink_bytes, group.downlink_delay_bound_s),
        ):
            end_device = first_device + group.count * (size_bytes > 0)
            flows = bearers[direction, first_device:end_device].view(np.recarray)
            flows.packet_bytes = size_bytes + scenario.mac.header_bytes
            flows.period_ticks = period_ticks = round(group.period_s / tick_s, 9)
            flows.phase_ticks = rng.uniform(0, period_ticks, len(flows)) * (group.phases == "random")
            flows.discard_ticks = round((group.discard_after_s or bound_s) / tick_s, 9)
            flows.ready_tick = 0
            retention_ticks = network.max_run_ticks + compute_packet_lifetime_s(scenario) / tick_s
            ring_size = 1 << math.ceil(retention_ticks / period_ticks + 1).bit_length()
            flows.first_packet, flows.packet_mask = rows + ring_size * np.arange(len(flows)), ring_size - 1
            rows += ring_size * len(flows)
        first_device += group.count
    return rows


def compute_packet_lifetime_s(scenario: Scenario) -> float:
    """Return the age after which every packet has either arrived or is lost."""
    return scenario.mac.reassembly_s + max(
        (
            group.discard_after_s or max(group.uplink_delay_bound_s, group.downlink_delay_bound_s)
            for group in scenario.urllc.values()
        ),
        default=0.0,
    )


def build_background_sources(
    bearers: RecordTable, scenario: Scenario, rng: np.random.Generator
) -> RecordTable:
    """Return `World.sources`, and set the priorities of their rows of `bearers[direction, device]`."""
    carrier, tables = scenario.carrier, [make_table(SOURCE, 0)]
    first_device = len(scenario.urllc_names) + len(scenario.learner_names)
    for group in scenario.background.values():
        devices = slice(first_device, first_device := first_device + group.count)
        bearers.priority_weight[:, devices] = PRIORITY_WEIGHTS[group.priority]
        for direction, rate_bps in ((UPLINK, group.uplink_bps), (DOWNLINK, group.downlink_bps)):
            if not rate_bps:
                continue
            sources = make_table(SOURCE, group.count)
            sources.model, mean_bytes = {
                "constant": (CONSTANT, max(CONSTANT_PACKET_BYTES, math.ceil(rate_bps / 8 * carrier.slot_s))),
                "video": (VIDEO, rate_bps / 8 / group.frame_rate_hz),
                "ftp3": (FTP3, group.file_bytes),
            }[group.model]
            sources.bearer, sources.buffer_bytes = bearers.index[direction, devices], group.buffer_bytes
            sources.mean_bytes, sources.interval_ticks = (
                mean_bytes,
                8 * mean_bytes / rate_bps / carrier.tick_s,
            )
            phases = rng.standard_exponential if group.model == "ftp3" else rng.random
            sources.arrival_tick = phases(group.count) * sources.interval_ticks
            sources.random_state = rng.integers(1, RANDOM_MODULUS, group.count)
            tables.append(sources)
    return np.concatenate(tables, dtype=SOURCE).view(np.recarray)
