"""`redis.asyncio` with writes that apply once."""

from redis.backoff import default_backoff
from redis.exceptions import (
    AuthenticationError,
    AuthenticationWrongNumberOfArgsError,
    BusyLoadingError,
    ChildDeadlockedError,
    ConnectionError,
    DataError,
    InvalidResponse,
    OutOfMemoryError,
    PubSubError,
    ReadOnlyError,
    RedisError,
    ResponseError,
    TimeoutError,
    WatchError,
)

from ._async_client import (
    BlockingConnectionPool,
    ConnectionPool,
    Pipeline,
    Redis,
    Sentinel,
    SentinelConnectionPool,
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
from ._consume import AsyncConsumer as Consumer
from ._errors import AlreadyCommitted, Conflict, Error, Incomplete, NotRun, ReplyNotKept, Unknown
from ._features import AsyncMarked as Marked
from ._features import AsyncMarkedPipeline as MarkedPipeline
from ._replay import AsyncReplay as Replay
from ._report import Verdict
from ._settings import Settings
from ._transaction import AsyncTx as Tx

StrictRedis = Redis

__all__ = [
    "AlreadyCommitted",
    "AuthenticationError",
    "AuthenticationWrongNumberOfArgsError",
    "BlockingConnectionPool",
    "BusyLoadingError",
    "ChildDeadlockedError",
    "ClusterPipeline",
    "Conflict",
    "Connection",
    "ConnectionError",
    "ConnectionPool",
    "Consumer",
    "DataError",
    "Error",
    "Incomplete",
    "InvalidResponse",
    "Marked",
    "MarkedPipeline",
    "NotRun",
    "OutOfMemoryError",
    "Pipeline",
    "PubSubError",
    "ReadOnlyError",
    "Redis",
    "RedisCluster",
    "RedisError",
    "Replay",
    "ReplyNotKept",
    "ResponseError",
    "SSLConnection",
    "Sentinel",
    "SentinelConnectionPool",
    "SentinelManagedConnection",
    "SentinelManagedSSLConnection",
    "Settings",
    "StrictRedis",
    "TimeoutError",
    "Tx",
    "UnixDomainSocketConnection",
    "Unknown",
    "Verdict",
    "WatchError",
    "default_backoff",
    "from_url",
]
