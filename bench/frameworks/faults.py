"""The faults. Each begins at one request or reply, lasts for a time, and is then mended."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import redis
from processes import BrokenTrial, require
from relay import Link, Relay
from sentinels import Sentinels
from servers import Server

_LAG_SECONDS = 0.35
# From the election, for a worker to leave a frozen master and run a job on the new one.
_MOVE_SECONDS = 8


@dataclass
class Scene:
    """What a fault can act on."""

    relay: Relay
    master: Server
    replica: Server | None
    jobs_held: Callable[[redis.Redis], set[str]]
    runs: Callable[[], Collection[str]]
    logs: Path
    sentinels: Sentinels | None = None
    replica_relay: Relay | None = None
    """Where the Sentinels send clients after a failover."""
    erased: set[str] = field(default_factory=set)
    runs_in_fault: set[str] = field(default_factory=set)

    def require_no_fallback(self) -> None:
        """On a busy machine a healthy replica can be slower than Verdis waits for."""
        if any(b"without a replica" in log.read_bytes() for log in self.logs.glob("*.log")):
            raise BrokenTrial("Verdis went on without the replica before its master was lost")

    def swap_roles(self) -> None:
        assert self.replica
        self.master, self.replica = self.replica, self.master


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


def _half_open(scene: Scene, link: Link, request: bytes) -> Mend:
    for waiting in scene.relay.waiting_links():
        waiting.is_silent = True
        waiting.hang_up_on_client()
    # By then the worker is back, and the server still has its old pops first in line.
    return lambda: link.forward(request)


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
    old.follow(new.port)
    scene.swap_roles()
    scene.relay.server_port = new.port
    link.forward(request)
    return _nothing


def _kill_ahead_of_replica(scene: Scene, link: Link, request: bytes) -> Mend:
    link.forward(request)

    def mend() -> None:
        scene.require_no_fallback()
        old = scene.master
        # The trial goes on reading the master, so it must never be given the dead one.
        scene.swap_roles()
        scene.relay.refuse()
        scene.relay.peers.hang_up()
        old.kill()
        scene.master.promote()
        scene.relay.server_port = scene.master.port
        scene.relay.listen()

    return mend


def _partition(scene: Scene, link: Link, request: bytes) -> Mend:
    sentinels, peers, old = scene.sentinels, scene.relay.peers, scene.master
    assert sentinels
    sentinels.expect_failure()
    peers.is_cut_off = True
    link.forward(request)

    def mend() -> None:
        sentinels.await_election()
        scene.swap_roles()
        peers.hang_up()
        peers.is_cut_off = False
        require(old.is_replica, "the Sentinels to demote the old master", 0.1)

    return mend


def _freeze_master(scene: Scene, link: Link, request: bytes) -> Mend:
    sentinels, old = scene.sentinels, scene.master
    assert sentinels
    sentinels.expect_failure()
    old.freeze()
    link.forward(request)

    def mend() -> None:
        sentinels.await_election()
        scene.swap_roles()
        time.sleep(_MOVE_SECONDS)
        scene.runs_in_fault = set(scene.runs())
        scene.relay.refuse()
        old.kill()

    return mend


@dataclass(frozen=True)
class Fault:
    name: str
    begin: Callable[[Scene, Link, bytes], Mend]
    seconds: float = 0
    ends_master: bool = False
    """Then a worker has to reconnect, with Verdis too."""
    needs_replica: bool = False
    needs_sentinels: bool = False
    lag_seconds: float = 0
    """Of the replica, from the struck job on."""
    erases: bool = False
    forgets: bool = False
    """Whether the new master lacks the last writes of the old one."""
    refuses_commits: bool = False
    """Whether a transaction can meet a demoted master. rq then files a job that ran as failed."""
    must_move: bool = False
    """Whether Verdis has to run a job on the new master while the fault lasts."""
    strikes_replies: bool = True
    only_at: tuple[str, ...] = ()
    """Steps. Such a fault is for the queues that must keep every job."""


_new_master = partial(Fault, ends_master=True, needs_replica=True)
_election = partial(_new_master, needs_sentinels=True)

# The lengths keep clear of the clients' own timers, so that no result hangs on a race with one:
# 3 s or 5 s, twice that with one retry, and 5 to 7 s or 12 to 14 s for Sidekiq's pop.
FAULTS = {
    fault.name: fault
    for fault in (
        Fault("cut-request", _cut_request, strikes_replies=False),
        Fault("cut-reply", _cut_reply),
        Fault("dead-link", _dead_link, 8),
        Fault("half-open", _half_open, 0.3, only_at=("enqueue",)),
        Fault("short-stall", _stall_reply, 4, strikes_replies=False),
        Fault("stall", _stall_reply, 8),
        Fault("long-stall", _stall_request, 11.5, strikes_replies=False),
        Fault("restart", _restart, 6, ends_master=True),
        Fault(
            "empty-restart", _empty_restart, 2, ends_master=True, erases=True, strikes_replies=False
        ),
        _new_master("failover", _failover, strikes_replies=False, refuses_commits=True),
        _new_master(
            "lagging-replica", _kill_ahead_of_replica, 0.1, lag_seconds=_LAG_SECONDS, forgets=True
        ),
        _election(
            "partition", _partition, forgets=True, only_at=("backlog", "enqueue", "finish", "count")
        ),
        _election("frozen-master", _freeze_master, must_move=True, only_at=("enqueue",)),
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
