"""Text output of `airtakt inspect`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import isnan

from airtakt.cli.output import print_table, stdout
from airtakt.core.formatting import format_count
from airtakt.workflows.inspection.captures import Findings

MAX_ROWS = 100

# Maps a column heading to the key, scale factor and format spec of its values.
ColumnSpecs = Mapping[str, tuple[str, float, str]]

_FLOW_COLUMNS: ColumnSpecs = {
    "packets": ("packets", 1, ",.0f"),
    "lost": ("lost", 1, ",.0f"),
    "median ms": ("delay_median_s", 1e3, ".2f"),
    "p99 ms": ("delay_p99_s", 1e3, ".2f"),
    "max ms": ("delay_max_s", 1e3, ".2f"),
    "outages": ("outages", 1, ",.0f"),
    "availability": ("availability", 1, ".6f"),
    "mean peak age ms": ("peak_aoi_s", 1e3, ".2f"),
    "mean age ms": ("mean_aoi_s", 1e3, ".2f"),
}
_OUTAGE_COLUMNS: ColumnSpecs = {
    "outages": ("outages", 1, ",.0f"),
    "downtime s": ("downtime_s", 1, ",.1f"),
    "observed s": ("observed_s", 1, ",.1f"),
    "availability": ("availability", 1, ".6f"),
}
_LINK_COLUMNS: ColumnSpecs = {
    "reports": ("reports", 1, ",.0f"),
    "SINR dB": ("sinr_db", 1, ".1f"),
    "SS-SINR dB": ("reference_sinr_db", 1, ".1f"),
    "RSRP dBm": ("rsrp_dbm", 1, ".1f"),
    "CQI": ("cqi", 1, ".1f"),
    "MCS": ("mcs", 1, ".1f"),
    "Mbit/s": ("throughput_bps", 1e-6, ".3f"),
    "HARQ attempts": ("blocks", 1, ",.0f"),
    "failed": ("block_errors", 1, ",.0f"),
}


def print_findings(findings: Findings) -> None:
    """Print a summary and the packet and radio tables, each limited to `MAX_ROWS` rows."""
    devices = findings["devices"]
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in findings["skipped_by_reason"].items())
    stdout.print(
        f"Format {findings['format']}: {format_count(findings['records'], 'record')} over "
        f"{findings['duration_s']:,.1f} s, {findings['skipped']:,} skipped"
        + (f" ({reasons})" if reasons else "")
    )
    if "rounds" in findings:
        roles = ", ".join(
            f"{count} {role}" for role, count in Counter(entry["role"] for entry in devices).items()
        )
        stdout.print(f"Devices: {roles or 'none'}. Sources: {', '.join(findings['sources']) or 'none'}.")
        median = f", median {findings['delay_median_s']:.3f} s" if findings["delay_median_s"] else ""
        stdout.print(f"Rounds: {findings['rounds']:,}{median}.")
    stdout.print()
    flows = [device | flow for device in devices for flow in device.get("flows", ())]
    is_outage_log = findings["format"] == "outages"
    _print_rows(*(("Outages", _OUTAGE_COLUMNS) if is_outage_log else ("Packets", _FLOW_COLUMNS)), flows)
    links = [
        (device, direction)
        for device in devices
        for direction in ("uplink", "downlink")
        if direction in device
    ]
    _print_rows(
        "Radio, as means of the reports",
        _LINK_COLUMNS,
        [entry | entry[direction] | {"direction": direction} for entry, direction in links],
    )
    for note in findings["notes"]:
        stdout.print(note)
    if flows and "missed" not in flows[0] and "peak_aoi_s" not in flows[0]:
        stdout.print("For availability, set --delay-bound and --survival-time.")


def _print_rows(title: str, columns: ColumnSpecs, rows: Sequence[Findings]) -> None:
    if not rows:
        return
    visible_columns = {
        heading: spec
        for heading, spec in columns.items()
        if any(row.get(spec[0]) is not None for row in rows)
    }
    cells = (
        [
            row["name"],
            row["direction"].replace("_", " "),
            *(_format_cell(row, *spec) for spec in visible_columns.values()),
        ]
        for row in rows[:MAX_ROWS]
    )
    print_table(title, ["device", "direction", *visible_columns], cells)
    if len(rows) > MAX_ROWS:
        stdout.print(f"... and {len(rows) - MAX_ROWS:,} more; --json lists them all.")


def _format_cell(row: Findings, key: str, factor: float, format_spec: str) -> str:
    value = row.get(key)
    return "-" if value is None or isnan(value) else format(value * factor, format_spec)
