"""The parts of the paper's agent that depend on its flat state vector: networks and action mapping."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from airtakt.core.features.observation import Observation
from airtakt_twin.train.actions import Continuous
from airtakt_twin.train.networks import LOG_STD_RANGE, Actor, ObservationBatch, build_mlp
from airtakt_twin.train.sac import Sac, SacSettings

STATE_SCALE, ACTION_SCALE = 0.02, 0.1
"""They give the state (1,276 features on `paper`) and the selection mask about the same variance."""
LEGACY_STATE_SCALE = 0.003
"""The state scale of policy files whose metadata has no `layout_id`."""
INITIAL_MEAN = -1.0
"""With a mean of 0, equation 13 would initially select half of the learners."""
THRESHOLD_WIDTH = 0.25


class FlatActor(Actor):
    STORED_NAMES: ClassVar = {"body": "body"}

    def __init__(self, inputs: int, actions: int, hidden: int, state_scale: float = 1.0) -> None:
        super().__init__()
        self.body, self._state_scale = build_mlp(inputs, hidden, hidden, 2 * actions), state_scale
        nn.init.constant_(self.body[-1].get_parameter("bias")[:actions], INITIAL_MEAN)

    def forward(self, batch: ObservationBatch) -> tuple[Tensor, Tensor]:
        """Return the `[sample, action]` mean and log standard deviation."""
        action_mean, raw = self.body(batch.features * self._state_scale).chunk(2, dim=1)
        low, high = LOG_STD_RANGE
        return action_mean, low + (high - low) * torch.sigmoid(raw + 1)


class FlatCritic(nn.Module):
    STORED_NAMES: ClassVar = {"state_layer": "of_state", "action_layer": "of_action", "body": "body"}

    def __init__(
        self,
        inputs: int,
        actions: int,
        hidden: int,
        parts: int,
        state_scale: float = 1.0,
        action_scale: float = 1.0,
    ) -> None:
        super().__init__()
        # The input layer is split, so that the actor update needs no gradient of the wide state input.
        self.state_layer, self.action_layer = (
            nn.Linear(inputs, hidden),
            nn.Linear(actions, hidden, bias=False),
        )
        self.body = build_mlp(hidden, hidden, parts)
        self._state_scale, self._action_scale = state_scale, action_scale

    def forward(self, batch: ObservationBatch, action: Tensor) -> Tensor:
        """Return `[sample, option, reward component]` values, with one option."""
        first = (
            self.state_layer(batch.features) * self._state_scale
            + self.action_layer(action) * self._action_scale
        )
        value: Tensor = self.body(torch.relu(first))[:, None]
        return value


class ThresholdSelection(Continuous):
    """The critic takes the selection of equation 13, with a straight-through gradient at its threshold."""

    def to_critic_input(self, action: Tensor, batch: ObservationBatch) -> Tensor:
        """Return the selection mask of each row of `action`, with the surrogate gradient."""
        sorted_scores, order = action.detach().sort(dim=1, descending=True, stable=True)
        n = batch.min_updates[:, None]
        hard = (order.argsort(dim=1) < n) | (action >= 0)
        boundary_scores = sorted_scores.gather(1, torch.cat([n - 1, n.clamp(max=action.shape[1] - 1)], dim=1))
        threshold = boundary_scores.mean(dim=1, keepdim=True)
        soft = torch.sigmoid((action - threshold.clamp(max=0)) / THRESHOLD_WIDTH)
        # Below 0 the threshold moves with the scores and the selection size is n, so gradients sum to zero.
        slope = (soft * (1 - soft)).detach() + 1e-6
        soft = soft - (threshold < 0) * slope * soft.sum(dim=1, keepdim=True) / slope.sum(dim=1, keepdim=True)
        return hard + soft - soft.detach()


def build_flat_agent(example: Observation, settings: SacSettings) -> Sac:
    """Return a newly initialized agent whose input and output sizes match `example`."""
    shape = (len(example.features), len(example.cell), settings.hidden)
    make_critic = partial(FlatCritic, *shape, len(settings.part_weights), STATE_SCALE, ACTION_SCALE)
    return Sac(FlatActor(*shape, STATE_SCALE), make_critic, settings, ThresholdSelection())


@torch.no_grad()
def rescale_legacy_weights(actor: FlatActor) -> None:
    """Convert first-layer weights that were trained with `LEGACY_STATE_SCALE` to `STATE_SCALE`."""
    actor.body[0].get_parameter("weight").mul_(LEGACY_STATE_SCALE / STATE_SCALE)
