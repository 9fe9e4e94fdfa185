"""Checkpoints and tallies inside the caller's own database. The SQL comes from the Rust sinks."""

from __future__ import annotations

import functools
import re
import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any

from . import _core
from ._errors import Error
from ._flow import Flow

_PARAMETER = re.compile(r"\$(\d)")


@functools.cache
def _with_placeholders(statement: str, placeholder: str) -> tuple[str, list[int]]:
    """The statement without `$1` and the like, and which value each placeholder stands for."""
    places = [int(number) - 1 for number in _PARAMETER.findall(statement)]
    return _PARAMETER.sub(placeholder, statement), places


class _Database:
    """Works with `sqlite3`, and with psycopg's `Connection` and `AsyncConnection`."""

    def __init__(self, db: Any, job: str = "") -> None:
        self._is_sqlite = isinstance(db, sqlite3.Connection)
        if not self._is_sqlite and not hasattr(db, "pgconn"):
            raise TypeError("db must be a connection of sqlite3 or psycopg 3")
        self._db, self._job = db, job
        self.kind = "sqlite" if self._is_sqlite else "postgres"
        # With `autocommit=False`, sqlite3 is in a transaction at all times.
        self._is_always_open = self._is_sqlite and getattr(db, "autocommit", None) is False
        if self._is_open() and not self._is_always_open:
            raise ValueError("commit or roll back first: a replay commits the connection itself")

    def _is_open(self) -> bool:
        return bool(
            self._db.in_transaction if self._is_sqlite else self._db.pgconn.transaction_status
        )

    def _execute(self, statement: str, *values: object) -> Flow[Any]:
        text, places = _with_placeholders(statement, "?" if self._is_sqlite else "%s")
        return (yield self._db.execute(text, [values[place] for place in places] if places else ()))

    def _text(self, query: str, *values: str) -> Flow[str | None]:
        cursor = yield from self._execute(query, *values)
        row = yield cursor.fetchone()
        text = row and (next(iter(row.values())) if isinstance(row, Mapping) else row[0])
        return text.decode() if isinstance(text, bytes) else text

    def _create_tables(self, is_group: bool) -> Flow[None]:
        exist, create = _core.sql_tables(self._is_sqlite, is_group)
        if not (yield from self._text(exist)):
            yield from self.begin()
            for statement in create:
                yield from self._execute(statement)

    def begin(self) -> Flow[None]:
        if not self._is_open() and (self._is_sqlite or self._db.autocommit):
            yield from self._execute("BEGIN IMMEDIATE" if self._is_sqlite else "BEGIN")

    def end(self, how: str) -> Flow[None]:
        if not self._is_sqlite or self._is_always_open:
            yield getattr(self._db, how)()
        elif self._is_open():
            yield from self._execute(how)

    def start_entry(self, key: str | None) -> Flow[bool]:
        """Returns False for an event that has been delivered before."""
        yield from self._execute("SAVEPOINT verdis_entry")
        if key is None:
            return True
        cursor = yield from self._execute(_core.ADD_KEY, self._job, key)
        return bool(cursor.rowcount)

    def end_entry(self, keeps: bool) -> Flow[None]:
        if not self._is_open():
            raise Error("the handler ended the transaction; leave committing to the replay", "sink")
        if not keeps:
            yield from self._execute("ROLLBACK TO SAVEPOINT verdis_entry")
        yield from self._execute("RELEASE SAVEPOINT verdis_entry")

    def commit(self, writes: Sequence[tuple[str, Sequence[object], str | None]]) -> Flow[None]:
        """Each write is a statement, its values, and the error if it changes no row."""
        for statement, values, if_unchanged in writes:
            cursor = yield from self._execute(statement, *values)
            if if_unchanged is not None and cursor.rowcount != 1:
                raise Error(if_unchanged, "sink")
        yield from self.end("commit")


class Checkpoints(_Database):
    def load(self, owner: str | None) -> Flow[str | None]:
        """Reads the checkpoint. With an owner, it takes the job over first."""
        yield from self.begin()
        yield from self._create_tables(is_group=False)
        if owner is not None:
            yield from self._execute(_core.TAKE_OVER, self._job, owner)
        text = yield from self._text(_core.LOAD_CHECKPOINT, self._job)
        yield from self.end("commit")
        return text


class Tallies(_Database):
    """The tally is locked only just before the commit, so that handlers can run side by side."""

    def is_closed(self) -> bool:
        return bool(getattr(self._db, "closed", False))

    def end_entry(self, keeps: bool) -> Flow[None]:
        # Trying again after a handler's commit would repeat its writes, so this is never an outage.
        try:
            yield from super().end_entry(keeps)
        except Exception as error:
            message = "the transaction ended inside the handler; leave committing to the consumer"
            raise Error(message, "sink") from error

    def open(self, job: str) -> Flow[None]:
        self._job = job
        yield from self._create_tables(is_group=True)
        yield from self.end("commit")

    def read(self, name: str) -> Flow[str | None]:
        text = yield from self._text(_core.LOAD_TALLY, name)
        yield from self.end("commit")
        return text

    def lock(self, name: str) -> Flow[str | None]:
        yield from self.begin()
        yield from self._execute(_core.LOCK_TALLY, name)
        return (yield from self._text(_core.LOAD_TALLY, name))
