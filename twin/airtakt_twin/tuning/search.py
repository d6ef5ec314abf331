"""The search: screening, local search, successive halving, and confirmation on fresh seeds.

The directions do not interfere with each other, so a trial measures one uplink setting and one downlink
setting at once, and the cost of an untried pair is predicted from the trials of its two halves.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, product
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats
from airtakt_twin.radio.positions import get_device_values
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.ran import LinkSettings
from airtakt_twin.sim.episode import LEAD_IN_S
from airtakt_twin.sim.workers import ProgressCallback, run_jobs
from airtakt_twin.tuning.configuration import Configuration, SearchSpace
from airtakt_twin.tuning.estimates import JOB_ROUND_COUNT, CandidateEstimate
from airtakt_twin.tuning.frequency_plans import list_frequency_plans
from airtakt_twin.tuning.trials import Condition, Trial, TrialResult, get_channel, run_trial

FIRST_SEED = 2**51
"""Above the seeds of `airtakt evaluate` and `airtakt calibrate`."""
SEEDS_PER_SEARCH = 10_000
SCREENING_SEED_COUNT, SCREENING_ROUND_COUNT = 2, 6
BEAM_WIDTHS = (2, 1, 1)
"""Per generation of the local search: the number of configurations whose neighbours are tried."""
HALVING_RUNGS = ((10, 2, 15), (5, 3, 25))
"""Per rung: the number of configurations, of new seeds, and of rounds per seed."""
FINALIST_COUNT = 2
CONFIRMATION_SEED_COUNTS = {Condition.NOMINAL: 4, Condition.PERTURBED: 3}
MAX_SLOWDOWN = 3.0
"""A trial is truncated after this multiple of the time that the present configuration needs."""
STAGE_COUNT = 1 + len(BEAM_WIDTHS) + len(HALVING_RUNGS) + len(CONFIRMATION_SEED_COUNTS)

# The cost is ln(round time) plus these penalties, so 0.01 is worth 1 % of training time.
MEAN_RISK_PENALTY, MAX_RISK_PENALTY = 8.0, 0.5
"""Per direction, for a violation probability of 1 in every flow, and in the worst flow."""
SETTING_PENALTY, DISRUPTIVE_SETTING_PENALTY = 0.005, 0.03
"""Per changed setting. A TDD pattern and a bandwidth part per class need work beyond a configuration file."""
BACKGROUND_PENALTY = 20.0
"""Per direction, for losing all of a background group's throughput."""
FREE_BACKGROUND_LOSS, MAX_BACKGROUND_LOSS = 0.02, 0.05
"""Shares of the present throughput: the part that is taken for noise, and the most that a result may lose."""
RISK_WEIGHTS = (1.0, 4.0, 0.25, 16.0)
"""Successive halving starts from the best predictions under each, in case screening misjudged the risk."""

Confirmation = dict[Condition, dict[Configuration, list[TrialResult]]]


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    present: Configuration
    best: Configuration
    confirmation: Confirmation
    """Full-length episodes on fresh seeds, for `best` and `present` among others."""
    screening: dict[Configuration, CandidateEstimate]
    """Every configuration of the screening and the local search."""
    next_seed: int
    """No trial has used this seed, or a higher one."""


class _Half(NamedTuple):
    """One direction of a screened configuration."""

    link: LinkSettings
    transfer_s: float
    risk: float
    background_penalty: float


