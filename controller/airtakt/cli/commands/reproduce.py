"""`airtakt reproduce`: run the papers' experiments."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from airtakt.cli.options import AsJson, EpisodeRounds, Overrides, Seed, Workers
from airtakt.cli.reports import check_report_path, get_command_line
from airtakt.core.errors import InputError

if TYPE_CHECKING:
    from airtakt_twin.reproduction.claims import Estimate, Finding

app = typer.Typer()


class Paper(StrEnum):
    SELECTION = "selection"
    SENSORS = "sensors"


@app.command("reproduce")
def run_reproduction(
    paper: Annotated[
        Paper | None, typer.Option("--only", help="Run one paper's experiments.  [default: both]")
    ] = None,
    episode_count: Annotated[
        int, typer.Option("--episodes", min=2, help="Episodes per policy. The paper uses 300.")
    ] = 30,
    round_count: EpisodeRounds = 50,
    packet_count: Annotated[
        int, typer.Option("--packets", min=10_000, max=10**10, help="Packets per power rule setting.")
    ] = 5_000_000,
    report_path: Annotated[
        Path, typer.Option("--report", dir_okay=False, help="The HTML page with the figures.")
    ] = Path("reproduction.html"),
    seed: Seed = 0,
    worker_count: Workers = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Run both papers' experiments on the twin, and compare with the published results."""
    from airtakt.cli.json_results import serialize_policy_summary
    from airtakt.cli.output import print_json, print_message, print_table, show_progress, stdout
    from airtakt_twin.evaluation.statistics import summarize_policies
    from airtakt_twin.report import reproduction_page
    from airtakt_twin.reproduction import claims, selection
    from airtakt_twin.reproduction import sensors as sensor_power
    from airtakt_twin.sim.workers import create_executor

    check_report_path(report_path)
    if any(override.strip().startswith("sensors") or paper == Paper.SENSORS for override in overrides or ()):
        raise InputError("--set changes only the device-selection paper's halls; use `airtakt sensors --set`")
    benchmarks, sensors = [], None
    if paper != Paper.SENSORS:
        with show_progress("Device selection") as on_progress, create_executor(worker_count) as pool:
            benchmarks = selection.reproduce_selection(
                pool,
                episodes=episode_count,
                rounds=round_count,
                seed=seed,
                overrides=overrides or (),
                report=on_progress,
            )
    if paper != Paper.SELECTION:
        with show_progress("Sensor power") as on_progress:
            sensors = sensor_power.reproduce_sensors(seed, packet_count, report=on_progress)

    tables = {
        f"Device selection in {benchmark.scenario.name}: "
        f"{episode_count} episodes of {round_count} rounds": benchmark.findings
        for benchmark in benchmarks
    } | ({f"Sensor power: {packet_count:,} packets for each V": sensors.findings} if sensors else {})
    if as_json:
        selection_results = [
            {
                "scenario": benchmark.scenario.name,
                "findings": [_serialize_finding(finding) for finding in benchmark.findings],
                "results": [
                    serialize_policy_summary(summary) for summary in summarize_policies(benchmark.results)
                ],
            }
            for benchmark in benchmarks
        ]
        parameters = {"episodes": episode_count, "rounds": round_count, "packets": packet_count, "seed": seed}
        sensor_findings = [_serialize_finding(finding) for finding in sensors.findings] if sensors else []
        print_json(parameters | {"selection": selection_results, "sensors": sensor_findings})
    else:
        for title, findings in tables.items():
            print_table(title, *claims.make_findings_table(findings))
            stdout.print(f"{claims.summarize_findings(findings)}\n")
        stdout.print(f"The confidence level is 95 %. {claims.RULE}")
    reproduction_page.write_reproduction(report_path, benchmarks, sensors, seed, get_command_line())
    print_message(f"Wrote {report_path}")


def _serialize_finding(finding: "Finding") -> dict[str, Any]:
    published = finding.published
    return {
        "quantity": finding.quantity,
        "published": {
            "value": published.value,
            "style": published.style,
            "relation": published.relation,
            "lower_is_better": published.lower_is_better,
        },
        "ours": _serialize_estimate(finding.ours),
        "sac": _serialize_estimate(finding.sac) if finding.sac else None,
        "cell_search": _serialize_estimate(finding.cell_search) if finding.cell_search else None,
        "verdict": finding.verdict,
    }


def _serialize_estimate(estimate: "Estimate") -> dict[str, Any]:
    return {"value": estimate.value, "interval": estimate.interval}
