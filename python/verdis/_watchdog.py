"""Ends the sockets on which a caller would otherwise wait for ever.

kombu sends a pop, and then watches the socket outside any call. So only another thread can tell it
that the link is dead, or that a frozen master has been replaced.
"""

from __future__ import annotations

import os
import selectors
import socket
import ssl
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from ._master_watch import glance
from ._probe import Probe

# Seconds between two rounds.
_PAUSE = 0.25

_Sockets = weakref.WeakKeyDictionary[Any, tuple[Any, Any]]
# By process, each connection's socket and where that leads.
_sockets: dict[int, _Sockets] = {}


def watch(connection: Any, raw_socket: Any) -> None:
    if (sockets := _sockets.get(os.getpid())) is None:
        sockets = _sockets[os.getpid()] = weakref.WeakKeyDictionary()
        threading.Thread(target=_run, args=(sockets,), name="verdis", daemon=True).start()
    if raw_socket is not None:
        sockets[connection] = raw_socket, connection._address()


def _run(sockets: _Sockets) -> None:
    while True:
        time.sleep(_PAUSE)
        for reference in sockets.keyrefs():
            # A pool can be gone before its connection, and a socket closed at any moment. A
            # conversation that another thread is using raises RuntimeError.
            with suppress(ReferenceError, OSError, ValueError, RuntimeError):
                _check(reference(), sockets)


def _check(connection: Any, sockets: _Sockets) -> None:
    if connection is None or (entry := sockets.get(connection)) is None:
        return
    raw_socket, address = entry
    if _is_replaced(connection, address) or _is_dead(connection, raw_socket, address):
        # TLS's own shutdown would take its state away from the thread that reads.
        kind = socket.socket if isinstance(raw_socket, ssl.SSLSocket) else type(raw_socket)
        kind.shutdown(raw_socket, socket.SHUT_RDWR)


def _is_replaced(connection: Any, address: Any) -> bool:
    pool, conversation = connection._sentinel_pool(), connection._conversation
    is_waiting = connection._is_foreign or (conversation is not None and conversation.unanswered)
    if not is_waiting or not getattr(pool, "is_master", False):
        return False
    return glance(pool)[0] not in (None, address)


def _is_dead(connection: Any, raw_socket: Any, address: Any) -> bool:
    overdue_at = connection._pop_overdue_at
    if overdue_at is None or time.monotonic() < overdue_at:
        return False
    with selectors.DefaultSelector() as selector:
        selector.register(raw_socket, selectors.EVENT_READ)
        if selector.select(0):
            return False
        if Probe(address, _PAUSE).finds_server_stalled():
            connection._pop_overdue_at = time.monotonic() + connection._new_clock().limit
            return False
        return not selector.select(_PAUSE) and connection._pop_overdue_at == overdue_at
