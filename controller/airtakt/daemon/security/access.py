"""Authentication and authorization of callers."""

import os
from collections.abc import Iterable, Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from airtakt.core.errors import InputError
from airtakt.core.formatting import format_names
from airtakt.daemon.config import ClientSettings
from airtakt.daemon.security.permissions import Permission
from airtakt.wire.connection import read_token

MIN_TOKEN_LENGTH = 16


class UnknownCallerError(PermissionError):
    """The credentials are missing or match no configured client."""


class Caller(NamedTuple):
    name: str
    permissions: frozenset[Permission]
    sites: frozenset[str] | None
    """None: every site."""
    is_anonymous: bool = False
    token_path: Path | None = None
    """For an anonymous caller, the file with the admin token."""

    def can_access_site(self, site: str) -> bool:
        """Return whether the caller's permissions apply to `site`."""
        return self.sites is None or site in self.sites

    def require(self, permission: Permission, site: str | None = None) -> None:
        """Raise `PermissionError` unless the caller has `permission`, on `site` if one is given."""
        if permission not in self.permissions:
            if self.is_anonymous:
                raise self.make_token_error(f"this call needs the right {permission.value!r}")
            raise PermissionError(
                f"client {self.name!r} lacks the right {permission.value!r}; add it to its `rights`"
            )
        if not (site is None or self.can_access_site(site)):
            allowed_sites = format_names(sorted(self.sites or ()))
            raise PermissionError(
                f"client {self.name!r} lacks the right {permission.value!r} on site {site[:40]!r}; "
                f"use one of its sites ({allowed_sites}), or add this one to its `sites` in the config"
            )

    def make_token_error(self, cause: str) -> UnknownCallerError:
        """Return the error that tells an anonymous caller how to authenticate."""
        return UnknownCallerError(
            f"{cause}; run the client as the daemon's user with a loopback address, or send the token in "
            f"{self.token_path} (--token-file)"
        )


ADMIN_CALLER = Caller("admin", frozenset(Permission), None)


class Access:
    """Maps credentials to callers. Anonymous callers are accepted only if `clients` is empty."""

    def __init__(
        self, clients: Sequence[ClientSettings], anonymous_rights: Iterable[Permission] = (Permission.READ,)
    ) -> None:
        self._anonymous_caller = (
            None if clients else Caller("anonymous", frozenset(anonymous_rights), None, is_anonymous=True)
        )
        # Only digests are stored, so lookup timing reveals nothing about a token.
        self._by_digest: dict[bytes, Caller] = {}
        self._by_certificate: dict[str, Caller] = {}
        for client in clients:
            sites = None if client.sites is None else frozenset(client.sites)
            caller = Caller(client.name, frozenset(client.rights), sites)
            if client.certificate_name:
                existing = self._by_certificate.setdefault(client.certificate_name, caller)
            else:
                existing = self._by_digest.setdefault(_hash_token(_load_token(client)), caller)
            if existing is not caller:
                raise InputError(
                    f"clients {existing.name!r} and {client.name!r} have the same credential; change one"
                )

    def add_admin_tokens(self, tokens: Iterable[str], token_path: Path) -> None:
        """Grant all permissions to `tokens`. Errors refer anonymous callers to `token_path`."""
        self._by_digest |= dict.fromkeys(map(_hash_token, tokens), ADMIN_CALLER)
        if self._anonymous_caller:
            self._anonymous_caller = self._anonymous_caller._replace(token_path=token_path)

    def authenticate(self, authorization: str, certificate_names: Iterable[str]) -> Caller:
        """Return the caller for the bearer token or, without one, for a verified client certificate name.

        Raises `UnknownCallerError`.
        """
        scheme, _, token = authorization.partition(" ")
        if authorization:
            caller = self._by_digest.get(_hash_token(token.strip())) if scheme.lower() == "bearer" else None
        elif self._anonymous_caller:
            return self._anonymous_caller
        else:
            caller = next(filter(None, map(self._by_certificate.get, certificate_names)), None)
        if (caller := caller or self._anonymous_caller) is None:
            raise UnknownCallerError(
                "unknown client; send a bearer token or a certificate listed in the daemon's [[clients]]"
            )
        return caller


def _hash_token(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


def _load_token(client: ClientSettings) -> str:
    token = (
        read_token(client.token_file) if client.token_file else os.environ.get(client.token_env, "").strip()
    )
    return validate_token(token, f"client {client.name!r}")


def validate_token(token: str, origin: str) -> str:
    """Return `token`. Raises an `InputError` that names `origin` if it is too short or not printable."""
    if len(token) < MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise InputError(
            f"the token of {origin} is missing, or is not {MIN_TOKEN_LENGTH} or more printable "
            "ASCII characters; generate one with `openssl rand -hex 32`"
        )
    return token
