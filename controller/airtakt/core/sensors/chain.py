"""A sensor's queue as a Markov chain, for policy evaluation and improvement of power tables.

The state is a sample's finish time: queuing delay plus airtime. The next inter-arrival time (`gap_s`) maps it
to the next sample's (inter-arrival time, queuing delay); that sample's gain and the table determine the next
finish time. Inter-arrival times and gains are drawn independently from the class's histograms.
"""

from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.sensors import rules
from airtakt.core.sensors.classes import Objective, Rule, SensorClass
from airtakt.core.sensors.histogram import GAP_EDGES_S, TrafficHistograms
from airtakt.core.sensors.rules import PowerTable

_TABLE_ROWS = 31
_TABLE_LAYERS = 7
_MAX_COLUMNS = 32
_GAIN_STEP_DB = 3.0
_DISCOUNT = 1 - 1e-8  # Keeps the linear system nonsingular if the queue never empties.
_GAP_QUANTILE_LEVELS = np.concatenate(
    [np.geomspace(1e-6, 0.1, 16), np.linspace(0.2, 0.9, 8), [0.99, 1 - 1e-9]]
)


class TableEvaluation(NamedTuple):
    """A table's long-run averages and the relative value function of the finish time."""

    cost: float
    constraint_values: Floats
    """The violation rate and the mean age cost."""
    relative_values: Floats
    """One row per finish time; columns: cost, violations, age cost."""


class QueueChain:
    """The discretized queue model of one sensor class under the given traffic and deadline."""

    def __init__(self, spec: SensorClass, traffic: TrafficHistograms, deadline_s: float) -> None:
        self._spec = spec
        gaps_s, gap_probabilities = traffic.gaps_s.get_distribution()
        gains_db, self._gain_probabilities = traffic.gains_db.get_distribution()
        self._gains_lin = 10 ** (gains_db / 10)
        cumulative_counts = np.append(0, np.cumsum(traffic.gaps_s.counts))
        quantiles_s = _compute_gap_quantiles_s(cumulative_counts, _GAP_QUANTILE_LEVELS)

        self.full_power_table = _make_full_power_table(spec, deadline_s, gains_db, gap_span_s=quantiles_s[-2])
        fine_queues_s = np.arange(2 * _TABLE_ROWS - 1) * self.full_power_table.queue_step_s / 2
        self._queues_s = np.append(
            fine_queues_s, np.geomspace(fine_queues_s[-1], 8 * spec.queue_limit_s, 17)[1:]
        )
        breakpoints_s = [
            [deadline_s],
            spec.queue_limit_s + quantiles_s,
            gaps_s @ gap_probabilities + fine_queues_s[::3],
        ]
        self._finishes_s = np.unique(np.concatenate([self._queues_s, *breakpoints_s]))

        # Add one pseudo-count at the minimum inter-arrival time, so that a small sample never implies zero
        # violation probability.
        shorter_gap_counts = np.interp(self._finishes_s - spec.queue_limit_s, GAP_EDGES_S, cumulative_counts)
        self._violation_probabilities = (shorter_gap_counts + (self._finishes_s > deadline_s)) / (
            cumulative_counts[-1] + 1
        )

        # With a linear age cost the inter-arrival time only adds a constant, so its mean suffices.
        if len(self.full_power_table.airtime_s) == 1:
            self._gaps_s = np.array([gaps_s @ gap_probabilities])
        else:
            uniform_gaps_s = np.arange(2 * _TABLE_LAYERS - 1) * self.full_power_table.gap_step_s / 2
            self._gaps_s = np.unique(np.append(uniform_gaps_s, gaps_s[-1]))
        layers = _project_onto_nodes(self._gaps_s, gaps_s[:, None], np.ones(1)).T * gap_probabilities
        queues_s = rules.compute_next_queue_delay_s(self._finishes_s[:, None], gaps_s)
        # Transition probabilities from each finish time to each (inter-arrival time, queuing delay).
        self._arrival_transitions = np.hstack(
            [_project_onto_nodes(self._queues_s, queues_s[:, row > 0], row[row > 0]) for row in layers]
        )

        # Projecting inter-arrival times onto few nodes biases a convex age cost by about this amount.
        nominal_finish_s = max(spec.peak_age_limit_s - float(gaps_s @ gap_probabilities), 0)
        self._age_bias = rules.compute_age_cost(
            self._gaps_s + nominal_finish_s, spec.age_exponent
        ) @ layers.sum(axis=1)
        self._age_bias -= (
            rules.compute_age_cost(gaps_s + nominal_finish_s, spec.age_exponent) @ gap_probabilities
        )

    def evaluate_table(self, table: PowerTable) -> TableEvaluation:
        """Return the long-run averages and relative values of `table` (policy evaluation)."""
        gaps_s, queues_s = self._gaps_s[:, None, None], self._queues_s[:, None]
        power_w = rules.compute_table_power_w(table, queues_s, self._gains_lin, gaps_s)
        power_w = np.broadcast_to(power_w, (len(gaps_s), len(queues_s), len(self._gains_lin)))
        airtime_s = rules.compute_airtime_s(table.link, self._gains_lin, power_w)
        finish_s = queues_s + airtime_s
        peak_cost = rules.compute_age_cost(gaps_s + finish_s, self._spec.age_exponent)
        cost, age = (
            self._arrival_transitions @ (values @ self._gain_probabilities).ravel()
            for values in (self._compute_cost(power_w, airtime_s), peak_cost)
        )
        stage_costs = np.column_stack([cost, self._violation_probabilities, age - self._age_bias])
        service_transitions = _project_onto_nodes(
            self._finishes_s, finish_s.reshape(-1, len(self._gains_lin)), self._gain_probabilities
        )
        sums = np.linalg.solve(
            np.eye(len(stage_costs)) - _DISCOUNT * self._arrival_transitions @ service_transitions,
            stage_costs,
        )
        means = sums[0] * (1 - _DISCOUNT)
        return TableEvaluation(float(means[0]), means[1:], sums - sums[0])

    def compute_improved_table(self, evaluation: TableEvaluation, multipliers: Floats) -> PowerTable:
        """Return the table that minimizes drift plus penalty at each node (policy improvement).

        The objective is the sample's cost and age cost plus the cost-to-go of its finish time, weighted by
        the Lagrange `multipliers`.
        """
        table = self.full_power_table
        layers, rows, columns = np.ogrid[tuple(map(slice, (*table.airtime_s.shape, 1)))][:3]
        gap_s, queue_s = layers * table.gap_step_s, rows * table.queue_step_s
        gain_lin = 10 ** ((table.first_gain_db + columns * table.gain_step_db) / 10)
        cost_to_go = evaluation.relative_values @ np.append(1, multipliers)

        min_airtime_s = rules.compute_airtime_s(table.link, gain_lin, table.link.max_power_w)
        latest_s = table.deadline_s if table.keeps_deadline else self._finishes_s[-1]
        log_min, log_max = np.log(min_airtime_s), np.log(np.maximum(latest_s - queue_s, min_airtime_s))
        best_log_airtime, radius = (log_min + log_max) / 2, (log_max - log_min) / 2
        for point_count in (17, 7, 7, 7):
            candidates = np.clip(
                best_log_airtime + radius * np.linspace(-1, 1, point_count), log_min, log_max
            )
            airtime_s = np.exp(candidates)
            total = (
                self._compute_cost(rules.compute_required_power_w(table.link, gain_lin, airtime_s), airtime_s)
                + np.interp(queue_s + airtime_s, self._finishes_s, cost_to_go)
                + multipliers[1]
                * rules.compute_age_cost(gap_s + queue_s + airtime_s, self._spec.age_exponent)
            )
            best_log_airtime = np.take_along_axis(
                np.broadcast_to(candidates, total.shape), total.argmin(-1)[..., None], -1
            )
            radius = 2 * radius / (point_count - 1)
        return table._replace(airtime_s=np.exp(best_log_airtime[..., 0]).astype(np.float32))

    def _compute_cost(self, power_w: Floats, airtime_s: Floats) -> Floats:
        return power_w * airtime_s if self._spec.objective == Objective.ENERGY else power_w


