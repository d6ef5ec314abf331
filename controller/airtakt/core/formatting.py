"""Formatting of counts and name lists for messages."""

from collections.abc import Sequence


def format_count(count: int, noun: str) -> str:
    """Return `count` with thousands separators and `noun`, pluralized unless `count` is 1."""
    return f"{count:,} {noun}" + "s" * (count != 1)


def format_names(names: Sequence[str], max_count: int = 4) -> str:
    """Join the first `max_count` of `names` with commas, and append the number omitted."""
    omitted_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
