"""redis-py with writes that apply once, and a true verdict for each.

`verdis.Redis` is a `redis.Redis`, so changing the import is enough. Libraries that build their
own client are reached by `verdis.install()`.
"""

from . import _version as _version  # isort: skip

from redis.backoff import default_backoff
from redis.credentials import CredentialProvider, UsernamePasswordCredentialProvider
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

from . import _core, asyncio, cluster, exceptions, sentinel, testing
from ._client import (
    BlockingConnectionPool,
    ConnectionPool,
    Pipeline,
    Redis,
    Sentinel,
    SentinelConnectionPool,
    from_url,
)
from ._cluster import ClusterPipeline, RedisCluster
from ._connection import (
    Connection,
    SentinelManagedConnection,
    SentinelManagedSSLConnection,
    SSLConnection,
    UnixDomainSocketConnection,
)
from ._consume import Consumer, ConsumerSummary
from ._core import Entry
from ._delivery import Gap
from ._doctor import Finding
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
from ._replay import Replay, ReplaySummary
from ._report import Operation, Report, Verdict
from ._settings import Settings
from ._stats import stats
from ._transaction import Attempt, AuditRecord, Outcome, Receipt, Tx

__version__ = _core.VERSION

StrictRedis = Redis

__all__ = [
    "AlreadyCommitted",
    "Attempt",
    "AuditRecord",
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
    "ConsumerSummary",
    "CredentialProvider",
    "DataError",
    "Entry",
    "Error",
    "Finding",
    "Gap",
    "Incomplete",
    "InvalidResponse",
    "Marked",
    "MarkedPipeline",
    "NotRun",
    "Operation",
    "OutOfMemoryError",
    "Outcome",
    "Pipeline",
    "PubSubError",
    "ReadOnlyError",
    "Receipt",
    "Redis",
    "RedisCluster",
    "RedisError",
    "Replay",
    "ReplaySummary",
    "ReplyNotKept",
    "Report",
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
    "UnprotectedWarning",
    "UsernamePasswordCredentialProvider",
    "Verdict",
    "WatchError",
    "asyncio",
    "cluster",
    "default_backoff",
    "exceptions",
    "from_url",
    "install",
    "sentinel",
    "stats",
    "testing",
]
