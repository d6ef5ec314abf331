"""The server's side of downloads: quantizes each global model and serves differences from earlier versions.

A version is the exact model rounded to a lattice, so its error is at most half a step and does not depend on
earlier errors. Earlier versions are kept as a chain of encoded reverse differences, shared by all learners.
"""

from collections import deque
from collections.abc import Collection, Iterable
from math import inf, log, sqrt
from typing import NamedTuple

import numpy as np

from airtakt.core.codec.container import Tensor, Tensors, TensorSpec, describe_layout
from airtakt.core.codec.entropy import iter_chunk_slices
from airtakt.core.codec.sensitivity import compute_max_magnitude, is_bitwise_equal, is_quantizable
from airtakt.core.codec.uploads import FULL_NOISE_SIZE, MIN_STEP
from airtakt.core.codec.versions import (
    MAX_CODE,
    ModelVersion,
    VersionedTensor,
    decode_download,
    encode_download,
)

STEP_PER_WEIGHT_RMS = 1 / 4
STEP_PER_UPDATE_RMS = 16.0
FEEDBACK_SHARE = 0.03
"""The share of an update's energy that the previous download's error may cause."""
STEP_RATIO = 3
"""Steps change by powers of 3, whose lattices are nested: a coarser step costs no bits."""
STEP_HYSTERESIS = 2.2
"""A step is kept while it is within this factor of its target."""
MAX_HISTORY_LENGTH = 64
HEADER_BYTES = 64
SAMPLE_SIZE = 8192
"""Values per version from which download sizes are estimated."""


class HistoryEntry(NamedTuple):
    digest: bytes
    reverse_difference: bytes
    """From the next newer version to this one."""
    sample: dict[str, VersionedTensor]
    tensor_digests: dict[str, bytes]


class DownloadEncoder:
    """Holds the last exact model, its version, and a history of at most one model's size."""

    def __init__(self) -> None:
        self.version = ModelVersion()
        """The latest published version."""
        self.model: dict[str, Tensor] = {}
        """A copy of the exact model behind `version`."""
        self.feedback_gain = 1.0
        """The share of the last download's error that the following update reverted, from 0 to 1.

        It is the mean curvature that training sees: near 1 if every direction matters, as in a small convex
        model, and near 0 in an overparameterized network. 1 until it is measured.
        """
        self._history: deque[HistoryEntry] = deque(maxlen=MAX_HISTORY_LENGTH)  # Newest first.

    def publish_model(self, model: Tensors, exact: Collection[str] = ()) -> ModelVersion:
        """Make `model` the latest version, and return that.

        The tensors named in `exact`, and those that `is_quantizable` rejects, are lossless. Name the frozen
        ones there. Raises `InputError` for a dtype that is not numeric.
        """
        tensors, copies, feedback = {}, {}, []
        for name, spec in describe_layout(model).items():
            tensor, previous = model[name], self.version.find_tensor(name, spec)
            is_unchanged = previous is not None and is_bitwise_equal(tensor, self.model[name])
            copies[name] = self.model.pop(name) if is_unchanged else np.array(tensor, order="C")
            flat = copies[name].reshape(-1)
            if previous and is_unchanged and not (previous.step and name in exact):
                tensors[name] = previous
            elif name in exact or not is_quantizable(name, tensor):
                tensors[name] = VersionedTensor(spec, flat)
            else:
                change = _measure_change(flat, self.model.pop(name), previous) if previous else None
                tensors[name] = _quantize_tensor(flat, spec, previous.step if previous else 0, change)
                if change and previous and previous.step:
                    feedback.append((change.feedback_gain, flat.size))
        if feedback:
            gains, sizes = zip(*feedback, strict=True)
            self.feedback_gain = float(np.average(gains, weights=sizes))
        previous_version, self.version, self.model = self.version, ModelVersion(tensors), copies
        if previous_version.tensors and previous_version.digest != self.version.digest:
            self._append_history(previous_version)
        return self.version

    def encode_downloads(self, digests: Iterable[bytes | None]) -> dict[bytes | None, bytes]:
        """Return the message for a holder of each of `digests`; for None or an unknown one, a full one."""
        requested, base = set(digests), self.version
        messages: dict[bytes | None, bytes] = {}
        if base.digest in requested:
            messages[base.digest] = encode_download(base, base)
        remaining = requested.intersection(entry.digest for entry in self._history) - messages.keys()
        for entry in self._history:
            if not remaining:
                break
            base = decode_download(entry.reverse_difference, base, max_bytes=2**62)
            if entry.digest in remaining:
                remaining.remove(entry.digest)
                messages[entry.digest] = encode_download(self.version, base)
        if unknown := requested - messages.keys():
            messages |= dict.fromkeys(unknown, encode_download(self.version))
        return messages

    def estimate_download_bits(self, digests: Iterable[bytes | None]) -> dict[bytes | None, float]:
        """Return the approximate bits per weight of each message of `encode_downloads`, from a sample."""
        sample, entries = _sample_version(self.version), {entry.digest: entry for entry in self._history}
        value_count, bits = max(sum(tensor.size for tensor in self.model.values()), 1), {}
        for digest in set(digests):
            size_bytes = HEADER_BYTES + float(len(sample))
            if digest != self.version.digest:
                size_bytes += self._estimate_bytes(sample, entries.get(digest) if digest else None)
            bits[digest] = 8 * size_bytes / value_count
        return bits

    def _estimate_bytes(self, sample: dict[str, VersionedTensor], base: HistoryEntry | None) -> float:
        size_bytes, value_count, differences = 0.0, 0, []
        for name, tensor in self.version.tensors.items():
            if base and base.tensor_digests.get(name) == tensor.digest:
                continue
            if not tensor.step:
                size_bytes += tensor.data.nbytes
                continue
            codes, previous = sample[name].data.astype(np.int32), base.sample.get(name) if base else None
            if previous and previous.spec == tensor.spec and len(previous.data) == len(codes):
                codes -= previous.predict_codes(slice(None), tensor.step)
            differences.append(codes)
            value_count += len(tensor.data)
        if differences:
            counts = np.unique_counts(np.concatenate(differences)).counts
            size_bytes -= value_count / 8 * float(np.average(np.log2(counts / counts.sum()), weights=counts))
        return size_bytes

    def _append_history(self, previous: ModelVersion) -> None:
        tensor_digests = {name: tensor.digest for name, tensor in previous.tensors.items()}
        reverse_difference = encode_download(previous, self.version)
        self._history.appendleft(
            HistoryEntry(previous.digest, reverse_difference, _sample_version(previous), tensor_digests)
        )
        max_bytes = sum(tensor.nbytes for tensor in self.model.values())
        while (
            len(self._history) > 1 and sum(len(each.reverse_difference) for each in self._history) > max_bytes
        ):
            self._history.pop()


