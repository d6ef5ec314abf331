"""The interface of a selection policy."""

from dataclasses import dataclass
from typing import Protocol
from zlib import crc32

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.features.observation import Observation
from airtakt.core.features.situation import Situation
from airtakt.core.rounds import RoundRequest


class PolicyError(Exception):
    """A policy failed to produce scores. The controller then uses the fallback policy."""


@dataclass(frozen=True, slots=True)
class Proposal:
    """The output of a policy."""

    scores: Floats
    """One score in [-1, 1] per eligible learner. Scores >= 0 are selected, and at least the top n."""
    observation: Observation | None = None
    """The network's input, if a network produced the scores."""
    is_speed_checked: bool = False
    """Whether the fallback policy replaces this one in a job where it gives shorter rounds."""


class Policy(Protocol):
    """Scores learners; the controller makes the final selection. Must be deterministic per situation."""

    @property
    def name(self) -> str: ...

    @property
    def needs_radio(self) -> bool:
        """Whether the fallback policy replaces this one when no radio data is fresh."""

    def propose(self, situation: Situation, *, explore: bool = False) -> Proposal:
        """Return scores, sampled if `explore` is set and supported. Raises `PolicyError` on failure."""


def make_round_rng(request: RoundRequest, seed: int = 0) -> np.random.Generator:
    """Return a generator seeded by `seed`, run and round, so that a replay draws the same numbers."""
    return np.random.default_rng([seed, crc32(request.run.encode()), request.round])
