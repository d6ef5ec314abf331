"""Exponentially decaying histograms of a class's inter-arrival times and channel gains."""

from typing import NamedTuple, Self

import numpy as np

from airtakt.core.arrays import Floats

DECAY_SAMPLES = 300_000
_GAP_BINS_PER_DECADE = 32
_GAP_DECADES = (-6, 8)
_GAIN_BIN_DB = 2
_GAIN_RANGE_DB = (-240, 32)

_GAP_BIN_COUNT = (_GAP_DECADES[1] - _GAP_DECADES[0]) * _GAP_BINS_PER_DECADE
GAP_EDGES_S = np.append(0.0, np.logspace(*_GAP_DECADES, _GAP_BIN_COUNT + 1)[1:])


class Histogram(NamedTuple):
    """A histogram with exponential decay. Each bin stores the sum of its values, so the mean is exact."""

    counts: Floats
    sums: Floats

    def with_samples(self, position: Floats, values: Floats) -> Self:
        """Return a decayed copy with `values` added at the fractional bin indices `position`."""
        bin_count = len(self.counts)
        bins = np.clip(position, 0, bin_count - 1).astype(np.intp)
        decay = np.exp(-len(values) / DECAY_SAMPLES)
        # Clear negligible bins; otherwise a single outlier would widen the table grid permanently.
        decay = decay * (self.counts * decay > 0.01)
        return type(self)(
            self.counts * decay + np.bincount(bins, minlength=bin_count),
            self.sums * decay + np.bincount(bins, values, bin_count),
        )

    def get_distribution(self) -> tuple[Floats, Floats]:
        """Return the mean and the probability of each nonempty bin, in ascending order."""
        is_nonempty = self.counts > 0
        return self.sums[is_nonempty] / self.counts[is_nonempty], self.counts[is_nonempty] / self.counts.sum()


class TrafficHistograms(NamedTuple):
    """The inter-arrival time and gain histograms of one class."""

    gaps_s: Histogram = Histogram(*np.zeros((2, _GAP_BIN_COUNT)))
    gains_db: Histogram = Histogram(*np.zeros((2, (_GAIN_RANGE_DB[1] - _GAIN_RANGE_DB[0]) // _GAIN_BIN_DB)))

    def with_samples(self, gaps_s: Floats, gains_lin: Floats) -> Self:
        """Return a copy with these samples added.

        NaN inter-arrival times and NaN or zero gains are ignored.
        """
        gaps_s = np.minimum(gaps_s[gaps_s >= 0], GAP_EDGES_S[-1])
        decades = np.log10(np.maximum(gaps_s, GAP_EDGES_S[1] / 2)) - _GAP_DECADES[0]
        gains_db = np.maximum(10 * np.log10(gains_lin[gains_lin > 0]), _GAIN_RANGE_DB[0])
        return type(self)(
            self.gaps_s.with_samples(decades * _GAP_BINS_PER_DECADE, gaps_s),
            self.gains_db.with_samples((gains_db - _GAIN_RANGE_DB[0]) / _GAIN_BIN_DB, gains_db),
        )

    @property
    def sample_count(self) -> float:
        """The decayed sample count of the histogram that has fewer samples."""
        return float(min(self.gaps_s.counts.sum(), self.gains_db.counts.sum()))
