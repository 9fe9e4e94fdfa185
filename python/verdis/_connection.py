"""Synchronous connections with a session."""

from __future__ import annotations

import math
import os
import selectors
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis
import redis.sentinel
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from . import _core
from ._clock import Clock
from ._master_watch import glance
from ._retry import HARMLESS
from ._session import FAILOVER_PAUSE, FAULTS, Address, Session, joined

_READ_SIZE = 65_536
# This much fits into any socket's buffer.
_SMALL_WRITE = 4096
# For this many seconds after a sign of life, a socket is not checked before it is used.
_TRUSTED_FOR = 0.001
_NO_RETRY = Retry(NoBackoff(), 0)


def _is_from_signal(error: Exception, line: Any, started: float) -> bool:
    """A signal handler can raise the same TimeoutError as a socket does, but it need not wait."""
    if not isinstance(error, TimeoutError) or error.errno is not None:
        return False
    timeout = None if line is None else line.gettimeout()
    return timeout is None or time.monotonic() - started < timeout * 0.9


class Protected(Session):
    """Moves a session's bytes over redis-py's socket."""

    _trusted_until = 0.0
    # The socket's timeout is not the one that redis-py gave it.
    _has_own_timeout = False

    # redis-py's.
    _sock: Any
    check_health: Any
    health_check_interval: Any
    next_health_check: Any

    def connect(self) -> None:
        # Pools call this for each new borrower, who must get nothing of the last one's.
        if not self._handshakes and not self._is_mending:
            self._check_process()
            if self._talk is not None and self._talk.unanswered:
                self.disconnect()
            if self._is_deserted:
                self._tidy()
                if self._sock is None:
                    self._forget_state()
        if self._sock is None:
            stock: Any = super()
            # After a move, an error would hide the reply of the call that has just run.
            is_moving, self._is_moving = self._is_moving, False
            with suppress(*HARMLESS if is_moving else ()):
                self._persist(stock.connect)

    def connect_to(self, address: Address) -> None:
        stock: Any = super()
        stock.connect_to(self._newest_master(address))

    def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
        stock: Any = super()
        self._handshake(lambda: stock.connect_check_health(*args, **kwargs))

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

    def disconnect(self, *args: Any, **kwargs: Any) -> None:
        self._note_disconnect()
        stock: Any = super()
        stock.disconnect(*args, **kwargs)

    def send_command(self, *args: Any, **kwargs: Any) -> None:
        self.send_packed_command(self._codec.pack((args,)), kwargs.get("check_health", True))

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        packed = joined(command)
        if self._is_deserted:
            self._skip_late_unwatch(packed)
        talk = None if self._handshakes else self._ready(check_health, packed)
        try:
            if talk is not None and self._push(talk, packed):
                self._flush(talk, None)
                return
        except BaseException:
            self.disconnect()
            raise
        self._pass_by(packed)
        if not self._handshakes:
            self._wait_at_most(None)
        stock: Any = super()
        stock.send_packed_command([packed], check_health and self._handshakes > 0)

    def can_read(self, timeout: float | None = 0) -> bool:
        talk = self._talk
        if talk is None or not talk.unanswered or self._handshakes:
            # A pool asks before each command, to notice a closed socket.
            if timeout == 0 and self._is_trusted():
                return False
            stock: Any = super()
            if stock.can_read(timeout):
                return True
            self._trusted_until = time.monotonic() + _TRUSTED_FOR
            return False
        return not talk.is_waiting or self._sock is None or self._is_readable(timeout)

    def read_response(self, disable_decoding: bool = False, *args: Any, **kwargs: Any) -> Any:
        talk = self._talk
        if talk is None or not talk.unanswered or self._handshakes:
            if not self._handshakes:
                self._wait_at_most(None)
            stock: Any = super()
            return stock.read_response(disable_decoding, *args, **kwargs)
        if not talk.is_settled or talk.has_events:
            self._settle(talk)
        if talk.failure is not None:
            self._raise_if_harmless(talk)
        reply = talk.take(self._codec, disable_decoding)
        if isinstance(reply, Exception):
            reply = self._error_for(talk, reply)
            try:
                raise reply
            finally:
                del reply
        return reply

    def _is_trusted(self) -> bool:
        is_own = self._line is self._sock is not None and not self._is_foreign
        return is_own and time.monotonic() < self._trusted_until

    def _exchange(self, packed: bytes) -> _core.Talk:
        """Sends commands, and waits until each has its reply or never will."""
        self.send_packed_command(packed)
        if self._talk is None or not self._talk.unanswered:
            self.disconnect()
            raise exceptions.DataError("these commands cannot go through a session")
        self._settle(self._talk)
        return self._talk

    def _raise_if_harmless(self, talk: _core.Talk) -> None:
        if (error := self._harmless_failure(talk)) is not None:
            # A caller that reads on must hear the same, and not wait for replies that never come.
            self.disconnect()
            raise error

    def _check_process(self) -> None:
        if self._process != os.getpid():
            # The parent goes on with this socket and this session. Closing a copy harms neither.
            inherited, self._sock = self._sock, None
            if inherited is not None:
                inherited.close()
            self._go_home()
            self._start_afresh()

    def _tidy(self) -> None:
        if self._talk is not None and self._talk.is_waiting:
            self.disconnect()
        self._desert()

    def _ready(self, check_health: bool, packed: bytes = b"") -> _core.Talk | None:
        """The talk that the next commands go through, or None if they go without."""
        if self._process != os.getpid():
            self._check_process()
        if self._is_deserted:
            self._tidy()
        talk = self._talk
        if talk is None or not talk.unanswered:
            if self._sock is None:
                # A WATCH that was on the old socket must end as a conflict, so it is not forgotten.
                if talk is None or not talk.is_in_transaction:
                    self.connect()
                    self._forget_state()
            else:
                if check_health and self.health_check_interval:
                    self.check_health()
                if talk is not None and time.monotonic() > self._trusted_until:
                    self._notice_closing(talk)
            # A subscriber may already be reading, and would take the answer to a greeting.
            if self._talk is None and not self._is_foreign and not _core.is_foreign(packed):
                self._persist(self._greet)
        return None if self._is_foreign or self._is_sentinel else self._talk

    def _handshake(self, steps: Callable[[], object]) -> None:
        self._handshakes += 1
        try:
            steps()
        finally:
            self._handshakes -= 1

    def _persist(self, steps: Callable[[], object]) -> None:
        """Repeats a handshake while the server is away."""
        started, outer = time.monotonic(), self._handshake_clock
        self._handshake_clock = outer or self._new_clock()
        try:
            while True:
                try:
                    self._wait_at_most(self._handshake_limit())
                    self._handshake(steps)
                except (exceptions.ConnectionError, exceptions.TimeoutError) as error:
                    if (pause := self._pause_after(error, started)) is None:
                        raise
                    time.sleep(pause)
                    if not self.settings.deadline:
                        self._handshake_clock.restart()
                else:
                    return self._note_connected()
        finally:
            self._handshake_clock = outer
            if outer is None:
                self._wait_at_most(None)

    def _greet(self) -> None:
        self.connect()
        if self._meet(self._ask("HELLO")):
            self._meet_peers(self._ask("CLUSTER", "SLOTS"))
        self._start_talk()
        self._line = self._sock

    def _ask(self, *command: str) -> Any:
        self.send_command(*command, check_health=False)
        try:
            return self.read_response()
        except (exceptions.ResponseError, exceptions.AuthenticationError):
            return []

    def _settle(self, talk: _core.Talk) -> None:
        clock = self._new_clock()
        try:
            if talk.is_waiting:
                self._receive(talk, clock)
            while not talk.is_settled:
                self._flush(talk, clock)
                if talk.is_waiting:
                    self._receive(talk, clock)
        except BaseException:
            self.disconnect()
            self._desert()
            raise
        if talk.has_events:
            self._end_call(talk, clock)
        self._failed_connects, self._trusted_until = 0, time.monotonic() + _TRUSTED_FOR
        if self._home is not None and not talk.is_in_transaction:
            self._drop_socket()
            self._go_home()
        if self.health_check_interval:
            self.next_health_check = time.monotonic() + self.health_check_interval

    def _flush(self, talk: _core.Talk, clock: Clock | None) -> None:
        """Sends what can go now, on a new socket if the last one is gone."""
        is_connecting, started = False, time.monotonic()
        try:
            if not talk.is_waiting:
                if clock is not None and talk.is_riding_out:
                    time.sleep(self._pause_or_give_up(talk, clock))
                    if talk.is_settled or clock.is_over:
                        return
                if self._follows_sentinel:
                    self._heed_failover(clock or self._new_clock())
                wanted = talk.wanted_elsewhere
                if wanted is not None or self._line is None or self._line is not self._sock:
                    is_connecting = True
                    self._mend(talk, wanted, clock or self._new_clock())
                    is_connecting = False
            if wire := talk.output():
                started = time.monotonic()
                self._write(talk, wire, clock)
        except FAULTS as error:
            if not is_connecting and _is_from_signal(error, self._line, started):
                raise
            self._cut(talk, error, is_connecting)

    def _write(self, talk: _core.Talk, wire: bytes, clock: Clock | None) -> None:
        if len(wire) <= _SMALL_WRITE:
            self._line.sendall(wire)
            return
        # The timeout is for each piece, as in redis-py, and not for all of a long pipeline.
        clock, rest = clock or self._new_clock(), memoryview(wire)
        self._wait_at_most(min(clock.limit, clock.timeout or clock.limit))
        while rest:
            started = time.monotonic()
            try:
                rest = rest[self._line.send(rest[:_READ_SIZE]) :]
            except TimeoutError as error:
                is_silence = error.errno is None and not _is_from_signal(error, self._line, started)
                if not is_silence or not self._waits_on(clock):
                    raise
        if not talk.is_riding_out:
            clock.restart()

    def _heed_failover(self, clock: Clock) -> None:
        """Waits while a replica is being promoted, and leaves a master that has been replaced."""
        master, may_send = glance(self._sentinel_pool())
        while not may_send:
            if clock.is_over:
                raise exceptions.TimeoutError("a failover is under way")
            time.sleep(FAILOVER_PAUSE)
            master, may_send = glance(self._sentinel_pool())
        if master is not None and master != (self.host, self.port):
            self._drop_socket()

    def _receive(self, talk: _core.Talk, clock: Clock) -> None:
        self._wait_at_most(clock.wait_for_reply(talk))
        started = time.monotonic()
        try:
            for push in self._feed(talk, self._line.recv(_READ_SIZE)):
                if handle := getattr(self._parser, "handle_push_response", None):
                    handle(self._codec.parse(push, False))
        except FAULTS as error:
            if _is_from_signal(error, self._line, started):
                raise
            if isinstance(error, TimeoutError):
                if error.errno is None and self._waits_on(clock):
                    return
                clock.fell_silent()
            self._cut(talk, error, False)
        else:
            if not talk.is_riding_out:
                clock.restart()

    def _notice_closing(self, talk: _core.Talk) -> None:
        """A write into a socket that the server has closed would be in doubt for no reason."""
        if not self._is_foreign and self._line is self._sock is not None and self._is_readable(0):
            self._receive(talk, self._new_clock())

    def _is_readable(self, timeout: float | None) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._sock, selectors.EVENT_READ)
            return bool(selector.select(timeout))

    def _cut(self, talk: _core.Talk, error: Exception, is_connecting: bool) -> None:
        self._drop_socket()
        self._lose(talk, error, is_connecting)

    def _drop_socket(self) -> None:
        self._is_mending = True
        try:
            self.disconnect()
        finally:
            self._is_mending = False

    def _mend(self, talk: _core.Talk, wanted: str | None, clock: Clock) -> None:
        """Puts the talk on a socket that is set up as its last one was."""
        if wanted is not None:
            self._drop_socket()
        # The call has its own clock, which redis-py's retries would multiply.
        retry, self.retry, self._is_mending = self.retry, _NO_RETRY, True
        self._handshake_clock = clock
        try:
            if self._sock is None:
                self._choose_server(talk, wanted)
                self.connect()
            self._wait_at_most(self._handshake_limit())
            self._handshake(lambda: self._repeat(self._setup(talk)))
        finally:
            self.retry, self._is_mending, self._handshake_clock = retry, False, None
        talk.leave()
        self._line = self._sock

    def _repeat(self, commands: list[bytes]) -> None:
        for command in commands:
            self.send_packed_command(command, False)
            self.read_response()


class Connection(Protected, redis.Connection):
    """A TCP connection whose writes apply once. It fits any pool as `connection_class`."""


class SSLConnection(Protected, redis.SSLConnection):
    """A TLS connection whose writes apply once."""


class UnixDomainSocketConnection(Protected, redis.UnixDomainSocketConnection):
    """A Unix socket connection whose writes apply once."""


class SentinelManagedConnection(Protected, redis.sentinel.SentinelManagedConnection):
    """A connection whose writes apply once, and follow the master that Sentinel names."""


class SentinelManagedSSLConnection(Protected, redis.sentinel.SentinelManagedSSLConnection):
    """`SentinelManagedConnection` over TLS."""
