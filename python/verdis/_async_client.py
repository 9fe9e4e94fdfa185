"""redis-py's client, pools and Sentinel, with sessions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import redis.asyncio
import redis.asyncio.client
import redis.asyncio.sentinel

from . import _fake, _flow, _pipeline
from ._arguments import AsyncRedisArguments
from ._engine import Source
from ._features import AsyncFeatures
from ._protect import AdoptsPool, adopt, learn
from ._report import Report
from ._settings import Settings

_IS_ASYNC = True


class Pipeline(redis.asyncio.client.Pipeline):
    """redis-py's pipeline, which can also `run`."""

    async def run(self) -> Report:
        """Sends the commands as `execute` does, and returns a verdict for each.

        It raises nothing for an error reply, a broken WATCH or a cut. Those are in the report.
        """
        if _fake.is_fake(self.connection_pool.connection_class):
            _fake.refuse("run() needs")
        stock: Any = self
        is_atomic = bool(stock.is_transaction or stock.explicit_transaction)
        return await _flow.run_async(_pipeline.run(self, is_atomic, _IS_ASYNC))

    def execute_command(self, *args: Any, **kwargs: Any) -> Any:
        if self.watching or args[0] == "WATCH":
            stock: Any = super()
            return stock.execute_command(*args, **kwargs)
        self.command_stack.append((args, kwargs))
        return self

    async def load_scripts(self) -> None:
        for script in self.scripts:
            learn(script)
        stock: Any = super()
        await stock.load_scripts()

    async def _execute_pipeline(self, connection: Any, commands: Any, raise_on_error: bool) -> Any:
        callbacks = _pipeline.callbacks_for(self, connection, commands, _IS_ASYNC)
        if (
            not callbacks
            or _fake.is_fake(type(connection))
            or await connection._ready(True) is None
        ):
            stock: Any = super()
            return await stock._execute_pipeline(connection, commands, raise_on_error)
        conversation = await connection._exchange(
            connection._codec.pack([args for args, _ in commands])
        )
        await connection._raise_if_harmless(conversation)
        return _pipeline.take_replies(self, connection, commands, callbacks, raise_on_error)


class Redis(AsyncFeatures, redis.asyncio.Redis):  # type: ignore[misc, unused-ignore]
    """A `redis.asyncio.Redis` whose writes apply once. It takes the same arguments, and `settings`."""

    if not TYPE_CHECKING:
        connection_pool = AdoptsPool()

    def __init__(
        self, *args: Any, settings: Settings | None = None, **kwargs: Unpack[AsyncRedisArguments]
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

    async def _send_command_parse_response(
        self, conn: Any, command_name: Any, *args: Any, **options: Any
    ) -> Any:
        # A signal's exception can come between a send and its read. A pool drops that reply when it
        # lends the connection again, but a client with a single connection would take it as its own.
        if (
            conversation := getattr(conn, "_conversation", None)
        ) is not None and conversation.unanswered:
            await conn.disconnect(nowait=True)
        if type(command_name) is not str or command_name[:7].upper() == "HIMPORT":
            stock: Any = super()
            return await stock._send_command_parse_response(conn, command_name, *args, **options)
        await conn.send_command(*args, **options)
        client: Any = self
        return await client.parse_response(conn, command_name, **options)

    def _source(self) -> Source:
        is_fake = _fake.is_fake(self.connection_pool.connection_class)
        return (_fake.FakeSource if is_fake else Source).of_pool(self, _IS_ASYNC)


class ConnectionPool(redis.asyncio.ConnectionPool):
    """A `redis.asyncio.ConnectionPool` whose connections have sessions, whatever its URL's scheme."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        adopt(self)


class BlockingConnectionPool(redis.asyncio.BlockingConnectionPool):
    """A `redis.asyncio.BlockingConnectionPool` whose connections have sessions."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call, unused-ignore]
        adopt(self)


class SentinelConnectionPool(redis.asyncio.sentinel.SentinelConnectionPool):
    """A `redis.asyncio.SentinelConnectionPool` whose connections have sessions."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        adopt(self)


class Sentinel(redis.asyncio.sentinel.Sentinel):
    """A `redis.asyncio.Sentinel` whose clients have sessions."""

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
