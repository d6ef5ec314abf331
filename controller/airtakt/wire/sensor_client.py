"""The typed SensorService client. It mirrors `Fleet`, so a sensor gateway can use either."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from airtakt.core.arrays import Ints
from airtakt.core.errors import InputError
from airtakt.core.sensors.allocation import Allocation, Samples, TableOffer, validate_indices
from airtakt.core.sensors.classes import DEFAULT_CLASS
from airtakt.core.sensors.tail import TailModel, TailSummaries
from airtakt.v1.sensors_pb2 import (
    AllocatePowerRequest,
    AllocatePowerResponse,
    ExchangeTailsRequest,
    GetPowerTableRequest,
)
from airtakt.v1.sensors_pb2_grpc import SensorServiceStub
from airtakt.wire.call_stream import CallStream
from airtakt.wire.columns import read_columns, write_columns, write_table
from airtakt.wire.connection import Connection
from airtakt.wire.sensors import decode_power_table, decode_tail_model


class _SensorNumberCache(NamedTuple):
    """The daemon's number for each of `names`, or -1 until a response has provided it."""

    names: tuple[str, ...]
    numbering: int
    numbers: Ints


class SensorClient:
    """Raises the exceptions listed for `Connection`. Report deliveries as telemetry, through `Client`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = SensorServiceStub(connection.channel)
        self._allocation_calls = CallStream(connection, self._stub.AllocatePower, self._stub.StreamPower)
        self._number_cache = _SensorNumberCache((), 0, np.zeros(0, np.int32))
        self._numbers_by_name: tuple[int, dict[str, int]] = 0, {}
        """A numbering, and the sensor numbers that responses have provided under it."""

    def allocate(self, sensors: Sequence[str], samples: Samples) -> Allocation:
        """Return the transmit power in W for each sample. `sensors` names each row's sensor.

        Once responses have provided the numbers of all `sensors`, the request carries those instead of names.
        """
        numbering, numbers_by_name = self._numbers_by_name
        if len(sensors) > 1:
            with suppress(KeyError, InputError):  # The retry by name either succeeds or reports the cause.
                numbers = array("i", itemgetter(*sensors)(numbers_by_name))
                return self._allocate_by_number(numbers, numbering, samples)
        response = self._request_allocation(AllocatePowerRequest(sensors=sensors), samples)
        if response.numbering != numbering:
            _, numbers_by_name = self._numbers_by_name = response.numbering, {}
        pairs = zip(sensors, response.sensor_numbers[:], strict=True)
        numbers_by_name.update(
            filter(lambda pair: pair[1] >= 0, pairs) if response.infeasible_rows else pairs
        )
        return _decode_allocation(response)

    def allocate_indexed(self, names: tuple[str, ...], device: ArrayLike, samples: Samples) -> Allocation:
        """Like `allocate`, with `device` as each row's index into `names`.

        Faster while `names` is unchanged.
        """
        names = tuple(names)  # A list could be mutated after it is cached.
        device, cache = validate_indices(device, names, samples), self._number_cache
        same_names = cache.names is names or cache.names == names
        if same_names and ((numbers := cache.numbers[device]) >= 0).all():
            with suppress(InputError):  # The retry by name either succeeds or reports the cause.
                return self._allocate_by_number(numbers, cache.numbering, samples)
        response = self._request_allocation(
            AllocatePowerRequest(sensors=[names[index] for index in device.tolist()]), samples
        )
        if not same_names or cache.numbering != response.numbering:
            cache = self._number_cache = _SensorNumberCache(
                names, response.numbering, np.full(len(names), -1, np.int32)
            )
        cache.numbers[device] = read_columns(response).get("sensor_numbers", ())
        return _decode_allocation(response)

    def power_table(self, sensor_class: str = DEFAULT_CLASS) -> TableOffer:
        """Return the current power table of `sensor_class`, for sensors to apply locally."""
        request = GetPowerTableRequest(site=self._connection.site, sensor_class=sensor_class)
        return decode_power_table(self._connection.call(self._stub.GetPowerTable, request))

    def exchange_tails(self, sensors: Sequence[str], summaries: TailSummaries) -> dict[str, TailModel]:
        """Replace the summaries of `sensors`, and return the tail model of each class that has one."""
        request = ExchangeTailsRequest(site=self._connection.site, sensors=sensors)
        write_table(summaries, request)
        return {
            model.sensor_class: decode_tail_model(model)
            for model in self._connection.call(self._stub.ExchangeTails, request).models
        }

    def _allocate_by_number(self, numbers: ArrayLike, numbering: int, samples: Samples) -> Allocation:
        request = AllocatePowerRequest(numbering=numbering)
        write_columns({"sensor_numbers": numbers}, request)
        return _decode_allocation(self._request_allocation(request, samples))

    def _request_allocation(self, request: AllocatePowerRequest, samples: Samples) -> AllocatePowerResponse:
        request.site = self._connection.site
        write_table(samples, request)
        return self._allocation_calls.call(request)


def _decode_allocation(response: AllocatePowerResponse) -> Allocation:
    power_w = read_columns(response).get("power_w", np.zeros(0))
    feasible = np.ones(len(power_w), bool)
    feasible[response.infeasible_rows[:]] = False
    return Allocation(power_w, feasible)
