"""Helpers for the commands that write an HTML report."""

import os
import shlex
import sys
from pathlib import Path

from airtakt.core.errors import InputError

_GENERATOR_TAG = b'<meta name="generator" content="airtakt">'


def check_report_path(path: Path) -> None:
    """Raise `InputError` before the simulation starts if the report cannot be written to `path`."""
    if not path.parent.is_dir():
        raise InputError(f"--report is {path}, but its directory does not exist; create it")
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report is {path}; use a file name that ends in .html")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"--report is {path}, which is not writable; choose another path")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if _GENERATOR_TAG not in file.read(500):
                raise InputError(f"{path} exists and is not an airtakt report; set --report to another name")


def get_command_line() -> str:
    """Return the current command line, quoted for a shell."""
    return shlex.join(["airtakt", *sys.argv[1:]])
