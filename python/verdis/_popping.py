# python/unasync.py writes this file from _async_popping.py. Do not edit it.
"""A connection's part in blocking pops: callers that watch its socket, and elements to put back."""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from typing import Any

from . import _core, _watchdog
from ._pops import NOT_PUT_BACK, PUT_BACK_FOR, PUT_BACK_PAUSE
from ._session import FAULTS
from ._sockets import Sockets

log = logging.getLogger("verdis")


class Popping(Sockets):
    # It only puts elements back, for another connection.
    _is_helper = False

    # Of the class that builds on this one.
    _drop_socket: Any
    _exchange: Any
    _ready: Any
    _settle: Any
    send_packed_command: Any

    def _send_polled_pop(self, packed: bytes, check_health: bool) -> None:
        """Goes on until the socket's next bytes mean that there is something to read."""
        watched = self._sock
        conversation = self._ready(check_health, packed)
        if conversation is None or conversation.unanswered:
            self.send_packed_command(packed, False)
            return
        conversation.set_polling("soon")
        try:
            self.send_packed_command(packed, False)
            self._settle(conversation, True)
        finally:
            conversation.set_polling("no")
        self._pop_overdue_at = time.monotonic() + conversation.block_time + self._new_clock().limit
        _watchdog.watch(self, self._raw_socket())
        # A caller that had no socket yet takes the new one.
        if watched is not None:
            self._leave_unwatched_socket(watched)

    def _settle_polled_pop(self, conversation: _core.Conversation) -> None:
        # It is None if the caller was woken by a socket that has been closed since.
        watched, self._pop_overdue_at = self._sock, None
        conversation.set_polling("woken" if self._has_bytes() else "no")
        try:
            self._settle(conversation)
        finally:
            conversation.set_polling("no")
        self._leave_unwatched_socket(watched)

    def _leave_unwatched_socket(self, watched: Any) -> None:
        """kombu watches a new socket only if it has found the connection closed."""
        conversation = self._conversation
        if self._sock is not watched and conversation is not None:
            self._drop_socket()
            if conversation.is_waiting:
                self._socket = None
                conversation.lost("closed", "its caller watches another socket")

    def _start_put_backs(self, conversation: _core.Conversation) -> None:
        if not self._is_helper and (jobs := conversation.take_put_backs()) is not None:
            setup = self._setup(conversation)
            self._in_background(lambda: self._put_back(jobs, setup))

    def _put_back(self, jobs: _core.PutBacks, setup: list[bytes]) -> None:
        ends, attempts = time.monotonic() + PUT_BACK_FOR, 0
        left: _core.PutBacks | None = jobs
        while left is not None and time.monotonic() < ends:
            helper = self._new_helper(attempts)
            try:
                with suppress(*FAULTS):
                    left = helper._put_back_once(left, setup)
            finally:
                helper.disconnect()
            attempts += 1
            time.sleep(0 if left is None else PUT_BACK_PAUSE)
        if left is not None:
            log.warning("%s: %s", self._server(), NOT_PUT_BACK)

    def _new_helper(self, attempts: int) -> Any:
        """A connection like this one, without what the application's own subclass adds."""
        kinds = [kind for kind in type(self).__mro__ if issubclass(kind, Popping)]
        kind = [kind for kind in kinds if hasattr(kind, "on_connect")][-1]
        args, kwargs = self._arguments
        helper = kind(*args, **kwargs, settings=self.settings)
        helper._is_helper, helper._remap = True, self._remap
        # While a cluster node is away, its peers know who took over.
        if self._peers and attempts % 2:
            helper.host, helper.port = self._peers[attempts // 2 % len(self._peers)]
        return helper

    def _put_back_once(self, jobs: _core.PutBacks, setup: list[bytes]) -> _core.PutBacks | None:
        """Returns what must be tried again."""
        for command in setup:
            (self._exchange(command)).take(self._codec, True)
        conversation: _core.Conversation = self._ready(False)
        conversation.put_back(jobs)
        self._settle(conversation)
        return conversation.take_put_backs()
