"""The handlers of holds and maintenance windows."""

import time
from dataclasses import replace

from airtakt.core.controls import WHOLE_SITE, Controls, Hold, MaintenanceWindow
from airtakt.core.errors import InputError
from airtakt.core.inventory import check_name, check_range
from airtakt.core.telemetry import MAX_DURATION_S, MAX_TIME_S
from airtakt.daemon.hosted_site import HostedSite
from airtakt.v1 import admin_pb2 as pb


def hold_training(hosted: HostedSite, request: pb.HoldTrainingRequest) -> pb.HoldTrainingResponse:
    """Replace the site's hold. Raises `InputError` for an invalid duration or reason."""
    controls = hosted.controls.advance_to(time.time())
    end_s = _compute_end_s(controls.time_s, request.duration_s) if request.HasField("duration_s") else None
    hold = Hold(start_s=controls.time_s, end_s=end_s, reason=_validate_reason(request.reason))
    hosted.update_controls(replace(controls, hold=hold))
    return pb.HoldTrainingResponse(controls=encode_controls(hosted.controls))


def resume_training(hosted: HostedSite, _: pb.ResumeTrainingRequest) -> pb.ResumeTrainingResponse:
    """Remove the site's hold, if it has one."""
    hosted.update_controls(replace(hosted.controls.advance_to(time.time()), hold=None))
    return pb.ResumeTrainingResponse(controls=encode_controls(hosted.controls))


def schedule_maintenance(
    hosted: HostedSite, request: pb.ScheduleMaintenanceRequest
) -> pb.ScheduleMaintenanceResponse:
    """Add a window. Raises `InputError` for an unknown device or invalid times, and `LimitError`."""
    controls = hosted.controls.advance_to(time.time())
    _check_devices(request.devices[:], hosted)
    start_s = request.start_s if request.HasField("start_s") else controls.time_s
    check_range("start_s", start_s, 0, MAX_TIME_S)
    end_s = _compute_end_s(start_s, request.duration_s)
    if end_s <= controls.time_s:
        raise InputError("the window ends in the past, and counted downtime is final; use a later start")
    window = MaintenanceWindow(
        start_s=max(start_s, controls.time_s), end_s=end_s, reason=_validate_reason(request.reason)
    )
    hosted.update_controls(controls.add_windows(request.devices or [WHOLE_SITE], window))
    return pb.ScheduleMaintenanceResponse(controls=encode_controls(hosted.controls))


def end_maintenance(hosted: HostedSite, request: pb.EndMaintenanceRequest) -> pb.EndMaintenanceResponse:
    """Remove windows. Raises `InputError` for a name that has neither a device nor a window."""
    controls, devices = hosted.controls.advance_to(time.time()), set(request.devices)
    _check_devices(sorted(devices - {window.device for window in controls.windows}), hosted)
    hosted.update_controls(controls.remove_windows(devices, include_scheduled=request.include_scheduled))
    return pb.EndMaintenanceResponse(controls=encode_controls(hosted.controls))


def encode_controls(controls: Controls) -> pb.OperatorControls:
    """Return the message for `controls`."""
    hold = controls.hold
    return pb.OperatorControls(
        hold=pb.TrainingHold(start_s=hold.start_s, end_s=hold.end_s, reason=hold.reason) if hold else None,
        maintenance=[
            pb.Maintenance(
                device=window.device,
                start_s=window.start_s,
                end_s=window.end_s,
                reason=window.reason,
                active=window.start_s <= controls.time_s,
            )
            for window in controls.windows
        ],
    )


def _compute_end_s(start_s: float, duration_s: float) -> float:
    check_range("duration_s", duration_s, 1e-3, MAX_DURATION_S)
    return start_s + duration_s


def _validate_reason(reason: str) -> str:
    if reason:
        check_name("reason", reason)
    return reason


def _check_devices(names: list[str], hosted: HostedSite) -> None:
    for name in names:
        if name not in hosted.site.devices:
            raise InputError(f"site {hosted.name} has no device {name[:40]!r}; `airtakt devices` lists them")