def _make_full_power_table(
    spec: SensorClass, deadline_s: float, gains_db: Floats, gap_span_s: float
) -> PowerTable:
    """Return the class's grid with zero target airtimes, which select maximum power."""
    span_db = gains_db[-1] - gains_db[0] + 2 * _GAIN_STEP_DB
    columns = min(int(np.ceil(span_db / _GAIN_STEP_DB)) + 1, _MAX_COLUMNS)
    layers = 1 if spec.age_exponent == 1 else _TABLE_LAYERS
    return PowerTable(
        airtime_s=np.zeros((layers, _TABLE_ROWS, columns), np.float32),
        gap_step_s=float(gap_span_s / (_TABLE_LAYERS - 1)),
        queue_step_s=min(1.25 * spec.queue_limit_s, 4 * spec.peak_age_limit_s) / (_TABLE_ROWS - 1),
        first_gain_db=float(gains_db[0] - _GAIN_STEP_DB),
        gain_step_db=float(span_db / (columns - 1)),
        link=spec.link,
        deadline_s=deadline_s,
        keeps_deadline=spec.rule != Rule.LONG_RUN,
    )


def _compute_gap_quantiles_s(cumulative_counts: Floats, levels: Floats) -> Floats:
    """Return inter-arrival time quantiles from the cumulative counts at `GAP_EDGES_S`."""
    target_counts = levels * cumulative_counts[-1]
    edge = np.searchsorted(cumulative_counts, target_counts) - 1
    bin_fraction = (target_counts - cumulative_counts[edge]) / (
        cumulative_counts[edge + 1] - cumulative_counts[edge]
    )
    return np.asarray(GAP_EDGES_S[edge] + bin_fraction * np.diff(GAP_EDGES_S)[edge])


def _project_onto_nodes(nodes: Floats, values: Floats, probabilities: Floats) -> Floats:
    """Return, for each row of `values`, a distribution over `nodes` with the same mean."""
    low: Ints
    low, high, weight = rules.locate_grid_cell(np.interp(values, nodes, np.arange(len(nodes))), len(nodes))
    start = np.arange(len(values))[:, None] * len(nodes)
    size = len(values) * len(nodes)
    mass = np.bincount((start + low).ravel(), ((1 - weight) * probabilities).ravel(), size)
    mass = mass + np.bincount((start + high).ravel(), (weight * probabilities).ravel(), size)
    return np.asarray(mass, float).reshape(len(values), len(nodes))
