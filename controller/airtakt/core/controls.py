"""Operator controls of a site: a hold on training, and maintenance windows. Times are Unix seconds."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from math import inf
from typing import Self

from airtakt.core.errors import LimitError

MAX_WINDOWS = 1_000
WHOLE_SITE = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Hold:
    """No round starts until `end_s` or, if that is None, until an operator resumes training."""

    start_s: float
    end_s: float | None = None
    reason: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class MaintenanceWindow:
    """An interval in which the time of `device`, or of the whole site, is unobserved."""

    device: str = WHOLE_SITE
    start_s: float
    end_s: float
    reason: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Controls:
    """The event that replaces a site's controls. A new one is issued whenever one of them starts or ends."""

    time_s: float = 0.0
    hold: Hold | None = None
    windows: tuple[MaintenanceWindow, ...] = ()
    """Active and scheduled windows."""

    @property
    def devices_in_maintenance(self) -> frozenset[str] | None:
        """The devices with an active window, or None if the whole site has one."""
        devices = frozenset(window.device for window in self.windows if window.start_s <= self.time_s)
        return None if WHOLE_SITE in devices else devices

    def get_hold_remaining_s(self, now_s: float) -> float:
        """Return the seconds until the hold ends: 0 without a hold, infinite for one without an end."""
        if self.hold is None:
            return 0.0
        return inf if self.hold.end_s is None else max(self.hold.end_s - now_s, 0.0)

    def advance_to(self, now_s: float) -> Self:
        """Return the controls at `now_s`, without those that have expired."""
        hold = self.hold if self.get_hold_remaining_s(now_s) else None
        windows = tuple(window for window in self.windows if window.end_s > now_s)
        return replace(self, time_s=now_s, hold=hold, windows=windows)

    def is_equivalent(self, other: Self) -> bool:
        """Return whether `other` has the same hold and windows, and the same devices in maintenance."""
        return (
            replace(self, time_s=other.time_s) == other
            and self.devices_in_maintenance == other.devices_in_maintenance
        )

    def add_windows(self, devices: Iterable[str], template: MaintenanceWindow) -> Self:
        """Return the controls with `template` for each of `devices`, replacing their windows that overlap it.

        Raises `LimitError` past `MAX_WINDOWS`.
        """
        added = {device: replace(template, device=device) for device in devices}
        retained = [
            window
            for window in self.windows
            if not (
                window.device in added and window.start_s < template.end_s and template.start_s < window.end_s
            )
        ]
        if (window_count := len(retained) + len(added)) > MAX_WINDOWS:
            raise LimitError(
                f"maintenance window count {window_count} exceeds {MAX_WINDOWS}; "
                "cancel some, or use one window for the whole site"
            )
        return replace(self, windows=(*retained, *added.values()))

    def remove_windows(self, devices: Collection[str], *, include_scheduled: bool) -> Self:
        """Return the controls without the active windows of `devices`, or all if `devices` is empty."""
        retained = (
            window
            for window in self.windows
            if (devices and window.device not in devices)
            or (window.start_s > self.time_s and not include_scheduled)
        )
        return replace(self, windows=tuple(retained))
