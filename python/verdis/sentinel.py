"""`redis.sentinel` with writes that apply once."""

from redis.sentinel import MasterNotFoundError, SlaveNotFoundError

from ._client import Sentinel, SentinelConnectionPool
from ._connection import SentinelManagedConnection, SentinelManagedSSLConnection

__all__ = [
    "MasterNotFoundError",
    "Sentinel",
    "SentinelConnectionPool",
    "SentinelManagedConnection",
    "SentinelManagedSSLConnection",
    "SlaveNotFoundError",
]
