"""A verdict per operation. Rust decides them; this file only holds and logs them."""

from __future__ import annotations

import enum
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from redis._parsers import BaseParser
from redis.client import EMPTY_RESPONSE, NEVER_DECODE

from . import _core
from ._errors import AlreadyCommitted, Conflict, Error, NotRun, ReplyNotKept, Unknown

log = logging.getLogger("verdis.operation")

Command = tuple[tuple[Any, ...], dict[str, Any]]


def pack(codec: _core.Codec, commands: Sequence[Command]) -> bytes:
    """redis-py answers a call such as `mget([])` itself. A PING holds its place in the report."""
    return codec.pack([("PING",) if EMPTY_RESPONSE in named else args for args, named in commands])


class Verdict(enum.StrEnum):
    """What became of one operation."""

    CONFIRMED = "confirmed"
    """It ran and met its success condition."""
    UNMET = "unmet"
    """It got a normal reply that says no, such as None from SET NX."""
    FAILED = "failed"
    """The server answered with an error."""
    UNKNOWN = "unknown"
    """It may have run, and may still run."""
    NOT_RUN = "not_run"
    """It never ran and never will."""

    def __repr__(self) -> str:
        return f"Verdict.{self.name}"


@dataclass(frozen=True, slots=True)
class Operation:
    """One command of a report. Its `repr` shows no keys or values."""

    index: int
    command: str
    verdict: Verdict
    reply: Any = field(repr=False)
    """What redis-py would have returned, or None without a normal reply."""
    error: Exception | None = field(repr=False)
    """Why there is no normal reply."""
    cause: str | None = None
    effects_possible: bool = False
    """Whether it changed data, or may have. If not, sending it again cannot repeat an effect."""
    is_duplicate: bool = False
    """Whether another call had already applied its `once` id, so that this is that call's reply."""


@dataclass(frozen=True)
class Report(Sequence[Operation]):
    """The operations of a pipeline, in order."""

    id: str
    operations: tuple[Operation, ...]

    def __len__(self) -> int:
        return len(self.operations)

    def __iter__(self) -> Iterator[Operation]:
        return iter(self.operations)

    @overload
    def __getitem__(self, index: int) -> Operation: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Operation]: ...
    def __getitem__(self, index: int | slice) -> Operation | Sequence[Operation]:
        return self.operations[index]

    @property
    def ok(self) -> bool:
        """Whether every operation is confirmed."""
        return all(op.verdict is Verdict.CONFIRMED for op in self)

    def replies(self, raise_on_error: bool = True) -> list[Any]:
        """The list that `execute()` gives. `Unknown` is raised first, since it matters most."""
        failed = [op for op in self if op.error is not None]
        failed.sort(key=lambda op: (op.verdict is not Verdict.UNKNOWN, op.cause == "aborted"))
        for op in failed[:1]:
            if op.error is not None and (raise_on_error or op.verdict is not Verdict.FAILED):
                raise op.error
        return [op.reply if op.error is None else op.error for op in self]


@dataclass(frozen=True)
class Dialect:
    """Turns frames into what redis-py's methods return."""

    codec: _core.Codec
    callbacks: Mapping[str, Any]

    def value(self, frame: bytes, command: Command) -> Any:
        args, options = command
        if EMPTY_RESPONSE in options:
            return options[EMPTY_RESPONSE]
        reply = self.codec.parse(frame, NEVER_DECODE in options)
        callback = self.callbacks.get(args[0])
        if callback is None or isinstance(reply, Exception):
            return reply
        return callback(
            reply, **{k: v for k, v in options.items() if k not in ("keys", NEVER_DECODE)}
        )


def to_error(data: Mapping[str, Any]) -> Exception:
    if data["server_message"] is not None and data["verdict"] == "failed":
        error: Exception = BaseParser.parse_error(data["server_message"])  # type: ignore[no-untyped-call]
        return error
    by_cause = {
        "reply_not_kept": ReplyNotKept,
        "conflict": Conflict,
        "already_committed": AlreadyCommitted,
    }
    by_verdict = {"unknown": Unknown, "not_run": NotRun}
    kind = by_cause.get(data["cause"]) or by_verdict.get(data["verdict"], Error)
    return kind(data["message"], data["cause"])


def to_report(
    data: Mapping[str, Any], commands: Sequence[Command], dialect: Dialect | None
) -> Report:
    operations = []
    for index, line in enumerate(data["operations"]):
        reply, error = None, None
        if line["frame"] is None or dialect is None:
            error = line["error"] and to_error(line["error"])
        else:
            try:
                reply = dialect.value(line["frame"], commands[index])
            except Exception as unreadable:
                # The command has run, so the report must not be lost over its reply.
                error = unreadable
        verdict = Verdict(line["verdict"])
        facts = (line["cause"], line["effects_possible"], line["is_duplicate"])
        operations.append(Operation(index, line["command"], verdict, reply, error, *facts))
        level = logging.DEBUG if verdict in (Verdict.CONFIRMED, Verdict.UNMET) else logging.INFO
        if log.isEnabledFor(level):
            record = {"batch": data["id"], "index": index, "op": line["op_id"]}
            record |= {name: line[name] for name in ("command", "key_id", "verdict", "cause")}
            record["error"] = line["error"] and line["error"]["code"]
            text = " ".join(
                f"{name}={value!r}" for name, value in record.items() if value is not None
            )
            log.log(level, "%s", text, extra={"verdis": record})
    return Report(data["id"], tuple(operations))
