"""redis-py with writes that apply once, and a true verdict for each.

`verdis.Redis` is a `redis.Redis`, so changing the import is enough. Libraries that build their
own client are reached by `verdis.install()`.
"""

from . import _version as _version  # isort: skip

from redis import exceptions
from redis.exceptions import (
    AuthenticationError,
    BusyLoadingError,
    ConnectionError,
    DataError,
    ReadOnlyError,
    RedisError,
    ResponseError,
    TimeoutError,
    WatchError,
)

from . import _core, asyncio, testing
from ._client import BlockingConnectionPool, ConnectionPool, Pipeline, Redis, Sentinel, from_url
from ._cluster import ClusterPipeline, RedisCluster
from ._connection import (
    Connection,
    SentinelManagedConnection,
    SentinelManagedSSLConnection,
    SSLConnection,
    UnixDomainSocketConnection,
)
from ._core import Entry
from ._errors import (
    AlreadyCommitted,
    Conflict,
    Error,
    Incomplete,
    NotRun,
    ReplyNotKept,
    Unknown,
    UnprotectedWarning,
)
from ._features import Marked, MarkedPipeline
from ._protect import install
from ._replay import Gap, Replay, Summary
from ._report import Operation, Report, Verdict
from ._settings import Settings
from ._transaction import Attempt, AuditRecord, Outcome, Tx

__version__ = _core.VERSION

StrictRedis = Redis

__all__ = [
    "AlreadyCommitted",
    "Attempt",
    "AuditRecord",
    "AuthenticationError",
    "BlockingConnectionPool",
    "BusyLoadingError",
    "ClusterPipeline",
    "Conflict",
    "Connection",
    "ConnectionError",
    "ConnectionPool",
    "DataError",
    "Entry",
    "Error",
    "Gap",
    "Incomplete",
    "Marked",
    "MarkedPipeline",
    "NotRun",
    "Operation",
    "Outcome",
    "Pipeline",
    "ReadOnlyError",
    "Redis",
    "RedisCluster",
    "RedisError",
    "Replay",
    "ReplyNotKept",
    "Report",
    "ResponseError",
    "SSLConnection",
    "Sentinel",
    "SentinelManagedConnection",
    "SentinelManagedSSLConnection",
    "Settings",
    "StrictRedis",
    "Summary",
    "TimeoutError",
    "Tx",
    "UnixDomainSocketConnection",
    "Unknown",
    "UnprotectedWarning",
    "Verdict",
    "WatchError",
    "asyncio",
    "exceptions",
    "from_url",
    "install",
    "testing",
]
