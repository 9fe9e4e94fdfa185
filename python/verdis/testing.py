"""A proxy that cuts connections on purpose, to test your own code against them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qs, urlsplit

from . import _core
from ._target import Target

__all__ = ["FaultProxy", "Finding"]


@dataclass(frozen=True)
class Finding:
    """Something that a client did after a fault, such as doubling or losing a write."""

    kind: str
    command: str
    certainty: str
    count: int


class FaultProxy:
    """Stands on a free local port in front of the server at `url`, until it is closed.

    A fault is for the next command of that name, or comes `after` that many, and `times` in a row.
    """

    def __init__(self, url: str) -> None:
        self._drill = _core.Drill(_core.Engine(Target((url,))))
        self.host, self.port = self._drill.address
        parts = urlsplit(url)
        login, at, _ = parts.netloc.rpartition("@")
        database = parts.path if parts.scheme in ("redis", "rediss") else ""
        if numbers := parse_qs(parts.query).get("db"):
            database = f"/{numbers[0]}"
        self.url = f"redis://{login}{at}{self.host}:{self.port}{database}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the proxy and its connections."""
        self._drill.close()

    @property
    def fired(self) -> int:
        """How many faults have happened. Assert on it, or a test may prove nothing."""
        return self._drill.fired

    def lose_reply(self, command: str, *, after: int = 0, times: int = 1) -> None:
        """The server runs the command, and the connection is cut before the reply."""
        self._drill.inject("lose_reply", command, after, times, 0)

    def cut_before(self, command: str, *, after: int = 0, times: int = 1) -> None:
        """The connection is cut before the command reaches the server."""
        self._drill.inject("cut_before", command, after, times, 0)

    def stall(self, command: str, *, after: int = 0, times: int = 1) -> None:
        """The server runs the command, and the connection goes silent."""
        self._drill.inject("stall", command, after, times, 0)

    def delay(self, command: str, seconds: float, *, after: int = 0, times: int = 1) -> None:
        """The connection is cut, and the command reaches the server this much later."""
        self._drill.inject("delay", command, after, times, seconds)

    def hold(self, command: str, *, after: int = 0, times: int = 1) -> None:
        """As `delay`, until `release`."""
        self._drill.inject("hold", command, after, times, 0)

    def release(self) -> None:
        """Lets held commands through."""
        self._drill.release()

    def cut_at_random(self, one_in: int, *, seed: int = 0) -> None:
        """Cuts at about one command in so many, until `disarm`."""
        self._drill.cut_at_random(seed, one_in)

    def disarm(self) -> None:
        """Removes all faults that have not happened yet."""
        self._drill.disarm()

    def accept_losses(self) -> None:
        """Says that your code has reported the faults so far, so that `findings` has no losses."""
        self._drill.accept_losses()

    def findings(self) -> list[Finding]:
        """What the clients did wrong after the faults, as `verdis drill` reports it."""
        return [Finding(*finding) for finding in self._drill.findings()]
