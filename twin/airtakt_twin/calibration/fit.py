"""Iterative calibration: replay the recorded rounds on the twin, compare, and update the parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from airtakt.core.arrays import fill_nan
from airtakt.core.errors import InputError, LimitError
from airtakt.core.telemetry import Direction
from airtakt_twin.calibration import quality
from airtakt_twin.calibration.assumptions import Assumption, round_significant
from airtakt_twin.calibration.background import BackgroundFit
from airtakt_twin.calibration.carrier import CarrierFit
from airtakt_twin.calibration.data import CalibrationData, CalibrationWindow
from airtakt_twin.calibration.links import LinkFit
from airtakt_twin.calibration.quality import MeasuredWindow
from airtakt_twin.calibration.replay import replay_rounds
from airtakt_twin.calibration.statistics import (
    DOWN,
    UP,
    WindowStatistics,
    compute_finite_median,
    detect_multiple_layers,
)
from airtakt_twin.calibration.workload import Workload
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.scenario import Training, merge_settings
from airtakt_twin.sim.workers import ProgressCallback, ignore_progress

RADIO_GAINS = (1.0, 1.0, 0.8, 0.6)
"""Step sizes of the first iterations, which compare radio reports and also determine the carrier."""
TIME_GAINS = (0.8, 0.7, 0.6, 0.5, 0.4, 0.33, 0.28, 0.25)
"""Step sizes of later iterations, which also compare transfer times.

Decreasing gains average over the fading, which differs in each replay.
"""
TOP_MCS_SINR_DB = 28.0
"""Above this SINR, the MCS depends on the separation of two layers, not on the receiver loss."""
MAX_LINKS = 40_000
"""The limit on devices times cells, set by the size limit of a scenario file."""

AGGREGATION, TIMEOUT = "training.aggregation_s", "training.timeout_s"
LINK_ERROR = "ran.link_error_db"
TRANSPORT, GRANT = "mac.transport_delay_s", "mac.uplink_grant_slots"
_UNOBSERVABLE = Assumption(
    "hall, phy, mac, services, sensors",
    "no recording tells the hall, the devices' speeds, the scheduler or the sensors; they are the base's",
)


@dataclass(frozen=True, kw_only=True)
class Calibration:
    scenario: Scenario
    fit: str
    """`good`, `poor`, or `unchecked` if there are too few rounds."""
    rounds: quality.RoundFit | None
    devices: list[quality.DeviceFit]
    flows: list[quality.FlowFit]
    assumptions: list[Assumption]


def make_default_base() -> Scenario:
    """Return the twin's defaults, as the base of a calibration."""
    return Scenario.from_settings(
        {"name": "site", "learners": {"learner": {"count": Training().min_updates}}}
    )


def calibrate_scenario(
    data: CalibrationData,
    base: Scenario | None = None,
    fixed_settings: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    report: ProgressCallback = ignore_progress,
) -> Calibration:
    """Fit a scenario to recorded data.

    `base` supplies the settings that `data` does not determine. `fixed_settings`, by dotted key, are not
    fitted. Raises `InputError` for an empty recording or unusable settings, and `LimitError` above
    `MAX_LINKS` links.
    """
    base = base or make_default_base()
    fixed_settings = fixed_settings or {}
    if profile := fixed_settings.get("ran.profile"):
        base = base.apply_overrides({"ran.profile": profile})
    if base.random_hall:
        raise InputError(f"base={base.name} draws a new hall in each episode; use a base with a fixed hall")
    fit = _ScenarioFit(_validate_window(data.build_window()), base, fixed_settings)
    gains = RADIO_GAINS + (TIME_GAINS if fit.recorded.window.rounds else ())
    # `evaluate` never draws these seeds, so its episodes are unseen by both the fit and the policies.
    seeds = [2**50 + 100 * seed + step for step in range(len(gains) + 1)]
    for step, gain in enumerate(gains):
        by_time = step >= len(RADIO_GAINS) or not len(fit.recorded.window.radio)
        fit.update_parameters(fit.replay(seeds[step]), gain, by_time=by_time)
        report(step + 1, len(seeds))

    recorded, replayed = fit.recorded, fit.replay(seeds[-1])
    rounds = quality.compute_round_fit(recorded.window, replayed.window)
    return Calibration(
        scenario=fit.build_scenario().apply_overrides(
            {LINK_ERROR: fixed_settings.get(LINK_ERROR, quality.compute_link_error_db(recorded, replayed))}
        ),
        fit=quality.classify_fit(rounds),
        rounds=rounds,
        devices=quality.compute_device_fits(recorded, replayed, fit.links),
        flows=quality.compute_flow_fits(recorded, replayed),
        assumptions=fit.list_assumptions(),
    )


