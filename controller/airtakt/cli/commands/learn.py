"""`airtakt learn`: compare policies by time to accuracy."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from airtakt.cli.options import (
    AsJson,
    CsvDirectory,
    Episodes,
    Overrides,
    ReportPath,
    ScenarioName,
    Seed,
    Workers,
    make_policy_option,
)

if TYPE_CHECKING:
    from airtakt_twin.learning.comparison import LearningSummary

app = typer.Typer()

DEFAULT_POLICIES = ["random", "oort", "sac", "default"]


@app.command("learn")
def compare_learning(
    scenario_name: ScenarioName,
    policies: Annotated[list[str] | None, make_policy_option(DEFAULT_POLICIES)] = None,
    skew: Annotated[
        float | None,
        typer.Option(
            "--skew", metavar="ALPHA", help="Split by Dirichlet(ALPHA); 0.1 is severe.  [default: evenly]"
        ),
    ] = None,
    dataset: Annotated[str, typer.Option("--data", metavar="NAME", help="digits or mnist.")] = "digits",
    task_path: Annotated[
        Path | None,
        typer.Option(
            "--task",
            metavar="FILE.py",
            help="Your PyTorch task, instead of --data: build_model() and load_datasets().",
        ),
    ] = None,
    algorithm: Annotated[
        str,
        typer.Option("--algorithm", metavar="NAME", help="fedavg, or gradient for n-sync gradient descent."),
    ] = "fedavg",
    target_accuracy: Annotated[
        float | None,
        typer.Option("--target", help="The accuracy to reach.  [default: the task's own]"),
    ] = None,
    episode_count: Episodes = 10,
    round_count: Annotated[int, typer.Option("--rounds", help="Rounds per episode.")] = 100,
    idle_before_s: Annotated[
        float,
        typer.Option(
            "--idle-before",
            metavar="SECONDS",
            help="Idle time observed before training. 2 is a cold start, with no error budget for the guard.",
        ),
    ] = 300,
    report_path: ReportPath = None,
    csv_directory: CsvDirectory = None,
    seed: Seed = 0,
    worker_count: Workers = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Train a real model under each policy, with the twin deciding whose updates arrive, and when."""
    from airtakt.cli.output import print_json, print_message, print_table, show_progress
    from airtakt.cli.reports import check_report_path, get_command_line
    from airtakt.core.inventory import check_range
    from airtakt.workflows.learn import prepare_learning, write_learning_tables
    from airtakt_twin.evaluation.tables import prepare_csv_directory
    from airtakt_twin.learning.federation import LearningJob

    job = LearningJob(
        data=dataset,
        task_path=str(task_path.absolute()) if task_path else None,
        algorithm=algorithm,
        skew=skew,
        rounds=round_count,
        idle_before_s=idle_before_s,
    )
    # A task file's metric need not be a share.
    check_range("--target", target_accuracy or 0, *((-1e15, 1e15) if task_path else (0, 1)))
    if report_path:
        check_report_path(report_path)
    if csv_directory:
        prepare_csv_directory(csv_directory)

    # Imported after the job is validated, which reports missing optional dependencies.
    from airtakt_twin.learning.comparison import (
        compare_learning_curves,
        format_summary_table,
        summarize_curves,
    )
    from airtakt_twin.scenario import load_scenario
    from airtakt_twin.sim.workers import create_executor

    scenario, default_target, weight_count, size_scale = prepare_learning(
        load_scenario(scenario_name, overrides), job
    )
    target_accuracy = default_target if target_accuracy is None else target_accuracy
    with show_progress("Training") as on_progress, create_executor(worker_count) as pool:
        curves = compare_learning_curves(
            scenario,
            policies or DEFAULT_POLICIES,
            job,
            pool,
            episodes=episode_count,
            seed=seed,
            report=on_progress,
        )
    summaries = summarize_curves(curves, target_accuracy)
    split = "split evenly" if skew is None else f"at skew {skew:g}"
    sizes = f"scaled to training.model_bytes, by {size_scale:.3g}" if size_scale else "at their real sizes"
    title = (
        f"{scenario.name}: {algorithm} on {task_path or dataset} {split}, to {target_accuracy:g}; "
        f"{episode_count} episodes of {round_count} rounds after {idle_before_s:g} s idle, "
        f"with 95 % intervals; messages of {weight_count:,} weights {sizes}"
    )
    if as_json:
        print_json(
            {
                "scenario": scenario.name,
                "target": target_accuracy,
                "episodes": episode_count,
                "seed": seed,
                "data": None if task_path else job.data,
                "task": task_path and str(task_path),
                "weight_count": weight_count,
                "model_bytes": scenario.training.model_bytes,
                "size_scale": size_scale,
                "algorithm": job.algorithm,
                "skew": job.skew,
                "rounds": job.rounds,
                "idle_before_s": job.idle_before_s,
                "results": [_serialize_summary(summary) for summary in summaries],
            }
        )
    else:
        print_table(title, *format_summary_table(summaries))
    if csv_directory:
        write_learning_tables(csv_directory, curves, [_serialize_summary(summary) for summary in summaries])
        print_message(f"Wrote {csv_directory}")
    if report_path:
        from airtakt_twin.report.learning_page import make_results_section
        from airtakt_twin.report.page import make_provenance_section, write_page

        sections = [
            make_results_section(curves, target_accuracy),
            make_provenance_section(get_command_line(), scenario),
        ]
        write_page(report_path, "Time to a good model", title, sections)
        print_message(f"Wrote {report_path}")


def _serialize_summary(summary: "LearningSummary") -> dict[str, Any]:
    return {
        "policy": summary.policy,
        "time_to_accuracy_s": summary.time_to_accuracy_s,
        "time_to_accuracy_interval_s": summary.time_to_accuracy_interval_s,
        "rounds_to_accuracy": summary.rounds_to_accuracy,
        "speedup": summary.speedup,
        "speedup_interval": summary.speedup_interval,
        "speedup_bound": summary.speedup_bound,
        "reached_share": summary.reached_share,
        "final_accuracy": summary.final_accuracy,
        "final_accuracy_interval": summary.final_accuracy_interval,
        "worst_availability": summary.worst_availability,
        "download_bits_per_weight": summary.download_bits_per_weight,
        "upload_bits_per_weight": summary.upload_bits_per_weight,
        "job_duration_s": summary.job_duration_s,
        "job_downtime_s": summary.job_downtime_s,
    }
