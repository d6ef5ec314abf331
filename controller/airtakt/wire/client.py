"""The typed client. It takes and returns core types; every RPC has a deadline and is retried."""

import time
from collections.abc import Callable, Iterable
from functools import cached_property
from uuid import uuid4

from airtakt.core.inventory import Device
from airtakt.core.rounds import Plan, RoundOutcome, RoundRequest
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.telemetry import Telemetry
from airtakt.v1.admin_pb2 import (
    EndMaintenanceRequest,
    EndSourceRequest,
    HoldTrainingRequest,
    OperatorControls,
    RemoveSiteRequest,
    ResumeTrainingRequest,
    RollBackPolicyRequest,
    ScheduleMaintenanceRequest,
    SetPolicyRequest,
)
from airtakt.v1.admin_pb2_grpc import AdminServiceStub
from airtakt.v1.controller_pb2 import Sources
from airtakt.v1.controller_pb2_grpc import ControllerServiceStub
from airtakt.v1.inventory_pb2 import ListDevicesRequest, SuggestBindingsRequest, SuggestedBinding
from airtakt.v1.inventory_pb2_grpc import InventoryServiceStub
from airtakt.v1.status_pb2 import GetStatusRequest, GetStatusResponse
from airtakt.v1.status_pb2_grpc import StatusServiceStub
from airtakt.v1.telemetry_pb2 import Receipt, ReportTelemetryRequest
from airtakt.v1.telemetry_pb2_grpc import TelemetryServiceStub
from airtakt.wire import convert
from airtakt.wire.connection import Connection
from airtakt.wire.round_start import RoundWait
from airtakt.wire.sensors import decode_class
from airtakt.wire.stream import TelemetryStream


