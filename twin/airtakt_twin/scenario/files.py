"""TOML serialization of scenarios."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w

from airtakt.config.toml import parse_toml
from airtakt.core.errors import InputError, LimitError
from airtakt_twin.scenario.frame import find_infeasible_bounds
from airtakt_twin.scenario.ran import remove_generic_settings
from airtakt_twin.scenario.scenario import Scenario

MAX_FILE_BYTES = 1_000_000
PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}


def load_scenario(name_or_path: str | Path, overrides: Iterable[str] | None = None) -> Scenario:
    """Load a preset or a TOML file, and apply overrides such as `"training.min_updates=10"`.

    Logs a warning for each delay bound that the frame structure cannot meet.
    Raises `InputError` for an unreadable or invalid scenario, and `LimitError` above `MAX_FILE_BYTES`.
    """
    path = PRESETS.get(str(name_or_path), Path(name_or_path))
    try:
        scenario = Scenario.from_settings({"name": path.stem} | _read_settings(path))
    except InputError as error:
        raise type(error)(f"{name_or_path}: {error}") from None
    scenario = scenario.apply_overrides(dict(map(parse_override, overrides or ())))
    with suppress(InputError):  # An invalid sample of a random hall is refused only if an episode draws it.
        for bound in find_infeasible_bounds(scenario.sample_for_episode(0) if scenario.urllc else scenario):
            logging.getLogger(__name__).warning("Warning: %s", bound)
    return scenario


def to_toml(scenario: Scenario) -> str:
    """Serialize `scenario`, including defaults, except those that `random_hall` draws per episode."""
    settings = scenario.model_dump(exclude_none=True, exclude_unset=scenario.random_hall)
    return tomli_w.dumps(remove_generic_settings(settings, scenario.ran.profile))


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{error.strerror}; give a TOML file or one of {', '.join(PRESETS)}") from None
    if len(content) > MAX_FILE_BYTES:
        raise LimitError(f"the file is over {MAX_FILE_BYTES:,} bytes; is it a scenario?")
    return parse_toml(content)


def parse_override(override: str) -> tuple[str, Any]:
    """Split `KEY=VALUE` and parse the value as TOML. Raises `InputError` if the key or `=` is missing."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise InputError(f"the setting {override!r} is not KEY=VALUE; write it like layout=3")
    try:
        return key, parse_toml(f"value = {text}")["value"]
    except InputError:
        return key, text  # An unquoted value is a string.
