"""The link model, the paper's power rule and the table rule.

Each function accepts scalars or arrays and does not branch on sample values: the daemon calls them on batches
and the twin compiles them for scalars. An unattainable power overflows to infinity.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.sensors.classes import SensorLink

Real: TypeAlias = Any
"""A float or an array of floats."""

_MIN_AIRTIME_S = 1e-300
_MAX_AIRTIME_S = 1e15
"""Far beyond any deadline. Longer airtimes would overflow the age cost."""
_NEWTON_STEPS = 6


def compute_airtime_s(link: SensorLink, gain_lin: Real, power_w: Real) -> Real:
    """Return the packet airtime in seconds (eq. 1)."""
    return link.nat_airtime_s / np.log1p(gain_lin * power_w / link.noise_w)


def compute_required_power_w(link: SensorLink, gain_lin: Real, target_airtime_s: Real) -> Real:
    """Return the minimum power in watts that achieves `target_airtime_s`, or infinity if none does.

    With the slack as the target this is eq. 8, whose published form is negative for negative slack.
    """
    return (
        link.noise_w / gain_lin * np.expm1(link.nat_airtime_s / np.maximum(target_airtime_s, _MIN_AIRTIME_S))
    )


def compute_next_queue_delay_s(finish_s: Real, gap_s: Real) -> Real:
    """Return the next queuing delay in seconds (eq. 4).

    `finish_s` is the previous sample's queuing delay plus airtime.
    """
    return np.maximum(finish_s - gap_s, 0.0)


def compute_age_cost(peak_age_s: Real, exponent: float) -> Real:
    """Return the age cost A^beta / beta of a peak age A in seconds."""
    return peak_age_s**exponent / exponent


class PaperRule(NamedTuple):
    """The parameters of the paper's drift-plus-penalty rule."""

    link: SensorLink
    deadline_s: float
    """q_th + x_eps: eq. 8 holds if queuing delay plus airtime does not exceed it."""
    age_exponent: float
    v_per_w: float


def compute_unconstrained_power_w(rule: PaperRule, gain_lin: Real, age_s: Real, backlog: Real) -> Real:
    """Return the root of eq. 12 in watts, where `age_s` is c and `backlog` is Z. Infinite at V = 0.

    With the rate u = ln(1 + SNR), the logarithm of the equation is u + 2 ln u - ln(age_weight) = level. It is
    nearly linear in ln u, so Newton's method converges from any initial value above the root.
    """
    link, beta = rule.link, rule.age_exponent
    if rule.v_per_w == 0:
        return gain_lin * np.inf
    level = np.log(gain_lin * link.nat_airtime_s / (link.noise_w * rule.v_per_w))
    peak_s = age_s + link.nat_airtime_s
    rate = np.maximum(level + np.log(peak_s ** (beta - 1) * (backlog + compute_age_cost(peak_s, beta))), 1.0)
    log_rate = np.log(rate)
    for _ in range(_NEWTON_STEPS):
        airtime_s = np.minimum(link.nat_airtime_s / rate, _MAX_AIRTIME_S)
        peak_s = age_s + airtime_s
        cost = peak_s if beta == 1 else compute_age_cost(peak_s, beta)
        age_weight = (backlog + cost) * beta * cost / peak_s
        slope = rate + 2 + airtime_s / peak_s * (beta - 1 + beta * cost / (backlog + cost))
        log_rate = log_rate - (rate + 2 * log_rate - np.log(age_weight) - level) / slope
        rate = np.exp(log_rate)
    return link.noise_w / gain_lin * np.expm1(rate)


def compute_paper_power_w(
    rule: PaperRule, queue_delay_s: Real, gain_lin: Real, gap_s: Real, backlog: Real
) -> Real:
    """Return the solution of problem 11 in watts. Unlike in the paper, it is capped at `max_power_w`."""
    unconstrained_w = compute_unconstrained_power_w(rule, gain_lin, gap_s + queue_delay_s, backlog)
    required_w = compute_required_power_w(rule.link, gain_lin, rule.deadline_s - queue_delay_s)
    return np.minimum(np.maximum(unconstrained_w, required_w), rule.link.max_power_w)


class PowerTable(NamedTuple):
    """A power rule of a few kilobytes: target airtimes on a uniform grid."""

    airtime_s: Floats
    """Indexed by inter-arrival time, queuing delay and gain. The first two axes start at zero."""
    gap_step_s: float
    queue_step_s: float
    first_gain_db: float
    gain_step_db: float
    link: SensorLink
    deadline_s: float
    keeps_deadline: bool


def locate_grid_cell(position: Real, node_count: int) -> tuple[Any, Any, Real]:
    """Return the two nodes adjacent to `position`, clamped to the grid, and the upper node's weight."""
    position = np.minimum(np.maximum(position, 0.0), node_count - 1)
    low = np.int64(position)
    return low, np.minimum(low + 1, node_count - 1), position - low


def interpolate_layer_airtime_s(table: PowerTable, layer: Any, queue_delay_s: Real, gain_lin: Real) -> Real:
    """Return the target airtime in seconds by bilinear interpolation within `layer`."""
    grid = table.airtime_s
    top, bottom, row_weight = locate_grid_cell(queue_delay_s / table.queue_step_s, grid.shape[1])
    column = (10 * np.log10(gain_lin) - table.first_gain_db) / table.gain_step_db
    left, right, column_weight = locate_grid_cell(column, grid.shape[2])
    upper = grid[layer, top, left] * (1 - column_weight) + grid[layer, top, right] * column_weight
    lower = grid[layer, bottom, left] * (1 - column_weight) + grid[layer, bottom, right] * column_weight
    return upper * (1 - row_weight) + lower * row_weight


def compute_table_power_w(table: PowerTable, queue_delay_s: Real, gain_lin: Real, gap_s: Real) -> Real:
    """Return the power in watts that achieves the table's target airtime, capped at `max_power_w`."""
    if table.airtime_s.shape[0] == 1:
        target_airtime_s = interpolate_layer_airtime_s(table, 0, queue_delay_s, gain_lin)
    else:
        low_layer, high_layer, weight = locate_grid_cell(gap_s / table.gap_step_s, table.airtime_s.shape[0])
        target_airtime_s = interpolate_layer_airtime_s(table, low_layer, queue_delay_s, gain_lin) * (
            1 - weight
        )
        target_airtime_s += interpolate_layer_airtime_s(table, high_layer, queue_delay_s, gain_lin) * weight
    if table.keeps_deadline:
        target_airtime_s = np.minimum(target_airtime_s, table.deadline_s - queue_delay_s)
    return np.minimum(
        compute_required_power_w(table.link, gain_lin, target_airtime_s), table.link.max_power_w
    )


def can_meet_deadline(link: SensorLink, deadline_s: float, queue_delay_s: Real, gain_lin: Real) -> Any:
    """Return whether a power of at most `max_power_w` satisfies eq. 8."""
    return compute_required_power_w(link, gain_lin, deadline_s - queue_delay_s) <= link.max_power_w
