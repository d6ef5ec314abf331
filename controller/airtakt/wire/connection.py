"""Client connections to the daemon: credentials, deadlines, retries and error translation."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import grpc
import grpc.aio

from airtakt.core.errors import InputError, LimitError
from airtakt.wire.address import DEFAULT_ADDRESS, DEFAULT_SITE, Address
from airtakt.wire.local_token import find_token, resolve_localhost

Request = TypeVar("Request")
Response = TypeVar("Response")

MAX_MESSAGE_BYTES = 64 * 2**20
DAEMON_ERROR_TRAILER = ("airtakt-refusal", "1")
"""Trailing metadata that distinguishes the daemon's errors from transport errors."""
INITIAL_BACKOFF_S = 0.05
MAX_BACKOFF_S = 1.0

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_RETRYABLE_CODES = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED}
_ERROR_TYPES: dict[grpc.StatusCode, type[Exception]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InputError,
    grpc.StatusCode.NOT_FOUND: InputError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: LimitError,
    grpc.StatusCode.UNAUTHENTICATED: PermissionError,
    grpc.StatusCode.PERMISSION_DENIED: PermissionError,
}
# Keyed by a substring of gRPC's connection error details.
_REMEDIES = {
    "security handshaker": "check that the client's PEM files are valid and its key matches its certificate",
    "Hostname Verification": "use a name or address that the daemon's certificate has in subjectAltName",
    "CERTIFICATE_VERIFY_FAILED": "check that the daemon's certificate has not expired, and provide its CA",
}
_DEFAULT_REMEDY = "check that `airtakt serve` runs at that address, and that both sides agree on TLS"


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """Client credentials. A certificate enables TLS, as does a token for a non-loopback address."""

    ca: bytes | None = None
    """The CA that signed the daemon's certificate. None: the default root certificates."""
    certificate: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    token: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None):
            raise InputError("only one of the client certificate and its key is set; give both")
        for field_name, pem in (("CA", self.ca), ("certificate", self.certificate), ("key", self.key)):
            if pem is not None and b"-----BEGIN " not in pem:  # An empty value would disable TLS.
                raise InputError(
                    f"the client's TLS {field_name} is not PEM; give a file with a -----BEGIN line"
                )
        if not (self.token.isascii() and self.token.isprintable()):
            raise InputError("the token has characters that are invalid in a header; use printable ASCII")

    def to_channel_credentials(self, address: Address) -> grpc.ChannelCredentials | None:
        """Return the TLS credentials for a channel to `address`, or None for plaintext."""
        if self.ca or self.certificate or (self.token and not address.is_loopback):
            return grpc.ssl_channel_credentials(self.ca, self.key, self.certificate)
        return None


def read_token(path: Path) -> str:
    """Read a bearer token from `path`, without surrounding whitespace. Raises `OSError`."""
    return path.read_text("utf-8-sig", errors="replace").strip()


class RetryPolicy:
    """Exponential backoff for one RPC, until `retry_for_s` after its first failure.

    Every RPC of the API is idempotent.
    """

    def __init__(self, address: Address, retry_for_s: float) -> None:
        self._address = address
        self._retry_for_s = retry_for_s
        self._deadline_s: float | None = None
        self._backoff_s = INITIAL_BACKOFF_S / 2

    def compute_backoff_s(self, error: grpc.RpcError) -> float:
        """Return the delay in seconds before the next attempt.

        If `error` is not retryable or the deadline has passed, raises one of the exceptions listed for
        `Connection`.
        """
        if error.code() in _ERROR_TYPES:
            raise _ERROR_TYPES[error.code()](error.details()) from None
        if self._deadline_s is None:
            self._deadline_s = time.monotonic() + self._retry_for_s
        if error.code() not in _RETRYABLE_CODES or time.monotonic() >= self._deadline_s:
            trailers: Iterable[object] = error.trailing_metadata() or ()
            if DAEMON_ERROR_TRAILER in tuple(trailers):
                raise ConnectionError(
                    f"the daemon at {self._address} cannot serve: {error.details()}"
                ) from None
            details = error.details() or ""
            remedy = next((text for phrase, text in _REMEDIES.items() if phrase in details), _DEFAULT_REMEDY)
            raise ConnectionError(
                f"no answer from the daemon at {self._address} ({error.code().name}: {details}); {remedy}"
            ) from None
        self._backoff_s = min(2 * self._backoff_s, MAX_BACKOFF_S)
        return self._backoff_s


