"""Policy training for `airtakt train`. Importing this module loads torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airtakt.core.errors import InputError
from airtakt.policy.catalog import load_policy
from airtakt.policy.onnx import OnnxPolicy
from airtakt.workflows.callbacks import ProgressFactory
from airtakt.workflows.recorded_rounds import read_trajectories
from airtakt_twin.scenario import load_scenario
from airtakt_twin.sim.convergence import parse_convergence
from airtakt_twin.sim.workers import create_executor
from airtakt_twin.train.agent_config import AGENT_CONFIGS, FINE_TUNING_ROUNDS
from airtakt_twin.train.curves import draw_curves
from airtakt_twin.train.trainer import Trainer, TrainingJob


@dataclass(frozen=True)
class TrainedPolicyFiles:
    policy_path: Path
    curves_path: Path
    scores: dict[str, Any]
    """The `scores` entry of the policy's ONNX metadata."""


def build_training_job(
    scenario_name: str,
    overrides: list[str],
    *,
    network: str,
    round_count: int | None,
    seed: int,
    initial_policy_spec: str | None,
    recording_paths: Sequence[Path],
    convergence_spec: str | None,
) -> TrainingJob:
    """Load the inputs of a training run. Raises `InputError` if one is invalid."""
    agent_config = AGENT_CONFIGS[network]
    initial_policy = load_policy(initial_policy_spec) if initial_policy_spec else None
    if initial_policy is not None and not isinstance(initial_policy, OnnxPolicy):
        raise InputError(
            f"--from is {initial_policy_spec}, which is not a trained network; use `sac` or an .onnx file"
        )
    return TrainingJob(
        scenario=load_scenario(scenario_name, overrides),
        agent_config=agent_config,
        rounds=round_count or (FINE_TUNING_ROUNDS if initial_policy else agent_config.rounds),
        seed=seed,
        start_from=initial_policy,
        recorded=[
            trajectory
            for path in recording_paths
            for trajectory in read_trajectories(path, agent_config.schema)
        ],
        convergence=parse_convergence(convergence_spec) if convergence_spec else None,
    )


def run_training_job(
    job: TrainingJob,
    output_path: Path,
    metadata: dict[str, Any],
    *,
    worker_count: int | None,
    scheduler_address: str | None,
    track_progress: ProgressFactory,
) -> TrainedPolicyFiles:
    """Run or resume `job`. Write the best policy to `output_path` and the learning curves next to it."""
    with track_progress("Training") as on_progress, create_executor(worker_count, scheduler_address) as pool:
        trainer = Trainer(job, output_path.with_suffix(".checkpoint"))
        trainer.run(pool, on_progress)
    model = trainer.export_best_policy(metadata)
    trainer.checkpoint.write_final_policy(model, output_path)
    curves_path = output_path.with_suffix(".curves.png")
    draw_curves(trainer.curves, curves_path)
    return TrainedPolicyFiles(output_path, curves_path, OnnxPolicy(model).metadata["scores"])
