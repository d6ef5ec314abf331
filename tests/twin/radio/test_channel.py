from functools import cache

import numpy as np
import pytest
from scipy.special import j0

from airtakt_twin.radio.channel import build_channel
from airtakt_twin.radio.fading import ANTENNAS, compute_channel_matrices
from airtakt_twin.radio.large_scale import (
    GaussianRandomField,
    Propagation,
    Spreads,
    compute_los_probability,
    compute_path_loss_db,
)
from airtakt_twin.radio.positions import compute_cell_positions_m
from airtakt_twin.radio.rays import Rays, draw_rays
from airtakt_twin.scenario import load_scenario
from airtakt_twin.scenario.network import Hall

# TR 38.901, 7.8.4: length, width and height, cell height, and the clutter's density, size and height.
CALIBRATION = {
    "SL": (120, 60, 25, 1.5, 0.2, 10, 2),
    "DL": (300, 150, 15, 1.5, 0.6, 2, 6),
    "SH": (300, 150, 25, 8, 0.2, 10, 2),
    "DH": (120, 60, 15, 8, 0.6, 2, 6),
}


def make_calibration_scenario(kind):
    length, width, height, cell_height, density, size, clutter_height = CALIBRATION[kind]
    hall = Hall(
        length_m=length,
        width_m=width,
        height_m=height,
        clutter=kind,
        clutter_density=density,
        clutter_size_m=size,
        clutter_height_m=clutter_height,
    )
    changes = {
        "hall": hall.model_dump(),
        "cells.count": 18,
        "cells.height_m": cell_height,
        "cells.power_w": 1,
    }
    return load_scenario("paper").apply_overrides(
        changes | {"carrier.frequency_ghz": 3.5, "carrier.bandwidth_mhz": 100}
    )


def compute_angle_spread_deg(rays, angles_rad):
    resultant = np.abs((rays.power * np.exp(1j * angles_rad)).sum(axis=1))
    return np.degrees(np.sqrt(-2 * np.log(resultant)))


def simulate_drop(scenario, layout, devices=100):
    """Return the calibration metrics of randomly positioned devices, on their strongest link."""
    rng, hall, cells_m = np.random.default_rng(layout), scenario.hall, compute_cell_positions_m(scenario)
    devices_m = rng.uniform((0, 0, 1.5), (hall.length_m, hall.width_m, 1.5), (devices, 3))
    propagation = Propagation(hall, scenario.carrier.frequency_ghz, cells_m, layout)
    los = propagation.compute_los(devices_m)
    gain_db = propagation.compute_gain_db(devices_m, los)
    serving = np.arange(devices), gain_db.argmax(axis=1)
    received_w = scenario.cells.power_w * 10 ** (gain_db / 10)
    noise_w = 10 ** ((-174 + 9 - 30) / 10) * scenario.carrier.bandwidth_mhz * 1e6
    spreads = Spreads(*(values[serving] for values in propagation.compute_spreads(devices_m, los)))
    rays = draw_rays(rng, spreads, devices_m - cells_m[serving[1]])
    delay_ns = 1e9 * np.take_along_axis(rays.tap_delay_s, rays.tap, axis=1)
    return {
        "coupling_gain_db": gain_db[serving],
        "sinr_db": 10
        * np.log10(received_w[serving] / (received_w.sum(axis=1) - received_w[serving] + noise_w)),
        "ds_ns": np.sqrt((rays.power * delay_ns**2).sum(axis=1) - (rays.power * delay_ns).sum(axis=1) ** 2),
        "asa_deg": compute_angle_spread_deg(rays, rays.arrival_azimuth_rad),
        "asd_deg": compute_angle_spread_deg(rays, rays.departure_azimuth_rad),
        "zsa_deg": compute_angle_spread_deg(rays, np.arccos(np.cos(rays.arrival_zenith_rad))),
        "zsd_deg": compute_angle_spread_deg(rays, np.arccos(np.cos(rays.departure_zenith_rad))),
    }


@cache
def compute_medians(kind):
    scenario = load_scenario("paper") if kind == "paper_DH" else make_calibration_scenario(kind)
    drops = [simulate_drop(scenario, layout) for layout in range(50)]
    return {metric: np.median([metrics[metric] for metrics in drops]) for metric in drops[0]}


def test_path_loss_and_line_of_sight_equal_the_vectors(reference):
    for row in reference("inf_path_loss_vectors.csv"):
        kind, distance_m = row["scenario"], np.hypot(row["d2d_m"], row["bs_height_m"] - row["ue_height_m"])
        losses_db = compute_path_loss_db(kind, row["fc_ghz"], distance_m, np.array([True, False]))
        assert losses_db == pytest.approx([row["pl_los_db"], row["pl_nlos_db"]], abs=1e-3)
        hall = make_calibration_scenario(kind).hall
        probability = compute_los_probability(hall, row["d2d_m"], row["bs_height_m"], row["ue_height_m"])
        assert probability == pytest.approx(row["p_los"], abs=1e-5)


def test_path_loss_is_the_papers_equations_20_and_21():
    expected_db = [31.84 + 21.5 + 19 * np.log10(2.6), 33.63 + 21.9 + 20 * np.log10(2.6)]
    assert compute_path_loss_db("DH", 2.6, 10.0, np.array([True, False])) == pytest.approx(expected_db)


