"""Interpretation of packet sequence numbers, which may wrap, restart or be corrupt."""

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, fill_nan

MODULI = np.array([2**8, 2**16, 2**32, 2**62 + 1])
"""The ranges of 8-, 16- and 32-bit counters, and of one that does not wrap."""
MIN_INTERVAL_S = 1e-5
"""The send interval that bounds a loss count while a flow's own interval is unknown."""
INTERVAL_TOLERANCE = 0.02
"""The relative error of a send interval within which timestamps confirm the number of wraps."""
MAX_WRAP_COUNT = 250
MAX_BURST_PACKETS = 64
MAX_RATE_FACTOR = 100
"""A gap is corrupt above `MAX_BURST_PACKETS` plus this multiple of the packets that its duration implies."""


def infer_modulus(max_sequence: Ints) -> Ints:
    """Return the smallest counter range that holds `max_sequence`."""
    return MODULI[MODULI.searchsorted(max_sequence, "right")]


def find_8_bit_wraps(previous: Ints, sequence: Ints) -> Bools:
    """Return a mask of the pairs in which a counter passes from just below 256 to just above 0."""
    return (previous < 2**8) & (sequence >= 0) & (previous - sequence >= 2**8 * 7 // 8)


def count_steps(
    previous: Ints, sequence: Ints, elapsed_s: Floats, interval_s: Floats, has_wrapped: Bools
) -> Ints:
    """Return how many packets were sent after `previous`, up to and including `sequence`.

    The result is 0 for a discontinuity: a counter restart or a corrupt number. `elapsed_s` is the time
    between the two packets, and `interval_s` the flow's mean send interval, or NaN. `has_wrapped` tells an
    8-bit counter from a wider one that is still small.
    """
    modulus = infer_modulus(np.maximum(previous, sequence))
    modulus = np.where(has_wrapped | (sequence <= previous), modulus, np.maximum(modulus, MODULI[1]))
    distance = (sequence - previous) % modulus
    expected = np.maximum(elapsed_s, 0) / interval_s
    wrap_count = np.maximum(np.rint((fill_nan(expected, 0) - distance) / modulus), 0).astype(np.int64)
    steps = distance + wrap_count * modulus
    is_confirmed = np.abs(steps - expected) <= np.minimum(2 + INTERVAL_TOLERANCE * steps, modulus / 8)
    is_confirmed &= wrap_count <= MAX_WRAP_COUNT
    # After a long silence, consecutive numbers and a counter near zero have likelier causes than full wraps.
    is_confirmed &= (wrap_count == 0) | np.where(
        distance == 1, has_wrapped & (np.abs(steps - expected) < 0.5), (sequence > 1) | has_wrapped
    )

    max_steps = MAX_BURST_PACKETS + MAX_RATE_FACTOR * fill_nan(expected, np.abs(elapsed_s) / MIN_INTERVAL_S)
    is_plausible = (distance <= max_steps) & ((sequence > previous) | (distance <= modulus // 8))
    return np.where(is_confirmed, steps, distance * is_plausible)
