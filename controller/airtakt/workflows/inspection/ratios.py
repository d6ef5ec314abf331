"""Confidence intervals for the change of a rate between two series whose events come in bursts.

Each series is split into consecutive blocks. Their variance gives an effective count of independent events,
and the interval is the exact one for the ratio of two Poisson rates with these counts.
"""

from dataclasses import dataclass, replace
from math import inf
from typing import Self

import numpy as np
from scipy import special

from airtakt.core.arrays import Floats

TAIL_PROBABILITY = 0.025
MAX_BLOCK_COUNT = 20
MAX_EVENT_COUNT = 1e9
EXTENSION_FACTORS = np.geomspace(1.1, 1000, 73)


@dataclass(frozen=True, slots=True)
class Rate:
    total: float
    exposure: float
    event_count: float
    """The effective count: 1 for a single burst, however many outages it has."""

    @classmethod
    def from_series(cls, totals: Floats, exposures: Floats, max_event_count: float = MAX_EVENT_COUNT) -> Self:
        """Estimate the rate from the increments of consecutive periods."""
        starts = np.unique(np.linspace(0, len(totals), MAX_BLOCK_COUNT, endpoint=False).astype(int))
        total, exposure = float(totals.sum()), float(exposures.sum())
        if not (total and exposure) or len(starts) < 2:
            return cls(total, exposure, float(total > 0))
        residuals = np.add.reduceat(totals - total / exposure * exposures, starts)
        # The t quantile accounts for the uncertainty of a variance from few blocks.
        inflation = (
            special.stdtrit(len(starts) - 1, TAIL_PROBABILITY) / special.ndtri(TAIL_PROBABILITY)
        ) ** 2
        variance = inflation * float(residuals @ residuals) * len(starts) / (len(starts) - 1)
        event_count = total**2 / variance if variance else inf
        return cls(total, exposure, float(np.clip(event_count, 1, max(max_event_count, 1))))

    @property
    def value(self) -> float | None:
        return self.total / self.exposure if self.exposure else None

    def extend(self, factor: float) -> Self:
        """Return the rate that `factor` times the observation would give, if it stayed the same."""
        return replace(
            self,
            total=self.total * factor,
            exposure=self.exposure * factor,
            event_count=self.event_count * factor,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class RateChange:
    before: float | None
    after: float | None
    ratio_interval: tuple[float, float] | None = None
    """The 95 % interval of `after` / `before`. Its upper end may be infinite."""
    verdict: str
    """`lower`, `higher`, `unchanged`, `inconclusive`, `none in either`, `unobserved` or `censored`."""
    required_factor: float | None = None
    """If inconclusive: how many times as long the later recording must be, at the present rates."""
    extends_both: bool = False
    """Whether the earlier recording is too short as well, so that the factor applies to both."""


def compare_rates(before: Rate, after: Rate, tolerance: float) -> RateChange:
    """Compare two rates. They are unchanged if their ratio is certainly within the factor 1 + `tolerance`."""
    if not (before.exposure and after.exposure and (before.total or after.total)):
        verdict = "none in either" if before.exposure and after.exposure else "unobserved"
        return RateChange(before=before.value, after=after.value, verdict=verdict)
    interval = _compute_ratio_interval(before, after)
    change = RateChange(
        before=before.value,
        after=after.value,
        ratio_interval=interval,
        verdict=_classify_interval(interval, tolerance),
    )
    if change.verdict == "inconclusive":
        for extends_both in (False, True):
            for factor in EXTENSION_FACTORS.tolist():
                extended = _compute_ratio_interval(before.extend(factor**extends_both), after.extend(factor))
                if _classify_interval(extended, tolerance) != "inconclusive":
                    return replace(change, required_factor=factor, extends_both=extends_both)
    return change


def _compute_ratio_interval(before: Rate, after: Rate) -> tuple[float, float]:
    def get_event_rate(own: Rate, other: Rate) -> float:
        """Return the rate of one event. A series without events is assumed to have the other's size."""
        sized = own if own.total else other
        return sized.total / sized.event_count / own.exposure

    def compute_odds(first_count: float, second_count: float) -> float:
        share = (
            float(special.betaincinv(first_count, second_count + 1, TAIL_PROBABILITY)) if first_count else 0.0
        )
        return share / (1 - share)

    scale = get_event_rate(after, before) / get_event_rate(before, after)
    inverse_odds = compute_odds(before.event_count, after.event_count)
    low = scale * compute_odds(after.event_count, before.event_count)
    return low, scale / inverse_odds if inverse_odds else inf


def _classify_interval(interval: tuple[float, float], tolerance: float) -> str:
    low, high = interval
    if 1 / (1 + tolerance) <= low and high <= 1 + tolerance:
        return "unchanged"
    return "lower" if high < 1 else "higher" if low > 1 else "inconclusive"
