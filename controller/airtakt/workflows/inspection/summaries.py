"""Per-device statistics over a whole capture, in bounded memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from airtakt.core.arrays import Floats, Ints, argsort_by_key_and_time, find_run_starts
from airtakt.core.sensors.age import compute_age_updates
from airtakt.core.state.availability import DIRECTIONS
from airtakt.core.state.network import RADIO_MEASURES
from airtakt.core.telemetry import Deliveries, Packets, Radio

MAX_DELAYS = 1_000_000
SUMMED_MEASURES = ("blocks", "block_errors")


class DelayStatistics:
    """Exact extremes for each flow, and percentiles of all delays or, past `MAX_DELAYS`, of a sample."""

    def __init__(self, device_count: int, packet_count: int) -> None:
        self._sampling_rate = MAX_DELAYS / max(packet_count, 1)
        self._rng = np.random.default_rng(0)
        self._min_delay_s, self._max_delay_s = np.full((2, device_count * DIRECTIONS), [[np.inf], [-np.inf]])
        self._arrived = np.zeros(device_count * DIRECTIONS, int)
        self._flows: list[Ints] = []
        self._delays_s: list[Floats] = []

    def add_packets(self, packets: Packets) -> None:
        """Accumulate the delays of the packets that arrived."""
        arrived = ~np.isnan(packets.delay_s)
        flow, delay_s = (packets.device * DIRECTIONS + packets.direction)[arrived], packets.delay_s[arrived]
        np.add.at(self._arrived, flow, 1)
        np.minimum.at(self._min_delay_s, flow, delay_s)
        np.maximum.at(self._max_delay_s, flow, delay_s)
        sampled = (
            slice(None) if self._sampling_rate >= 1 else self._rng.random(len(flow)) < self._sampling_rate
        )
        self._flows.append(flow[sampled])
        self._delays_s.append(delay_s[sampled])

    def summarize_flows(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the index and delay statistics, in seconds, of each flow with an arrived packet."""
        flow, delay_s = np.concatenate(self._flows), np.concatenate(self._delays_s)
        order = argsort_by_key_and_time(flow, np.zeros(len(flow), np.int8))
        start_indices = find_run_starts(flow[order])
        samples = dict(
            zip(flow[order[start_indices]].tolist(), np.split(delay_s[order], start_indices)[1:], strict=True)
        )
        for flow_index in self._arrived.nonzero()[0].tolist():
            median_s, p95_s, p99_s = np.quantile(samples.get(flow_index, np.nan), [0.5, 0.95, 0.99])
            yield (
                flow_index,
                {
                    "arrived": self._arrived[flow_index],
                    "delay_min_s": self._min_delay_s[flow_index],
                    "delay_median_s": median_s,
                    "delay_p95_s": p95_s,
                    "delay_p99_s": p99_s,
                    "delay_max_s": self._max_delay_s[flow_index],
                },
            )


class AgeStatistics:
    """Age of information, with each packet taken as a sensor's sample."""

    def __init__(self, device_count: int) -> None:
        self._last_s = np.full((2, device_count), np.nan)
        self._sums = np.zeros((4, device_count))

    def add_packets(self, packets: Packets) -> None:
        """Accumulate the peak ages and the age integral of `packets`."""
        arrived = packets.take(~np.isnan(packets.delay_s))
        samples = Deliveries(
            device=arrived.device, sampled_s=arrived.sent_s, delivered_s=arrived.sent_s + arrived.delay_s
        )
        updates = compute_age_updates(samples.device, samples, *self._last_s)
        updates = updates.take(~np.isnan(updates.peak_age_s))
        peak_s, interval_s = updates.peak_age_s, updates.interval_s
        for total, values in zip(
            self._sums,
            (np.ones(len(peak_s)), peak_s, interval_s, interval_s * (peak_s - interval_s / 2)),
            strict=True,
        ):
            np.add.at(total, updates.sensor, values)

    def summarize_device(self, device: int) -> dict[str, float | None]:
        """Return the mean peak age and the mean age in seconds; None where undefined."""
        peaks, peak_s, observed_s, area_s2 = self._sums[:, device]
        return {
            "peak_aoi_s": peak_s / peaks if peaks else None,
            "mean_aoi_s": area_s2 / observed_s if observed_s else None,
        }


class LinkStatistics:
    """The unweighted mean of each radio measurement over the reports that have it, and counter totals."""

    def __init__(self, device_count: int) -> None:
        self.reports = np.zeros(device_count * 2, int)
        self._sums, self._counts = np.zeros((2, len(RADIO_MEASURES), device_count * 2))

    def add_reports(self, radio: Radio) -> None:
        """Accumulate the reports in `radio`."""
        link = radio.device * 2 + radio.direction
        np.add.at(self.reports, link, 1)
        for name, sums, counts in zip(RADIO_MEASURES, self._sums, self._counts, strict=True):
            measured = ~np.isnan(values := getattr(radio, name))
            np.add.at(sums, link[measured], values[measured].astype(float))
            np.add.at(counts, link[measured], 1.0)

    def summarize_device(self, device: int, direction: int) -> dict[str, float]:
        """Return the statistics of one link, omitting measurements that were never reported."""
        link = device * 2 + direction
        measures = zip(RADIO_MEASURES, self._sums[:, link], self._counts[:, link], strict=True)
        return {
            name: total / (1 if name in SUMMED_MEASURES else count)
            for name, total, count in measures
            if count
        }
