"""The text of a tuning result, which the terminal and the report share."""

from collections.abc import Callable

from airtakt.core.formatting import format_count
from airtakt_twin.evaluation.statistics import format_with_interval
from airtakt_twin.scenario.ran import DIRECTION_NAMES, PROFILES
from airtakt_twin.tuning.estimates import JOB_ROUND_COUNT
from airtakt_twin.tuning.result import Prediction, TuningResult
from airtakt_twin.tuning.trials import POLICY

TextTable = tuple[list[str], list[list[str]]]
"""A header and rows."""


def format_title(result: TuningResult) -> str:
    """Return the scenario, the gNB and the size of the confirmation."""
    scenario = result.before.scenario
    return (
        f"{scenario.name} on {PROFILES[scenario.ran.profile].title}: {POLICY} without a guard, "
        f"{result.after.nominal.episode_count} fresh episodes of {JOB_ROUND_COUNT} rounds; 95 % intervals"
    )


def format_verdict(result: TuningResult) -> str:
    """Return one or two sentences on whether the requirements are met, and at which cost."""
    ratio = result.after.nominal.training_s / result.before.nominal.training_s
    if result.unmet_flows:
        flows = format_count(len(result.unmet_flows), "flow")
        outcome = f"No configuration found protects every flow: {flows} at risk."
    else:
        outcome = "Every flow is predicted to meet its requirement without pauses."
    if result.after.nominal.timeout_share:
        return (
            f"{outcome} Rounds time out, so the training time is a lower bound; increase training.timeout_s."
        )
    if not result.has_changes:
        return f"{outcome} The present configuration is the best found; change nothing."
    return f"{outcome} Training takes {ratio:.2f} times as long as before."


def format_comparison_table(result: TuningResult) -> TextTable:
    """Return the predictions for the present and the tuned configuration."""
    rows = []

    def add_row(label: str, format_prediction: Callable[[Prediction], str]) -> None:
        rows.append([label, format_prediction(result.before), format_prediction(result.after)])

    def add_estimate(label: str, condition: str, field: str, interval_field: str, format_spec: str) -> None:
        def format_prediction(prediction: Prediction) -> str:
            values = vars(getattr(prediction, condition))
            return format_with_interval(values[field], values[interval_field], format_spec)

        add_row(label, format_prediction)

    violation = ("violation_share", "violation_share_interval", ".3f")
    add_estimate("Violation share", "nominal", *violation)
    add_estimate(
        f"... with link errors of {result.before.scenario.ran.link_error_db:g} dB", "perturbed", *violation
    )
    add_estimate("Downtime share", "nominal", "downtime_share", "downtime_share_interval", ".1e")
    add_estimate("Median round, s", "nominal", "round_median_s", "round_median_interval_s", ".2f")
    add_estimate(f"{JOB_ROUND_COUNT} rounds, s", "nominal", "training_s", "training_interval_s", ".1f")
    if result.before.nominal.timeout_share or result.after.nominal.timeout_share:
        add_row("Rounds timed out", lambda prediction: f"{prediction.nominal.timeout_share:.0%}")
    if result.before.scenario.background:
        add_row(
            "Background traffic delivered", lambda prediction: f"{prediction.nominal.background_share:.1%}"
        )
    for name, *capacities in zip(DIRECTION_NAMES, result.before.capacity, result.after.capacity, strict=True):
        rows.append(
            [f"Peak {name} rate of a cell, Mbit/s"]
            + [f"{each.peak_rate_bps / 1e6:.0f} ({each.prb_share:.0%} of the PRBs)" for each in capacities]
        )
    return ["", "Before", "After"], rows


def format_unmet_table(result: TuningResult) -> TextTable:
    """Return the flows that are at risk, the most endangered first."""
    return ["Device", "Direction", "Required", "Best reached", "Risk per job", "Cause"], [
        [
            *(flow.device, flow.direction, f"{flow.required:g}", f"{flow.availability:.6f}"),
            *(f"{flow.violation_probability:.0%}", flow.cause),
        ]
        for flow in result.unmet_flows
    ]
