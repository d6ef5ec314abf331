import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.image import imread
from tests.support.reports import ParsedPage, run_command

from airtakt.core.errors import InputError
from airtakt_twin.evaluation.comparison import evaluate_policies
from airtakt_twin.report.charts import draw_delays, make_availability_chart
from airtakt_twin.report.comparison import Comparison
from airtakt_twin.report.hall import draw_halls
from airtakt_twin.report.plot import format_log_tick
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.workers import create_executor

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
SHORT = ("--episodes", 2, "--rounds", 2)


def render_evaluation(tmp_path, scenario, *arguments):
    output = run_command(
        "evaluate", scenario, *SHORT, "--report", tmp_path / "page.html", "--json", *arguments
    )
    return ParsedPage(tmp_path / "page.html"), json.loads(output)["results"]


def test_the_page_shows_the_results_and_needs_no_other_file(tmp_path):
    page, (random, _) = render_evaluation(tmp_path, "testbed", "--policy", "random", "--policy", "urllc-only")
    low_s, high_s = random["delay_median_interval_s"]
    assert page.find_row("random")[1] == f"{random['delay_median_s']:.2f} {low_s:.2f} to {high_s:.2f}"
    titles = [
        "Participation",
        "Length of a round",
        "Availability of URLLC flows",
        "Latency, ms",
        "SINR, dB",
        "Share of learners, %",
    ]
    assert all(title in texts for title, texts in zip(titles, page.figures, strict=True))
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert "script" not in page.tags


def test_names_are_escaped(tmp_path):
    name, policy = "<script>{{ 7 * 7 }}</script> & 工場", tmp_path / "<b>$x^$ & y.py"
    policy.write_text("def scores(situation):\n    return [1, 2, 3, 4, 5, 6]\n")
    page, _ = render_evaluation(tmp_path, "testbed", "--policy", policy, "--set", f"name='{name}'")
    assert name in page.text
    assert page.find_row(str(policy))
    assert not page.tags & {"script", "b"}
    assert any(text.endswith(policy.name) for text in page.figures[1])


@pytest.mark.parametrize(
    ("scenario", "arguments", "figures"),
    [
        ("testbed", ["--policy", "urllc-only"], 4),
        ("testbed", ["--policy", "balanced", "--set", "urllc.robot.count=0", "--episodes", 1], 4),
        ("halls", ["--policy", "random", "--policy", "balanced", "--rounds", 1], 6),
    ],
    ids=["no rounds", "no URLLC and no intervals", "another hall each episode"],
)
def test_page_omits_sections_without_data(tmp_path, scenario, arguments, figures):
    page, _ = render_evaluation(tmp_path, scenario, *arguments)
    assert len(page.figures) == figures
    assert not {"nan", "None"} & {cell for row in page.rows for cell in row}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone/page.html", "does not exist"),
        ("hall.toml", "ends in .html"),
        ("mine.html", "another name|not an airtakt report"),
    ],
)
def test_invalid_report_path_is_rejected_without_data_loss(tmp_path, name, message):
    (tmp_path / "mine.html").write_text("<p>notes")
    with pytest.raises(InputError, match=message):
        run_command("evaluate", "testbed", "--report", tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["<p>notes"]


def test_second_run_overwrites_with_an_identical_page(tmp_path):
    pages = []
    for _ in range(2):
        render_evaluation(tmp_path, "testbed", "--policy", "urllc-only")
        pages.append((tmp_path / "page.html").read_bytes())
    assert pages[0] == pages[1]


@pytest.fixture(scope="module")
def comparison():
    """Three learners compute much faster than the others. Names are not listed in sorted order."""
    changes = {
        "learners.learner.names": ["f", "d", "e", "b", "a", "c"],
        "learners.learner.positions_m": [[x_m, 10] for x_m in (12, 13, 14, 16, 17, 18)],
        "learners.learner.compute_s": [0.01, 0.01, 0.01, 9, 9, 9],
        "urllc.robot.extra_loss_db": [0, 45],
    }
    scenario = load_scenario("testbed").apply_overrides(changes)
    with create_executor(1) as pool:
        return Comparison(scenario, 0, evaluate_policies(scenario, ["random:6"], pool, episodes=3, rounds=1))


def test_the_map_shades_the_learners_whose_updates_counted(comparison):
    figure = Figure()
    draw_halls(figure, comparison, ["random:6"], columns=1)
    learners = figure.axes[0].collections[-1]
    dark = learners.get_facecolors()[:, 0] < 0.5
    assert sorted(learners.get_offsets()[dark, 0]) == [12, 13, 14]


def test_a_box_spans_the_quartiles_and_its_whiskers_all_rounds(comparison):
    axes = Figure().subplots()
    draw_delays(axes, comparison, ["random:6"])
    min_s, middle_s, max_s = np.sort(comparison.pool_values("random:6", "delay_s"))
    assert axes.lines[0].get_xdata().tolist() == [min_s, max_s]
    quartiles_s = [(min_s + middle_s) / 2, (middle_s + max_s) / 2]
    assert axes.patches[-1].get_bbox().intervalx == pytest.approx(quartiles_s)


def test_the_availability_curve_is_the_empirical_cdf(comparison):
    figure, availability = Figure(), comparison.pool_values("random:6", "availability")
    make_availability_chart(comparison).draw(figure)
    nines, shares = figure.axes[0].lines[0].get_xydata()[1:-1].T
    assert 1 - 10**-nines == pytest.approx(np.sort(availability[availability < 1]))
    assert shares[-1] == pytest.approx((availability < 1).mean())


def test_numbers_on_a_logarithmic_axis():
    assert list(map(format_log_tick, (0.02, 300, 1e-5, 2e6))) == ["0.02", "300", "10⁻⁵", "2·10⁶"]


def test_overview_script_writes_a_small_image(tmp_path, monkeypatch):
    image = tmp_path / "overview.png"
    monkeypatch.setattr(sys, "argv", ["", "strict", str(image), "--rounds", "1"])
    runpy.run_path(str(Path(__file__).parents[3] / "scripts/draw_overview.py"), run_name="__main__")
    assert imread(image).std() > 0.05
    assert image.stat().st_size < 150_000
