"""The report of a comparison: the table, and accuracy against time and against rounds."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from airtakt_twin.learning.comparison import Curve, format_summary_table, summarize_curves
from airtakt_twin.report.page import ReportSection, ReportTable
from airtakt_twin.report.plot import SECONDARY_COLOUR, Plot

POINT_COUNT = 300


def make_results_section(curves: Mapping[str, Sequence[Curve]], target: float) -> ReportSection:
    """Return the accuracy plot and summary table for the `target` accuracy."""
    table = ReportTable(
        *format_summary_table(summarize_curves(curves, target)),
        "Times, rounds and availability are medians over the episodes. The speed-up against the first policy "
        "is a geometric mean; an episode that misses the target counts with its whole length, which gives a "
        "bound. The final accuracy is the mean over the last tenth of the rounds. The availability is that "
        "of the worst URLLC flow, over the last five minutes of an episode. Bits are per weight, with "
        "headers and first downloads. The job's duration and its downtime, summed over all flows, are means.",
    )
    caption = "Each policy's median over the episodes, with the quartiles. The dotted line is the target."
    return ReportSection(
        "Results", [Plot(partial(draw_accuracy, curves, target), caption, height_in=4), table]
    )


def draw_accuracy(curves: Mapping[str, Sequence[Curve]], target: float, figure: Figure) -> None:
    """Draw each policy's median accuracy and quartiles against simulated seconds and rounds."""
    by_time, by_round = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for policy_curves in curves.values():
        first_s, last_s = (
            min(curve.time_s[1] for curve in policy_curves),
            min(curve.time_s[-1] for curve in policy_curves),
        )
        time_s = np.geomspace(first_s, last_s, POINT_COUNT)
        accuracy_by_time = [
            curve.accuracy[curve.time_s.searchsorted(time_s, "right") - 1] for curve in policy_curves
        ]
        accuracy_by_round = [curve.accuracy[1:] for curve in policy_curves]
        for axes, x, accuracy in (
            (by_time, time_s, accuracy_by_time),
            (by_round, np.arange(len(accuracy_by_round[0])) + 1, accuracy_by_round),
        ):
            low, median, high = np.percentile(accuracy, (25, 50, 75), axis=0)
            (line,) = axes.plot(x, median)
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    by_time.legend(by_time.get_lines(), list(curves), loc="lower right")
    by_time.set(xscale="log", xlabel="Simulated time, s", ylabel="Test accuracy")
    metrics = np.concatenate([curve.accuracy for episodes in curves.values() for curve in episodes])
    if ((metrics >= 0) & (metrics <= 1)).all():  # A task file's metric need not be a share.
        by_time.set_ylim(0, 1)
        by_time.yaxis.set_major_formatter(PercentFormatter(1))
    by_round.set(xscale="log", xlabel="Round")
    for axes in (by_time, by_round):
        axes.axhline(target, color=SECONDARY_COLOUR, linestyle=":", linewidth=1)
