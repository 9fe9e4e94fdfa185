"""A time window of streams, for a loop or a handler. Rust reads it and keeps the checkpoint."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Self

from . import _flow
from ._core import Entry
from ._database import Checkpoints
from ._delivery import (
    PAGE_SECONDS,
    AsyncReader,
    BlockingReader,
    Failures,
    Figures,
    Handler,
    Mark,
    Names,
    Reader,
    SharedOptions,
    fault_of,
    log,
    outcome_of,
)
from ._engine import Source
from ._errors import Incomplete
from ._flow import Flow, Task

Time = str | datetime | timedelta | None
File = str | os.PathLike[str] | None


@dataclass(frozen=True)
class ReplaySummary(Figures):
    """What one run of a replay has done."""

    last_id: str | None
    applied_ahead: int
    """At least so many later entries have applied too, in other slots of a Cluster."""
    partly_failed: list[str]
    """The job's first 100 entries of which only some commands applied. They never run again."""
    is_resumed: bool
    is_finished: bool


class Options(SharedOptions, total=False):
    """The keyword arguments of `replay`. The manual's Python page explains them."""

    match: str | bytes | None
    file: File
    follow: bool
    since: Time
    until: Time
    tz: str | None
    event_time: str | None
    lateness: float | timedelta
    job: str | None
    state: File
    catch_up: bool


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
        self.failures = Failures()
        self._left_out = 0

    def next_page(self) -> Flow[list[Entry]]:
        """Serves Rust until it has entries, and returns none at the end."""
        while True:
            event, data = yield self.task
            if event == "end":
                self._end(*data)
                return []
            if event == "progress":
                self._take_in(data)
                continue
            if event == "page" and data:
                entries: list[Entry] = data
                return entries
            try:
                self.task.answer("ok", text=(yield from self._serve(event, data)))
            except Exception as error:
                self.failures.last = error
                self.task.answer("error", text=type(error).__name__)

    def _serve(self, event: str, data: Any) -> Flow[str | None]:
        keep = self.replay._options["dead_letter"]
        if event == "dead_letter" and keep is not None:
            yield keep(data[0], self.failures.take(*data))
        elif self.db is None:
            pass
        elif event == "page":
            yield from self.db.begin()
        elif event == "commit":
            yield from self.db.commit(data)
        else:
            return (yield from self.db.load(data))
        return None

    def _take_in(self, data: Any) -> None:
        """Keeps the summary current. A follower may never end, so it logs what is new there."""
        replay, old = self.replay, self.replay.summary
        left_out = data.pop("left_out")
        for key in left_out[self._left_out :]:
            log.warning("left out the dead letters in %r; to replay them, give that key", key)
        self._left_out = len(left_out)
        new = replay.summary = ReplaySummary(**replay._with_gaps(data))
        if not replay._options["follow"]:
            return
        if new.outage and not (old and old.outage):
            log.warning("%s; waiting to try again", new.outage)
        for gap in set(new.gaps).difference(old.gaps if old else ()):
            log.warning("entries may be missing between %s and %s", gap.after, gap.before)
        for name in () if old and old.absent_fields else new.absent_fields:
            log.warning("no entry had a field %r so far; is it misspelt?", name)

    def _end(self, summary: Any, error: Any) -> None:
        if summary is not None:
            self._take_in(summary)
            for name in summary["absent_fields"]:
                log.warning("no entry had a field %r", name)
            if ids := ", ".join(summary["partly_failed"]):
                log.warning("applied only in part, so the rest must be done by hand: %s", ids)
        self.replay._forget_stop()
        if error is not None:
            incomplete = Incomplete(error["message"], error["cause"])
            incomplete.summary = self.replay.summary
            raise incomplete from self.failures.last

    def stop(self, marks: bytes) -> Flow[None]:
        """Ends the run after the entries of this page that are marked as finished."""
        self.task.answer("stop", marks)
        try:
            while (yield from self.next_page()):
                self.task.answer("stop")
        except Incomplete as incomplete:
            if incomplete.cause != "cancelled":
                raise

    def handle(self, entries: list[Entry], handler: Handler) -> Flow[None]:
        db, marks, due = self.db, bytearray(), time.monotonic() + PAGE_SECONDS
        # A dead-letter stream can hold an entry twice, under one key.
        has_keys, why = (
            bool(self.replay._options["key_fields"]) or b"verdis:key" in entries[0],
            None,
        )
        if db is not None:
            yield from db.begin()
        for entry in entries:
            is_new = db is None or (
                yield from db.start_entry(entry.idempotency_key if has_keys else None)
            )
            mark = Mark.DELIVERED if is_new else Mark.DUPLICATE
            try:
                if is_new and (result := outcome_of(handler, entry)) is not None:
                    yield result
            except Exception as error:
                why, mark = self.failures.note(entry, error), fault_of(error)
            except BaseException:
                if db is None:
                    yield from self.stop(bytes(marks))
                raise
            if db is not None:
                yield from db.end_entry(keeps=why is None)
            marks.append(mark)
            if why is not None or self.replay._is_stopping or time.monotonic() > due:
                break
        self.task.answer("ok", bytes(marks), why)


