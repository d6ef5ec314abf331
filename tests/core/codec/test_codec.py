import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from airtakt.core.codec import BIT_WIDTHS, BLOCK_SIZE, compute_encoded_size, decode, encode
from airtakt.core.errors import InputError

QUANTIZED_WIDTHS = BIT_WIDTHS[:-1]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_byte_layout_matches_specification(rng):
    header = b"ATKT" + bytes([1, 2, 0, 0]) + struct.pack("<Q", 5)
    planes = bytes([0b01011000, 0b00110000])
    assert encode([10, 11, 12, 13, 11], 2, rng) == header + struct.pack("<2f", 10, 13) + planes


@pytest.mark.parametrize("bits", QUANTIZED_WIDTHS)
def test_error_is_within_one_step_and_size_matches_width(bits, rng):
    values = rng.normal(size=70_003).astype(np.float32)
    data = encode(values, bits, rng)
    assert len(data) == compute_encoded_size(len(values), bits)
    assert 8 * len(data) / len(values) == pytest.approx(bits + 64 / BLOCK_SIZE, abs=0.01)
    error = np.abs(decode(data) - values)
    for start in range(0, len(values), BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        assert error[block].max() <= np.ptp(values[block]) / (2**bits - 1) * 1.02


@pytest.mark.parametrize("bits", [1, 4, 8, 13])
def test_quantization_is_unbiased_with_bernoulli_variance(bits, rng):
    sample_count, max_code = 2000, 2**bits - 1
    block = np.append([0, 1], rng.random(BLOCK_SIZE - 2)).astype(np.float32)
    error = (
        decode(encode(np.tile(block, sample_count), bits, rng)).reshape(sample_count, -1)
        - block.astype(float)
    ) * max_code
    fraction = block.astype(float) * max_code % 1
    assert np.abs(error.mean(axis=0)).max() < 5 * 0.5 / np.sqrt(sample_count)
    assert abs(error.mean()) < 5 * 0.5 / np.sqrt(error.size)
    assert (error**2).mean() == pytest.approx((fraction * (1 - fraction)).mean(), rel=0.01)


def test_outlier_affects_only_its_block(rng):
    values = rng.normal(size=3 * BLOCK_SIZE)
    values[0] = 1e9
    assert np.abs(decode(encode(values, 8, rng)) - values)[BLOCK_SIZE:].max() < 0.04


def test_full_width_and_constants_are_exact(rng):
    values = rng.normal(size=(30, 70)).astype(np.float32).T
    assert np.array_equal(decode(encode(values, 32, rng)), values.ravel())
    assert np.array_equal(decode(encode(np.full(1500, -0.25), 1, rng)), np.full(1500, -0.25))


@given(
    arrays(np.float32, st.integers(0, 40), elements=st.floats(-(2.0**126), 2.0**126, width=32)),
    st.sampled_from(BIT_WIDTHS),
)
def test_any_finite_input_stays_within_its_bounds(values, bits):
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        decoded = decode(encode(values, bits, np.random.default_rng(0)))
    assert decoded.shape == values.shape
    tolerance = 1e-6 * np.abs(values).max(initial=0)
    assert all(values.min() <= value <= values.max() + tolerance for value in decoded)


@pytest.mark.parametrize("bits", [4, 32])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf, 1e300])
def test_error_reports_index_of_non_finite_value(invalid_value, bits, rng):
    values = np.zeros(3000)
    values[2345] = invalid_value
    with pytest.raises(InputError, match="value 2,345 of 3,000 is"):
        encode(values, bits, rng)


@pytest.mark.parametrize("bits", [0, 17, 31, 64])
def test_unsupported_widths_are_rejected(bits, rng):
    with pytest.raises(InputError, match="use 1 to 16, or 32"):
        encode([1.0], bits, rng)


def test_complex_values_are_rejected(rng):
    with pytest.raises(InputError, match="real numbers"):
        encode([1j], 8, rng)


@pytest.mark.parametrize("bits", [3, 8, 11, 32])
def test_every_truncation_is_rejected(bits, rng):
    data = encode(rng.normal(size=50), bits, rng)
    for length in range(len(data)):
        with pytest.raises(InputError, match="truncated"):
            decode(data[:length])


@pytest.mark.parametrize(
    ("offset", "patch", "message"),
    [
        (0, b"\x93NUM", "pass the output of encode"),
        (4, b"\x02", "version 2"),
        (5, b"\x14", "20 bits"),
        (8, struct.pack("<Q", 2**63), "truncated"),
        (8, struct.pack("<Q", 3), "too long"),
        (16, struct.pack("<f", np.nan), "corrupt"),
    ],
)
def test_corrupt_data_is_rejected(offset, patch, message, rng):
    data = encode(rng.normal(size=50), 8, rng)
    with pytest.raises(InputError, match=message):
        decode(data[:offset] + patch + data[offset + len(patch) :])
