import csv
import json

import pytest
from tests.support.scenarios import RELEASED_PRESET
from typer.testing import CliRunner

from airtakt.cli.main import app
from airtakt.core.errors import InputError
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.learning.comparison import train_episode
from airtakt_twin.learning.federation import LearningJob
from airtakt_twin.scenario import load_scenario


def run_learn(*options):
    arguments = [
        "learn",
        "paper",
        "--workers",
        "1",
        "--episodes",
        "2",
        "--rounds",
        "25",
        "--idle-before",
        "2",
    ]
    arguments += options
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_quantization_reaches_same_accuracy_faster(tmp_path):
    report_path = tmp_path / "learn.html"
    output = run_learn(
        "--policy", "random", "--policy", "random+bits", "--json", "--report", str(report_path)
    )
    full_precision, quantized = json.loads(output)["results"]
    assert (full_precision["policy"], quantized["policy"]) == ("random", "random+bits")
    assert 3 < full_precision["time_to_accuracy_s"] / quantized["time_to_accuracy_s"] < 8
    assert quantized["final_accuracy"] == pytest.approx(full_precision["final_accuracy"], abs=0.01)
    assert "random+bits" in report_path.read_text()


def test_unreached_target_has_null_time_to_accuracy():
    output = run_learn(
        "--policy", "oort", "--algorithm", "gradient", "--skew", "0.1", "--rounds", "3", "--json"
    )
    (result,) = json.loads(output)["results"]
    assert result["time_to_accuracy_s"] is None
    assert 0.1 < result["final_accuracy"] < 0.9


def test_guard_uses_error_budget_accumulated_while_idle(tmp_path):
    def run_after_idle(seconds):
        options = ["--policy", "random+bits", "--policy", "random+bits+guard", "--episodes", "1", "--json"]
        options += [word for setting in RELEASED_PRESET for word in ("--set", setting)]
        output = run_learn(*options, "--idle-before", seconds, "--csv", str(tmp_path))
        with (tmp_path / "rounds.csv").open(newline="") as file:
            pause_s = sum(float(row["pause_s"]) for row in csv.DictReader(file))
        return *json.loads(output)["results"], pause_s

    cold_unguarded, cold_guarded, cold_pause_s = run_after_idle("2")
    _, warm_guarded, warm_pause_s = run_after_idle("100")
    assert cold_unguarded["worst_availability"] < 0.99 < cold_guarded["worst_availability"]
    assert cold_guarded["time_to_accuracy_s"] > cold_unguarded["time_to_accuracy_s"]
    assert cold_pause_s > warm_pause_s == 0
    assert warm_guarded["time_to_accuracy_s"] < 100
    assert warm_guarded["worst_availability"] > 0.99


def test_training_uses_simulated_time_and_is_deterministic():
    scenario, policy = load_scenario("testbed"), EvaluatedPolicy("balanced")
    first, second = (
        train_episode((policy, 7), scenario, LearningJob(rounds=5, idle_before_s=2)) for _ in range(2)
    )
    assert first.accuracy.tolist() == second.accuracy.tolist()
    episode = policy.create_episode(scenario, 7)
    assert first.time_s[-1] == pytest.approx(sum(episode.step().outcome.delay_s for _ in range(5)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--skew", "0"], "skew is 0.0"),
        (["--skew", "nan"], "skew is nan"),
        (["--target", "90"], "--target is 90.0"),
        (["--idle-before", "0"], "--idle-before is 0.0"),
        (["--data", "cifar"], "use digits or mnist"),
        (["--algorithm", "adam"], "use fedavg or gradient"),
        (["--policy", "urllc-only"], "trains nothing"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        run_learn(*options)
