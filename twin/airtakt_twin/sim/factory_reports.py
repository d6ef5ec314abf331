"""Periodic reports of the simulated RAN, degraded according to the scenario's `reports` section."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from airtakt.core.arrays import Floats
from airtakt_twin.engine.setup import get_network_record
from airtakt_twin.engine.state import DOWNLINK, LEARNING, URLLC, World
from airtakt_twin.radio.channel import compute_relative_noise_lin
from airtakt_twin.scenario import Scenario

Columns: TypeAlias = dict[str, NDArray[Any]]

MEASUREMENT_ERROR_DB = 0.5
"""Standard deviation of a reported RSRP and reference SINR around the link's mean."""


class RanReports:
    """Converts the counters of completed report periods to `Radio` and `CellLoad` columns.

    Background devices are not in the inventory: they have no `Radio` rows, but count in `used_prbs`.
    """

    def __init__(self, scenario: Scenario, world: World, rng: np.random.Generator) -> None:
        self._world, self._settings, self._rng = world, scenario.reports, rng
        self._network = get_network_record(world)
        self._unmeasured = scenario.reports.unmeasured
        self._report_ticks = int(world.network[0].report_ticks)
        self._interval_s = self._report_ticks * scenario.carrier.tick_s
        self._report_count = 0
        self._previous: NDArray[np.void] | None = None

        device_count, cell_count = len(scenario.urllc_names) + len(world.learners), scenario.cells.size
        report_draws = np.random.default_rng([scenario.layout, *b"unreported"]).random(device_count)
        self._device = np.repeat(np.flatnonzero(report_draws >= scenario.reports.unreported_share), 2)
        self._direction = (np.arange(len(self._device)) % 2).astype(np.uint8)
        self._bearers = self._device + len(world.devices) * (self._direction == DOWNLINK)
        if cell_count == 1:
            self._unmeasured |= {"neighbour_cell"}
        self._downlink_mask = np.where(self._direction == DOWNLINK, np.float32(0), np.float32(np.nan))
        self._element_dbm = math.log10(scenario.cells.power_w / (12 * scenario.carrier.prbs)) * 10 + 30
        self._noise_lin = compute_relative_noise_lin(scenario)[self._device].astype(np.float32)

        self._cell_direction = np.divmod(np.arange(2 * cell_count), cell_count)
        self._total_prbs = (
            scenario.carrier.prbs * world.intervals.airtime_ticks.mean(axis=0)[self._cell_direction[0]]
        )

    def take(self) -> tuple[Columns, Columns]:
        """Return the radio and cell load columns of the completed periods, and reset their counters."""
        network, counters = self._network, self._world.counters.view(np.ndarray)
        count = int(network["report_row"])
        end_s = (self._report_count + 1 + np.arange(count)) * self._interval_s
        arrived = (self._rng.random(count) >= self._settings.drop_probability).nonzero()[0]
        reported = self._apply_stale_rows(counters[:count].take(self._bearers, axis=1))
        radio = self._build_radio_columns(reported if len(arrived) == count else reported[arrived])
        load = self._build_load_columns(self._world.load_prbs.take(arrived, axis=0) / self._report_ticks)
        for table in (counters, self._world.load_prbs):
            table[0] = table[count]
            table[1 : count + 1].view(np.uint8).fill(0)
        self._report_count, network["report_row"] = self._report_count + count, 0
        return self._flatten_columns(radio, end_s[arrived]), self._flatten_columns(load, end_s[arrived])

    def _apply_stale_rows(self, counters: NDArray[np.void]) -> NDArray[np.void]:
        if probability := self._settings.stale_probability:
            for report in counters:
                stale = np.repeat(self._rng.random(len(report) // 2) < probability, 2)
                if self._previous is not None:
                    report[stale] = self._previous[stale]
                self._previous = report
        return counters

    def _build_radio_columns(self, counters: NDArray[np.void]) -> Columns:
        blocks = counters["blocks"]
        per_block = 1 / np.where(blocks > 0, blocks, np.nan)
        error_db = MEASUREMENT_ERROR_DB * self._rng.standard_normal(blocks.shape, np.float32)
        serving_db = 10 * np.log10(counters["serving_gain_lin"]) + error_db + self._downlink_mask
        interference_db = 10 * np.log10(counters["other_gain_lin"] + self._noise_lin)
        return {
            "device": self._device,
            "direction": self._direction,
            "cell": counters["cell"],
            "neighbour_cell": counters["neighbour_cell"],
            "samples": blocks,
            "sinr_db": self._mask_unmeasured(
                "sinr_db", _clip_values(counters["sinr_db_sum"] * per_block, -60, 100)
            ),
            "reference_sinr_db": _clip_values(serving_db - interference_db, -23, 40),
            "rsrp_dbm": _clip_values(serving_db + self._element_dbm, -156, -31),
            "cqi": self._mask_unmeasured("cqi", counters["cqi"]),
            "mcs": counters["mcs_sum"] * per_block,
            "rank": counters["rank"],
            "buffer_bytes": counters["buffer_bytes"],
            "throughput_bps": counters["received_bytes"] * (8 / self._interval_s),
            "prbs": counters["prbs"] / self._report_ticks,
            "blocks": blocks,
            "block_errors": counters["block_errors"],
        }

    def _mask_unmeasured(self, measure: str, values: Floats) -> Floats:
        omitted = [f"{link}_{measure}" in self._unmeasured for link in ("uplink", "downlink")]
        return (
            np.where(np.take(omitted, self._direction), np.float32(np.nan), values)
            if any(omitted)
            else values
        )

    def _build_load_columns(self, prbs: Floats) -> Columns:
        return {
            "direction": self._cell_direction[0],
            "cell": self._cell_direction[1],
            "total_prbs": self._total_prbs,
            "used_prbs": prbs.sum(axis=-1),
            "urllc_prbs": prbs[..., URLLC],
            "learning_prbs": prbs[..., LEARNING],
        }

    def _flatten_columns(self, columns: Columns, end_s: Floats) -> Columns:
        """Flatten `[report, row]` and constant `[row]` arrays to columns, omitting unmeasured ones."""
        rows = len(columns["direction"])
        omitted = self._unmeasured if "device" in columns else self._unmeasured - {"cell"}
        return {
            name: values.ravel() if values.ndim == 2 else values[None].repeat(len(end_s), axis=0).ravel()
            for name, values in columns.items()
            if name not in omitted
        } | {"end_s": end_s.repeat(rows), "interval_s": np.full(len(end_s) * rows, self._interval_s)}


def _clip_values(values: Floats, low: float, high: float) -> Floats:
    return np.minimum(np.maximum(values, low, out=values), high, out=values)
