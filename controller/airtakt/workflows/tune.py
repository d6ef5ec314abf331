"""The search for a gNB configuration, and its files, for `airtakt tune`."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import unified_diff
from pathlib import Path
from typing import Any

from airtakt.core.errors import InputError
from airtakt.workflows.callbacks import ProgressFactory
from airtakt_twin.scenario import Scenario, load_scenario, to_toml
from airtakt_twin.scenario.files import parse_override
from airtakt_twin.scenario.ran import DIRECTION_NAMES
from airtakt_twin.sim.workers import create_executor
from airtakt_twin.tuning import summary
from airtakt_twin.tuning.changes import ChangeSet
from airtakt_twin.tuning.result import TuningResult, tune_scenario
from airtakt_twin.tuning.vendors import ocudu_files
from airtakt_twin.tuning.vendors.ocudu_files import OcuduFile

PROFILE_KEY = "ran.profile"


@dataclass(frozen=True, kw_only=True)
class TuningOptions:
    scenario_name: str
    output_path: Path
    profile: str | None
    config_paths: Sequence[Path]
    overrides: Sequence[str]
    overwrite: bool
    seed: int
    effort: int
    worker_count: int | None
    scheduler: str | None


@dataclass(frozen=True, slots=True)
class PatchedConfig:
    path: Path
    diff: str


def select_profile(profile: str | None, overrides: Mapping[str, Any], *, has_config: bool) -> dict[str, Any]:
    """Return the override that `--ran` and `--config` imply. Raises `InputError` if the options conflict."""
    choices = {str(choice).lower() for choice in (profile, overrides.get(PROFILE_KEY)) if choice}
    if has_config and choices - {"ocudu"}:
        raise InputError("--config reads OCUDU's YAML; use it with --ran ocudu, or remove it")
    if len(choices) > 1:
        raise InputError(f"--ran is {profile} but --set gives another {PROFILE_KEY}; remove one of them")
    return dict.fromkeys([PROFILE_KEY] * bool(choices or has_config), next(iter(choices), "ocudu"))


def tune_site(
    options: TuningOptions, track_progress: ProgressFactory
) -> tuple[TuningResult, list[PatchedConfig]]:
    """Tune, write the tuned scenario, and write a patched copy of each configuration file beside it.

    The `KEY=VALUE` overrides are not searched. Raises `InputError`, before the search, for invalid input.
    """
    overrides = dict(map(parse_override, options.overrides))
    overrides |= select_profile(options.profile, overrides, has_config=bool(options.config_paths))
    files = [OcuduFile(path) for path in options.config_paths]
    copy_paths = _choose_copy_paths(options)
    scenario = configured = (
        load_scenario(options.scenario_name).apply_overrides(overrides).sample_for_episode(options.seed)
    )
    if files:
        configured = ocudu_files.apply_files(files, scenario)
        scenario = configured.apply_overrides(_get_device_limits(scenario, configured) | overrides)
    with (
        track_progress("Tuning") as on_progress,
        create_executor(options.worker_count, options.scheduler) as pool,
    ):
        result = tune_scenario(
            scenario,
            pool,
            fixed_keys=overrides.keys() | ocudu_files.list_fixed_keys(files),
            seed=options.seed,
            effort=options.effort,
            report_progress=on_progress,
        )
    tuned = result.after.scenario.apply_overrides({"name": options.output_path.stem[:128]})
    header = f"# Tuned by airtakt tune.\n# {summary.format_verdict(result)}\n\n"
    options.output_path.write_text(header + to_toml(tuned), encoding="utf-8")

    patches = []
    cell_indices = ocudu_files.match_cells(files, scenario) if files else []
    for file, indices, path in zip(files, cell_indices, copy_paths, strict=True):
        text = file.patch(ChangeSet(configured, tuned), indices)
        path.touch(0o600)
        path.write_text(text, encoding="utf-8")
        shutil.copymode(file.path, path)
        lines = unified_diff(
            file.text.splitlines(), text.splitlines(), str(file.path), str(path), lineterm=""
        )
        patches.append(PatchedConfig(path, "\n".join(lines)))
    return result, patches


def _get_device_limits(scenario: Scenario, configured: Scenario) -> dict[str, Any]:
    """Return the ranks and MCS tables that only `scenario` states: calibration finds those of the devices."""
    return {
        f"ran.{name}.{key}": getattr(link, key)
        for name, link, file_link in zip(
            DIRECTION_NAMES, scenario.ran.directions, configured.ran.directions, strict=True
        )
        for key in ("max_rank", "mcs_table")
        if getattr(file_link, key) is None
    }


def _choose_copy_paths(options: TuningOptions) -> list[Path]:
    paths = [
        options.output_path.with_name(f"{path.stem}.tuned{path.suffix}") for path in options.config_paths
    ]
    for path in paths:
        if paths.count(path) > 1 or any(
            path.resolve() == config.resolve() for config in options.config_paths
        ):
            raise InputError(f"the patched copy {path} would replace another --config file; rename one")
        if path.exists() and not options.overwrite:
            raise InputError(f"{path} exists; choose another directory for --out, or add --overwrite")
    return paths
