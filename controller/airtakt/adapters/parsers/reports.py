"""Converts per-device RAN reports to radio rows: one uplink and one downlink row per report."""

from collections.abc import Mapping

import numpy as np

from airtakt.adapters.parsers.context import IMPOSSIBLE, ParseContext
from airtakt.core.arrays import Floats, Ints
from airtakt.core.telemetry import Direction, Radio, format_rnti_label

MAX_RNTI = 0xFFFF


def register_rnti_labels(cell: Floats, rnti: Floats, context: ParseContext) -> Ints:
    """Return the label index of each (cell, RNTI) pair, or -1 if either is out of range."""
    is_valid = (rnti >= 1) & (rnti <= MAX_RNTI) & (cell >= 0) & (cell < 2**31)
    keys = np.where(is_valid, cell, -1).astype(np.int64) * 2**16 + np.where(is_valid, rnti, 0).astype(
        np.int64
    )
    unique_keys, inverse = np.unique(keys, return_inverse=True)
    indices = [
        context.register_label(format_rnti_label(*divmod(key, 2**16))) if key > 0 else -1
        for key in unique_keys.tolist()
    ]
    return np.array(indices, np.int32)[inverse]


def build_radio_table(
    context: ParseContext,
    shared: Mapping[str, Floats | Ints],
    uplink: Mapping[str, Floats],
    downlink: Mapping[str, Floats],
) -> Radio:
    """Return the uplink rows followed by the downlink rows.

    A report with an invalid `shared` value (device or time) is skipped. Any other invalid value becomes NaN.
    """
    is_kept = Radio.mask_valid_rows(shared)
    context.skip(IMPOSSIBLE, int(np.count_nonzero(~is_kept)))
    report_count = int(is_kept.sum())
    columns = {name: np.tile(values[is_kept], 2) for name, values in shared.items()}
    columns["direction"] = np.repeat([Direction.UPLINK, Direction.DOWNLINK], report_count)
    for name in uplink.keys() | downlink.keys():
        per_direction = [
            link_columns[name][is_kept] if name in link_columns else np.full(report_count, np.nan)
            for link_columns in (uplink, downlink)
        ]
        values = np.concatenate(per_direction)
        if name == "samples":
            columns[name] = np.where(Radio.mask_valid_rows({name: values}), np.fmax(values, 1), 1)
        else:
            is_valid = Radio.mask_valid_rows({name: values})
            context.skip(IMPOSSIBLE, int(np.count_nonzero(~is_valid)))
            columns[name] = np.where(is_valid, values, np.nan)
    return Radio(**columns)  # type: ignore[arg-type]


def mask_unmeasured(is_measured: np.typing.ArrayLike, values: Floats) -> Floats:
    """Return `values` where `is_measured` is true, and NaN elsewhere."""
    return np.where(is_measured, values, np.nan)
