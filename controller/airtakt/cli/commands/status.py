"""`airtakt status`: show a daemon's state."""

from typing import Annotated

import typer

from airtakt.cli.connection import DaemonAddress, TlsCa, TlsCertificate, TlsKey, TokenFile, connect_client
from airtakt.cli.options import DEFAULT_ADDRESS, AsJson

app = typer.Typer()


@app.command("status")
def show_status(
    address: DaemonAddress = DEFAULT_ADDRESS,
    site: Annotated[
        str,
        typer.Option(
            "--site", metavar="NAME", envvar="AIRTAKT_SITE", help="Only this site.", show_default=False
        ),
    ] = "",
    tls_ca: TlsCa = None,
    tls_certificate: TlsCertificate = None,
    tls_key: TlsKey = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """Show a daemon's sites, sources, devices and policies, and which inputs are measured or missing."""
    from airtakt.cli.output import print_json
    from airtakt.cli.status_view import convert_message, print_status

    with connect_client(address, site, tls_ca, tls_certificate, tls_key, token_file) as client:
        response = client.status()
    if as_json:
        print_json(convert_message(response))
    else:
        print_status(response)
