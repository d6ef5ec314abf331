"""Text and JSON output of `airtakt inspect --against`."""

from dataclasses import asdict
from typing import Any

from airtakt.cli.output import print_table, stdout
from airtakt.workflows.inspection.comparison import RecordingComparison, format_flow
from airtakt.workflows.inspection.ratios import RateChange

MAX_FLOW_ROWS = 100
_COLUMNS = ["before", "after", "after / before, 95 % interval", "verdict"]


def print_comparison(result: RecordingComparison) -> None:
    """Print the changes of the whole site, then those of the flows with the most downtime."""
    (before_s, after_s), (before_rounds, after_rounds) = result.observed_s, result.round_counts
    print_table(
        f"From {before_s:,.0f} s with {before_rounds:,} rounds to {after_s:,.0f} s with {after_rounds:,}",
        ["", *_COLUMNS],
        [
            ["Downtime share", *_format_change(result.downtime_share, after_s, "s")],
            ["Downtime per round, s", *_format_change(result.downtime_per_round_s, after_rounds, "rounds")],
            ["Mean round with pauses, s", *_format_change(result.round_s, after_rounds, "rounds")],
        ],
    )
    flows = [(key, change) for key, change in result.flows.items() if change.ratio_interval]
    flows.sort(key=lambda flow: -(flow[1].after or 0))
    if flows:
        rows = [
            [*format_flow(key), *_format_change(change, after_s, "s")]
            for key, change in flows[:MAX_FLOW_ROWS]
        ]
        print_table("Downtime share of the flows that had any", ["device", "direction", *_COLUMNS], rows)
    if len(flows) > MAX_FLOW_ROWS:
        stdout.print(f"... and {len(flows) - MAX_FLOW_ROWS:,} more; --json lists them all.")
    if result.round_s.verdict == "censored":
        stdout.print("Rounds timed out, so their true duration is unknown; increase the timeout.")
    for note in result.notes:
        stdout.print(note)


def serialize_comparison(result: RecordingComparison) -> dict[str, Any]:
    """Return the `--json` object. An unbounded end of an interval is null."""
    return {
        "observed_s": dict(zip(("before", "after"), result.observed_s, strict=True)),
        "rounds": dict(zip(("before", "after"), result.round_counts, strict=True)),
        "downtime_share": asdict(result.downtime_share),
        "downtime_per_round_s": asdict(result.downtime_per_round_s),
        "round_s": asdict(result.round_s),
        "flows": [
            dict(zip(("device", "direction"), format_flow(key), strict=True)) | asdict(change)
            for key, change in result.flows.items()
        ],
        "notes": result.notes,
    }


def _format_change(change: RateChange, observed: float, unit: str) -> list[str]:
    verdict = change.verdict
    if factor := change.required_factor:
        more = f"{(factor - 1) * observed:,.0f} more {unit}"
        verdict += (
            f"; needs both recordings {factor:,.1f} times as long"
            if change.extends_both
            else f"; needs {more}"
        )
    return [
        *("-" if value is None else f"{value:.3g}" for value in (change.before, change.after)),
        " to ".join(f"{bound:.3g}" for bound in change.ratio_interval or ()) or "-",
        verdict,
    ]
