"""The page of `airtakt tune`."""

from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from airtakt_twin.radio.positions import compute_cell_positions_m, compute_device_positions_m
from airtakt_twin.report.page import Listing, ReportSection, ReportTable, make_provenance_section, write_page
from airtakt_twin.report.plot import COLOURS, SECONDARY_COLOUR, TEXT_COLOUR, Plot
from airtakt_twin.scenario import Scenario
from airtakt_twin.tuning import summary
from airtakt_twin.tuning.changes import ChangeSet, format_cell_ranges
from airtakt_twin.tuning.estimates import CandidateEstimate
from airtakt_twin.tuning.result import TuningResult
from airtakt_twin.tuning.trials import Condition
from airtakt_twin.tuning.vendors import format_vendor_settings

MIN_PLOTTED_RATIO = 1e-3


def write_tuning(path: Path, result: TuningResult, command: str) -> None:
    """Write the HTML page. `command` is the command line that it quotes."""
    changes = ChangeSet(result.before.scenario, result.after.scenario)
    comparison = ReportTable(*summary.format_comparison_table(result), f"{summary.format_title(result)}.")
    sections = [ReportSection("Summary", [comparison])]
    if result.unmet_flows:
        sections.append(ReportSection("Flows at risk", [ReportTable(*summary.format_unmet_table(result))]))
    hall_caption = "Cells of one colour share their downlink PRBs."
    if changes.after.links:
        hall_caption += " The links are measured, so the positions are schematic."
    trade_off_caption = (
        "Each point is one configuration of the search, estimated from short episodes; the two marked ones "
        "are from the confirmation. Below the dashed line, the worst flow is within its downtime budget."
    )
    sections += [
        ReportSection("PRB ranges", [Plot(partial(_draw_frequency_plan, changes), hall_caption, 4.2)]),
        ReportSection("Downtime and round time", [Plot(partial(_draw_trade_off, result), trade_off_caption)]),
    ]
    if result.has_changes:
        text, notes = format_vendor_settings(changes)
        listings = [Listing(text)] if text else []
        sections.append(ReportSection("Settings", [ReportTable(*changes.format_table()), *listings, *notes]))
    sections.append(make_provenance_section(command, changes.after))
    write_page(path, f"gNB settings for “{changes.before.name}”", summary.format_verdict(result), sections)


def _draw_frequency_plan(changes: ChangeSet, figure: Figure) -> None:
    scenario = changes.after
    keys = list(zip(*changes.get_ranges(1), strict=True))
    colours = [COLOURS[sorted(set(keys)).index(key) % len(COLOURS)] for key in keys]
    hall_axes, *band_axes = figure.subplots(1, 3, width_ratios=(2.2, 1, 1))
    _draw_hall(hall_axes, scenario, colours)
    cells = np.arange(scenario.cells.size)
    for direction, axes in enumerate(band_axes):
        urllc_ranges, other_ranges = np.array(changes.get_ranges(direction))
        axes.barh(cells, np.diff(other_ranges).ravel(), 0.7, other_ranges[:, 0], color=colours)
        if (urllc_ranges != other_ranges).any():
            axes.barh(
                cells,
                np.diff(urllc_ranges).ravel(),
                0.35,
                urllc_ranges[:, 0],
                color=TEXT_COLOUR,
                label="URLLC",
            )
            axes.legend(loc="lower center", bbox_to_anchor=(0.8, 0.98))
        axes.set(xlim=(0, scenario.carrier.prbs), xlabel="PRB", title=("Uplink", "Downlink")[direction])
        axes.set_yticks(cells, [label * (not direction) for label in changes.cell_labels])
        axes.invert_yaxis()
        axes.grid(False, axis="y")


def _draw_hall(axes: Axes, scenario: Scenario, colours: list[str]) -> None:
    if not scenario.links:
        urllc_m, others_m = np.split(compute_device_positions_m(scenario, 0), [len(scenario.urllc_names)])
        axes.scatter(
            others_m[:, 0],
            others_m[:, 1],
            14,
            "white",
            edgecolors=SECONDARY_COLOUR,
            linewidths=0.6,
            label="other device",
        )
        axes.scatter(
            urllc_m[:, 0], urllc_m[:, 1], 14, TEXT_COLOUR, marker="s", linewidths=0, label="URLLC device"
        )
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2)
    cells_m, labels = compute_cell_positions_m(scenario)[:, :2], ChangeSet(scenario, scenario).cell_labels
    axes.scatter(cells_m[:, 0], cells_m[:, 1], 160, colours, marker="^", linewidths=0, zorder=3)
    for cell, (position_m, label) in enumerate(zip(cells_m, labels, strict=True)):
        text = f"{label}\n{format_cell_ranges(scenario, 1, cell)}".replace(", ", "\n")
        axes.annotate(text, position_m, (0, -9), textcoords="offset points", ha="center", va="top", size=7.5)
    hall = scenario.hall
    axes.set(xlim=(0, hall.length_m), ylim=(0, hall.width_m), aspect=1, facecolor="#f6f7f9", xlabel="m")
    axes.grid(False)


def _draw_trade_off(result: TuningResult, figure: Figure) -> None:
    def get_point(estimate: CandidateEstimate) -> tuple[float, float]:
        return estimate.round_s, max(float(estimate.budget_ratio.max()), MIN_PLOTTED_RATIO)

    axes, search = figure.subplots(), result.search
    round_s, ratios = zip(*map(get_point, search.screening.values()), strict=True)
    axes.scatter(round_s, ratios, 14, SECONDARY_COLOUR, alpha=0.5, linewidths=0, label="tried")
    for label, configuration, colour in (
        ("before", search.present, COLOURS[1]),
        ("after", search.best, COLOURS[2]),
    ):
        results = search.confirmation[Condition.NOMINAL][configuration]
        point = get_point(CandidateEstimate.from_results(results, result.before.scenario))
        axes.scatter(*point, 70, colour, marker="D", linewidths=0, label=label, zorder=3)
    axes.axhline(1, color=TEXT_COLOUR, linestyle="--", linewidth=1)
    axes.set(yscale="log", xlabel="Mean round, s", ylabel="Worst flow's downtime / its budget")
    axes.set_xlim(left=0)
    axes.legend()