class ConfigurationSearch:
    """Minimizes the training time of `scenario`, subject to each flow's requirement.

    `effort` multiplies the number of episodes. The result does not depend on the worker count.
    """

    def __init__(
        self,
        scenario: Scenario,
        pool: Executor,
        *,
        fixed_keys: Collection[str],
        seed: int,
        effort: int,
        report_progress: ProgressCallback,
    ) -> None:
        self._scenario, self._pool, self._effort = scenario, pool, effort
        self._report_progress, self._stage = report_progress, 0
        self._seeds = count(FIRST_SEED + seed * SEEDS_PER_SEARCH)
        self._screening_seeds = self._take_seeds(SCREENING_SEED_COUNT)
        channel = get_channel(scenario.model_dump_json(exclude_unset=True), self._screening_seeds[0])
        self._space = SearchSpace(scenario, list_frequency_plans(scenario, channel), fixed_keys)
        self._screening: dict[Configuration, CandidateEstimate] = {}
        probe = Trial(self._space.present, self._screening_seeds[0], SCREENING_ROUND_COUNT, math.inf)
        self._reference = CandidateEstimate.from_results([run_trial(probe, scenario)], scenario)

    def run(self) -> SearchResult:
        """Run all stages."""
        space = self._space
        self._screen_candidates(space.list_starting_points())
        for generation, width in enumerate(BEAM_WIDTHS):
            beam = self._select_beam(width)
            moves = [move for origin in beam for move in (origin, *space.list_link_moves(origin))]
            self._screen_candidates(moves + (space.list_carrier_moves(beam[0]) if generation == 1 else []))

        predictions = zip(*(self._rank_predictions(weight) for weight in RISK_WEIGHTS), strict=True)
        candidates = list(dict.fromkeys(candidate for row in predictions for candidate in row))
        results: dict[Configuration, list[TrialResult]] = defaultdict(list)
        references = [space.present] if self._scenario.background else []
        for candidate_count, seed_count, round_count in HALVING_RUNGS:
            candidates = list(dict.fromkeys(candidates[:candidate_count] + references))
            for candidate, own in self._run_trials(
                candidates, self._take_seeds(seed_count), round_count
            ).items():
                results[candidate] += own
            candidates = self._rank_results({candidate: results[candidate] for candidate in candidates})

        confirmation, best = self._confirm_finalists(candidates[:FINALIST_COUNT], results)
        return SearchResult(
            present=space.present,
            best=best,
            confirmation=confirmation,
            screening=self._screening,
            next_seed=next(self._seeds),
        )

    def _confirm_finalists(
        self,
        finalists: Sequence[Configuration],
        halving_results: Mapping[Configuration, Sequence[TrialResult]],
    ) -> tuple[Confirmation, Configuration]:
        """Run fresh episodes, and select the best. If it leaves a flow at risk, try the safest candidate."""
        seeds = {condition: self._take_seeds(size) for condition, size in CONFIRMATION_SEED_COUNTS.items()}
        confirmation: Confirmation = {condition: {} for condition in seeds}
        nominal = confirmation[Condition.NOMINAL]

        def add_finalists(candidates: Iterable[Configuration]) -> Configuration:
            untried = [candidate for candidate in dict.fromkeys(candidates) if candidate not in nominal]
            for condition, trials in confirmation.items():
                trials |= self._run_trials(untried, seeds[condition], JOB_ROUND_COUNT, condition)
            return self._select_best(
                {
                    each: [result for trials in confirmation.values() for result in trials[each]]
                    for each in nominal
                }
            )

        def compute_risk(candidate: Configuration) -> float:
            return float(
                _compute_risks(
                    CandidateEstimate.from_results(halving_results[candidate], self._scenario)
                ).sum()
            )

        best = add_finalists([*finalists, self._space.present])
        if self._has_flow_at_risk(CandidateEstimate.from_results(nominal[best], self._scenario)):
            best = add_finalists(
                sorted((each for each in halving_results if each not in nominal), key=compute_risk)[:1]
            )
        return confirmation, best

    def _has_flow_at_risk(self, estimate: CandidateEstimate) -> bool:
        return bool((estimate.violation_probability > get_device_values(self._scenario, "sensitivity")).any())

    def _take_seeds(self, seed_count: int) -> list[int]:
        return list(islice(self._seeds, seed_count * self._effort))

    def _run_trials(
        self,
        candidates: Sequence[Configuration],
        seeds: Sequence[int],
        round_count: int,
        condition: Condition = Condition.NOMINAL,
    ) -> dict[Configuration, list[TrialResult]]:
        def report_trials(completed: float, total: float) -> None:
            self._report_progress(self._stage + completed / total, max(STAGE_COUNT, self._stage + 1))

        max_duration_s = LEAD_IN_S + MAX_SLOWDOWN * round_count * self._reference.round_s
        # Seed-major order, so that each worker builds each channel once.
        trials = [
            Trial(candidate, seed, round_count, max_duration_s, condition)
            for seed, candidate in product(seeds, candidates)
        ]
        results = run_jobs(self._pool, partial(run_trial, scenario=self._scenario), trials, report_trials)
        self._stage += 1
        return {candidate: results[index :: len(candidates)] for index, candidate in enumerate(candidates)}

    def _screen_candidates(self, candidates: Iterable[Configuration]) -> None:
        untried = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self._screening]
        for candidate, results in self._run_trials(
            untried, self._screening_seeds, SCREENING_ROUND_COUNT
        ).items():
            self._screening[candidate] = CandidateEstimate.from_results(results, self._scenario)

    def _select_beam(self, width: int) -> list[Configuration]:
        """Return the best predicted configuration of each of the `width` best frequency plans."""
        by_plan: dict[object, Configuration] = {}
        for candidate in self._rank_predictions(1.0):
            by_plan.setdefault(tuple(link.prb_ranges for link in candidate.links), candidate)
        return list(by_plan.values())[:width]

    def _rank_predictions(self, risk_weight: float) -> list[Configuration]:
        """Return all valid pairs of a screened uplink and a screened downlink, by predicted cost."""
        samples: dict[tuple[str, int, LinkSettings], list[tuple[float, ...]]] = defaultdict(list)
        for candidate, estimate in self._screening.items():
            penalties = _compute_background_penalties(estimate, self._screening[self._space.present])
            for direction, risk in enumerate(_compute_risks(estimate)):
                key = candidate.tdd_pattern, direction, candidate.links[direction]
                samples[key].append((estimate.transfer_s[direction], risk, penalties[direction]))
        halves: dict[str, tuple[list[_Half], list[_Half]]] = defaultdict(lambda: ([], []))
        for (pattern, direction, link), rows in samples.items():
            halves[pattern][direction].append(_Half(link, *np.mean(rows, axis=0)))

        other_s = max(self._reference.round_s - self._reference.transfer_s.sum(), 1e-3)
        is_paired = self._scenario.ran.has_paired_ranges(self._scenario.carrier)
        costs = {}
        for pattern, (uplinks, downlinks) in halves.items():
            for uplink, downlink in product(uplinks, downlinks):
                if not is_paired or _get_ranges(uplink.link) == _get_ranges(downlink.link):
                    candidate = Configuration((uplink.link, downlink.link), pattern)
                    costs[candidate] = (
                        math.log(other_s + uplink.transfer_s + downlink.transfer_s)
                        + risk_weight * (uplink.risk + downlink.risk)
                        + (uplink.background_penalty + downlink.background_penalty)
                        + self._compute_change_penalty(candidate)
                    )
        return sorted(costs, key=costs.__getitem__)

    def _rank_results(self, results: Mapping[Configuration, Sequence[TrialResult]]) -> list[Configuration]:
        """Sort by measured cost. With background traffic, `results` includes the present configuration."""
        estimates = {
            candidate: CandidateEstimate.from_results(own, self._scenario)
            for candidate, own in results.items()
        }

        def compute_cost(candidate: Configuration) -> float:
            estimate = estimates[candidate]
            reference = estimates.get(self._space.present, estimate)
            penalties = _compute_risks(estimate) + _compute_background_penalties(estimate, reference)
            return (
                math.log(estimate.round_s) + float(penalties.sum()) + self._compute_change_penalty(candidate)
            )

        return sorted(results, key=compute_cost)

    def _select_best(self, results: Mapping[Configuration, Sequence[TrialResult]]) -> Configuration:
        """Return the cheapest that keeps the background traffic and, if any does, every requirement."""
        reference = CandidateEstimate.from_results(results[self._space.present], self._scenario)

        def get_failures(candidate: Configuration) -> tuple[bool, bool]:
            estimate = CandidateEstimate.from_results(results[candidate], self._scenario)
            return (
                bool(_compute_background_loss(estimate, reference).max() > MAX_BACKGROUND_LOSS),
                self._has_flow_at_risk(estimate),
            )

        return min(self._rank_results(results), key=get_failures)

    def _compute_change_penalty(self, candidate: Configuration) -> float:
        present = self._space.present
        changed_keys = [
            key
            for link, present_link in zip(candidate.links, present.links, strict=True)
            for key, value in vars(link).items()
            if value != getattr(present_link, key)
        ]
        disruptive_count = (candidate.tdd_pattern != present.tdd_pattern) + any(
            key.startswith("urllc_") for key in changed_keys
        )
        return SETTING_PENALTY * len(changed_keys) + DISRUPTIVE_SETTING_PENALTY * disruptive_count


def _get_ranges(link: LinkSettings) -> tuple[object, object]:
    return link.prb_ranges, link.urllc_prb_ranges


def _compute_risks(estimate: CandidateEstimate) -> Floats:
    """Return each direction's penalty. It keeps growing with the downtime of a flow that is sure to fail."""
    risk = estimate.violation_probability * (1 + 0.2 * np.log1p(estimate.budget_ratio))
    mean_risk = risk.sum(axis=1) / max(risk.shape[1], 1)
    return np.asarray(MEAN_RISK_PENALTY * mean_risk + MAX_RISK_PENALTY * risk.max(axis=1, initial=0))


def _compute_background_loss(estimate: CandidateEstimate, reference: CandidateEstimate) -> Floats:
    """Return each direction's largest relative loss of a background group's throughput."""
    return np.asarray((1 - estimate.background_share / reference.background_share).max(axis=1, initial=0))


def _compute_background_penalties(estimate: CandidateEstimate, reference: CandidateEstimate) -> Floats:
    excess_loss = _compute_background_loss(estimate, reference) - FREE_BACKGROUND_LOSS
    return np.asarray(BACKGROUND_PENALTY * np.maximum(excess_loss, 0))
