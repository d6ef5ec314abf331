import json
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tests.support.reports import ParsedPage, run_command

from airtakt.core.errors import InputError
from airtakt_twin.reproduction import sensors
from airtakt_twin.reproduction.claims import ClaimStatus, Estimate, Published
from airtakt_twin.reproduction.measures import Measures

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.mark.parametrize(
    ("published", "ours", "status"),
    [
        (Published(0.1, ""), Estimate(0.109, (0.108, 0.11)), ClaimStatus.REPRODUCED),
        (Published(0.1, ""), Estimate(0.13, (0.09, 0.2)), ClaimStatus.UNDECIDED),
        (Published(0.1, ""), Estimate(0.05, (0.04, 0.06)), ClaimStatus.MISSED),
        (Published(-0.36, "", lower_is_better=True), Estimate(-0.5), ClaimStatus.EXCEEDED),
        (Published(-0.36, "", lower_is_better=True), Estimate(-0.2), ClaimStatus.MISSED),
        (Published(0, "", "above"), Estimate(0.2, (0.1, 0.3)), ClaimStatus.REPRODUCED),
        (Published(0, "", "above"), Estimate(0.2, (-0.1, 0.3)), ClaimStatus.UNDECIDED),
        (Published(0, "", "below"), Estimate(0, (0, 0)), ClaimStatus.MISSED),
    ],
)
def test_claim_status(published, ours, status):
    assert published.classify_estimate(ours) == status


def make_episode(delay_s, availability):
    return SimpleNamespace(
        delay_s=delay_s,
        availability=availability,
        required=[0.99, 0.99],
        selected=[2, 2, 3],
        selected_share=[1, 1, 1 / 3, 0],
    )


def test_measures_match_closed_form_values():
    results = {
        "agent": [make_episode([1, 2, 3], [1, 0.99]), make_episode([2, 4, 6], [1, 0.98])],
        "random": [make_episode([2, 4, 6], [0.9, 1]), make_episode([4, 8, 24], [0.9, 0.9])],
    }
    measures = Measures(results, min_updates=2)
    # Each episode is twice as fast, so a comparison that keeps them paired has no spread.
    assert measures.compute_median_change("agent", "random") == Estimate(-0.5, (-0.5, -0.5))
    assert measures.compute_max_delay_change("agent", "random") == Estimate(-0.75)
    assert measures.compute_violation_share("agent") == Estimate(0.25, (0, 0.5))
    assert measures.compute_violation_difference("agent", "random") == Estimate(-0.5, (-0.5, -0.5))
    assert measures.compute_over_selection_share("agent").value == pytest.approx(1 / 3)
    assert (
        measures.count_frequent_learners("agent").value,
        measures.compute_occasional_share("agent").value,
    ) == (2, 0.25)


def list_figure_numbers(page):
    return [line.split(".")[0] for line in page.text.splitlines() if line.startswith("Figure ")]


def test_the_selection_paper(tmp_path):
    path, short = tmp_path / "page.html", ("--episodes", 2, "--rounds", 1)
    result = json.loads(run_command("reproduce", "--only", "selection", *short, "--report", path, "--json"))
    page, (fixed, random) = ParsedPage(path), result["selection"]
    assert list_figure_numbers(page) == [f"Figure {number}" for number in ("3a", "3b", "4", "5a", "5b")]
    assert (fixed["scenario"], random["scenario"], result["sensors"]) == ("paper", "paper-random", [])
    medians_s = {each["policy"]: each["delay_median_s"] for each in fixed["results"]}
    change = medians_s["paper-sac"] / medians_s["random:15"] - 1
    assert fixed["findings"][0]["ours"]["value"] == pytest.approx(change)
    rule_change = medians_s["cell-search"] / medians_s["random:15"] - 1
    assert fixed["findings"][0]["cell_search"]["value"] == pytest.approx(rule_change)
    _, published, ours, *_ = page.find_row("Median round, the agent against random:15")
    assert (published, ours.split()[0]) == ("-36%", f"{change:+.0%}")


def test_the_sensor_paper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sensors, "reproduce_sensors", partial(sensors.reproduce_sensors, trials=5))
    output = run_command("reproduce", "--only", "sensors", "--packets", 100_000)
    page = ParsedPage(tmp_path / "reproduction.html")
    assert list_figure_numbers(page) == [f"Figure {number}" for number in range(2, 6)]
    assert float(page.find_row("log V with the least power")[2].split()[0]) == pytest.approx(-1.2, abs=0.11)
    assert (
        page.find_row("Violations at log V = 0")[3]
        == page.find_row("Stay at the controller, s")[3]
        == "reproduced"
    )
    assert page.find_row("S.d. of xi, 5 exceedances: selected")[1] == "0.295"
    assert np.isfinite(np.array([cell.split(",") for cell in page.find_row("20")[1:4]], float)).all()
    assert "Of 25 published results" in output


@pytest.mark.parametrize(
    ("setting", "message"), [("sensors.count=3", "airtakt sensors"), ("colour=1", "colour")]
)
def test_invalid_setting_is_rejected_before_simulation(tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        run_command("reproduce", "--set", setting, "--report", tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


def test_the_manual_names_only_options_that_exist():
    manual = (Path(__file__).parents[3] / "docs/results.md").read_text("utf-8")
    options = re.findall(r"`(--\w+)", manual)
    assert options
    assert [option for option in options if option not in run_command("reproduce", "--help")] == []
