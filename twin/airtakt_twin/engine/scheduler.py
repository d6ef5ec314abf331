"""PRB allocation for one cell, TTI and direction.

URLLC has strict priority over other traffic. Within each service, retransmissions precede new data. URLLC is
scheduled round robin in the uplink and oldest packet first in the downlink; learning and background
traffic are proportional fair on the wideband CQI, within each priority. Grants are contiguous and start at
the lowest free PRB.
"""

import math

import numpy as np

from airtakt_twin.engine.harq import peek_oldest_harq_block, pop_oldest_harq_block
from airtakt_twin.engine.phy import assign_prbs
from airtakt_twin.engine.rlc import get_pending_byte_range, update_ready_tick
from airtakt_twin.engine.state import HARQ_BLOCKS, NEVER, UPLINK, URLLC, World
from airtakt_twin.kernel import kernel


@kernel(inline=True)
def schedule_cell(world: World, first_queue: int, direction: int, active_count: int) -> int:
    """Append the blocks of one cell's two queues to `world.active_blocks`; return the new active count."""
    network = world.network[0]
    free_prb, max_active_count = 0, active_count + network.grants_per_slot
    for index in range(first_queue, first_queue + 2):
        queue = world.queues[index]
        free_prb, decay = max(free_prb, queue.first_prb), network.fairness_decay
        if min(queue.wake_tick, queue.harq_tick) > network.tick:
            continue
        while queue.harq_tick <= network.tick and active_count < max_active_count:
            prbs = _retransmit_block(world, queue, active_count, free_prb)
            if prbs < 0:
                break
            free_prb, active_count = free_prb + prbs, active_count + (prbs > 0)
        max_new_count = min(
            max_active_count, active_count + HARQ_BLOCKS // 2 - (queue.harq_tail - queue.harq_head)
        )
        while queue.wake_tick <= network.tick and free_prb < queue.end_prb and active_count < max_new_count:
            selected = _select_bearer(world, queue, direction, decay)
            if selected < 0:
                break
            prbs = _transmit_block(world, queue, world.bearers[selected], active_count, free_prb, direction)
            free_prb, active_count, decay = free_prb + prbs, active_count + (prbs > 0), 1.0
    return active_count


@kernel(inline=True)
def _retransmit_block(world: World, queue: np.record, active_count: int, free_prb: int) -> int:
    """Retransmit the oldest failed block. Return its PRB count: 0 if obsolete, -1 if deferred."""
    network, failed = world.network[0], peek_oldest_harq_block(world, queue)
    bearer = world.bearers[failed.bearer]
    # Match the first attempt's resource elements, up to what the power limit allows in the longest TTI.
    elements = min(failed.elements, bearer.max_prbs * world.prb_elements[0, queue.table])
    requested_prbs = math.ceil(elements / world.prb_elements[network.interval_format, queue.table])
    prbs: int = min(requested_prbs, queue.end_prb - free_prb, bearer.max_prbs)
    if failed.round_number != bearer.round_number:
        prbs = 0
    elif 2 * prbs < requested_prbs or bearer.served_tick == network.tick:
        return -1
    else:
        world.active_blocks[active_count] = failed
        assign_prbs(world, active_count, bearer, free_prb, prbs)
        bearer.served_tick = network.tick
    pop_oldest_harq_block(world, queue)
    return prbs


@kernel(inline=True)
def _select_bearer(world: World, queue: np.record, direction: int, decay: float) -> int:
    """Return the index of the highest-priority ready bearer not yet served in this tick, or -1."""
    tick = world.network[0].tick
    selected, max_priority, wake_tick = -1, -np.inf, NEVER
    if queue.wake_tick == 0:
        queue.idle_member = queue.end_member
    index = queue.first_member
    while index < queue.idle_member:
        bearer = world.bearers[world.members[index]]
        if bearer.ready_tick == NEVER:
            queue.idle_member -= 1
            world.members[index] = world.members[queue.idle_member]
            world.members[queue.idle_member] = bearer.index
            continue
        index += 1
        wake_tick = min(wake_tick, bearer.ready_tick)
        if bearer.ready_tick <= tick and bearer.served_tick < tick:
            if queue.service == URLLC:
                priority = -float(bearer.served_tick if direction == UPLINK else bearer.ready_tick)
            else:
                bearer.mean_bytes *= decay
                priority = bearer.priority_weight * bearer.efficiency / (bearer.mean_bytes + 1e-9)
            if priority > max_priority:
                selected, max_priority = int(bearer.index), priority
    queue.wake_tick = wake_tick
    return selected


@kernel(inline=True)
def _transmit_block(
    world: World, queue: np.record, bearer: np.record, block_index: int, free_prb: int, direction: int
) -> int:
    """Fill active block `block_index` with the bearer's next bytes, and return its PRB count."""
    network, urllc = world.network[0], queue.service == URLLC
    if urllc:
        bearer.sent_bytes, bearer.offered_bytes = get_pending_byte_range(network, bearer, direction)
    header_bytes, pending_bytes = (
        0 if urllc else network.header_bytes,
        bearer.offered_bytes - bearer.sent_bytes,
    )
    sizes_bits = world.block_bits[network.interval_format, queue.table, bearer.mcs, bearer.rank - 1]
    prbs: int = min(queue.end_prb - free_prb, bearer.max_prbs)
    if sizes_bits[prbs] > 8 * (pending_bytes + header_bytes):
        prbs = _find_min_prbs(sizes_bits, 8 * (pending_bytes + header_bytes), prbs)
    payload_bytes = min(sizes_bits[prbs] // 8 - header_bytes, pending_bytes)

    bearer.served_tick = network.tick
    if payload_bytes > 0:
        block = world.active_blocks[block_index]
        assign_prbs(world, block_index, bearer, free_prb, prbs)
        block.table = queue.table
        block.mcs, block.rank, block.bits = bearer.mcs, bearer.rank, sizes_bits[prbs]
        block.elements = prbs * world.prb_elements[network.interval_format, queue.table]
        block.position, block.payload_bytes, block.round_number = (
            bearer.sent_bytes,
            payload_bytes,
            bearer.round_number,
        )
        block.attempts, block.rlc_failures, block.combined_lin = 0, bearer.rlc_failures, 0.0
        bearer.sent_bytes += payload_bytes
        bearer.mean_bytes += (1 - network.fairness_decay) * payload_bytes
    if urllc:
        update_ready_tick(network, bearer, direction)
    elif bearer.sent_bytes == bearer.offered_bytes:
        bearer.ready_tick = NEVER
    return prbs if payload_bytes > 0 else 0


@kernel(inline=True)
def _find_min_prbs(sizes_bits: np.ndarray, bits: int, sufficient_prbs: int) -> int:
    """Return the minimum PRB count for `bits`. Sizes are nearly linear in PRBs, which gives the estimate."""
    prbs: int = bits * sufficient_prbs // sizes_bits[sufficient_prbs] + 1
    while sizes_bits[prbs] < bits:
        prbs += 1
    while prbs > 1 and sizes_bits[prbs - 1] >= bits:
        prbs -= 1
    return prbs
