"""What can be set about sessions and receipts."""

from dataclasses import dataclass, field
from datetime import timedelta


def seconds(name: str, duration: object) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not isinstance(duration, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {type(duration).__name__}")
    return duration


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Give it as `settings=` to a client, a pool, a connection or `install()`."""

    deadline: float | None = None
    """For how many seconds a call may go without progress. By default the client's timeout and
    retries decide, and without a timeout it is 10."""
    wait_replicas: int | None = None
    """How many replicas must have a write before it is confirmed. By default all that the master
    has. With 0 nothing waits, and a failover can lose confirmed writes."""
    receipt_prefix: str = "verdis:"
    """What the names of session keys and receipts start with."""
    allow_at_most_once: bool = False
    """Where scripts are denied, send each write bare and never again, in place of failing."""
    receipt_ttl: float = 86_400.0
    """For how many seconds a `once` id is remembered."""
    key_salt: bytes = field(default=b"", repr=False)
    """Mixed into the key ids of log records."""
    assume_no_eviction: bool = False
    """The server never fills up. Without this, ids are refused under an `allkeys-*` policy."""
    sharded: bool = False
    """The address spreads keys over shards, as Dragonfly does, so treat it as a Cluster with one
    node. This changes the names of Verdis's keys: give it to every client of the database."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "receipt_ttl", seconds("receipt_ttl", self.receipt_ttl))
        if self.deadline is not None:
            object.__setattr__(self, "deadline", seconds("deadline", self.deadline))
        for name, kind in (
            ("receipt_prefix", str),
            ("key_salt", bytes),
            ("allow_at_most_once", bool),
            ("sharded", bool),
        ):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be of the type {kind.__name__}")
        if self.wait_replicas is not None and type(self.wait_replicas) is not int:
            raise TypeError("wait_replicas must be a whole number, or None for all replicas")
        if not 0 <= (self.wait_replicas or 0) <= 1000:
            raise ValueError("wait_replicas must be between 0 and 1,000")
        if not 0 <= (self.deadline or 0) <= 21_600:
            raise ValueError("the deadline must be between 0 and 21,600 seconds")
        if not 0.1 <= self.receipt_ttl <= 3650 * 86_400:
            raise ValueError("receipt_ttl must be between 0.1 seconds and 10 years")
        if "{" in self.receipt_prefix or "}" in self.receipt_prefix:
            raise ValueError("receipt_prefix must not hold braces, which would choose its slot")


def checked(settings: Settings) -> Settings:
    if not isinstance(settings, Settings):
        raise TypeError("settings must be a verdis.Settings")
    return settings
