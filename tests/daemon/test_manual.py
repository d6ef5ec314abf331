"""The manual's examples work, and it documents every setting, RPC and metric."""

import re
from dataclasses import fields, replace
from pathlib import Path

import pytest
from tests.support.hall import DEVICES, make_batch, run_rounds
from tests.support.rpc_methods import METHODS

from airtakt.core.telemetry import CellLoad
from airtakt.daemon.config import Settings, load_config
from airtakt.policy.rules import Rules
from airtakt.wire.address import DEFAULT_ADDRESS
from airtakt.workflows.attachments import Adapters

API, OPERATIONS = (
    (Path(__file__).parents[2] / f"docs/{page}.md").read_text() for page in ("api", "operations")
)


def extract_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page, re.DOTALL)


def test_python_example_plans_a_round(shared_daemon):
    [example] = extract_code_blocks(API, "python")
    exec(example.replace(DEFAULT_ADDRESS, shared_daemon.address), {})
    assert shared_daemon.get_metric("airtakt_training_last_delay_seconds", site="default") == 1.8


@pytest.mark.parametrize("example", extract_code_blocks(OPERATIONS, "toml"), ids=["site", "security"])
def test_example_configs_load(example, tmp_path):
    path = tmp_path / "daemon.toml"
    path.write_text(example)
    config = load_config(path)
    Adapters(config, path)
    assert list(config.sites) == ["hall"]


def list_setting_names(model=Settings):
    return [
        *model.model_fields,
        *(name for each in model.__subclasses__() for name in list_setting_names(each)),
    ]


def test_every_setting_is_documented():
    code = " ".join(re.findall(r"(?s)```.*?```|`.*?`", OPERATIONS))
    assert set(list_setting_names()) - set(re.findall(r"\w+", code)) == set()
    assert set(re.findall(r"`rules\.(\w+)`", OPERATIONS)) == {field.name for field in fields(Rules)}


def test_every_rpc_and_metric_is_documented(client, shared_daemon):
    client.update_inventory(DEVICES)
    client.set_policy("balanced", shadow=True)
    run_rounds(client, range(2))
    client.report(
        replace(
            make_batch(2), cells=CellLoad(cell=[7], direction=[0], end_s=[3], interval_s=[1], used_prbs=[9])
        )
    )

    names = [
        *re.findall(r"# TYPE airtakt_(\w+)", shared_daemon.scrape()),
        *(method.name for method in METHODS),
    ]
    assert [name for name in names if f"`{name}`" not in API] == []
