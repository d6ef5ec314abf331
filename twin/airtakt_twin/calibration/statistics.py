"""Statistics for comparing a recording with its replay, computed identically for both."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np

from airtakt.core.arrays import Bools, Floats, Ints, fill_nan, find_run_starts
from airtakt.core.telemetry import Direction, Radio
from airtakt_twin.calibration.data import CalibrationWindow
from airtakt_twin.radio.nr import get_mcs_table
from airtakt_twin.scenario import Scenario
from airtakt_twin.scenario.link_adaptation import resolve_link_adaptation
from airtakt_twin.scenario.ran import DB_PER_CQI

UP, DOWN = Direction.UPLINK, Direction.DOWNLINK
DB_AT_CQI_0, DB_AT_MCS_0 = -7.0, -5.0
SECOND_LAYER_DB = 7.0
"""The approximate SINR loss per layer of two-layer relative to one-layer transmission."""
IDLE_QUANTILE = 0.9


def compute_group_means(
    keys: Ints, values: Floats, size: int, weights: Floats | Ints | Bools | float = 1.0
) -> Floats:
    """Return the weighted mean of the finite `values` per key below `size`; NaN if it has no weight."""
    weights = np.where(np.isfinite(values), np.nan_to_num(weights), 0)
    total = np.bincount(keys, weights, size)
    weighted = np.bincount(keys, np.where(weights > 0, values, 0) * weights, size)
    return np.divide(weighted, np.where(total > 0, total, np.nan))


def compute_group_quantiles(keys: Ints, values: Floats, size: int, share: float) -> Floats:
    """Return the interpolated `share` quantile of the finite `values` per key; NaN if it has none."""
    known = np.isfinite(values)
    order = np.lexsort((values[known], keys[known]))
    keys, values = keys[known][order], values[known][order]
    starts = find_run_starts(keys)
    result = np.full(size, np.nan)
    if len(keys):
        positions = starts + share * (np.diff(starts, append=len(keys)) - 1)
        result[keys[starts]] = np.interp(positions, np.arange(len(values)), values)
    return result


def compute_finite_median(values: Floats, default: float = np.nan) -> float:
    """Return the median of the finite `values`, or `default` if there are none."""
    known = values[np.isfinite(values)]
    return float(np.median(known)) if len(known) else default


def compute_log(values: Floats) -> Floats:
    """Return the natural logarithm, or NaN for non-positive `values`."""
    return np.log(np.where(values > 0, values, np.nan))


def detect_multiple_layers(radio: Radio) -> Bools:
    """Return, per direction, whether any link reported a rank above 1."""
    return np.array([(radio.rank[radio.direction == direction] > 1).any() for direction in (UP, DOWN)])


def count_cell_reports(device: Ints, cell: Ints, device_count: int, cell_count: int) -> Ints:
    """Return `[device, cell]`: the number of rows. Rows without a cell are ignored."""
    counts = np.bincount((device * cell_count + cell)[cell >= 0], minlength=device_count * cell_count)
    return counts.reshape(device_count, cell_count)


def find_most_frequent_cell(device: Ints, cell: Ints, device_count: int, cell_count: int) -> Ints:
    """Return each device's most frequently reported cell, or -1 if it reported none."""
    counts = count_cell_reports(device, cell, device_count, cell_count)
    return np.where(counts.any(axis=1), counts.argmax(axis=1), -1)


def compute_downlink_activity(radio: Radio, cells: int) -> tuple[Ints, Floats]:
    """Return each row's report period, and the downlink transport block count by `[period, cell]`."""
    period_s = compute_finite_median(radio.interval_s, 0) or 1
    periods, period = np.unique(np.rint(radio.end_s / period_s), return_inverse=True)
    blocks = np.nan_to_num(radio.blocks) * (radio.direction == DOWN)
    sent = np.bincount(period * cells + np.maximum(radio.cell, 0), blocks, len(periods) * cells)
    return period, sent.reshape(-1, cells).astype(float, copy=False)


def estimate_transport_block_prbs(radio: Radio, scenario: Scenario, layers: Floats) -> Floats:
    """Estimate the PRBs per transport block of each row from the block size and the MCS."""
    efficiency = np.full(len(radio), np.nan)
    for direction in (UP, DOWN):
        table = get_mcs_table(resolve_link_adaptation(scenario, direction, urllc=False).mcs_table).efficiency
        rows = radio.direction == direction
        efficiency[rows] = np.interp(radio.mcs[rows], np.arange(len(table)), table)
    elements = 12 * scenario.phy.data_symbols - scenario.phy.pilots_per_prb
    decoded = radio.blocks - np.nan_to_num(radio.block_errors)
    bits = radio.throughput_bps * radio.interval_s / np.where(decoded > 0, decoded, np.nan)
    return np.asarray(bits / (efficiency * layers * elements))


