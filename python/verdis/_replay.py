"""A stream's time window, for a loop or a handler. Rust reads it and keeps the checkpoint."""

from __future__ import annotations

import inspect
import os
import sys
import time
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Self, TypedDict

from . import _flow
from ._checkpoint import Checkpoints
from ._core import Entry
from ._engine import Source
from ._errors import Error, Incomplete
from ._flow import Flow, Task

Time = str | datetime | timedelta | None

# A page ends early after this many seconds, so that a slow caller's checkpoint keeps up.
_SAVE_EVERY = 0.2
_DELIVERED, _DUPLICATE = 0, 1


class Gap(NamedTuple):
    """Entries between these two ids are, or may be, missing from the stream."""

    after: str
    before: str
    is_certain: bool


@dataclass(frozen=True)
class Summary:
    """What one run of a replay did."""

    delivered: int
    duplicates: int
    filtered: int
    failed: int
    last_id: str | None
    gaps: list[Gap]
    is_resumed: bool
    is_finished: bool


class Options(TypedDict, total=False):
    """The keyword arguments of `replay`. The manual's Python page explains them."""

    since: Time
    until: Time
    tz: str | None
    job: str | None
    state: str | os.PathLike[str] | None
    key_fields: Sequence[str | bytes]
    where: Mapping[Any, Any]
    allow_gap: bool
    catch_up: bool
    limit: int | None
    rate: int | None
    dead_letter: Callable[[Entry, Exception], object] | None


@dataclass(kw_only=True)
class Plan:
    stream: bytes
    key_fields: list[bytes]
    where: list[tuple[bytes, bytes]]
    since: str | float | None = None
    until: str | float | None = None
    tz: str | None = None
    job: str | None = None
    state: str | os.PathLike[str] | None = None
    allow_gap: bool = False
    catch_up: bool = False
    limit: int | None = None
    rate: int | None = None
    dead_letter: Callable[[Entry, Exception], object] | None = None
    needs_temporary_store: bool = False


def _point(moment: Time) -> str | float | None:
    if isinstance(moment, datetime):
        return moment.isoformat()
    if isinstance(moment, timedelta):
        return moment.total_seconds()
    if moment is not None and not isinstance(moment, str):
        raise TypeError("a time must be a datetime, a timedelta before now, or text")
    return moment


class _Run:
    """One run's dialogue with Rust."""

    def __init__(self, replay: _Replay, task: Task, db: Checkpoints | None) -> None:
        self.replay, self.task, self.db = replay, task, db
        self.failure: BaseException | None = None

    def next_page(self) -> Flow[list[Entry]]:
        """Serves Rust until it has entries, and returns none at the end."""
        while True:
            event, data = yield self.task
            if event == "end":
                self._end(*data)
                return []
            if event == "page" and data:
                entries: list[Entry] = data
                return entries
            try:
                self.task.answer("ok", text=(yield from self._serve(event, data)))
            except Exception as error:
                self.failure = error
                self.task.answer("error", text=type(error).__name__)

    def _serve(self, event: str, data: Any) -> Flow[str | None]:
        keep = self.replay._plan.dead_letter
        if event == "dead_letter" and keep is not None:
            failure, self.failure = self.failure, None
            yield keep(
                data[0], failure if isinstance(failure, Exception) else Error(data[1], "sink")
            )
        elif self.db is None:
            pass
        elif event == "page":
            yield from self.db.begin()
        elif event == "commit":
            yield from self.db.commit(data)
        else:
            return (yield from self.db.load(takes_over=event == "open"))
        return None

    def _end(self, summary: Any, error: Any) -> None:
        if summary is not None:
            self.replay.summary = Summary(
                **{**summary, "gaps": [Gap(*gap) for gap in summary["gaps"]]}
            )
        if error is not None:
            incomplete = Incomplete(error["message"], error["cause"])
            incomplete.summary = self.replay.summary
            raise incomplete from self.failure

    def stop(self, marks: bytes) -> Flow[None]:
        """Ends the run after the entries of this page that are marked as finished."""
        self.task.answer("stop", marks)
        try:
            while (yield from self.next_page()):
                self.task.answer("stop")
        except Incomplete as incomplete:
            if incomplete.cause != "cancelled":
                raise

    def handle(self, entries: list[Entry], handler: Callable[[Entry], object]) -> Flow[None]:
        db, marks, due = self.db, bytearray(), time.monotonic() + _SAVE_EVERY
        has_keys, why = bool(self.replay._plan.key_fields), None
        if db is not None:
            yield from db.begin()
        for entry in entries:
            is_new = db is None or (
                yield from db.start_entry(entry.idempotency_key if has_keys else None)
            )
            try:
                if is_new and (result := handler(entry)) is not None:
                    yield result
            except Exception as error:
                # Its text may hold values, and Rust's messages must not.
                self.failure, why = error, f"the handler raised {type(error).__name__}"
            except BaseException:
                if db is None:
                    yield from self.stop(bytes(marks))
                raise
            if db is not None:
                yield from db.end_entry(keeps=why is None)
            if why is not None:
                break
            marks.append(_DELIVERED if is_new else _DUPLICATE)
            if time.monotonic() > due:
                break
        self.task.answer("ok", bytes(marks), why)


