"""The daemon's persistent state, in one SQLite file.

A change is appended to the journal before its request is answered. Each site's complete state is saved
periodically as a checkpoint; after a crash, the later journal entries are replayed onto it. A bounded
history of older entries is retained, to answer repeated requests.

There is one connection. Before 3.51.3, SQLite can corrupt a file if a second connection checkpoints the
write-ahead log while the first writes (the "WAL-reset bug").
"""

import asyncio
import fcntl
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from airtakt.core.errors import InputError
from airtakt.daemon.storage.migrations import get_format_version, migrate_state, sync_path

APPLICATION_ID = int.from_bytes(b"takt")
HISTORY_ENTRIES = 2_000
"""For each site: the plans and outcomes of its last 1,000 rounds, as far as they fit in `HISTORY_BYTES`."""
HISTORY_BYTES = 8 * 2**20
MAX_POLICY_OVERRIDES = 8
MAX_CACHED_RUNS = 4_096

_SCHEMA = f"""
BEGIN;
CREATE TABLE checkpoints (site TEXT PRIMARY KEY, last_entry INTEGER, crc INTEGER);
CREATE TABLE parts (site TEXT, name TEXT, data BLOB, crc INTEGER, PRIMARY KEY (site, name));
CREATE TABLE journal (
    reward REAL, id INTEGER PRIMARY KEY, site TEXT, kind TEXT, run TEXT, round INTEGER, data BLOB, crc INTEGER
);
CREATE UNIQUE INDEX rounds ON journal (site, run, round, kind);
CREATE TABLE policies (
    id INTEGER PRIMARY KEY, site TEXT, shadow INTEGER, replaces TEXT, name TEXT, model BLOB, crc INTEGER
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {get_format_version()};
COMMIT;
"""
_DELETE_EXCESS_COUNT = """
DELETE FROM journal WHERE id IN (SELECT id FROM journal WHERE site = ? ORDER BY id DESC LIMIT -1 OFFSET ?)
AND id <= ?
"""
_DELETE_EXCESS_BYTES = """
DELETE FROM journal WHERE id IN (
    SELECT id FROM (
        SELECT id, count() OVER newer AS entries, sum(length(data)) OVER newer AS bytes
        FROM journal WHERE site = ? WINDOW newer AS (ORDER BY id DESC)
    ) WHERE bytes > ? AND entries > 8 AND id <= ?
)
"""
_ANY_BAD_CHECKSUM = """
SELECT EXISTS (
    SELECT 1 FROM checkpoints WHERE crc IS NOT checksum(site, last_entry)
    UNION ALL SELECT 1 FROM parts WHERE crc IS NOT checksum(site, name, data)
    UNION ALL SELECT 1 FROM journal WHERE crc IS NOT checksum(id, site, kind, run, round, data)
    UNION ALL SELECT 1 FROM policies WHERE crc IS NOT checksum(site, shadow, replaces, name, model)
)
"""


class StoreError(OSError):
    """The state file cannot be read or written. The change that raised it was not made."""


class EntryKind(StrEnum):
    """The kinds of journal entry that are not stored as JSON."""

    INVENTORY = "inventory"
    PLAN = "plan"
    OUTCOME = "outcome"
    SOURCE_END = "source_end"


class JournalEntry(NamedTuple):
    """A row of the journal. `reward` is set only for an outcome."""

    id: int
    kind: str
    data: bytes
    reward: float | None


class PolicyOverride(NamedTuple):
    """A policy installed at run time. If `model` is empty, `name` identifies a bundled policy."""

    name: str
    model: bytes


