"""Per-device link parameters: initialized from radio reports and updated after each replay."""

from itertools import compress
from typing import Any

import numpy as np

from airtakt.core.arrays import Floats, Ints, fill_nan
from airtakt_twin.calibration.assumptions import Assumption
from airtakt_twin.calibration.data import CalibrationWindow
from airtakt_twin.calibration.flow_counters import compute_log_error
from airtakt_twin.calibration.statistics import (
    DB_AT_CQI_0,
    DOWN,
    SECOND_LAYER_DB,
    UP,
    WindowStatistics,
    compute_downlink_activity,
    compute_finite_median,
    compute_group_means,
    compute_group_quantiles,
    count_cell_reports,
    detect_multiple_layers,
    find_most_frequent_cell,
)
from airtakt_twin.radio.channel import compute_noise_w
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.ran import DB_PER_CQI

DEFAULT_SNR_DB, DEFAULT_ISOLATION_DB = 20.0, 5.0
SNR_RANGE_DB, ISOLATION_RANGE_DB, UPLINK_LOSS_RANGE_DB = (-25, 60), (-3, 45), (-15, 40)
ABOVE_TOP_SNR_DB = 32.0, 42.0
"""The SNR assumed at the highest CQI: with one cell, and with several, where interference dominates."""
TWO_ANTENNAS_DB = 3.0
NEXT_NEIGHBOUR_DB = 4.0
"""The assumed attenuation of each neighbour cell relative to the next stronger one."""
UPLINK_REGULARIZATION = 0.5
MIN_PRBS = 2
FULL_CARRIER_SHARE = 0.85
"""A larger share is rounded up to the whole carrier: transport block sizes cannot resolve it."""
MAX_STEP_DB = 6.0
EQUAL_WEIGHT_TRANSFER_COUNT = 1.5
"""The count of timed transfers that has the same weight as the device's radio reports."""
DB_PER_LOG_MISS_RATE = 3.0
"""The change of a link that multiplies its miss rate by e."""
EQUAL_WEIGHT_MISS_COUNT, MAX_MISS_WEIGHT = 20, 0.7
"""A flow's misses approach this weight against its radio reports, and reach half of it at this count."""


