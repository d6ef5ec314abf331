"""`airtakt sensors`: compare sensor power rules on the twin."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from airtakt.cli.options import AsJson, Overrides, ScenarioName, Seed, Workers
from airtakt.core.errors import InputError
from airtakt.core.inventory import check_range
from airtakt.core.sensors.classes import Rule

if TYPE_CHECKING:
    from airtakt_twin.sim.sensors.compare import Result

app = typer.Typer()

_HEADER = ("rule", "power uW", "energy uJ", "peak age s", "violations", "limits", "warm-up uW")


@app.command("sensors")
def compare_power_rules(
    scenario_name: ScenarioName,
    rules: Annotated[
        list[Rule] | None, typer.Option("--rule", help="Repeatable.  [default: all of them]")
    ] = None,
    packet_count: Annotated[
        float, typer.Option("--packets", metavar="N", help="Total packets after the warm-up, such as 2e7.")
    ] = 5_000_000,
    hurst: Annotated[
        float | None,
        typer.Option("--hurst", help="Hurst exponent: from 0.5 (independent) to below 1 (bursty)."),
    ] = None,
    arrivals_path: Annotated[
        Path | None, typer.Option("--arrivals", metavar="FILE", help="Read arrivals from a timestamp column.")
    ] = None,
    column: Annotated[
        str | None, typer.Option("--column", help="The timestamp column, if not detected.")
    ] = None,
    time_unit: Annotated[
        str | None, typer.Option("--time-unit", help="Unit of that column: s, ms, us or ns.")
    ] = None,
    sensor_column: Annotated[
        str | None, typer.Option("--sensor-column", help="The column that names sensors; '' for one sensor.")
    ] = None,
    seed: Seed = 0,
    worker_count: Workers = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Compare the sensors' power rules on the twin, with common random numbers."""
    from airtakt.cli.output import print_json, print_message, print_table, show_progress, stdout
    from airtakt.workflows.arrivals import read_interarrival_times_s
    from airtakt_twin.scenario import load_scenario
    from airtakt_twin.sim.sensors.compare import compare_rules

    check_range("--packets", packet_count, 1, 1e11)
    if arrivals_path and hurst is not None:
        raise InputError("--arrivals and --hurst both define the arrival process; pass only one")
    if not arrivals_path and (column or time_unit or sensor_column):
        raise InputError(
            "--sensor-column, --column and --time-unit require --arrivals; add it or remove them"
        )
    scenario = load_scenario(scenario_name, overrides)
    settings = (scenario if hurst is None else scenario.apply_overrides({"sensors.hurst": hurst})).sensors
    interarrivals_s = (
        read_interarrival_times_s(arrivals_path, column, time_unit, print_message, sensor_column)
        if arrivals_path
        else None
    )
    with show_progress("Simulating") as on_progress:
        results = compare_rules(
            settings,
            rules or list(Rule),
            int(packet_count),
            seed=seed,
            trace_gaps_s=interarrivals_s,
            workers=worker_count,
            report=on_progress,
        )
    mean_interarrival_s = settings.mean_gap_s if interarrivals_s is None else float(interarrivals_s.mean())
    if as_json:
        print_json(
            {
                "scenario": scenario.name,
                "seed": seed,
                "mean_gap_s": mean_interarrival_s,
                "results": [_serialize_result(result) for result in results],
            }
        )
        return
    title = (
        f"{scenario.name}: {results[0].packets:,} packets, "
        f"mean inter-arrival time {mean_interarrival_s:.4g} s"
    )
    print_table(title, _HEADER, map(_format_row, results))
    stdout.print(
        f"Limits: at most {settings.violation_probability:g} of the samples wait over "
        f"{settings.queue_limit_s:g} s; peak age {settings.to_sensor_class().peak_age_limit_s:.3g} s."
    )


def _serialize_result(result: "Result") -> dict[str, Any]:
    return {
        "rule": result.rule,
        "packets": result.packets,
        "mean_power_w": result.mean_power_w,
        "mean_energy_j": result.mean_energy_j,
        "peak_aoi_s": result.peak_aoi_s,
        "age_cost": result.age_cost,
        "queue_delay_s": result.queue_delay_s,
        "violation_rate": result.violation_rate,
        "infeasible_rate": result.infeasible_rate,
        "out_of_reach": result.out_of_reach,
        "feasible": result.feasible,
        "limits_met": result.limits_met,
        "warm_up_packets": result.warm_up_packets,
        "warm_up_power_w": result.warm_up_power_w,
        "warm_up_energy_j": result.warm_up_energy_j,
        "warm_up_violation_rate": result.warm_up_violation_rate,
    }


def _format_row(result: "Result") -> list[str]:
    limit_status = "met" if result.limits_met else "missed"
    if result.out_of_reach:
        limit_status = f"infeasible: {', '.join(result.out_of_reach).replace('_', ' ')}"
    return [
        result.rule,
        f"{result.mean_power_w * 1e6:.5g}",
        f"{result.mean_energy_j * 1e6:.4g}",
        f"{result.peak_aoi_s:.4g}",
        f"{result.violation_rate:.1e}",
        limit_status,
        f"{result.warm_up_power_w * 1e6:.5g}",
    ]
