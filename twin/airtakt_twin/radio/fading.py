"""The 2x2 channel matrix along a device's track, for each sub-band (TR 38.901, 7.5, step 11)."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from airtakt.core.arrays import Floats
from airtakt_twin.radio.rays import Rays

Complexes: TypeAlias = NDArray[np.complex64]

POINTS_PER_WAVELENGTH = 16


class Antennas(NamedTuple):
    """Two isotropic elements, identical at transmitter and receiver."""

    slant_rad: tuple[float, float]
    spacing_wavelengths: float
    """Element spacing along the hall's length."""
    mean_gain_lin: float
    """Mean gain per element pair, including the mean cross-polar leakage."""


ANTENNAS = {
    "cross-polarised": Antennas((math.pi / 4, -math.pi / 4), 0.0, 0.6),
    "vertical": Antennas((0.0, 0.0), 0.5, 1.0),
}


def compute_channel_matrices(
    rng: np.random.Generator,
    rays: Rays,
    antennas: Antennas,
    heading_rad: Floats,
    track_wavelengths: Floats,
    offsets_hz: Floats,
) -> Complexes:
    """Return `[track point, antenna pair, link, sub-band]` coefficients, excluding path loss.

    Rays are first summed in Doppler bins finer than the track's resolution. Two matrix products then replace
    the sum over 500 rays at each point.
    """
    links, taps = rays.tap_delay_s.shape
    half_bins = math.ceil(2 * np.ptp(track_wavelengths)) + 2
    bins = 2 * half_bins + 1
    doppler_cosine = np.sin(rays.arrival_zenith_rad) * np.cos(rays.arrival_azimuth_rad - heading_rad[:, None])
    doppler_bin = np.rint((doppler_cosine + 1) * half_bins).astype(np.intp)
    flat_index = ((np.arange(links)[:, None] * 4 * bins + doppler_bin) * taps + rays.tap).ravel()
    binned = np.zeros(links * 4 * bins * taps, np.complex64)
    for pair, amplitude in enumerate(_draw_amplitudes(rng, rays, antennas)):
        np.add.at(binned[pair * bins * taps :], flat_index, amplitude.ravel())

    spectrum = binned.reshape(links, -1, taps) @ _compute_phasor(-rays.tap_delay_s[..., None] * offsets_hz)
    by_bin = spectrum.reshape(links, 4, bins, -1).transpose(2, 1, 0, 3).reshape(bins, -1)
    return _sum_doppler_bins(by_bin, track_wavelengths).reshape(len(track_wavelengths), 4, links, -1)


def _sum_doppler_bins(by_bin: Complexes, track_wavelengths: Floats) -> Complexes:
    """Return `[point, column]` sums over `[bin, column]`, whose bins have Doppler cosines from -1 to 1.

    Opposite bins share a cosine and a sine, so one real matrix product suffices. It has half the operations
    of the complex product.
    """
    centre = len(by_bin) // 2
    positive, negative = by_bin[centre + 1 :], by_bin[centre - 1 :: -1]
    parts = np.concatenate(
        [by_bin[centre : centre + 1], positive + negative, (positive - negative) * np.complex64(1j)]
    )
    phasors = _compute_phasor(np.outer(track_wavelengths, np.linspace(0, 1, centre + 1)))
    sums: Complexes = (np.hstack([phasors.real, phasors.imag[:, 1:]]) @ parts.view(np.float32)).view(
        np.complex64
    )
    return sums


def compute_fading_powers(matrices: Complexes, drift_lin: Floats, device_count: int) -> Floats:
    """Return `[device, point, link, sub-band]` powers in the layout of `Channel.fading`.

    The links of `matrices` are grouped by device. `drift_lin[point, link]` scales their power.
    """
    points, band_count = len(matrices), matrices.shape[-1]
    drift_lin = drift_lin.astype(np.float32).reshape(points, device_count, -1, 1)
    matrices = matrices.reshape(points, 4, device_count, -1, band_count)
    parts = matrices.view(np.float32)
    squares = np.einsum("padlb,padlb->pdlb", parts, parts)
    mean_power = (squares[..., 0::2] + squares[..., 1::2]) * (drift_lin / 4)
    a, b, c, d = matrices[:, :, :, :1].swapaxes(0, 1)
    determinant = (np.abs(a * d - b * c) * drift_lin[:, :, :1]) ** 2
    return np.concatenate([mean_power, determinant], axis=2).swapaxes(0, 1)


def _draw_amplitudes(rng: np.random.Generator, rays: Rays, antennas: Antennas) -> list[Complexes]:
    """Return `[link, ray]` amplitudes per pair of device and cell elements (eq. 7.5-28 and 7.5-29)."""
    polarised = _compute_phasor(rng.random((4, *rays.power.shape), np.float32)) * np.sqrt(rays.power)
    polarised[1:3] *= rays.cross_polar_lin
    polarised[3, :, -1] = -polarised[0, :, -1]
    patterns = np.array([[math.cos(slant), math.sin(slant)] for slant in antennas.slant_rad], np.float32)
    pairs = np.tensordot(np.kron(patterns, patterns), polarised.view(np.float32), 1).view(np.complex64)
    if spacing := antennas.spacing_wavelengths:
        pairs[2:] *= _compute_phasor(
            spacing * np.sin(rays.arrival_zenith_rad) * np.cos(rays.arrival_azimuth_rad)
        )
        pairs[1::2] *= _compute_phasor(
            spacing * np.sin(rays.departure_zenith_rad) * np.cos(rays.departure_azimuth_rad)
        )
    return list(pairs)


def _compute_phasor(cycles: Floats) -> Complexes:
    """Return exp(2 pi i cycles). NumPy's float32 sine is many times faster than its complex exponential."""
    angle = (2 * np.pi * cycles).astype(np.float32, copy=False)
    phasor = np.empty(angle.shape, np.complex64)
    phasor.real, phasor.imag = np.cos(angle), np.sin(angle)
    return phasor
