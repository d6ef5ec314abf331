"""Loads a capture or recording into a temporary site, which evaluates it exactly as a daemon would."""

from collections import Counter
from dataclasses import replace
from itertools import chain
from math import inf, isnan
from pathlib import Path
from typing import Any

import numpy as np

from airtakt.adapters.ingest.files import is_recording
from airtakt.adapters.ingest.ordering import get_times_s
from airtakt.adapters.ingest.sources import TelemetrySource
from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.recording import read_events
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import InputError
from airtakt.core.events import FinishedRound, PlannedRound, SiteState, apply_event
from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.state.availability import DIRECTIONS
from airtakt.core.state.site import Site
from airtakt.core.telemetry import STATE_CHANGE, Direction, Telemetry
from airtakt.workflows.callbacks import ProgressFactory
from airtakt.workflows.inspection.summaries import AgeStatistics, DelayStatistics, LinkStatistics

Findings = dict[str, Any]

_UNBOUNDED_DEVICE = Device(
    name="any", role=Role.URLLC, requirement=Requirement(delay_bound_s=86_400, survival_time_s=0)
)


def inspect_capture(
    settings: SourceSettings, device_template: Device | None, track_progress: ProgressFactory
) -> Findings:
    """Return the statistics of a file, applying the role and requirement of `device_template` to a capture.

    Raises `InputError` if the source is live or cannot be parsed.
    """
    if settings.scheme:
        raise InputError("inspect reads files; give a live source to `airtakt feed`")
    if is_recording(Path(settings.location)):
        return _inspect_recording(Path(settings.location), track_progress)
    source = TelemetrySource(settings)
    with track_progress("Reading") as report_progress:
        batches = source.iter_batches(
            max_rows=2**17, progress=lambda done, total: report_progress(done / total, 2)
        )
        first = next(batches)
        if source.parse_context.format == "outages" and not (device_template and device_template.requirement):
            device_template = _UNBOUNDED_DEVICE  # Its availability needs no delay bound.
        statistics, rows = _CaptureStatistics(source, device_template, first), 0
        for batch in chain([first], batches):
            statistics.add_batch(batch)
            report_progress(1 + (rows := rows + batch.row_count) / source.total_rows, 2)
    span = {"start_s": statistics.start_s, "duration_s": batch.complete_until_s - statistics.start_s}
    return source.parse_context.export_statistics() | span | {"devices": statistics.summarize_devices()}


class _CaptureStatistics:
    def __init__(self, source: TelemetrySource, device_template: Device | None, first: Telemetry) -> None:
        self.start_s = min(
            get_times_s(table).min(initial=inf) for table in (first.packets, first.radio, first.cells)
        )
        self._names = sorted(source.parse_context.labels)
        self._indices = {name: index for index, name in enumerate(self._names)}
        self._device_template, count = device_template, len(self._names)
        self._delays, self._links = DelayStatistics(count, source.total_rows), LinkStatistics(count)
        self._ages = AgeStatistics(count) if device_template and device_template.role == Role.SENSOR else None
        self.site = Site()
        if len(first.packets):
            device = device_template if device_template and device_template.requirement else _UNBOUNDED_DEVICE
            self.site.update_inventory(replace(device, name=name) for name in self._names)

    def add_batch(self, batch: Telemetry) -> None:
        """Accumulate the packets and radio reports of `batch`."""
        index = np.array([self._indices[name] for name in batch.names], np.int32)
        self.site.ingest(replace(batch, radio=batch.radio.take(slice(0))))
        self._links.add_reports(batch.radio.take(slice(None), device=index[batch.radio.device]))
        packets = batch.packets.take(slice(None), device=index[batch.packets.device])
        packets = packets.take(packets.sequence != STATE_CHANGE)
        self._delays.add_packets(packets)
        if self._ages:
            self._ages.add_packets(packets)

    def summarize_devices(self) -> list[Findings]:
        """Return the statistics of each device that has data."""
        delays, has_requirement = (
            dict(self._delays.summarize_flows()),
            bool(self._device_template and self._device_template.requirement),
        )
        flows = _summarize_flows(self.site, has_requirement=has_requirement)
        devices = []
        for index, name in enumerate(self._names):
            if device_flows := flows.get(name):
                for direction, flow in device_flows.items():
                    flow |= delays.get(index * DIRECTIONS + direction, {"arrived": 0})
                    arrived_count = flow.pop("arrived")
                    flow["lost"] = flow["packets"] and flow["packets"] - arrived_count
                devices.append(
                    _summarize_device(name, device_flows)
                    | (self._ages.summarize_device(index) if self._ages else {})
                )
            elif reports := self._links.reports[index * 2]:
                uplink, downlink = (self._links.summarize_device(index, direction) for direction in range(2))
                devices.append({"name": name, "reports": reports, "uplink": uplink, "downlink": downlink})
        return devices


def _summarize_flows(site: Site, *, has_requirement: bool) -> dict[str, dict[int, Findings]]:
    """Return the counters of each flow that has packets, by device name and direction."""
    flows, availability = site.availability.flows, site.availability.compute_cumulative()
    summaries: dict[str, dict[int, Findings]] = {}
    for row in (flows["packets"] + flows["observed_s"]).nonzero()[0].tolist():
        device, direction = divmod(row, DIRECTIONS)
        counters = (
            ("packets", "missed", "outages", "downtime_s", "observed_s") if has_requirement else ("packets",)
        )
        summaries.setdefault(site.inventory.urllc[device], {})[direction] = {
            "direction": Direction(direction).name.lower(),
            "availability": availability[row] if has_requirement and not isnan(availability[row]) else None,
            **{name: flows[name][row] for name in counters},
            # An outage log has no packet counts.
            **({} if flows["packets"][row] else dict.fromkeys({"packets", "missed"}.intersection(counters))),
        }
    return summaries


def _summarize_device(name: str, flows: dict[int, Findings]) -> Findings:
    """A device's availability is the minimum over its directions."""
    availabilities = [flow["availability"] for flow in flows.values() if flow["availability"] is not None]
    return {"name": name, "availability": min(availabilities, default=None), "flows": list(flows.values())}


def _inspect_recording(path: Path, track_progress: ProgressFactory) -> Findings:
    state, reading, policies, delays_s = SiteState(), ParseContext(), Counter[str](), []
    first_s = last_s = 0.0
    with track_progress("Reading") as report_progress:
        for last_s, event in read_events(path, reading, report_progress):
            first_s = first_s or last_s
            apply_event(state, event)
            if isinstance(event, PlannedRound):
                policies[event.decision.plan.policy] += 1
            elif isinstance(event, FinishedRound):
                delays_s.append(event.outcome.delay_s)
    if not reading.records:
        raise InputError(f"cannot read {path}: the recording contains no complete event")
    site = state.site
    flows = _summarize_flows(site, has_requirement=True)
    return reading.export_statistics() | {
        "start_s": first_s,
        "duration_s": last_s - first_s,
        "sources": list(site.sources),
        "rounds": policies.total(),
        "rounds_by_policy": dict(policies),
        "delay_median_s": np.median(delays_s) if delays_s else None,
        "devices": [
            (_summarize_device(name, flows[name]) if name in flows else {"name": name})
            | {"role": site.devices[name].role}
            for name in site.inventory.names
        ],
    }
