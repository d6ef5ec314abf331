"""An index of one inventory version, from device names and source labels to rows."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from airtakt.core.errors import InputError
from airtakt.core.inventory import Device, Role
from airtakt.core.labels import STABLE_PREFIXES, is_rnti_label, normalize_label


class InventoryIndex:
    """Rows are ordered by role (URLLC devices, learners, sensors), then by name."""

    def __init__(self, devices: Mapping[str, Device]) -> None:
        self.devices = devices
        self.urllc, self.learners, self.sensors = (
            tuple(sorted(name for name, device in devices.items() if device.role == role))
            for role in (Role.URLLC, Role.LEARNER, Role.SENSOR)
        )
        self.names = self.urllc + self.learners + self.sensors
        self.rows = {name: row for row, name in enumerate(self.names)}
        self.learner_index = {name: index for index, name in enumerate(self.learners)}
        self.first_sensor = len(self.urllc) + len(self.learners)
        self._names_by_binding = _index_bindings(devices)
        self.rnti_bindings = {
            key: names for key, names in self._names_by_binding.items() if is_rnti_label(key[1])
        }
        """The devices of each (source, normalized RNTI label)."""
        stable_rows = {
            self.rows[name]
            for (_, label), names in self._names_by_binding.items()
            if label.startswith(STABLE_PREFIXES)
            for name in names
        }
        self.stable_rows = np.array(sorted(row for row in stable_rows if row < self.first_sensor), np.intp)
        """The rows of URLLC devices and learners with an `imsi:` or `ip:` binding."""

    def with_changes(self, put: Iterable[Device], remove: Iterable[str]) -> "InventoryIndex":
        """Return a new index with the changes applied. Idempotent: unknown names in `remove` are ignored.

        Raises `InputError` if `put` has conflicting entries for a name, or a label is bound to two devices.
        """
        added: dict[str, Device] = {}
        for device in put:
            if added.setdefault(device.name, device) != device:
                raise InputError(f"device {device.name!r} is given twice; list each device once")
        removed = set(remove)
        return InventoryIndex(
            {name: device for name, device in self.devices.items() if name not in removed} | added
        )

    def find_bound_devices(self, source: str, label: str) -> Sequence[str]:
        """Return the devices bound to `label` in `source` or, if there is none, in every source."""
        if not self._names_by_binding:
            return ()
        label = normalize_label(label)
        return self._names_by_binding.get((source, label)) or self._names_by_binding.get(("", label), ())

    def has_rnti(self, source: str, label: str) -> bool:
        """Return whether `label` is an RNTI label that is bound to a device in `source`."""
        return is_rnti_label(label) and bool(self.find_bound_devices(source, label))

    def resolve_label(self, source: str, label: str) -> str | None:
        """Return the device bound to `label` in `source`, else the device named `label`, else None.

        A shared label resolves to its only URLLC device, to which its packet records belong, or to None.
        """
        names = self.find_bound_devices(source, label)
        if len(names) > 1:
            names = [name for name in names if self.devices[name].role == Role.URLLC]
            return names[0] if len(names) == 1 else None
        return names[0] if names else label if label in self.devices else None

    def find_link_devices(self, source: str, label: str, identity: str = "") -> list[str]:
        """Return every device on the UE that `source` reports as `label`.

        `identity` is the label's entry in `Telemetry.identities`.
        """
        names = list(self.find_bound_devices(source, label)) or [label] * (label in self.devices)
        for stable_label in identity.split():
            names += self.find_bound_devices(source, stable_label)
        return list(dict.fromkeys(names)) if len(names) > 1 else names


def _index_bindings(devices: Mapping[str, Device]) -> dict[tuple[str, str], list[str]]:
    names_by_binding: dict[tuple[str, str], list[str]] = {}
    exclusive_names: dict[tuple[str, str], str] = {}
    for device in devices.values():
        for binding in device.bindings:
            key = (binding.source, normalize_label(binding.label))
            names = names_by_binding.setdefault(key, [])
            if names[-1:] != [device.name]:
                names.append(device.name)
            if key[1].startswith(STABLE_PREFIXES) or (binding.shared and is_rnti_label(key[1])):
                continue
            if (bound_name := exclusive_names.setdefault(key, device.name)) != device.name:
                raise InputError(
                    f"{binding.label!r} is bound to both {bound_name!r} and {device.name!r}; "
                    "remove one binding in the same change"
                    + ", or set shared if they are on one UE"
                    * is_rnti_label(key[1])
                )
    return names_by_binding
