"""Finds the learner that causes a flow's downtime, by Bayesian group testing over the recent rounds.

A round is a hit for a flow if its downtime is unaffordable and not far below that of the other such rounds.
Either hits are independent of the selection, or they follow one learner. While the evidence is ambiguous,
rounds without half of the suspects divide them; a last suspect is alternately left out and let in.
"""

from math import log, nan
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, Records, State, map_previous_indices
from airtakt.core.records import make_default_record, restore_records

LOG_ROUNDS = 32
MIN_HITS, MIN_CONFIRMED_HITS = 3, 4
MIN_HIT_RATE = 0.6
"""A suspect has hits in at least this share of its rounds."""
RELATIVE_HIT_THRESHOLD = 0.55
MIN_BURN_RATE = 1.5
"""A flow is examined if the logged rounds spent this multiple of what its budget accrued during them."""
MAX_EXAMINED_FLOWS = 3
MIN_SUSPICION, CONFIRMATION_PROBABILITY = 0.15, 0.97
EXCLUSION_ROUNDS = 100
"""A harmful learner is admitted again after this many observed rounds, because conditions change."""
MAX_REMAINING_SHARE, MIN_REVIEW_ROUNDS = 0.6, 6
"""A finding is withdrawn if this share of the flow's downtime per round remains without the learner."""
# Beta priors of the hit probability: with the harmful learner, without it, and if there is none.
_WITH_PRIOR, _WITHOUT_PRIOR, _INDEPENDENT_PRIOR = (3, 1), (1, 19), (1, 1)
_LOG_FACTORIALS = np.log(np.maximum(np.arange(LOG_ROUNDS + 32), 1)).cumsum()
NO_LEARNERS: Ints = np.zeros(0, np.intp)

DEFAULT_FINDING_RECORD = make_default_record(
    {"learner": -1, "flow": -1, "downtime_s": 0.0, "before_s": 0.0, "total_after_s": 0.0, "rounds_after": 0}
)
"""A stored record: a harmful learner, the flow that it harms, and the downtime that it adds to a round.

`before_s` is the flow's mean downtime in rounds with the learner. `total_after_s` is its downtime in the
`rounds_after` observed rounds since the finding.
"""


class _Evidence(NamedTuple):
    probabilities: Floats
    """Per learner, the posterior probability that it causes the hits; 0 if it is no suspect."""
    rows: Ints
    """The log rows in which the flow was observed, oldest first."""
    is_hit: Bools


