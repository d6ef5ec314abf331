"""The result of planning a round, with the policy's inputs and outputs."""

from dataclasses import dataclass

from airtakt.core.arrays import Floats
from airtakt.core.features.observation import Observation
from airtakt.core.rounds import Plan


@dataclass(frozen=True, slots=True)
class Decision:
    """A plan, and the data needed to record, replay and train on it."""

    plan: Plan
    eligible: tuple[str, ...]
    action: Floats
    """The continuous score of each learner in `eligible`."""
    observation: Observation | None
    """The model's input. None if no model produced the scores."""
    shadow: tuple[str, ...] | None = None
    """The shadow policy's selection. None if there is no shadow policy or it failed."""
    fallback_cause: str = ""
    """Human-readable reason for using the fallback policy. Empty if it was not used."""
