"""Sets up the Rust client, which does receipts, audit trails, transactions and replays.

It has connections of its own, to the server that a redis-py client talks to.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import redis
from redis._parsers import BaseParser

from . import _core
from ._flow import Flow, Task
from ._report import Command, Dialect, Report, pack, to_report
from ._session import INTERRUPTED, log, make_codec
from ._settings import Settings
from ._target import Target, certificates_of, login_of, sentinels_of, unsupported, url_of
from ._version import REDIS_PY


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

    @classmethod
    def of_pool(cls, client: Any, is_async: bool) -> Source:
        pool = client.connection_pool
        sentinel_pool = pool if hasattr(pool, "sentinel_manager") else None
        parts = (pool.get_encoder(), client.response_callbacks, is_async)
        options = pool.connection_kwargs
        # After a SELECT, this is where the client's next command would go.
        idle = getattr(pool, "_available_connections", [])[-1:]
        for connection in [client.connection] if client.connection else idle:
            if (talk := getattr(connection, "_talk", None)) is not None and talk.setup:
                options = {**options, "db": talk.database}
        return cls(pool.connection_class, options, *parts, (), sentinel_pool)

    @property
    def settings(self) -> Settings:
        settings: Settings = self.options.get("settings") or self.connection_class.settings
        return settings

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
        timeout = options.get("socket_timeout")
        target = Target(urls, self.settings, sentinel, timeout, *certificates_of(options))
        return _engine(target, os.getpid())

    def run(
        self, commands: Sequence[Command], is_atomic: bool, once: str | None, actor: str | None
    ) -> Flow[Report]:
        packed = pack(self.codec, commands)
        engine = yield from self.engine()
        with Task(engine.run(packed, is_atomic, once, actor)) as task:
            try:
                _, data = yield task
            except BaseException:
                log.warning(INTERRUPTED)
                raise
        return to_report(data, commands, self.dialect())
