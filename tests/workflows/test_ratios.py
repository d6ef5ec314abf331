"""Intervals of rate ratios, against the exact Poisson test and by their coverage."""

import numpy as np
import pytest
from scipy.stats import binomtest

from airtakt.workflows.inspection.ratios import Rate, compare_rates


def test_counts_give_the_exact_poisson_interval():
    change = compare_rates(Rate(30, 100, 30), Rate(10, 200, 10), 0.25)
    shares = np.array(binomtest(10, 40).proportion_ci())
    assert change.ratio_interval == pytest.approx(shares / (1 - shares) / 2)
    assert change.verdict == "lower"


def test_bursts_of_equal_rates_rarely_give_a_false_verdict():
    rng = np.random.default_rng(0)

    def draw_rate():
        outages = rng.poisson(0.1, 80) * rng.geometric(1 / 30, 80)
        return Rate.from_series(outages * 0.005, np.ones(80), outages.sum())

    verdicts = [compare_rates(draw_rate(), draw_rate(), 0.25).verdict for _ in range(100)]
    assert verdicts.count("lower") + verdicts.count("higher") <= 5


def test_the_required_observation_suffices():
    """No outage in 10 s proves nothing against one in 20 s."""
    before, after = Rate(0.5, 1000, 50), Rate(0, 10, 0)
    change = compare_rates(before, after, 0.25)
    assert (change.verdict, change.extends_both) == ("inconclusive", False)
    assert change.required_factor * 10 == pytest.approx(-np.log(0.025) * 20, rel=0.15)
    assert compare_rates(before, after.extend(change.required_factor), 0.25).verdict == "lower"


def test_one_earlier_burst_needs_both_recordings_extended():
    assert compare_rates(Rate(1, 100, 1), Rate(0.5, 100, 1), 0.25).extends_both


@pytest.mark.parametrize(
    ("after", "verdict"),
    [(Rate(0, 0, 0), "unobserved"), (Rate(1000, 100, 1e4), "unchanged"), (Rate(2000, 100, 1e4), "higher")],
)
def test_verdicts(after, verdict):
    assert compare_rates(Rate(1000, 100, 1e4), after, 0.05).verdict == verdict
