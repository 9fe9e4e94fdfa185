"""A consumer group's tallies inside the caller's own database, in the SQL sinks' tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ._checkpoint import _KEYS, Checkpoints
from ._errors import Error
from ._flow import Flow

_TABLES = (
    f"CREATE TABLE IF NOT EXISTS {_KEYS}",
    "CREATE TABLE IF NOT EXISTS verdis_tallies (name TEXT PRIMARY KEY, tally TEXT NOT NULL)",
    (
        "CREATE TABLE IF NOT EXISTS verdis_tally_keys"
        " (job TEXT NOT NULL, key TEXT NOT NULL, millis BIGINT NOT NULL, PRIMARY KEY (job, key))"
    ),
    "CREATE INDEX IF NOT EXISTS verdis_tally_keys_by_age ON verdis_tally_keys (job, millis)",
)
_OLD_KEYS = "verdis_tally_keys WHERE job = ? AND millis < CAST(? AS BIGINT)"


class Tallies(Checkpoints):
    """The tally stands where a job's checkpoint would. It is locked only just before the commit."""

    def __init__(self, db: Any) -> None:
        super().__init__(db, "")

    def is_closed(self) -> bool:
        return bool(getattr(self._db, "closed", False))

    def end_entry(self, keeps: bool) -> Flow[None]:
        # Trying again after a handler's commit would repeat its writes, so this is never an outage.
        try:
            yield from super().end_entry(keeps)
        except Exception as error:
            message = "the transaction ended inside the handler; leave committing to the consumer"
            raise Error(message, "sink") from error

    def _text(self, query: str, *values: str) -> Flow[str | None]:
        cursor = yield from self._execute(query, *values)
        row = yield cursor.fetchone()
        text = row and (row["text"] if isinstance(row, Mapping) else row[0])
        return text.decode() if isinstance(text, bytes) else text

    def open(self, job: str) -> Flow[None]:
        self._job = job
        # Looking first spares the lock, and serves a user who may not create tables.
        exists = (
            "SELECT name AS text FROM sqlite_master WHERE name = 'verdis_tally_keys'"
            if self._is_sqlite
            else "SELECT CAST(to_regclass('verdis_tally_keys') AS TEXT) AS text"
        )
        if not (yield from self._text(exists)):
            yield from self.begin()
            if not self._is_sqlite:
                yield from self._execute(
                    "SELECT pg_advisory_xact_lock(hashtext('verdis_replay_jobs'))"
                )
            for statement in _TABLES:
                yield from self._execute(statement)
        yield from self.end("commit")

    def _tally(self, name: str) -> Flow[str | None]:
        return self._text("SELECT tally AS text FROM verdis_tallies WHERE name = ?", name)

    def read(self, name: str) -> Flow[str | None]:
        text = yield from self._tally(name)
        yield from self.end("commit")
        return text

    def lock(self, name: str) -> Flow[str | None]:
        yield from self.begin()
        yield from self._execute(
            "INSERT INTO verdis_tallies (name, tally) VALUES (?, '')"
            " ON CONFLICT (name) DO UPDATE SET tally = verdis_tallies.tally",
            name,
        )
        return (yield from self._tally(name))

    def store(self, name: str, text: str, events: tuple[list[str], int, int] | None) -> Flow[None]:
        yield from self._execute("UPDATE verdis_tallies SET tally = ? WHERE name = ?", text, name)
        if events is not None:
            job, (keys, now, oldest) = self._job, events
            for key in keys:
                yield from self._execute(
                    "INSERT INTO verdis_tally_keys VALUES (?, ?, CAST(? AS BIGINT))"
                    " ON CONFLICT DO NOTHING",
                    job,
                    key,
                    str(now),
                )
            yield from self._execute(
                f"DELETE FROM verdis_replay_keys WHERE job = ? AND key IN (SELECT key FROM {_OLD_KEYS})",
                job,
                job,
                str(oldest),
            )
            yield from self._execute(f"DELETE FROM {_OLD_KEYS}", job, str(oldest))
        yield from self.end("commit")
