"""Scenario calibration for `airtakt calibrate`."""

from collections.abc import Sequence
from pathlib import Path

from airtakt.adapters.ingest.files import is_recording
from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.recording import read_events
from airtakt.core.errors import InputError
from airtakt.core.formatting import format_names
from airtakt.workflows.callbacks import ProgressFactory
from airtakt.workflows.tune import select_profile
from airtakt_twin import calibration
from airtakt_twin.calibration import Calibration, CalibrationData
from airtakt_twin.calibration.fit import make_default_base
from airtakt_twin.calibration.quality import MIN_ROUND_COUNT
from airtakt_twin.scenario import load_scenario, to_toml
from airtakt_twin.scenario.files import parse_override
from airtakt_twin.sim.workers import ProgressCallback
from airtakt_twin.tuning.vendors import ocudu_files
from airtakt_twin.tuning.vendors.ocudu_files import OcuduFile

_ADVICE = {
    "good": "",
    "poor": " Its delays are unreliable; provide known settings with --base or --set.",
    "unchecked": f" Validation requires {MIN_ROUND_COUNT} recorded rounds.",
}


def read_calibration_data(path: Path, report: ProgressCallback) -> tuple[CalibrationData, list[str]]:
    """Return a recording's calibration data and notes on unreadable data. Raises `InputError`."""
    if not is_recording(path):
        raise InputError(
            f"{path} is not an airtakt recording; to calibrate from a capture, "
            "feed it to a daemon whose site has `recording.path` set"
        )
    evidence, reading = CalibrationData(), ParseContext()
    for _, event in read_events(path, reading, report):
        evidence.add_event(event)
    return evidence, list(reading.notes.values())


def calibrate_recording(
    recording_path: Path,
    output_path: Path,
    base_scenario: str | None,
    overrides: Sequence[str],
    *,
    profile: str | None = None,
    config_paths: Sequence[Path] = (),
    seed: int,
    track_progress: ProgressFactory,
) -> tuple[Calibration, list[str]]:
    """Fit a scenario with the `KEY=VALUE` `overrides` fixed, and write it to `output_path` as TOML.

    `profile` names the gNB, and OCUDU's files `config_paths` state its settings. Return the result and the
    notes on unreadable data. Raises `InputError` if an input is invalid.
    """
    base = load_scenario(base_scenario) if base_scenario else make_default_base()
    fixed_settings = {"name": output_path.stem} | dict(map(parse_override, overrides))
    fixed_settings |= select_profile(profile, fixed_settings, has_config=bool(config_paths))
    if config_paths:
        base = ocudu_files.apply_files_to_base([OcuduFile(path) for path in config_paths], base)
    with track_progress("Reading") as on_progress:
        data, notes = read_calibration_data(recording_path, on_progress)
    with track_progress("Fitting") as on_progress:
        result = calibration.calibrate_scenario(data, base, fixed_settings, seed=seed, report=on_progress)
    output_path.write_text(_format_scenario_file(result), encoding="utf-8")
    return result, notes


def _format_scenario_file(result: Calibration) -> str:
    comments = ["Fitted by airtakt calibrate.", describe_fit(result), "Assumed:"]
    comments += [f"- {assumption}" for assumption in result.assumptions]
    return "".join(f"# {line}\n" for line in comments) + "\n" + to_toml(result.scenario)


def describe_fit(result: Calibration) -> str:
    """Return the fit quality, the round delay error and any availability mismatch as sentences."""
    text = f"The fit is {result.fit}"
    if rounds := result.rounds:
        text += (
            f": over {rounds.count} rounds the median is {rounds.median_s.recorded:.2f} s at the site and "
            f"{rounds.median_s.twin:.2f} s on the twin ({rounds.median_error:+.1%}), "
            f"and the typical error of a single round is {rounds.typical_error:.0%}"
        )
    text += f".{_ADVICE[result.fit]}"
    if names := [*dict.fromkeys(flow.device for flow in result.flows if flow.disagrees)]:
        text += f" Site and twin disagree on whether the availability is met for {format_names(names)}."
    return text
