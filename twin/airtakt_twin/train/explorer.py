"""Exploration for the set network: simulates counterfactual selections from each round's state."""

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.features.extended_set_state import compute_turn_credits
from airtakt.core.features.finish_times import estimate_finish_times
from airtakt.core.features.observation import Observation
from airtakt.core.features.set_state import LEARNERS
from airtakt.core.features.situation import Situation
from airtakt.core.rounds import Plan, RoundOutcome
from airtakt.core.selection import ranked, scores_for, select_devices
from airtakt.core.state.attribution import NO_LEARNERS
from airtakt.policy.base import Proposal, make_round_rng
from airtakt.policy.bits import assign_bits, assign_delta_rates
from airtakt.policy.constraints import constrain_selection
from airtakt.policy.onnx import OnnxPolicy
from airtakt.policy.rules import Rules
from airtakt_twin.sim.factory import Factory

COUNTERFACTUAL_COUNT = 6
MAX_ATTEMPTS = 3 * COUNTERFACTUAL_COUNT
"""Small halls have few distinct selections."""
GUIDED_SHARE, RECOUNT_SHARE = 0.2, 0.2
"""Fractions of counterfactuals that follow a fixed ranking, and that change the selection size."""
CELL_NOISE, LEARNER_NOISE = 0.6, 0.4
"""Maximum standard deviations of the noise on the logarithm of each learner's rank."""


class CounterfactualExplorer:
    """Evaluates counterfactuals with common random numbers, so outcomes differ only by the selection."""

    name = "explorer"
    needs_radio = True

    def __init__(self, network: OnnxPolicy, factory: Factory, rules: Rules) -> None:
        self._network, self._factory, self._rules = network, factory, rules
        self.counterfactuals: dict[int, dict[frozenset[str], RoundOutcome]] = {}
        """By round: the outcome of each counterfactual selection."""

    def propose(self, situation: Situation, *, explore: bool = False) -> Proposal:
        """Return the network's proposal, and record counterfactual outcomes unless it is a warm-up round."""
        proposal, request = self._network.propose(situation, explore=explore), situation.request
        if is_warm_up(proposal.observation):
            return proposal
        rng, outcomes = make_round_rng(request, seed=1), self.counterfactuals.setdefault(request.round, {})
        executed = set(situation.get_names(self._constrain(situation, proposal.scores)))
        for _ in range(MAX_ATTEMPTS):
            selected = self._constrain(situation, _perturb_scores(proposal.scores, situation, rng))
            if (devices := frozenset(situation.get_names(selected))) != executed and devices not in outcomes:
                outcomes[devices] = self._factory.simulate_counterfactual(
                    self._build_plan(situation, selected)
                )
            if len(outcomes) == COUNTERFACTUAL_COUNT:
                break
        return proposal

    def _constrain(self, situation: Situation, scores: Floats) -> Ints:
        return constrain_selection(
            situation, scores, NO_LEARNERS, over_selects=self._rules.over_selection, uses_radio=True
        ).selected

    def _build_plan(self, situation: Situation, selected: Ints) -> Plan:
        request = situation.request
        download_bits, upload_bits = assign_bits(situation, selected, self._rules)
        rates = assign_delta_rates(situation, selected, self._rules, download_bits, upload_bits)
        return Plan(
            run=request.run,
            round=request.round,
            devices=situation.get_names(selected),
            min_updates=request.min_updates,
            download_bits=download_bits,
            upload_bits=upload_bits,
            expected_download_bits=rates.download_bits,
            expected_upload_bits=rates.upload_bits,
            timeout_s=request.timeout_s,
            policy=self.name,
        )


def is_warm_up(observed: Observation | None) -> bool:
    """Return whether the set network used its fixed warm-up ranking, which yields no training signal."""
    return (
        observed is not None
        and observed.features.ndim == 2
        and observed.features[0, LEARNERS.columns.index("opening")] > 0
    )


def _perturb_scores(scores: Floats, situation: Situation, rng: np.random.Generator) -> Floats:
    n, kind = situation.request.min_updates, rng.random()
    count = len(select_devices(scores, n))
    if kind < RECOUNT_SHARE:
        return scores_for(
            ranked(scores), max(count + rng.integers(1, 2 + n // 5) * rng.choice([-1, 1, 1]), n)
        )
    if kind < RECOUNT_SHARE + GUIDED_SHARE:
        if situation.queues is None:  # Repeat the job's best round.
            return scores_for(np.lexsort((-scores, situation.history["best_log_s"])), count)
        # Give some learners their turn early.
        credits = compute_turn_credits(situation.queues, estimate_finish_times(situation))
        is_early = credits > rng.random() * credits.max()
        return scores_for(np.lexsort((-scores, ~is_early)), count)
    # Per-learner noise swaps only a few learners, so per-cell noise is added.
    cell_noise, learner_noise = (
        rng.normal(0, max_std * rng.random(), len(scores)) for max_std in (CELL_NOISE, LEARNER_NOISE)
    )
    log_rank = np.log(np.argsort(ranked(scores)) + count / 2)
    return scores_for(ranked(cell_noise[situation.cell] + learner_noise - log_rank), count)
