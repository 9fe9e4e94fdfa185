"""A call follows its caller's timeout and retries, and fails as it would with redis-py alone."""

import asyncio
import inspect
import logging
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import redis
import redis.asyncio.retry
from redis.backoff import ConstantBackoff, NoBackoff
from servers import Server, wait_for

import verdis
from verdis import _clock

LOOP = "local start = redis.call('TIME')[1] while redis.call('TIME')[1] - start < 2 do end"


@pytest.fixture(params=["sync", "asyncio"])
def connect(request):
    """Makes a client whose calls are waited for, and that has no retries unless it is told."""
    is_async = request.param == "asyncio"

    class Waiting:
        def __init__(self, url, retries=0, backoff=None, **options):
            kind = redis.asyncio.retry.Retry if is_async else redis.retry.Retry
            errors = [redis.ConnectionError, redis.TimeoutError]
            options |= {"retry": kind(backoff or NoBackoff(), retries), "retry_on_error": errors}
            self.client = (verdis.asyncio if is_async else verdis).from_url(url, **options)
            clients.append(self.client)

        def __getattr__(self, name):
            return lambda *args: self.wait(getattr(self.client, name)(*args))

        def wait(self, result):
            async def awaited():
                return await result

            return runner.run(awaited()) if inspect.isawaitable(result) else result

    clients = []
    with asyncio.Runner() as runner:
        yield Waiting
        for client in clients if is_async else ():
            runner.run(client.aclose())


@pytest.fixture
def endless_default(monkeypatch):
    """A call that waited for the default deadline would now outlast the test."""
    monkeypatch.setattr(_clock, "DEFAULT_DEADLINE", 1000)


@pytest.fixture
def short_default(monkeypatch):
    monkeypatch.setattr(_clock, "DEFAULT_DEADLINE", 2)


@contextmanager
def frozen(server, seconds=1000):
    server.process.send_signal(signal.SIGSTOP)
    thaw = threading.Timer(seconds, server.process.send_signal, [signal.SIGCONT])
    thaw.start()
    try:
        yield
    finally:
        thaw.cancel()
        server.process.send_signal(signal.SIGCONT)


def test_a_cache_fails_within_its_timeout_with_redis_pys_errors(server, connect, endless_default):
    r = connect(server.url, socket_timeout=0.5)
    assert r.incr("n") == 1
    with frozen(server):
        with pytest.raises(redis.TimeoutError) as raised:
            r.incr("n")
        assert isinstance(raised.value, verdis.Unknown)
        for _ in range(2):
            with pytest.raises(redis.TimeoutError) as raised:
                r.get("n")
            assert not isinstance(raised.value, verdis.Error)
    assert wait_for(lambda: r.get("n"))
    server.kill()
    for call in (r.get, r.incr):
        with pytest.raises(redis.ConnectionError) as raised:
            call("n")
        assert not isinstance(raised.value, verdis.Error)


def test_a_write_gets_all_the_tries_of_its_retry_and_applies_once(server, connect):
    r = connect(server.url, socket_timeout=0.3, retries=100, backoff=ConstantBackoff(0.05))
    r.incr("n")
    with frozen(server, 2):
        assert r.incr("n") == 2
    assert server.plain.get("n") == b"2"


def test_a_write_gets_no_more_tries_than_its_retry_allows(server, connect, endless_default):
    class Counting(NoBackoff):
        def compute(self, failures):
            pauses.append(failures)
            return 0

    pauses = []
    r = connect(server.url, socket_timeout=0.5, retries=2, backoff=Counting())
    r.incr("n")
    with frozen(server), pytest.raises(verdis.Unknown):
        r.incr("n")
    assert pauses == [1, 2]


@pytest.mark.parametrize("retries", [0, 2])
def test_a_read_that_times_out_is_sent_as_often_as_by_redis_py(server, proxy, connect, retries):
    r = connect(proxy.url, socket_timeout=0.5, retries=retries)
    r.ping()
    proxy.stall("KEYS", times=100)
    with pytest.raises(redis.TimeoutError):
        r.keys("*")
    assert server.plain.info("commandstats")["cmdstat_keys"]["calls"] == retries + 1


def test_a_deadline_wins_over_the_timeout_both_ways(server, connect):
    patient = connect(server.url, socket_timeout=0.3, settings=verdis.Settings(deadline=60))
    brief = connect(
        server.url, socket_timeout=1000, retries=1000, settings=verdis.Settings(deadline=1)
    )
    assert (patient.incr("n"), brief.incr("m")) == (1, 1)
    with frozen(server, 2):
        assert patient.incr("n") == 2
    with frozen(server):
        for call in (brief.incr, brief.get):
            with pytest.raises(redis.TimeoutError):
                call("m")


def test_without_a_timeout_a_silent_link_is_left(server, relay, connect, short_default):
    r = connect(relay.url, socket_timeout=None, socket_connect_timeout=None, retries=1000)
    r.incr("n")
    relay.go_silent()
    assert r.incr("n") == 2
    relay.go_silent()
    with pytest.raises(redis.TimeoutError):
        r.get("n")
    r.blpop("none", 0.01)
    relay.go_silent()
    assert r.blpop("none", 1) is None


@pytest.mark.parametrize(
    ("call", "expected"),
    [(("incr", "n"), 2), (("get", "n"), b"1"), (("append", "long", "x" * 2**25), 2**25)],
    ids=["write", "read", "long write"],
)
def test_without_a_timeout_a_frozen_server_is_waited_for(
    server, connect, short_default, call, expected
):
    r, fresh = (connect(server.url, socket_timeout=None) for _ in range(2))
    r.incr("n")
    with frozen(server, 3):
        assert getattr(r, call[0])(*call[1:]) == expected
    if call[0] == "get":
        with frozen(server, 3):
            assert fresh.get("n") == b"1"


