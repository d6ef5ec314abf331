"""The actor interface, and set networks for any number of devices.

All take an `ObservationBatch`, which concatenates the rows of several observations without padding.
`STORED_NAMES` maps each layer attribute to its name in policy files and checkpoints; those names must not
change.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from airtakt.core.features.extended_set_state import EXTENDED_SET_SCHEMA
from airtakt.core.features.observation import Observation

LOG_STD_RANGE = (-4.0, 1.0)
SET_LOG_STD_RANGE = (-2.8, 0.0)


@dataclass(frozen=True)
class ObservationBatch:
    features: Tensor
    """`[row, feature]`: a row is a learner or, for a flat network, a whole observation."""
    sample: Tensor
    """Observation index of each row."""
    cell: Tensor
    """Cell index of each row, unique across observations."""
    cell_sample: Tensor
    """Observation index of each cell."""
    min_updates: Tensor

    @property
    def size(self) -> int:
        return len(self.min_updates)

    @classmethod
    def from_observations(
        cls, observations: Sequence[Observation], min_updates: Sequence[int]
    ) -> "ObservationBatch":
        """Concatenate `observations`, with one `min_updates` value per observation."""
        samples = np.arange(len(observations))
        features = [np.atleast_2d(observation.features) for observation in observations]
        sample = np.repeat(samples, [len(rows) for rows in features])
        cell = cell_sample = samples
        if observations[0].features.ndim == 2:
            cell = np.concatenate([observation.cell for observation in observations])
            counts = np.maximum.reduceat(cell, sample.searchsorted(samples)) + 1
            cell, cell_sample = cell + (np.cumsum(counts) - counts)[sample], np.repeat(samples, counts)
        arrays = (np.concatenate(features), sample, cell, cell_sample, np.array(min_updates))
        return cls(*map(torch.from_numpy, arrays))

    def average_rows(self, values: Tensor) -> Tensor:
        """Return for each cell the mean of its rows of `values`."""
        return average_groups(values, self.cell, len(self.cell_sample))

    def average_cells(self, values: Tensor) -> Tensor:
        """Return for each cell the mean of `values[cell]` over the cells of its observation."""
        return average_groups(values, self.cell_sample, self.size).index_select(0, self.cell_sample)


def sum_groups(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """Sum the rows of `values` by `group` index into `groups` rows."""
    shape = (groups, *values.shape[1:])
    return values.new_zeros(shape).index_add(0, group, values)


def average_groups(values: Tensor, group: Tensor, groups: int) -> Tensor:
    """Average the rows of `values` by `group` index. An empty group yields 0."""
    return sum_groups(values, group, groups) / sum_groups(
        torch.ones_like(values[..., :1]), group, groups
    ).clamp(min=1)


def build_mlp(*widths: int) -> nn.Sequential:
    """Return linear layers of the given `widths`, with ReLU between them."""
    layers = [layer for shape in pairwise(widths) for layer in (nn.Linear(*shape), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def get_feature(features: Tensor, name: str) -> Tensor:
    """Return the unscaled `[learner, 1]` column `name` of the extended set schema."""
    index, feature = EXTENDED_SET_SCHEMA.columns[name]
    return features[:, index : index + 1] * feature.spread + feature.centre


class Actor(nn.Module):
    """Outputs the pre-tanh mean and log standard deviation of each action, as `[row, action]`."""


class SetActor(Actor):
    """Scores each learner from its features and from its cell's encoding relative to the other cells.

    In a run's warm-up rounds it outputs the fixed ranking contained in the features.
    """

    STORED_NAMES: ClassVar = {
        "encoder": "encode",
        "learner_layer": "own",
        "cell_encoder": "of_cell",
        "context_encoder": "in_hall",
        "head": "head",
        "skip_layer": "direct",
        "spread_head": "spread",
    }

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU())
        self.learner_layer = nn.Linear(hidden, hidden)
        self.cell_encoder = nn.Sequential(nn.Linear(hidden, hidden), nn.ReLU())
        self.context_encoder = build_mlp(2 * hidden, hidden, hidden)
        self.head = nn.Linear(hidden, 1)
        self.skip_layer = nn.Linear(inputs, 1, bias=False)
        self.spread_head = nn.Linear(hidden, 1)
        for parameter in (self.head.weight, self.skip_layer.weight, *self.spread_head.parameters()):
            nn.init.zeros_(parameter)
        nn.init.constant_(self.head.bias, -1.5)  # Initially a random selection with little over-selection.

    def forward(self, batch: ObservationBatch) -> tuple[Tensor, Tensor]:
        """Return the `[learner, 1]` mean and log standard deviation."""
        encoded = self.encoder(batch.features)
        cells = self.cell_encoder(batch.average_rows(encoded))
        halls = batch.average_cells(cells)
        context = self.context_encoder(torch.cat([cells, halls], dim=1)).index_select(0, batch.cell)
        hidden = torch.relu(self.learner_layer(encoded) + context)
        low, high = SET_LOG_STD_RANGE
        log_std = low + (high - low) * torch.sigmoid(self.spread_head(hidden))
        is_warmed_up = get_feature(batch.features, "opening") == 0
        warm_up = -2 - 0.4 * get_feature(batch.features, "opening_rank")
        return (
            torch.where(is_warmed_up, self.head(hidden) + self.skip_layer(batch.features), warm_up),
            torch.where(is_warmed_up, log_std, LOG_STD_RANGE[0]),
        )


class SetCritic(nn.Module):
    """Estimates a selection's value from the encodings of the selected learners in each cell.

    Airtimes add up in a cell, whereas the slowest learner and the slowest cell determine the round delay. So
    learners and cells are both pooled by log-sum-exp as well as by sum.
    """

    STORED_NAMES: ClassVar = {"encoder": "encode", "cell_encoder": "of_cell", "value_head": "of_hall"}
    SHARPNESS = 4.0
    """Scales the codes in the learners' log-sum-exp, which brings it closer to their maximum."""

    def __init__(self, inputs: int, hidden: int, parts: int) -> None:
        super().__init__()
        self._maximum_width = hidden // 8 + 1
        self.encoder = build_mlp(inputs, hidden, hidden // 2)
        load_width = hidden // 2 + 1
        self.cell_encoder = build_mlp(2 * load_width + 1, hidden, hidden // 2)
        self.value_head = build_mlp(hidden // 2 * 2 + 1, hidden, parts)

    def forward(self, batch: ObservationBatch, selected: Tensor) -> Tensor:
        """Return `[sample, option, reward component]` values for the binary mask `selected[row, option]`."""
        rows = selected.any(dim=1).nonzero()[:, 0]  # Unselected rows contribute nothing.
        features, cell, sample, selected = (
            item.index_select(0, rows)
            for item in (batch.features, batch.cell, batch.sample, selected[..., None])
        )
        min_updates, width = batch.min_updates[:, None, None], self._maximum_width
        count, credit = sum_groups(
            torch.cat([selected, selected * get_feature(features, "turn_credit")[:, None]], dim=2),
            sample,
            batch.size,
        ).chunk(2, dim=2)
        over_selection = 4 * torch.log(count / min_updates)

        encoded = self.encoder(features)
        delays = (encoded[:, :width] + get_feature(features, "log_shared")).clamp(-5, 5)
        encoded = torch.cat(
            [(self.SHARPNESS * delays).exp(), encoded[:, width:], 2 * get_feature(features, "airtime_share")],
            dim=1,
        )
        sums = sum_groups(encoded[:, None] * selected, cell, len(batch.cell_sample))
        loads = torch.cat([(sums[..., :width] + 0.01).log() / self.SHARPNESS, sums[..., width:] / 2], dim=2)
        halls = torch.cat([average_groups(loads, batch.cell_sample, batch.size), over_selection], dim=2)
        codes = self.cell_encoder(torch.cat([loads, halls.index_select(0, batch.cell_sample)], dim=2))
        soft_maximum = sum_groups((2 * codes).clamp(-30, 30).exp(), batch.cell_sample, batch.size).log() / 2
        value: Tensor = self.value_head(
            torch.cat(
                [soft_maximum, average_groups(codes, batch.cell_sample, batch.size), over_selection], dim=2
            )
        )
        # The turn credits of the first reward component are known, except for who is counted.
        return value + nn.functional.pad(credit / count, (0, value.shape[2] - 1))