@dataclass(frozen=True, kw_only=True, eq=False)
class WindowStatistics:
    """Arrays are `[direction, device]` unless they say otherwise, and NaN where nothing was measured."""

    quality_db: Floats
    """`[measure, direction, device]`: SINR, CQI and MCS, each scaled to dB. The best measure is first."""
    idle_cqi_db: Floats
    """`[device]`: the downlink CQI, scaled to dB, under low interference."""
    cqi: Floats
    mcs: Floats
    sinr_db: Floats
    log_width_prbs: Floats
    log_block_bytes: Floats
    log_s_per_byte: Floats
    """The mean logarithm of the transfer time per byte."""
    log_joint_s_per_byte: Floats
    """`[device]`: the same for both directions combined, the only time that a Flower server measures."""
    transfers: Ints
    """`[device]`, like the next two."""
    selected: Ints
    counted: Ints
    packet_delay_s: Floats
    """The median, with a third row for round trips."""

    flow_totals: Floats
    """`CalibrationWindow.flow_totals`"""

    @classmethod
    def from_window(cls, window: CalibrationWindow, scenario: Scenario, with_rank: Bools) -> Self:
        """Compute the statistics of `window`.

        `with_rank` selects the directions in which ranks are used, and must be equal for windows that are
        compared.
        """
        radio, transfers, packets, devices = (
            window.radio,
            window.transfers,
            window.packets,
            len(window.devices),
        )
        link = radio.direction.astype(np.intp) * devices + radio.device

        def average_by_link(values: Floats, weights: Floats) -> Floats:
            return compute_group_means(link, values, 2 * devices, weights).reshape(2, -1)

        layers = np.where(with_rank[radio.direction], fill_nan(radio.rank, 1), 1)
        layers_db = SECOND_LAYER_DB * (layers > 1)
        cqi_db = DB_AT_CQI_0 + DB_PER_CQI * radio.cqi + layers_db
        # Weight by activity: an idle device sees interference only while others are served.
        period, activity = compute_downlink_activity(radio, max(len(window.cells), 1))
        activity_weights = 1 + activity.sum(axis=1)[period]
        sent = fill_nan(radio.blocks, 1) + 1e-3
        steady_sinr_db = np.where(radio.direction == UP, radio.sinr_db, radio.reference_sinr_db)

        network_s = transfers.total_s - transfers.compute_s
        directions = (
            (transfers.upload_s, transfers.upload_bytes),
            (transfers.download_s, transfers.download_bytes),
        )
        flow = packets.direction.astype(np.intp) * devices + packets.device
        delay_s = compute_group_quantiles(flow, packets.delay_s, 3 * devices, 0.5).reshape(3, -1)
        delay_s[Direction.ROUND_TRIP] = fill_nan(delay_s[Direction.ROUND_TRIP], delay_s[UP] + delay_s[DOWN])
        selected = Counter(name for each in window.rounds for name in each.plan.devices)
        counted = Counter(name for each in window.rounds for name in each.outcome.counted)
        return cls(
            quality_db=np.stack(
                [
                    average_by_link(steady_sinr_db, sent),
                    average_by_link(np.where(radio.direction == DOWN, cqi_db, np.nan), activity_weights),
                    average_by_link(DB_AT_MCS_0 + radio.mcs + layers_db, sent),
                ]
            ),
            idle_cqi_db=compute_group_quantiles(link, cqi_db, 2 * devices, IDLE_QUANTILE)[devices:],
            cqi=average_by_link(radio.cqi, activity_weights),
            mcs=average_by_link(radio.mcs, sent),
            sinr_db=average_by_link(radio.sinr_db, sent),
            log_width_prbs=compute_log(
                average_by_link(estimate_transport_block_prbs(radio, scenario, layers), sent)
            ),
            log_block_bytes=compute_log(
                average_by_link(radio.throughput_bps * radio.interval_s / 8 / sent, sent)
            ),
            log_s_per_byte=np.stack(
                [
                    compute_group_means(transfers.device, compute_log(time_s) - compute_log(size), devices)
                    for time_s, size in directions
                ]
            ),
            log_joint_s_per_byte=compute_group_means(
                transfers.device,
                compute_log(network_s) - compute_log(transfers.upload_bytes + transfers.download_bytes),
                devices,
            ),
            transfers=np.bincount(transfers.device, minlength=devices),
            selected=np.array([selected[name] for name in window.names]),
            counted=np.array([counted[name] for name in window.names]),
            packet_delay_s=delay_s,
            flow_totals=window.flow_totals,
        )
