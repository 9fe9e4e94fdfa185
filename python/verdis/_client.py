# python/unasync.py writes this file from _async_client.py. Do not edit it.
"""redis-py's client, pools and Sentinel, with sessions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import redis
import redis.client
import redis.sentinel

from . import _fake, _flow, _pipeline
from ._arguments import RedisArguments
from ._engine import Source
from ._features import Features
from ._protect import AdoptsPool, adopt, learn
from ._report import Report
from ._settings import Settings

_IS_ASYNC = False


class Pipeline(redis.client.Pipeline):
    """redis-py's pipeline, which can also `run`."""

    def run(self) -> Report:
        """Sends the commands as `execute` does, and returns a verdict for each.

        It raises nothing for an error reply, a broken WATCH or a cut. Those are in the report.
        """
        if _fake.is_fake(self.connection_pool.connection_class):
            _fake.refuse("run() needs")
        stock: Any = self
        is_atomic = bool(stock.transaction or stock.explicit_transaction)
        return _flow.run(_pipeline.run(self, is_atomic, _IS_ASYNC))

    def execute_command(self, *args: Any, **kwargs: Any) -> Any:
        if self.watching or args[0] == "WATCH":
            stock: Any = super()
            return stock.execute_command(*args, **kwargs)
        self.command_stack.append((args, kwargs))
        return self

    def load_scripts(self) -> None:
        for script in self.scripts:
            learn(script)
        stock: Any = super()
        stock.load_scripts()

    def _execute_pipeline(self, connection: Any, commands: Any, raise_on_error: bool) -> Any:
        callbacks = _pipeline.callbacks_for(self, connection, commands, _IS_ASYNC)
        if not callbacks or _fake.is_fake(type(connection)) or connection._ready(True) is None:
            stock: Any = super()
            return stock._execute_pipeline(connection, commands, raise_on_error)
        conversation = connection._exchange(connection._codec.pack([args for args, _ in commands]))
        connection._raise_if_harmless(conversation)
        return _pipeline.take_replies(self, connection, commands, callbacks, raise_on_error)


class Redis(Features, redis.Redis):  # type: ignore[misc, unused-ignore]
    """A `redis.Redis` whose writes apply once. It takes the same arguments, and `settings`."""

    if not TYPE_CHECKING:
        connection_pool = AdoptsPool()

    def __init__(
        self, *args: Any, settings: Settings | None = None, **kwargs: Unpack[RedisArguments]
    ) -> None:
        self._settings = settings
        stock: Any = super()
        stock.__init__(*args, **kwargs)

    if TYPE_CHECKING:

        @classmethod
        def from_url(cls, url: str, *args: Any, **kwargs: Any) -> Redis: ...

    def pipeline(self, transaction: bool = True, shard_hint: Any = None) -> Pipeline:
        """As in redis-py. See also `Pipeline.run`."""
        return Pipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)

    def _send_command_parse_response(
        self, conn: Any, command_name: Any, *args: Any, **options: Any
    ) -> Any:
        # A signal's exception can come between a send and its read. A pool drops that reply when it
        # lends the connection again, but a client with a single connection would take it as its own.
        if (
            conversation := getattr(conn, "_conversation", None)
        ) is not None and conversation.unanswered:
            conn.disconnect()
        if type(command_name) is not str or command_name[:7].upper() == "HIMPORT":
            stock: Any = super()
            return stock._send_command_parse_response(conn, command_name, *args, **options)
        conn.send_command(*args, **options)
        client: Any = self
        return client.parse_response(conn, command_name, **options)

    def _source(self) -> Source:
        is_fake = _fake.is_fake(self.connection_pool.connection_class)
        return (_fake.FakeSource if is_fake else Source).of_pool(self, _IS_ASYNC)


class ConnectionPool(redis.ConnectionPool):
    """A `redis.ConnectionPool` whose connections have sessions, whatever its URL's scheme."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt(self)


class BlockingConnectionPool(redis.BlockingConnectionPool):
    """A `redis.BlockingConnectionPool` whose connections have sessions."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call, unused-ignore]
        adopt(self)


class SentinelConnectionPool(redis.sentinel.SentinelConnectionPool):
    """A `redis.SentinelConnectionPool` whose connections have sessions."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        adopt(self)


class Sentinel(redis.sentinel.Sentinel):
    """A `redis.Sentinel` whose clients have sessions."""

    def master_for(
        self, service_name: str, redis_class: Any = Redis, *args: Any, **kwargs: Any
    ) -> Any:
        """A client for the master. A write that a failover interrupts follows it to the new one."""
        stock: Any = super()
        client = stock.master_for(service_name, redis_class, *args, **kwargs)
        adopt(client.connection_pool)
        return client

    def slave_for(
        self, service_name: str, redis_class: Any = Redis, *args: Any, **kwargs: Any
    ) -> Any:
        """A client for the replicas."""
        stock: Any = super()
        client = stock.slave_for(service_name, redis_class, *args, **kwargs)
        adopt(client.connection_pool)
        return client


def from_url(url: str, **kwargs: Any) -> Redis:
    """A client for a `redis://`, `rediss://` or `unix://` URL."""
    return Redis.from_url(url, **kwargs)