class HarmAttribution:
    """The recent rounds of all jobs, and the harmful learners found in them."""

    def __init__(self) -> None:
        self.findings: Records = np.full(0, DEFAULT_FINDING_RECORD)
        self.suspects: Ints = NO_LEARNERS
        """The learners to leave out of the next round as a test, most probable first."""
        self._round_count = 0
        self._selected = np.zeros((LOG_ROUNDS, 0), bool)
        self._downtime_s = np.zeros((LOG_ROUNDS, 0), np.float32)
        self._duration_s = np.zeros(LOG_ROUNDS)

    def reindex(self, previous_learners: Ints, previous_flows: Ints) -> None:
        """Apply an inventory change. Each argument holds the previous indices, -1 for new entries."""
        learners = map_previous_indices(previous_learners.tolist(), range(self._selected.shape[1]))
        flows = map_previous_indices(previous_flows.tolist(), range(self._downtime_s.shape[1]))
        self._selected = np.pad(self._selected, ((0, 0), (0, 1)))[:, previous_learners]
        self._downtime_s = np.pad(self._downtime_s, ((0, 0), (0, 1)), constant_values=nan)[:, previous_flows]
        findings = self.findings
        findings["learner"], findings["flow"] = learners[findings["learner"]], flows[findings["flow"]]
        self.findings = findings[(findings["learner"] >= 0) & (findings["flow"] >= 0)]
        self.suspects = learners[self.suspects][learners[self.suspects] >= 0]

    def export_state(self) -> State:
        """Return a copy of the log and the findings. The keys are part of the state format."""
        return {
            "findings": self.findings.copy(),
            "suspects": self.suspects.copy(),
            "round_count": np.array(self._round_count),
            "selected": self._selected.copy(),
            "downtime_s": self._downtime_s.copy(),
            "duration_s": self._duration_s.copy(),
        }

    def restore_state(self, state: State) -> None:
        """Restore the result of `export_state`. Call `reindex` afterwards to match it to the inventory."""
        self.findings = restore_records(state["findings"], DEFAULT_FINDING_RECORD)
        self.suspects, self._round_count = state["suspects"].copy(), int(state["round_count"])
        self._selected, self._downtime_s = state["selected"].copy(), state["downtime_s"].copy()
        self._duration_s = state["duration_s"].copy()

    def add_late_downtime(self, round_index: int, downtime_s: Floats) -> None:
        """Add downtime that was reported after the round with `round_index` had closed."""
        if round_index >= max(self._round_count - LOG_ROUNDS, 0):
            self._downtime_s[round_index % LOG_ROUNDS] += downtime_s

    def add_round(self, selected: Bools, downtime_s: Floats, duration_s: float) -> int:
        """Log a round and return its index. `downtime_s` is NaN for the flows that were not observed."""
        row = self._round_count % LOG_ROUNDS
        self._selected[row], self._downtime_s[row], self._duration_s[row] = selected, downtime_s, duration_s
        self._round_count += 1
        if len(findings := self.findings):
            flow_downtime_s, round_counts = downtime_s[findings["flow"]], findings["rounds_after"]
            round_counts += ~np.isnan(flow_downtime_s)
            findings["total_after_s"] += np.fmax(flow_downtime_s, 0)
            limit_s = MAX_REMAINING_SHARE * findings["before_s"] * np.maximum(round_counts, MIN_REVIEW_ROUNDS)
            self.findings = findings[
                (round_counts < EXCLUSION_ROUNDS) & (findings["total_after_s"] <= limit_s)
            ]
        return self._round_count - 1

    def update_findings(self, accrual_rate: Floats) -> int | None:
        """Choose the next `suspects`, and return the flow of a new finding if there is one.

        `accrual_rate` is the downtime per second that each flow can afford.
        """
        self.suspects = NO_LEARNERS
        total_s = np.fmax(self._downtime_s, 0).sum(axis=0)
        burn_rates = total_s / (accrual_rate * max(self._duration_s.sum(), 1e-3))
        flows = (burn_rates > MIN_BURN_RATE).nonzero()[0]
        if not self._selected.shape[1]:
            return None
        for flow in flows[np.argsort(-burn_rates[flows])][:MAX_EXAMINED_FLOWS].tolist():
            evidence = self._weigh_evidence(flow, float(accrual_rate[flow]))
            if evidence is None:
                continue
            if self._confirm_suspect(flow, evidence):
                return int(flow)
            self.suspects = self._choose_test(evidence)
            break
        return None

    def _weigh_evidence(self, flow: int, accrual_rate: float) -> _Evidence | None:
        rows = (np.arange(LOG_ROUNDS) + self._round_count) % LOG_ROUNDS
        rows = rows[~np.isnan(self._downtime_s[rows, flow])]
        downtime_s = self._downtime_s[rows, flow]
        is_hit = downtime_s > accrual_rate * self._duration_s[rows]
        if (hit_count := int(is_hit.sum())) < MIN_HITS:
            return None
        # The relative threshold makes the removal of one of two harmful learners visible.
        is_hit &= downtime_s > RELATIVE_HIT_THRESHOLD * np.sort(downtime_s[is_hit])[hit_count // 2]
        hit_count, selected = int(is_hit.sum()), self._selected[rows]
        rounds_with, hits_with = selected.sum(axis=0), selected[is_hit].sum(axis=0)
        log_odds = (
            _compute_log_evidence(hits_with, rounds_with, _WITH_PRIOR)
            + _compute_log_evidence(hit_count - hits_with, len(rows) - rounds_with, _WITHOUT_PRIOR)
            - _compute_log_evidence(hit_count, len(rows), _INDEPENDENT_PRIOR)
            - log(len(rounds_with))
        )
        odds = np.exp(log_odds) * (hits_with >= np.maximum(MIN_HIT_RATE * rounds_with, MIN_HITS))
        probabilities = odds / (1 + odds.sum())
        # If every round was a hit, no learner stands out until a test removes those that were always there.
        is_untested = hit_count == len(rows) == rounds_with.max()
        is_suspicious = probabilities.sum() >= MIN_SUSPICION or (is_untested and odds.any())
        return _Evidence(probabilities, rows, is_hit) if is_suspicious else None

    def _confirm_suspect(self, flow: int, evidence: _Evidence) -> bool:
        """Record a finding if one learner explains the hits, and they returned when it did."""
        probabilities, rows, is_hit = evidence
        learner = int(probabilities.argmax())
        is_with = self._selected[rows, learner]
        # Without a later hit, link adaptation would explain the clean rounds equally well.
        has_recurred = (is_with & is_hit & (np.cumsum(~is_with & ~is_hit) >= 2)).any()
        is_certain = probabilities[learner] >= CONFIRMATION_PROBABILITY
        if not (is_certain and has_recurred and (is_with & is_hit).sum() >= MIN_CONFIRMED_HITS):
            return False
        downtime_s = self._downtime_s[rows, flow]
        before_s = downtime_s[is_with].mean()
        added_s = before_s - downtime_s[~is_with].mean()
        findings = self.findings[(self.findings["learner"] != learner) | (self.findings["flow"] != flow)]
        self.findings = np.append(
            findings, np.array((learner, flow, added_s, before_s, 0, 0), DEFAULT_FINDING_RECORD.dtype)
        )
        self._downtime_s[rows[is_with], flow] = nan
        return True

    def _choose_test(self, evidence: _Evidence) -> Ints:
        probabilities, rows, is_hit = evidence
        ranking = np.argsort(-probabilities, kind="stable")
        cumulative_share = probabilities[ranking].cumsum() / probabilities.sum()
        if cumulative_share[0] > 0.75:
            return ranking[: int(self._selected[rows[-1], ranking[0]])]
        # If every round was a hit, one round without all suspects shows whether the selection matters.
        return ranking[: max(int((cumulative_share <= (0.95 if is_hit.all() else 0.55)).sum()), 1)]


def _compute_log_evidence(hits: Ints | int, rounds: Ints | int, prior: tuple[int, int]) -> Floats:
    """Return the log probability of one sequence with `hits` in `rounds`, under an integer Beta prior."""
    (alpha, beta), table = prior, _LOG_FACTORIALS
    normalizer = table[alpha - 1] + table[beta - 1] - table[alpha + beta - 1]
    log_beta = (
        table[hits + (alpha - 1)] + table[rounds - hits + (beta - 1)] - table[rounds + (alpha + beta - 1)]
    )
    log_evidence: Floats = log_beta - normalizer
    return log_evidence
