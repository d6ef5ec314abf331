import csv
import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

from airtakt.core.sensors import rules
from airtakt.core.sensors.allocation import Samples, apply_rule
from airtakt.core.sensors.classes import SensorClass, SensorLink
from airtakt.core.sensors.rules import PaperRule
from airtakt.core.sensors.tail import compute_gap_quantile_s


@pytest.fixture(scope="module")
def vectors(reference_dir):
    with (reference_dir / "reference/power_vectors.csv").open() as file:
        return [
            {key: value if key in ("id", "case", "regime") else float(value) for key, value in row.items()}
            for row in csv.DictReader(file)
        ]


@pytest.mark.filterwarnings("ignore:overflow")
def test_power_vectors(vectors):
    assert len(vectors) == 200
    for row in vectors:
        share_hz = row["bandwidth_hz"] / row["num_sensors"]
        link = SensorLink(
            row["data_bits"] * math.log(2) / share_hz, row["n0_w_per_hz"] * share_hz, row["p_max_w"]
        )
        gap_s = compute_gap_quantile_s(row["x0"], row["sigma"], row["xi"], row["tail_prob"] / row["epsilon"])
        rule = PaperRule(link, row["q_th_s"] + gap_s, row["beta"], row["v_per_w"])
        queue_s, gain = row["queue_delay_s"], np.float64(row["channel_gain"])
        samples = Samples(queue_delay_s=[queue_s], gain_lin=[gain], gap_s=[row["c_s"] - queue_s])
        (power_w,), (feasible,) = apply_rule(rule, samples, row["z"])
        ours = {
            "x_eps_s": gap_s,
            "p_min_w": rules.compute_required_power_w(link, gain, rule.deadline_s - queue_s),
            "p_unconstrained_w": rules.compute_unconstrained_power_w(rule, gain, row["c_s"], row["z"]),
            "p_final_w": power_w,
            "tx_time_s": rules.compute_airtime_s(link, gain, power_w),
            "feasible": float(feasible),
        }
        assert ours == pytest.approx({name: row[name] for name in ours}, rel=1e-9, abs=0), row["id"]
        assert rule.deadline_s - queue_s == pytest.approx(row["slack_s"], rel=1e-9, abs=1e-15)


def draw_log_uniform(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


@given(
    draw_log_uniform(-16, -4),
    draw_log_uniform(-4, 2),
    draw_log_uniform(-6, 4),
    draw_log_uniform(-4, 8),
    st.floats(1, 8),
)
def test_the_paper_rule_minimises_problem_11(gain, age_s, backlog, v_per_w, beta):
    link = SensorClass().link

    def compute_log_objective(log_power):
        peak_s = age_s + link.nat_airtime_s / math.log1p(gain * math.exp(log_power) / link.noise_w)
        cost = peak_s**beta / beta
        return math.log(backlog * cost + cost**2 / 2 + v_per_w * math.exp(log_power))

    ours = math.log(
        rules.compute_unconstrained_power_w(PaperRule(link, 0.2, beta, v_per_w), gain, age_s, backlog)
    )
    searched = minimize_scalar(compute_log_objective, bounds=(ours - 5, ours + 5), options={"xatol": 1e-9})
    assert compute_log_objective(ours) <= searched.fun + 1e-12


@pytest.mark.filterwarnings("error")
def test_the_paper_rule_stays_finite_at_every_corner_of_its_input():
    gains = [0, *np.logspace(-30, 3, 12)]
    queue_s, gain, gap_s, backlog = np.transpose([*product([0, 1, 1e7], gains, [0, 1, 1e10], [0, 1e90])])
    samples = Samples(queue_delay_s=queue_s, gain_lin=gain, gap_s=gap_s)
    for band_hz, bits, noise, beta, v_per_w in product(
        *[[1, 1e10]] * 2, [-220, -50], [1, 2, 8], [1e-9, 1e15]
    ):
        link = SensorClass(bandwidth_hz=band_hz, packet_bits=bits, noise_dbm_per_hz=noise).link
        power_w = apply_rule(PaperRule(link, 1e6, beta, v_per_w), samples, backlog).power_w
        assert ((power_w > 0) & (power_w <= link.max_power_w)).all()


def test_airtime_is_shannon_capacity():
    link = SensorClass(bandwidth_hz=1e3, packet_bits=6e3).link
    power_w = 7 * link.noise_w  # An SNR of 7 carries 3 bit/s/Hz.
    assert rules.compute_airtime_s(link, 1.0, power_w) == pytest.approx(2.0)
    assert rules.compute_required_power_w(link, 1.0, 2.0) == pytest.approx(power_w, rel=1e-12, abs=0)
