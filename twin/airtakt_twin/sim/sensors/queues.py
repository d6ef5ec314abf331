"""Sequential queue simulation, using the controller's rules compiled for scalars."""

import inspect

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.sensors import rules
from airtakt.core.sensors.rules import PaperRule, PowerTable
from airtakt_twin.kernel import kernel

for _, _function in inspect.getmembers(rules, inspect.isfunction):
    if _function.__module__ == rules.__name__:
        kernel(inline=True)(_function)


@kernel(allocates=False)
def send_by_table(
    table: PowerTable, gaps_s: Floats, gains_lin: Floats, finish_s: Floats, out: Floats
) -> None:
    """Fill `out` with queuing delay, power and finish time; rows are sensors. Mutates `finish_s`."""
    for sample in range(gaps_s.shape[1]):
        # Sensors are independent, so iterating over them innermost allows instruction-level parallelism.
        for sensor in range(gaps_s.shape[0]):
            gap_s, gain_lin = gaps_s[sensor, sample], gains_lin[sensor, sample]
            queue_s = rules.compute_next_queue_delay_s(finish_s[sensor], gap_s)
            power_w = rules.compute_table_power_w(table, queue_s, gain_lin, gap_s)
            finish_s[sensor] = queue_s + rules.compute_airtime_s(table.link, gain_lin, power_w)
            out[0, sensor, sample], out[1, sensor, sample] = queue_s, power_w
            out[2, sensor, sample] = finish_s[sensor]


@kernel(allocates=False)
def send_by_paper(
    rule: PaperRule,
    age_cost_limit: float,
    backlog: Floats,
    gaps_s: Floats,
    gains_lin: Floats,
    finish_s: Floats,
    out: Floats,
) -> None:
    """Like `send_by_table`, for the paper's rule. Also updates each sensor's `backlog` (eq. 9)."""
    for sample in range(gaps_s.shape[1]):
        for sensor in range(gaps_s.shape[0]):
            gap_s, gain_lin = gaps_s[sensor, sample], gains_lin[sensor, sample]
            queue_s = rules.compute_next_queue_delay_s(finish_s[sensor], gap_s)
            power_w = rules.compute_paper_power_w(rule, queue_s, gain_lin, gap_s, backlog[sensor])
            finish_s[sensor] = queue_s + rules.compute_airtime_s(rule.link, gain_lin, power_w)
            excess = rules.compute_age_cost(gap_s + finish_s[sensor], rule.age_exponent) - age_cost_limit
            backlog[sensor] = np.maximum(backlog[sensor] + excess, 0.0)
            out[0, sensor, sample], out[1, sensor, sample] = queue_s, power_w
            out[2, sensor, sample] = finish_s[sensor]
