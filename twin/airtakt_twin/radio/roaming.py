"""The channel of roaming devices: those that move far enough to change their serving cell.

Large-scale gains are evaluated on demand from the hall's random fields, so they are spatially consistent
(TR 38.901, 7.6.3) and memory is independent of the routes' lengths. Small-scale fading is read from one
shared table, at a different offset for each link.
"""

from dataclasses import dataclass

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints
from airtakt_twin.radio.fading import (
    POINTS_PER_WAVELENGTH,
    Antennas,
    compute_channel_matrices,
    compute_fading_powers,
)
from airtakt_twin.radio.large_scale import ALL_CELLS, Propagation, Spreads
from airtakt_twin.radio.positions import get_device_values
from airtakt_twin.radio.rays import draw_rays
from airtakt_twin.radio.routes import Routes
from airtakt_twin.scenario import Scenario

TRACKED_CELL_COUNT = 8
SEGMENT_COUNT = 32
SEGMENT_POINTS = 16 * POINTS_PER_WAVELENGTH
OVERLAP_POINTS = POINTS_PER_WAVELENGTH
FADING_POINTS = SEGMENT_COUNT * SEGMENT_POINTS


@dataclass(frozen=True, eq=False)
class Roaming:
    """The roaming devices of one episode. Arrays have one row per entry of `device_indices`."""

    device_indices: Ints
    routes: Routes
    speed_m_per_s: Floats
    extra_loss_db: Floats
    on_track: Bools
    """Whether the route is a short track, on which line of sight keeps its value `initial_los`."""
    initial_los: Bools
    propagation: Propagation

    def compute_links(self, travelled_m: Floats) -> tuple[Floats, Bools]:
        """Return `[sample, device, cell]` linear gains and line of sight at `travelled_m[sample, device]`."""
        return self._compute_selected_links(self.routes.compute_positions_m(travelled_m), ALL_CELLS)

    def compute_stretches(self, travelled_m: Floats) -> tuple[Floats, Bools]:
        """Return `compute_links` for the short stretches `travelled_m[stretch, sample, device]`.

        Only the strongest `TRACKED_CELL_COUNT` cells are evaluated at every sample. The others keep their
        values at the middle of the stretch, which makes the cost nearly independent of the cell count.
        """
        if len(self.propagation.cells_m) <= TRACKED_CELL_COUNT:
            return self.compute_links(travelled_m)
        sample_count = travelled_m.shape[1]
        middle = self.compute_links(travelled_m[:, sample_count // 2, None])
        cells = np.argpartition(-middle[0], TRACKED_CELL_COUNT)[..., :TRACKED_CELL_COUNT]
        tracked = self._compute_selected_links(self.routes.compute_positions_m(travelled_m), cells[:, 0])
        gain_lin, los = middle[0].repeat(sample_count, axis=1), middle[1].repeat(sample_count, axis=1)
        np.put_along_axis(gain_lin, cells, tracked[0], axis=-1)
        np.put_along_axis(los, cells, tracked[1], axis=-1)
        return gain_lin, los

    def _compute_selected_links(self, positions_m: Floats, cells: Ints | slice) -> tuple[Floats, Bools]:
        """Evaluate `positions_m[..., sample, device, axis]` for all cells or `cells[..., device, cell]`."""
        # Per-device cells need the device as a batch axis.
        axes = (-3, -2) if isinstance(cells, np.ndarray) else (0, 0)
        los = self.propagation.compute_los(positions_m.swapaxes(*axes), cells).swapaxes(*axes)
        if self.on_track.any():
            initial_los = self.initial_los
            if isinstance(cells, np.ndarray):
                initial_los = np.take_along_axis(initial_los[None], cells, axis=-1)[:, None]
            los = np.where(self.on_track[:, None], initial_los, los)
        gain_db = self.propagation.compute_gain_db(positions_m.swapaxes(*axes), los.swapaxes(*axes), cells)
        gain_db = gain_db.swapaxes(*axes) - self.extra_loss_db[:, None]
        return np.exp(gain_db.astype(np.float32) * np.float32(np.log(10) / 10)), los

    def draw_fading(self, rng: np.random.Generator, antennas: Antennas, offsets_hz: Floats) -> Floats:
        """Sample the shared fading table as `[line of sight, point, power or determinant, sub-band]`.

        It is a cyclic sequence of cross-faded segments. Each has the large-scale parameters of a random
        position on the routes and its nearest cell.
        """
        travelled_m = rng.random((SEGMENT_COUNT, len(self.device_indices))) * self.routes.length_m
        segments = np.arange(SEGMENT_COUNT)
        devices = rng.integers(len(self.device_indices), size=SEGMENT_COUNT)
        positions_m = self.routes.compute_positions_m(travelled_m)[segments, devices]
        offsets_m = positions_m[:, None] - self.propagation.cells_m
        cells = np.linalg.norm(offsets_m, axis=-1).argmin(axis=1)
        wavelengths = np.arange(SEGMENT_POINTS + OVERLAP_POINTS) / POINTS_PER_WAVELENGTH
        weight = np.linspace(0, 1, OVERLAP_POINTS, dtype=np.float32)[:, None, None]
        tables = []
        for los in (False, True):
            spreads = self.propagation.compute_spreads(positions_m, np.full(offsets_m.shape[:2], los))
            rays = draw_rays(
                rng, Spreads._make(values[segments, cells] for values in spreads), offsets_m[segments, cells]
            )
            heading_rad = rng.uniform(0, 2 * np.pi, SEGMENT_COUNT).astype(np.float32)
            matrices = compute_channel_matrices(rng, rays, antennas, heading_rad, wavelengths, offsets_hz)
            powers = compute_fading_powers(matrices, np.ones((len(matrices), SEGMENT_COUNT)), SEGMENT_COUNT)
            previous_tail = np.roll(powers[:, SEGMENT_POINTS:], 1, axis=0)
            powers[:, :OVERLAP_POINTS] = weight * powers[:, :OVERLAP_POINTS] + (1 - weight) * previous_tail
            tables.append(np.concatenate(powers[:, :SEGMENT_POINTS]))
        return np.stack(tables)


def build_roaming(
    scenario: Scenario,
    propagation: Propagation,
    routes_m: list[Floats],
    half_track_m: Floats,
    gain_db: Floats,
    ends_db: Floats,
) -> Roaming | None:
    """Return the devices that move on a route, or on a track on which event A3 triggers; None without any.

    `half_track_m[device, axis]` points from a track's midpoint to one end. `gain_db[device, cell]` is the
    gain at the midpoint, and `ends_db[end, device, cell]` its change towards each end.
    """
    speed_m_per_s, handover = get_device_values(scenario, "speed_m_per_s"), scenario.handover
    # The device is beyond this fraction of a half track for exactly the time to trigger.
    track_m = np.maximum(2 * np.linalg.norm(half_track_m, axis=1), 1e-9)
    fraction = np.maximum(1 - handover.time_to_trigger_s * speed_m_per_s / track_m, 0)
    trigger_db = gain_db + fraction[:, None] * ends_db
    serving_db = trigger_db[:, np.arange(len(gain_db)), gain_db.argmax(axis=1)]
    on_track = (trigger_db.max(axis=2) > serving_db + handover.hysteresis_db).any(axis=0)
    on_track &= handover.enabled & (get_device_values(scenario, "track_m") >= handover.min_track_m)
    on_track[[*scenario.links]] = False  # The geometry of a measured link is unknown.
    on_route = np.array([len(route_m) > 1 for route_m in routes_m]) & (speed_m_per_s > 0)
    if not len(devices := np.flatnonzero(on_route | on_track)):
        return None
    track_offsets_m = half_track_m[:, None] * np.array([[0], [1], [-1]])
    return Roaming(
        device_indices=devices,
        routes=Routes([routes_m[d] + track_offsets_m[d] if on_track[d] else routes_m[d] for d in devices]),
        speed_m_per_s=speed_m_per_s[devices],
        extra_loss_db=get_device_values(scenario, "extra_loss_db")[devices],
        on_track=on_track[devices],
        initial_los=propagation.compute_los(np.array([routes_m[device][0] for device in devices])),
        propagation=propagation,
    )