class _Replay:
    summary: Summary | None = None
    """What the last run did, once it has ended."""

    def __init__(self, source: Source, stream: str | bytes, options: Options) -> None:
        def encode(value: Any) -> bytes:
            return bytes(source.encoder.encode(value))

        choices: dict[str, Any] = {"key_fields": (), "where": {}, **options}
        if isinstance(choices["key_fields"], str | bytes):
            choices["key_fields"] = [choices["key_fields"]]
        choices["key_fields"] = [encode(name) for name in choices["key_fields"]]
        choices["where"] = [
            (encode(name), encode(value)) for name, value in choices["where"].items()
        ]
        choices |= {name: _point(choices.get(name)) for name in ("since", "until")}
        self._source, self._plan = source, Plan(stream=encode(stream), **choices)

    def _start(self, has_db: bool) -> Flow[Task]:
        plan, self.summary = self._plan, None
        if plan.job is not None and plan.state is None and not has_db:
            raise ValueError("a job needs state=PATH, or a db, for its checkpoint")
        plan.needs_temporary_store = bool(plan.key_fields) and not has_db
        engine = yield from self._source.engine()
        return Task(engine.replay(plan, self._source.codec, has_db))

    def _run(self, handler: Callable[[Entry], object], connection: Any) -> Flow[Summary]:
        if not self._source.is_async and inspect.iscoroutinefunction(handler):
            raise TypeError("an async handler needs a client from verdis.asyncio")
        db = None
        if connection is not None:
            if self._plan.job is None:
                raise ValueError("a checkpoint in a database needs job=NAME")
            db = Checkpoints(connection, self._plan.job)
        with (yield from self._start(db is not None)) as task:
            run = _Run(self, task, db)
            try:
                while entries := (yield from run.next_page()):
                    yield from run.handle(entries, handler)
            except BaseException:
                if db is not None:
                    yield from db.end("rollback")
                raise
        assert self.summary is not None
        return self.summary


class Replay(_Replay):
    """A window of a stream. Loop over it, or `run` it with a handler.

    In a loop, an entry counts as done when the next one is asked for.
    """

    def __iter__(self) -> Generator[Entry, None, None]:
        is_job, process = self._plan.job is not None, os.getpid()
        with _flow.run(self._start(False)) as task:
            run = _Run(self, task, None)
            while entries := _flow.run(run.next_page()):
                done, due = 0, time.monotonic() + _SAVE_EVERY
                try:
                    for entry in entries:
                        yield entry
                        done += 1
                        if is_job and time.monotonic() > due:
                            break
                except GeneratorExit:
                    if process == os.getpid() and not sys.is_finalizing():
                        _flow.run(run.stop(bytes(done)))
                    raise
                task.answer("ok", bytes(done))

    def run(self, handler: Callable[[Entry], object], *, db: Any = None) -> Summary:
        """Calls `handler` for each entry, at least once. An exception means that the entry failed.

        With `db`, a sqlite3 or psycopg connection, the checkpoint commits together with what the
        handler writes there, so those writes happen exactly once. The handler must not commit.
        """
        return _flow.run(self._run(handler, db))


class AsyncReplay(_Replay):
    """`Replay` for asyncio. To leave a job's loop early, put it inside `async with`."""

    _entries: AsyncGenerator[Entry, None] | None = None
    _is_entered = False

    def __aiter__(self) -> AsyncGenerator[Entry, None]:
        entries = self._read()
        if self._is_entered:
            self._entries = entries
        return entries

    async def __aenter__(self) -> Self:
        self._is_entered = True
        return self

    async def __aexit__(self, *_: object) -> None:
        entries, self._entries, self._is_entered = self._entries, None, False
        if entries is not None:
            await entries.aclose()

    async def _read(self) -> AsyncGenerator[Entry, None]:
        is_job = self._plan.job is not None
        with await _flow.run_async(self._start(False)) as task:
            run = _Run(self, task, None)
            while entries := await _flow.run_async(run.next_page()):
                done, due = 0, time.monotonic() + _SAVE_EVERY
                try:
                    for entry in entries:
                        yield entry
                        done += 1
                        if is_job and time.monotonic() > due:
                            break
                except GeneratorExit:
                    await _flow.run_async(run.stop(bytes(done)))
                    raise
                task.answer("ok", bytes(done))

    async def run(self, handler: Callable[[Entry], object], *, db: Any = None) -> Summary:
        """As `Replay.run`. The handler, the dead letter and a psycopg connection can be async."""
        return await _flow.run_async(self._run(handler, db))
