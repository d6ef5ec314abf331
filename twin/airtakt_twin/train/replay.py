"""Transitions, their stored form, and prioritised replay (Schaul et al., "Prioritized Experience Replay")."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints, State
from airtakt.core.features.observation import Observation


class Transition(NamedTuple):
    observation: Observation
    min_updates: int
    action: Floats
    """The critic input. For a set network: `[learner, option]`, where option 0 was executed."""
    reward: Floats
    """Reward components, which the critics learn separately."""
    next_observation: Observation
    done: bool
    gains: Floats
    """Per option: the increase in the first reward component, under common random numbers."""


@dataclass(frozen=True)
class Trajectory:
    """Consecutive rounds. There is one more observation than there are actions."""

    observations: Sequence[Observation]
    actions: Sequence[Floats]
    rewards: Floats
    """`[round, part]`."""
    gains: Floats
    """`[round, option]`."""
    min_updates: int
    converged: bool = False
    """Whether the last round is terminal."""

    def center_first_reward(self) -> "Trajectory":
        """Return a copy whose first reward component has mean 0, as its level depends only on the hall."""
        rewards = self.rewards.copy()
        rewards[:, 0] -= rewards[:, 0].sum() / max(len(rewards), 1)
        return replace(self, rewards=rewards)

    def to_transitions(self) -> list[Transition]:
        """Return one transition per round."""
        observed, last = self.observations, len(self.rewards) - 1
        return [
            Transition(
                observed[k],
                self.min_updates,
                action,
                reward,
                observed[k + 1],
                self.converged and k == last,
                gains,
            )
            for k, (action, reward, gains) in enumerate(
                zip(self.actions, self.rewards, self.gains, strict=True)
            )
        ]


def pack_trajectories(trajectories: Sequence[Trajectory]) -> State:
    """Serialize `trajectories` to flat arrays. The keys are part of the checkpoint format."""
    observations = [observation for trajectory in trajectories for observation in trajectory.observations]
    ragged: dict[str, Sequence[Any]] = {
        "features": [observation.features for observation in observations],
        "cell": [observation.cell for observation in observations],
        "actions": [action for trajectory in trajectories for action in trajectory.actions],
        "rewards": [trajectory.rewards for trajectory in trajectories],
        "gains": [trajectory.gains for trajectory in trajectories],
    }
    arrays: State = {name: np.concatenate(parts) for name, parts in ragged.items()}
    arrays |= {f"{name}_ends": np.cumsum([len(part) for part in parts]) for name, parts in ragged.items()}
    return arrays | {
        "min_updates": np.array([trajectory.min_updates for trajectory in trajectories]),
        "converged": np.array([trajectory.converged for trajectory in trajectories]),
    }


def unpack_trajectories(arrays: State) -> list[Trajectory]:
    """Deserialize the result of `pack_trajectories`."""
    features, cells, actions, rewards, gains = (
        iter(np.split(arrays[name], arrays[f"{name}_ends"][:-1]))
        for name in ("features", "cell", "actions", "rewards", "gains")
    )
    return [
        Trajectory(
            observations=[
                Observation(features=next(features), cell=next(cells))
                for _ in range(len(episode_rewards) + 1)
            ],
            actions=[next(actions) for _ in episode_rewards],
            rewards=episode_rewards,
            gains=next(gains),
            min_updates=int(min_updates),
            converged=bool(converged),
        )
        for episode_rewards, min_updates, converged in zip(
            rewards, arrays["min_updates"], arrays["converged"], strict=True
        )
    ]


class ReplayBuffer:
    """Samples transitions in proportion to their last error to the power `alpha`; 0 samples uniformly."""

    def __init__(self, capacity: int, alpha: float, run_length: int = 1) -> None:
        """Each sampled transition is returned with its `run_length - 1` successors."""
        self._capacity, self._alpha, self._run = capacity, alpha, np.arange(run_length)
        self._transitions: list[Transition] = []
        self.priorities: Floats = np.zeros(0)

    def __len__(self) -> int:
        return len(self._transitions)

    def add(self, transitions: Sequence[Transition]) -> None:
        """Append `transitions` with the maximum priority, evicting the oldest beyond `capacity`."""
        self._transitions.extend(transitions)
        del self._transitions[: -self._capacity]
        max_priority = self.priorities.max() if len(self.priorities) else 1.0
        self.priorities = np.append(self.priorities, np.full(len(transitions), max_priority))[
            -self._capacity :
        ]

    def sample(
        self, size: int, beta: float, rng: np.random.Generator
    ) -> tuple[Ints, list[Transition], Floats]:
        """Return indices, transitions, and importance-sampling weights with exponent `beta`."""
        cumulative, runs = np.cumsum(self.priorities), size // len(self._run)
        starts = cumulative.searchsorted((np.arange(runs) + rng.random(runs)) / runs * cumulative[-1])
        indices = (starts[:, None] + self._run).ravel() % len(self)
        weights = self.priorities[indices] ** -beta
        return indices, [self._transitions[index] for index in indices.tolist()], weights / weights.mean()

    def update(self, indices: Ints, errors: Floats) -> None:
        """Set the priorities at `indices` from the new `errors`."""
        self.priorities[indices] = (np.abs(errors) + 1e-4) ** self._alpha
