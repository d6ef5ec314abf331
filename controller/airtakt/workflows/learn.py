"""`airtakt learn`: fits the scenario's model size to the task, and writes the result tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from airtakt_twin.learning.comparison import Curve
    from airtakt_twin.learning.federation import LearningJob
    from airtakt_twin.scenario import Scenario


class LearningSetup(NamedTuple):
    scenario: "Scenario"
    default_target: float
    weight_count: int
    size_scale: float | None
    """The factor on every message's size, or None if the twin carries the real sizes."""


def prepare_learning(scenario: "Scenario", job: "LearningJob") -> LearningSetup:
    """Return the setup for `job`. Raises `InputError` for an invalid task file.

    A task file's model has its real size unless `scenario` sets `training.model_bytes`. The built-in models
    are too small to load a network, so they always stand in for a model of that size.
    """
    task = job.create_task(seed=0)
    weight_count = sum(tensor.size for tensor in task.initial_model.values())
    if job.task_path and "model_bytes" not in scenario.training.model_fields_set:
        scenario = scenario.apply_overrides({"training.model_bytes": 4 * weight_count})
        return LearningSetup(scenario, task.target, weight_count, None)
    return LearningSetup(
        scenario, task.target, weight_count, scenario.training.model_bytes / (4 * weight_count)
    )


def write_learning_tables(
    directory: Path, curves: Mapping[str, Sequence["Curve"]], summaries: Sequence[Mapping[str, Any]]
) -> None:
    """Write the CSV tables of `airtakt evaluate`, with each round's accuracy and the JSON `summaries`."""
    from airtakt_twin.evaluation.tables import build_flow_rows, build_round_rows, write_tables

    results = {
        policy: [curve.episode_result for curve in episodes if curve.episode_result]
        for policy, episodes in curves.items()
    }
    accuracies = [
        value for each in curves.values() for curve in each for value in curve.accuracy[1:].tolist()
    ]
    rounds = [
        row | {"accuracy": value} for row, value in zip(build_round_rows(results), accuracies, strict=True)
    ]
    summary = [_split_intervals(row) for row in summaries]
    write_tables(directory, {"summary": summary, "rounds": rounds, "flows": build_flow_rows(results)})


def _split_intervals(summary: Mapping[str, Any]) -> dict[str, object]:
    row: dict[str, object] = {}
    for key, value in summary.items():
        if "_interval" in key:
            name = key.replace("_interval", "")
            row[f"{name}_low"], row[f"{name}_high"] = value or (None, None)
        else:
            row[key] = value
    return row