class _Endpoint:
    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        site: str = DEFAULT_SITE,
        *,
        credentials: Credentials | None = None,
        timeout_s: float = 10.0,
        retry_for_s: float = 10.0,
    ) -> None:
        """Each attempt has the deadline `timeout_s`. Retries continue for `retry_for_s` after a failure."""
        credentials = credentials or Credentials()
        self.address = Address.parse(address)
        self.site = site
        self.timeout_s = timeout_s
        self.retry_for_s = retry_for_s
        self._token = credentials.token
        tls = credentials.to_channel_credentials(self.address)
        self._target = self.address if tls or self._token else resolve_localhost(self.address)
        self._open_channel(tls)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The headers of the next RPC: the given token or else that of this user's local daemon, if any."""
        token = self._token or find_token(self._target)
        return (("authorization", f"Bearer {token}"),) if token else ()

    def is_token_outdated(self, error: grpc.RpcError, sent_metadata: object) -> bool:
        """Return whether an RPC failed only because the daemon started after its token was looked up."""
        return error.code() == grpc.StatusCode.UNAUTHENTICATED and sent_metadata != self.metadata

    def _open_channel(self, tls: grpc.ChannelCredentials | None) -> None:
        raise NotImplementedError

    def create_retry_policy(self) -> RetryPolicy:
        """Return the retry state for a new RPC."""
        return RetryPolicy(self.address, self.retry_for_s)


class Connection(_Endpoint):
    """A channel to one site of a daemon.

    Calls raise `InputError` (or `LimitError`) for a rejected request, `PermissionError` for missing
    permissions and `ConnectionError` if the daemon does not respond.
    """

    def _open_channel(self, tls: grpc.ChannelCredentials | None) -> None:
        target = str(self._target)
        self.channel = (
            grpc.secure_channel(target, tls, _CHANNEL_OPTIONS)
            if tls
            else grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        )

    def call(self, method: "grpc.UnaryUnaryMultiCallable[Request, Response]", request: Request) -> Response:
        """Invoke the stub `method` with a deadline and retries, and return its response."""
        retry_policy = self.create_retry_policy()
        while True:
            metadata = self.metadata
            try:
                return method(request, timeout=self.timeout_s, metadata=metadata)
            except grpc.RpcError as error:
                if not self.is_token_outdated(error, metadata):
                    time.sleep(retry_policy.compute_backoff_s(error))

    def close(self) -> None:
        """Close the channel, cancelling active RPCs."""
        self.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncConnection(_Endpoint):
    """`Connection` for asyncio."""

    def _open_channel(self, tls: grpc.ChannelCredentials | None) -> None:
        target = str(self._target)
        self.channel = (
            grpc.aio.secure_channel(target, tls, _CHANNEL_OPTIONS)
            if tls
            else grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
        )

    async def call(
        self, method: "grpc.aio.UnaryUnaryMultiCallable[Request, Response]", request: Request
    ) -> Response:
        """Invoke the stub `method` with a deadline and retries, and return its response."""
        retry_policy = self.create_retry_policy()
        while True:
            metadata = self.metadata
            try:
                return await method(request, timeout=self.timeout_s, metadata=metadata)
            except grpc.RpcError as error:
                if not self.is_token_outdated(error, metadata):
                    await asyncio.sleep(retry_policy.compute_backoff_s(error))

    async def close(self) -> None:
        """Close the channel, cancelling active RPCs."""
        await self.channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
