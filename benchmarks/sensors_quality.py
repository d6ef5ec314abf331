"""Evaluation of the sensor power rules and tail models. Each study takes a few minutes."""

import argparse
import sys
from pathlib import Path

import numpy as np
from scipy import special, stats

from airtakt.cli.output import print_table
from airtakt.core.sensors.classes import Estimator
from airtakt.core.sensors.summary import summarise
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.sensors.compare import simulate_rule
from airtakt_twin.sim.sensors.sampling import draw_fractional_noise
from airtakt_twin.sim.sensors.studies import compute_global_models, split_trials

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.sensor_optimum import compute_min_cost

PACKET_COUNT = 20_000_000
SEED = 1


def run_table_i_study():
    cases = [{"rule": "paper", "v_per_mw": 10**log_v} for log_v in (-1.4, -1.3, -1.2, -1.1, -1.0, 0.0)]
    cases += [{"rule": "default"}, {"rule": "long-run"}, {"objective": "energy"}, {"rule": "max-power"}]
    cases += [{"rule": rule, "hurst": 0.6} for rule in ("paper", "default", "long-run")]
    cases += [{"rule": "default", "hurst": hurst} for hurst in (0.7, 0.8)] + [
        {"rule": "max-power", "hurst": 0.7}
    ]
    results = [simulate_rule(SensorSettings(**case), PACKET_COUNT, SEED) for case in cases]
    best_w = min(result.mean_power_w for result in results[:6])
    rows = [
        (
            " ".join(
                f"{key}={value if isinstance(value, str) else round(value, 4)}" for key, value in case.items()
            ),
            f"{result.mean_power_w * 1e6:.2f}",
            f"{result.mean_power_w / best_w:.3f}",
            f"{result.mean_energy_j * 1e6:.3f}",
            f"{result.peak_aoi_s:.4f}",
            f"{result.violation_rate:.2e}",
            ", ".join(result.out_of_reach),
        )
        for case, result in zip(cases, results, strict=True)
    ]
    header = ("", "uW", "of paper's best", "uJ", "peak age s", "violations", "infeasible limits")
    print_table(f"Table I, {PACKET_COUNT:,} packets", header, rows)
    for rule in ("default", "long-run"):
        print(f"Optimum for {rule}: {compute_min_cost(SensorSettings(rule=rule)) * 1e6:.2f} uW")


def sample_settings(rng):
    interarrival_s, beta = 10 ** rng.uniform(-1.5, 0), rng.choice([1, 1, 1.5, 2, 3])
    return SensorSettings(
        distance_m=rng.uniform(5, 50),
        mean_gap_s=interarrival_s,
        packet_bits=interarrival_s * rng.uniform(3e4, 12e4),
        queue_limit_s=interarrival_s * rng.uniform(1, 4),
        violation_probability=10 ** rng.uniform(-4.3, -3),
        age_exponent=beta,
        age_cost_limit=(interarrival_s * rng.uniform(1.4, 2.8)) ** beta / beta,
        rice_factor_lin=rng.choice([0, 0, 2, 10]),
        arrivals=str(rng.choice(["half-normal", "exponential", "periodic"])),
        objective=str(rng.choice(["power", "energy"])),
    )


def run_optimum_study():
    rng, rows = np.random.default_rng(SEED), []
    while len(rows) < 10:
        settings = sample_settings(rng)
        if optimal_cost := compute_min_cost(settings):
            result = simulate_rule(settings, PACKET_COUNT, SEED)
            cost = result.mean_power_w if settings.objective == "power" else result.mean_energy_j
            rows.append(
                (
                    f"{settings.distance_m:.0f} m, {settings.arrivals} {settings.mean_gap_s:.3f} s, "
                    f"K {settings.rice_factor_lin:g}, beta {settings.age_exponent:g}, {settings.objective}",
                    f"{cost / optimal_cost:.3f}",
                    f"{result.violation_rate / settings.violation_probability:.2f}",
                    f"{result.age_cost / settings.age_cost_limit:.4f}",
                )
            )
    print_table(
        "The default rule", ("setting", "cost / optimum", "violations / limit", "age cost / limit"), rows
    )


def run_tail_study(trial_count=400):
    cases = {
        "half-normal": (stats.halfnorm(), [0.5]),
        "Weibull, shape 2": (stats.weibull_min(2), [0.5]),
        "dead time + gamma": (stats.gamma(3, loc=0.5), [0.5]),
        "periodic": (stats.triang(0.5, 0.8, 0.4), [0.5]),
        "half-normal, H = 0.7": (stats.halfnorm(), [0.7]),
        "half-normal, H to 0.95": (stats.halfnorm(), np.linspace(0.5, 0.95, 10)),
    }
    rng, rows = np.random.default_rng(SEED), []
    for name, (distribution, hursts) in cases.items():
        excesses = np.log(distribution.ppf(0.01) / distribution.ppf(0.01 * (np.arange(5000) + 0.5) / 5000))
        shape, _, scale = stats.genpareto.fit(excesses, floc=0)
        for exceedance_count in (5, 10, 20):
            noise = [
                draw_fractional_noise(hurst, rng, (trial_count, 100 * exceedance_count))
                for hurst in np.resize(hursts, 10)
            ]
            interarrivals_s = distribution.ppf(
                special.ndtr(np.stack(noise, axis=1).reshape(10 * trial_count, -1))
            )
            fits = split_trials(summarise(interarrivals_s, local_models=True))
            pooled, fedavg = (
                compute_global_models(fits, entry) for entry in (Estimator.POOLED, Estimator.FEDAVG)
            )
            errors = [
                np.sqrt(((entry[:, :2] - [scale, shape]) ** 2).mean(axis=0)) for entry in (pooled, fedavg)
            ]
            quantile_ratios = [entry[:, 2] / distribution.ppf(1e-4) for entry in (pooled, fedavg)]
            ratios = "{:.2f}, {:.2f}".format(*errors[0] / errors[1])
            conservative_shares = [f"{(entry <= 1).mean():.1%}" for entry in quantile_ratios]
            rows.append(
                (
                    name,
                    f"{shape:.2f}",
                    str(exceedance_count),
                    ratios,
                    conservative_shares[0],
                    f"{np.median(quantile_ratios[0]):.2f}",
                    conservative_shares[1],
                )
            )
    header = (
        "inter-arrival times",
        "xi",
        "excesses",
        "RMSE / FedAvg's",
        "safe",
        "median / true",
        "FedAvg safe",
    )
    print_table(f"The pooled tail model: 10 sensors, {trial_count} fits", header, rows)


if __name__ == "__main__":
    studies = {"table_i": run_table_i_study, "optimum": run_optimum_study, "tails": run_tail_study}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", nargs="?", choices=studies, default="table_i")
    studies[parser.parse_args().study]()
