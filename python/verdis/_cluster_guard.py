"""Keeps redis-py's cluster clients from sending again what may have applied.

redis-py retries a whole pipeline when one node fails. Modules such as JSON, and other libraries,
build redis-py's own pipeline class, so the guard goes on that class. It leaves a client without
sessions as it is.
"""

from __future__ import annotations

import functools
from contextvars import ContextVar
from typing import Any

import redis.asyncio.cluster
import redis.cluster
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.utils import safe_str

from ._errors import Error, NotRun, Unknown, cluster_retry, show_as_outage
from ._session import Session

_RETRIED = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ClusterDownError)

# While a guarded pipeline executes, its commands whose node took none of them.
_unsent: ContextVar[list[Any] | None] = ContextVar("unsent", default=None)
_covers_all = False


def guard(*, covers_all: bool = False) -> None:
    """Puts the guard in place. With `covers_all`, every client has sessions from now on."""
    global _covers_all
    _covers_all |= covers_all
    _patch()


@functools.cache
def _patch() -> None:
    sender = getattr(redis.cluster, "PipelineStrategy", redis.cluster.ClusterPipeline)
    for owner, name, replacement in (
        (redis.cluster.ClusterPipeline, "execute", _execute),
        (sender, "_send_cluster_commands", _send),
        (redis.asyncio.cluster.ClusterPipeline, "execute", _execute_async),
        (redis.asyncio.cluster.ClusterNode, "execute_pipeline", _send_to_node),
    ):
        stock = getattr(owner, name)
        setattr(owner, name, functools.wraps(stock)(replacement(stock)))
    for module in (redis.cluster, redis.asyncio.cluster):
        for owner, name in (
            (module.RedisCluster, "execute_command"),
            (module.ClusterPipeline, "execute"),
            (getattr(module, "TransactionStrategy", None), "_immediate_execute_command"),
        ):
            if (stock := getattr(owner, name, None)) is not None:
                setattr(owner, name, functools.wraps(stock)(_as_cluster_call(stock, module)))


def _retry_of(client: Any) -> Any:
    """The tries that a cluster client, pipeline or transaction gives a command."""
    client = getattr(client, "cluster_client", None) or getattr(client, "_client", None) or client
    if retry := getattr(client, "retry", None) or getattr(client, "_retry", None):
        return retry
    return Retry(NoBackoff(), max(getattr(client, "cluster_error_retry_attempts", 1) - 1, 0))


def _as_cluster_call(stock: Any, module: Any) -> Any:
    def call(client: Any, *args: Any, **kwargs: Any) -> Any:
        with _ClusterCall(client):
            return stock(client, *args, **kwargs)

    async def call_async(client: Any, *args: Any, **kwargs: Any) -> Any:
        with _ClusterCall(client):
            return await stock(client, *args, **kwargs)

    return call if module is redis.cluster else call_async


class _ClusterCall:
    """Inside it, sessions use the client's tries, and their errors do not invite its own retry."""

    def __init__(self, client: Any) -> None:
        self._token = cluster_retry.set(cluster_retry.get() or _retry_of(client))

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        cluster_retry.reset(self._token)
        if isinstance(error, Error) and cluster_retry.get() is None:
            show_as_outage(error)


def queue_of(pipeline: Any) -> list[Any]:
    """A cluster pipeline's commands, wherever this version of redis-py keeps them."""
    if (strategy := getattr(pipeline, "_execution_strategy", None)) is not None:
        return list(strategy._command_queue)
    is_async = isinstance(pipeline, redis.asyncio.cluster.ClusterPipeline)
    return list(pipeline._command_stack if is_async else pipeline.command_stack)


def _has_sessions(connection_class: Any) -> bool:
    return _covers_all or (
        isinstance(connection_class, type) and issubclass(connection_class, Session)
    )


def _narrow_retry(pipeline: Any) -> None:
    """A transaction retries what the client's `retry` names, which can be any RedisError."""
    if retry := getattr(getattr(pipeline, "_execution_strategy", None), "_retry", None):
        kinds = retry._supported_errors
        retry._supported_errors = tuple(kind for kind in kinds if not issubclass(Unknown, kind))


