"""Link updates of roaming devices, and handover on event A3 (TS 38.331, 5.5.4.4).

RSRP is the large-scale gain: the device's measurement filters are assumed to remove small-scale fading.
"""

import numpy as np

from airtakt_twin.engine.phy import compute_uplink_power
from airtakt_twin.engine.state import HARQ_BLOCKS, UPLINK, URLLC, World
from airtakt_twin.kernel import kernel


@kernel(inline=True)
def update_roaming_devices(world: World) -> None:
    """Move the roaming devices to their current positions, and hand over those for which A3 triggers."""
    network = world.network[0]
    network.roaming_tick += network.roaming_period_ticks
    for index in range(len(world.roaming)):
        roaming = world.roaming[index]
        device = world.devices[roaming.device_index]
        _interpolate_gains(world, index)
        target_cell = _evaluate_a3(world, index, device.cell)
        if target_cell >= 0:
            device.cell, roaming.resume_tick = target_cell, network.tick + network.interruption_ticks
            roaming.handover_count += 1
            for direction in range(2):
                _move_bearer(world, direction, roaming, target_cell)
        _update_links(world, index, device)
        uplink = world.bearers[UPLINK * len(world.devices) + roaming.device_index]
        uplink.power_w, uplink.max_prbs = compute_uplink_power(
            network, device.serving_gain_lin, device.power_w
        )


@kernel(inline=True)
def _interpolate_gains(world: World, index: int) -> None:
    """Set the gains of roaming device `index` by linear interpolation between two route samples."""
    network, device_index = world.network[0], world.roaming[index].device_index
    sample, elapsed_ticks = divmod(network.tick - network.route_start_tick, network.route_sample_ticks)
    weight = elapsed_ticks / network.route_sample_ticks
    for cell in range(world.links.shape[1]):
        before = world.route_samples[sample, index, cell].gain_lin
        after = world.route_samples[sample + 1, index, cell].gain_lin
        world.links[device_index, cell].gain_lin = before + (after - before) * weight


@kernel(inline=True)
def _evaluate_a3(world: World, index: int, serving_cell: int) -> int:
    """Update each cell's timer. Return the strongest cell whose time to trigger has expired, or -1."""
    network, roaming = world.network[0], world.roaming[index]
    threshold_lin = world.links[roaming.device_index, serving_cell].gain_lin * network.hysteresis_lin
    target_cell, target_lin = -1, 0.0
    for cell in range(world.links.shape[1]):
        gain_lin, link = world.links[roaming.device_index, cell].gain_lin, world.roaming_links[index, cell]
        if gain_lin <= threshold_lin or network.tick < roaming.resume_tick:
            link.entered_tick = network.roaming_tick
        elif network.tick - link.entered_tick >= network.trigger_ticks and gain_lin > target_lin:
            target_cell, target_lin = cell, gain_lin
    if target_cell >= 0:
        for cell in range(world.links.shape[1]):
            world.roaming_links[index, cell].entered_tick = network.roaming_tick
    return target_cell


@kernel(inline=True)
def _update_links(world: World, index: int, device: np.record) -> None:
    """Update the device's measurements, and enable fading on the serving and 3 strongest other links."""
    network, device_index = world.network[0], world.roaming[index].device_index
    first_lin = second_lin = third_lin = total_lin = 0.0
    for cell in range(world.links.shape[1]):
        if cell != device.cell:
            gain_lin = world.links[device_index, cell].gain_lin
            if gain_lin > first_lin:
                device.neighbour_cell = cell
            third_lin = max(third_lin, min(second_lin, gain_lin))
            second_lin = max(second_lin, min(first_lin, gain_lin))
            first_lin, total_lin = max(first_lin, gain_lin), total_lin + gain_lin
    device.serving_gain_lin = world.links[device_index, device.cell].gain_lin * network.mean_fading_lin
    device.other_gain_lin = total_lin * network.mean_fading_lin
    # Line of sight is that of the nearest sample.
    sample = (
        network.tick - network.route_start_tick + network.route_sample_ticks // 2
    ) // network.route_sample_ticks
    for cell in range(world.links.shape[1]):
        link = world.links[device_index, cell]
        is_faded = cell == device.cell or link.gain_lin >= third_lin
        link.column = world.route_samples[sample, index, cell].column if is_faded else -1


@kernel(inline=True)
def _move_bearer(world: World, direction: int, roaming: np.record, target_cell: int) -> None:
    """Move a bearer to `target_cell`, reset its MAC state, and suspend it until `resume_tick`."""
    bearer = world.bearers[direction * len(world.devices) + roaming.device_index]
    source = world.queues[bearer.queue]
    target = world.queues[np.int64(source.index) + 2 * (target_cell - np.int64(bearer.cell))]
    for position in range(source.harq_head, source.harq_tail):
        block = world.harq[source.index, position % HARQ_BLOCKS]
        if block.bearer == bearer.index and block.round_number == bearer.round_number:
            block.round_number = -1  # The scheduler discards obsolete blocks.
            if source.service != URLLC:  # PDCP recovers acknowledged-mode data.
                bearer.sent_bytes -= block.payload_bytes
                bearer.ready_tick = min(bearer.ready_tick, roaming.resume_tick)
    _move_member(world, bearer, source, target)
    bearer.cell, bearer.queue, bearer.offset_db = target_cell, target.index, 0.0
    # Without an efficiency, the next CSI report selects the MCS anew.
    bearer.served_tick, bearer.efficiency = roaming.resume_tick - 1, 0.0


@kernel(inline=True)
def _move_member(world: World, bearer: np.record, source: np.record, target: np.record) -> None:
    """Move `bearer` within `world.members`, by shifting the entries between the two queues by one."""
    members, position = world.members, source.first_member
    while members[position] != bearer.index:
        position += 1
    step = 1 if target.index > source.index else -1
    destination = target.first_member - 1 if step > 0 else target.end_member
    for index in range(position, destination, step):
        members[index] = members[index + step]
    members[destination] = bearer.index
    for index in range(min(source.index, target.index), max(source.index, target.index)):
        world.queues[index].end_member -= step
        world.queues[index + 1].first_member -= step
        world.queues[index].wake_tick = world.queues[index + 1].wake_tick = 0
