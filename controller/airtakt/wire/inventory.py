"""Converts inventory changes to and from protobuf."""

from airtakt.core.events import InventoryChange
from airtakt.v1.inventory_pb2 import UpdateInventoryRequest
from airtakt.wire.convert import decode_device, encode_change
from airtakt.wire.sensors import decode_class


def encode_inventory_change(change: InventoryChange, site: str = "") -> UpdateInventoryRequest:
    """Return the request that applies `change` to `site`."""
    return encode_change(change.put, change.remove, change.sensor_classes, change.remove_sensor_classes, site)


def decode_inventory_change(message: UpdateInventoryRequest) -> InventoryChange:
    """Return the change that `message` requests. Raises `InputError` for an invalid device or class."""
    return InventoryChange(
        put=tuple(map(decode_device, message.put)),
        remove=tuple(message.remove),
        sensor_classes=tuple(map(decode_class, message.sensor_classes)),
        remove_sensor_classes=tuple(message.remove_sensor_classes),
    )
