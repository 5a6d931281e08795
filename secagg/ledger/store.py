"""A party's ledger in SQLite: append-only entries, and working state that commits with them."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Self, TypeVar, cast

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from secagg.crypto.signing import Signer
from secagg.errors import InputError, SecaggError
from secagg.files import create_private, read_private_key, write_private_key
from secagg.ledger.entries import (
    FORMAT,
    NO_PREVIOUS,
    Created,
    Entry,
    Event,
    parse_line,
    signed_line,
)

KEY_FILE, LEDGER_FILE = "signing.key", "ledger.sqlite"
E = TypeVar("E", bound=Event)

# The unique index is the last defence against answering a round twice.
_SCHEMA = f"""
BEGIN;
PRAGMA user_version = {FORMAT};
CREATE TABLE entries (
    position INTEGER PRIMARY KEY, kind TEXT NOT NULL, run TEXT NOT NULL, round INTEGER NOT NULL,
    hash TEXT NOT NULL, line BLOB NOT NULL, UNIQUE (kind, run, round)
);
CREATE TABLE state (run TEXT, name TEXT, value BLOB NOT NULL, UNIQUE (run, name));
CREATE TRIGGER no_update BEFORE UPDATE ON entries BEGIN SELECT RAISE(ABORT, 'append only'); END;
CREATE TRIGGER no_delete BEFORE DELETE ON entries BEGIN SELECT RAISE(ABORT, 'append only'); END;
COMMIT;
"""


class Ledger:
    """A party's signing key and ledger. They are made together and are useless apart."""

    def __init__(self, database: sqlite3.Connection, signer: Signer) -> None:
        self._database = database
        self.signer = signer

    @classmethod
    def create(cls, home: Path, name: str) -> Self:
        if (home / KEY_FILE).exists() or (home / LEDGER_FILE).exists():
            raise InputError(f"{home} already holds a party's key or ledger")
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        key = Ed25519PrivateKey.generate()
        write_private_key(home / KEY_FILE, key)
        create_private(home / LEDGER_FILE, b"")
        database = _connect_file(home / LEDGER_FILE)
        database.executescript(_SCHEMA)
        ledger = cls(database, Signer(name, key))
        ledger._begin()
        return ledger

    def _begin(self) -> None:
        with self.transaction():
            self.append(Created(self.signer.name, self.signer.public_key))

    @classmethod
    def open(cls, home: Path) -> Self:
        """A missing or damaged ledger stops the party. It never means a fresh budget."""
        key = read_private_key(home / KEY_FILE, Ed25519PrivateKey)
        path = home / LEDGER_FILE
        try:
            database = _connect_file(path)
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise SecaggError(f"{path} has format {version}; it needs a newer secagg")
            if database.execute("PRAGMA integrity_check").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("it fails SQLite's integrity check")
            (line,) = database.execute("SELECT line FROM entries WHERE position = 0").fetchone()
            created = cast(Created, parse_line(line)[1].event)
        except (sqlite3.Error, TypeError, ValueError) as error:
            raise SecaggError(
                f"the ledger {path} is missing or damaged ({error}), and a party cannot start "
                "without it"
            ) from None
        signer = Signer(created.party, key)
        if signer.public_key != created.key:
            raise SecaggError(f"the ledger {path} belongs to another signing key")
        return cls(database, signer)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Excludes other writers, and is on disk when the block ends."""
        try:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error as error:
            raise SecaggError(
                f"the ledger of {self.signer.name!r} cannot be written: {error}"
            ) from error

    def append(self, event: Event) -> None:
        """Call inside `transaction`."""
        head = self._database.execute(
            "SELECT position + 1, hash FROM entries ORDER BY position DESC LIMIT 1"
        ).fetchone()
        index, previous = head or (0, NO_PREVIOUS)
        time = datetime.now(UTC).isoformat(timespec="seconds")
        line, entry_hash = signed_line(Entry(FORMAT, index, previous, time, event), self.signer)
        run, round_number = getattr(event, "run", ""), getattr(event, "round", 0)
        self._database.execute(
            "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)",
            (index, type(event).__name__, run, round_number, entry_hash, line),
        )

    def find(self, kind: type[E], run: str, round_number: int = 0) -> E | None:
        row = self._database.execute(
            "SELECT line FROM entries WHERE kind = ? AND run = ? AND round = ?",
            (kind.__name__, run, round_number),
        ).fetchone()
        return cast(E, parse_line(row[0])[1].event) if row else None

    def last_round(self, kind: type[Event], run: str) -> int | None:
        """None without an entry of this kind, and 0 for a kind that has no rounds."""
        query = "SELECT max(round) FROM entries WHERE kind = ? AND run = ?"
        return cast(int | None, self._database.execute(query, (kind.__name__, run)).fetchone()[0])

    def tally(self, kind: type[E]) -> list[tuple[E, int]]:
        """For each run, one of its entries of this kind, and how many there are."""
        rows = self._database.execute(
            "SELECT run, max(round), count(*) FROM entries WHERE kind = ? GROUP BY run",
            (kind.__name__,),
        ).fetchall()
        return [(cast(E, self.find(kind, run, last)), count) for run, last, count in rows]

    def recall(self, run: str, name: str) -> bytes | None:
        query = "SELECT value FROM state WHERE run = ? AND name = ?"
        row = self._database.execute(query, (run, name)).fetchone()
        return row[0] if row else None

    def remember(self, run: str, name: str, value: bytes | memoryview) -> None:
        """Keep working state, which is never exported. Call inside `transaction`."""
        self._database.execute("REPLACE INTO state VALUES (?, ?, ?)", (run, name, value))

    def forget(self, run: str, pattern: str) -> None:
        self._database.execute("DELETE FROM state WHERE run = ? AND name GLOB ?", (run, pattern))

    def lines(self) -> Iterator[bytes]:
        """The export: signed, hash-chained JSON Lines."""
        for (line,) in self._database.execute("SELECT line FROM entries ORDER BY position"):
            yield line + b"\n"

    def export(self, path: Path) -> None:
        with path.open("xb") as file:
            file.writelines(self.lines())

    def close(self) -> None:
        self._database.close()


class MemoryLedger(Ledger):
    """For simulation, where no party outlives its process. Working state is not copied."""

    def __init__(self, name: str) -> None:
        database = _connect(":memory:")
        _empty_tables().backup(database)
        super().__init__(database, Signer(name, Ed25519PrivateKey.generate()))
        self._state: dict[tuple[str, str], bytes] = {}
        self._begin()

    def recall(self, run: str, name: str) -> bytes | None:
        return self._state.get((run, name))

    def remember(self, run: str, name: str, value: bytes | memoryview) -> None:
        self._state[run, name] = bytes(value)

    def forget(self, run: str, pattern: str) -> None:
        self._state = {
            key: value
            for key, value in self._state.items()
            if not (key[0] == run and fnmatchcase(key[1], pattern))
        }


@cache
def _empty_tables() -> sqlite3.Connection:
    """Copying these is quicker than making them for each of many simulated parties."""
    database = _connect(":memory:")
    database.executescript(_SCHEMA)
    return database


def _connect(address: str) -> sqlite3.Connection:
    # A party is set up in one thread and may be served by another, but never by two at once.
    return sqlite3.connect(
        address, uri=True, isolation_level=None, timeout=60, check_same_thread=False
    )


def _connect_file(path: Path) -> sqlite3.Connection:
    database = _connect(f"{path.resolve().as_uri()}?mode=rw")
    # EXTRA also syncs the folder after a commit; fullfsync is what macOS needs to reach the disk.
    # secure_delete overwrites a holder's key when it is forgotten.
    database.executescript(
        "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON;"
    )
    return database
