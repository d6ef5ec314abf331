"""Detects reports of several gNBs under one label, which an equal PCI and RNTI produce."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from airtakt.core.arrays import Floats
from airtakt.core.telemetry import Direction, Radio

MAX_REPORTS = 1_000_000
MAX_GNBS = 4
MIN_MATCHES = 3
TOLERANCE = 0.02
"""The jitter of a gNB's report times, relative to its period."""


class LabelCollisionDetector:
    """One gNB reports at multiples of its period. With several, the intervals repeat in an uneven cycle."""

    def __init__(self) -> None:
        self._parts: list[Floats] = [np.zeros((0, 3))]
        self._report_count = 0

    def add_reports(self, radio: Radio) -> None:
        """Keep the device, time and a fingerprint of each report, up to `MAX_REPORTS`."""
        if self._report_count < MAX_REPORTS:
            uplink = radio.take(radio.direction == Direction.UPLINK)
            fingerprint = np.nansum([uplink.throughput_bps, uplink.sinr_db, uplink.blocks], axis=0)
            self._parts.append(np.column_stack([uplink.device, uplink.end_s, fingerprint]))
            self._report_count += len(uplink)

    def find_shared_device(self) -> int | None:
        """Return the index of a device whose reports come from 2 to `MAX_GNBS` gNBs, or None."""
        device, end_s, _ = np.unique(np.concatenate(self._parts), axis=0).T
        intervals_s = np.where(np.diff(device) == 0, np.diff(end_s), np.nan)
        device = device.astype(int)
        for gnb_count in range(2, min(MAX_GNBS, len(intervals_s) - 1) + 1):
            cycles_s = sliding_window_view(intervals_s, gnb_count + 1)
            shortest_s, tolerance_s = cycles_s.min(axis=1), TOLERANCE * cycles_s[:, 1:].sum(axis=1)
            is_repeating = np.abs(cycles_s[:, 0] - cycles_s[:, -1]) < tolerance_s
            # Dropped frames of one gNB leave multiples of the shortest interval.
            multiples = np.clip(np.rint(cycles_s.max(axis=1) / np.maximum(shortest_s, 1e-9)), 1, MAX_GNBS)
            is_uneven = np.abs(cycles_s.max(axis=1) - multiples * shortest_s) > tolerance_s
            is_match = is_repeating & is_uneven
            if len(is_match) >= MIN_MATCHES:
                rows = np.flatnonzero(sliding_window_view(is_match, MIN_MATCHES).all(axis=1))
                counts = np.bincount(device[rows], minlength=device.max() + 1)
                # Random dropouts and jitter match occasionally; a second gNB matches throughout.
                if len(shared := (counts * 10 > np.bincount(device)).nonzero()[0]):
                    return int(shared[0])
        return None
