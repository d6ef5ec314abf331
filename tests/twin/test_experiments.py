"""CSV export, sweeps and the Python API."""

import csv
import json
import re
from base64 import b64decode
from pathlib import Path
from statistics import median

import pytest
from tests.support.reports import ParsedPage, run_command
from tests.support.scenarios import SMALL_OPTIONS, make_small_scenario

from airtakt.core.errors import InputError, LimitError
from airtakt_twin.evaluation import sweep
from airtakt_twin.evaluation.histograms import LATENCY_EDGES_S
from airtakt_twin.evaluation.tables import format_csv
from airtakt_twin.experiments import run_evaluation, run_sweep

SHORT = ["--episodes", 2, "--rounds", 3, *SMALL_OPTIONS]
MANUAL = Path(__file__).parents[2] / "docs/experiments.md"


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def run_small_sweep(csv_path, sizes=(1e5, 4e5), **options):
    vary = {"training.model_bytes": sizes}
    return run_sweep(
        make_small_scenario(), vary, ["random"], csv_path=csv_path, episodes=2, rounds=2, **options
    )


def test_tables_and_report_agree_with_the_summary(tmp_path):
    demanding = ["--set", "urllc.robot.survival_time_s=0", "--set", "urllc.robot.availability=0.99999"]
    outputs = ["--csv", tmp_path / "out", "--report", tmp_path / "page.html", "--json"]
    (summary,) = json.loads(
        run_command("evaluate", "paper", "--policy", "random", *SHORT, *demanding, *outputs)
    )["results"]
    rounds, flows = (read_rows(tmp_path / "out" / name) for name in ("rounds.csv", "flows.csv"))
    assert (len(rounds), len(flows)) == (2 * 3, 2 * 4)
    assert median(float(row["delay_s"]) for row in rounds) == pytest.approx(summary["delay_median_s"])
    assert sum(float(row["delay_s"]) for row in rounds) / 2 == pytest.approx(summary["job_duration_s"])
    assert sum(float(row["downtime_s"]) for row in flows) / 2 == pytest.approx(summary["job_downtime_s"])
    assert [row["violated"] for row in flows].count("True") / 8 == summary["violation_share"] > 0

    page, worst = ParsedPage(tmp_path / "page.html"), min(flows, key=lambda row: float(row["availability"]))
    position = f"{float(worst['x_m']):.1f}, {float(worst['y_m']):.1f}"
    assert any({worst["device"], worst["direction"], position} <= set(row) for row in page.rows)
    for text in (worst["device"], "Latency, ms", "SINR, dB"):
        assert any(text in figure for figure in page.figures)
    downloads = [b64decode(link.partition(",")[2]) for link in page.links if link.startswith("data:text/csv")]
    assert (tmp_path / "out/flows.csv").read_bytes() in downloads


def test_the_latency_histogram_counts_every_packet():
    scenario = make_small_scenario()
    (result,) = run_evaluation(scenario, ["urllc-only"], episodes=1, rounds=1).results["urllc-only"]
    counts, robots = result.histograms.latency_counts, scenario.urllc["robot"]
    assert counts.sum(axis=1) == pytest.approx([2 * 2.04 / robots.period_s] * 2, abs=4)
    assert counts[:, :-1][:, scenario.carrier.slot_s / 2 > LATENCY_EDGES_S].sum() == 0


def test_a_foreign_table_is_not_replaced(tmp_path):
    (tmp_path / "rounds.csv").write_text("my,notes")
    with pytest.raises(InputError, match="not an airtakt table"):
        run_command("evaluate", "paper", "--csv", tmp_path)
    assert (tmp_path / "rounds.csv").read_text() == "my,notes"


def test_formulas_stay_text_and_negative_numbers_stay_numbers():
    text = format_csv([{"=key": "=1+1", "b": "-x", "c": -1.5, "d": None, "e": 'a,"b'}])
    assert text.splitlines() == ["'=key,b,c,d,e", '\'=1+1,\'-x,-1.5,,"a,""b"']


