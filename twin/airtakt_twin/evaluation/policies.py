"""Policies that can be evaluated on the twin: those of the daemon, and simulator-only baselines."""

from dataclasses import dataclass, replace

from airtakt.core.errors import InputError
from airtakt.core.features.paper_state import PAPER_SCHEMA
from airtakt.core.features.situation import Situation
from airtakt.policy.base import Policy, PolicyError
from airtakt.policy.baselines import Balanced, Random
from airtakt.policy.catalog import PAPER_AGENTS, load_policy, split_spec
from airtakt.policy.fixed_count import FixedCount
from airtakt.policy.onnx import OnnxPolicy
from airtakt.policy.oort import Oort
from airtakt_twin.evaluation.search import SEARCHES, search_fixed_set
from airtakt_twin.radio.positions import compute_layout_id
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.episode import Episode
from airtakt_twin.sim.factory import Factory

URLLC_ONLY = "urllc-only"
URLLC_SLICE = 0.25


@dataclass(frozen=True)
class EvaluatedPolicy:
    """A picklable policy specification, such as `slicing:20` or `sac+floor`."""

    spec: str
    search_result: Policy | None = None
    """A precomputed search result that applies to all episodes."""

    @property
    def name(self) -> str:
        return split_spec(self.spec)[0]

    def check(self, scenario: Scenario, seed: int) -> None:
        """Raise `InputError` if this policy cannot run on `scenario`."""
        if self.name not in SEARCHES:
            self.create_episode(scenario, seed)

    def prepare(self, scenario: Scenario) -> "EvaluatedPolicy":
        """Return a copy with the search precomputed, if all episodes have the same learner positions."""
        same_hall = not scenario.random_hall and all(
            group.placement != "episode" for group in scenario.learners.values()
        )
        if self.name in SEARCHES and same_hall:
            return replace(self, search_result=search_fixed_set(Factory(scenario, 0), self.name))
        return self

    def create_episode(self, scenario: Scenario, seed: int) -> Episode:
        """Return a new episode controlled by this policy. Raises `InputError` if it is incompatible."""
        name, rules = split_spec(self.spec)
        if name.partition(":")[0] == "slicing":
            scenario = scenario.apply_overrides(
                {"carrier.urllc_slice": scenario.carrier.urllc_slice or URLLC_SLICE}
            )
            name = name.replace("slicing", "random")
        factory = Factory(scenario, seed)
        episode = Episode(factory, Balanced(), rules)
        if name in SEARCHES:
            episode.controller.policy = self.search_result or search_fixed_set(factory, name)
        elif name != URLLC_ONLY:
            candidates = [
                load_policy(candidate_name, seed)
                for candidate_name in (PAPER_AGENTS if name == "paper-sac" else [name])
            ]
            episode.controller.policy = _select_compatible_policy(candidates, episode)
        return episode


def _select_compatible_policy(candidates: list[Policy], episode: Episode) -> Policy:
    """Return the first candidate that fits the scenario: its size, layout and stated device count."""
    scenario, first = episode.factory.scenario, candidates[0]
    min_updates, learners = scenario.training.min_updates, len(scenario.learner_names)
    if (
        isinstance(first, Random | Oort | FixedCount)
        and first.count is not None
        and not min_updates <= first.count <= learners
    ):
        raise InputError(
            f"{first.count} devices cannot be selected with training.min_updates={min_updates} "
            f"and {learners} learners; use a count between these values, or omit it"
        )
    cause = "another number of devices or cells"
    for policy in candidates:
        if not (isinstance(policy, OnnxPolicy) and policy.schema is PAPER_SCHEMA):
            return policy
        try:
            policy.propose(Situation(episode.site, episode.request))
        except PolicyError:
            continue
        # A policy file without `layout_id` is accepted on any layout of its size.
        if policy.metadata.get("layout_id") in (None, compute_layout_id(scenario)):
            return policy
        cause = "another layout (`layout`, hall or positions)"
    raise InputError(
        f"{first.name} is a flat network for {cause}; use `sac`, or train one "
        "for this scenario with `airtakt train --network paper`"
    )
