"""Policies that need no training."""

from collections.abc import Callable
from dataclasses import dataclass
from traceback import extract_tb

import numpy as np
from numpy.typing import ArrayLike

from airtakt.core.features.situation import Situation
from airtakt.core.selection import scores_for
from airtakt.policy.base import PolicyError, Proposal, make_round_rng


class Balanced:
    """Greedily selects n learners to minimize the maximum cell airtime. Also the fallback policy."""

    name = "balanced"
    needs_radio = False

    def propose(self, situation: Situation, *, explore: bool = False) -> Proposal:
        """Select the `min_updates` learners with the lowest cumulative cell load; stale links come last."""
        order = np.lexsort((situation.cell_load_s, situation.has_stale_radio))
        return Proposal(scores_for(order, situation.request.min_updates))


@dataclass(frozen=True)
class Random:
    """`count` learners drawn uniformly (None: n), the paper's mixedServ."""

    count: int | None = None
    seed: int = 0
    needs_radio = False

    @property
    def name(self) -> str:
        return "random" if self.count is None else f"random:{self.count}"

    def propose(self, situation: Situation, *, explore: bool = False) -> Proposal:
        """Select learners uniformly, reproducibly for each run and round."""
        order = make_round_rng(situation.request, self.seed).permutation(len(situation))
        return Proposal(scores_for(order, self.count or situation.request.min_updates))


@dataclass(frozen=True)
class FunctionPolicy:
    """A function from the situation to one score for each eligible learner."""

    name: str
    scores: Callable[[Situation], ArrayLike]
    needs_radio = False

    def propose(self, situation: Situation, *, explore: bool = False) -> Proposal:
        """Call `scores`. Raises `PolicyError` if it raises, or returns NaN or the wrong shape."""
        try:
            scores = np.asarray(self.scores(situation), float)
        except Exception as error:  # User code can raise any exception.
            raise PolicyError(f"policy {self.name} failed: {format_user_error(error)}") from error
        if scores.shape != (len(situation),) or np.isnan(scores).any():
            raise PolicyError(
                f"policy {self.name} returned shape {scores.shape} for {len(situation)} eligible learners; "
                "return one number for each, and no NaN"
            )
        return Proposal(scores)


def format_user_error(error: Exception) -> str:
    """Format an exception from user code with the file and line that raised it."""
    frame = extract_tb(error.__traceback__)[-1]
    location = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{location}"