@pytest.mark.parametrize("kind", [*CALIBRATION, "paper_DH"])
def test_medians_agree_with_sionna(reference, kind):
    height_m = CALIBRATION[kind][2] if kind in CALIBRATION else 10
    rows = reference("inf_calibration_sionna.csv")
    expected = {
        row["metric"]: row["p50"]
        for row in rows
        if (row["scenario"], row["hall_height_m"]) == (kind, height_m) and row["fc_ghz"] < 6
    }
    for metric, actual in compute_medians(kind).items():
        print(f"{kind} {metric}: {actual:.1f}, Sionna {expected[metric]}")
        tolerance = {"abs": 0.5} if metric.endswith("_db") else {"rel": 0.1}
        assert actual == pytest.approx(expected[metric], **tolerance), metric


@pytest.mark.parametrize("kind", CALIBRATION)
def test_medians_agree_with_3gpps_calibration(reference, kind):
    rows = reference("inf_calibration_3gpp.csv")
    expected = {row["metric"]: row["p50"] for row in rows if (row["scenario"], row["fc_ghz"]) == (kind, 3.5)}
    for metric in ("coupling_gain_db", "sinr_db"):
        assert compute_medians(kind)[metric] == pytest.approx(
            expected[metric], abs=2 if kind == "DL" else 1.5
        ), metric
    for metric in ("asa_deg", "asd_deg", "zsa_deg", "zsd_deg"):
        assert compute_medians(kind)[metric] == pytest.approx(expected[metric], rel=0.15), metric


def test_fields_are_standard_normal_and_correlated_as_the_standard_says():
    distances_m = np.array([0, 2, 5, 10, 20, 40.0])
    values = GaussianRandomField(np.random.default_rng(0), 20_000, 10).evaluate(
        np.outer(distances_m, (0.6, 0.8))
    )
    assert values.std(axis=1) == pytest.approx(1, abs=0.02)
    assert np.corrcoef(values)[0] == pytest.approx(np.exp(-distances_m / 10), abs=0.02)


def make_isotropic_rays(rng, links=400, count=201, delays_s=(0.0,)):
    """Return equal-power rays with uniform azimuth, as in Clarke's model."""
    shape = links, count
    around, level = rng.uniform(0, 2 * np.pi, shape), np.full(shape, np.pi / 2)
    tap, tap_delay_s = rng.integers(len(delays_s), size=shape), np.tile(delays_s, (links, 1))
    power = np.full(shape, 1 / count, np.float32)
    return Rays(power, tap, tap_delay_s, rng.permuted(around, axis=1), around, level, level, 0 * power)


def test_fading_is_rayleigh_with_clarkes_autocorrelation():
    rng, track = np.random.default_rng(1), np.linspace(0, 8, 129)
    h = compute_channel_matrices(
        rng, make_isotropic_rays(rng), ANTENNAS["vertical"], np.zeros(400), track, np.zeros(1)
    )[..., 0]
    for lag in (1, 4, 6, 10, 16, 32):
        assert np.mean(h[lag:] * h[:-lag].conj()).real == pytest.approx(j0(2 * np.pi * track[lag]), abs=0.03)
    assert np.mean(np.abs(h) ** 2 < 0.1) == pytest.approx(1 - np.exp(-0.1), abs=0.01)
    assert np.mean(h[:, 0] * h[:, 2].conj()).real == pytest.approx(j0(np.pi), abs=0.03)


def test_two_equal_taps_decorrelate_sub_bands_as_a_cosine():
    rng, offsets_hz = np.random.default_rng(2), np.linspace(0, 10e6, 5)
    rays = make_isotropic_rays(rng, delays_s=(0, 100e-9))
    h = compute_channel_matrices(
        rng, rays, ANTENNAS["vertical"], np.zeros(400), np.linspace(0, 8, 20), offsets_hz
    )
    correlation = np.abs(np.mean(h * h[..., :1].conj(), axis=(0, 1, 2)))
    assert correlation == pytest.approx(np.abs(np.cos(np.pi * offsets_hz * 100e-9)), abs=0.04)


@pytest.mark.parametrize("antennas", ANTENNAS)
def test_stored_fading_keeps_the_mean_power(antennas):
    channel = build_channel(
        load_scenario("paper", [f"phy.antennas={antennas}", "learners.learner.count=200"]), 0
    )
    mean_lin = (channel.mean_gain_lin / channel.gain_lin).mean()
    assert mean_lin == pytest.approx(ANTENNAS[antennas].mean_gain_lin, rel=0.04)


def test_large_scale_parameters_depend_on_layout_and_not_seed():
    scenario = load_scenario("paper-random")
    first, second = build_channel(scenario, 0), build_channel(scenario, 1)
    assert (first.gain_lin[20:] == second.gain_lin[20:]).all()
    assert (first.devices_m[:20, :2] != second.devices_m[:20, :2]).all()
    assert (build_channel(load_scenario("paper"), 2).gain_lin[10:] == first.gain_lin[20:]).all()
    assert (build_channel(scenario.apply_overrides({"layout": 1}), 0).gain_lin != first.gain_lin).all()
