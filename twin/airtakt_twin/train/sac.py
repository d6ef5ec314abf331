"""Soft actor-critic as in Ganjalizadeh et al., Algorithm 1 and eq. 17 to 19.

It has twin critics, target critics, a target actor and a learned temperature. Flat and set networks share it.
With a cost limit it is SAC-Lagrangian: a learned multiplier weights the second reward component.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import log, pi, sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.functional import huber_loss, softplus

from airtakt.core.arrays import Floats
from airtakt_twin.train.actions import Continuous
from airtakt_twin.train.networks import Actor, ObservationBatch, average_groups, sum_groups
from airtakt_twin.train.replay import Transition
from airtakt_twin.train.stored_weights import (
    export_weights,
    extend_weights,
    map_stored_names,
    restore_optimizer,
    restore_weights,
)

COUNTERFACTUAL_WEIGHT = 10.0
INITIAL_MULTIPLIER, MAX_MULTIPLIER = 0.1, 0.5
"""The maximum applies where no selection meets the cost limit; the guard then has to pause."""
MULTIPLIER_RATE = 0.1
HUBER_DELTA = 0.1
"""A larger counterfactual error is usually caused by a straggler, so the loss is linear beyond it."""


@dataclass(frozen=True, kw_only=True)
class SacSettings:
    """The defaults are the paper's Table I. It gives no temperature or entropy target."""

    discount: float = 0.1
    batch_size: int = 200
    replay_size: int = 1_000_000
    hidden: int = 128
    priority_alpha: float = 0.6
    priority_beta: float = 0.4
    """Initial value. It is annealed to 1, which removes the sampling bias, by the end of training."""
    learning_rate: float = 3e-4
    target_rate: float = 0.002
    initial_temperature: float = 0.01
    entropy_per_action: float = -1.0
    entropy_drop: float = 0.0
    """Total decrease of the entropy target over training."""
    final_rate: float = 1.0
    """Final learning rate as a fraction of `learning_rate`."""
    temperature_rate: float = 3e-4
    critic_decay: float = 0.0
    """Weight decay times the square root of the transition count: more data needs less regularization."""
    part_weights: tuple[float, ...] = (1.0, 1.0)
    """Critic loss weights of each reward component, followed by that of the discounted future value.

    Separate outputs keep a noisy component from masking a low-variance one. The actor maximizes their
    sum.
    """
    run_length: int = 1
    """Number of consecutive rounds per sampled run of transitions."""
    shared_error_share: float = 1.0
    """Weight of a run's mean error, which depends mostly on the hall and not on the action."""
    actor_rate_share: float = 1.0
    """The actor's learning rate as a fraction of the critics'."""
    cost_limit: float | None = None
    """If set, the second reward component is a negated cost, whose mean per round must not exceed this."""


