"""What replays and consumers share: their options, and what a handler's exception means."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import IntEnum
from typing import Any, TypedDict

import redis

from ._core import Entry, Stop
from ._engine import Source
from ._errors import Error

Handler = Callable[[Entry], object]
DeadLetter = Callable[[Entry, Exception], object]
Names = str | bytes | Iterable[str | bytes]

# A page ends early after this many seconds, so that a slow handler's progress is saved.
PAGE_SECONDS = 0.2
# So many exceptions are kept for the dead letter.
_MAX_FAILURES = 1000

log = logging.getLogger("verdis")


@dataclass(frozen=True)
class Gap:
    """Entries between these two ids are, or may be, missing from `stream`."""

    after: str
    before: str
    is_certain: bool
    is_replaced: bool
    """Whether the stream was deleted, or another took its name."""
    stream: str | bytes


class Mark(IntEnum):
    """What became of an entry, as Rust is told."""

    DELIVERED = 0
    DUPLICATE = 1
    ENTRY_FAULT = 2
    UNCLEAR = 3
    OUTAGE = 4


def fault_of(error: Exception) -> Mark:
    """Whose fault an exception is. Database drivers share the names of theirs, but no classes."""
    names = {kind.__name__ for kind in type(error).__mro__}
    is_refusal = isinstance(error, redis.ReadOnlyError | redis.OutOfMemoryError)
    if is_refusal or names & {"ConnectionError", "TimeoutError", "OperationalError"}:
        return Mark.OUTAGE
    if isinstance(error, ValueError | KeyError) or names & {"IntegrityError", "DataError"}:
        return Mark.ENTRY_FAULT
    return Mark.UNCLEAR


class Failures:
    """The handler's latest exceptions. An entry can reach the dead letter long after it failed."""

    def __init__(self) -> None:
        self.last: Exception | None = None
        self._by_key: dict[str, Exception] = {}

    def note(self, entry: Entry, error: Exception) -> str:
        """Returns the cause for Rust's messages, without the text, which may hold values."""
        self.last = self._by_key[entry.idempotency_key] = error
        if len(self._by_key) > _MAX_FAILURES:
            del self._by_key[next(iter(self._by_key))]
        return f"the handler raised {type(error).__name__}"

    def take(self, entry: Entry, why: str) -> Exception:
        error = self._by_key.pop(entry.idempotency_key, None)
        return Error(why, "sink") if error is None else error


class SharedOptions(TypedDict, total=False):
    where: Mapping[Any, Any]
    filter: str | None
    source: str | None
    key_fields: Sequence[str | bytes]
    allow_gap: bool
    outage_after: int | None
    limit: int | None
    rate: int | None


@dataclass(kw_only=True)
class Plan:
    """The settings as Rust reads them."""

    streams: list[bytes]
    where: list[tuple[bytes, bytes]]
    key_fields: list[bytes]
    filter: str | None = None
    source: str | None = None
    allow_gap: bool = False
    outage_after: int | None = None
    limit: int | None = None
    rate: int | None = None
    dead_letter: DeadLetter | None = None
    has_db: bool = False
    templates: list[str] | None = None
    copy: tuple[bytes, bool] | None = None


class Reader:
    """The base of replays and consumers."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._forget_stop()

    def stop(self) -> None:
        """Ends the run after the entry in progress. It is safe in a signal handler or a thread."""
        self._stop.request()
        self._is_stopping = True

    def _forget_stop(self) -> None:
        self._stop, self._is_stopping = Stop(), False

    def _encode(self, value: Any) -> bytes:
        return bytes(self._source.encoder.encode(value))

    def _choices(self, streams: Names, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options as a plan takes them: durations in seconds, and names as bytes."""

        def each(names: Names) -> list[bytes]:
            return list(map(self._encode, [names] if isinstance(names, str | bytes) else names))

        choices = {
            name: value.total_seconds() if isinstance(value, timedelta) else value
            for name, value in options.items()
        }
        return choices | {
            "streams": each(streams),
            "key_fields": each(options.get("key_fields", ())),
            "where": [tuple(each(pair)) for pair in dict(options.get("where", {})).items()],
        }

    def _with_gaps(self, summary: dict[str, Any]) -> dict[str, Any]:
        decode = self._source.encoder.decode
        gaps = [
            Gap(after, before, is_certain, is_replaced, decode(stream))
            for after, before, is_certain, is_replaced, stream in summary["gaps"]
        ]
        return summary | {"gaps": gaps}

    def _check(self, handler: Handler | None) -> None:
        if not self._source.is_async and inspect.iscoroutinefunction(handler):
            raise TypeError("an async handler needs a client from verdis.asyncio")
