"""Federated model of short inter-arrival times: a generalized Pareto tail of X = -ln(gap_s) (section IV)."""

from dataclasses import dataclass
from math import nan
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.errors import InputError
from airtakt.core.sensors.classes import Estimator
from airtakt.core.sensors.selection import compute_variance_costs, find_optimal_selection
from airtakt.core.table import ColumnTable, define_column
from airtakt.core.telemetry import MAX_DURATION_S

MIN_EXCEEDANCES = 30
_PRIOR_EXCEEDANCES = 100
_MARGIN_STANDARD_ERRORS = 1.1
"""Safety margin applied to each of threshold, mean and shape."""


@dataclass(frozen=True, kw_only=True, eq=False)
class TailSummaries(ColumnTable):
    """One row per sensor: the only statistics of its inter-arrival times that it transmits.

    Raises `InputError` if a row's count and sums are inconsistent.
    """

    samples: Ints = define_column(np.int64, 0, 1e12)
    threshold: Floats = define_column(np.float64, -50, 50)
    exceedances: Ints = define_column(np.int64, 0, 1e12)
    excess_sum: Floats = define_column(np.float64, 0, 1e14)
    excess_square_sum: Floats = define_column(np.float64, 0, 1e16)
    hurst: Floats = define_column(np.float64, 0, 1, missing=nan)
    scale: Floats = define_column(np.float64, 1e-12, 1e3, missing=nan)
    """`scale` and `shape` are the sensor's local fit. Only the paper's estimators use them."""
    shape: Floats = define_column(np.float64, -10, 10, missing=nan)

    def __post_init__(self) -> None:
        super().__post_init__()
        is_inconsistent = (
            (self.exceedances > self.samples)
            | (self.excess_sum**2 > 1.0001 * self.exceedances * self.excess_square_sum)
            | (self.excess_square_sum > 1.0001 * self.excess_sum**2)
        )
        for row in np.flatnonzero(is_inconsistent)[:1]:
            raise InputError(
                f"tail summary {row} is inconsistent: samples={self.samples[row]}, "
                f"exceedances={self.exceedances[row]}, excess_sum={self.excess_sum[row]:g}, "
                f"excess_square_sum={self.excess_square_sum[row]:g}; report the count of samples above "
                "the threshold, the sum of their excesses and the sum of the squared excesses"
            )


class TailModel(NamedTuple):
    """The aggregated generalized Pareto model of one class."""

    threshold: float
    tail_probability: float
    scale: float
    shape: float
    shortest_gap_s: float
    """x_eps of eq. 8."""
    exceedances: int


def compute_gap_quantile_s(threshold: float, scale: float, shape: float, probability_ratio: float) -> float:
    """Return the inter-arrival time quantile in seconds (eq. 7).

    Its probability is the threshold's exceedance probability divided by `probability_ratio`.
    """
    log_ratio = np.log(probability_ratio)
    with np.errstate(over="ignore"):
        return float(
            np.exp(-threshold - scale * (np.expm1(shape * log_ratio) / shape if shape else log_ratio))
        )


def aggregate_tail_model(
    summaries: TailSummaries, estimator: Estimator, probability: float
) -> TailModel | None:
    """Return the global model with its inter-arrival time quantile at `probability`.

    Returns None with fewer than `MIN_EXCEEDANCES` exceedances.
    """
    if estimator != Estimator.POOLED:
        summaries = summaries.take(~np.isnan(summaries.scale + summaries.shape) & (summaries.exceedances > 0))
    count = int(summaries.exceedances.sum())
    if count < MIN_EXCEEDANCES or not summaries.excess_square_sum.any():
        return None
    tail_probability = count / summaries.samples.sum(dtype=float)
    probability_ratio = tail_probability / probability
    if estimator == Estimator.POOLED:
        threshold, scale, shape, gap_s = _fit_pooled_model(summaries, probability_ratio)
    else:
        threshold, scale, shape = _average_local_models(summaries, selective=estimator == Estimator.SELECTED)
        gap_s = compute_gap_quantile_s(threshold, scale, shape, probability_ratio)
    return TailModel(threshold, float(tail_probability), scale, shape, min(gap_s, MAX_DURATION_S), count)


def _average_local_models(summaries: TailSummaries, *, selective: bool) -> tuple[float, float, float]:
    """Return the paper's weighted mean of the local (threshold, scale, shape)."""
    weights = summaries.exceedances
    if selective:
        weights = weights * find_optimal_selection(compute_variance_costs(weights, summaries.hurst), weights)
    models = [summaries.threshold, summaries.scale, summaries.shape]
    threshold, scale, shape = np.average(models, axis=1, weights=weights).tolist()
    return threshold, scale, shape


def _fit_pooled_model(
    summaries: TailSummaries, probability_ratio: float
) -> tuple[float, float, float, float]:
    """Fit all sensors' excesses by the method of moments; add a lower confidence bound on the quantile.

    A fit to few excesses is biased and averaging preserves the bias, whereas sums can be pooled without loss.
    """
    count = float(summaries.exceedances.sum())
    mean = max(summaries.excess_sum.sum() / count, 1e-12)
    variance = max((summaries.excess_square_sum.sum() - count * mean**2) / (count - 1), 1e-24)
    shape = max((1 - mean**2 / variance) / 2, -1.0)

    # Use a soft maximum: the sensors with the shortest inter-arrival times dominate the class's tail.
    max_threshold = summaries.threshold.max()
    relative_rates = np.exp((summaries.threshold - max_threshold) / mean)
    threshold = max_threshold + mean * np.log(np.average(relative_rates, weights=summaries.samples))

    # Correlation reduces the effective sample size, which the variance of the thresholds reveals.
    standard_error = count**-0.5
    threshold_error = max(standard_error, summaries.threshold.std() / mean / np.sqrt(len(summaries)))
    # A power-law density near zero has shape 0; shrink toward it, as few excesses cannot justify less.
    shape_bound = min(
        shape * count / (count + _PRIOR_EXCEEDANCES) + _MARGIN_STANDARD_ERRORS * standard_error, 0.5
    )
    scale_bound = mean * (1 + _MARGIN_STANDARD_ERRORS * threshold_error) * (1 - shape_bound)
    gap_s = compute_gap_quantile_s(
        threshold + _MARGIN_STANDARD_ERRORS * mean * threshold_error,
        scale_bound,
        shape_bound,
        max(probability_ratio, 1),
    )
    return float(threshold), float(mean * (1 - shape)), float(shape), gap_s
