"""Keeps redis-py's `retry` from sending again what may have applied, and from outlasting a deadline."""

from __future__ import annotations

import time
import weakref
from typing import Any

from redis import exceptions

from ._errors import Error

# Unless they are Verdis's own, a session raises these only when no write of the call can have run.
HARMLESS = (exceptions.ConnectionError, exceptions.TimeoutError)


def forbid_retry(error: Exception) -> Exception:
    vars(error)["_may_retry"] = False
    return error


def allow_retry(error: Exception) -> Exception:
    """For an error of Verdis's own after which the session will recognise a retry."""
    vars(error)["_may_retry"] = True
    return error


class _CarefulRetry:
    """Stands in for a connection's `Retry`."""

    def __init__(self, retry: Any, connection: Any) -> None:
        self._retry, self._connection = retry, weakref.ref(connection)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_retry"), name)

    def __eq__(self, other: object) -> bool:
        return bool(self._retry == getattr(other, "_retry", other))

    def __hash__(self) -> int:
        return hash(self._retry)

    def call_with_retry(self, do: Any, fail: Any, *args: Any, **kwargs: Any) -> Any:
        failures: list[tuple[float, Exception]] = []

        def fail_or_stop(error: Exception, *details: Any, **named: Any) -> Any:
            failures.append((time.monotonic(), error))
            must_stop = self._must_stop(error, failures[-1][0] - failures[0][0])
            if must_stop or 0 <= self._retry._retries < len(failures):
                # A later try's error says nothing about what an earlier one has written.
                doubts = (earlier for _, earlier in failures if isinstance(earlier, Error))
                if (doubt := next(doubts, None)) is not None and isinstance(error, HARMLESS):
                    raise error if isinstance(error, Error) else doubt
                if must_stop:
                    raise error
            return fail(error, *details, **named)

        return self._retry.call_with_retry(do, fail_or_stop, *args, **kwargs)

    def _must_stop(self, error: Exception, elapsed: float) -> bool:
        connection = self._connection()
        if connection is None:
            return False
        if connection._handshakes:
            return bool(connection._is_handshake_overdue(error))
        if (may_retry := vars(error).get("_may_retry")) is not None:
            return not may_retry
        if isinstance(error, HARMLESS) and not isinstance(error, Error):
            deadline = connection.settings.deadline
            return bool(deadline and elapsed >= deadline and not connection._has_subscribed)
        conversation = connection._conversation
        if conversation is None or connection._is_foreign:
            return False
        # A session raises no builtin error. That is a signal handler's, and can come at any moment.
        is_builtin = not isinstance(error, exceptions.RedisError)
        return is_builtin or isinstance(error, Error) or bool(conversation.may_have_applied)


class GuardsRetry:
    """Wraps a connection's `retry` whenever it is set. Without `__get__`, reading it is free."""

    def __set__(self, connection: Any, retry: Any) -> None:
        stock = retry._retry if isinstance(retry, _CarefulRetry) else retry
        vars(connection)["retry"] = _CarefulRetry(stock, connection)
