"""asyncio connections with a session."""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import redis.asyncio
import redis.asyncio.sentinel
from redis import exceptions
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from . import _core
from ._clock import Clock
from ._master_watch import glance
from ._retry import HARMLESS
from ._session import FAILOVER_PAUSE, FAULTS, Address, Session, joined

T = TypeVar("T")

_READ_SIZE = 65_536
_NO_RETRY = Retry(NoBackoff(), 0)
_inherited: list[object] = []


class Protected(Session):
    """Moves a session's bytes over redis-py's streams."""

    _reader: Any
    _writer: Any
    check_health: Any
    health_check_interval: Any
    next_health_check: Any

    async def connect(self) -> None:
        # Pools call this for each new borrower, who must get nothing of the last one's.
        if not self._handshakes and not self._is_mending:
            self._check_process()
            if self._talk is not None and self._talk.unanswered:
                await self.disconnect(nowait=True)
            if self._is_deserted:
                await self._tidy()
                if self._writer is None:
                    self._forget_state()
        if self._writer is None:
            stock: Any = super()
            # After a move, an error would hide the reply of the call that has just run.
            is_moving, self._is_moving = self._is_moving, False
            with suppress(*HARMLESS if is_moving else ()):
                await self._persist(stock.connect)

    async def connect_to(self, address: Address) -> None:
        stock: Any = super()
        await stock.connect_to(self._newest_master(address))

    async def connect_check_health(self, *args: Any, **kwargs: Any) -> None:
        stock: Any = super()
        await self._handshake(lambda: stock.connect_check_health(*args, **kwargs))

    async def _connect(self) -> None:
        stock: Any = super()
        await self._in_time(stock._connect())

    async def disconnect(self, *args: Any, **kwargs: Any) -> None:
        self._note_disconnect()
        stock: Any = super()
        await stock.disconnect(*args, **kwargs)

    async def send_command(self, *args: Any, **kwargs: Any) -> None:
        await self.send_packed_command(self._codec.pack((args,)), kwargs.get("check_health", True))

    async def send_packed_command(self, command: Any, check_health: bool = True) -> None:
        packed = joined(command)
        if self._is_deserted:
            self._skip_late_unwatch(packed)
        talk = None if self._handshakes else await self._ready(check_health, packed)
        try:
            if talk is not None and self._push(talk, packed):
                await self._flush(talk, None)
                return
        except BaseException:
            await self.disconnect(nowait=True)
            raise
        self._pass_by(packed)
        stock: Any = super()
        await stock.send_packed_command([packed], check_health and self._handshakes > 0)

    async def read_response(self, disable_decoding: bool = False, *args: Any, **kwargs: Any) -> Any:
        talk = self._talk
        if talk is None or not talk.unanswered or self._handshakes:
            stock: Any = super()
            reading = stock.read_response(disable_decoding, *args, **kwargs)
            is_own = self._handshakes and not self._has_subscribed
            return await (self._in_time(reading) if is_own else reading)
        if not talk.is_settled or talk.has_events:
            await self._settle(talk)
        if talk.failure is not None:
            await self._raise_if_harmless(talk)
        reply = talk.take(self._codec, disable_decoding)
        if isinstance(reply, Exception):
            reply = self._error_for(talk, reply)
            try:
                raise reply
            finally:
                del reply
        return reply

    async def _exchange(self, packed: bytes) -> _core.Talk:
        """Sends commands, and waits until each has its reply or never will."""
        await self.send_packed_command(packed)
        if self._talk is None or not self._talk.unanswered:
            await self.disconnect(nowait=True)
            raise exceptions.DataError("these commands cannot go through a session")
        await self._settle(self._talk)
        return self._talk

    async def _raise_if_harmless(self, talk: _core.Talk) -> None:
        if (error := self._harmless_failure(talk)) is not None:
            # A caller that reads on must hear the same, and not wait for replies that never come.
            await self.disconnect(nowait=True)
            raise error

    def _check_process(self) -> None:
        if self._process != os.getpid():
            # The parent goes on with this socket and this session. Closing the stream would take it
            # out of the parent's event loop too, so it is kept from the garbage collector.
            _inherited.append(self._writer)
            self._reader = self._writer = None
            self._go_home()
            self._start_afresh()

    async def _tidy(self) -> None:
        if self._talk is not None and self._talk.is_waiting:
            await self.disconnect(nowait=True)
        self._desert()

    async def _ready(self, check_health: bool, packed: bytes = b"") -> _core.Talk | None:
        """The talk that the next commands go through, or None if they go without."""
        if self._process != os.getpid():
            self._check_process()
        if self._is_deserted:
            await self._tidy()
        talk = self._talk
        if talk is None or not talk.unanswered:
            if self._writer is None:
                # A WATCH that was on the old socket must end as a conflict, so it is not forgotten.
                if talk is None or not talk.is_in_transaction:
                    await self.connect()
                    self._forget_state()
            else:
                if check_health and self.health_check_interval:
                    await self.check_health()
                # A write into a connection that is already closed would be in doubt for no reason.
                if talk is not None and not self._is_foreign and self._is_closed():
                    await self._drop_socket()
            # A subscriber may already be reading, and would take the answer to a greeting.
            if self._talk is None and not self._is_foreign and not _core.is_foreign(packed):
                await self._persist(self._greet)
        return None if self._is_foreign or self._is_sentinel else self._talk

    async def _handshake(self, steps: Callable[[], Awaitable[object]]) -> None:
        self._handshakes += 1
        try:
            await steps()
        finally:
            self._handshakes -= 1

    async def _in_time(self, step: Awaitable[T]) -> T:
        """Ends a step of a handshake with its clock, even if redis-py has no timeout."""
        if (limit := self._handshake_limit()) is None:
            return await step
        try:
            async with asyncio.timeout(limit) as timer:
                return await step
        except TimeoutError:
            if not timer.expired():
                raise
            await self.disconnect(nowait=True)
            raise exceptions.TimeoutError(f"Timeout connecting to {self._server()}") from None

    async def _persist(self, steps: Callable[[], Awaitable[object]]) -> None:
        """Repeats a handshake while the server is away."""
        started, outer = time.monotonic(), self._handshake_clock
        self._handshake_clock = clock = outer or self._new_clock()
        try:
            while True:
                try:
                    await self._handshake(steps)
                except (exceptions.ConnectionError, exceptions.TimeoutError) as error:
                    if (pause := self._pause_after(error, started)) is None:
                        raise
                    await asyncio.sleep(pause)
                    if not self.settings.deadline:
                        clock.restart()
                else:
                    return self._note_connected()
        finally:
            if outer is None:
                self._handshake_clock = None

    async def _greet(self) -> None:
        await self.connect()
        if self._meet(await self._ask("HELLO")):
            self._meet_peers(await self._ask("CLUSTER", "SLOTS"))
        self._start_talk()
        self._line, self._line_reader = self._writer, self._reader

    async def _ask(self, *command: str) -> Any:
        await self.send_command(*command, check_health=False)
        try:
            return await self.read_response()
        except (exceptions.ResponseError, exceptions.AuthenticationError):
            return []

    async def _settle(self, talk: _core.Talk) -> None:
        clock = self._new_clock()
        try:
            while not talk.is_settled:
                await self._flush(talk, clock)
                if talk.is_waiting:
                    await self._receive(talk, clock)
        except BaseException:
            try:
                await self.disconnect(nowait=True)
            finally:
                self._desert()
            raise
        if talk.has_events:
            self._end_call(talk, clock)
        self._failed_connects = 0
        if self._home is not None and not talk.is_in_transaction:
            await self._drop_socket()
            self._go_home()
        if self.health_check_interval:
            self.next_health_check = asyncio.get_running_loop().time() + self.health_check_interval

    async def _flush(self, talk: _core.Talk, clock: Clock | None) -> None:
        """Sends what can go now, on a new socket if the last one is gone."""
        is_connecting = False
        try:
            if not talk.is_waiting:
                if clock is not None and talk.is_riding_out:
                    await asyncio.sleep(self._pause_or_give_up(talk, clock))
                    if talk.is_settled or clock.is_over:
                        return
                if self._follows_sentinel:
                    await self._heed_failover(clock or self._new_clock())
                wanted = talk.wanted_elsewhere
                if wanted is not None or self._line is None or self._line is not self._writer:
                    is_connecting = True
                    await self._mend(talk, wanted, clock or self._new_clock())
                    is_connecting = False
            if wire := talk.output():
                self._write(wire)
        except FAULTS as error:
            await self._cut(talk, error, is_connecting)

    async def _heed_failover(self, clock: Clock) -> None:
        """Waits while a replica is being promoted, and leaves a master that has been replaced."""
        master, may_send = glance(self._sentinel_pool())
        while not may_send:
            if clock.is_over:
                raise exceptions.TimeoutError("a failover is under way")
            await asyncio.sleep(FAILOVER_PAUSE)
            master, may_send = glance(self._sentinel_pool())
        if master is not None and master != (self.host, self.port):
            await self._drop_socket()

    async def _receive(self, talk: _core.Talk, clock: Clock) -> None:
        wait = clock.wait_for_reply(talk) or self.socket_timeout
        unsent = self._line.transport.get_write_buffer_size()
        timer = asyncio.timeout(None if wait == math.inf else wait)
        try:
            async with timer:
                data = await self._line_reader.read(_READ_SIZE)
            for push in self._feed(talk, data):
                if handle := getattr(self._parser, "handle_push_response", None):
                    await handle(self._codec.parse(push, False))
        except FAULTS as error:
            if isinstance(error, TimeoutError) and error.errno is None and not timer.expired():
                # A signal handler has raised it.
                raise
            # A long request that is still leaving is no silence.
            if not timer.expired() or self._line.transport.get_write_buffer_size() >= unsent:
                if timer.expired():
                    if clock.is_patient and await asyncio.to_thread(self._waits_on, clock):
                        return None
                    clock.fell_silent()
                return await self._cut(talk, error, False)
        if not talk.is_riding_out:
            clock.restart()

    def _is_closed(self) -> bool:
        return self._writer is not None and (self._reader.at_eof() or self._writer.is_closing())

    def _write(self, wire: bytes) -> None:
        """The transport keeps what the socket does not take, and sends it while replies are awaited."""
        if self._line.is_closing():
            raise ConnectionResetError("Connection closed before the write.")
        self._line.write(wire)

    async def _cut(self, talk: _core.Talk, error: Exception, is_connecting: bool) -> None:
        await self._drop_socket()
        self._lose(talk, error, is_connecting)

    async def _drop_socket(self) -> None:
        self._is_mending = True
        try:
            await self.disconnect(nowait=True)
        finally:
            self._is_mending = False

    async def _mend(self, talk: _core.Talk, wanted: str | None, clock: Clock) -> None:
        """Puts the talk on a socket that is set up as its last one was."""
        if wanted is not None:
            await self._drop_socket()
        # The call has its own clock, which redis-py's retries would multiply.
        retry, self.retry, self._is_mending = self.retry, _NO_RETRY, True
        self._handshake_clock = clock
        try:
            if self._writer is None:
                self._choose_server(talk, wanted)
                await self.connect()
            await self._handshake(lambda: self._repeat(self._setup(talk)))
        finally:
            self.retry, self._is_mending, self._handshake_clock = retry, False, None
        talk.leave()
        self._line, self._line_reader = self._writer, self._reader

    async def _repeat(self, commands: list[bytes]) -> None:
        for command in commands:
            await self.send_packed_command(command, False)
            await self.read_response()


class Connection(Protected, redis.asyncio.Connection):
    """A TCP connection whose writes apply once. It fits any pool as `connection_class`."""


class SSLConnection(Protected, redis.asyncio.SSLConnection):
    """A TLS connection whose writes apply once."""


class UnixDomainSocketConnection(Protected, redis.asyncio.UnixDomainSocketConnection):
    """A Unix socket connection whose writes apply once."""


class SentinelManagedConnection(Protected, redis.asyncio.sentinel.SentinelManagedConnection):
    """A connection whose writes apply once, and follow the master that Sentinel names."""


class SentinelManagedSSLConnection(Protected, redis.asyncio.sentinel.SentinelManagedSSLConnection):
    """`SentinelManagedConnection` over TLS."""
