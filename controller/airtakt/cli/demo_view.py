"""Text and JSON output of `airtakt demo`."""

from typing import Any

from airtakt.cli.json_results import serialize_policy_summary
from airtakt.cli.output import print_table, stderr, stdout
from airtakt.core.rounds import Plan, RoundOutcome
from airtakt.workflows.demo import BASELINE_LABELS, DemoResult
from airtakt_twin.evaluation.statistics import format_with_interval
from airtakt_twin.tuning.result import Performance


def print_header(address: str, metrics_url: str) -> None:
    """Print the daemon's addresses and the column headings of `print_round`."""
    stderr.print(f"Daemon: {address}   Metrics: {metrics_url}\n")
    stderr.print(
        f"{'Round':>5}  {'Delay':>7}  {'Pause':>7}  {'Availability':>12}  {'Peak age':>8}  Plan", style="bold"
    )


def print_round(plan: Plan, outcome: RoundOutcome, result: DemoResult) -> None:
    """Print one line for a finished round to standard error."""
    selection = f"{len(plan.devices)} by {plan.policy}"
    selection += f", {len(plan.added_by_floor)} for the floor" * bool(plan.added_by_floor)
    stderr.print(
        f"{result.round_count:>5}  {outcome.delay_s:>5.2f} s  {plan.start_after_s:>5.2f} s  "
        f"{format_with_interval(result.worst_availability, None, '.5f'):>12}  "
        f"{format_with_interval(result.peak_aoi_s, None, '.3f'):>6} s  {selection}"
    )


def print_summary(result: DemoResult) -> None:
    """Print the daemon's results next to those of the baselines."""
    rows = [("airtakt", result.delay_median_s, result.worst_availability)]
    rows += [
        (BASELINE_LABELS[baseline.policy], baseline.delay_median_s, baseline.worst_availability)
        for baseline in result.baselines
    ]
    stdout.print()
    print_table(
        f"{result.round_count} rounds in the paper's factory",
        ["Plans by", "Median round, s", "Worst URLLC availability"],
        [
            (
                name,
                format_with_interval(delay_s, None, ".2f"),
                format_with_interval(availability, None, ".5f"),
            )
            for name, delay_s, availability in rows
        ],
    )
    if result.peak_aoi_s and result.sensor_power_w:
        stdout.print(
            f"The sensors' mean peak age of information was {result.peak_aoi_s * 1e3:.0f} ms, "
            f"at a mean power of {result.sensor_power_w * 1e6:.1f} uW."
        )


def print_gnb_settings(by_settings: dict[str, Performance]) -> None:
    """Print the results of `compare_gnb_settings`."""
    labels = {"default": "OCUDU's defaults", "reuse": "A PRB range per cell, and a lower BLER target"}
    stdout.print()
    print_table(
        "The same factory with a required availability of 0.9999, without pauses",
        ["gNB settings", "Median round, s", "URLLC flows below it"],
        [
            (labels[name], f"{each.round_median_s:.2f}", f"{each.violation_share:.0%}")
            for name, each in by_settings.items()
        ],
    )
    stdout.print("Search for the best settings: airtakt tune strict --ran ocudu --out tuned.toml")


def serialize_demo_result(result: DemoResult, by_settings: dict[str, Performance]) -> dict[str, Any]:
    """Return the `--json` object."""
    return {
        "rounds": result.round_count,
        "delay_median_s": result.delay_median_s,
        "worst_availability": result.worst_availability,
        "peak_aoi_s": result.peak_aoi_s,
        "sensor_power_w": result.sensor_power_w,
        "baselines": [serialize_policy_summary(baseline) for baseline in result.baselines],
        "gnb_settings": {
            name: {"delay_median_s": each.round_median_s, "violation_share": each.violation_share}
            for name, each in by_settings.items()
        },
    }
