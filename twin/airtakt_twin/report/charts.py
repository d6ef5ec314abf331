"""Distributions of availability, round length and selection. Most give each policy a row."""

from collections.abc import Sequence
from math import ceil, floor, log10

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from airtakt.core.arrays import Floats
from airtakt_twin.evaluation.statistics import Interval
from airtakt_twin.report.comparison import Comparison, format_label
from airtakt_twin.report.plot import SECONDARY_COLOUR, TEXT_COLOUR, Plot

_CDF_STEPS = 300
_WIDE_RATIO = 12
_MAX_NINES = 7
"""Availability is drawn up to 0.9999999."""


def make_availability_chart(comparison: Comparison) -> Plot:
    """Return the availability CDF and the violation share of each policy."""
    policies = comparison.urllc_policies

    def draw_figure(figure: Figure) -> None:
        left, right = figure.subplots(1, 2, width_ratios=(2.2, 1))
        _draw_availability(left, comparison, policies)
        summaries = [comparison.summaries[policy] for policy in policies]
        estimates = [(each.violation_share, each.violation_share_interval) for each in summaries]
        _draw_estimates(right, comparison, policies, estimates)
        _set_row_labels(right, policies)
        for sensitivity in np.unique(comparison.pool_values(policies[0], "sensitivity")):
            right.axvline(sensitivity, color=SECONDARY_COLOUR, linewidth=1, linestyle=":")
        right.set(title="Below the requirement", xlabel="Violation share")
        right.set_xlim(np.array([-0.05, 1.05]) * (right.dataLim.x1 or 1))

    return Plot(
        draw_figure,
        "Left: the empirical CDF of availability, with one sample for each device, direction and episode. A "
        "curve ends at the share of samples that had any downtime. Dotted lines mark the required "
        "availability, and the violation share that is tolerated. Right: the violation share with its 95 % "
        "interval, in the colours of the curves.",
    )


def _draw_availability(axes: Axes, comparison: Comparison, policies: Sequence[str]) -> None:
    """Draw the CDFs against the number of nines, which resolves the high-availability tail."""
    required = _compute_nines(np.unique(comparison.pool_values(policies[0], "required")))
    samples = {policy: np.sort(comparison.pool_values(policy, "availability")) for policy in policies}
    imperfect = {policy: _compute_nines(values[values < 1]) for policy, values in samples.items()}
    all_nines = np.concatenate([required, *imperfect.values()])
    first, last = max(floor(all_nines.min() - 0.01), 0), min(ceil(all_nines.max() + 0.01), _MAX_NINES)
    for policy, nines in imperfect.items():
        if len(nines):
            ranks = np.unique(np.geomspace(1, len(nines), _CDF_STEPS).round().astype(int))
            share = ranks / len(samples[policy])
            x, y = np.r_[nines[0], nines[ranks - 1], last], np.r_[1e-9, share, share[-1]]
            axes.step(x, y, where="post", color=comparison.colours[policy])
    for level in required:
        axes.axvline(level, color=SECONDARY_COLOUR, linewidth=1, linestyle=":")
    if perfect := [format_label(policy) for policy, nines in imperfect.items() if not len(nines)]:
        names = "any policy" if len(perfect) == len(policies) > 1 else "\n".join(perfect)
        box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85}
        note = f"No downtime under\n{names}"
        axes.text(
            0.02, 0.97, note, transform=axes.transAxes, va="top", color=SECONDARY_COLOUR, size=8, bbox=box
        )
    ticks = range(first, last + 1)
    axes.set_xticks(ticks, [f"{1 - 10**-nines:.{nines}f}" for nines in ticks])
    axes.set(title="Availability of URLLC flows", xlabel="Availability", ylabel="Share at or below")
    minimum = 10 ** floor(log10(0.9 / max(map(len, samples.values()))))
    axes.set(xlim=(first, last), yscale="log", ylim=(minimum, 1.15))


def _compute_nines(availability: Floats) -> Floats:
    return -np.log10(np.maximum(1 - availability, 10.0**-_MAX_NINES))


def make_delay_chart(comparison: Comparison) -> Plot:
    """Return box plots of the round duration, and each policy's change relative to the first."""
    policies = comparison.training_policies
    caption = "Each box shows the shortest round, the quartiles, the median and the longest round."

    def draw_figure(figure: Figure) -> None:
        if len(policies) == 1:
            draw_delays(figure.subplots(), comparison, policies)
            return
        left, right = figure.subplots(1, 2, width_ratios=(2.2, 1), sharey=True)
        summaries = [comparison.summaries[policy] for policy in policies]
        estimates = [(each.delay_change, each.delay_change_interval) for each in summaries]
        _draw_estimates(right, comparison, policies, estimates)
        right.axvline(0, color=SECONDARY_COLOUR, linewidth=1)
        right.set(title=f"Against {format_label(policies[0])}", xlabel="Change of the median round")
        if right.dataLim.x1 > _WIDE_RATIO / 4:
            _set_log_ratio_scale(right)
        right.xaxis.set_major_formatter(PercentFormatter(1))
        right.tick_params(left=False)
        right.grid(axis="y", visible=False)
        draw_delays(left, comparison, policies)

    if len(policies) > 1:
        caption += " On the right, medians are compared episode by episode, with 95 % intervals."
    return Plot(draw_figure, caption, 1.0 + 0.33 * len(policies))


def _set_log_ratio_scale(axes: Axes) -> None:
    """Use a log-ratio axis, so that one outlier does not compress the other policies."""
    axes.set_xscale("function", functions=(lambda change: np.log1p(np.maximum(change, -0.999)), np.expm1))
    minimum, maximum = np.log1p(axes.dataLim.intervalx)
    axes.set_xticks([0, *(10.0**power for power in range(9) if power % 2 == 0 or maximum < 5)])
    axes.set_xlim(np.expm1(minimum - 0.2), np.expm1(maximum + 0.2))


