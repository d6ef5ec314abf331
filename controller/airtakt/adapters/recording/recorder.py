"""Writes a recording."""

import os
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import replace
from io import BytesIO, FileIO
from itertools import count
from pathlib import Path
from typing import Self

import pyarrow as pa
import structlog

from airtakt.adapters.recording.columns import Row, build_record_batch, count_row_bytes, encode_row
from airtakt.adapters.recording.reader import DECODE_ERRORS, open_stream
from airtakt.adapters.recording.schema import SCHEMA, convert_batch
from airtakt.core.errors import InputError
from airtakt.core.events import Event
from airtakt.core.telemetry import Telemetry

BUFFER_BYTES = 2**20
END_MARKER_BYTES = 8
FILE_MODE = 0o600

log = structlog.get_logger()


class Recorder:
    """Appends events to `path` until it reaches `max_bytes` or the disk is full. It never deletes data."""

    def __init__(self, path: Path, max_bytes: float = 1e9) -> None:
        """Open and lock `path`, and migrate it if it has an older schema.

        Raises `InputError` if it is locked, is not a recording or has a newer version, and `OSError` if
        it cannot be written.
        """
        self.path, self.full = path, False
        self._max_bytes = max_bytes
        self._rows: list[Row] = []
        self._buffered_bytes = 0
        self._recorded_sources: set[str] = set()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = _open_private(path)
        try:
            self._prepare_file()
        except BaseException:
            self._file.close()
            raise

    def record_event(self, event: Event) -> None:
        """Buffer `event` with the current wall-clock time. Does nothing once the recording is full."""
        if self.full:
            return
        if isinstance(event, Telemetry) and event.source not in self._recorded_sources:
            # The file may lack earlier batches: it was full or truncated, or recording was off.
            self._recorded_sources.add(event.source)
            event = replace(event, resumed=True)
        self._rows.append(row := encode_row(event, time.time()))
        self._buffered_bytes += count_row_bytes(row)
        if self._buffered_bytes >= min(BUFFER_BYTES, self._max_bytes / 8):
            self.flush()

    def flush(self) -> None:
        """Write the buffered events. A failed write sets `full` and raises nothing."""
        if not self._rows:
            return
        message = _serialize_batch(build_record_batch(self._rows))
        self._rows, self._buffered_bytes = [], 0
        self._write_message(message)

    def close(self) -> None:
        """Flush and close the file."""
        self.flush()
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write_message(self, message: memoryview) -> None:
        cause = "it has reached its size limit"
        if self._size_bytes + len(message) <= self._max_bytes:
            try:
                if self._file.write(message) == len(message):
                    self._size_bytes += len(message)
                    return
                cause = "the disk is full"
            except OSError as error:
                cause = error.strerror or str(error)
            with suppress(OSError):
                self._file.truncate(self._size_bytes)
        self.full = True
        log.warning("recording stopped", path=str(self.path), cause=cause)

    def _prepare_file(self) -> None:
        try:
            _lock_file(self._file)
            schema, self._size_bytes = _scan_file(self.path)
        except BlockingIOError:
            raise InputError(
                f"{self.path} is locked by another recorder; give each site its own recording.path"
            ) from None
        except InputError as error:
            raise InputError(
                f"cannot record to {self.path}: {error}; move it, or choose another path"
            ) from None
        if not schema.equals(SCHEMA, check_metadata=True):
            self._migrate_file()
        elif self._size_bytes < self.path.stat().st_size:
            with self.path.open("rb") as source, _open_private(Path(f"{self.path}.cut")) as destination:
                source.seek(self._size_bytes)
                shutil.copyfileobj(source, destination)
            self._file.truncate(self._size_bytes)
            log.warning("moved the truncated tail of a recording", path=f"{self.path}.cut")
        if not self._size_bytes:
            self._write_message(memoryview(SCHEMA.serialize()))

    def _migrate_file(self) -> None:
        """Rewrite the file with `SCHEMA`, since a stream has one schema. The original becomes a backup."""
        path = self.path.resolve()
        partial_path = Path(f"{path}.partial")
        backup_path = next(name for index in count(1) if not (name := Path(f"{path}.{index}.bak")).exists())
        try:
            _write_migrated_copy(path, partial_path)
            self._file.close()  # Windows cannot rename an open file.
            path.rename(backup_path)
            partial_path.rename(path)
        finally:
            partial_path.unlink(missing_ok=True)
        self._file = _open_private(path)
        _lock_file(self._file)
        self._size_bytes = path.stat().st_size
        log.info("recording migrated", path=str(path), backup=str(backup_path))


def _open_private(path: Path) -> FileIO:
    """Open `path` for appending, and restrict it to its owner."""
    file = FileIO(path, "a", opener=lambda name, flags: os.open(name, flags, FILE_MODE))
    with suppress(PermissionError):  # Only the owner of an existing file can change its mode.
        path.chmod(FILE_MODE)
    return file


def _lock_file(file: FileIO) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _serialize_batch(batch: pa.RecordBatch) -> memoryview:
    """Return the IPC message alone: the file has its schema, and omits the end marker so that it can grow."""
    sink, options = BytesIO(), pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, SCHEMA, options=options) as writer:
        writer.write_batch(batch)
    return sink.getbuffer()[SCHEMA.serialize().size : -END_MARKER_BYTES]


def _write_migrated_copy(source_path: Path, destination_path: Path) -> None:
    with pa.memory_map(str(source_path)) as source, destination_path.open("wb") as destination:
        shutil.copymode(source_path, destination_path)
        destination.write(SCHEMA.serialize())
        stream = open_stream(source)
        while True:
            try:
                batch = convert_batch(stream.read_next_batch())
            except (StopIteration, *DECODE_ERRORS):  # A corrupt tail remains in the backup.
                break
            destination.write(_serialize_batch(batch))
        destination.flush()
        os.fsync(destination.fileno())


def _scan_file(path: Path) -> tuple[pa.Schema, int]:
    """Return the file's schema and the offset in bytes at which its last complete message ends."""
    header = SCHEMA.serialize().to_pybytes()
    with pa.memory_map(str(path)) as file:
        if file.size() < len(header) and header.startswith(file.read()):
            return SCHEMA, 0
        file.seek(0)
        schema = open_stream(file).schema
        end_offset: int = file.tell()
        with suppress(pa.ArrowException, OSError):
            for _ in pa.ipc.MessageReader.open_stream(file):
                end_offset = file.tell()
        return schema, end_offset
