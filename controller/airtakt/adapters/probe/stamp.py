"""STAMP test packets (RFC 8762, sections 4.2.1 and 4.3.1), with the padding TLV of RFC 8972."""

import struct
from typing import NamedTuple

BASE_PACKET_BYTES = 44
MIN_REPLY_BYTES = 41
"""A TWAMP Light reply ends after the sender's TTL."""
NS_PER_S = 10**9
SYNCHRONIZED_FLAG = 0x8000
PTP_FORMAT_FLAG = 0x4000

_NTP_TO_UNIX_S = 2_208_988_800
_UNRECOGNIZED_TLV_FLAG = 0x80
_PADDING_TLV_TYPE = 1
_TLV_HEADER = struct.Struct("!BBH")
_REQUEST = struct.Struct("!IQHH")
_REPLY = struct.Struct("!IQHHQIQ")
_SESSION_ID = 1


class StampReply(NamedTuple):
    """The fields of a reflected packet up to the echoed timestamp. Timestamps are in wire format."""

    sequence: int
    sent_timestamp: int
    error_estimate: int
    session_id: int
    received_timestamp: int
    sender_sequence: int
    sender_timestamp: int


def encode_timestamp(unix_ns: int) -> int:
    """Return the 64-bit NTP timestamp, which wraps in 2036."""
    return (((unix_ns + _NTP_TO_UNIX_S * NS_PER_S) << 32) // NS_PER_S) % 2**64


def decode_timestamp_ns(timestamp: int, error_estimate: int, near_unix_ns: int) -> int:
    """Return the time since 1970 in the era closest to `near_unix_ns`. PTP timestamps stay in TAI."""
    if error_estimate & PTP_FORMAT_FLAG:
        return (timestamp >> 32) * NS_PER_S + (timestamp & 0xFFFF_FFFF)
    difference = (timestamp - encode_timestamp(near_unix_ns) + 2**63) % 2**64 - 2**63
    return near_unix_ns + (difference * NS_PER_S >> 32)


def encode_error_estimate(error_s: float, *, is_synchronized: bool) -> int:
    """Return the field for an error of at least `error_s` = multiplier * 2^(scale - 32) (RFC 4656, 4.1.2)."""
    units = int(error_s * 2**32)
    scale = max(units.bit_length() - 7, 0)
    return SYNCHRONIZED_FLAG * is_synchronized | scale << 8 | (units >> scale) + 1


def make_request_padding(packet_bytes: int) -> bytes:
    """Return the bytes after the header of a request of `packet_bytes`."""
    value_bytes = packet_bytes - BASE_PACKET_BYTES - _TLV_HEADER.size
    tlv = (
        _TLV_HEADER.pack(_UNRECOGNIZED_TLV_FLAG, _PADDING_TLV_TYPE, value_bytes) if value_bytes >= 0 else b""
    )
    return (bytes(BASE_PACKET_BYTES - _REQUEST.size) + tlv).ljust(packet_bytes - _REQUEST.size, b"\0")


def encode_request(sequence: int, timestamp: int, error_estimate: int, padding: bytes) -> bytes:
    """Return a sender's test packet."""
    return _REQUEST.pack(sequence, timestamp, error_estimate, _SESSION_ID) + padding


def is_request(packet: bytes) -> bool:
    """Return whether `packet` may be reflected: its reply fits in its length, and it is not itself a reply.

    A reply has two close timestamps. Answering one would let a forged packet loop between two reflectors.
    """
    return len(packet) >= MIN_REPLY_BYTES and not (packet[4:7] == packet[16:19] != bytes(3))


def encode_reply(request: bytes, received_ns: int, error_estimate: int, ttl: int) -> bytearray:
    """Return a stateless reflector's reply, as long as `request`. `set_sent_timestamp` completes it."""
    reply = bytearray(request)
    struct.pack_into("!H", reply, 12, error_estimate)
    struct.pack_into("!Q14sHB", reply, 16, encode_timestamp(received_ns), request[:14], 0, ttl)
    reply[MIN_REPLY_BYTES:BASE_PACKET_BYTES] = bytes(min(len(request), BASE_PACKET_BYTES) - MIN_REPLY_BYTES)
    if request[BASE_PACKET_BYTES : BASE_PACKET_BYTES + 2] == bytes(
        [_UNRECOGNIZED_TLV_FLAG, _PADDING_TLV_TYPE]
    ):
        reply[BASE_PACKET_BYTES] = 0
    return reply


def set_sent_timestamp(reply: bytearray, unix_ns: int) -> None:
    """Write the transmit time into `reply`."""
    struct.pack_into("!Q", reply, 4, encode_timestamp(unix_ns))


def decode_reply(packet: bytes) -> StampReply | None:
    """Return the fields of a reflected packet, or None if it is too short."""
    return StampReply._make(_REPLY.unpack_from(packet)) if len(packet) >= _REPLY.size else None