class Store:
    """The state file. Every method that accesses it raises `StoreError` on failure."""

    def __init__(self, directory: Path) -> None:
        """Lock `directory`, then create, or validate and migrate, its state file.

        Raises `InputError` if another daemon holds the lock, and `StoreError` if the file is corrupt, belongs
        to another program or has a newer format. Such a file is not modified.
        """
        self.path = directory.absolute() / "state.sqlite"
        self.failure = ""
        """The error message of the last write, or empty if it succeeded."""
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = _lock_directory(directory)
        is_new = not self.path.exists() or self._validate_read_only()
        for path in directory.glob(f"{self.path.name}*"):  # Includes the WAL and backups.
            with suppress(OSError):
                path.chmod(0o600)
        self._unsynced = True
        self._max_rounds: dict[tuple[str, str | None], int] = {}
        """By site and run, an upper bound of the journal's rounds. A new round then needs no query."""
        with self._translate_errors():
            self._db = sqlite3.connect(self.path, isolation_level=None)
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 8192;"
                f"PRAGMA journal_size_limit = {32 * 2**20};" + _SCHEMA * is_new
            )
            try:
                migrate_state(self._db, self.path)
            except OSError as error:
                raise self._make_write_error(error) from None
        self.last_entry_id: int
        [(self.last_entry_id,)] = self._query_rows(
            "SELECT coalesce(max(id), 0) FROM "
            "(SELECT max(id) AS id FROM journal UNION SELECT last_entry FROM checkpoints)"
        )

    def close(self) -> None:
        """Close the file and release the lock."""
        self._db.close()
        os.close(self._lock)

    def list_sites(self) -> list[str]:
        """Return the names of the sites that have stored data."""
        rows = self._query_rows(
            "SELECT site FROM checkpoints UNION SELECT site FROM journal UNION SELECT site FROM policies"
        )
        return [site for (site,) in rows]

    def remove_site(self, site: str) -> None:
        """Delete all stored data of `site`."""
        with self._open_transaction():
            for table in ("checkpoints", "parts", "journal", "policies"):
                self._db.execute(f"DELETE FROM {table} WHERE site = ?", (site,))

    def append_entry(self, site: str, kind: str, data: bytes, run: str | None = None, round_: int = 0) -> int:
        """Add an entry to the journal and return its id."""
        self.last_entry_id += 1
        if round_ > self._max_rounds.get((site, run), round_):
            self._max_rounds[site, run] = round_
        row = _append_checksum(self.last_entry_id, site, str(kind), run, round_, data)
        self._execute_write("INSERT INTO journal VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row)
        return self.last_entry_id

    def delete_entry(self, entry_id: int) -> None:
        """Delete the entry of a rejected change. If this fails, a replay rejects the change again."""
        self._execute_write("DELETE FROM journal WHERE id = ?", (entry_id,))

    def set_reward(self, entry_id: int, reward: float) -> None:
        """Store the reward of an outcome entry."""
        self._execute_write("UPDATE journal SET reward = ? WHERE id = ?", (reward, entry_id))

    def find_entry(self, site: str, kind: EntryKind, run: str, round_: int) -> JournalEntry | None:
        """Return the plan or outcome entry of a round, or None."""
        if round_ > self._find_max_round(site, run):
            return None
        entries = self._query_entries(
            "site = ? AND run = ? AND round = ? AND kind = ?", site, run, round_, kind.value
        )
        return entries[0] if entries else None

    def read_entries_since_checkpoint(self, site: str) -> list[JournalEntry]:
        """Return the entries of `site` that its checkpoint does not include, oldest first."""
        last = "coalesce((SELECT last_entry FROM checkpoints WHERE site = ?), 0)"
        return self._query_entries(f"site = ? AND id > {last} ORDER BY id", site, site)

    def read_part(self, site: str, name: str) -> bytes:
        """Return the part `name` of the last checkpoint, or empty bytes if there is none."""
        rows = self._query_rows("SELECT data FROM parts WHERE (site, name) = (?, ?)", site, name)
        return rows[0][0] if rows else b""

    def write_checkpoint(self, site: str, parts: Mapping[str, bytes], last_entry_id: int) -> None:
        """Save a state that includes the journal up to `last_entry_id`. Other parts are preserved."""
        with self._open_transaction():
            self._put_parts(site, parts)
            self._db.execute(
                "REPLACE INTO checkpoints VALUES (?, ?, ?)", _append_checksum(site, last_entry_id)
            )
            self._delete_old_entries(site, last_entry_id)

    def read_overrides(self, site: str, shadow: bool, replaces: str, count: int) -> list[PolicyOverride]:
        """Return up to `count` overrides of the configured policy `replaces`, newest first."""
        rows = self._query_rows(
            "SELECT name, model FROM policies WHERE (site, shadow, replaces) = (?, ?, ?) "
            "ORDER BY id DESC LIMIT ?",
            *(site, shadow, replaces, count),
        )
        return list(map(PolicyOverride._make, rows))

    def push_override(self, site: str, shadow: bool, replaces: str, override: PolicyOverride) -> None:
        """Store an override of the configured policy `replaces`, retaining `MAX_POLICY_OVERRIDES`."""
        with self._open_transaction():
            row = _append_checksum(site, int(shadow), replaces, *override)
            self._db.execute("INSERT INTO policies VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
            self._delete_overrides(site, shadow, f"-1 OFFSET {MAX_POLICY_OVERRIDES}")

    def pop_override(self, site: str, shadow: bool, parts: Mapping[str, bytes]) -> None:
        """Delete the newest override, and store `parts` in the same transaction."""
        with self._open_transaction():
            self._delete_overrides(site, shadow, "1")
            self._put_parts(site, parts)

    def delete_outdated_overrides(self, site: str, shadow: bool, replaces: str) -> None:
        """Delete the overrides of any configured policy other than `replaces`."""
        self._execute_write(
            "DELETE FROM policies WHERE (site, shadow) = (?, ?) AND replaces != ?", (site, shadow, replaces)
        )

    async def sync_to_disk(self) -> None:
        """Flush committed writes to disk without blocking the event loop. An error sets `failure`."""
        if not self._unsynced:
            return
        self._unsynced = False
        try:
            # Commits write only the WAL. SQLite holds no lock on that file, so closing it releases none.
            await asyncio.to_thread(sync_path, Path(f"{self.path}-wal"))
        except OSError as error:
            self.failure = str(self._make_write_error(error))

    def _find_max_round(self, site: str, run: str) -> int:
        if (site, run) not in self._max_rounds:
            if len(self._max_rounds) >= MAX_CACHED_RUNS:
                self._max_rounds.clear()
            query = "SELECT coalesce(max(round), -1) FROM journal WHERE site = ? AND run = ?"
            [(self._max_rounds[site, run],)] = self._query_rows(query, site, run)
        return self._max_rounds[site, run]

    def _put_parts(self, site: str, parts: Mapping[str, bytes]) -> None:
        rows = [_append_checksum(site, name, data) for name, data in parts.items()]
        self._db.executemany("REPLACE INTO parts VALUES (?, ?, ?, ?)", rows)

    def _delete_old_entries(self, site: str, last_entry_id: int) -> None:
        execute = self._db.execute
        execute("DELETE FROM journal WHERE site = ? AND run IS NULL AND id <= ?", (site, last_entry_id))
        execute(_DELETE_EXCESS_COUNT, (site, HISTORY_ENTRIES, last_entry_id))
        # The window query blocks the event loop several times longer than the other statements together.
        [(byte_count,)] = execute("SELECT total(length(data)) FROM journal WHERE site = ?", (site,))
        if byte_count > HISTORY_BYTES:
            execute(_DELETE_EXCESS_BYTES, (site, HISTORY_BYTES, last_entry_id))

    def _delete_overrides(self, site: str, shadow: bool, limit: str) -> None:
        newest_first = "SELECT id FROM policies WHERE (site, shadow) = (?, ?) ORDER BY id DESC"
        self._db.execute(f"DELETE FROM policies WHERE id IN ({newest_first} LIMIT {limit})", (site, shadow))

    def _validate_read_only(self) -> bool:
        """Reject a corrupt, foreign or newer file. Return whether it has no tables yet."""
        if not self.path.stat().st_size:  # SQLite would treat it as new and delete its WAL.
            raise self.make_corruption_error("it is empty")
        with (
            self._translate_errors(),
            closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)) as db,
        ):
            db.create_function("checksum", -1, _compute_checksum)

            def query_value(query: str) -> Any:
                try:
                    return db.execute(query).fetchone()[0]
                except UnicodeDecodeError as error:  # SQLite's message quotes the corrupt text.
                    raise self.make_corruption_error("its schema cannot be read") from error

            if (integrity := query_value("PRAGMA integrity_check(1)")) != "ok":
                raise self.make_corruption_error(" ".join(integrity.split()))
            if not query_value("SELECT count() FROM sqlite_master"):
                return True
            if query_value("PRAGMA application_id") != APPLICATION_ID:
                raise self.make_corruption_error("another program wrote it")
            if not 1 <= (version := query_value("PRAGMA user_version")) <= get_format_version():
                raise StoreError(
                    f"{self.path} has format {version} but this release reads formats 1 to "
                    f"{get_format_version()}; run the release that wrote it, or set another --state-dir"
                )
            if query_value(_ANY_BAD_CHECKSUM):
                raise self.make_corruption_error("a checksum does not match")
        return False

    def make_corruption_error(self, cause: object) -> StoreError:
        """Return the error that reports a corrupt state file."""
        return StoreError(
            f"{self.path} is corrupt ({cause}); restore a backup, or move its directory to start empty"
        )

    def _query_entries(self, condition: str, *values: object) -> list[JournalEntry]:
        rows = self._query_rows(f"SELECT id, kind, data, reward FROM journal WHERE {condition}", *values)
        return list(map(JournalEntry._make, rows))

    def _query_rows(self, query: str, *values: object) -> list[Any]:
        try:
            return self._db.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise self._translate_error(error) from None

    def _execute_write(self, statement: str, values: tuple[object, ...]) -> None:
        with self._translate_errors():
            self._db.execute(statement, values)

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        with self._translate_errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            failure = self._translate_error(error)
            self.failure = str(failure)
            raise failure from None
        self.failure, self._unsynced = "", True

    def _translate_error(self, error: sqlite3.DatabaseError) -> StoreError:
        # The module's own error, for text that is not UTF-8, has no name.
        name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")):
            return self.make_corruption_error(error)
        return self._make_write_error(error)

    def _make_write_error(self, cause: Exception) -> StoreError:
        return StoreError(f"cannot write {self.path} ({cause}); check free disk space and permissions")


def _compute_checksum(*row: object) -> int:
    crc = 0
    for value in row:
        crc = crc32(value if isinstance(value, bytes) else str(value).encode(), crc)
    return crc


def _append_checksum(*row: object) -> tuple[object, ...]:
    """SQLite checks the structure of its file, but not the values in it."""
    return *row, _compute_checksum(*row)


def _lock_directory(directory: Path) -> int:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise InputError(
            f"another daemon uses the state directory {directory}; stop it, or set --state-dir"
        ) from None
    return descriptor
