"""Selection of the local models to average (the paper's problem 20)."""

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints

_EXACT_LAGS = 32


def compute_variance_costs(counts: Ints, hurst: Floats) -> Floats:
    """Return each sensor's term of eq. 19: n + 2 sum over lags m of (n - m) m^(2H - 2), or n if H <= 0.5.

    Lags above `_EXACT_LAGS` are integrated, so the run time is independent of `counts`.
    """
    costs = counts.astype(float)
    dependent = hurst > 0.5
    n, power = costs[dependent], 2 * hurst[dependent] - 2
    lagged = sum(np.maximum(n - lag, 0) * lag**power for lag in range(1, _EXACT_LAGS + 1))
    start, end = _EXACT_LAGS + 0.5, np.maximum(n - 0.5, _EXACT_LAGS + 0.5)
    first, second = ((end**k - start**k) / k for k in (power + 1, power + 2))
    costs[dependent] += 2 * (lagged + n * first - second)
    return costs


def compute_selection_cost(selected: Bools, costs: Floats, counts: Ints) -> float:
    """Return Psi, a bound on the variance of the selected models' weighted mean."""
    return float(costs[selected].sum() / float(counts[selected].sum()) ** 2) if selected.any() else np.inf


def find_optimal_selection(costs: Floats, counts: Ints) -> Bools:
    """Return the selection that minimizes Psi exactly, for positive counts.

    Let the best set have summed cost A and count N. Every set has cost >= Psi * count^2, and that parabola
    lies above its tangent at N, so the best set also minimises cost - (2A / N) * count. It therefore has
    exactly the sensors whose cost per count is below 2A / N: a prefix in that order.
    """
    order = np.argsort(costs / counts, kind="stable")
    psi = np.cumsum(costs[order]) / np.cumsum(counts[order], dtype=float) ** 2
    selected = np.zeros(len(costs), bool)
    selected[order[: psi.argmin() + 1]] = True
    return selected


def search_swap_selection(costs: Floats, counts: Ints, rng: np.random.Generator) -> Bools:
    """Run the paper's Algorithm 1: from a random set, flip one sensor or swap two while Psi decreases."""
    sensor_count = len(costs)
    selected = rng.random(sensor_count) < 0.5
    while True:
        flips = [[sensor] for sensor in range(sensor_count)]
        swaps = [
            [removed, added] for removed in np.flatnonzero(selected) for added in np.flatnonzero(~selected)
        ]
        moves, current_cost = flips + swaps, compute_selection_cost(selected, costs, counts)
        for index in rng.permutation(len(moves)):
            candidate = selected.copy()
            candidate[moves[index]] ^= True
            if compute_selection_cost(candidate, costs, counts) < current_cost:
                selected = candidate
                break
        else:
            return selected
