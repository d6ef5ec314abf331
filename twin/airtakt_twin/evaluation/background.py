"""Summaries of the background traffic's throughput."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from airtakt_twin.evaluation.episode_result import EpisodeResult


@dataclass(frozen=True, kw_only=True)
class BackgroundSummary:
    """One background group in one direction. Rates are per device, as means over devices and episodes."""

    group: str
    direction: str
    offered_bps: float
    throughput_bps: float
    min_throughput_bps: float
    """Of any device in any episode."""


def summarize_background(results: Sequence[EpisodeResult]) -> tuple[BackgroundSummary, ...]:
    """Return one summary per background group and direction."""
    rates_bps = defaultdict(list)
    for result in results:
        for flow in result.background:
            rates_bps[flow.group, flow.direction].append((flow.offered_bps, flow.throughput_bps))
    return tuple(
        BackgroundSummary(
            group=group,
            direction=direction,
            offered_bps=float(np.mean(rates, axis=0)[0]),
            throughput_bps=float(np.mean(rates, axis=0)[1]),
            min_throughput_bps=float(np.min(rates, axis=0)[1]),
        )
        for (group, direction), rates in rates_bps.items()
    )


def format_background_table(
    summaries: Mapping[str, Sequence[BackgroundSummary]],
) -> tuple[list[str], list[list[str]]]:
    """Return the header and the text rows for the background summaries by policy."""
    header = ["Policy", "Group", "Direction", "Offered, Mbit/s", "Throughput, Mbit/s", "Minimum, Mbit/s"]
    return header, [
        [policy, row.group, row.direction]
        + [
            f"{rate_bps / 1e6:.3f}"
            for rate_bps in (row.offered_bps, row.throughput_bps, row.min_throughput_bps)
        ]
        for policy, rows in summaries.items()
        for row in rows
    ]
