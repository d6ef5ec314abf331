"""The GetStatus handler."""

import asyncio
from collections.abc import Iterator
from math import isfinite
from time import monotonic

import numpy as np

from airtakt.core.features.set_state import compute_input_coverage
from airtakt.core.state.site import get_flow_identity
from airtakt.core.state.sources import SourceState
from airtakt.core.telemetry import Direction
from airtakt.daemon import VERSION, views
from airtakt.daemon.api.controls import encode_controls
from airtakt.daemon.api.identity import add_identity_status
from airtakt.daemon.api.sensors import get_class_statuses
from airtakt.daemon.dead_sensors import find_dead_sensors
from airtakt.daemon.hosted_site import HostedSite
from airtakt.daemon.job_views import list_harmful_learners, list_jobs
from airtakt.daemon.policies import PolicySlot, get_policy_version
from airtakt.daemon.security.access import Caller
from airtakt.daemon.security.permissions import Permission
from airtakt.daemon.sites import Sites
from airtakt.v1 import status_pb2 as pb
from airtakt.wire.convert import ROLE_NUMBERS, encode_plan


class StatusHandler:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._start_s = monotonic()

    async def get_status(self, caller: Caller, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
        """Return the status of `request.site` or, if it is empty, of all sites that `caller` may read.

        Raises `PermissionError` or `UnknownSiteError`.
        """
        sites = self._sites
        caller.require(Permission.READ, request.site or None)
        response = pb.GetStatusResponse(
            version=VERSION, uptime_s=monotonic() - self._start_s, store_failure=sites.store.failure
        )
        for hosted in (
            [sites.get_site(request.site, caller)] if request.site else sites.list_visible_sites(caller)
        ):
            response.sites.append(_build_site_status(hosted, sites.config.metrics.max_devices))
            add_identity_status(response.sites[-1], hosted, sites.config.metrics.max_devices)
            await asyncio.sleep(0)
        return response


def _build_site_status(hosted: HostedSite, max_devices: int) -> pb.SiteStatus:
    site, recorder, last_plan = hosted.site, hosted.recorder, hosted.round_counters.last_plan
    dead_sources = hosted.source_monitor.list_dead_sources()
    unbound = views.list_unbound_links(site, max_devices)
    dead_sensors = find_dead_sensors(hosted, max_devices)
    return pb.SiteStatus(
        name=hosted.name,
        policy=_build_policy_status(hosted.served),
        shadow_policy=_build_policy_status(hosted.shadow),
        exploring=hosted.settings.rules.explore,
        recording="off" if recorder is None else "full" if recorder.full else "on",
        rounds=site.history.rounds,
        last_plan=encode_plan(last_plan) if last_plan else None,
        jobs=[pb.JobStatus(**row._asdict()) for row in list_jobs(site)],
        harmful_learners=[
            pb.HarmfulLearner(**row._asdict()) for row in list_harmful_learners(site, max_devices)
        ],
        device_counts=views.count_devices_by_role(site),
        sources=[_build_source_status(hosted, name) for name in hosted.list_source_names()],
        flows=_iter_flow_statuses(hosted, max_devices),
        devices=_iter_device_statuses(hosted, max_devices),
        unbound=[
            pb.UnboundLabel(source=source, label=link.name, link=status)
            for (source, link), status in zip(
                unbound, _iter_link_statuses(hosted, [link for _, link in unbound]), strict=True
            )
        ],
        inputs=[
            pb.PolicyInput(name=name, coverage=pb.Coverage.Value(f"COVERAGE_{coverage.upper()}"))
            for name, coverage in compute_input_coverage(site, dead_sources).items()
        ],
        dead_sensors=[
            pb.DeadSensor(name=name, silent_s=_to_optional_float(silent_s))
            for name, silent_s in dead_sensors.silent_s_by_name.items()
        ],
        dead_sensor_count=dead_sensors.total_count,
        controls=encode_controls(hosted.controls),
        sensor_classes=get_class_statuses(site.sensors),
    )


def _build_policy_status(slot: PolicySlot) -> pb.PolicyStatus | None:
    return (
        pb.PolicyStatus(name=slot.policy.name, version=get_policy_version(slot.policy))
        if slot.policy
        else None
    )


def _build_source_status(hosted: HostedSite, name: str) -> pb.SourceStatus:
    source = hosted.site.sources.get(name) or SourceState(-1)
    feed = next((feed for feed in hosted.feeds if feed.name == name), None)
    return pb.SourceStatus(
        name=name,
        state=hosted.get_source_state(name),
        stale=hosted.is_stale(name),
        silent_s=_to_optional_float(hosted.get_source_age_s(name)),
        batches=source.batches,
        rows=source.rows,
        duplicate_batches=source.duplicate_batches,
        late_packets=source.late_packets,
        unassigned_rows=source.unassigned_rows,
        clock_offset_s=source.clock_offset_s,
        skipped=dict(feed.parse_context.skipped) if feed else None,
    )


def _iter_flow_statuses(hosted: HostedSite, max_devices: int) -> Iterator[pb.FlowStatus]:
    meter, budgets = hosted.site.availability, hosted.site.budgets
    availability, budgets_s, unreachable = (
        meter.compute_windowed(),
        budgets.compute_reported_s(),
        budgets.unreachable,
    )
    is_stale = hosted.source_monitor.find_stale_flows()
    for flow in views.select_worst_flows(hosted.site, availability, max_devices).tolist():
        device, direction = get_flow_identity(hosted.site, flow)
        yield pb.FlowStatus(
            device=device,
            direction=views.DIRECTION_NAMES[direction],
            availability=availability[flow],
            required=meter.required[flow],
            observed_s=meter.flows["observed_s"][flow],
            downtime_s=meter.flows["downtime_s"][flow],
            packets=meter.flows["packets"][flow],
            budget_s=budgets_s[flow],
            unreachable=bool(unreachable[flow]),
            stale=bool(is_stale[flow]),
        )


def _iter_device_statuses(hosted: HostedSite, max_devices: int) -> Iterator[pb.DeviceStatus]:
    site = hosted.site
    links = views.list_named_links(site, max_devices)
    for (name, _), link in zip(links, _iter_link_statuses(hosted, links), strict=True):
        device = pb.DeviceStatus(name=name, role=ROLE_NUMBERS[site.devices[name].role], link=link)
        if (index := site.inventory.learner_index.get(name)) is not None:
            device.rounds_selected = site.history.learners["rounds_selected"][index]
            device.rounds_counted = site.history.learners["rounds_counted"][index]
        yield device


def _iter_link_statuses(hosted: HostedSite, links: list[views.LinkRow]) -> Iterator[pb.LinkStatus]:
    site = hosted.site
    measurements, rows = site.network.links, [link.row for link in links]
    sinr_db = measurements.get_last("sinr_db")[rows, Direction.UPLINK]
    cqi, rsrp_dbm = (
        np.fmax.reduce(measurements.get_last(measure)[rows], axis=1) for measure in ("cqi", "rsrp_dbm")
    )
    age_s = np.fmin.reduce(hosted.source_monitor.compute_age_s(measurements.records[rows]), axis=(1, 2))
    for index, cell in enumerate(views.get_serving_cells(site, rows)):
        yield pb.LinkStatus(
            cell=cell,
            uplink_sinr_db=_to_optional_float(sinr_db[index]),
            cqi=_to_optional_float(cqi[index]),
            rsrp_dbm=_to_optional_float(rsrp_dbm[index]),
            age_s=_to_optional_float(age_s[index]),
        )


def _to_optional_float(value: float) -> float | None:
    return float(value) if isfinite(value) else None
