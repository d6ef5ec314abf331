"""Polls the remote API of an Amarisoft gNB. Sends only `authenticate`, `config_get`, `stats` and `ue_get`."""

import hmac
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import orjson
from websockets.sync.client import ClientConnection

from airtakt.adapters.settings import SourceSettings

if TYPE_CHECKING:
    from airtakt.adapters.ingest.transports import TransportState

POLL_PERIOD_S = 1.0
REPLY_TIMEOUT_S = 5.0


def poll_gnb(
    connection: ClientConnection, settings: SourceSettings, state: "TransportState"
) -> Iterator[bytes]:
    """Yield one line of JSON per reply until `state.stop_event`. Raises `OSError` if a call fails."""
    _complete_handshake(connection, settings)
    state.unavailable_reason = ""
    config = _call_api(connection, "config_get")
    cells = {key: config.get(key) for key in ("message", "nr_cells")}  # The rest is large and not needed.
    yield orjson.dumps(cells) + b"\n"
    while not state.stop_event.is_set():
        started_s = time.monotonic()
        stats = _call_api(connection, "stats")
        state.set_ran_instance(stats.get("instance_id", connection.id))
        ues = _call_api(connection, "ue_get", stats=True)
        # `utc` is absent before 2022-12. One timestamp for both replies gives one batch per poll.
        stats["utc"] = ues.setdefault("utc", time.time())
        yield orjson.dumps(stats) + b"\n" + orjson.dumps(ues) + b"\n"
        state.stop_event.wait(started_s + POLL_PERIOD_S - time.monotonic())


def _complete_handshake(connection: ClientConnection, settings: SourceSettings) -> None:
    greeting = _receive_message(connection, "ready", "authenticate")
    if greeting.get("type", "ENB") != "ENB":
        raise ConnectionError(f"the server has type {str(greeting['type'])[:20]!r}; use the gNB's port, 9001")
    if greeting["message"] == "ready":
        return
    if not settings.password_file:
        raise ConnectionError("the gNB requires a password; set the source's password_file")
    password = settings.password_file.read_bytes().rstrip(b"\r\n")
    key = b":".join([str(greeting.get("type")).encode(), password, str(greeting.get("name")).encode()])
    digest = hmac.new(key, str(greeting.get("challenge")).encode(), "sha256").hexdigest()
    _call_api(connection, "authenticate", res=digest)


def _call_api(connection: ClientConnection, name: str, **arguments: object) -> dict[str, Any]:
    connection.send(orjson.dumps({"message": name, **arguments}).decode())
    return _receive_message(connection, name)


def _receive_message(connection: ClientConnection, *names: str) -> dict[str, Any]:
    """Return the next message with one of `names`, skipping events and notifications."""
    deadline_s = time.monotonic() + REPLY_TIMEOUT_S
    while True:
        try:
            message = orjson.loads(connection.recv(max(deadline_s - time.monotonic(), 0)))
            is_reply = message.get("message") in names and "notification" not in message
        except TimeoutError:
            raise TimeoutError(
                f"no {names[0]!r} message within {REPLY_TIMEOUT_S:g} s; check the port"
            ) from None
        except (orjson.JSONDecodeError, AttributeError):
            raise ConnectionError("the server does not send Amarisoft's JSON; check the port") from None
        if "error" in message:
            raise ConnectionError(f"the gNB rejected {names[0]!r} with {str(message['error'])[:200]!r}")
        if is_reply:
            return dict(message)
