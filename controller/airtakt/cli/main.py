"""The entry point: registers the commands and maps invalid input to one message and exit code 2."""

import sys
from importlib import import_module
from io import TextIOWrapper
from pkgutil import iter_modules
from typing import Annotated

import typer
import typer.core

from airtakt.cli import commands
from airtakt.core.errors import InputError

typer.core.HAS_RICH = False  # Otherwise Typer backslash-escapes brackets even in plain help.
app = typer.Typer(
    help="Run federated learning and battery sensors on a private 5G network, beside machine control.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(requested: bool) -> None:
    if requested:
        from airtakt.daemon import VERSION

        print(f"airtakt {VERSION}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


for module in iter_modules(commands.__path__):
    app.add_typer(import_module(f"{commands.__name__}.{module.name}").app)


def main() -> None:
    """Run the command line. `InputError` and `OSError` exit with code 2."""
    if isinstance(sys.stdout, TextIOWrapper):  # A device name may have no spelling in the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="airtakt")
    except (InputError, OSError) as error:
        cause = (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        )
        print(f"airtakt: {cause}", file=sys.stderr)
        sys.exit(2)
