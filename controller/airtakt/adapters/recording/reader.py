"""Reads a recording in constant memory, up to its first truncated or corrupt batch."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from airtakt.adapters.ingest.files import ProgressCallback
from airtakt.adapters.parsers.context import MALFORMED, ParseContext
from airtakt.adapters.recording.columns import RecordedEvent, decode_events
from airtakt.adapters.recording.schema import check_version
from airtakt.core.errors import InputError

DECODE_ERRORS = (pa.ArrowException, OSError, ValueError, KeyError, TypeError)


def open_stream(file: pa.NativeFile) -> pa.RecordBatchStreamReader:
    """Read the header of a recording. Raises `InputError` for another format or a newer version."""
    try:
        stream = pa.ipc.open_stream(file)
    except (pa.ArrowException, OSError):
        raise InputError("the file is not an airtakt recording") from None
    check_version(stream.schema)
    return stream


def read_events(
    path: Path, parse_context: ParseContext | None = None, progress: ProgressCallback | None = None
) -> Iterator[RecordedEvent]:
    """Yield the events in order. A truncated or corrupt tail is skipped and noted in the parse context.

    Raises `InputError` if `path` is not a recording or has a newer version.
    """
    parse_context = parse_context or ParseContext()
    parse_context.format = "recording"
    with pa.OSFile(str(path)) as file:
        try:
            stream = open_stream(file)
        except InputError as error:
            raise InputError(f"cannot read {path}: {error}") from None
        valid_bytes = file.tell()
        try:
            for batch in stream:
                events = list(decode_events(batch))
                valid_bytes = file.tell()
                parse_context.records += len(events)
                yield from events
                if progress:
                    progress(valid_bytes, file.size())
        except DECODE_ERRORS:
            parse_context.skip(MALFORMED)
            parse_context.notes["tail"] = (
                f"The last {file.size() - valid_bytes:,} bytes are truncated or corrupt and were skipped."
            )
