"""Sets up the Rust client, which does receipts, audit trails, transactions and replays.

It has connections of its own, to the server that a redis-py client talks to.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import redis
from redis._parsers import BaseParser
from redis.connection import AbstractConnection

from . import _core
from ._call_limit import Limit, call_limit
from ._clock import DEFAULT_DEADLINE
from ._codec import make_codec
from ._flow import Flow, Task
from ._report import Command, Dialect, Report, pack, to_report
from ._session import INTERRUPTED, give_up_on, log
from ._settings import Settings
from ._target import Target, certificates_of, login_of, sentinels_of, unsupported, url_of
from ._tracing import Tracer
from ._version import REDIS_PY

# What a connection uses if its pool names none, as with `from_url`.
_SOCKET_TIMEOUT = inspect.signature(AbstractConnection).parameters["socket_timeout"].default
# The addresses that a call has waited for in vain, and that have not answered since.
_given_up: set[object] = set()


@functools.lru_cache(maxsize=32)
def _engine(target: Target, process: int) -> _core.Engine:
    return _core.Engine(target)


@functools.cache
def _callbacks(protocol: int, is_legacy: bool) -> Mapping[str, Any]:
    options: dict[str, Any] = {} if is_legacy else {"legacy_responses": False}
    return redis.Redis(protocol=protocol, **options).response_callbacks


@dataclass(frozen=True)
class Source:
    """How a redis-py client connects."""

    connection_class: Any
    options: Mapping[str, Any]
    encoder: Any
    callbacks: Mapping[str, Any]
    is_async: bool
    nodes: Sequence[tuple[str, int]] = ()
    sentinel_pool: Any = None
    client: Any = None
    """The client or pipeline, for what has been set on it alone."""

    @classmethod
    def of_pool(cls, client: Any, is_async: bool) -> Source:
        pool = client.connection_pool
        sentinel_pool = pool if hasattr(pool, "sentinel_manager") else None
        parts = (pool.get_encoder(), client.response_callbacks, is_async)
        options = {"socket_timeout": _SOCKET_TIMEOUT, **pool.connection_kwargs}
        # After a SELECT, this is where the client's next command would go.
        idle = getattr(pool, "_available_connections", [])[-1:]
        for connection in [client.connection] if client.connection else idle:
            if (
                conversation := getattr(connection, "_conversation", None)
            ) is not None and conversation.setup:
                options = {**options, "db": conversation.database}
        return cls(pool.connection_class, options, *parts, (), sentinel_pool, client)

    @property
    def settings(self) -> Settings:
        settings: Settings = self.options.get("settings") or self.connection_class.settings
        return settings

    @property
    def deadline(self) -> float:
        """The time for work that no caller's timeout is about: conflicts, replays and consumers."""
        deadline: float | None = self.settings.deadline
        return DEFAULT_DEADLINE if deadline is None else deadline

    @functools.cached_property
    def call_limit(self) -> Limit:
        """The time for one call."""
        # A cluster client retries by itself, and gives its connections no retries.
        retry = getattr(self.client, "retry", None) if self.nodes else None
        return call_limit(self.settings.deadline, self.options, retry or self.options.get("retry"))

    @functools.cached_property
    def tracer(self) -> Tracer:
        place = dict(zip(("host", "port"), self.nodes[0], strict=True)) if self.nodes else None
        options = {**self.options, **place} if place else self.options
        return Tracer(self.client, options, self.is_async)

    @functools.cached_property
    def codec(self) -> _core.Codec:
        return make_codec(self.encoder, BaseParser.parse_error)

    def dialect(self, protocol: int = 2) -> Dialect:
        """The client's own callbacks if they are for this protocol, and else redis-py's."""
        default = 3 if REDIS_PY >= (8,) else 2
        is_own = int(self.options.get("protocol") or default) == protocol
        if is_own and self.callbacks:
            return Dialect(self.codec, self.callbacks)
        return Dialect(self.codec, _callbacks(protocol, self.options.get("legacy_responses", True)))

    def engine(self) -> Flow[_core.Engine]:
        """The Rust client for replays and consumers."""
        return self._engine_with(self.options.get("socket_timeout"), Limit(self.deadline))

    def engine_for_calls(self) -> Flow[_core.Engine]:
        """The Rust client for calls, none of whose steps waits for longer than a whole call may."""
        timeout = self.options.get("socket_timeout") or DEFAULT_DEADLINE
        return self._engine_with(min(timeout, self.call_limit.seconds or timeout), self.call_limit)

    def _engine_with(self, timeout: float | None, limit: Limit) -> Flow[_core.Engine]:
        options = self.options
        sentinels = getattr(self.sentinel_pool, "sentinel_manager", None)
        if name := unsupported(options, sentinels):
            raise ValueError(
                f"once, actor, transact, replay and consume cannot connect with {name}"
            )
        login = yield from login_of(options, self.is_async)
        places = [{"host": host, "port": port} for host, port in self.nodes] or [{}]
        urls = tuple(url_of(self.connection_class, {**options, **place}, login) for place in places)
        sentinel = sentinels and (yield from sentinels_of(self.sentinel_pool, self.is_async))
        target = Target(urls, self.settings, sentinel, timeout, *certificates_of(options), limit)
        return _engine(target, os.getpid())

    @property
    def _address(self) -> object:
        options = self.options
        return options.get("path") or (options.get("host", "localhost"), options.get("port", 6379))

    def note_unreachable(self) -> None:
        """A call has given up. A client of a cluster or of sentinels may find another server."""
        if not self.nodes and self.sentinel_pool is None:
            _given_up.add(self._address)
            give_up_on(self._address)

    def fail_if_still_unreachable(self) -> Flow[None]:
        """Only the first call of an outage waits for the server. Later ones fail as redis-py's do."""
        if self._address in _given_up and not self.nodes and self.sentinel_pool is None:
            pool = self.client.connection_pool
            connection = yield pool.get_connection(*() if REDIS_PY >= (5, 3) else ("PING",))
            yield pool.release(connection)
            _given_up.discard(self._address)

    def run(
        self, commands: Sequence[Command], is_atomic: bool, once: str | None, actor: str | None
    ) -> Flow[Report]:
        """As `send`, and it is traced as a pipeline."""
        flow = self.send(commands, is_atomic, once, actor)
        return self.tracer.pipeline(commands, is_atomic, flow, Report.replies)

    def send(
        self, commands: Sequence[Command], is_atomic: bool, once: str | None, actor: str | None
    ) -> Flow[Report]:
        packed = pack(self.codec, commands)
        engine = yield from self.engine_for_calls()
        with Task(engine.run(packed, is_atomic, once, actor)) as task:
            try:
                _, data = yield task
            except BaseException:
                log.warning(INTERRUPTED)
                raise
        return to_report(data, commands, self.dialect())
