"""A member of a consumer group, for a handler. Rust reads, claims and acknowledges."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from . import _flow
from ._core import Entry
from ._database import Tallies
from ._delivery import (
    PAGE_SECONDS,
    Failures,
    Gap,
    Handler,
    Mark,
    Names,
    Plan,
    Reader,
    SharedOptions,
    fault_of,
    log,
    outcome_of,
)
from ._engine import Source
from ._errors import Incomplete
from ._flow import Flow, Task


@dataclass(frozen=True)
class ConsumerSummary:
    """What one run of a consumer has done."""

    consumer: str
    delivered: int
    duplicates: int
    filtered: int
    failed: int
    left_pending: int
    claimed: int
    outages: int
    outage: str | None
    """What it is waiting out."""
    gaps: list[Gap]
    gap_count: int
    is_drained: bool
    absent_fields: list[str]
    """The fields and paths that an option names, and that no entry had."""
    waiting: int | None
    """How many entries the group has not delivered yet, if the server can tell."""
    lag: float
    """The age in seconds of the oldest entry that it holds, or that waits."""


class ConsumeOptions(SharedOptions, total=False):
    """The keyword arguments of `consume`. The manual's page on consumer groups explains them."""

    consumer: str | None
    claim_after: float | timedelta | None
    max_deliveries: int | None
    drain: bool
    change_filter: bool
    order_by: str | bytes | None
    change_order: bool
    dead_letter_stream: str | bytes | None
    give_up_after: float | timedelta | None
    remember_keys: float | timedelta | None


@dataclass(kw_only=True)
class ConsumePlan(Plan):
    group: str
    consumer: str | None = None
    claim_after: float | None = None
    max_deliveries: int | None = None
    drain: bool = False
    change_filter: bool = False
    order_by: bytes | None = None
    change_order: bool = False
    dead_letter_stream: bytes | None = None
    give_up_after: float | None = None
    remember_keys: float | None = None


class _Run:
    """One run's dialogue with Rust."""

    def __init__(
        self, owner: _Consumer, task: Task, handler: Handler | None, db: Tallies | None
    ) -> None:
        self.owner, self.task, self.handler, self.db = owner, task, handler, db
        self.failures = Failures()
        # What ends the run, such as KeyboardInterrupt. It is raised once Rust has freed the entries.
        self.ending: BaseException | None = None

    def until_its_end(self) -> Flow[ConsumerSummary]:
        while True:
            try:
                event, data = yield self.task
            except GeneratorExit:
                raise
            except BaseException:
                yield from self._roll_back()
                raise
            if event == "end":
                return self._end(*data)
            if event == "progress":
                self.owner.summary = ConsumerSummary(**self.owner._with_gaps(data))
                continue
            if event == "notice":
                log.warning("%s", data)
                continue
            try:
                marks, text = yield from self._serve(event, data)
            except GeneratorExit:
                raise
            except BaseException as error:
                yield from self._roll_back()
                self._give_up(event, error)
            else:
                self.task.answer("ok", marks, text)

    def _roll_back(self) -> Flow[None]:
        if self.db is not None:
            # A connection that cannot roll back is lost, and its transaction with it.
            with contextlib.suppress(Exception):
                yield from self.db.end("rollback")

    def _give_up(self, event: str, error: BaseException) -> None:
        can_go_on = self.db is not None and not self.db.is_closed() and event != "dead_letter"
        if can_go_on and isinstance(error, Exception) and fault_of(error) is Mark.OUTAGE:
            self.failures.last = error
            self.task.answer("outage", text=f"the database raised {type(error).__name__}")
        else:
            self.ending = error
            self.task.answer("error", text=type(error).__name__)

    def _serve(self, event: str, data: Any) -> Flow[tuple[bytes, str | None]]:
        db, keep, text = self.db, self.owner._plan.dead_letter, None
        if event == "page":
            return (yield from self._handle(data))
        if event == "dead_letter" and keep is not None:
            yield keep(data[0], self.failures.take(*data))
            if db is not None:
                yield from db.end("commit")
        elif db is None:
            pass
        elif event == "open":
            yield from db.open(data)
        elif event == "commit":
            yield from db.commit(data)
        elif event == "rollback":
            yield from db.end("rollback")
        else:
            text = yield from (db.lock(data) if event == "lock" else db.read(data))
        return b"", text

    def _handle(self, entries: list[Entry]) -> Flow[tuple[bytes, str | None]]:
        db, handler, marks = self.db, self.handler, bytearray()
        has_keys, due = bool(self.owner._plan.key_fields), time.monotonic() + PAGE_SECONDS
        assert handler is not None
        if db is not None:
            yield from db.begin()
        for entry in entries:
            if self.owner._is_stopping or (marks and time.monotonic() > due):
                break
            is_new = db is None or (
                yield from db.start_entry(entry.idempotency_key if has_keys else None)
            )
            try:
                if is_new and (result := outcome_of(handler, entry)) is not None:
                    yield result
            except Exception as error:
                if db is not None:
                    if db.is_closed():
                        raise
                    yield from db.end_entry(keeps=False)
                return bytes([*marks, fault_of(error)]), self.failures.note(entry, error)
            except BaseException as error:
                if db is not None or isinstance(error, GeneratorExit):
                    raise
                self.ending = error
                self.owner.stop()
                break
            if db is not None:
                yield from db.end_entry(keeps=True)
            marks.append(Mark.DELIVERED if is_new else Mark.DUPLICATE)
        return bytes(marks), None

    def _end(self, data: Any, error: Any) -> ConsumerSummary:
        summary = self.owner.summary = data and ConsumerSummary(**self.owner._with_gaps(data))
        if self.ending is not None:
            raise self.ending
        if error is not None:
            incomplete = Incomplete(error["message"], error["cause"])
            incomplete.summary = summary
            raise incomplete from self.failures.last
        assert isinstance(summary, ConsumerSummary)
        return summary


