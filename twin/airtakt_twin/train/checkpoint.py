"""A checkpoint directory, from which training resumes deterministically."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from airtakt.core.errors import InputError
from airtakt_twin.train.checkpoint_v1 import migrate_state
from airtakt_twin.train.job_settings import JobSettings, export_settings, is_settings_match
from airtakt_twin.train.replay import Trajectory, pack_trajectories, unpack_trajectories

CHECKPOINT_VERSION = 2


class Checkpoint:
    """One trajectory file per step, written once, and a state file that is then replaced atomically."""

    def __init__(self, directory: Path, settings: JobSettings) -> None:
        """Create `directory` if it is missing. Only a checkpoint of the same `settings` can be loaded."""
        self._directory, self._settings, self._state_path = directory, settings, directory / "state.pt"
        directory.mkdir(exist_ok=True)

    def load(self) -> dict[str, Any] | None:
        """Return any saved state. Raises `InputError` if it is corrupt, newer or of other settings."""
        if not self._state_path.exists():
            return None
        with self._translate_read_errors(self._state_path):
            state: dict[str, Any] = torch.load(self._state_path, weights_only=True)
            version = int(state.get("version", 1))
            if version == 1:
                state = migrate_state(state, self._settings)
        if version > CHECKPOINT_VERSION:
            raise InputError(
                f"{self._directory} has checkpoint version {version}, but this release reads up to version "
                f"{CHECKPOINT_VERSION}; upgrade airtakt, or choose another --out"
            )
        if not is_settings_match(state.get("settings"), self._settings):
            raise InputError(
                f"{self._directory} belongs to a training run with other settings; "
                "repeat that run's command to resume it, or choose another --out"
            )
        return state

    def load_trajectories(self, step_count: int) -> Iterator[Trajectory]:
        """Yield the trajectories of the first `step_count` steps. Raises `InputError` for a corrupt file."""
        for path in map(self._get_rounds_path, range(step_count)):
            with self._translate_read_errors(path), np.load(path) as arrays:
                yield from unpack_trajectories(dict(arrays))

    def save(self, step: int, trajectories: Sequence[Trajectory], state: dict[str, Any]) -> None:
        """Write the `trajectories` of `step`, then replace the state file atomically."""
        np.savez(self._get_rounds_path(step), allow_pickle=False, **pack_trajectories(trajectories))
        partial_path = self._state_path.with_suffix(".partial")
        header = {"version": CHECKPOINT_VERSION, "settings": export_settings(self._settings)}
        torch.save(state | header, partial_path)
        partial_path.replace(self._state_path)

    def write_final_policy(self, model: bytes, output_path: Path) -> None:
        """Write `model` to `output_path` atomically, then delete the checkpoint."""
        partial_path = self._state_path.with_suffix(".partial")
        partial_path.write_bytes(model)
        partial_path.replace(output_path)
        for path in [self._state_path, *self._directory.glob("rounds-*.npz")]:
            path.unlink()
        if not any(self._directory.iterdir()):
            self._directory.rmdir()

    @contextmanager
    def _translate_read_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A corrupt archive raises many exception types.
            raise InputError(f"{path} is corrupt; remove {self._directory} to restart training") from error

    def _get_rounds_path(self, step: int) -> Path:
        return self._directory / f"rounds-{step:05}.npz"
