"""A policy that selects a fixed number of another policy's highest-ranked learners, as in `sac:20`."""

from dataclasses import dataclass

from airtakt.core.features.situation import Situation
from airtakt.core.selection import ranked, scores_for
from airtakt.policy.base import Policy, Proposal


@dataclass(frozen=True)
class FixedCount:
    policy: Policy
    count: int

    @property
    def name(self) -> str:
        return f"{self.policy.name}:{self.count}"

    @property
    def needs_radio(self) -> bool:
        return self.policy.needs_radio

    def propose(self, situation: Situation, *, explore: bool = False) -> Proposal:
        """Keep the ranking of `policy` and select its first `count` learners."""
        proposal = self.policy.propose(situation, explore=explore)
        return Proposal(scores_for(ranked(proposal.scores), self.count), proposal.observation)
