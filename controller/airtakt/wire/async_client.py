"""The typed client for asyncio."""

import asyncio
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from airtakt.core.inventory import Device
from airtakt.core.rounds import Plan, RoundOutcome, RoundRequest
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.telemetry import Telemetry
from airtakt.v1.controller_pb2_grpc import ControllerServiceStub
from airtakt.v1.inventory_pb2 import ListDevicesRequest
from airtakt.v1.inventory_pb2_grpc import InventoryServiceStub
from airtakt.v1.status_pb2 import GetStatusRequest, GetStatusResponse
from airtakt.v1.status_pb2_grpc import StatusServiceStub
from airtakt.v1.telemetry_pb2 import Receipt, ReportTelemetryRequest
from airtakt.v1.telemetry_pb2_grpc import TelemetryServiceStub
from airtakt.wire import convert
from airtakt.wire.connection import AsyncConnection
from airtakt.wire.round_start import RoundWait

if TYPE_CHECKING:
    from airtakt.v1.controller_pb2_grpc import ControllerServiceAsyncStub
    from airtakt.v1.telemetry_pb2_grpc import TelemetryServiceAsyncStub


class AsyncClient(AsyncConnection):
    """The application RPCs of `Client`, for asyncio. Create it inside the running event loop."""

    @cached_property
    def _controller_stub(self) -> "ControllerServiceAsyncStub":
        return ControllerServiceStub(self.channel)

    @cached_property
    def _telemetry_stub(self) -> "TelemetryServiceAsyncStub":
        return TelemetryServiceStub(self.channel)

    async def update_inventory(
        self,
        put: Iterable[Device] = (),
        remove: Iterable[str] = (),
        sensor_classes: Iterable[SensorClass] = (),
        remove_sensor_classes: Iterable[str] = (),
    ) -> int:
        """Atomically add, replace and remove devices and sensor classes. Return the new device count."""
        request = convert.encode_change(put, remove, sensor_classes, remove_sensor_classes, self.site)
        return (await self.call(InventoryServiceStub(self.channel).UpdateInventory, request)).device_count

    async def devices(self) -> list[Device]:
        """Return the site's devices."""
        request = ListDevicesRequest(site=self.site)
        response = await self.call(InventoryServiceStub(self.channel).ListDevices, request)
        return list(map(convert.decode_device, response.devices))

    async def report(self, batch: Telemetry) -> Receipt:
        """Send one batch, and return its receipt once it is ingested."""
        request = ReportTelemetryRequest(site=self.site, batch=convert.encode_telemetry(batch))
        return (await self.call(self._telemetry_stub.ReportTelemetry, request)).receipt

    async def plan_round(self, request: RoundRequest) -> Plan:
        """Return the plan for a round. A repeated request returns the same plan."""
        message = convert.encode_request(request, self.site)
        return convert.decode_plan((await self.call(self._controller_stub.PlanRound, message)).plan)

    async def start_round(self, request: RoundRequest, *, waited_s: float = 0.0) -> Plan:
        """Plan a round, wait until it may start, and return its plan. See `Client.start_round`."""
        message, wait = convert.encode_request(request, self.site), RoundWait(self.site, waited_s)
        message.calls_start_round = True
        wait.set_plan(convert.decode_plan((await self.call(self._controller_stub.PlanRound, message)).plan))
        while wait.sleep_s is not None:
            await asyncio.sleep(wait.sleep_s)
            wait.apply_response(await self.call(self._controller_stub.StartRound, wait.make_request()))
        return wait.plan

    async def finish_round(self, outcome: RoundOutcome) -> float:
        """Report the outcome of a planned round, and return its reward."""
        message = convert.encode_outcome(outcome, self.site)
        return (await self.call(self._controller_stub.FinishRound, message)).reward

    async def status(self) -> GetStatusResponse:
        """Return the status of this site or, if the site name is empty, of every site."""
        return await self.call(StatusServiceStub(self.channel).GetStatus, GetStatusRequest(site=self.site))
