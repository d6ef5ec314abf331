"""Suggests learners' RNTI bindings by correlating their transfers with each RNTI's throughput."""

from collections.abc import Collection, Mapping
from math import ceil
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats, Ints, argsort_by_key_and_time, fill_nan
from airtakt.core.state.inventory_index import InventoryIndex
from airtakt.core.state.rnti_bindings import MAX_ABSENCE_S
from airtakt.core.telemetry import MIN_WALL_CLOCK_S, Transfers
from airtakt.core.traffic_history import SourceTraffic

MAX_SERIES_VALUES = 2_000_000
MIN_TRANSFERS = 2
MIN_CONFIDENCE = 0.9
"""The confidence from which `airtakt devices --suggest` proposes a binding."""
NULL_CORRELATION = 0.6
"""The correlation at which a match is as likely as the learner's RNTI not being among the labels."""
MAX_CORRELATION = 0.995
MAX_SAMPLE_COUNT = 16
"""Residuals are not independent, so no more samples than this count as evidence."""


class BindingSuggestion(NamedTuple):
    """The most likely RNTI label of a learner."""

    device: str
    source: str
    label: str
    confidence: float
    """0 to 1: the match's share of the likelihood of all matches for this learner or this label."""


class _TransferWindows(NamedTuple):
    """When each transfer used the link. Times and sizes have shape `[direction, transfer]`."""

    learner: Ints
    start_s: Floats
    end_s: Floats
    size_bytes: Floats
    uncertainty_s: float
    """The typical length of a window within which the transfer's time is unknown."""


class _Throughput(NamedTuple):
    """The reports of a source's labels, each since its last absence. `label` is an index into `labels`."""

    labels: list[str]
    label: Ints
    direction: Ints
    end_s: Floats
    interval_s: float
    throughput_bps: Floats


def suggest_bindings(
    sources: Mapping[str, SourceTraffic], inventory: InventoryIndex, unbound: Collection[tuple[str, str]]
) -> list[BindingSuggestion]:
    """Return the best match among the `unbound` (source, label) pairs for each active learner."""
    keys, blocks = [], []
    for source, traffic in sources.items():
        if throughput := _collect_throughput(source, traffic, unbound):
            # Wall clocks may be unsynchronized, and arrival times are unrelated to them in a fast replay.
            alternatives = [
                _score_matches(windows, throughput, len(inventory.learners))
                for trusts_wall_clocks in (True, False)
                if (windows := _collect_windows(sources, source, inventory, trusts_wall_clocks))
            ]
            if alternatives:
                keys += [(source, label) for label in throughput.labels]
                blocks.append(max(alternatives, key=lambda scores: float(scores.max(axis=1).sum())))
    if not keys:
        return []
    scores = np.hstack(blocks)
    likelihood = np.exp(scores - _compute_log_likelihood(NULL_CORRELATION, MAX_SAMPLE_COUNT))
    total = 1 + likelihood.sum(axis=1, keepdims=True) + likelihood.sum(axis=0) - likelihood
    return [
        BindingSuggestion(
            name, keys[best][0], keys[best][1], float(likelihood[index, best] / total[index, best])
        )
        for index, (name, best) in enumerate(zip(inventory.learners, scores.argmax(axis=1), strict=True))
        if scores[index, best] > 0
    ]


def _collect_throughput(
    source: str, traffic: SourceTraffic, unbound: Collection[tuple[str, str]]
) -> _Throughput | None:
    index_by_label: dict[str, int] = {}
    parts, chunk_labels, indices = [], None, np.zeros(0, np.intp)
    for chunk in traffic.reports:
        if chunk.labels is not chunk_labels:
            chunk_labels = chunk.labels
            indices = np.array(
                [index_by_label.setdefault(name, len(index_by_label)) for name in chunk_labels]
            )
        parts.append((indices[chunk.device], *chunk[2:]))
    if not any(len(part[0]) for part in parts):
        return None
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    order = argsort_by_key_and_time(columns[0], columns[2])
    label, direction, end_s, interval_s, throughput_bps = (column[order] for column in columns)
    # Reports before an absence may belong to another UE.
    is_run_start = np.append(True, (np.diff(label) != 0) | (np.diff(end_s) > MAX_ABSENCE_S + interval_s[1:]))
    run = np.cumsum(is_run_start) - 1
    is_current_run = np.zeros(run[-1] + 1, bool)
    is_current_run[run[end_s >= end_s.max() - MAX_ABSENCE_S]] = True
    is_unbound = np.array([(source, name) in unbound for name in index_by_label])
    rows = is_current_run[run] & is_unbound[label]
    if not rows.any():
        return None
    used, label = np.unique(label[rows], return_inverse=True)
    names, period_s = list(index_by_label), max(float(np.median(interval_s[rows])), 1e-3)
    labels = [names[index] for index in used.tolist()]
    return _Throughput(labels, label, direction[rows], end_s[rows], period_s, throughput_bps[rows])


