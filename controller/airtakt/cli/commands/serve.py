"""`airtakt serve`: run the daemon."""

import json
import os
from pathlib import Path
from threading import Timer
from typing import TYPE_CHECKING, Annotated

import typer

from airtakt.cli.options import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from airtakt.wire.address import Address

app = typer.Typer()

EXIT_GRACE_S = 0.5


@app.command("serve")
def start_daemon(
    config_path: Annotated[
        Path | None, typer.Argument(metavar="[CONFIG]", help="A TOML file.  [default: built-in settings]")
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            "--listen", metavar="HOST:PORT", help=f"The gRPC address.  [default: {DEFAULT_ADDRESS}]"
        ),
    ] = None,
    metrics_listen: Annotated[
        str | None,
        typer.Option(
            "--metrics-listen", metavar="HOST:PORT", help="The /metrics address.  [default: 127.0.0.1:9551]"
        ),
    ] = None,
    state_dir: Annotated[
        Path | None,
        typer.Option("--state-dir", help="The state directory.  [default: ~/.local/state/airtakt]"),
    ] = None,
    check_only: Annotated[bool, typer.Option("--check", help="Check the config and exit.")] = False,
    as_json: Annotated[
        bool,
        typer.Option("--json", help="Print the bound addresses when ready, or the check's result, as JSON."),
    ] = False,
) -> None:
    """Run the daemon."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # BLAS threads only busy-wait on small arrays.
    import uvloop

    from airtakt.daemon.check import check_config
    from airtakt.daemon.config import load_config
    from airtakt.daemon.logs import configure_logs
    from airtakt.daemon.server import run_daemon
    from airtakt.workflows.attachments import Adapters

    options = {
        ("grpc", "listen"): listen,
        ("metrics", "listen"): metrics_listen,
        ("state_dir",): str(state_dir.absolute()) if state_dir else None,
    }
    settings = load_config(config_path, {keys: value for keys, value in options.items() if value is not None})
    configure_logs(settings.log_level)
    adapters = Adapters(settings, config_path)
    check_config(settings)
    if check_only:
        check_result = {"config": config_path and str(config_path), "sound": True}
        print(json.dumps(check_result) if as_json else f"{config_path or 'the default config'} is valid")
        return

    def on_ready(grpc_address: "Address", metrics_address: "Address") -> None:
        if as_json:
            print(
                json.dumps({"listen": str(grpc_address), "metrics_listen": str(metrics_address)}), flush=True
            )

    uvloop.run(run_daemon(settings, adapters.open_attachments, on_ready))
    # The state is saved. Force the exit, since Python would join a source thread that is blocked on a read.
    exit_timer = Timer(EXIT_GRACE_S, os._exit, [0])
    exit_timer.daemon = True
    exit_timer.start()
