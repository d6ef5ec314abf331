"""Clusters and rays of indoor factory links (TR 38.901, 7.5, steps 5-10). The cell is the departure end."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyval

from airtakt.core.arrays import Bools, Floats, Ints
from airtakt_twin.radio.large_scale import Spreads

CLUSTERS = 25
RAYS = 20
CLUSTER_DELAY_SPREAD_S = 3.91e-9

_OFFSETS = np.outer(  # Table 7.5-3
    [0.0447, 0.1413, 0.2492, 0.3715, 0.5129, 0.6797, 0.8844, 1.1481, 1.5195, 2.1551], [1, -1]
).ravel()
_SUBCLUSTER = np.array([0] * 8 + [1] * 4 + [2] * 4 + [1] * 2 + [0] * 2)  # Table 7.5-5


class Rays(NamedTuple):
    """`[link, ray]` arrays. The last ray is the direct path, with zero power without line of sight."""

    power: Floats
    tap: Ints
    """Index into `tap_delay_s`. Rays of one cluster or sub-cluster have the same delay."""
    tap_delay_s: Floats
    departure_azimuth_rad: Floats
    arrival_azimuth_rad: Floats
    departure_zenith_rad: Floats
    arrival_zenith_rad: Floats
    cross_polar_lin: Floats
    """Relative amplitude of the leakage into the orthogonal polarization."""


def draw_rays(rng: np.random.Generator, spreads: Spreads, offset_m: Floats) -> Rays:
    """Sample the rays of links with the cell-to-device vectors `offset_m[link, axis]`."""
    los, rice_db = spreads.los[:, None], spreads.rice_db[:, None]
    delay_s, power = _draw_delays_and_powers(rng, los, spreads.delay_s[:, None])
    # The standard's polynomials in K are invalid in the far tails of its distribution.
    fitted_db = np.clip(rice_db, -9, 30)
    delay_s /= np.where(los, polyval(fitted_db, [0.7705, -0.0433, 0.0002, 1.7e-5]), 1)
    tap, tap_delay_s = _assign_taps(delay_s, power)
    direct = np.where(los, 1 / (1 + 10 ** (-rice_db / 10)), 0)
    power *= 1 - direct

    with_direct = power + direct * (np.arange(CLUSTERS) == 0)
    log_attenuation = -np.log(np.maximum(with_direct / with_direct.max(axis=1, keepdims=True), 1e-12))
    c_phi = 1.358 * np.where(los, polyval(fitted_db, [1.1035, -0.028, -0.002, 0.0001]), 1)
    c_theta = 1.282 * np.where(los, polyval(fitted_db, [1.3086, 0.0339, -0.0077, 0.0002]), 1)
    in_azimuth, in_zenith = 2 / 1.4 * np.sqrt(log_attenuation) / c_phi, log_attenuation / c_theta
    azimuth_deg = np.degrees(np.arctan2(offset_m[:, 1], offset_m[:, 0]))
    zenith_deg = np.degrees(np.arctan2(np.hypot(offset_m[:, 0], offset_m[:, 1]), offset_m[:, 2]))
    zod_ray_deg = 0.375 * 10 ** np.where(los, 1.35, 1.2)[..., None]

    cross_polar_db = np.where(los, 12, 11) + 6 * rng.standard_normal((len(los), CLUSTERS * RAYS), np.float32)
    return Rays(
        _append_direct_ray(np.repeat(power / RAYS, RAYS, axis=1), direct),
        tap,
        tap_delay_s,
        _draw_angles(rng, los, azimuth_deg, in_azimuth, spreads.departure_azimuth_deg, 5),
        _draw_angles(rng, los, azimuth_deg + 180, in_azimuth, spreads.arrival_azimuth_deg, 8),
        _draw_angles(rng, los, zenith_deg, in_zenith, spreads.departure_zenith_deg, zod_ray_deg),
        _draw_angles(rng, los, 180 - zenith_deg, in_zenith, spreads.arrival_zenith_deg, 9),
        np.exp(_append_direct_ray(cross_polar_db * (-np.log(10) / 20), -np.inf)),
    )


def _draw_delays_and_powers(rng: np.random.Generator, los: Bools, spread_s: Floats) -> tuple[Floats, Floats]:
    """Sample `[link, cluster]` delays in seconds and normalized powers (steps 5 and 6)."""
    scaling = np.where(los, 2.7, 3.0)
    delay = np.sort(rng.standard_exponential((len(los), CLUSTERS)), axis=1)
    delay -= delay[:, :1]
    shadowing_db = np.where(los, 4, 3) * rng.standard_normal(delay.shape)
    power = np.exp(-delay * (scaling - 1)) * 10 ** (shadowing_db / 10)
    power[power < 10**-2.5 * power.max(axis=1, keepdims=True)] = 0
    return delay * scaling * spread_s, power / power.sum(axis=1, keepdims=True)


def _assign_taps(delay_s: Floats, power: Floats) -> tuple[Ints, Floats]:
    """Assign one tap per cluster, plus two sub-cluster taps to each of the two strongest (step 11)."""
    links = np.arange(len(power))
    tap = np.tile(np.arange(CLUSTERS)[:, None], (len(power), 1, RAYS))
    for cluster in np.argsort(-power, axis=1)[:, :2].T:
        tap[links, cluster] = np.where(_SUBCLUSTER, delay_s.shape[1] + _SUBCLUSTER - 1, cluster[:, None])
        subcluster_delays_s = delay_s[links, cluster, None] + CLUSTER_DELAY_SPREAD_S * np.array([1.28, 2.56])
        delay_s = np.hstack([delay_s, subcluster_delays_s])
    return np.pad(tap.reshape(len(power), -1), ((0, 0), (0, 1))), delay_s


def _draw_angles(
    rng: np.random.Generator,
    los: Bools,
    direct_deg: Floats,
    distance: Floats,
    spread_deg: Floats,
    ray_spread_deg: Floats | float,
) -> Floats:
    """Sample angles in radians (steps 7 and 8). Clusters are `distance` spreads from the direct ray."""
    side = np.where(rng.random(distance.shape) < 0.5, -1, 1)
    cluster_deg = spread_deg[:, None] * (side * distance + rng.standard_normal(distance.shape) / 7)
    cluster_deg += direct_deg[:, None] - los * cluster_deg[:, :1]
    # Sampling from a few permutations couples the rays randomly, without one permutation per cluster.
    permutations = rng.permuted(np.tile(_OFFSETS, (CLUSTERS, 1)), axis=1)
    ray_deg = (
        cluster_deg[..., None] + ray_spread_deg * permutations[rng.integers(CLUSTERS, size=distance.shape)]
    )
    return _append_direct_ray(ray_deg, direct_deg[:, None]) * np.float32(np.pi / 180)


def _append_direct_ray(scattered: Floats, direct: Floats | float) -> Floats:
    rays = np.empty((len(scattered), CLUSTERS * RAYS + 1), np.float32)
    rays[:, :-1], rays[:, -1:] = scattered.reshape(len(scattered), -1), direct
    return rays
