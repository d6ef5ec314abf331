"""Sensor-side step of the federated fit: reduces inter-arrival times to a tail summary."""

import math

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError
from airtakt.core.sensors.tail import TailSummaries

TAIL_FRACTION = 0.01
MIN_GAP_S = 1e-9
LEARNING_RATE = 0.01
ASCENT_STEPS = 3000
_MIN_SHAPE = -1.0  # Below it the likelihood has no maximum.
_MIN_WINDOW = 16


def summarise(gaps_s: Floats, *, local_models: bool = False) -> TailSummaries:
    """Return the tail summaries of `gaps_s`: one row of chronological inter-arrival times per sensor.

    Times below 1 ns are clamped to 1 ns. `local_models` adds each sensor's local fit and Hurst exponent,
    which the paper's estimators require. Raises `InputError` unless `gaps_s` is a nonempty, finite 2-D array.
    """
    if gaps_s.ndim != 2 or not gaps_s.size or not np.isfinite(gaps_s).all():
        raise InputError(
            f"gaps_s (shape={gaps_s.shape}) must have one row of finite gaps per sensor; "
            "pass a nonempty 2-D array without NaN or infinity"
        )
    sample_count = gaps_s.shape[1]
    exceedance_count = round(TAIL_FRACTION * sample_count)
    largest = -np.log(
        np.maximum(np.partition(gaps_s, exceedance_count)[:, : exceedance_count + 1], MIN_GAP_S)
    )
    excesses = largest[:, :-1] - largest[:, -1:]
    columns = {
        "samples": np.full(len(gaps_s), sample_count),
        "threshold": largest[:, -1],
        "exceedances": np.count_nonzero(excesses, axis=1),
        "excess_sum": excesses.sum(axis=1),
        "excess_square_sum": (excesses**2).sum(axis=1),
    }
    if local_models:
        columns["scale"], columns["shape"] = fit_local_models(excesses)
        columns["hurst"] = estimate_hurst_exponent(gaps_s)
    return TailSummaries(**columns)


def fit_local_models(excesses: Floats) -> tuple[Floats, Floats]:
    """Return (sigma, xi) for each row of `excesses` by gradient ascent from (1, 0) (eq. 13).

    Zero entries are ignored. On small samples plain ascent often leaves the distribution's support. Such a
    step, or one that lowers the likelihood, is rejected and that sensor's learning rate is halved.
    """
    weights = (excesses > 0) / np.maximum(np.count_nonzero(excesses, axis=1, keepdims=True), 1)
    model = np.array([np.ones(len(excesses)), np.zeros(len(excesses))])
    learning_rate = np.full(len(excesses), LEARNING_RATE)
    current = _compute_log_likelihood(excesses, weights, model)
    for _ in range(ASCENT_STEPS):
        candidate = model + learning_rate * current[1:]
        candidate[1] = np.maximum(candidate[1], _MIN_SHAPE)
        proposed = _compute_log_likelihood(excesses, weights, candidate)
        is_accepted = (proposed[0] >= current[0]) & np.isfinite(proposed).all(axis=0)
        model, current = np.where(is_accepted, candidate, model), np.where(is_accepted, proposed, current)
        learning_rate = np.where(
            is_accepted, np.minimum(1.5 * learning_rate, LEARNING_RATE), learning_rate / 2
        )
    return model[0], model[1]


@np.errstate(all="ignore")
def _compute_log_likelihood(excesses: Floats, weights: Floats, model: Floats) -> Floats:
    """Return rows: mean log-likelihood, its gradient in sigma, in xi. Not finite outside the support."""
    scale, shape = model[:, :, None]
    scaled = excesses / scale
    shape_term = shape * scaled
    # Both terms of the paper's gradient in xi diverge at xi = 0; the series of their sum does not.
    curvature = np.where(
        abs(shape_term) < 1e-4,
        0.5 - 2 * shape_term / 3,
        (np.log1p(shape_term) - shape_term / (1 + shape_term)) / shape_term**2,
    )
    ratio_term = scaled / (1 + shape_term)
    terms = (
        -np.log(scale) - (1 + shape) * (ratio_term + curvature * shape_term * scaled),
        ((1 + shape) * ratio_term - 1) / scale,
        curvature * scaled**2 - ratio_term,
    )
    return np.array([(weights * term).sum(axis=1) for term in terms])


def estimate_hurst_exponent(series: Floats) -> Floats:
    """Return each row's Hurst exponent by rescaled range (R/S); 0.5 if it is too short or constant.

    Uncorrected R/S classifies almost every independent series as dependent, so the slope is taken relative to
    the expected R/S of independent values (Anis and Lloyd).
    """
    row_count, length = series.shape
    windows = [length >> halvings for halvings in range(1, (length // _MIN_WINDOW).bit_length())]
    if len(windows) < 2:
        return np.full(row_count, 0.5)
    ratios = [
        _compute_rescaled_range(series, window) / _compute_expected_rescaled_range(window)
        for window in windows
    ]
    # Weight each window size by the square root of its window count, the inverse of its standard error.
    slope = np.polyfit(np.log(windows), np.log(ratios), 1, w=np.power(windows, -0.5))[0]
    return np.asarray(np.clip(0.5 + slope, 0, 1))


def _compute_rescaled_range(series: Floats, window: int) -> Floats:
    segments = series[:, : series.shape[1] // window * window].reshape(len(series), -1, window)
    cumulative_deviation = np.cumsum(segments - segments.mean(axis=2, keepdims=True), axis=2)
    constant_ratio = np.full(cumulative_deviation.shape[:2], _compute_expected_rescaled_range(window))
    ratio = np.divide(
        np.ptp(cumulative_deviation, axis=2),
        segments.std(axis=2),
        out=constant_ratio,
        where=np.ptp(segments, axis=2) > 0,
    )
    return np.asarray(ratio.mean(axis=1))


def _compute_expected_rescaled_range(window: int) -> float:
    steps = np.arange(1, window)
    prefactor = math.exp(math.lgamma((window - 1) / 2) - math.lgamma(window / 2)) / math.sqrt(math.pi)
    return float(prefactor * np.sqrt((window - steps) / steps).sum())
