"""What replays and consumers share: their options, and what a handler's exception means."""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from types import SimpleNamespace
from typing import Any, Generic, TypedDict, TypeVar

import redis

from . import _flow
from ._core import Entry, Stop, is_outage_code
from ._engine import Source
from ._errors import OUTAGES, Error
from ._flow import Flow
from ._settings import seconds

Handler = Callable[[Entry], object]
DeadLetter = Callable[[Entry, Exception], object]
Names = str | bytes | Iterable[str | bytes]

# A page ends early after this many seconds, so that a slow handler's progress is saved.
PAGE_SECONDS = 0.2
# So many exceptions are kept for the dead letter.
_MAX_FAILURES = 1000
_DURATIONS = ("claim_after", "give_up_after", "lateness", "remember_keys")
_TEXTS = ("consumer", "event_time", "filter", "job", "source", "tz")
# redis-py takes the code off the errors that have a class of their own.
_CODES = {
    "AskError": "ASK",
    "ClusterError": "CLUSTERDOWN",
    "MovedError": "MOVED",
    "NoPermissionError": "NOPERM",
    "NoScriptError": "NOSCRIPT",
    "OutOfMemoryError": "OOM",
    "ReadOnlyError": "READONLY",
    "SlotNotCoveredError": "CLUSTERDOWN",
    "TryAgainError": "TRYAGAIN",
}
_CODE = re.compile(
    r"(?:Command # \d+ .* of pipeline caused error: (?:\(['\"])?)?([A-Z]+)\b", re.DOTALL
)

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
    is_refusal = any(map(is_outage_code, _codes_of(error, names)))
    is_refusal |= isinstance(error, Error) and error.cause in OUTAGES
    if is_refusal or names & {"ConnectionError", "TimeoutError", "OperationalError"}:
        return Mark.OUTAGE
    if isinstance(error, ValueError | KeyError) or names & {"IntegrityError", "DataError"}:
        return Mark.ENTRY_FAULT
    if isinstance(error, redis.ResponseError) and not isinstance(error, Error):
        return Mark.ENTRY_FAULT
    return Mark.UNCLEAR


def _codes_of(error: Exception, classes: set[str]) -> list[str]:
    """The codes that the server may have given for this error."""
    if isinstance(error, Error):
        # Verdis's messages quote the server's code, and no values.
        return re.findall(r"\b[A-Z]+\b", str(error))
    codes = [_CODES[name] for name in classes & _CODES.keys()]
    if isinstance(error, redis.ResponseError) and (found := _CODE.match(str(error))):
        codes.append(found[1])
    return codes


def outcome_of(handler: Handler, entry: Entry) -> object:
    """Calls the handler. What it returns may have to be awaited."""
    result = handler(entry)
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the handler is a generator, so it has not run")
    return result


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
    optional: Sequence[str | bytes]
    allow_gap: bool
    outage_after: int | None
    limit: int | None
    rate: int | None
    dead_letter: DeadLetter | None


@dataclass(frozen=True)
class Figures:
    """What the summaries of a replay and of a consumer share."""

    delivered: int
    duplicates: int
    filtered: int
    failed: int
    gaps: list[Gap]
    gap_count: int
    outages: int
    outage: str | None
    """What a follower or a consumer is waiting out."""
    absent_fields: list[str]
    """The fields and paths that an option names, and that no entry had."""
    waiting: int | None
    """How many entries are left, if the server can tell."""
    lag: float
    """The oldest unfinished entry's age in seconds. Without `follow`, a replay counts to its end."""


Summary = TypeVar("Summary", bound=Figures)
# Every option as Rust reads it, with None for one that was not given.
Plan = SimpleNamespace


