"""Reads files in fixed-size blocks, so that memory use is independent of file size."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from airtakt.adapters.parsers.context import MALFORMED, ParseContext
from airtakt.core.errors import InputError

BLOCK_BYTES = 2**20
MAX_RECORD_BYTES = 2**22
GZIP_MAGIC = b"\x1f\x8b"
ARROW_MAGIC = b"\xff\xff\xff\xff"

ProgressCallback = Callable[[float, float], None]
"""Called with the number of bytes read and the file size."""


def read_blocks(
    path: Path, context: ParseContext, progress: ProgressCallback | None = None
) -> Iterator[bytes]:
    """Yield the contents of a plain or gzip file in blocks of `BLOCK_BYTES`.

    A truncated archive is read up to the truncation. Raises InputError for corrupt gzip data, and OSError if
    the file cannot be read.
    """
    with path.open("rb") as file:
        size_bytes = path.stat().st_size
        stream: io.BufferedIOBase = (
            gzip.GzipFile(fileobj=file) if file.peek().startswith(GZIP_MAGIC) else file
        )
        block = bytearray()
        try:
            while chunk := stream.read1(BLOCK_BYTES - len(block)):
                block += chunk
                if len(block) == BLOCK_BYTES:
                    yield bytes(block)
                    block.clear()
                    if progress and size_bytes:
                        progress(file.tell(), size_bytes)
        except EOFError:
            context.skip(MALFORMED)
            context.notes["gzip"] = "The gzip archive is truncated; it was read up to the truncation."
            del block[block.rfind(b"\n") + 1 or len(block) :]
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"the gzip data is corrupt ({error}); copy the file again") from None
        yield bytes(block)


def is_recording(path: Path) -> bool:
    """Return whether `path` is a regular file that starts like an Arrow IPC stream."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(ARROW_MAGIC)) == ARROW_MAGIC


def peek_first_block(blocks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return the first block and an iterator over all blocks, including the first."""
    iterator = iter(blocks)
    first_block = next(iterator, b"")
    return first_block, chain([first_block], iterator)


def convert_utf16(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield one block per input block, in UTF-8 if the input starts with a UTF-16 byte-order mark."""
    decoder, is_first = None, True
    for block in blocks:
        if is_first and block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            decoder = codecs.getincrementaldecoder("utf-16")(errors="replace")
        is_first &= not block
        yield decoder.decode(block).encode() if decoder else block


def normalize_text(text: bytes) -> bytes:
    """Normalize line endings and no-break spaces; remove byte-order marks and ANSI escape sequences."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not text.isascii():
        text = text.replace("\ufeff".encode(), b"").replace("\u00a0".encode(), b" ")
    return re.sub(rb"\x1b\[[\d;]*[mK]", b"", text)


def iter_complete_lines(
    blocks: Iterable[bytes], context: ParseContext, *, require_final_newline: bool = False
) -> Iterator[bytes]:
    """Realign blocks to line boundaries, yielding one block (possibly empty) per input block.

    Program output ends with a newline, so with `require_final_newline` an unterminated last line that ends in
    a digit counts as truncated and is skipped.
    """
    tail = b""
    for block in blocks:
        text = tail + block
        end = text.rfind(b"\n") + 1 or text.rfind(b"\r") + 1
        tail = text[end:]
        if len(tail) > MAX_RECORD_BYTES:
            context.skip(MALFORMED)
            tail = b""
        yield text[:end]
    if require_final_newline and tail[-1:].isdigit():
        context.skip(MALFORMED)
    elif tail:
        yield tail + b"\n"
