"""Counters and log records for what sessions have done about faults."""

from __future__ import annotations

import logging

from . import _core

log = logging.getLogger("verdis")


def stats() -> dict[str, int]:
    """What this process's sessions have done about faults. A MULTI block counts as one write.

    `saved_writes` had applied when they were sent again, and would have doubled. `unknown_writes`
    stayed in doubt. `unguarded_writes` ran outside a session. `lost_writes` were confirmed, and
    the server no longer has them. `replica_fallbacks` is how often writes went on without a replica.
    """
    return dict(_core.stats())


def report(conversation: _core.Conversation, server: str) -> None:
    for event in conversation.count_events(server):
        _log(server, *event)


def report_background() -> None:
    """Logs what the Rust client has counted on its thread."""
    for event in _core.take_backlog():
        _log(*event)


def _log(server: str, counter: str, writes: int, text: str) -> None:
    level = logging.INFO if counter == "saved_writes" else logging.WARNING
    line = text if server in text else f"{server}: {text}"
    log.log(level, "%s", line, extra={"server": server, "counter": counter, "writes": writes})