class TensorChange(NamedTuple):
    update_rms: float
    feedback_gain: float


def _measure_change(flat: Tensor, previous_exact: Tensor, previous: VersionedTensor) -> TensorChange | None:
    """Compare the update with the previous download's error. None if the previous tensor was not finite."""
    sums, working_dtype = np.zeros(3), np.promote_types(flat.dtype, np.float32)
    with np.errstate(all="ignore"):
        for chunk in iter_chunk_slices(len(flat)):
            before = previous_exact.reshape(-1)[chunk].astype(working_dtype, copy=False)
            update, error = flat[chunk] - before, previous.dequantize_values(chunk) - before
            sums += (update @ update, error @ error, update @ error)
    if not np.isfinite(sums).all():
        return None
    update_energy, error_energy, correlation = sums.tolist()
    update_rms = sqrt(update_energy / len(flat))
    if not error_energy:
        return TensorChange(update_rms, 0.0)
    # The regression coefficient of the update on the error, plus its standard error.
    return TensorChange(update_rms, min(abs(correlation) / error_energy + update_rms / sqrt(error_energy), 1))


def _quantize_tensor(
    flat: Tensor, spec: TensorSpec, previous_step: float, change: TensorChange | None
) -> VersionedTensor:
    working = flat.astype(np.promote_types(flat.dtype, np.float32), copy=False)
    target = STEP_PER_WEIGHT_RMS * sqrt(float(working @ working) / max(len(flat), FULL_NOISE_SIZE))
    if change:
        # An error of variance step^2 / 12 adds at most `feedback_gain` times that to the next update.
        stable_ratio = sqrt(12 * FEEDBACK_SHARE / change.feedback_gain) if change.feedback_gain else inf
        target = min(target, change.update_rms * min(STEP_PER_UPDATE_RMS, stable_ratio))
    max_magnitude = compute_max_magnitude(flat)
    step = target = max(target, STEP_HYSTERESIS * max_magnitude / MAX_CODE, MIN_STEP)
    if previous_step:
        is_near = 1 / STEP_HYSTERESIS < target / previous_step < STEP_HYSTERESIS
        step = previous_step * STEP_RATIO ** (
            0 if is_near else round(log(target / previous_step, STEP_RATIO))
        )
    step = float(np.float32(step))
    codes = np.empty(len(flat), np.int16 if max_magnitude / step < 2**15 - 1 else np.int32)
    for chunk in iter_chunk_slices(len(flat)):
        codes[chunk] = np.rint(working[chunk] / step)
    return VersionedTensor(spec, codes, step)


def _sample_version(version: ModelVersion) -> dict[str, VersionedTensor]:
    value_count = sum(len(tensor.data) for tensor in version.tensors.values())
    stride = value_count // SAMPLE_SIZE
    while stride > 1 and np.gcd(stride, 2 * 3 * 5 * 7) > 1:  # Avoids aliasing with the tensors' dimensions.
        stride += 1
    return {
        name: VersionedTensor(tensor.spec, tensor.data[:: stride or 1].copy(), tensor.step)
        for name, tensor in version.tensors.items()
    }
