"""Labels of the measure axes that the first release stored without labels.

These tuples format_user_error existing files and must never change. Newer state stores its own labels.
"""

from airtakt.core.arrays import State

_AXIS_LABELS = {
    "transfer_measures": ("download_s", "upload_s", "total_s", "log_compute_s", "log_compute_s_squared"),
    "link_measures": (
        "sinr_db",
        "reference_sinr_db",
        "rsrp_dbm",
        "cqi",
        "mcs",
        "rank",
        "buffer_bytes",
        "throughput_bps",
        "prbs",
        "blocks",
        "block_errors",
        "cell",
        "neighbour_cell",
    ),
    "cell_measures": ("total_prbs", "used_prbs", "urllc_prbs", "learning_prbs"),
}


def get_axis_labels(state: State, key: str) -> tuple[str, ...]:
    """Return the labels stored under `key`, or those of format 1 if `state` has no such key."""
    return tuple(state[key].tolist()) if key in state else _AXIS_LABELS[key]
