"""What a site has learned about its learners from the rounds of all jobs."""

from math import isnan, nan

import numpy as np

from airtakt.core.arrays import Floats, Ints, State, fill_nan, reindex_records
from airtakt.core.records import make_default_record, restore_records
from airtakt.core.reductions import has_any
from airtakt.core.selection import estimate_uncontended_airtime_s
from airtakt.core.state.format_1 import get_axis_labels
from airtakt.core.state.measurement_tracker import MeasurementTracker
from airtakt.core.telemetry import Transfers

TRANSFER_MEASURES = ("download_s", "upload_s", "total_s", "log_compute_s", "log_compute_s_squared")
TRANSFER_TIME_CONSTANT_S = 600.0
DOWNTIME_DECAY = 0.99
"""Per-round decay factor of the normalized downtime statistics."""
MAX_AIRTIME_SAMPLES = 4
"""A new airtime sample has a weight of at least 1 / this value."""
STRAGGLER_FACTOR = 2.0
"""A straggler takes this multiple of the round's median time."""

DEFAULT_LEARNER_RECORD = make_default_record(
    {
        "rounds_selected": 0,
        "rounds_counted": 0,
        "harm_rounds": 0.0,
        "harm_total": 0.0,
        "radio_s": nan,
        "log_airtime_s": nan,
        "timings": 0,
    }
)
"""A stored record.

`harm_rounds` and `harm_total` are the decayed count and normalized downtime of the learner's rounds.
`radio_s` is its last transfer time without compute time. `log_airtime_s` is the log uncontended airtime of a
model of `History.airtime_model_bytes`, estimated from `timings` samples.
"""


class History:
    """Round counters, transfer times and downtime statistics of the learners of a site."""

    def __init__(self) -> None:
        self.learners = np.full(0, DEFAULT_LEARNER_RECORD)
        self.transfers = MeasurementTracker(TRANSFER_MEASURES, TRANSFER_TIME_CONSTANT_S, directions=1)
        self.rounds = 0
        """The number of planned rounds."""
        self.airtime_model_bytes = nan
        """The size of the first model, to which the airtimes of all jobs are scaled."""
        self.downtime_moments = np.zeros(3)
        """The decayed count, sum and sum of squares of the normalized downtime of all rounds."""

    def reindex(self, previous_indices: Ints) -> None:
        """Apply an inventory change: learner i had index `previous_indices[i]`, or is new if that is -1."""
        self.learners = reindex_records(self.learners, previous_indices, DEFAULT_LEARNER_RECORD)
        self.transfers.reindex(previous_indices)

    def export_state(self) -> State:
        """Return a copy of the history. The keys are part of the state format."""
        return {
            "history": self.learners.copy(),
            "transfers": self.transfers.records.copy(),
            "transfer_measures": np.array(self.transfers.measures, str),
            "rounds": np.array(self.rounds),
            "airtime_model_bytes": np.array(self.airtime_model_bytes),
            "harm": self.downtime_moments.copy(),
        }

    def restore_state(self, state: State) -> None:
        """Restore the result of `export_state`. Call `reindex` afterwards to match it to the inventory."""
        self.learners = restore_records(state["history"], DEFAULT_LEARNER_RECORD)
        self.transfers.restore(state["transfers"], get_axis_labels(state, "transfer_measures"))
        self.rounds, self.downtime_moments = int(state["rounds"]), state["harm"].copy()
        self.airtime_model_bytes = float(state.get("airtime_model_bytes", nan))

    def add_transfers(self, transfers: Transfers, source: int) -> None:
        """Record `transfers`, whose `device` column holds learner indices."""
        # Compute times are heavy-tailed, so the mean is taken over their logarithm.
        log_compute_s = np.log(np.maximum(transfers.compute_s, 1e-3))
        total_s = fill_nan(transfers.total_s, transfers.download_s + transfers.compute_s + transfers.upload_s)
        values = np.array(
            [transfers.download_s, transfers.upload_s, total_s, log_compute_s, log_compute_s**2]
        )
        self.transfers.add(transfers.device, transfers.end_s, values, source)
        radio_s = fill_nan(total_s - transfers.compute_s, transfers.download_s + transfers.upload_s)
        if has_any(np.isnan(radio_s)) and np.isnan(self.transfers.get_mean("log_compute_s")).all():
            radio_s = fill_nan(radio_s, total_s)  # Totals are comparable if no learner reports compute time.
        self.learners["radio_s"][transfers.device] = np.where(radio_s > 0, radio_s, nan)

    def begin_round(self, selected: Ints, model_bytes: float) -> None:
        """Record that the learners `selected` are planned for a round with a model of `model_bytes`."""
        if isnan(self.airtime_model_bytes):
            self.airtime_model_bytes = model_bytes
        self.learners["radio_s"][selected] = nan
        self.learners["rounds_selected"][selected] += 1
        self.rounds += 1

    def update_airtimes(self, selected: Ints, cell: Ints, payload_bytes: Floats) -> None:
        """Update airtime estimates from the round's transfers, of `payload_bytes` in each direction."""
        learners = self.learners
        uncontended_s = estimate_uncontended_airtime_s(learners["radio_s"][selected], cell)
        is_measured = uncontended_s > 0
        measured = selected[is_measured]
        log_s = np.log(uncontended_s[is_measured] * self.airtime_model_bytes / payload_bytes[is_measured])
        learners["timings"][measured] = timings = np.minimum(
            learners["timings"][measured] + 1, MAX_AIRTIME_SAMPLES
        )
        previous_log_s = fill_nan(learners["log_airtime_s"][measured], log_s)
        learners["log_airtime_s"][measured] = previous_log_s + (log_s - previous_log_s) / timings

    def count_stragglers(self, delivered: Ints) -> int:
        """Return how many of `delivered` were far slower than the others, in computing or than usual."""
        timed = delivered[self.learners["radio_s"][delivered] > 0]
        if not len(timed):
            return 0
        total_s = self.transfers.get_last("total_s")[timed, 0]
        median_s = np.sort(total_s)[len(timed) // 2]
        is_slow = total_s > STRAGGLER_FACTOR * median_s
        if not has_any(is_slow):
            return 0
        # A link that is always slow does not count, because additional learners would only load its cell.
        is_unusual = total_s > STRAGGLER_FACTOR * self.transfers.get_mean("total_s")[timed, 0]
        return int((is_slow & (is_unusual | (total_s - self.learners["radio_s"][timed] > median_s))).sum())

    def add_normalized_downtime(self, selected: Ints, normalized_downtime: float) -> None:
        """Record the downtime of a round of `selected`, as log(1 + downtime / error budget)."""
        moments = (1, normalized_downtime, normalized_downtime**2)
        self.downtime_moments = DOWNTIME_DECAY * self.downtime_moments + moments
        for name, increment in (("harm_rounds", 1), ("harm_total", normalized_downtime)):
            self.learners[name] *= DOWNTIME_DECAY
            self.learners[name][selected] += increment

    def compute_downtime_z_scores(self) -> Floats:
        """Return each learner's z-score of normalized downtime in rounds with it versus without it."""
        rounds, total, squares = self.downtime_moments
        if total <= 0:
            return np.zeros(len(self.learners))
        mean = total / rounds
        selected_rounds = self.learners["harm_rounds"]
        variance = max(squares / rounds - mean**2, 0) * selected_rounds * (rounds - selected_rounds) / rounds
        z_scores: Floats = (self.learners["harm_total"] - mean * selected_rounds) / np.sqrt(
            np.abs(variance) + 1e-12 + mean**2 / 4
        )
        return z_scores