class _Replay(Reader[ReplaySummary]):
    def __init__(self, source: Source, streams: Names, options: Options) -> None:
        super().__init__(source)
        choices = self._choices(streams, options, Options)
        choices |= {"since": _point(options.get("since")), "until": _point(options.get("until"))}
        if choices.get("match") is not None:
            if choices["streams"]:
                raise ValueError("give streams or match=PATTERN, and not both")
            choices["match"] = self._encode(choices["match"])
        self._options = choices

    def _start(self, **sink: Any) -> Flow[Task]:
        """`sink` has the settings of one that keeps the checkpoint itself."""
        plan, self.summary = self._plan(**sink), None
        if plan.job is not None and plan.state is None and not sink:
            raise ValueError("a job needs state=PATH, or a db, for its checkpoint")
        plan.needs_temporary_store = bool(plan.key_fields) and not sink
        engine = yield from self._source.engine()
        return Task(engine.replay(plan, self._source.codec, self._stop))

    def _run(self, handler: Handler | None, db: Any = None, **sink: Any) -> Flow[ReplaySummary]:
        self._check(handler)
        checkpoints = None
        if db is not None:
            if self._options["job"] is None:
                raise ValueError("a checkpoint in a database needs job=NAME")
            checkpoints = Checkpoints(db, self._options["job"])
            sink = {"database": checkpoints.kind}
        with (yield from self._start(**sink)) as task:
            run = _Run(self, task, checkpoints)
            try:
                while entries := (yield from run.next_page()):
                    assert handler is not None
                    yield from run.handle(entries, handler)
            except BaseException:
                if checkpoints is not None:
                    yield from checkpoints.end("rollback")
                raise
        assert self.summary is not None
        return self.summary


class Replay(_Replay, BlockingReader[ReplaySummary]):
    """A window of one or several streams. Loop over it, or `run` it with a handler.

    In a loop, an entry counts as done when the next one is asked for.
    """

    def __iter__(self) -> Generator[Entry, None, None]:
        is_job, process = self._options["job"] is not None, os.getpid()
        with _flow.run(self._start()) as task:
            run = _Run(self, task, None)
            while entries := _flow.run(run.next_page()):
                done, due = 0, time.monotonic() + PAGE_SECONDS
                try:
                    for entry in entries:
                        yield entry
                        done += 1
                        if self._is_stopping or (is_job and time.monotonic() > due):
                            break
                except GeneratorExit:
                    if process == os.getpid() and not sys.is_finalizing():
                        _flow.run(run.stop(bytes(done)))
                    raise
                task.answer("ok", bytes(done))


class AsyncReplay(_Replay, AsyncReader[ReplaySummary]):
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
        is_job = self._options["job"] is not None
        with await _flow.run_async(self._start()) as task:
            run = _Run(self, task, None)
            while entries := await _flow.run_async(run.next_page()):
                done, due = 0, time.monotonic() + PAGE_SECONDS
                try:
                    for entry in entries:
                        yield entry
                        done += 1
                        if self._is_stopping or (is_job and time.monotonic() > due):
                            break
                except GeneratorExit:
                    await _flow.run_async(run.stop(bytes(done)))
                    raise
                task.answer("ok", bytes(done))
