"""`airtakt sweep`: compare selection policies over a grid of scenario settings."""

from pathlib import Path
from typing import Annotated

import typer

from airtakt.cli.options import (
    AsJson,
    EpisodeRounds,
    Episodes,
    Overrides,
    ReportPath,
    ScenarioName,
    SchedulerAddress,
    Seed,
    Workers,
    make_policy_option,
)
from airtakt.cli.reports import check_report_path, get_command_line
from airtakt.core.errors import InputError

app = typer.Typer()

DEFAULT_POLICIES = ["random", "balanced", "cell-search", "sac"]


@app.command("sweep")
def sweep_settings(
    scenario_name: ScenarioName,
    variations: Annotated[
        list[str],
        typer.Option("--vary", metavar="KEY=V1,V2", help="A scenario key and its values. Repeatable."),
    ],
    policies: Annotated[list[str] | None, make_policy_option(DEFAULT_POLICIES, "urllc-only")] = None,
    csv_path: Annotated[
        Path | None,
        typer.Option("--csv", metavar="FILE", dir_okay=False, help="Write one row per point and policy."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace other results at --csv.")] = False,
    episode_count: Episodes = 10,
    round_count: EpisodeRounds = 50,
    report_path: ReportPath = None,
    scheduler_address: SchedulerAddress = None,
    seed: Seed = 0,
    worker_count: Workers = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Compare selection policies at every combination of the varied settings.

    With --csv, repeating the command resumes it.
    """
    from airtakt.cli.output import print_json, print_message, print_table, show_progress
    from airtakt_twin.evaluation.sweep import parse_variations
    from airtakt_twin.experiments import run_sweep
    from airtakt_twin.report.sweep_page import format_sweep_table
    from airtakt_twin.scenario import load_scenario

    if report_path:
        check_report_path(report_path)
    if csv_path and (csv_path.suffix.lower() != ".csv" or not csv_path.parent.is_dir()):
        raise InputError(f"--csv is {csv_path}; name a .csv file in an existing directory")
    scenario, vary = load_scenario(scenario_name, overrides), parse_variations(variations)
    with show_progress("Simulating") as on_progress:
        result = run_sweep(
            scenario,
            vary,
            policies or DEFAULT_POLICIES,
            csv_path=csv_path,
            overwrite=overwrite,
            episodes=episode_count,
            rounds=round_count,
            seed=seed,
            workers=worker_count,
            scheduler=scheduler_address,
            on_progress=on_progress,
        )
    if as_json:
        print_json(
            {
                "scenario": scenario.name,
                "episodes": episode_count,
                "rounds": round_count,
                "seed": seed,
                "results": result.rows,
            }
        )
    else:
        title = f"{scenario.name}: {episode_count} episodes of {round_count} rounds, with 95 % intervals"
        print_table(title, *format_sweep_table(result.keys, result.rows))
    if report_path:
        result.write_report(report_path, get_command_line())
    for path in filter(None, (csv_path, report_path)):
        print_message(f"Wrote {path}")
