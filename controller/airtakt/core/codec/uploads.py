"""Uploads: unbiased stochastic quantization of a learner's update, with a bound on the noise."""

from collections.abc import Collection
from math import sqrt
from struct import Struct
from typing import NamedTuple

import numpy as np

from airtakt.core.codec.container import (
    MessageKind,
    MissingBaseError,
    Tensor,
    TensorMode,
    Tensors,
    TensorSpec,
    describe_layout,
    finish_message,
    open_message,
    read_base_digest,
    read_step,
    start_message,
    write_mode,
)
from airtakt.core.codec.entropy import EntropyReader, EntropyWriter, iter_chunk_slices, make_corruption_error
from airtakt.core.codec.sensitivity import is_bitwise_equal, is_quantizable
from airtakt.core.codec.versions import MAX_CODE, ModelVersion, VersionedTensor
from airtakt.core.errors import InputError
from airtakt.core.inventory import check_range
from airtakt.core.rounds import MAX_UPLOAD_NOISE, MIN_UPLOAD_NOISE

FULL_NOISE_SIZE = 4096
"""A smaller tensor gets proportionally less noise: it costs little, and each of its values matters more."""
MIN_STEP = 1e-30

_ENERGY = Struct("<d")


class DecodedUpload(NamedTuple):
    tensors: dict[str, Tensor]
    """The server's model plus the learner's update."""
    energy: float
    """The sum of squares of the quantized tensors' update, before quantization."""


def encode_upload(
    trained: Tensors,
    received: ModelVersion,
    noise: float,
    rng: np.random.Generator,
    exact: Collection[str] = (),
) -> bytes:
    """Return the message with the update from `received` to `trained`.

    For each tensor, the expected squared error is at most `noise` times the update's sum of squares. The
    tensors named in `exact`, and those that `is_quantizable` rejects, are lossless.
    Raises `InputError` if training has made a tensor non-finite.
    """
    check_range("noise", noise, MIN_UPLOAD_NOISE, MAX_UPLOAD_NOISE)
    layout, energy = describe_layout(trained), 0.0
    writer = start_message(layout, received.layout)
    for name, spec in layout.items():
        tensor, base = np.ravel(trained[name]), received.tensors.get(name)
        base = base if base and base.spec.shape == spec.shape else None
        if base and base.spec == spec and _is_unchanged(tensor, base):
            write_mode(writer, TensorMode.UNCHANGED)
        elif base and base.spec.dtype[0] == "f" and name not in exact and is_quantizable(name, trained[name]):
            energy += _write_quantized(writer, tensor, base, noise, rng)
        else:
            if not np.isfinite(tensor).all() and (base is None or np.isfinite(base.data).all()):
                raise InputError(
                    f"tensor {name!r} contains NaN or infinity; if training diverged, lower the learning rate"
                )
            write_mode(writer, TensorMode.EXACT)
            writer.write_array(tensor)
    writer.write_control(_ENERGY.pack(energy))
    return finish_message(writer, MessageKind.UPLOAD, received.digest)


def decode_upload(data: bytes, model: Tensors, digest: bytes) -> DecodedUpload:
    """Apply the update in `data` to the server's exact `model`, whose published version has `digest`.

    The download's quantization error thus never enters the model. Unchanged tensors are those of `model`.
    Raises `MissingBaseError` if the learner trained another version, and `InputError` if `data` is corrupt.
    """
    if (base_digest := read_base_digest(data, MessageKind.UPLOAD)) != digest:
        raise MissingBaseError(
            f"the update is for version {base_digest.hex()}, not {digest.hex()}; discard it"
        )
    max_bytes = 4 * sum(tensor.nbytes for tensor in model.values()) + (1 << 20)
    reader, layout = open_message(data, describe_layout(model), max_bytes)
    tensors = {name: _read_tensor(reader, spec, model.get(name)) for name, spec in layout.items()}
    return DecodedUpload(tensors, _ENERGY.unpack(reader.read_control(_ENERGY.size))[0])


def _is_unchanged(tensor: Tensor, base: VersionedTensor) -> bool:
    return all(
        is_bitwise_equal(tensor[chunk], base.dequantize_values(chunk))
        for chunk in iter_chunk_slices(len(tensor))
    )


def _write_quantized(
    writer: EntropyWriter, tensor: Tensor, base: VersionedTensor, noise: float, rng: np.random.Generator
) -> float:
    """Write the flat `tensor` and return the sum of squares of what was quantized."""
    working_dtype, chunks = np.promote_types(tensor.dtype, np.float32), list(iter_chunk_slices(len(tensor)))

    def get_values(chunk: slice, mode: TensorMode) -> Tensor:
        offset = base.dequantize_values(chunk) if mode == TensorMode.QUANTIZED_UPDATE else 0
        values: Tensor = np.subtract(tensor[chunk], offset, dtype=working_dtype)
        return values

    def compute_norms(mode: TensorMode) -> tuple[float, float, float]:
        magnitudes = (np.abs(get_values(chunk, mode)) for chunk in chunks)
        with np.errstate(over="ignore"):
            rows = np.array([(each @ each, each.sum(), each.max()) for each in magnitudes], float)
        return rows[:, 0].sum(), rows[:, 1].sum(), rows[:, 2].max()

    # Trained weights lie near the model. Gradients under the same name do not, and are quantized directly.
    mode, working = TensorMode.QUANTIZED_UPDATE, tensor.astype(working_dtype, copy=False)
    energy, magnitude_sum, max_magnitude = compute_norms(mode)
    if not energy <= working @ working:
        energy, magnitude_sum, max_magnitude = compute_norms(mode := TensorMode.QUANTIZED_VALUES)

    # Rounding x adds a variance of at most step^2 / 4, and of at most step |x|. Either gives a valid step.
    noise *= min(len(tensor) / FULL_NOISE_SIZE, 1)
    step = max(2 * sqrt(noise * energy / len(tensor)), noise * energy / max(magnitude_sum, MIN_STEP))
    step = float(np.float32(max(step, max_magnitude / MAX_CODE, MIN_STEP)))
    write_mode(writer, mode, step)
    for chunk in chunks:
        levels = get_values(chunk, mode)
        levels /= step
        levels += rng.random(len(levels), np.float32)
        writer.write_integers(np.floor(levels, out=levels).astype(np.int32))
    return energy


def _read_tensor(reader: EntropyReader, spec: TensorSpec, base: Tensor | None) -> Tensor:
    mode = reader.read_control(1)[0]
    if mode == TensorMode.EXACT:
        return reader.read_array(np.dtype(spec.dtype), spec.value_count).reshape(spec.shape)
    if base is None or base.shape != spec.shape:
        raise make_corruption_error(f"it updates a tensor of shape {spec.shape} that is not in the model")
    if mode == TensorMode.UNCHANGED:
        return base
    if mode not in (TensorMode.QUANTIZED_UPDATE, TensorMode.QUANTIZED_VALUES) or base.dtype.kind != "f":
        raise make_corruption_error(f"a tensor of dtype {base.dtype} has mode {mode}")
    step, flat = read_step(reader, spec), np.ravel(base)
    values, working_dtype = np.empty(flat.size, spec.dtype), np.promote_types(spec.dtype, np.float32)
    for chunk in iter_chunk_slices(flat.size):
        update = np.multiply(reader.read_integers(chunk.stop - chunk.start), step, dtype=working_dtype)
        np.add(update, flat[chunk] if mode == TensorMode.QUANTIZED_UPDATE else 0, out=values[chunk])
    return values.reshape(spec.shape)
