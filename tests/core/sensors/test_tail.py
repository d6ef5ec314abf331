from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from airtakt.core.errors import InputError
from airtakt.core.sensors.classes import Estimator
from airtakt.core.sensors.selection import (
    compute_selection_cost,
    compute_variance_costs,
    find_optimal_selection,
    search_swap_selection,
)
from airtakt.core.sensors.summary import estimate_hurst_exponent, fit_local_models, summarise
from airtakt.core.sensors.tail import TailSummaries, aggregate_tail_model
from airtakt_twin.sim.sensors.sampling import draw_fractional_noise
from airtakt_twin.sim.sensors.studies import compute_global_models, split_trials

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("shape", [-0.3, 0.0, 0.15])
def test_large_sample_fits_agree_with_scipy(shape):
    excesses = stats.genpareto.rvs(shape, scale=0.8, size=(1, 4000), random_state=1)
    expected_shape, _, expected_scale = stats.genpareto.fit(excesses[0], floc=0)
    assert np.ravel(fit_local_models(excesses)) == pytest.approx([expected_scale, expected_shape], abs=1e-3)
    gaps_s = np.append(np.exp(-excesses), np.ones(99 * 4000))[None]
    pooled = aggregate_tail_model(summarise(gaps_s), Estimator.POOLED, 1e-4)
    assert (pooled.scale, pooled.shape) == pytest.approx((expected_scale, expected_shape), abs=0.03)


def test_ascent_on_five_excesses_stays_in_the_support():
    excesses = np.random.default_rng(0).exponential(size=(300, 5))
    scale, shape = fit_local_models(excesses)
    assert np.isfinite(stats.genpareto.logpdf(excesses, shape[:, None], scale=scale[:, None])).all()


@pytest.mark.parametrize("count", [5, 20])
@pytest.mark.parametrize(
    "distribution", [stats.halfnorm(), stats.gamma(3, loc=0.5)], ids=["half-normal", "dead time"]
)
def test_pooled_model_is_closer_than_fedavg_and_conservative(distribution, count):
    shape, _, scale = stats.genpareto.fit(
        np.log(distribution.ppf(0.01) / distribution.ppf(np.linspace(5e-6, 0.01, 1000))), floc=0
    )
    gaps_s = distribution.rvs((3000, 100 * count), random_state=2)
    pooled = compute_global_models(split_trials(summarise(gaps_s)), Estimator.POOLED)
    fedavg = compute_global_models(split_trials(summarise(gaps_s[:500], local_models=True)), Estimator.FEDAVG)
    ours, theirs = (np.sqrt(((each[:, :2] - [scale, shape]) ** 2).mean(axis=0)) for each in (pooled, fedavg))
    assert (ours <= 0.6 * theirs).all()
    assert (pooled[:, 2] <= distribution.ppf(1e-4)).mean() >= 0.95
    assert np.median(pooled[:, 2]) > distribution.ppf(1e-4) / 10


def test_one_sensor_with_shorter_gaps_sets_the_class_tail():
    gaps_s = np.random.default_rng(0).triangular(0.8, 1, 1.2, (20, 2000))
    gaps_s[0] /= 2
    assert aggregate_tail_model(summarise(gaps_s), Estimator.POOLED, 1e-4).shortest_gap_s < 0.45


@pytest.mark.parametrize("estimator", Estimator)
@pytest.mark.parametrize("gaps_s", [np.arange(1.0, 2001), np.ones(9000), np.zeros(9000), -np.ones(10)])
def test_too_few_exceedances_give_no_model(gaps_s, estimator):
    assert aggregate_tail_model(summarise(gaps_s[None], local_models=True), estimator, 1e-4) is None


def test_zero_interarrival_times_give_a_zero_quantile():
    gaps_s = np.random.default_rng(0).uniform(1, 2, (10, 1000))
    gaps_s[:, :3] = 0
    assert aggregate_tail_model(summarise(gaps_s), Estimator.POOLED, 1e-4).shortest_gap_s < 1e-9


def test_nan_interarrival_times_and_inconsistent_sums_are_rejected():
    with pytest.raises(InputError, match="finite gaps"):
        summarise(np.array([[1, np.nan]]))
    with pytest.raises(InputError, match="tail summary 0"):
        TailSummaries(samples=[100], threshold=[1], exceedances=[2], excess_sum=[4], excess_square_sum=[1])


def test_the_paper_average_weighs_by_exceedances():
    sums = {"excess_sum": [10, 30, 30], "excess_square_sum": [20, 60, 60]}
    local = {"scale": [1, 2, 9], "shape": [0, 0.4, 0.4], "hurst": [0.5, 0.5, 0.99]}
    summaries = TailSummaries(
        samples=[1000] * 3, threshold=[6] * 3, exceedances=[10, 30, 30], **sums, **local
    )
    assert aggregate_tail_model(summaries, Estimator.FEDAVG, 1e-4).scale == pytest.approx(340 / 70)
    assert aggregate_tail_model(summaries, Estimator.SELECTED, 1e-4)[2:4] == pytest.approx((1.75, 0.3))


@pytest.mark.parametrize(("hurst", "low", "high"), [(0.5, 0.48, 0.52), (0.8, 0.7, 0.82)])
def test_rescaled_range_finds_the_hurst_exponent(hurst, low, high):
    assert (
        low
        < estimate_hurst_exponent(draw_fractional_noise(hurst, np.random.default_rng(0), (100, 4096))).mean()
        < high
    )


@given(st.integers(1, 300), st.floats(0.501, 1))
def test_variance_costs_are_the_double_sum_of_eq_19(count, hurst):
    lagged = sum(m ** (2 * hurst - 2) for i in range(1, count + 1) for m in range(1, count - i + 1))
    assert compute_variance_costs(np.array([count]), np.array([hurst]))[0] == pytest.approx(
        count + 2 * lagged, rel=1e-4
    )


@given(st.lists(st.tuples(st.integers(1, 100), st.floats(0.4, 1)), min_size=1, max_size=8))
def test_the_exact_selection_equals_brute_force(sensors):
    counts, hurst = map(np.array, zip(*sensors, strict=True))
    problem = compute_variance_costs(counts, hurst), counts
    least = min(
        compute_selection_cost(np.array(each), *problem)
        for each in product([False, True], repeat=len(counts))
    )
    assert compute_selection_cost(find_optimal_selection(*problem), *problem) == pytest.approx(
        least, rel=1e-12
    )
    swapped = search_swap_selection(*problem, np.random.default_rng(0))
    neighbours = [
        compute_selection_cost(swapped ^ flip, *problem) for flip in np.eye(len(counts), dtype=bool)
    ]
    assert least <= compute_selection_cost(swapped, *problem) <= min(neighbours)
