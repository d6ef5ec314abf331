"""The effective link adaptation of one traffic class and direction under a scenario's RAN profile."""

from dataclasses import dataclass
from typing import Any

from airtakt_twin.scenario.ran import DB_PER_CQI, PROFILES
from airtakt_twin.scenario.scenario import Scenario

CQI_BLER = {1: 0.1, 2: 0.1, 3: 1e-5}
"""The BLER that defines a CQI, by table (TS 38.214, 5.2.2.1)."""
URLLC_BLOCK_BITS, BULK_BLOCK_BITS = 600, 4000
OCUDU_OLLA_INCREMENT = 0.001
"""After a success, in dB in the uplink and in CQI steps in the downlink."""
OCUDU_CSI_PERIOD_S = 0.02
OAI_BLER_WINDOW_S = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class LinkAdaptation:
    """Fields without a docstring are those of `LinkSettings`."""

    mcs_table: int
    min_mcs: int
    max_mcs: int
    max_rank: int
    target_bler: float
    outer_loop_step_db: float
    outer_loop_limit_db: float
    harq_attempts: int
    threshold_bler: float
    """The MCS and CQI thresholds are the SINRs at which a block of `threshold_bits` has this BLER."""
    threshold_bits: int
    cqi_period_s: float
    has_carrier_wide_cqi: bool
    """Whether CQI is measured over the whole carrier instead of the PRB range of the class."""
    bler_window_s: float
    """If positive, the BLER of each such window moves the MCS by one, instead of an outer loop."""


def resolve_link_adaptation(scenario: Scenario, direction: int, *, urllc: bool) -> LinkAdaptation:
    """Combine `services`, the profile's defaults and `ran`. `direction` is 0 (uplink) or 1 (downlink)."""
    name, link = scenario.ran.profile, scenario.ran.directions[direction]
    profile, service = PROFILES[name], scenario.services.urllc if urllc else scenario.services.learning
    values: dict[str, Any] = {"min_mcs": 0, "max_mcs": 28} | service.model_dump()
    values |= profile.defaults[direction].model_dump(exclude_none=True) | link.model_dump(exclude_none=True)
    if urllc:
        values |= {key: values.get(f"urllc_{key}", values[key]) for key in ("mcs_table", "max_mcs")}
    table, target_bler, step_db = values["mcs_table"], values["target_bler"], values["outer_loop_step_db"]
    if name == "amarisoft" and table == 3:  # This table has a target of its own.
        target_bler = CQI_BLER[table]
    if name == "ocudu" and link.outer_loop_step_db is None:
        # OCUDU asserts that the increment is below about five times the target.
        increment_db = min(OCUDU_OLLA_INCREMENT, target_bler) * (DB_PER_CQI if direction else 1)
        step_db = increment_db * (1 - target_bler) / target_bler
    is_ocudu_downlink = name == "ocudu" and direction == 1
    return LinkAdaptation(
        mcs_table=table,
        min_mcs=values["min_mcs"],
        max_mcs=values["max_mcs"],
        max_rank=values["max_rank"],
        target_bler=target_bler,
        outer_loop_step_db=step_db,
        outer_loop_limit_db=values["outer_loop_limit_db"],
        harq_attempts=profile.harq_attempts
        or (service.uplink_attempts, service.downlink_attempts)[direction],
        threshold_bler=target_bler if name == "generic" else CQI_BLER[table],
        threshold_bits=URLLC_BLOCK_BITS if urllc and name == "generic" else BULK_BLOCK_BITS,
        cqi_period_s=max(scenario.phy.cqi_period_s, OCUDU_CSI_PERIOD_S * is_ocudu_downlink),
        has_carrier_wide_cqi=is_ocudu_downlink,
        bler_window_s=OAI_BLER_WINDOW_S * (name == "oai"),
    )
