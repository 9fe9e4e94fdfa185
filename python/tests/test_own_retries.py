"""An application that gives up on a call and makes it again, with the package and through the proxy."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from relay import Proxy, Relay
from servers import Server, free_port, wait_for

import verdis

ONE_TRY = {"socket_timeout": 0.5, "retry": redis.retry.Retry(redis.backoff.NoBackoff(), 0)}
ONE_RETRY = {
    "retry": redis.retry.Retry(redis.backoff.NoBackoff(), 1),
    "retry_on_error": [redis.ConnectionError, redis.TimeoutError],
}
CALLS = {
    "command": lambda r: r.incr("n"),
    "script": lambda r: r.eval("return redis.call('INCR', KEYS[1])", 1, "n"),
    "block": lambda r: r.pipeline().set("k", 1).incr("n").execute()[1],
    "pipeline": lambda r: r.pipeline(False).get("n").incr("n").rpush("list", "x").execute()[1],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_that_timed_out_applies_once_on_another_client(server, door, call):
    client = door(server.port)
    first, second = client(**ONE_TRY), client(socket_timeout=30)
    wait_for(lambda: first.incr("other") and second.incr("other"))
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(redis.TimeoutError):
        call(first)
    server.process.send_signal(signal.SIGCONT)
    assert (call(second), call(second), server.plain.get("n")) == (1, 2, b"2")


def test_redis_py_alone_doubles_such_a_call(server):
    r = redis.Redis(port=server.port, **ONE_TRY)
    r.ping()
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(redis.TimeoutError):
        r.incr("n")
    server.process.send_signal(signal.SIGCONT)
    wait_for(lambda: server.plain.get("n"))
    assert r.incr("n") == 2


def test_a_lock_whose_reply_came_late_is_held_by_its_caller(server, proxy, door):
    r = door(proxy.port)(**ONE_TRY)
    lock = r.lock("lock", timeout=1000)
    wait_for(lambda: r.incr("other"))
    proxy.stall("SET")
    with pytest.raises(redis.TimeoutError):
        lock.acquire(blocking=False, token="0f3c5a7e9b1d2f4a6c8e")
    assert lock.acquire(blocking=False, token="0f3c5a7e9b1d2f4a6c8e") and proxy.fired == 1
    assert not r.lock("lock").acquire(blocking=False)


@pytest.mark.parametrize(
    "wait",
    [("WAIT", 1, 500), ("BLPOP", "none", 0.5), ("XREAD", "BLOCK", 500, "STREAMS", "none", "$")],
)
@pytest.mark.needs_redis_py((5, 0, 2), "ignores retry_on_error in a pipeline")
def test_a_write_before_a_wait_that_is_cut_applies_once(server, door, wait):
    with Relay(server.port) as relay, ThreadPoolExecutor(1) as thread:
        r = door(relay.port)(socket_timeout=30, **ONE_RETRY)
        call = thread.submit(r.pipeline(False).rpush("list", "x").execute_command(*wait).execute)
        wait_for(lambda: server.plain.info()["blocked_clients"])
        relay.cut()
        assert (call.result()[0], server.plain.llen("list")) == (1, 1)


def test_a_cancelled_task_is_retried_once(server, proxy):
    async def main():
        async with verdis.asyncio.from_url(proxy.url) as r:
            proxy.stall("INCRBY")
            task = asyncio.create_task(r.incr("n"))
            while not proxy.fired:
                await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])
            return await r.incr("n"), await r.incr("n")

    assert asyncio.run(main()) == (1, 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_retry_crosses_neither_logins_nor_servers_nor_a_fork(server, proxy):
    server.plain.execute_command("ACL SETUSER other on >pw ~* +@all")
    r = verdis.from_url(proxy.url, **ONE_TRY)
    wait_for(lambda: r.incr("other"))
    proxy.stall("INCRBY")
    with pytest.raises(verdis.Unknown):
        r.incr("n")
    assert verdis.from_url(proxy.url, username="other", password="pw").incr("n") == 2
    with Server() as second:
        assert verdis.from_url(second.url).incr("n") == 1
    if (child := os.fork()) == 0:
        try:
            os._exit(verdis.from_url(proxy.url).incr("n"))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert (verdis.from_url(proxy.url).incr("n"), server.plain.get("n")) == (1, b"3")


def test_a_long_pipeline_to_a_distant_server_applies_once(server):
    async def main(port):
        async with redis.asyncio.Redis(host="127.0.0.1", port=port) as r:
            pipeline = r.pipeline(False)
            for number in range(300_000):
                pipeline.rpush("list", b"%100d" % number)
            return await pipeline.execute()

    with Relay(server.port, delay=0.05) as relay, Proxy(relay.url) as proxy:
        assert asyncio.run(main(proxy.port)) == list(range(1, 300_001))
    assert server.plain.llen("list") == 300_000


def enqueue(r, meanwhile=lambda: None):
    """As arq does: a conflict means that another has queued the job."""
    with r.pipeline() as pipe:
        pipe.watch("job")
        pipe.exists("job")
        meanwhile()
        pipe.multi()
        pipe.set("job", 1).rpush("queue", "job")
        try:
            return pipe.execute()
        except redis.WatchError:
            return None


@pytest.mark.parametrize("fault", ["cut_before", "lose_reply"])
@pytest.mark.parametrize("command", ["WATCH", "EXISTS", "EXEC"])
def test_a_cut_looks_like_a_conflict_only_where_it_does_with_redis_py(
    server, proxy, door, fault, command
):
    def is_dropped(r):
        server.plain.flushall()
        getattr(proxy, fault)(command)
        try:
            return enqueue(r) is None and not server.plain.exists("job")
        except redis.RedisError:
            return False

    assert is_dropped(door(proxy.port)()) <= is_dropped(redis.Redis(port=proxy.port))
    assert proxy.fired == 2


def test_a_commit_that_nobody_disturbed_is_no_conflict(server, door):
    def restart():
        server.kill()
        server.start()

    r = door(server.port)()
    assert enqueue(r)
    for before in (server.plain.script_flush, server.plain.flushall, restart):
        before()
        assert enqueue(r)
    assert enqueue(r, server.plain.script_flush)
    assert server.plain.llen("queue") == 2
    with pytest.raises(redis.ReadOnlyError):
        enqueue(r, lambda: server.plain.replicaof("127.0.0.1", free_port()))


def test_a_transaction_after_a_demotion_commits_on_the_new_master(server, door):
    with Server() as new, Relay(server.port) as relay:
        r = door(relay.port)()
        assert enqueue(r)
        relay.target = new.port
        server.plain.replicaof("127.0.0.1", free_port())
        assert enqueue(r) and new.plain.llen("queue") == 1


@pytest.mark.parametrize("fault", ["cut_before", "lose_reply"])
@pytest.mark.parametrize("command", ["WATCH", "GET", "EXEC"])
def test_a_transaction_commits_once_wherever_it_is_cut(server, proxy, door, fault, command):
    def add(pipe):
        old = int(pipe.get("n") or 0)
        pipe.multi()
        pipe.set("n", old + 1)

    getattr(proxy, fault)(command)
    door(proxy.port)().transaction(add, "n")
    assert (proxy.fired, server.plain.get("n")) == (1, b"1")
