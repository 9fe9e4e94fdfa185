"""The Rust client's features, when a master is demoted behind one address."""

import socket
import threading
from contextlib import suppress

import pytest
import redis
from servers import Server, wait_for

import verdis


class Hosted:
    """A master and its replica behind an address that moves. Open connections stay where they are."""

    def __init__(self, old, new):
        self.old, self.new, self._target = old, new, old
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection(("127.0.0.1", self._target.port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, sink):
        with suppress(OSError), source:
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def fail_over(self):
        """The old master keeps its data, and gets no more."""
        self.old.plain.incr("barrier")
        wait_for(lambda: self.new.plain.get("barrier"))
        self.new.plain.replicaof("NO", "ONE")
        self.old.plain.config_set("masterauth", "wrong")
        self.old.plain.replicaof("127.0.0.1", self.new.port)
        self._target = self.new


@pytest.fixture
def hosted():
    with (
        Server("--save", "", "--repl-diskless-sync-delay", "0") as old,
        Server("--save", "", "--replicaof", "127.0.0.1", str(old.port)) as new,
    ):
        wait_for(lambda: new.plain.info("replication")["master_link_status"] == "up")
        hosted = Hosted(old, new)
        with hosted.listener:
            yield hosted
            hosted.listener.shutdown(socket.SHUT_RDWR)


def increment(tx):
    tx.queue.set("n", int(tx.get("n") or 0) + 1)


@pytest.mark.parametrize(
    "call",
    [
        lambda r, id: r.once(id).incr("n"),
        lambda r, id: r.actor("ann").pipeline(transaction=False).incr("n").get("n").execute(),
        lambda r, id: r.once(id).transact(increment, "n").result(),
        lambda r, id: r.actor("ann").transact(increment, "n").result(),
    ],
    ids=["once", "actor", "once.transact", "actor.transact"],
)
def test_a_call_applies_once_on_the_new_master(hosted, call):
    r, plain = verdis.from_url(hosted.url), redis.Redis.from_url(hosted.url)
    call(r, "a")
    plain.ping()
    hosted.fail_over()
    with pytest.raises(redis.ReadOnlyError):
        plain.incr("n")
    call(r, "b")
    assert [server.plain.get("n") for server in (hosted.old, hosted.new)] == [b"1", b"2"]


@pytest.mark.parametrize("follows", [False, True], ids=["consume", "follow"])
def test_a_reader_goes_on_at_the_new_master(hosted, follows):
    r, seen = verdis.from_url(hosted.url), []
    hosted.old.plain.xadd("s", {"n": 1})
    hosted.old.plain.xgroup_create("s", "g", "0")

    def handle(entry):
        seen.append(int(entry["n"]))
        if seen == [1]:
            hosted.fail_over()
            hosted.new.plain.xadd("s", {"n": 2})

    reader = r.replay("s", follow=True, limit=2) if follows else r.consume("s", "g", limit=2)
    reader.run(handle)
    assert seen == [1, 2]


def test_going_on_without_a_replica_is_counted_and_logged_for_a_write_with_an_id(caplog):
    with Server() as master, Server("--replicaof", "127.0.0.1", str(master.port)) as replica:
        master.plain.set("n", 0)
        wait_for(lambda: master.plain.wait(1, 100) == 1)
        r, before = verdis.from_url(master.url), verdis.stats()["replica_fallbacks"]
        r.once("a").incr("n")
        replica.kill()
        assert r.once("b").incr("n") == 2
    assert verdis.stats()["replica_fallbacks"] == before + 1
    assert [record.counter for record in caplog.records] == ["replica_fallbacks"]
