"""State file migrations: backup, atomicity and journal serialization."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from airtakt.daemon.storage import journal, migrations
from airtakt.daemon.storage.store import Store, StoreError
from airtakt.wire import event_json

FIXTURE = Path(__file__).parents[2] / "fixtures/state_1/state.sqlite"


def dump_database(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())


def test_migration_backs_up_the_file_and_runs_once(tmp_path, monkeypatch):
    path = shutil.copy(FIXTURE, tmp_path)
    original = dump_database(path)
    steps = [*migrations.MIGRATIONS, lambda db: db.execute("CREATE TABLE added (x)")]
    monkeypatch.setattr(migrations, "MIGRATIONS", steps)
    for _ in range(2):
        Store(tmp_path).close()

    version, statements = dump_database(path)
    assert version == len(steps) + 1
    assert "CREATE TABLE added (x);" in statements
    [backup_path] = tmp_path.glob("*.bak")
    assert backup_path.name == "state.sqlite.format-1.bak"
    assert dump_database(backup_path) == original


def test_failed_migration_rolls_back_all_steps(tmp_path, monkeypatch):
    path = shutil.copy(FIXTURE, tmp_path)
    original = dump_database(path)
    steps = [lambda db: db.execute("DROP TABLE journal"), lambda db: db.execute("DROP TABLE absent")]
    monkeypatch.setattr(migrations, "MIGRATIONS", steps)
    with pytest.raises(StoreError, match="absent"):
        Store(tmp_path)
    assert dump_database(path) == original


def test_declared_event_round_trips_through_the_journal(tmp_path, monkeypatch):
    @dataclass
    class Pause:
        duration_s: float

    monkeypatch.setitem(event_json.EVENT_TYPES, "pause", Pause)
    monkeypatch.setitem(event_json.EVENT_NAMES, Pause, "pause")
    monkeypatch.setitem(event_json.STORED_KEYS, Pause, {"seconds": "duration_s"})
    with closing(Store(tmp_path)) as store:
        store.append_entry("hall", *journal.encode_entry(Pause(2.5)))
        [entry] = store.read_entries_since_checkpoint("hall")
    assert (entry.data, journal.decode_entry(entry)) == (b'{"seconds":2.5}', Pause(2.5))
