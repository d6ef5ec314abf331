"""Per-class counters for metrics and for the virtual queues."""

from dataclasses import dataclass, field, fields

import numpy as np

from airtakt.core.arrays import Floats, State
from airtakt.core.sensors.age import AgeUpdates
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.sensors.rules import compute_age_cost

BUCKET_BOUNDS_S = np.array([0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 1, 3, 10, 60, 600, 3600])
DECAY_TIME_S = 300.0


def _make_empty_buckets() -> Floats:
    return np.zeros(len(BUCKET_BOUNDS_S) + 1)


def _count_buckets(values_s: Floats) -> Floats:
    cumulative_counts = [np.count_nonzero(values_s <= bound_s) for bound_s in BUCKET_BOUNDS_S]
    return np.array([*cumulative_counts, len(values_s)], float)


@dataclass
class SensorCounters:
    """Running totals of one sensor class.

    Each `stored_key` is part of the state format and must not change.
    """

    deliveries: float = field(default=0, metadata={"stored_key": "deliveries"})
    ignored: float = field(default=0, metadata={"stored_key": "ignored"})
    violations: float = field(default=0, metadata={"stored_key": "violations"})
    queue_delay_s: float = field(default=0, metadata={"stored_key": "queue_delay_s"})
    queue_delay_buckets: Floats = field(
        default_factory=_make_empty_buckets, metadata={"stored_key": "queue_delay_buckets"}
    )
    """Cumulative counts at each of `BUCKET_BOUNDS_S`, followed by the total count."""
    peak_count: float = field(default=0, metadata={"stored_key": "peaks"})
    peak_age_s: float = field(default=0, metadata={"stored_key": "peak_age_s"})
    peak_age_buckets: Floats = field(
        default_factory=_make_empty_buckets, metadata={"stored_key": "peak_age_buckets"}
    )
    age_cost: float = field(default=0, metadata={"stored_key": "age_cost"})
    recent_s: float = field(default=0, metadata={"stored_key": "recent_s"})
    """Observed time summed over sensors; decays by 1/e per `DECAY_TIME_S` of telemetry time."""
    recent_age_s2: float = field(default=0, metadata={"stored_key": "recent_age_s2"})
    """The integral of the age over `recent_s`."""
    recent_power_count: float = field(default=0, metadata={"stored_key": "recent_powers"})
    """Count of deliveries that reported power; decays like `recent_s`, as does their sum `recent_power_w`."""
    recent_power_w: float = field(default=0, metadata={"stored_key": "recent_power_w"})
    energy_j: float = field(default=0, metadata={"stored_key": "energy_j"})
    decisions: float = field(default=0, metadata={"stored_key": "decisions"})
    infeasible: float = field(default=0, metadata={"stored_key": "infeasible"})

    def export_state(self) -> State:
        """Return every counter under its stored key."""
        return {
            spec.metadata["stored_key"]: np.array(getattr(self, spec.name), float) for spec in fields(self)
        }

    def restore_state(self, state: State) -> None:
        """Restore the counters by stored key. A counter that `state` lacks keeps its value."""
        for spec in fields(self):
            if (key := spec.metadata["stored_key"]) in state:
                setattr(self, spec.name, state[key][()])

    def add_updates(self, spec: SensorClass, updates: AgeUpdates, sensor_count: int) -> None:
        """Accumulate `updates` for a class of `sensor_count` sensors."""
        self.deliveries += len(updates.sensor)
        self.violations += np.count_nonzero(updates.queue_delay_s > spec.queue_limit_s)
        self.queue_delay_s += updates.queue_delay_s.sum()
        self.queue_delay_buckets = self.queue_delay_buckets + _count_buckets(updates.queue_delay_s)

        has_peak = ~np.isnan(updates.peak_age_s)
        peak_s, interval_s = updates.peak_age_s[has_peak], updates.interval_s[has_peak]
        self.peak_count += len(peak_s)
        self.peak_age_s += peak_s.sum()
        self.peak_age_buckets = self.peak_age_buckets + _count_buckets(peak_s)
        self.age_cost += compute_age_cost(peak_s, spec.age_exponent).sum()
        decay = np.exp(-interval_s.sum() / (sensor_count * DECAY_TIME_S))
        self.recent_s = self.recent_s * decay + interval_s.sum()
        self.recent_age_s2 = self.recent_age_s2 * decay + (interval_s * (peak_s - interval_s / 2)).sum()

        has_power = ~np.isnan(updates.power_w)
        self.recent_power_count = self.recent_power_count * decay + np.count_nonzero(has_power)
        self.recent_power_w = self.recent_power_w * decay + updates.power_w.sum(where=has_power)
        self.energy_j += (updates.power_w * updates.airtime_s).sum(where=has_power)

    @property
    def mean_age_s(self) -> float | None:
        """The recent time average of the age in seconds, or None without data."""
        return self.recent_age_s2 / self.recent_s if self.recent_s else None

    @property
    def mean_peak_age_s(self) -> float | None:
        """The mean peak age in seconds, or None without data."""
        return self.peak_age_s / self.peak_count if self.peak_count else None

    @property
    def violation_rate(self) -> float | None:
        """The fraction of deliveries that exceeded `queue_limit_s`, or None without data."""
        return self.violations / self.deliveries if self.deliveries else None

    @property
    def mean_power_w(self) -> float | None:
        """The recent mean transmit power in watts, or None without data."""
        return self.recent_power_w / self.recent_power_count if self.recent_power_count else None
