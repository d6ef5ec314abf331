"""Tuning of one scenario: the search, the comparison with the present configuration, and the diagnosis."""

import math
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtri

from airtakt.core.arrays import Ints
from airtakt.core.errors import InputError
from airtakt_twin.evaluation.statistics import Interval, compute_bootstrap_interval
from airtakt_twin.radio.nr import get_mcs_table
from airtakt_twin.radio.positions import get_device_values
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.frame import compute_least_bound_s, list_transmission_intervals
from airtakt_twin.scenario.link_adaptation import resolve_link_adaptation
from airtakt_twin.scenario.network import SYMBOLS_PER_SLOT
from airtakt_twin.scenario.ran import DIRECTION_NAMES
from airtakt_twin.sim.episode import LEAD_IN_S
from airtakt_twin.sim.workers import ProgressCallback, ignore_progress, run_jobs
from airtakt_twin.tuning.estimates import JOB_ROUND_COUNT, CandidateEstimate
from airtakt_twin.tuning.search import ConfigurationSearch, SearchResult
from airtakt_twin.tuning.trials import Condition, Trial, TrialResult, run_trial

DIAGNOSIS_SEED_COUNT, DIAGNOSIS_ROUND_COUNT = 2, 15
CAUSES = {
    Condition.IDLE: "learning traffic; the guard's pauses, more bandwidth or a smaller model can protect it",
    Condition.SEAMLESS: "handover interruptions; shorten them, or increase the survival time",
    Condition.ISOLATED: "interference from other cells even without learning; add bandwidth, or move a cell",
}
"""By the first condition under which the flow meets its requirement."""
FRAME_CAUSE = "the frame structure, which needs a delay bound of at least {least_bound_s:g} s"
LINK_CAUSE = "its own link, even without learning; check its coverage, and the URLLC load of its cell"


@dataclass(frozen=True, kw_only=True)
class Performance:
    """Measured over episodes of `JOB_ROUND_COUNT` rounds, with 95 % intervals."""

    episode_count: int
    round_median_s: float
    round_median_interval_s: Interval
    training_s: float
    training_interval_s: Interval
    timeout_share: float
    violation_share: float
    violation_share_interval: Interval
    downtime_share: float
    downtime_share_interval: Interval
    background_share: float | None
    """The least delivered share of a background group's offered bits, or None without background traffic."""


class Capacity(NamedTuple):
    """Means over the cells, in one direction."""

    prb_share: float
    peak_rate_bps: float


