"""A small site with analytically known metrics, and shared helpers for daemon tests."""

import time

import numpy as np
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.rounds import RoundOutcome, RoundRequest
from airtakt.core.telemetry import Deliveries, Packets, Radio, Telemetry

ARM = Device(name="arm", role=Role.URLLC, requirement=Requirement(delay_bound_s=0.01, survival_time_s=0.01))
PROBE = Device(name="probe", role=Role.SENSOR)
LEARNERS = [Device(name=f"cam-{number}", role=Role.LEARNER) for number in range(8)]
DEVICES = [ARM, PROBE, *LEARNERS]
NAMES = tuple(device.name for device in DEVICES)

DOWNTIME_S = 0.035
"""Per batch: from the deadline at 0.51 s to the arrival at 0.555 s, minus the survival time."""
PEAK_AGE_S = 0.12


def make_batch(number, source="gnb", epoch=0, start_s=None):
    """Return 1 s of telemetry: 100 URLLC packets (5 consecutive losses), 10 sensor samples, radio rows."""
    start_s = number if start_s is None else start_s
    packet_index, learners, sampled_s = np.arange(100), np.arange(len(LEARNERS)), start_s + np.arange(10) / 10
    return Telemetry(
        source=source,
        epoch=epoch,
        sequence=number,
        complete_until_s=start_s + 0.995,
        names=NAMES,
        packets=Packets(
            device=0 * packet_index,
            sequence=100 * number + packet_index,
            sent_s=start_s + packet_index / 100,
            delay_s=np.where((packet_index >= 50) & (packet_index < 55), np.nan, 0.005),
        ),
        radio=Radio(
            device=learners + 2,
            direction=0 * learners,
            end_s=np.full(len(learners), start_s + 0.99),
            interval_s=np.ones(len(learners)),
            cell=learners % 2 + 7,
            sinr_db=3.0 * learners,
        ),
        deliveries=Deliveries(device=[1] * 10, sampled_s=sampled_s, delivered_s=sampled_s + 0.02),
    )


def make_request(number, **changes):
    return RoundRequest(**{"run": "job", "round": number, "min_updates": 3} | changes)


def make_outcome(plan, delay_s=1.5):
    return RoundOutcome(
        run=plan.run, round=plan.round, delay_s=delay_s, counted=plan.devices[: plan.min_updates]
    )


def run_rounds(client, rounds):
    """Report one batch, then plan and finish a round, for each number in `rounds`. Return the plans."""
    plans = []
    for number in rounds:
        client.report(make_batch(number))
        plans.append(client.plan_round(make_request(number)))
        client.finish_round(make_outcome(plans[-1]))
    return plans


def wait_until(condition, timeout_s=30):
    """Poll `condition()` and return its first truthy value. Fails after `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"condition still false after timeout_s={timeout_s}"
        time.sleep(0.03)
    return value


def get_site_status(client):
    [site] = client.status().sites
    return site


def is_serving(client):
    response = HealthStub(client.channel).Check(HealthCheckRequest(), timeout=10)
    return response.status == response.SERVING
