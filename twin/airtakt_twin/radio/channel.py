"""The precomputed channel of one episode, as lookup tables for the slot loop."""

import math
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from airtakt.core.arrays import Floats, Ints
from airtakt_twin.radio.fading import (
    ANTENNAS,
    POINTS_PER_WAVELENGTH,
    compute_channel_matrices,
    compute_fading_powers,
)
from airtakt_twin.radio.large_scale import Propagation, Spreads
from airtakt_twin.radio.positions import compute_cell_positions_m, compute_device_routes_m, get_device_values
from airtakt_twin.radio.rays import draw_rays
from airtakt_twin.radio.roaming import FADING_POINTS, Roaming, build_roaming
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.network import Carrier

SUB_BANDS = 16
FADED_LINKS = 4
ROUTE_SAMPLE_COUNT = 32
DEVICES_PER_BATCH = 16  # The rays of one batch fit in the CPU cache.
THERMAL_NOISE_W_PER_HZ = 10 ** ((-174 - 30) / 10)


@dataclass(frozen=True, eq=False)
class Channel:
    cells_m: Floats
    devices_m: Floats
    gain_lin: Floats
    """`[device, cell]`: path loss, shadowing and extra loss at `devices_m`, the position at time 0."""
    strongest: Ints
    """`[device, link]`: indices of the cells with fading links, by descending gain. Link 0 is serving."""
    sub_band_edges: Ints
    """PRB indices."""
    fading: Floats
    """`[point, link, sub-band]`: mean power per antenna pair, relative to `gain_lin`.

    The row after the last link is the squared determinant of the serving link's matrix, which determines the
    rank-2 SINR.
    """
    first_point: Ints
    """The track of device d spans the points from `first_point[d]` up to `first_point[d + 1]`."""
    mean_gain_lin: Floats
    """`[device, cell]`: gain per antenna pair, averaged over the track and the band."""
    roaming: Roaming | None
    """The devices that can change their serving cell. For them, the other fields describe time 0."""
    fading_rows: Floats
    """`[row, sub-band]`: the memory of `fading`, followed by the table of `Roaming.draw_fading`."""

    @property
    def serving(self) -> Ints:
        return self.strongest[:, 0]


_BLAS = ThreadpoolController().select(user_api="blas")


def build_channel(scenario: Scenario, seed: int) -> Channel:
    """Build a channel. `scenario.layout` seeds large-scale values; `seed` seeds headings and rays."""
    # BLAS rounds differently with more threads, and a seed's results must not depend on the CPU count.
    with _BLAS.limit(limits=1):
        return _draw_channel(scenario, seed)


def _draw_channel(scenario: Scenario, seed: int) -> Channel:
    rng, carrier = np.random.default_rng([seed, *b"channel"]), scenario.carrier
    cells_m, routes_m = compute_cell_positions_m(scenario), compute_device_routes_m(scenario, seed)
    devices_m = np.array([route_m[0] for route_m in routes_m])
    propagation = Propagation(scenario.hall, carrier.frequency_ghz, cells_m, scenario.layout)
    los = propagation.compute_los(devices_m)
    gain_db = propagation.compute_gain_db(devices_m, los)
    link_db, measured = gain_db.copy(), scenario.links
    for device_index, link in measured.items():
        link_db[device_index] = np.negative(link.losses_db)
    strongest = np.argsort(-link_db, axis=1)[:, :FADED_LINKS]
    spreads = propagation.compute_spreads(devices_m, los)

    heading_rad = rng.uniform(0, 2 * np.pi, len(devices_m)).astype(np.float32)
    track_m = get_device_values(scenario, "track_m") * (get_device_values(scenario, "speed_m_per_s") > 0)
    track_m *= [len(route_m) == 1 for route_m in routes_m]
    half_track_m = (track_m / 2 * [np.cos(heading_rad), np.sin(heading_rad), 0 * heading_rad]).T
    ends_db = np.stack(
        [propagation.compute_gain_db(devices_m + side * half_track_m, los) - gain_db for side in (-1, 1)]
    )
    if roaming := build_roaming(scenario, propagation, routes_m, half_track_m, gain_db, ends_db):
        track_m[roaming.device_indices] = 0
    points = np.ceil(track_m / carrier.wavelength_m * POINTS_PER_WAVELENGTH).astype(int) + 1
    first_point = np.append(0, points.cumsum())

    edges = _compute_sub_band_edges(carrier)
    offsets_hz = (edges[:-1] + edges[1:] - carrier.prbs) / 2 * carrier.prb_hz
    antennas = ANTENNAS[scenario.phy.antennas]
    track_row_count = first_point[-1] * (strongest.shape[1] + 1)
    fading_rows = allocate_aligned((track_row_count + 4 * FADING_POINTS * bool(roaming), SUB_BANDS))
    fading = fading_rows[:track_row_count].reshape(first_point[-1], -1, SUB_BANDS)
    mean_fading = np.full(gain_db.shape, antennas.mean_gain_lin)
    for devices in _split_batches(track_m):
        device, cell = np.repeat(devices, strongest.shape[1]), strongest[devices].ravel()
        rays = draw_rays(
            rng, Spreads._make(s[device, cell] for s in spreads), devices_m[device] - cells_m[cell]
        )
        track_fraction = np.linspace(-1, 1, points[devices[0]])
        wavelengths = track_fraction * track_m[devices[0]] / 2 / carrier.wavelength_m
        matrices = compute_channel_matrices(rng, rays, antennas, heading_rad[device], wavelengths, offsets_hz)
        drift_db = np.maximum(np.outer(track_fraction, (-1, 1)), 0) @ ends_db[:, device, cell]
        powers = compute_fading_powers(matrices, 10 ** (drift_db / 10), len(devices))
        fading[first_point[devices[0]] : first_point[devices[-1] + 1]] = np.concatenate(powers)
        mean_fading[device, cell] = powers[:, :, :-1].mean(axis=1).mean(axis=-1).ravel()

    if roaming:
        fading_rows[track_row_count:] = roaming.draw_fading(rng, antennas, offsets_hz).reshape(-1, SUB_BANDS)
        mean_fading[roaming.device_indices] = antennas.mean_gain_lin
    gain_lin = 10 ** ((link_db - get_device_values(scenario, "extra_loss_db")[:, None]) / 10)
    gain_lin[[*measured]] /= mean_fading[[*measured]]  # A measured loss includes the mean fading.
    return Channel(
        cells_m,
        devices_m,
        gain_lin,
        strongest,
        edges,
        fading,
        first_point,
        gain_lin * mean_fading,
        roaming,
        fading_rows,
    )


