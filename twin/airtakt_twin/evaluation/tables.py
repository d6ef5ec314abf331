"""Tidy tables of results, one observation per row, and their CSV form."""

import csv
from collections.abc import Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import TypeAlias

from airtakt.core.errors import InputError
from airtakt_twin.evaluation.episode_result import EpisodeResult
from airtakt_twin.evaluation.statistics import PolicySummary

Row: TypeAlias = dict[str, object]
ResultsByPolicy: TypeAlias = Mapping[str, Sequence[EpisodeResult]]

TABLE_NAMES = ("summary", "rounds", "flows")
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def build_round_rows(results: ResultsByPolicy) -> list[Row]:
    """Return one row per policy, episode and round."""
    return [
        {
            "policy": policy,
            "episode": episode,
            "episode_seed": result.seed,
            "round": index,
            "delay_s": float(result.delay_s[index]),
            "pause_s": float(result.pause_s[index]),
            "selected_count": int(result.selected[index]),
            "timed_out": bool(result.timed_out[index]),
            "unprotected": bool(result.unprotected[index]),
            "fallback": bool(result.fallback[index]),
        }
        for policy, episodes in results.items()
        for episode, result in enumerate(episodes)
        for index in range(len(result.delay_s))
    ]


def build_flow_rows(results: ResultsByPolicy) -> list[Row]:
    """Return one row per policy, episode, URLLC device and direction."""
    return [
        {
            "policy": policy,
            "episode": episode,
            "episode_seed": result.seed,
            "device": flow.device,
            "group": flow.group,
            "direction": flow.direction,
            "x_m": flow.x_m,
            "y_m": flow.y_m,
            "cell": flow.cell,
            "availability": float(result.availability[index]),
            "required_availability": float(result.required[index]),
            "violated": bool(result.availability[index] < result.required[index]),
            "downtime_s": float(result.downtime_s[index]),
        }
        for policy, episodes in results.items()
        for episode, result in enumerate(episodes)
        for index, flow in enumerate(result.flows)
    ]


def build_summary_row(summary: PolicySummary) -> Row:
    """Return one policy's metrics, with the bounds of each 95 % interval in `_low` and `_high` columns."""
    row: Row = {"policy": summary.policy}
    for name, value, interval in (
        ("delay_median_s", summary.delay_median_s, summary.delay_median_interval_s),
        ("delay_change", summary.delay_change, summary.delay_change_interval),
        ("violation_share", summary.violation_share, summary.violation_share_interval),
        ("job_downtime_s", summary.job_downtime_s, summary.job_downtime_interval_s),
        ("job_duration_s", summary.job_duration_s, summary.job_duration_interval_s),
    ):
        low, high = interval or (None, None)
        row |= {name: value, f"{name}_low": low, f"{name}_high": high}
    return row | {
        "delay_censored": summary.delay_censored,
        "delay_max_s": summary.delay_max_s,
        "timeout_share": summary.timeout_share,
        "requirement_met": summary.requirement_met,
        "worst_availability": summary.worst_availability,
        "mean_selected": summary.mean_selected,
        "min_participation": summary.min_participation,
        "handover_count": summary.handover_count,
        "min_background_delivered_share": min(
            (flow.throughput_bps / flow.offered_bps for flow in summary.background if flow.offered_bps),
            default=None,
        ),
        "verdict": summary.verdict,
    }


def format_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Return `rows`, which have the same keys, as CSV. None becomes an empty cell."""
    text = StringIO()
    lines: list[Sequence[object]] = [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []
    csv.writer(text).writerows(map(_escape_formula, line) for line in lines)
    return text.getvalue()


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES) else value
    )


def prepare_csv_directory(directory: Path) -> None:
    """Create `directory`. Raises `InputError` if writing the tables would replace a foreign file."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"the CSV directory {directory} is a file; name a directory")
    directory.mkdir(parents=True, exist_ok=True)
    for path in (directory / f"{name}.csv" for name in TABLE_NAMES):
        if path.exists():
            with path.open("rb") as file:
                header = file.readline(1000)
            if header and not header.startswith(b"policy,"):
                raise InputError(f"{path} exists and is not an airtakt table; use another CSV directory")


def write_tables(directory: Path, tables: Mapping[str, Sequence[Row]]) -> None:
    """Write each table to `directory/NAME.csv`. Raises `InputError` like `prepare_csv_directory`."""
    prepare_csv_directory(directory)
    for name, rows in tables.items():
        (directory / f"{name}.csv").write_text(format_csv(rows), "utf-8", errors="replace", newline="")
