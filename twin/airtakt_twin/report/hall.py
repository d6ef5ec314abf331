"""Floor plans of the hall, one per policy."""

from collections.abc import Sequence
from math import ceil, sqrt

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter

from airtakt.core.arrays import Floats
from airtakt_twin.radio.positions import compute_cell_positions_m, compute_device_positions_m
from airtakt_twin.report.comparison import Comparison, format_label
from airtakt_twin.report.plot import SECONDARY_COLOUR, TEXT_COLOUR, WIDTH_IN, Plot
from airtakt_twin.scenario import Scenario

_COLOUR_MAP = LinearSegmentedColormap.from_list("participation", ["white", "#8fc4e6", "#0072b2", "#062c4d"])
_URLLC_COLOUR = "#d55e00"
_MAX_PANEL_HEIGHT_IN = 3.6


def make_hall_map(comparison: Comparison, policies: Sequence[str]) -> Plot:
    """Return the floor plans of the first episode, with learners shaded by participation."""
    scenario = comparison.scenario
    hall = scenario.sample_for_episode(comparison.seeds[0]).hall
    panels, aspect = len(policies) or 1, hall.width_m / hall.length_m
    rows = ceil(panels / np.clip(ceil(sqrt(3 * panels * aspect)), 1, 5))
    columns = ceil(panels / rows)
    panel_height_in = min((WIDTH_IN - 0.8) / columns * aspect, _MAX_PANEL_HEIGHT_IN)
    caption = f"The hall of {hall.length_m:g} by {hall.width_m:g} m"
    if scenario.random_hall:
        caption += " of the first episode; each episode has another"
    elif any(group.placement == "episode" for _, group in scenario.groups):
        caption += " in the first episode; some devices have other places in each"
    if policies:
        rounds = "all rounds" if comparison.same_learners else "that episode's rounds"
        caption += f". A learner is shaded by the share of {rounds} that counted its update"
    return Plot(
        lambda figure: draw_halls(figure, comparison, policies, columns),
        f"{caption}.",
        rows * (panel_height_in + 0.3) + 0.8,
    )


def draw_halls(figure: FigureBase, comparison: Comparison, policies: Sequence[str], columns: int) -> None:
    """Draw one floor plan per policy in a grid with `columns` columns."""
    seed = comparison.seeds[0]
    scenario, panels = comparison.scenario.sample_for_episode(seed), len(policies) or 1
    grid = figure.subplots(ceil(panels / columns), columns, squeeze=False).ravel()
    for index, (axes, policy) in enumerate(zip(grid, policies or [""], strict=False)):
        count = len(scenario.learner_names)
        shares = comparison.get_learner_values(policy, "participation")[:count] if policy else np.zeros(count)
        _draw_hall(axes, scenario, seed, shares, marker_divisor=sqrt(max(columns, 2) / 3))
        axes.set_title(format_label(policy), size=9.5)
        axes.tick_params(labelleft=index % columns == 0, labelbottom=index + columns >= panels)
    for axes in grid[panels:]:
        axes.remove()
    legend = figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    for handle in legend.legend_handles:
        handle.set(sizes=[45])  # type: ignore[union-attr]
    if policies:
        scale = ScalarMappable(Normalize(0, 1), _COLOUR_MAP)
        bar = figure.colorbar(
            scale,
            ax=grid[:panels],
            format=PercentFormatter(1),
            label="Participation",
            pad=0.02,
            fraction=0.02,
            shrink=0.7,
        )
        bar.outline.set(edgecolor=SECONDARY_COLOUR, linewidth=0.5)


def _draw_hall(axes: Axes, scenario: Scenario, seed: int, shares: Floats, marker_divisor: float) -> None:
    """Draw one floor plan. `shares` are ordered by sorted learner name, as in `Site`."""
    cells_m, positions_m = (
        compute_cell_positions_m(scenario),
        compute_device_positions_m(scenario, seed)[:, :2],
    )
    group_ends = np.cumsum([len(scenario.urllc_names), len(scenario.learner_names)])
    urllc_m, learners_m, background_m = np.split(positions_m, group_ends)
    area = np.clip(2600 / len(positions_m), 6, 60) / marker_divisor**2
    axes.scatter(cells_m[:, 0], cells_m[:, 1], 2 * area, TEXT_COLOUR, marker="^", linewidths=0, label="cell")
    for route_m in {group.route_m for _, group in scenario.groups if group.route_m}:
        axes.plot(*np.transpose([*route_m, route_m[0]]), color=SECONDARY_COLOUR, linewidth=0.6, linestyle=":")
    if len(background_m):
        x_m, y_m = background_m.T
        axes.scatter(x_m, y_m, 0.6 * area, SECONDARY_COLOUR, marker="D", linewidths=0, label="background")
    if len(urllc_m):
        x_m, y_m = urllc_m.T
        axes.scatter(x_m, y_m, 0.6 * area, _URLLC_COLOUR, marker="s", linewidths=0, label="URLLC device")
    x_m, y_m = learners_m[np.argsort(scenario.learner_names)].T
    axes.scatter(
        x_m, y_m, area, _COLOUR_MAP(shares), edgecolors=SECONDARY_COLOUR, linewidths=0.6, label="learner"
    )
    for markers in axes.collections:
        markers.set(clip_on=False, zorder=3)
    axes.set(xlim=(0, scenario.hall.length_m), ylim=(0, scenario.hall.width_m), aspect=1, facecolor="#f6f7f9")
    axes.spines[:].set_visible(True)
    axes.grid(False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(lambda metres, _: f"{metres:g} m" if metres else "0")
    axes.tick_params(labelsize=8, length=2)