class _Consumer(Reader):
    summary: ConsumerSummary | None = None
    """What the run has done so far."""

    def __init__(self, source: Source, streams: Names, group: str, options: ConsumeOptions) -> None:
        super().__init__(source)
        choices = self._choices(streams, options, ConsumeOptions)
        if "dead_letter_stream" in choices:
            if "dead_letter" in choices:
                raise ValueError("give dead_letter or dead_letter_stream, and not both")
            choices["dead_letter_stream"] = self._encode(choices["dead_letter_stream"])
        if "order_by" in choices:
            if not isinstance(choices["order_by"], str | bytes):
                raise TypeError("order_by must be the name or path of one field")
            choices["order_by"] = self._encode(choices["order_by"])
        self._plan = ConsumePlan(group=group, **choices)

    def _run(
        self, handler: Handler | None, connection: Any = None, **sink: Any
    ) -> Flow[ConsumerSummary]:
        self._check(handler)
        db, self.summary = None if connection is None else Tallies(connection), None
        engine = yield from self._source.engine()
        plan = replace(self._plan, database=None if db is None else db.kind, **sink)
        try:
            with Task(engine.consume(plan, self._source.codec, self._stop)) as task:
                return (yield from _Run(self, task, handler, db).until_its_end())
        finally:
            self._forget_stop()


class Consumer(_Consumer):
    """A member of a consumer group. It runs until `stop`, or with `drain=True` until all is done."""

    def run(self, handler: Handler, *, db: Any = None) -> ConsumerSummary:
        """Calls `handler` for each entry, at least once. An exception means that the entry failed.

        With `db`, a sqlite3 or psycopg connection, what the handler writes there happens exactly
        once, however many consumers share the group. The handler must not commit.
        """
        return _flow.run(self._run(handler, db))

    def apply(self, *templates: str) -> ConsumerSummary:
        """Fills these commands from each entry, and runs them as a group, exactly once."""
        return _flow.run(self._run(None, templates=list(templates)))

    def copy_to(self, stream: str | bytes, *, keep_ids: bool = False) -> ConsumerSummary:
        """Appends each entry to another stream, exactly once."""
        return _flow.run(self._run(None, copy=(self._encode(stream), keep_ids)))


class AsyncConsumer(_Consumer):
    """`Consumer` for asyncio. The handler, the dead letter and a psycopg connection can be async."""

    async def run(self, handler: Handler, *, db: Any = None) -> ConsumerSummary:
        """As `Consumer.run`."""
        return await _flow.run_async(self._run(handler, db))

    async def apply(self, *templates: str) -> ConsumerSummary:
        """As `Consumer.apply`."""
        return await _flow.run_async(self._run(None, templates=list(templates)))

    async def copy_to(self, stream: str | bytes, *, keep_ids: bool = False) -> ConsumerSummary:
        """As `Consumer.copy_to`."""
        return await _flow.run_async(self._run(None, copy=(self._encode(stream), keep_ids)))
