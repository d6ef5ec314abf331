import pytest

from airtakt.core.clock_offset import ClockOffset


@pytest.mark.parametrize(
    ("delays_s", "expected_offset_s"),
    [([0.1, 0, 0.2], 100), ([0, 60, 59], 100), ([0, 2, 3.5, 2.8, 3.9], 100), ([0, 6, 6.1, 6], 106)],
    ids=["jitter", "stall", "repeated stalls", "clock step"],
)
def test_offset_ignores_delays_and_follows_a_step(delays_s, expected_offset_s):
    clock = ClockOffset()
    for index, delay_s in enumerate(delays_s):
        clock.add_sample(1.28 * index, 100 + 1.28 * index + delay_s)
    assert clock.offset_s == pytest.approx(expected_offset_s)
