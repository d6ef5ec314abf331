from copy import deepcopy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airtakt.core.errors import InputError, LimitError
from airtakt.core.sensors.allocation import Samples
from airtakt.core.sensors.classes import Objective, Rule, SensorClass
from airtakt.core.sensors.fleet import Fleet
from airtakt.core.sensors.names import NameIndex
from airtakt.core.sensors.summary import summarise
from airtakt.core.telemetry import Deliveries
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.sensors.live import LiveSensors

pytestmark = pytest.mark.filterwarnings("error")
NAMES = ("a", "b")
nan = float("nan")


def make_fleet(names=NAMES, **spec):
    fleet = Fleet()
    fleet.set_classes([SensorClass(**spec)])
    fleet.set_sensors(dict.fromkeys(names, ""))
    return fleet


def deliver_samples(fleet, *times_s, device=0):
    sampled_s, delivered_s = np.reshape(times_s, (-1, 2)).T
    fleet.deliver(
        NAMES, Deliveries(device=[device] * len(times_s), sampled_s=sampled_s, delivered_s=delivered_s)
    )
    return fleet.groups["default"].counters


def test_age_follows_the_sawtooth():
    # From 1 to 4 the age rises from 1 to 4, and from 4 to 5 from 2 to 3.
    counters = deliver_samples(make_fleet(), (0, 1), (2, 4), (3, 5))
    assert counters.mean_peak_age_s == 3.5
    assert counters.mean_age_s == (3 * 2.5 + 1 * 2.5) / 4
    assert counters.queue_delay_s == 1  # The third sample waited from 3 to 4.
    assert counters.violations == 1
    assert counters.mean_power_w is None


def test_age_is_unknown_before_the_second_delivery():
    counters = deliver_samples(make_fleet(), (0, 1))
    assert (counters.mean_peak_age_s, counters.mean_age_s) == (None, None)


@given(st.permutations([(0, 1), (2, 4), (2, 4), (3, 5), (2.5, 6), (8, 7)]))
def test_duplicate_reordered_and_invalid_reports_are_ignored(reports):
    counters = deliver_samples(make_fleet(), *reports)
    assert (counters.deliveries, counters.ignored, counters.mean_peak_age_s) == (3, 3, 3.5)


def test_a_report_repeated_in_the_next_batch_counts_once():
    fleet = make_fleet()
    deliver_samples(fleet, (0, 1), (2, 4))
    counters = deliver_samples(fleet, (2, 4), (3, 5))
    assert (counters.deliveries, counters.ignored, counters.mean_peak_age_s) == (3, 1, 3.5)


def test_a_backward_clock_step_resets_the_age():
    fleet = make_fleet()
    deliver_samples(fleet, (1000, 1001))
    counters = deliver_samples(fleet, (0, 1), (2, 4))
    assert (counters.peak_count, counters.mean_peak_age_s) == (1, 4)


def test_zero_interarrival_time_is_valid():
    assert deliver_samples(make_fleet(), (0, 1), (0, 2)).mean_peak_age_s == 2


def test_max_age_includes_stale_sensors():
    fleet = make_fleet()
    deliver_samples(fleet, (0, 1))
    deliver_samples(fleet, (59, 60), device=1)
    assert fleet.compute_max_age_s(fleet.groups["default"]) == 60


@given(st.lists(st.tuples(st.integers(0, 1), st.floats(0.01, 1), st.booleans()), min_size=1, max_size=30))
def test_backlog_matches_eq_9_for_any_batching(steps):
    fleet, now_s, pending = make_fleet(rule="paper"), 0.0, []
    last_s, backlog = [None, None], [0.0, 0.0]
    for index, (sensor, gap_s, flush) in enumerate(steps, 1):
        now_s += gap_s
        if last_s[sensor] is not None:
            backlog[sensor] = max(backlog[sensor] + now_s + 0.005 - last_s[sensor] - 0.25, 0)
        last_s[sensor] = now_s
        pending.append((sensor, now_s))
        if flush or index == len(steps):
            device, sampled_s = np.transpose(pending)
            fleet.deliver(
                NAMES, Deliveries(device=device, sampled_s=sampled_s, delivered_s=sampled_s + 0.005)
            )
            pending = []
    assert fleet.export_state()["sensors"]["backlog"] == pytest.approx(backlog)


