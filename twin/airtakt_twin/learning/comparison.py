"""Trains under several policies on the same episodes and compares their time to accuracy."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, exp, inf, isfinite, nan
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError
from airtakt_twin.evaluation.comparison import get_episode_seeds, map_episodes
from airtakt_twin.evaluation.episode_result import EpisodeRecorder, EpisodeResult
from airtakt_twin.evaluation.policies import URLLC_ONLY, EvaluatedPolicy
from airtakt_twin.evaluation.statistics import Interval, compute_bootstrap_interval, format_with_interval
from airtakt_twin.learning.federation import Federation, LearningJob
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.episode import Episode
from airtakt_twin.sim.workers import ProgressCallback, ignore_progress

IDLE_STEP_S = 10.0
"""Minutes of packet records in one batch would take hundreds of megabytes."""
FINAL_SHARE = 0.1
"""The final accuracy is the mean over this last share of the rounds, as one round's is noisy."""


@dataclass(frozen=True)
class Curve:
    """Test accuracy against simulated time: before training, then after each round."""

    time_s: Floats
    accuracy: Floats
    availability: float = nan
    """The worst URLLC flow's, over the site's window at the end."""
    download_bits_per_weight: float = nan
    upload_bits_per_weight: float = nan
    episode_result: EpisodeResult | None = None
    """Its `downtime_s` excludes the idle time before the job."""

    def count_rounds_to(self, target: float) -> float:
        """Return the first round whose accuracy is at least `target`, or infinity."""
        reached = self.accuracy >= target
        return int(reached.argmax()) if reached.any() else inf

    def compute_time_to_s(self, target: float) -> float:
        """Return the simulated time at which the accuracy first reaches `target`, or infinity."""
        return float(self.time_s[int(rounds)]) if isfinite(rounds := self.count_rounds_to(target)) else inf

    @property
    def final_accuracy(self) -> float:
        return float(self.accuracy[-max(round(FINAL_SHARE * (len(self.accuracy) - 1)), 1) :].mean())


class Speedup(NamedTuple):
    ratio: float | None
    interval: Interval
    bound: str


@dataclass(frozen=True, kw_only=True)
class LearningSummary:
    """With 95 % intervals. Times and rounds are medians, and None unless most episodes reached the target."""

    policy: str
    time_to_accuracy_s: float | None
    time_to_accuracy_interval_s: Interval
    rounds_to_accuracy: float | None
    speedup: float | None
    """Against the first policy."""
    speedup_interval: Interval
    speedup_bound: str
    """`at least` if the first policy missed the target in an episode, `at most` if this one did."""
    reached_share: float
    final_accuracy: float
    """A mean over the episodes."""
    final_accuracy_interval: Interval
    worst_availability: float | None
    """The worst URLLC flow's, over the site's window at the end. A median over the episodes."""
    download_bits_per_weight: float | None
    """The mean over all transfers, with headers and first downloads."""
    upload_bits_per_weight: float | None
    job_duration_s: float
    """Of all rounds, with their pauses. A mean over the episodes."""
    job_downtime_s: float | None
    """During the job, summed over all URLLC flows. A mean over the episodes."""


def compare_learning_curves(
    scenario: Scenario,
    policies: Sequence[str],
    job: LearningJob,
    pool: Executor,
    *,
    episodes: int = 10,
    seed: int = 0,
    report: ProgressCallback = ignore_progress,
) -> dict[str, list[Curve]]:
    """Return each policy's curves. Episode i has the same layout, data and initial model for all policies.

    Raises `InputError` for a policy that selects no learners.
    """
    if any(EvaluatedPolicy(spec).name == URLLC_ONLY for spec in policies):
        raise InputError(f"{URLLC_ONLY} trains nothing; remove it, or use `airtakt evaluate`")
    run_training = partial(train_episode, scenario=scenario, job=job)
    return map_episodes(run_training, scenario, policies, get_episode_seeds(seed, episodes), pool, report)


def train_episode(run: tuple[EvaluatedPolicy, int], scenario: Scenario, job: LearningJob) -> Curve:
    """Run one episode of `job` for `run`, a policy and a seed."""
    contender, seed = run
    episode = contender.create_episode(scenario, seed)
    simulate_idle_until(episode, job.idle_before_s)
    uses_delta = episode.controller.rules.active_delta_noise > 0
    federation = Federation(job, episode.site.inventory.learners, seed, uses_delta=uses_delta)
    recorder, availability = EpisodeRecorder(episode), episode.site.availability
    idle_downtime_s = availability.flows["downtime_s"].copy()
    with threadpool_limits(1):  # The other cores run other episodes.
        episode.factory.transfer_sizes = federation
        episode.request = episode.factory.request()
        accuracy = [federation.compute_accuracy()]
        for _ in range(job.rounds):
            recorder.add_round(episode.step(federation.aggregate_round))
            accuracy.append(federation.compute_accuracy())
    result = recorder.build_result()
    downtime_s = result.downtime_s - idle_downtime_s[availability.flows["packets"] > 0]
    return Curve(
        np.cumsum([0, *result.delay_s]),
        np.array(accuracy),
        float(np.fmin.reduce(availability.compute_windowed(), initial=nan)),
        *federation.compute_mean_transfer_bits(),
        replace(result, downtime_s=downtime_s),
    )


