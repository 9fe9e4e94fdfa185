"""redis-py's cluster clients, with sessions."""

from __future__ import annotations

from typing import Any, Unpack

import redis.asyncio.cluster
import redis.cluster

from . import _flow
from ._arguments import AsyncClusterArguments, ClusterArguments
from ._cluster_guard import guard, queue_of
from ._engine import Source
from ._errors import Error
from ._features import AsyncFeatures, Features
from ._protect import protected
from ._report import Report
from ._settings import Settings


def _queued(pipeline: Any) -> tuple[list[Any], bool]:
    """A cluster pipeline's commands, and whether they are a transaction."""
    strategy = getattr(pipeline, "_execution_strategy", None)
    if getattr(strategy, "_watching", False):
        raise Error("on a cluster, run() cannot follow a WATCH; use transact()", "invalid")
    commands = [
        (each.args, each.options if hasattr(each, "options") else each.kwargs)
        for each in queue_of(pipeline)
    ]
    return commands, type(strategy).__name__ == "TransactionStrategy"


class ClusterPipeline(redis.cluster.ClusterPipeline):
    """redis-py's cluster pipeline, which can also `run`."""

    _client: RedisCluster

    def run(self) -> Report:
        """Sends the commands, and returns a verdict for each."""
        commands, is_atomic = _queued(self)
        self.reset()  # type: ignore[no-untyped-call]
        return _flow.run(self._client._source().run(commands, is_atomic, None, None))


class AsyncClusterPipeline(redis.asyncio.cluster.ClusterPipeline):
    """redis-py's asyncio cluster pipeline, which can also `run`."""

    _owner: AsyncRedisCluster

    async def run(self) -> Report:
        """Sends the commands, and returns a verdict for each."""
        commands, is_atomic = _queued(self)
        await self.__aexit__(None, None, None)
        return await _flow.run_async(self._owner._source().run(commands, is_atomic, None, None))


class RedisCluster(Features, redis.cluster.RedisCluster):
    """A `redis.RedisCluster` whose writes apply once. It takes the same arguments, and `settings`."""

    def __init__(
        self, *args: Any, settings: Settings | None = None, **kwargs: Unpack[ClusterArguments]
    ) -> None:
        if kwargs.get("cache") or kwargs.get("cache_config"):
            raise ValueError("client-side caching cannot be used with Verdis")
        stock: Any = super()
        stock.__init__(*args, **kwargs)
        manager: Any = self.nodes_manager
        create, manager._has_sessions = manager.create_redis_node, True
        guard()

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
        return Source(pool.connection_class, options, self.encoder, {}, False, places, client=self)


class AsyncRedisCluster(AsyncFeatures, redis.asyncio.cluster.RedisCluster):  # type: ignore[misc]
    """A `redis.asyncio.RedisCluster` whose writes apply once."""

    def __init__(
        self, *args: Any, settings: Settings | None = None, **kwargs: Unpack[AsyncClusterArguments]
    ) -> None:
        stock: Any = super()
        stock.__init__(*args, **kwargs)
        manager: Any = self.nodes_manager
        guard()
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
        return Source(
            options["connection_class"], options, self.encoder, {}, True, places, client=self
        )
