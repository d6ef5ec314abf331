"""Text and JSON output of `airtakt tune`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from airtakt.cli.output import print_table, stdout
from airtakt.workflows.tune import PatchedConfig
from airtakt_twin.scenario.ran import DIRECTION_NAMES
from airtakt_twin.tuning import summary
from airtakt_twin.tuning.changes import ChangeSet
from airtakt_twin.tuning.result import Prediction, TuningResult
from airtakt_twin.tuning.vendors import format_vendor_settings

MAX_FLOW_ROWS = 20


def print_tuning(result: TuningResult, patches: Sequence[PatchedConfig]) -> None:
    """Print the settings, in the gNB's syntax or as diffs of `patches`, then the predictions."""
    changes = ChangeSet(result.before.scenario, result.after.scenario)
    text, notes = format_vendor_settings(changes) if result.has_changes else ("", [])
    if result.has_changes:
        print_table("Settings to change", *changes.format_table())
    for listing in filter(None, [patch.diff for patch in patches] or [text]):
        print(listing.rstrip(), end="\n\n")  # Rich would wrap it and expand its tabs.
    print_table(summary.format_title(result), *summary.format_comparison_table(result))
    if result.unmet_flows:
        header, rows = summary.format_unmet_table(result)
        suffix = f" (the first {MAX_FLOW_ROWS}; --json lists all)" * (len(rows) > MAX_FLOW_ROWS)
        print_table(f"Flows at risk{suffix}", header, rows[:MAX_FLOW_ROWS])
    stdout.print(
        "\n".join([*(f"- {note}" for note in notes), summary.format_verdict(result)]), soft_wrap=True
    )


def serialize_tuning(result: TuningResult, patches: Sequence[PatchedConfig]) -> dict[str, Any]:
    """Return the `--json` object."""
    changes = ChangeSet(result.before.scenario, result.after.scenario)
    text, notes = format_vendor_settings(changes) if result.has_changes else ("", [])
    return {
        "scenario": changes.before.name,
        "profile": changes.after.ran.profile,
        "requirements_met": not result.unmet_flows,
        "before": _serialize_prediction(result.before),
        "after": _serialize_prediction(result.after),
        "unmet_flows": [asdict(flow) for flow in result.unmet_flows],
        "changes": [
            dict(zip(("setting", "direction", "before", "after"), row, strict=True))
            for row in changes.format_table()[1]
        ],
        "vendor_settings": text,
        "patched_configs": [{"path": str(patch.path), "diff": patch.diff} for patch in patches],
        "notes": notes,
    }


def _serialize_prediction(prediction: Prediction) -> dict[str, Any]:
    return asdict(prediction.nominal) | {
        "perturbed": asdict(prediction.perturbed),
        "capacity": {
            name: each._asdict() for name, each in zip(DIRECTION_NAMES, prediction.capacity, strict=True)
        },
        "ran": prediction.scenario.ran.model_dump(exclude_none=True),
        "tdd_pattern": prediction.scenario.carrier.tdd_pattern,
    }
