"""The experiments of Liu and Bennis, and the numbers and bounds that their section V states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import genpareto

from airtakt.core.arrays import Floats
from airtakt.core.sensors.classes import Estimator, Rule
from airtakt.core.sensors.tail import TailSummaries
from airtakt_twin.reproduction.claims import Estimate, Finding, Published, compute_estimate
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.sensors import studies
from airtakt_twin.sim.sensors.compare import Result, simulate_rule
from airtakt_twin.sim.sensors.studies import FEDERATED_SENSOR_COUNT, SweepPoint
from airtakt_twin.sim.workers import ProgressCallback, ignore_progress

LOG_VS = (-2.4, -2.0, -1.6, -1.3, -1.2, -1.1, -0.8, -0.4, 0.0)
BEST_LOG_V = -1.2
MIXED_HURSTS = np.linspace(0.5, 0.95, FEDERATED_SENSOR_COUNT).tolist()
"""For Table II. The paper gives no correlation strengths."""
TRUE_MODEL = (1.0, 0.0)

_FIGURE_5_HURST = 0.8
_FIGURE_5_EXCEEDANCES = 80
_PARAMETERS = ("sigma", "xi")
_TABLE_II = {
    5: {Estimator.SELECTED: (0.4549, 0.2951), Estimator.FEDAVG: (0.4817, 0.3547)},
    10: {Estimator.SELECTED: (0.2341, 0.1428), Estimator.FEDAVG: (0.2579, 0.1453)},
    20: {Estimator.SELECTED: (0.1247, 0.0832), Estimator.FEDAVG: (0.1254, 0.0842)},
}


class TailFits(NamedTuple):
    models: dict[Estimator, Floats]
    """Sigma and xi of each trial."""
    swap_success_rate: float


@dataclass(frozen=True, kw_only=True)
class Reproduction:
    packets: int
    trials: int
    sweep: dict[float, SweepPoint]
    """Keyed by log10(V)."""
    fitted_rules: Sequence[Result]
    fits: dict[int, TailFits]
    """Keyed by the exceedance count per sensor."""
    tail_models: dict[str, Floats]
    """Figure 5's estimates of sigma and xi, by their labels."""
    sweep_findings: Sequence[Finding]
    spread_findings: Sequence[Finding]

    @property
    def findings(self) -> list[Finding]:
        return [*self.sweep_findings, *self.spread_findings]


def reproduce_sensors(
    seed: int, packets: int, trials: int = 200, report: ProgressCallback = ignore_progress
) -> Reproduction:
    """Run the experiments with `packets` per V, and `trials` federated fits per row of Table II."""
    steps = len(LOG_VS) + len(_TABLE_II) + 1
    sweep, fits = {}, {}
    for log_v in LOG_VS:
        sweep[log_v] = studies.run_paper_rule(10**log_v, packets, seed)
        report(len(sweep), steps)
    for exceedances in _TABLE_II:
        summaries = studies.draw_summaries(MIXED_HURSTS, exceedances, trials, seed)
        models = {
            estimator: studies.compute_global_models(summaries, estimator)[:, :2] for estimator in Estimator
        }
        fits[exceedances] = TailFits(models, studies.compute_swap_success_rate(summaries, seed))
        report(len(sweep) + len(fits), steps)
    return Reproduction(
        packets=packets,
        trials=trials,
        sweep=sweep,
        fitted_rules=[
            simulate_rule(SensorSettings(rule=r), packets, seed) for r in (Rule.DEFAULT, Rule.LONG_RUN)
        ],
        fits=fits,
        tail_models=_estimate_tail_models(seed),
        sweep_findings=_make_sweep_findings(sweep),
        spread_findings=[
            finding
            for exceedances, trial_fits in fits.items()
            for parameter in range(len(_PARAMETERS))
            for finding in _make_spread_findings(exceedances, parameter, trial_fits)
        ],
    )


