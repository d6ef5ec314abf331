"""Each URLLC flow's missed packets and downtime, separately with and without learning traffic."""

from math import inf

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.events import SiteState, apply_event
from airtakt.core.state.availability import DIRECTIONS
from airtakt.core.telemetry import Telemetry

IDLE, LEARNING = 0, 1
PACKETS, MISSED, OUTAGES, OBSERVED_S, DOWNTIME_S = range(5)
_COUNTERS = ("packets", "missed", "outages", "observed_s", "downtime_s")


class FlowCounters:
    """A batch counts as learning if any part of it overlaps a round, on its source's clock."""

    def __init__(self) -> None:
        self._names: tuple[str, ...] = ()
        self._totals: Floats = np.zeros((2, len(_COUNTERS), DIRECTIONS, 0))
        self._watermarks_s: dict[str, float] = {}
        self._round_starts_s: dict[str, float] = {}
        self._round_duration_s = 0.0

    def begin_round(self, pause_s: float) -> None:
        """Learning traffic starts `pause_s` after each source's watermark."""
        self._round_starts_s = {source: time_s + pause_s for source, time_s in self._watermarks_s.items()}
        self._round_duration_s = inf

    def end_round(self, duration_s: float) -> None:
        """The latest round lasted `duration_s`, without its pause."""
        self._round_duration_s = duration_s

    def apply_batch(self, state: SiteState, batch: Telemetry) -> bool:
        """Apply `batch` to `state`, and count what it adds. Return False if it is a duplicate."""
        if (names := state.site.inventory.urllc) != self._names:
            self._names, self._totals = names, self.get_totals(names)
        before = _read_counters(state)
        if apply_event(state, batch).duplicate:
            return False
        start_s = self._round_starts_s.get(batch.source, inf)
        previous_s = self._watermarks_s.get(batch.source, -inf)
        is_learning = start_s < batch.complete_until_s and previous_s < start_s + self._round_duration_s
        self._totals[LEARNING if is_learning else IDLE] += _read_counters(state) - before
        self._watermarks_s[batch.source] = batch.complete_until_s
        return True

    def get_totals(self, names: tuple[str, ...]) -> Floats:
        """Return `[(IDLE, LEARNING), counter, direction, device]`, with zeros for a device without flows."""
        indices = {name: index for index, name in enumerate(self._names)}
        padded = np.pad(self._totals, [(0, 0)] * 3 + [(0, 1)])
        return padded[..., np.array([indices.get(name, -1) for name in names], np.intp)]


def _read_counters(state: SiteState) -> Floats:
    flows = state.site.availability.flows.reshape(-1, DIRECTIONS).T
    return np.array([flows[name] for name in _COUNTERS], float)


def compute_rates(totals: Floats, counter: int, exposure: int) -> Floats:
    """Return `counter` per unit of `exposure`, without and with learning. NaN without exposure."""
    return np.divide(totals[:, counter], np.where(totals[:, exposure] > 0, totals[:, exposure], np.nan))


def compute_log_error(recorded: Floats, replayed: Floats) -> tuple[Floats, Floats]:
    """Return, for the uplink and the downlink of each device, ln(twin's rate / site's) and its event count.

    It is the mean over the miss rate and the downtime share, with and without learning, weighted by their
    event counts. A round trip applies to both directions, and the twin's is the sum of the two.
    """
    has_round_trip = recorded[:, PACKETS, 2].sum(axis=0) > 0
    summed = replayed[:, :, :2].sum(axis=2, keepdims=True)
    summed[:, [PACKETS, OBSERVED_S]] /= 2
    site = np.where(has_round_trip, recorded[:, :, 2:], recorded[:, :, :2])
    twin = np.where(has_round_trip, summed, replayed[:, :, :2])
    errors, weights = [], []
    for counter, exposure, events in ((MISSED, PACKETS, MISSED), (DOWNTIME_S, OBSERVED_S, OUTAGES)):
        # Both totals are scaled to the shorter exposure, and one mean event is added to each.
        shorter = np.minimum(site[:, exposure], twin[:, exposure])
        scales = [shorter / np.maximum(each[:, exposure], 1e-9) for each in (site, twin)]
        event_size = (site[:, counter] + twin[:, counter] + 1e-9) / (site[:, events] + twin[:, events] + 1)
        site_total, twin_total = site[:, counter] * scales[0], twin[:, counter] * scales[1]
        errors.append(np.log((twin_total + event_size) / (site_total + event_size)))
        weights.append((site[:, events] * scales[0] + twin[:, events] * scales[1]) / 2)
    # Square roots, because the events of a flow cluster in a few bad rounds.
    root_weights = np.sqrt(weights)
    mean_error = (root_weights * errors).sum(axis=(0, 1)) / np.maximum(root_weights.sum(axis=(0, 1)), 1e-9)
    return mean_error, np.sum(weights, axis=(0, 1))
