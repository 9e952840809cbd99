"""A project's directory and its database. It imports no torch, so that a lookup starts quickly."""

import json
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from coevoad.errors import CoevoadError
from coevoad.station.locks import WATCH_LOCK, is_locked

FORMAT_VERSION = 2
DATABASE_FILE_NAME = "project.sqlite"
_SCHEMA_DIRECTORY = Path(__file__).parent / "schema"
_BUSY_TIMEOUT_SECONDS = 30


class ProjectError(CoevoadError):
    """The project can't be read or written, as when its disk is full."""


class ConflictError(CoevoadError):
    """The state that a request expects has changed, so nothing was written."""


def format_timestamp(moment: datetime | None = None) -> str:
    """Return `moment`, or now, in UTC and at a fixed length, so that text order is time order."""
    return (moment or datetime.now(UTC)).astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Project:
    """Threads and processes may share a project. Opening one migrates it, unless it is opened `read_only`."""

    def __init__(self, directory: str | os.PathLike[str], create: bool = False, read_only: bool = False) -> None:
        self.directory, self._read_only, self._local = Path(directory).absolute(), read_only, threading.local()
        if not (self.directory / DATABASE_FILE_NAME).exists():
            if not create:
                raise CoevoadError(f"{directory} is not a project: `coevoad watch` and `serve` create one")
            if self.directory.exists() and (not self.directory.is_dir() or _contains_files(self.directory)):
                raise CoevoadError(f"{directory} exists and is not a project: choose a new or empty folder")
            self.directory.mkdir(parents=True, exist_ok=True)
        if (version := self._get_format_version()) > FORMAT_VERSION:
            raise CoevoadError(
                f"{directory} is of format {version}, and this coevoad reads up to {FORMAT_VERSION}: upgrade coevoad"
            )
        if version < FORMAT_VERSION and not read_only:
            self._migrate()

    def query(self, statement: str, *values: object) -> list[sqlite3.Row]:
        with self.translate_errors():
            if not self._read_only:
                return self._connection.execute(statement, values).fetchall()
            return self._query_read_only(statement, values)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit all writes of the block to the disk, or none of them. Blocks may nest."""
        if self._connection.in_transaction:
            yield
            return
        callbacks: list[Callable[[], object]] = []
        self._local.callbacks = callbacks
        with self.translate_errors():
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE")
                yield
            for callback in callbacks:
                callback()

    def call_after_commit(self, callback: Callable[[], object]) -> None:
        """Inside a transaction, schedule what a rollback could not undo, such as deleting a file."""
        self._local.callbacks.append(callback)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise `ProjectError` for a database or file error in the block."""
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            raise ProjectError(f"the project {self.directory} can't be read or written: {error}") from error

    def get_setting(self, key: str, default: Any = None) -> Any:
        rows = self.query("SELECT value FROM settings WHERE key = ?", key)
        return json.loads(rows[0]["value"]) if rows else default

    def set_setting(self, key: str, value: object) -> None:
        self.query("REPLACE INTO settings VALUES (?, ?)", key, json.dumps(value))

    def append_log(self, action: str, detail: str) -> None:
        self.query("INSERT INTO log (time, action, detail) VALUES (?, ?, ?)", format_timestamp(), action, detail)

    def read_log(self, limit: int) -> list[dict[str, Any]]:
        """Return the latest `limit` entries, newest first."""
        return [dict(row) for row in self.query("SELECT * FROM log ORDER BY number DESC LIMIT ?", limit)]

    def _get_format_version(self) -> int:
        return self.query("PRAGMA user_version")[0][0]

    def _migrate(self) -> None:
        if self._get_format_version() and is_locked(self.directory / WATCH_LOCK):
            raise CoevoadError(f"an earlier release is watching with {self.directory}: stop it before the upgrade")
        self.query("PRAGMA journal_mode = WAL")
        with self.transaction():
            # The version is read again under the write lock, because another process may have migrated meanwhile.
            for version in range(self._get_format_version() + 1, FORMAT_VERSION + 1):
                for statement in _split_statements((_SCHEMA_DIRECTORY / f"{version}.sql").read_text("utf-8")):
                    self.query(statement)
                self.query(f"PRAGMA user_version = {version}")

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            connection = self._connect("rwc")
            connection.executescript("PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
            self._local.connection = connection
        return self._local.connection

    def _query_read_only(self, statement: str, values: tuple[object, ...]) -> list[sqlite3.Row]:
        """Use a connection for each query, so that a paused reader never blocks a checkpoint."""
        database = self.directory / DATABASE_FILE_NAME
        if os.access(database, os.W_OK, effective_ids=os.access in os.supports_effective_ids):
            mode = "rw"  # A read-only connection would leave the write-ahead log's files behind.
        elif database.with_name(f"{DATABASE_FILE_NAME}-wal").exists():
            mode = "ro"
        else:
            mode = "ro&immutable=1"  # No writer is connected, and this user must not create the log's files.
        with closing(self._connect(mode)) as connection:
            return connection.execute(statement, values).fetchall()

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"file:{quote(os.fsencode(self.directory / DATABASE_FILE_NAME))}?mode={mode}"
        connection = sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, uri=True)
        connection.row_factory = sqlite3.Row
        return connection


def _split_statements(script: str) -> Iterator[str]:
    """Yield each SQL statement. `executescript` would commit the transaction that makes a migration atomic."""
    statement = ""
    for line in script.splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            yield statement
            statement = ""


def _contains_files(directory: Path) -> bool:
    return any(not path.name.startswith(".") for path in directory.iterdir())
