"""Joins rows whose quoted cells contain line breaks, so that every row is one line."""

import re
from collections.abc import Iterable, Iterator

from airtakt.adapters.parsers.context import MALFORMED, ParseContext

MAX_CELL_LINES = 100

_OPENS_CELL = re.compile(rb'(?:^|[\t;|, ])"(?:[^"]|"")*+$')
_CLOSES_CELL = re.compile(rb'(?:[^"]|"")*+"(?:[\t;|, ]|$)')


def join_quoted_lines(blocks: Iterable[bytes], context: ParseContext) -> Iterator[bytes]:
    """Yield each block of complete lines with quoted line breaks replaced by spaces.

    A line with a quote that is never closed would consume the following rows, so it is skipped and counted.
    """
    held_lines: list[bytes] = []
    for block in blocks:
        if not held_lines and b'"' not in block:
            yield block
            continue
        lines = held_lines + block.splitlines()
        joined_lines, held_lines = _join_lines(lines, context, is_final=False)
        yield b"\n".join([*joined_lines, b""])
    if held_lines:
        yield b"\n".join([*_join_lines(held_lines, context, is_final=True)[0], b""])


def _join_lines(
    lines: list[bytes], context: ParseContext, *, is_final: bool
) -> tuple[list[bytes], list[bytes]]:
    """Return the complete rows, and the last lines if a later block may close their quote."""
    unbalanced_indices = [index for index, line in enumerate(lines) if line.count(b'"') % 2]
    rows: list[bytes] = []
    start = 0
    for index, next_index in zip(unbalanced_indices, [*unbalanced_indices[1:], None], strict=False):
        if index < start:
            continue
        rows += lines[start:index]
        is_open = _OPENS_CELL.search(lines[index])
        if is_open and next_index is None and not is_final and len(lines) - index < MAX_CELL_LINES:
            return rows, lines[index:]
        if (
            is_open
            and next_index
            and next_index - index < MAX_CELL_LINES
            and _CLOSES_CELL.match(lines[next_index])
        ):
            rows.append(b" ".join(lines[index : next_index + 1]))
            start = next_index + 1
        else:
            context.skip(MALFORMED)
            start = index + 1
    return rows + lines[start:], []
