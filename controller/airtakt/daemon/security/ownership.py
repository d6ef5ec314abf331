"""Prevents anonymous callers from reporting on behalf of authenticated ones.

Forged packet records or round outcomes would weaken the guard as much as an inventory change does.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from airtakt.core.state.inventory_index import InventoryIndex
from airtakt.daemon.security.access import Caller
from airtakt.daemon.security.permissions import Permission

MAX_NAMES_BY_KIND = {"source": 1_000, "run": 1_000, "device": 1_000_000}
"""Past it, the oldest name is released."""

NamesByKind = dict[str, Iterable[str]]


class Ownership:
    """The sources, devices and runs of a site that an administrator or a config source has reported on."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = {kind: {} for kind in MAX_NAMES_BY_KIND}

    def claim_names(self, names_by_kind: NamesByKind) -> None:
        """Reserve the names for authenticated callers."""
        for kind, names in names_by_kind.items():
            owned = self._names[kind]
            owned.update(dict.fromkeys(names))
            while len(owned) > MAX_NAMES_BY_KIND[kind]:
                del owned[next(iter(owned))]

    def authorize_report(self, caller: Caller, request: Any, inventory: InventoryIndex) -> None:
        """Claim the names in `request` for an administrator, or check them for an anonymous caller.

        Raises `PermissionError` if an anonymous caller uses a reserved name or overrides source staleness.
        """
        fields, names_by_kind = request.DESCRIPTOR.fields_by_name, NamesByKind()
        if "batch" in fields:
            batch = request.batch
            labels = batch.names if batch.packets.device else ()
            names_by_kind = get_batch_names(batch.source, labels, inventory)
        elif "run" in fields:
            names_by_kind = {"run": [request.run[:256]]}
        if not caller.is_anonymous:
            self.claim_names(names_by_kind)
        elif Permission.ADMIN not in caller.permissions:
            if "stale_sources" in fields and request.HasField("stale_sources"):
                raise caller.make_token_error("stale_sources overrides the guard's inputs")
            for kind, names in names_by_kind.items():
                if name := next(filter(self._names[kind].__contains__, names), None):
                    raise caller.make_token_error(f"{kind} {name!r} belongs to an authenticated client")

    def export_keys(self) -> list[str]:
        """Return the reserved names as `KIND:NAME`."""
        return [f"{kind}:{name}" for kind, names in self._names.items() for name in names]

    def restore_keys(self, keys: Iterable[str]) -> None:
        """Reserve the result of `export_keys`."""
        for kind, _, name in (key.partition(":") for key in keys):
            self.claim_names({kind: [name]})


def get_batch_names(source: str, packet_labels: Sequence[str], inventory: InventoryIndex) -> NamesByKind:
    """Return the source of a batch, and the devices that the labels of its packet records resolve to."""
    devices = (inventory.resolve_label(source, label) for label in packet_labels)
    return {"source": [source[:256]], "device": filter(None, devices)}
