"""The bandwidth and duplex pattern that best explain a recording."""

from collections.abc import Collection
from itertools import product

import numpy as np

from airtakt.core.arrays import Floats, fill_nan
from airtakt_twin.calibration.assumptions import Assumption
from airtakt_twin.calibration.data import CalibrationWindow
from airtakt_twin.calibration.statistics import (
    DOWN,
    UP,
    WindowStatistics,
    compute_finite_median,
    compute_group_means,
    compute_group_quantiles,
    estimate_transport_block_prbs,
)
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.network import PRBS

BANDWIDTH, PATTERN = "carrier.bandwidth_mhz", "carrier.tdd_pattern"
PATTERNS = (
    "",
    "DDSU",
    *("D" * (length - 1 - up) + "S" + "U" * up for length in (5, 10) for up in range(1, length - 1)),
)
MAX_PRB_SHARE = 0.9
"""The assumed share of the carrier's PRBs in a full transport block; URLLC uses the rest."""


def compute_slot_shares(pattern: str) -> Floats:
    """Return the uplink and downlink shares of the slots. An empty `pattern` is FDD."""
    return np.array([pattern.count(direction) / len(pattern) if pattern else 1.0 for direction in "UD"])


class CarrierFit:
    """Initializes `settings` from cell load reports; without them, `update_estimate` uses replays."""

    def __init__(self, window: CalibrationWindow, scenario: Scenario, fixed_keys: Collection[str]) -> None:
        carrier, loads = scenario.carrier, window.loads
        self._window, self._fixed_keys = window, fixed_keys
        self._prbs = PRBS[carrier.subcarrier_spacing_khz]
        self._bandwidths = [carrier.bandwidth_mhz] if BANDWIDTH in fixed_keys else [*self._prbs]
        self._patterns = [carrier.tdd_pattern, *(() if PATTERN in fixed_keys else PATTERNS)]
        self._bandwidth_mhz, self._pattern = carrier.bandwidth_mhz, carrier.tdd_pattern
        self._reasons: dict[str, str] = {}
        self._log_estimates: list[Floats] = []

        self._offered_prbs = compute_group_quantiles(
            loads.direction.astype(np.intp), loads.total_prbs, 2, 0.5
        )
        self._reported = bool((self._offered_prbs > 0).all())
        if self._reported:
            self._select_carrier(self._offered_prbs, carrier.prbs, width_weight=1e-6)
            return
        radio = window.radio.take((window.radio.direction == DOWN) & (window.radio.blocks > 10))
        widths_prbs = estimate_transport_block_prbs(radio, scenario, fill_nan(radio.rank, 2))
        widest_prbs = compute_group_quantiles(np.zeros(len(radio), np.intp), widths_prbs, 1, 0.9)[0]
        if (
            widest_prbs := np.fmax.reduce(loads.used_prbs, initial=widest_prbs)
        ) > carrier.prbs / MAX_PRB_SHARE:
            sufficient_mhz = (
                mhz for mhz in self._bandwidths if self._prbs[mhz] >= MAX_PRB_SHARE * widest_prbs
            )
            self._bandwidth_mhz = next(sufficient_mhz, self._bandwidths[-1])
            self._reasons[BANDWIDTH] = "the least that holds the recorded grants"

    @property
    def settings(self) -> dict[str, object]:
        return {BANDWIDTH: self._bandwidth_mhz, PATTERN: self._pattern}

    @property
    def assumptions(self) -> list[Assumption]:
        if self._reported:
            twin_prbs = self._prbs[self._bandwidth_mhz] * compute_slot_shares(self._pattern)
            if np.allclose(twin_prbs, self._offered_prbs, rtol=0.02):
                return []
            reported, offered = (
                f"{up:.0f} up and {down:.0f} down" for up, down in (self._offered_prbs, twin_prbs)
            )
            return [
                Assumption("carrier", f"the cells report resource blocks of {reported}; it has {offered}")
            ]
        values = {BANDWIDTH: f"{self._bandwidth_mhz} MHz", PATTERN: self._pattern or "FDD"}
        return [
            Assumption(key, f"not reported; {value} is " + self._reasons.get(key, "the base's"))
            for key, value in values.items()
            if key not in self._fixed_keys
        ]

    def update_estimate(self, recorded: WindowStatistics, replayed: WindowStatistics) -> None:
        """Estimate the bandwidth from transport block sizes, and the slot shares from the time per block."""
        if self._reported:
            return
        weights = recorded.transfers

        def compute_weighted_mean(values: Floats) -> float:
            return float(compute_group_means(np.zeros(len(values), np.intp), values, 1, weights)[0])

        log_width_ratio = compute_weighted_mean((recorded.log_width_prbs - replayed.log_width_prbs)[DOWN])
        if np.isnan(log_width_ratio):
            return
        self._reasons[BANDWIDTH] = "estimated from the size of the learners' blocks"
        log_time_ratio = (
            recorded.log_s_per_byte
            + recorded.log_block_bytes
            - replayed.log_s_per_byte
            - replayed.log_block_bytes
        )
        prbs, shares = (
            self._prbs[self._bandwidth_mhz] * np.exp(log_width_ratio),
            compute_slot_shares(self._pattern),
        )
        if np.isfinite(compute_finite_median(log_time_ratio[UP] + log_time_ratio[DOWN])):
            shares = np.minimum(
                shares * np.exp([-compute_weighted_mean(direction) for direction in log_time_ratio]), 1
            )
            self._reasons[PATTERN] = "estimated from the time that transfers took"
        else:
            self._patterns = self._patterns[:1]
        self._log_estimates.append(np.log([*prbs * shares, prbs]))
        # Exclude the first replay, which used the initial link estimates.
        estimate = np.exp(np.mean(self._log_estimates[1:] or self._log_estimates, axis=0))
        self._select_carrier(estimate[:2], estimate[2], width_weight=1)

    def _select_carrier(self, offered_prbs: Floats, prbs: float, width_weight: float) -> None:
        def compute_squared_error(option: tuple[int, str]) -> float:
            candidate_prbs = self._prbs[option[0]]
            offered = np.square(np.log(candidate_prbs * compute_slot_shares(option[1]) / offered_prbs)).sum()
            return float(offered + width_weight * np.log(candidate_prbs / prbs) ** 2)

        self._bandwidth_mhz, self._pattern = min(
            product(self._bandwidths, self._patterns), key=compute_squared_error
        )
