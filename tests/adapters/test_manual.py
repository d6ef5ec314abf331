"""Runs the commands, configs and code in the manual's pages on real networks."""

import gzip
import re
import shlex
from pathlib import Path

import pytest
from tests.adapters.parsers.test_ping_irtt import LOSS_STATES, PING_OUTPUTS, make_irtt_json
from tests.adapters.parsers.test_scope import SCOPE_CSV
from tests.support.captures import (
    make_cells_frame,
    make_oai_block,
    make_oai_ue_lines,
    make_trace,
    make_ue_metrics,
)
from tests.support.hall import ARM, make_batch

from airtakt.adapters.ingest import sources
from airtakt.adapters.recording import Recorder
from airtakt.adapters.settings import SourceSettings
from airtakt.core.events import InventoryChange
from airtakt.core.inventory import Device, Role
from airtakt.daemon.config import load_config
from airtakt.wire.address import DEFAULT_ADDRESS
from airtakt.workflows.attachments import Adapters

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {path.stem: path.read_text() for path in DOCS.glob("sources/*.md")}
FILES = {
    "trace.csv": make_trace(),
    "export.csv": make_trace().replace("sent,delay_ms", "Start,Laufzeit"),
    "outages.csv": "device,start,end\npress,2025-06-14 10:00:00,2025-06-14 10:00:30\n",
    "metrics.jsonl": make_cells_frame(0, make_ue_metrics()),
    "gnb.log": make_oai_block(0, make_oai_ue_lines(1)),
    "nrMAC_stats.log": make_oai_ue_lines(1),
    "ping.txt": PING_OUTPUTS["iputils -D -O"],
    "1010123456002_metrics.csv": SCOPE_CSV,
}


def extract_code_blocks(language, *pages):
    return [
        block for page in pages for block in re.findall(f"```{language}\n(.*?)```", PAGES[page], re.DOTALL)
    ]


@pytest.fixture
def example_files(tmp_path, write, monkeypatch):
    """Create the files that the pages reference, and mock live transports to yield one of them and end."""

    def open_mock_transport(settings, _):
        name = "metrics.jsonl" if settings.scheme else settings.location
        return iter([FILES.get(name, FILES["ping.txt"]).encode()])

    for name, text in FILES.items():
        write(text, name)
    write(gzip.compress(make_irtt_json(LOSS_STATES).encode()), "robot-1.json.gz")
    with Recorder(tmp_path / "hall.arrows") as recorder:
        recorder.record_event(InventoryChange((ARM,)))
        recorder.record_event(make_batch(0))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "open_transport", open_mock_transport)


@pytest.mark.parametrize("page", sorted(PAGES))
def test_documented_commands_succeed(page, example_files, site, airtakt, monkeypatch):
    monkeypatch.setenv("AIRTAKT_TO", site.address)
    monkeypatch.setenv("AIRTAKT_SITE", site.name)
    site.client.update_inventory([ARM])
    blocks = [block for block in extract_code_blocks("sh", page) if not block.startswith("# Needs ")]
    for line in "".join(blocks).splitlines():
        arguments = shlex.split(line.partition("airtakt ")[2])
        result = airtakt(*arguments)
        assert result.get("records") or result.get("sites") or result["device_count"], line


def test_documented_python_examples_run(example_files, site, write, airtakt, capsys):
    site.client.update_inventory([Device(name="robot-1", role=Role.URLLC, requirement=ARM.requirement)])
    for code in extract_code_blocks("python", "reference", "packets"):
        exec(code.replace(f'"{DEFAULT_ADDRESS}"', f"{site.address!r}, {site.name!r}"), {})
    assert capsys.readouterr().out.startswith("100 ")
    assert site.get_metric("source_rows_total", source="plc") == 100
    [flow] = airtakt("inspect", write(*extract_code_blocks("csv", "packets")))["devices"][0]["flows"]
    assert (flow["packets"], flow["lost"]) == (3, 1)


def test_documented_configs_load_and_every_setting_is_documented(write):
    for text in extract_code_blocks("toml", "reference"):
        path = write(text, "daemon.toml")
        Adapters(load_config(path), path)
    assert [key for key in SourceSettings.model_fields if f"`{key}`" not in PAGES["reference"]] == []
