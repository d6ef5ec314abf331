"""Summary statistics of episodes, with 95 % confidence intervals.

Rounds of one episode are not independent, so the bootstrap resamples whole episodes.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints
from airtakt_twin.evaluation.background import BackgroundSummary, summarize_background
from airtakt_twin.evaluation.episode_result import EpisodeResult, FlowInfo

RESAMPLES = 1000
Interval: TypeAlias = tuple[float, float] | None


@dataclass(frozen=True, kw_only=True)
class GroupViolations:
    """The flows of one device group in one direction, over all episodes."""

    group: str
    direction: str
    violation_share: float
    worst_availability: float
    worst_device: str


@dataclass(frozen=True, kw_only=True)
class PolicySummary:
    """One policy's metrics. A field is None if undefined: no rounds, no URLLC device, or a single episode."""

    policy: str
    delay_median_s: float | None = None
    delay_median_interval_s: Interval = None
    delay_censored: bool = False
    """Whether at least half of the rounds timed out, which makes the median a lower bound."""
    delay_max_s: float | None = None
    delay_change: float | None = None
    """Geometric mean of the per-episode median ratios to the first policy with rounds, minus 1.

    None if either policy is `delay_censored`.
    """
    delay_change_interval: Interval = None
    verdict: str | None = None
    """Comparison with that policy. A win is significantly shorter rounds without more URLLC violations.

    None if at least half of the rounds of any episode of either policy timed out.
    """
    job_duration_s: float | None = None
    """The mean duration of an episode's rounds, including pauses."""
    job_duration_interval_s: Interval = None
    job_downtime_s: float | None = None
    """The mean downtime of an episode, summed over all flows. Unlike a share, pauses do not dilute it."""
    job_downtime_interval_s: Interval = None
    timeout_share: float | None = None
    mean_selected: float | None = None
    min_participation: float | None = None
    """Minimum over learners of the fraction of rounds with a counted update, averaged over episodes."""
    unprotected_share: float | None = None
    fallback_share: float | None = None
    violation_share: float | None = None
    """The share of (device, direction, episode) availabilities below their requirement."""
    violation_share_interval: Interval = None
    requirement_met: bool | None = None
    """Equation 7: for each requirement, the violation share is within its sensitivity."""
    worst_availability: float | None = None
    downtime_share: float | None = None
    """1 - availability, as a mean over all flows."""
    violations: tuple[GroupViolations, ...] = ()
    simulated_s: float
    handover_count: int = 0
    """Of all devices, summed over the episodes like `simulated_s`."""
    background: tuple[BackgroundSummary, ...] = ()


def compute_bootstrap_interval(statistic: Callable[[Ints], float | np.floating], episodes: int) -> Interval:
    """Return the 95 % percentile bootstrap interval of `statistic`, a function of episode indices.

    Returns None if `episodes` < 2.
    """
    if episodes < 2:
        return None
    draws = np.random.default_rng(0).integers(episodes, size=(RESAMPLES, episodes))
    low, high = np.percentile([statistic(draw) for draw in draws], (2.5, 97.5))
    return float(low), float(high)


def concatenate_field(results: Sequence[EpisodeResult], field: str) -> Floats:
    """Concatenate the array `field` of all episodes."""
    return np.concatenate([getattr(result, field) for result in results])


def summarize_policies(results: Mapping[str, Sequence[EpisodeResult]]) -> list[PolicySummary]:
    """Return one summary per policy. The first policy that has rounds is the reference."""
    reference = next(
        (policy_results for policy_results in results.values() if len(policy_results[0].delay_s)), ()
    )
    return [
        PolicySummary(
            policy=policy,
            simulated_s=sum(result.simulated_s for result in policy_results),
            handover_count=sum(result.handover_count for result in policy_results),
            background=summarize_background(policy_results),
            **_summarize_rounds(policy_results, reference),
            **_summarize_flows(policy_results),
        )
        for policy, policy_results in results.items()
    ]


def _summarize_rounds(results: Sequence[EpisodeResult], reference: Sequence[EpisodeResult]) -> dict[str, Any]:
    delay_s = np.array([result.delay_s for result in results])
    if not delay_s.size:
        return {}
    log_ratio = np.log(np.median(delay_s, axis=1) / [np.median(result.delay_s) for result in reference])
    change = compute_bootstrap_interval(lambda draw: np.expm1(log_ratio[draw].mean()), len(results))
    is_censored = _is_censored(concatenate_field(results, "timed_out"))
    has_change = not (is_censored or _is_censored(concatenate_field(reference, "timed_out")))
    has_verdict = results is not reference and not any(
        _is_censored(result.timed_out) for result in (*results, *reference)
    )
    violation_change = _compute_mean_interval(_count_violations(results) - _count_violations(reference))
    timeout_change = _compute_mean_interval(_count_timeouts(results) - _count_timeouts(reference))
    return {
        "delay_median_s": float(np.median(delay_s)),
        "delay_median_interval_s": compute_bootstrap_interval(
            lambda draw: np.median(delay_s[draw]), len(results)
        ),
        "delay_max_s": float(delay_s.max()),
        "delay_censored": is_censored,
        "delay_change": float(np.expm1(log_ratio.mean())) if has_change else None,
        "delay_change_interval": change if has_change else None,
        "verdict": _format_verdict(change, violation_change, timeout_change) if has_verdict else None,
        "job_duration_s": float(delay_s.sum(axis=1).mean()),
        "job_duration_interval_s": _compute_mean_interval(delay_s.sum(axis=1)),
        "timeout_share": float(concatenate_field(results, "timed_out").mean()),
        "mean_selected": float(concatenate_field(results, "selected").mean()),
        "min_participation": float(np.mean([result.participation.min() for result in results])),
        "unprotected_share": float(concatenate_field(results, "unprotected").mean()),
        "fallback_share": float(concatenate_field(results, "fallback").mean()),
    }


