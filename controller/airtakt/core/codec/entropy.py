"""Entropy coding of integer arrays: a split into byte streams, which Zstandard then Huffman-codes.

A dense chunk is stored as zigzag-coded byte planes. Huffman coding needs a bit for each symbol, so a sparse
chunk is stored as the gaps between its nonzero values, their signs, and the magnitudes above 1.
"""

from collections.abc import Iterator
from enum import IntEnum
from struct import Struct

import numpy as np
import zstandard
from numpy.typing import NDArray

from airtakt.core.errors import InputError

CHUNK_SIZE = 1 << 16
"""Values per chunk. Small enough for the temporaries to stay in the cache."""
DENSE_SHARE = 0.6
"""A chunk with more than this share of nonzero values is dense."""

Integers = NDArray[np.signedinteger]


class ByteStream(IntEnum):
    """Bytes with similar statistics share a stream, and so a Huffman table."""

    CONTROL = 0
    RAW = 1
    DENSE = 2
    GAPS = 3
    MAGNITUDE_GAPS = 4
    MAGNITUDES = 5
    HIGH_BYTES = 6


_LENGTHS = Struct(f"<{len(ByteStream)}Q")
_COUNT = Struct("<I")
_MIN_BLOCK_BYTES = 64  # A shorter stream does not repay a block of its own.
# Short matches in random symbols cost more than their literals, so match finding is minimal.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17, write_content_size=True
)


def make_corruption_error(cause: str) -> InputError:
    """Return the error for encoded data that fails a check."""
    return InputError(f"encoded data is corrupt or truncated: {cause}; retransmit it")


def iter_chunk_slices(value_count: int) -> Iterator[slice]:
    """Yield the index ranges of the chunks of `value_count` values."""
    for start in range(0, value_count, CHUNK_SIZE):
        yield slice(start, min(start + CHUNK_SIZE, value_count))


