"""Serializes a site's state at one point in time."""

import zlib
from io import BytesIO
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import State
from airtakt.core.events import InventoryChange
from airtakt.daemon.storage.journal import pack_inventory


class Snapshot(NamedTuple):
    """A copy of a site's state. It shares no mutable data with the site, so a thread may serialize it."""

    state: State
    inventory: InventoryChange | None
    """None if the stored inventory is current."""
    last_entry_id: int
    """The last journal entry that the snapshot includes."""
    created_s: float
    """On the monotonic clock."""

    def pack_parts(self) -> dict[str, bytes]:
        """Return the serialized checkpoint parts, by name."""
        archive = BytesIO()
        np.savez(archive, allow_pickle=False, **self.state)
        parts = {"state": zlib.compress(archive.getbuffer(), level=1)}
        return parts | ({"inventory": pack_inventory(self.inventory)} if self.inventory else {})


def unpack_state(data: bytes) -> State:
    """Deserialize the checkpoint part named `state`."""
    return dict(np.load(BytesIO(zlib.decompress(data)), allow_pickle=False))