class Reader(Generic[Summary]):
    """The base of replays and consumers."""

    summary: Summary | None = None
    """What the run has done so far."""
    _options: dict[str, Any]

    def __init__(self, source: Source) -> None:
        self._source = source
        self._forget_stop()

    def stop(self) -> None:
        """Ends the run after the entry in progress. It is safe in a signal handler or a thread."""
        self._stop.request()
        self._is_stopping = True

    def _run(self, handler: Handler | None, db: Any = None, **sink: Any) -> Flow[Summary]:
        """Without a handler, `sink` names one on the server."""
        raise NotImplementedError

    def _plan(self, **sink: Any) -> Plan:
        return Plan(**self._options, **dict.fromkeys(("database", "templates", "copy")) | sink)

    def _forget_stop(self) -> None:
        self._stop, self._is_stopping = Stop(), False

    def _encode(self, value: Any) -> bytes:
        return bytes(self._source.encoder.encode(value))

    def _choices(self, streams: Names, options: Mapping[str, Any], known: Any) -> dict[str, Any]:
        """The options as a plan takes them: durations in seconds, and names as bytes."""

        def each(names: Names) -> list[bytes]:
            return list(map(self._encode, [names] if isinstance(names, str | bytes) else names))

        choices = {name: value for name, value in options.items() if value is not None}
        if unknown := options.keys() - known.__annotations__.keys():
            raise TypeError(
                f"there is no option {min(unknown)}; there are {', '.join(sorted(known.__annotations__))}"
            )
        for name, value in choices.items():
            if name in _DURATIONS:
                choices[name] = seconds(name, value)
            elif name in _TEXTS and not isinstance(value, str):
                raise TypeError(f"{name} must be text, not {type(value).__name__}")
        if not callable(choices.get("dead_letter", print)):
            hint = "; for a stream, give dead_letter_stream" * (
                "dead_letter_stream" in known.__annotations__
            )
            raise TypeError(f"dead_letter must be a function of the entry and its exception{hint}")
        if not isinstance(where := choices.get("where", {}), Mapping):
            raise TypeError("where must be a dict of fields and their values")
        return {
            **dict.fromkeys(known.__annotations__),
            **choices,
            "streams": each(streams),
            "key_fields": each(choices.get("key_fields", ())),
            "optional": each(choices.get("optional", ())),
            "where": [tuple(each(pair)) for pair in where.items()],
        }

    def _with_gaps(self, summary: dict[str, Any]) -> dict[str, Any]:
        decode = self._source.encoder.decode
        gaps = [
            Gap(after, before, is_certain, is_replaced, decode(stream))
            for after, before, is_certain, is_replaced, stream in summary["gaps"]
        ]
        return summary | {"gaps": gaps}

    def _check(self, handler: Handler | None) -> None:
        if inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
            raise TypeError("the handler is a generator, so it would not run")
        if not self._source.is_async and inspect.iscoroutinefunction(handler):
            raise TypeError("an async handler needs a client from verdis.asyncio")


class BlockingReader(Reader[Summary]):
    def run(self, handler: Handler, *, db: Any = None) -> Summary:
        """Calls `handler` for each entry, at least once. An exception means that the entry failed.

        With `db`, a sqlite3 or psycopg connection, what the handler writes there happens exactly
        once, however many consumers share a group. The handler must not commit.
        """
        return _flow.run(self._run(handler, db))

    def apply(self, *templates: str) -> Summary:
        """Fills these commands from each entry, and runs them as a group, exactly once.

        A template is written as `"HINCRBY balance:{{payload.user}} cents {{payload.cents}}"`.
        A replay's checkpoint is then on the server, so its job needs no `state`.
        """
        return _flow.run(self._run(None, templates=list(templates)))

    def copy_to(self, stream: str | bytes, *, keep_ids: bool = False) -> Summary:
        """Appends the entries to another stream, exactly once. A replay's job needs no `state`."""
        return _flow.run(self._run(None, copy=(self._encode(stream), keep_ids)))


class AsyncReader(Reader[Summary]):
    async def run(self, handler: Handler, *, db: Any = None) -> Summary:
        """As the blocking `run`. The handler, the dead letter and a psycopg `db` can be async."""
        return await _flow.run_async(self._run(handler, db))

    async def apply(self, *templates: str) -> Summary:
        """As the blocking `apply`."""
        return await _flow.run_async(self._run(None, templates=list(templates)))

    async def copy_to(self, stream: str | bytes, *, keep_ids: bool = False) -> Summary:
        """As the blocking `copy_to`."""
        return await _flow.run_async(self._run(None, copy=(self._encode(stream), keep_ids)))
