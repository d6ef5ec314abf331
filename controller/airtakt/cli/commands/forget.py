"""`airtakt forget`: delete a site or end a source."""

from typing import Annotated

import typer

from airtakt.cli.connection import DaemonAddress, TlsCa, TlsCertificate, TlsKey, TokenFile, connect_client
from airtakt.cli.options import DEFAULT_ADDRESS

app = typer.Typer()


@app.command("forget")
def remove_site_or_source(
    site: Annotated[
        str, typer.Argument(metavar="SITE", help="The site. One that is in the config cannot be deleted.")
    ],
    source: Annotated[
        str | None,
        typer.Option(
            "--source", metavar="NAME", help="Delete nothing, but stop reporting this source as stale."
        ),
    ] = None,
    address: DaemonAddress = DEFAULT_ADDRESS,
    tls_ca: TlsCa = None,
    tls_certificate: TlsCertificate = None,
    tls_key: TlsKey = None,
    token_file: TokenFile = None,
) -> None:
    """Delete a site and its stored state from a running daemon, or mark one source as ended."""
    with connect_client(address, site, tls_ca, tls_certificate, tls_key, token_file) as client:
        if source is None:
            client.remove_site()
            print(f"deleted site {site} and its stored state")
        else:
            client.end_source(source)
            print(f"source {source} of site {site} is marked as ended")
