"""Lets unit tests use a client on a fakeredis pool. A fake loses no reply, so it has no session."""

from __future__ import annotations

import importlib
import pickle
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from redis import exceptions

from ._engine import Source
from ._errors import Error
from ._flow import Flow
from ._report import Command, Operation, Report, Verdict, pack
from ._settings import Settings

_CLIENT_OPTIONS = ("username", "password", "encoding", "encoding_errors", "decode_responses")

# Makes one step of looking for a receipt, running the commands, and writing it.
_lock = threading.Lock()
# The sources of registered scripts by SHA-1, so that a call under an id does not meet NOSCRIPT.
_scripts: dict[str, Any] = {}


def is_fake(connection_class: Any) -> bool:
    """Whether both its socket and its replies are fakeredis's own, whatever it is derived from."""
    # `fakeredis.FakeConnection` is a function that makes such a connection.
    parts = [connection_class]
    if isinstance(connection_class, type):
        parts = [getattr(connection_class, name, None) for name in ("_connect", "read_response")]
    return all(str(getattr(part, "__module__", "")).startswith("fakeredis.") for part in parts)


def learn_script(script: Any) -> None:
    if "fakeredis" in sys.modules:
        _scripts[script.sha] = script.script


def refuse(what: str) -> NoReturn:
    raise Error(f"{what} a real server, and this client has a fakeredis pool", "invalid")


class FakeSource(Source):
    """Does the work of `once` in Python. The Rust client would connect to a real address."""

    @property
    def settings(self) -> Settings:
        return getattr(self.client.connection_pool, "_fake_settings", None) or Settings()

    def _engine_with(self, *_: Any) -> NoReturn:
        refuse("transact, replay, consume, audit_trail and doctor need")

    def run(self, *_: Any) -> NoReturn:
        refuse("run() needs")

    def send(
        self, commands: Sequence[Command], is_atomic: bool, once: str | None, actor: str | None
    ) -> Flow[Report]:
        """Only the report's replies and errors reach a caller."""
        yield from ()
        pool = self.client.connection_pool
        server = pool.connection_class(**pool.connection_kwargs)._server
        with _lock:
            if once is None or not commands:
                replies = self._execute(server, commands, is_atomic)
            else:
                replies = self._execute_once(server, commands, once)
        operations = []
        for index, ((args, _), reply) in enumerate(zip(commands, replies, strict=True)):
            operation = Operation(index, str(args[0]), Verdict.CONFIRMED, reply, None)
            if isinstance(reply, Exception):
                operation = replace(operation, verdict=Verdict.FAILED, reply=None, error=reply)
            operations.append(operation)
        return Report("", tuple(operations))

    def _connect(self, server: Any, **choices: Any) -> Any:
        """A synchronous client serves asyncio too, since a fake does not wait."""
        options = {name: self.options[name] for name in _CLIENT_OPTIONS if name in self.options}
        fakeredis = importlib.import_module("fakeredis")
        return fakeredis.FakeRedis(server=server, protocol=2, **options | choices)

    def _execute(self, server: Any, commands: Sequence[Command], is_atomic: bool) -> list[Any]:
        with self._connect(server, db=self.options.get("db") or 0) as client:
            pipeline = client.pipeline(is_atomic)
            pipeline.response_callbacks = self.dialect().callbacks
            for args, options in commands:
                if args[0] == "EVALSHA" and args[1] in _scripts:
                    client.script_load(_scripts[args[1]])
                pipeline.execute_command(*args, **options)
            return list(pipeline.execute(raise_on_error=False))

    def _execute_once(self, server: Any, commands: Sequence[Command], once: str) -> list[Any]:
        """The receipt is a key of the fake, so that a test's FLUSHALL forgets the id."""
        key, request = f"{self.settings.receipt_prefix}receipt:{once}", pack(self.codec, commands)
        with self._connect(server, db=0, decode_responses=False) as receipts:
            if (receipt := receipts.get(key)) is not None:
                first_request, replies = pickle.loads(receipt)
                if first_request == request:
                    return list(replies)
                message = "IDCONFLICT this id was used for other commands"
                return [exceptions.ResponseError(message) for _ in commands]
            replies = self._execute(server, commands, True)
            if not all(isinstance(reply, exceptions.NoScriptError) for reply in replies):
                lifetime = int(self.settings.receipt_ttl * 1000)
                receipts.set(key, pickle.dumps((request, replies)), px=lifetime)
            return replies
