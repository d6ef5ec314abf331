"""Code block error rate in white noise and over sub-bands of unequal SINR.

The error rate is the normal approximation of Polyanskiy, Poor and Verdu ("Channel Coding Rate in the Finite
Blocklength Regime"), shifted by a coding gap fitted to simulations of NR's LDPC codes.
"""

import math

import numpy as np

from airtakt.core.arrays import Floats
from airtakt_twin.kernel import kernel
from airtakt_twin.radio.nr import Schemes, get_mcs_table

_SQRT_HALF_BITS = int(np.sqrt(0.5).view(np.int64))
_GAP_DB = {2: 1.0, 4: 1.45, 6: 1.91, 8: 1.89}

# Sionna's calibration of the exponential mapping: MCS table 1, then the 256-QAM rows of table 2.
# fmt: off
_BETA = np.array([
    1.6, 1.61, 1.63, 1.65, 1.67, 1.7, 1.73, 1.76, 1.79, 1.82, 3.97, 4.27, 4.71, 5.16, 5.66, 6.16, 6.5,
    9.95, 10.97, 12.92, 14.96, 17.06, 19.33, 21.85, 24.51, 27.14, 29.94, 32.05, 34.28,
    56.48, 65.0, 78.58, 92.48, 106.27, 118.74, 126.36, 132.54,
])
# fmt: on


def compute_coding_gap_lin(schemes: Schemes) -> Floats:
    """Return the SINR gap between an ideal NR receiver and an optimal code, per scheme."""
    rate = schemes.code_rate - 0.5
    gap_db = np.array([_GAP_DB[bits] for bits in schemes.bits_per_symbol]) + 0.22 * rate + 2.37 * rate**2
    return np.asarray(10 ** (gap_db / 10))


def compute_eesm_beta(schemes: Schemes) -> Floats:
    """Return beta for `effective SINR = -beta ln(mean(exp(-SINR / beta)))`, interpolated per modulation."""
    calibrated = Schemes(
        *(np.append(low, high[-8:]) for low, high in zip(get_mcs_table(1), get_mcs_table(2), strict=True))
    )
    betas = []
    for bits, rate in zip(*schemes, strict=True):
        same_modulation = calibrated.bits_per_symbol == bits
        betas.append(np.interp(rate, calibrated.code_rate[same_modulation], _BETA[same_modulation]))
    return np.array(betas)


@kernel(inline=True)
def compute_log(value: float) -> float:
    """Return ln(`value`) of a positive normal number to 1e-7, without the cost of a call in a kernel."""
    bits = np.float64(value).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    return float(
        exponent * math.log(2) + ratio * (2 + 2 / 3 * square + square * square * (2 / 5 + 2 / 7 * square))
    )


@kernel(inline=True)
def compute_capacity_margin(sinr_lin: float, efficiency: float, bits: float) -> float:
    """Return capacity minus rate in standard deviations. `sinr_lin` is already divided by the coding gap."""
    dispersion = 1 - 1 / ((1 + sinr_lin) * (1 + sinr_lin)) + 1e-12
    return (compute_log(1 + sinr_lin) - efficiency * math.log(2)) * math.sqrt(
        bits / (efficiency * dispersion)
    )


@kernel(inline=True)
def compute_error_rate(deviations: float) -> float:
    """Return the error rate of a code block whose capacity margin is `deviations`."""
    return 0.5 * math.erfc(deviations / math.sqrt(2))


def compute_thresholds_db(schemes: Schemes, bits: float, target_bler: float) -> Floats:
    """Return, per scheme, the SINR at which an ideal receiver has `target_bler` for blocks of `bits`."""
    ideal_thresholds_db = []
    for efficiency in schemes.efficiency.tolist():
        low_db, high_db = -30.0, 40.0
        while high_db - low_db > 1e-3:
            middle_db = (low_db + high_db) / 2
            meets_target = (
                compute_error_rate(compute_capacity_margin(10 ** (middle_db / 10), efficiency, bits))
                <= target_bler
            )
            low_db, high_db = (low_db, middle_db) if meets_target else (middle_db, high_db)
        ideal_thresholds_db.append(high_db)
    return np.asarray(ideal_thresholds_db + 10 * np.log10(compute_coding_gap_lin(schemes)))