def simulate_idle_until(episode: Episode, time_s: float) -> None:
    """Simulate `episode` without training until `time_s`."""
    remaining_s = time_s - episode.factory.time_s
    for _ in range(steps := ceil(remaining_s / IDLE_STEP_S)):
        episode.site.ingest(episode.factory.run_idle(remaining_s / steps))


def summarize_curves(curves: Mapping[str, Sequence[Curve]], target: float) -> list[LearningSummary]:
    """Return each policy's summary for accuracy `target`, with speed-ups against the first policy."""
    reference = next(iter(curves.values()))
    return [
        _summarize_policy(policy, policy_curves, reference, target)
        for policy, policy_curves in curves.items()
    ]


def compute_speedup(curves: Sequence[Curve], reference: Sequence[Curve], target: float) -> Speedup:
    """Return the geometric mean of the time to `target` of `reference` over that of `curves`.

    Omitting the episodes in which one policy misses the target would bias the ratio, so they count with their
    full duration and the result is a bound. Episodes that both miss, or that start at it, are ignored.
    """
    both = (reference, curves)
    time_s = np.array([[curve.compute_time_to_s(target) for curve in each] for each in both])
    length_s = np.array([[curve.time_s[-1] for curve in each] for each in both])
    informative = (time_s > 0).all(axis=0) & (time_s < inf).any(axis=0)
    reference_failed, failed = np.isinf(time_s[:, informative]).any(axis=1)
    if 2 * informative.sum() <= len(curves) or (reference_failed and failed):
        return Speedup(None, None, "")
    log_ratio = np.subtract(*np.log(np.minimum(time_s, length_s)[:, informative]))
    return Speedup(
        exp(log_ratio.mean()),
        compute_bootstrap_interval(lambda indices: exp(log_ratio[indices].mean()), len(log_ratio)),
        "at least" if reference_failed else "at most" if failed else "",
    )


def _summarize_policy(
    policy: str, curves: Sequence[Curve], reference: Sequence[Curve], target: float
) -> LearningSummary:
    time_s = np.array([curve.compute_time_to_s(target) for curve in curves])
    final = np.array([curve.final_accuracy for curve in curves])
    with np.errstate(invalid="ignore"):  # A missed target takes infinite time.
        bounds_s = compute_bootstrap_interval(lambda indices: np.median(time_s[indices]), len(curves))
    downtime_s = [curve.episode_result.downtime_s.sum() if curve.episode_result else nan for curve in curves]
    ratio, ratio_bounds, bound = compute_speedup(curves, reference, target)
    return LearningSummary(
        policy=policy,
        time_to_accuracy_s=_convert_finite(np.median(time_s)),
        time_to_accuracy_interval_s=bounds_s if bounds_s and isfinite(sum(bounds_s)) else None,
        rounds_to_accuracy=_convert_finite(np.median([curve.count_rounds_to(target) for curve in curves])),
        speedup=ratio,
        speedup_interval=ratio_bounds,
        speedup_bound=bound,
        reached_share=float(np.isfinite(time_s).mean()),
        final_accuracy=float(final.mean()),
        final_accuracy_interval=compute_bootstrap_interval(
            lambda indices: final[indices].mean(), len(curves)
        ),
        worst_availability=_convert_finite(np.median([curve.availability for curve in curves])),
        job_duration_s=float(np.mean([curve.time_s[-1] for curve in curves])),
        job_downtime_s=_convert_finite(np.mean(downtime_s)),
        download_bits_per_weight=_convert_finite(
            np.mean([curve.download_bits_per_weight for curve in curves])
        ),
        upload_bits_per_weight=_convert_finite(np.mean([curve.upload_bits_per_weight for curve in curves])),
    )


def _convert_finite(value: np.floating) -> float | None:
    return float(value) if isfinite(value) else None


def format_summary_table(summaries: Sequence[LearningSummary]) -> tuple[list[str], list[list[str]]]:
    """Return the header and text rows of `summaries`, for a terminal or a page."""
    header = ["Policy", "Time to target, s", "Rounds", "Speed-up", "Reached", "Final accuracy"]
    return [*header, "Bits down", "Bits up", "Job, s", "Downtime, ms", "Worst availability"], [
        [
            summary.policy,
            format_with_interval(summary.time_to_accuracy_s, summary.time_to_accuracy_interval_s, ".1f"),
            format_with_interval(summary.rounds_to_accuracy, None, "g"),
            f"{summary.speedup_bound} ".lstrip()
            + format_with_interval(summary.speedup, summary.speedup_interval, ".2f"),
            f"{summary.reached_share:.0%}",
            format_with_interval(summary.final_accuracy, None, ".3f"),
            format_with_interval(summary.download_bits_per_weight, None, ".2f"),
            format_with_interval(summary.upload_bits_per_weight, None, ".2f"),
            format_with_interval(summary.job_duration_s, None, ",.1f"),
            format_with_interval(summary.job_downtime_s and 1e3 * summary.job_downtime_s, None, ",.0f"),
            format_with_interval(summary.worst_availability, None, ".5f"),
        ]
        for summary in summaries
    ]
