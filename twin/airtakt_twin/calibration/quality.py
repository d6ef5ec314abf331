"""Goodness of fit between a recording and its replay on the calibrated twin."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.telemetry import Direction
from airtakt_twin.calibration.data import CalibrationWindow
from airtakt_twin.calibration.flow_counters import DOWNTIME_S, MISSED, OBSERVED_S, PACKETS, compute_rates
from airtakt_twin.calibration.links import LinkFit
from airtakt_twin.calibration.statistics import (
    DOWN,
    UP,
    WindowStatistics,
    compute_finite_median,
    compute_group_quantiles,
)

GOOD_MEDIAN_ERROR = 0.1
GOOD_ROUND_ERROR = 0.25
MIN_ROUND_COUNT = 10
LINK_ERROR_RANGE_DB = 2.0, 10.0
"""The minimum covers what no report shows, such as the division of interference among cells."""


@dataclass(frozen=True, slots=True)
class MeasurementPair:
    """A recorded value and the twin's value; NaN if unmeasured."""

    recorded: float
    twin: float


@dataclass(frozen=True, slots=True, kw_only=True)
class RoundFit:
    count: int
    median_s: MeasurementPair
    """The median round duration, excluding pauses."""
    median_error: float
    """The ratio of the twin's median to the recorded median, minus 1."""
    typical_error: float
    """The median absolute error per round, relative to the shorter of the two durations."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceFit:
    name: str
    role: str
    cell: str | None
    cqi: MeasurementPair
    downlink_mcs: MeasurementPair
    uplink_sinr_db: MeasurementPair
    download_s: MeasurementPair
    upload_s: MeasurementPair
    total_s: MeasurementPair


@dataclass(frozen=True, slots=True, kw_only=True)
class FlowFit:
    device: str
    direction: str
    delay_median_s: MeasurementPair
    availability: MeasurementPair
    miss_rate: tuple[MeasurementPair, ...]
    """Without and with learning traffic, like `downtime_share`."""
    downtime_share: tuple[MeasurementPair, ...]
    required: float

    @property
    def disagrees(self) -> bool:
        """Whether exactly one of site and twin meets the availability requirement."""
        site, twin = self.availability.recorded, self.availability.twin
        return site < self.required <= twin or twin < self.required <= site


class MeasuredWindow(NamedTuple):
    window: CalibrationWindow
    statistics: WindowStatistics


def compute_round_fit(recorded: CalibrationWindow, replayed: CalibrationWindow) -> RoundFit | None:
    """Compare round durations. Return None if the recording has no rounds."""
    if not recorded.rounds:
        return None
    site_s, twin_s = get_durations_s(recorded), get_durations_s(replayed)
    return RoundFit(
        count=len(site_s),
        median_s=MeasurementPair(compute_finite_median(site_s), compute_finite_median(twin_s)),
        median_error=compute_finite_median(twin_s) / compute_finite_median(site_s) - 1,
        typical_error=float(np.expm1(compute_finite_median(np.abs(np.log(twin_s / site_s))))),
    )


def get_durations_s(window: CalibrationWindow) -> Floats:
    """Return the duration of each round in seconds."""
    return np.array([each.duration_s for each in window.rounds])


def classify_fit(rounds: RoundFit | None) -> str:
    """Return `good`, `poor`, or `unchecked` if there are too few rounds."""
    if rounds is None or rounds.count < MIN_ROUND_COUNT:
        return "unchecked"
    within_tolerance = (
        abs(rounds.median_error) <= GOOD_MEDIAN_ERROR and rounds.typical_error <= GOOD_ROUND_ERROR
    )
    return "good" if within_tolerance else "poor"


def compute_device_fits(
    recorded: MeasuredWindow, replayed: MeasuredWindow, links: LinkFit
) -> list[DeviceFit]:
    """Compare each device's mean radio measurements and median transfer times."""

    def compute_metrics(run: MeasuredWindow) -> dict[str, Floats]:
        transfers, devices = run.window.transfers, len(run.window.devices)
        radio = run.statistics
        return {
            "cqi": radio.cqi[DOWN],
            "downlink_mcs": radio.mcs[DOWN],
            "uplink_sinr_db": radio.sinr_db[UP],
        } | {
            name: compute_group_quantiles(transfers.device, getattr(transfers, name), devices, 0.5)
            for name in ("download_s", "upload_s", "total_s")
        }

    site, twin, cells = compute_metrics(recorded), compute_metrics(replayed), recorded.window.cells
    return [
        DeviceFit(
            name=device.name,
            role=device.role,
            cell=cells[links.cell[index]] if cells else None,
            **{name: MeasurementPair(float(site[name][index]), float(twin[name][index])) for name in site},
        )
        for index, device in enumerate(recorded.window.devices)
    ]


def compute_link_error_db(recorded: MeasuredWindow, replayed: MeasuredWindow) -> float:
    """Return the root mean square error of the links' reported quality, within `LINK_ERROR_RANGE_DB`."""
    errors_db = recorded.statistics.quality_db - replayed.statistics.quality_db
    errors_db = errors_db[np.isfinite(errors_db)]
    return round(
        float(np.clip(np.sqrt(errors_db @ errors_db / max(len(errors_db), 1)), *LINK_ERROR_RANGE_DB)), 1
    )


def compute_flow_fits(recorded: MeasuredWindow, replayed: MeasuredWindow) -> list[FlowFit]:
    """Compare the median delay, the misses and the downtime of each recorded URLLC flow."""
    site_s, twin_s = recorded.statistics.packet_delay_s, replayed.statistics.packet_delay_s

    def compare_rates(counter: int, exposure: int, direction: int, index: int) -> tuple[MeasurementPair, ...]:
        site, twin = (
            compute_rates(run.window.flow_totals[:, :, direction, index], counter, exposure).tolist()
            for run in (recorded, replayed)
        )
        return tuple(map(MeasurementPair, site, twin))

    return [
        FlowFit(
            device=device.name,
            direction=direction.name.lower(),
            delay_median_s=MeasurementPair(float(site_s[direction, index]), float(twin_s[direction, index])),
            availability=MeasurementPair(
                share, replayed.window.availability.get((device.name, direction), np.nan)
            ),
            miss_rate=compare_rates(MISSED, PACKETS, direction, index),
            downtime_share=compare_rates(DOWNTIME_S, OBSERVED_S, direction, index),
            required=device.requirement.availability,
        )
        for index, device in enumerate(recorded.window.devices)
        for direction in Direction
        if device.requirement
        and (share := recorded.window.availability.get((device.name, direction))) is not None
    ]
