"""Per-site metrics. Unmeasured values have no series."""

from collections.abc import Callable, Iterable, Iterator
from math import nan
from statistics import median

import numpy as np
from prometheus_client.core import HistogramMetricFamily

from airtakt.core.features.set_state import compute_input_coverage
from airtakt.core.labels import is_stable_label
from airtakt.core.rounds import Protection
from airtakt.core.state.availability import DIRECTIONS
from airtakt.core.state.network import CELL_MEASURES
from airtakt.core.state.sources import SourceState
from airtakt.daemon import views
from airtakt.daemon.dead_sensors import find_dead_sensors
from airtakt.daemon.hosted_site import HostedSite
from airtakt.daemon.job_views import get_longest_queues, list_harmful_learners, list_jobs
from airtakt.daemon.metrics.controls import collect_control_metrics
from airtakt.daemon.metrics.exposition import (
    MetricFamily,
    convert_metric,
    format_label_rows,
    format_labels,
    make_family,
)
from airtakt.daemon.metrics.identity import collect_identity_metrics
from airtakt.daemon.metrics.round_counters import RECENT_ROUNDS
from airtakt.daemon.metrics.sensors import collect_sensor_metrics
from airtakt.daemon.policies import get_policy_version

_FLOW_COUNTERS = {
    "observed_s": ("observed_seconds", "Time that packet records cover, on their own clock."),
    "downtime_s": ("downtime_seconds", "The part of that time spent in outages beyond the survival time."),
    "packets": ("packets", "Packets sent, gaps in the sequence included."),
    "missed": ("missed_packets", "Packets lost, or later than the delay bound."),
}
_SOURCE_COUNTERS: dict[str, tuple[str, Callable[[SourceState], float]]] = {
    "batches": ("Batches ingested.", lambda source: source.batches),
    "rows": ("Rows of all tables in those batches.", lambda source: source.rows),
    "duplicate_batches": ("Duplicate batches, which are ignored.", lambda source: source.duplicate_batches),
    "late_packets": (
        "Packets dropped as duplicate or behind the watermark.",
        lambda source: source.late_packets,
    ),
    "unassigned_rows": (
        "Packets, transfers and deliveries of names without the matching role.",
        lambda source: source.unassigned_rows,
    ),
}
_RADIO_MEASURES = {
    "sinr_db": "SINR of data transmissions",
    "reference_sinr_db": "SS-SINR",
    "rsrp_dbm": "Received reference signal power",
    "cqi": "Channel quality indicator",
    "mcs": "Modulation and coding scheme",
    "rank": "MIMO layers",
    "buffer_bytes": "Buffered data",
    "throughput_bps": "Throughput in bits per second",
    "prbs": "Mean PRBs granted per slot",
    "blocks": "HARQ attempts",
    "block_errors": "Failed HARQ attempts",
}


