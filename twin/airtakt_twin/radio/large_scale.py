"""Line of sight, path loss, shadowing and spreads in an indoor factory (TR 38.901, 7.4 and 7.5, steps 1-4).

All are functions of position and cell only, and therefore independent of the other devices.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from airtakt.core.arrays import Bools, Floats, Ints
from airtakt_twin.scenario.network import Clutter, Hall

CORRELATION_DISTANCE_M = 10.0
WAVES = 48
ALL_CELLS = slice(None)

# Table 7.4.1-1, in dB: loss at 1 m and 1 GHz, per decade of distance, per decade of frequency; shadowing.
_PATH_LOSS = {
    "LOS": (31.84, 21.5, 19.0, 4.3),
    "SL": (33.0, 25.5, 20.0, 5.7),
    "DL": (18.6, 35.7, 20.0, 7.2),
    "SH": (32.4, 23.0, 20.0, 5.9),
    "DH": (33.63, 21.9, 20.0, 4.0),
}


def compute_path_loss_db(clutter: Clutter, frequency_ghz: float, distance_m: Floats, los: Bools) -> Floats:
    """Return the path loss of Table 7.4.1-1. `distance_m` is clamped to at least 1 m."""
    decades = np.log10(np.maximum(distance_m, 1))
    curve_db = {
        name: at_1m + slope * decades + per_frequency * np.log10(frequency_ghz)
        for name, (at_1m, slope, per_frequency, _) in _PATH_LOSS.items()
        if name in ("LOS", "SL", clutter)
    }
    floor_db = np.maximum(curve_db["LOS"], curve_db["SL"]) if clutter == "DL" else curve_db["LOS"]
    loss_db: Floats = np.where(los, curve_db["LOS"], np.maximum(curve_db[clutter], floor_db))
    return loss_db


def compute_los_probability(
    hall: Hall, ground_m: Floats, cell_height_m: Floats, device_height_m: Floats
) -> Floats:
    """Return the probability of Table 7.4.2-1. It is 1 for a high cell and a device above the clutter."""
    obstacle_count = ground_m / hall.clutter_size_m
    if hall.clutter.endswith("H"):
        obstructed_height_m = np.maximum(hall.clutter_height_m - device_height_m, 0)
        obstacle_count = obstacle_count * obstructed_height_m / (cell_height_m - device_height_m)
    return np.asarray((1 - hall.clutter_density) ** obstacle_count)


class GaussianRandomField:
    """A standard normal field per cell, with spatial correlation exp(-distance / `correlation_m`).

    It is a sum of plane waves whose wave numbers are drawn from the spectrum of that correlation.
    """

    def __init__(self, rng: np.random.Generator, cell_count: int, correlation_m: float) -> None:
        quantile, heading, phase = rng.random((cell_count, 3, WAVES)).transpose(1, 0, 2)
        quantile = (np.arange(WAVES) + quantile) / WAVES
        wave_number = np.sqrt((1 - quantile) ** -2 - 1) / correlation_m
        components = wave_number * np.cos(2 * np.pi * heading), wave_number * np.sin(2 * np.pi * heading)
        self._waves = np.stack([*components, 2 * np.pi * phase]).astype(np.float32)

    def evaluate(self, positions_m: Floats, cells: Ints | slice = ALL_CELLS) -> Floats:
        """Return `[..., position, cell]` values for `positions_m[..., position, axis]`."""
        waves = self._waves[:, cells]
        waves = np.moveaxis(waves.reshape(*waves.shape[:-2], -1), 0, -2)
        homogeneous = np.ones((*positions_m.shape[:-1], 3), np.float32)
        homogeneous[..., :2] = positions_m[..., :2]
        angles = homogeneous @ waves
        sums = np.einsum("iw->i", np.cos(angles, out=angles).reshape(-1, WAVES))
        values: Floats = sums.reshape(*positions_m.shape[:-1], -1) * np.sqrt(2 / WAVES)
        return values


class Spreads(NamedTuple):
    """The large-scale parameters of Table 7.5-6, for each link."""

    los: Bools
    rice_db: Floats
    delay_s: Floats
    departure_azimuth_deg: Floats
    arrival_azimuth_deg: Floats
    departure_zenith_deg: Floats
    arrival_zenith_deg: Floats


class Propagation:
    """Large-scale propagation in one hall. Positions are `[x, y, height]`; results are `[device, cell]`.

    `cells[..., cell]` selects different cells for each batch of `devices_m[..., device, axis]`.
    """

    def __init__(self, hall: Hall, frequency_ghz: float, cells_m: Floats, layout: int) -> None:
        self.hall, self.frequency_ghz, self.cells_m = hall, frequency_ghz, cells_m
        self._los_field, self._shadowing, *self._spreads = (
            GaussianRandomField(
                np.random.default_rng([layout, index, *b"field"]), len(cells_m), correlation_m
            )
            for index, correlation_m in enumerate([hall.clutter_size_m / 2] + [CORRELATION_DISTANCE_M] * 7)
        )

    def compute_los(self, devices_m: Floats, cells: Ints | slice = ALL_CELLS) -> Bools:
        """Return whether each link has line of sight."""
        ground_m, cell_height_m = self._compute_geometry_m(devices_m, cells)
        probability = compute_los_probability(self.hall, ground_m, cell_height_m, devices_m[..., 2:])
        return np.less(ndtr(self._los_field.evaluate(devices_m, cells)), probability)

    def compute_gain_db(self, devices_m: Floats, los: Bools, cells: Ints | slice = ALL_CELLS) -> Floats:
        """Return shadowing minus path loss."""
        ground_m, cell_height_m = self._compute_geometry_m(devices_m, cells)
        distance_m = np.sqrt(ground_m**2 + (cell_height_m - devices_m[..., 2:]) ** 2)
        sigma_db = np.where(los, _PATH_LOSS["LOS"][3], _PATH_LOSS[self.hall.clutter][3]) * self.hall.shadowing
        loss_db = compute_path_loss_db(self.hall.clutter, self.frequency_ghz, distance_m, los)
        gain_db: Floats = sigma_db * self._shadowing.evaluate(devices_m, cells) - loss_db
        return gain_db

    def _compute_geometry_m(self, devices_m: Floats, cells: Ints | slice) -> tuple[Floats, Floats]:
        """Return each link's ground distance and cell height."""
        x_m, y_m, height_m = self.cells_m.T[:, cells][..., None, :]
        return np.sqrt((devices_m[..., :1] - x_m) ** 2 + (devices_m[..., 1:2] - y_m) ** 2), height_m

    def compute_spreads(self, devices_m: Floats, los: Bools) -> Spreads:
        """Return the Rice factor and the delay and angle spreads of each link."""
        rice, delay, asd, asa, zsd, zsa = (field.evaluate(devices_m) for field in self._spreads)
        # With line of sight: the Cholesky factor of the correlations K-DS -0.7, K-ASD -0.5, DS-ASD 0.
        los_delay = -0.7 * rice + 0.7141 * delay
        los_asd = -0.5 * rice - 0.4901 * delay + 0.7140 * asd
        hall, lg_f = self.hall, np.log10(1 + self.frequency_ghz)
        volume_per_surface_m = 0.5 / (1 / hall.length_m + 1 / hall.width_m + 1 / hall.height_m)

        def select_spread(lg_with_los: Floats, lg_without: Floats, limit: float) -> Floats:
            return np.asarray(np.minimum(10 ** np.where(los, lg_with_los, lg_without), limit))

        return Spreads(
            los,
            7 + 8 * rice,
            select_spread(
                np.log10(26 * volume_per_surface_m + 14) - 9.35 + 0.15 * los_delay,
                np.log10(30 * volume_per_surface_m + 32) - 9.44 + 0.19 * delay,
                np.inf,
            ),
            select_spread(1.56 + 0.25 * los_asd, 1.57 + 0.2 * asd, 104),
            select_spread(1.78 - 0.18 * lg_f + (0.12 * lg_f + 0.2) * asa, 1.72 + 0.3 * asa, 104),
            select_spread(1.35 + 0.35 * zsd, 1.2 + 0.55 * zsd, 52),
            select_spread(1.5 - 0.2 * lg_f + 0.35 * zsa, 1.45 - 0.13 * lg_f + 0.45 * zsa, 52),
        )
