"""The sensors of one site: their classes, their age of information and their power."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from airtakt.core.arrays import (
    Bools,
    Floats,
    Ints,
    Records,
    State,
    extract_state,
    map_previous_indices,
    merge_states,
    reindex_records,
)
from airtakt.core.errors import InputError, LimitError
from airtakt.core.records import make_default_record, restore_records
from airtakt.core.sensors.age import advance_backlog, compute_age_updates
from airtakt.core.sensors.allocation import Allocation, Samples, TableOffer, apply_rule, validate_indices
from airtakt.core.sensors.classes import DEFAULT_CLASS, Rule, SensorClass
from airtakt.core.sensors.group import SensorGroup
from airtakt.core.sensors.names import NameIndex
from airtakt.core.sensors.rules import compute_age_cost
from airtakt.core.sensors.stored_classes import parse_sensor_class, serialize_sensor_class
from airtakt.core.sensors.tail import TailModel, TailSummaries, aggregate_tail_model
from airtakt.core.telemetry import Deliveries

MAX_CLASSES = 64
DEAD_AFTER_PEAK_AGES = 20

# The field names of these two records are stored keys and must not change.
_DEFAULT_SENSOR = make_default_record(
    {"sampled_s": np.nan, "delivered_s": np.nan, "backlog": 0.0, "source": np.int32(-1)}
)
_DEFAULT_SUMMARY = make_default_record(
    {
        "samples": np.int64(0),
        "threshold": 0.0,
        "exceedances": np.int64(0),
        "excess_sum": 0.0,
        "excess_square_sum": 0.0,
        "hurst": 0.0,
        "scale": 0.0,
        "shape": 0.0,
    }
)


class DeadSensors(NamedTuple):
    total_count: int
    silent_s_by_name: dict[str, float]
    """Longest silence first. Infinite for a sensor that has never delivered."""


class Fleet:
    """Power allocation for all sensors of a site.

    It learns only from deliveries; an allocation does not affect later allocations, so retries are safe.
    """

    def __init__(self) -> None:
        self.groups = {DEFAULT_CLASS: SensorGroup(SensorClass())}
        self.unknown_row_count = 0
        """Rows of allocation requests whose sensor is not in the inventory."""
        self._index = NameIndex(())
        self._class_names: list[str] = []
        self._group_indices: Ints = np.zeros(0, np.int8)
        self._sensors: Records = np.full(0, _DEFAULT_SENSOR)
        self._summaries: Records = np.full(0, _DEFAULT_SUMMARY)
        self._last_lookup: tuple[tuple[str, ...], Ints] = ((), np.zeros(0, np.intp))

    @property
    def classes(self) -> dict[str, SensorClass]:
        """The configuration of each class, by name."""
        return {name: group.spec for name, group in self.groups.items()}

    def set_classes(self, classes: Iterable[SensorClass]) -> None:
        """Replace all classes; an edited class keeps its histograms and counters.

        Raises `InputError` for duplicate names or removal of a nonempty class, and `LimitError` above
        `MAX_CLASSES`.
        """
        requested = list(classes)
        specs = {DEFAULT_CLASS: SensorClass()} | {spec.name: spec for spec in requested}
        if len({spec.name for spec in requested}) < len(requested):
            raise InputError("two sensor classes have the same name; use unique class names")
        if len(specs) > MAX_CLASSES:
            raise LimitError(
                f"sensor class count {len(specs)} exceeds the limit of {MAX_CLASSES}; remove classes"
            )
        for name, group in self.groups.items():
            if group.sensors and name not in specs:
                raise InputError(f"sensor class {name!r} still has sensors; move or remove them first")
        current_specs = self.classes
        for group_index, name in enumerate(current_specs):
            if specs.get(name) != current_specs[name]:
                self._sensors["backlog"][self._group_indices == group_index] = 0
        groups = {name: self.groups.get(name) or SensorGroup(spec) for name, spec in specs.items()}
        self.groups = {
            name: group if group.spec == specs[name] else group.copy_with_spec(specs[name])
            for name, group in groups.items()
        }
        self._update_group_membership()

    def set_sensors(self, members: Mapping[str, str]) -> None:
        """Replace the mapping from sensor name to class name; an empty class name selects the default class.

        Raises `InputError` for an unknown class.
        """
        class_names = [class_name or DEFAULT_CLASS for class_name in members.values()]
        for name, class_name in zip(members, class_names, strict=True):
            if class_name not in self.groups:
                raise InputError(
                    f"sensor {name!r} has the unknown class {class_name[:40]!r}; "
                    f"define it, or use one of {', '.join(self.groups)}"
                )
        previous_indices = self._index.find(tuple(members))
        self._sensors = reindex_records(self._sensors, previous_indices, _DEFAULT_SENSOR)
        self._summaries = reindex_records(self._summaries, previous_indices, _DEFAULT_SUMMARY)
        self._last_lookup = ((), np.zeros(0, np.intp))
        self._index = NameIndex(tuple(members))
        self._class_names = class_names
        self._update_group_membership()

    def deliver(self, names: tuple[str, ...], deliveries: Deliveries, source_number: int = -1) -> None:
        """Record delivery reports, whose `device` column indexes `names`.

        Rows of unknown sensors are ignored. Raises `InputError` if no sensor is known.
        """
        sensor = self._resolve_sensor_numbers(names, deliveries.device)
        if not (is_known := sensor >= 0).all():
            sensor, deliveries = sensor[is_known], deliveries.take(is_known)
        self._sensors["source"][sensor] = source_number
        updates = compute_age_updates(
            sensor, deliveries, self._sensors["sampled_s"], self._sensors["delivered_s"]
        )
        for group, reported_rows in self._split_by_group(sensor):
            group.counters.ignored += len(sensor[reported_rows])
        for group, rows in self._split_by_group(updates.sensor):
            group_updates = updates.take(rows)
            group.counters.ignored -= len(group_updates.sensor)
            group.observe_updates(group_updates)
            if group.spec.rule == Rule.PAPER:
                excess = (
                    compute_age_cost(group_updates.peak_age_s, group.spec.age_exponent)
                    - group.spec.age_cost_limit
                )
                advance_backlog(self._sensors["backlog"], group_updates.sensor, np.nan_to_num(excess))

    def allocate(self, sensors: Sequence[str], samples: Samples) -> Allocation:
        """Return the power in watts for each sample; `sensors` names the sensor of each row.

        A row of an unknown sensor is infeasible, and gets the lowest `max_power_w` of the classes in use.
        Raises `InputError` if no sensor is known, and for a length mismatch.
        """
        return self.allocate_resolved(self.get_sensor_numbers(sensors, len(samples)), samples)

    def allocate_indexed(self, names: tuple[str, ...], device: ArrayLike, samples: Samples) -> Allocation:
        """Like `allocate`, with `device` indexing `names`. Faster when the same `names` tuple is reused."""
        return self.allocate_resolved(
            self._resolve_sensor_numbers(names, validate_indices(device, names, samples)), samples
        )

    @property
    def numbering(self) -> int:
        """A digest of the sensor order. Sensor numbers remain valid while it is unchanged."""
        return self._index.digest

    def get_sensor_numbers(self, names: Sequence[str], rows: int) -> Ints:
        """Return the sensor number of each name, or -1 if it is unknown.

        Raises `InputError` if no name is known or if there is not one name per row.
        """
        if len(names) != rows:
            raise InputError(f"there are {len(names)} sensor names but {rows} rows; pass one name per row")
        sensor = self._index.find(names)
        if len(sensor) and sensor.max() < 0:
            raise _make_unknown_sensor_error(names[0])
        return sensor

    def allocate_resolved(self, sensor: Ints, samples: Samples) -> Allocation:
        """Like `allocate`, with the result of `get_sensor_numbers` for the current inventory."""
        if (is_known := sensor >= 0).all():
            return self._allocate_power(sensor, samples)
        self.unknown_row_count += int((~is_known).sum())
        power_limit_w = min(group.spec.max_power_w for group in self.groups.values() if group.sensors)
        allocation = Allocation(np.full(len(sensor), float(power_limit_w)), np.zeros(len(sensor), bool))
        allocation.power_w[is_known], allocation.feasible[is_known] = self._allocate_power(
            sensor[is_known], samples.take(is_known)
        )
        return allocation

    def allocate_by_number(self, sensor: Ints, numbering: int, samples: Samples) -> Allocation:
        """Like `allocate`, with numbers cached from `get_sensor_numbers` under `numbering`.

        Raises `InputError` if `numbering` is stale or a number is out of range.
        """
        if numbering != self.numbering:
            raise InputError(
                f"numbering={numbering} is stale because the sensor inventory changed; ask by name again"
            )
        return self._allocate_power(validate_indices(sensor, self._index.names, samples), samples)

    def power_table(self, sensor_class: str = DEFAULT_CLASS) -> TableOffer:
        """Return the active table of `sensor_class`.

        Raises `InputError` if the class is unknown or uses `Rule.PAPER`.
        """
        if sensor_class not in self.groups:
            raise InputError(
                f"there is no sensor class {sensor_class[:40]!r}; use one of {', '.join(self.groups)}"
            )
        group = self.groups[sensor_class]
        if group.spec.rule == Rule.PAPER:
            raise InputError(
                f"sensor class {sensor_class!r} uses rule='paper', which has no table; "
                "call AllocatePower for each sample, or use another rule"
            )
        return TableOffer(group.table, group.version, group.out_of_reach)

    def exchange_tails(self, sensors: Sequence[str], summaries: TailSummaries) -> dict[str, TailModel]:
        """Replace the tail summaries of `sensors` and return the model of each class that has one.

        Rows of unknown sensors are ignored. Raises `InputError` if none is known, and for a length mismatch.
        """
        sensor = self.get_sensor_numbers(sensors, len(summaries))
        sensor, summaries = sensor[sensor >= 0], summaries.take(sensor >= 0)
        for name in summaries.get_columns():
            self._summaries[name][sensor] = getattr(summaries, name)
        for group, _ in self._split_by_group(sensor):
            self._update_tail_model(group)
        return {name: group.tail for name, group in self.groups.items() if group.tail}

    def fit_due_tables(self) -> None:
        """Fit all due tables synchronously. The daemon runs the fit jobs on a worker thread instead."""
        for group in self.groups.values():
            if job := group.make_due_fit_job():
                group.install(job.run())

    def compute_max_age_s(self, group: SensorGroup) -> float | None:
        """Return the maximum age in seconds in `group` at its latest delivery, or None without deliveries."""
        has_delivered = self._get_member_mask(group) & ~np.isnan(self._sensors["sampled_s"])
        if not has_delivered.any():
            return None
        return float(
            self._sensors["delivered_s"][has_delivered].max()
            - self._sensors["sampled_s"][has_delivered].min()
        )

    def find_dead_sensors(
        self, now_s_by_source: Floats, excluded: Collection[str], max_count: int
    ) -> DeadSensors:
        """Return the sensors that were silent for `DEAD_AFTER_PEAK_AGES` times their class's peak age.

        That is its limit or its mean, whichever is longer. `now_s_by_source` has the time of each source
        number, followed by NaN. At most `max_count` sensors are named, and those in `excluded` do not count.
        """
        delivered_s, is_dead = self._sensors["delivered_s"], np.zeros(len(self._sensors), bool)
        silent_s = now_s_by_source.take(self._sensors["source"], mode="wrap") - delivered_s
        for group in self.groups.values():
            if (mean_s := group.counters.mean_peak_age_s) is not None:
                is_member = self._get_member_mask(group)
                is_dead |= is_member & (
                    silent_s > DEAD_AFTER_PEAK_AGES * max(mean_s, group.spec.peak_age_limit_s)
                )
                if group.counters.deliveries > DEAD_AFTER_PEAK_AGES * group.sensors:
                    is_dead |= is_member & np.isnan(delivered_s)
        excluded_rows = self._index.find(tuple(excluded))
        is_dead[excluded_rows[excluded_rows >= 0]] = False
        silent_s[np.isnan(delivered_s)] = np.inf
        rows = is_dead.nonzero()[0]
        named_rows = rows[np.argsort(-silent_s[rows], kind="stable")[:max_count]]
        return DeadSensors(len(rows), {self._index.names[row]: float(silent_s[row]) for row in named_rows})

    def export_state(self) -> State:
        """Return the per-sensor records and the state of each class under their stored keys."""
        return {
            "names": np.array(self._index.names, str),
            "specs": np.array([serialize_sensor_class(group.spec) for group in self.groups.values()], str),
            "sensors": self._sensors.copy(),
            "summaries": self._summaries.copy(),
        } | merge_states(
            **{
                f"class{group_index}": group.export_state()
                for group_index, group in enumerate(self.groups.values())
            }
        )

    def restore(self, state: State) -> None:
        """Restore the state of the current sensors by name, and of each class whose configuration is
        unchanged.
        """
        sensors = restore_records(state["sensors"], _DEFAULT_SENSOR)
        summaries = restore_records(state["summaries"], _DEFAULT_SUMMARY)
        previous_indices = map_previous_indices(state["names"].tolist(), self._index.names)
        self._sensors = reindex_records(sensors, previous_indices, _DEFAULT_SENSOR)
        self._summaries = reindex_records(summaries, previous_indices, _DEFAULT_SUMMARY)
        stored_specs = [parse_sensor_class(text) for text in state["specs"].tolist()]
        for group in self.groups.values():
            if group.spec in stored_specs:
                group.restore_state(extract_state(state, f"class{stored_specs.index(group.spec)}"))
            else:
                self._sensors["backlog"][self._get_member_mask(group)] = 0
            self._update_tail_model(group)

    def _resolve_sensor_numbers(self, names: tuple[str, ...], device: Ints) -> Ints:
        names = tuple(names)  # A mutable list could change without invalidating the cache.
        if names is not self._last_lookup[0]:  # Callers pass the same tuple with each batch.
            self._last_lookup = names, self._index.find(names)
        sensor = self._last_lookup[1][device]
        if len(sensor) and sensor.max() < 0:
            raise _make_unknown_sensor_error(names[device[0]])
        return sensor

    def _allocate_power(self, sensor: Ints, samples: Samples) -> Allocation:
        allocation = Allocation(np.empty(len(sensor)), np.empty(len(sensor), bool))
        for group, rows in self._split_by_group(sensor):
            if group.spec.rule == Rule.PAPER:
                group_allocation = apply_rule(
                    group.paper_rule, samples.take(rows), self._sensors["backlog"][sensor[rows]]
                )
            else:
                group_allocation = apply_rule(group.table, samples.take(rows))
            feasible = group_allocation.feasible & (not group.out_of_reach)
            allocation.power_w[rows], allocation.feasible[rows] = group_allocation.power_w, feasible
            group.counters.decisions += len(feasible)
            group.counters.infeasible += len(feasible) - np.count_nonzero(feasible)
        return allocation

    def _update_group_membership(self) -> None:
        group_indices = {name: group_index for group_index, name in enumerate(self.groups)}
        self._group_indices = np.array(
            [group_indices[class_name] for class_name in self._class_names], np.int8
        )
        for group in self.groups.values():
            group.sensors = int(self._get_member_mask(group).sum())
            self._update_tail_model(group)

    def _update_tail_model(self, group: SensorGroup) -> None:
        rows = np.flatnonzero(self._get_member_mask(group) & (self._summaries["samples"] > 0))
        summaries = TailSummaries(
            **{name: self._summaries[name][rows] for name in TailSummaries.get_columns()}
        )
        group.set_tail(
            aggregate_tail_model(summaries, group.spec.estimator, group.spec.violation_probability)
        )

    def _get_member_mask(self, group: SensorGroup) -> Bools:
        return np.equal(self._group_indices, list(self.groups).index(group.spec.name))

    def _split_by_group(self, sensor: Ints) -> Iterator[tuple[SensorGroup, Bools | slice]]:
        """Yield each group that occurs in `sensor`, with the selector of its rows."""
        groups = list(self.groups.values())
        if len(sensor) and len(populated := [group for group in groups if group.sensors]) == 1:
            yield populated[0], slice(None)
            return
        group_indices = self._group_indices[sensor]
        present = np.bincount(group_indices).nonzero()[0]
        for group_index in present:
            yield groups[group_index], group_indices == group_index if len(present) > 1 else slice(None)


def _make_unknown_sensor_error(name: str) -> InputError:
    return InputError(f"there is no sensor {name[:40]!r}; add it to the inventory with role=sensor")
