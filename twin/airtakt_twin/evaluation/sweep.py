"""Policy comparison over a grid of scenario settings, resumable point by point."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from importlib.metadata import version
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from airtakt.core.errors import InputError, LimitError
from airtakt.policy.catalog import split_spec
from airtakt_twin.evaluation.comparison import evaluate_policies, get_episode_seeds
from airtakt_twin.evaluation.policies import EvaluatedPolicy
from airtakt_twin.evaluation.statistics import summarize_policies
from airtakt_twin.evaluation.tables import Row, build_summary_row, format_csv
from airtakt_twin.scenario import Scenario, to_toml
from airtakt_twin.scenario.files import parse_override
from airtakt_twin.sim.workers import ProgressCallback

MAX_POINTS = 1000


@dataclass(frozen=True)
class GridPoint:
    settings: Mapping[str, Any]
    scenario: Scenario
    digest: str
    """Identifies everything that determines the point's results."""

    def label_rows(self, rows: Sequence[Row]) -> list[Row]:
        """Return `rows` with one leading column per varied key."""
        labels = {
            key: json.dumps(value) if isinstance(value, list | tuple | dict) else value
            for key, value in self.settings.items()
        }
        return [labels | row for row in rows]


def parse_variations(variations: Sequence[str]) -> dict[str, list[Any]]:
    """Parse texts of the form `KEY=V1,V2`. Raises `InputError` for a malformed or repeated key."""
    values_by_key: dict[str, list[Any]] = {}
    for variation in variations:
        key, equals, text = (part.strip() for part in variation.partition("="))
        if not (key and equals and text):
            raise InputError(f"--vary is {variation!r}; write it like carrier.bandwidth_mhz=20,40")
        if key in values_by_key:
            raise InputError(f"--vary names {key} twice; list all its values in one option")
        _, values = parse_override(f"{key}=[{text}]")
        if not isinstance(values, list):  # Unquoted strings are not a TOML array.
            values = [parse_override(f"{key}={item}")[1] for item in text.split(",")]
        values_by_key[key] = values
    return values_by_key


class Sweep:
    """Every combination of the values in `vary`, each evaluated on the same episode seeds."""

    def __init__(
        self,
        scenario: Scenario,
        vary: Mapping[str, Sequence[Any]],
        policies: Sequence[str],
        *,
        episodes: int,
        rounds: int,
        seed: int,
    ) -> None:
        """Raises `InputError` if a point is invalid, and `LimitError` above `MAX_POINTS`."""
        self._policies = list(dict.fromkeys(policies))
        self._episodes, self._rounds, self._seed = episodes, rounds, seed
        point_count = prod(map(len, vary.values()))
        if not (vary and point_count and policies):
            raise InputError("a sweep needs at least one policy and one varied key with values")
        if point_count > MAX_POINTS:
            raise LimitError(
                f"the sweep has {point_count:,} points; vary at most {MAX_POINTS:,} combinations"
            )
        policy_files = [Path(split_spec(spec)[0]) for spec in self._policies]
        identity = json.dumps([version("airtakt"), self._policies, episodes, rounds, seed]).encode()
        identity += b"".join(path.read_bytes() for path in policy_files if path.suffix and path.is_file())
        self.points: list[GridPoint] = []
        for values in product(*vary.values()):
            settings = dict(zip(vary, values, strict=True))
            try:
                point_scenario = scenario.apply_overrides(settings)
            except InputError as error:
                raise type(error)(f"at {_format_settings(settings)}: {error}") from None
            digest = hashlib.sha256(identity + to_toml(point_scenario).encode()).hexdigest()
            self.points.append(GridPoint(settings, point_scenario, digest))

    def run(
        self, pool: Executor, csv_path: Path | None, report_progress: ProgressCallback, *, overwrite: bool
    ) -> list[Row]:
        """Return one row per point and policy, and keep `csv_path` current after each point.

        Finished points are read from the checkpoint beside `csv_path`. Raises `InputError` if a policy cannot
        run at a point, or if `csv_path` holds other content and `overwrite` is unset.
        """
        checkpoint = _SweepCheckpoint(csv_path)
        if csv_path and csv_path.exists() and not overwrite:
            expected_lines = format_csv(self._collect_rows(checkpoint)).encode().splitlines()
            if not set(csv_path.read_bytes().splitlines()) <= set(expected_lines):
                raise InputError(
                    f"{csv_path} was edited or holds other results; choose another --csv, or add --overwrite"
                )
        pending = [point for point in self.points if point.digest not in checkpoint.rows]
        for point, spec in product(pending, self._policies):
            try:
                EvaluatedPolicy(spec).check(point.scenario, get_episode_seeds(self._seed, self._episodes)[0])
            except InputError as error:
                raise type(error)(f"at {_format_settings(point.settings)}: {error}") from None
        for index, point in enumerate(pending):
            results = evaluate_policies(
                point.scenario,
                self._policies,
                pool,
                episodes=self._episodes,
                rounds=self._rounds,
                seed=self._seed,
                report_progress=lambda done, total, index=index: report_progress(  # type: ignore[misc]
                    index + done / total, len(pending)
                ),
            )
            checkpoint.add_point(point.digest, [*map(build_summary_row, summarize_policies(results))])
            self._write_csv(csv_path, checkpoint)
        self._write_csv(csv_path, checkpoint)
        return self._collect_rows(checkpoint)

    def _collect_rows(self, checkpoint: "_SweepCheckpoint") -> list[Row]:
        return [
            row for point in self.points for row in point.label_rows(checkpoint.rows.get(point.digest, ()))
        ]

    def _write_csv(self, csv_path: Path | None, checkpoint: "_SweepCheckpoint") -> None:
        if csv_path:
            partial_path = csv_path.with_name(f"{csv_path.name}.partial")
            partial_path.write_text(format_csv(self._collect_rows(checkpoint)), "utf-8", newline="")
            partial_path.replace(csv_path)


class _SweepCheckpoint:
    """The rows of finished points by digest, appended as JSON lines to `FILE.csv.checkpoint`."""

    def __init__(self, csv_path: Path | None) -> None:
        self._path = csv_path.with_name(f"{csv_path.name}.checkpoint") if csv_path else None
        self.rows: dict[str, Sequence[Row]] = {}
        for line in self._path.read_bytes().splitlines() if self._path and self._path.exists() else ():
            try:
                self.rows |= json.loads(line)
            except ValueError:  # A line that an interruption truncated; its point is evaluated again.
                continue

    def add_point(self, digest: str, rows: Sequence[Row]) -> None:
        """Store the rows of one finished point."""
        self.rows[digest] = rows
        if self._path:
            with self._path.open("a") as file:
                file.write(f"\n{json.dumps({digest: rows})}")


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())
