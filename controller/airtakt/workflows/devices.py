"""Inventory updates for `airtakt devices`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

from airtakt.core.errors import InputError
from airtakt.core.inventory import Binding, Device, Role
from airtakt.core.labels import is_rnti_label, normalize_label
from airtakt.core.sensors.classes import SensorClass
from airtakt.wire.client import Client

ConflictAction: TypeAlias = Literal["refuse", "move", "share"]


@dataclass(frozen=True)
class DeviceUpdateResult:
    device_count: int
    """The size of the site's inventory after the update."""
    new_learners: list[str]
    """Devices that were created because a binding named them."""


def update_devices(
    client: Client,
    devices_path: Path | None,
    bindings: Sequence[tuple[str, Binding]],
    removed_names: Sequence[str],
    removed_class_names: Sequence[str] = (),
    on_conflict: ConflictAction = "refuse",
) -> DeviceUpdateResult:
    """Apply a devices file, (device name, binding) pairs and removals in one inventory update.

    Raises `InputError` if the file is invalid, a name to remove is not in the inventory, or a label
    belongs to another device and `on_conflict` is `refuse`.
    """
    updated, sensor_classes = _read_devices_file(devices_path) if devices_path else ({}, ())
    existing = {device.name: device for device in client.devices()} if bindings or removed_names else {}
    for name in dict.fromkeys(removed_names):
        if existing.pop(name, None) is None:
            raise InputError(f"site {client.site} has no device {name!r}; `airtakt devices` lists them")
    if removed_class_names:
        class_names = [spec.name for spec in client.list_sensor_classes()]
        if unknown_names := set(removed_class_names).difference(class_names):
            raise InputError(
                f"there is no sensor class {min(unknown_names)!r}; use one of {', '.join(class_names)}"
            )
    known_names = {*existing, *updated}
    updated |= bind_labels(existing | updated, bindings, on_conflict)
    device_count = client.update_inventory(
        updated.values(), removed_names, sensor_classes, removed_class_names
    )
    return DeviceUpdateResult(device_count, [name for name in updated if name not in known_names])


def _read_devices_file(path: Path) -> tuple[dict[str, Device], tuple[SensorClass, ...]]:
    from airtakt.config.toml import read_toml
    from airtakt.core.state.inventory_index import InventoryIndex
    from airtakt.daemon.config import Inventory, validate_settings

    inventory = validate_settings(Inventory, read_toml(path), path)
    return dict(InventoryIndex({}).with_changes(inventory.devices, ()).devices), inventory.sensor_classes


def bind_labels(
    devices: Mapping[str, Device], bindings: Sequence[tuple[str, Binding]], on_conflict: ConflictAction
) -> dict[str, Device]:
    """Return the devices that change when each binding is added to the device with its name.

    A binding replaces the device's binding with the same source and label prefix, such as its previous RNTI.
    Raises `InputError` if another device keeps the label and `on_conflict` is `refuse`.
    """
    updated = dict(devices)
    for name, binding in bindings:  # All replaced bindings are removed first, so that labels can be swapped.
        device = updated.get(name) or Device(name=name, role=Role.LEARNER)
        retained = (old for old in device.bindings if _get_binding_key(old) != _get_binding_key(binding))
        updated[name] = replace(device, bindings=tuple(retained))
    holders: dict[str, list[tuple[str, Binding]]] = {}
    for device in updated.values():
        for held in device.bindings:
            holders.setdefault(normalize_label(held.label), []).append((device.name, held))
    for name, binding in bindings:
        label_holders = holders.setdefault(normalize_label(binding.label), [])
        for holder, held in label_holders:
            if holder == name or (binding.source and held.source not in ("", binding.source)):
                continue
            if on_conflict == "refuse":
                raise InputError(
                    f"{binding.label!r} is bound to {holder!r}; add --move to take it from that device, "
                    "or --share if both are on one UE"
                )
            if on_conflict == "move":
                remaining = (other for other in updated[holder].bindings if other != held)
                updated[holder] = replace(updated[holder], bindings=tuple(remaining))
            else:  # A binding for one source would take precedence over one for all sources.
                binding = replace(binding, source=held.source, shared=is_rnti_label(binding.label))
        retained = (
            old for old in updated[name].bindings if _get_binding_key(old) != _get_binding_key(binding)
        )
        updated[name] = replace(updated[name], bindings=(*retained, binding))
        label_holders.append((name, binding))
    return {name: device for name, device in updated.items() if device != devices.get(name)}


def _get_binding_key(binding: Binding) -> tuple[str, str]:
    return binding.source, normalize_label(binding.label).partition(":")[0]
