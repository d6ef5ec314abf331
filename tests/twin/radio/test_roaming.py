"""Routes, and the spatial consistency of the channel along them."""

import numpy as np
import pytest

from airtakt.core.errors import InputError
from airtakt_twin.radio.channel import build_channel, sample_link_gains_lin
from airtakt_twin.radio.large_scale import compute_los_probability, compute_path_loss_db
from airtakt_twin.radio.positions import compute_device_positions_m
from airtakt_twin.scenario import load_scenario

SQUARE = [[5, 5], [35, 5], [35, 35], [5, 35]]


def make_scenario(robot, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return load_scenario("paper").apply_overrides({"urllc.robot": robot} | changes)


def test_devices_are_spread_evenly_and_follow_the_closed_route():
    scenario = make_scenario({"count": 8, "route_m": SQUARE})
    expected_m = np.array([[5, 5], [20, 5], [35, 5], [35, 20], [35, 35], [20, 35], [5, 35], [5, 20]])
    assert compute_device_positions_m(scenario, 0)[:8, :2] == pytest.approx(expected_m)
    routes = build_channel(scenario, 0).roaming.routes
    assert routes.compute_positions_m(np.full(8, 120 + 45))[:, :2] == pytest.approx(
        np.roll(expected_m, -3, 0)
    )


def test_random_waypoints_have_the_known_mean_leg_length_and_follow_the_seed():
    scenario = make_scenario({"random_waypoints": True})
    first, second = (build_channel(scenario, seed).roaming.routes for seed in (0, 1))
    # The mean distance of two uniform points in a unit square is 0.5214.
    assert first.length_m.mean() / 257 == pytest.approx(0.5214 * 40, rel=0.03)
    assert (first.length_m != second.length_m).all()


def test_a_roaming_device_has_the_gain_of_a_fixed_device_at_the_same_position():
    moving = build_channel(make_scenario({"count": 1, "route_m": SQUARE}), 0)
    fixed = build_channel(make_scenario({"count": 4, "positions_m": SQUARE, "speed_m_per_s": 0}), 1)
    gain_lin, _ = moving.roaming.compute_links(np.array([[0], [30], [60], [90]]) + 240.0)
    assert gain_lin[:, 0] == pytest.approx(fixed.gain_lin[:4], rel=0.01, abs=0)
    devices, samples_lin = sample_link_gains_lin(moving)
    assert set(samples_lin[devices == 0].argmax(axis=1)) == {0, 1, 2, 3}


def test_shadowing_and_line_of_sight_along_a_route_follow_tr_38_901():
    hall = {"length_m": 600, "clutter": "SH", "clutter_density": 0.2, "clutter_size_m": 10}
    scenario = make_scenario({"count": 1, "route_m": [[0, 20], [600, 20]]}, hall=hall, cells__count=100)
    channel, x_m = build_channel(scenario, 0), np.arange(600.0)
    gain_lin, los = (values[:, 0] for values in channel.roaming.compute_links(x_m[:, None]))
    ground_m = np.hypot(x_m[:, None] - channel.cells_m[:, 0], 20 - channel.cells_m[:, 1])
    shadowing_db = 10 * np.log10(gain_lin) + compute_path_loss_db("SH", 2.6, np.hypot(ground_m, 6.5), los)
    normalized = shadowing_db / np.where(los, 4.3, 5.9)
    assert normalized.std() == pytest.approx(1, abs=0.04)
    for lag_m in (1, 5, 10, 20):  # Table 7.5-6: the correlation distance is 10 m.
        assert np.mean(normalized[lag_m:] * normalized[:-lag_m]) == pytest.approx(
            np.exp(-lag_m / 10), abs=0.06
        )
    assert los.mean() == pytest.approx(
        compute_los_probability(scenario.hall, ground_m, 8, 1.5).mean(), rel=0.1
    )


def test_the_strongest_links_of_a_large_hall_are_exact_at_every_sample():
    scenario = make_scenario({"route_m": SQUARE}, cells__count=20, learners__learner__track_m=10)
    roaming = build_channel(scenario, 0).roaming
    travelled_m = np.arange(0, 8, 0.25).reshape(2, 16, 1).repeat(len(roaming.device_indices), axis=2)
    exact_lin, actual_lin = roaming.compute_links(travelled_m)[0], roaming.compute_stretches(travelled_m)[0]
    assert roaming.on_track.any()
    assert np.isclose(actual_lin.max(axis=-1), exact_lin.max(axis=-1), rtol=0.01, atol=0).mean() > 0.99
    assert np.median(abs(10 * np.log10(actual_lin.sum(axis=-1) / exact_lin.sum(axis=-1)))) < 0.15


def test_shared_fading_keeps_the_mean_power_and_is_shallower_with_line_of_sight():
    channel = build_channel(make_scenario({"route_m": SQUARE}), 0)
    power = channel.fading_rows[channel.fading.size // 16 :].reshape(2, -1, 2, 16)[:, :, 0]
    assert power.mean(axis=(1, 2)) == pytest.approx(1, abs=0.1)
    assert power[1].std() < 0.8 * power[0].std()


@pytest.mark.parametrize(
    ("robot", "message"),
    [
        ({"route_m": [[5, 5], [5, 5]]}, "one distinct waypoint"),
        ({"route_m": [[5, 5], [41, 5]]}, r"route_m has \[41.0, 5.0\], outside the hall"),
        ({"route_m": SQUARE, "random_waypoints": True}, "cannot be combined"),
        ({"count": 4, "route_m": SQUARE, "positions_m": SQUARE}, "cannot be combined"),
    ],
)
def test_an_invalid_route_is_refused(robot, message):
    with pytest.raises(InputError, match=message):
        make_scenario(robot)


def test_some_random_halls_have_routes_and_background_traffic_beside_the_users_groups():
    scenario = load_scenario("halls", ["learners.camera.count=10", "learners.vehicle.count=10"])
    halls = [scenario.sample_for_episode(seed) for seed in range(200)]
    roaming_share = np.mean([any(group.has_route for group in hall.urllc.values()) for hall in halls])
    assert [roaming_share, np.mean([bool(hall.background) for hall in halls])] == pytest.approx(
        [0.3, 0.3], abs=0.1
    )
