"""A scenario file written by `airtakt calibrate` in format version 1."""

import tomllib
from pathlib import Path

import pytest
import tomli_w

from airtakt.core.errors import InputError
from airtakt_twin.scenario import Scenario, load_scenario, to_toml

FIXTURE = Path(__file__).parents[2] / "fixtures" / "scenario_1.toml"


def assert_contains(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


def test_every_stored_value_is_restored():
    scenario = load_scenario(FIXTURE)
    assert scenario.urllc_names == ("arm",)
    assert scenario.learner_names == tuple(f"cam-{index}" for index in range(7))
    assert (scenario.links[0].losses_db, scenario.links[0].uplink_prbs) == ((99.1, 99.3), 75)
    assert (scenario.training.min_updates, scenario.training.aggregation_s) == (2, 0.312)
    assert_contains(tomllib.loads(to_toml(scenario)), tomllib.loads(FIXTURE.read_text()))


def test_key_order_is_irrelevant_and_a_missing_key_has_its_default(tmp_path):
    settings = tomllib.loads(FIXTURE.read_text())
    del settings["mac"]["header_bytes"]
    settings["training"] = dict(reversed(settings["training"].items()))
    path = tmp_path / "reordered.toml"
    path.write_text(tomli_w.dumps(dict(reversed(settings.items()))))
    assert load_scenario(path) == load_scenario(FIXTURE)


def test_an_added_field_has_its_default():
    class ExtendedScenario(Scenario):
        added: int = 3

    scenario = ExtendedScenario.from_settings(tomllib.loads(FIXTURE.read_text()))
    assert scenario.model_dump() == load_scenario(FIXTURE).model_dump() | {"added": 3}


def test_a_newer_version_is_refused(tmp_path):
    path = tmp_path / "newer.toml"
    path.write_text(FIXTURE.read_text().replace("version = 1", "version = 2"))
    with pytest.raises(InputError, match="version is 2"):
        load_scenario(path)
