import math
import time

import numpy as np
import pytest
from scipy.interpolate import interpn

from airtakt.core.errors import InputError
from airtakt.core.inventory import Device, Role
from airtakt.core.sensors.allocation import Samples
from airtakt.core.sensors.classes import SensorClass
from airtakt.core.sensors.fleet import Fleet
from airtakt.core.sensors.summary import summarise
from airtakt.core.sensors.tail import TailSummaries
from airtakt.core.telemetry import Deliveries, Telemetry
from airtakt.daemon.process import DaemonProcess
from airtakt.v1 import sensors_pb2
from airtakt.v1.sensors_pb2_grpc import SensorServiceStub
from airtakt.wire.sensor_client import SensorClient
from airtakt.wire.sensors import decode_class, encode_class
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.sensors import live
from airtakt_twin.sim.sensors.live import LiveSensors

RNG = np.random.default_rng(0)
SAMPLES = Samples(
    queue_delay_s=RNG.uniform(0, 0.25, 50),
    gain_lin=10 ** RNG.uniform(-15, -6, 50),
    gap_s=RNG.uniform(0, 0.5, 50),
)


def make_batch_until(until_s, **contents):
    return Telemetry(source="gateway", epoch=1, sequence=until_s, complete_until_s=until_s, **contents)


def wait_for_daemon(daemon, condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s, daemon.read_log()
        time.sleep(0.1)


def wait_for_fit(daemon):
    wait_for_daemon(daemon, lambda: daemon.get_metric("airtakt_sensor_table_fits_total"))


def compute_reference_power_w(table, gap_s, queue_s, gain_lin):
    shape = (table.layers, table.rows, table.columns)
    column = (10 * math.log10(gain_lin) - table.first_gain_db) / table.gain_step_db
    coordinates = np.clip(
        [gap_s / table.gap_step_s, queue_s / table.queue_step_s, column], 0, np.subtract(shape, 1)
    )
    (target_airtime_s,) = interpn(
        [np.arange(size) for size in shape], np.reshape(table.airtime_s, shape), coordinates
    )
    if table.keeps_deadline:
        target_airtime_s = min(target_airtime_s, table.deadline_s - queue_s)
    if target_airtime_s <= table.nat_airtime_s / 700:
        return table.max_power_w
    return min(
        table.noise_w / gain_lin * math.expm1(table.nat_airtime_s / target_airtime_s), table.max_power_w
    )


def test_daemon_allocation_matches_in_process_fleet(daemon):
    settings = SensorSettings(age_exponent=2, age_cost_limit=0.02)
    names, fleet = settings.names, Fleet()
    fleet.set_classes([settings.to_sensor_class()])
    fleet.set_sensors(dict.fromkeys(names, ""))
    with daemon.create_client() as client:
        sensors = SensorClient(client)
        client.update_inventory(settings.inventory, sensor_classes=[settings.to_sensor_class()])
        assert sensors.power_table().version == 0
        assert daemon.get_metric("airtakt_sensor_mean_age_seconds") is None

        summaries = summarise(np.random.default_rng(0).random((50, 1000)))
        models = fleet.exchange_tails(names, summaries)
        assert sensors.exchange_tails(names, summaries) == sensors.exchange_tails(names, summaries) == models
        assert sensors.exchange_tails([], TailSummaries())["default"].exceedances == 500

        batch = LiveSensors(settings, sensors, seed=0).add_deliveries(make_batch_until(5))
        client.report(batch)
        client.report(batch)
        fleet.deliver(names, batch.deliveries)
        fleet.fit_due_tables()
        wait_for_fit(daemon)

        expected = fleet.allocate(names, SAMPLES)
        for _ in range(2):
            power_w, feasible = sensors.allocate(names, SAMPLES)
            assert power_w == pytest.approx(expected.power_w, rel=1e-6)
            assert feasible.tolist() == expected.feasible.tolist()
        device = np.arange(50)[::-1]
        for allocator in (fleet, sensors, sensors):
            assert allocator.allocate_indexed(names[::-1], device, SAMPLES).power_w == pytest.approx(power_w)
        assert not len(sensors.allocate([], Samples()).power_w)

        table = SensorServiceStub(client.channel).GetPowerTable(sensors_pb2.GetPowerTableRequest())
        rows = zip(SAMPLES.gap_s, SAMPLES.queue_delay_s, SAMPLES.gain_lin, strict=True)
        assert [compute_reference_power_w(table, *row) for row in rows] == pytest.approx(power_w, rel=1e-9)

    deliveries = batch.deliveries
    peaks_s = np.concatenate(
        [
            sensor_rows.delivered_s[1:] - sensor_rows.sampled_s[:-1]
            for sensor_rows in (deliveries.take(deliveries.device == k) for k in range(50))
        ]
    )
    assert daemon.get_metric("airtakt_sensor_peak_age_seconds_sum") == pytest.approx(peaks_s.sum())
    assert daemon.get_metric("airtakt_sensor_peak_age_seconds_bucket", le="0.2") == (peaks_s <= 0.2).sum()
    assert daemon.get_metric("airtakt_sensor_mean_power_watts") == pytest.approx(deliveries.power_w.mean())
    assert daemon.get_metric("airtakt_sensor_infeasible_decisions_total") == 4 * (~feasible).sum() > 0


def test_infeasible_load_is_reported_in_response_log_and_metric(daemon):
    steps = np.arange(1000)
    overload = Deliveries(
        device=0 * steps, sampled_s=steps / 1000, delivered_s=(steps + 1) / 40, gain_lin=[1e-8] * 1000
    )
    with daemon.create_client() as client:
        client.update_inventory([Device(name="lidar", role=Role.SENSOR)])
        client.report(make_batch_until(30, names=("lidar",), deliveries=overload))
        wait_for_fit(daemon)
        sensors = SensorClient(client)
        assert not sensors.allocate(["lidar"], Samples(queue_delay_s=[0], gain_lin=[1e-8])).feasible[0]
        assert "queue_delay" in sensors.power_table().out_of_reach
    assert daemon.get_metric("airtakt_sensor_limit_out_of_reach", limit="queue_delay") == 1
    assert "increase the class's bandwidth_hz" in daemon.read_log()


def test_twin_waits_for_first_table_fit(daemon, monkeypatch):
    monkeypatch.setattr(live, "_FIT_PATIENCE_S", 60)
    settings = SensorSettings()
    with daemon.create_client() as client:
        client.update_inventory(settings.inventory)
        sensors = LiveSensors(settings, SensorClient(client), seed=0, first_report_s=2)
        client.report(first := sensors.add_deliveries(make_batch_until(2)))
        sensors.await_first_fit()
        later = sensors.advance(30)
    assert len(first.deliveries) < 400
    assert later.power_w.mean() < 25e-6 < first.deliveries.power_w.mean()


def test_deliveries_without_gains_log_a_warning(daemon):
    steps = np.arange(300)
    without_gains = Deliveries(device=0 * steps, sampled_s=steps / 10, delivered_s=steps / 10 + 0.04)
    with daemon.create_client() as client:
        client.update_inventory([Device(name="a", role=Role.SENSOR)])
        client.report(make_batch_until(30, names=("a",), deliveries=without_gains))
        wait_for_daemon(daemon, lambda: "report gain_lin" in daemon.read_log())
        assert SensorClient(client).power_table().version == 0


def test_invalid_requests_are_rejected_without_side_effects(daemon):
    with daemon.create_client() as client:
        client.update_inventory(
            [Device(name="a", role=Role.SENSOR)], sensor_classes=[SensorClass(rule="paper")]
        )
        stub = SensorServiceStub(client.channel)
        numbering = client.call(stub.AllocatePower, sensors_pb2.AllocatePowerRequest()).numbering
        numbered = {"numbering": numbering, "queue_delay_s": [0]}
        for columns, message in [
            ({"sensors": ["a"], "queue_delay_s": [math.inf]}, "queue_delay_s is inf"),
            ({"sensors": ["a"], "queue_delay_s": [0], "gain_lin": [1, 1]}, "one value a row"),
            ({"sensors": ["b"], "queue_delay_s": [0]}, "no sensor 'b'"),
            (numbered | {"sensor_numbers": [1]}, "of sensor 1, but there are 1"),
            (numbered | {"sensor_numbers": [-1]}, "of sensor -1"),
            (numbered | {"sensor_numbers": [0, 0]}, "there are 1 rows"),
            (numbered | {"sensor_numbers": [0], "sensors": ["a"]}, "set only one"),
            ({"sensor_numbers": [0], "queue_delay_s": [0]}, "ask by name"),
        ]:
            with pytest.raises(InputError, match=message):
                client.call(stub.AllocatePower, sensors_pb2.AllocatePowerRequest(**columns))
        with pytest.raises(InputError, match="has no table"):
            SensorClient(client).power_table()
    assert daemon.get_metric("airtakt_sensor_decisions_total") == 0


def test_sensor_indices_stay_valid_after_inventory_change_and_restart(tmp_path):
    def add_sensor(name, max_power_w):
        spec = SensorClass(name=name, rule="max-power", max_power_w=max_power_w)
        client.update_inventory(
            [Device(name=name, role=Role.SENSOR, sensor_class=name)], sensor_classes=[spec]
        )

    def allocate_powers_w(names, device):
        return sensors.allocate_indexed(
            names, device, Samples(queue_delay_s=[0] * len(device))
        ).power_w.tolist()

    def get_rejection_count():
        return daemon.get_metric("airtakt_calls_total", method="AllocatePower", code="INVALID_ARGUMENT")

    names = ("c", "b", "nobody")
    with DaemonProcess(state_dir=tmp_path) as daemon, daemon.create_client() as client:
        sensors = SensorClient(client)
        add_sensor("b", 2)
        add_sensor("c", 3)
        assert [allocate_powers_w(names, device) for device in ([], [0], [0, 1], [1, 1, 0])] == [
            [],
            [3],
            [3, 2],
            [2, 2, 3],
        ]
        add_sensor("a", 1)  # Shifts every sensor number.
        assert allocate_powers_w(names, [0, 1]) == allocate_powers_w(names, [0, 1]) == [3, 2]
        assert get_rejection_count() == 1
        daemon.stop()

        with DaemonProcess(state_dir=tmp_path, listen=daemon.address) as daemon:
            assert allocate_powers_w(names, [1, 0]) == [2, 3]
            assert get_rejection_count() is None
            assert allocate_powers_w(("a", "c", "b"), [0, 1]) == [1, 3]
            for device, message in (
                ([2], "no sensor 'nobody'"),
                ([-1], "count from 0"),
                ([0.5], "whole number"),
            ):
                with pytest.raises(InputError, match=message):
                    allocate_powers_w(names, device)


def test_sensor_class_round_trips_and_defaults_to_table_i():
    spec = SensorClass(name="x", rule="long-run", objective="energy", estimator="selected", v_per_mw=0)
    assert decode_class(encode_class(spec)) == spec
    assert decode_class(sensors_pb2.SensorClass(name="x")) == SensorClass(name="x")
    with pytest.raises(InputError, match="rule is 9"):
        decode_class(sensors_pb2.SensorClass(name="x", rule=9))


def test_classes_and_sensors_can_be_removed(client, shared_daemon, airtakt):
    classes = [SensorClass(name=name) for name in ("ovens", "fans")]
    devices = [Device(name=name, role=Role.SENSOR, sensor_class="ovens") for name in "ab"]
    client.update_inventory([*devices, Device(name="c", role=Role.SENSOR)], sensor_classes=classes)
    sensors, samples = SensorClient(client), Samples(queue_delay_s=[0, 0], gain_lin=[1e-8, 1e-8])
    assert sensors.allocate(["a", "c"], samples).feasible.all()

    client.update_inventory(remove_sensor_classes=["fans"])
    command = ["devices", "--remove-class", "ovens", "--to", shared_daemon.address, "--site", client.site]
    assert "still has sensors" in airtakt(*command).stderr
    assert airtakt(*command, "--remove", "a", "--remove", "b").returncode == 0
    assert [spec.name for spec in client.list_sensor_classes()] == ["default"]
    for _ in range(2):
        assert sensors.allocate(["a", "c"], samples).feasible.tolist() == [False, True]
        assert sensors.allocate_indexed(("a", "c"), [0, 1], samples).feasible.tolist() == [False, True]


def test_rapid_calls_use_a_stream_that_survives_errors_and_restarts(start_daemon, tmp_path, monkeypatch):
    monkeypatch.setattr("airtakt.wire.call_stream.MIN_CALLS_TO_STREAM", 0)
    daemon, samples = start_daemon(state_dir=tmp_path / "state"), Samples(queue_delay_s=[0, 0])
    with daemon.create_client(retry_for_s=30) as client:
        sensors = SensorClient(client)

        def add_sensor(name, power_w):
            device = Device(name=name, role=Role.SENSOR, sensor_class=name)
            client.update_inventory([device], sensor_classes=[SensorClass(name=name, max_power_w=power_w)])

        def assert_powers():
            for names, expected_w in [("bc", [2, 3]), ("cb", [3, 2])] * 2:
                assert sensors.allocate(list(names), samples).power_w.tolist() == expected_w

        add_sensor("b", 2)
        add_sensor("c", 3)
        assert_powers()
        assert daemon.get_metric("airtakt_calls_total", method="StreamPower", code="OK") == 4
        add_sensor("a", 1)  # Shifts every sensor number.
        assert_powers()
        daemon.stop()
        start_daemon(state_dir=tmp_path / "state", listen=daemon.address)
        assert_powers()


def test_dead_sensors_are_named_up_to_the_device_limit(start_daemon, airtakt):
    daemon, names = start_daemon("metrics.max_devices = 2"), ("alive", "early", "late", "never")
    device = np.repeat([0, 1, 2], [100, 10, 50])
    sampled_s = 60.0 * np.concatenate([np.arange(count) for count in (100, 10, 50)])
    deliveries = Deliveries(device=device, sampled_s=sampled_s, delivered_s=sampled_s + 1)
    with daemon.create_client() as client:
        client.update_inventory([Device(name=name, role=Role.SENSOR) for name in names])
        client.report(
            Telemetry(
                source="gateway",
                epoch=1,
                sequence=0,
                complete_until_s=6_000,
                final=True,
                names=names,
                deliveries=deliveries,
            )
        )
        [status] = client.status().sites
        assert [(sensor.name, sensor.silent_s) for sensor in status.dead_sensors] == [
            ("never", 0),
            ("early", 5_459),
        ]
        assert status.dead_sensor_count == daemon.get_metric("airtakt_dead_sensors") == 3
        assert [daemon.get_metric("airtakt_sensor_dead", device=name) for name in names] == [None, 1, None, 1]
        assert "5459 s ago" in airtakt("status", "--to", daemon.address).stdout
        client.schedule_maintenance(60, ["early", "never"])
        assert [sensor.name for sensor in client.status().sites[0].dead_sensors] == ["late"]