def _collect_windows(
    sources: Mapping[str, SourceTraffic], ran_source: str, inventory: InventoryIndex, trusts_wall_clocks: bool
) -> _TransferWindows | None:
    """Return the transfers of all sources on the clock of `ran_source`."""
    ran, tables, learners, shifts_s = sources[ran_source], [], [], []
    ran_has_wall_clock = any(chunk.end_s.max(initial=0) >= MIN_WALL_CLOCK_S for chunk in ran.reports)
    for source, traffic in sources.items():
        for labels, table in traffic.transfers:
            names = (inventory.resolve_label(source, label) or "" for label in labels)
            learner = np.array([inventory.learner_index.get(name, -1) for name in names])[table.device]
            is_same_clock = trusts_wall_clocks and ran_has_wall_clock and table.end_s[0] >= MIN_WALL_CLOCK_S
            tables.append(table)
            learners.append(learner)
            shifts_s.append(np.full(len(table), 0 if is_same_clock else traffic.offset_s - ran.offset_s))
    if not tables:
        return None
    transfers, learner = Transfers.join(tables), np.concatenate(learners)
    total_s = fill_nan(transfers.total_s, transfers.download_s + transfers.compute_s + transfers.upload_s)
    is_valid = (learner >= 0) & (total_s > 0)
    is_valid &= np.bincount(learner[is_valid] + 1, minlength=learner.max() + 2)[learner + 1] >= MIN_TRANSFERS
    if not is_valid.any():
        return None
    transfers, total_s = transfers.take(is_valid), total_s[is_valid]
    end_s = transfers.end_s + np.concatenate(shifts_s)[is_valid]
    link_s = np.maximum(total_s - fill_nan(transfers.compute_s, 0), 1e-3)
    return _TransferWindows(
        learner[is_valid],
        np.array([end_s - fill_nan(transfers.upload_s, link_s), end_s - total_s]),
        np.array([end_s, end_s - total_s + fill_nan(transfers.download_s, link_s)]),
        fill_nan(np.array([transfers.upload_bytes, transfers.download_bytes]), 1),
        float(np.median(link_s * np.isnan(transfers.upload_s))),
    )


def _score_matches(windows: _TransferWindows, throughput: _Throughput, learner_count: int) -> Floats:
    """Return the log-likelihood ratio of each `[learner, label]` match against no correlation."""
    label_count, interval_s = len(throughput.labels), throughput.interval_s
    first_s = max(float(windows.start_s.min()), float(throughput.end_s.min())) - interval_s
    last_s = float(
        throughput.end_s[throughput.end_s <= windows.end_s.max() + interval_s].max(initial=first_s)
    )
    if last_s <= first_s:
        return np.zeros((learner_count, label_count))
    max_bin_count = max(MAX_SERIES_VALUES // (2 * (learner_count + label_count)), 1)
    step_s = interval_s * ceil((last_s - first_s) / interval_s / max_bin_count)
    bin_count = ceil((last_s - first_s) / step_s)
    origin_s = last_s - bin_count * step_s

    bins = np.floor((throughput.end_s - interval_s / 2 - origin_s) / step_s).astype(np.intp)
    rows = (bins >= 0) & (bins < bin_count)
    cells = ((throughput.direction[rows] * np.intp(label_count)) + throughput.label[rows]) * bin_count + bins[
        rows
    ]
    bin_counts, bin_sums = (
        np.bincount(cells, weights, 2 * label_count * bin_count).reshape(2, label_count, bin_count)
        for weights in (None, throughput.throughput_bps[rows])
    )
    expected = _spread_transfers(windows, origin_s, step_s, (2, learner_count, bin_count))
    width = min(ceil(windows.uncertainty_s / step_s) + 1, bin_count)
    counts, sums, expected = (
        _sum_moving_window(series, width) for series in (bin_counts, bin_sums, expected)
    )
    is_reported = (counts > 0).astype(float)
    correlation = _correlate_series(expected, sums / np.maximum(counts, 1), is_reported)
    is_active = expected.sum(axis=(0, 1)) > 1e-6 * expected.max()
    sample_count = np.minimum(is_reported.max(axis=0) @ is_active / width, MAX_SAMPLE_COUNT)
    return _compute_log_likelihood(np.clip(correlation, 0, MAX_CORRELATION), sample_count)


def _spread_transfers(
    windows: _TransferWindows, origin_s: float, step_s: float, shape: tuple[int, int, int]
) -> Floats:
    """Return the bytes in each `[direction, learner, bin]`, at a constant rate within each window."""
    start, end = ((times_s - origin_s) / step_s for times_s in (windows.start_s, windows.end_s))
    end = np.maximum(end, start + 1e-3)
    rate = windows.size_bytes / (end - start)
    rate_changes = np.zeros((*shape[:2], shape[2] + 2))
    for position, change in ((start, rate), (end, -rate)):
        fraction, index = np.modf(np.clip(position, 0, shape[2]))
        for offset, weight in ((0, 1 - fraction), (1, fraction)):
            target = (np.arange(2)[:, None], windows.learner, index.astype(np.intp) + offset)
            np.add.at(rate_changes, target, change * weight)
    return np.cumsum(rate_changes, axis=-1)[..., : shape[2]]


def _sum_moving_window(series: Floats | Ints, width: int) -> Floats:
    totals: Floats = np.cumsum(np.pad(series, ((0, 0), (0, 0), (1, 0))), axis=-1, dtype=float)
    return totals[..., width:] - totals[..., :-width]


def _correlate_series(expected: Floats, observed: Floats, is_reported: Floats) -> Floats:
    """Return Pearson's coefficient per `[learner, label]`, over the bins in which the label was reported."""
    weights = is_reported.transpose(0, 2, 1)
    counts = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    centered = observed.transpose(0, 2, 1)
    centered = (centered - centered.sum(axis=1, keepdims=True) / counts) * weights
    expected = expected / max(float(expected.max()), 1e-12)
    expected_variance = (expected**2 @ weights - (expected @ weights) ** 2 / counts).sum(axis=0)
    variance = np.maximum(expected_variance, 1e-9) * np.maximum((centered**2).sum(axis=(0, 1)), 1e-9)
    correlation: Floats = (expected @ centered).sum(axis=0) / np.sqrt(variance)
    return correlation


def _compute_log_likelihood(correlation: Floats | float, sample_count: Floats | float) -> Floats:
    """Return the Gaussian log-likelihood ratio of a linear fit with this correlation against a constant."""
    return np.asarray(-sample_count / 2 * np.log1p(-np.square(correlation)))
