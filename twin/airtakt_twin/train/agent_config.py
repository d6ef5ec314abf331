"""The two agent configurations: observation schema, networks and training hyperparameters."""

from dataclasses import dataclass
from functools import partial

from airtakt.core.features.extended_set_state import EXTENDED_SET_SCHEMA
from airtakt.core.features.observation import Observation, Schema
from airtakt.core.features.paper_state import PAPER_SCHEMA
from airtakt_twin.train.actions import SampledSelections
from airtakt_twin.train.flat_agent import build_flat_agent
from airtakt_twin.train.networks import SetActor, SetCritic
from airtakt_twin.train.sac import Sac, SacSettings

FINE_TUNING_ROUNDS = 10_000


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    schema: Schema
    sac: SacSettings
    rounds: int
    """Default total number of training rounds."""
    episode_rounds: int
    episodes_per_step: int
    updates_per_round: float
    critic_warm_up_updates: int
    """Number of critic-only updates before the first actor update."""
    validations: int
    validation_episodes: int
    """Upper bound; short runs use fewer."""
    validation_rounds: int

    def build_agent(self, example: Observation) -> Sac:
        """Return a newly initialized agent whose input sizes match `example`."""
        if self.schema is PAPER_SCHEMA:
            return build_flat_agent(example, self.sac)
        inputs, hidden, parts = example.features.shape[-1], self.sac.hidden, len(self.sac.part_weights)
        # The critic is wider, because only the actor's inference latency matters.
        make_set_critic = partial(SetCritic, inputs, hidden * 3 // 2, parts)
        return Sac(SetActor(inputs, hidden), make_set_critic, self.sac, SampledSelections())


AGENT_CONFIGS = {
    "set": AgentConfig(
        schema=EXTENDED_SET_SCHEMA,
        sac=SacSettings(
            discount=0.5,
            batch_size=32,
            hidden=64,
            priority_alpha=0.0,
            learning_rate=1e-3,
            final_rate=0.05,
            target_rate=0.01,
            initial_temperature=3e-4,
            entropy_per_action=-1.5,
            temperature_rate=2e-3,
            part_weights=(1.0, 1.0, 1.0),
            run_length=2,
            shared_error_share=0.2,
            actor_rate_share=0.5,
            cost_limit=0.18,
        ),
        rounds=80_000,
        episode_rounds=18,
        episodes_per_step=16,
        updates_per_round=0.7,
        critic_warm_up_updates=200,
        validations=4,
        validation_episodes=80,
        validation_rounds=24,
    ),
    "paper": AgentConfig(
        schema=PAPER_SCHEMA,
        sac=SacSettings(
            critic_decay=0.022,
            initial_temperature=2e-3,
            entropy_per_action=0.0,
            entropy_drop=1.0,
            temperature_rate=2e-3,
            part_weights=(30.0, 1.0, 1.0),
            run_length=8,
            shared_error_share=0.2,
        ),
        rounds=8_000,
        episode_rounds=50,
        episodes_per_step=4,
        updates_per_round=0.5,
        critic_warm_up_updates=500,
        validations=3,
        validation_episodes=12,
        validation_rounds=16,
    ),
}
