"""TLS certificates of the listeners."""

import asyncio
import ssl
from collections import deque
from typing import Any

import grpc
import structlog

from airtakt.core.errors import InputError
from airtakt.daemon.config import TlsSettings

RELOAD_PERIOD_S = 1.0

log = structlog.get_logger()


def create_ssl_context(tls: TlsSettings, client_ca: bytes | None = None) -> ssl.SSLContext:
    """Return a server context; `client_ca` overrides the file `tls.client_ca`. Raises `InputError`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certificate, tls.key, password="")
        if tls.client_ca:
            context.load_verify_locations(
                cadata=(client_ca or tls.client_ca.read_bytes()).decode("ascii", "ignore")
            )
            context.verify_mode = ssl.CERT_REQUIRED
    except (OSError, ValueError) as error:
        files = ", ".join(map(str, filter(None, (tls.certificate, tls.key, tls.client_ca))))
        raise InputError(
            f"cannot use {files} for TLS ({error}); provide a PEM certificate and its unencrypted key"
        ) from None
    return context


class ReloadingCertificate:
    """A certificate and key that are reloaded when their files change. The client CA is loaded once."""

    def __init__(self, tls: TlsSettings) -> None:
        # Also validates the files: gRPC reports an invalid certificate only as a bind failure.
        self.context = create_ssl_context(tls)
        self._tls = tls
        self._client_ca = tls.client_ca.read_bytes() if tls.client_ca else None
        self._key_pair = self._read_key_pair()
        self._pending_grpc_config: deque[grpc.ServerCertificateConfiguration] = deque(maxlen=1)
        self._last_error = ""

    def create_grpc_credentials(self) -> grpc.ServerCredentials:
        """Return gRPC server credentials that use the most recently loaded certificate."""

        def fetch_pending_config() -> Any:
            """Called on a gRPC thread before each handshake. None keeps the current certificate."""
            return self._pending_grpc_config.pop() if self._pending_grpc_config else None

        return grpc.dynamic_ssl_server_credentials(
            self._make_grpc_config(), fetch_pending_config, bool(self._client_ca)
        )

    async def reload_periodically(self) -> None:
        """Poll the files until cancelled. Invalid files are logged, and the current certificate is kept."""
        while True:
            await asyncio.sleep(RELOAD_PERIOD_S)
            try:
                self._reload()
                self._last_error = ""
            except (OSError, InputError) as error:  # Possibly only one of the two files is updated yet.
                if self._last_error != str(error):
                    self._last_error = str(error)
                    log.warning("certificate reload failed", cause=self._last_error)

    def _reload(self) -> None:
        if (key_pair := self._read_key_pair()) == self._key_pair:
            return
        # Use a new context: the old one would keep serving its key alongside a key of another type.
        new_context = create_ssl_context(self._tls, self._client_ca)
        self.context.sni_callback = lambda connection, *_: setattr(connection, "context", new_context)
        self._key_pair = key_pair
        self._pending_grpc_config.append(self._make_grpc_config())
        log.info("certificate renewed", certificate=str(self._tls.certificate))

    def _read_key_pair(self) -> tuple[bytes, bytes]:
        return self._tls.key.read_bytes(), self._tls.certificate.read_bytes()

    def _make_grpc_config(self) -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([self._key_pair], self._client_ca)
