"""The WATCH loop. Rust runs it, and calls back for the body."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, Self, TypeVar

from redis import WatchError
from redis.commands.core import AsyncCoreCommands, CoreCommands

from . import _flow
from ._engine import Source
from ._errors import Error, plain_if_unsent
from ._flow import Flow, Task
from ._report import Command, Dialect, Report, Verdict, pack, to_error, to_report
from ._session import INTERRUPTED
from ._tracing import Tracer

log = logging.getLogger("verdis.transaction")

T = TypeVar("T")


@dataclass(frozen=True)
class AuditRecord:
    """One write to one key, as its writer recorded it."""

    key: bytes = field(repr=False)
    actor: str
    op_id: str | None
    command: str
    time: datetime


@dataclass(frozen=True)
class Attempt:
    """One round of watching, reading and committing. Its `repr` shows no keys."""

    result: str
    """committed, found_receipt, conflict, rejected, abandoned, unknown or not_run."""
    cause: str | None
    watched: list[bytes] = field(repr=False)
    touched: list[bytes] = field(repr=False)
    """The keys that interrupted it. Among several watched keys, only `explain` can tell."""
    writers: list[AuditRecord]
    """With `explain`, the audited writes that interrupted it."""
    read_digest: str
    elapsed: float


@dataclass(frozen=True)
class Receipt:
    """What the server has kept of another call's commit, with an item for each command."""

    verdicts: list[Verdict | None]
    """None where the reply alone does not show it."""
    replies: list[Any] = field(repr=False)


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """How a transaction ended, and the history of its attempts."""

    kind: Literal["committed", "already_committed", "conflict", "rejected", "unknown", "not_run"]
    attempts: list[Attempt]
    value: T | None = field(repr=False)
    """What the body returned in the attempt that committed."""
    report: Report | None
    """A verdict per queued command, if it is committed or unknown."""
    receipt: Receipt | None
    """Set if it was already committed."""
    error: Exception | None = field(repr=False)
    """None only if this call committed and every command is confirmed."""

    def __bool__(self) -> bool:
        return self.kind in ("committed", "already_committed")

    def result(self) -> T:
        """The body's value, or else `error` is raised."""
        if self.error is not None:
            raise self.error
        return self.value  # type: ignore[return-value]


@dataclass(frozen=True, kw_only=True)
class Plan:
    keys: list[bytes]
    attempts: int
    deadline: float
    is_deadline_given: bool
    explain: bool
    once: str | None
    fingerprint: bytes | None
    actor: str | None

    def __post_init__(self) -> None:
        if self.attempts < 1:
            raise ValueError("a transaction needs at least one attempt")
        if self.fingerprint is not None and self.once is None:
            raise ValueError("a fingerprint belongs to an id; use once(id).transact()")


class _NoWatch:
    def watch(self, *names: Any) -> Any:
        """Refuses. redis-py's own method would only warn, and the writes would go unwatched."""
        raise Error("nothing can be watched here; use transact()", "invalid")


class SyncCommands(_NoWatch, CoreCommands):
    """redis-py's commands, with what its type hints ask of a client."""

    _is_async_client: Literal[False] = False
    _event_dispatcher: Any = None


class AsyncCommands(_NoWatch, AsyncCoreCommands):  # type: ignore[misc]
    _is_async_client: Literal[True] = True
    _event_dispatcher: Any = None


class Queue(SyncCommands):
    """Collects commands for later. Each method returns the queue."""

    def __init__(self) -> None:
        self.command_stack: list[Command] = []

    def execute_command(self, *args: Any, **options: Any) -> Any:
        self.command_stack.append((args, options))
        return self


class AsyncQueue(Queue):
    """It can be awaited, as redis-py's pipelines can. Its scripts do that."""

    def __await__(self) -> Generator[None, None, Self]:
        yield from ()
        return self


class _Reader:
    attempt: int
    """Which attempt this is, from 1."""
    queue: Queue
    """Takes the writes, which go out together when the body returns."""

    _run: Callable[[Flow[Any]], Any]
    _new_queue = Queue

    def __init__(self, task: Task, dialect: Dialect, tracer: Tracer, attempt: int) -> None:
        self.attempt, self.queue = attempt, self._new_queue()
        self._task: Task | None = task
        self._dialect, self._tracer = dialect, tracer

    def execute_command(self, *args: Any, **options: Any) -> Any:
        return self._run(self._ask("read", (args, options)))

    def watch(self, *names: Any) -> Any:
        """Watches more keys."""
        return self._run(self._ask("watch", (("WATCH", *names), {})))

    def _ask(self, kind: str, command: Command) -> Flow[Any]:
        return self._tracer.command(command, self._exchange(kind, command))

    def _exchange(self, kind: str, command: Command) -> Flow[Any]:
        packed = pack(self._dialect.codec, [command])
        task, self._task = self._task, None
        if task is None:
            raise Error(
                "a transaction reads one command at a time, and only within its body", "invalid"
            )
        task.answer(kind, packed)
        event, data = yield task
        self._task = task
        if event == "over":
            raise Error(data, "aborted")
        reply = self._dialect.value(data, command)
        if isinstance(reply, Exception):
            raise reply
        return reply


