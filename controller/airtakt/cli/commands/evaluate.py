"""`airtakt evaluate`: compare selection policies on the twin."""

from typing import Annotated

import typer

from airtakt.cli.options import (
    AsJson,
    CsvDirectory,
    EpisodeRounds,
    Episodes,
    Overrides,
    ReportPath,
    ScenarioName,
    Seed,
    Workers,
    make_policy_option,
)
from airtakt.cli.reports import check_report_path, get_command_line

app = typer.Typer()

DEFAULT_POLICIES = ["random", "balanced", "cell-search", "sac", "default", "urllc-only"]


@app.command("evaluate")
def evaluate_policies(
    scenario_name: ScenarioName,
    policies: Annotated[list[str] | None, make_policy_option(DEFAULT_POLICIES, "urllc-only")] = None,
    episode_count: Episodes = 10,
    round_count: EpisodeRounds = 50,
    report_path: ReportPath = None,
    csv_directory: CsvDirectory = None,
    seed: Seed = 0,
    worker_count: Workers = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Compare selection policies on the twin, with common random numbers."""
    from airtakt.cli.json_results import serialize_policy_summary
    from airtakt.cli.output import print_json, print_message, print_table, show_progress
    from airtakt_twin.evaluation.background import format_background_table
    from airtakt_twin.evaluation.statistics import format_summary_table, format_violation_table
    from airtakt_twin.evaluation.tables import prepare_csv_directory
    from airtakt_twin.experiments import run_evaluation
    from airtakt_twin.scenario import load_scenario

    if report_path:
        check_report_path(report_path)
    scenario = load_scenario(scenario_name, overrides)
    if csv_directory:
        prepare_csv_directory(csv_directory)
    with show_progress("Simulating") as on_progress:
        evaluation = run_evaluation(
            scenario,
            policies or DEFAULT_POLICIES,
            episodes=episode_count,
            rounds=round_count,
            seed=seed,
            workers=worker_count,
            histograms=report_path is not None,
            on_progress=on_progress,
        )
    summaries = evaluation.summaries
    if as_json:
        print_json(
            {
                "scenario": scenario.name,
                "episodes": episode_count,
                "rounds": round_count,
                "seed": seed,
                "results": [serialize_policy_summary(summary) for summary in summaries],
            }
        )
    else:
        title = f"{scenario.name}: {episode_count} episodes of {round_count} rounds, with 95 % intervals"
        print_table(title, *format_summary_table(summaries))
        header, rows = format_violation_table(summaries)
        if rows:
            print_table("Violations by group and direction", header, rows)
        header, rows = format_background_table({summary.policy: summary.background for summary in summaries})
        if rows:
            print_table("Background traffic per device", header, rows)
    if csv_directory:
        evaluation.write_csv(csv_directory)
    if report_path:
        evaluation.write_report(report_path, get_command_line())
    for path in filter(None, (csv_directory, report_path)):
        print_message(f"Wrote {path}")