def _raise_if_partly_run(replies: list[Any], error: Exception) -> None:
    for reply in replies:
        if isinstance(reply, Unknown):
            raise reply
    invites_retry = isinstance(error, (*_RETRIED, exceptions.RedisClusterException))
    if invites_retry and not all(isinstance(reply, _RETRIED) for reply in replies):
        message = f"some commands of the pipeline ran, and others did not: {error}"
        raise NotRun(message, "unreachable") from error


def _checked(queue: list[Any], replies: list[Any], raise_on_error: bool) -> list[Any]:
    """Raises a pipeline's first error, here where redis-py's retries cannot catch it."""
    for number, (command, reply) in enumerate(zip(queue, replies, strict=False), 1):
        if isinstance(reply, Unknown) or (raise_on_error and isinstance(reply, Exception)):
            _raise_if_partly_run(replies, reply)
            words = " ".join(map(safe_str, command.args))[:100]
            reply.args = (f"Command # {number} ({words}) of pipeline caused error: {reply}",)
            raise reply
    return replies


def _execute(stock: Any) -> Any:
    def execute(pipeline: Any, raise_on_error: bool = True) -> Any:
        clients = (node.redis_connection for node in [*pipeline.nodes_manager.nodes_cache.values()])
        if not hasattr(pipeline.nodes_manager, "_has_sessions") and not any(
            client and _has_sessions(client.connection_pool.connection_class) for client in clients
        ):
            return stock(pipeline, raise_on_error)
        _narrow_retry(pipeline)
        queue, token = queue_of(pipeline), _unsent.set([])
        try:
            return _checked(queue, stock(pipeline, False), raise_on_error)
        finally:
            _unsent.reset(token)

    return execute


def _send(stock: Any) -> Any:
    """After the replies have come, following a redirect can still fail, and start all over."""

    def send(sender: Any, stack: list[Any], *args: Any, **kwargs: Any) -> Any:
        if _unsent.get() is None:
            return stock(sender, stack, *args, **kwargs)
        before = [command.result for command in stack]
        try:
            return stock(sender, stack, *args, **kwargs)
        except Exception as error:
            after = [command.result for command in stack]
            if any(old is not new for old, new in zip(before, after, strict=True)):
                _raise_if_partly_run(after, error)
            raise

    return send


def _execute_async(stock: Any) -> Any:
    async def execute(pipeline: Any, raise_on_error: bool = True, *args: Any, **kwargs: Any) -> Any:
        has_strategy = hasattr(pipeline, "cluster_client")
        client = pipeline.cluster_client if has_strategy else pipeline._client
        if not _has_sessions(client.connection_kwargs.get("connection_class")):
            return await stock(pipeline, raise_on_error, *args, **kwargs)
        _narrow_retry(pipeline)
        queue = queue_of(pipeline)
        options = [dict(command.kwargs) for command in queue]
        unsent: list[Any] = []
        token = _unsent.set(unsent)
        try:
            replies = await stock(pipeline, False, *args, **kwargs)
        finally:
            _unsent.reset(token)
        # One by one, they get the client's retries, and so find a node that has taken over.
        waiting = set(map(id, unsent))
        for index, command in enumerate(queue if waiting else ()):
            if id(command) in waiting:
                try:
                    replies[index] = await client.execute_command(*command.args, **options[index])
                except (exceptions.RedisError, exceptions.RedisClusterException) as error:
                    replies[index] = error
                    if isinstance(error, _RETRIED) or not isinstance(
                        error, exceptions.ResponseError
                    ):
                        break
        return _checked(queue, replies, raise_on_error)

    return execute


def _send_to_node(stock: Any) -> Any:
    """A node that cannot be reached fails its own commands, and not the others' too."""

    async def execute_pipeline(node: Any, commands: list[Any]) -> Any:
        if (unsent := _unsent.get()) is None:
            return await stock(node, commands)
        before = [command.result for command in commands]
        try:
            has_errors = await stock(node, commands)
        except _RETRIED as error:
            has_errors = True
            for command, old in zip(commands, before, strict=True):
                if command.result is old:
                    command.result = error
        if all(isinstance(command.result, _RETRIED) for command in commands):
            unsent.extend(commands)
        return has_errors

    return execute_pipeline
