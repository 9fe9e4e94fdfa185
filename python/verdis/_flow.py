"""Steps that are written once, and run with or without asyncio.

A flow is a generator. It yields a `Task` to get that task's next event, and the result of any
call that might be awaitable to get its value.
"""

from __future__ import annotations

import asyncio
import inspect
import socket
from collections.abc import Generator
from typing import Any, Self, TypeVar

from . import _core
from ._errors import Unknown
from ._stats import report_background

T = TypeVar("T")
Flow = Generator[Any, Any, T]


class Task:
    """Work on Rust's background thread. Leaving its `with` block cancels it."""

    def __init__(self, started: tuple[_core.Task, int]) -> None:
        self._task, descriptor = started
        self._bell = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, fileno=descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._task.cancel()
        self._bell.close()

    def answer(self, kind: str, data: bytes = b"", text: str | None = None) -> None:
        self._task.answer(kind, data, text)

    def wait(self) -> tuple[str, Any]:
        self._bell.setblocking(True)
        self._bell.recv(1)
        return self._take()

    async def wait_async(self) -> tuple[str, Any]:
        self._bell.setblocking(False)
        await asyncio.get_running_loop().sock_recv(self._bell, 1)
        return self._take()

    def _take(self) -> tuple[str, Any]:
        event = self._task.take()
        report_background()
        if event is None:
            raise Unknown("the background work broke off", "cancelled")
        return event


def resolve(step: Any) -> Any:
    if isinstance(step, Task):
        return step.wait()
    if inspect.isawaitable(step):
        getattr(step, "close", lambda: None)()
        raise TypeError("an async function or connection needs a client from verdis.asyncio")
    return step


async def resolve_async(step: Any) -> Any:
    if isinstance(step, Task):
        return await step.wait_async()
    return await step if inspect.isawaitable(step) else step


def run(flow: Flow[T]) -> T:
    resume, value = flow.send, None
    while True:
        try:
            step = resume(value)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, value = flow.send, resolve(step)
        except BaseException as error:
            resume, value = flow.throw, error


async def run_async(flow: Flow[T]) -> T:
    resume, value = flow.send, None
    while True:
        try:
            step = resume(value)
        except StopIteration as end:
            result: T = end.value
            return result
        try:
            resume, value = flow.send, await resolve_async(step)
        except BaseException as error:
            resume, value = flow.throw, error
