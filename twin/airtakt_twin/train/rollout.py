"""Rollouts: one episode of a policy on the twin, as a worker job that does not import torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from airtakt.core.decision import Decision
from airtakt.core.features.extended_set_state import EXTENDED_SET_SCHEMA
from airtakt.core.features.observation import Observation, Schema
from airtakt.core.features.paper_state import PAPER_SCHEMA
from airtakt.core.features.reward import URLLC_WEIGHT, compute_budget_share, compute_delay_reward
from airtakt.core.rounds import RoundOutcome
from airtakt.policy.catalog import split_spec
from airtakt.policy.onnx import OnnxPolicy
from airtakt.policy.rules import BARE
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.convergence import Convergence
from airtakt_twin.sim.episode import Episode, EpisodeRound
from airtakt_twin.sim.factory import Factory
from airtakt_twin.train.explorer import COUNTERFACTUAL_COUNT, CounterfactualExplorer, is_warm_up
from airtakt_twin.train.replay import Trajectory

SET_RULES = tuple(
    split_spec(f"sac{suffixes}")[1] for suffixes in ("", "+floor+delta", "", "+floor+delta", "+floor+bits")
)
"""The set network's episodes cycle through these rules by seed."""


@dataclass(frozen=True, kw_only=True)
class Rollout:
    scenario: Scenario
    seed: int
    policy: OnnxPolicy
    rounds: int
    explore: bool
    convergence: Convergence | None = None
    """If set, the episode ends at convergence or after `rounds`, whichever is first."""


def run_rollout(job: Rollout) -> Trajectory:
    """Run one episode and return its trajectory."""
    schema, factory = job.policy.schema, Factory(job.scenario, job.seed)
    rules = BARE if schema is PAPER_SCHEMA else SET_RULES[job.seed % len(SET_RULES)]
    rules = replace(rules, explore=job.explore, speed_check=False)
    explorer = CounterfactualExplorer(job.policy, factory, rules)
    episode = Episode(factory, explorer if job.explore and schema is not PAPER_SCHEMA else job.policy, rules)
    remaining_rounds = (
        job.convergence.count_rounds(episode.request.min_updates) if job.convergence else job.rounds + 1
    )
    rounds: list[EpisodeRound] = []
    budget_shares = []
    while remaining_rounds and len(rounds) < job.rounds:
        rounds.append(episode.step())
        budget_shares.append(compute_budget_share(episode.site, episode.request.run))
        remaining_rounds -= not rounds[-1].outcome.timed_out
    last = schema.observe(episode.controller.build_situation(episode.request))
    trajectory = _build_trajectory(
        rounds, budget_shares, last, schema, explorer.counterfactuals, adds_credits=job.explore
    )
    return replace(trajectory, converged=not remaining_rounds)


def build_recorded_trajectory(
    rounds: Sequence[EpisodeRound], budget_shares: Sequence[float], schema: Schema
) -> Trajectory:
    """Build a trajectory from two or more recorded rounds. The last supplies only the final observation."""
    last = rounds[-1].decision.observation
    assert last is not None
    return _build_trajectory(rounds[:-1], budget_shares[:-1], last, schema, {}, adds_credits=True)


def _build_trajectory(
    rounds: Sequence[EpisodeRound],
    budget_shares: Sequence[float],
    last: Observation,
    schema: Schema,
    counterfactuals: Mapping[int, Mapping[frozenset[str], RoundOutcome]],
    *,
    adds_credits: bool,
) -> Trajectory:
    """Convert the non-warm-up rounds to the critic's actions and rewards.

    The set network's reward is the log of how much shorter a round is than the warm-up, and the negated share
    of the error budgets that it used. `adds_credits` adds the turn credits of the counted learners.
    """
    # The reference shifts all rewards of an episode equally, so it does not bias the action.
    reference_s = min(
        (
            _compute_busy_s(round_result)
            for round_result in rounds
            if is_warm_up(round_result.decision.observation)
        ),
        default=_compute_busy_s(rounds[0]),
    )
    flat = schema is PAPER_SCHEMA
    count = 1 if flat else 1 + COUNTERFACTUAL_COUNT
    observations, actions, rewards, gains = [], [], [], []
    for round_result, budget_share in zip(rounds, budget_shares, strict=True):
        decision, busy_s = round_result.decision, _compute_busy_s(round_result)
        if decision.observation is None or is_warm_up(decision.observation):
            continue
        executed = (frozenset(decision.plan.devices), replace(round_result.outcome, delay_s=busy_s))
        options = [
            executed,
            *counterfactuals.get(round_result.outcome.round, {}).items(),
            *[executed] * count,
        ][:count]
        observations.append(decision.observation)
        actions.append(np.array([[name in devices for devices, _ in options] for name in decision.eligible]))
        option_rewards = np.log([reference_s / outcome.delay_s for _, outcome in options])
        if adds_credits and not flat:
            option_rewards += [_sum_turn_credits(decision, outcome) for _, outcome in options]
        rewards.append(_compute_paper_reward(round_result) if flat else (option_rewards[0], -budget_share))
        gains.append(option_rewards - option_rewards[0])
    return Trajectory(
        [*observations, last],
        actions,
        np.array(rewards, np.float32).reshape(-1, 2),
        np.array(gains, np.float32).reshape(-1, count),
        rounds[0].decision.plan.min_updates,
    )


def _compute_paper_reward(round_result: EpisodeRound) -> tuple[float, float]:
    """Return the delay term and the URLLC term of equation 14."""
    delay_term = (1 - URLLC_WEIGHT) * compute_delay_reward(
        round_result.outcome.delay_s, round_result.decision.plan.timeout_s
    )
    return delay_term, round_result.reward - delay_term


def _sum_turn_credits(decision: Decision, outcome: RoundOutcome) -> float:
    """Return the turn credits of the learners that `outcome` counts, divided by n."""
    assert decision.observation is not None
    index, feature = EXTENDED_SET_SCHEMA.columns["turn_credit"]
    is_counted = np.isin(decision.eligible, () if outcome.timed_out else outcome.counted)
    credits = decision.observation.features[is_counted, index] * feature.spread
    return float(credits.sum()) / decision.plan.min_updates


def _compute_busy_s(round_result: EpisodeRound) -> float:
    return max(round_result.outcome.delay_s - round_result.decision.plan.start_after_s, 1e-3)
