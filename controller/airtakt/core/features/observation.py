"""Observation schemas: the input features of a network and their scaling."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.features.situation import Situation

FEATURE_CLIP_LIMIT = 5.0
"""Scaled features are clipped to this magnitude, which bounds out-of-distribution inputs."""


class Observation(NamedTuple):
    """A network's inputs."""

    features: Floats
    """One row for each eligible learner or, in the paper's schema, one flat vector."""
    cell: Ints
    """Each eligible learner's cell, numbered from 0."""


class Feature(NamedTuple):
    """Scaled as (value - centre) / spread. An optional feature also has a presence flag column."""

    centre: float = 0.0
    spread: float = 1.0
    optional: bool = False


class FeatureBlock:
    """The features of one entity type, such as learners or cells.

    Their names, order and scaling determine the schema fingerprint that policy files store.
    """

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self.features = features
        self.scaling = {
            name: (feature.centre, feature.spread, feature.optional) for name, feature in features.items()
        }
        """`(centre, spread, optional)` by feature name, in the order of the policy file format."""
        self._centre, self._spread, optional = np.array(list(self.scaling.values()), np.float32).T[..., None]
        self._optional = optional.ravel().nonzero()[0]
        self.columns = [*features, *(f"has_{name}" for name, feature in features.items() if feature.optional)]
        self.width = len(self.columns)

    def scale(self, row_count: int, values: Mapping[str, Floats | float]) -> Floats:
        """Return `[row_count, width]`: scaled features, then presence flags. NaN becomes 0 with flag 0."""
        scaled = np.empty((self.width, row_count), np.float32)
        raw = scaled[: len(self.features)]
        for column, name in enumerate(self.features):
            raw[column] = values[name]
        unmeasured = np.isnan(raw)
        scaled[len(self.features) :] = ~unmeasured.take(self._optional, axis=0)
        raw -= self._centre
        raw /= self._spread
        np.minimum(np.maximum(raw, -FEATURE_CLIP_LIMIT, out=raw), FEATURE_CLIP_LIMIT, out=raw)
        np.putmask(raw, unmeasured, 0.0)
        return scaled.T.copy()


@dataclass(frozen=True)
class Schema:
    """A named, versioned observation layout and the function that computes it."""

    name: str
    revision: int
    """Incremented when a feature's meaning changes while its name and scaling do not."""
    blocks: Mapping[str, FeatureBlock]
    features: Callable[[Situation], Floats]

    def observe(self, situation: Situation) -> Observation:
        """Return the network inputs for `situation`."""
        return Observation(self.features(situation), situation.cell)

    @cached_property
    def columns(self) -> dict[str, tuple[int, Feature]]:
        """The index and scaling of each column by name, for a schema whose blocks are side by side."""
        names = [(name, block) for block in self.blocks.values() for name in block.columns]
        return {
            name: (index, block.features.get(name, Feature())) for index, (name, block) in enumerate(names)
        }

    @cached_property
    def scaling(self) -> str:
        """The scaling of all blocks as JSON, for policy metadata."""
        return json.dumps({name: block.scaling for name, block in self.blocks.items()})

    @cached_property
    def fingerprint(self) -> str:
        return sha256(f"{self.name} {self.revision} {self.scaling}".encode()).hexdigest()[:16]
