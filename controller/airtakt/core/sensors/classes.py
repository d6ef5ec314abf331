"""Sensor class configuration: traffic, bandwidth and requirements."""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from airtakt.core.errors import InputError
from airtakt.core.inventory import check_name, check_range

DEFAULT_CLASS = "default"


class Rule(StrEnum):
    """The power allocation rule of a class."""

    DEFAULT = "default"
    """Minimizes cost subject to eq. 8 per sample, the long-run violation rate and the age limit."""
    LONG_RUN = "long-run"
    """Enforces only the long-run violation rate and the age limit."""
    PAPER = "paper"
    MAX_POWER = "max-power"


class Objective(StrEnum):
    """The per-sample cost that a fitted table minimizes."""

    POWER = "power"
    ENERGY = "energy"


class Estimator(StrEnum):
    """The method that aggregates the sensors' tail summaries into one model."""

    POOLED = "pooled"
    FEDAVG = "fedavg"
    SELECTED = "selected"
    """The paper's method: average only the local models that problem 20 selects."""


class SensorLink(NamedTuple):
    """The parameters of eq. 1 for one sensor's subband."""

    nat_airtime_s: float
    """Packet airtime at a spectral efficiency of 1 nat/s/Hz: K D ln 2 / W."""
    noise_w: float
    max_power_w: float


@dataclass(frozen=True, slots=True, kw_only=True)
class SensorClass:
    """Sensors with similar traffic, channel and requirements. The defaults are the paper's Table I.

    Raises `InputError` for a value out of range. A new field needs a default and an entry in
    `STORED_CLASS_FIELDS`.
    """

    name: str = DEFAULT_CLASS
    rule: Rule = Rule.DEFAULT
    objective: Objective = Objective.POWER
    estimator: Estimator = Estimator.POOLED
    bandwidth_hz: float = 20e3
    """Bandwidth per sensor: W / K."""
    packet_bits: float = 10e3
    noise_dbm_per_hz: float = -174.0
    max_power_w: float = 0.01
    queue_limit_s: float = 0.2
    """q_th: a queuing delay above this limit is a violation."""
    violation_probability: float = 1e-4
    age_exponent: float = 1.0
    """beta: a peak age A costs A^beta / beta."""
    age_cost_limit: float = 0.25
    """f_th: the limit on that cost's mean. With beta = 1, the mean peak age in seconds."""
    v_per_mw: float = 10**-1.2
    """The weight V on power. Used only by `Rule.PAPER`."""

    def __post_init__(self) -> None:
        check_name("a sensor class's name", self.name)
        for name, enum_type in (("rule", Rule), ("objective", Objective), ("estimator", Estimator)):
            if (value := getattr(self, name)) not in list(enum_type):
                raise InputError(f"{name} is {value!r}; use one of {', '.join(enum_type)}")
            object.__setattr__(self, name, enum_type(value))
        for name, (low, high) in _RANGES.items():
            check_range(name, getattr(self, name), low, high)

    @property
    def link(self) -> SensorLink:
        """The link parameters derived from bandwidth, packet size, noise density and power limit."""
        noise_w = 1e-3 * 10 ** (self.noise_dbm_per_hz / 10) * self.bandwidth_hz
        return SensorLink(
            self.packet_bits * math.log(2) / self.bandwidth_hz, noise_w, float(self.max_power_w)
        )

    @property
    def peak_age_limit_s(self) -> float:
        """The constant peak age, in seconds, whose cost equals `age_cost_limit`."""
        return math.pow(self.age_exponent * self.age_cost_limit, 1 / self.age_exponent)


_RANGES = {
    "bandwidth_hz": (1, 1e10),
    "packet_bits": (1, 1e10),
    "noise_dbm_per_hz": (-220, -50),
    "max_power_w": (1e-9, 1e3),
    "queue_limit_s": (1e-6, 1e6),
    "violation_probability": (1e-9, 0.1),
    "age_exponent": (1, 8),
    "age_cost_limit": (1e-30, 1e30),
    "v_per_mw": (0, 1e12),
}