def _validate_window(window: CalibrationWindow) -> CalibrationWindow:
    if not (len(window.radio) or len(window.packets) or len(window.transfers) or window.rounds):
        raise InputError(
            "the recording has no round, no radio report, and no packet of a URLLC device; "
            "feed the daemon while it records, and check the inventory with `airtakt status`"
        )
    if (links := len(window.devices) * len(window.cells)) > MAX_LINKS:
        raise LimitError(
            f"the recording has {links:,} pairs of a device and a cell; the limit is {MAX_LINKS:,}; "
            "record fewer devices or cells"
        )
    return window


class _ScenarioFit:
    def __init__(self, window: CalibrationWindow, base: Scenario, held: Mapping[str, Any]) -> None:
        self._fixed_settings, self._workload = held, Workload(window, base)
        self._background = BackgroundFit(window)
        replaced_sections = {"urllc", "learners"} | ({"background"} if self._background.names else set())
        explicit_settings = base.model_dump(exclude_unset=True, exclude=replaced_sections)
        try:
            self._template = Scenario.from_settings(
                merge_settings(explicit_settings, self._workload.settings)
            )
        except InputError as error:
            raise InputError(f"the recorded site is not a valid scenario: {error}") from None
        initial = self._template.apply_overrides({"ran.cell_ids": ()} | dict(held))
        if set(window.names) - {*initial.urllc_names, *initial.learner_names} or (
            initial.cells.size != self._template.cells.size
        ):
            raise InputError("devices and cells come from the recording; do not set their names or counts")
        fixed_keys = {f"carrier.{key}" for key in initial.carrier.model_fields_set}
        self._carrier = CarrierFit(window, initial, fixed_keys)
        self._with_rank = detect_multiple_layers(window.radio)
        self.recorded = MeasuredWindow(window, WindowStatistics.from_window(window, initial, self._with_rank))
        self.links = LinkFit(window, initial, self.recorded.statistics)
        self._fitted: dict[str, Any] = self.links.estimate_power_control(initial)
        self._fitted[AGGREGATION] = self._wait_s = _estimate_aggregation_s(
            window, initial.training.aggregation_s
        )
        self._unexplained_s = 0.0
        self._timeout_assumptions: list[Assumption] = []
        if window.rounds and window.rounds[-1].request.timeout_s > initial.max_step_s:
            self._fitted[TIMEOUT] = longest_s = int(initial.max_step_s)
            self._timeout_assumptions = [
                Assumption(TIMEOUT, f"cut to {longest_s} s, the twin's longest round")
            ]

    def build_scenario(self) -> Scenario:
        """Return the scenario with the current parameter estimates."""
        scenario = self._template.apply_overrides(
            self._carrier.settings | self._fitted | dict(self._fixed_settings)
        )
        background = self._background.build_settings(self.links.build_links(scenario))
        return scenario.apply_overrides(self.links.build_settings(scenario) | background)

    def replay(self, seed: int) -> MeasuredWindow:
        """Replay the recorded rounds with the current estimates."""
        self._replayed_scenario = self.build_scenario()
        window = replay_rounds(self._replayed_scenario, self.recorded.window, seed)
        return MeasuredWindow(
            window, WindowStatistics.from_window(window, self._replayed_scenario, self._with_rank)
        )

    def update_parameters(self, replayed: MeasuredWindow, gain: float, *, by_time: bool) -> None:
        """Move the estimates towards the recording by `gain`; `by_time` also uses transfer times."""
        if not by_time:
            self._carrier.update_estimate(self.recorded.statistics, replayed.statistics)
            self._update_receiver_loss(replayed.statistics, gain)
        self.links.update_parameters(replayed.statistics, gain, by_time=by_time)
        self._update_packet_delay(replayed.statistics, gain)
        window, site = self.recorded
        unsplit = np.isnan(site.log_s_per_byte).all() and (len(window.radio) or not site.transfers.any())
        if by_time and window.rounds and unsplit:
            # Without per-direction times, links are fitted to reports and the residual is a fixed delay.
            duration_error_s = compute_finite_median(quality.get_durations_s(window)) - compute_finite_median(
                quality.get_durations_s(replayed.window)
            )
            self._unexplained_s = max(self._unexplained_s + gain * duration_error_s, 0)
            self._fitted[AGGREGATION] = round_significant(self._wait_s + self._unexplained_s)

    def list_assumptions(self) -> list[Assumption]:
        """Return the assumptions about every setting that is not fixed."""
        assumptions = [*self._carrier.assumptions, *self._workload.assumptions, *self.links.assumptions]
        assumptions += self._timeout_assumptions
        if self._background.names:
            reason = "unbound labels with traffic send at a constant rate, over a similar device's link"
            assumptions.append(Assumption("background", reason, self._background.names))
        if self._unexplained_s:
            reason = (
                f"{self._unexplained_s:.2f} s of a round, which the links do not explain, is a fixed wait"
            )
            assumptions.append(Assumption(AGGREGATION, reason))
        return [each for each in [*assumptions, _UNOBSERVABLE] if each.setting not in self._fixed_settings]

    def _update_receiver_loss(self, replayed: WindowStatistics, gain: float) -> None:
        """Increase the receiver loss if recorded uploads have a lower MCS at the same SINR."""
        recorded = self.recorded.statistics
        informative = (recorded.transfers > 0) & (recorded.sinr_db[UP] < TOP_MCS_SINR_DB)
        sinr_db, _, mcs_db = (recorded.quality_db - replayed.quality_db)[:, UP, informative]
        if np.isfinite(step_db := compute_finite_median(sinr_db - mcs_db)):
            loss_db = self._replayed_scenario.phy.receiver_loss_db + gain * np.clip(step_db, -2, 2)
            self._fitted["phy.receiver_loss_db"] = round(float(np.clip(loss_db, 0, 10)), 1)

    def _update_packet_delay(self, replayed: WindowStatistics, gain: float) -> None:
        """Attribute the common delay error to transport, and the uplink excess to grant delay."""
        delay_error_s = self.recorded.statistics.packet_delay_s - replayed.packet_delay_s
        up_s, down_s, round_trip_s = (
            compute_finite_median(delay_error_s[direction]) for direction in Direction
        )
        mac, slot_s = self._replayed_scenario.mac, self._replayed_scenario.carrier.slot_s
        if np.isfinite(asymmetry_s := compute_finite_median(delay_error_s[UP] - delay_error_s[DOWN])):
            slots = mac.uplink_grant_slots + round(gain * asymmetry_s / slot_s)
            self._fitted[GRANT] = int(np.clip(slots, 0, 1000))
        if np.isfinite(step_s := next(filter(np.isfinite, (down_s, up_s, round_trip_s / 2)), np.nan)):
            self._fitted[TRANSPORT] = round(float(np.clip(mac.transport_delay_s + gain * step_s, 0, 10)), 4)


def _estimate_aggregation_s(window: CalibrationWindow, default_s: float) -> float:
    """Return the median time from a round's last counted update to its end."""
    transfers = window.transfers
    total_s = fill_nan(transfers.total_s, transfers.download_s + transfers.compute_s + transfers.upload_s)
    elapsed_s = {key: total_s[row] for key, row in window.transfer_rows.items()}
    waits_s = [
        each.duration_s - elapsed_s.get((each.number, each.outcome.counted[-1]), np.nan)
        for each in window.rounds
        if each.outcome.counted and not each.outcome.timed_out
    ]
    return round(max(compute_finite_median(np.array(waits_s), default_s), 0), 3)
