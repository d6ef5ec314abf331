"""A stateless STAMP reflector."""

import selectors
import socket
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from threading import Event
from typing import Self

from airtakt.adapters.probe import kernel, stamp
from airtakt.core.errors import InputError
from airtakt.wire.address import Address

POLL_INTERVAL_S = 0.2
MAX_PACKETS_PER_POLL = 64
TOTAL_RATE_FACTOR = 5
"""All senders together get this many times the rate of one."""

_IP_PKTINFO, _IP_RECVTTL = 8, 12  # From <linux/in.h>.
_RECEIVE_OPTIONS = {
    socket.AF_INET: (socket.IPPROTO_IP, (_IP_PKTINFO, _IP_RECVTTL, socket.IP_RECVTOS)),
    socket.AF_INET6: (
        socket.IPPROTO_IPV6,
        (socket.IPV6_V6ONLY, socket.IPV6_RECVPKTINFO, socket.IPV6_RECVHOPLIMIT, socket.IPV6_RECVTCLASS),
    ),
}
_TTL_MESSAGES = {(socket.IPPROTO_IP, socket.IP_TTL), (socket.IPPROTO_IPV6, socket.IPV6_HOPLIMIT)}


class RateLimiter:
    """Limits the packets in each second of arrival time, per host and in total."""

    def __init__(self, max_rate_hz: int) -> None:
        self._max_rate_hz = max_rate_hz
        self._second = self._total_count = 0
        self._count_by_host: dict[str, int] = {}

    def admit_packet(self, host: str, received_ns: int) -> bool:
        """Count a packet and return True, unless it exceeds a limit."""
        if (second := received_ns // stamp.NS_PER_S) != self._second:
            self._second, self._total_count, self._count_by_host = second, 0, {}
        host_count = self._count_by_host.get(host, 0)
        if host_count >= self._max_rate_hz or self._total_count >= TOTAL_RATE_FACTOR * self._max_rate_hz:
            return False
        self._count_by_host[host] = host_count + 1
        self._total_count += 1
        return True


class Reflector:
    """Answers test packets with the same size and DSCP. Use it as a context manager."""

    def __init__(self, addresses: Sequence[Address], max_rate_hz: int) -> None:
        """Bind `addresses`, each with the limit `max_rate_hz` per sending host. Raises `InputError`."""
        self.counts = Counter(reflected=0, invalid=0, rate_limited=0, send_failed=0)
        self.addresses: list[Address] = []
        with ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            for address in addresses:
                listener, socket_address = kernel.open_socket(address)
                stack.enter_context(listener)
                level, options = _RECEIVE_OPTIONS[listener.family]
                for option in options:
                    listener.setsockopt(level, option, 1)
                try:
                    listener.bind(socket_address)
                except OSError as error:
                    raise InputError(
                        f"cannot listen on {address} ({error.strerror}); set --listen to a local address "
                        "and a free port, above 1023 without CAP_NET_BIND_SERVICE"
                    ) from None
                self._selector.register(listener, selectors.EVENT_READ, (listener, RateLimiter(max_rate_hz)))
                self.addresses.append(Address(address.host, listener.getsockname()[1]))
            self._resources = stack.pop_all()

    def serve_until(self, stop_event: Event) -> None:
        """Answer packets until `stop_event` is set."""
        while not stop_event.is_set():
            ready = self._selector.select(POLL_INTERVAL_S)
            error_estimate = kernel.read_clock_status().error_estimate
            for key, _ in ready:
                listener, limiter = key.data
                self._reflect_packets(listener, limiter, error_estimate)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def _reflect_packets(self, listener: socket.socket, limiter: RateLimiter, error_estimate: int) -> None:
        for _ in range(MAX_PACKETS_PER_POLL):
            try:
                request, ancillary_data, _, sender = listener.recvmsg(2**16, kernel.ANCILLARY_BYTES)
            except BlockingIOError:
                return
            received_ns = kernel.get_timestamp_ns(ancillary_data)
            if not stamp.is_request(request):
                self.counts["invalid"] += 1
            elif not limiter.admit_packet(sender[0], received_ns):
                self.counts["rate_limited"] += 1
            else:
                ttl, reply_options = _parse_ip_options(ancillary_data)
                reply = stamp.encode_reply(request, received_ns, error_estimate, ttl)
                stamp.set_sent_timestamp(reply, time.time_ns())
                try:
                    listener.sendmsg([reply], reply_options, 0, sender)
                    self.counts["reflected"] += 1
                except OSError:
                    self.counts["send_failed"] += 1


def _parse_ip_options(
    ancillary_data: list[tuple[int, int, bytes]],
) -> tuple[int, list[tuple[int, int, bytes]]]:
    """Return a request's TTL, and the options that give the reply its traffic class and local address."""
    ttl, reply_options = 255, []
    for level, message_type, data in ancillary_data:
        if (level, message_type) in _TTL_MESSAGES:
            ttl = int.from_bytes(data, sys.byteorder)
        elif (level, message_type) == (socket.IPPROTO_IP, _IP_PKTINFO):
            reply_options.append((level, message_type, bytes(4) + data[4:]))  # Any interface.
        elif level != socket.SOL_SOCKET:
            reply_options.append((level, message_type, data))
    return ttl, reply_options
