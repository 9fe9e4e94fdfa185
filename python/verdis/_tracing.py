"""Shows the calls that bypass redis-py to whatever traces redis-py.

OpenTelemetry, Sentry and their like wrap `Redis.execute_command` and `Pipeline.execute`. So a call
passes through those methods on a stand-in, whose connection does Verdis's work in place of sending.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, Generic, TypeVar

import redis.asyncio.client
import redis.client

from . import _flow
from ._flow import Flow
from ._report import Command

T = TypeVar("T")

# Turns a result into what redis-py would have returned or raised.
Show = Callable[[T], Any]


def _as_it_is(result: Any) -> Any:
    return result


class _Work(Generic[T]):
    """Stands in for a connection and its `retry`. However often it is called, the flow runs once."""

    def __init__(self, flow: Flow[T], show: Show[T], tracer: Tracer) -> None:
        self._flow, self._show, self._is_async = flow, show, tracer.is_async
        self._results: list[T] = []
        self._error: BaseException | None = None
        self.host, self.port = tracer.options.get("host"), tracer.options.get("port")
        self.db = tracer.options.get("db") or 0

    @property
    def retry(self) -> _Work[T]:
        return self

    def should_reconnect(self) -> bool:
        return False

    def call_with_retry(self, *_: Any, **__: Any) -> Any:
        return (_flow.run_async if self._is_async else _flow.run)(self._shown())

    def _shown(self) -> Flow[Any]:
        return self._show((yield from self._result()))

    def _result(self) -> Flow[T]:
        if self._error is not None:
            raise self._error
        if not self._results:
            try:
                self._results.append((yield from self._flow))
            except BaseException as error:
                self._error = error
                raise
        return self._results[0]

    def inside(self, call: Callable[[], Any]) -> Flow[T]:
        """Has `call` run the flow. The result is the flow's own, whatever a wrapper makes of it."""
        try:
            yield call()
        except Exception:
            if not self._results:
                raise
        return (yield from self._result())


class _StandIn:
    """What redis-py's two methods, and those who wrap them, read of a client or a pipeline."""

    scripts = ()
    watching = explicit_transaction = False
    single_connection_client = _single_connection_client = False

    def __init__(self, work: _Work[Any], pool: Any, commands: Sequence[Command], is_atomic: bool):
        self.connection, self.connection_pool, self.command_stack = work, pool, list(commands)
        self.transaction = self.is_transaction = is_atomic

    def __del__(self) -> None:
        """It has nothing to close."""


class _Client(_StandIn, redis.client.Redis):  # type: ignore[misc]
    pass


class _Pipeline(_StandIn, redis.client.Pipeline):  # type: ignore[misc]
    def reset(self) -> Any:
        pass


class _AsyncClient(_StandIn, redis.asyncio.client.Redis):  # type: ignore[misc]
    async def initialize(self) -> Any:
        return self


class _AsyncPipeline(_StandIn, redis.asyncio.client.Pipeline):  # type: ignore[misc]
    async def reset(self) -> Any:
        pass


def _is_wrapped(kind: type, name: str) -> bool:
    method = getattr(kind, name)
    return type(method) is not FunctionType or not method.__globals__["__name__"].startswith(
        "redis."
    )


def _own_wrapper(owner: object, name: str) -> Any:
    """What wrapt has put around a method of this one object, as `instrument_client` has it do."""
    return getattr(getattr(owner, "__dict__", {}).get(name), "_self_wrapper", None)


class Tracer:
    """Traces calls as those of `owner`, a client or a pipeline with these connection `options`."""

    def __init__(self, owner: object, options: Mapping[str, Any], is_async: bool) -> None:
        self._owner, self.options, self.is_async = owner, options, is_async

    def command(self, command: Command, flow: Flow[T], show: Show[T] = _as_it_is) -> Flow[T]:
        """Runs `flow` as redis-py's call of `command`."""
        kind = _AsyncClient if self.is_async else _Client
        wrapper = _own_wrapper(self._owner, "execute_command")
        if wrapper is None and not _is_wrapped(kind, "execute_command"):
            return flow
        work = _Work(flow, show, self)
        client: Any = kind(work, self._pool(), (), False)
        call = functools.partial(client.execute_command, *command[0], **command[1])
        if wrapper is not None:
            call = functools.partial(wrapper, client.execute_command, client, *command)
        return work.inside(call)

    def pipeline(
        self, commands: Sequence[Command], is_atomic: bool, flow: Flow[T], show: Show[T] = _as_it_is
    ) -> Flow[T]:
        """Runs `flow` as redis-py's `execute` of a pipeline with these commands."""
        kind = _AsyncPipeline if self.is_async else _Pipeline
        of_client = _own_wrapper(self._owner, "pipeline")
        of_pipeline = _own_wrapper(self._owner, "execute")
        if of_client is None and of_pipeline is None and not _is_wrapped(kind, "execute"):
            return flow
        work = _Work(flow, show, self)
        pipeline: Any = kind(work, self._pool(), commands, is_atomic)
        if of_pipeline is not None:
            return work.inside(lambda: of_pipeline(pipeline.execute, pipeline, (), {}))
        if of_client is not None:
            of_client(lambda: pipeline, self._owner, (), {})
        return work.inside(pipeline.execute)

    def _pool(self) -> Any:
        pool = getattr(self._owner, "connection_pool", None)
        return pool or SimpleNamespace(connection_kwargs=self.options)
