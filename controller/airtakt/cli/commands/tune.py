"""`airtakt tune`: find the gNB configuration at which learning does not harm URLLC."""

from pathlib import Path
from typing import Annotated

import typer

from airtakt.cli.options import (
    AsJson,
    GnbConfigPaths,
    Overrides,
    Overwrite,
    RanProfileName,
    ReportPath,
    ScenarioName,
    SchedulerAddress,
    Seed,
    Workers,
    check_output_path,
)
from airtakt.cli.reports import check_report_path, get_command_line

app = typer.Typer()


@app.command("tune")
def tune_gnb(
    scenario_name: ScenarioName,
    output_path: Annotated[
        Path, typer.Option("--out", dir_okay=False, help="The tuned scenario to write, as TOML.")
    ],
    profile: RanProfileName = None,
    config_paths: GnbConfigPaths = None,
    report_path: ReportPath = None,
    effort: Annotated[
        int, typer.Option("--effort", min=1, max=100, help="Multiplies the number of episodes.")
    ] = 1,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    worker_count: Workers = None,
    scheduler: SchedulerAddress = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Find the gNB settings with the least training time at which every URLLC flow meets its requirement.

    A setting given with --set is not searched. Each --config file gets a patched copy beside --out;
    nothing is written to a RAN.
    """
    check_output_path(output_path, ".toml", overwrite=overwrite)
    if report_path:
        check_report_path(report_path)

    from airtakt.cli.output import print_json, print_message, show_progress
    from airtakt.cli.tuning_view import print_tuning, serialize_tuning
    from airtakt.workflows.tune import TuningOptions, tune_site

    options = TuningOptions(
        scenario_name=scenario_name,
        output_path=output_path,
        profile=profile,
        config_paths=config_paths or (),
        overrides=overrides or (),
        overwrite=overwrite,
        seed=seed,
        effort=effort,
        worker_count=worker_count,
        scheduler=scheduler,
    )
    result, patches = tune_site(options, show_progress)
    if as_json:
        print_json(serialize_tuning(result, patches))
    else:
        print_tuning(result, patches)
    if report_path:
        from airtakt_twin.report.tuning_page import write_tuning

        write_tuning(report_path, result, get_command_line())
    for path in filter(None, [output_path, *(patch.path for patch in patches), report_path]):
        print_message(f"Wrote {path}")
