"""A STAMP sender for many reflectors on one thread.

The kernel timestamps each packet in both directions, so a late wake-up of this thread adds no delay.
"""

import socket
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from math import nan
from threading import Event
from typing import Any

from airtakt.adapters.probe import kernel, stamp
from airtakt.wire.address import Address

MAX_QUEUED_PACKETS = 1_000_000
"""Sending pauses while this many results are not collected."""
CLOCK_STEP_NS = 500_000
ONE_WAY_TOLERANCE_NS = 1_000_000
MAX_REPLIES_PER_READ = 1_024
STARTUP_DELAY_S = 0.05
"""The kernel enables receive timestamps asynchronously."""


@dataclass(slots=True)
class ProbeCycle:
    """One packet to each reflector. Lists are indexed by reflector; a delay is NaN without a reply."""

    sequence: int
    round_trip_s: list[float]
    forward_s: list[float]
    """Also NaN unless both clocks are synchronized."""
    missing_count: int
    sent_ns: list[int] = field(default_factory=list)
    wire_timestamps: list[int] = field(default_factory=list)
    clock_steps_ns: int = 0
    """The sum of the wall clock's steps since the sender started."""


@dataclass(slots=True)
class _Session:
    udp_socket: socket.socket
    socket_address: Any


class StampSender:
    """Sends a cycle every `period_s`, and completes it once every reply or `timeout_s` has arrived."""

    def __init__(
        self, reflectors: Sequence[Address], period_s: float, timeout_s: float, packet_bytes: int, dscp: int
    ) -> None:
        """Open one socket per reflector; `run_until` closes them. Raises `InputError` or `OSError`."""
        self.completed_cycles: deque[ProbeCycle] = deque()
        """In order of sending. Another thread may pop from the left."""
        self._period_s, self._timeout_ns = period_s, round(timeout_s * stamp.NS_PER_S)
        self._padding = stamp.make_request_padding(packet_bytes)
        self._open_cycles: dict[int, ProbeCycle] = {}
        self._sessions: list[_Session] = []
        self._next_sequence = 0
        with ExitStack() as stack:
            for address in reflectors:
                udp_socket, socket_address = kernel.open_socket(address, with_send_timestamps=True)
                stack.enter_context(udp_socket)
                if udp_socket.family == socket.AF_INET6:
                    udp_socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, dscp << 2)
                else:
                    udp_socket.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, dscp << 2)
                self._sessions.append(_Session(udp_socket, socket_address))
            self._sockets = stack.pop_all()
        self._clock = kernel.read_clock_status()
        self._initial_offset_ns = self._offset_ns = kernel.read_wall_clock_offset_ns()

    def run_until(self, stop_event: Event) -> None:
        """Probe until `stop_event` is set, then wait for the outstanding replies."""
        with self._sockets:
            due_s = time.monotonic() + STARTUP_DELAY_S
            while not stop_event.wait(min(due_s - time.monotonic(), self._timeout_ns / stamp.NS_PER_S)):
                self._collect_replies()
                if (now_s := time.monotonic()) < due_s:
                    continue
                if len(self.completed_cycles) * len(self._sessions) < MAX_QUEUED_PACKETS:
                    self._send_cycle()
                due_s += self._period_s
                if due_s < now_s + self._period_s / 2:  # Missed cycles are skipped, not sent in a burst.
                    due_s = now_s + self._period_s
            while self._open_cycles:
                time.sleep(min(self._period_s, STARTUP_DELAY_S))
                self._collect_replies()

    def _send_cycle(self) -> None:
        count, sequence = len(self._sessions), self._next_sequence
        cycle = self._open_cycles[sequence] = ProbeCycle(sequence, [nan] * count, [nan] * count, count)
        cycle.clock_steps_ns = self._offset_ns - self._initial_offset_ns
        self._next_sequence = (sequence + 1) % 2**32
        self._clock = kernel.read_clock_status()
        for session in self._sessions:
            sent_ns = time.time_ns()
            timestamp = stamp.encode_timestamp(sent_ns)
            request = stamp.encode_request(sequence, timestamp, self._clock.error_estimate, self._padding)
            with suppress(OSError):  # No route or a full queue: the packet is lost.
                session.udp_socket.sendto(request, session.socket_address)
                sent_ns = kernel.read_send_timestamp_ns(session.udp_socket, sent_ns)
            cycle.sent_ns.append(sent_ns)
            cycle.wire_timestamps.append(timestamp)

    def _collect_replies(self) -> None:
        now_ns = time.time_ns()  # Before reading, so that a reply that has arrived by now is counted.
        for index, session in enumerate(self._sessions):
            self._read_replies(index, session)
        if abs((offset_ns := kernel.read_wall_clock_offset_ns()) - self._offset_ns) > CLOCK_STEP_NS:
            self._offset_ns = offset_ns
            self._open_cycles.clear()  # Their delays can include the step, so their time is unobserved.
        while cycle := next(iter(self._open_cycles.values()), None):
            if cycle.missing_count and now_ns < cycle.sent_ns[-1] + self._timeout_ns:
                break
            self.completed_cycles.append(self._open_cycles.pop(cycle.sequence))

    def _read_replies(self, index: int, session: _Session) -> None:
        for _ in range(MAX_REPLIES_PER_READ):
            try:
                packet, ancillary_data, _, _ = session.udp_socket.recvmsg(64, kernel.ANCILLARY_BYTES)
            except BlockingIOError:
                return
            reply = stamp.decode_reply(packet)
            cycle = self._open_cycles.get(reply.sender_sequence) if reply else None
            if reply and cycle and reply.sender_timestamp == cycle.wire_timestamps[index]:
                cycle.wire_timestamps[index] = -1  # A duplicate no longer matches.
                cycle.missing_count -= 1
                self._record_delays(cycle, index, reply, kernel.get_timestamp_ns(ancillary_data))

    def _record_delays(
        self, cycle: ProbeCycle, index: int, reply: stamp.StampReply, received_ns: int
    ) -> None:
        sent_ns, flags = cycle.sent_ns[index], reply.error_estimate
        arrival_ns = stamp.decode_timestamp_ns(reply.received_timestamp, flags, sent_ns)
        residence_ns = stamp.decode_timestamp_ns(reply.sent_timestamp, flags, sent_ns) - arrival_ns
        round_trip_ns = received_ns - sent_ns
        if 0 <= residence_ns <= round_trip_ns:
            round_trip_ns -= residence_ns
        cycle.round_trip_s[index] = round_trip_ns / stamp.NS_PER_S
        if flags & self._clock.error_estimate & stamp.SYNCHRONIZED_FLAG:
            forward_ns = (
                arrival_ns - sent_ns - self._clock.tai_offset_ns * bool(flags & stamp.PTP_FORMAT_FLAG)
            )
            if -ONE_WAY_TOLERANCE_NS <= forward_ns <= round_trip_ns + ONE_WAY_TOLERANCE_NS:
                cycle.forward_s[index] = min(max(forward_ns, 0), round_trip_ns) / stamp.NS_PER_S
