"""Extracts JSON objects from a stream in which they may be concatenated, span blocks or be truncated."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import orjson

from airtakt.adapters.ingest.files import MAX_RECORD_BYTES
from airtakt.adapters.parsers.context import MALFORMED, UNRECOGNIZED, ParseContext
from airtakt.core.arrays import Floats

_NOT_A_NUMBER = re.compile(r"(?<=[:\[,])\s*-?(?:nan|inf|None)\b")
_TRAILING_COMMA = re.compile(r",(?=\s*[}\]])")
_FRAME_AFTER_TRUNCATION = re.compile(r'(?s).+(?=\{\s*"timestamp")')
_TEXT_LINE = re.compile(rb'(?m)^[^\w{}"\n]*+\w[^{}"\n]*+\n')
_NEXT_OBJECT = re.compile(r"[\s,]*(?=\{)")


def iter_json_objects(
    blocks: Iterable[bytes], start_pattern: re.Pattern[bytes], context: ParseContext
) -> Iterator[list[dict[str, Any]]]:
    """Yield the objects completed by each block, counting malformed ones in `context`.

    `start_pattern` must match the opening brace of top-level objects only.
    """
    tail = b""
    for block in blocks:
        if not block:
            yield []
            continue
        text = tail + block
        starts = [0, *(match.start() for match in start_pattern.finditer(text, 1))]
        parsed = [
            value for begin, end in pairwise(starts) for value in _parse_fragment(text[begin:end], context)
        ]
        tail = text[starts[-1] :]
        if tail.rstrip().endswith(b"}"):
            try:
                parsed.append(orjson.loads(tail))
                tail = b"\n"
            except orjson.JSONDecodeError:
                pass  # Incomplete; the next block continues it.
        if len(tail) > MAX_RECORD_BYTES:
            context.skip(MALFORMED)
            tail = b""
        yield [value for value in parsed if isinstance(value, dict)]
    yield [value for value in _parse_fragment(tail, context) if isinstance(value, dict)]


def _parse_fragment(fragment: bytes, context: ParseContext) -> list[Any]:
    if not re.search(rb'[{"]', fragment):
        _count_text_lines(fragment, context)
        return []
    try:
        document = orjson.loads(fragment.rstrip(b", \t\r\n"))
        return document if isinstance(document, list) else [document]
    except orjson.JSONDecodeError:
        text = _TRAILING_COMMA.sub("", _NOT_A_NUMBER.sub("null", fragment.decode(errors="replace")))
    values, position = [], max(text.find("{"), 0)
    _count_text_lines(text[:position].encode(), context)
    while True:
        try:
            value, end = json.JSONDecoder().raw_decode(text, position)
        except (ValueError, RecursionError):
            context.skip(MALFORMED)
            # After a truncation behind a key, the next frame appears to be that key's value.
            next_match = _FRAME_AFTER_TRUNCATION.match(text, position)
        else:
            values.append(value)
            if not (next_match := _NEXT_OBJECT.match(text, end)):
                _count_text_lines(text[end:].partition("\n")[2].encode(), context)
        if not next_match:
            return values
        position = next_match.end()


def _count_text_lines(text: bytes, context: ParseContext) -> None:
    """Count the lines between objects, such as a logger's messages."""
    context.skip(UNRECOGNIZED, len(_TEXT_LINE.findall(text)))


def to_floats(values: Sequence[Any]) -> Floats:
    """Convert to floats. Null becomes NaN; a non-numeric value becomes infinity, which tables reject."""
    try:
        if (converted := np.array(values, float)).ndim == 1:
            return converted
    except (TypeError, ValueError, OverflowError):
        pass
    return np.array([_to_float(value) for value in values], float)


def _to_float(value: Any) -> float:
    try:
        return np.nan if value in (None, "", "n/a") else float(value)
    except (TypeError, ValueError, OverflowError):
        return np.inf
