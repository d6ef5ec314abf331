"""The training loop: workers run rollouts while this process trains on the previous ones.

Rollouts always use the policy of the previous step. The result is therefore independent of the worker count
and of interruptions.
"""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from airtakt.core.errors import InputError
from airtakt.core.features.paper_state import PAPER_SCHEMA
from airtakt.core.features.situation import Situation
from airtakt.policy.baselines import Balanced
from airtakt.policy.onnx import OnnxPolicy
from airtakt_twin.radio.positions import compute_layout_id
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.convergence import Convergence
from airtakt_twin.sim.episode import Episode
from airtakt_twin.sim.factory import Factory
from airtakt_twin.sim.workers import ProgressCallback, ignore_progress
from airtakt_twin.train.agent_config import AgentConfig
from airtakt_twin.train.checkpoint import Checkpoint
from airtakt_twin.train.export import export_policy, load_weights
from airtakt_twin.train.flat_agent import FlatActor, rescale_legacy_weights
from airtakt_twin.train.job_settings import JobSettings
from airtakt_twin.train.replay import ReplayBuffer, Trajectory
from airtakt_twin.train.rollout import Rollout, run_rollout
from airtakt_twin.train.stored_weights import export_weights, restore_weights

# Evaluation seeds are below both ranges.
TRAINING_SEEDS = 2**60
VALIDATION_SEEDS = 2**61
SEEDS_PER_RUN = 2**24
FINE_TUNING_WARM_UP_UPDATES = 1000


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    scenario: Scenario
    agent_config: AgentConfig
    rounds: int
    seed: int = 0
    start_from: OnnxPolicy | None = None
    recorded: Sequence[Trajectory] = ()
    """Recorded rounds of a real network, added to the replay buffer."""
    convergence: Convergence | None = None

    def to_settings(self) -> JobSettings:
        """Return the settings that a checkpoint must match to be resumed."""
        return JobSettings(
            scenario=self.scenario,
            agent_config=self.agent_config,
            rounds=self.rounds,
            seed=self.seed,
            start_version=self.start_from.version if self.start_from else None,
            recorded_rewards=[trajectory.rewards.tolist() for trajectory in self.recorded],
            convergence=self.convergence,
        )


@dataclass
class Curves:
    """Series of `(trained round count, value)` pairs."""

    training_reward: list[tuple[int, float]] = field(default_factory=list)
    validation_reward: list[tuple[int, float]] = field(default_factory=list)
    temperature: list[tuple[int, float]] = field(default_factory=list)
    multiplier: list[tuple[int, float]] = field(default_factory=list)


