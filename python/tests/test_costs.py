"""Scripts that the server already has, and what clients leave on it."""

import asyncio
import os
import uuid

import pytest
import redis

import verdis


@pytest.fixture
def source(server):
    """A script that the server has, and this process has never seen."""
    text = f"return redis.call('INCR', KEYS[1]) -- {uuid.uuid4()}"
    server.plain.script_load(text)
    return text


@pytest.mark.parametrize("is_pipeline", [False, True])
def test_a_script_of_a_plain_client_on_our_pool_gets_its_reply(server, proxy, source, is_pipeline):
    r = redis.Redis(connection_pool=verdis.ConnectionPool.from_url(proxy.url))
    script = r.register_script(source)
    r.incr("other")
    proxy.lose_reply("EVAL")
    if is_pipeline:
        assert script(["n"], client=r.pipeline()).execute() == [1]
    else:
        assert script(["n"]) == 1
    assert (proxy.fired, server.plain.get("n")) == (1, b"1")


def test_an_asyncio_script_on_our_pool_gets_its_reply(server, proxy, source):
    async def main():
        pool = verdis.asyncio.ConnectionPool.from_url(proxy.url)
        r = redis.asyncio.Redis(connection_pool=pool)
        await r.incr("other")
        proxy.lose_reply("EVAL")
        try:
            return await r.register_script(source)(["n"])
        finally:
            await pool.disconnect()

    assert (asyncio.run(main()), proxy.fired, server.plain.get("n")) == (1, 1, b"1")


def test_a_caller_that_has_only_the_digest_never_sees_noscript(server, source):
    r, digest = verdis.from_url(server.url), server.plain.script_load(source)
    before = verdis.stats()
    assert [r.evalsha(digest, 1, "n") for _ in range(3)] == [1, 2, 3]
    assert verdis.stats() == before


def test_clients_that_follow_each_other_use_the_same_key(server):
    for count in range(1, 51):
        with verdis.from_url(server.url) as r:
            assert r.incr("n") == count
    assert len(server.plain.keys("verdis:session:*")) == 1
    assert verdis.from_url(server.url).keys() == [b"n"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_borrows_no_key_of_its_parent(server):
    kept = verdis.from_url(server.url)
    kept.incr("n")
    with verdis.from_url(server.url) as closed:
        closed.incr("n")
    if (child := os.fork()) == 0:
        try:
            kept.incr("n")
            os._exit(verdis.from_url(server.url).incr("n"))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 4
    assert (kept.incr("n"), verdis.from_url(server.url).incr("n")) == (5, 6)
    assert len(server.plain.keys("verdis:session:*")) == 4


def test_a_function_whose_reply_is_lost_has_run_once_and_shows_the_outage(server, proxy):
    library = "redis.register_function('add', function(k) return redis.call('INCR', k[1]) end)"
    server.plain.function_load(f"#!lua name=own\n{library}")
    r = verdis.Redis(host=proxy.host, port=proxy.port)
    proxy.cut_before("FCALL")
    assert r.fcall("add", 1, "n") == 1
    proxy.lose_reply("FCALL")
    with pytest.raises(verdis.ReplyNotKept) as raised:
        r.fcall("add", 1, "n")
    assert isinstance(raised.value, redis.ConnectionError)
    assert (proxy.fired, server.plain.get("n")) == (2, b"2")
