"""Blocking pops lose nothing, and a worker sees what it sees with redis-py."""

import asyncio
import select
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from servers import wait_for

import verdis
import verdis.asyncio


def blocked(server, clients=1):
    wait_for(lambda: server.plain.info("clients")["blocked_clients"] == clients)


def is_readable(connection, seconds):
    return bool(select.select([connection._sock], [], [], seconds)[0])


@pytest.mark.parametrize(("kind", "delivered"), [(redis.Redis, b"b"), (verdis.Redis, b"a")])
def test_a_lost_reply_loses_a_job_only_without_verdis(server, proxy, kind, delivered):
    server.plain.rpush("q", "a", "b")
    retry = redis.retry.Retry(redis.backoff.NoBackoff(), 1)
    options = {"retry": retry, "retry_on_error": [redis.ConnectionError]}
    with kind(host=proxy.host, port=proxy.port, **options) as worker:
        proxy.lose_reply("BLPOP")
        assert list(worker.blpop(["p", "q"])) == [b"q", delivered]


def test_a_push_to_any_key_wakes_the_worker(server, r):
    with ThreadPoolExecutor() as pool:
        for key in ["high", "low", "low", "high"]:
            popped = pool.submit(r.brpop, ["high", "low"], 4)
            blocked(server)
            server.plain.lpush(key, "job")
            assert list(popped.result()) == [key.encode(), b"job"]


def test_the_callers_timeout_bounds_a_pop_and_its_element_goes_back(server, relay):
    retry = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
    worker = verdis.Redis(port=relay.port, socket_timeout=1.5, retry=retry)
    with worker, ThreadPoolExecutor() as pool:
        popped = pool.submit(worker.blpop, "q")
        blocked(server)
        relay.go_silent()
        server.plain.rpush("q", "job")
        assert isinstance(popped.exception(), redis.TimeoutError)
    wait_for(lambda: server.plain.lrange("q", 0, -1) == [b"job"])


def test_closing_the_pool_from_another_thread_ends_a_wait(server):
    worker = verdis.Redis.from_url(server.url, socket_timeout=None)
    with ThreadPoolExecutor() as pool:
        popped = pool.submit(worker.blpop, "q")
        blocked(server)
        worker.connection_pool.disconnect()
        assert isinstance(popped.exception(30), redis.ConnectionError)


def test_a_cancelled_pop_puts_its_element_back_before_the_loop_ends(server, relay):
    async def main():
        worker = verdis.asyncio.Redis(port=relay.port, socket_timeout=None)
        popping = asyncio.create_task(worker.blpop("q"))
        await asyncio.to_thread(blocked, server)
        relay.go_silent()
        server.plain.rpush("q", "job")
        popping.cancel()
        await asyncio.wait([popping])
        await worker.aclose()

    asyncio.run(main())
    assert server.plain.lrange("q", 0, -1) == [b"job"]


def test_a_caller_can_watch_the_socket_as_kombu_does(server):
    connection = verdis.Connection(port=server.port)
    connection.connect()
    for key in ["high", "low", "low", "high"]:
        connection.send_command("BRPOP", "high", "low", 0)
        assert not is_readable(connection, 0.3)
        server.plain.lpush(key, "first", "second")
        assert is_readable(connection, 30)
        assert connection.read_response() == [key.encode(), b"first"]
        connection.send_command("BRPOP", "high", "low", 0)
        assert is_readable(connection, 30)
        assert connection.read_response() == [key.encode(), b"second"]
    connection.send_command("BRPOP", "high", "low", 0.05)
    assert is_readable(connection, 30)
    assert connection.read_response() is None
    connection.disconnect()


def test_a_job_that_such_a_caller_never_reads_goes_back(server):
    connection = verdis.Connection(port=server.port)
    for is_there in [True, False]:
        if is_there:
            server.plain.lpush("q", "job")
        connection.send_command("BRPOP", "q", 0)
        if not is_there:
            server.plain.lpush("q", "job")
        assert is_readable(connection, 30)
        assert server.plain.llen("q") == 0
        connection.disconnect()
        wait_for(lambda: server.plain.rpop("q") == b"job")


def test_such_a_caller_never_watches_a_socket_that_has_been_replaced(server, proxy):
    connection = verdis.Connection(host=proxy.host, port=proxy.port)
    connection.connect()
    server.plain.lpush("q", "job")
    proxy.lose_reply("BRPOP")
    connection.send_command("BRPOP", "q", 0)
    assert proxy.fired == 1 and connection._sock is None
    # Under gevent, the closed socket can still wake kombu.
    assert connection.read_response() == [b"q", b"job"]
    assert connection._sock is None


def test_such_a_caller_is_woken_when_its_link_is_dead(server, relay):
    connection = verdis.Connection(port=relay.port, socket_timeout=1)
    connection.send_command("BRPOP", "q", 2)
    blocked(server)
    relay.go_silent()
    server.plain.lpush("q", "job")
    assert is_readable(connection, 30)
    assert connection.read_response() == [b"q", b"job"]
    # Only then does kombu watch the next socket.
    assert connection._sock is None
