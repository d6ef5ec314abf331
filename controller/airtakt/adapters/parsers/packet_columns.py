"""Maps the columns of a packet CSV to packet fields."""

import re
from dataclasses import dataclass

from airtakt.adapters.parsers.context import UnknownFormatError
from airtakt.adapters.parsers.delimited import CsvReader
from airtakt.adapters.parsers.delimited.layout import split_name_and_unit
from airtakt.adapters.parsers.flow_columns import DEVICE_NAMES, MACHINE_NAMES
from airtakt.adapters.parsers.loss_markers import (
    ARRIVAL_FLAG_NAMES,
    LOSS_FLAG_NAMES,
    has_loss_words,
    is_flag_column,
)
from airtakt.adapters.settings import ColumnField, SourceSettings
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Direction


def _make_timestamp_names(*verbs: str) -> list[str]:
    templates = ("{}timestamp", "{}time", "{}ts", "{}at", "timestamp{}", "time{}", "ts{}", "t{}", "{}")
    return [template.format(verb) for verb in verbs for template in templates]


_ONE_WAY = (
    "e2edelay",
    "e2elatency",
    "endtoenddelay",
    "delay",
    "latency",
    "owd",
    "onewaydelay",
    "packetdelay",
)
_ROUND_TRIP = ("rtt", "roundtrip", "roundtriptime", "roundtripdelay")
_UPLINK = ("uldelay", "uplinkdelay", "ullatency", "uplinklatency")
_DOWNLINK = ("dldelay", "downlinkdelay", "dllatency", "downlinklatency")
_DELAYS = {Direction.UPLINK: _UPLINK, Direction.DOWNLINK: _DOWNLINK, Direction.ROUND_TRIP: _ROUND_TRIP}
_STATUS_NAMES = (
    "status",
    "result",
    "outcome",
    "statuscode",
    "replystatus",
    "pingstatus",
    "packetstatus",
    "errorcode",
    "returncode",
    "exitcode",
)
_FLAG_NAMES = ("lost", "islost", "dropped")
_POSSIBLE_FLAG_NAMES = (*ARRIVAL_FLAG_NAMES, *LOSS_FLAG_NAMES, "packetloss")
"""Such a column may also contain timestamps, a rate or a setting."""
_ORIGIN_NAMES = ("host", "source", "src", "client", "name")

KNOWN_COLUMN_NAMES: dict[ColumnField, list[str]] = {
    "sent": [
        *_make_timestamp_names(
            "send", "sent", "tx", "transmit", "pub", "publish", "departure", "sample", "sampled"
        ),
        *_make_timestamp_names("generated", "created", "start"),
        *("timestamp", "time", "datetime", "ts", "t", "epoch"),
    ],
    "received": _make_timestamp_names(
        "receive", "received", "recv", "rx", "sub", "arrival", "arrived", "delivered", "end"
    ),
    "delay": [*_ONE_WAY, *_ROUND_TRIP, *_UPLINK, *_DOWNLINK],
    "sequence": [
        *("sequence", "seq", "seqno", "seqnr", "seqnum", "seqnumber", "sequenceno", "sequencenumber"),
        *("seqid", "icmpseq", "sn", "packetid", "pktid", "packetnumber"),
    ],
    "lost": [*_FLAG_NAMES, *_STATUS_NAMES, *_POSSIBLE_FLAG_NAMES],
    "device": list(DEVICE_NAMES),
    "direction": ["direction", "dir"],
}


@dataclass(frozen=True)
class PacketColumns:
    """The column index of each field present, and the default direction."""

    indices: dict[ColumnField, int]
    direction: Direction
    """The default for files without a direction column."""
    status_columns: list[int]
    """Every column that can mark a packet as lost."""


