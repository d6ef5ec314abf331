"""Local search for the best fixed set of learners: a practical bound on the gain from selection.

Candidates run on forks of the factory, whose random streams differ from those of the evaluation.
"""

from dataclasses import dataclass, replace
from math import inf

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.features.situation import Situation
from airtakt.core.rounds import FULL_BITS
from airtakt.core.selection import ranked, scores_for
from airtakt.core.state.site import Site
from airtakt.policy.base import Policy, Proposal
from airtakt.policy.baselines import Balanced
from airtakt.policy.catalog import load_shipped_policy
from airtakt_twin.sim.episode import Episode
from airtakt_twin.sim.factory import Factory

SEARCHES = ("search", "search:downtime")
MOVE_COUNT = 350
TRIAL_ROUNDS = 6
FINAL_ROUNDS = 16
WARM_UP_ROUNDS = 10


@dataclass(frozen=True)
class FixedSet:
    """Selects the same learners in every round. The heuristic's next choice replaces an absent one."""

    name: str
    devices: frozenset[str]
    needs_radio = False

    def propose(self, situation: Situation, *, explore: bool = False) -> Proposal:
        """Return scores that select `devices`, padded to `min_updates` learners."""
        is_member = np.array([name in self.devices for name in situation.names])
        order = ranked(Balanced().propose(situation).scores + 2 * is_member)
        return Proposal(scores_for(order, max(int(is_member.sum()), situation.request.min_updates)))


class _SetEvaluator:
    """Simulates a learner set. The cost of a round is its duration or its URLLC downtime."""

    def __init__(self, factory: Factory, *, by_downtime: bool) -> None:
        self._factory, self._by_downtime = factory, by_downtime
        episode = Episode(factory.fork(1), Balanced())
        self.situation = Situation(episode.site, episode.request)
        self._plan = episode.controller.decide(episode.request).plan
        self._substitutes = self.situation.get_names(ranked(-self.situation.cell_load_s))

    def evaluate_set(
        self, devices: frozenset[str], draw: int, rounds: int, incumbent_costs: Floats | None = None
    ) -> tuple[Floats, tuple[str, ...]]:
        """Return the cumulative cost per round and the last round's arrival order.

        Stops early, leaving infinite costs, once the cost clearly exceeds `incumbent_costs`.
        """
        fork, site = self._factory.fork(draw, radio_reports=False), Site()
        site.update_inventory(fork.inventory if self._by_downtime else ())
        costs, cost = np.full(rounds, inf), 0.0
        counted: tuple[str, ...] = ()
        for round_index in range(rounds):
            request = fork.request()
            eligible = set(request.eligible or fork.scenario.learner_names)
            selected = sorted(devices & eligible)
            substitutes = [
                name for name in (*self._substitutes, *sorted(eligible)) if name in eligible - devices
            ]
            selected += list(dict.fromkeys(substitutes))[: max(request.min_updates - len(selected), 0)]
            bits = (FULL_BITS,) * len(selected)
            plan = replace(
                self._plan, round=request.round, devices=tuple(selected), download_bits=bits, upload_bits=bits
            )
            telemetry, outcome = fork.run_round(plan)
            cost, counted = cost + outcome.delay_s, outcome.counted
            if self._by_downtime:
                site.ingest(telemetry)
                cost = site.availability.flows["downtime_s"].sum() + 1e-6 * fork.time_s
            costs[round_index] = cost
            slack = 0.5 if self._by_downtime else 0.02
            if incumbent_costs is not None and cost > incumbent_costs[round_index] * (
                1 + slack * (1 - (round_index + 1) / rounds)
            ):
                break
        return costs, counted


def search_fixed_set(factory: Factory, name: str = "search") -> Policy:
    """Try `MOVE_COUNT` swaps, additions and removals, starting from the better of `balanced` and `sac`."""
    evaluator = _SetEvaluator(factory, by_downtime=name == "search:downtime")
    rng = np.random.default_rng(0)

    def select_best(sets: list[frozenset[str]], draw: int) -> frozenset[str]:
        return min(
            dict.fromkeys(sets),
            key=lambda devices: evaluator.evaluate_set(devices, draw, FINAL_ROUNDS)[0][-1],
        )

    start = best = select_best(
        [_get_steady_state_selection(factory, policy) for policy in (Balanced(), load_shipped_policy("sac"))],
        draw=2,
    )
    costs, counted = evaluator.evaluate_set(best, 3, TRIAL_ROUNDS)
    visited = {best}
    for _ in range(MOVE_COUNT):
        # In a small hall the neighborhood has fewer than `MOVE_COUNT` sets.
        candidate = next(
            (
                move
                for _ in range(20)
                if (move := _sample_neighbor(best, counted, evaluator.situation, rng)) not in visited
            ),
            None,
        )
        if candidate is not None:
            visited.add(candidate)
            candidate_costs, candidate_counted = evaluator.evaluate_set(candidate, 3, TRIAL_ROUNDS, costs)
            if candidate_costs[-1] < costs[-1]:
                best, costs, counted = candidate, candidate_costs, candidate_counted
    # Validate on an independent draw, because the moves may have overfitted theirs.
    return FixedSet(name, select_best([start, best], draw=4))


def _get_steady_state_selection(factory: Factory, policy: Policy) -> frozenset[str]:
    episode = Episode(factory.fork(1), policy)
    return frozenset([episode.step() for _ in range(WARM_UP_ROUNDS)][-1].decision.plan.devices)


def _sample_neighbor(
    devices: frozenset[str], counted: tuple[str, ...], situation: Situation, rng: np.random.Generator
) -> frozenset[str]:
    """Sample a move: usually a swap, biased to replace a late learner with the heuristic's next choice."""
    non_members = [
        name for name in situation.get_names(ranked(-situation.cell_load_s)) if name not in devices
    ]
    members = sorted(devices.difference(counted)) + [name for name in reversed(counted) if name in devices]
    added = {non_members[int(rng.random() ** 3 * len(non_members))]} if non_members else set()
    removed = {members[int(rng.random() ** 2 * len(members))]}
    kind = rng.random()
    if kind < 0.1:
        return devices | added
    if kind < 0.2 and len(devices) > situation.request.min_updates:
        return devices - removed
    return devices - removed | added if added else devices