class SiteMetrics:
    def __init__(self, hosted: HostedSite, max_devices: int, *, subscriber_labels: bool = False) -> None:
        self._subscriber_labels = subscriber_labels
        self._hosted, self._site, self._max_devices = hosted, hosted.site, max_devices
        self._dead_sources = hosted.source_monitor.list_dead_sources()
        self._site_label = format_labels({"site": hosted.name})

    def __iter__(self) -> Iterator[MetricFamily]:
        yield from self.iter_persistent_families()
        yield from collect_control_metrics(self._hosted, self._site_label, self._max_devices)
        for collect in (
            self._collect_rounds,
            self._collect_plans,
            self._collect_jobs,
            self._collect_radio,
            self._collect_cells,
            self._collect_sensor_faults,
            self._collect_configuration,
        ):
            yield from collect()
        yield from collect_identity_metrics(self._hosted, self._max_devices)

    def iter_persistent_families(self) -> Iterator[MetricFamily]:
        """Yield the families that include counters restored after a restart."""
        for collect in (self._collect_urllc, self._collect_learners, self._collect_sources):
            yield from collect()
        if self._site.inventory.sensors:
            yield from map(convert_metric, collect_sensor_metrics({self._hosted.name: self._site.sensors}))

    def _collect_sensor_faults(self) -> Iterator[MetricFamily]:
        if not self._site.inventory.sensors:
            return
        count, names = find_dead_sensors(self._hosted, self._max_devices)
        yield self._make_scalar_family("dead_sensors", "Sensors that have stopped delivering.", count)
        yield make_family(
            "sensor_dead", "1 for a dead sensor.", self._format_rows(device=names), [1] * len(names)
        )
        yield self._make_scalar_family(
            "unknown_sensor_rows_total",
            "Power requests for sensors outside the inventory.",
            self._site.sensors.unknown_row_count,
        )

    def _format_rows(self, **columns: Iterable[object]) -> list[str]:
        return format_label_rows(self._site_label, columns)

    def _make_scalar_family(self, name: str, help_text: str, value: float) -> MetricFamily:
        return make_family(name, help_text, [f"{{{self._site_label}}}"], value)

    def _make_labeled_family(
        self, label: str, name: str, help_text: str, values: dict[str, float]
    ) -> MetricFamily:
        return make_family(name, help_text, self._format_rows(**{label: values}), list(values.values()))

    def _collect_urllc(self) -> Iterator[MetricFamily]:
        meter, budgets = self._site.availability, self._site.budgets
        availability, unreachable = meter.compute_windowed(), budgets.unreachable
        flows = views.select_worst_flows(self._site, availability, self._max_devices)
        availability[self._hosted.source_monitor.find_stale_flows()] = nan
        rows = self._format_rows(
            device=[self._site.inventory.urllc[device] for device in (flows // DIRECTIONS).tolist()],
            direction=[views.DIRECTION_NAMES[direction] for direction in (flows % DIRECTIONS).tolist()],
        )
        for name, help_text, values in (
            ("availability_ratio", "Availability over the window of the data's own time.", availability),
            ("required_availability_ratio", "The device's required availability.", meter.required),
            ("sensitivity_ratio", "The tolerated probability of falling below it.", meter.sensitivity),
            (
                "budget_seconds",
                "Remaining downtime budget; negative if exceeded.",
                budgets.compute_reported_s(),
            ),
            ("unreachable", "1 if the requirement is violated even without learning traffic.", unreachable),
        ):
            yield make_family(f"urllc_{name}", help_text, rows, values[flows])
        for field, (name, help_text) in _FLOW_COUNTERS.items():
            yield make_family(f"urllc_{name}_total", help_text, rows, meter.flows[field][flows])
        for name, help_text, value in (
            ("window_seconds", "The span of observed time that availability covers.", meter.window_s),
            (
                "worst_availability_ratio",
                "The minimum over all flows.",
                np.fmin.reduce(availability, initial=nan),
            ),
            ("observed_flows", "Flows with current packet records.", (~np.isnan(availability)).sum()),
            ("violating_flows", "Flows below their requirement.", (availability < meter.required).sum()),
            (
                "unreachable_flows",
                "Flows below their requirement without learning traffic.",
                unreachable.sum(),
            ),
        ):
            yield self._make_scalar_family(f"urllc_{name}", help_text, value)

    def _collect_learners(self) -> Iterator[MetricFamily]:
        rows = self._format_rows(device=self._site.inventory.learners[: self._max_devices])
        history, queues = self._site.history.learners, get_longest_queues(self._site)
        for name, help_text, values in (
            (
                "selected_rounds_total",
                "Rounds in which the learner was selected.",
                history["rounds_selected"],
            ),
            ("counted_rounds_total", "Rounds in which its update was counted.", history["rounds_counted"]),
            ("owed_rounds", "Its virtual queue for the participation floor; it is due at 1 or more.", queues),
        ):
            yield make_family(f"learner_{name}", help_text, rows, values[: len(rows)])
        yield self._make_scalar_family(
            "floor_most_owed_rounds", "The longest virtual queue.", np.fmax.reduce(queues, initial=nan)
        )

    def _collect_jobs(self) -> Iterator[MetricFamily]:
        jobs, harmful = list_jobs(self._site), list_harmful_learners(self._site, self._max_devices)
        rows = self._format_rows(run=[job.run for job in jobs])
        for name, help_text, values in (
            ("duration", "Total delay of the job's rounds, with pauses.", [job.duration_s for job in jobs]),
            ("guard_pause", "The part of it that the guard imposed.", [job.guard_pause_s for job in jobs]),
            ("downtime", "Downtime of all flows charged to its rounds.", [job.downtime_s for job in jobs]),
        ):
            yield make_family(f"job_{name}_seconds", help_text, rows, values)
        labels = {key: [getattr(row, key) for row in harmful] for key in ("learner", "device", "direction")}
        yield make_family(
            "urllc_learner_downtime_seconds",
            "Downtime that an excluded learner adds to the flow in a round.",
            self._format_rows(**labels),
            [row.downtime_s for row in harmful],
        )

    def _collect_rounds(self) -> Iterator[MetricFamily]:
        counters, recent_s = self._hosted.round_counters, self._hosted.round_counters.recent_delays_s
        histogram = HistogramMetricFamily(
            "airtakt_training_delay_seconds",
            "AI training delay: from a round's request to the new global model, with any pause.",
            labels=["site"],
        )
        buckets = [(str(float(bound_s)), count) for bound_s, count in counters.delay_bucket_counts.items()]
        buckets.append(("+Inf", counters.completed + counters.timed_out))
        histogram.add_metric([self._hosted.name], buckets, counters.delay_sum_s)
        yield convert_metric(histogram)
        if recent_s:
            yield self._make_scalar_family(
                "training_last_delay_seconds", "The last round's delay.", recent_s[-1]
            )
            yield self._make_scalar_family(
                "training_median_delay_seconds",
                f"Median of the last {RECENT_ROUNDS} rounds.",
                median(recent_s),
            )
        yield self._make_scalar_family(
            "training_last_reward", "The last round's reward.", counters.last_reward
        )
        results: dict[str, float] = {"completed": counters.completed, "timed_out": counters.timed_out}
        yield self._make_labeled_family(
            "result", "rounds_total", "Rounds whose outcome was reported.", results
        )

    def _collect_plans(self) -> Iterator[MetricFamily]:
        counters = self._hosted.round_counters
        protections: dict[str, float] = {kind: counters.protections[kind] for kind in Protection}
        yield self._make_labeled_family(
            "protection", "plans_total", "Plans, by protection status.", protections
        )
        yield self._make_labeled_family(
            "cause", "fallbacks_total", "Plans made by the fallback policy.", dict(counters.fallbacks)
        )
        for name, help_text, value in (
            ("guard_pause_seconds_total", "Total pause requested by plans.", counters.pause_s),
            ("guard_avoided_learners_total", "Learners that the guard excluded.", counters.avoided_by_guard),
            ("floor_added_learners_total", "Learners that the floor added.", counters.added_by_floor),
            (
                "floor_deferred_learners_total",
                "Due learners that the guard excluded.",
                counters.floor_deferred,
            ),
            ("shadow_plans_total", "Plans with a shadow policy selection.", counters.shadow_plans),
            (
                "shadow_overlap_ratio",
                "Jaccard index of its last selection and the plan.",
                counters.shadow_overlap,
            ),
        ):
            yield self._make_scalar_family(name, help_text, value)

    def _collect_sources(self) -> Iterator[MetricFamily]:
        hosted, sources = self._hosted, self._site.sources
        for field, (help_text, get_count) in _SOURCE_COUNTERS.items():
            counts = {name: get_count(source) for name, source in sources.items()}
            yield self._make_labeled_family("source", f"source_{field}_total", help_text, counts)
        offsets_s = {name: source.clock_offset_s for name, source in sources.items()}
        yield self._make_labeled_family(
            "source", "source_clock_offset_seconds", "The most negative packet delay.", offsets_s
        )
        stale: dict[str, float] = {
            name: hosted.is_stale(name) and name not in hosted.ended_sources
            for name in hosted.list_source_names()
        }
        yield self._make_labeled_family(
            "source", "source_stale", "1 if the source stopped reporting without a final batch.", stale
        )
        for feed in hosted.feeds:
            skipped = dict(feed.parse_context.skipped)
            rows = self._format_rows(source=[feed.name] * len(skipped), reason=skipped)
            help_text = "Records that could not be parsed."
            yield make_family("source_skipped_records_total", help_text, rows, list(skipped.values()))

    def _collect_radio(self) -> Iterator[MetricFamily]:
        site, measurements = self._site, self._site.network.links
        unbound = [
            link
            for _, link in views.list_unbound_links(site, self._max_devices)
            if self._subscriber_labels or not is_stable_label(link.name)
        ]
        named = views.list_named_links(site, self._max_devices)
        links, roles = (
            named + unbound,
            [site.devices[link.name].role for link in named] + ["unbound"] * len(unbound),
        )
        records = measurements.records[[link.row for link in links]].ravel()
        reported = (
            (records["source"] >= 0) & ~site.find_from_sources(records, self._dead_sources)
        ).nonzero()[0]
        sources = list(site.sources)
        rows = self._format_rows(
            device=[links[link].name for link in (reported // 2).tolist()],
            role=[roles[link] for link in (reported // 2).tolist()],
            direction=[views.DIRECTION_NAMES[direction] for direction in (reported % 2).tolist()],
            source=[sources[source] for source in records["source"][reported].tolist()],
        )
        last = records["last"][reported]
        unreported = np.isnan(last).all(axis=0)
        for measure, help_text in _RADIO_MEASURES.items():
            if not unreported[column := measurements.measures.index(measure)]:
                yield make_family(
                    f"radio_{measure}", f"{help_text}, as last reported.", rows, last[:, column]
                )

    def _collect_cells(self) -> Iterator[MetricFamily]:
        network = self._site.network
        cells = list(network.cells)[: self._max_devices]
        directions = views.DIRECTION_NAMES[:2]
        rows = self._format_rows(
            source=[source for source, _ in cells for _ in directions],
            cell=[cell for _, cell in cells for _ in directions],
            direction=directions * len(cells),
        )
        is_dead = self._site.find_from_sources(network.loads.records, self._dead_sources)
        for measure in CELL_MEASURES:
            values = np.where(is_dead, nan, network.loads.get_last(measure))[: len(cells)]
            yield make_family(f"cell_{measure}", "Mean PRBs per slot, as last reported.", rows, values)

    def _collect_configuration(self) -> Iterator[MetricFamily]:
        hosted, site = self._hosted, self._site
        yield self._make_labeled_family(
            "role", "devices", "Devices in the inventory.", dict(views.count_devices_by_role(site))
        )
        yield self._make_scalar_family(
            "unbound_labels", "Labels, such as RNTIs, bound to no name.", len(site.network.unbound)
        )
        for role, slot in (("served", hosted.served), ("shadow", hosted.shadow)):
            if slot.policy:
                rows = self._format_rows(
                    role=[role], policy=[slot.policy.name], version=[get_policy_version(slot.policy)]
                )
                yield make_family("policy_info", "The active policy and the shadow policy.", rows, 1)
        coverage = compute_input_coverage(site, self._dead_sources)
        rows = self._format_rows(input=coverage, coverage=coverage.values())
        yield make_family(
            "policy_input_info", "Each input: measured, derived or missing.", rows, np.ones(len(rows))
        )
        yield self._make_scalar_family(
            "exploring", "1 if plans are sampled from the policy.", hosted.settings.rules.explore
        )
        if hosted.recorder:
            yield self._make_scalar_family(
                "recording_full", "1 once the recording has stopped growing.", hosted.recorder.full
            )
