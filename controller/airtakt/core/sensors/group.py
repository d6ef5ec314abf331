"""Run-time state of one sensor class: statistics, virtual queues and the active power table."""

from copy import copy
from typing import Self

import numpy as np

from airtakt.core.arrays import Floats, State, extract_state, merge_states
from airtakt.core.sensors.age import AgeUpdates
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.sensors.counters import SensorCounters
from airtakt.core.sensors.fitting import (
    FULL_POWER_QUEUE_LENGTH,
    LIMITS,
    TARGET_FRACTIONS,
    VIOLATIONS,
    FitJob,
    TableFit,
    make_initial_table,
)
from airtakt.core.sensors.histogram import Histogram, TrafficHistograms
from airtakt.core.sensors.rules import PaperRule, PowerTable
from airtakt.core.sensors.tail import TailModel

FIRST_FIT_SAMPLES = 200
REFIT_SAMPLES = 100_000
_VIOLATIONS_PER_QUEUE_UNIT = 16
_AGE_CORRECTION_SAMPLES = 200_000
# A bounded negative queue length absorbs random bursts and conservative errors of the chain model.
_MIN_QUEUE_LENGTHS = np.array([-8.0, -5.0])
_MAX_QUEUE_LENGTHS = np.array([FULL_POWER_QUEUE_LENGTH + 1, 50.0])