class Tx(_Reader, SyncCommands):
    """The body's handle. It reads at once, and watches each key that it reads. See `queue`."""

    _run = staticmethod(_flow.run)


class AsyncTx(_Reader, AsyncCommands):  # type: ignore[misc]
    """`Tx` for asyncio: await its reads."""

    _run = staticmethod(_flow.run_async)
    _new_queue = AsyncQueue


def _next_event(task: Task, answer: tuple[str, bytes] | None = None) -> Flow[tuple[str, Any]]:
    if answer is not None:
        task.answer(*answer)
    event: tuple[str, Any] = yield task
    return event


def _show_watch(event: tuple[str, Any]) -> bool:
    """What a tracer sees of the step before the first attempt."""
    if event[0] == "end" and event[1]["kind"] != "already_committed":
        raise plain_if_unsent(to_error(event[1]["error"]))
    return True


def _show_commit(event: tuple[str, Any]) -> list[Any]:
    """What a tracer sees of a commit. Tracers take a `WatchError` for a retry, and not a failure."""
    if event[0] == "attempt":
        raise WatchError("the transaction runs again")
    if event[1]["error"] and event[1]["kind"] != "already_committed":
        raise plain_if_unsent(to_error(event[1]["error"]))
    return []


def transact(source: Source, body: Callable[[Any], Any], plan: Plan) -> Flow[Outcome[Any]]:
    engine, tracer = (yield from source.engine_for_calls()), source.tracer
    # To explain a conflict, the connection speaks RESP3. Receipts keep replies in RESP2.
    reads = source.dialect(3 if plan.explain else 2)
    writes = reads if plan.once is None and plan.actor is None else source.dialect()
    results: dict[int, tuple[Any, list[Command]]] = {}
    raised: Exception | None = None
    with Task(engine.transact(plan)) as task:
        watch: Command = (("WATCH", *plan.keys), {})
        event = yield from tracer.command(watch, _next_event(task), _show_watch)
        while event[0] == "attempt":
            tx = (AsyncTx if source.is_async else Tx)(task, reads, tracer, event[1])
            try:
                value = body(tx)
                if inspect.isawaitable(value):
                    value = yield value
                if inspect.isgenerator(value) or inspect.isasyncgen(value):
                    raise TypeError("the body is a generator, so it has not run")
                packed = pack(source.codec, tx.queue.command_stack)
            except Exception as failure:
                raised, answer = failure, ("abandon", b"")
            else:
                results[tx.attempt], answer = (value, tx.queue.command_stack), ("commit", packed)
            # A read that was cut short has left an event behind, so the dialogue cannot go on.
            if tx._task is None:
                raise raised or Error("the body ended while a read was in progress", "invalid")
            tx._task = None
            step = _next_event(task, answer)
            if answer[0] == "commit":
                step = tracer.pipeline(tx.queue.command_stack, True, step, _show_commit)
            try:
                event = yield from step
            except BaseException:
                if answer[0] == "commit":
                    log.warning(INTERRUPTED)
                raise
    data: Mapping[str, Any] = event[1]
    # A caller who ignores the outcome would not otherwise hear that the writes are missing.
    levels = {
        "committed": logging.DEBUG,
        "already_committed": logging.INFO,
        "abandoned": logging.INFO,
    }
    level = levels.get(data["kind"], logging.WARNING)
    log.log(level, "op=%r outcome=%r attempts=%d", plan.once, data["kind"], len(data["attempts"]))
    if data["kind"] == "abandoned" and raised is not None:
        raise raised
    error = data["error"] and to_error(data["error"])
    if data["kind"] == "not_run":
        # A mistake in the program, such as a write that is not queued.
        if data["error"]["cause"] == "invalid" and data["error"]["code"] != "IDCONFLICT":
            raise error
        error = plain_if_unsent(error)
    value, commands = results.get(data["committed"], (None, []))
    report = data["report"] and to_report(data["report"], commands, writes if commands else None)
    attempts = [
        Attempt(**{**attempt, "writers": [AuditRecord(**record) for record in attempt["writers"]]})
        for attempt in data["attempts"]
    ]
    receipt = None
    if data["kind"] == "already_committed":
        verdicts = [verdict and Verdict(verdict) for _, verdict in data["receipt"]]
        replies = [frame and source.codec.parse(frame, False) for frame, _ in data["receipt"]]
        receipt = Receipt(verdicts, replies)
    return Outcome(data["kind"], attempts, value, report, receipt, error)