def draw_delays(axes: Axes, comparison: Comparison, policies: Sequence[str]) -> None:
    """Draw one box plot of round durations, in seconds, per policy."""
    for row, policy in enumerate(policies):
        minimum, low, median, high, maximum = np.percentile(
            comparison.pool_values(policy, "delay_s"), (0, 25, 50, 75, 100)
        )
        colour = comparison.colours[policy]
        axes.plot([minimum, maximum], [row, row], "|-", color=colour, linewidth=1, markersize=7)
        axes.barh(row, high - low, 0.55, low, color="white", zorder=2)
        axes.barh(row, high - low, 0.55, low, facecolor=(colour, 0.4), edgecolor=colour, zorder=3)
        axes.vlines(median, row - 0.275, row + 0.275, TEXT_COLOUR, linewidth=1.6, zorder=4)
    _set_row_labels(axes, policies)
    axes.set(title="Length of a round", xlabel="Seconds")
    medians_s = [np.median(comparison.pool_values(policy, "delay_s")) for policy in policies]
    shortest_s, longest_s = axes.dataLim.intervalx
    if longest_s > _WIDE_RATIO * min(medians_s):
        axes.set(
            xscale="log", xlim=(shortest_s / 1.2, longest_s * 1.2), xlabel="Seconds, on a logarithmic axis"
        )
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if longest_s < 1e3 * shortest_s else (1,)))
    else:
        axes.set_xlim(0, 1.04 * longest_s)


def make_selection_chart(comparison: Comparison, policies: Sequence[str], *, as_paper: bool = False) -> Plot:
    """Return histograms of selection size and participation.

    `as_paper` counts every round that selected a learner, whether or not its update was counted.
    """
    min_updates = [
        comparison.scenario.sample_for_episode(seed).training.min_updates for seed in comparison.seeds
    ]
    varies = len(set(min_updates)) > 1
    field, criterion = (
        ("selected_share", "selected it") if as_paper else ("participation", "counted its update")
    )

    def draw_figure(figure: Figure) -> None:
        left, right = figure.subplots(1, 2, sharey=True)
        selected = [
            comparison.pool_values(policy, "selected").reshape(len(min_updates), -1) for policy in policies
        ]
        counts = [(values - np.c_[min_updates] if varies else values).ravel() for values in selected]
        minimum = min(values.min() for values in counts)
        maximum = max(minimum + 4, *(values.max() for values in counts))
        _draw_histograms(left, comparison, policies, counts, np.arange(minimum - 0.5, maximum + 1))
        left.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        xlabel = "Learners selected beyond those needed" if varies else "Learners selected"
        left.set(title="Share of rounds, %", xlabel=xlabel)
        shares = [comparison.get_learner_values(policy, field) for policy in policies]
        _draw_histograms(right, comparison, policies, shares, np.arange(11) / 10)
        right.xaxis.set_major_formatter(PercentFormatter(1))
        right.set(title="Share of learners, %", xlabel="Selection ratio" if as_paper else "Participation")

    caption = "Left: how many learners a round selects" + (
        "" if varies else f", where {min_updates[0]} are needed"
    )
    span = "all rounds" if comparison.same_learners else "an episode's rounds"
    caption += f". Right: for each learner, the share of {span} that {criterion}."
    return Plot(draw_figure, caption, 0.9 + len(policies) * (0.55 if len(policies) > 3 else 0.95))


def _draw_histograms(
    axes: Axes, comparison: Comparison, policies: Sequence[str], samples: Sequence[Floats], edges: Floats
) -> None:
    """Draw one histogram per row, with 100 % as the row height. With many bins, label only the tallest."""
    width = edges[1] - edges[0]
    for row, (policy, values) in enumerate(zip(policies, samples, strict=True)):
        shares = np.histogram(values, edges)[0] / len(values)
        shares, centres, baseline = shares[shares > 0], edges[:-1][shares > 0] + width / 2, row + 0.42
        bars = axes.bar(centres, -0.66 * shares, 0.85 * width, baseline, color=comparison.colours[policy])
        numbered = (shares == shares.max()) | (len(edges) < 22)
        numbers = [f"{100 * share:.0f}" if share > 0.005 else "<1" for share in shares]
        for bar, number in zip(np.array(bars)[numbered], np.array(numbers)[numbered], strict=True):
            axes.annotate(
                number, (0.5, 1), (0, 2), bar, "offset points", ha="center", size=7.5, color=SECONDARY_COLOUR
            )
        axes.axhline(baseline, color=SECONDARY_COLOUR, linewidth=0.4)
    _set_row_labels(axes, policies)
    axes.set(xlim=(edges[0] - width / 4, edges[-1] + width / 4), ylim=(len(policies) - 0.58, -0.5))
    axes.grid(False)
    axes.spines["left"].set_visible(False)


def _draw_estimates(
    axes: Axes,
    comparison: Comparison,
    policies: Sequence[str],
    estimates: Sequence[tuple[float | None, Interval]],
) -> None:
    for row, (policy, (value, bounds)) in enumerate(zip(policies, estimates, strict=True)):
        axes.plot(np.array([value]), [row], "o", color=comparison.colours[policy], markersize=6, zorder=3)
        if bounds:
            axes.plot(bounds, [row, row], color=comparison.colours[policy], zorder=3)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))


def _set_row_labels(axes: Axes, policies: Sequence[str]) -> None:
    axes.set_yticks(range(len(policies)), map(format_label, policies))
    axes.set_ylim(len(policies) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)
