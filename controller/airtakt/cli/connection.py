"""Connection options of the commands that call a daemon."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from airtakt.wire.client import Client

DaemonAddress = Annotated[
    str, typer.Option("--to", metavar="HOST:PORT", envvar="AIRTAKT_TO", help="The daemon's gRPC address.")
]
SiteName = Annotated[
    str, typer.Option("--site", metavar="NAME", envvar="AIRTAKT_SITE", help="The site name.")
]
TlsCa = Annotated[
    Path | None,
    typer.Option("--tls-ca", envvar="AIRTAKT_TLS_CA", help="Use TLS and trust this PEM certificate."),
]
TlsCertificate = Annotated[
    Path | None,
    typer.Option(
        "--tls-certificate", envvar="AIRTAKT_TLS_CERTIFICATE", help="A PEM certificate for mutual TLS."
    ),
]
TlsKey = Annotated[
    Path | None, typer.Option("--tls-key", envvar="AIRTAKT_TLS_KEY", help="The PEM key of --tls-certificate.")
]
TokenFile = Annotated[
    Path | None,
    typer.Option(
        "--token-file",
        envvar="AIRTAKT_TOKEN_FILE",
        help="A file with a bearer token.  [default: $AIRTAKT_TOKEN]",
    ),
]

os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC's own log would duplicate each error message.


def connect_client(
    address: str,
    site: str,
    tls_ca: Path | None,
    tls_certificate: Path | None,
    tls_key: Path | None,
    token_file: Path | None,
    retry_for_s: float = 0.0,
) -> "Client":
    """Return a client with the credentials from the options. Raises `OSError` for an unreadable file."""
    from airtakt.wire.client import Client
    from airtakt.wire.connection import Credentials, read_token

    ca, certificate, key = (
        path.read_bytes() if path else None for path in (tls_ca, tls_certificate, tls_key)
    )
    token = read_token(token_file) if token_file else os.environ.get("AIRTAKT_TOKEN", "").strip()
    credentials = Credentials(ca=ca, certificate=certificate, key=key, token=token)
    return Client(address, site, credentials=credentials, retry_for_s=retry_for_s)
