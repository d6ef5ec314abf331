"""Groups of devices that share their traffic and requirements."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from airtakt.core.inventory import Requirement, check_name
from airtakt_twin.scenario.section import Position, ScenarioSection, UnitInterval

MAX_DEVICES = 2000
MAX_ROUTE_WAYPOINTS = 1000

_scalar_to_list = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
_Loss = Annotated[float, Field(ge=-60, le=200)]
_Duration = Annotated[float, Field(ge=0, le=3600)]


class MeasuredLink(ScenarioSection):
    """A link measured at a site. It overrides path loss, shadowing and `power_w`."""

    losses_db: tuple[_Loss, ...] = Field(min_length=1)
    """Loss to each cell, averaged over fading. The cell with the minimum loss is the serving cell."""
    uplink_loss_db: _Loss = 0.0
    """Additional uplink loss that power control does not compensate."""
    uplink_prbs: int = Field(default=275, ge=1, le=275)
    """Maximum grant size that the device's power budget allows."""


class DeviceGroup(ScenarioSection):
    count: int = Field(ge=0, le=MAX_DEVICES)
    """Optional if `names` or `positions_m` is set."""
    names: tuple[str, ...] = ()
    """If empty, names are the group name followed by an index."""
    positions_m: tuple[Position, ...] = ()
    """If empty, positions are drawn uniformly according to `placement`."""
    placement: Literal["layout", "episode"] = "layout"
    """Whether random positions are seeded by the scenario's `layout` or redrawn in each episode."""
    height_m: float = Field(default=1.5, ge=0, le=50)
    speed_m_per_s: float = Field(default=3 / 3.6, ge=0, le=50)
    track_m: float = Field(default=0.5, ge=0, le=10)
    """Length of the line segment on which a device oscillates. Its heading is drawn per episode."""
    route_m: tuple[Position, ...] = Field(default=(), max_length=MAX_ROUTE_WAYPOINTS)
    """Waypoints of a closed route on which the devices are spread evenly. It replaces the track."""
    random_waypoints: bool = False
    """Whether each device moves to uniformly drawn waypoints, without pauses. It replaces the track."""
    power_w: float = Field(default=0.2, ge=1e-6, le=2)
    noise_figure_db: float = Field(default=9.0, ge=0, le=60)
    extra_loss_db: Annotated[tuple[_Loss, ...], _scalar_to_list] = (0.0,)
    """Applied to all links of a device. One value for the group, or one per device."""
    links: tuple[MeasuredLink, ...] = ()
    """One per device, as written by `airtakt calibrate`. If empty, links are derived from positions."""

    @model_validator(mode="before")
    @classmethod
    def _infer_count(cls, provided: Any) -> Any:
        if isinstance(provided, dict):
            for key in ("names", "positions_m"):
                if provided.get(key) and isinstance(provided[key], list | tuple):
                    return {"count": len(provided[key])} | provided
        return provided

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        shared_lengths = {"names": 0, "positions_m": 0, "links": 0, "extra_loss_db": 1, "compute_s": 1}
        for key, shared_length in shared_lengths.items():
            if (entry_count := len(getattr(self, key, range(shared_length)))) not in (
                shared_length,
                self.count,
            ):
                raise ValueError(
                    f"{key} has {entry_count} entries but count is {self.count}; give one per device"
                )
        for name in self.names:
            check_name("a name", name)
        return self

    @model_validator(mode="after")
    def _check_mobility(self) -> Self:
        if len(set(self.route_m)) == 1:
            raise ValueError("route_m has one distinct waypoint; give at least two, or use positions_m")
        for first, second in (
            ("route_m", "random_waypoints"),
            ("route_m", "positions_m"),
            ("route_m", "links"),
            ("random_waypoints", "links"),
        ):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"{first} cannot be combined with {second}; remove one of them")
        return self

    @property
    def has_route(self) -> bool:
        return bool(self.route_m) or self.random_waypoints

    def get_device_names(self, group: str) -> tuple[str, ...]:
        """Return `names`, or names generated from the group name `group` if it is empty."""
        return self.names or tuple(f"{group}-{index:02d}" for index in range(self.count))


class UrllcGroup(DeviceGroup):
    """Periodic control traffic. The defaults are the paper's mobile robots."""

    speed_m_per_s: float = Field(default=30 / 3.6, ge=0, le=50)
    track_m: float = Field(default=2.0, ge=0, le=10)
    period_s: float = Field(default=0.006, ge=2.5e-4, le=60)
    phases: Literal["random", "aligned"] = "random"
    """Whether each flow has a random offset within the period, or all flows send simultaneously."""
    uplink_bytes: int = Field(default=64, ge=0, le=1_000_000)
    """0 disables traffic in this direction."""
    downlink_bytes: int = Field(default=80, ge=0, le=1_000_000)
    uplink_delay_bound_s: float = Field(default=0.006, ge=1e-4, le=10)
    downlink_delay_bound_s: float = Field(default=0.004, ge=1e-4, le=10)
    discard_after_s: float | None = Field(default=None, ge=1e-4, le=10)
    """Age at which the sender discards an unsent packet. Defaults to the delay bound."""
    survival_time_s: float = Field(default=0.006, ge=0, le=3600)
    availability: UnitInterval = 0.99
    sensitivity: UnitInterval = 0.02
    """The tolerated probability that availability falls below `availability` (eq. 7)."""

    @property
    def requirement(self) -> Requirement:
        return Requirement(
            delay_bound_s=self.uplink_delay_bound_s,
            downlink_delay_bound_s=self.downlink_delay_bound_s,
            survival_time_s=self.survival_time_s,
            availability=self.availability,
            sensitivity=self.sensitivity,
            period_s=self.period_s,
        )


class LearnerGroup(DeviceGroup):
    compute_s: Annotated[tuple[_Duration, ...], _scalar_to_list] = (0.05,)
    """Median local training time. One value for the group, or one per device."""
    compute_spread: float = Field(default=0.0, ge=0, le=3)
    """Standard deviation of ln(compute time) across devices, seeded by `layout`."""
    compute_jitter: float = Field(default=0.0, ge=0, le=3)
    """Standard deviation of ln(compute time) across the rounds of one device."""
    straggler_probability: UnitInterval = 0.0
    """Per-round probability that the compute time is multiplied by `straggler_factor`."""
    straggler_factor: float = Field(default=5.0, ge=1, le=1000)
    absent_probability: UnitInterval = 0.0
    """Per-round probability that a device is not eligible."""
    bit_widths: tuple[Annotated[int, Field(ge=1, le=32)], ...] = (4, 8, 16)
    """Supported quantization widths, in addition to 32 bits per parameter."""
    delta_codec: bool = True
    """Whether the devices support the delta codec. They do not if `bit_widths` is empty."""
