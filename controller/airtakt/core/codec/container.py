"""The message format of the delta codec (codec format 2), shared by downloads and uploads.

Layout, little-endian: magic, format version, message kind, the base version's digest (zeros for none), one
Zstandard frame (see `entropy`), and a CRC-32 of all preceding bytes. The control stream starts with the
tensors' names, dtypes and shapes as JSON, omitted if they equal the base version's. Each tensor follows, as a
mode byte and its data.
"""

import json
from collections.abc import Mapping
from enum import IntEnum
from math import inf, prod
from struct import Struct
from typing import Any, NamedTuple, TypeAlias
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from airtakt.core.codec.entropy import EntropyReader, EntropyWriter, make_corruption_error
from airtakt.core.errors import InputError

Tensor: TypeAlias = NDArray[Any]
Tensors: TypeAlias = Mapping[str, Tensor]

DIGEST_SIZE = 8
NO_DIGEST = bytes(DIGEST_SIZE)
DTYPES = frozenset(np.dtype(code).name for code in "?bBhHiIqQefdFD")
MAX_TENSOR_COUNT = 100_000

_MAGIC, _VERSION = b"ATKT", 2
_HEADER = Struct(f"<4sBB{DIGEST_SIZE}s")
_UINT32, _STEP = Struct("<I"), Struct("<f")
_MAX_LAYOUT_BYTES = 200 * MAX_TENSOR_COUNT


class MessageKind(IntEnum):
    DOWNLOAD = 0
    UPLOAD = 1


class TensorMode(IntEnum):
    UNCHANGED = 0
    EXACT = 1
    CODES_INT16 = 2
    CODES_INT32 = 3
    QUANTIZED_UPDATE = 4
    QUANTIZED_VALUES = 5


class TensorSpec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def value_count(self) -> int:
        return prod(self.shape)


Layout: TypeAlias = dict[str, TensorSpec]


class MissingBaseError(InputError):
    """The message is a difference from a version that the receiver does not hold."""


def describe_layout(tensors: Tensors) -> Layout:
    """Return each tensor's dtype and shape. Raises `InputError` for an unsupported dtype or count."""
    if len(tensors) > MAX_TENSOR_COUNT:
        raise InputError(f"tensor count {len(tensors):,} exceeds {MAX_TENSOR_COUNT:,}; merge small tensors")
    for name, tensor in tensors.items():
        if tensor.dtype.name not in DTYPES or not tensor.dtype.isnative:
            raise InputError(f"tensor {name!r} has dtype {tensor.dtype}; use a native numeric dtype")
    return {name: TensorSpec(tensor.dtype.name, tensor.shape) for name, tensor in tensors.items()}


def start_message(layout: Layout, base_layout: Layout) -> EntropyWriter:
    """Return a writer that holds `layout`."""
    is_inherited = list(layout.items()) == list(base_layout.items())
    text = b"" if is_inherited else json.dumps(layout, separators=(",", ":")).encode()
    writer = EntropyWriter()
    writer.write_control(_UINT32.pack(len(text)) + text)
    return writer


def finish_message(writer: EntropyWriter, kind: MessageKind, base_digest: bytes) -> bytes:
    """Return the message with the content of `writer`."""
    parts, checksum = [_HEADER.pack(_MAGIC, _VERSION, kind, base_digest), *writer.compress_streams()], 0
    for part in parts:
        checksum = crc32(part, checksum)
    return b"".join([*parts, _UINT32.pack(checksum)])


def read_base_digest(data: bytes, kind: MessageKind) -> bytes:
    """Return the digest of the base version of `data`. Raises `InputError` unless `data` is intact."""
    if len(data) < _HEADER.size + _UINT32.size:
        raise make_corruption_error(f"{len(data)} bytes are less than a header")
    magic, version, stored_kind, base_digest = _HEADER.unpack_from(data)
    if (magic, version, stored_kind) != (_MAGIC, _VERSION, kind):
        raise InputError(
            f"data starts with {data[:6]!r}, which is no {kind.name.lower()} in codec format {_VERSION}; "
            "install the same airtakt release on both sides"
        )
    if _UINT32.pack(crc32(memoryview(data)[: -_UINT32.size])) != data[-_UINT32.size :]:
        raise make_corruption_error("the checksum does not match")
    return bytes(base_digest)


def open_message(data: bytes, base_layout: Layout, max_bytes: int) -> tuple[EntropyReader, Layout]:
    """Return a reader and the layout. Raises `InputError` if the tensors would exceed `max_bytes`."""
    frame = memoryview(data)[_HEADER.size : -_UINT32.size]
    reader = EntropyReader(frame, 4 * max_bytes + _MAX_LAYOUT_BYTES)
    (text_length,) = _UINT32.unpack(reader.read_control(_UINT32.size))
    if text_length > _MAX_LAYOUT_BYTES:
        raise make_corruption_error(f"its list of tensors has {text_length:,} bytes")
    layout = _parse_layout(bytes(reader.read_control(text_length))) if text_length else base_layout
    size_bytes = sum(spec.value_count * np.dtype(spec.dtype).itemsize for spec in layout.values())
    if size_bytes > max_bytes:
        raise InputError(f"encoded data declares {size_bytes:,} bytes of tensors; the limit is {max_bytes:,}")
    return reader, layout


def write_mode(writer: EntropyWriter, mode: TensorMode, step: float | None = None) -> None:
    """Start a tensor. A quantized one has a `step`, which must be a float32 value."""
    writer.write_control(bytes([mode]) + (b"" if step is None else _STEP.pack(step)))


def read_step(reader: EntropyReader, spec: TensorSpec) -> float:
    """Return the step of a quantized tensor. Raises `InputError` unless its codes can follow."""
    step: float = _STEP.unpack(reader.read_control(_STEP.size))[0]
    if not 0 < step < inf or np.dtype(spec.dtype).kind != "f":
        raise make_corruption_error(f"a tensor of dtype {spec.dtype} has step {step}")
    reader.check_value_count(spec.value_count)
    return step


def _parse_layout(text: bytes) -> Layout:
    try:
        layout = {name: TensorSpec(dtype, tuple(shape)) for name, (dtype, shape) in json.loads(text).items()}
        is_valid = len(layout) <= MAX_TENSOR_COUNT and all(
            dtype in DTYPES
            and len(shape) <= 32
            and all(type(length) is int and length >= 0 for length in shape)
            and prod(filter(None, shape)) < 2**48
            for dtype, shape in layout.values()
        )
    except (ValueError, TypeError, AttributeError, RecursionError):
        is_valid = False
    if not is_valid:
        raise make_corruption_error("its list of tensors is invalid")
    return layout
