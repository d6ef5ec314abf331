"""Converts the device and direction columns of delimited text to flows."""

from collections.abc import Mapping
from unicodedata import normalize

import numpy as np

from airtakt.adapters.ingest.files import normalize_text
from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.parsers.delimited.layout import normalize_header
from airtakt.adapters.parsers.delimited.reader import CellBlock, map_cells
from airtakt.adapters.settings import ColumnField
from airtakt.core.arrays import Ints
from airtakt.core.errors import InputError
from airtakt.core.telemetry import Direction

DEVICE_NAMES = (
    *("device", "devicename", "deviceid", "ue", "ueid", "sensor", "sensorid", "node", "nodeid"),
    *("flow", "flowid", "client", "clientid", "imsi", "rnti", "name", "host", "source", "src"),
)
MACHINE_NAMES = (
    *("target", "destination", "dest", "dst", "address", "ip", "ipaddress", "hostname", "computername"),
    *("machine", "machineid", "station", "robot", "robotid", "agv", "asset", "equipment", "plc"),
)
"""Names of columns that identify the device of a packet only if their value varies."""
DIRECTION_BY_NAME = {
    **dict.fromkeys(("uplink", "ul", "up", "u", "0"), Direction.UPLINK),
    **dict.fromkeys(("downlink", "dl", "down", "d", "1"), Direction.DOWNLINK),
    **dict.fromkeys(("round_trip", "roundtrip", "rtt", "2"), Direction.ROUND_TRIP),
}


class FlowConverter:
    """Finds each row's flow from the columns at `indices`, or else from the defaults."""

    def __init__(
        self,
        indices: Mapping[ColumnField, int],
        default_device: str,
        default_direction: Direction,
        context: ParseContext,
    ) -> None:
        self._indices, self._context = indices, context
        self._default_device, self._default_direction = default_device, default_direction
        self._canonical_names: dict[str, str] = {}

    def convert(self, block: CellBlock) -> dict[str, Ints]:
        """Return each row's `device` index and `direction`, with -1 for an invalid value.

        Raises InputError for a variant spelling of an earlier name, which would split one flow into two with
        spurious losses.
        """
        row_count = len(next(iter(block.values())))
        if "device" in self._indices:
            device = map_cells(block[self._indices["device"]], self._register_device)
        else:
            device = np.full(row_count, self._context.register_label(self._default_device), np.int32)
        if "direction" in self._indices:
            return {
                "device": device,
                "direction": map_cells(block[self._indices["direction"]], parse_direction),
            }
        return {"device": device, "direction": np.full(row_count, self._default_direction, np.int8)}

    def _register_device(self, cell: str) -> int:
        name = normalize("NFC", "".join(filter(str.isprintable, normalize_text(cell.encode()).decode())))
        first_name = self._canonical_names.setdefault(normalize("NFKC", name).casefold().rstrip("."), name)
        if first_name != name:
            raise InputError(
                f"{first_name!r} and {name!r} may be one device or two; use one spelling, or rename one"
            )
        return self._context.register_label(name)


def parse_direction(cell: str) -> int:
    """Return the `Direction` that `cell` names, or -1."""
    return DIRECTION_BY_NAME.get(normalize_header(cell), -1)
