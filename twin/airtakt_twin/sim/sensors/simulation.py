"""Long simulations of the sensors alone, against the same `Fleet` that the daemon uses."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.errors import InputError
from airtakt.core.sensors.classes import DEFAULT_CLASS, Estimator, Rule
from airtakt.core.sensors.fleet import Fleet
from airtakt.core.sensors.summary import summarise
from airtakt.core.telemetry import MAX_DURATION_S, MAX_TIME_S, Deliveries
from airtakt_twin.scenario.sensors import SensorSettings
from airtakt_twin.sim.sensors.queues import send_by_paper, send_by_table
from airtakt_twin.sim.sensors.sampling import draw_gains_lin, draw_gaps_s

WARM_UP_PACKETS = 100_000
_MIN_WARM_UP_PACKETS_PER_SENSOR = 20
_BATCH_PACKETS = (200, 20_000)
_CORRELATED_PACKETS = 2**25
"""Block size for drawing correlated inter-arrival times; bounds memory use."""


class SampleBatch(NamedTuple):
    """Simulated samples, with one row per sensor."""

    gap_s: Floats
    gain_lin: Floats
    queue_delay_s: Floats
    power_w: Floats
    finish_s: Floats


class SensorSimulation:
    """Sensors that report deliveries in batches to a fleet that refits between batches.

    With `trace_gaps_s`, each sensor replays those inter-arrival times cyclically from a random offset. Raises
    `InputError` if `settings.count` is 0.
    """

    def __init__(self, settings: SensorSettings, seed: int, trace_gaps_s: Floats | None = None) -> None:
        if not settings.count:
            raise InputError("the scenario has no sensors (sensors.count=0); increase sensors.count")
        self.settings = settings
        self.fleet = Fleet()
        self.fleet.set_classes([settings.to_sensor_class()])
        self._names = settings.names
        self.fleet.set_sensors(dict.fromkeys(self._names, DEFAULT_CLASS))
        self.group = self.fleet.groups[DEFAULT_CLASS]
        self._gap_rng, self._gain_rng = np.random.default_rng(seed).spawn(2)
        self._trace_gaps_s = trace_gaps_s
        self._trace_offsets = self._gap_rng.integers(2**31, size=(settings.count, 1))
        self._clock_s, self._finish_s, self._backlog = np.zeros((3, settings.count))

    def run_warm_up(self) -> list[SampleBatch]:
        """Run the warm-up from an empty state, submit the tail summaries, and return the batches."""
        batches = list(self.run(max(WARM_UP_PACKETS, _MIN_WARM_UP_PACKETS_PER_SENSOR * self.settings.count)))
        if batches:
            gaps_s = np.hstack([batch.gap_s for batch in batches])
            summaries = summarise(gaps_s, local_models=self.settings.estimator != Estimator.POOLED)
            self.fleet.exchange_tails(self._names, summaries)
        return batches

    def run(self, packets: int) -> Iterator[SampleBatch]:
        """Yield batches for `packets` packets, rounded up to a multiple of the sensor count.

        Stops early if a queuing delay or clock exceeds its range.
        """
        for gaps_s in self._iter_gap_batches(-(-packets // self.settings.count)):
            batch = self._send_samples(gaps_s)
            sampled_s = self._clock_s[:, None] + np.cumsum(gaps_s, axis=1)
            self._clock_s = sampled_s[:, -1]
            if batch.finish_s.max() > MAX_DURATION_S or self._clock_s.max() > MAX_TIME_S - MAX_DURATION_S:
                return
            deliveries = Deliveries(
                device=np.arange(len(gaps_s)).repeat(gaps_s.shape[1]),
                sampled_s=sampled_s.ravel(),
                delivered_s=(sampled_s + batch.finish_s).ravel(),
                queue_delay_s=batch.queue_delay_s.ravel(),
                power_w=batch.power_w.ravel(),
                gain_lin=batch.gain_lin.ravel(),
            )
            self.fleet.deliver(self._names, deliveries)
            self.fleet.fit_due_tables()
            yield batch

    def _send_samples(self, gaps_s: Floats) -> SampleBatch:
        gains_lin = draw_gains_lin(self.settings, self._gain_rng, (len(gaps_s), gaps_s.shape[1]))
        out = np.empty((3, *gaps_s.shape))
        if self.settings.rule == Rule.PAPER:
            limit = self.settings.age_cost_limit
            send_by_paper(self.group.paper_rule, limit, self._backlog, gaps_s, gains_lin, self._finish_s, out)
        else:
            send_by_table(self.group.table, gaps_s, gains_lin, self._finish_s, out)
        return SampleBatch(gaps_s, gains_lin, *out)

    def _iter_gap_batches(self, sample_count: int) -> Iterator[Floats]:
        """Yield batches of increasing size, so that the initial table is replaced early."""
        sensor_count = self.settings.count
        drawn_s: Floats = np.empty((sensor_count, 0))
        while sample_count:
            packets = np.clip(self.group.counters.deliveries / 4, *_BATCH_PACKETS)
            width = min(max(int(packets // sensor_count), 1), sample_count)
            if not drawn_s.size:
                prefetch_count = min(max(_CORRELATED_PACKETS // sensor_count, width), sample_count)
                drawn_s = self._draw_gaps_s(prefetch_count if self.settings.hurst > 0.5 else width)
            gaps_s, drawn_s = drawn_s[:, :width].copy(), drawn_s[:, width:]
            sample_count -= gaps_s.shape[1]
            yield gaps_s

    def _draw_gaps_s(self, sample_count: int) -> Floats:
        if self._trace_gaps_s is None:
            return draw_gaps_s(self.settings, self._gap_rng, (self.settings.count, sample_count))
        self._trace_offsets += sample_count
        return self._trace_gaps_s[
            (self._trace_offsets + np.arange(-sample_count, 0)) % len(self._trace_gaps_s)
        ]
