"""A replay's checkpoint inside the caller's own database, in the tables that the SQL sinks use."""

from __future__ import annotations

import secrets
import sqlite3
from collections.abc import Mapping
from typing import Any

from ._errors import Error
from ._flow import Flow

_JOBS = "verdis_replay_jobs (job TEXT PRIMARY KEY, owner TEXT NOT NULL, checkpoint TEXT)"
_KEYS = "verdis_replay_keys (job TEXT NOT NULL, key TEXT NOT NULL, PRIMARY KEY (job, key))"


class Checkpoints:
    """Works with `sqlite3`, and with psycopg's `Connection` and `AsyncConnection`."""

    def __init__(self, db: Any, job: str) -> None:
        self._is_sqlite = isinstance(db, sqlite3.Connection)
        if not self._is_sqlite and not hasattr(db, "pgconn"):
            raise TypeError("db must be a connection of sqlite3 or psycopg 3")
        self._db, self._job, self._owner = db, job, secrets.token_hex(8)
        # With `autocommit=False`, sqlite3 is in a transaction at all times.
        self._is_always_open = self._is_sqlite and getattr(db, "autocommit", None) is False
        if self._is_open() and not self._is_always_open:
            raise ValueError("commit or roll back first: a replay commits the connection itself")

    def _is_open(self) -> bool:
        return bool(
            self._db.in_transaction if self._is_sqlite else self._db.pgconn.transaction_status
        )

    def _execute(self, statement: str, *values: str) -> Flow[Any]:
        return (
            yield self._db.execute(
                statement if self._is_sqlite else statement.replace("?", "%s"), values
            )
        )

    def begin(self) -> Flow[None]:
        if not self._is_open() and (self._is_sqlite or self._db.autocommit):
            yield from self._execute("BEGIN IMMEDIATE" if self._is_sqlite else "BEGIN")

    def end(self, how: str) -> Flow[None]:
        if not self._is_sqlite or self._is_always_open:
            yield getattr(self._db, how)()
        elif self._is_open():
            yield from self._execute(how)

    def load(self, takes_over: bool) -> Flow[str | None]:
        yield from self.begin()
        for table in (_JOBS, _KEYS):
            yield from self._execute(f"CREATE TABLE IF NOT EXISTS {table}")
        if takes_over:
            yield from self._execute(
                "INSERT INTO verdis_replay_jobs (job, owner) VALUES (?, ?)"
                " ON CONFLICT (job) DO UPDATE SET owner = excluded.owner",
                self._job,
                self._owner,
            )
        cursor = yield from self._execute(
            "SELECT checkpoint FROM verdis_replay_jobs WHERE job = ?", self._job
        )
        row = yield cursor.fetchone()
        yield from self.end("commit")
        text = row and (row["checkpoint"] if isinstance(row, Mapping) else row[0])
        return text.decode() if isinstance(text, bytes) else text

    def start_entry(self, key: str | None) -> Flow[bool]:
        """Returns False for an event that has been delivered before."""
        yield from self._execute("SAVEPOINT verdis_entry")
        if key is None:
            return True
        insert = "INSERT INTO verdis_replay_keys (job, key) VALUES (?, ?) ON CONFLICT DO NOTHING"
        cursor = yield from self._execute(insert, self._job, key)
        return bool(cursor.rowcount)

    def end_entry(self, keeps: bool) -> Flow[None]:
        if not self._is_open():
            raise Error("the handler ended the transaction; leave committing to the replay", "sink")
        if not keeps:
            yield from self._execute("ROLLBACK TO SAVEPOINT verdis_entry")
        yield from self._execute("RELEASE SAVEPOINT verdis_entry")

    def commit(self, checkpoint: str) -> Flow[None]:
        update = "UPDATE verdis_replay_jobs SET checkpoint = ? WHERE job = ? AND owner = ?"
        cursor = yield from self._execute(update, checkpoint, self._job, self._owner)
        if cursor.rowcount != 1:
            raise Error(
                "another process has taken this job over, or its checkpoint was removed", "sink"
            )
        yield from self.end("commit")
