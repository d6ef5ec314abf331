"""The tokens of a daemon that has no `[[clients]]`."""

import os
import secrets
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path
from tempfile import NamedTemporaryFile

import structlog

from airtakt.daemon.security.access import Access, validate_token
from airtakt.wire.address import Address
from airtakt.wire.connection import read_token
from airtakt.wire.local_token import publish_token

ADMIN_TOKEN_FILE_NAME = "admin.token"

log = structlog.get_logger()


def create_admin_tokens(access: Access, state_directory: Path, addresses: list[Address]) -> ExitStack:
    """Grant `admin` to the persistent token in `state_directory` and to a new session token.

    The session token is published for `addresses` until the returned stack is closed. Raises `InputError`
    for an invalid token file, and `OSError`.
    """
    path = state_directory.absolute() / ADMIN_TOKEN_FILE_NAME
    if not path.exists():
        with NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(f"{secrets.token_hex(32)}\n")
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(path)
    path.chmod(0o600)
    session_token, stack = secrets.token_hex(32), ExitStack()
    access.add_admin_tokens([validate_token(read_token(path), str(path)), session_token], path)
    try:
        for address in addresses:
            with suppress(ValueError):  # A host name can also resolve to another process's address.
                ip_address(address.host)
                stack.enter_context(publish_token(address, session_token))
    except OSError as error:
        log.warning("clients cannot discover the admin token", cause=str(error), token_file=str(path))
    return stack
