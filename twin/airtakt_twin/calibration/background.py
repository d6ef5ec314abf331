"""Background traffic: the reported devices that are neither URLLC devices nor learners."""

from typing import Any

import numpy as np

from airtakt_twin.calibration.assumptions import round_significant
from airtakt_twin.calibration.data import CalibrationWindow
from airtakt_twin.calibration.statistics import (
    DOWN,
    UP,
    compute_finite_median,
    compute_group_means,
    find_most_frequent_cell,
)

MIN_RATE_BPS = 20e3
MAX_DEVICE_COUNT = 64


class BackgroundFit:
    """One constant-rate group per unbound label with traffic, at its mean rate over the whole window."""

    def __init__(self, window: CalibrationWindow) -> None:
        radio, label_count = window.unbound_radio, len(window.unbound)
        period_s = compute_finite_median(radio.interval_s, 1.0)
        report_count = len(np.unique(np.rint(np.append(radio.end_s, window.radio.end_s) / period_s)))
        link = radio.direction.astype(np.intp) * label_count + radio.device
        bits = np.bincount(link, np.nan_to_num(radio.throughput_bps * radio.interval_s), 2 * label_count)
        self._rates_bps = bits.reshape(2, -1) / (period_s * max(report_count, 1))
        total_bps = self._rates_bps.sum(axis=0)
        self._labels = np.argsort(-total_bps, kind="stable")[:MAX_DEVICE_COUNT]
        self._labels = self._labels[total_bps[self._labels] >= MIN_RATE_BPS]
        self.names = tuple(window.unbound[label] for label in self._labels)
        """The labels that became background devices."""
        self._cell = find_most_frequent_cell(radio.device, radio.cell, label_count, max(len(window.cells), 1))
        self._cqi = compute_group_means(radio.device, radio.cqi, label_count)
        self._device_cqi = compute_group_means(window.radio.device, window.radio.cqi, len(window.devices))

    def build_settings(self, links: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the `background` section. Each device takes the one of `links` with the most similar CQI."""
        groups = {}
        for number, label in enumerate(self._labels, 1):
            link = links[int(np.nan_to_num(np.abs(self._device_cqi - self._cqi[label]), nan=99).argmin())]
            losses_db = np.roll(link["losses_db"], max(self._cell[label], 0) - np.argmin(link["losses_db"]))
            groups[f"unbound-{number}"] = {
                "count": 1,
                "uplink_bps": round_significant(self._rates_bps[UP, label]),
                "downlink_bps": round_significant(self._rates_bps[DOWN, label]),
                "links": [link | {"losses_db": losses_db.tolist()}],
            }
        return {"background": groups} if groups else {}
