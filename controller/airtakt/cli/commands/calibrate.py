"""`airtakt calibrate`: fit a scenario to a recording."""

from pathlib import Path
from typing import Annotated

import typer

from airtakt.cli.options import (
    AsJson,
    GnbConfigPaths,
    Overrides,
    Overwrite,
    RanProfileName,
    Seed,
    check_output_path,
)
from airtakt.core.errors import InputError

app = typer.Typer()


@app.command("calibrate")
def calibrate_scenario(
    recording_path: Annotated[
        Path, typer.Argument(metavar="RECORDING", help="The file at a daemon's `recording.path`.")
    ],
    output_path: Annotated[
        Path, typer.Option("--out", dir_okay=False, help="The scenario to write, as TOML.")
    ],
    base_scenario: Annotated[
        str | None,
        typer.Option(
            "--base",
            metavar="SCENARIO",
            help="A TOML file or a preset, for unrecorded settings.  [default: the twin's defaults]",
        ),
    ] = None,
    profile: RanProfileName = None,
    config_paths: GnbConfigPaths = None,
    overwrite: Overwrite = False,
    seed: Seed = 0,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Fit a scenario to a site's recording, and report the fit quality and the assumptions.

    A setting given with --set is fixed, and the other settings are fitted.
    """
    check_output_path(output_path, ".toml", overwrite=overwrite)
    if not recording_path.is_file():
        raise InputError(f"{recording_path} is not a file; pass the recording that a daemon wrote")

    from airtakt.cli.calibration_view import print_calibration, serialize_calibration
    from airtakt.cli.output import print_json, print_message, show_progress
    from airtakt.workflows.calibrate import calibrate_recording

    result, notes = calibrate_recording(
        recording_path,
        output_path,
        base_scenario,
        overrides or (),
        profile=profile,
        config_paths=config_paths or (),
        seed=seed,
        track_progress=show_progress,
    )
    if as_json:
        print_json(serialize_calibration(result, notes))
    else:
        print_calibration(result, notes)
    print_message(f"Wrote {output_path}")
