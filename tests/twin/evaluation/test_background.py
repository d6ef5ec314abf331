"""`airtakt evaluate` reports handovers and the background traffic's throughput."""

import json

import pytest
from typer.testing import CliRunner

from airtakt.cli.main import app

COMMAND = "evaluate warehouse --policy urllc-only --episodes 1 --rounds 10 --workers 1"


def test_the_warehouse_reports_handovers_and_camera_throughput():
    result = CliRunner().invoke(app, [*COMMAND.split(), "--json"], catch_exceptions=False)
    (summary,) = json.loads(result.stdout)["results"]
    (cameras,) = summary["background"]
    # 20 vehicles travel 30 to 45 m each, and the cells are 25 to 40 m apart.
    assert 10 < summary["handover_count"] < 100
    assert (cameras["group"], cameras["direction"]) == ("camera", "uplink")
    assert [cameras["offered_bps"], cameras["throughput_bps"]] == pytest.approx([8e6, 8e6], rel=0.02)
    assert f"{cameras['throughput_bps'] / 1e6:.3f}" in CliRunner().invoke(app, COMMAND.split()).stdout
