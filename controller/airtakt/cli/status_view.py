"""Text and JSON output of `airtakt status`."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from google.protobuf.message import Message

from airtakt.cli.controls_view import format_hold, format_window
from airtakt.cli.output import print_table, stdout
from airtakt.v1 import status_pb2 as pb

_LINK_HEADER = ("cell", "uplink SINR", "CQI", "RSRP", "age")


def convert_message(message: Message) -> dict[str, Any]:
    """Convert `message` to a dict. Unlike in protobuf JSON, int64 is a number and an unset field is null.

    Keys are the proto field names, and enum values are lowercase without their prefix.
    """
    return {field.name: _convert_field(message, field) for field in message.DESCRIPTOR.fields}


def _convert_field(message: Message, field: Any) -> Any:
    value = getattr(message, field.name)
    if field.has_presence and not message.HasField(field.name):
        return None
    if field.enum_type:
        prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
        return field.enum_type.values_by_number[value].name.removeprefix(prefix).lower()
    if field.message_type is None:
        return list(value) if field.is_repeated else value
    if field.message_type.GetOptions().map_entry:
        return dict(sorted(value.items()))
    return list(map(convert_message, value)) if field.is_repeated else convert_message(value)


def print_status(response: pb.GetStatusResponse) -> None:
    """Print each site in detail or, for more than three sites, one row per site."""
    stdout.print(f"airtakt {response.version}, up for {timedelta(seconds=round(response.uptime_s))}")
    if response.store_failure:
        stdout.print(f"NOT READY: {response.store_failure}")
    sites = convert_message(response)["sites"]
    if len(sites) > 3:
        _print_nonempty_table(
            "Sites (choose one with --site)",
            ("site", "policy", "devices", "rounds", "stale sources"),
            map(_format_site_row, sites),
        )
        return
    for site in sites:
        _print_summary(site)
        _print_tables(site)


def _format_site_row(site: dict[str, Any]) -> Sequence[object]:
    stale_count = sum(source["stale"] for source in site["sources"])
    return (
        site["name"] + " (held)" * bool(site["controls"]["hold"]),
        site["policy"]["name"],
        sum(site["device_counts"].values()),
        site["rounds"],
        stale_count,
    )


def _print_summary(site: dict[str, Any]) -> None:
    hold = site["controls"]["hold"]
    lines = {
        "hold": format_hold(hold) if hold else "",
        "windows": "; ".join(map(format_window, site["controls"]["maintenance"])),
        "policy": _format_policy(site["policy"]) + ", exploring" * site["exploring"],
        "shadow": _format_policy(site["shadow_policy"]) if site["shadow_policy"] else "",
        "devices": ", ".join(f"{count} {role}" for role, count in site["device_counts"].items()),
        "core": "; ".join(f"{entry['name']} {entry['failure'] or 'ok'}" for entry in site["identity_inputs"]),
        "rounds": str(site["rounds"]),
        "recording": site["recording"],
    }
    if plan := site["last_plan"]:
        lines["last plan"] = (
            f"round {plan['round']} of {plan['run']}, guard {plan['protection']}: "
            + "; ".join(plan["reasons"])
        )
    if job := next((job for job in site["jobs"] if job["pauses_dominate"]), None):
        lines["advice"] = (
            f"the guard's pauses take most of the time of job {job['run']}; "
            "`airtakt tune` searches for gNB settings that make them unnecessary"
        )
    for coverage in ("measured", "derived", "missing"):
        lines[coverage] = ", ".join(
            entry["name"] for entry in site["inputs"] if entry["coverage"] == coverage
        )
    if not site["sources"]:
        lines["sources"] = "none yet; start one with `airtakt feed`"
    stdout.print(f"\nSite {site['name']}")
    for key, text in lines.items():
        if text:
            stdout.print(f"  {key:<10} {text}")
    stdout.print()


def _print_tables(site: dict[str, Any]) -> None:
    _print_nonempty_table(
        "Sources",
        ("source", "state", "rows", "duplicate batches", "late packets", "unassigned rows", "skipped"),
        map(_format_source_row, site["sources"]),
    )
    _print_nonempty_table(
        "URLLC flows, worst first",
        ("device", "direction", "availability", "required", "observed", "downtime", "budget"),
        map(_format_flow_row, site["flows"]),
    )
    _print_nonempty_table(
        "Harmful learners, which the guard excludes",
        ("learner", "device", "direction", "downtime per round"),
        (
            (entry["learner"], entry["device"], entry["direction"], f"{entry['downtime_s']:.3f} s")
            for entry in site["harmful_learners"]
        ),
    )
    _print_nonempty_table(
        "Jobs", ("run", "rounds", "duration", "guard pauses", "downtime"), map(_format_job_row, site["jobs"])
    )
    _print_nonempty_table(
        "Devices",
        ("device", "role", *_LINK_HEADER, "rounds counted / selected"),
        (
            (entry["name"], entry["role"], *_format_link(entry["link"]), _format_participation(entry))
            for entry in site["devices"]
        ),
    )
    _print_nonempty_table(
        "Devices without an identified radio link",
        ("device", "cause"),
        ((entry["name"], entry["detail"]) for entry in site["unresolved"]),
    )
    has_core = bool(site["identity_inputs"])
    _print_nonempty_table(
        "Unbound labels (bind one with `airtakt devices --bind NAME=LABEL`)",
        ("label", "source", *_LINK_HEADER, *["subscriber"] * has_core),
        (
            (
                entry["label"],
                entry["source"],
                *_format_link(entry["link"]),
                *[entry["identity"] or entry["detail"]] * has_core,
            )
            for entry in site["unbound"]
        ),
    )
    _print_nonempty_table(
        "Sensor classes",
        ("class", "rule", "sensors", "deliveries", "peak age", "violation rate", "power", "out of reach"),
        map(_format_sensor_row, site["sensor_classes"]),
    )
    _print_nonempty_table(
        f"Dead sensors ({site['dead_sensor_count']:,})",
        ("sensor", "last delivery"),
        (
            (sensor["name"], "never" if sensor["silent_s"] is None else f"{sensor['silent_s']:.0f} s ago")
            for sensor in site["dead_sensors"]
        ),
    )


def _print_nonempty_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if text_rows := [list(map(str, row)) for row in rows]:
        print_table(title, header, text_rows)


def _format_optional(value: float | None, template: str) -> str:
    return "-" if value is None else template.format(value)


def _format_policy(policy: dict[str, str]) -> str:
    return policy["name"] + (f" ({policy['version']})" if policy["version"] else "")


def _format_source_row(source: dict[str, Any]) -> Sequence[object]:
    last_received = (
        "no data since startup" if source["silent_s"] is None else f"last data {source['silent_s']:.0f} s ago"
    )
    offset = f"clock offset {source['clock_offset_s']:.3g} s" if source["clock_offset_s"] else ""
    state = "; ".join(filter(None, (source["state"], "stale, " * source["stale"] + last_received, offset)))
    skipped = ", ".join(f"{count} {reason}" for reason, count in source["skipped"].items()) or "-"
    counts = (source[key] for key in ("rows", "duplicate_batches", "late_packets", "unassigned_rows"))
    return source["name"], state, *counts, skipped


def _format_flow_row(flow: dict[str, Any]) -> Sequence[object]:
    required = f"{flow['required']}" + " (out of reach)" * flow["unreachable"]
    times = (f"{flow[key]:.3f} s" for key in ("observed_s", "downtime_s", "budget_s"))
    availability = f"{flow['availability']:.6f}" + " (stale)" * flow["stale"]
    return flow["device"], flow["direction"], availability, required, *times


def _format_job_row(job: dict[str, Any]) -> Sequence[object]:
    times = (f"{job[key]:.1f} s" for key in ("duration_s", "guard_pause_s"))
    return job["run"], job["rounds"], *times, f"{job['downtime_s']:.3f} s"


def _format_link(link: dict[str, Any]) -> Iterable[str]:
    templates = {
        "cell": "{}",
        "uplink_sinr_db": "{:.1f} dB",
        "cqi": "{:.3g}",
        "rsrp_dbm": "{:.0f} dBm",
        "age_s": "{:.1f} s",
    }
    return (_format_optional(link[key], template) for key, template in templates.items())


def _format_participation(device: dict[str, Any]) -> str:
    return f"{device['rounds_counted']} / {device['rounds_selected']}" if device["role"] == "learner" else ""


def _format_sensor_row(entry: dict[str, Any]) -> Sequence[object]:
    templates = {"peak_age_s": "{:.3g} s", "violation_rate": "{:.2g}", "power_w": "{:.3g} W"}
    means = (_format_optional(entry[key], template) for key, template in templates.items())
    return (
        entry["name"],
        entry["rule"],
        entry["sensors"],
        entry["deliveries"],
        *means,
        ", ".join(entry["out_of_reach"]),
    )
