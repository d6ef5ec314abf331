"""Mini-slots, special slots, control channel errors and the least feasible delay bound."""

import numpy as np
import pytest
from tests.support.twin import make_flat_cell_factory, make_plan

from airtakt_twin.radio.nr import compute_transport_block_bits
from airtakt_twin.scenario import PRESETS, load_scenario
from airtakt_twin.scenario.frame import compute_least_bound_s, find_infeasible_bounds

SYMBOL_S = 0.0005 / 14


def measure_delays_s(duration_s=1, robot=(), **sections):
    """Return the factory, and the uplink and downlink delays of one device on a perfect link."""
    factory = make_flat_cell_factory(
        70, urllc={"robot": {"count": 1, "phases": "aligned", **dict(robot)}}, **sections
    )
    packets = factory.run_idle(duration_s).packets
    return factory, *(packets.delay_s[packets.direction == direction] for direction in (0, 1))


@pytest.mark.parametrize(
    ("symbols", "expected_symbols"),
    [
        (2, [2, 3] * 7),
        (4, [4, 7, 6, 5, 4, 7, 6, 5, 4, 5, 4, 3, 2, 5]),
        (7, [7, 13, 12, 11, 10, 9, 8] * 2),
    ],
)
def test_mini_slot_delay_is_alignment_plus_transmission_plus_decoding(symbols, expected_symbols):
    # Packet k is generated at the start of symbol k of a slot.
    _, _, downlink_s = measure_delays_s(
        robot={"period_s": 57 * SYMBOL_S},
        carrier={"mini_slot_symbols": symbols},
        mac={"decode_slots": 5 / 14},
    )
    assert downlink_s[28:42] / SYMBOL_S == pytest.approx(np.add(expected_symbols, 5))


def test_a_mini_slot_in_a_special_slot_starts_at_its_first_uplink_symbol():
    _, uplink_s, _ = measure_delays_s(
        robot={"period_s": 0.0025},
        carrier={"tdd_pattern": "DDDSU", "special_slot_symbols": [6, 4], "mini_slot_symbols": 2},
        mac={"uplink_grant_slots": 0, "decode_slots": 0},
    )
    assert uplink_s[10:] / SYMBOL_S == pytest.approx(3 * 14 + 10 + 2)


def test_a_special_slot_adds_the_transport_block_of_its_symbols():
    carrier, training = {"tdd_pattern": "DDDSU", "special_slot_symbols": [10, 2]}, {"min_updates": 1}
    factory = make_flat_cell_factory(70, carrier=carrier, training=training | {"model_bytes": 5e7})
    factory.run_idle(0.5)
    transfers = factory.run_round(make_plan(factory))[0].transfers
    for duration_s, slot_count, elements in ((transfers.download_s, 3, 99), (transfers.upload_s, 1, 11)):
        period_bits = slot_count * 225_480 + compute_transport_block_bits(8, 948 / 1024, 2, 106, elements)
        assert duration_s[0] == pytest.approx(4e8 / period_bits * 0.0025, rel=0.005)


@pytest.mark.parametrize(
    ("mac", "uplink_loss", "downlink_loss"),
    [
        ({"grant_error_probability": 0.4}, 0.4**3, 0.4**2),
        ({"grant_error_probability": 0.4, "uplink_grant_slots": 0}, 0, 0.4**2),
        (
            {"grant_error_probability": 0.4, "feedback_error_probability": 0.5},
            0.4**3,
            0.4 * (0.5 + 0.5 * 0.4),
        ),
    ],
)
def test_control_channel_errors_cause_the_expected_loss(mac, uplink_loss, downlink_loss):
    _, uplink_s, downlink_s = measure_delays_s(60, mac=mac)
    losses = [np.isnan(uplink_s).mean(), np.isnan(downlink_s).mean()]
    assert losses == pytest.approx([uplink_loss, downlink_loss], abs=0.012)


@pytest.mark.parametrize(
    "carrier",
    [
        {},
        {"tdd_pattern": "DDSUU"},
        {"tdd_pattern": "DDDSU", "special_slot_symbols": [10, 2]},
        {"tdd_pattern": "DSU", "special_slot_symbols": [7, 5], "mini_slot_symbols": 4},
    ],
)
@pytest.mark.parametrize(("phases", "period_s"), [("random", 0.010003), ("aligned", 0.01)])
def test_the_least_bound_is_the_longest_simulated_delay_on_a_perfect_link(carrier, phases, period_s):
    robot = {"phases": phases, "period_s": period_s, "downlink_delay_bound_s": 0.006}
    factory, *delays_s = measure_delays_s(10, robot, carrier=carrier)
    for direction, delay_s in enumerate(delays_s):
        least_bound_s = compute_least_bound_s(factory.scenario, factory.scenario.urllc["robot"], direction)
        assert 0 <= least_bound_s - delay_s[10:].max() + 1e-9 < 5e-6


def test_an_infeasible_bound_is_named_on_load(caplog):
    load_scenario(
        "paper",
        ["carrier.tdd_pattern=DDSUU", "mac.uplink_grant_slots=2", "urllc.robot.uplink_delay_bound_s=0.002"],
    )
    # Just too late for the grant of slot 4: 6 slots until slot 8, one to transmit and one to decode.
    (message,) = caplog.messages
    assert "urllc.robot.uplink_delay_bound_s is 0.002" in message
    assert "least feasible bound is 0.004" in message


def test_presets_have_feasible_bounds():
    scenarios = [load_scenario(name).sample_for_episode(0) for name in PRESETS]
    scenarios += map(load_scenario("halls").sample_for_episode, range(50))
    assert not [bound for scenario in scenarios for bound in find_infeasible_bounds(scenario)]