class LinkFit:
    """Link estimates. Arrays are indexed by the window's devices."""

    def __init__(self, window: CalibrationWindow, scenario: Scenario, recorded: WindowStatistics) -> None:
        self._window, self._recorded = window, recorded
        radio, devices = window.radio, len(window.devices)
        self._cells = max(len(window.cells), 1)
        self._learner = np.arange(devices) >= window.first_learner
        reported = find_most_frequent_cell(radio.device, radio.cell, devices, self._cells)
        self._cell_assumed = (reported < 0) & (self._cells > 1)
        self.cell = self._impute_cells(reported)
        self._visits = count_cell_reports(radio.device, radio.cell, devices, self._cells)
        self._neighbour_db = self._estimate_neighbour_offsets_db()

        quality_db = recorded.quality_db[:, DOWN]
        rsrp_dbm = compute_group_means(radio.device, radio.rsrp_dbm, devices)
        top_db = DB_AT_CQI_0 + 14.9 * DB_PER_CQI + SECOND_LAYER_DB * detect_multiple_layers(radio)[DOWN]
        by_power_db = rsrp_dbm + _to_db(12) - self._compute_noise_dbm(scenario)
        above_top_db = np.fmax(fill_nan(by_power_db, ABOVE_TOP_SNR_DB[self._cells > 1]), top_db)
        snr_db = np.where(recorded.idle_cqi_db >= top_db, above_top_db, recorded.idle_cqi_db)
        # RSRP has the lowest priority, because it often overestimates the quality of a real link.
        snr_db = _select_first_non_nan(np.vstack([snr_db, quality_db, by_power_db]))
        self._trained = recorded.transfers + recorded.selected > 0
        has_packets = recorded.flow_totals.any(axis=(0, 1, 2))
        self._measured = np.isfinite(snr_db) | self._trained
        self._is_fitted = self._measured | has_packets
        self.snr_db = np.clip(fill_nan(snr_db, compute_finite_median(snr_db, DEFAULT_SNR_DB)), *SNR_RANGE_DB)
        """The downlink SNR at one antenna."""
        isolation_db = fill_nan(quality_db[0], quality_db[2] - 8)
        isolation_db = fill_nan(isolation_db, compute_finite_median(isolation_db, DEFAULT_ISOLATION_DB))
        self.isolation_db = np.clip(isolation_db, *ISOLATION_RANGE_DB)
        """The ratio of the serving cell's power to the sum of all other cells."""
        self.uplink_loss_db: Floats = np.zeros(devices)
        self.uplink_share: Floats = np.ones(devices)
        """The share of the carrier that a device's transmit power supports."""

        peak_quantile = 0.995 if self._cells > 1 else 0.8
        self._uplink_snr_db = compute_group_quantiles(
            radio.direction.astype(np.intp), radio.sinr_db, 2, peak_quantile
        )[UP]

    def estimate_power_control(self, scenario: Scenario) -> dict[str, float]:
        """Return power control settings that target the peak recorded uplink SINR."""
        if np.isnan(self._uplink_snr_db):
            return {}
        noise_dbm = _to_dbm(compute_noise_w(scenario, np.array(scenario.cells.noise_figure_db)))
        p0_dbm = self._uplink_snr_db - TWO_ANTENNAS_DB + noise_dbm - _to_db(scenario.carrier.prb_hz / 180e3)
        return {"phy.p0_dbm": round(float(np.clip(p0_dbm, -150, 24)), 1), "phy.alpha": 1.0}

    def build_links(self, scenario: Scenario) -> list[dict[str, Any]]:
        """Return the `MeasuredLink` settings of each of the window's devices."""
        prbs = scenario.carrier.prbs
        serving_db = _to_dbm(scenario.cells.power_w / prbs) - self._compute_noise_dbm(scenario) - self.snr_db
        offsets_db = np.maximum(self.isolation_db[:, None] + self._neighbour_db, 0.2)
        offsets_db[np.arange(len(offsets_db)), self.cell] = 0
        widths_prbs = prbs * np.where(self.uplink_share > FULL_CARRIER_SHARE, 1, self.uplink_share)
        losses_db = np.clip(serving_db[:, None] + offsets_db, 0, 200).round(1)
        return [
            {
                "losses_db": losses_db[index].tolist(),
                "uplink_loss_db": round(float(self.uplink_loss_db[index]), 1),
                "uplink_prbs": max(round(widths_prbs[index]), MIN_PRBS),
            }
            for index in range(len(losses_db))
        ]

    def build_settings(self, scenario: Scenario) -> dict[str, list[dict[str, Any]]]:
        """Return the `links` setting of every group of the window's devices."""
        links = dict(zip(self._window.names, self.build_links(scenario), strict=True))
        return {
            f"{section}.{key}.links": [links[name] for name in group.names]
            for section in ("urllc", "learners")
            for key, group in getattr(scenario, section).items()
            if group.names and links.keys() >= set(group.names)
        }

    @property
    def assumptions(self) -> list[Assumption]:
        untimed = self._measured & self._learner & (self._recorded.transfers == 0)
        reasons = {
            "neither reported nor timed, so it starts as the median device's": ~self._measured,
            "no report names the cell, so it is a guess": self._cell_assumed,
            "no transfer was timed, so its speed is an estimate": untimed,
            "it roams, but has its mean link in its most frequent cell": (self._visits > 0).sum(axis=1) > 1,
        }
        assumptions = [
            Assumption("links", reason, tuple(compress(self._window.names, affected)))
            for reason, affected in reasons.items()
            if affected.any()
        ]
        if self._cells > 1:
            assumptions.append(
                Assumption("links", "how each device's interference divides among cells is a guess")
            )
        return assumptions

    def update_parameters(self, replayed: WindowStatistics, gain: float, *, by_time: bool) -> None:
        """Step by `gain` against the errors in radio reports; with `by_time`, transfers and misses too."""
        recorded = self._recorded
        steps_db = _select_first_non_nan(recorded.quality_db - replayed.quality_db)
        self._update_uplink_share(replayed, gain)
        if by_time:
            steps_db = self._merge_misses(self._merge_transfer_times(steps_db, replayed), replayed)
        known = np.isfinite(steps_db)
        up_db, down_db = gain * np.clip(np.nan_to_num(steps_db), -MAX_STEP_DB, MAX_STEP_DB)

        if self._cells > 1:
            noise_share = 1 / (1 + 10 ** ((self.snr_db - self.isolation_db - TWO_ANTENNAS_DB) / 10))
            self.isolation_db = np.clip(self.isolation_db + down_db, *ISOLATION_RANGE_DB)
            idle_cqi_db = np.clip(np.nan_to_num(recorded.idle_cqi_db - replayed.idle_cqi_db), -2, 2)
            down_db = noise_share * down_db + (1 - noise_share) * gain * idle_cqi_db
            # Regularize: each uplink interferes with the others, so the powers would otherwise diverge.
            up_db += (
                gain
                * UPLINK_REGULARIZATION
                * (self.uplink_loss_db - compute_finite_median(self.uplink_loss_db[self._learner]))
            )
        self.snr_db = np.clip(self.snr_db + down_db, *SNR_RANGE_DB)
        self.uplink_loss_db = np.clip(self.uplink_loss_db - up_db, *UPLINK_LOSS_RANGE_DB)
        self.uplink_loss_db[~known[UP] & ~self._trained] = compute_finite_median(
            self.uplink_loss_db[known[UP] & self._learner], 0
        )
        for values in (self.snr_db, self.isolation_db):
            values[~self._is_fitted] = compute_finite_median(values[self._measured], values[0])

    def _update_uplink_share(self, replayed: WindowStatistics, gain: float) -> None:
        """Fit from uploads, which alone fill their grants; interpolate other devices by downlink SNR."""
        log_width_ratio = (self._recorded.log_width_prbs - replayed.log_width_prbs)[UP]
        known = np.isfinite(log_width_ratio) & self._trained
        if known.any():
            share = np.clip(self.uplink_share * np.exp(gain * np.nan_to_num(log_width_ratio)), 0.005, 1.1)
            order = np.argsort(self.snr_db[known])
            interpolated = np.exp(
                np.interp(self.snr_db, self.snr_db[known][order], np.log(share[known][order]))
            )
            self.uplink_share = np.where(known, share, interpolated)

    def _merge_transfer_times(self, radio_db: Floats, replayed: WindowStatistics) -> Floats:
        recorded = self._recorded
        log_time_ratio = recorded.log_s_per_byte - replayed.log_s_per_byte
        # Round-trip times may include non-network delays, so they are used only without radio reports.
        unreported = np.isnan(radio_db).all(axis=0)
        joint = np.where(unreported, recorded.log_joint_s_per_byte - replayed.log_joint_s_per_byte, np.nan)
        sinr_db = np.minimum(self.snr_db, self.isolation_db + 5) if self._cells > 1 else self.snr_db
        sinr_lin = 10 ** (np.clip(sinr_db, -5, 18) / 10)
        log_rate_per_db = np.log(10) / 10 * sinr_lin / (1 + sinr_lin) / np.log1p(sinr_lin)
        time_db = -fill_nan(log_time_ratio, joint) / log_rate_per_db

        # Devices with both measurements give the common bias between reports and times.
        bias_db = np.array([[compute_finite_median(direction, 0)] for direction in radio_db - time_db])
        radio_db = radio_db - bias_db * self._learner
        # An unfinished transfer has no duration, so use the difference in counted updates instead.
        missing = (recorded.counted - replayed.counted) / np.where(
            recorded.selected, recorded.selected, np.nan
        )
        unfinished = (recorded.transfers == 0) | (replayed.transfers == 0)
        time_db[:, unfinished] = np.where(missing, MAX_STEP_DB * missing, np.nan)[unfinished]
        trials = np.where(unfinished, recorded.selected, recorded.transfers)
        time_weight = trials / (trials + EQUAL_WEIGHT_TRANSFER_COUNT)
        return fill_nan(time_weight * time_db + (1 - time_weight) * radio_db, fill_nan(time_db, radio_db))

    def _merge_misses(self, steps_db: Floats, replayed: WindowStatistics) -> Floats:
        """Improve the link of a flow that misses more on the twin than at the site, and vice versa."""
        log_error, event_count = compute_log_error(self._recorded.flow_totals, replayed.flow_totals)
        weight = MAX_MISS_WEIGHT * event_count / (event_count + EQUAL_WEIGHT_MISS_COUNT)
        merged_db = weight * DB_PER_LOG_MISS_RATE * log_error + (1 - weight) * np.nan_to_num(steps_db)
        return np.where(event_count > 0, merged_db, steps_db)

    def _compute_noise_dbm(self, scenario: Scenario) -> Floats:
        figures_db = {name: group.noise_figure_db for _, group in scenario.groups for name in group.names}
        return _to_dbm(compute_noise_w(scenario, np.array([figures_db[name] for name in self._window.names])))

    def _impute_cells(self, cell: Ints) -> Ints:
        """Assign each device without a reported cell to the cell with the fewest devices."""
        cell = cell.copy()
        for index in np.flatnonzero(cell < 0):
            cell[index] = np.bincount(cell[cell >= 0], minlength=self._cells).argmin()
        return cell

    def _estimate_neighbour_offsets_db(self) -> Floats:
        """Return `[device, cell]`: each neighbour's attenuation relative to the sum of all neighbours.

        The reported neighbour ranks first, then the cells that the device visited, then those whose traffic
        lowers its CQI most.
        """
        radio, devices, cells = self._window.radio, len(self.cell), self._cells
        if cells == 1:
            return np.zeros((devices, 1))
        period, activity = compute_downlink_activity(radio, cells)
        activity = (activity - activity.mean(axis=0)) / (activity.std() + 1e-9)
        rows = np.flatnonzero((radio.direction == DOWN) & np.isfinite(radio.cqi))
        quality = radio.cqi[rows] + 3.5 * (radio.rank[rows] > 1)
        quality -= compute_group_means(radio.device[rows], quality, devices)[radio.device[rows]]
        covariance = np.zeros((devices, cells))
        np.add.at(covariance, radio.device[rows], quality[:, None] * activity[period[rows]])
        ridge = 0.1 * len(activity) * np.eye(cells)
        effect = np.linalg.solve(activity.T @ activity + ridge, covariance.T).T
        effect = np.where(self._visits > 0, effect.min() - self._visits, effect)
        reported = find_most_frequent_cell(radio.device, radio.neighbour_cell, devices, cells)
        effect[reported >= 0, reported[reported >= 0]] = -np.inf
        effect[np.arange(devices), self.cell] = np.inf
        below_db = NEXT_NEIGHBOUR_DB * effect.argsort(axis=1).argsort(axis=1)
        all_others_db = _to_db(np.sum(10 ** (-NEXT_NEIGHBOUR_DB * np.arange(cells - 1) / 10)))
        return np.asarray(below_db + all_others_db)


def _select_first_non_nan(options: Floats) -> Floats:
    return np.take_along_axis(options, np.isnan(options).argmin(axis=0)[None], axis=0).squeeze(0)


def _to_db(ratio: Floats | float) -> Floats:
    return np.multiply(10, np.log10(ratio))


def _to_dbm(power_w: Floats | float) -> Floats:
    return _to_db(power_w) + 30