class Trainer:
    def __init__(self, job: TrainingJob, directory: Path) -> None:
        """Resume from the checkpoint in `directory`, if any. Raises `InputError` if it is incompatible."""
        torch.set_num_threads(1)  # Leaves CPUs to the workers; results must not depend on the CPU count.
        torch.manual_seed(job.seed)
        self._job, config = job, job.agent_config
        if config.schema is PAPER_SCHEMA:
            _check_fixed_size(job.scenario)
        episode = Episode(Factory(job.scenario, VALIDATION_SEEDS), Balanced())
        if job.convergence:
            job.convergence.count_rounds(episode.request.min_updates)
        self._examples = [config.schema.observe(Situation(episode.site, episode.request))]
        self._sac = config.build_agent(self._examples[0])
        self._replay = ReplayBuffer(config.sac.replay_size, config.sac.priority_alpha, config.sac.run_length)
        self._rng = np.random.default_rng(job.seed)
        if job.start_from:
            self._load_initial_weights(job.start_from)
        widths = {
            observed.features.shape[-1] for trajectory in job.recorded for observed in trajectory.observations
        }
        if widths - {self._examples[0].features.shape[-1]}:
            raise InputError(
                "the recording's devices or cells differ from the scenario's, which a flat network does not "
                "support; use --network set"
            )
        self._add_to_replay(job.recorded)

        self._steps = ceil(job.rounds / (config.episode_rounds * config.episodes_per_step))
        self._step = self._updates = self._rounds = 0
        self._rollout_policy = self.export_current_policy()
        self._best_weights = export_weights(self._sac.actor)
        self.curves = Curves()
        self.checkpoint = Checkpoint(directory, job.to_settings())
        if state := self.checkpoint.load():
            self._resume(state)

    def run(self, pool: Executor, report_progress: ProgressCallback = ignore_progress) -> None:
        """Train until `job.rounds`, saving a checkpoint after each step. Raises `InputError` without data."""
        pending_rollouts = self._submit_rollouts(pool, self._step)
        if not self.curves.validation_reward:
            self._run_validation(pool)
        validation_period = ceil(self._steps / self._job.agent_config.validations)
        while self._step < self._steps:
            report_progress(self._step, self._steps)
            trajectories = list(pending_rollouts)
            self._rollout_policy = self.export_current_policy()
            pending_rollouts = self._submit_rollouts(pool, self._step + 1)
            self._train_step(trajectories)
            self._step += 1
            if self._step % validation_period == 0 or self._step == self._steps:
                self._run_validation(pool)
            self.checkpoint.save(self._step - 1, trajectories, self._export_state())

    def export_current_policy(self, extra_metadata: dict[str, Any] | None = None) -> OnnxPolicy:
        """Export the current actor, with `extra_metadata`."""
        return export_policy(
            self._sac.actor, self._job.agent_config.schema, self._examples, extra_metadata or {}
        )

    def export_best_policy(self, extra_metadata: dict[str, Any]) -> bytes:
        """Return the ONNX model with the best validation reward, with `extra_metadata` and its scores."""
        restore_weights(self._sac.actor, self._best_weights)
        rounds, reward = max(self.curves.validation_reward, key=lambda point: point[1])
        scores = {"validation_reward": reward, "after_rounds": rounds, "trained_rounds": self._rounds}
        if self._job.agent_config.schema is PAPER_SCHEMA:
            extra_metadata = extra_metadata | {"layout_id": compute_layout_id(self._job.scenario)}
        return self.export_current_policy(extra_metadata | {"seed": self._job.seed, "scores": scores}).model

    def _submit_rollouts(self, pool: Executor, step: int) -> Iterator[Trajectory]:
        job, count = self._job, self._job.agent_config.episodes_per_step
        first = TRAINING_SEEDS + job.seed * SEEDS_PER_RUN + step * count
        rollouts = [
            Rollout(
                scenario=job.scenario,
                seed=seed,
                policy=self._rollout_policy,
                rounds=job.agent_config.episode_rounds,
                explore=True,
                convergence=job.convergence,
            )
            for seed in range(first, first + count * (step < self._steps))
        ]
        return pool.map(run_rollout, rollouts)

    def _train_step(self, trajectories: Sequence[Trajectory]) -> None:
        config, progress = self._job.agent_config, self._step / self._steps
        rewards = _sum_round_rewards(trajectories)
        if not rewards:
            raise InputError(
                "no round used the network's selection, so there is no training data; check that the "
                "scenario has radio reports, and that --converge allows more than five rounds"
            )
        self._add_to_replay(trajectories)
        self._rounds += len(rewards)
        self._examples = [trajectory.observations[-1] for trajectory in trajectories]
        self._sac.update_schedules(progress, len(self._replay))
        costs = -np.concatenate([trajectory.rewards[:, 1] for trajectory in trajectories])
        self._sac.update_multiplier(float(costs.mean()))
        beta = config.sac.priority_beta + (1 - config.sac.priority_beta) * progress
        # Untrained critics would degrade a pretrained actor.
        warm_up_updates = max(
            config.critic_warm_up_updates, FINE_TUNING_WARM_UP_UPDATES if self._job.start_from else 0
        )
        for _ in range(round(len(rewards) * config.updates_per_round)):
            indices, transitions, weights = self._replay.sample(config.sac.batch_size, beta, self._rng)
            self._replay.update(
                indices, self._sac.update(transitions, weights, train_actor=self._updates >= warm_up_updates)
            )
            self._updates += 1
        self.curves.training_reward.append((self._rounds, fmean(rewards)))
        self.curves.temperature.append((self._rounds, self._sac.temperature))
        self.curves.multiplier.append((self._rounds, self._sac.multiplier))

    def _run_validation(self, pool: Executor) -> None:
        job, policy = self._job, self.export_current_policy()
        # Limit the share of validation in a short training run.
        episodes = min(job.agent_config.validation_episodes, max(job.rounds // 500, 8))
        rollouts = [
            Rollout(
                scenario=job.scenario,
                seed=seed,
                policy=policy,
                rounds=job.agent_config.validation_rounds,
                explore=False,
            )
            for seed in range(VALIDATION_SEEDS, VALIDATION_SEEDS + episodes)
        ]
        reward = fmean(_sum_round_rewards(pool.map(run_rollout, rollouts)) or [-np.inf])
        if all(reward > earlier for _, earlier in self.curves.validation_reward):
            self._best_weights = export_weights(self._sac.actor)
        self.curves.validation_reward.append((self._rounds, reward))

    def _add_to_replay(self, trajectories: Sequence[Trajectory]) -> None:
        if self._job.agent_config.schema is not PAPER_SCHEMA:
            trajectories = [trajectory.center_first_reward() for trajectory in trajectories]
        self._replay.add(
            [transition for trajectory in trajectories for transition in trajectory.to_transitions()]
        )

    def _load_initial_weights(self, policy: OnnxPolicy) -> None:
        try:
            for actor in (self._sac.actor, self._sac.target_actor):
                load_weights(actor, policy)
                if isinstance(actor, FlatActor) and "layout_id" not in policy.metadata:
                    rescale_legacy_weights(actor)
        except RuntimeError as error:
            raise InputError(
                f"{policy.name} does not fit this network and scenario; omit --from to train from scratch"
            ) from error

    def _export_state(self) -> dict[str, Any]:
        return self._sac.export_state() | {
            "step": self._step,
            "update_count": self._updates,
            "round_count": self._rounds,
            "playing": self._rollout_policy.model,
            "best": self._best_weights,
            "curves": {
                "training_reward": self.curves.training_reward,
                "validation_reward": self.curves.validation_reward,
                "temperature": self.curves.temperature,
                "multiplier": self.curves.multiplier,
            },
            "priorities": torch.from_numpy(self._replay.priorities),
            "numpy_rng": self._rng.bit_generator.state,
            "torch_rng": torch.get_rng_state(),
        }

    def _resume(self, state: dict[str, Any]) -> None:
        self._step, self._rounds = state["step"], state["round_count"]
        self._rollout_policy, self._best_weights = OnnxPolicy(state["playing"]), state["best"]
        self.curves = Curves(
            training_reward=state["curves"].get("training_reward", []),
            validation_reward=state["curves"].get("validation_reward", []),
            temperature=state["curves"].get("temperature", []),
            multiplier=state["curves"].get("multiplier", []),
        )
        width = self._examples[0].features.shape[-1]
        trajectories = self.checkpoint.load_trajectories(self._step)
        self._add_to_replay(
            [item for item in trajectories if item.observations[0].features.shape[-1] == width]
        )
        if self._rollout_policy.schema is self._job.agent_config.schema:
            self._sac.restore_state(state)
            self._updates, self._replay.priorities = state["update_count"], state["priorities"].numpy()
        else:  # The critics, replay and validation rewards of an earlier schema do not apply to this one.
            self._sac.restore_actor(state)
            self._rollout_policy, self.curves.validation_reward = self.export_current_policy(), []
        self._rng.bit_generator.state = state["numpy_rng"]
        torch.set_rng_state(state["torch_rng"])


def _sum_round_rewards(trajectories: Iterable[Trajectory]) -> list[float]:
    return [float(parts.sum()) for trajectory in trajectories for parts in trajectory.rewards]


def _check_fixed_size(scenario: Scenario) -> None:
    if scenario.random_hall or any(group.absent_probability for group in scenario.learners.values()):
        raise InputError(
            "the paper's flat network needs the same learners in every round, but the scenario sets "
            "random_hall or absent_probability; use --network set"
        )
