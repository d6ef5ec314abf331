"""The gNB's link adaptation and PRB ranges, estimated from a recording without simulation."""

from typing import Any

import numpy as np

from airtakt.core.errors import InputError
from airtakt_twin.calibration.assumptions import Assumption, round_significant
from airtakt_twin.calibration.data import CalibrationWindow
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.link_adaptation import resolve_link_adaptation
from airtakt_twin.scenario.ran import DIRECTION_NAMES

MIN_BLOCK_COUNT = 1000
TOP_QAM256_MCS = 27.5
"""A higher mean MCS shows the 64-QAM table, which alone has a 28th scheme for new data."""


def estimate_ran(window: CalibrationWindow, base: Scenario) -> dict[str, Any]:
    """Return the cell ids, the base's PRB ranges in their order, and a vendor's rank and MCS table."""
    ids, ran = window.cell_ids, base.ran
    settings: dict[str, Any] = {"cell_ids": ids if len(set(ids)) == len(ids) else ()}
    for direction, (name, link) in enumerate(zip(DIRECTION_NAMES, ran.directions, strict=True)):
        own: dict[str, Any] = {"power_offset_db": None}  # The fitted power target includes it.
        settings[name] = own
        for key in ("prb_ranges", "urllc_prb_ranges"):
            if (ranges := getattr(link, key)) and ran.cell_ids:
                if unknown := set(ids) - set(ran.cell_ids):
                    raise InputError(
                        f"the recording has cell {min(unknown)}, but there are PRB ranges only for "
                        f"{list(ran.cell_ids)}; give the configuration of the recorded site"
                    )
                own[key] = [ranges[ran.cell_ids.index(cell_id)] for cell_id in ids] or ranges[:1]
        if ran.profile != "generic":
            radio = window.radio.take(window.radio.direction == direction)
            stock = resolve_link_adaptation(base, direction, urllc=False)
            if stock.mcs_table == 2 and (radio.mcs > TOP_QAM256_MCS).any():
                own["mcs_table"] = 1
            if np.isfinite(radio.rank).any() and (rank := 1 + bool((radio.rank > 1).any())) != stock.max_rank:
                own["max_rank"] = rank
    return settings


def estimate_services(window: CalibrationWindow, base: Scenario) -> tuple[dict[str, Any], list[Assumption]]:
    """Return the `services` of the generic profile, and what they assume."""
    assumptions = []
    radio = window.radio.take(window.radio.device >= window.first_learner)
    learning: dict[str, Any] = {}
    if (radio.mcs > TOP_QAM256_MCS).any():
        learning["mcs_table"] = 1
    if np.isfinite(radio.rank).any():
        learning["max_rank"] = 1 + bool((radio.rank > 1).any())
    elif len(radio) and not len(window.transfers):
        learning["max_rank"] = 1
        assumptions.append(
            Assumption("services.learning.max_rank", "no rank was reported, so links have one layer")
        )
    return {"learning": learning, "urllc": _estimate_urllc_service(window, base)}, assumptions


def _estimate_urllc_service(window: CalibrationWindow, base: Scenario) -> dict[str, Any]:
    """Estimate the target BLER only from a higher error rate: a good link stays below its target."""
    radio = window.radio
    radio = radio.take((radio.device < window.first_learner) & (radio.block_errors <= radio.blocks))
    error_rate = radio.block_errors.sum() / max(radio.blocks.sum(), MIN_BLOCK_COUNT)
    if error_rate > 2 * base.services.urllc.target_bler:
        return {"target_bler": min(round_significant(error_rate, 2), 0.5)}
    return {}
