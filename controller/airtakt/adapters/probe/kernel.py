"""Linux interfaces of the probe: kernel packet timestamps and the state of clock synchronization."""

import ctypes
import socket
import struct
import sys
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from airtakt.adapters.probe.stamp import NS_PER_S, encode_error_estimate
from airtakt.core.errors import InputError
from airtakt.wire.address import Address

ANCILLARY_BYTES = 256
RECEIVE_BUFFER_BYTES = 2**22

# From <linux/net_tstamp.h> and <sys/timex.h>; Python defines none of them.
_SO_TIMESTAMPING = 37
_RECEIVE_TIMESTAMPS = 1 << 3 | 1 << 4  # RX_SOFTWARE, SOFTWARE
_SEND_TIMESTAMPS = 1 << 8 | 1 << 11  # TX_SCHED, OPT_TSONLY
_TIME_ERROR = 5
_TIMESPEC = struct.Struct("@ll")
_TIMEX = struct.Struct("@I4li3l2l3li5li")
_TIMEX_BYTES = 256

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


class ClockStatus(NamedTuple):
    error_estimate: int
    """The STAMP field."""
    tai_offset_ns: int


def read_clock_status() -> ClockStatus:
    """Return what an NTP or PTP service has reported to the kernel."""
    timex = ctypes.create_string_buffer(_TIMEX_BYTES)
    state = _libc.adjtimex(timex) if _libc else -1
    fields = _TIMEX.unpack_from(timex)
    estimated_error_s, tai_offset_s = fields[4] / 1e6, fields[-1]
    error_estimate = encode_error_estimate(estimated_error_s, is_synchronized=0 <= state < _TIME_ERROR)
    return ClockStatus(error_estimate, tai_offset_s * NS_PER_S)


def open_socket(address: Address, *, with_send_timestamps: bool = False) -> tuple[socket.socket, Any]:
    """Return a non-blocking UDP socket with kernel timestamps, and the resolved `address`.

    Raises `InputError` if the host is unknown or the system is not Linux.
    """
    if sys.platform != "linux":
        raise InputError("the STAMP probe needs Linux's packet timestamps; run it on Linux")
    try:
        family, *_, socket_address = min(socket.getaddrinfo(*address, type=socket.SOCK_DGRAM))
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot resolve {address.host!r} ({error}); use an IP address") from None
    udp_socket = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    flags = _RECEIVE_TIMESTAMPS | _SEND_TIMESTAMPS * with_send_timestamps
    udp_socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPING, flags)
    udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER_BYTES)
    return udp_socket, socket_address


def get_timestamp_ns(ancillary_data: Iterable[tuple[int, int, bytes]]) -> int:
    """Return the kernel's Unix timestamp of a packet or, if it has none, the current time."""
    for level, message_type, data in ancillary_data:
        if message_type == _SO_TIMESTAMPING and level == socket.SOL_SOCKET:
            seconds, nanoseconds = _TIMESPEC.unpack_from(data)
            return int(seconds * NS_PER_S + nanoseconds)
    return time.time_ns()


def read_send_timestamp_ns(udp_socket: socket.socket, earliest_ns: int) -> int:
    """Return when the kernel queued the packet just sent, or `earliest_ns` if it has not yet done so."""
    try:
        while True:
            sent_ns = get_timestamp_ns(udp_socket.recvmsg(0, ANCILLARY_BYTES, socket.MSG_ERRQUEUE)[1])
            if earliest_ns <= sent_ns <= time.time_ns():
                return sent_ns
    except BlockingIOError:
        return earliest_ns


def read_wall_clock_offset_ns() -> int:
    """Return the wall clock minus the time since boot. It changes only when the wall clock is stepped."""
    while True:
        before_ns, wall_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME), time.time_ns()
        if time.clock_gettime_ns(time.CLOCK_BOOTTIME) - before_ns < 100_000:  # Not preempted in between.
            return wall_ns - before_ns
