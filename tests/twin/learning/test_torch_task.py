import csv
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from airtakt.cli.main import app
from airtakt.core.errors import InputError
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.learning.federation import Federation, LearningJob
from airtakt_twin.scenario import load_scenario

pytest.importorskip("torch")

TASK = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

LOCAL_STEPS, TARGET = 2, 0.7

def build_model():
    model = nn.Sequential(nn.Linear(20, 30), nn.Linear(30, 400), nn.BatchNorm1d(400), nn.ReLU())
    model.append(nn.Linear(400, 3))
    model[0].requires_grad_(False)
    model.register_buffer("indices", torch.arange(512).view(16, 32))
    model.register_buffer("mask", torch.full((20, 20), -torch.inf).triu(1))
    return model

def load_datasets():
    inputs = torch.randn(900, 20)
    labels = inputs[:, :3].argmax(dim=1)
    return TensorDataset(inputs[:600], labels[:600]), TensorDataset(inputs[600:], labels[600:])
"""
REGRESSION = """
LOCAL_STEPS = 6

def compute_loss(outputs, targets):
    return (outputs[:, 0] - targets).square().mean()

def compute_metric(outputs, targets):
    return -compute_loss(outputs, targets)

def build_optimizer(parameters):
    return torch.optim.Adam(parameters, 0.002)
"""
SMALL_FLEET = ("learners.learner.count=8", "training.min_updates=4")


def run_learn(path, text, *options):
    path.write_text(text)
    arguments = [
        "learn",
        "paper",
        "--task",
        str(path),
        "--workers",
        "1",
        "--episodes",
        "1",
        "--idle-before",
        "2",
    ]
    arguments += [part for setting in SMALL_FLEET for part in ("--set", setting)]
    return CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False).stdout


def test_delta_codec_keeps_the_accuracy_in_a_fraction_of_the_bits(tmp_path):
    policies = ("--policy", "random", "--policy", "random+bits:4", "--policy", "random+delta")
    output = json.loads(run_learn(tmp_path / "task.py", TASK, *policies, "--rounds", "15", "--json"))
    exact, fixed, delta = output["results"]
    assert (output["target"], output["size_scale"], output["model_bytes"]) == (
        0.7,
        None,
        4 * output["weight_count"],
    )
    assert exact["download_bits_per_weight"] == pytest.approx(32, rel=0.05)
    assert delta["download_bits_per_weight"] + delta["upload_bits_per_weight"] < 0.7 * (
        fixed["download_bits_per_weight"] + fixed["upload_bits_per_weight"]
    )
    assert delta["final_accuracy"] == pytest.approx(exact["final_accuracy"], abs=0.02)
    assert delta["time_to_accuracy_s"] < exact["time_to_accuracy_s"]


def test_output_says_when_sizes_are_scaled(tmp_path):
    options = ("--policy", "random", "--rounds", "1")
    assert "real sizes" in " ".join(run_learn(tmp_path / "task.py", TASK, *options).split())
    scaled = run_learn(tmp_path / "task.py", TASK, *options, "--set", "training.model_bytes=1e6")
    assert "scaled to training.model_bytes" in " ".join(scaled.split())


def test_loss_metric_and_optimizer_can_be_replaced(tmp_path):
    options = ("--policy", "random+delta", "--rounds", "8", "--target", "-0.5", "--json")
    (result,) = json.loads(run_learn(tmp_path / "task.py", TASK + REGRESSION, *options))["results"]
    assert -0.5 < result["final_accuracy"] < 0
    assert result["reached_share"] == 1


@pytest.mark.parametrize("policy", ["random", "random+bits", "random+delta"])
def test_buffers_are_averaged_and_frozen_tensors_stay_exact(tmp_path, policy):
    (path := tmp_path / "task.py").write_text(TASK)
    episode = EvaluatedPolicy(policy).create_episode(load_scenario("paper", SMALL_FLEET), 0)
    federation = Federation(
        LearningJob(task_path=str(path), skew=0.5), episode.site.inventory.learners, 0, uses_delta=True
    )
    initial, episode.factory.transfer_sizes = federation.model, federation
    episode.request = episode.factory.request()
    for _ in range(3):
        episode.step(federation.aggregate_round)
    for name in ("0.weight", "0.bias", "indices", "mask"):
        np.testing.assert_array_equal(federation.model[name], initial[name], strict=True)
    assert federation.model["2.num_batches_tracked"] == 3 * 2
    assert 0 < federation.model["2.running_var"].max() < 1


@pytest.mark.parametrize(
    ("addition", "message"),
    [
        ("del build_model", r"no function build_model\(\)"),
        ("def build_model(): return 1 / 0", "line 20: ZeroDivisionError"),
        ("def build_model(): return {}", "returned a dict"),
        ("def build_model(): return nn.Linear(3, 3)", "RuntimeError: mat1 and mat2"),
        ("def load_datasets(): return [], []", "neither empty"),
        ("def load_datasets(): return [(torch.ones(20), 0.5)] * 9, [0]", "--skew requires one integer class"),
        ("def compute_loss(outputs, targets): return outputs.sum() * torch.nan", "diverged"),
        ("BATCH_SIZE = 0", "BATCH_SIZE is 0"),
        ("def", "SyntaxError"),
    ],
)
def test_invalid_task_file_is_refused_with_its_cause(tmp_path, addition, message):
    with pytest.raises(InputError, match=message):
        run_learn(tmp_path / "task.py", TASK + addition, "--policy", "random", "--rounds", "1", "--skew", "1")


def test_csv_tables_agree_with_the_json_results(tmp_path):
    options = ("--policy", "random+delta", "--rounds", "3", "--csv", str(tmp_path / "tables"), "--json")
    (result,) = json.loads(run_learn(tmp_path / "task.py", TASK, *options))["results"]
    (summary,), rounds, flows = (
        list(csv.DictReader((tmp_path / f"tables/{name}.csv").read_text().splitlines()))
        for name in ("summary", "rounds", "flows")
    )
    assert float(summary["upload_bits_per_weight"]) == result["upload_bits_per_weight"]
    assert float(rounds[-1]["accuracy"]) == result["final_accuracy"]
    assert sum(float(row["delay_s"]) for row in rounds) == pytest.approx(result["job_duration_s"])
    assert sum(float(row["downtime_s"]) for row in flows) == pytest.approx(result["job_downtime_s"])


def test_task_file_may_print_and_import_a_module_beside_it(tmp_path):
    (tmp_path / "sibling_of_task.py").write_text(TASK)
    text = "from sibling_of_task import build_model, load_datasets\nprint('loading')"
    output = run_learn(tmp_path / "task.py", text, "--policy", "random", "--rounds", "1", "--json")
    assert json.loads(output)["target"] == 0.9
