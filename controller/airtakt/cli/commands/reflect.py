"""`airtakt reflect`: answer STAMP test packets."""

import json
import signal
from threading import Event
from typing import Annotated

import typer

from airtakt.cli.options import AsJson

app = typer.Typer()

DEFAULT_LISTEN_ADDRESS = "127.0.0.1:862"


@app.command("reflect")
def run_reflector(
    addresses: Annotated[
        list[str] | None,
        typer.Option(
            "--listen", metavar="HOST:PORT", help=f"Repeatable.  [default: {DEFAULT_LISTEN_ADDRESS}]"
        ),
    ] = None,
    max_rate_hz: Annotated[
        int, typer.Option("--max-rate", min=1, max=100_000, help="Replies per second to one host.")
    ] = 2_000,
    as_json: AsJson = False,
) -> None:
    """Answer the packets of `airtakt feed stamp://HOST:PORT` until interrupted."""
    from airtakt.adapters.probe.reflector import Reflector
    from airtakt.wire.address import Address

    stop_event = Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    with Reflector(list(map(Address.parse, addresses or [DEFAULT_LISTEN_ADDRESS])), max_rate_hz) as reflector:
        bound = list(map(str, reflector.addresses))
        print(json.dumps({"listen": bound}) if as_json else f"reflecting on {', '.join(bound)}", flush=True)
        reflector.serve_until(stop_event)
    summary = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in reflector.counts.items())
    print(json.dumps(reflector.counts) if as_json else f"packets: {summary}")
