"""What the synchronous and asyncio pipelines share."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from redis import exceptions
from redis.client import EMPTY_RESPONSE, NEVER_DECODE

from . import _core
from ._engine import Source
from ._flow import Flow
from ._report import Command, Dialect, Report, pack, to_report
from ._session import FAULTS, cause_of
from ._version import REDIS_PY

_CHANGE_A_PIPELINE = frozenset(("WATCH", "UNWATCH", "MULTI", "EXEC", "DISCARD"))


def callbacks_for(
    pipeline: Any, connection: Any, commands: Sequence[Command], is_async: bool
) -> dict[Any, Any] | None:
    """The callback per command name, or None if redis-py must read these replies one by one."""
    names = {args[0] for args, _ in commands}
    is_special = (
        not names.isdisjoint(_CHANGE_A_PIPELINE)
        or any(not isinstance(name, str) or name.upper().startswith("HIMPORT") for name in names)
        or any(
            EMPTY_RESPONSE in options or NEVER_DECODE in options
            for _, options in commands
            if options
        )
        or getattr(connection, "_resp2_fallback", False)
    )
    callbacks = {name: pipeline.response_callbacks.get(name) for name in names}
    is_awaited = is_async and any(map(inspect.iscoroutinefunction, callbacks.values()))
    return None if is_special or is_awaited else callbacks


def take_replies(
    pipeline: Any,
    connection: Any,
    commands: Sequence[Command],
    callbacks: dict[Any, Any],
    raise_on_error: bool,
) -> list[Any]:
    """Reads a whole pipeline's replies in one step."""
    conversation = connection._conversation
    replies: list[Any] = conversation.take_all(connection._codec)
    kinds = set(map(type, replies))
    if not any(callbacks.values()) and not any(issubclass(kind, Exception) for kind in kinds):
        return replies
    has_errors = False
    for index, reply in enumerate(replies):
        if isinstance(reply, Exception):
            replies[index], has_errors = connection._error_for(conversation, reply), True
            if not isinstance(replies[index], exceptions.ResponseError):
                raise replies[index]
        else:
            args, options = commands[index]
            if (callback := callbacks[args[0]]) is not None:
                options.pop("keys", None)
                replies[index] = callback(reply, **options)
    if raise_on_error and has_errors:
        pipeline.raise_first_error(commands, replies)
    return replies


def run(pipeline: Any, is_atomic: bool, is_async: bool) -> Flow[Report]:
    source, was_watching = Source.of_pool(pipeline, is_async), pipeline.watching

    def show(report: Report) -> list[Any]:
        if was_watching and all(op.cause == "aborted" for op in report):
            raise exceptions.WatchError("Watched variable changed.")
        return report.replies()

    flow = _run(pipeline, source, is_atomic)
    return source.tracer.pipeline(pipeline.command_stack, is_atomic, flow, show)


def _run(pipeline: Any, source: Source, is_atomic: bool) -> Flow[Report]:
    commands = pipeline.command_stack
    try:
        if not commands:
            return Report("", ())
        if any(str(args[0]).upper() in _CHANGE_A_PIPELINE for args, _ in commands):
            raise exceptions.DataError("run() cannot judge a queued WATCH, MULTI, EXEC or DISCARD")
        packed = pack(source.codec, commands)
        multi, commit = (source.codec.pack([(name,)]) * is_atomic for name in ("MULTI", "EXEC"))
        try:
            if pipeline.connection is None:
                name = () if REDIS_PY >= (5, 3) else ("MULTI",)
                pipeline.connection = yield pipeline.connection_pool.get_connection(*name)
            if pipeline.scripts:
                # A script that does not load fails as its own operation.
                with suppress(exceptions.ResponseError):
                    yield pipeline.load_scripts()
            yield pipeline.connection._ready(True)
        except FAULTS as error:
            rules = _core.Rules(source.settings, False, False, 0)
            return to_report(
                _core.not_run(rules, packed, cause_of(error, True), str(error)), commands, None
            )
        conversation = yield pipeline.connection._exchange(multi + packed + commit)
        pipeline.watching = pipeline.watching and not is_atomic
        dialect = Dialect(source.codec, pipeline.response_callbacks)
        return to_report(conversation.take_report(packed, is_atomic), commands, dialect)
    finally:
        yield pipeline.reset()
