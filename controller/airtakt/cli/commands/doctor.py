"""`airtakt doctor`: try the sources and the core of a config."""

from pathlib import Path
from typing import Annotated

import typer

from airtakt.cli.options import AsJson
from airtakt.cli.source_options import parse_duration_s
from airtakt.core.errors import InputError

app = typer.Typer()

DEFAULT_TIMEOUT_S = 8.0


@app.command("doctor")
def diagnose_sources(
    config_path: Annotated[Path, typer.Argument(metavar="CONFIG", help="The daemon's TOML file.")],
    timeout_s: Annotated[
        float | None,
        typer.Option(
            "--timeout",
            parser=parse_duration_s,
            metavar="DURATION",
            help=f"How long to wait for reports.  [default: {DEFAULT_TIMEOUT_S:g}s]",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Try each source and core of a config, and say what is missing. Exits 1 if a check fails."""
    import asyncio

    from airtakt.cli.output import print_json, print_message, print_table
    from airtakt.daemon.check import check_config
    from airtakt.daemon.config import load_config
    from airtakt.daemon.logs import configure_logs
    from airtakt.workflows.attachments import Adapters
    from airtakt.workflows.doctor import diagnose_config

    config = load_config(config_path)
    configure_logs("error")
    adapters = Adapters(config, config_path)
    check_config(config)
    if not config.sites:
        raise InputError(f"{config_path} has no site to check; write one with `airtakt init`")
    timeout_s = timeout_s or DEFAULT_TIMEOUT_S
    print_message(f"Reading the sources for up to {timeout_s:g} s ...")
    findings = asyncio.run(diagnose_config(config, adapters, timeout_s))
    has_failed = any(finding.status == "failed" for finding in findings)
    if as_json:
        keys = ("site", "subject", "status", "detail", "remedy")
        checks = [{key: getattr(finding, key) for key in keys} for finding in findings]
        print_json({"ok": not has_failed, "checks": checks})
    for site in () if as_json else config.sites:
        print_table(
            f"Site {site}",
            ("check", "result", "detail", "remedy"),
            ((row.subject, row.status, row.detail, row.remedy) for row in findings if row.site == site),
        )
    raise typer.Exit(int(has_failed))
