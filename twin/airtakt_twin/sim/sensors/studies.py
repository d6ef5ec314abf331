"""The experiments of the paper's section V: a sweep over V, and repeated federated fits."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.sensors import rules
from airtakt.core.sensors.classes import Estimator, Rule
from airtakt.core.sensors.selection import (
    compute_selection_cost,
    compute_variance_costs,
    find_optimal_selection,
    search_swap_selection,
)
from airtakt.core.sensors.summary import TAIL_FRACTION, summarise
from airtakt.core.sensors.tail import TailSummaries, aggregate_tail_model
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.sensors.sampling import draw_gaps_s
from airtakt_twin.sim.sensors.simulation import SensorSimulation

FEDERATED_SENSOR_COUNT = 10
QUEUE_THRESHOLDS_S = np.linspace(0, 0.4, 81)


class SweepPoint(NamedTuple):
    """The results of the paper's rule at one value of V."""

    means: dict[str, Floats]
    """Per-sensor means by name. `least_power_w` is eq. 8, capped at `max_power_w`."""
    queue_ccdf: Floats
    """The queuing delay's CCDF at `QUEUE_THRESHOLDS_S`."""


@np.errstate(over="ignore")
def run_paper_rule(v_per_mw: float, packets: int, seed: int) -> SweepPoint:
    """Simulate `packets` packets under the paper's rule with the settings of Table I."""
    simulation = SensorSimulation(
        SensorSettings(rule=Rule.PAPER, estimator=Estimator.SELECTED, v_per_mw=v_per_mw), seed
    )
    finish_s = simulation.run_warm_up()[-1].finish_s[:, -1:]
    rule, delay_counts = simulation.group.paper_rule, np.zeros(len(QUEUE_THRESHOLDS_S) + 1)
    sums: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(simulation.settings.count))
    for batch in simulation.run(packets):
        required_w = rules.compute_required_power_w(
            rule.link, batch.gain_lin, rule.deadline_s - batch.queue_delay_s
        )
        values = {
            "power_w": batch.power_w,
            "least_power_w": np.minimum(required_w, rule.link.max_power_w),
            "peak_age_s": batch.gap_s + batch.finish_s,
            "stay_s": batch.gap_s + np.diff(batch.finish_s, prepend=finish_s),
            "airtime_s": batch.finish_s - batch.queue_delay_s,
            "queue_delay_s": batch.queue_delay_s,
            "violations": batch.queue_delay_s > simulation.settings.queue_limit_s,
        }
        for name, value in values.items():
            sums[name] += value.sum(axis=1)
        finish_s = batch.finish_s[:, -1:]
        delay_counts += np.bincount(
            np.searchsorted(QUEUE_THRESHOLDS_S, batch.queue_delay_s.ravel()), None, len(delay_counts)
        )
    means = {name: total * simulation.settings.count / delay_counts.sum() for name, total in sums.items()}
    return SweepPoint(means, 1 - np.cumsum(delay_counts)[:-1] / delay_counts.sum())


def draw_summaries(hursts: Iterable[float], exceedances: int, trials: int, seed: int) -> list[TailSummaries]:
    """Return, per trial, the summaries of sensors with half-normal arrivals and the given `hursts`."""
    rng, shape = np.random.default_rng(seed), (trials, round(exceedances / TAIL_FRACTION))
    gaps_s = np.stack([draw_gaps_s(SensorSettings(hurst=value), rng, shape) for value in hursts], axis=1)
    return split_trials(summarise(gaps_s.reshape(-1, shape[1]), local_models=True), gaps_s.shape[1])


def split_trials(summaries: TailSummaries, sensors: int = FEDERATED_SENSOR_COUNT) -> list[TailSummaries]:
    """Split `summaries` into trials of equally many consecutive sensors."""
    return [summaries.take(slice(start, start + sensors)) for start in range(0, len(summaries), sensors)]


def compute_global_models(trials: Iterable[TailSummaries], estimator: Estimator) -> Floats:
    """Return one row per trial: sigma, xi and the 1e-4 quantile of the inter-arrival time in seconds."""
    models = filter(None, (aggregate_tail_model(summaries, estimator, 1e-4) for summaries in trials))
    return np.array([(model.scale, model.shape, model.shortest_gap_s) for model in models])


def compute_swap_success_rate(trials: Iterable[TailSummaries], seed: int) -> float:
    """Return the fraction of `trials` in which Algorithm 1 finds the optimum of problem 20."""
    rng, successes = np.random.default_rng(seed), []
    for summaries in trials:
        problem = compute_variance_costs(summaries.exceedances, summaries.hurst), summaries.exceedances
        optimal_cost = compute_selection_cost(find_optimal_selection(*problem), *problem)
        successes.append(
            compute_selection_cost(search_swap_selection(*problem, rng), *problem)
            <= optimal_cost * (1 + 1e-12)
        )
    return float(np.mean(successes))