@pytest.mark.parametrize("policy", ["sac:5", "balanced:5"])
def test_a_count_after_the_policy_sets_the_selection_size(policy):
    assert (
        run_evaluation(make_small_scenario(), [policy], episodes=1, rounds=3).summaries[0].mean_selected == 5
    )
    with pytest.raises(InputError, match="50 devices cannot be selected"):
        run_evaluation(make_small_scenario(), [f"{policy}0"])


def test_a_sweep_point_equals_an_evaluation(tmp_path):
    vary = ["--vary", "training.model_bytes=1e5,4e5", "--vary", "hall.clutter=DH,SH"]
    policies = ["--policy", "random", "--policy", "balanced"]
    outputs = ["--csv", tmp_path / "sweep.csv", "--report", tmp_path / "page.html"]
    run_command("sweep", "paper", *vary, *policies, *SHORT, *outputs)
    rows = read_rows(tmp_path / "sweep.csv")
    assert len(rows) == 8
    assert (rows[-1]["hall.clutter"], rows[-1]["policy"]) == ("SH", "balanced")
    scenario = make_small_scenario("training.model_bytes=4e5", "hall.clutter=SH")
    expected = run_evaluation(scenario, ["random", "balanced"], episodes=2, rounds=3).summaries[1]
    assert float(rows[-1]["delay_median_s"]) == expected.delay_median_s
    assert float(rows[-1]["delay_change_high"]) == expected.delay_change_interval[1]
    assert "balanced, hall.clutter=SH" in ParsedPage(tmp_path / "page.html").figures[0]


def test_an_interrupted_sweep_resumes(tmp_path, monkeypatch):
    evaluate_policies, evaluated_sizes = sweep.evaluate_policies, []

    def evaluate_and_interrupt_once(scenario, *arguments, **options):
        evaluated_sizes.append(scenario.training.model_bytes)
        if len(evaluated_sizes) == 2:
            raise KeyboardInterrupt
        return evaluate_policies(scenario, *arguments, **options)

    expected = run_small_sweep(None).rows
    monkeypatch.setattr(sweep, "evaluate_policies", evaluate_and_interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_small_sweep(tmp_path / "sweep.csv")
    assert len(read_rows(tmp_path / "sweep.csv")) == 1
    with (tmp_path / "sweep.csv.checkpoint").open("a") as file:
        file.write('\n{"truncated')
    assert run_small_sweep(tmp_path / "sweep.csv").rows == expected
    assert len(run_small_sweep(tmp_path / "sweep.csv", (1e5, 2e5, 4e5)).rows) == 3
    assert evaluated_sizes == [1e5, 4e5, 4e5, 2e5]


def test_a_sweep_does_not_replace_other_results(tmp_path):
    path = tmp_path / "sweep.csv"
    run_small_sweep(path)
    original = path.read_bytes()
    with pytest.raises(InputError, match="holds other results"):
        run_small_sweep(path, seed=1)
    assert path.read_bytes() == original
    run_small_sweep(path, seed=1, overwrite=True)
    assert path.read_bytes() != original


def test_a_sweep_gives_the_same_rows_on_dask(cluster):
    address, _ = cluster
    assert run_small_sweep(None, scheduler=address).rows == run_small_sweep(None).rows


def test_invalid_sweeps_are_refused_before_simulating():
    with pytest.raises(InputError, match=r"at training\.min_updates=99"):
        run_sweep(make_small_scenario(), {"training.min_updates": [3, 99]}, ["random"], rounds=10**5)
    with pytest.raises(LimitError, match="10,000 points"):
        run_sweep("paper", {"layout": range(100), "training.timeout_s": range(1, 101)}, ["random"])
    with pytest.raises(InputError, match="twice"):
        sweep.parse_variations(["layout=1", "layout=2"])
    assert sweep.parse_variations(["a=[1, 2],[3]", "b=DH, 2"]) == {"a": [[1, 2], [3]], "b": ["DH", 2]}


def test_the_manuals_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in re.findall("```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL):
        exec(re.sub(r"(episodes|rounds)=\d+", r"\1=2", example), namespace)
    assert len(namespace["info"]["selected"]) >= 15
    assert namespace["reward"] <= -namespace["info"]["delay_s"]
    assert len(read_rows(tmp_path / "sizes.csv")) == 4
