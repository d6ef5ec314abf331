"""A model version as learners hold it, and the lossless difference between two versions.

A quantized tensor is a step and integer codes. Differences are taken between codes, so every learner that
holds a version holds the same bits, whichever versions it held before.
"""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

import numpy as np

from airtakt.core.codec.container import (
    DIGEST_SIZE,
    NO_DIGEST,
    Layout,
    MessageKind,
    MissingBaseError,
    Tensor,
    TensorMode,
    TensorSpec,
    finish_message,
    open_message,
    read_base_digest,
    read_step,
    start_message,
    write_mode,
)
from airtakt.core.codec.entropy import EntropyReader, Integers, iter_chunk_slices, make_corruption_error

MAX_CODE = 2**23
"""The largest magnitude of a code. float32 represents every code exactly."""
MAX_MODEL_BYTES = 8 << 30
"""The default limit of a decoded download."""

_CODE_DTYPES = {TensorMode.CODES_INT16: "int16", TensorMode.CODES_INT32: "int32"}


@dataclass(frozen=True, eq=False)
class VersionedTensor:
    spec: TensorSpec
    data: Tensor
    """Flat: the values themselves, or int16 or int32 codes."""
    step: float = 0.0
    """A value is its code times `step`. 0: `data` is exact."""

    @cached_property
    def digest(self) -> bytes:
        digest = sha256(f"{self.spec.dtype} {self.spec.shape} {self.step.hex()}".encode())
        digest.update(self.data.view(np.uint8).data)
        return digest.digest()

    def dequantize_values(self, index: slice = slice(None)) -> Tensor:
        """Return a new flat array of the values at `index`."""
        if not self.step:
            return self.data[index].copy()
        working_dtype = np.promote_types(self.spec.dtype, np.float32)
        values: Tensor = np.multiply(self.data[index], self.step, dtype=working_dtype)
        return values.astype(self.spec.dtype, copy=False)

    def predict_codes(self, index: slice, step: float) -> Integers:
        """Return the codes of the values at `index` for another `step`."""
        if step == self.step:
            return self.data[index]
        scaled = np.multiply(self.data[index], (self.step or 1.0) / step, dtype=np.float64)
        # Unlike `clip`, these also replace the NaN that an exact tensor may hold.
        codes: Integers = np.rint(np.fmax(np.fmin(scaled, MAX_CODE), -MAX_CODE)).astype(np.int32)
        return codes


@dataclass(frozen=True, eq=False)
class ModelVersion:
    """An immutable model. `ModelVersion()` is the empty version, the base of a full transfer."""

    tensors: dict[str, VersionedTensor] = field(default_factory=dict)

    @cached_property
    def digest(self) -> bytes:
        """Identifies the version by its content."""
        parts = (sha256(name.encode()).digest() + tensor.digest for name, tensor in self.tensors.items())
        return sha256(b"".join(parts)).digest()[:DIGEST_SIZE] if self.tensors else NO_DIGEST

    @property
    def layout(self) -> Layout:
        return {name: tensor.spec for name, tensor in self.tensors.items()}

    def dequantize_tensors(self) -> dict[str, Tensor]:
        """Return the model as new arrays."""
        return {
            name: each.dequantize_values().reshape(each.spec.shape) for name, each in self.tensors.items()
        }

    def find_tensor(self, name: str, spec: TensorSpec) -> VersionedTensor | None:
        """Return the tensor `name` if it has the dtype and shape of `spec`."""
        tensor = self.tensors.get(name)
        return tensor if tensor and tensor.spec == spec else None


def encode_download(version: ModelVersion, base: ModelVersion | None = None) -> bytes:
    """Return the message from which a holder of `base` decodes `version`. No `base`: a full transfer."""
    base = base or ModelVersion()
    writer = start_message(version.layout, base.layout)
    writer.write_control(version.digest)
    for name, tensor in version.tensors.items():
        previous = base.find_tensor(name, tensor.spec)
        if previous and previous.digest == tensor.digest:
            write_mode(writer, TensorMode.UNCHANGED)
        elif not tensor.step:
            write_mode(writer, TensorMode.EXACT)
            writer.write_array(tensor.data)
        else:
            mode = TensorMode.CODES_INT16 if tensor.data.dtype == np.int16 else TensorMode.CODES_INT32
            write_mode(writer, mode, tensor.step)
            for chunk in iter_chunk_slices(len(tensor.data)):
                predicted = previous.predict_codes(chunk, tensor.step) if previous else 0
                writer.write_integers(np.subtract(tensor.data[chunk], predicted, dtype=np.int32))
    return finish_message(writer, MessageKind.DOWNLOAD, base.digest)


def decode_download(
    data: bytes, held: ModelVersion | None = None, *, max_bytes: int = MAX_MODEL_BYTES
) -> ModelVersion:
    """Return the version in `data`, given the version that the learner holds.

    Raises `MissingBaseError` if `data` needs another base than `held`; request a full transfer then. Raises
    `InputError` if `data` is corrupt or its tensors exceed `max_bytes`.
    """
    base_digest = read_base_digest(data, MessageKind.DOWNLOAD)
    base = held if held and base_digest != NO_DIGEST else ModelVersion()
    if base.digest != base_digest:
        raise MissingBaseError(
            f"the download is a difference from version {base_digest.hex()}, but the learner holds "
            f"{held.digest.hex() if held else 'none'}; request a full transfer"
        )
    reader, layout = open_message(data, base.layout, max_bytes)
    expected_digest = bytes(reader.read_control(DIGEST_SIZE))
    version = ModelVersion(
        {name: _read_tensor(reader, spec, base.find_tensor(name, spec)) for name, spec in layout.items()}
    )
    if version.digest != expected_digest:
        raise make_corruption_error("the decoded model does not match its digest")
    return version


def _read_tensor(
    reader: EntropyReader, spec: TensorSpec, previous: VersionedTensor | None
) -> VersionedTensor:
    mode = reader.read_control(1)[0]
    if mode == TensorMode.UNCHANGED and previous:
        return previous
    if mode == TensorMode.EXACT:
        return VersionedTensor(spec, reader.read_array(np.dtype(spec.dtype), spec.value_count))
    if mode not in _CODE_DTYPES:
        raise make_corruption_error(f"a tensor has mode {mode}")
    step = read_step(reader, spec)
    codes = np.empty(spec.value_count, _CODE_DTYPES[TensorMode(mode)])
    for chunk in iter_chunk_slices(len(codes)):
        predicted = previous.predict_codes(chunk, step) if previous else 0
        codes[chunk] = reader.read_integers(chunk.stop - chunk.start) + predicted
    return VersionedTensor(spec, codes, step)