def test_without_a_timeout_a_long_script_is_waited_for(server, connect, short_default):
    server.plain.config_set("lua-time-limit", 10)
    r = connect(server.url, socket_timeout=None)
    assert r.eval(LOOP.replace("< 2", "< 5") + " return redis.call('INCR', 'n')", 0) == 1


def test_without_a_timeout_a_blocking_command_and_a_subscriber_wait(server, connect, short_default):
    r = connect(server.url, socket_timeout=None)
    subscriber = verdis.from_url(server.url, socket_timeout=None).pubsub()
    subscriber.subscribe("news")
    messages = subscriber.listen()
    next(messages)
    threading.Timer(3, server.plain.rpush, ["jobs", "a"]).start()
    assert r.blpop("jobs", 0)[1] == b"a"
    threading.Timer(3, server.plain.publish, ["news", "b"]).start()
    assert next(messages)["data"] == b"b"


@pytest.mark.parametrize("database", [0, 1])
def test_a_busy_server_is_waited_for_at_a_reconnect(server, relay, connect, database):
    def lose_and_get_busy(reply):
        if b"\r\nran\r\n" not in reply:
            return reply
        relay.rewrite_reply = lambda reply: reply
        threading.Thread(target=redis.Redis(port=server.port).eval, args=[LOOP, 0]).start()
        wait_for(is_busy)
        relay.cut()
        return b""

    def is_busy():
        try:
            server.plain.get("n")
        except redis.ResponseError:
            return True

    server.plain.config_set("lua-time-limit", 10)
    r = connect(f"{relay.url}/{database}", socket_timeout=30)
    r.incr("n")
    relay.rewrite_reply = lose_and_get_busy
    assert r.incr("n") == 2


@contextmanager
def restarting(server):
    def restart():
        server.kill()
        server.start()

    server.process.send_signal(signal.SIGSTOP)
    timer = threading.Timer(0.5, restart)
    timer.start()
    try:
        yield
    finally:
        timer.join()


def test_a_write_that_a_restart_took_is_an_outage_and_is_not_sent_again(server, connect):
    """A worker may have taken a job before the restart, so a second one would run twice."""
    r = connect(server.url, socket_timeout=30, retries=3)
    r.incr("before")
    with restarting(server), pytest.raises(redis.ConnectionError) as raised:
        r.incr("n")
    assert isinstance(raised.value, verdis.Unknown) and raised.value.cause == "session_lost"
    assert not server.plain.exists("n")


def test_a_commit_that_a_restart_took_is_a_conflict_as_with_redis_py(server):
    with verdis.from_url(server.url, socket_timeout=30).pipeline() as pipe:
        pipe.watch("n")
        pipe.multi()
        with restarting(server), pytest.raises(redis.WatchError):
            pipe.incr("n").execute()
    assert not server.plain.exists("n")


def test_a_dead_server_among_several_costs_only_its_own_calls(server, connect, endless_default):
    with Server() as dead:
        clients = [
            connect(one.url, socket_timeout=1000, socket_connect_timeout=0.5)
            for one in (dead, server)
        ]
        assert [r.incr("n") for r in clients] == [1, 1]
        dead.kill()
        with pytest.raises(redis.ConnectionError):
            clients[0].get("n")
        for count in range(2, 200):
            with pytest.raises(redis.ConnectionError):
                clients[0].incr("n")
            assert clients[1].incr("n") == count


# The signal can also come inside a finaliser.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_signals_timeout_error_never_doubles_a_write(server):
    def interrupt(*_):
        nonlocal is_calling
        if is_calling:
            is_calling = False
            raise TimeoutError

    r = verdis.Redis(host="127.0.0.1", port=server.port)
    r.ping()
    returned, interrupted, is_calling = [], 0, False
    # The test's own timeout uses SIGALRM.
    before = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        for number in range(100_000):
            try:
                is_calling = True
                r.rpush("list", number)
                is_calling = False
                returned.append(number)
            except (TimeoutError, redis.RedisError):
                is_calling = False
                interrupted += 1
            if interrupted == 300:
                break
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    pushed = [int(number) for number in server.plain.lrange("list", 0, -1)]
    assert len(pushed) == len(set(pushed))
    assert set(returned) <= set(pushed)
    assert interrupted == 300


def test_what_a_session_does_is_counted_and_logged(server, proxy, caplog):
    r, before = verdis.from_url(proxy.url), verdis.stats()
    unseen = server.plain.script_load(f"return redis.call('INCR', 'secret') -- {time.time()}")
    server.plain.execute_command("ACL SETUSER default -multi")
    with caplog.at_level(logging.INFO, "verdis"):
        proxy.lose_reply("INCRBY")
        r.incr("secret")
        r.evalsha(unseen, 0)
        proxy.lose_reply("EVALSHA")
        with pytest.raises(verdis.Unknown):
            r.evalsha(unseen, 0)
    counted = {name: count - before[name] for name, count in verdis.stats().items()}
    assert counted == {
        "saved_writes": 1,
        "unknown_writes": 1,
        "unguarded_writes": 1,
        "lost_writes": 0,
        "replica_fallbacks": 0,
    }
    assert [record.counter for record in caplog.records] == [
        "saved_writes",
        "unguarded_writes",
        "unknown_writes",
    ]
    assert all(f"127.0.0.1:{proxy.port}" in line for line in caplog.messages)
    assert "closed" in caplog.messages[0] and "secret" not in caplog.text
