"""Arrivals of background traffic."""

import math

import numpy as np

from airtakt_twin.engine.state import NEVER, UPLINK, World
from airtakt_twin.kernel import kernel

CONSTANT, VIDEO, FTP3 = 0, 1, 2
RANDOM_MODULUS = 2**31 - 1
FRAME_SIZE_DEVIATION, FRAME_SIZE_LIMIT = 0.105, 0.5
"""Standard deviation and truncation of a video frame's size, relative to the mean (TR 38.838, 5.1.1)."""


@kernel(inline=True)
def enqueue_background_traffic(world: World) -> None:
    """Append all due arrivals to their bearers' byte streams, and update `network.traffic_tick`."""
    network = world.network[0]
    network.traffic_tick = NEVER
    for index in range(len(world.sources)):
        source = world.sources[index]
        while source.arrival_tick <= network.tick:
            bearer, size_bytes = world.bearers[source.bearer], _sample_arrival(source)
            source.offered_bytes += size_bytes
            if bearer.offered_bytes - bearer.sent_bytes < source.buffer_bytes:
                bearer.offered_bytes += size_bytes
                announced_tick = network.tick + network.grant_ticks * (bearer.direction == UPLINK)
                bearer.ready_tick = max(min(bearer.ready_tick, announced_tick), bearer.reestablished_tick)
                world.queues[bearer.queue].wake_tick = 0
        network.traffic_tick = min(network.traffic_tick, math.ceil(source.arrival_tick))


@kernel(inline=True)
def _sample_arrival(source: np.record) -> int:
    """Return the size in bytes of the due arrival, and advance `source.arrival_tick` to the next one."""
    size_bytes, interval_ticks = source.mean_bytes, source.interval_ticks
    if source.model == VIDEO:
        normal = math.sqrt(-2 * math.log(_sample_uniform(source))) * math.cos(
            math.tau * _sample_uniform(source)
        )
        size_bytes *= 1 + max(min(FRAME_SIZE_DEVIATION * normal, FRAME_SIZE_LIMIT), -FRAME_SIZE_LIMIT)
    elif source.model == FTP3:
        interval_ticks *= -math.log(_sample_uniform(source))
    source.arrival_tick += interval_ticks
    return math.ceil(float(size_bytes))


@kernel(inline=True)
def _sample_uniform(source: np.record) -> float:
    """Sample from (0, 1) with the source's own Lehmer generator, so arrivals are equal under all policies."""
    source.random_state = source.random_state * 48271 % RANDOM_MODULUS
    return float(source.random_state / RANDOM_MODULUS)
