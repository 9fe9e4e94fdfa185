"""A member of a consumer group, for a handler. Rust reads, claims and acknowledges."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ._core import Entry
from ._database import Tallies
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


@dataclass(frozen=True)
class ConsumerSummary(Figures):
    """What one run of a consumer has done."""

    consumer: str
    left_pending: int
    claimed: int
    is_drained: bool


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
        db, keep, text = self.db, self.owner._options["dead_letter"], None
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
        has_keys, due = bool(self.owner._options["key_fields"]), time.monotonic() + PAGE_SECONDS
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


class _Consumer(Reader[ConsumerSummary]):
    def __init__(self, source: Source, streams: Names, group: str, options: ConsumeOptions) -> None:
        super().__init__(source)
        choices = self._choices(streams, options, ConsumeOptions)
        if choices["dead_letter_stream"] is not None:
            if choices["dead_letter"] is not None:
                raise ValueError("give dead_letter or dead_letter_stream, and not both")
            choices["dead_letter_stream"] = self._encode(choices["dead_letter_stream"])
        if choices["order_by"] is not None:
            if not isinstance(choices["order_by"], str | bytes):
                raise TypeError("order_by must be the name or path of one field")
            choices["order_by"] = self._encode(choices["order_by"])
        self._options = choices | {"group": group}

    def _run(self, handler: Handler | None, db: Any = None, **sink: Any) -> Flow[ConsumerSummary]:
        self._check(handler)
        tallies, self.summary = None if db is None else Tallies(db), None
        engine = yield from self._source.engine()
        plan = self._plan(database=None if tallies is None else tallies.kind, **sink)
        try:
            with Task(engine.consume(plan, self._source.codec, self._stop)) as task:
                return (yield from _Run(self, task, handler, tallies).until_its_end())
        finally:
            self._forget_stop()


class Consumer(_Consumer, BlockingReader[ConsumerSummary]):
    """A member of a consumer group. It runs until `stop`, or with `drain=True` until all is done."""


class AsyncConsumer(_Consumer, AsyncReader[ConsumerSummary]):
    """`Consumer` for asyncio."""
