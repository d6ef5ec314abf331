"""Tracks the requests of one ping invocation, and emits each at most once, in sequence order."""

from dataclasses import dataclass, field
from math import inf, isnan, nan

import numpy as np

from airtakt.adapters.parsers.context import REPEATED, ParseContext
from airtakt.core.arrays import Floats

DEFAULT_PERIOD_S = 1.0
SEQUENCE_MODULUS = 2**16
HALF_RANGE = SEQUENCE_MODULUS // 2
TIMESTAMP_TOLERANCE_S = 1.5
"""The largest error of a send time, since a prefix may have a resolution of one second."""
MIN_SPACING_S = 1e-6
MIN_WRAP_S = 10.0
"""No ping uses up its sequence numbers faster."""

LATE_REPLY = "reply after --lateness"
IN_FLIGHT = "still in flight"


@dataclass
class PingTarget:
    """One host. Its consecutive runs form one flow."""

    host_name: str
    label: str
    run: "PingRun | None" = None
    next_sequence: int | None = None
    next_sent_s: float = nan
    offsets_by_run: dict[tuple[float, str], int] = field(default_factory=dict)
    """Each run's sequence offset, so that a run that the file contains twice gets the same numbers."""


class PingRun:
    """The requests of one invocation, keyed by unwrapped sequence number.

    A reply or a `no answer yet` line gives a send time. The other send times are interpolated.
    """

    def __init__(self, target: PingTarget, context: ParseContext, period_s: float | None) -> None:
        self.first_number: int | None = None
        """The number of the first request, if a header or a summary implies it."""
        self.lowest_number = self.highest_number = self.last_unsent_number = -1
        self.reply_count = self.error_reply_count = 0
        self.has_header = self.is_unnumbered = False
        self.summary_period_s = nan
        self.first_timestamp_s = self._clock_s = self._highest_s = nan
        self._target, self._context, self._configured_period_s = target, context, period_s
        self._delays_s: dict[int, float] = {}
        """The pending requests. NaN: unanswered."""
        self._sent_s: dict[int, float] = {}
        self._first_sent: tuple[int, float] | None = None
        self._first_failure: tuple[int, float] | None = None
        self._last_failure = self._last_reply = (-1, nan)
        self._initial_delays_s: dict[int, float] = {}
        self._expired_numbers: set[int] = set()
        self._emitted_number, self._emitted_sent_s = -1, -inf
        self._offset: int | None = None

    @property
    def pending_count(self) -> int:
        """The number of requests that have not been emitted."""
        return len(self._delays_s)

    def estimate_period_s(self) -> float:
        """Return the configured or measured request interval, or NaN if the output does not show it."""
        candidates_s = [self._configured_period_s or nan]
        if self._first_sent and self._sent_s:
            candidates_s.append(_compute_slope(self._first_sent, next(reversed(self._sent_s.items()))))
        candidates_s.append(self.summary_period_s)
        if self._first_failure:
            candidates_s.append(_compute_slope(self._first_failure, self._last_failure))
        return next((period_s for period_s in candidates_s if period_s > 0), nan)

    def unwrap_sequence(self, sequence: int, timestamp_s: float, delay_s: float) -> int | None:
        """Return the number in this run of a printed `sequence`, or None if it starts another run."""
        if self.highest_number < 0:
            return sequence
        step = (sequence - self.highest_number + HALF_RANGE) % SEQUENCE_MODULUS - HALF_RANGE
        if step == 1 and not timestamp_s - self._highest_s > MIN_WRAP_S:
            return self.highest_number + 1
        is_reply = not isnan(delay_s)
        elapsed_s = timestamp_s - (delay_s if is_reply else 0) - self._highest_s
        expected_step = elapsed_s / self.estimate_period_s()
        if expected_step > HALF_RANGE / 2:  # The counter may have wrapped during an outage.
            # A restart or a suspended process is likelier than a wrap that ends at these numbers.
            wrapped_step = step + SEQUENCE_MODULUS * round((expected_step - step) / SEQUENCE_MODULUS)
            if abs(wrapped_step / expected_step - 1) < (0.01 if sequence <= 1 or step == 1 else 0.5):
                return self.highest_number + wrapped_step
        if step > 0:
            is_restart = step > 100 and step > (1.25 if sequence <= 1 else 20) * expected_step >= 0
        else:
            is_restart = is_reply and (
                elapsed_s > TIMESTAMP_TOLERANCE_S
                or self._initial_delays_s.get(self.highest_number + step, delay_s) != delay_s
            )
        return None if is_restart or self.highest_number + step < 0 else self.highest_number + step

    def add_next_reply(self, sequence: int, timestamp_s: float, delay_s: float) -> bool:
        """Record a reply and return True if it directly follows the previous one; a fast `add_reply`."""
        number = self.highest_number + 1
        if sequence != number % SEQUENCE_MODULUS or number <= 1:
            return False
        if 0 < timestamp_s - self._clock_s < MIN_WRAP_S:
            self._sent_s[number] = self._highest_s = timestamp_s - delay_s
            self._clock_s = timestamp_s
        elif not (isnan(timestamp_s) and isnan(self._clock_s)):
            return False
        self.reply_count += 1
        self.highest_number, self._last_reply, self._delays_s[number] = number, (number, delay_s), delay_s
        return True

    def add_reply(self, number: int, timestamp_s: float, delay_s: float) -> None:
        """Record a reply. Count it as skipped if it is a duplicate or its request has expired."""
        if number <= self.highest_number and not self._accept_reordered_reply(number):
            return
        excess_s = timestamp_s - delay_s - self._highest_s - self.estimate_period_s()
        if number == self.highest_number + 1 and abs(excess_s) > MIN_WRAP_S:
            self._first_sent = None  # The clock stepped or ping was suspended, so measure the period anew.
        self.reply_count += 1
        self._delays_s[number] = delay_s
        if number > self._last_reply[0]:
            self._last_reply = number, delay_s
        if number <= 1:
            self._initial_delays_s[number] = delay_s
        self._add_send_time(number, timestamp_s - delay_s, timestamp_s)
        self._update_range(number, timestamp_s - delay_s)

    def add_outstanding(self, number: int, timestamp_s: float) -> None:
        """Record a request that was unanswered when the next one was sent, at `timestamp_s`."""
        if number > self._emitted_number:
            self._delays_s.setdefault(number, nan)
            if number + 1 not in self._sent_s:
                self._add_send_time(number + 1, timestamp_s, timestamp_s)
            self._update_range(number, timestamp_s)

    def add_failure(self, number: int, timestamp_s: float) -> None:
        """Record a request whose failure was printed at `timestamp_s`, an unknown time after it was sent."""
        if number <= self._emitted_number:
            return
        self._delays_s.setdefault(number, nan)
        if self.is_unnumbered and self._clock_s <= timestamp_s:
            # Windows sends a request only after the outcome of the previous one.
            earliest_s = self._highest_s + (self._configured_period_s or DEFAULT_PERIOD_S)
            self._sent_s[number] = min(max(earliest_s, self._clock_s), timestamp_s)
        elif not isnan(timestamp_s):
            self._last_failure = number, timestamp_s
            self._first_failure = self._first_failure or self._last_failure
        self._advance_clock(timestamp_s)
        self._update_range(number, self._sent_s.get(number, timestamp_s))

    def add_send_error(self) -> None:
        """Record that the next request failed locally. A later line or the summary normally confirms it."""
        self.last_unsent_number = max(
            self.last_unsent_number + 1, self.highest_number + 1, self.first_number or 0
        )

    def extend_to(self, last_number: int) -> None:
        """Record the requests up to `last_number` that no line mentions as unanswered."""
        start = max(self.highest_number + 1, self.first_number or 0)
        for number in _limit_range(start, last_number + 1):
            self._delays_s[number] = nan
            self._update_range(number, nan)

    def discard_in_flight(self) -> None:
        """Discard the last unanswered requests if they were sent within two round trips of the end."""
        last_number, last_delay_s = self._last_reply
        if (self.highest_number - last_number) * self.estimate_period_s() <= 2 * last_delay_s:
            numbers = [number for number in self._delays_s if number > last_number]
            self._context.skip(IN_FLIGHT, len(numbers))
            for number in numbers:
                del self._delays_s[number]

    def emit_packets(
        self, *, reorder_count: int = 0, timeout_s: float | None = None, start_s: float
    ) -> Floats:
        """Remove settled requests, and return their sequence numbers, send times and delays as three rows.

        The newest `reorder_count` requests remain. With `timeout_s`, so do all from the first unanswered one
        that is younger than that. A run without timestamps starts at `start_s` (NaN: at time 0).
        """
        if not self._delays_s:
            return np.zeros((3, 0))
        if self._emitted_number < 0 and self.first_number is not None:
            # No earlier packet delimits leading losses as a sequence gap, so they need rows.
            self._delays_s |= dict.fromkeys(_limit_range(self.first_number, self.lowest_number), nan)
        numbers, delays_s = _sort_items(self._delays_s)
        period_s = self.estimate_period_s()
        period_s = DEFAULT_PERIOD_S if isnan(period_s) else period_s
        sent_s = self._estimate_send_times_s(numbers, period_s, start_s)
        is_pending = numbers > self.highest_number - reorder_count
        if timeout_s is not None:
            clock_s = sent_s[-1] + period_s if isnan(self._clock_s) else self._clock_s
            # Until the period is known, the first request's send time may be extrapolated too far back.
            age_s = clock_s - np.fmax(sent_s, self.first_timestamp_s if self._emitted_number < 0 else nan)
            age_s[age_s < -TIMESTAMP_TOLERANCE_S - period_s] = inf  # The clock was set back.
            follows_gap = (
                np.diff(numbers, prepend=self._emitted_number if self._emitted_number >= 0 else inf) > 1
            )
            is_pending |= (np.isnan(delays_s) & (age_s <= timeout_s)) | (
                follows_gap & (age_s + period_s <= timeout_s)
            )
        count = int(is_pending.argmax()) if is_pending.any() else len(numbers)
        if not count:
            return np.zeros((3, 0))
        self._remove_emitted(numbers[:count], delays_s[:count], float(sent_s[count - 1]))
        offset = self._get_offset(int(numbers[0]))
        self._target.next_sequence = max(self._target.next_sequence or 0, self._emitted_number + offset + 1)
        self._target.next_sent_s = self._emitted_sent_s + period_s
        return np.asarray([numbers + offset, sent_s, delays_s], float)[:, :count]

    def _accept_reordered_reply(self, number: int) -> bool:
        if number > self._emitted_number and isnan(self._delays_s.get(number, nan)):
            return True
        is_late = number in self._expired_numbers
        self.reply_count += is_late
        self._context.skip(LATE_REPLY if is_late else REPEATED)
        return False

    def _add_send_time(self, number: int, sent_s: float, timestamp_s: float) -> None:
        # Of the lines with one whole-second timestamp, only the first was printed close to it.
        if timestamp_s != self._clock_s or timestamp_s % 1:
            if isnan(timestamp_s):
                return
            self._sent_s[number] = sent_s
            self._first_sent = self._first_sent or (number, sent_s)
            self._advance_clock(timestamp_s)

    def _advance_clock(self, timestamp_s: float) -> None:
        if isnan(self._clock_s):
            self.first_timestamp_s = timestamp_s
        if not isnan(timestamp_s):
            self._clock_s = timestamp_s

    def _update_range(self, number: int, time_s: float) -> None:
        if number > self.highest_number:
            self.highest_number, self._highest_s = number, time_s
        if not 0 <= self.lowest_number <= number:
            self.lowest_number = number

    def _estimate_send_times_s(self, numbers: Floats, period_s: float, start_s: float) -> Floats:
        known = self._sent_s
        if not known:
            if self._emitted_number >= 0:
                known = {self._emitted_number: self._emitted_sent_s}
            elif self._first_failure:
                known = dict([self._first_failure])
            else:
                known = {int(numbers[0]): numbers[0] * period_s if isnan(start_s) else start_s}
        known_numbers, known_s = _sort_items(known)
        beyond_counts = numbers - numbers.clip(known_numbers[0], known_numbers[-1])
        sent_s = np.interp(numbers, known_numbers, known_s) + beyond_counts * period_s
        # Send times must increase with the numbers, or reordering would appear as loss. A larger decrease
        # is a clock step.
        spacing_s = MIN_SPACING_S * np.arange(1, len(numbers) + 1)
        ordered_s = np.maximum(np.maximum.accumulate(sent_s - spacing_s), self._emitted_sent_s) + spacing_s
        correction_s = ordered_s - sent_s
        is_corrected = (correction_s > MIN_SPACING_S / 2) & (correction_s < TIMESTAMP_TOLERANCE_S)
        return np.asarray(np.where(is_corrected, ordered_s, sent_s))

    def _remove_emitted(self, numbers: Floats, delays_s: Floats, last_sent_s: float) -> None:
        last_number = self._emitted_number = int(numbers[-1])
        self._emitted_sent_s = last_sent_s
        if len(self._expired_numbers) > SEQUENCE_MODULUS:
            self._expired_numbers.clear()
        self._expired_numbers.update(numbers[np.isnan(delays_s)].astype(int).tolist())
        self._delays_s = {number: value for number, value in self._delays_s.items() if number > last_number}
        # The last known send time remains as the start of later interpolation.
        kept_from = max((number for number in self._sent_s if number <= last_number), default=0)
        self._sent_s = {number: value for number, value in self._sent_s.items() if number >= kept_from}

    def _get_offset(self, first_number: int) -> int:
        if self._offset is None:
            target = self._target
            self._offset = 0 if target.next_sequence is None else target.next_sequence - first_number
            if not isnan(self.first_timestamp_s):
                # Different runs may start within the same whole second.
                key = self.first_timestamp_s, "" if self.first_timestamp_s % 1 else str(self._last_reply)
                self._offset = target.offsets_by_run.setdefault(key, self._offset)
        return self._offset


def _compute_slope(first: tuple[int, float], last: tuple[int, float]) -> float:
    return (last[1] - first[1]) / (last[0] - first[0]) if last[0] != first[0] else nan


def _limit_range(start: int, stop: int) -> list[int]:
    """Return the range, or for a long one its beginning and its last number, which delimit a sequence gap."""
    numbers = range(start, stop)
    return [*numbers[:-1][:SEQUENCE_MODULUS], *numbers[-1:]]


def _sort_items(values: dict[int, float]) -> tuple[Floats, Floats]:
    keys = np.fromiter(values, float, len(values))
    order = keys.argsort(kind="stable")
    return keys[order], np.fromiter(values.values(), float, len(values))[order]
