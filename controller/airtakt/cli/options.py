"""Options that several commands share."""

from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

import typer

from airtakt.core.errors import InputError
from airtakt.wire.address import DEFAULT_ADDRESS as DEFAULT_ADDRESS

ScenarioName = Annotated[
    str,
    typer.Argument(
        metavar="SCENARIO", help="A TOML file, or a preset: paper, paper-random, strict, halls, testbed."
    ),
]
Seed = Annotated[
    int, typer.Option("--seed", min=0, max=2**31 - 1, help="The same seed gives the same result.")
]
Workers = Annotated[
    int | None, typer.Option("--workers", min=1, max=256, help="Worker processes.  [default: one per core]")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a scenario setting. Repeatable."),
]
Episodes = Annotated[int, typer.Option("--episodes", min=1, help="Episodes per policy.")]
EpisodeRounds = Annotated[int, typer.Option("--rounds", min=1, max=100_000, help="Rounds per episode.")]
ReportPath = Annotated[
    Path | None, typer.Option("--report", dir_okay=False, help="Write an HTML page with plots.")
]
RanProfileName = Annotated[
    str | None,
    typer.Option(
        "--ran",
        metavar="PROFILE",
        help="The gNB: ocudu, oai, amarisoft or generic.  [default: the scenario's]",
    ),
]
GnbConfigPaths = Annotated[
    list[Path] | None,
    typer.Option("--config", dir_okay=False, help="Your OCUDU YAML file. Repeat it for each gNB."),
]
CsvDirectory = Annotated[
    Path | None,
    typer.Option("--csv", metavar="DIRECTORY", help="Write summary.csv, rounds.csv and flows.csv there."),
]
SchedulerAddress = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="Run episodes on this Dask scheduler's workers."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file at --out.")]


def make_policy_option(defaults: list[str], *extra_names: str) -> Any:
    """Return the `--policy` option. Its help lists `extra_names` after the common policies."""
    names = [
        "default",
        "sac[:M]",
        "paper-sac",
        "balanced[:M]",
        "cell-search",
        "random:M",
        "slicing:M",
        "oort",
        "search",
        *extra_names,
    ]
    return typer.Option(
        "--policy",
        metavar="POLICY",
        help=f"{', '.join(names)}, or an .onnx or .py file; optionally with +guard, +floor, +delta, "
        f"+unchecked, +bits, +bits:WIDTH or +pause:SECONDS. `default` is sac+guard+floor+delta. Repeatable.  "
        f"[default: {', '.join(defaults)}]",
    )


def reject_options(context: typer.Context, flags: Container[str], subject: str) -> None:
    """Raise `InputError` if one of `flags` was passed, instead of silently ignoring it for `subject`."""
    for option in context.command.params:
        parameter_source = context.get_parameter_source(option.name or "")
        if option.opts[0] in flags and parameter_source and parameter_source.name == "COMMANDLINE":
            raise InputError(f"{option.opts[0]} does not apply to {subject}; remove it")


def check_output_path(path: Path, suffix: str, *, overwrite: bool) -> None:
    """Raise `InputError` unless `path` has `suffix`, is in an existing directory and may be replaced."""
    if path.suffix != suffix or not path.parent.is_dir():
        raise InputError(f"--out is {path}; name a {suffix} file in an existing directory")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; choose another --out, or add --overwrite")
