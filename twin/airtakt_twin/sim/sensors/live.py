"""Sensors simulated in lockstep with the twin, with transmit power from a controller."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from airtakt.core.arrays import Floats, Ints
from airtakt.core.sensors import rules
from airtakt.core.sensors.allocation import Allocation, Samples, TableOffer, apply_rule
from airtakt.core.sensors.classes import Rule
from airtakt.core.sensors.group import FIRST_FIT_SAMPLES
from airtakt.core.telemetry import Deliveries, Telemetry
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.sensors.sampling import draw_gains_lin, draw_gaps_s

_GAP_BUFFER_SIZE = 2**18
_FIT_PATIENCE_S = 5.0


class Allocator(Protocol):
    """A `Fleet`, or a daemon behind a `SensorClient`."""

    def allocate(self, sensors: Sequence[str], samples: Samples) -> Allocation:
        """Return the power in watts for each sample."""

    def power_table(self) -> TableOffer:
        """Return the active table of the default class."""


class LiveSensors:
    """Simulated sensors; `allocator` must already contain `settings.inventory` and its class.

    They fetch the table once per `advance` and apply it locally. `Rule.PAPER` has no table, so they request
    each sample's power. They start at time 0, or at the latest time that yields enough samples for a first
    fit by `first_report_s`.
    """

    def __init__(
        self, settings: SensorSettings, allocator: Allocator, seed: int, first_report_s: float = 0.0
    ) -> None:
        self._settings = settings
        self._allocator = allocator
        self._names = settings.names
        self._link = settings.to_sensor_class().link
        self._rng = np.random.default_rng(seed)
        self._gaps_s = np.empty((settings.count, max(_GAP_BUFFER_SIZE // max(settings.count, 1), 16)))
        self._gap_cursors = np.full(settings.count, self._gaps_s.shape[1])
        # The next three arrays describe each sensor's next sample.
        self._gap_s = self._take_next_gaps_s(np.arange(settings.count))
        warm_up_s = settings.mean_gap_s * (2 + 1.2 * FIRST_FIT_SAMPLES / max(settings.count, 1))
        self._sampled_s = self._gap_s + max(first_report_s - warm_up_s, 0)
        self._queue_s = np.zeros(settings.count)
        self._in_flight = Deliveries()
        self._delivery_counts = np.zeros(settings.count, int)

    def advance(self, until_s: float) -> Deliveries:
        """Simulate until `until_s` and return the new deliveries. Their `device` indexes `settings.names`."""
        table = None
        parts = [self._in_flight]
        while len(ready := np.flatnonzero(self._sampled_s + self._queue_s <= until_s)):
            gain_lin = draw_gains_lin(self._settings, self._rng, (1, len(ready)))[0]
            samples = Samples(queue_delay_s=self._queue_s[ready], gain_lin=gain_lin, gap_s=self._gap_s[ready])
            if self._settings.rule == Rule.PAPER:
                allocation = self._allocator.allocate([self._names[index] for index in ready], samples)
            else:
                table = table or self._allocator.power_table().table
                allocation = apply_rule(table, samples)
            parts.append(self._send_samples(ready, samples, allocation.power_w))
        sent = Deliveries.join(parts)
        self._in_flight = sent.take(sent.delivered_s > until_s)
        delivered = sent.take(sent.delivered_s <= until_s)
        self._delivery_counts += np.bincount(delivered.device, minlength=len(self._names))
        return delivered

    def await_first_fit(self) -> None:
        """Block until the daemon has fitted its first table or a timeout, if enough samples were delivered.

        A twin that runs faster than real time would otherwise use the initial table for minutes of simulated
        time.
        """
        if (
            self._settings.rule == Rule.PAPER
            or np.maximum(self._delivery_counts - 1, 0).sum() < FIRST_FIT_SAMPLES
        ):
            return
        deadline_s = time.monotonic() + _FIT_PATIENCE_S
        while not self._allocator.power_table().version and time.monotonic() < deadline_s:
            time.sleep(0.05)

    def add_deliveries(self, batch: Telemetry) -> Telemetry:
        """Return `batch` with the sensor deliveries up to its watermark added."""
        deliveries = self.advance(batch.complete_until_s)
        deliveries = replace(deliveries, device=deliveries.device + len(batch.names))
        return replace(batch, names=batch.names + self._names, deliveries=deliveries)

    def _send_samples(self, sensors: Ints, samples: Samples, power_w: Floats) -> Deliveries:
        finish_s = samples.queue_delay_s + rules.compute_airtime_s(self._link, samples.gain_lin, power_w)
        sampled_s = self._sampled_s[sensors]
        self._gap_s[sensors] = gap_s = self._take_next_gaps_s(sensors)
        self._sampled_s[sensors] += gap_s
        self._queue_s[sensors] = rules.compute_next_queue_delay_s(finish_s, gap_s)
        return Deliveries(
            device=sensors,
            sampled_s=sampled_s,
            delivered_s=sampled_s + finish_s,
            queue_delay_s=samples.queue_delay_s,
            power_w=power_w,
            gain_lin=samples.gain_lin,
        )

    def _take_next_gaps_s(self, sensors: Ints) -> Floats:
        buffer_length = self._gaps_s.shape[1]
        if len(exhausted := sensors[self._gap_cursors[sensors] == buffer_length]):
            self._gaps_s[exhausted] = draw_gaps_s(self._settings, self._rng, (len(exhausted), buffer_length))
            self._gap_cursors[exhausted] = 0
        self._gap_cursors[sensors] += 1
        return np.asarray(self._gaps_s[sensors, self._gap_cursors[sensors] - 1])
