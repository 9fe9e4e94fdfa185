"""The waits of a synchronous connection, on redis-py's socket. `_async_sockets.py` has asyncio's."""

from __future__ import annotations

import atexit
import math
import selectors
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import _core
from ._clock import Clock
from ._pops import POPS
from ._session import FAULTS, Session

_READ_SIZE = 65_536
# This much fits into any socket's buffer.
_SMALL_WRITE = 4096
# For this many seconds after a sign of life, a socket is not checked before it is used.
_TRUSTED_FOR = 0.001

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _finish_background_work() -> None:
    ends = time.monotonic() + 1
    for thread in list(_threads):
        thread.join(max(ends - time.monotonic(), 0))


class Sockets(Session):
    """Reads and writes the session's socket."""

    _trusted_until = 0.0
    # The socket's timeout is not the one that redis-py gave it.
    _has_own_timeout = False

    # redis-py's.
    _sock: Any
    health_check_interval: Any
    next_health_check: Any

    def _connect(self) -> Any:
        stock: Any = super()
        if (limit := self._handshake_limit()) is None:
            return stock._connect()
        timeouts = self.socket_timeout, self.socket_connect_timeout
        self.socket_timeout, self._has_own_timeout = limit, True
        self.socket_connect_timeout = min(limit, self.socket_connect_timeout or limit)
        try:
            return stock._connect()
        finally:
            self.socket_timeout, self.socket_connect_timeout = timeouts

    def _wait_at_most(self, seconds: float | None) -> None:
        """Sets the socket's timeout. With None it is redis-py's again."""
        if self._sock is None or (seconds is None and not self._has_own_timeout):
            return
        self._has_own_timeout = seconds is not None
        timeout = self.socket_timeout if seconds is None else seconds
        self._sock.settimeout(None if timeout == math.inf else timeout)

    def can_read(self, timeout: float | None = 0) -> bool:
        conversation = self._conversation
        if conversation is None or not conversation.unanswered or self._handshakes:
            # A pool asks before each command, to notice a closed socket.
            if timeout == 0 and self._is_trusted():
                return False
            stock: Any = super()
            if stock.can_read(timeout):
                return True
            self._trusted_until = time.monotonic() + _TRUSTED_FOR
            return False
        return not conversation.is_waiting or self._sock is None or self._is_readable(timeout)

    def _is_trusted(self) -> bool:
        is_own = self._socket is self._sock is not None and not self._is_foreign
        return is_own and time.monotonic() < self._trusted_until

    def _read_unguarded(self, *args: Any, **kwargs: Any) -> Any:
        if not self._handshakes:
            self._wait_at_most(None)
        stock: Any = super()
        return stock.read_response(*args, **kwargs)

    def _adopt_socket(self) -> None:
        self._socket = self._sock

    def _in_background(self, work: Callable[[], object]) -> None:
        thread = threading.Thread(target=work, name="verdis", daemon=True)
        # No thread can start while the interpreter ends.
        with suppress(RuntimeError):
            thread.start()
            _threads.add(thread)

    def _let_background_start(self) -> None:
        """A thread needs no help."""

    def _will_be_polled(self, command: tuple[Any, ...]) -> bool:
        """Whether it is a pop from a caller of `send_command` that, unlike redis-py, may not read at once."""
        if not command or type(command[0]) is not str or command[0] not in POPS:
            return False
        return not sys._getframe(2).f_globals.get("__name__", "").startswith("redis.")

    def _has_bytes(self) -> bool:
        return self._sock is not None and self._is_readable(0)

    def _raw_socket(self) -> Any:
        return self._sock

    def _forget_inherited_socket(self) -> None:
        # Closing the child's copy does not harm the parent's.
        inherited, self._sock = self._sock, None
        if inherited is not None:
            inherited.close()

    def _note_answer(self) -> None:
        now = time.monotonic()
        self._trusted_until = now + _TRUSTED_FOR
        if self.health_check_interval:
            self.next_health_check = now + self.health_check_interval

    def _is_from_signal(self, error: Exception, started: float) -> bool:
        """A signal handler can raise the same TimeoutError as a socket does, but it need not wait."""
        if not isinstance(error, TimeoutError) or error.errno is not None:
            return False
        timeout = None if self._socket is None else self._socket.gettimeout()
        return timeout is None or time.monotonic() - started < timeout * 0.9

    def _write(self, conversation: _core.Conversation, wire: bytes, clock: Clock | None) -> None:
        if len(wire) <= _SMALL_WRITE:
            self._socket.sendall(wire)
            return
        # The timeout is for each piece, as in redis-py, and not for all of a long pipeline.
        clock, rest = clock or self._new_clock(), memoryview(wire)
        self._wait_at_most(min(clock.limit, clock.timeout or clock.limit))
        while rest:
            started = time.monotonic()
            try:
                rest = rest[self._socket.send(rest[:_READ_SIZE]) :]
            except TimeoutError as error:
                is_silence = error.errno is None and not self._is_from_signal(error, started)
                if not is_silence or not self._waits_on(clock):
                    raise
        if not conversation.is_recovering:
            clock.restart()

    def _receive(self, conversation: _core.Conversation, clock: Clock) -> Exception | None:
        """Reads once. Returns the error if the socket is lost."""
        self._wait_at_most(clock.wait_for_reply(conversation))
        started = time.monotonic()
        try:
            for push in self._feed(conversation, self._socket.recv(_READ_SIZE)):
                if handle := getattr(self._parser, "handle_push_response", None):
                    handle(self._codec.parse(push, False))
        except FAULTS as error:
            if self._is_from_signal(error, started):
                raise
            if isinstance(error, TimeoutError):
                if error.errno is None and self._waits_on(clock):
                    return None
                clock.fell_silent()
            return error
        clock.note_bytes(conversation)
        return None

    def _is_closed(self, conversation: _core.Conversation) -> bool:
        if self._socket is not self._sock or time.monotonic() <= self._trusted_until:
            return False
        error = self._receive(conversation, self._new_clock()) if self._is_readable(0) else None
        if error is not None:
            self._lose(conversation, error, False)
        return error is not None

    def _is_readable(self, timeout: float | None) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._sock, selectors.EVENT_READ)
            return bool(selector.select(timeout))
