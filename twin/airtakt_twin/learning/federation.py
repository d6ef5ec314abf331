"""The learners' data and the global model of one episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from airtakt.core.arrays import Floats
from airtakt.core.codec.container import Tensor, Tensors
from airtakt.core.codec.sensitivity import is_bitwise_equal
from airtakt.core.errors import InputError
from airtakt.core.inventory import check_range
from airtakt.core.rounds import Plan, RoundOutcome, RoundRequest
from airtakt_twin.learning.tasks import LearningTask, MlpTask, find_task, partition_examples
from airtakt_twin.learning.transport import ModelTransport, SimulatedUpload
from airtakt_twin.sim.episode import LEAD_IN_S
from airtakt_twin.sim.transfer_sizes import TransferSizeModel

ALGORITHMS = ("fedavg", "gradient")
"""`gradient` is n-sync gradient descent: the plain mean of the first n stochastic gradients is a step."""


@dataclass(frozen=True, kw_only=True)
class LearningJob:
    """The task, algorithm and length of a training run."""

    data: str = "digits"
    task_path: str | None = None
    """A PyTorch task file, which replaces the built-in task `data`."""
    algorithm: str = "fedavg"
    skew: float | None = None
    """Dirichlet's alpha: the lower, the more the learners' data differ. None: an even split."""
    rounds: int = 100
    idle_before_s: float = 300.0
    """Observation time before the first round, in which the guard's error budgets accrue."""

    def __post_init__(self) -> None:
        if not self.task_path:
            find_task(self.data)
        elif not (find_spec("torch") and find_spec("threadpoolctl")):
            raise InputError("--task requires PyTorch; run `pip install '.[torch]'` in the checkout")
        if self.algorithm not in ALGORITHMS:
            raise InputError(f"unknown algorithm {self.algorithm!r}; use {' or '.join(ALGORITHMS)}")
        if self.skew is not None:
            check_range("skew", self.skew, 1e-3, 1e6)
        check_range("rounds", self.rounds, 1, 100_000)
        check_range("--idle-before", self.idle_before_s, LEAD_IN_S, 3600)

    def create_task(self, seed: int) -> LearningTask:
        """Return the task with the initial model of `seed`. Raises `InputError` for an invalid task file."""
        if not self.task_path:
            return MlpTask(find_task(self.data), seed)
        from airtakt_twin.learning.torch_task import TorchTask

        return TorchTask(self.task_path, seed)


class LocalResult(NamedTuple):
    upload: SimulatedUpload
    loss: float


class Federation(TransferSizeModel):
    """Trains when the twin asks for a round's transfer sizes, which decide whose updates are counted."""

    def __init__(self, job: LearningJob, learners: Sequence[str], seed: int, *, uses_delta: bool) -> None:
        """`seed` alone fixes the partition, the initial model and every batch, whatever the policy."""
        self._job, self._seed, self._uses_delta = job, seed, uses_delta
        self._task = task = job.create_task(seed)
        rng = np.random.default_rng([seed, 2])
        labels = np.zeros(task.example_count, np.intp) if job.skew is None else task.get_labels()
        self._shards = dict(
            zip(learners, enumerate(partition_examples(labels, len(learners), job.skew, rng)), strict=True)
        )
        self.model: Tensors = task.initial_model
        self._value_count = sum(tensor.size for tensor in self.model.values())
        self._transport = ModelTransport(task.exact_names, rng)
        self._results: dict[str, LocalResult] = {}
        self._transfer_bits: list[Floats] = []

    def compute_accuracy(self) -> float:
        """Return the global model's metric on the test set."""
        return self._task.evaluate_model(self.model)

    def compute_mean_transfer_bits(self) -> tuple[float, float]:
        """Return the bits per weight of the mean download and upload so far, counted or not."""
        download_bits, upload_bits = np.concatenate(self._transfer_bits, axis=1).mean(axis=1).tolist()
        return download_bits, upload_bits

    def complete_request(self, request: RoundRequest, held_rounds: Mapping[str, int | None]) -> RoundRequest:
        """Add the real download sizes and noise tolerance to `request`."""
        return (
            self._transport.publish_model(self.model, request, held_rounds) if self._uses_delta else request
        )

    def compute_transfer_bits(self, plan: Plan) -> Floats:
        """Train on each of `plan.devices`, and return the bits per weight of the encoded messages."""
        self._results, sizes_bytes = {}, []
        for index, download in enumerate(self._transport.iter_downloads(self.model, plan)):
            name = plan.devices[index]
            trained, loss = self._train_learner(name, download.tensors, plan.round)
            upload = self._transport.encode_upload(trained, download.tensors, self.model, plan, index)
            self._results[name] = LocalResult(upload, loss)
            sizes_bytes.append((download.size_bytes, upload.size_bytes))
        self._transfer_bits.append(8 * np.array(sizes_bytes).T / self._value_count)
        return self._transfer_bits[-1]

    def aggregate_round(self, _plan: Plan, outcome: RoundOutcome) -> RoundOutcome:
        """Average the counted learners' updates; return `outcome` with their losses and sample counts."""
        results, self._results = self._results, {}
        if outcome.timed_out:
            return outcome
        samples = {name: len(self._shards[name][1]) for name in outcome.counted}
        weights = samples if self._job.algorithm == "fedavg" else dict.fromkeys(samples, 1)
        total_weight = sum(weights.values())
        changes: dict[str, Tensor] = {}
        for name, weight in weights.items():
            for key, tensor in self._transport.decode_upload(
                results[name].upload, self.model, weight
            ).items():
                if not is_bitwise_equal(tensor, self.model[key]):
                    change = np.subtract(
                        tensor, self.model[key], dtype=np.promote_types(tensor.dtype, np.float32)
                    )
                    change *= weight / total_weight
                    if key in changes:
                        change += changes[key]
                    changes[key] = change
        self.model = dict(self.model)
        for key, change in changes.items():
            dtype, mean = self.model[key].dtype, self.model[key] + change
            self.model[key] = np.asarray(mean if dtype.kind in "fc" else np.rint(mean), dtype)
        return replace(outcome, loss={name: results[name].loss for name in samples}, samples=samples)

    def _train_learner(self, name: str, received: Tensors, round_: int) -> tuple[Tensors, float]:
        index, shard = self._shards[name]
        rng = np.random.default_rng([self._seed, 1, round_, index])
        step_count = self._task.local_steps if self._job.algorithm == "fedavg" else 1
        batches = rng.choice(shard, (step_count, self._task.batch_size))
        return self._task.train_model(received, batches, int(rng.integers(2**63)))
