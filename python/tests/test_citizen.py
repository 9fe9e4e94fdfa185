"""Forks, threads, gevent, signals and asyncio."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
from servers import run_python, wait_for

import verdis


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_single", [False, True])
def test_a_forked_child_has_its_own_session(server, is_single):
    r = verdis.from_url(server.url, single_connection_client=is_single)

    def count(name):
        r.once(name).incr("ids")
        return [r.incr(name) for _ in range(200)] == list(range(1, 201))

    assert count("before")
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if count("child") else 1)
        finally:
            os._exit(2)
    assert count("parent")
    assert (os.waitpid(child, 0)[1], r.get("ids")) == (0, b"3")


def test_threads_get_their_own_replies(r, proxy):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: r.ping(), range(8)))
        proxy.lose_reply("INCRBY", after=20, times=5)
        counts = threads.map(lambda name: [r.incr(name) for _ in range(50)], range(8))
        assert list(counts) == [list(range(1, 51))] * 8
    assert proxy.fired == 5


def test_gevent_runs_other_greenlets_meanwhile(server):
    code = """
from gevent import monkey; monkey.patch_all()
import gevent, sys, verdis
r = verdis.from_url(sys.argv[1], socket_timeout=60)
waiter = gevent.spawn(r.blpop, "list", 0)
gevent.idle()
ids = [gevent.spawn(r.once(str(n)).incr, "n") for n in range(20)]
r.rpush("list", sum(each.get() for each in ids))
print(waiter.get())
"""
    assert "b'210'" in run_python(code, server.url).stdout


@pytest.mark.parametrize("through", [lambda r: r, lambda r: r.once("id")], ids=["session", "once"])
def test_ctrl_c_ends_a_wait_and_leaves_no_reply_behind(r, proxy, caplog, through):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    r.set("other", "mine")
    proxy.stall("INCRBY")

    def interrupt():
        wait_for(lambda: proxy.fired)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
        thread.submit(interrupt)
        through(r).incr("n")
    assert "unknown" in caplog.text
    assert (r.get("other"), r.incr("m")) == (b"mine", 1)


@pytest.mark.parametrize("is_single", [False, True])
def test_a_signal_between_send_and_read_leaves_no_reply_behind(server, monkeypatch, is_single):
    def interrupt(*_, **__):
        monkeypatch.undo()
        raise KeyboardInterrupt

    r = verdis.from_url(server.url, single_connection_client=is_single)
    r.mset({"first": "theirs", "second": "mine"})
    monkeypatch.setattr(r, "parse_response", interrupt)
    with pytest.raises(KeyboardInterrupt):
        r.get("first")
    assert r.get("second") == b"mine"


def test_asyncio_writes_apply_once(server, proxy):
    async def main():
        async with verdis.asyncio.from_url(proxy.url) as r:
            proxy.lose_reply("INCRBY", times=2)
            assert await r.incr("n") == 1
            for count, is_atomic in ((2, False), (3, True)):
                proxy.lose_reply("INCRBY")
                assert await r.pipeline(is_atomic).incr("n").execute() == [count]
            report = await r.pipeline(False).incr("n").lpush("n", "x").run()
            assert [op.verdict for op in report] == ["confirmed", "failed"]
            assert [await r.once("id").incr("n") for _ in range(2)] == [5, 5]

    asyncio.run(main())
    assert proxy.fired >= 3 and server.plain.get("n") == b"5"


def test_a_cancelled_task_leaves_no_reply_behind(proxy):
    async def main():
        async with verdis.asyncio.from_url(proxy.url, single_connection_client=True) as r:
            await r.set("other", "mine")
            proxy.stall("INCRBY")
            task = asyncio.create_task(r.incr("n"))
            while not proxy.fired:
                await asyncio.sleep(0.01)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (await r.get("other"), await r.incr("m")) == (b"mine", 1)

    asyncio.run(main())


def test_install_reaches_stock_clients_and_warns_of_old_connections(server, proxy):
    code = """
import asyncio, redis, redis.asyncio, sys, verdis
old = redis.from_url(sys.argv[1]); old.ping()
verdis.install()
async def main():
    async with redis.asyncio.from_url(sys.argv[1]) as r:
        return await r.decr("m")
print(redis.from_url(sys.argv[1]).incr("n"), asyncio.run(main()))
"""
    proxy.lose_reply("INCRBY")
    proxy.lose_reply("DECRBY")
    result = run_python(code, proxy.url)
    assert (result.stdout, proxy.fired) == ("1 -1\n", 2), result.stderr
    assert "UnprotectedWarning" in result.stderr


@pytest.mark.parametrize("first", ["import valkey", ""], ids=["imported before", "imported after"])
@pytest.mark.parametrize(
    "call",
    [
        "valkey.from_url(sys.argv[1]).incr('n')",
        "asyncio.run(valkey.asyncio.from_url(sys.argv[1]).incr('n'))",
    ],
)
def test_install_warns_of_valkey_py_when_it_connects(server, first, call):
    code = f"""
import asyncio, sys, verdis
{first}
verdis.install()
import valkey, valkey.asyncio
print("so far no warning", file=sys.stderr)
print({call})
"""
    result = run_python(code, server.url)
    assert result.stdout == "1\n" and result.stderr.startswith("so far"), result.stderr
    assert "UnprotectedWarning: verdis.install() does not protect valkey-py" in result.stderr


def test_install_counts_the_connections_that_valkey_py_has_made(server):
    code = (
        "import sys, valkey, verdis; r = valkey.from_url(sys.argv[1]); r.ping(); verdis.install()"
    )
    assert "UnprotectedWarning: 1 connections" in run_python(code, server.url).stderr


def test_install_does_not_need_valkey_py():
    result = run_python("import sys, verdis; sys.modules['valkey'] = None; verdis.install()")
    assert (result.returncode, result.stderr) == (0, "")


def test_install_has_no_warning_for_fakes():
    code = """
import fakeredis, verdis
old = fakeredis.FakeRedis(); old.ping()
verdis.install()
print(fakeredis.FakeRedis().incr("n"), fakeredis.FakeValkey().incr("n"))
"""
    result = run_python(code)
    assert (result.stdout, result.stderr) == ("1 1\n", "")


@pytest.mark.parametrize(
    "call",
    [
        lambda r: verdis.Settings(deadline=float("nan")),
        lambda r: verdis.Settings(key_salt="text"),
        lambda r: verdis.Settings(allow_at_most_once="no"),
        lambda r: verdis.Redis(connection_pool=r.connection_pool, settings={"deadline": 1}),
        lambda r: r.once(""),
        lambda r: r.once(5),
        lambda r: r.execute_command(""),
        lambda r: r.transact(print, attempts=0),
        lambda r: r.transact(print, fingerprint="without an id"),
        lambda r: r.transact(lambda tx: (yield)),
        lambda r: r.transact(print, deadline=float("inf")),
        lambda r: r.replay("s", sincee="1h"),
        lambda r: list(r.replay("s", since="the day after never")),
        lambda r: list(r.replay("s", since="09:00", tz="Nowhere")),
        lambda r: list(r.replay("s", job="no-state")),
    ],
)
def test_bad_arguments_raise_ordinary_errors(server, call):
    with pytest.raises((ValueError, TypeError, OverflowError, redis.DataError)):
        call(verdis.from_url(server.url))
