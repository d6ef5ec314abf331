"""Parses the JSON output of irtt (`round_trips`) and nlmt (`oneway_trips`). Times are in nanoseconds."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from airtakt.adapters.ingest.files import MAX_RECORD_BYTES
from airtakt.adapters.parsers.context import MALFORMED, ParseContext, ParsedTables
from airtakt.adapters.parsers.json_objects import iter_json_objects, to_floats
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Direction, Packets

EMPTY = "empty"

_TRIPS = re.compile(rb'"(round|oneway)_trips"\s*:\s*\[\s*(?=\{\s*("\w+"))')
_DELAY_KEYS = {Direction.UPLINK: "send", Direction.DOWNLINK: "receive", Direction.ROUND_TRIP: "rtt"}
_OPPOSITE_DIRECTION_LOSS = {Direction.UPLINK: "true_down", Direction.DOWNLINK: "true_up"}


def parse_blocks(
    blocks: Iterable[bytes], settings: SourceSettings, context: ParseContext
) -> Iterator[ParsedTables]:
    """Yield the packets of each block.

    Raises InputError if packets or the requested delays are absent, or if the file's `stats` state more.
    """
    blocks, head, match = iter(blocks), b"", None
    for block in blocks:
        head = head[-MAX_RECORD_BYTES:] + block
        if match := _TRIPS.search(head):
            break
    if not match:
        raise InputError("the JSON contains no packets in round_trips or oneway_trips")
    is_one_way = match[1] == b"oneway"
    context.format = "nlmt" if is_one_way else "irtt"
    direction = settings.get_direction(Direction.UPLINK if is_one_way else Direction.ROUND_TRIP)
    delay_key = "send" if is_one_way else _DELAY_KEYS[direction]
    # A packet lost in the opposite direction is omitted, and must not leave a sequence gap.
    opposite_loss = None if is_one_way else _OPPOSITE_DIRECTION_LOSS.get(direction)

    stated_count, read_count = _find_stated_count(head[: match.start()], is_one_way=is_one_way), 0
    start_pattern = re.compile(rb"\{\s*" + match[2])
    for trips in iter_json_objects(chain([head[match.end() :]], blocks), start_pattern, context):
        context.skip(EMPTY, sum(map(_is_empty, trips)))
        trips = [trip for trip in trips if not _is_empty(trip)]
        read_count += len(trips)
        trips = [trip for trip in trips if trip.get("lost", "") != opposite_loss]
        fields = [row for trip in trips if (row := _extract_fields(trip, delay_key))]
        context.skip(MALFORMED, len(trips) - len(fields))
        if trips and not fields and any(_extract_fields(trip, "rtt") for trip in trips):
            raise InputError(
                "the JSON contains no one-way delays; run irtt with --tstamp=both, or omit --direction"
            )
        sequence, sent_ns, delay_ns = (to_floats([row[index] for row in fields]) for index in range(3))
        columns = {
            "device": np.full(len(fields), context.register_label(settings.device_name)),
            "direction": np.full(len(fields), direction),
            "sequence": np.full(len(fields), -1) if opposite_loss else sequence,
            "sent_s": sent_ns / 1e9,
            "delay_s": delay_ns / 1e9,
        }
        yield [context.build_table(Packets, columns)]
    if read_count < stated_count:
        raise InputError(
            f"the JSON's stats state {stated_count:,} packets, but it contains {read_count:,}; "
            "use the complete file, or delete its stats"
        )


def _find_stated_count(preamble: bytes, *, is_one_way: bool) -> int:
    """Return the record count that `stats` implies, or 0. nlmt knows only the packets that it received."""

    def find_total(key: bytes) -> int:
        match = re.search(rb'"%b"\s*:\s*(\d{1,18})' % key, preamble)
        return int(match[1]) if match else 0

    return (
        find_total(b"packets_received") - find_total(b"duplicates")
        if is_one_way
        else find_total(b"packets_sent")
    )


def _is_empty(trip: dict[str, Any]) -> bool:
    """nlmt writes an empty record for a lost packet (leaving a sequence gap), and one more at the end."""
    return "lost" not in trip and trip.get("delay") == {}


def _extract_fields(trip: dict[str, Any], delay_key: str) -> tuple[Any, Any, Any] | None:
    """Return the sequence number, send time and delay, or None if a field is missing."""
    try:
        sent = trip["timestamps"]["client"]["send"]
        delay_ns = trip["delay"][delay_key] if trip.get("lost", False) in (False, "false") else None
        return trip["seqno"], sent["wall"] if "wall" in sent else sent["monotonic"], delay_ns
    except (KeyError, TypeError):
        return None
