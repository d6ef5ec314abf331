"""The validated scenario schema. Defaults are the paper's values, where it specifies them."""

from airtakt_twin.scenario.files import PRESETS, load_scenario, to_toml
from airtakt_twin.scenario.scenario import Scenario

__all__ = ["PRESETS", "Scenario", "load_scenario", "to_toml"]
