"""Background traffic: devices that load the network but neither train nor have a delay bound."""

from typing import Literal, Self

from pydantic import Field, model_validator

from airtakt_twin.scenario.devices import DeviceGroup


class BackgroundGroup(DeviceGroup):
    """Devices with the link adaptation of learning traffic. The defaults describe fixed devices."""

    speed_m_per_s: float = Field(default=0.0, ge=0, le=50)
    uplink_bps: float = Field(default=0.0, ge=0, le=1e10)
    """Mean offered load of one device."""
    downlink_bps: float = Field(default=0.0, ge=0, le=1e10)
    model: Literal["constant", "video", "ftp3"] = "constant"
    """Periodic packets; frames of varying size (TR 38.838, 5.1.1); or Poisson file arrivals (TR 36.872)."""
    frame_rate_hz: float = Field(default=30.0, ge=0.01, le=1000)
    file_bytes: float = Field(default=5e5, ge=1000, le=1e10)
    priority: Literal["high", "equal", "low"] = "equal"
    """Scheduling priority relative to learning traffic. URLLC always precedes both."""
    buffer_bytes: float = Field(default=1e7, ge=1, le=1e12)
    """The sender drops an arrival while at least this many bytes are unsent."""

    @model_validator(mode="after")
    def _check_load(self) -> Self:
        if self.count and not (self.uplink_bps or self.downlink_bps):
            raise ValueError("uplink_bps and downlink_bps are both 0; set at least one of them")
        return self
