"""The waits of an asyncio connection, on redis-py's streams. `_sockets.py` has the synchronous ones."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from redis import exceptions

from . import _core
from ._clock import Clock
from ._session import FAULTS, Session

T = TypeVar("T")

_READ_SIZE = 65_536
_inherited: list[object] = []
# The event loop does not keep its tasks alive.
_tasks: set[asyncio.Task[None]] = set()


class Sockets(Session):
    """Reads and writes the session's socket."""

    _task: asyncio.Task[None] | None = None

    # redis-py's.
    _reader: Any
    _writer: Any
    disconnect: Any
    health_check_interval: Any
    next_health_check: Any

    async def _connect(self) -> None:
        stock: Any = super()
        await self._in_time(stock._connect())

    def _wait_at_most(self, seconds: float | None) -> None:
        """A stream has no timeout to set. Each wait has its own."""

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

    async def _read_unguarded(self, *args: Any, **kwargs: Any) -> Any:
        stock: Any = super()
        reading = stock.read_response(*args, **kwargs)
        is_own = self._handshakes and not self._has_subscribed
        return await (self._in_time(reading) if is_own else reading)

    def _adopt_socket(self) -> None:
        self._socket, self._socket_reader = self._writer, self._reader

    def _in_background(self, work: Callable[[], Awaitable[object]]) -> None:
        async def run() -> None:
            try:
                await work()
            except asyncio.CancelledError:
                # The loop is ending, and waits for this.
                with suppress(TimeoutError):
                    await asyncio.wait_for(work(), 1)

        self._task = asyncio.get_running_loop().create_task(run())
        _tasks.add(self._task)
        self._task.add_done_callback(_tasks.discard)

    async def _let_background_start(self) -> None:
        """A loop that is cancelling its tasks would not wait for a new one."""
        if self._task is not None:
            task, self._task = self._task, None
            await asyncio.wait([task], timeout=0.25)

    def _will_be_polled(self, command: tuple[Any, ...]) -> bool:
        """Nobody watches a stream's socket."""
        return False

    def _has_bytes(self) -> bool:
        return False

    def _raw_socket(self) -> Any:
        return self._writer and self._writer.get_extra_info("socket")

    def _forget_inherited_socket(self) -> None:
        # Closing the stream would take it out of the parent's event loop too, so it is kept from
        # the garbage collector.
        _inherited.append(self._writer)
        self._reader = self._writer = None

    def _note_answer(self) -> None:
        if self.health_check_interval:
            self.next_health_check = asyncio.get_running_loop().time() + self.health_check_interval

    def _is_from_signal(self, error: Exception, started: float) -> bool:
        """A write does not wait, so no signal handler's TimeoutError can pass for its own."""
        return False

    def _write(self, conversation: _core.Conversation, wire: bytes, clock: Clock | None) -> None:
        """The transport keeps what the socket does not take, and sends it while replies are awaited."""
        if self._socket.is_closing():
            raise ConnectionResetError("Connection closed before the write.")
        self._socket.write(wire)

    async def _receive(self, conversation: _core.Conversation, clock: Clock) -> Exception | None:
        """Reads once. Returns the error if the socket is lost."""
        wait = clock.wait_for_reply(conversation) or self.socket_timeout
        unsent = self._socket.transport.get_write_buffer_size()
        timer = asyncio.timeout(None if wait == math.inf else wait)
        try:
            async with timer:
                data = await self._socket_reader.read(_READ_SIZE)
            for push in self._feed(conversation, data):
                if handle := getattr(self._parser, "handle_push_response", None):
                    await handle(self._codec.parse(push, False))
        except FAULTS as error:
            if isinstance(error, TimeoutError) and error.errno is None and not timer.expired():
                # A signal handler has raised it.
                raise
            # A long request that is still leaving is no silence.
            if not timer.expired() or self._socket.transport.get_write_buffer_size() >= unsent:
                if timer.expired():
                    if clock.is_patient and await asyncio.to_thread(self._waits_on, clock):
                        return None
                    clock.fell_silent()
                return error
        clock.note_bytes(conversation)
        return None

    def _is_closed(self, conversation: _core.Conversation) -> bool:
        return self._writer is not None and (self._reader.at_eof() or self._writer.is_closing())
