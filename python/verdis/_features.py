"""The methods that Verdis adds to a client, whatever its topology."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, Self, TypedDict, TypeVar, Unpack

from . import _flow, _transaction
from ._consume import AsyncConsumer, ConsumeOptions, Consumer
from ._delivery import Names
from ._doctor import Finding
from ._engine import Source
from ._errors import NotRun, plain_if_unsent
from ._flow import Flow, Task
from ._protect import learn
from ._replay import AsyncReplay, Options, Replay
from ._report import Command, Report, to_error
from ._settings import seconds
from ._transaction import (
    AsyncCommands,
    AsyncQueue,
    AsyncTx,
    AuditRecord,
    Outcome,
    Plan,
    Queue,
    SyncCommands,
    Tx,
)

T = TypeVar("T")


class TransactOptions(TypedDict, total=False):
    """The keyword arguments of `transact`. The manual's Python page explains them."""

    attempts: int
    deadline: float | timedelta
    explain: bool
    fingerprint: str | bytes


def _name(what: str, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be text, not {type(name).__name__}")
    if not 1 <= len(name.encode()) <= 1024:
        raise ValueError(f"{what} must have 1 to 1,024 bytes")
    return name


def _replies(report: Report, raise_on_error: bool) -> list[Any]:
    try:
        return report.replies(raise_on_error)
    except NotRun as error:
        if any(op.effects_possible for op in report):
            raise
        raise plain_if_unsent(error) from None


class _LearnsScripts:
    def register_script(self, script: Any) -> Any:
        """As in redis-py. Knowing the source is what lets the script run once."""
        stock: Any = super()
        registered = stock.register_script(script)
        learn(registered)
        return registered


class _Marks(_LearnsScripts):
    """Sends through the Rust client, under a `once` id, an actor, or both."""

    def __init__(self, source: Source, once: str | None = None, actor: str | None = None) -> None:
        self._source, self._once, self._actor = source, once, actor

    def once(self, id: str) -> Self:
        """Adds an id, as the client's `once` does."""
        return type(self)(self._source, _name("an id", id), self._actor)

    def actor(self, name: str) -> Self:
        """Adds an actor, as the client's `actor` does."""
        return type(self)(self._source, self._once, _name("an actor", name))

    def get_encoder(self) -> Any:
        """The client's encoder, which `register_script` asks for."""
        return self._source.encoder

    def _run(self, commands: list[Command], is_atomic: bool) -> Flow[Report]:
        return self._source.run(commands, is_atomic, self._once, self._actor)

    def _execute(
        self, commands: list[Command], is_atomic: bool, raise_on_error: bool
    ) -> Flow[list[Any]]:
        yield from self._source.fail_if_still_unreachable()
        report = yield from self._source.send(commands, is_atomic, self._once, self._actor)
        if any(op.cause == "unreachable" for op in report):
            self._source.note_unreachable()
        return _replies(report, raise_on_error)

    def _send_one(self, command: Command) -> Flow[Any]:
        def reply() -> Flow[Any]:
            return (yield from self._execute([command], False, True))[0]

        return self._source.tracer.command(command, reply())

    def _transact(
        self, body: Any, keys: tuple[Any, ...], options: TransactOptions
    ) -> Flow[Outcome[Any]]:
        choices: dict[str, Any] = {"attempts": 100, "explain": False, "fingerprint": None}
        choices |= {"deadline": self._source.deadline, **options}
        if unknown := choices.keys() - TransactOptions.__annotations__.keys():
            raise TypeError(f"transact has no option {min(unknown)}")
        choices["deadline"] = seconds("deadline", choices["deadline"])
        encode = self._source.encoder.encode
        if choices["fingerprint"] is not None:
            choices["fingerprint"] = bytes(encode(choices["fingerprint"]))
        watched = [bytes(encode(key)) for key in keys]
        choices["is_deadline_given"] = "deadline" in options
        plan = Plan(keys=watched, once=self._once, actor=self._actor, **choices)
        return _transaction.transact(self._source, body, plan)


class _MarkedQueue(Queue):
    def __init__(self, marks: _Marks, is_atomic: bool) -> None:
        super().__init__()
        self._marks, self._is_atomic = marks, is_atomic

    def _run(self) -> Flow[Report]:
        commands, self.command_stack = self.command_stack, []
        return self._marks._run(commands, self._is_atomic)

    def _execute(self, raise_on_error: bool) -> Flow[list[Any]]:
        commands, self.command_stack = self.command_stack, []
        flow = self._marks._execute(commands, self._is_atomic, raise_on_error)
        return self._marks._source.tracer.pipeline(commands, self._is_atomic, flow)


class MarkedPipeline(_MarkedQueue):
    """A pipeline with an id or an actor. Under an id, it applies as one step."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.command_stack = []

    def run(self) -> Report:
        """Sends the commands, and returns a verdict for each."""
        return _flow.run(self._run())

    def execute(self, raise_on_error: bool = True) -> list[Any]:
        """Sends the commands, and returns their replies."""
        return _flow.run(self._execute(raise_on_error))


class AsyncMarkedPipeline(_MarkedQueue, AsyncQueue):
    """`MarkedPipeline` for asyncio."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.command_stack = []

    async def run(self) -> Report:
        """Sends the commands, and returns a verdict for each."""
        return await _flow.run_async(self._run())

    async def execute(self, raise_on_error: bool = True) -> list[Any]:
        """Sends the commands, and returns their replies."""
        return await _flow.run_async(self._execute(raise_on_error))


class Marked(_Marks, SyncCommands):
    """What `once` and `actor` return: redis-py's commands, `pipeline` and `transact`."""

    def execute_command(self, *args: Any, **options: Any) -> Any:
        return _flow.run(self._send_one((args, options)))

    def pipeline(self, transaction: bool = True) -> MarkedPipeline:
        """A pipeline that has this id or actor."""
        return MarkedPipeline(self, transaction)

    def transact(
        self, body: Callable[[Tx], T], *keys: Any, **options: Unpack[TransactOptions]
    ) -> Outcome[T]:
        """The client's `transact`, with this id or actor."""
        return _flow.run(self._transact(body, keys, options))


class AsyncMarked(_Marks, AsyncCommands):  # type: ignore[misc]
    """`Marked` for asyncio."""

    def execute_command(self, *args: Any, **options: Any) -> Any:
        return _flow.run_async(self._send_one((args, options)))

    def pipeline(self, transaction: bool = True) -> AsyncMarkedPipeline:
        """A pipeline that has this id or actor."""
        return AsyncMarkedPipeline(self, transaction)

    async def transact(
        self,
        body: Callable[[AsyncTx], Awaitable[T]],
        *keys: Any,
        **options: Unpack[TransactOptions],
    ) -> Outcome[T]:
        """The client's `transact`, with this id or actor."""
        return await _flow.run_async(self._transact(body, keys, options))


class _Features(_LearnsScripts):
    def _source(self) -> Source:
        raise NotImplementedError

    def _audit_trail(self, key: Any) -> Flow[list[AuditRecord]]:
        source = self._source()
        engine = yield from source.engine_for_calls()
        with Task(engine.audit_trail(bytes(source.encoder.encode(key)))) as task:
            event, data = yield task
        if event == "error":
            raise to_error(data)
        return [AuditRecord(**record) for record in data]

    def _doctor(self) -> Flow[list[Finding]]:
        engine = yield from self._source().engine_for_calls()
        with Task(engine.doctor()) as task:
            event, data = yield task
        if event == "error":
            raise to_error(data)
        return [Finding(**finding) for finding in data]


class Features(_Features):
    def once(self, id: str) -> Marked:
        """Applies a command, pipeline or transaction once under `id`, whoever sends it."""
        return Marked(self._source()).once(id)

    def actor(self, name: str) -> Marked:
        """Records the writes of a command, pipeline or transaction in the audit trail."""
        return Marked(self._source()).actor(name)

    def audit_trail(self, key: Any) -> list[AuditRecord]:
        """The recorded writes to a key, oldest first."""
        return _flow.run(self._audit_trail(key))

    def doctor(self) -> list[Finding]:
        """Says which guarantees hold on each master, and what to change. It only reads."""
        return _flow.run(self._doctor())

    def transact(
        self, body: Callable[[Tx], T], *keys: Any, **options: Unpack[TransactOptions]
    ) -> Outcome[T]:
        """Watches `keys`, runs `body`, and commits what it queued if nothing was touched meanwhile.

        After a conflict `body` runs again, so it must have no side effects. If it raises, nothing
        is written and the exception is passed on.
        """
        return Marked(self._source()).transact(body, *keys, **options)

    def replay(self, stream: Names = (), **options: Unpack[Options]) -> Replay:
        """The entries of one or several streams from `since` up to, but not including, `until`."""
        return Replay(self._source(), stream, options)

    def consume(self, stream: Names, group: str, **options: Unpack[ConsumeOptions]) -> Consumer:
        """A member of the consumer group `group`, for one or several streams."""
        return Consumer(self._source(), stream, group, options)


class AsyncFeatures(_Features):
    def once(self, id: str) -> AsyncMarked:
        """Applies a command, pipeline or transaction once under `id`, whoever sends it."""
        return AsyncMarked(self._source()).once(id)

    def actor(self, name: str) -> AsyncMarked:
        """Records the writes of a command, pipeline or transaction in the audit trail."""
        return AsyncMarked(self._source()).actor(name)

    async def audit_trail(self, key: Any) -> list[AuditRecord]:
        """The recorded writes to a key, oldest first."""
        return await _flow.run_async(self._audit_trail(key))

    async def doctor(self) -> list[Finding]:
        """Says which guarantees hold on each master, and what to change. It only reads."""
        return await _flow.run_async(self._doctor())

    async def transact(
        self,
        body: Callable[[AsyncTx], Awaitable[T]],
        *keys: Any,
        **options: Unpack[TransactOptions],
    ) -> Outcome[T]:
        """As `verdis.Redis.transact`, with an async body."""
        return await AsyncMarked(self._source()).transact(body, *keys, **options)

    def replay(self, stream: Names = (), **options: Unpack[Options]) -> AsyncReplay:
        """The entries of one or several streams from `since` up to, but not including, `until`."""
        return AsyncReplay(self._source(), stream, options)

    def consume(
        self, stream: Names, group: str, **options: Unpack[ConsumeOptions]
    ) -> AsyncConsumer:
        """A member of the consumer group `group`, for one or several streams."""
        return AsyncConsumer(self._source(), stream, group, options)