@pytest.mark.parametrize("rule", Rule)
def test_an_unusable_gain_gets_full_power_and_is_not_feasible(rule):
    samples = Samples(queue_delay_s=[0, 0, 0.3, 0], gain_lin=[0, nan, 1e-8, 1e-8])
    power_w, feasible = make_fleet(rule=rule).allocate(["a"] * 4, samples)
    assert power_w[:3].tolist() == [0.01] * 3
    assert feasible.tolist() == [False, False, False, True]


def test_a_negative_or_unknown_gap_counts_as_zero():
    samples = Samples(queue_delay_s=[0.01] * 3, gain_lin=[1e-8] * 3, gap_s=[0, -5, nan])
    assert len(set(make_fleet(rule="paper").allocate(["a"] * 3, samples).power_w)) == 1


@pytest.mark.parametrize(
    ("names", "columns", "message"),
    [
        (["a"], {"queue_delay_s": [0], "gain_lin": [-80]}, "gain_lin is -80"),
        (["a"], {"queue_delay_s": [0], "gain_lin": [np.inf]}, "gain_lin is inf"),
        (["a"], {"queue_delay_s": [nan]}, "queue_delay_s is nan"),
        (["a", "b"], {"queue_delay_s": [0]}, "2 sensor names but 1 rows"),
        (["c"], {"queue_delay_s": [0]}, "no sensor 'c'"),
    ],
)
def test_invalid_request_errors_name_the_cause(names, columns, message):
    with pytest.raises(InputError, match=message):
        make_fleet().allocate(names, Samples(**columns))


@given(st.lists(st.text(max_size=2), unique=True), st.lists(st.text(max_size=2)))
def test_name_index_matches_list_index(known, others):
    queries = others + known[::-2]
    expected = [known.index(name) if name in known else -1 for name in queries]
    assert deepcopy(NameIndex(tuple(known))).find(queries).tolist() == expected


def test_rejected_update_leaves_state_unchanged():
    fleet = Fleet()
    fleet.set_classes([SensorClass(name="slow")])
    fleet.set_sensors({"a": "slow"})
    with pytest.raises(InputError, match="unknown class 'fast'"):
        fleet.set_sensors({"b": "fast"})
    with pytest.raises(InputError, match="still has sensors"):
        fleet.set_classes([])
    with pytest.raises(LimitError):
        fleet.set_classes(SensorClass(name=str(number)) for number in range(64))
    assert {name: group.sensors for name, group in fleet.groups.items()} == {"default": 0, "slow": 1}


def test_each_class_has_its_own_rule_and_counters():
    fleet = Fleet()
    fleet.set_classes([SensorClass(name="loud", rule="max-power", max_power_w=0.2)])
    fleet.set_sensors({"a": "", "b": "loud"})
    power_w = fleet.allocate(["b", "a", "b"], Samples(queue_delay_s=[0] * 3, gain_lin=[1e-8] * 3)).power_w
    assert power_w[0] == power_w[2] == 0.2 > 0.01 > power_w[1]
    fleet.deliver(NAMES, Deliveries(device=[0, 1, 0, 1], sampled_s=[0, 0, 1, 5], delivered_s=[1, 1, 2, 6]))
    assert [group.counters.mean_peak_age_s for group in fleet.groups.values()] == [2, 6]


@pytest.mark.parametrize("rule", [Rule.DEFAULT, Rule.PAPER])
def test_restored_fleet_matches_the_original(rule):
    sensor_settings = SensorSettings(rule=rule, age_cost_limit=0.16)
    names, original = sensor_settings.names, make_fleet(sensor_settings.names, rule=rule, age_cost_limit=0.16)
    sensors = LiveSensors(sensor_settings, original, seed=0)
    original.deliver(names, sensors.advance(2))
    original.exchange_tails(names, summarise(np.random.default_rng(0).random((50, 500))))
    original.fit_due_tables()
    restored = make_fleet(("new", *reversed(names)), rule=rule, age_cost_limit=0.16)
    restored.restore(original.export_state())
    later, samples = sensors.advance(6), Samples(queue_delay_s=np.linspace(0, 0.2, 50), gain_lin=[1e-8] * 50)
    for fleet in (original, restored):
        fleet.deliver(names, later)
        fleet.fit_due_tables()
        assert fleet.groups["default"].version == 2
    assert restored.allocate(names, samples).power_w == pytest.approx(
        original.allocate(names, samples).power_w, rel=1e-9
    )


