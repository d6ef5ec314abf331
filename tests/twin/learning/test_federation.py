import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from airtakt.core.errors import InputError
from airtakt.core.rounds import Plan, RoundOutcome
from airtakt_twin.learning.comparison import Curve, summarize_curves
from airtakt_twin.learning.federation import Federation, LearningJob
from airtakt_twin.learning.model import FlatMlp
from airtakt_twin.learning.tasks import TASKS, MlpTask, partition_examples

NAMES = tuple("abcdefghij")


def run_round(federation, number=0, counted=NAMES, down=32, up=32, timed_out=False):
    widths = {"download_bits": (down,) * len(NAMES), "upload_bits": (up,) * len(NAMES)}
    plan = Plan(run="run", round=number, devices=NAMES, min_updates=1, timeout_s=1, policy="all", **widths)
    outcome = RoundOutcome(run="run", round=number, delay_s=1, counted=counted, timed_out=timed_out)
    federation.compute_transfer_bits(plan)
    return federation.aggregate_round(plan, outcome)


def compute_first_update(job, **round_):
    federation = Federation(job, NAMES, seed=0, uses_delta=False)
    before = federation.model["weight"]
    outcome = run_round(federation, **round_)
    return federation.model["weight"] - before, outcome


@pytest.mark.parametrize("units", [(5, 3), (5, 4, 3), (5, 4, 4, 3)])
def test_a_step_follows_the_numerical_gradient(units):
    rng, model = np.random.default_rng(0), FlatMlp(units)
    images, labels = rng.random((2, 6, 5)), rng.integers(3, size=(2, 6))
    before = rng.normal(size=(2, model.size))

    def compute_loss(parameters, learner):
        values = images[learner]
        for depth, outputs in enumerate(units[1:]):
            values = np.column_stack([np.maximum(values, 0) if depth else values, np.ones(6)])
            layer, parameters = np.split(parameters, [values.shape[1] * outputs])
            values = values @ layer.reshape(-1, outputs)
        return -log_softmax(values, axis=1)[np.arange(6), labels[learner]].mean()

    after = before.copy()
    losses = model.apply_sgd_step(after, images, labels, learning_rate=0.5)
    for learner in range(2):
        assert losses[learner] == pytest.approx(compute_loss(before[learner], learner))
        gradient = approx_fprime(before[learner], compute_loss, 1e-7, learner)
        assert before[learner] - after[learner] == pytest.approx(0.5 * gradient, abs=1e-4)


@pytest.mark.parametrize(("skew", "low", "high"), [(None, 0.1, 0.3), (0.1, 0.55, 0.9), (1e-3, 0.9, 1)])
def test_partition_uses_each_example_once_with_the_requested_skew(skew, low, high):
    labels = TASKS["digits"].load().labels
    shards = partition_examples(labels, 50, skew, np.random.default_rng(0))
    assert sorted(np.concatenate(shards)) == list(range(1797))
    assert low < np.mean([np.bincount(labels[shard]).max() / len(shard) for shard in shards]) <= high


@pytest.mark.parametrize(("algorithm", "rounds"), [("fedavg", 60), ("gradient", 150)])
def test_accuracy_matches_centralized_training(algorithm, rounds):
    federation = Federation(LearningJob(algorithm=algorithm), NAMES, seed=0, uses_delta=False)
    for number in range(rounds):
        run_round(federation, number, down=8, up=4)
    task = MlpTask(TASKS["digits"], seed=0)
    central = LogisticRegression().fit(*task.training_set).score(*task.test_set)
    assert federation.compute_accuracy() == pytest.approx(central, abs=0.02)


@pytest.mark.parametrize("algorithm", ["fedavg", "gradient"])
def test_the_model_moves_by_the_mean_of_the_counted_updates(algorithm):
    job = LearningJob(algorithm=algorithm, skew=0.1)
    alone = [compute_first_update(job, counted=(name,))[0] for name in "ce"]
    together, outcome = compute_first_update(job, counted=("c", "e"))
    assert set(outcome.loss) == {"c", "e"}
    assert outcome.samples["c"] != outcome.samples["e"]
    weights = list(outcome.samples.values()) if algorithm == "fedavg" else None
    assert together == pytest.approx(np.average(alone, axis=0, weights=weights), abs=1e-6)


@pytest.mark.parametrize("direction", ["down", "up"])
def test_quantization_noise_scales_with_step_in_each_direction(direction):
    exact = compute_first_update(LearningJob())[0]
    errors = [
        np.linalg.norm(compute_first_update(LearningJob(), **{direction: bits})[0] - exact) for bits in (8, 4)
    ]
    assert errors[1] / errors[0] == pytest.approx(255 / 15, rel=0.4)


def test_timeout_leaves_model_unchanged():
    change, outcome = compute_first_update(LearningJob(), counted=("a",), timed_out=True)
    assert not change.any()
    assert not outcome.loss


def test_mnist_learns():
    federation = Federation(LearningJob(data="mnist"), NAMES, seed=0, uses_delta=False)
    for number in range(20):
        run_round(federation, number)
    assert federation.compute_accuracy() > 0.7


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("airtakt_twin.learning.tasks.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '\.\[learn\]'"):
        LearningJob()


def make_curves(round_s, *finals):
    return [Curve(round_s * np.arange(3), np.array([0.1, 0.5, final])) for final in finals]


def test_a_missed_target_has_no_time():
    slow, poor = summarize_curves(
        {"slow": make_curves(3, 0.9, 0.9, 0.8), "poor": make_curves(1, 0.9, 0.6, 0.6)}, 0.9
    )
    assert (slow.time_to_accuracy_s, slow.time_to_accuracy_interval_s, slow.rounds_to_accuracy) == (
        6,
        None,
        2,
    )
    assert (poor.time_to_accuracy_s, poor.reached_share) == (None, pytest.approx(1 / 3))
    assert poor.final_accuracy == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("reference", "candidate", "speedup", "bound"),
    [
        ((0.9, 0.9, 0.6), (0.9, 0.9, 0.6), 3, ""),
        ((0.6, 0.6, 0.6), (0.9, 0.9, 0.9), 3, "at least"),
        ((0.9, 0.9, 0.9), (0.9, 0.6, 0.6), 3, "at most"),
        ((0.9, 0.9, 0.6), (0.9, 0.6, 0.9), None, ""),
        ((0.9, 0.6, 0.6), (0.9, 0.6, 0.6), None, ""),
    ],
)
def test_a_missed_target_makes_the_speedup_a_bound(reference, candidate, speedup, bound):
    _, fast = summarize_curves({"slow": make_curves(3, *reference), "quick": make_curves(1, *candidate)}, 0.9)
    assert (fast.speedup, fast.speedup_bound) == (pytest.approx(speedup), bound)
