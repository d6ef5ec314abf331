"""A user's PyTorch task, loaded from a Python file."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from pathlib import Path
from runpy import run_path
from traceback import extract_tb
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from airtakt.core.arrays import Ints
from airtakt.core.codec.container import Tensor, Tensors
from airtakt.core.errors import InputError
from airtakt.core.inventory import check_range

SETTINGS = {"BATCH_SIZE": 32, "LOCAL_STEPS": 5, "TARGET": 0.9}
"""The constants that a task file may set, with their defaults."""
LEARNING_RATE = 0.05
EVALUATION_BATCH_SIZE = 256


class TaskFile:
    """The definitions and data sets of a task file. Raises `InputError` if they are missing or fail."""

    def __init__(self, path: str) -> None:
        if not Path(path).is_file():
            raise InputError(f"task file {path} does not exist; check the path of --task")
        self.path = path
        sys.path.append(str(Path(path).parent))  # For modules beside the file.
        with self.translate_errors():
            self.definitions = run_path(path, run_name="airtakt_task")
            for name in ("build_model", "load_datasets"):
                if not callable(self.definitions.get(name)):
                    raise InputError(f"it defines no function {name}(); add one")
            settings = {name: self.definitions.get(name, default) for name, default in SETTINGS.items()}
            self.batch_size, self.local_steps = int(settings["BATCH_SIZE"]), int(settings["LOCAL_STEPS"])
            self.target = float(settings["TARGET"])
            check_range("BATCH_SIZE", self.batch_size, 1, 1e6)
            check_range("LOCAL_STEPS", self.local_steps, 1, 1e6)
            torch.manual_seed(0)  # Every worker process must draw the same random split.
            datasets = self.definitions["load_datasets"]()
            if not isinstance(datasets, tuple | list) or len(datasets) != 2 or not all(map(len, datasets)):
                raise InputError("load_datasets() must return a training and a test Dataset, neither empty")
            self.training_set, self.test_set = datasets

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn an exception in the user's code into an `InputError` that names the file and line.

        What that code prints goes to standard error, since standard output carries the results.
        """
        try:
            with redirect_stdout(sys.stderr):
                yield
        except Exception as error:
            lines = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == self.path]
            cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            raise InputError(f"task {self.path}{f', line {lines[-1]}' if lines else ''}: {cause}") from error


@cache
def load_task_file(path: str) -> TaskFile:
    """Return the task file at `path`, loading it once in each process."""
    return TaskFile(path)


class TorchTask:
    """One episode's model. All learners train on the same module, one after another."""

    def __init__(self, path: str, seed: int) -> None:
        self._file = file = load_task_file(path)
        self.batch_size, self.local_steps, self.target = file.batch_size, file.local_steps, file.target
        self.example_count = len(file.training_set)
        self._compute_loss = file.definitions.get("compute_loss", torch.nn.functional.cross_entropy)
        self._compute_metric = file.definitions.get("compute_metric", _compute_accuracy)
        self._build_optimizer: Callable[..., torch.optim.Optimizer] = file.definitions.get(
            "build_optimizer", lambda parameters: torch.optim.SGD(parameters, LEARNING_RATE)
        )
        with file.translate_errors():
            torch.manual_seed(seed)
            self._module = file.definitions["build_model"]()
            if not isinstance(self._module, torch.nn.Module):
                raise InputError(f"build_model() returned a {type(self._module).__name__}; return a Module")
            trainable = {name for name, each in self._module.named_parameters() if each.requires_grad}
            if not trainable:
                raise InputError("the model has no trainable parameter; set requires_grad on one")
            self.initial_model: Tensors = self._export_model()
        self.exact_names = frozenset(self.initial_model.keys() - trainable)

    def get_labels(self) -> Ints:
        """Return each training example's class. Raises `InputError` unless the targets are integers."""
        with self._file.translate_errors():
            dataset = self._file.training_set
            targets = [np.asarray(dataset[index][-1]) for index in range(self.example_count)]
            if any(target.size != 1 or target.dtype.kind not in "iub" for target in targets):
                raise InputError("--skew requires one integer class as each target; omit --skew")
            return np.array([target.item() for target in targets], np.intp)

    def train_model(self, model: Tensors, batches: Ints, seed: int) -> tuple[Tensors, float]:
        """Take a step on each row of example indices in `batches`. Return the new model and the mean loss."""
        with self._file.translate_errors():
            self._import_model(model)
            self._module.train()
            torch.manual_seed(seed)
            optimizer = self._build_optimizer(
                [each for each in self._module.parameters() if each.requires_grad]
            )
            losses = []
            for indices in batches.tolist():
                optimizer.zero_grad()
                loss = self._compute_loss(*self._run_batch(self._file.training_set, indices))
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            if not np.isfinite(losses).all():
                raise InputError(f"training diverged with loss {losses[-1]}; lower the learning rate")
            return self._export_model(), float(np.mean(losses))

    def evaluate_model(self, model: Tensors) -> float:
        """Return the metric's mean over the test set."""
        total, count = 0.0, len(self._file.test_set)
        with self._file.translate_errors(), torch.no_grad():
            self._import_model(model)
            self._module.eval()
            for start in range(0, count, EVALUATION_BATCH_SIZE):
                indices = list(range(start, min(start + EVALUATION_BATCH_SIZE, count)))
                total += len(indices) * float(
                    self._compute_metric(*self._run_batch(self._file.test_set, indices))
                )
        return total / count

    def _run_batch(self, dataset: Any, indices: list[int]) -> tuple[Any, Any]:
        batch = default_collate([dataset[index] for index in indices])
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise InputError("each example must be a tuple of the model's inputs and then the target")
        return self._module(*batch[:-1]), batch[-1]

    def _get_state(self) -> dict[str, torch.Tensor]:
        """Return the parameters and persistent buffers. A tied weight appears once."""
        persistent = self._module.state_dict().keys()
        named = (*self._module.named_parameters(), *self._module.named_buffers())
        return {name: tensor.detach() for name, tensor in named if name in persistent}

    def _export_model(self) -> dict[str, Tensor]:
        return {
            name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True).copy()
            for name, tensor in self._get_state().items()
        }

    def _import_model(self, model: Tensors) -> None:
        for name, tensor in self._get_state().items():
            tensor.copy_(torch.from_numpy(np.asarray(model[name])))


def _compute_accuracy(outputs: torch.Tensor, targets: torch.Tensor) -> float:
    return float((outputs.argmax(dim=1) == targets).float().mean())
