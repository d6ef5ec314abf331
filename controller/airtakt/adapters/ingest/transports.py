"""Transports that yield live input as byte blocks. An empty block signals a poll without data."""

import json
import os
import random
import select
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

from airtakt.adapters.ingest import files
from airtakt.adapters.settings import SourceSettings
from airtakt.core.errors import InputError
from airtakt.wire.address import Address

if TYPE_CHECKING:
    from websockets.sync.client import ClientConnection

POLL_INTERVAL_S = 0.1
INITIAL_BACKOFF_S = 0.25
MAX_BACKOFF_S = 10.0
KEEPALIVE_S = 10.0
STALE_AFTER_S = 10.0
REWRITE_CHECK_BYTES = 2**16
SUBSCRIBE_COMMAND = '{"cmd":"metrics_subscribe"}'


@dataclass
class TransportState:
    """State shared between a transport and its consumer."""

    stop_event: Event = field(default_factory=Event)
    unavailable_reason: str = "connecting"
    """Why no data can be received at present; empty if the transport is available."""
    is_reading_backlog: bool = False
    """Whether the current blocks were written before the source was opened."""
    has_ran_restarted: bool = False
    """Whether the gNB may have restarted since the consumer last cleared this."""
    _ran_instance: object = None

    def set_ran_instance(self, instance: object) -> None:
        """Record a value that changes whenever the gNB may have restarted."""
        self.has_ran_restarted |= self._ran_instance not in (None, instance)
        self._ran_instance = instance


def open_transport(settings: SourceSettings, state: TransportState) -> Iterator[bytes]:
    """Return the blocks of the live input at `settings.location`, until EOF or `state.stop_event`.

    Iteration raises InputError if a UDP address cannot be bound. A WebSocket reconnects with exponential
    backoff.
    """
    if settings.scheme == "udp":
        return _read_datagrams(settings.address, state)
    if settings.scheme:
        return _read_websocket(settings, state)
    return _follow_file(Path(settings.location), state) if settings.follow else _read_stdin(state)


def _read_websocket(settings: SourceSettings, state: TransportState) -> Iterator[bytes]:
    from websockets.exceptions import WebSocketException
    from websockets.sync.client import connect
    from websockets.typing import Origin

    from airtakt.adapters.ingest.amarisoft import poll_gnb

    is_amarisoft = settings.format == "amarisoft"
    _, slash, resource = settings.location.partition("://")[2].partition("/")
    url = f"{settings.scheme}://{settings.address}{slash}{resource}"
    backoff_s = INITIAL_BACKOFF_S
    while not state.stop_event.is_set():
        try:
            # Passing a connected socket disables the library's redirects and proxy support.
            with connect(
                url,
                sock=socket.create_connection(settings.address, timeout=3),
                open_timeout=3,
                close_timeout=1,
                ping_interval=KEEPALIVE_S,
                ping_timeout=KEEPALIVE_S,
                max_size=2**22,
                origin=Origin("airtakt") if is_amarisoft else None,  # Amarisoft requires the header.
            ) as connection:
                for block in (
                    poll_gnb(connection, settings, state)
                    if is_amarisoft
                    else _subscribe_to_metrics(connection, state)
                ):
                    yield block
                    backoff_s = INITIAL_BACKOFF_S if block else backoff_s
        except (OSError, WebSocketException) as error:
            state.unavailable_reason = f"reconnecting: {getattr(error, 'strerror', None) or error}"
            yield b""
            state.stop_event.wait(backoff_s * random.uniform(0.8, 1.2))
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)


def _subscribe_to_metrics(connection: "ClientConnection", state: TransportState) -> Iterator[bytes]:
    connection.send(SUBSCRIBE_COMMAND)
    state.unavailable_reason = ""
    state.set_ran_instance(connection.id)  # The frames do not show whether the gNB process is the same.
    while not state.stop_event.is_set():
        try:
            message = connection.recv(POLL_INTERVAL_S, decode=False)
            _check_subscription_reply(message)
            yield message + b"\n"
        except TimeoutError:
            yield b""


def _check_subscription_reply(message: bytes) -> None:
    """Raise ConnectionError for an error reply, since the gNB accepts the command only after a restart."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if b'"error"' in message:
            raise ConnectionError(
                f"the gNB rejected the subscription with {str(json.loads(message)['error'])[:200]!r}; "
                "set metrics.enable_json: true in its config"
            )


def _read_datagrams(address: Address, state: TransportState) -> Iterator[bytes]:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, files.BLOCK_BYTES)
        try:
            listener.bind(address)
        except OSError as error:
            raise InputError(f"cannot listen on {address} ({error.strerror}); use another address") from None
        listener.settimeout(POLL_INTERVAL_S)
        state.unavailable_reason, last_received_s = "listening, nothing received", inf
        while not state.stop_event.is_set():
            try:
                block = listener.recv(2**16)
                state.unavailable_reason, last_received_s = "", time.monotonic()
            except TimeoutError:
                block = b""
                if time.monotonic() - last_received_s > STALE_AFTER_S:
                    state.unavailable_reason = f"listening, nothing received for over {STALE_AFTER_S:g} s"
            yield block


def _read_stdin(state: TransportState) -> Iterator[bytes]:
    state.unavailable_reason = ""
    while not state.stop_event.is_set():
        if not select.select([sys.stdin], [], [], POLL_INTERVAL_S)[0]:
            yield b""
        elif block := os.read(sys.stdin.fileno(), files.BLOCK_BYTES):
            yield block
        else:
            return


def _follow_file(path: Path, state: TransportState) -> Iterator[bytes]:
    """Yield data appended to `path`, restarting at offset 0 if the file is rewritten or replaced."""
    offset, previous_tail = 0, b""
    state.is_reading_backlog = True
    while not state.stop_event.is_set():
        try:
            with path.open("rb") as file:
                file.seek(offset - len(previous_tail))
                if file.read(len(previous_tail)) != previous_tail:
                    offset, previous_tail = file.seek(0), b""
                    yield b"\n"  # Terminates an incomplete last line of the previous content.
                block = file.read(files.BLOCK_BYTES)
                modified_s = os.fstat(file.fileno()).st_mtime
            state.unavailable_reason = "waiting for the file to change" * (
                time.time() - modified_s > STALE_AFTER_S
            )
        except FileNotFoundError:
            block, state.unavailable_reason = b"", "waiting for the file to appear"
        if block:
            offset, previous_tail = offset + len(block), (previous_tail + block)[-REWRITE_CHECK_BYTES:]
            yield block
        if len(block) < files.BLOCK_BYTES:
            yield b""
            state.is_reading_backlog = False
            state.stop_event.wait(POLL_INTERVAL_S)
