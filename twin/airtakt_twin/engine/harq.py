"""HARQ with chase combining. Failed transport blocks are queued in a ring buffer, ordered by due tick."""

import math

import numpy as np

from airtakt_twin.engine.bands import sum_bands
from airtakt_twin.engine.link_adaptation import update_link_adaptation
from airtakt_twin.engine.phy import (
    compute_effective_sinr_lin,
    compute_exponential_mean,
    compute_interference_w,
    compute_subband_sinr,
    sample_decode_success,
)
from airtakt_twin.engine.rlc import acknowledge_block, schedule_rlc_retransmission, update_reassembly
from airtakt_twin.engine.state import DOWNLINK, HARQ_BLOCKS, NEVER, URLLC, World
from airtakt_twin.kernel import kernel
from airtakt_twin.radio.block_errors import compute_capacity_margin, compute_log


@kernel(inline=True)
def measure_attempt_sinr(world: World, index: int, direction: int, active_count: int) -> None:
    """Set `exponential_mean` and `mean_sinr_lin` of active block `index`."""
    block = world.active_blocks[index]
    interference_w = compute_interference_w(world, index, direction, active_count)
    shares, single_lin, layer_lin = compute_subband_sinr(world, index, interference_w)
    sinr_lin = single_lin if block.rank == 1 else layer_lin
    block.exponential_mean = compute_exponential_mean(shares, sinr_lin, world.mcs[block.table, block.mcs])
    block.mean_sinr_lin = sum_bands(shares * single_lin)


@kernel(inline=True)
def combine_attempt(world: World, block: np.record) -> None:
    """Set `block.attempt_lin`, and the capacity margin of all attempts including this one."""
    network, scheme = world.network[0], world.mcs[block.table, block.mcs]
    # A retransmission on fewer resource elements contributes proportionally less energy.
    elements = (block.end_prb - block.first_prb) * world.prb_elements[network.interval_format, block.table]
    block.attempt_lin = compute_effective_sinr_lin(block.exponential_mean, scheme) * (
        elements / block.elements
    )
    block.code_blocks = code_blocks = math.ceil(block.bits / scheme.code_block_bits)
    block.margin = compute_capacity_margin(
        (block.combined_lin + block.attempt_lin) * scheme.inverse_gap_lin,
        scheme.efficiency,
        block.bits / code_blocks,
    )
    counter_row = world.counters[network.report_row, block.bearer]
    counter_row.sinr_db_sum += 10 / math.log(10) * compute_log(block.mean_sinr_lin + 1e-6)


@kernel(inline=True)
def decode_block(world: World, rng: np.random.Generator, block: np.record, direction: int) -> None:
    """Sample the decoding result, then deliver `block` to RLC or queue it for retransmission."""
    network, bearer = world.network[0], world.bearers[block.bearer]
    queue = world.queues[bearer.queue]
    block.attempts += 1
    has_grant = not _sample_missed_grant(network, rng, bearer, block)
    block.combined_lin += has_grant * block.attempt_lin
    decoded = has_grant and sample_decode_success(rng, block)

    counter_row = world.counters[network.report_row, block.bearer]
    counter_row.blocks += 1
    counter_row.block_errors += not decoded
    counter_row.received_bytes += decoded * block.payload_bytes
    used_prbs = (block.end_prb - block.first_prb) * network.airtime_ticks
    counter_row.prbs += used_prbs
    world.load_prbs[network.report_row, queue.index >> 1, bearer.traffic_class] += used_prbs
    counter_row.mcs_sum += block.mcs

    if block.attempts == 1 and has_grant:
        update_link_adaptation(world, queue, bearer, decoded)
    if block.round_number != bearer.round_number:
        return
    if decoded and queue.service == URLLC:
        update_reassembly(world, bearer, block)
    elif decoded:
        acknowledge_block(world, bearer, block, direction)
    elif block.attempts < queue.attempts and not _sample_false_acknowledgement(network, rng, direction):
        block.due_tick = network.tick + network.harq_ticks
        world.harq[queue.index, queue.harq_tail % HARQ_BLOCKS] = block
        queue.harq_tail += 1
        queue.harq_tick = min(queue.harq_tick, block.due_tick)
    elif queue.service != URLLC:
        schedule_rlc_retransmission(network, queue, bearer, block)


@kernel(inline=True)
def _sample_missed_grant(
    network: np.record, rng: np.random.Generator, bearer: np.record, block: np.record
) -> bool:
    """Sample a PDCCH error. A first attempt on a configured uplink grant needs no PDCCH."""
    if network.grant_error_probability == 0:
        return False
    is_configured = (
        bearer.direction != DOWNLINK and bearer.traffic_class == URLLC and network.grant_ticks == 0
    )
    return not (is_configured and block.attempts == 1) and bool(
        rng.random() < network.grant_error_probability
    )


@kernel(inline=True)
def _sample_false_acknowledgement(network: np.record, rng: np.random.Generator, direction: int) -> bool:
    """Sample whether the gNB reads the feedback of a failed downlink attempt as an ACK."""
    probability = network.feedback_error_probability
    return direction == DOWNLINK and probability > 0 and bool(rng.random() < probability)


@kernel(inline=True)
def peek_oldest_harq_block(world: World, queue: np.record) -> np.record:
    """Return a view of the oldest failed transport block of a non-empty HARQ buffer."""
    block: np.record = world.harq[queue.index, queue.harq_head % HARQ_BLOCKS]
    return block


@kernel(inline=True)
def pop_oldest_harq_block(world: World, queue: np.record) -> None:
    """Remove the oldest failed transport block and update `queue.harq_tick`."""
    queue.harq_head += 1
    queue.harq_tick = (
        peek_oldest_harq_block(world, queue).due_tick if queue.harq_head < queue.harq_tail else NEVER
    )
