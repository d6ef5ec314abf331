"""Mappings from actor scores to critic inputs, and the corresponding actor objectives.

Equation 13 converts scores to a selection, and is not differentiable.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Normal

from airtakt_twin.train.networks import ObservationBatch, get_feature, sum_groups

ValueFunction = Callable[[Tensor], Tensor]
"""Maps critic inputs to their `[sample, option]` values."""


class Continuous:
    """The critic takes the raw action, and the actor ascends its gradient (the paper's equation 19)."""

    def to_critic_input(self, action: Tensor, batch: ObservationBatch) -> Tensor:
        """Return `action` unchanged."""
        return action

    def compute_actor_objective(
        self, gaussian: Normal, action: Tensor, batch: ObservationBatch, value_function: ValueFunction
    ) -> Tensor:
        """Return the per-sample objective to maximize. `action` is the tanh of a sample of `gaussian`."""
        return value_function(self.to_critic_input(action, batch))[:, 0]


class SampledSelections(Continuous):
    """The critic takes the plan's selection, and the actor's gradient is the score-function estimator.

    The estimator is unbiased for the gradient of the expected value, which SAC obtains by reparameterization.
    """

    SAMPLE_COUNT = 8

    def to_critic_input(self, action: Tensor, batch: ObservationBatch) -> Tensor:
        """Return, for each column of scores, the mask that `constrain_selection` gives without the guard."""
        sample, size = batch.sample, batch.size
        first_rows = torch.searchsorted(sample, torch.arange(size))[sample]
        due, has_floor, is_limited, extra_count, limit_extra_count = (
            get_feature(batch.features, name).round().long()
            for name in ("due", "has_queue", "due_limits_count", "extra_count", "due_extra_count")
        )
        min_updates = batch.min_updates[sample, None]
        # Rows stay within their sample, so all tensors below are in descending score order.
        order = torch.argsort(sample[:, None] * 4 - action.double(), dim=0, stable=True)
        is_due, rank = due[:, 0][order], (torch.arange(len(sample)) - first_rows)[:, None]
        proposed = (rank < min_updates + extra_count * has_floor) | (action.gather(0, order) >= 0)
        is_replaced = sum_groups(is_due * ~proposed + is_limited, sample, size)[sample] > 0
        earlier_due = is_due.cumsum(dim=0) - is_due
        other_rank = rank - (earlier_due - earlier_due[first_rows])
        other_count = min_updates + limit_extra_count - sum_groups(due, sample, size)[sample]
        selected = torch.where(is_replaced, (is_due > 0) | (other_rank < other_count), proposed)
        return torch.empty_like(action).scatter_(0, order, selected.float())

    def compute_actor_objective(
        self, gaussian: Normal, action: Tensor, batch: ObservationBatch, value_function: ValueFunction
    ) -> Tensor:
        """Return a per-sample surrogate of the expected value, with a leave-one-out baseline."""
        with torch.no_grad():
            raw = gaussian.loc + gaussian.scale * torch.randn(len(action), self.SAMPLE_COUNT)
            values = value_function(self.to_critic_input(torch.tanh(raw), batch))
            advantages = (values - values.mean(dim=1, keepdim=True)) / (self.SAMPLE_COUNT - 1)
        log_densities = sum_groups(gaussian.log_prob(raw), batch.sample, batch.size)
        return (advantages * log_densities).sum(dim=1)
