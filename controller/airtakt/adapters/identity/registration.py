"""Registers a source's devices in an inventory without overwriting the operator's configuration."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from airtakt.core.errors import InputError
from airtakt.core.inventory import Device
from airtakt.core.state.inventory_index import InventoryIndex
from airtakt.wire.client import Client


def fetch_inventory_index(client: Client) -> InventoryIndex:
    """Return an index of the site's current inventory, which is empty if the site does not exist."""
    with suppress(InputError):  # A site does not exist until its first update.
        return InventoryIndex({device.name: device for device in client.devices()})
    return InventoryIndex({})


def select_devices_to_put(
    inventory_index: InventoryIndex, source: str, labels: Iterable[str], template: Device, *, on_conflict: str
) -> list[Device]:
    """Return a copy of `template` for each label that does not resolve to a device.

    `on_conflict` applies to devices whose configuration differs from `template`: `keep` ignores them,
    `overwrite` returns a replacement, and `refuse` raises InputError.
    """
    devices_by_name = {}
    for label in labels:
        existing = inventory_index.devices.get(inventory_index.resolve_label(source, label) or "")
        if existing is None:
            devices_by_name[label] = replace(template, name=label)
        elif on_conflict != "keep" and not _is_template_match(existing, template):
            if on_conflict == "refuse":
                raise InputError(
                    f"device {existing.name!r} is configured as {describe_device(existing)}, not as "
                    f"{describe_device(template)}; omit the conflicting options, or add --overwrite"
                )
            devices_by_name[existing.name] = replace(template, name=existing.name, bindings=existing.bindings)
    return list(devices_by_name.values())


def reject_device_changes(
    configured: Mapping[str, Device], put: Iterable[Device], remove: Iterable[str] = ()
) -> None:
    """Raise InputError if `put` or `remove` would modify a device in `configured`."""
    modified_names = [device.name for device in put if configured.get(device.name, device) != device]
    for name in [*modified_names, *(configured.keys() & remove)][:1]:
        raise InputError(
            f"the feed would change existing device {name!r}; "
            "feed a new site with --site NAME, or add --overwrite"
        )


def describe_device(device: Device) -> str:
    """Return the device's role and requirement, formatted for an error message."""
    if requirement := device.requirement:
        times_s = {
            "delay bound": requirement.delay_bound_s,
            "survival time": requirement.survival_time_s,
            "period": requirement.period_s,
        }
        specified = (
            f"{field_name} {time_s * 1e3:g} ms"
            for field_name, time_s in times_s.items()
            if time_s is not None
        )
        return f"URLLC ({', '.join(specified)})"
    return f"a {device.role}" + (f" of class {device.sensor_class!r}" if device.sensor_class else "")


def _is_template_match(existing: Device, template: Device) -> bool:
    """Return whether `existing` matches every field that `template` specifies."""
    if (actual := existing.requirement) and (expected := template.requirement):
        specified = (expected.delay_bound_s, expected.survival_time_s, expected.period_s or actual.period_s)
        return specified == (actual.delay_bound_s, actual.survival_time_s, actual.period_s)
    return existing.role == template.role and template.sensor_class in ("", existing.sensor_class)
