"""Assignment of bit widths and delta codec rates to the selected learners."""

from itertools import repeat
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Ints
from airtakt.core.codec.rates import compute_mean_upload_noise, estimate_upload_bits
from airtakt.core.features.situation import Situation
from airtakt.core.reductions import find_min, has_any
from airtakt.core.rounds import FULL_BITS, MAX_UPLOAD_NOISE, MIN_UPLOAD_NOISE, round_up_bit_width
from airtakt.policy.rules import Rules

SLOW_FACTOR = 1.25
"""A link is slow if its airtime exceeds this multiple of the round's minimum airtime."""
MAX_NOISE_RATIO = 2.0
"""Limits a learner's upload noise to this factor above or below that of a typical link."""


class DeltaRates(NamedTuple):
    """The delta codec's fields of a `Plan`."""

    upload_noise: tuple[float, ...] = ()
    download_bits: tuple[float, ...] = ()
    upload_bits: tuple[float, ...] = ()


def assign_bits(
    situation: Situation, selected: Ints, rules: Rules
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return download and upload bit widths. Only uploads are reduced further: their errors average out."""
    supported = situation.request.bit_widths
    if not supported or min(rules.download_bits, rules.upload_bits, rules.slow_upload_bits) == FULL_BITS:
        return (FULL_BITS,) * len(selected), (FULL_BITS,) * len(selected)
    airtime_s = situation.airtime_s[selected]
    is_slow = (airtime_s > SLOW_FACTOR * find_min(airtime_s)).tolist()
    widths = list(map(supported.get, situation.get_names(selected), repeat(())))
    upload_bits = (rules.upload_bits, min(rules.slow_upload_bits, rules.upload_bits))
    return (
        tuple(map(round_up_bit_width, repeat(rules.download_bits), widths)),
        tuple(map(round_up_bit_width, map(upload_bits.__getitem__, is_slow), widths)),
    )


def assign_delta_rates(
    situation: Situation,
    selected: Ints,
    rules: Rules,
    download_widths: tuple[int, ...],
    upload_widths: tuple[int, ...],
) -> DeltaRates:
    """Divide the noise budget among the selected learners that support the delta codec.

    A learner with more airtime, from a slow link or a large download, gets more noise and so fewer bits. An
    upload's size falls about as 1 / noise, for which noise ~ sqrt(airtime) minimizes the total airtime.
    """
    if not (rules.active_delta_noise and situation.request.delta_download_bits):
        return DeltaRates()
    download_bits = situation.delta_download_bits[selected]
    if not has_any(uses_delta := ~np.isnan(download_bits)):
        return DeltaRates()
    log_airtime = np.log(np.maximum(situation.airtime_s[selected], 1e-9))
    shares = np.exp((log_airtime - log_airtime[uses_delta].mean()) / 2).clip(
        1 / MAX_NOISE_RATIO, MAX_NOISE_RATIO
    )
    mean_noise = compute_mean_upload_noise(situation.request, rules.delta_noise)
    noise = (mean_noise * shares / shares[uses_delta].mean()).clip(MIN_UPLOAD_NOISE, MAX_UPLOAD_NOISE)
    return DeltaRates(
        tuple(np.where(uses_delta, noise, 0).tolist()),
        tuple(np.where(uses_delta, download_bits, download_widths).tolist()),
        tuple(np.where(uses_delta, estimate_upload_bits(noise), upload_widths).tolist()),
    )
