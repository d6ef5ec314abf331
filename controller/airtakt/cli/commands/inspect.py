"""`airtakt inspect`: summarize a capture or a recording."""

from pathlib import Path
from typing import Annotated

import typer

from airtakt.cli import source_options as source
from airtakt.cli.options import AsJson, reject_options

app = typer.Typer()


@app.command("inspect")
def inspect_file(
    context: typer.Context,
    path: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A packet trace, RAN capture or recording, optionally gzipped."),
    ],
    earlier_path: Annotated[
        Path | None,
        typer.Option(
            "--against",
            metavar="RECORDING",
            help="Tell whether downtime and round time changed since this one.",
        ),
    ] = None,
    delay_bound_s: source.DelayBound = None,
    survival_time_s: source.SurvivalTime = None,
    period_s: source.Period = None,
    role: source.DeviceRole = None,
    format_name: source.FormatName = None,
    device: source.DeviceName = "",
    direction: source.DirectionName = None,
    columns: source.Columns = None,
    lost_values: source.LostValues = None,
    observed_from: source.ObservedFrom = None,
    observed_until: source.ObservedUntil = None,
    time_unit: source.TimeUnit = None,
    delay_unit: source.DelayUnit = None,
    cell: source.Cell = None,
    as_json: AsJson = False,
) -> None:
    """Summarize a capture: its devices, their links, delays and availability."""
    from airtakt.adapters.ingest.files import is_recording
    from airtakt.cli.inspection_view import print_findings
    from airtakt.cli.output import print_json, show_progress
    from airtakt.workflows.inspection.captures import inspect_capture

    if is_recording(path):
        reject_options(context, source.CAPTURE_OPTIONS, "a recording")
    if earlier_path:
        from airtakt.cli.comparison_view import print_comparison, serialize_comparison
        from airtakt.workflows.inspection.comparison import compare_recordings

        comparison = compare_recordings(earlier_path, path, show_progress)
        if as_json:
            print_json(serialize_comparison(comparison))
        else:
            print_comparison(comparison)
        return
    device_template = source.build_device_template(role, delay_bound_s, survival_time_s, period_s)
    settings = source.build_source_settings(
        columns,
        location="/dev/stdin" if str(path) == "-" else str(path),
        format=format_name,
        device=device,
        direction=direction,
        lost_values=lost_values,
        observed_from=observed_from,
        observed_until=observed_until,
        time_unit=time_unit,
        delay_unit=delay_unit,
        period_s=period_s,
        cell=cell,
    )
    (print_json if as_json else print_findings)(inspect_capture(settings, device_template, show_progress))
