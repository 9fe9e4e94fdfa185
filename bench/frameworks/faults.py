"""The faults. Each begins at one request, lasts a fixed time, and is then mended."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import redis
from processes import BrokenTrial
from relay import Link, Relay
from servers import Server


@dataclass
class Scene:
    """What a fault can act on."""

    relay: Relay
    master: Server
    replica: Server | None
    jobs_held: Callable[[redis.Redis], set[str]]
    erased: set[str] = field(default_factory=set)


Mend = Callable[[], None]


def _nothing() -> None:
    pass


def _lose_reply(scene: Scene, link: Link, request: bytes) -> None:
    link.is_silent = True
    link.forward(request)
    scene.master.finish_requests()


def _cut_request(_scene: Scene, link: Link, _request: bytes) -> Mend:
    link.is_silent = True
    link.cut()
    return _nothing


def _cut_reply(scene: Scene, link: Link, request: bytes) -> Mend:
    _lose_reply(scene, link, request)
    link.cut()
    return _nothing


def _dead_link(scene: Scene, link: Link, request: bytes) -> Mend:
    _lose_reply(scene, link, request)
    # In the end TCP would tell a client that has no timeout. Nothing ever tells the server.
    return link.hang_up_on_client


def _freeze(scene: Scene, link: Link) -> Mend:
    scene.master.freeze()
    # The thawed server first learns who has left. Otherwise it would give jobs to abandoned pops,
    # by chance, and that would hide a job that was enqueued twice.
    scene.relay.jobs_may_pass.clear()

    def mend() -> None:
        scene.master.thaw()
        scene.master.finish_requests()
        scene.relay.jobs_may_pass.set()
        link.replies_may_pass.set()

    return mend


def _stall_reply(scene: Scene, link: Link, request: bytes) -> Mend:
    link.replies_may_pass.clear()
    link.forward(request)
    scene.master.finish_requests()
    return _freeze(scene, link)


def _stall_request(scene: Scene, link: Link, request: bytes) -> Mend:
    link.postponed = request
    return _freeze(scene, link)


def _kill(scene: Scene, link: Link) -> Mend:
    scene.relay.refuse()
    scene.master.kill()
    link.cut()

    def mend() -> None:
        scene.master.start()
        scene.relay.listen()

    return mend


def _restart(scene: Scene, link: Link, request: bytes) -> Mend:
    _lose_reply(scene, link, request)
    return _kill(scene, link)


def _empty_restart(scene: Scene, link: Link, request: bytes) -> Mend:
    _lose_reply(scene, link, request)
    scene.erased = scene.jobs_held(scene.master.client)
    mend = _kill(scene, link)
    scene.master.erase()
    return mend


def _failover(scene: Scene, link: Link, request: bytes) -> Mend:
    old, new = scene.master, scene.replica
    assert new is not None
    old.finish_requests()
    new.catch_up(old)
    new.promote()
    old.follow(new)
    scene.master, scene.replica = new, old
    scene.relay.server_port = new.port
    link.forward(request)
    return _nothing


@dataclass(frozen=True)
class Fault:
    name: str
    begin: Callable[[Scene, Link, bytes], Mend]
    seconds: float = 0
    ends_master: bool = False
    """Then a worker has to reconnect, with Verdis too."""
    needs_replica: bool = False
    erases: bool = False


# The lengths keep clear of the clients' own timers, so that no result hangs on a race with one:
# 3 s or 5 s, twice that with one retry, and 5 to 7 s or 12 to 14 s for Sidekiq's pop.
FAULTS = {
    fault.name: fault
    for fault in (
        Fault("cut-request", _cut_request),
        Fault("cut-reply", _cut_reply),
        Fault("dead-link", _dead_link, 8),
        Fault("short-stall", _stall_reply, 4),
        Fault("stall", _stall_reply, 8),
        Fault("long-stall", _stall_request, 11.5),
        Fault("restart", _restart, 6, ends_master=True),
        Fault("empty-restart", _empty_restart, 2, ends_master=True, erases=True),
        Fault("failover", _failover, ends_master=True, needs_replica=True),
    )
}


class Strike:
    """One fault in one trial."""

    def __init__(self, fault: Fault, scene: Scene) -> None:
        self._fault, self._scene = fault, scene
        self._mender: threading.Timer | None = None
        self._error: Exception | None = None
        self.began: float | None = None
        self.ended: float | None = None

    def spring(self, link: Link, request: bytes) -> None:
        began = time.monotonic()
        self._scene.relay.log(f"{self._fault.name} begins")
        try:
            mend = self._fault.begin(self._scene, link, request)
        except Exception as error:
            self._error, mend = error, _nothing
        self._mender = threading.Timer(self._fault.seconds, self._end, [mend])
        self._mender.start()
        self.began = began

    def _end(self, mend: Mend) -> None:
        try:
            mend()
        except Exception as error:
            self._error = error
        self._scene.relay.log(f"{self._fault.name} is over")
        self.ended = time.monotonic()

    def wait_until_over(self) -> None:
        if self._mender:
            self._mender.join()
        if self._error:
            raise BrokenTrial(f"the fault failed: {self._error!r}")
