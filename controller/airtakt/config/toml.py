"""TOML parsing with user-facing errors."""

import tomllib
from pathlib import Path
from typing import Any

from airtakt.core.errors import InputError


def parse_toml(content: bytes | str) -> dict[str, Any]:
    """Parse a TOML document; bytes must be UTF-8, with an optional BOM. Raises `InputError`."""
    try:
        return tomllib.loads(content.decode("utf-8-sig") if isinstance(content, bytes) else content)
    except UnicodeDecodeError:
        raise InputError("the file is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the file is not valid TOML: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raises `OSError`, or an `InputError` that names `path`."""
    try:
        return parse_toml(path.read_bytes())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
