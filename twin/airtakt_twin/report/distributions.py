"""Distributions of packet latency and SINR."""

import numpy as np
from matplotlib.figure import Figure

from airtakt.core.arrays import Floats, Ints
from airtakt_twin.evaluation.histograms import DIRECTIONS, LATENCY_EDGES_S, SINR_EDGES_DB
from airtakt_twin.report.comparison import Comparison, format_label
from airtakt_twin.report.plot import Plot


def make_distribution_charts(comparison: Comparison) -> list[Plot]:
    """Return the latency and SINR figures, without those that have no samples."""
    latency_counts, sinr_counts = (
        {
            policy: np.sum([getattr(result.histograms, field) for result in results], axis=0)
            for policy, results in comparison.results.items()
        }
        for field in ("latency_counts", "sinr_counts")
    )
    latency_chart = Plot(
        lambda figure: _draw_distributions(
            figure, comparison, latency_counts, 1e3 * LATENCY_EDGES_S, "Latency, ms", is_tail=True
        ),
        "The share of URLLC packets that took longer than a given latency. A lost packet exceeds every "
        "latency, so a curve ends at the loss rate.",
    )
    sinr_chart = Plot(
        lambda figure: _draw_distributions(figure, comparison, sinr_counts, SINR_EDGES_DB, "SINR, dB"),
        "The empirical CDF of SINR in the RAN's reports on all devices that transmitted.",
    )
    charts = ((latency_chart, latency_counts), (sinr_chart, sinr_counts))
    return [chart for chart, counts in charts if np.any([*counts.values()])]


def _draw_distributions(
    figure: Figure,
    comparison: Comparison,
    counts: dict[str, Ints],
    edges: Floats,
    x_label: str,
    *,
    is_tail: bool = False,
) -> None:
    """Draw one panel per direction: the CDF, or its complement on a logarithmic axis if `is_tail`."""
    panels, handles = figure.subplots(1, len(DIRECTIONS), sharey=True), {}
    used_bins = np.sum([*counts.values()], axis=(0, 1))[:-1].nonzero()[0]
    visible = slice(max(used_bins[0] - 2, 0), used_bins[-1] + 3) if len(used_bins) else slice(None)
    for axes, direction in zip(panels, DIRECTIONS, strict=True):
        for policy, policy_counts in counts.items():
            if total := policy_counts[direction].sum():
                cumulative = policy_counts[direction].cumsum()[:-1]
                share = (total - cumulative if is_tail else cumulative) / total
                (handles[format_label(policy)],) = axes.step(
                    edges[visible], share[visible], where="post", color=comparison.colours[policy]
                )
        axes.set(title=direction.name.capitalize(), xlabel=x_label)
        if is_tail:
            axes.set_yscale("log")
    panels[0].set_ylabel("Share above" if is_tail else "Share at or below")
    figure.legend(handles.values(), list(handles), loc="outside right upper")
