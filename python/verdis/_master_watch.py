"""Hears of a Sentinel failover while the old master still takes writes.

redis-py asks the Sentinels only when it connects. An old master that is alive goes on confirming
writes for about ten seconds, and then throws them away.
"""

from __future__ import annotations

import functools
import logging
import os
from typing import Any

from . import _core, _flow
from ._target import Target, certificates_of, sentinels_of, unsupported

# The first command waits for the Sentinels' answer, for at most so many seconds.
_TIMEOUT = 1.0

log = logging.getLogger("verdis")

# Pools share them, since many programs make a pool for each request.
_watches: dict[tuple[Target, int], _core.MasterWatch] = {}


def glance(pool: Any) -> tuple[tuple[str, int] | None, bool]:
    """The master that the pool's Sentinels name now, and whether commands may go to it."""
    process, watch = vars(pool).get("_master_watch", (None, None))
    seen = watch and process == os.getpid() and watch.glance()
    if not seen and (watch or process != os.getpid()):
        try:
            watch = _watch_for(pool)
            seen = watch.glance()
        except Exception as error:
            watch = None
            _warn(str(error))
        pool._master_watch = (os.getpid(), watch)
    master, may_send, failure = seen or (None, True, None)
    if failure and master is None:
        _warn(failure)
    return master, may_send


def watch_of(pool: Any) -> _core.MasterWatch | None:
    """The watch that the last `glance` has used."""
    watch: _core.MasterWatch | None = vars(pool).get("_master_watch", (None, None))[1]
    return watch


@functools.lru_cache(maxsize=32)
def _warn(reason: str) -> None:
    log.warning("a failover can lose writes, since Sentinel cannot be watched: %s", reason)


def _watch_for(pool: Any) -> _core.MasterWatch:
    manager = pool.sentinel_manager
    options = manager.sentinels[0].connection_pool.connection_kwargs
    if name := unsupported(options, manager):
        raise ValueError(f"{name} is set")
    name, urls = _flow.run(sentinels_of(pool, False))
    ca, certificate = certificates_of(options)
    # The watch talks to no master, so any URL can stand for that of the master.
    target = Target(
        urls[:1],
        sentinel=(name, urls),
        timeout=_TIMEOUT,
        ca_certificate=ca,
        client_certificate=certificate,
    )
    key = (target, os.getpid())
    if (watch := _watches.get(key)) is None or watch.glance() is None:
        # Rotating credentials would otherwise leave a key behind at each turn.
        if len(_watches) >= 256:
            _watches.clear()
        watch = _watches[key] = _core.MasterWatch(_core.Engine(target))
    return watch
