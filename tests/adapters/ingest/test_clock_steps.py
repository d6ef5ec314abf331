"""A file's availability does not depend on its clock steps, its row order or its block and batch sizes."""

import numpy as np
import pytest
from tests.support.captures import START_S

from airtakt.adapters.ingest import files
from airtakt.adapters.ingest.sources import TelemetrySource
from airtakt.adapters.settings import SourceSettings
from airtakt.core.inventory import Device, Requirement, Role
from airtakt.core.state.site import Site

NAMES = ("arm", "press")
LOST_INDICES = {"arm": range(1500, 1600), "press": range(900, 1200)}
EXPECTED_DOWNTIME_S = [1 - 0.026, 3 - 0.026]
"""The losses, less the bound and the survival time, plus the delay."""


def make_rows(get_error_s, modulus=2**32):
    return [
        f"{name},{(index - 700) % modulus},{START_S + index / 100 + get_error_s(name, index):.2f},4"
        for index in range(2000)
        for name in NAMES
        if index not in LOST_INDICES[name]
    ]


@pytest.fixture
def check_rows(write, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 2**14)

    def check_counters(rows, is_numbered=True):
        site, requirement = Site(), Requirement(delay_bound_s=0.02, survival_time_s=0.01, period_s=0.01)
        site.update_inventory(Device(name=name, role=Role.URLLC, requirement=requirement) for name in NAMES)
        path = write("\n".join(["device,seq,sent,delay_ms", *rows]))
        source = TelemetrySource(
            SourceSettings(location=str(path), columns={} if is_numbered else {"sequence": ""})
        )
        for batch in source.iter_batches(700):
            site.ingest(batch)
        flows = site.availability.flows[::3]
        assert flows["downtime_s"] == pytest.approx(EXPECTED_DOWNTIME_S, abs=1e-3)
        assert flows["observed_s"] == pytest.approx([20.01] * 2, abs=1e-3)
        assert flows["missed"].tolist() == [100 * is_numbered, 300 * is_numbered]
        return source.parse_context.notes

    return check_counters


@pytest.mark.parametrize("is_grouped", [False, True])
@pytest.mark.parametrize("start", [400, 1000])
@pytest.mark.parametrize("step_s", [-86_400, -3600, -5, -0.5])
def test_step_back_of_the_source_is_removed(check_rows, step_s, start, is_grouped):
    rows = make_rows(lambda name, index: step_s * (index >= start))
    assert "clock steps" in check_rows(sorted(rows, key=lambda row: row[0]) if is_grouped else rows)


@pytest.mark.parametrize("modulus", [2**8, 2**16])
@pytest.mark.parametrize("indices", [range(400, 401), range(400, 430), range(400, 800), range(700, 2000)])
@pytest.mark.parametrize("step_s", [-3600, -2, 5, 3600])
def test_step_or_outlier_of_one_device_is_removed(check_rows, step_s, indices, modulus):
    check_rows(make_rows(lambda name, index: step_s * (name == "arm" and index in indices), modulus))


@pytest.mark.parametrize("is_numbered", [True, False])
@pytest.mark.parametrize("offset_s", [-3600, -5, 5, 3600])
def test_offset_of_one_device_is_removed(check_rows, offset_s, is_numbered):
    check_rows(make_rows(lambda name, index: offset_s * (name == "press")), is_numbered)


def test_end_of_daylight_saving_time_is_removed_without_numbers(check_rows):
    check_rows(make_rows(lambda name, index: -3600 * (index >= 400)), is_numbered=False)


@pytest.mark.parametrize("modulus", [2**8, 2**32])
@pytest.mark.parametrize("order", ["reversed", "shuffled", "rotated", "repeated"])
def test_row_order_is_not_a_clock_step(check_rows, order, modulus):
    rows = make_rows(lambda name, index: 0, modulus)
    rows = {
        "reversed": rows[::-1],
        "shuffled": np.random.default_rng(0).permutation(rows).tolist(),
        "rotated": rows[2500:] + rows[:2500],
        "repeated": rows[:1500] + rows[1000:],
    }[order]
    assert "clock steps" not in check_rows(rows)
