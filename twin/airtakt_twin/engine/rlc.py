"""Traffic and radio link control: unacknowledged for URLLC packets, acknowledged for all other data."""

import math

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt_twin.engine.state import BACKGROUND, DOWNLINK, UPLINK, RecordTable, World
from airtakt_twin.kernel import kernel


@kernel(inline=True)
def get_pending_byte_range(network: np.record, bearer: np.record, direction: int) -> tuple[int, int]:
    """Return the start and end offsets of the unsent, unexpired bytes that the scheduler knows of."""
    age_ticks = network.tick - bearer.phase_ticks
    announced_count = (
        math.floor((age_ticks - network.grant_ticks * (direction == UPLINK)) / bearer.period_ticks) + 1
    )
    expired_count = math.floor((age_ticks - bearer.discard_ticks) / bearer.period_ticks) + 1
    start = max(bearer.sent_bytes, expired_count * bearer.packet_bytes)
    return start, max(announced_count * bearer.packet_bytes, start)


@kernel(inline=True)
def update_ready_tick(network: np.record, bearer: np.record, direction: int) -> None:
    """Set `bearer.ready_tick` to the tick in which its oldest unsent packet becomes schedulable."""
    generation_tick = bearer.phase_ticks + bearer.sent_bytes // bearer.packet_bytes * bearer.period_ticks
    bearer.ready_tick = math.ceil(generation_tick) + network.grant_ticks * (direction == UPLINK)


@kernel(inline=True)
def update_reassembly(world: World, bearer: np.record, block: np.record) -> None:
    """Add the segments of a decoded transport block to their packets' received byte counts."""
    network, position, end = world.network[0], block.position, block.position + block.payload_bytes
    sequence = position // bearer.packet_bytes
    while position < end:
        generation_tick = bearer.phase_ticks + sequence * bearer.period_ticks
        segment_end = min((sequence + 1) * bearer.packet_bytes, end)
        if (
            network.tick + network.arrival_ticks - generation_tick
            <= bearer.discard_ticks + network.reassembly_ticks
        ):
            packet = world.packets[bearer.first_packet + (sequence & bearer.packet_mask)]
            packet.received_bytes += segment_end - position
            packet.arrival_tick = network.tick + network.arrival_ticks
        position, sequence = segment_end, sequence + 1


@kernel(allocates=False)
def drain_packets(
    packets: RecordTable,
    flows: RecordTable,
    next_sequence: Ints,
    counts: Ints,
    tick_s: float,
    device: Ints,
    direction: Ints,
    sequence: Ints,
    sent_s: Floats,
    delay_s: Floats,
) -> None:
    """Move `counts[flow]` packets from the rings to the last five arguments; advance `next_sequence`."""
    row = 0
    for index in range(len(flows)):
        flow = flows[index]
        for number in range(next_sequence[index], next_sequence[index] + counts[index]):
            packet = packets[flow.first_packet + (number & flow.packet_mask)]
            generation_tick = flow.phase_ticks + number * flow.period_ticks
            is_complete = packet.received_bytes >= flow.packet_bytes
            device[row], direction[row], sequence[row] = flow.device_index, flow.direction, number
            sent_s[row] = generation_tick * tick_s
            delay_s[row] = (packet.arrival_tick - generation_tick) * tick_s if is_complete else np.nan
            packet.received_bytes, row = 0, row + 1
        next_sequence[index] += counts[index]


@kernel(inline=True)
def acknowledge_block(world: World, bearer: np.record, block: np.record, direction: int) -> None:
    """Count a decoded acknowledged-mode block. A completed model download starts training and the upload."""
    bearer.rlc_failures = 0
    bearer.received_bytes += block.payload_bytes
    if bearer.received_bytes < bearer.offered_bytes or bearer.traffic_class == BACKGROUND:
        return
    network, learner = world.network[0], world.learners[bearer.learner]
    if direction == DOWNLINK:
        learner.downloaded_tick = network.tick + network.arrival_ticks
        uplink = world.bearers[learner.uplink_bearer]
        uplink.offered_bytes = learner.upload_bytes
        uplink.ready_tick = learner.downloaded_tick + learner.compute_ticks + network.grant_ticks
        world.queues[uplink.queue].wake_tick = 0
    else:
        learner.uploaded_tick = network.tick + network.arrival_ticks
        network.pending_updates -= bearer.round_number == network.round_number


@kernel(inline=True)
def schedule_rlc_retransmission(
    network: np.record, queue: np.record, bearer: np.record, block: np.record
) -> None:
    """Requeue the bytes of a transport block that has exhausted its HARQ attempts.

    If the RLC attempts are exhausted too, the link is re-established and PDCP recovers the data (TS 38.323,
    5.5).
    """
    bearer.rlc_failures = max(bearer.rlc_failures, block.rlc_failures + 1)
    if bearer.rlc_failures >= network.rlc_attempts:
        bearer.rlc_failures, bearer.reestablished_tick = 0, network.tick + network.reestablishment_ticks
    bearer.sent_bytes -= block.payload_bytes
    # The RLC status report takes one HARQ round trip plus one tick.
    reported_tick = network.tick + network.harq_ticks + 1
    bearer.ready_tick = max(min(bearer.ready_tick, reported_tick), bearer.reestablished_tick)
    queue.wake_tick = 0
