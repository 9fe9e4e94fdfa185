"""redis-py's cluster clients, with sessions."""

from __future__ import annotations

import functools
from typing import Any

import redis.asyncio.cluster
import redis.cluster
from redis import exceptions

from . import _flow
from ._engine import Source
from ._errors import Error, NotRun, Unknown
from ._features import AsyncFeatures, Features
from ._protect import protected
from ._report import Report
from ._settings import Settings

_RETRIED = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ClusterDownError)


def _checked(replies: list[Any], raise_on_error: bool) -> list[Any]:
    """Raises a pipeline's error from outside redis-py, which would send other nodes' part again."""
    errors = [reply for reply in replies if isinstance(reply, Exception)]
    for error in errors:
        if isinstance(error, Unknown):
            raise error
    if not errors or not raise_on_error:
        return replies
    if isinstance(errors[0], _RETRIED) and len(errors) < len(replies):
        raise NotRun(
            f"some commands of the pipeline ran, and others did not: {errors[0]}", "unreachable"
        )
    raise errors[0]


def guard_pipeline(execute: Any) -> Any:
    @functools.wraps(execute)
    def guarded(pipeline: Any, raise_on_error: bool = True) -> list[Any]:
        return _checked(execute(pipeline, False), raise_on_error)

    return guarded


def guard_async_pipeline(execute: Any) -> Any:
    @functools.wraps(execute)
    async def guarded(
        pipeline: Any, raise_on_error: bool = True, *args: Any, **kwargs: Any
    ) -> list[Any]:
        return _checked(await execute(pipeline, False, *args, **kwargs), raise_on_error)

    return guarded


def _queued(pipeline: Any) -> tuple[list[Any], bool]:
    """A cluster pipeline's commands, and whether they are a transaction."""
    strategy = getattr(pipeline, "_execution_strategy", None)
    if getattr(strategy, "_watching", False):
        raise Error("on a cluster, run() cannot follow a WATCH; use transact()", "invalid")
    if strategy is not None:
        queue = strategy._command_queue
    else:
        queue = (
            pipeline._command_stack
            if hasattr(pipeline, "_command_stack")
            else pipeline.command_stack
        )
    commands = [
        (each.args, each.options if hasattr(each, "options") else each.kwargs) for each in queue
    ]
    return commands, type(strategy).__name__ == "TransactionStrategy"


class ClusterPipeline(redis.cluster.ClusterPipeline):
    """redis-py's cluster pipeline, which can also `run`."""

    _client: RedisCluster
    execute = guard_pipeline(redis.cluster.ClusterPipeline.execute)

    def run(self) -> Report:
        """Sends the commands, and returns a verdict for each."""
        commands, is_atomic = _queued(self)
        self.reset()  # type: ignore[no-untyped-call]
        return _flow.run(self._client._source().run(commands, is_atomic, None, None))


class AsyncClusterPipeline(redis.asyncio.cluster.ClusterPipeline):
    """redis-py's asyncio cluster pipeline, which can also `run`."""

    _owner: AsyncRedisCluster
    execute = guard_async_pipeline(redis.asyncio.cluster.ClusterPipeline.execute)

    async def run(self) -> Report:
        """Sends the commands, and returns a verdict for each."""
        commands, is_atomic = _queued(self)
        await self.__aexit__(None, None, None)
        return await _flow.run_async(self._owner._source().run(commands, is_atomic, None, None))


class RedisCluster(Features, redis.cluster.RedisCluster):
    """A `redis.RedisCluster` whose writes apply once. It takes the same arguments, and `settings`."""

    def __init__(self, *args: Any, settings: Settings | None = None, **kwargs: Any) -> None:
        if kwargs.get("cache") or kwargs.get("cache_config"):
            raise ValueError("client-side caching cannot be used with Verdis")
        super().__init__(*args, **kwargs)
        manager: Any = self.nodes_manager
        create = manager.create_redis_node

        def protect(client: Any) -> Any:
            # So far its connections have only asked for the cluster's layout.
            pool = client.connection_pool
            pool.disconnect()
            pool.reset()
            pool.connection_class = protected(
                pool.connection_class, settings, manager.address_remap
            )
            return client

        manager.create_redis_node = lambda *args, **kwargs: protect(create(*args, **kwargs))
        nodes = [*manager.nodes_cache.values(), *manager.startup_nodes.values()]
        nodes += [node for owners in manager.slots_cache.values() for node in owners]
        for client in {id(node.redis_connection): node.redis_connection for node in nodes}.values():
            if client is not None:
                protect(client)

    def pipeline(self, *args: Any, **kwargs: Any) -> ClusterPipeline:
        """As in redis-py. See also `ClusterPipeline.run`."""
        pipeline: Any = super().pipeline(*args, **kwargs)  # type: ignore[no-untyped-call]
        pipeline.__class__, pipeline._client = ClusterPipeline, self
        own: ClusterPipeline = pipeline
        return own

    def _source(self) -> Source:
        manager: Any = self.nodes_manager
        nodes = sorted(manager.nodes_cache.values(), key=lambda node: node.name)
        pool = self.get_redis_connection(nodes[0]).connection_pool
        options = {**pool.connection_kwargs, "address_remap": manager.address_remap}
        places = [(node.host, node.port) for node in nodes]
        return Source(pool.connection_class, options, self.encoder, {}, False, places)


class AsyncRedisCluster(AsyncFeatures, redis.asyncio.cluster.RedisCluster):  # type: ignore[misc]
    """A `redis.asyncio.RedisCluster` whose writes apply once."""

    def __init__(self, *args: Any, settings: Settings | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        manager: Any = self.nodes_manager
        own = protected(self.connection_kwargs["connection_class"], settings, manager.address_remap)
        self.connection_kwargs["connection_class"] = manager.connection_kwargs[
            "connection_class"
        ] = own
        for node in manager.startup_nodes.values():
            node.connection_class = own

    def pipeline(self, transaction: Any = None, shard_hint: Any = None) -> AsyncClusterPipeline:
        """As in redis-py. See also `AsyncClusterPipeline.run`."""
        stock: Any = super().pipeline(transaction, shard_hint)
        is_atomic = (
            type(getattr(stock, "_execution_strategy", None)).__name__ == "TransactionStrategy"
        )
        pipeline = AsyncClusterPipeline(self, *([True] if is_atomic else []))  # type: ignore[abstract]
        pipeline._owner = self
        return pipeline

    def _source(self) -> Source:
        manager: Any = self.nodes_manager
        options: dict[str, Any] = {**self.connection_kwargs, "address_remap": manager.address_remap}
        places = sorted((node.host, node.port) for node in manager.startup_nodes.values())
        return Source(options["connection_class"], options, self.encoder, {}, True, places)
