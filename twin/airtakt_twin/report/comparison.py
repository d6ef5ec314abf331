"""Episode results of several policies in one scenario, prepared for plotting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

from airtakt.core.arrays import Floats
from airtakt_twin.evaluation.comparison import get_episode_seeds
from airtakt_twin.evaluation.episode_result import EpisodeResult
from airtakt_twin.evaluation.policies import URLLC_ONLY
from airtakt_twin.evaluation.statistics import PolicySummary, concatenate_field, summarize_policies
from airtakt_twin.report.plot import COLOURS, TEXT_COLOUR
from airtakt_twin.scenario import Scenario

MAX_LABEL_LENGTH = 26


@dataclass(frozen=True)
class Comparison:
    scenario: Scenario
    seed: int
    results: Mapping[str, Sequence[EpisodeResult]]
    colour_order: Sequence[str] = ()
    """Policies that take the first colours, so that they look the same in several comparisons."""

    @cached_property
    def summaries(self) -> dict[str, PolicySummary]:
        return {summary.policy: summary for summary in summarize_policies(self.results)}

    @cached_property
    def colours(self) -> dict[str, str]:
        order = [name for name in dict.fromkeys([*self.colour_order, *self.results]) if name != URLLC_ONLY]
        return dict(zip(order, cycle(COLOURS))) | {URLLC_ONLY: TEXT_COLOUR}

    @property
    def training_policies(self) -> list[str]:
        """The policies that ran at least one round."""
        return [policy for policy, episodes in self.results.items() if len(episodes[0].delay_s)]

    @property
    def urllc_policies(self) -> list[str]:
        """The policies with URLLC availability samples."""
        return [policy for policy in self.results if len(self.pool_values(policy, "availability"))]

    @property
    def episodes(self) -> int:
        return len(next(iter(self.results.values())))

    @property
    def seeds(self) -> range:
        return get_episode_seeds(self.seed, self.episodes)

    @property
    def same_learners(self) -> bool:
        """Whether every learner has the same position in all episodes."""
        return not self.scenario.random_hall and all(
            group.placement != "episode" or group.positions_m for group in self.scenario.learners.values()
        )

    def pool_values(self, policy: str, field: str) -> Floats:
        """Return the values of `field` concatenated over the episodes of `policy`."""
        return concatenate_field(self.results[policy], field)

    def get_learner_values(self, policy: str, field: str) -> Floats:
        """Return `field` per learner, averaged over episodes if `same_learners`."""
        values = self.pool_values(policy, field)
        return values.reshape(self.episodes, -1).mean(axis=0) if self.same_learners else values


def format_label(policy: str) -> str:
    """Truncate `policy` to `MAX_LABEL_LENGTH`, keeping the end because long names are paths."""
    return policy if len(policy) <= MAX_LABEL_LENGTH else f"…{policy[1 - MAX_LABEL_LENGTH :]}"
