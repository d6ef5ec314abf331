"""Random inter-arrival times and channel gains. Each sampler returns one row per sensor."""

import numpy as np
from scipy import fft, special

from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError
from airtakt_twin.scenario.sensors import SensorSettings

MIN_FADING_LIN = 1e-6
"""Without a floor, the mean airtime under Rayleigh fading is infinite."""


def draw_gains_lin(settings: SensorSettings, rng: np.random.Generator, shape: tuple[int, int]) -> Floats:
    """Draw linear power gains with block fading that is independent between samples."""
    if rice_factor := settings.rice_factor_lin:
        fading = rng.noncentral_chisquare(2, 2 * rice_factor, shape) / (2 + 2 * rice_factor)
    else:
        fading = rng.standard_exponential(shape)
    return settings.mean_gain_lin * np.maximum(fading, MIN_FADING_LIN)


def draw_gaps_s(settings: SensorSettings, rng: np.random.Generator, shape: tuple[int, int]) -> Floats:
    """Draw inter-arrival times in seconds.

    Correlation comes from a Gaussian copula over fractional noise, which preserves the marginal distribution.
    """
    if settings.hurst == 0.5:
        return compute_gap_quantiles_s(settings, rng.random(shape))
    gaps_s = draw_fractional_noise(settings.hurst, rng, shape)
    for row in gaps_s:
        row[:] = compute_gap_quantiles_s(settings, special.ndtr(row))
    return gaps_s


def compute_gap_quantiles_s(settings: SensorSettings, levels: Floats) -> Floats:
    """Return the inter-arrival time quantiles, in seconds, at the probabilities `levels`."""
    if settings.arrivals == "half-normal":
        relative = np.sqrt(np.pi) * special.erfinv(levels)
    elif settings.arrivals == "exponential":
        relative = -np.log1p(-levels)
    else:
        centred = 2 * levels - 1
        relative = 1 + settings.jitter * np.sign(centred) * (1 - np.sqrt(1 - np.abs(centred)))
    return np.asarray(settings.mean_gap_s * relative)


def draw_fractional_noise(hurst: float, rng: np.random.Generator, shape: tuple[int, int]) -> Floats:
    """Draw exact fractional Gaussian noise of unit variance, by circulant embedding (Davies and Harte)."""
    half_length = fft.next_fast_len(shape[1], real=True)
    lags = np.abs(np.arange(-1, half_length + 2.0))
    covariance = np.diff(lags ** (2 * hurst), 2) / 2
    amplitudes = np.sqrt(np.maximum(fft.dct(covariance, type=1), 0))
    noise = np.empty(shape)
    for row in noise:
        row[:] = fft.irfft(amplitudes * fft.rfft(rng.standard_normal(2 * half_length)))[: shape[1]]
    return noise


def trace_gaps_s(times_s: Floats) -> Floats:
    """Return the inter-arrival times in seconds of `times_s`, which may be unsorted or contain duplicates.

    Raises `InputError` unless all times are finite and at least two differ.
    """
    gaps_s = np.diff(np.sort(times_s))
    if not (np.isfinite(gaps_s).all() and gaps_s.any()):
        raise InputError("an arrival trace needs finite times, and at least two that differ")
    return gaps_s
