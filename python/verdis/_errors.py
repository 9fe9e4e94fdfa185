"""Verdis's own exceptions. redis-py takes none of them for a reason to send again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from redis import exceptions
from redis.exceptions import RedisError, ResponseError

if TYPE_CHECKING:
    from ._consume import ConsumerSummary
    from ._replay import ReplaySummary

__all__ = [
    "AlreadyCommitted",
    "Conflict",
    "Error",
    "Incomplete",
    "NotRun",
    "ReplyNotKept",
    "Unknown",
    "UnprotectedWarning",
]


class Error(RedisError):
    """The base of Verdis's exceptions. `cause` is a stable name such as "timeout"."""

    cause: str | None

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # redis-py's cluster client attaches its connection, which cannot be pickled.
        return type(self), self.args, {k: v for k, v in vars(self).items() if k != "connection"}


class Unknown(Error):
    """A write may have applied, and may still. Sending it again could double it."""


class ReplyNotKept(Unknown, ResponseError):
    """The command ran, but its reply was too large to keep for a resend."""


class NotRun(Error):
    """This did not run. Earlier commands of its pipeline may have."""


class Conflict(NotRun):
    """Watched keys kept changing until the transaction's attempts were used up."""


class AlreadyCommitted(Error):
    """Another call has committed a transaction with this id, so this one wrote nothing."""


class Incomplete(Error):
    """A replay or consumer left work undone. `summary` says how far it got, if it started."""

    summary: ReplaySummary | ConsumerSummary | None = None


class UnprotectedWarning(RuntimeWarning):
    """Commands go to the server without a session, so a lost reply can double them."""


# The causes that mean that the server is away, or was for a moment.
OUTAGES = frozenset(("unreachable", "closed", "timeout", "protocol", "pool_exhausted"))


def plain_error(cause: str, message: str) -> RedisError:
    """redis-py's own error for a call that has changed nothing, which may be tried again."""
    kinds = {"timeout": exceptions.TimeoutError, "credentials": exceptions.AuthenticationError}
    return kinds.get(cause, exceptions.ConnectionError)(message)


def plain_if_unsent(error: Exception) -> Exception:
    """For the error of a call of which nothing ran. In an outage, callers expect redis-py's own."""
    if isinstance(error, NotRun) and error.cause in (*OUTAGES, "credentials"):
        return plain_error(error.cause, str(error))
    return error