@dataclass(frozen=True, kw_only=True)
class UnmetFlow:
    device: str
    direction: str
    required: float
    availability: float
    """The best that the search reached."""
    violation_probability: float
    cause: str


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What one configuration achieves on the twin."""

    scenario: Scenario
    nominal: Performance
    perturbed: Performance
    capacity: tuple[Capacity, ...]
    """Uplink, then downlink."""


@dataclass(frozen=True, kw_only=True)
class TuningResult:
    before: Prediction
    after: Prediction
    unmet_flows: list[UnmetFlow]
    search: SearchResult

    @property
    def has_changes(self) -> bool:
        return self.search.best != self.search.present


def tune_scenario(
    scenario: Scenario,
    pool: Executor,
    *,
    fixed_keys: Collection[str] = (),
    seed: int = 0,
    effort: int = 1,
    report_progress: ProgressCallback = ignore_progress,
) -> TuningResult:
    """Find the configuration of `scenario.ran.profile` with the least training time that protects every flow.

    The dotted `fixed_keys` keep their values, and `effort` multiplies the number of episodes. A random hall
    is that of episode `seed`. Raises `InputError` if the scenario has no URLLC flow.
    """
    scenario = scenario.sample_for_episode(seed)
    if not any(
        group.count and (group.uplink_bytes or group.downlink_bytes) for group in scenario.urllc.values()
    ):
        raise InputError(f"{scenario.name} has no URLLC flow to protect; add a group under [urllc.NAME]")
    search = ConfigurationSearch(
        scenario, pool, fixed_keys=fixed_keys, seed=seed, effort=effort, report_progress=report_progress
    ).run()
    before, after = (
        Prediction(
            scenario=(configured := configuration.apply_to(scenario)),
            nominal=measure_performance(search.confirmation[Condition.NOMINAL][configuration], scenario),
            perturbed=measure_performance(search.confirmation[Condition.PERTURBED][configuration], scenario),
            capacity=tuple(compute_capacity(configured, direction) for direction in range(2)),
        )
        for configuration in (search.present, search.best)
    )
    return TuningResult(
        before=before, after=after, unmet_flows=_diagnose_flows(scenario, search, pool), search=search
    )


def measure_performance(results: Sequence[TrialResult], scenario: Scenario) -> Performance:
    """Summarize the episodes of one configuration. Intervals resample whole episodes."""
    downtime_s, observed_s = (
        np.array([result.flows[name] for result in results]) for name in ("downtime_s", "observed_s")
    )
    budget_s = (1 - get_device_values(scenario, "availability")) * observed_s
    violation_counts, flow_counts = (
        mask.sum(axis=(1, 2)) for mask in (downtime_s > budget_s, observed_s > 0)
    )
    statistics: dict[str, Callable[[Ints], float]] = {
        "round": lambda draw: np.median(np.concatenate([results[index].delay_s for index in draw])),
        "training": lambda draw: JOB_ROUND_COUNT * np.mean([results[index].delay_s.mean() for index in draw]),
        "violation": lambda draw: violation_counts[draw].sum() / flow_counts[draw].sum(),
        "downtime": lambda draw: downtime_s[draw].sum() / observed_s[draw].sum(),
    }
    values = {name: float(statistic(np.arange(len(results)))) for name, statistic in statistics.items()}
    intervals = {
        name: compute_bootstrap_interval(statistic, len(results)) for name, statistic in statistics.items()
    }
    # Resampling cannot widen a count of zero, so the interval also covers the exact binomial one.
    count, total = int(violation_counts.sum()), int(flow_counts.sum())
    bounds: list[Any] = [
        bdtri(count - 1, total, 0.975) if count else 0,
        bdtri(count, total, 0.025) if count < total else 1,
    ]
    bounds += intervals["violation"] or ()
    return Performance(
        episode_count=len(results),
        round_median_s=values["round"],
        round_median_interval_s=intervals["round"],
        training_s=values["training"],
        training_interval_s=intervals["training"],
        timeout_share=float(np.concatenate([result.timed_out for result in results]).mean()),
        violation_share=values["violation"],
        violation_share_interval=(float(min(bounds)), float(max(bounds))),
        downtime_share=values["downtime"],
        downtime_share_interval=intervals["downtime"],
        background_share=float(CandidateEstimate.from_results(results, scenario).background_share.min())
        if scenario.background
        else None,
    )


def compute_capacity(scenario: Scenario, direction: int) -> Capacity:
    """Return what a cell can give one learner with a perfect link."""
    carrier, phy = scenario.carrier, scenario.phy
    prb_count = float(np.diff(scenario.ran.get_prb_ranges(direction, carrier, scenario.cells.size)[1]).mean())
    adaptation = resolve_link_adaptation(scenario, direction, urllc=False)
    efficiency = get_mcs_table(adaptation.mcs_table).efficiency[: adaptation.max_mcs + 1][-1]
    symbol_count = sum(interval.symbol_count for interval in list_transmission_intervals(carrier, direction))
    airtime = symbol_count / (SYMBOLS_PER_SLOT * max(len(carrier.tdd_pattern), 1))
    bits_per_slot = (
        prb_count * (12 * phy.data_symbols - phy.pilots_per_prb) * efficiency * adaptation.max_rank
    )
    return Capacity(prb_count / carrier.prbs, float(bits_per_slot * airtime / carrier.slot_s))


def _diagnose_flows(scenario: Scenario, search: SearchResult, pool: Executor) -> list[UnmetFlow]:
    """Find the flows that the best configuration does not protect, and remove one cause after another."""
    estimate = CandidateEstimate.from_results(search.confirmation[Condition.NOMINAL][search.best], scenario)
    sensitivity, required = (get_device_values(scenario, key) for key in ("sensitivity", "availability"))
    is_unmet = estimate.violation_probability > sensitivity
    causes = np.full(is_unmet.shape, LINK_CAUSE, object)
    is_unexplained, job_s = is_unmet.copy(), LEAD_IN_S + JOB_ROUND_COUNT * estimate.round_s
    tuned = search.best.apply_to(scenario)
    groups = [group for group in tuned.urllc.values() for _ in range(group.count)]
    for direction, device in np.argwhere(is_unmet):
        least_bound_s = compute_least_bound_s(tuned, group := groups[device], direction)
        if (group.uplink_delay_bound_s, group.downlink_delay_bound_s)[direction] < least_bound_s:
            causes[direction, device] = FRAME_CAUSE.format(least_bound_s=least_bound_s)
            is_unexplained[direction, device] = False
    for condition in CAUSES:
        if is_unexplained.any():
            seeds = range(search.next_seed, search.next_seed + DIAGNOSIS_SEED_COUNT)
            trials = [Trial(search.best, seed, DIAGNOSIS_ROUND_COUNT, math.inf, condition) for seed in seeds]
            results = run_jobs(pool, partial(run_trial, scenario=scenario), trials)
            is_met = (
                CandidateEstimate.from_results(results, scenario, job_s).violation_probability <= sensitivity
            )
            causes[is_unexplained & is_met] = CAUSES[condition]
            is_unexplained &= ~is_met
    flows = [
        UnmetFlow(
            device=scenario.urllc_names[device],
            direction=DIRECTION_NAMES[direction],
            required=float(required[device]),
            availability=float(1 - estimate.downtime_share[direction, device]),
            violation_probability=float(estimate.violation_probability[direction, device]),
            cause=causes[direction, device],
        )
        for direction, device in np.argwhere(is_unmet)
    ]
    return sorted(flows, key=lambda flow: -flow.violation_probability)
