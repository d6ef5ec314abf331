"""Battery sensors on a dedicated band. The defaults are Table I of Liu and Bennis."""

import math
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from airtakt.core.inventory import Device, Role
from airtakt.core.sensors.classes import Estimator, Objective, Rule, SensorClass

_TABLE_I = SensorClass()


class SensorSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    count: int = Field(default=50, ge=0, le=1_000_000)
    bandwidth_hz: float = Field(default=1e6, gt=0)
    """Total bandwidth W, divided equally among the sensors."""
    distance_m: float = Field(default=15.0, ge=1, le=10_000)
    carrier_hz: float = Field(default=2.625e9, ge=3e8, le=1e11)
    rice_factor_lin: float = Field(default=0.0, ge=0, le=1e6)
    """Ratio of direct-path power to scattered power. 0 is Rayleigh fading."""

    arrivals: Literal["half-normal", "exponential", "periodic"] = "half-normal"
    mean_gap_s: float = Field(default=0.1, ge=1e-5, le=1e5)
    jitter: float = Field(default=0.2, ge=0, le=1)
    """Half-width of the triangular distribution of periodic inter-arrival times, relative to the mean."""
    hurst: float = Field(default=0.5, ge=0.5, lt=1)
    """Hurst exponent. Above 0.5, a sensor's inter-arrival times are long-range dependent."""

    rule: Rule = _TABLE_I.rule
    objective: Objective = _TABLE_I.objective
    estimator: Estimator = _TABLE_I.estimator
    packet_bits: float = _TABLE_I.packet_bits
    noise_dbm_per_hz: float = _TABLE_I.noise_dbm_per_hz
    max_power_w: float = _TABLE_I.max_power_w
    queue_limit_s: float = _TABLE_I.queue_limit_s
    violation_probability: float = _TABLE_I.violation_probability
    age_exponent: float = _TABLE_I.age_exponent
    age_cost_limit: float = _TABLE_I.age_cost_limit
    v_per_mw: float = _TABLE_I.v_per_mw

    @model_validator(mode="after")
    def _check_class(self) -> Self:
        self.to_sensor_class()
        return self

    def to_sensor_class(self) -> SensorClass:
        """Return the controller's `SensorClass`, with per-sensor bandwidth. Raises `InputError`."""
        class_settings = self.model_dump(include=set(SensorClass.__dataclass_fields__))
        class_settings["bandwidth_hz"] /= max(self.count, 1)
        return SensorClass(**class_settings)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"sensor-{index:02d}" for index in range(self.count))

    @property
    def inventory(self) -> tuple[Device, ...]:
        return tuple(Device(name=name, role=Role.SENSOR) for name in self.names)

    @property
    def mean_gain_lin(self) -> float:
        """ITU-R P.1238's factory path loss, as in the paper's section V."""
        loss_db = 33 * math.log10(self.distance_m) + 20 * math.log10(self.carrier_hz / 1e9) + 32
        return math.pow(10, -loss_db / 10)
