"""`airtakt train`: train a selection policy."""

from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from airtakt.cli.options import (
    AsJson,
    Overrides,
    Overwrite,
    ScenarioName,
    SchedulerAddress,
    Seed,
    Workers,
    check_output_path,
)
from airtakt.cli.reports import get_command_line
from airtakt.core.errors import InputError

app = typer.Typer()


class NetworkArchitecture(StrEnum):
    SET = "set"
    PAPER = "paper"


@app.command("train")
def train_policy(
    scenario_name: ScenarioName,
    output_path: Annotated[Path, typer.Option("--out", dir_okay=False, help="The .onnx file to write.")],
    network: Annotated[
        NetworkArchitecture,
        typer.Option(
            "--network", help="`set` serves any hall; `paper` is the paper's flat network for one hall."
        ),
    ] = NetworkArchitecture.SET,
    round_count: Annotated[
        int | None,
        typer.Option(
            "--rounds",
            min=1,
            max=200_000,
            help="Training rounds.  [default: 80,000; 8,000 for `paper`; 10,000 with --from]",
        ),
    ] = None,
    initial_policy_spec: Annotated[
        str | None, typer.Option("--from", metavar="POLICY", help="Fine-tune `sac` or an .onnx file.")
    ] = None,
    recording_paths: Annotated[
        list[Path] | None,
        typer.Option("--recording", help="Also learn from the rounds in this recording. Repeatable."),
    ] = None,
    convergence_spec: Annotated[
        str | None,
        typer.Option(
            "--converge",
            metavar="KIND:KEY=VALUE,...",
            help="End episodes when the learning task has converged.",
        ),
    ] = None,
    scheduler_address: SchedulerAddress = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    worker_count: Workers = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Train a selection policy with SAC on the twin.

    Repeat the command to resume it. The learning curves are written next to the policy.
    """
    check_output_path(output_path, ".onnx", overwrite=overwrite)
    for module, extra in [
        ("torch", "train"),
        ("onnx", "train"),
        *[("distributed", "cluster")] * bool(scheduler_address),
    ]:
        if not find_spec(module):
            raise InputError(
                f"training needs {module}; install airtakt's `{extra}` extra: pip install '.[{extra}]'"
            )

    from airtakt.cli.output import print_json, show_progress, stdout
    from airtakt.workflows.train import build_training_job, run_training_job

    job = build_training_job(
        scenario_name,
        overrides or [],
        network=network,
        round_count=round_count,
        seed=seed,
        initial_policy_spec=initial_policy_spec,
        recording_paths=recording_paths or (),
        convergence_spec=convergence_spec,
    )
    result = run_training_job(
        job,
        output_path,
        {"scenario": scenario_name, "command": get_command_line()},
        worker_count=worker_count,
        scheduler_address=scheduler_address,
        track_progress=show_progress,
    )
    scores = result.scores
    if as_json:
        print_json({"policy": str(result.policy_path), "curves": str(result.curves_path), **scores})
    else:
        stdout.print(
            f"Wrote {result.policy_path}, the best policy on the validation seeds (after "
            f"{scores['after_rounds']:,} of {scores['trained_rounds']:,} rounds), and {result.curves_path}."
        )
