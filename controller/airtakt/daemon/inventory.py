"""Compares and validates inventory changes, so that the daemon applies each one atomically."""

from dataclasses import replace

from airtakt.core.errors import LimitError
from airtakt.core.events import InventoryChange
from airtakt.core.labels import is_rnti_label
from airtakt.core.sensors.fleet import Fleet
from airtakt.core.state.site import Site

MAX_BINDINGS = 64


def diff_inventories(old: InventoryChange, new: InventoryChange, site: Site) -> InventoryChange:
    """Return the change from the complete inventory `old` to the complete inventory `new`.

    An RNTI binding that is in both but has expired in `site` is not restored.
    """
    expired = {
        (device.name, binding)
        for device in old.put
        for binding in device.bindings
        if is_rnti_label(binding.label) and binding not in site.devices.get(device.name, device).bindings
    }
    devices, classes = set(old.put), set(old.sensor_classes)
    return InventoryChange(
        put=tuple(
            replace(
                device, bindings=tuple(kept for kept in device.bindings if (device.name, kept) not in expired)
            )
            for device in new.put
            if device not in devices
        ),
        remove=tuple({device.name for device in devices} - {device.name for device in new.put}),
        sensor_classes=tuple(spec for spec in new.sensor_classes if spec not in classes),
        remove_sensor_classes=tuple(
            {spec.name for spec in classes} - {spec.name for spec in new.sensor_classes}
        ),
    )


def has_effect(change: InventoryChange, site: Site) -> bool:
    """Return whether applying `change` would modify the inventory of `site`."""
    classes = site.sensors.classes
    return (
        any(site.devices.get(device.name) != device for device in change.put)
        or any(classes.get(spec.name) != spec for spec in change.sensor_classes)
        or not site.devices.keys().isdisjoint(change.remove)
        or not classes.keys().isdisjoint(change.remove_sensor_classes)
    )


def validate_change(change: InventoryChange, site: Site, max_devices: int) -> None:
    """Raise the `InputError` that applying `change` would raise, or `LimitError` if it exceeds a limit."""
    for device in change.put:
        if len(device.bindings) > MAX_BINDINGS:
            raise LimitError(
                f"device {device.name!r} has over {MAX_BINDINGS} bindings ({len(device.bindings)}); "
                "remove the obsolete ones"
            )
    index = site.inventory.with_changes(change.put, change.remove)
    check_device_count(len(index.devices), max_devices)
    trial_fleet = Fleet()
    trial_fleet.set_classes(change.merge_sensor_classes(site, with_removals=False))
    trial_fleet.set_sensors({name: index.devices[name].sensor_class for name in index.sensors})
    trial_fleet.set_classes(change.merge_sensor_classes(site, with_removals=True))


def check_device_count(count: int, max_devices: int) -> None:
    """Raise `LimitError` if `count` exceeds `max_devices`."""
    if count > max_devices:
        raise LimitError(
            f"device count {count:,} exceeds limits.devices={max_devices}; increase limits.devices"
        )
