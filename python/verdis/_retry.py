"""Keeps redis-py's `retry` from sending again what may have applied."""

from __future__ import annotations

import weakref
from typing import Any

from redis import exceptions

from ._errors import Error

# A session raises these only when no write of the call can have run.
HARMLESS = (exceptions.ConnectionError, exceptions.TimeoutError, OSError)


class _CarefulRetry:
    """Stands in for a `Retry` that was told to catch more, as by `retry_on_error=[RedisError]`."""

    def __init__(self, retry: Any, connection: Any) -> None:
        self._retry, self._connection = retry, weakref.ref(connection)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_retry"), name)

    def call_with_retry(self, do: Any, fail: Any, *args: Any, **kwargs: Any) -> Any:
        def fail_or_stop(error: Exception, *details: Any, **named: Any) -> Any:
            talk = getattr(self._connection(), "_talk", None)
            may_have_applied = talk is not None and talk.may_have_applied
            if isinstance(error, Error) or (may_have_applied and not isinstance(error, HARMLESS)):
                raise error
            return fail(error, *details, **named)

        return self._retry.call_with_retry(do, fail_or_stop, *args, **kwargs)


class GuardsRetry:
    """Checks a connection's `retry` whenever it is set. Without `__get__`, reading it is free."""

    def __set__(self, connection: Any, retry: Any) -> None:
        caught = getattr(retry, "_supported_errors", (Exception,))
        if not isinstance(retry, _CarefulRetry) and not all(
            issubclass(kind, HARMLESS) for kind in caught
        ):
            retry = _CarefulRetry(retry, connection)
        vars(connection)["retry"] = retry
