"""Bounds the memory that parsing a request takes: a 2-byte list element expands about 40 times."""

import re
from collections import Counter
from functools import cache

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from airtakt.core.errors import LimitError
from airtakt.daemon.config import Limits

MAX_UNCHECKED_BYTES = 2**20
FIELDS_PER_DEVICE = 8
STRINGS_PER_MATCH = 256

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES_BY_WIRE_TYPE = {1: 8, 5: 4}
_COLUMN_TYPES = {
    FieldDescriptor.TYPE_DOUBLE,
    FieldDescriptor.TYPE_FLOAT,
    FieldDescriptor.TYPE_SFIXED32,
    FieldDescriptor.TYPE_SFIXED64,
}
"""Lists of these types are as large in memory as on the wire."""


def check_request_size(data: bytes, descriptor: Descriptor, limits: Limits) -> None:
    """Count the list elements of a serialized request without parsing it.

    Raises `LimitError` past `limits`, and `DecodeError` for a truncated request.
    """
    if len(data) > MAX_UNCHECKED_BYTES:
        _FieldScanner(limits).scan_message(memoryview(data), descriptor)


class _FieldScanner:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._field_budget = FIELDS_PER_DEVICE * limits.devices + 1_000
        self._scalar_budget = limits.rows + 2 * limits.devices + 1_000

    def scan_message(self, data: memoryview, descriptor: Descriptor) -> None:
        """Charge the fields of a message, and of the messages in it, to the budgets."""
        offset, message_counts = 0, Counter[int]()
        while offset < len(data):
            tag, value_offset = _read_varint(data, offset)
            self._field_budget -= 1
            if tag & 7 == _VARINT:
                _, end = _read_varint(data, value_offset)
            elif tag & 7 != _LENGTH_DELIMITED:
                end = value_offset + _FIXED_BYTES_BY_WIRE_TYPE.get(tag & 7, 0)
            else:
                length, start = _read_varint(data, value_offset)
                end, field = start + length, descriptor.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    message_counts[tag] += 1
                    self._scan_nested_message(data[start:end], field, message_counts[tag])
                elif field and field.is_repeated and field.type == field.TYPE_STRING:
                    if strings := _compile_string_list(tag).match(data, offset):
                        end = strings.end()
                    self._scalar_budget -= min(STRINGS_PER_MATCH, (end - offset) // 2) if strings else 1
                elif field and field.is_repeated and field.type not in _COLUMN_TYPES:
                    self._scalar_budget -= length  # Packed varints.
            if self._field_budget < 0 or self._scalar_budget < 0:
                raise LimitError(
                    f"the request has more list elements than limits.rows={self._limits.rows} and "
                    f"limits.devices={self._limits.devices} allow; split it, or increase them"
                )
            offset = end

    def _scan_nested_message(self, data: memoryview, field: FieldDescriptor, message_count: int) -> None:
        if message_count > self._limits.devices:
            raise LimitError(
                f"{field.name} has more elements than limits.devices={self._limits.devices}; "
                "split the request, or increase the limit"
            )
        if data and field.message_type and _has_lists(field.message_type):
            self.scan_message(data, field.message_type)


@cache
def _has_lists(descriptor: Descriptor) -> bool:
    return any(field.is_repeated or field.message_type for field in descriptor.fields)


@cache
def _compile_string_list(tag: int) -> re.Pattern[bytes]:
    """Return a pattern for consecutive strings under 128 bytes. It avoids a Python loop per string."""
    encoded_tag = bytes([tag] if tag < 0x80 else [tag & 0x7F | 0x80, tag >> 7])
    values = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(0x80))
    return re.compile(b"(?:%b(?:%b)){1,%d}" % (re.escape(encoded_tag), values, STRINGS_PER_MATCH), re.DOTALL)


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Return the value at `start` and the offset after it."""
    value = shift = 0
    for byte in data[start : start + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return value, start + shift // 7
    raise DecodeError("the request is not a valid protobuf message; check the client's stubs")