class Client(Connection):
    """A client for one site of a daemon. `Connection` lists the exceptions that its methods raise.

    >>> with Client("127.0.0.1:50551") as client:
    ...     plan = client.plan_round(RoundRequest(run="first", round=0, min_updates=15))
    """

    @cached_property
    def _controller_stub(self) -> ControllerServiceStub:
        return ControllerServiceStub(self.channel)

    @cached_property
    def _telemetry_stub(self) -> TelemetryServiceStub:
        return TelemetryServiceStub(self.channel)

    def update_inventory(
        self,
        put: Iterable[Device] = (),
        remove: Iterable[str] = (),
        sensor_classes: Iterable[SensorClass] = (),
        remove_sensor_classes: Iterable[str] = (),
    ) -> int:
        """Atomically add, replace and remove devices and sensor classes. Return the new device count."""
        request = convert.encode_change(put, remove, sensor_classes, remove_sensor_classes, self.site)
        return self.call(InventoryServiceStub(self.channel).UpdateInventory, request).device_count

    def devices(self) -> list[Device]:
        """Return the site's devices."""
        response = self.call(
            InventoryServiceStub(self.channel).ListDevices, ListDevicesRequest(site=self.site)
        )
        return list(map(convert.decode_device, response.devices))

    def list_sensor_classes(self) -> list[SensorClass]:
        """Return the site's sensor classes."""
        request = ListDevicesRequest(site=self.site)
        response = self.call(InventoryServiceStub(self.channel).ListDevices, request)
        return list(map(decode_class, response.sensor_classes))

    def suggest_bindings(self) -> list[SuggestedBinding]:
        """Return the most likely RNTI of each learner without one, with its confidence."""
        request = SuggestBindingsRequest(site=self.site)
        return list(self.call(InventoryServiceStub(self.channel).SuggestBindings, request).suggestions)

    def report(self, batch: Telemetry) -> Receipt:
        """Send one batch, and return its receipt once it is ingested."""
        request = ReportTelemetryRequest(site=self.site, batch=convert.encode_telemetry(batch))
        return self.call(self._telemetry_stub.ReportTelemetry, request).receipt

    def stream(self) -> TelemetryStream:
        """Open a stream for many batches: `with client.stream() as stream: stream.send(batch)`."""
        return TelemetryStream(self)

    def plan_round(self, request: RoundRequest, stale_sources: Iterable[str] | None = None) -> Plan:
        """Return the plan for a round. A repeated request returns the same plan.

        A replay passes `stale_sources` to override the daemon's clock-based staleness check.
        """
        message = convert.encode_request(request, self.site)
        if stale_sources is not None:
            message.stale_sources.CopyFrom(Sources(names=stale_sources))
        return convert.decode_plan(self.call(self._controller_stub.PlanRound, message).plan)

    def start_round(
        self,
        request: RoundRequest,
        *,
        sleep: Callable[[float], None] = time.sleep,
        clock: Callable[[], float] = time.monotonic,
        on_plan: Callable[[Plan], None] | None = None,
        waited_s: float = 0.0,
    ) -> Plan:
        """Plan a round, wait until the guard and any hold let it start, and return its plan.

        `start_after_s` of the result is the time already waited: send the model at once. `on_plan` receives
        the plan before the wait. After a `ConnectionError`, call again with the seconds since the first call
        as `waited_s`. A simulation passes its own `sleep` and `clock`.
        """
        message, wait = convert.encode_request(request, self.site), RoundWait(self.site, waited_s, clock)
        message.calls_start_round = True
        wait.set_plan(convert.decode_plan(self.call(self._controller_stub.PlanRound, message).plan))
        if on_plan:
            on_plan(wait.plan)
        while wait.sleep_s is not None:
            sleep(wait.sleep_s)
            wait.apply_response(self.call(self._controller_stub.StartRound, wait.make_request()))
        return wait.plan

    def finish_round(self, outcome: RoundOutcome) -> float:
        """Report the outcome of a planned round, and return its reward."""
        return self.call(self._controller_stub.FinishRound, convert.encode_outcome(outcome, self.site)).reward

    def status(self) -> GetStatusResponse:
        """Return the status of this site or, if the site name is empty, of every site."""
        return self.call(StatusServiceStub(self.channel).GetStatus, GetStatusRequest(site=self.site))

    def set_policy(self, name: str, model: bytes = b"", *, shadow: bool = False) -> str:
        """Activate the ONNX `model` or, without one, the bundled policy `name`. Return its name in plans."""
        request = SetPolicyRequest(site=self.site, name=name, model=model, shadow=shadow)
        return self.call(AdminServiceStub(self.channel).SetPolicy, request).policy

    def roll_back_policy(self, *, shadow: bool = False) -> str:
        """Undo the last `set_policy`, and return the name of the policy that is then active."""
        request = RollBackPolicyRequest(site=self.site, shadow=shadow, request_id=uuid4().hex)
        return self.call(AdminServiceStub(self.channel).RollBackPolicy, request).policy

    def end_source(self, source: str) -> None:
        """Mark `source` as ended without a final batch, so that it is no longer reported as stale."""
        self.call(AdminServiceStub(self.channel).EndSource, EndSourceRequest(site=self.site, source=source))

    def hold_training(self, duration_s: float | None = None, reason: str = "") -> OperatorControls:
        """Let no round start for `duration_s` seconds or, if it is None, until `resume_training`."""
        request = HoldTrainingRequest(site=self.site, duration_s=duration_s, reason=reason)
        return self.call(AdminServiceStub(self.channel).HoldTraining, request).controls

    def resume_training(self) -> OperatorControls:
        """End the hold, if there is one."""
        request = ResumeTrainingRequest(site=self.site)
        return self.call(AdminServiceStub(self.channel).ResumeTraining, request).controls

    def schedule_maintenance(
        self,
        duration_s: float,
        devices: Iterable[str] = (),
        *,
        start_s: float | None = None,
        reason: str = "",
    ) -> OperatorControls:
        """Add a window for `devices` (empty: the whole site) from the Unix time `start_s` (None: now)."""
        request = ScheduleMaintenanceRequest(
            site=self.site, devices=devices, start_s=start_s, duration_s=duration_s, reason=reason
        )
        return self.call(AdminServiceStub(self.channel).ScheduleMaintenance, request).controls

    def end_maintenance(
        self, devices: Iterable[str] = (), *, include_scheduled: bool = False
    ) -> OperatorControls:
        """Remove the active windows of `devices`, or all of them if `devices` is empty."""
        request = EndMaintenanceRequest(site=self.site, devices=devices, include_scheduled=include_scheduled)
        return self.call(AdminServiceStub(self.channel).EndMaintenance, request).controls

    def remove_site(self) -> None:
        """Delete the site and all its stored state."""
        self.call(AdminServiceStub(self.channel).RemoveSite, RemoveSiteRequest(site=self.site))
