"""Handover settings."""

from pydantic import Field

from airtakt_twin.scenario.section import ScenarioSection


class HandoverSettings(ScenarioSection):
    """Event A3 (TS 38.331, 5.5.4.4): a neighbour cell is stronger than the serving cell."""

    enabled: bool = True
    hysteresis_db: float = Field(default=3.0, ge=0, le=30)
    """Required RSRP margin of the neighbour cell: the sum of the A3 offset and the hysteresis."""
    time_to_trigger_s: float = Field(default=0.16, ge=0, le=5.12)
    interruption_s: float = Field(default=0.04, ge=0, le=10)
    """Time without transmissions in either direction after a handover."""
    min_track_m: float = Field(default=2.5, ge=0, le=10)
    """Devices on shorter tracks keep their cell. The default tracks only model the Doppler effect."""
