"""The delta codec's noise budget and expected upload size, as plans use them."""

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.rounds import MAX_UPLOAD_NOISE, MIN_UPLOAD_NOISE, RoundRequest

UNMEASURED_NOISE_TOLERANCE = 1 / 8
"""With the default `Rules.delta_noise`, a step of the update's RMS, which a median also tolerates."""


def compute_mean_upload_noise(request: RoundRequest, delta_noise: float) -> float:
    """Return the mean noise of the uploads that keeps their aggregate within `delta_noise`."""
    tolerance = UNMEASURED_NOISE_TOLERANCE if request.noise_tolerance is None else request.noise_tolerance
    return min(max(delta_noise * min(tolerance, request.min_updates), MIN_UPLOAD_NOISE), MAX_UPLOAD_NOISE)


def estimate_upload_bits(noise: Floats | float) -> Floats:
    """Return the expected bits per weight of an upload. Fitted to a multilayer perceptron on digits."""
    bits: Floats = 0.5 * np.log2(1 + 3.3 * np.power(noise, -0.75))
    return bits
