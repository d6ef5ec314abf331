"""RPC handlers and their required permissions."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import structlog
from google.protobuf.message import Message

from airtakt.core.errors import InputError, LimitError
from airtakt.core.sensors.fleet import Fleet
from airtakt.daemon.api import controls, sensors
from airtakt.daemon.api.identity import SuggestionHandler
from airtakt.daemon.api.rpc import Router
from airtakt.daemon.api.status import StatusHandler
from airtakt.daemon.hosted_site import HostedSite
from airtakt.daemon.inventory import check_device_count
from airtakt.daemon.policies import get_policy_version, load_override
from airtakt.daemon.security.access import Caller
from airtakt.daemon.security.permissions import Permission
from airtakt.daemon.sites import Sites
from airtakt.daemon.storage.store import PolicyOverride
from airtakt.v1 import admin_pb2, controller_pb2, inventory_pb2, telemetry_pb2
from airtakt.wire import convert
from airtakt.wire.address import DEFAULT_SITE
from airtakt.wire.columns import count_rows
from airtakt.wire.inventory import decode_inventory_change
from airtakt.wire.sensors import encode_class

SiteHandler = Callable[[HostedSite, Any], Message]

log = structlog.get_logger()


def register_handlers(router: Router, sites: Sites) -> None:
    """Register every RPC of `airtakt.v1` with `router`."""
    for name, permission, handler in _SITE_HANDLERS:
        router.add_method(
            f"airtakt.v1.{name}", permission, partial(_dispatch_to_site, sites, permission, handler)
        )
    for name, handler in _CONTROL_HANDLERS.items():
        router.add_method(
            f"airtakt.v1.AdminService.{name}", Permission.ADMIN, partial(_dispatch_control, sites, handler)
        )
    router.add_method("airtakt.v1.StatusService.GetStatus", Permission.READ, StatusHandler(sites).get_status)
    router.add_method(
        "airtakt.v1.InventoryService.SuggestBindings",
        Permission.READ,
        SuggestionHandler(sites).suggest_bindings,
    )
    router.add_method("airtakt.v1.AdminService.SetPolicy", Permission.ADMIN, partial(_set_policy, sites))
    router.add_method("airtakt.v1.AdminService.RemoveSite", Permission.ADMIN, partial(_remove_site, sites))


def _dispatch_to_site(
    sites: Sites, permission: Permission, handler: SiteHandler, caller: Caller, request: Any
) -> Message:
    name = request.site or DEFAULT_SITE
    caller.require(permission, name)

    def handle_request(hosted: HostedSite) -> Message:
        if permission == Permission.REPORT and not sites.config.clients:
            hosted.ownership.authorize_report(caller, request, hosted.site.inventory)
        return handler(hosted, request)

    if name not in sites.hosted and permission != Permission.READ and sites.config.creates_sites:
        with sites.create_site(name) as hosted:
            return handle_request(hosted)
    return handle_request(sites.get_site(name, caller))


def _dispatch_control(sites: Sites, handler: SiteHandler, caller: Caller, request: Any) -> Message:
    """Never creates a site: a hold on a misspelled name must fail."""
    name = request.site or DEFAULT_SITE
    caller.require(Permission.ADMIN, name)
    return handler(sites.get_site(name, caller), request)


def _ingest_batch(hosted: HostedSite, message: telemetry_pb2.Telemetry) -> telemetry_pb2.Receipt:
    check_device_count(len(message.names), hosted.limits.devices)
    _check_row_count(convert.count_telemetry_rows(message), hosted)
    receipt = hosted.ingest_batch(convert.decode_telemetry(message))
    return telemetry_pb2.Receipt(
        sequence=message.sequence,
        duplicate=receipt.duplicate,
        late_packets=receipt.late_packets,
        unassigned_rows=receipt.unassigned_rows,
    )


def _check_row_count(row_count: int, hosted: HostedSite) -> None:
    if row_count > hosted.limits.rows:
        raise LimitError(
            f"batch of {row_count:,} rows exceeds limits.rows={hosted.limits.rows}; split the batch"
        )


def _report_telemetry(hosted: HostedSite, request: telemetry_pb2.ReportTelemetryRequest) -> Message:
    return telemetry_pb2.ReportTelemetryResponse(receipt=_ingest_batch(hosted, request.batch))


def _stream_telemetry(hosted: HostedSite, request: telemetry_pb2.StreamTelemetryRequest) -> Message:
    return telemetry_pb2.StreamTelemetryResponse(receipt=_ingest_batch(hosted, request.batch))


def _update_inventory(hosted: HostedSite, request: inventory_pb2.UpdateInventoryRequest) -> Message:
    repeated_fields = (request.put, request.remove, request.sensor_classes, request.remove_sensor_classes)
    check_device_count(max(map(len, repeated_fields)), hosted.limits.devices)
    hosted.update_inventory(decode_inventory_change(request))
    return inventory_pb2.UpdateInventoryResponse(device_count=len(hosted.site.devices))


def _list_devices(hosted: HostedSite, request: inventory_pb2.ListDevicesRequest) -> Message:
    return inventory_pb2.ListDevicesResponse(
        devices=map(convert.encode_device, hosted.site.devices.values()),
        sensor_classes=map(encode_class, hosted.site.sensors.classes.values()),
    )


def _plan_round(hosted: HostedSite, request: controller_pb2.PlanRoundRequest) -> Message:
    check_device_count(
        max(
            len(request.eligible.names),
            len(request.bit_widths),
            len(request.delta_learners),
            len(request.stale_sources.names),
        ),
        hosted.limits.devices,
    )
    _check_row_count(sum(len(group.names) for group in request.bit_widths), hosted)
    return controller_pb2.PlanRoundResponse(plan=hosted.plan_round(request))


def _start_round(hosted: HostedSite, request: controller_pb2.StartRoundRequest) -> Message:
    wait_s = hosted.start_round(request)
    return controller_pb2.StartRoundResponse(may_start=wait_s == 0, wait_s=wait_s)


def _finish_round(hosted: HostedSite, request: controller_pb2.FinishRoundRequest) -> Message:
    check_device_count(max(map(len, (request.counted, request.loss, request.samples))), hosted.limits.devices)
    return controller_pb2.FinishRoundResponse(reward=hosted.finish_round(request))


def _dispatch_to_sensors(
    handler: Callable[[Fleet, Any], Message], hosted: HostedSite, request: Any
) -> Message:
    _check_row_count(count_rows(request), hosted)
    response = handler(hosted.site.sensors, request)
    hosted.mark_dirty()
    return response


def _get_power_table(hosted: HostedSite, request: Any) -> Message:
    return sensors.get_power_table(hosted.site.sensors, request)


async def _set_policy(sites: Sites, caller: Caller, request: admin_pb2.SetPolicyRequest) -> Message:
    caller.require(Permission.ADMIN, request.site or DEFAULT_SITE)
    swap = PolicyOverride(request.name, request.model)
    policy = await asyncio.to_thread(load_override, swap)  # Validating the model must not block plans.

    def install_policy(hosted: HostedSite, _: object) -> Message:
        (hosted.shadow if request.shadow else hosted.served).install_override(swap, policy)
        hosted.mark_dirty(urgent=True)
        log.info(
            "policy swapped",
            site=hosted.name,
            policy=policy.name,
            version=get_policy_version(policy),
            shadow=request.shadow,
            client=caller.name,
        )
        return admin_pb2.SetPolicyResponse(policy=policy.name)

    return _dispatch_to_site(sites, Permission.ADMIN, install_policy, caller, request)


def _roll_back_policy(hosted: HostedSite, request: admin_pb2.RollBackPolicyRequest) -> Message:
    if len(request.request_id) > 128:
        raise InputError(f"request_id length {len(request.request_id)} exceeds 128; use a UUID")
    slot = hosted.shadow if request.shadow else hosted.served
    slot.roll_back(request.request_id)
    hosted.mark_dirty(urgent=True)
    name = slot.policy.name if slot.policy else ""
    log.info("policy rolled back", site=hosted.name, policy=name, shadow=request.shadow)
    return admin_pb2.RollBackPolicyResponse(policy=name)


def _end_source(hosted: HostedSite, request: admin_pb2.EndSourceRequest) -> Message:
    hosted.end_source(request.source)
    return admin_pb2.EndSourceResponse()


def _remove_site(sites: Sites, caller: Caller, request: admin_pb2.RemoveSiteRequest) -> Message:
    name = request.site or DEFAULT_SITE
    caller.require(Permission.ADMIN, name)
    sites.remove_site(name)
    return admin_pb2.RemoveSiteResponse()


_CONTROL_HANDLERS: dict[str, SiteHandler] = {
    "HoldTraining": controls.hold_training,
    "ResumeTraining": controls.resume_training,
    "ScheduleMaintenance": controls.schedule_maintenance,
    "EndMaintenance": controls.end_maintenance,
}
_SITE_HANDLERS: tuple[tuple[str, Permission, SiteHandler], ...] = (
    ("TelemetryService.ReportTelemetry", Permission.REPORT, _report_telemetry),
    ("TelemetryService.StreamTelemetry", Permission.REPORT, _stream_telemetry),
    ("InventoryService.UpdateInventory", Permission.ADMIN, _update_inventory),
    ("InventoryService.ListDevices", Permission.READ, _list_devices),
    ("ControllerService.PlanRound", Permission.REPORT, _plan_round),
    ("ControllerService.StartRound", Permission.REPORT, _start_round),
    ("ControllerService.FinishRound", Permission.REPORT, _finish_round),
    ("SensorService.AllocatePower", Permission.REPORT, partial(_dispatch_to_sensors, sensors.allocate_power)),
    ("SensorService.StreamPower", Permission.REPORT, partial(_dispatch_to_sensors, sensors.allocate_power)),
    ("SensorService.ExchangeTails", Permission.REPORT, partial(_dispatch_to_sensors, sensors.exchange_tails)),
    ("SensorService.GetPowerTable", Permission.READ, _get_power_table),
    ("AdminService.RollBackPolicy", Permission.ADMIN, _roll_back_policy),
    ("AdminService.EndSource", Permission.ADMIN, _end_source),
)
