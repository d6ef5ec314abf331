"""Fits a class's power table: minimum cost subject to the queuing delay and age constraints.

The paper trades a sample's age against its power with a manually tuned V. Here the weights are the Lagrange
multipliers at which the constraints are tight, and the drift term is the exact cost-to-go of the finish time.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Bools, Floats
from airtakt.core.sensors.chain import QueueChain, TableEvaluation
from airtakt.core.sensors.classes import Rule, SensorClass
from airtakt.core.sensors.histogram import TrafficHistograms
from airtakt.core.sensors.rules import PowerTable

LIMITS = ("queue_delay", "age")
"""The axis of every per-constraint array. Its order is part of the state format."""
VIOLATIONS, AGE = range(2)
TARGET_FRACTIONS = np.array([0.9, 0.9997])
"""The fraction of each limit to target. The remainder is a margin for sampling noise."""
FULL_POWER_QUEUE_LENGTH = 12.0

_MIN_TARGET_RATIOS = np.array([1.1, 1.001])
"""Minimum ratio of a target to its value at maximum power; closer targets cost about 1000 times more."""
_QUEUE_PENALTY_SCALE = 0.3
_LOG_MULTIPLIER_RANGE = (-40.0, 8.0)
_TOLERANCES = (0.02, 1e-4)


class TableFit(NamedTuple):
    """A power table with the solver state that produced it."""

    table: PowerTable
    out_of_reach: Bools
    """Per constraint, whether it is violated even at maximum power."""
    saturated: Bools
    """Per constraint, whether the table is at its tightest useful target."""
    log_multipliers: Floats


def make_initial_table(spec: SensorClass, deadline_s: float) -> PowerTable:
    """Return the conservative table that applies before the first fit.

    It targets an airtime of one fifth of the remaining slack, so the rate increases with the queuing delay.
    """
    allowed_s = min(spec.queue_limit_s, spec.peak_age_limit_s)
    target_airtime_s = 0.0 if spec.rule == Rule.MAX_POWER else allowed_s / 5
    airtime_s = np.array([[[target_airtime_s], [0.0]]], np.float32)
    return PowerTable(airtime_s, 1.0, float(allowed_s), 0.0, 1.0, spec.link, deadline_s, keeps_deadline=True)


@dataclass(frozen=True, kw_only=True)
class FitJob:
    """The inputs of one fit. It shares no mutable state, so `run` may be called on any thread."""

    spec: SensorClass
    traffic: TrafficHistograms
    virtual_queues: Floats
    """One unit of the violation queue scales its multiplier by about e.

    One unit of the age queue lowers the age target by 1 %.
    """
    previous: TableFit

    @np.errstate(over="ignore")
    def run(self) -> TableFit:
        """Fit and return the table, starting from `previous`."""
        spec = self.spec
        chain = QueueChain(spec, self.traffic, self.previous.table.deadline_s)
        full_power = chain.evaluate_table(chain.full_power_table)
        limits = np.array([spec.violation_probability, spec.age_cost_limit])
        out_of_reach = full_power.constraint_values > limits
        if (
            spec.rule in (Rule.PAPER, Rule.MAX_POWER)
            or self.virtual_queues[VIOLATIONS] >= FULL_POWER_QUEUE_LENGTH
        ):
            return TableFit(
                chain.full_power_table,
                out_of_reach,
                np.full(2, spec.rule != Rule.PAPER),
                self.previous.log_multipliers,
            )

        requested_targets = TARGET_FRACTIONS * limits * [1, 1 - self.virtual_queues[AGE] / 100]
        targets = np.maximum(requested_targets, _MIN_TARGET_RATIOS * full_power.constraint_values)
        search = _MultiplierSearch(
            chain, self.previous, multiplier_scales=full_power.cost / limits, targets=targets
        )
        search.solve_constraints()
        log_multipliers = search.log_multipliers.copy()
        # The chain assumes independent inter-arrival times. Model error accumulates in the virtual queue,
        # which increases the multiplier.
        penalty = (
            _QUEUE_PENALTY_SCALE
            * np.expm1(self.virtual_queues[VIOLATIONS])
            * search.evaluation.cost
            / full_power.cost
        )
        if penalty > 0:
            search.set_multiplier(VIOLATIONS, np.logaddexp(log_multipliers[VIOLATIONS], np.log(penalty)))
            search.solve_constraint(AGE)
        return TableFit(
            search.table,
            out_of_reach,
            np.array([False, targets[AGE] > requested_targets[AGE]]),
            log_multipliers,
        )


class _MultiplierSearch:
    """Coordinate ascent on the dual problem, with policy iteration inside."""

    def __init__(
        self, chain: QueueChain, initial_fit: TableFit, multiplier_scales: Floats, targets: Floats
    ) -> None:
        self._chain = chain
        self._multiplier_scales = multiplier_scales
        self._targets = targets
        self.log_multipliers = initial_fit.log_multipliers.copy()
        self.table = initial_fit.table
        self.evaluation = chain.evaluate_table(initial_fit.table)
        self._run_policy_iteration()

    def solve_constraints(self) -> None:
        """Alternate between the two constraints until both converge, for at most three passes."""
        for _ in range(3):
            has_changed = self.solve_constraint(VIOLATIONS)
            if not (self.solve_constraint(AGE) and (has_changed or not self._is_converged(VIOLATIONS))):
                return

    def solve_constraint(self, constraint: int) -> bool:
        """Find the smallest multiplier that meets the target of `constraint`. Return whether it changed."""
        if self._is_converged(constraint):
            return False
        # The latest (log multiplier, log excess) on each side of the root, keyed by `excess > 0`.
        bracket: dict[bool, tuple[float, float]] = {}
        step = 0.1
        for attempt in range(24):
            current, excess = self.log_multipliers[constraint], self._compute_log_excess(constraint)
            bracket[excess > 0] = current, excess
            if len(bracket) == 1:
                step *= 2.5
                self.set_multiplier(constraint, current + np.copysign(step, excess))
            else:
                (low, low_excess), (high, high_excess) = bracket[True], bracket[False]
                if high - low < 0.01:
                    break
                fraction = (
                    0.5 if attempt % 3 == 0 else np.clip(low_excess / (low_excess - high_excess), 0.1, 0.9)
                )
                self.set_multiplier(constraint, low + fraction * (high - low))
            if self._is_converged(constraint):
                return True
        if False in bracket:
            self.set_multiplier(constraint, bracket[False][0])
        return True

    def set_multiplier(self, constraint: int, log_multiplier: float) -> None:
        """Set the log multiplier of `constraint`, clipped to its range, and re-optimize the table."""
        self.log_multipliers[constraint] = np.clip(log_multiplier, *_LOG_MULTIPLIER_RANGE)
        self._run_policy_iteration()

    def _compute_log_excess(self, constraint: int) -> float:
        return float(
            np.log(max(self.evaluation.constraint_values[constraint] / self._targets[constraint], 1e-9))
        )

    def _is_converged(self, constraint: int) -> bool:
        excess = self._compute_log_excess(constraint)
        is_at_bound = self.log_multipliers[constraint] == _LOG_MULTIPLIER_RANGE[excess > 0]
        return bool(abs(excess) < _TOLERANCES[constraint] or is_at_bound)

    def _run_policy_iteration(self) -> None:
        multipliers = self._multiplier_scales * np.exp(self.log_multipliers)

        def compute_lagrangian(evaluation: TableEvaluation) -> float:
            return float(evaluation.cost + multipliers @ evaluation.constraint_values)

        for _ in range(12):
            previous_evaluation = self.evaluation
            self.table = self._chain.compute_improved_table(previous_evaluation, multipliers)
            self.evaluation = self._chain.evaluate_table(self.table)
            if (
                abs(compute_lagrangian(previous_evaluation) - compute_lagrangian(self.evaluation))
                < 0.003 * self.evaluation.cost
            ):
                return
