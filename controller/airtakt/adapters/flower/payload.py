"""airtakt's content in Flower messages: fixed-width arrays and one ConfigRecord."""

from collections.abc import Collection
from math import prod

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray

from airtakt.core.codec import decode, encode, is_encodable
from airtakt.core.codec.sensitivity import MIN_MATRIX_SIZE, MIN_VECTOR_SIZE, is_integral
from airtakt.core.errors import InputError

HANDSHAKE_TYPE = "query.airtakt"
"""The type of the message that queries a node's name and bit widths."""
RECORD_KEY = "airtakt"
"""The key of airtakt's ConfigRecord. Neither the strategy nor the app's own functions see it."""

_VALUES, _CHANGE = "airtakt.values", "airtakt.change"
_FLOAT_TYPES = ("float16", "float32", "float64")


def pack_content(
    content: RecordDict,
    bits: int,
    rng: np.random.Generator,
    sent: RecordDict | None = None,
    exact: Collection[tuple[str, str]] = (),
) -> RecordDict:
    """Return a copy with large float arrays encoded; for a reply, as differences from the `sent` model.

    `exact` lists the (record key, array name) pairs to leave as they are.
    Raises `InputError` if an array to encode is not finite.
    """
    packed = RecordDict(dict(content))
    for key, record in content.array_records.items():
        model = _find_sent_record(key, sent)
        packed[key] = ArrayRecord(
            {
                name: array
                if (key, name) in exact or _should_stay_exact(array, model.get(name) if sent else array)
                else _pack_array(name, array, model.get(name), bits, rng)
                for name, array in record.items()
            }
        )
    return packed


def unpack_content(content: RecordDict, sent: RecordDict | None = None) -> RecordDict:
    """Return a copy with decoded arrays and without airtakt's record. Raises `InputError` if corrupt.

    The server adds differences to its exact model, so download quantization errors do not accumulate.
    """
    plain = RecordDict({key: record for key, record in content.items() if key != RECORD_KEY})
    for key, record in content.array_records.items():
        model = _find_sent_record(key, sent)
        plain[key] = ArrayRecord(
            {name: _unpack_array(name, array, model.get(name)) for name, array in record.items()}
        )
    return plain


def get_instructions(content: RecordDict) -> ConfigRecord:
    """Return airtakt's record in `content`, or an empty one."""
    return content.config_records.get(RECORD_KEY, ConfigRecord())


def compute_size_bytes(content: RecordDict) -> int:
    """Return the total size of the array data in `content`, in bytes."""
    return sum(len(array.data) for record in content.array_records.values() for array in record.values())


def _find_sent_record(key: str, sent: RecordDict | None) -> ArrayRecord:
    """Return the sent record with `key` or, since a reply may use another key, the first one."""
    records = dict(sent.array_records) if sent else {}
    return records.get(key, next(iter(records.values()), ArrayRecord()))


def _is_packable(array: Array) -> bool:
    size = prod(array.shape)
    min_size = MIN_VECTOR_SIZE if size in array.shape else MIN_MATRIX_SIZE
    return array.stype == "numpy.ndarray" and array.dtype in _FLOAT_TYPES and size >= min_size


def _should_stay_exact(array: Array, model_array: Array | None) -> bool:
    if not _is_packable(array):
        return True
    # The server's model may contain infinities, as in an attention mask. A node may not add any.
    if model_array is not None and _is_packable(model_array) and not is_encodable(model_array.numpy()):
        return True
    # A constant array, such as zeros, is encoded without loss.
    return is_integral(values := array.numpy()) and is_encodable(values) and bool(np.ptp(values))


def _pack_array(
    name: str, array: Array, base_array: Array | None, bits: int, rng: np.random.Generator
) -> Array:
    kind, values = _VALUES, _cast_to_working_dtype(array)
    if base_array is not None and base_array.shape == array.shape and _is_packable(base_array):
        change = values - _cast_to_working_dtype(base_array)
        # Trained weights lie near the model. Gradients under the same name do not, and are encoded directly.
        if np.ptp(change) < np.ptp(values):
            kind, values = _CHANGE, change
    try:
        return Array(array.dtype, array.shape, kind, encode(values, bits, rng))
    except InputError as error:
        raise InputError(f"array {name!r}: {error}") from None


def _unpack_array(name: str, array: Array, base_array: Array | None) -> Array:
    if array.stype not in (_VALUES, _CHANGE):
        return array
    values: NDArray[np.floating] = decode(array.data)
    if array.dtype not in _FLOAT_TYPES or values.size != prod(array.shape):
        raise InputError(f"array {name!r} has {values.size} floats but declares {array.dtype} {array.shape}")
    values = values.reshape(array.shape)
    if array.stype == _CHANGE:
        if base_array is None or base_array.shape != values.shape:
            raise InputError(f"array {name!r} is a difference from an array that is not in the model")
        values = base_array.numpy() + values
    return Array(values.astype(array.dtype, copy=False))


def _cast_to_working_dtype(array: Array) -> NDArray[np.floating]:
    """Cast to at least float32, in which a difference of two float16 values is exact."""
    return array.numpy().astype(np.promote_types(array.dtype, np.float32), copy=False)