def find_columns(reader: CsvReader, settings: SourceSettings) -> PacketColumns:
    """Return the mapping from `settings.columns`, completed by matching `KNOWN_COLUMN_NAMES`.

    Raises InputError if a configured column is absent, or if no column provides the delay or the send time.
    """
    indices = {
        field: reader.resolve_column(name_or_number)
        for field, name_or_number in settings.columns.items()
        if name_or_number
    }
    preferred_names = _DELAYS[settings.get_direction(Direction.UPLINK)] if settings.direction else ()
    for field, names in KNOWN_COLUMN_NAMES.items():
        if field not in settings.columns:
            columns = (
                column
                for name in ([*preferred_names, *names] if field == "delay" else names)
                if (column := reader.find_column([name])) is not None
                and column not in indices.values()
                and _is_compatible(field, name, reader.get_sample(column))
            )
            if (first_column := next(columns, None)) is not None:
                indices[field] = first_column
    if (
        "device" not in settings.columns
        and (target_column := _find_target_column(reader, indices)) is not None
    ):
        if settings.device:
            raise InputError(
                f"--device names one device, but column {reader.header[target_column]!r} has several; "
                "omit --device, or merge them with --column device="
            )
        indices["device"] = target_column
    if not indices.keys() - {"device", "lost"}:
        raise UnknownFormatError(
            f"no column name is known; {reader.describe_columns()}. Set --column sent=NAME and delay=NAME"
        )
    if "delay" not in indices and not {"sent", "received"} <= indices.keys():
        raise InputError(
            _format_missing_column(reader, "delay or arrival time", "delay=NAME or received=NAME")
        )
    if not (indices.keys() & {"sent", "received"} or ("sequence" in indices and settings.period_s)):
        raise InputError(_format_missing_column(reader, "send time", "sent=NAME"))
    direction = settings.get_direction(_infer_direction(reader, indices.get("delay"), settings.display_name))
    status_columns = [indices["lost"]] if "lost" in indices else []
    if "lost" not in settings.columns:
        status_columns += [
            column
            for column, header in enumerate(reader.header)
            if column not in indices.values() and _is_status_column(header, reader.get_sample(column))
        ]
    return PacketColumns(indices, direction, status_columns)


def _is_status_column(header: str, cells: list[str]) -> bool:
    """Return whether a further column states the outcome, by its name or by words such as `timeout`."""
    name = split_name_and_unit(header)[0]
    is_link_state = name == "state" and "down" in map(str.lower, cells)
    return is_flag_column(cells) and (name in _FLAG_NAMES or is_link_state or has_loss_words(cells))


def _find_target_column(reader: CsvReader, indices: dict[ColumnField, int]) -> int | None:
    """Return a column that distinguishes machines, if there is no device column or it names one sender."""
    if "device" in indices and (
        indices["device"] != reader.find_column(_ORIGIN_NAMES)
        or len(set(reader.get_sample(indices["device"]))) > 1
    ):
        return None
    columns = (column for name in MACHINE_NAMES if (column := reader.find_column([name])) is not None)
    # A lost packet may lack the address of its reply, so an empty cell is not another machine.
    return next((column for column in columns if len(set(reader.get_sample(column)) - {""}) > 1), None)


def _is_compatible(field: ColumnField, name: str, cells: list[str]) -> bool:
    """Check the cells against `field`: a column named `received` may contain timestamps or booleans."""
    if field == "lost":
        return name in _FLAG_NAMES + _STATUS_NAMES or is_flag_column(cells)
    values = [cell for cell in cells if cell]
    if not values:
        return field == "delay"  # The first packets may all be lost.
    return not (field == "received" and len(values) > 2 and is_flag_column(values))


def _infer_direction(reader: CsvReader, delay_column: int | None, file_name: str) -> Direction:
    for direction, names in _DELAYS.items():
        if delay_column is not None and any(reader.find_column([name]) == delay_column for name in names):
            return direction
    return Direction.ROUND_TRIP if "rtt" in re.split(r"[\W_]", file_name.lower()) else Direction.UPLINK


def _format_missing_column(reader: CsvReader, description: str, remedy: str) -> str:
    return (
        f"no column contains the {description}; {reader.describe_columns()}. "
        f"Specify it with --column {remedy}"
    )
