"""Runs the twin as a daemon's RAN and training server, over gRPC."""

import time
from collections.abc import Iterator
from dataclasses import replace

from airtakt.core.rounds import Plan, RoundOutcome
from airtakt.core.telemetry import Telemetry
from airtakt.wire.client import Client
from airtakt.wire.sensor_client import SensorClient
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.episode import LEAD_IN_S
from airtakt_twin.sim.factory import Factory
from airtakt_twin.sim.sensors.live import LiveSensors


def feed_rounds(
    scenario: Scenario, client: Client, seed: int = 0, speed: float = 0.0
) -> Iterator[tuple[Plan, RoundOutcome]]:
    """Register the scenario's devices, then execute the daemon's plans and yield each with its outcome.

    `speed` is in simulated seconds per wall-clock second; 0 disables pacing.
    """
    factory, sensors = Factory(scenario, seed), scenario.sensors
    client.update_inventory(
        [*factory.inventory, *sensors.inventory], sensor_classes=[sensors.to_sensor_class()]
    )
    live_sensors = LiveSensors(sensors, SensorClient(client), seed, LEAD_IN_S)
    # A unique epoch prevents the daemon from deduplicating against an earlier run's sequence numbers.
    epoch, start_s = time.time_ns(), time.monotonic()

    def send_batch(batch: Telemetry) -> None:
        if speed:
            time.sleep(max(start_s + factory.time_s / speed - time.monotonic(), 0))
        client.report(replace(live_sensors.add_deliveries(batch), epoch=epoch))

    send_batch(factory.run_idle(LEAD_IN_S))
    live_sensors.await_first_fit()
    while True:
        plan = client.start_round(
            replace(factory.request(), run=f"twin-{epoch}"),
            sleep=lambda duration_s: send_batch(factory.run_idle(duration_s)),
            clock=lambda: factory.time_s,
        )
        telemetry, outcome = factory.run_round(replace(plan, start_after_s=0))
        outcome = replace(outcome, delay_s=plan.start_after_s + outcome.delay_s)
        send_batch(telemetry)
        client.finish_round(outcome)
        yield plan, outcome
