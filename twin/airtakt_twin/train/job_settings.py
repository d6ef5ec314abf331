"""The settings that a checkpoint must match, stored and compared by field name."""

from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any

from pydantic import BaseModel

from airtakt.core.features.observation import Schema
from airtakt_twin.scenario import Scenario
from airtakt_twin.sim.convergence import Convergence
from airtakt_twin.train.agent_config import AgentConfig

STORED_NAMES = {"critic_warm_up_updates": "critic_lead"}
"""Stored name of each attribute that is not stored under its own name. Renaming a field needs an entry."""


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """Every input that affects the result of a training run."""

    scenario: Scenario
    agent_config: AgentConfig
    rounds: int
    seed: int
    start_version: str | None
    recorded_rewards: list[Any]
    convergence: Convergence | None


def get_fields(settings: Any) -> dict[str, tuple[Any, Any]] | None:
    """Return `(value, default)` by stored name for a pydantic model or a dataclass, otherwise `None`."""
    if isinstance(settings, BaseModel):
        defaults = {
            name: field.get_default(call_default_factory=True)
            for name, field in type(settings).model_fields.items()
        }
    elif is_dataclass(settings):
        defaults = {field.name: field.default for field in fields(settings)}
    else:
        return None
    return {
        STORED_NAMES.get(name, name): (getattr(settings, name), default) for name, default in defaults.items()
    }


def export_settings(settings: Any) -> Any:
    """Convert `settings` to nested dicts, lists and scalars."""
    if isinstance(settings, Schema):
        return settings.fingerprint
    if (named_fields := get_fields(settings)) is not None:
        return {name: export_settings(value) for name, (value, _) in named_fields.items()}
    if isinstance(settings, dict):  # Stored as pairs, because group order determines device indices.
        return export_settings(list(settings.items()))
    if isinstance(settings, list | tuple):
        return [export_settings(item) for item in settings]
    return settings.value if isinstance(settings, Enum) else settings


def is_settings_match(stored: Any, settings: Any) -> bool:
    """Return whether the exported `stored` equals `settings`. A field that it lacks has its default."""
    if isinstance(settings, Schema):
        return bool(stored == settings.fingerprint)
    if (named_fields := get_fields(settings)) is not None:
        return (
            isinstance(stored, dict)
            and stored.keys() <= named_fields.keys()
            and all(
                is_settings_match(stored[name], value) if name in stored else value == default
                for name, (value, default) in named_fields.items()
            )
        )
    if isinstance(settings, dict):
        return is_settings_match(stored, list(settings.items()))
    if isinstance(settings, list | tuple):
        return (
            isinstance(stored, list)
            and len(stored) == len(settings)
            and all(map(is_settings_match, stored, settings))
        )
    return bool(stored == export_settings(settings))
