"""Per-sub-band SINR of the active transport blocks, and their decoding results."""

import numpy as np

from airtakt.core.arrays import Floats
from airtakt_twin.engine.bands import (
    Bands,
    compute_exp,
    compute_maximum,
    compute_minimum,
    fill_bands,
    load_bands,
    prefetch_bands,
    store_bands,
    sum_bands,
)
from airtakt_twin.engine.state import UPLINK, World
from airtakt_twin.kernel import kernel
from airtakt_twin.radio.block_errors import compute_error_rate, compute_log

DETERMINISTIC_MARGIN = 6.5  # Beyond this margin the decoding result is certain to within 1e-10.
ERROR_RATE_BOUNDS = np.array(
    [compute_error_rate(step / 2) for step in range(int(2 * DETERMINISTIC_MARGIN) + 1)]
)
MIN_UPLINK_PRBS = 4


@kernel(inline=True)
def compute_uplink_target_w(network: np.record, gain_lin: Floats) -> Floats:
    """Return the open-loop power per PRB (TS 38.213, 7.1.1), for one serving gain or an array of them."""
    target_w: Floats = network.uplink_target_w * gain_lin**-network.uplink_alpha
    return target_w


@kernel(inline=True)
def compute_uplink_power(network: np.record, gain_lin: Floats, limit_w: Floats) -> tuple[Floats, Floats]:
    """Return the power per PRB and the maximum PRB count under the power limit `limit_w`."""
    target_w = compute_uplink_target_w(network, gain_lin)
    prbs = np.minimum(np.maximum(limit_w // target_w, MIN_UPLINK_PRBS), network.carrier_prbs)
    return np.minimum(target_w, limit_w / prbs), prbs


@kernel(inline=True)
def assign_prbs(world: World, index: int, bearer: np.record, first_prb: int, prbs: int) -> None:
    """Assign `prbs` PRBs from `first_prb` to active block `index`, and the device's current fading row."""
    network, block = world.network[0], world.active_blocks[index]
    block.bearer, block.device_index, block.cell = bearer.index, bearer.device_index, bearer.cell
    block.power_w, block.first_prb, block.end_prb = bearer.power_w, first_prb, first_prb + prbs
    cycle_phase = (bearer.track_phase + bearer.track_step * (network.tick & 0xFFFFFFFF)) & 0xFFFFFFFF
    point = (min(cycle_phase, 0xFFFFFFFF - cycle_phase) * bearer.points) >> 31
    block.fading_row = bearer.first_row + point * bearer.rows_per_point
    for offset in range(bearer.rows_per_point):
        prefetch_bands(world.fading, block.fading_row + offset)
    starts = load_bands(world.starts_prb, block.cell)
    store_bands(world.active_prbs, 2 * index, compute_maximum(block.first_prb - starts, 0.0))
    store_bands(
        world.active_prbs,
        2 * index + 1,
        compute_minimum(block.end_prb - starts, load_bands(world.widths_prbs, 0)),
    )


@kernel(inline=True)
def compute_interference_w(world: World, block_index: int, direction: int, active_count: int) -> Bands:
    """Return the power received from other cells' blocks, summed over the block's PRBs in each sub-band."""
    block, spans = world.active_blocks[block_index], world.active_prbs
    low, high = load_bands(spans, 2 * block_index), load_bands(spans, 2 * block_index + 1)
    interference_w = fill_bands(0.0)
    for index in range(active_count):
        other = world.active_blocks[index]
        if other.cell != block.cell:
            at_device, cell = (other, block.cell) if direction == UPLINK else (block, other.cell)
            link = world.links[at_device.device_index, cell]
            start = compute_maximum(low, load_bands(spans, 2 * index))
            end = compute_maximum(compute_minimum(high, load_bands(spans, 2 * index + 1)), start)
            received_w = fill_bands(other.power_w * link.gain_lin)
            if link.column >= 0:
                received_w = received_w * load_bands(world.fading, at_device.fading_row + link.column)
            interference_w = interference_w + (end - start) * received_w
    return interference_w


@kernel(inline=True)
def compute_subband_sinr(world: World, block_index: int, interference_w: Bands) -> tuple[Bands, Bands, Bands]:
    """Return, per sub-band: the fraction of the block's PRBs, rank-1 SINR, and rank-2 SINR per layer.

    The transmitter has no channel knowledge, and interference is spatially white. Rank 1 combines both
    antennas; rank 2 is an MMSE receiver with two layers of equal power.
    """
    block, spans = world.active_blocks[block_index], world.active_prbs
    prbs = compute_maximum(load_bands(spans, 2 * block_index + 1) - load_bands(spans, 2 * block_index), 0.0)
    bearer, link = world.bearers[block.bearer], world.links[block.device_index, block.cell]
    band_prbs = compute_maximum(prbs, 1.0)
    signal_w = band_prbs * (np.float32(0.5) * block.power_w * link.gain_lin)
    per_antenna = signal_w / (interference_w + band_prbs * bearer.noise_w)
    determinant = load_bands(world.fading, block.fading_row + link.column + bearer.rows_per_point - 1)
    half = 2.0 * per_antenna * load_bands(world.fading, block.fading_row + link.column)
    layer = (half + per_antenna * per_antenna * determinant) / (1.0 + half)
    return prbs * (np.float32(1) / (block.end_prb - block.first_prb)), 2.0 * half, layer


@kernel(inline=True)
def compute_exponential_mean(shares: Bands, sinr_lin: Bands, scheme: np.record) -> float:
    """Return the mean of exp(-SINR / beta). SINR saturates at 60 beta, far above any MCS threshold."""
    return sum_bands(shares * compute_exp(compute_maximum(sinr_lin * scheme.exponent_factor, -60.0)))


@kernel(inline=True)
def compute_effective_sinr_lin(exponential_mean: float, scheme: np.record) -> float:
    """Return the effective SINR of the exponential mapping (EESM)."""
    return float(max(-scheme.beta * compute_log(exponential_mean), 0.0))


@kernel(inline=True)
def sample_decode_success(rng: np.random.Generator, block: np.record) -> bool:
    """Sample whether all code blocks of `block` are decoded."""
    if abs(block.margin) > DETERMINISTIC_MARGIN:
        return bool(block.margin > 0)
    draw = rng.random()
    # Most draws are below this lower bound of the success probability, which avoids the error function.
    if block.margin > 0 and draw < 1 - block.code_blocks * ERROR_RATE_BOUNDS[int(2 * block.margin)]:
        return True
    return bool(draw < (1 - compute_error_rate(block.margin)) ** block.code_blocks)
