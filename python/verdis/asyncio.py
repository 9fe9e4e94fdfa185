"""`redis.asyncio` with writes that apply once."""

from ._async_client import (
    BlockingConnectionPool,
    ConnectionPool,
    Pipeline,
    Redis,
    Sentinel,
    from_url,
)
from ._async_connection import (
    Connection,
    SentinelManagedConnection,
    SentinelManagedSSLConnection,
    SSLConnection,
    UnixDomainSocketConnection,
)
from ._cluster import AsyncClusterPipeline as ClusterPipeline
from ._cluster import AsyncRedisCluster as RedisCluster
from ._features import AsyncMarked as Marked
from ._features import AsyncMarkedPipeline as MarkedPipeline
from ._replay import AsyncReplay as Replay
from ._transaction import AsyncTx as Tx

StrictRedis = Redis

__all__ = [
    "BlockingConnectionPool",
    "ClusterPipeline",
    "Connection",
    "ConnectionPool",
    "Marked",
    "MarkedPipeline",
    "Pipeline",
    "Redis",
    "RedisCluster",
    "Replay",
    "SSLConnection",
    "Sentinel",
    "SentinelManagedConnection",
    "SentinelManagedSSLConnection",
    "StrictRedis",
    "Tx",
    "UnixDomainSocketConnection",
    "from_url",
]
