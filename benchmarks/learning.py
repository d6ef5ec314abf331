"""Speed and memory of federated training on the twin, and of the Flower adapter's packing."""

import tracemalloc
from functools import partial
from time import process_time

import numpy as np
from commands import run_airtakt
from flwr.app import ArrayRecord, RecordDict

from airtakt.adapters.flower.payload import compute_size_bytes, pack_content, unpack_content
from airtakt.cli.output import print_table
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.learning.comparison import train_episode
from airtakt_twin.learning.federation import LearningJob
from airtakt_twin.scenario import load_scenario

ROUND_COUNTS = (30, 300)
LAYER_SHAPE = (500, 500)


def measure_training(dataset, policy, rounds):
    run_training = partial(train_episode, (EvaluatedPolicy(policy), 0), load_scenario("paper"))
    run_training(LearningJob(data=dataset, rounds=1, idle_before_s=2))  # Loads the kernels and the data.
    start_s = process_time()
    curve = run_training(LearningJob(data=dataset, rounds=rounds))
    library_s = process_time() - start_s

    options = f"--data {dataset} --policy {policy} --rounds {rounds} --episodes 1 --workers 1".split()
    usage = run_airtakt("learn", "paper", *options)
    times_s = (curve.time_s[-1], library_s, usage.cpu_s)
    return [dataset, policy, str(rounds), *(f"{value:.1f}" for value in times_s), f"{usage.peak_mb:.0f}"]


def measure_payload_exchange(layer_count):
    """Measure one node's round: an 8-bit model download and a 4-bit update upload."""
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((layer_count, *LAYER_SHAPE), np.float32)
    model, trained = (RecordDict({"arrays": ArrayRecord(list(value))}) for value in (weights, 0.99 * weights))
    tracemalloc.start()
    start_s = process_time()
    download = pack_content(model, 8, rng)
    upload = pack_content(trained, 4, rng, unpack_content(download))
    unpack_content(upload, model)
    elapsed_s, peak_bytes = process_time() - start_s, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    sizes = (
        2 * compute_size_bytes(model),
        compute_size_bytes(download) + compute_size_bytes(upload),
        peak_bytes,
    )
    return [f"{weights.size:,}", f"{elapsed_s:.2f}", *(f"{size / 1e6:.0f}" for size in sizes)]


if __name__ == "__main__":
    cases = (("digits", "random"), ("digits", "default"), ("mnist", "default"))
    print_table(
        "One episode of `paper`, including the 300 s idle period",
        [
            "data",
            "policy",
            "rounds",
            "simulated training, s",
            "library, CPU s",
            "command, CPU s",
            "command's peak MB",
        ],
        [measure_training(dataset, policy, rounds) for dataset, policy in cases for rounds in ROUND_COUNTS],
    )
    print_table(
        "Flower: packing and unpacking for one node's round, both sides together",
        ["parameters", "CPU s", "MB sent by plain Flower", "MB sent", "peak MB"],
        [measure_payload_exchange(layer_count) for layer_count in (10, 100)],
    )
