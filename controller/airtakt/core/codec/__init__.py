"""Fixed-width codec: unbiased stochastic quantization, packed into bit planes.

Each block of 1,024 values is mapped onto 2^bits evenly spaced levels between its minimum and maximum.
A value is rounded to one of the two adjacent levels at random, so that its expectation is the value itself.

Layout, little-endian: the header; each block's minimum and maximum as float32; then the codes in planes,
least significant first: one plane for each whole byte, then one for each remaining bit.
At 32 bits the header is followed by plain float32.
"""

from collections.abc import Iterator
from struct import Struct

import numpy as np
from numpy.typing import ArrayLike, NDArray

from airtakt.core.errors import InputError
from airtakt.core.rounds import FULL_BITS

BIT_WIDTHS = (*range(1, 17), FULL_BITS)
BLOCK_SIZE = 1024
MAX_MAGNITUDE = 1e38
"""Keeps the range (maximum - minimum) of a block within float32."""

_MAGIC, _VERSION = b"ATKT", 1
_HEADER = Struct("<4sBBxxQ")  # Magic, version, bits, number of values.
_FLOAT, _CODE = np.dtype("<f4"), np.dtype("<u2")
_CHUNK_SIZE = 64 * BLOCK_SIZE  # Small enough for the temporaries to stay in the cache.


