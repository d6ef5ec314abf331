"""`airtakt policy`: replace or roll back a daemon's policy."""

from pathlib import Path
from typing import Annotated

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
from airtakt.cli.options import DEFAULT_ADDRESS
from airtakt.core.errors import InputError

app = typer.Typer()


@app.command("policy")
def set_policy(
    name: Annotated[
        str | None, typer.Argument(metavar="[POLICY]", help="An .onnx file, or a bundled policy's name.")
    ] = None,
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Log and export its choices, but do not serve them.")
    ] = False,
    roll_back: Annotated[bool, typer.Option("--roll-back", help="Restore the previous policy.")] = False,
    address: DaemonAddress = DEFAULT_ADDRESS,
    site: SiteName = "default",
    tls_ca: TlsCa = None,
    tls_certificate: TlsCertificate = None,
    tls_key: TlsKey = None,
    token_file: TokenFile = None,
) -> None:
    """Replace a running daemon's policy, or roll it back."""
    if roll_back == bool(name):
        raise InputError("pass either a policy or --roll-back; `airtakt status` shows the current one")
    if name and name.endswith(".py"):
        raise InputError(
            "a running daemon does not accept Python policies; "
            "set the file as `policy` in its config and restart it"
        )
    with connect_client(address, site, tls_ca, tls_certificate, tls_key, token_file) as client:
        if not name:
            active_policy = client.roll_back_policy(shadow=shadow)
        elif (path := Path(name)).suffix.lower() == ".onnx":
            active_policy = client.set_policy(path.name, path.read_bytes(), shadow=shadow)
        else:
            active_policy = client.set_policy(name, shadow=shadow)
    print(
        f"site {site}: the {'shadow policy' if shadow else 'policy in service'} is {active_policy or 'none'}"
    )
