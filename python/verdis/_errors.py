"""Verdis's own exceptions. No retry layer takes one of them for a reason to send again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from redis.exceptions import RedisError, ResponseError

if TYPE_CHECKING:
    from ._consume import ConsumerSummary
    from ._replay import Summary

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

    summary: Summary | ConsumerSummary | None = None


class UnprotectedWarning(RuntimeWarning):
    """Commands go to the server without a session, so a lost reply can double them."""