def _make_sweep_findings(sweep: dict[float, SweepPoint]) -> list[Finding]:
    # Rows are values of V and columns are sensors, which are independent under the paper's rule.
    means = {name: np.array([each.means[name] for each in sweep.values()]) for name in sweep[0].means}
    power_w, best = means["power_w"], LOG_VS.index(BEST_LOG_V)
    sensors = power_w.shape[1]

    def estimate_mean(values: Floats) -> Estimate:
        return compute_estimate(lambda indices: values[indices].mean(), sensors)

    def make_bound_finding(log_v: float) -> Finding:
        least_w, used_w = (sweep[log_v].means[name] for name in ("least_power_w", "power_w"))
        ours = compute_estimate(lambda indices: least_w[indices].sum() / used_w[indices].sum(), sensors)
        return Finding(f"Eq. 8's share of the power at log V = {log_v:g}", Published(1, ".0%", "about"), ours)

    rises_s = np.diff([means[name] for name in ("peak_age_s", "airtime_s", "queue_delay_s")], axis=1)
    return [
        Finding(
            "log V with the least power",
            Published(BEST_LOG_V, ".1f"),
            compute_estimate(lambda indices: LOG_VS[power_w[:, indices].mean(axis=1).argmin()], sensors),
        ),
        Finding(
            "Violations at log V = -1.2",
            Published(1e-4, ".1e", "below"),
            estimate_mean(means["violations"][best]),
        ),
        Finding(
            "Violations at log V = 0", Published(1e-4, ".1e", "above"), estimate_mean(means["violations"][-1])
        ),
        make_bound_finding(-0.8),
        make_bound_finding(0),
        Finding(
            "Least rise of peak age, airtime or queuing delay from one V to the next, ms",
            Published(0, ".2f", "above"),
            compute_estimate(lambda indices: 1e3 * rises_s[..., indices].mean(axis=-1).min(), sensors),
        ),
        Finding("Stay at the controller, s", Published(0.1, ".4f"), estimate_mean(means["stay_s"][best])),
    ]


def _make_spread_findings(exceedances: int, parameter: int, fits: TailFits) -> list[Finding]:
    selected, fedavg = (fits.models[name][:, parameter] for name in _TABLE_II[exceedances])
    published = [pair[parameter] for pair in _TABLE_II[exceedances].values()]
    condition, trials = f"S.d. of {_PARAMETERS[parameter]}, {exceedances} exceedances", len(selected)

    def estimate_std(values: Floats) -> Estimate:
        return compute_estimate(lambda indices: values[indices].std(), trials)

    return [
        Finding(f"{condition}: selected", Published(published[0], ".3f"), estimate_std(selected)),
        Finding(f"{condition}: FedAvg", Published(published[1], ".3f"), estimate_std(fedavg)),
        Finding(
            f"{condition}: selected less FedAvg",
            Published(0, "+.4f", "below"),
            compute_estimate(lambda indices: selected[indices].std() - fedavg[indices].std(), trials),
        ),
    ]


def make_errors_table(reproduction: Reproduction) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of each estimator's root mean square errors in sigma and xi."""

    def format_rmse(models: Floats) -> str:
        return "{:.3f}, {:.3f}".format(*np.sqrt(((models - TRUE_MODEL) ** 2).mean(axis=0)))

    return ["Exceedances", *Estimator, "Algorithm 1"], [
        [str(count), *map(format_rmse, fits.models.values()), f"{fits.swap_success_rate:.0%}"]
        for count, fits in reproduction.fits.items()
    ]


def _estimate_tail_models(seed: int) -> dict[str, Floats]:
    independent, correlated = (
        studies.draw_summaries([hurst] * FEDERATED_SENSOR_COUNT, _FIGURE_5_EXCEEDANCES, 1, seed)
        for hurst in (0.5, _FIGURE_5_HURST)
    )
    condition = f"H = {_FIGURE_5_HURST}"
    return {
        "Worst local model, independent gaps": _find_worst_local_model(*independent),
        f"Worst local model, {condition}": _find_worst_local_model(*correlated),
        f"The paper's global model, {condition}": studies.compute_global_models(
            correlated, Estimator.SELECTED
        )[0, :2],
        f"Pooled model, {condition}": studies.compute_global_models(correlated, Estimator.POOLED)[0, :2],
    }


def _find_worst_local_model(summaries: TailSummaries) -> Floats:
    """Return the local model with the largest error in the 99.9th percentile of the excess."""
    worst = abs(genpareto.isf(1e-3, summaries.shape, scale=summaries.scale) - np.log(1e3)).argmax()
    return np.array([summaries.scale[worst], summaries.shape[worst]])
