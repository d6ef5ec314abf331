"""The slot loop."""

import numpy as np

from airtakt_twin.engine.handover import update_roaming_devices
from airtakt_twin.engine.harq import combine_attempt, decode_block, measure_attempt_sinr
from airtakt_twin.engine.link_adaptation import apply_csi_report, measure_csi
from airtakt_twin.engine.rlc import get_pending_byte_range
from airtakt_twin.engine.scheduler import schedule_cell
from airtakt_twin.engine.state import NEVER, World
from airtakt_twin.engine.traffic import enqueue_background_traffic
from airtakt_twin.kernel import kernel


@kernel(allocates=False)
def run_slots(world: World, rng: np.random.Generator, end_tick: int) -> None:
    """Advance `world` to `end_tick`, or until `pending_updates` reaches 0.

    `end_tick` must not exceed `network.route_end_tick`.
    """
    network = world.network[0]
    pattern_tick = network.tick % len(world.intervals)
    while network.tick < end_tick and network.pending_updates > 0:
        if network.tick == network.roaming_tick:
            update_roaming_devices(world)
        if network.tick >= network.traffic_tick:
            enqueue_background_traffic(world)
        for direction in range(2):
            _run_direction(world, rng, direction, world.intervals[pattern_tick, direction])
        network.tick += 1
        pattern_tick = pattern_tick + 1 if pattern_tick + 1 < len(world.intervals) else 0
        if network.tick == network.report_tick:
            _close_report(world)


@kernel(inline=True)
def _run_direction(world: World, rng: np.random.Generator, direction: int, interval: np.record) -> None:
    """Run a TTI if one starts. All cells schedule before reception, so interference is exact."""
    if not interval.arrival_ticks:
        return
    network, cell_count = world.network[0], len(world.queues) // 4
    network.arrival_ticks, network.airtime_ticks = interval.arrival_ticks, interval.airtime_ticks
    network.interval_format, tick, active_count = interval.format, network.tick, 0
    first, end = 2 * direction * cell_count, 2 * (direction + 1) * cell_count
    is_csi_due = world.csi_ticks[direction] <= tick
    if is_csi_due:
        for index in range(first, end):
            if world.queues[index].feedback_tick <= tick:
                apply_csi_report(world, world.queues[index])
    for cell_index in range(first // 2, end // 2):
        active_count = schedule_cell(world, 2 * cell_index, direction, active_count)
    # Separate loops: without decoding's unpredictable branches, the CPU pipelines several blocks.
    for index in range(active_count):
        measure_attempt_sinr(world, index, direction, active_count)
    for index in range(active_count):
        combine_attempt(world, world.active_blocks[index])
    for index in range(active_count):
        decode_block(world, rng, world.active_blocks[index], direction)
    if is_csi_due:
        next_tick = NEVER
        for index in range(first, end):
            queue = world.queues[index]
            if queue.measure_tick <= tick:
                measure_csi(world, queue, direction, active_count)
            next_tick = min(next_tick, queue.measure_tick, queue.feedback_tick)
        world.csi_ticks[direction] = next_tick


@kernel(inline=True)
def _close_report(world: World) -> None:
    network = world.network[0]
    for index in range(len(world.bearers)):
        bearer, counter_row = world.bearers[index], world.counters[network.report_row, index]
        start, end = bearer.sent_bytes, bearer.offered_bytes
        if bearer.packet_bytes:
            start, end = get_pending_byte_range(network, bearer, bearer.direction)
        counter_row.buffer_bytes = (end - start) * (bearer.ready_tick <= network.tick)
        counter_row.cqi, counter_row.rank = bearer.cqi, bearer.rank
        device = world.devices[bearer.device_index]
        counter_row.cell, counter_row.neighbour_cell = device.cell, device.neighbour_cell
        counter_row.serving_gain_lin = device.serving_gain_lin
        counter_row.other_gain_lin = device.other_gain_lin
    network.report_row += 1
    network.report_tick += network.report_ticks
