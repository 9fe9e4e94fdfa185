"""Verdis's own exceptions."""

from __future__ import annotations

from contextvars import ContextVar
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

# Set to its `Retry` while one of redis-py's cluster clients has a call. It would send commands again
# after any connection error, so Verdis's exceptions become such errors only as they leave it.
cluster_retry: ContextVar[Any] = ContextVar("cluster_retry", default=None)


class Error(RedisError):
    """The base of Verdis's exceptions. `cause` is a stable name such as "timeout"."""

    cause: str | None

    def __init__(self, message: str, cause: str | None = None) -> None:
        self.cause = cause
        if cluster_retry.get() is None:
            show_as_outage(self)
        super().__init__(message)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # redis-py's cluster client attaches its connection, which cannot be pickled.
        state = {name: value for name, value in vars(self).items() if name != "connection"}
        kind = type(self).__bases__[0] if type(self) in _OUTAGE_KINDS.values() else type(self)
        return kind, (str(self), self.cause), state


class Unknown(Error):
    """A write may have applied, and may still.

    It is also the `ConnectionError` or `TimeoutError` that redis-py would have raised.
    """


class ReplyNotKept(Unknown, ResponseError):
    """The command ran once, but its reply could not be kept for a resend."""


class ReplyLost(ReplyNotKept):
    """A cut took the reply of a command that no script can hold, such as FCALL."""


class NotRun(Error):
    """This did not run. Earlier commands of its pipeline may have.

    In an outage it is also redis-py's `ConnectionError` or `TimeoutError`.
    """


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

_OUTAGE_KINDS: dict[tuple[type, type], type] = {
    (own, stock): type(own.__name__, (own, stock), {"__module__": __name__, "__doc__": own.__doc__})
    for own in (Unknown, NotRun, ReplyLost)
    for stock in (exceptions.ConnectionError, exceptions.TimeoutError)
}


def show_as_outage(error: Error) -> None:
    """Lets code that survives redis-py's errors in an outage survive this one too."""
    stock = exceptions.TimeoutError if error.cause == "timeout" else exceptions.ConnectionError
    if type(error) in (Unknown, ReplyLost) or (type(error) is NotRun and error.cause in OUTAGES):
        error.__class__ = _OUTAGE_KINDS[type(error), stock]


def plain_error(cause: str, message: str) -> RedisError:
    """redis-py's own error for a call that has changed nothing, which may be tried again."""
    kinds = {"timeout": exceptions.TimeoutError, "credentials": exceptions.AuthenticationError}
    return kinds.get(cause, exceptions.ConnectionError)(message)


def plain_if_unsent(error: Exception) -> Exception:
    """For the error of a call of which nothing ran. In an outage, callers expect redis-py's own."""
    if isinstance(error, NotRun) and error.cause in (*OUTAGES, "credentials"):
        return plain_error(error.cause, str(error))
    return error
