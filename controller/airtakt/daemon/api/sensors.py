"""SensorService handlers, and background fitting of power tables."""

import asyncio
from collections.abc import Callable, Mapping
from weakref import WeakSet

import structlog

from airtakt.core.errors import InputError
from airtakt.core.sensors.allocation import Samples
from airtakt.core.sensors.classes import DEFAULT_CLASS
from airtakt.core.sensors.fleet import Fleet
from airtakt.core.sensors.group import SensorGroup
from airtakt.core.sensors.tail import TailSummaries
from airtakt.v1 import sensors_pb2 as pb
from airtakt.wire.columns import read_columns, read_table, write_columns
from airtakt.wire.sensors import encode_class, encode_power_table, encode_tail_model

REFIT_PERIOD_S = 0.5

log = structlog.get_logger()


def allocate_power(fleet: Fleet, request: pb.AllocatePowerRequest) -> pb.AllocatePowerResponse:
    """Return the transmit power in W for each sample. Raises `InputError` for invalid rows."""
    columns, response = read_columns(request), pb.AllocatePowerResponse(numbering=fleet.numbering)
    sensor_numbers = columns.pop("sensor_numbers", None)
    samples = Samples(**columns)
    if sensor_numbers is None:
        sensor_numbers = fleet.get_sensor_numbers(request.sensors[:], len(samples))
        write_columns({"sensor_numbers": sensor_numbers}, response)
        power_w, feasible = fleet.allocate_resolved(sensor_numbers, samples)
    elif request.sensors:
        raise InputError("the request has both sensors and sensor_numbers; set only one")
    else:
        power_w, feasible = fleet.allocate_by_number(sensor_numbers, request.numbering, samples)
    response.infeasible_rows.extend((~feasible).nonzero()[0].tolist())
    write_columns({"power_w": power_w}, response)
    return response


def get_power_table(fleet: Fleet, request: pb.GetPowerTableRequest) -> pb.GetPowerTableResponse:
    """Return the current power table of a sensor class. Raises `InputError` if it has none."""
    return encode_power_table(fleet.power_table(request.sensor_class or DEFAULT_CLASS))


def exchange_tails(fleet: Fleet, request: pb.ExchangeTailsRequest) -> pb.ExchangeTailsResponse:
    """Store the sensors' tail summaries and return each class's model. Raises `InputError`."""
    models = fleet.exchange_tails(request.sensors[:], read_table(TailSummaries, request))
    return pb.ExchangeTailsResponse(models=[encode_tail_model(name, model) for name, model in models.items()])


def get_class_statuses(fleet: Fleet) -> list[pb.SensorClassStatus]:
    """Return the status of each sensor class that has sensors."""
    return [
        pb.SensorClassStatus(
            name=name,
            rule=encode_class(group.spec).rule,
            sensors=group.sensors,
            deliveries=int(group.counters.deliveries),
            table_version=group.version,
            out_of_reach=group.out_of_reach,
            peak_age_s=group.counters.mean_peak_age_s,
            violation_rate=group.counters.violation_rate,
            power_w=group.counters.mean_power_w,
        )
        for name, group in fleet.groups.items()
        if group.sensors
    ]


async def refit_periodically(get_fleets: Callable[[], Mapping[str, Fleet]]) -> None:
    """Fit due power tables, one at a time on a worker thread, and log infeasible limits, until cancelled."""
    logged_infeasible_counts: dict[SensorGroup, float] = {}
    missing_gains_logged: WeakSet[SensorGroup] = WeakSet()
    while True:
        await asyncio.sleep(REFIT_PERIOD_S)
        groups = [
            (site, group)
            for site, fleet in get_fleets().items()
            for group in fleet.groups.values()
            if group.sensors
        ]
        logged_infeasible_counts = {group: logged_infeasible_counts.get(group, 0) for _, group in groups}
        for site, group in groups:
            class_log = log.bind(site=site, sensor_class=group.spec.name)
            await _refit_table(group, class_log)
            if group.lacks_gains and group not in missing_gains_logged:
                missing_gains_logged.add(group)
                class_log.warning("no power table can be fitted; report gain_lin with each delivery")
            # Deep fades cause a few infeasible decisions, so log only when their count doubles.
            if group.counters.infeasible > 2 * logged_infeasible_counts[group]:
                logged_infeasible_counts[group] = group.counters.infeasible
                class_log.warning(
                    "no feasible power for some samples",
                    infeasible=int(group.counters.infeasible),
                    decisions=int(group.counters.decisions),
                )


async def _refit_table(group: SensorGroup, class_log: structlog.typing.FilteringBoundLogger) -> None:
    previous_out_of_reach = group.out_of_reach
    if (job := group.make_due_fit_job()) is None:
        return
    try:
        group.install(await asyncio.to_thread(job.run))
    except Exception:
        class_log.exception("power table fit failed; keeping the previous table")
    if group.out_of_reach and group.out_of_reach != previous_out_of_reach:
        class_log.warning(
            "sensor limits are infeasible at max_power_w; increase the class's bandwidth_hz or its limits",
            limits=group.out_of_reach,
        )
    elif previous_out_of_reach and not group.out_of_reach:
        class_log.info("sensor limits are feasible again")