def sample_link_gains_lin(channel: Channel) -> tuple[Ints, Floats]:
    """Return device indices and `[sample, cell]` mean gains: one per device, and more along routes."""
    devices = np.arange(len(channel.gain_lin))
    if (roaming := channel.roaming) is None:
        return devices, channel.mean_gain_lin
    fractions = np.arange(1, ROUTE_SAMPLE_COUNT)[:, None] / ROUTE_SAMPLE_COUNT
    gain_lin, _ = roaming.compute_links(fractions * roaming.routes.length_m)
    gain_lin *= (channel.mean_gain_lin / channel.gain_lin)[roaming.device_indices]
    return (
        np.append(devices, np.tile(roaming.device_indices, len(fractions))),
        np.vstack([channel.mean_gain_lin, *gain_lin]),
    )


def compute_noise_w(scenario: Scenario, noise_figure_db: Floats) -> Floats:
    """Return the thermal noise power per PRB, including the noise figure."""
    return THERMAL_NOISE_W_PER_HZ * scenario.carrier.prb_hz * np.power(10, noise_figure_db / 10)


def split_mean_gains_lin(channel: Channel) -> tuple[Floats, Floats]:
    """Return each device's mean gain to its serving cell, and the sum over all other cells."""
    serving_lin = channel.mean_gain_lin[np.arange(len(channel.serving)), channel.serving]
    return serving_lin, channel.mean_gain_lin.sum(axis=1) - serving_lin


def compute_reference_sinr_db(scenario: Scenario, channel: Channel) -> Floats:
    """Return each device's mean single-antenna downlink SINR when all cells transmit on all PRBs."""
    serving_lin, other_lin = split_mean_gains_lin(channel)
    return np.asarray(10 * np.log10(serving_lin / (other_lin + compute_relative_noise_lin(scenario))))


def compute_relative_noise_lin(scenario: Scenario) -> Floats:
    """Return each device's noise power per PRB, relative to a cell's transmit power per PRB."""
    noise_w = compute_noise_w(scenario, get_device_values(scenario, "noise_figure_db"))
    return noise_w / (scenario.cells.power_w / scenario.carrier.prbs)


def _compute_sub_band_edges(carrier: Carrier) -> Ints:
    """Split the carrier evenly, with an edge at the slice boundary. Narrow carriers have empty sub-bands."""
    border = carrier.urllc_prbs
    urllc_band_count = min(max(round(SUB_BANDS * border / carrier.prbs), 1), SUB_BANDS - 1) if border else 0
    lower = np.linspace(0, border, urllc_band_count, endpoint=False)
    return np.append(lower, np.linspace(border, carrier.prbs, SUB_BANDS - urllc_band_count + 1)).astype(int)


def _split_batches(track_m: Floats) -> list[Ints]:
    """Return batches of consecutive device indices with equal `track_m`."""
    runs = np.split(np.arange(len(track_m)), np.flatnonzero(np.diff(track_m)) + 1)
    return [batch for run in runs for batch in np.array_split(run, math.ceil(len(run) / DEVICES_PER_BATCH))]


def allocate_aligned(shape: tuple[int, ...]) -> Floats:
    """Return an uninitialized array in which each link's sub-bands occupy one 64-byte cache line."""
    size = math.prod(shape)
    buffer = np.empty(size + SUB_BANDS, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + size].reshape(shape)
