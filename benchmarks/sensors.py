"""Speed and memory of sensor power: in process, over gRPC and on the command line."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from commands import run_airtakt
from scipy import optimize

from airtakt.cli.output import print_table
from airtakt.core.sensors.allocation import Samples
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.sensors.fleet import Fleet
from airtakt.core.telemetry import Telemetry
from airtakt.daemon.process import DaemonProcess
from airtakt.wire.sensor_client import SensorClient
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.sensors.live import LiveSensors
from airtakt_twin.sim.sensors.sampling import draw_gains_lin

RULES = ("default", "paper")
BATCH_SIZE = 1_000
SEED = 1


def measure_rows_per_s(call, rows, thread_count=1, duration_s=1.0):
    """Return the throughput of `call` in rows per wall-clock second."""

    def call_until_deadline(_):
        calls = 0
        while time.perf_counter() < start_s + duration_s:
            call(calls)
            calls += 1
        return calls

    start_s = time.perf_counter()
    with ThreadPoolExecutor(thread_count) as pool:
        calls = sum(pool.map(call_until_deadline, range(thread_count)))
    return calls * rows / (time.perf_counter() - start_s)


def solve_power_with_brentq_w(gain_lin, age_s, link):
    """Eq. 12 at Table I and Z = 0, solved with a general-purpose root finder."""

    def compute_derivative(nats):
        power_derivative = link.noise_w / gain_lin * np.exp(nats)
        return 63.1 * power_derivative - link.nat_airtime_s / nats**2 * (age_s + link.nat_airtime_s / nats)

    return link.noise_w / gain_lin * np.expm1(optimize.brentq(compute_derivative, 1e-3, 50))


def measure_decision_rates(allocator, names, thread_count=1, batch=BATCH_SIZE):
    """Return the formatted throughput of `allocate` and `allocate_indexed`."""
    rng = np.random.default_rng(SEED)
    gains_lin = draw_gains_lin(SensorSettings(), rng, (1, batch))[0]
    samples = Samples(queue_delay_s=rng.exponential(0.02, batch), gain_lin=gains_lin, gap_s=rng.random(batch))
    devices = rng.integers(len(names), size=(20, batch))
    groups = np.array(names)[devices].tolist()
    calls = (
        lambda call: allocator.allocate(groups[call % 20], samples),
        lambda call: allocator.allocate_indexed(names, devices[call % 20], samples),
    )
    return " / ".join(f"{measure_rows_per_s(call, batch, thread_count):,.0f}" for call in calls)


def measure_allocation(rule, sensor_count):
    settings = SensorSettings(rule=rule, count=sensor_count, bandwidth_hz=20e3 * sensor_count)
    names, fleet = settings.names, Fleet()
    fleet.set_classes([settings.to_sensor_class()])
    fleet.set_sensors(dict.fromkeys(names, ""))
    deliveries = LiveSensors(settings, fleet, SEED).advance(0.5)
    fleet.deliver(names, deliveries)
    fleet.fit_due_tables()
    batch = Telemetry(
        source="gateway", epoch=1, sequence=0, complete_until_s=0.5, names=names, deliveries=deliveries
    )
    row = [rule, f"{sensor_count:,}", measure_decision_rates(fleet, names)]
    with DaemonProcess() as daemon, daemon.create_client(timeout_s=60) as client:
        client.update_inventory(settings.inventory, sensor_classes=[settings.to_sensor_class()])
        start_s = time.perf_counter()
        client.report(batch)
        deliveries_per_s = len(deliveries) / (time.perf_counter() - start_s)
        while not daemon.get_metric("airtakt_sensor_table_fits_total"):
            time.sleep(0.2)
        sensors = SensorClient(client)
        row += [
            measure_decision_rates(sensors, names, *load)
            for load in ((1, BATCH_SIZE), (3, BATCH_SIZE), (1, 1))
        ]
        status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return [*row, f"{deliveries_per_s:,.0f}", f"{int(status.partition('VmHWM:')[2].split()[0]) / 1e3:.0f}"]


def measure_simulation(rule, packet_count):
    usage = run_airtakt("sensors", "paper", "--rule", rule, "--packets", str(packet_count))
    return [rule, f"{packet_count:,}", f"{usage.wall_s:.1f}", f"{usage.cpu_s:.1f}", f"{usage.peak_mb:.0f}"]


def main():
    for rule in RULES:
        measure_simulation(rule, 1)  # Compiles the kernel.
    rows = [
        measure_simulation(rule, packet_count) for rule in RULES for packet_count in (2_000_000, 20_000_000)
    ]
    print_table("airtakt sensors, with start-up", ("rule", "packets", "s", "CPU s", "peak MB"), rows)

    header = ("rule", "sensors", "library", "gRPC", "3 callers", "batches of 1", "deliveries/s", "daemon MB")
    rows = [measure_allocation(rule, sensor_count) for rule in RULES for sensor_count in (10_000, 100_000)]
    print_table(f"Decisions per second, in batches of {BATCH_SIZE:,}, by name / by index", header, rows)
    link = SensorClass().link
    brentq_rate = measure_rows_per_s(lambda _: solve_power_with_brentq_w(1e-8, 0.1, link), 1)
    print(f"Eq. 12 by SciPy's brentq: {brentq_rate:,.0f} per second")


if __name__ == "__main__":
    main()