def _is_censored(timed_out: Bools | Floats) -> bool:
    return bool(timed_out.mean() >= 0.5)


def _compute_mean_interval(values: Floats | Ints) -> Interval:
    return compute_bootstrap_interval(lambda draw: values[draw].mean(), len(values))


def _count_timeouts(results: Sequence[EpisodeResult]) -> Ints:
    return np.array([result.timed_out.sum() for result in results])


def _count_violations(results: Sequence[EpisodeResult]) -> Ints:
    return np.array([(result.availability < result.required).sum() for result in results])


def _format_verdict(change: Interval, violation_change: Interval, timeout_change: Interval) -> str:
    if change is None or violation_change is None or timeout_change is None:
        return "too few episodes"
    speed = "faster" if change[1] < 0 else "slower" if change[0] > 0 else "as fast"
    if violation_change[0] > 0:
        return f"{speed}, harms URLLC more"
    if timeout_change[0] > 0:
        return f"{speed}, times out more"
    if speed == "faster":
        return "beats it"
    return f"{speed}, harms URLLC less" if violation_change[1] < 0 else speed


def _summarize_flows(results: Sequence[EpisodeResult]) -> dict[str, Any]:
    availability, required, sensitivity = (
        concatenate_field(results, name) for name in ("availability", "required", "sensitivity")
    )
    if not len(availability):
        return {}
    violated = availability < required
    violations = _count_violations(results)
    flows = np.array([len(result.availability) for result in results])
    downtime_s = np.array([result.downtime_s.sum() for result in results])
    requirements = set(zip(required.tolist(), sensitivity.tolist(), strict=True))
    return {
        "violation_share": float(violated.mean()),
        "violation_share_interval": compute_bootstrap_interval(
            lambda draw: violations[draw].sum() / flows[draw].sum(), len(results)
        ),
        "requirement_met": all(
            violated[(required == level) & (sensitivity == limit)].mean() <= limit
            for level, limit in requirements
        ),
        "worst_availability": float(availability.min()),
        "downtime_share": float(1 - availability.mean()),
        "job_downtime_s": float(downtime_s.mean()),
        "job_downtime_interval_s": _compute_mean_interval(downtime_s),
        "violations": _summarize_groups(
            [flow for each in results for flow in each.flows], availability, required
        ),
    }


def _summarize_groups(
    flows: Sequence[FlowInfo], availability: Floats, required: Floats
) -> tuple[GroupViolations, ...]:
    indices_by_group = defaultdict(list)
    for index, flow in enumerate(flows):
        indices_by_group[flow.group, flow.direction].append(index)
    return tuple(
        GroupViolations(
            group=group,
            direction=direction,
            violation_share=float((availability[indices] < required[indices]).mean()),
            worst_availability=float(availability[indices].min()),
            worst_device=flows[indices[availability[indices].argmin()]].device,
        )
        for (group, direction), indices in indices_by_group.items()
    )


def format_summary_table(summaries: Sequence[PolicySummary]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the text rows of the comparison table."""
    header = [
        "Policy",
        "Median round, s",
        "Change",
        "Longest, s",
        "Timed out",
        "Violation share",
        "Job downtime, ms",
        "Job, s",
        "Requirement",
        "Least participation",
        "Against the first",
    ]
    compared = [summary for summary in summaries if summary.delay_median_s is not None][1:]
    return header, [
        [
            summary.policy,
            f"≥ {summary.delay_median_s:.2f}"
            if summary.delay_censored
            else format_with_interval(summary.delay_median_s, summary.delay_median_interval_s, ".2f"),
            format_with_interval(summary.delay_change, None, "+.1%"),
            format_with_interval(summary.delay_max_s, None, ".2f"),
            format_with_interval(summary.timeout_share, None, ".1%"),
            format_with_interval(summary.violation_share, summary.violation_share_interval, ".3f"),
            format_with_interval(summary.job_downtime_s and 1e3 * summary.job_downtime_s, None, ",.0f"),
            format_with_interval(summary.job_duration_s, None, ",.1f"),
            {True: "met", False: "missed", None: "-"}[summary.requirement_met],
            format_with_interval(summary.min_participation, None, ".2f"),
            summary.verdict or ("none: timeouts" if summary in compared else "-"),
        ]
        for summary in summaries
    ]


def format_violation_table(summaries: Sequence[PolicySummary]) -> tuple[list[str], list[list[str]]]:
    """Return the header and one text row per policy, group and direction that has a violation."""
    return ["Policy", "Group", "Direction", "Violation share", "Worst availability", "Worst device"], [
        [
            summary.policy,
            each.group,
            each.direction,
            f"{each.violation_share:.3f}",
            f"{each.worst_availability:.6f}",
            each.worst_device,
        ]
        for summary in summaries
        for each in summary.violations
        if each.violation_share
    ]


def format_with_interval(value: float | None, bounds: Interval, format_spec: str) -> str:
    """Format `value` and its optional `bounds` with `format_spec`. None is formatted as a dash."""
    if value is None:
        return "-"
    return f"{value:{format_spec}}" + (
        f" ({bounds[0]:{format_spec}} to {bounds[1]:{format_spec}})" if bounds else ""
    )
