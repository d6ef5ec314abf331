"""Sensor metrics, by site and class. Unmeasured values have no series."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numpy.typing import NDArray
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from airtakt.core.sensors.counters import BUCKET_BOUNDS_S
from airtakt.core.sensors.fitting import LIMITS
from airtakt.core.sensors.fleet import Fleet
from airtakt.core.sensors.group import SensorGroup

_PREFIX = "airtakt_sensor_"
_LABELS = ("site", "class")
_BOUNDS = [*map(str, BUCKET_BOUNDS_S.tolist()), "+Inf"]

_HISTOGRAMS: dict[str, tuple[str, Callable[[SensorGroup], tuple[NDArray[Any], float]]]] = {
    "peak_age": (
        "Age of information just before each delivery.",
        lambda group: (group.counters.peak_age_buckets, group.counters.peak_age_s),
    ),
    "queue_delay": (
        "Queueing delay of each sample.",
        lambda group: (group.counters.queue_delay_buckets, group.counters.queue_delay_s),
    ),
}
_COUNTERS: dict[str, tuple[str, Callable[[SensorGroup], float | None]]] = {
    "deliveries": ("Samples reported as delivered.", lambda group: group.counters.deliveries),
    "ignored_deliveries": (
        "Delivery reports ignored as duplicate, out of order or earlier than their sampling time.",
        lambda group: group.counters.ignored,
    ),
    "violations": (
        "Samples whose queueing delay exceeded the limit.",
        lambda group: group.counters.violations,
    ),
    "energy_joules": (
        "Transmit energy of the deliveries that reported their power.",
        lambda group: group.counters.energy_j or None,
    ),
    "decisions": ("Powers allocated on request.", lambda group: group.counters.decisions),
    "infeasible_decisions": (
        "Allocations for which no power satisfies the delay constraint.",
        lambda group: group.counters.infeasible,
    ),
    "table_fits": ("Fits of the class's power table.", lambda group: group.version),
}
_GAUGES: dict[str, tuple[str, Callable[[SensorGroup], float | None]]] = {
    "class_size": ("Sensors in the class.", lambda group: group.sensors),
    "mean_age_seconds": (
        "Time average of the age of information, over about five minutes of the data's time.",
        lambda group: group.counters.mean_age_s,
    ),
    "mean_power_watts": (
        "Mean transmit power of a sample, over about five minutes of the data's time.",
        lambda group: group.counters.mean_power_w,
    ),
    "violation_limit_ratio": (
        "The tolerated violation probability.",
        lambda group: group.spec.violation_probability,
    ),
    "peak_age_limit_seconds": (
        "The constant peak age whose cost is the class's limit.",
        lambda group: group.spec.peak_age_limit_s,
    ),
}


def collect_sensor_metrics(fleets: Mapping[str, Fleet]) -> Iterator[Metric]:
    """Yield the metrics of each sensor class that has sensors. `fleets` is keyed by site name."""
    groups = {
        (site, name): group
        for site, fleet in fleets.items()
        for name, group in fleet.groups.items()
        if group.sensors
    }
    for name, (help_text, get_histogram) in _HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"{_PREFIX}{name}_seconds", help_text, labels=_LABELS)
        for labels, group in groups.items():
            counts, sum_s = get_histogram(group)
            histogram.add_metric(labels, list(zip(_BOUNDS, counts.tolist(), strict=True)), float(sum_s))
        yield histogram

    for family_type, getters in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
        for name, (help_text, get_value) in getters.items():
            family = family_type(_PREFIX + name, help_text, labels=_LABELS)
            for labels, group in groups.items():
                if (value := get_value(group)) is not None:
                    family.add_metric(labels, float(value))
            yield family

    oldest = GaugeMetricFamily(
        f"{_PREFIX}oldest_age_seconds",
        "Age of the stalest sensor's information at the class's latest delivery.",
        labels=_LABELS,
    )
    out_of_reach = GaugeMetricFamily(
        f"{_PREFIX}limit_out_of_reach",
        "1 if this limit is infeasible even at maximum power.",
        labels=(*_LABELS, "limit"),
    )
    for (site, name), group in groups.items():
        if (age_s := fleets[site].compute_max_age_s(group)) is not None:
            oldest.add_metric((site, name), age_s)
        for limit in LIMITS if group.version else ():
            out_of_reach.add_metric((site, name, limit), limit in group.out_of_reach)
    yield oldest
    yield out_of_reach
