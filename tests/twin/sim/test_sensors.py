import numpy as np
import pytest
from scipy import stats
from tests.support.sensor_optimum import compute_min_cost, make_interarrival_distribution

from airtakt.core.sensors.allocation import Samples, apply_rule
from airtakt.core.sensors.classes import Rule
from airtakt.core.sensors.fleet import Fleet
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.sensors.compare import compare_rules, simulate_rule
from airtakt_twin.sim.sensors.live import LiveSensors
from airtakt_twin.sim.sensors.sampling import draw_fractional_noise, draw_gains_lin, draw_gaps_s
from airtakt_twin.sim.sensors.simulation import SensorSimulation

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("arrivals", ["half-normal", "exponential", "periodic"])
@pytest.mark.parametrize("hurst", [0.5, 0.8])
def test_interarrival_times_match_their_distribution(arrivals, hurst):
    settings = SensorSettings(arrivals=arrivals, hurst=hurst)
    gaps_s = draw_gaps_s(settings, np.random.default_rng(0), (3000, 8))[:, 5]
    assert make_interarrival_distribution(settings).mean() == pytest.approx(0.1)
    assert stats.kstest(gaps_s, make_interarrival_distribution(settings).cdf).pvalue > 0.01


def test_sums_of_fractional_noise_grow_with_the_hurst_exponent():
    noise = draw_fractional_noise(0.75, np.random.default_rng(0), (4000, 100))
    assert noise.sum(axis=1).std() == pytest.approx(100**0.75, rel=0.04)


@pytest.mark.parametrize("direct", [0, 4])
def test_fading_is_rician_about_the_paper_path_loss(direct):
    gains_lin = draw_gains_lin(SensorSettings(rice_factor_lin=direct), np.random.default_rng(0), (1, 5000))[0]
    law = stats.rice(np.sqrt(2 * direct), scale=np.sqrt(10**-7.919 / (2 + 2 * direct)))
    assert stats.kstest(np.sqrt(gains_lin), law.cdf).pvalue > 0.01


def test_paper_rule_violates_the_limit_above_its_best_v():
    low, best, high = (
        simulate_rule(SensorSettings(rule="paper", v_per_mw=v), 10**6) for v in (0.01, 10**-1.2, 1)
    )
    assert best.mean_power_w == pytest.approx(28e-6, rel=0.05)
    assert best.mean_power_w < min(low.mean_power_w, high.mean_power_w) / 2
    assert (best.limits_met, high.limits_met) == (True, False)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"objective": "energy"},
        {"rule": "long-run"},
        {"age_cost_limit": 0.15},
        {"age_exponent": 2, "age_cost_limit": 0.015, "rice_factor_lin": 3},
    ],
    ids=str,
)
def test_fitted_rules_satisfy_their_limits_near_the_optimum(changes):
    settings = SensorSettings(**changes)
    result = simulate_rule(settings, 3 * 10**6)
    cost = result.mean_energy_j if settings.objective == "energy" else result.mean_power_w
    assert cost == pytest.approx(compute_min_cost(settings), rel=0.07)
    assert result.limits_met
    assert result.feasible


def test_default_rule_satisfies_eq_8_when_feasible():
    simulation = SensorSimulation(SensorSettings(), seed=0)
    for batch in simulation.run(300_000):
        assert (batch.power_w[batch.finish_s > 0.2 + 1e-12] == 0.01).all()


def test_correlated_arrivals_break_the_paper_rule_and_not_the_default():
    paper, default = compare_rules(
        SensorSettings(hurst=0.6), [Rule.PAPER, Rule.DEFAULT], 3 * 10**6, workers=1
    )
    assert paper.violation_rate > 3e-4
    assert default.violation_rate <= 1e-4
    assert default.mean_power_w < 1e-4


def test_infeasible_bursts_are_flagged():
    assert simulate_rule(SensorSettings(hurst=0.85), 10**6).out_of_reach == ("queue_delay",)


def test_violation_rate_recovers_after_traffic_drift():
    simulation = SensorSimulation(SensorSettings(), seed=0)
    list(simulation.run(500_000))
    simulation.settings = SensorSettings(mean_gap_s=0.08, distance_m=18)
    waits_s = np.hstack([batch.queue_delay_s for batch in simulation.run(4 * 10**6)])
    assert (waits_s[:, 10_000:] > 0.2).mean() <= 1e-4
    assert not simulation.group.out_of_reach


def test_near_periodic_sensors_use_their_minimum_interarrival_time():
    simulation = SensorSimulation(SensorSettings(arrivals="periodic", jitter=0.2), seed=0)
    simulation.run_warm_up()
    assert (
        0.2 + 0.079
        < simulation.group.table.deadline_s
        < 0.2 + make_interarrival_distribution(simulation.settings).ppf(1e-4)
    )


@pytest.mark.parametrize(
    "changes", [{}, {"age_exponent": 2, "age_cost_limit": 0.02}, {"rule": "paper"}], ids=str
)
def test_the_compiled_rule_is_the_one_that_the_fleet_serves(changes):
    simulation = SensorSimulation(SensorSettings(**changes), seed=0)
    list(simulation.run(2000))
    backlog = simulation.fleet.export_state()["sensors"]["backlog"]
    rule = simulation.group.paper_rule if simulation.settings.rule == Rule.PAPER else simulation.group.table
    (batch,) = simulation.run(50)
    samples = Samples(
        queue_delay_s=batch.queue_delay_s[:, 0], gain_lin=batch.gain_lin[:, 0], gap_s=batch.gap_s[:, 0]
    )
    assert batch.power_w[:, 0] == pytest.approx(apply_rule(rule, samples, backlog).power_w, rel=1e-6)


def test_result_is_independent_of_worker_count():
    one, two = (
        compare_rules(SensorSettings(), [Rule.DEFAULT, Rule.PAPER], 10**4, workers=count) for count in (1, 2)
    )
    assert one == two
    assert one[0] != simulate_rule(SensorSettings(), 10**4, seed=1)


@pytest.mark.parametrize("rule", [Rule.DEFAULT, Rule.PAPER])
def test_live_sensors_deliver_each_sample_once_and_in_time(rule):
    settings, fleet = SensorSettings(rule=rule), Fleet()
    fleet.set_classes([settings.to_sensor_class()])
    fleet.set_sensors(dict.fromkeys(settings.names, ""))
    sensors = LiveSensors(settings, fleet, seed=0)
    for until_s in range(1, 41):
        deliveries = sensors.advance(until_s)
        assert until_s - 1 < deliveries.delivered_s.min() <= deliveries.delivered_s.max() <= until_s
        fleet.deliver(settings.names, deliveries)
        fleet.fit_due_tables()
    ledger = fleet.groups["default"].counters
    assert (ledger.deliveries, ledger.ignored) == (pytest.approx(50 * 40 / 0.1, rel=0.02), 0)
    assert ledger.mean_peak_age_s == pytest.approx(simulate_rule(settings, 10**5).peak_aoi_s, rel=0.02)
