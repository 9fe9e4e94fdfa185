"""Hears of a Sentinel failover while the old master still takes writes.

redis-py asks the Sentinels only when it connects. An old master that is alive goes on confirming
writes for about ten seconds, and then throws them away.
"""

from __future__ import annotations

import logging
import os
from typing import Any

from . import _core, _flow
from ._target import Target, certificates_of, sentinels_of, unsupported

log = logging.getLogger("verdis")


def watch_of(pool: Any) -> _core.MasterWatch | None:
    """The pool's watch in this process. It ends with the pool."""
    watch: _core.MasterWatch | None
    process, watch = vars(pool).get("_master_watch", (None, None))
    if process != os.getpid():
        try:
            watch = _start(pool)
        except Exception as error:
            watch = None
            log.warning("a failover can lose writes, since Sentinel cannot be watched: %s", error)
        pool._master_watch = (os.getpid(), watch)
    return watch


def _start(pool: Any) -> _core.MasterWatch:
    manager = pool.sentinel_manager
    options = manager.sentinels[0].connection_pool.connection_kwargs
    if name := unsupported(options, manager):
        raise ValueError(f"{name} is set")
    name, urls = _flow.run(sentinels_of(pool, False))
    ca, certificate = certificates_of(options)
    # The watch talks to no master, so any URL can stand for that of the master.
    target = Target(
        urls[:1], sentinel=(name, urls), ca_certificate=ca, client_certificate=certificate
    )
    return _core.MasterWatch(_core.Engine(target))
