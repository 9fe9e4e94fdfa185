# python/unasync.py writes this file from _async_connection.py. Do not edit it.
"""Connections with a session."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis
import redis.sentinel
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from . import _core, _watchdog
from ._clock import Clock
from ._master_watch import glance, watch_of
from ._popping import Popping
from ._pops import watchers_of
from ._retry import HARMLESS
from ._session import FAILOVER_PAUSE, FAULTS, Address, joined

_NO_RETRY = Retry(NoBackoff(), 0)


class Protected(Popping):
    """Takes the place of redis-py's sending and reading, and reconnects in the middle of a call."""

    # redis-py's.
    check_health: Any

    def connect(self) -> None:
        # Pools call this for each new borrower, who must get nothing of the last one's.
        if not self._handshakes and not self._is_reconnecting:
            self._check_process()
            if self._conversation is not None and self._conversation.unanswered:
                self.disconnect()
            if self._is_abandoned:
                self._clean_up_abandoned()
                if self._sock is None:
                    self._forget_state()
        if self._sock is None:
            stock: Any = super()
            # After a move, an error would hide the reply of the call that has just run.
            is_moving, self._is_moving = self._is_moving, False
            with suppress(*HARMLESS if is_moving else ()):
                self._retry_handshake(stock.connect)

    def connect_to(self, address: Address) -> None:
        stock: Any = super()
        stock.connect_to(self._newest_master(address))
        if self._sentinel_pool().is_master:
            _watchdog.watch(self, self._raw_socket())

    def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
        stock: Any = super()
        self._handshake(lambda: stock.connect_check_health(*args, **kwargs))

    def disconnect(self, *args: Any, **kwargs: Any) -> None:
        self._note_disconnect()
        stock: Any = super()
        stock.disconnect(*args, **kwargs)

    def send_command(self, *args: Any, **kwargs: Any) -> None:
        packed, check_health = self._codec.pack((args,)), kwargs.get("check_health", True)
        if self._will_be_polled(args):
            return self._send_polled_pop(packed, check_health)
        self.send_packed_command(packed, check_health)

    def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        packed = joined(command)
        if self._is_abandoned:
            self._skip_late_unwatch(packed)
        conversation = None if self._handshakes else self._ready(check_health, packed)
        try:
            if conversation is not None and self._push(conversation, packed):
                self._flush(conversation, None)
                return
        except BaseException:
            self.disconnect()
            raise
        self._note_unguarded(packed)
        if not self._handshakes:
            self._wait_at_most(None)
        stock: Any = super()
        stock.send_packed_command([packed], check_health and self._handshakes > 0)

    def read_response(self, disable_decoding: bool = False, *args: Any, **kwargs: Any) -> Any:
        conversation = self._conversation
        if conversation is None or not conversation.unanswered or self._handshakes:
            return self._read_unguarded(disable_decoding, *args, **kwargs)
        if self._pop_overdue_at is not None:
            self._settle_polled_pop(conversation)
        elif not conversation.is_settled or conversation.has_events:
            self._settle(conversation)
        if conversation.failure is not None:
            self._raise_if_harmless(conversation)
        reply = conversation.take(self._codec, disable_decoding)
        if isinstance(reply, Exception):
            reply = self._error_for(conversation, reply)
            try:
                raise reply
            finally:
                del reply
        return reply

    def _exchange(self, packed: bytes) -> _core.Conversation:
        """Sends commands, and waits until each has its reply or never will."""
        self.send_packed_command(packed)
        if self._conversation is None or not self._conversation.unanswered:
            self.disconnect()
            raise exceptions.DataError("these commands cannot go through a session")
        self._settle(self._conversation)
        return self._conversation

    def _raise_if_harmless(self, conversation: _core.Conversation) -> None:
        if (error := self._harmless_failure(conversation)) is not None:
            # A caller that reads on must hear the same, and not wait for replies that never come.
            self.disconnect()
            raise error

    def _check_process(self) -> None:
        if self._process != os.getpid():
            # The parent goes on with this socket and this session.
            self._forget_inherited_socket()
            self._return_to_own_node()
            self._reset_session()

    def _clean_up_abandoned(self) -> None:
        if self._conversation is not None and self._conversation.is_waiting:
            self.disconnect()
        self._abandon()

    def _ready(self, check_health: bool, packed: bytes = b"") -> _core.Conversation | None:
        """The conversation that the next commands go through, or None if they go without."""
        if self._process != os.getpid():
            self._check_process()
        if self._is_abandoned:
            self._clean_up_abandoned()
        conversation = self._conversation
        if conversation is None or not conversation.unanswered:
            if self._sock is None:
                # A WATCH that was on the old socket must end as a conflict, so it is not forgotten.
                if conversation is None or not conversation.is_in_transaction:
                    self.connect()
                    self._forget_state()
            else:
                if check_health and self.health_check_interval:
                    self.check_health()
                # A write into a connection that is already closed would be in doubt for no reason.
                if (
                    conversation is not None
                    and not self._is_foreign
                    and self._is_closed(conversation)
                ):
                    self._drop_socket()
            # A subscriber may already be reading, and would take the answer to a greeting.
            if self._conversation is None and not self._is_foreign and not _core.is_foreign(packed):
                self._retry_handshake(self._start_session)
        return None if self._is_foreign or self._is_sentinel else self._conversation

    def _handshake(self, steps: Callable[[], object]) -> None:
        self._handshakes += 1
        try:
            steps()
        finally:
            self._handshakes -= 1

    def _retry_handshake(self, steps: Callable[[], object]) -> None:
        """Repeats a handshake while the server is away."""
        started, outer = time.monotonic(), self._handshake_clock
        self._handshake_clock = clock = outer or self._new_clock()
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
                        clock.restart()
                else:
                    return self._note_connected()
        finally:
            if outer is None:
                self._handshake_clock = None
                self._wait_at_most(None)

    def _start_session(self) -> None:
        self.connect()
        if self._read_hello(self._ask("HELLO")):
            self._read_slots(self._ask("CLUSTER", "SLOTS"))
        self._start_conversation()
        self._adopt_socket()

    def _ask(self, *command: str) -> Any:
        self.send_command(*command, check_health=False)
        try:
            return self.read_response()
        except (exceptions.ResponseError, exceptions.AuthenticationError):
            return []

    def _settle(self, conversation: _core.Conversation, until_parked: bool = False) -> None:
        clock, self._is_settling = self._new_clock(), True
        try:
            while True:
                if until_parked and conversation.is_pop_parked:
                    return
                if (
                    conversation.is_waiting
                    and (error := self._receive(conversation, clock)) is not None
                ):
                    clock.note_cut(conversation)
                    self._cut(conversation, error, False)
                if conversation.is_settled:
                    break
                self._flush(conversation, clock)
        except BaseException:
            try:
                self.disconnect()
            finally:
                self._abandon()
            self._let_background_start()
            raise
        finally:
            self._is_settling = False
        if conversation.has_events:
            self._end_call(conversation, clock)
        self._failed_connects = 0
        self._note_answer()
        if self._own_node is not None and not conversation.is_in_transaction:
            self._drop_socket()
            self._return_to_own_node()

    def _flush(self, conversation: _core.Conversation, clock: Clock | None) -> None:
        """Sends what can go now, on a new socket if the last one is gone."""
        is_connecting, started = False, time.monotonic()
        try:
            if not conversation.is_waiting:
                if clock is not None and conversation.is_recovering:
                    time.sleep(self._pause_or_give_up(conversation, clock))
                    if conversation.is_settled or clock.is_over:
                        return
                if self._follows_sentinel:
                    self._follow_failover(clock or self._new_clock())
                wanted = conversation.wanted_elsewhere
                if wanted is not None or self._socket is None or self._socket is not self._sock:
                    is_connecting = True
                    self._reconnect(conversation, wanted, clock or self._new_clock())
                    is_connecting = False
                if self._follows_sentinel:
                    conversation.follow(watch_of(self._sentinel_pool()), self.host, int(self.port))
            if conversation.lacks_watcher:
                conversation.watch_with(watchers_of(self, self._arguments[1]))
            if wire := conversation.output():
                started = time.monotonic()
                self._write(conversation, wire, clock)
        except FAULTS as error:
            if not is_connecting and self._is_from_signal(error, started):
                raise
            self._cut(conversation, error, is_connecting)

    def _follow_failover(self, clock: Clock) -> None:
        """Waits while a replica is being promoted, and leaves a master that has been replaced."""
        master, may_send = glance(self._sentinel_pool())
        while not may_send:
            if clock.is_over:
                raise exceptions.TimeoutError("a failover is under way")
            time.sleep(FAILOVER_PAUSE)
            master, may_send = glance(self._sentinel_pool())
        if master is not None and master != (self.host, self.port):
            self._drop_socket()

    def _cut(self, conversation: _core.Conversation, error: Exception, is_connecting: bool) -> None:
        self._drop_socket()
        self._lose(conversation, error, is_connecting)

    def _drop_socket(self) -> None:
        self._is_reconnecting = True
        try:
            self.disconnect()
        finally:
            self._is_reconnecting = False

    def _reconnect(
        self, conversation: _core.Conversation, wanted: str | None, clock: Clock
    ) -> None:
        """Puts the conversation on a socket that is set up as its last one was."""
        if wanted is not None:
            self._drop_socket()
        # The call has its own clock, which redis-py's retries would multiply.
        retry, self.retry, self._is_reconnecting = self.retry, _NO_RETRY, True
        self._handshake_clock = clock
        try:
            if self._sock is None:
                self._choose_server(conversation, wanted)
                self.connect()
            self._wait_at_most(self._handshake_limit())
            self._handshake(lambda: self._run_setup(self._setup(conversation)))
        finally:
            self.retry, self._is_reconnecting, self._handshake_clock = retry, False, None
        conversation.leave()
        self._adopt_socket()

    def _run_setup(self, commands: list[bytes]) -> None:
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
