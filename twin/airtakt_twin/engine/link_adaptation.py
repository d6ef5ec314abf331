"""Periodic, delayed CSI reports, and MCS selection by an outer loop (OLLA) or by windowed BLER."""

import numpy as np

from airtakt_twin.engine.bands import Bands, count_up_to, fill_bands, load_bands, sum_bands
from airtakt_twin.engine.phy import (
    assign_prbs,
    compute_effective_sinr_lin,
    compute_exponential_mean,
    compute_interference_w,
    compute_subband_sinr,
)
from airtakt_twin.engine.state import DOWNLINK, LEARNING, NEVER, World
from airtakt_twin.kernel import kernel

IDLE_PERIODS = 16
"""CSI of a learner with an empty buffer is measured once per this many periods."""
BLER_FILTER_WEIGHT = 0.9
BLER_BOUNDS = (0.5, 1.5)
"""Multiples of the target BLER below and above which the windowed BLER moves the MCS."""
MAX_IDLE_BLOCKS = 3
"""A BLER window with no more blocks than this lowers the MCS."""


@kernel(inline=True)
def measure_csi(world: World, queue: np.record, direction: int, active_count: int) -> None:
    """Measure the wideband CQI and rank of the queue's bearers under this tick's interference."""
    network, interference_w, is_first = world.network[0], fill_bands(0.0), True
    queue.measurement_count += 1
    queue.measure_tick = network.tick + queue.cqi_ticks
    queue.feedback_tick = network.tick + network.cqi_delay_ticks
    for index in range(queue.first_member, queue.end_member):
        bearer = world.bearers[world.members[index]]
        in_use = bearer.traffic_class != LEARNING or bearer.ready_tick < NEVER
        if in_use or (queue.measurement_count + bearer.index) % IDLE_PERIODS == 0:
            assign_prbs(
                world, active_count, bearer, queue.csi_first_prb, queue.csi_end_prb - queue.csi_first_prb
            )
            if direction == DOWNLINK or is_first:  # In the uplink, all bearers have the same receiver.
                interference_w = compute_interference_w(world, active_count, direction, active_count)
                is_first = False
            shares, single_lin, layer_lin = compute_subband_sinr(world, active_count, interference_w)
            rank1_cqi = _compute_cqi(world, queue.table, shares, single_lin)
            rank2_cqi = _compute_cqi(world, queue.table, shares, layer_lin) * (queue.max_rank - 1)
            levels = world.cqi
            use_rank2 = (
                2 * levels[queue.table, rank2_cqi].efficiency > levels[queue.table, rank1_cqi].efficiency
            )
            bearer.measured_cqi, bearer.measured_rank = (rank2_cqi, 2) if use_rank2 else (rank1_cqi, 1)


@kernel(inline=True)
def _compute_cqi(world: World, table: int, shares: Bands, sinr_lin: Bands) -> int:
    """Return the CQI of the effective SINR. The mean SINR selects the mapping's beta."""
    thresholds_lin = load_bands(world.cqi_sinr_lin, table)
    level = world.cqi[table, count_up_to(thresholds_lin, sum_bands(shares * sinr_lin))]
    return count_up_to(
        thresholds_lin, compute_effective_sinr_lin(compute_exponential_mean(shares, sinr_lin, level), level)
    )


@kernel(inline=True)
def apply_csi_report(world: World, queue: np.record) -> None:
    """Deliver the latest CSI measurements to the scheduler and reselect each bearer's MCS."""
    queue.feedback_tick = NEVER
    for index in range(queue.first_member, queue.end_member):
        bearer = world.bearers[world.members[index]]
        is_current = bearer.cqi == bearer.measured_cqi and bearer.rank == bearer.measured_rank
        bearer.cqi, bearer.rank = bearer.measured_cqi, bearer.measured_rank
        if queue.bler_window_ticks:
            _step_mcs(world, queue, bearer)
        elif not (is_current and bearer.efficiency):
            _set_mcs(world, queue.table, bearer, _get_cqi_mcs(world, queue.table, bearer))


@kernel(inline=True)
def update_link_adaptation(world: World, queue: np.record, bearer: np.record, decoded: bool) -> None:
    """Count a first attempt in the BLER window, or update the OLLA offset with anti-windup."""
    if queue.bler_window_ticks:
        bearer.window_blocks += 1
        bearer.window_errors += not decoded
        return
    if decoded and bearer.mcs < queue.max_mcs:
        bearer.offset_db = min(bearer.offset_db + queue.step_up_db, queue.offset_limit_db)
    elif not decoded and bearer.mcs > queue.min_mcs:
        bearer.offset_db = max(bearer.offset_db - queue.step_down_db, -queue.offset_limit_db)
    _set_mcs(world, queue.table, bearer, _get_cqi_mcs(world, queue.table, bearer))


@kernel(inline=True)
def _step_mcs(world: World, queue: np.record, bearer: np.record) -> None:
    """Move the MCS by at most one per BLER window, as OpenAirInterface does. CQI only caps the downlink.

    An idle downlink keeps its MCS. An idle uplink receives periodic grants, whose windows lower it.
    """
    tick, mcs, max_mcs = world.network[0].tick, int(bearer.mcs), int(queue.max_mcs)
    if bearer.direction == DOWNLINK:
        if bearer.ready_tick == NEVER:
            return
        max_mcs = _get_cqi_mcs(world, queue.table, bearer)
    if tick >= bearer.window_end_tick:
        if bearer.window_blocks:
            window_bler = bearer.window_errors / bearer.window_blocks
            bearer.filtered_bler += (1 - BLER_FILTER_WEIGHT) * (window_bler - bearer.filtered_bler)
        if (
            bearer.window_blocks <= MAX_IDLE_BLOCKS
            or bearer.filtered_bler > BLER_BOUNDS[1] * queue.target_bler
        ):
            mcs -= 1
        elif bearer.filtered_bler < BLER_BOUNDS[0] * queue.target_bler:
            mcs += 1
        bearer.window_end_tick, bearer.window_blocks, bearer.window_errors = (
            tick + queue.bler_window_ticks,
            0,
            0,
        )
    _set_mcs(world, queue.table, bearer, max(min(mcs, max_mcs), queue.min_mcs))


@kernel(inline=True)
def _get_cqi_mcs(world: World, table: int, bearer: np.record) -> int:
    """Return the MCS for the bearer's CQI and OLLA offset."""
    sinr_db = world.cqi[table, bearer.cqi].sinr_db + bearer.offset_db
    lower, upper = load_bands(world.mcs_sinr_db, 2 * table), load_bands(world.mcs_sinr_db, 2 * table + 1)
    return count_up_to(lower, sinr_db) + count_up_to(upper, sinr_db)


@kernel(inline=True)
def _set_mcs(world: World, table: int, bearer: np.record, mcs: int) -> None:
    bearer.mcs = mcs
    bearer.efficiency = world.mcs[table, mcs].efficiency * bearer.rank