class EntropyWriter:
    def __init__(self) -> None:
        self._streams = [bytearray() for _ in ByteStream]

    def write_control(self, data: bytes) -> None:
        """Append header fields."""
        self._streams[ByteStream.CONTROL] += data

    def write_array(self, array: NDArray[np.generic]) -> None:
        """Append `array` losslessly. Byte planes separate compressible exponents from random mantissas."""
        octets = np.ravel(array).view(np.uint8).reshape(-1, array.itemsize)
        for chunk in iter_chunk_slices(array.size):
            self._streams[ByteStream.RAW] += octets[chunk, :-1].T.tobytes()
            self._streams[ByteStream.HIGH_BYTES] += octets[chunk, -1].tobytes()

    def write_integers(self, values: Integers) -> None:
        """Append one chunk of int32 `values`, with magnitudes below 2^30."""
        is_nonzero = values != 0
        if self._write_count(is_nonzero) > DENSE_SHARE * len(values):
            self._write_planes(ByteStream.DENSE, (values << 1) ^ (values >> 31))
            return
        nonzero = values[self._write_indices(ByteStream.GAPS, is_nonzero)]
        self._streams[ByteStream.RAW] += np.packbits(nonzero < 0).tobytes()
        magnitudes = np.abs(nonzero)
        self._write_count(is_large := magnitudes > 1)
        large = magnitudes[self._write_indices(ByteStream.MAGNITUDE_GAPS, is_large)]
        self._write_planes(ByteStream.MAGNITUDES, large - 2)

    def compress_streams(self) -> list[bytes]:
        """Return the parts of one Zstandard frame with all streams. Empties the writer."""
        lengths = _LENGTHS.pack(*map(len, self._streams))
        compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS).compressobj(
            len(lengths) + sum(map(len, self._streams))
        )
        parts = [compressor.compress(lengths)]
        for stream in self._streams:
            if len(stream) >= _MIN_BLOCK_BYTES:
                parts.append(compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
            if stream:
                parts.append(compressor.compress(stream))
            stream.clear()
        return [*parts, compressor.flush()]

    def _write_count(self, mask: NDArray[np.bool]) -> int:
        count = int(np.count_nonzero(mask))
        self.write_control(_COUNT.pack(count))
        return count

    def _write_indices(self, stream: ByteStream, mask: NDArray[np.bool]) -> Integers:
        indices = mask.nonzero()[0]
        gaps = indices.astype(np.int32)
        gaps[1:] -= gaps[:-1] + 1
        self._write_planes(stream, gaps)
        return indices

    def _write_planes(self, stream: ByteStream, values: Integers) -> None:
        if len(values):
            high_plane_count = max(int(values.max()).bit_length() - 1, 0) // 8
            self.write_control(bytes([high_plane_count]))
            self._streams[stream] += values.astype(np.uint8).data
            for plane in range(1, high_plane_count + 1):
                self._streams[ByteStream.HIGH_BYTES] += (values >> 8 * plane).astype(np.uint8).data


class EntropyReader:
    """Reads in the order of writing. Every method raises `InputError` for invalid data."""

    def __init__(self, frame: memoryview, max_bytes: int) -> None:
        """`frame` may expand to `max_bytes` at most."""
        try:
            if not _LENGTHS.size <= (size := zstandard.frame_content_size(frame)) <= max_bytes:
                raise make_corruption_error(f"it declares {size:,} bytes, and the limit is {max_bytes:,}")
            content = memoryview(zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False))
        except zstandard.ZstdError as error:
            raise make_corruption_error(str(error)) from None
        self._streams, start = [], _LENGTHS.size
        for length in _LENGTHS.unpack_from(content):
            self._streams.append(content[start : start + length])
            start += length

    def read_control(self, byte_count: int) -> memoryview:
        """Return the next `byte_count` bytes of header fields."""
        return self._read_bytes(ByteStream.CONTROL, byte_count)

    def check_value_count(self, value_count: int) -> None:
        """Check that the remaining data can hold `value_count` integers, before they are allocated."""
        if len(self._streams[ByteStream.CONTROL]) < _COUNT.size * -(-value_count // CHUNK_SIZE):
            raise make_corruption_error(f"it is too short for {value_count:,} values")

    def read_array(self, dtype: np.dtype[np.generic], value_count: int) -> NDArray[np.generic]:
        """Return a flat array that `write_array` wrote."""
        low_count = dtype.itemsize - 1
        low = np.frombuffer(self._read_bytes(ByteStream.RAW, value_count * low_count), np.uint8)
        high = np.frombuffer(self._read_bytes(ByteStream.HIGH_BYTES, value_count), np.uint8)
        octets = np.empty((value_count, dtype.itemsize), np.uint8)
        octets[:, -1] = high
        for chunk in iter_chunk_slices(value_count if low_count else 0):
            planes = low[chunk.start * low_count : chunk.stop * low_count].reshape(low_count, -1)
            for index, plane in enumerate(planes):
                octets[chunk, index] = plane
        return octets.reshape(-1).view(dtype)

    def read_integers(self, value_count: int) -> Integers:
        """Return a chunk of `value_count` int32 values that `write_integers` wrote."""
        if (nonzero_count := self._read_count(value_count)) > DENSE_SHARE * value_count:
            zigzag = self._read_planes(ByteStream.DENSE, value_count)
            return (zigzag >> 1) ^ -(zigzag & 1)
        indices = self._read_indices(ByteStream.GAPS, nonzero_count, value_count)
        sign_bytes = np.frombuffer(self._read_bytes(ByteStream.RAW, -(-nonzero_count // 8)), np.uint8)
        nonzero = 1 - 2 * np.unpackbits(sign_bytes, count=nonzero_count).astype(np.int32)
        large_count = self._read_count(nonzero_count)
        large_indices = self._read_indices(ByteStream.MAGNITUDE_GAPS, large_count, nonzero_count)
        nonzero[large_indices] *= self._read_planes(ByteStream.MAGNITUDES, large_count) + 2
        values = np.zeros(value_count, np.int32)
        values[indices] = nonzero
        return values

    def _read_bytes(self, stream: ByteStream, byte_count: int) -> memoryview:
        remaining = self._streams[stream]
        if byte_count > len(remaining):
            raise make_corruption_error(f"stream {stream.name} ends early")
        self._streams[stream] = remaining[byte_count:]
        return remaining[:byte_count]

    def _read_count(self, max_count: int) -> int:
        count: int = _COUNT.unpack(self.read_control(_COUNT.size))[0]
        if count > max_count:
            raise make_corruption_error(f"a chunk of {max_count} values declares {count} nonzero values")
        return count

    def _read_indices(self, stream: ByteStream, count: int, value_count: int) -> Integers:
        gaps = self._read_planes(stream, count).view(np.uint32).astype(np.intp)
        gaps[1:] += 1
        indices = gaps.cumsum()
        if count and indices[-1] >= value_count:
            raise make_corruption_error(f"index {indices[-1]} is outside a chunk of {value_count} values")
        return indices

    def _read_planes(self, stream: ByteStream, count: int) -> Integers:
        values = np.frombuffer(self._read_bytes(stream, count), np.uint8).astype(np.int32)
        for plane in range(1, min(self.read_control(1)[0], 3) + 1 if count else 0):
            high = np.frombuffer(self._read_bytes(ByteStream.HIGH_BYTES, count), np.uint8)
            values |= high.astype(np.int32) << 8 * plane
        return values
