"""Initial mobility state, and the window of route samples that the slot loop interpolates."""

import numpy as np

from airtakt.core.arrays import Floats
from airtakt_twin.engine.state import LINK, NEVER, ROAMING, ROAMING_LINK, RecordTable, World, make_table
from airtakt_twin.radio.channel import Channel
from airtakt_twin.radio.fading import ANTENNAS, POINTS_PER_WAVELENGTH
from airtakt_twin.radio.positions import get_device_values
from airtakt_twin.radio.roaming import FADING_POINTS, Roaming
from airtakt_twin.scenario import Scenario

UPDATE_PERIOD_S = 0.02
"""Period of a roaming device's link update, power control and A3 evaluation: NR's default SSB period."""
SAMPLE_SPACING_M = 0.25
STRETCH_SAMPLES = 16
MAX_WINDOW_STRETCHES = 8
MAX_WINDOW_LINKS = 5000
ROAMING_ROWS_PER_POINT = 2


def init_tracks(bearers: RecordTable, scenario: Scenario, channel: Channel, rng: np.random.Generator) -> None:
    """Set the range of the fading table over which each of `bearers[direction, device]` oscillates."""
    track_m, link_rows = get_device_values(scenario, "track_m"), channel.fading.shape[1]
    bearers.rows_per_point, bearers.first_row = link_rows, channel.first_point[:-1] * link_rows
    bearers.points = np.diff(channel.first_point)
    if channel.roaming:
        # Each link adds an offset within the other half of the shared table.
        devices, points = channel.roaming.device_indices, FADING_POINTS // 2
        bearers.rows_per_point[:, devices] = ROAMING_ROWS_PER_POINT
        bearers.first_row[:, devices], bearers.points[:, devices] = (
            channel.first_point[-1] * link_rows,
            points,
        )
        track_m[devices] = points / POINTS_PER_WAVELENGTH * scenario.carrier.wavelength_m
    step_m = get_device_values(scenario, "speed_m_per_s") * scenario.carrier.tick_s
    bearers.track_step = step_m / np.maximum(2 * track_m, 2 * step_m + 1e-9) * 2**32
    bearers.track_phase = rng.integers(2**32, size=len(step_m))


def build_roaming_tables(
    network: np.record, scenario: Scenario, channel: Channel, rng: np.random.Generator
) -> tuple[RecordTable, RecordTable, RecordTable]:
    """Return `World.roaming`, `roaming_links` and `route_samples`, and set their fields of `network`."""
    carrier, handover, roaming = scenario.carrier, scenario.handover, channel.roaming
    shape = len(roaming.device_indices) if roaming else 0, len(channel.cells_m)
    devices, links = make_table(ROAMING, shape[0]), make_table(ROAMING_LINK, *shape)
    if roaming is None:
        network.roaming_tick = network.route_end_tick = NEVER
        return devices, links, make_table(LINK, 0, *shape)
    devices.device_index = roaming.device_indices
    links.gain_factor_lin = 1.0
    links.fading_offset = ROAMING_ROWS_PER_POINT * rng.integers(FADING_POINTS // 2, size=shape)
    network.roaming_period_ticks = carrier.convert_to_ticks(UPDATE_PERIOD_S)
    sample_interval_s = np.clip(SAMPLE_SPACING_M / roaming.speed_m_per_s.max(), UPDATE_PERIOD_S, 60)
    network.route_sample_ticks = carrier.convert_to_ticks(sample_interval_s)
    network.hysteresis_lin = 10 ** (handover.hysteresis_db / 10) if handover.enabled else np.inf
    network.trigger_ticks = carrier.convert_to_ticks(handover.time_to_trigger_s)
    network.interruption_ticks = carrier.convert_to_ticks(handover.interruption_s)
    network.mean_fading_lin = ANTENNAS[scenario.phy.antennas].mean_gain_lin
    stretch_count = min(max(MAX_WINDOW_LINKS // (links.size * STRETCH_SAMPLES), 1), MAX_WINDOW_STRETCHES)
    return devices, links, make_table(LINK, stretch_count * STRETCH_SAMPLES, *shape)


def scale_link_gains(world: World, factor_lin: Floats) -> None:
    """Multiply all gains by `factor_lin[device, cell]` from now on. Roaming devices measure the new gains."""
    world.links["gain_lin"] *= factor_lin
    world.route_samples["gain_lin"] *= factor_lin[world.roaming.device_index]
    world.roaming_links["gain_factor_lin"] *= factor_lin[world.roaming.device_index]


def advance_route_window(world: World, roaming: Roaming) -> None:
    """Fill `world.route_samples` with the window that starts at `route_end_tick`."""
    network, samples = world.network[0], world.route_samples.view(np.ndarray)
    ticks = network.route_end_tick + np.arange(len(samples)) * network.route_sample_ticks
    network.route_start_tick, network.route_end_tick = ticks[0], ticks[-1]
    travelled_m = ticks.reshape(-1, STRETCH_SAMPLES, 1) * network.tick_s * roaming.speed_m_per_s
    gain_lin, los = roaming.compute_stretches(travelled_m)
    links, variant_rows = (
        world.roaming_links.view(np.ndarray),
        np.int32(ROAMING_ROWS_PER_POINT * FADING_POINTS),
    )
    samples["gain_lin"] = gain_lin.reshape(samples.shape) * links["gain_factor_lin"]
    samples["column"] = los.reshape(samples.shape) * variant_rows + links["fading_offset"]
