"""What blocking pops need besides their own connection."""

from __future__ import annotations

import functools
import logging
import os
from typing import Any

from . import _core
from ._target import Target, certificates_of, unsupported, url_of

POPS = frozenset(
    ("BLPOP", "BRPOP", "BLMOVE", "BRPOPLPUSH", "BLMPOP", "BZPOPMIN", "BZPOPMAX", "BZMPOP")
)
# For how many seconds an element is tried to be put back, and the pause between two attempts.
PUT_BACK_FOR = 300.0
PUT_BACK_PAUSE = 0.2
NOT_PUT_BACK = "an element that was popped for a caller who has gone may not have been put back"

log = logging.getLogger("verdis")


def watchers_of(connection: Any, options: dict[str, Any]) -> _core.Watchers | None:
    """None if the Rust client cannot connect as this connection does, so that pops must poll."""
    provider = options.get("credential_provider")
    if unsupported(options, None):
        return None
    place = {} if "path" in options else {"host": connection.host, "port": connection.port}
    try:
        login = (options.get("username"), options.get("password"))
        login = provider.get_credentials() if provider else login
        url = url_of(type(connection), {**options, **place, "db": 0}, login)
        ca, certificate = certificates_of(options)
        return _watchers(
            Target((url,), ca_certificate=ca, client_certificate=certificate), os.getpid()
        )
    except Exception as error:
        log.debug("blocking pops poll, since their keys cannot be watched: %s", error)
        return None


@functools.lru_cache(maxsize=64)
def _watchers(target: Target, process: int) -> _core.Watchers:
    return _core.Watchers(_core.Engine(target))
