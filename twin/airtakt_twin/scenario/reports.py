"""Content and quality of simulated RAN reports. Packet records and transfers are never degraded."""

from typing import Literal, NamedTuple, TypeAlias

from pydantic import Field

from airtakt_twin.scenario.section import ScenarioSection, UnitInterval

Measure: TypeAlias = Literal[
    "cell",
    "neighbour_cell",
    "uplink_sinr_db",
    "downlink_sinr_db",
    "reference_sinr_db",
    "rsrp_dbm",
    "uplink_cqi",
    "downlink_cqi",
    "mcs",
    "rank",
    "buffer_bytes",
    "throughput_bps",
    "prbs",
    "blocks",
    "block_errors",
    "total_prbs",
    "used_prbs",
    "urllc_prbs",
    "learning_prbs",
]


class ReportGrade(NamedTuple):
    period_s: float
    missing: frozenset[Measure]


_TWIN_ONLY_MEASURES: frozenset[Measure] = frozenset(
    (
        "neighbour_cell",
        "downlink_sinr_db",
        "reference_sinr_db",
        "uplink_cqi",
        "prbs",
        "urllc_prbs",
        "learning_prbs",
    )
)
GRADES = {
    "full": ReportGrade(0.2, frozenset()),
    "ocudu": ReportGrade(1.0, _TWIN_ONLY_MEASURES | {"rsrp_dbm"}),
    "oai": ReportGrade(1.28, _TWIN_ONLY_MEASURES | {"buffer_bytes", "total_prbs", "used_prbs"}),
}


class ReportSettings(ScenarioSection):
    grade: Literal["full", "ocudu", "oai"] = "full"
    """All measurements, or the measurements and report period of OCUDU or OpenAirInterface."""
    period_s: float | None = Field(default=None, ge=2.5e-4, le=60)
    """Defaults to the period of `grade`."""
    missing: tuple[Measure, ...] = ()
    """Measurements omitted from every report, in addition to those that `grade` omits."""
    drop_probability: UnitInterval = 0.0
    """Probability that the report of a period is lost."""
    stale_probability: UnitInterval = 0.0
    """Probability that a device's row repeats its previous values."""
    unreported_share: UnitInterval = 0.0
    """Fraction of devices that appear in no report."""

    @property
    def interval_s(self) -> float:
        return self.period_s or GRADES[self.grade].period_s

    @property
    def unmeasured(self) -> frozenset[Measure]:
        return GRADES[self.grade].missing.union(self.missing)