def compute_encoded_size(value_count: int, bits: int) -> int:
    """Return the length in bytes of `encode`'s output for `value_count` values."""
    check_bit_width(bits)
    if bits == FULL_BITS:
        return _HEADER.size + 4 * value_count
    return (
        _HEADER.size
        + 8 * -(-value_count // BLOCK_SIZE)
        + bits // 8 * value_count
        + bits % 8 * -(-value_count // 8)
    )


def check_bit_width(bits: int) -> None:
    """Raise `InputError` unless `bits` is in `BIT_WIDTHS`."""
    if bits not in BIT_WIDTHS:
        raise InputError(f"unsupported bit width: {bits} bits; use 1 to 16, or 32")


def encode(values: ArrayLike, bits: int, rng: np.random.Generator) -> bytes:
    """Quantize `values` to `bits` bits each. The shape is not stored.

    Raises `InputError` for an unsupported width, a non-real dtype, NaN or a magnitude above 1e38.
    """
    check_bit_width(bits)
    flat = np.ravel(values)
    if flat.dtype.kind not in "fiu":
        raise InputError(f"values has dtype {flat.dtype}; pass real numbers")
    header = _HEADER.pack(_MAGIC, _VERSION, bits, len(flat))
    bounds = _compute_block_bounds(flat)
    if bits == FULL_BITS:
        return b"".join([header, np.ascontiguousarray(flat, _FLOAT).data])

    max_code = 2**bits - 1
    codes = np.empty(len(flat), _CODE if bits > 8 else np.uint8)
    for index_range, shape, minimum, span in _iter_chunks(len(flat), bounds):
        level = flat[index_range].reshape(shape).astype(np.float32, copy=False) - minimum
        level /= np.where(span > 0, span, 1)
        level *= max_code
        level += rng.random(shape, np.float32)
        codes[index_range] = np.minimum(level, max_code, out=level).ravel()  # The cast rounds down.
    return b"".join([header, bounds.data, *(plane.data for plane in _split_planes(codes, bits))])


def decode(data: bytes) -> NDArray[np.float32]:
    """Return the values in `encode`'s output as a flat array. Raises `InputError` for invalid `data`."""
    bits, value_count = _read_header(data)
    float_count = value_count if bits == FULL_BITS else 2 * -(-value_count // BLOCK_SIZE)
    stored = np.frombuffer(data, _FLOAT, float_count, _HEADER.size)
    if not is_encodable(stored):
        raise InputError("encoded data is corrupt: it contains NaN or a magnitude above 1e38; retransmit it")
    if bits == FULL_BITS:
        return stored.astype(np.float32)

    codes = _join_planes(np.frombuffer(data, np.uint8)[_HEADER.size + stored.nbytes :], value_count, bits)
    values = np.empty(value_count, np.float32)
    for index_range, shape, minimum, span in _iter_chunks(value_count, stored.reshape(-1, 2)):
        block = values[index_range].reshape(shape)
        np.divide(codes[index_range].reshape(shape), np.float32(2**bits - 1), out=block)
        block *= span
        block += minimum
    return values


def is_encodable(values: NDArray[np.floating]) -> bool:
    """Return whether all `values` are finite and within `MAX_MAGNITUDE`."""
    return float(values.min(initial=0)) >= -MAX_MAGNITUDE and float(values.max(initial=0)) <= MAX_MAGNITUDE


def _compute_block_bounds(flat: NDArray[np.floating]) -> NDArray[np.float32]:
    """Return `[block, (minimum, maximum)]`. NaN propagates, so checking the bounds checks every value."""
    starts = np.arange(0, len(flat), BLOCK_SIZE)
    bounds = np.stack([np.minimum.reduceat(flat, starts), np.maximum.reduceat(flat, starts)], axis=1)
    if not is_encodable(bounds):
        index = int(np.argmin(np.abs(flat, dtype=np.float64) <= MAX_MAGNITUDE))
        raise InputError(
            f"value {index:,} of {len(flat):,} is {flat[index]}; expected a finite magnitude up to 1e38. "
            "If training has diverged, lower the learning rate"
        )
    return bounds.astype(_FLOAT)


def _iter_chunks(
    value_count: int, bounds: NDArray[np.float32]
) -> Iterator[tuple[slice, tuple[int, int], NDArray[np.float32], NDArray[np.float32]]]:
    """Yield chunks of equal-length blocks: index range, shape, and each block's minimum and range."""
    minimum, span = bounds[:, :1], bounds[:, 1:] - bounds[:, :1]
    full_blocks_size = value_count - value_count % BLOCK_SIZE
    for start in range(0, full_blocks_size, _CHUNK_SIZE):
        stop = min(start + _CHUNK_SIZE, full_blocks_size)
        blocks = slice(start // BLOCK_SIZE, stop // BLOCK_SIZE)
        yield slice(start, stop), ((stop - start) // BLOCK_SIZE, BLOCK_SIZE), minimum[blocks], span[blocks]
    if full_blocks_size < value_count:
        yield (
            slice(full_blocks_size, value_count),
            (1, value_count - full_blocks_size),
            minimum[-1:],
            span[-1:],
        )


def _split_planes(codes: NDArray[np.unsignedinteger], bits: int) -> list[NDArray[np.uint8]]:
    planes = [codes.astype(np.uint8, copy=False)]
    if bits > 8:
        planes.append((codes >> 8).astype(np.uint8))
    return planes[: bits // 8] + [np.packbits(planes[-1] & (1 << bit)) for bit in range(bits % 8)]


def _join_planes(packed: NDArray[np.uint8], value_count: int, bits: int) -> NDArray[np.unsignedinteger]:
    whole_bytes, remaining_bits = divmod(bits, 8)
    planes = list(packed[: whole_bytes * value_count].reshape(whole_bytes, value_count))
    if remaining_bits:
        top_plane = np.zeros(value_count, np.uint8)
        for plane in packed[whole_bytes * value_count :].reshape(remaining_bits, -(-value_count // 8))[::-1]:
            top_plane += top_plane
            top_plane += np.unpackbits(plane, count=value_count)
        planes.append(top_plane)
    codes: NDArray[np.unsignedinteger] = planes[-1]
    if bits > 8:
        codes = codes.astype(_CODE)
        codes <<= 8
        codes |= planes[0]
    return codes


def _read_header(data: bytes) -> tuple[int, int]:
    """Return the bit width and value count, after checking them against the length of `data`."""
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise InputError(f"data starts with {data[:4]!r}, expected {_MAGIC!r}; pass the output of encode")
    if len(data) < _HEADER.size:
        raise InputError(f"encoded data is truncated: {len(data)} bytes, less than a header; retransmit it")
    _, version, bits, value_count = _HEADER.unpack_from(data)
    if version != _VERSION:
        raise InputError(
            f"encoded data has version {version}, expected {_VERSION}; "
            "install the same airtakt release on both sides"
        )
    expected = compute_encoded_size(value_count, bits)
    if len(data) != expected:
        raise InputError(
            f"encoded data is {'truncated' if len(data) < expected else 'too long'}: it has "
            f"{len(data):,} bytes, but {value_count:,} values at {bits} bits require {expected:,}; "
            "retransmit it"
        )
    return bits, value_count
