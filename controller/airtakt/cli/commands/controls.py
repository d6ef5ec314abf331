"""`airtakt hold`, `airtakt resume` and `airtakt maintenance`: operator controls of a running daemon."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from airtakt.cli.connection import (
    DaemonAddress,
    SiteName,
    TlsCa,
    TlsCertificate,
    TlsKey,
    TokenFile,
    connect_client,
)
from airtakt.cli.controls_view import format_hold, format_window
from airtakt.cli.options import DEFAULT_ADDRESS, AsJson
from airtakt.cli.source_options import parse_duration_s
from airtakt.core.errors import InputError

if TYPE_CHECKING:
    from airtakt.v1.admin_pb2 import OperatorControls

app = typer.Typer()

Duration = Annotated[
    float | None,
    typer.Option("--for", parser=parse_duration_s, metavar="DURATION", help="Such as 90s, 30min or 8h."),
]
Reason = Annotated[str, typer.Option("--reason", metavar="TEXT", help="Shown by `airtakt status`.")]


@app.command("hold")
def hold_training(
    duration_s: Duration = None,
    reason: Reason = "",
    address: DaemonAddress = DEFAULT_ADDRESS,
    site: SiteName = "default",
    tls_ca: TlsCa = None,
    tls_certificate: TlsCertificate = None,
    tls_key: TlsKey = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """Start no learning round on a site, for a duration or until `airtakt resume`."""
    with connect_client(address, site, tls_ca, tls_certificate, tls_key, token_file) as client:
        _print_controls(site, client.hold_training(duration_s, reason), as_json=as_json)


@app.command("resume")
def resume_training(
    address: DaemonAddress = DEFAULT_ADDRESS,
    site: SiteName = "default",
    tls_ca: TlsCa = None,
    tls_certificate: TlsCertificate = None,
    tls_key: TlsKey = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """End a site's hold."""
    with connect_client(address, site, tls_ca, tls_certificate, tls_key, token_file) as client:
        _print_controls(site, client.resume_training(), as_json=as_json)


@app.command("maintenance")
def manage_maintenance(
    devices: Annotated[
        list[str] | None,
        typer.Option("--device", metavar="NAME", help="Repeatable.  [default: the whole site]"),
    ] = None,
    duration_s: Duration = None,
    start: Annotated[
        datetime | None,
        typer.Option(
            "--start",
            parser=datetime.fromisoformat,
            metavar="TIME",
            help="ISO 8601, such as 2030-01-31T06:00, in local time unless it has an offset.  [default: now]",
        ),
    ] = None,
    reason: Reason = "",
    end_active: Annotated[bool, typer.Option("--end", help="End the active windows now.")] = False,
    cancel_all: Annotated[bool, typer.Option("--cancel", help="Also remove the scheduled windows.")] = False,
    address: DaemonAddress = DEFAULT_ADDRESS,
    site: SiteName = "default",
    tls_ca: TlsCa = None,
    tls_certificate: TlsCertificate = None,
    tls_key: TlsKey = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """List, schedule or end maintenance windows, during which silence is not downtime."""
    is_ending = end_active or cancel_all
    if is_ending and (duration_s is not None or start or reason):
        raise InputError("--end and --cancel remove windows; omit --for, --start and --reason")
    if not is_ending and duration_s is None and (devices or start or reason):
        raise InputError("a maintenance window needs a duration; set one, such as --for 2h")
    with connect_client(address, site, tls_ca, tls_certificate, tls_key, token_file) as client:
        if is_ending:
            controls = client.end_maintenance(devices or (), include_scheduled=cancel_all)
        elif duration_s is None:
            controls = client.status().sites[0].controls
        else:
            start_s = start.timestamp() if start else None
            controls = client.schedule_maintenance(duration_s, devices or (), start_s=start_s, reason=reason)
    _print_controls(site, controls, as_json=as_json)


def _print_controls(site: str, message: "OperatorControls", *, as_json: bool) -> None:
    from airtakt.cli.output import print_json
    from airtakt.cli.status_view import convert_message

    controls = convert_message(message)
    if as_json:
        print_json(controls)
        return
    print(f"site {site}: {format_hold(controls['hold']) if controls['hold'] else 'training is not held'}")
    print("\n".join(map(format_window, controls["maintenance"])) or "no maintenance window")