def test_counters_survive_inventory_and_class_changes():
    fleet = make_fleet()
    deliver_samples(fleet, (0, 1), (2, 4))
    fleet.set_classes([SensorClass(), SensorClass(name="other")])
    fleet.set_sensors({"c": "other", "a": ""})
    assert deliver_samples(fleet, (3, 5)).mean_peak_age_s == 3.5
    fleet.set_classes([SensorClass(queue_limit_s=1), SensorClass(name="other")])
    assert fleet.groups["default"].counters.deliveries == 3


def test_an_edited_class_keeps_its_histograms_and_is_refitted():
    rng = np.random.default_rng(0)
    sampled_s, gain_lin = np.abs(rng.normal(0, 0.125, 2_000)).cumsum(), rng.exponential(1e-8, 2_000)
    deliveries = Deliveries(
        device=[0] * 2_000, sampled_s=sampled_s, delivered_s=sampled_s + 0.03, gain_lin=gain_lin
    )
    edited, reference = make_fleet(), make_fleet(queue_limit_s=0.19)
    for fleet in (edited, reference):
        fleet.deliver(NAMES, deliveries)
        fleet.fit_due_tables()

    def allocate_power_w(fleet):
        return fleet.allocate(["a"], Samples(queue_delay_s=[0.01], gain_lin=[1e-8])).power_w[0]

    previous_w = allocate_power_w(edited)
    edited.set_classes([SensorClass(queue_limit_s=0.19)])
    assert allocate_power_w(edited) == previous_w
    edited.fit_due_tables()
    assert edited.power_table().version == 2
    assert allocate_power_w(edited) == pytest.approx(allocate_power_w(reference), rel=0.1)


def test_a_removed_sensor_affects_only_its_own_rows():
    fleet, samples = make_fleet(), Samples(queue_delay_s=[0, 0], gain_lin=[1e-8, 1e-8])
    expected_w = fleet.allocate(NAMES, samples).power_w[1]
    fleet.set_sensors({"b": ""})
    for power_w, feasible in (fleet.allocate(NAMES, samples), fleet.allocate_indexed(NAMES, [0, 1], samples)):
        assert (power_w.tolist(), feasible.tolist()) == ([0.01, expected_w], [False, True])
    fleet.deliver(NAMES, Deliveries(device=[0, 1], sampled_s=[0, 0], delivered_s=[1, 1]))
    assert (fleet.groups["default"].counters.deliveries, fleet.unknown_row_count) == (1, 2)


def draw_log_uniform(low, high):
    return st.floats(low, high).map(lambda exponent: 10.0**exponent)


any_class = st.fixed_dictionaries(
    {
        "rule": st.sampled_from(Rule),
        "objective": st.sampled_from(Objective),
        "bandwidth_hz": draw_log_uniform(0, 10),
        "packet_bits": draw_log_uniform(0, 10),
        "max_power_w": draw_log_uniform(-9, 3),
        "queue_limit_s": draw_log_uniform(-6, 6),
        "violation_probability": draw_log_uniform(-9, -1),
        "age_exponent": st.sampled_from([1, 1, 1, 8]),
        "age_cost_limit": draw_log_uniform(-30, 30),
        "v_per_mw": draw_log_uniform(-12, 12) | st.just(0),
    }
)


@settings(max_examples=settings().max_examples // 2)
@given(
    any_class,
    st.lists(draw_log_uniform(-9, 7) | st.just(0.0), min_size=1),
    st.lists(draw_log_uniform(-30, 3), min_size=1),
)
def test_no_class_or_traffic_yields_nan_or_too_much_power(spec, gaps_s, gains_lin):
    fleet, rows = make_fleet(**spec), 300
    sampled_s = np.cumsum(np.resize(gaps_s, rows))
    delivered_s = sampled_s + 1e-3 * np.arange(rows)
    gains_lin = np.resize(gains_lin, rows)
    fleet.deliver(
        NAMES, Deliveries(device=[0] * rows, sampled_s=sampled_s, delivered_s=delivered_s, gain_lin=gains_lin)
    )
    fleet.fit_due_tables()
    assert fleet.groups["default"].version == 1
    waits_s = np.resize([0, 1e-9, 0.1, 1, 1e3, 1e7, spec["queue_limit_s"]], rows)
    samples = Samples(queue_delay_s=waits_s, gain_lin=[0, *gains_lin[1:]], gap_s=np.resize(gaps_s, rows))
    power_w = fleet.allocate(["a"] * rows, samples).power_w
    assert ((power_w >= 0) & (power_w <= spec["max_power_w"])).all()
