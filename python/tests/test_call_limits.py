"""`once`, `actor`, `transact` and a cluster's `run` follow the caller's timeouts."""

import asyncio
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import redis
from redis.backoff import ConstantBackoff, FullJitterBackoff, NoBackoff
from redis.retry import Retry
from servers import Server, wait_for

import verdis
from verdis._call_limit import call_limit

# What a busy machine may add. Without the limit, each call would take 10 s.
SLACK = 0.35


def hasty(url, retries=0, pause=0, timeout=0.2, **options):
    retry = Retry(ConstantBackoff(pause), retries)
    return verdis.from_url(url, socket_timeout=timeout, retry=retry, **options)


def increment(tx):
    tx.queue.set("n", int(tx.get("n") or 0) + 1)


CALLS = {
    "once": lambda r, id: r.once(id).incr("n"),
    "actor": lambda r, id: r.actor("ann").incr("n"),
    "pipeline": lambda r, id: r.once(id).pipeline().incr("n").execute(),
    "transact": lambda r, id: r.transact(increment, "n").result(),
    "once.transact": lambda r, id: r.once(id).transact(increment, "n").result(),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@contextmanager
def takes(seconds, at_least=0.0):
    started = time.monotonic()
    yield
    assert at_least <= time.monotonic() - started < seconds + SLACK


def freeze(server):
    server.process.send_signal(signal.SIGSTOP)


def thaw(server):
    server.process.send_signal(signal.SIGCONT)


@each_call
@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_a_frozen_server_costs_one_timeout(server, call, is_warm):
    r = hasty(server.url)
    if is_warm:
        call(r, "a")
    freeze(server)
    with takes(0.2, 0.19), pytest.raises((verdis.Unknown, redis.TimeoutError)) as raised:
        call(r, "b")
    thaw(server)
    if not isinstance(raised.value, verdis.Unknown):
        wait_for(lambda: server.plain.info("clients")["connected_clients"] <= 2)
        assert int(server.plain.get("n") or 0) == is_warm
    else:
        assert raised.value.cause == "timeout"


@each_call
def test_a_dead_server_gives_redis_pys_own_error(server, call):
    r = hasty(server.url)
    call(r, "a")
    server.kill()
    with takes(0.2), pytest.raises(redis.ConnectionError) as raised:
        call(r, "b")
    assert not isinstance(raised.value, verdis.Unknown)


@each_call
def test_a_dead_server_does_not_cost_a_timeout_for_each_retry(server, call):
    r = hasty(server.url, retries=8, timeout=1)
    call(r, "a")
    server.kill()
    with takes(2.5), pytest.raises(redis.ConnectionError):
        call(r, "b")


def test_only_the_first_call_of_an_outage_waits_for_the_server(server):
    r = verdis.from_url(server.url, settings=verdis.Settings(deadline=1))
    r.once("a").incr("n")
    server.kill()
    with takes(1, 0.5), pytest.raises(redis.ConnectionError):
        r.once("b").incr("n")
    with takes(0), pytest.raises(redis.ConnectionError):
        r.once("b").incr("n")
    server.start()
    assert [r.once("b").incr("n") for _ in range(2)] == [1, 1]


def test_a_client_from_a_url_has_its_connections_timeout(server):
    r = verdis.from_url(server.url)
    timeout = r.connection_pool.make_connection().socket_timeout
    assert r._source().call_limit.seconds == (timeout or 10)


def test_the_time_for_conflicts_does_not_end_a_patient_callers_wait(server, monkeypatch):
    monkeypatch.setattr("verdis._engine.DEFAULT_DEADLINE", 0.1)
    r = hasty(server.url, retries=100)
    r.transact(increment, "n").result()
    freeze(server)
    with takes(0.4):
        assert r.transact(increment, "n", deadline=0.3).kind == "not_run"
    threading.Timer(1, thaw, [server]).start()
    outcome = r.transact(increment, "n")
    assert outcome and len(outcome.attempts) > 2 and server.plain.get("n") == b"2"


@pytest.mark.parametrize("id", [None, "b"])
def test_a_commit_that_gets_no_answer_is_unknown_in_time(server, id):
    r = hasty(server.url)
    r.transact(increment, "n").result()
    started = []

    def body(tx):
        increment(tx)
        freeze(server)
        started.append(time.monotonic())

    outcome = (r.once(id) if id else r).transact(body, "n")
    assert time.monotonic() - started[0] < 0.2 + SLACK
    assert (outcome.kind, len(started)) == ("unknown", 1)


@each_call
def test_retries_and_their_pauses_add_to_the_time(server, call):
    r = hasty(server.url, retries=2, pause=0.2)
    call(r, "a")
    freeze(server)
    with takes(1.0, 0.85), pytest.raises((verdis.Unknown, redis.TimeoutError)):
        call(r, "b")


@each_call
def test_a_deadline_that_is_given_wins(server, call):
    for timeout in (0.1, 5, None):
        r = hasty(server.url, timeout=timeout, settings=verdis.Settings(deadline=0.6))
        call(r, f"a{timeout}")
        freeze(server)
        with takes(0.6, 0.5), pytest.raises((verdis.Unknown, redis.TimeoutError)):
            call(r, f"b{timeout}")
        thaw(server)


@each_call
def test_a_cut_inside_the_time_is_settled(server, proxy, call):
    r = hasty(proxy.url, timeout=2)
    call(r, "a")
    for command in ("EVALSHA", "EVAL", "EXEC"):
        proxy.lose_reply(command)
    call(r, "b")
    assert proxy.fired > 0 and server.plain.get("n") == b"2"


def test_a_late_reply_is_settled_by_the_callers_retry(server, proxy):
    r = hasty(proxy.url, retries=2)
    r.once("a").incr("n")
    proxy.stall("EVALSHA")
    assert (r.once("b").incr("n"), proxy.fired, server.plain.get("n")) == (2, 1, b"2")


def test_work_that_makes_progress_may_outlast_the_timeout(server):
    r = hasty(server.url, timeout=0.5)
    pipeline = r.actor("ann").pipeline(transaction=False)
    for _ in range(30_000):
        pipeline.incr("n")
    assert pipeline.execute()[-1] == 30_000
    assert r.actor("ann").xread({"s": "$"}, block=800) in ([], {})

    def contended(tx):
        increment(tx)
        if tx.attempt < 4:
            server.plain.incr("n")
            time.sleep(0.3)

    assert len(r.transact(contended, "n").attempts) == 4 and server.plain.get("n") == b"30004"


def test_asyncio_follows_its_timeout_too(server):
    async def main():
        retry = redis.asyncio.retry.Retry(NoBackoff(), 0)
        async with verdis.asyncio.from_url(server.url, socket_timeout=0.2, retry=retry) as r:
            await r.once("a").incr("n")
            freeze(server)
            with takes(0.2), pytest.raises(verdis.Unknown):
                await r.once("b").incr("n")

    asyncio.run(main())


def test_a_clusters_run_follows_its_timeout():
    with Server(config="cluster-enabled yes", is_node=True) as node:
        node.plain.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        wait_for(lambda: node.plain.set("up", 1))
        r = verdis.RedisCluster(
            host="127.0.0.1", port=node.port, socket_timeout=0.2, retry=Retry(NoBackoff(), 0)
        )
        wait_for(lambda: r.pipeline().incr("n").run().ok)
        freeze(node)
        with takes(0.2):
            report = r.pipeline().incr("n").run()
        assert (report[0].verdict, report[0].cause) == ("unknown", "timeout")


def test_the_limit_is_what_redis_py_could_take():
    def seconds(*given):
        return call_limit(*given).seconds

    timeout = {"socket_timeout": 1}
    assert seconds(None, {}, Retry(NoBackoff(), 5)) == 10
    assert seconds(3, timeout, Retry(NoBackoff(), 5)) == 3
    assert seconds(None, timeout, None) == 1
    assert seconds(None, {**timeout, "retry_on_timeout": True}, None) == 2
    assert seconds(None, timeout, Retry(FullJitterBackoff(cap=3, base=1), 3)) == 4 + 2 + 3 + 3
    assert seconds(None, timeout, Retry(NoBackoff(), -1)) == 21_600