class Sac:
    def __init__(
        self,
        actor: Actor,
        make_critic: Callable[[], nn.Module],
        settings: SacSettings,
        actions: Continuous,
    ) -> None:
        self.actor, self.settings, self._actions = actor, settings, actions
        self._critics = nn.ModuleList([make_critic(), make_critic()])
        self._online = nn.ModuleList([actor, self._critics])
        self.target_actor, self._target_critics = deepcopy(actor), deepcopy(self._critics)
        self._targets = nn.ModuleList([self.target_actor, self._target_critics]).requires_grad_(False)
        self._log_temperature = nn.ParameterList([torch.tensor(log(settings.initial_temperature))])
        self._critic_optimizer = torch.optim.Adam(self._critics.parameters(), fused=True)
        self._actor_optimizer = torch.optim.Adam(
            [
                {"params": actor.parameters(), "lr": settings.learning_rate},
                {"params": self._log_temperature.parameters(), "lr": settings.temperature_rate},
            ],
            fused=True,
        )
        self.multiplier = 1.0 if settings.cost_limit is None else INITIAL_MULTIPLIER
        """The weight of the second reward component."""
        self.update_schedules(0, 1)

    @property
    def temperature(self) -> float:
        return float(self._log_temperature[0].detach().exp())

    def export_state(self) -> dict[str, Any]:
        """Return the weights and optimizer states under their checkpoint keys."""
        return {
            "online": export_weights(self._online),
            "targets": export_weights(self._targets),
            "temperature": self._log_temperature.state_dict(),
            "multiplier": self.multiplier,
            "critic_optimizer": self._critic_optimizer.state_dict(),
            "actor_optimizer": self._actor_optimizer.state_dict(),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `export_state` by name. Raises `RuntimeError` if the networks differ."""
        restore_weights(self._online, state["online"])
        restore_weights(self._targets, state["targets"])
        self._log_temperature.load_state_dict(state["temperature"])
        self.multiplier = state.get("multiplier", self.multiplier)
        # Optimizer states are indexed by position; the key order of "online" gives each position's name.
        for optimizer, key, prefix in (
            (self._actor_optimizer, "actor_optimizer", "0."),
            (self._critic_optimizer, "critic_optimizer", "1."),
        ):
            stored_order, current_order = (
                [name for name in names if name.startswith(prefix)]
                for names in (state["online"], map_stored_names(self._online).values())
            )
            restore_optimizer(optimizer, state[key], stored_order, current_order)

    def restore_actor(self, state: dict[str, Any]) -> None:
        """Restore only the actor from the state of an agent whose inputs are a prefix of these."""
        weights = {name[2:]: tensor for name, tensor in state["online"].items() if name.startswith("0.")}
        for actor in (self.actor, self.target_actor):
            restore_weights(actor, extend_weights(weights, actor))

    def update_schedules(self, progress: float, transitions: int) -> None:
        """Set learning rates, entropy target and weight decay for `progress` (0 to 1) and replay size."""
        settings = self.settings
        self._critic_optimizer.param_groups[0]["weight_decay"] = settings.critic_decay / sqrt(transitions)
        self._entropy = settings.entropy_per_action - settings.entropy_drop * progress
        rate = settings.learning_rate * (1 - (1 - settings.final_rate) * progress)
        self._critic_optimizer.param_groups[0]["lr"] = rate
        self._actor_optimizer.param_groups[0]["lr"] = rate * settings.actor_rate_share

    def update_multiplier(self, mean_cost: float) -> None:
        """Apply one step of projected dual ascent, given the current policy's `mean_cost` per round."""
        if (limit := self.settings.cost_limit) is not None:
            self.multiplier = min(
                max(self.multiplier + MULTIPLIER_RATE * (mean_cost - limit), 0), MAX_MULTIPLIER
            )

    def update(
        self, transitions: Sequence[Transition], weights: Floats, *, train_actor: bool = True
    ) -> Floats:
        """Apply one gradient step to critics, actor and temperature. Return each transition's error."""
        batch = ObservationBatch.from_observations(
            [item.observation for item in transitions], [item.min_updates for item in transitions]
        )
        errors = self._update_critics(batch, transitions, torch.from_numpy(weights).float())
        if train_actor:
            self._update_actor(batch)
        with torch.no_grad():
            torch._foreach_lerp_(
                list(self._targets.parameters()), list(self._online.parameters()), self.settings.target_rate
            )
        return errors

    def _update_critics(
        self, batch: ObservationBatch, transitions: Sequence[Transition], weights: Tensor
    ) -> Floats:
        settings = self.settings
        _, min_updates, actions, rewards, next_observations, done, gains = zip(*transitions, strict=True)
        with torch.no_grad():
            next_batch = ObservationBatch.from_observations(next_observations, min_updates)
            _, action, log_probability = _sample_action(self.target_actor, next_batch)
            value = self._compute_min_value(
                self._target_critics, next_batch, self._actions.to_critic_input(action, next_batch)
            )[:, 0]
            future = settings.discount * (1 - _to_tensor(done)) * (value - self.temperature * log_probability)
            target = torch.column_stack([_to_tensor(rewards), future])

        executed_actions = torch.from_numpy(np.concatenate(actions, dtype=np.float32)).reshape(
            len(batch.features), -1
        )
        values = torch.stack([critic(batch, executed_actions) for critic in self._critics], dim=2)
        errors = values[:, 0] - target[:, None]
        if settings.run_length > 1:
            errors = errors - (1 - settings.shared_error_share) * _compute_run_means(errors, transitions)
        squares = (errors**2).mean(dim=1) @ torch.tensor(settings.part_weights)
        loss = (weights * squares).mean()
        if values.shape[1] > 1:
            residuals = values[..., 0] - _to_tensor(gains)[..., None]
            level = residuals.mean(dim=1, keepdim=True).expand_as(residuals)
            loss = loss + COUNTERFACTUAL_WEIGHT * huber_loss(residuals, level, delta=HUBER_DELTA)
        _apply_gradient_step(self._critic_optimizer, loss)
        return squares.detach().sqrt().numpy()

    def _update_actor(self, batch: ObservationBatch) -> None:
        self._critics.requires_grad_(False)
        gaussian, action, log_probability = _sample_action(self.actor, batch)
        objective = self._actions.compute_actor_objective(
            gaussian, action, batch, partial(self._compute_min_value, self._critics, batch)
        )
        excess_entropy = -log_probability.detach().sum() / action.numel() - self._entropy
        loss = (self.temperature * log_probability - objective).mean() + self._log_temperature[
            0
        ] * excess_entropy
        _apply_gradient_step(self._actor_optimizer, loss)
        self._critics.requires_grad_(True)

    def _compute_min_value(self, critics: nn.ModuleList, batch: ObservationBatch, action: Tensor) -> Tensor:
        part_weights = torch.ones(len(self.settings.part_weights))
        part_weights[1] = self.multiplier
        return torch.minimum(*((critic(batch, action) * part_weights).sum(dim=2) for critic in critics))


def _sample_action(actor: Actor, batch: ObservationBatch) -> tuple[Normal, Tensor, Tensor]:
    """Return the Gaussian, a tanh-squashed sample, and the log density of each sample's action."""
    center, log_std = actor(batch)
    noise, gaussian = torch.randn_like(center), Normal(center, log_std.exp(), validate_args=False)
    raw = center + gaussian.scale * noise
    log_slope = 2 * (log(2) - raw - softplus(-2 * raw))  # log(1 - tanh^2), which would underflow.
    log_density = -0.5 * (noise**2 + log(2 * pi)) - log_std - log_slope
    return gaussian, torch.tanh(raw), sum_groups(log_density.sum(dim=1), batch.sample, batch.size)


def _compute_run_means(errors: Tensor, transitions: Sequence[Transition]) -> Tensor:
    """Return, per transition, the mean of `errors` over its run of consecutive rounds."""
    breaks = [earlier.next_observation is not later.observation for earlier, later in pairwise(transitions)]
    run = torch.from_numpy(np.cumsum([0, *breaks]))
    return average_groups(errors, run, int(run[-1]) + 1)[run]


def _to_tensor(rows: Sequence[Any]) -> Tensor:
    return torch.from_numpy(np.array(rows, np.float32))


def _apply_gradient_step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
