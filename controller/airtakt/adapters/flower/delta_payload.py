"""Flower content as the delta codec's named tensors, and its messages as Flower content."""

from collections.abc import Sequence
from itertools import count

from flwr.app import Array, ArrayRecord, RecordDict

from airtakt.core.codec.container import DTYPES, Tensor, Tensors
from airtakt.core.errors import InputError

DELTA_KEY = "airtakt-delta"
"""The key of the ArrayRecord that holds a delta codec message. The other ArrayRecords are then empty."""
_SERIALIZATION_TYPE = "airtakt.delta"


def is_numeric(array: Array) -> bool:
    """Return whether `array` is a NumPy array of a dtype that the delta codec supports."""
    return array.stype == "numpy.ndarray" and array.dtype in DTYPES


def supports_delta(content: RecordDict) -> bool:
    """Return whether `content` has arrays, all of them numeric."""
    arrays = [array for record in content.array_records.values() for array in record.values()]
    return bool(arrays) and all(map(is_numeric, arrays))


def assign_prefixes(content: RecordDict, sent_keys: Sequence[str] = ()) -> dict[str, str]:
    """Return the prefix of the tensor names of each ArrayRecord: its index among the sorted `sent_keys`.

    A reply may use another key than the server did, so such a record gets the first unused index.
    """
    keys, sent_keys = sorted(content.array_records.keys() - {DELTA_KEY}), sorted(sent_keys)
    indices = {key: index for index, key in enumerate(sent_keys) if key in keys}
    unused = (index for index in count() if index not in indices.values())
    return {key: f"{indices[key] if key in indices else next(unused)}/" for key in keys}


def extract_tensors(content: RecordDict, sent_keys: Sequence[str] = ()) -> dict[str, Tensor]:
    """Return the numeric arrays of `content` by prefixed name."""
    return {
        prefix + name: array.numpy()
        for key, prefix in assign_prefixes(content, sent_keys).items()
        for name, array in content.array_records[key].items()
        if is_numeric(array)
    }


def insert_tensors(content: RecordDict, tensors: Tensors, sent_keys: Sequence[str] = ()) -> RecordDict:
    """Return a copy of `content` with `tensors` in its ArrayRecords, and without a delta codec message."""
    result = RecordDict({key: record for key, record in content.items() if key != DELTA_KEY})
    for key, prefix in assign_prefixes(content, sent_keys).items():
        arrays = {
            name.removeprefix(prefix): Array(each)
            for name, each in tensors.items()
            if name.startswith(prefix)
        }
        result[key] = ArrayRecord({**content.array_records[key], **arrays})
    return result


def wrap_message(data: bytes) -> ArrayRecord:
    """Return the record for `DELTA_KEY`."""
    return ArrayRecord({"message": Array("uint8", (len(data),), _SERIALIZATION_TYPE, data)})


def replace_arrays(content: RecordDict, data: bytes) -> RecordDict:
    """Return a copy of `content` with the delta codec message `data` instead of its arrays."""
    empty_records = {key: ArrayRecord() for key in content.array_records}
    return RecordDict({**content, **empty_records, DELTA_KEY: wrap_message(data)})


def find_message(content: RecordDict) -> bytes | None:
    """Return the delta codec message in `content`, if any. Raises `InputError` if its record is invalid."""
    if (record := content.array_records.get(DELTA_KEY)) is None:
        return None
    if "message" not in record:
        raise InputError(f"record {DELTA_KEY!r} has no array 'message'; the key is reserved for airtakt")
    return record["message"].data
