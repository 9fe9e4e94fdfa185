"""Failovers behind one address, and commands that a relay makes the server seem to have."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from relay import Proxy
from servers import Server, wait_for

import verdis


def replica_of(master):
    master.plain.config_set("repl-diskless-sync-delay", 0)
    replica = Server("--replicaof", "127.0.0.1", str(master.port))
    wait_for(lambda: master.plain.set("ready", 1) and master.plain.wait(1, 100) == 1)
    return replica


def add_command(relay, name, flags):
    """Puts one more entry into the answer to COMMAND, in RESP2 and RESP3 alike."""
    entry = b"*6\r\n$%d\r\n%s\r\n:-2\r\n*%d\r\n" % (len(name), name, len(flags))
    entry += b"".join(b"+%s\r\n" % flag for flag in flags) + b":1\r\n:1\r\n:1\r\n"

    def rewrite_reply(data):
        table = re.match(rb"\*(\d{3})\r\n", data)
        return b"*%d\r\n%s%s" % (int(table[1]) + 1, entry, data[table.end() :]) if table else data

    relay.rewrite_reply = rewrite_reply


def test_writes_leave_a_demoted_master(server, relay, door):
    with replica_of(server) as new:
        r, plain = door(relay.port)(), redis.Redis(port=relay.port)
        assert (r.incr("n"), plain.incr("control"), plain.wait(1, 0)) == (1, 1, 1)
        new.plain.execute_command("REPLICAOF NO ONE")
        server.plain.execute_command("REPLICAOF", "127.0.0.1", new.port)
        relay.target = new.port
        with pytest.raises(redis.ReadOnlyError):
            plain.incr("control")
        assert (r.incr("n"), new.plain.get("n")) == (2, b"2")


def test_wait_does_not_vouch_for_a_lost_write(server, relay, door):
    with replica_of(server) as new:
        r = door(relay.port)()
        assert (r.incr("kept"), r.wait(1, 0)) == (1, 1)
        new.plain.execute_command("REPLICAOF NO ONE")
        with replica_of(new):
            lost = verdis.stats()["lost_writes"]
            assert r.incr("n") == 1
            relay.target = new.port
            relay.cut()
            assert (r.wait(1, 0), r.get("n")) == (0, None)
            assert verdis.stats()["lost_writes"] - lost == isinstance(r, verdis.Redis)
            assert (r.incr("n"), r.wait(1, 0)) == (1, 1)


def test_a_read_that_moves_a_cursor_is_never_sent_again(server, relay, door):
    def cut_at_reply(data):
        return (relay.cut(), b"")[1] if b"page" in data else data

    add_command(relay, b"FT.CURSOR", [b"readonly", b"module"])
    relay.rewrite = lambda data: data.replace(
        b"*4\r\n$9\r\nFT.CURSOR\r\n$4\r\nREAD", b"*3\r\n$4\r\nLPOP"
    )
    server.plain.rpush("index", "page 1", "page 2")
    r = door(relay.port)()
    r.ping()
    relay.rewrite_reply = cut_at_reply
    with pytest.raises(verdis.Unknown if isinstance(r, verdis.Redis) else redis.ResponseError):
        r.execute_command("FT.CURSOR", "READ", "index", 1)
    assert server.plain.lrange("index", 0, -1) == [b"page 2"]


@pytest.mark.parametrize("name", [b"BLMOVEM", b"BLUNLISTED"])
def test_a_command_that_the_server_flags_as_blocking_blocks(server, relay, door, name):
    add_command(relay, name, [b"write", b"blocking"])
    relay.rewrite = lambda data: data.replace(b"$%d\r\n%s" % (len(name), name), b"$6\r\nBLMOVE")
    with ThreadPoolExecutor(1) as thread:
        r = door(relay.port)(socket_timeout=30)
        call = thread.submit(r.execute_command, name.decode(), "from", "to", "LEFT", "LEFT", 0)
        wait_for(lambda: server.plain.info()["blocked_clients"])
        server.plain.rpush("from", "a")
        assert call.result() == b"a"


def test_a_slow_search_that_leaves_the_server_free_runs_once(server, relay):
    add_command(relay, b"VSIMILAR", [b"readonly", b"module"])
    relay.rewrite = lambda data: data.replace(b"$8\r\nVSIMILAR", b"$5\r\nBLPOP")
    with Proxy(relay.url) as proxy:
        assert (
            redis.Redis(port=proxy.port, socket_timeout=30).execute_command("VSIMILAR", "k", 3)
            is None
        )
    assert server.plain.info("commandstats")["cmdstat_blpop"]["calls"] == 1


def test_a_client_is_not_told_of_an_address_around_the_proxy(relay):
    moving = b">4\r\n$6\r\nMOVING\r\n:1\r\n:15\r\n$11\r\n127.0.0.1:1\r\n"
    migrating = b">3\r\n$9\r\nMIGRATING\r\n:2\r\n:15\r\n"
    with Proxy(relay.url) as proxy, socket.create_connection(("127.0.0.1", proxy.port)) as client:
        lines = client.makefile("rb")
        client.sendall(b"HELLO 3\r\nPING\r\n")
        assert b"+PONG\r\n" in iter(lines.readline, b"")
        relay.push(moving + migrating)
        assert lines.read(len(migrating)) == migrating
