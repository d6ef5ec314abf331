"""Per-learner airtime estimated from radio reports and corrected by measured transfer times."""

from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.features.situation import Situation
from airtakt.core.reductions import count_true, has_any
from airtakt.core.telemetry import Direction

# Fitted by regressing the twin's true airtimes on radio reports and transfer times.
LOG_AIRTIME_PER_RSRP_DB = -0.035
RESIDUAL_WEIGHT, COARSE_RESIDUAL_WEIGHT = 0.5, 0.7


class Airtime(NamedTuple):
    """Airtime estimates and their residuals, per eligible learner."""

    airtime_s: Floats
    residual: Floats
    """log(measured / predicted airtime) minus its site mean. NaN if not measured yet."""
    cell_residual: Floats


def estimate_airtime(situation: Situation) -> Airtime:
    """Return `situation.airtime_s` corrected by RSRP and by the residuals of measured transfers."""
    cell, log_s = situation.cell, np.log(situation.airtime_s)
    is_coarse = np.isnan(situation.link_mean("reference_sinr_db")[:, Direction.DOWNLINK])
    rsrp_dbm = situation.link_mean("rsrp_dbm")[:, Direction.DOWNLINK]
    # CQI reflects instantaneous fading and load, whereas RSRP is stable.
    if has_any(is_coarse) and has_any(use_rsrp := is_coarse & ~np.isnan(rsrp_dbm)):
        log_s[use_rsrp] += LOG_AIRTIME_PER_RSRP_DB * (rsrp_dbm[use_rsrp] - rsrp_dbm[use_rsrp].mean())

    model_share = situation.payload_bytes / situation.request.model_bytes
    residual = situation.site_history["log_airtime_s"] + np.log(model_share) - log_s
    # A timed-out transfer has no measurement, and an earlier one must not cancel the backoff.
    residual[situation.history["timeouts"] > 0] = np.nan
    is_measured = ~np.isnan(residual)
    residual -= np.add.reduce(residual[is_measured]) / max(count_true(is_measured), 1)
    cell_residual = (
        np.bincount(cell, np.where(is_measured, residual, 0.0)) / (np.bincount(cell, is_measured) + 1.0)
    )[cell]
    weight = np.where(is_coarse, COARSE_RESIDUAL_WEIGHT, RESIDUAL_WEIGHT)
    return Airtime(
        np.exp(log_s + weight * np.where(is_measured, residual, cell_residual)), residual, cell_residual
    )
