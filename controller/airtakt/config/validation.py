"""User-facing messages for pydantic validation errors."""

from collections.abc import Callable, Sequence
from difflib import get_close_matches

from pydantic import ValidationError
from pydantic_core import ErrorDetails

MAX_REPORTED_ERRORS = 5

KeyPath = Sequence[str | int]


def format_key_path(key_path: KeyPath) -> str:
    """Format a path of keys and list indices as in `sites.hall.devices[0].role`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in key_path).removeprefix(".")


def format_validation_error(
    error: ValidationError,
    *,
    format_key: Callable[[KeyPath], str] = format_key_path,
    get_known_keys: Callable[[KeyPath], Sequence[str]] | None = None,
    max_errors: int = MAX_REPORTED_ERRORS,
) -> str:
    """Return one line for each of the first `max_errors` errors, with its key, value and remedy.

    The value of an unknown key is never included, nor is any table or list, as they may hold a secret.
    `format_key` converts a key path to the user's spelling, such as a command-line option.
    `get_known_keys` returns the valid keys of the table at a key path, for spelling suggestions.
    """
    return "\n  ".join(
        _format_error(details, format_key(details["loc"]), get_known_keys)
        for details in error.errors()[:max_errors]
    )


def _format_error(
    details: ErrorDetails, key: str, get_known_keys: Callable[[KeyPath], Sequence[str]] | None
) -> str:
    match details["type"]:
        case "extra_forbidden" | "unexpected_keyword_argument":
            if get_known_keys is None:
                return f"{key} is not a known key; check its spelling and its table"
            known_keys = get_known_keys(details["loc"][:-1])
            suggestions = get_close_matches(str(details["loc"][-1]), known_keys) or known_keys
            return f"{key} is not a known key; try {', '.join(suggestions)}"
        case "missing":
            return f"{key} is missing; add it"
        case "value_error":
            return f"{key}: {details['ctx']['error']}".removeprefix(": ")
        case "tuple_type":
            return f"{key} must be a list; write [[...]] above each table, or [a, b] for values"
    value = "" if isinstance(details["input"], dict | list) else f" is {details['input']!r:.60}"
    return f"{key}{value}; {details['msg'].replace('Input should', 'it must', 1)}"
