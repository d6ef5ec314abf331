"""Which URLLC devices missed their requirement, and where they are."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from airtakt_twin.evaluation.episode_result import FlowInfo
from airtakt_twin.evaluation.statistics import format_violation_table
from airtakt_twin.radio.positions import compute_cell_positions_m
from airtakt_twin.report.comparison import Comparison, format_label
from airtakt_twin.report.page import ReportTable
from airtakt_twin.report.plot import TEXT_COLOUR, Plot

MAX_FLOWS_PER_POLICY = 10


@dataclass(frozen=True)
class FailingFlow:
    policy: str
    failure_count: int
    """The number of episodes in which the flow missed its requirement."""
    availability: float
    """In the flow's worst episode, like `flow` and `episode`."""
    flow: FlowInfo
    episode: int


def make_violation_blocks(comparison: Comparison) -> list[ReportTable | Plot]:
    """Return the breakdown by group, the table of failing flows and their map; nothing if none fails."""
    failing_flows = [
        flow for policy in comparison.results for flow in _find_failing_flows(comparison, policy)
    ]
    if not failing_flows:
        return []
    header = ["Policy", "Device", "Direction", "Episodes missed", "Worst availability", "Position, m", "Cell"]
    rows = [
        [
            each.policy,
            each.flow.device,
            each.flow.direction,
            f"{each.failure_count} of {comparison.episodes}",
            f"{each.availability:.6f} (episode {each.episode})",
            f"{each.flow.x_m:.1f}, {each.flow.y_m:.1f}",
            str(each.flow.cell),
        ]
        for each in failing_flows
    ]
    blocks: list[ReportTable | Plot] = [
        ReportTable(*format_violation_table([*comparison.summaries.values()]), "By group and direction."),
        ReportTable(
            header,
            rows,
            f"Up to {MAX_FLOWS_PER_POLICY} failing flows per policy, worst first; flows.csv has all. The "
            "position and cell are those at the start of the flow's worst episode.",
        ),
    ]
    if not comparison.scenario.random_hall:
        caption = "The positions of the devices in the table."
        blocks.append(Plot(lambda figure: _draw_map(figure, comparison, failing_flows), caption, 4.2))
    return blocks


def _find_failing_flows(comparison: Comparison, policy: str) -> list[FailingFlow]:
    failures = defaultdict(list)
    for episode, result in enumerate(comparison.results[policy]):
        for index in np.flatnonzero(result.availability < result.required).tolist():
            flow = result.flows[index]
            failures[flow.device, flow.direction].append((float(result.availability[index]), flow, episode))
    flows = [
        FailingFlow(policy, len(entries), *min(entries, key=lambda entry: entry[0]))
        for entries in failures.values()
    ]
    return sorted(flows, key=lambda flow: flow.availability)[:MAX_FLOWS_PER_POLICY]


def _draw_map(figure: Figure, comparison: Comparison, failing_flows: list[FailingFlow]) -> None:
    axes, scenario = figure.subplots(), comparison.scenario
    cells_m = compute_cell_positions_m(scenario)
    handles = {"cell": axes.scatter(cells_m[:, 0], cells_m[:, 1], 60, TEXT_COLOUR, marker="^")}
    policies = list(dict.fromkeys(each.policy for each in failing_flows))
    for each in failing_flows:  # Rings of different sizes keep coinciding policies visible.
        size, colour = (7 + 4 * policies.index(each.policy)) ** 2, comparison.colours[each.policy]
        handles[format_label(each.policy)] = axes.scatter(
            each.flow.x_m, each.flow.y_m, size, "none", edgecolors=colour, clip_on=False
        )
    for device, x_m, y_m in sorted(
        {(each.flow.device, each.flow.x_m, each.flow.y_m) for each in failing_flows}
    ):
        axes.annotate(device, (x_m, y_m), (9, 7), textcoords="offset points", size=7.5)
    axes.set(
        xlim=(0, scenario.hall.length_m), ylim=(0, scenario.hall.width_m), aspect=1, xlabel="m", ylabel="m"
    )
    figure.legend(handles.values(), list(handles), loc="outside right upper")
