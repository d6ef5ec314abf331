"""The devices of a site: their names, roles and requirements."""

from dataclasses import dataclass, replace
from enum import StrEnum

from airtakt.core.errors import InputError
from airtakt.core.labels import normalize_label

MAX_NAME_LENGTH = 128


def check_name(field_name: str, name: str) -> None:
    """Raise `InputError` unless `name` has 1 to `MAX_NAME_LENGTH` printable characters.

    Any printable text is valid, because every output escapes it.
    """
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise InputError(f"{field_name} is {name[:40]!r}; use 1 to {MAX_NAME_LENGTH} printable characters")


def check_range(field_name: str, value: float, low: float, high: float) -> None:
    """Raise `InputError` if `value` is NaN or outside [`low`, `high`]."""
    if not low <= value <= high:
        raise InputError(f"{field_name} is {value}; it must lie between {low:g} and {high:g}")


class Role(StrEnum):
    URLLC = "urllc"
    LEARNER = "learner"
    SENSOR = "sensor"


@dataclass(frozen=True, slots=True, kw_only=True)
class Requirement:
    """The service requirement of a URLLC device's application (Ganjalizadeh et al., eq. 4 and 7)."""

    delay_bound_s: float
    survival_time_s: float
    downlink_delay_bound_s: float | None = None
    """Overrides `delay_bound_s` for the downlink."""
    availability: float = 0.99
    sensitivity: float = 0.02
    """The tolerated probability that availability falls below `availability`."""
    period_s: float | None = None
    """The send interval of a periodic flow. If set, missing packets count as an outage."""

    def __post_init__(self) -> None:
        for name in ("delay_bound_s", "downlink_delay_bound_s", "period_s"):
            if (value := getattr(self, name)) is not None:
                check_range(name, value, 1e-6, 86_400)
        check_range("survival_time_s", self.survival_time_s, 0, 86_400)
        check_range("availability", self.availability, 0, 1)
        check_range("sensitivity", self.sensitivity, 0, 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class Binding:
    """A source-specific label for a device, such as `rnti:1:0x4601`."""

    label: str
    source: str = ""
    """If empty, the binding applies to every source."""
    shared: bool = False
    """Allows an RNTI that is also bound to another device. `imsi:` and `ip:` labels can always be shared."""

    def __post_init__(self) -> None:
        check_name("a binding's label", self.label)
        if self.source:
            check_name("a binding's source", self.source)


@dataclass(frozen=True, slots=True, kw_only=True)
class Device:
    """An inventory entry. Raises `InputError` if a field is invalid or does not apply to `role`."""

    name: str
    role: Role
    requirement: Requirement | None = None
    """Required for URLLC devices and invalid for other roles."""
    sensor_class: str = ""
    """Valid only for sensors. If empty, the class named `default` applies."""
    bindings: tuple[Binding, ...] = ()

    def __post_init__(self) -> None:
        check_name("a device's name", self.name)
        if self.role == Role.URLLC and self.requirement is None:
            raise InputError(
                f"URLLC device {self.name!r} has no requirement; set delay_bound_s and survival_time_s"
            )
        if self.role != Role.URLLC and self.requirement is not None:
            raise InputError(f"{self.role} {self.name!r} has a requirement; remove it or set role to urllc")
        if self.role != Role.SENSOR and self.sensor_class:
            raise InputError(
                f"{self.role} {self.name!r} has a sensor class; remove sensor_class or set role to sensor"
            )

    def without_label(self, source: str, label: str) -> "Device":
        """Return a copy without the bindings that match `label` in `source`."""
        retained = (
            binding
            for binding in self.bindings
            if binding.source not in ("", source) or normalize_label(binding.label) != normalize_label(label)
        )
        return replace(self, bindings=tuple(retained))
