"""Discovery of a local daemon's session token by the clients of the same user.

A daemon without `[[clients]]` writes a new token at each start, to one file per bound address, and holds
an exclusive lock on it. A client sends the token only to that IP address and only while the lock is held,
so a process that takes over the port, or binds another loopback address, never receives it.
"""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from airtakt.wire.address import Address

if sys.platform != "win32":  # The client also runs on Windows; the daemon does not.
    import fcntl

SERVICE_RUNTIME_DIRECTORY = Path("/run/airtakt")
"""Created by the systemd unit, whose /tmp is private."""
LOCALHOST_ADDRESSES = ("127.0.0.1", "::1")


@contextmanager
def publish_token(address: Address, token: str) -> Iterator[None]:
    """Offer `token` to this user's clients of `address` during the block. Raises `OSError`."""
    path = _get_token_path(address)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not _is_private_directory(path.parent):
        raise PermissionError(f"{path.parent} is not a directory of this user with mode 0700")
    with ExitStack() as stack:
        directory = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, directory)
        fcntl.flock(directory, fcntl.LOCK_SH)  # systemd-tmpfiles does not clean a locked directory.
        path.unlink(missing_ok=True)
        file = stack.enter_context(os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w"))
        file.write(token)
        file.flush()
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(file.fileno())):  # Not a successor's file.
                    path.unlink()


def find_token(address: Address) -> str:
    """Return the token of this user's running daemon at `address`, or an empty string if there is none."""
    if sys.platform == "win32":
        return ""
    try:
        descriptor = os.open(_get_token_path(address), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return ""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        if os.fstat(descriptor).st_uid == os.geteuid():
            return os.read(descriptor, 256).decode()
    finally:
        os.close(descriptor)
    return ""


def resolve_localhost(address: Address) -> Address:
    """Replace `localhost` with the IP address at which this user's daemon runs, if there is one."""
    hosts = LOCALHOST_ADDRESSES if address.host == "localhost" else ()
    return next(filter(find_token, (Address(host, address.port) for host in hosts)), address)


@cache
def _get_token_path(address: Address) -> Path:
    # No environment variable is used: they differ between a login shell, cron and sudo.
    directory = (
        SERVICE_RUNTIME_DIRECTORY
        if _is_private_directory(SERVICE_RUNTIME_DIRECTORY)
        else Path(f"/tmp/airtakt-{os.geteuid()}")
    )
    namespace = Path("/proc/self/ns/net")  # Containers that share /tmp can bind the same address.
    return directory / f"{namespace.stat().st_ino if namespace.exists() else 0}-{address}.token"


def _is_private_directory(path: Path) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
