"""Turns the cycles of a STAMP sender into telemetry batches."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from airtakt.adapters.ingest.sequencing import BatchSequencer
from airtakt.adapters.ingest.transports import TransportState
from airtakt.adapters.parsers.context import ParseContext
from airtakt.adapters.probe.sender import ProbeCycle, StampSender
from airtakt.adapters.probe.stamp import NS_PER_S
from airtakt.adapters.settings import SourceSettings
from airtakt.core.arrays import Floats
from airtakt.core.formatting import format_names
from airtakt.core.telemetry import Direction, Packets, Telemetry, UnobservedSpans

BATCH_PERIOD_S = 0.2
MAX_JITTER_S = 0.002
"""A packet that is sent later than this, or than half a period, starts an unobserved span."""
NO_REPLY_AFTER_S = 1.0


class ProbeSource:
    """A `stamp://` source. It reports its state to `state` and its counts to `context`."""

    def __init__(self, settings: SourceSettings, context: ParseContext, state: TransportState) -> None:
        assert settings.period_s
        self._settings, self._context, self._state = settings, context, state
        self._period_s = settings.period_s
        self._devices = list(settings.reflectors)
        self._direction = settings.get_direction(Direction.ROUND_TRIP)
        self._sequencer = BatchSequencer(settings.display_name)
        self._cycle_count = self._lost_count = 0
        self._unobserved_s = 0.0
        self._last_sent_s = np.zeros((0, len(self._devices)))
        self._last_reply_s = np.zeros(len(self._devices))
        context.format = "stamp"

    def iter_batches(self, max_rows: int) -> Iterator[Telemetry]:
        """Probe until the state's stop event is set. A slow consumer does not delay the packets.

        Raises `InputError` if a host is unknown, and `OSError` if a socket cannot be opened.
        """
        settings, stop_event = self._settings, self._state.stop_event
        sender = StampSender(
            list(settings.reflectors.values()),
            self._period_s,
            settings.lateness_s,
            settings.packet_bytes,
            settings.dscp,
        )
        cycles, max_cycles = sender.completed_cycles, max(max_rows // (2 * len(self._devices)), 1)
        with ThreadPoolExecutor(1, thread_name_prefix="probe") as executor:
            sending = executor.submit(sender.run_until, stop_event)
            try:
                while not sending.done() or cycles:
                    if len(cycles) < max_cycles:
                        wait([sending], BATCH_PERIOD_S)
                    if cycles:
                        yield self._build_batch(
                            [cycles.popleft() for _ in range(min(len(cycles), max_cycles))]
                        )
            finally:
                stop_event.set()
        sending.result()
        if self._sequencer.has_started:
            yield self._sequencer.build_batch([], [], final=True)

    def _build_batch(self, cycles: list[ProbeCycle]) -> Telemetry:
        sent_s = np.array([np.subtract(cycle.sent_ns, cycle.clock_steps_ns) for cycle in cycles]) / NS_PER_S
        round_trip_s = np.array([cycle.round_trip_s for cycle in cycles])
        delays_s, has_offset = {self._direction: round_trip_s}, np.zeros(len(self._devices), bool)
        if self._direction != Direction.ROUND_TRIP:
            forward_s = np.array([cycle.forward_s for cycle in cycles])
            has_offset = (np.isnan(forward_s) & ~np.isnan(round_trip_s)).any(axis=0)
            # Without synchronized clocks, the round trip is the only bound on either direction.
            delays_s = {
                self._direction: np.fmin(forward_s, round_trip_s),
                Direction(1 - self._direction): round_trip_s - np.nan_to_num(forward_s),
            }
        cycle_index, device = np.indices(sent_s.shape).reshape(2, -1)
        packets = Packets(
            device=np.tile(device, len(delays_s)),
            direction=np.repeat(list(delays_s), sent_s.size),
            sequence=np.tile(self._cycle_count + cycle_index, len(delays_s)),
            sent_s=np.tile(sent_s.ravel(), len(delays_s)),
            delay_s=np.ravel(list(delays_s.values())),
        )
        spans = find_unobserved_spans(np.vstack([self._last_sent_s, sent_s]), self._period_s)
        self._cycle_count, self._last_sent_s = self._cycle_count + len(cycles), sent_s[-1:]
        self._update_status(sent_s, round_trip_s, spans, has_offset.nonzero()[0].tolist())
        return replace(self._sequencer.build_batch([packets], self._devices, sent_s[-1, 0]), unobserved=spans)

    def _update_status(
        self, sent_s: Floats, round_trip_s: Floats, spans: UnobservedSpans, unsynchronized_indices: list[int]
    ) -> None:
        is_lost, notes = np.isnan(round_trip_s), self._context.notes
        self._context.records += sent_s.size
        self._lost_count += int(is_lost.sum())
        self._unobserved_s += float((spans.end_s - spans.start_s).sum())
        notes["probe"] = (
            f"{self._lost_count:,} packets got no reply. The sender was not scheduled for "
            f"{self._unobserved_s:.3f} s, which is unobserved."
        )
        self._last_reply_s = np.maximum(self._last_reply_s, np.where(is_lost, 0, sent_s).max(axis=0))
        silent_indices = (sent_s[-1] - self._last_reply_s > NO_REPLY_AFTER_S).nonzero()[0].tolist()
        problems = {
            "no reply from": silent_indices,
            "clocks not synchronized, so round trips bound the one-way delays of": unsynchronized_indices,
        }
        self._state.unavailable_reason = "; ".join(
            f"{problem} {format_names([self._devices[index] for index in indices], 8)}"
            for problem, indices in problems.items()
            if indices
        )
        if unsynchronized_indices:
            notes["clock"] = "Where the clocks were not synchronized, round trips replaced one-way delays."


def find_unobserved_spans(sent_s: Floats, period_s: float) -> UnobservedSpans:
    """Return the disjoint intervals in which a packet was due and not sent.

    `sent_s` has one row per cycle and one column per reflector.
    """
    due_s = sent_s[:-1] + period_s
    is_late = sent_s[1:] - due_s > min(MAX_JITTER_S, period_s / 2)
    start_s, end_s = np.sort(due_s[is_late]), np.sort(sent_s[1:][is_late])
    is_first = start_s > np.append(-np.inf, end_s)[:-1]
    return UnobservedSpans(start_s=start_s[is_first], end_s=end_s[np.roll(is_first, -1)])
