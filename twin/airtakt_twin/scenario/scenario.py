"""The top-level scenario model and its cross-section validation."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import Field, ValidationError, model_validator

from airtakt.config.validation import KeyPath, format_validation_error
from airtakt.core.errors import InputError
from airtakt.core.inventory import check_name
from airtakt_twin.scenario.background import BackgroundGroup
from airtakt_twin.scenario.devices import MAX_DEVICES, DeviceGroup, LearnerGroup, MeasuredLink, UrllcGroup
from airtakt_twin.scenario.halls import draw_settings
from airtakt_twin.scenario.handover import HandoverSettings
from airtakt_twin.scenario.network import Carrier, Cells, Hall, Mac, Phy, Services
from airtakt_twin.scenario.ran import (
    PROFILES,
    RanSettings,
    find_generic_settings,
    remove_generic_settings,
)
from airtakt_twin.scenario.reports import ReportSettings
from airtakt_twin.scenario.section import ScenarioSection
from airtakt_twin.scenario.sensors import SensorSettings

MAX_PACKETS_PER_S = 500_000
MAX_REPORT_ROWS_PER_S = 500_000
MAX_STEP_S = 3600.0
MAX_ROAMING_LINKS = 30_000
MAX_ROWS_PER_STEP = 15_000_000  # The telemetry of a round or pause is one batch of about 100 bytes per row.
MAX_TRACK_WAVELENGTHS = 100_000  # The fading table takes about 5 kB per wavelength.


GROUP_SECTIONS = ("urllc", "learners", "background")
"""The sections that hold device groups, in device index order."""


class Training(ScenarioSection):
    min_updates: int = Field(default=15, ge=1)
    """n: a round ends when this many updates have arrived."""
    model_bytes: float = Field(default=2e6, ge=1, le=1e11)
    """Model size at 32 bits per parameter."""
    timeout_s: float = Field(default=10.0, ge=1e-3, le=3600)
    aggregation_s: float = Field(default=0.0, ge=0, le=3600)
    """Server-side aggregation time."""


class Scenario(ScenarioSection):
    version: Literal[1] = 1
    name: str = Field(default="scenario", min_length=1, max_length=128)
    layout: int = Field(default=0, ge=0)
    """Seed of the positions and of position-dependent values: line of sight, shadowing and spreads."""
    random_hall: bool = False
    """Whether each episode samples the settings that the scenario does not set."""
    hall: Hall = Hall()
    cells: Cells = Cells()
    carrier: Carrier = Carrier()
    phy: Phy = Phy()
    mac: Mac = Mac()
    services: Services = Services()
    ran: RanSettings = RanSettings()
    urllc: dict[str, UrllcGroup] = Field(default_factory=dict)
    learners: dict[str, LearnerGroup] = Field(default_factory=dict)
    background: dict[str, BackgroundGroup] = Field(default_factory=dict)
    handover: HandoverSettings = HandoverSettings()
    training: Training = Training()
    reports: ReportSettings = ReportSettings()
    sensors: SensorSettings = SensorSettings()

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Validate nested settings in TOML layout. Raises `InputError`."""
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise InputError(
                format_validation_error(error, get_known_keys=_get_known_keys, max_errors=1)
            ) from None

    def apply_overrides(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with dotted keys set, as in `{"carrier.urllc_slice": 0.25}`. Raises `InputError`.

        Another `ran.profile` starts from that gNB's defaults: it discards the previous link adaptation.
        """
        settings = self.model_dump(exclude_unset=True)
        if (profile := str(changes.get("ran.profile", self.ran.profile)).lower()) != self.ran.profile:
            settings = remove_generic_settings(settings, profile)
            settings["ran"] = self.ran.model_dump(exclude_unset=True, exclude={"uplink", "downlink"})
        for key, value in changes.items():
            self._check_group_exists(*key.split("."))
            for part in reversed(key.split(".")):
                value = {part: value}
            settings = merge_settings(settings, value)
        return self.from_settings(settings)

    def sample_for_episode(self, seed: int) -> Self:
        """Return the scenario of episode `seed`: a sampled one if `random_hall` is set, otherwise `self`."""
        if not self.random_hall:
            return self
        provided = self.model_dump(exclude_unset=True) | {"random_hall": False}
        draws_ran = "ran" not in provided and not find_generic_settings(self)
        sampled = draw_settings(seed, provided, draws_ran=draws_ran)
        sampled = remove_generic_settings(sampled, sampled.get("ran", {}).get("profile", self.ran.profile))
        return self.from_settings(merge_settings(sampled, provided))

    @property
    def groups(self) -> list[tuple[str, DeviceGroup]]:
        """`(name, group)` pairs in device index order: URLLC, learner, then background groups."""
        return [item for section in GROUP_SECTIONS for item in getattr(self, section).items()]

    @property
    def links(self) -> dict[int, MeasuredLink]:
        """Measured links by device index."""
        device_links = (link for _, group in self.groups for link in group.links or [None] * group.count)
        return {device: link for device, link in enumerate(device_links) if link}

    @property
    def urllc_names(self) -> tuple[str, ...]:
        return tuple(name for key, group in self.urllc.items() for name in group.get_device_names(key))

    @property
    def learner_names(self) -> tuple[str, ...]:
        return tuple(name for key, group in self.learners.items() for name in group.get_device_names(key))

    @property
    def max_step_s(self) -> float:
        """Maximum duration of a round or pause whose telemetry fits in memory."""
        return min(MAX_STEP_S, MAX_ROWS_PER_STEP / (self._packets_per_s + self._report_rows_per_s))

    @property
    def _packets_per_s(self) -> float:
        return sum(2 * group.count / group.period_s for group in self.urllc.values())

    @property
    def _report_rows_per_s(self) -> float:
        return 2 * (sum(group.count for _, group in self.groups) + self.cells.size) / self.reports.interval_s

    def _check_group_exists(self, section: str, *subkeys: str) -> None:
        if section in GROUP_SECTIONS and len(subkeys) > 1 and not self.random_hall:
            groups = getattr(self, section)
            if subkeys[0] not in groups:
                raise InputError(
                    f"{section} has no group {subkeys[0]!r}, only {[*groups]}; "
                    f"to add it, set {section}.{subkeys[0]}={{count=1}}"
                )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.ran.profile != "generic" and (keys := find_generic_settings(self)):
            raise ValueError(
                f"{PROFILES[self.ran.profile].title} has no setting for {keys[0]}; remove it, "
                "and configure the gNB under [ran.uplink] and [ran.downlink]"
            )
        if not self.random_hall:
            self.ran.check_cells(self.carrier, self.cells.size)
            self._check_size()
            self._check_devices()
            self._check_links()
            self._check_positions()
        return self

    def _check_size(self) -> None:
        groups = [group for _, group in self.groups]
        devices = sum(group.count for group in groups)
        packets_per_s, rows_per_s = self._packets_per_s, self._report_rows_per_s
        roaming_count = sum(group.count for group in groups if group.has_route)
        track_m = sum(group.count * group.track_m for group in groups if not group.has_route)
        wavelengths = track_m / self.carrier.wavelength_m
        rows = (packets_per_s + rows_per_s) * self.training.timeout_s
        for amount, limit, quantity, remedy in (
            (devices, MAX_DEVICES, "devices", "decrease a group's count"),
            (packets_per_s, MAX_PACKETS_PER_S, "URLLC packets per second", "increase a group's period_s"),
            (wavelengths, MAX_TRACK_WAVELENGTHS, "wavelengths of track", "decrease a group's track_m"),
            (
                roaming_count * self.cells.size,
                MAX_ROAMING_LINKS,
                "links between cells and devices on routes",
                "decrease a group's count",
            ),
            (rows_per_s, MAX_REPORT_ROWS_PER_S, "report rows per second", "increase reports.period_s"),
            (rows, MAX_ROWS_PER_STEP, "telemetry rows per round", "decrease training.timeout_s"),
        ):
            if amount > limit:
                raise ValueError(f"there are {amount:,.0f} {quantity} and the limit is {limit:,}; {remedy}")

    def _check_devices(self) -> None:
        if (min_updates := self.training.min_updates) > (learners := len(self.learner_names)):
            raise ValueError(
                f"training.min_updates is {min_updates} but there are {learners} learners; "
                "decrease it, or add devices under [learners.NAME]"
            )
        names = (name for key, group in self.groups for name in group.get_device_names(key))
        for name, use_count in Counter(names).items():
            check_name("a device's name", name)
            if use_count > 1:
                raise ValueError(
                    f"{use_count} devices are named {name!r}; change a group's name or its names"
                )

    def _check_links(self) -> None:
        for name, group in self.groups:
            for link in group.links:
                if len(link.losses_db) != self.cells.size:
                    raise ValueError(
                        f"a link of group {name!r} has {len(link.losses_db)} losses_db but there are "
                        f"{self.cells.size} cells; give one per cell"
                    )

    def _check_positions(self) -> None:
        hall = self.hall
        sections: dict[str, Cells | DeviceGroup] = {"cells": self.cells}
        for kind in GROUP_SECTIONS:
            sections |= {f"{kind}.{name}": group for name, group in getattr(self, kind).items()}
        for key, section in sections.items():
            if section.height_m > hall.height_m:
                raise ValueError(f"{key}.height_m is {section.height_m}; it must not exceed hall.height_m")
            setting = "route_m" if getattr(section, "route_m", ()) else "positions_m"
            for x_m, y_m in getattr(section, setting):
                if not (0 <= x_m <= hall.length_m and 0 <= y_m <= hall.width_m):
                    raise ValueError(
                        f"{key}.{setting} has [{x_m}, {y_m}], outside the hall of "
                        f"{hall.length_m:g} by {hall.width_m:g} m; move it or enlarge the hall"
                    )
            if hall.clutter.endswith("H") and key != "cells" and section.height_m >= self.cells.height_m:
                raise ValueError(
                    f"{key}.height_m is {section.height_m}, but with hall.clutter {hall.clutter} "
                    "cells must be higher than devices; increase cells.height_m, or use SL or DL"
                )


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Recursively merge nested settings. Values in `overrides` take precedence over `base`."""
    merged = dict(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge_settings(base[key], value) if both_tables else value
    return merged


def _get_known_keys(path: KeyPath) -> list[str]:
    model: Any = Scenario
    for part in path:
        entries = [
            kind for kind in get_args(model) if kind not in (str, ...)
        ]  # Item type of a dict or tuple.
        model = entries[0] if entries else model.model_fields[part].annotation
    return list(model.model_fields)