class SensorGroup:
    """The learned state of the sensors that share `spec`."""

    def __init__(self, spec: SensorClass) -> None:
        self.spec = spec
        self.sensors = 0
        self.counters = SensorCounters()
        self.tail: TailModel | None = None
        self.version = 0
        self.virtual_queues = np.zeros(2)
        """One virtual queue per constraint, in the order of `CONSTRAINT_NAMES`."""
        self._saturated_queues = np.zeros(2)
        """Constraint excess accumulated while the table was saturated."""
        self._previous_totals: Floats = np.zeros((2, 2))
        """The result of `_get_totals` at the last update of the virtual queues."""
        self._traffic = TrafficHistograms()
        self._is_fit_outdated = False
        table = make_initial_table(spec, float(spec.queue_limit_s))
        self._fit = TableFit(table, np.zeros(2, bool), np.zeros(2, bool), log_multipliers=np.full(2, -6.0))

    def copy_with_spec(self, spec: SensorClass) -> Self:
        """Return the group for an edited `spec`, with the same histograms and counters and a fit due.

        Until that fit, the previous airtimes apply with the new link and deadline, unless the rule changed.
        """
        old, group = self.spec, type(self)(spec)
        group.sensors, group.version, group.counters = self.sensors, self.version, copy(self.counters)
        group._traffic, group._previous_totals = self._traffic, self._get_totals()
        group._is_fit_outdated = True
        if spec.rule == old.rule and self.version:
            table = self.table._replace(
                link=spec.link, deadline_s=group.table.deadline_s, keeps_deadline=True
            )
            group._fit = group._fit._replace(table=table, log_multipliers=self._fit.log_multipliers)
            is_same_constraint = [
                (spec.queue_limit_s, spec.violation_probability)
                == (old.queue_limit_s, old.violation_probability),
                (spec.age_exponent, spec.age_cost_limit) == (old.age_exponent, old.age_cost_limit),
            ]
            group.virtual_queues = self.virtual_queues * is_same_constraint * (spec.link == old.link)
        return group

    @property
    def table(self) -> PowerTable:
        """The active power table."""
        return self._fit.table

    @property
    def paper_rule(self) -> PaperRule:
        """The parameters of the paper's rule at the current deadline."""
        spec = self.spec
        return PaperRule(spec.link, self.table.deadline_s, float(spec.age_exponent), 1e3 * spec.v_per_mw)

    @property
    def out_of_reach(self) -> tuple[str, ...]:
        """The constraints that are violated even at maximum power, in the chain model or as measured."""
        # One deep fade in a small sample can bias the chain model, so require observed violations too.
        is_confirmed = (self.virtual_queues[VIOLATIONS] > 2, True)
        return tuple(
            constraint
            for index, constraint in enumerate(LIMITS)
            if (self._fit.out_of_reach[index] and is_confirmed[index]) or self._saturated_queues[index] > 1
        )

    @property
    def lacks_gains(self) -> bool:
        """Whether there are enough inter-arrival times for a fit but no reported gain."""
        return bool(self.counters.peak_count >= FIRST_FIT_SAMPLES and not self._traffic.gains_db.counts.any())

    def observe_updates(self, updates: AgeUpdates) -> None:
        """Add `updates` to the counters and the traffic histograms."""
        self.counters.add_updates(self.spec, updates, self.sensors)
        self._traffic = self._traffic.with_samples(updates.gap_s, updates.gain_lin)

    def set_tail(self, tail: TailModel | None) -> None:
        """Set the tail model and the deadline of eq. 8 that follows from it."""
        self.tail = tail
        deadline_s = float(self.spec.queue_limit_s + (tail.shortest_gap_s if tail else 0))
        self._fit = self._fit._replace(table=self.table._replace(deadline_s=deadline_s))

    def make_due_fit_job(self) -> FitJob | None:
        """Update the virtual queues and return a fit job if a fit is due; otherwise return None.

        A fit is due when the sample count doubles, at least every `REFIT_SAMPLES`, and immediately after a
        burst of violations or an edit of the class.
        """
        (violations, _), (deliveries, _) = self._get_totals() - self._previous_totals
        refit_interval = min(max(self._previous_totals[1, 0], FIRST_FIT_SAMPLES), REFIT_SAMPLES)
        has_violation_burst = (
            violations - self.spec.violation_probability * deliveries >= _VIOLATIONS_PER_QUEUE_UNIT / 2
        )
        if self._traffic.sample_count < FIRST_FIT_SAMPLES or not (
            deliveries >= refit_interval or has_violation_burst or self._is_fit_outdated
        ):
            return None
        self._is_fit_outdated = False
        self._update_virtual_queues()
        return FitJob(
            spec=self.spec, traffic=self._traffic, virtual_queues=self.virtual_queues, previous=self._fit
        )

    def install(self, fit: TableFit) -> None:
        """Activate `fit` with the current deadline and increment `version`."""
        self._fit = fit._replace(table=fit.table._replace(deadline_s=self.table.deadline_s))
        self.version += 1

    def _get_totals(self) -> Floats:
        """Return the accumulated usage (row 0) and sample count (row 1) of each constraint."""
        counters = self.counters
        return np.array(
            [[counters.violations, counters.age_cost], [counters.deliveries, counters.peak_count]], float
        )

    def _update_virtual_queues(self) -> None:
        """Add the usage in excess of the targets since the last fit to the virtual queues."""
        usage, sample_counts = self._get_totals() - self._previous_totals
        self._previous_totals = self._get_totals()
        limits = np.array([self.spec.violation_probability, self.spec.age_cost_limit])
        # The second term prevents overshoot in large fleets, which send many samples between two fits.
        units = np.maximum(
            [_VIOLATIONS_PER_QUEUE_UNIT, _AGE_CORRECTION_SAMPLES * limits[1] / 100],
            sample_counts * limits * [1, 0.02],
        )
        self.virtual_queues = np.clip(
            self.virtual_queues + (usage - TARGET_FRACTIONS * limits * sample_counts) / units,
            _MIN_QUEUE_LENGTHS,
            _MAX_QUEUE_LENGTHS,
        )
        saturated_queues = self._saturated_queues + (usage - limits * sample_counts) / units
        self._saturated_queues = self._fit.saturated * np.clip(saturated_queues, 0, 2)

    def export_state(self) -> State:
        """Return the counters, virtual queues, histograms and fitted table under their stored keys."""
        table, gaps, gains = self.table, self._traffic.gaps_s, self._traffic.gains_db
        # The keys, and the order of the values within each array, are part of the state format.
        return merge_states(ledger=self.counters.export_state()) | {
            "version": np.array(self.version),
            "fit_outdated": np.array(self._is_fit_outdated),
            "queues": np.vstack([self.virtual_queues, self._saturated_queues, self._previous_totals]),
            "gaps": np.array([gaps.counts, gaps.sums]),
            "gains": np.array([gains.counts, gains.sums]),
            "airtime_s": table.airtime_s,
            "grid": np.array([table.gap_step_s, table.queue_step_s, table.first_gain_db, table.gain_step_db]),
            "keeps_deadline": np.array(table.keeps_deadline),
            "out_of_reach": self._fit.out_of_reach,
            "exhausted": self._fit.saturated,
            "log_prices": self._fit.log_multipliers,
        }

    def restore_state(self, state: State) -> None:
        """Restore the result of `export_state`. A key that `state` lacks keeps its current value."""
        state = self.export_state() | state
        self.counters.restore_state(extract_state(state, "ledger"))
        self.version, self._is_fit_outdated = int(state["version"]), bool(state["fit_outdated"])
        self.virtual_queues, self._saturated_queues = state["queues"][:2]
        self._previous_totals = state["queues"][2:]
        gaps, gains = (Histogram(counts=state[key][0], sums=state[key][1]) for key in ("gaps", "gains"))
        self._traffic = TrafficHistograms(gaps_s=gaps, gains_db=gains)
        gap_step_s, queue_step_s, first_gain_db, gain_step_db = state["grid"].tolist()
        table = self.table._replace(
            airtime_s=state["airtime_s"],
            gap_step_s=gap_step_s,
            queue_step_s=queue_step_s,
            first_gain_db=first_gain_db,
            gain_step_db=gain_step_db,
            keeps_deadline=bool(state["keeps_deadline"]),
        )
        self._fit = TableFit(
            table=table,
            out_of_reach=state["out_of_reach"],
            saturated=state["exhausted"],
            log_multipliers=state["log_prices"],
        )
