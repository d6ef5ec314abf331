"""Upgrades a state file to the current format.

To change the format, append a function to `MIGRATIONS`. It runs inside a transaction, so it must neither
commit nor call `executescript`, and it must update the checksum of every row that it modifies. A new
snapshot key or record field needs no conversion: snapshots are restored by name, with defaults.
"""

import os
import sqlite3
from collections.abc import Callable
from pathlib import Path

import structlog

log = structlog.get_logger()


def _migrate_1_to_2(db: sqlite3.Connection) -> None:
    """Convert nothing: snapshots of format 2 name their axes and class keys, and `restore` reads both."""


MIGRATIONS: list[Callable[[sqlite3.Connection], None]] = [_migrate_1_to_2]
"""The function at index i converts format i + 1 to format i + 2."""


def get_format_version() -> int:
    """Return the format that this release writes."""
    return len(MIGRATIONS) + 1


def migrate_state(db: sqlite3.Connection, path: Path) -> None:
    """Back up the file `path`, open as `db`, and upgrade it in one transaction, if its format is older.

    Raises `sqlite3.DatabaseError` or `OSError`; the file then keeps its format and contents.
    """
    [(stored_version,)] = db.execute("PRAGMA user_version")
    version = get_format_version()
    if stored_version == version:
        return
    backup_path = Path(f"{path}.format-{stored_version}.bak")
    _write_backup(db, backup_path)
    with db:
        db.execute("BEGIN IMMEDIATE")
        for migration in MIGRATIONS[stored_version - 1 :]:
            migration(db)
        db.execute(f"PRAGMA user_version = {version}")
    log.info("state file migrated", old_format=stored_version, new_format=version, backup=str(backup_path))


def sync_path(path: Path) -> None:
    """Flush a file or directory to disk. Raises `OSError`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_backup(db: sqlite3.Connection, backup_path: Path) -> None:
    partial_path = Path(f"{backup_path}.partial")
    partial_path.unlink(missing_ok=True)
    try:
        db.execute("VACUUM INTO ?", (str(partial_path),))
        sync_path(partial_path)
        partial_path.replace(backup_path)
    finally:
        partial_path.unlink(missing_ok=True)
    sync_path(backup_path.parent)
