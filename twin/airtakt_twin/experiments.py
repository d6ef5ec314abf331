"""The Python API of `airtakt evaluate` and `airtakt sweep`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from airtakt_twin.evaluation.comparison import evaluate_policies
from airtakt_twin.evaluation.statistics import PolicySummary, summarize_policies
from airtakt_twin.evaluation.sweep import Sweep
from airtakt_twin.evaluation.tables import (
    ResultsByPolicy,
    Row,
    build_flow_rows,
    build_round_rows,
    build_summary_row,
    format_csv,
    write_tables,
)
from airtakt_twin.scenario import Scenario, load_scenario
from airtakt_twin.sim.workers import ProgressCallback, create_executor, ignore_progress


@dataclass(frozen=True)
class Evaluation:
    """The result of `run_evaluation`. A table is a list of dicts, which `pandas.DataFrame` accepts."""

    scenario: Scenario
    seed: int
    results: ResultsByPolicy

    @cached_property
    def summaries(self) -> list[PolicySummary]:
        return summarize_policies(self.results)

    @cached_property
    def tables(self) -> dict[str, list[Row]]:
        """The tables `summary`, `rounds` and `flows`."""
        return {
            "summary": [*map(build_summary_row, self.summaries)],
            "rounds": build_round_rows(self.results),
            "flows": build_flow_rows(self.results),
        }

    def write_csv(self, directory: str | Path) -> None:
        """Write each table to `directory/NAME.csv`. Raises `InputError` if that is a foreign file."""
        write_tables(Path(directory), self.tables)

    def write_report(self, path: str | Path, command: str = "run_evaluation") -> None:
        """Write a self-contained HTML page that cites `command` as its origin."""
        from airtakt_twin.report.comparison import Comparison  # Matplotlib is slow to import.
        from airtakt_twin.report.evaluation_page import write_evaluation

        downloads = {f"{name}.csv": format_csv(rows) for name, rows in self.tables.items() if rows}
        write_evaluation(Path(path), Comparison(self.scenario, self.seed, self.results), command, downloads)


@dataclass(frozen=True)
class SweepResult:
    """The result of `run_sweep`."""

    scenario: Scenario
    keys: tuple[str, ...]
    rows: list[Row]
    """One per point and policy: the varied `keys`, then the columns of the `summary` table."""

    def write_report(self, path: str | Path, command: str = "run_sweep") -> None:
        """Write a self-contained HTML page that cites `command` as its origin."""
        from airtakt_twin.report.sweep_page import write_sweep  # Matplotlib is slow to import.

        write_sweep(Path(path), self.scenario, self.keys, self.rows, command)


def run_evaluation(
    scenario: str | Path | Scenario,
    policies: Sequence[str],
    *,
    episodes: int = 10,
    rounds: int = 50,
    seed: int = 0,
    workers: int | None = 1,
    histograms: bool = True,
    on_progress: ProgressCallback = ignore_progress,
) -> Evaluation:
    """Compare `policies` with common random numbers; the first is the reference.

    `workers=None` uses every core. `histograms` collects the latency and SINR distributions for the report.
    Raises `InputError` for an invalid scenario or policy.
    """
    scenario = _resolve_scenario(scenario)
    with create_executor(workers) as pool:
        results = evaluate_policies(
            scenario,
            policies,
            pool,
            episodes=episodes,
            rounds=rounds,
            seed=seed,
            histograms=histograms,
            report_progress=on_progress,
        )
    return Evaluation(scenario, seed, results)


def run_sweep(
    scenario: str | Path | Scenario,
    vary: Mapping[str, Sequence[Any]],
    policies: Sequence[str],
    *,
    csv_path: str | Path | None = None,
    overwrite: bool = False,
    episodes: int = 10,
    rounds: int = 50,
    seed: int = 0,
    workers: int | None = 1,
    scheduler: str | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> SweepResult:
    """Compare `policies` at every combination of the values in `vary`, which maps scenario keys to values.

    With `csv_path`, rows are written after each point and a repeated call resumes. `scheduler` is the address
    of a Dask scheduler. Raises `InputError` before any simulation if a point or policy is invalid.
    """
    scenario = _resolve_scenario(scenario)
    sweep = Sweep(scenario, vary, policies, episodes=episodes, rounds=rounds, seed=seed)
    with create_executor(workers, scheduler) as pool:
        rows = sweep.run(pool, Path(csv_path) if csv_path else None, on_progress, overwrite=overwrite)
    return SweepResult(scenario, tuple(vary), rows)


def _resolve_scenario(scenario: str | Path | Scenario) -> Scenario:
    return scenario if isinstance(scenario, Scenario) else load_scenario(scenario)
