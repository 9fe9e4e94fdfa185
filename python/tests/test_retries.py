"""Whatever redis-py is told to retry, it never gets to send again what may have applied."""

import asyncio

import pytest
import redis
import redis.asyncio.retry
from redis.backoff import NoBackoff

import verdis

THRICE = redis.retry.Retry(NoBackoff(), 3)
EVERYTHING = {"retry": THRICE, "retry_on_error": [redis.RedisError]}


@pytest.fixture
def unseen(server, request):
    """A script whose reply a session cannot keep, since it has not seen the source."""
    return server.plain.script_load(f"return redis.call('INCR', 'n') -- {request.node.name}")


@pytest.mark.parametrize("way", ["argument", "set_retry", "asyncio"])
def test_unknown_is_not_retried(server, proxy, unseen, way):
    async def call():
        retry = redis.asyncio.retry.Retry(NoBackoff(), 3, (Exception,))
        async with verdis.asyncio.from_url(proxy.url, retry=retry) as r:
            await r.evalsha(unseen, 0)

    r = verdis.from_url(proxy.url, **(EVERYTHING if way == "argument" else {}))
    r.ping()
    if way == "set_retry":
        r.set_retry(redis.retry.Retry(NoBackoff(), 3, (redis.RedisError,)))
    proxy.lose_reply("EVALSHA")
    with pytest.raises(verdis.Unknown):
        asyncio.run(call()) if way == "asyncio" else r.evalsha(unseen, 0)
    assert server.plain.get("n") == b"1"


def test_a_commit_in_doubt_does_not_become_a_conflict(server, proxy, unseen):
    def add(pipe):
        pipe.multi()
        pipe.evalsha(unseen, 0)

    proxy.lose_reply("EXEC")
    with pytest.raises(verdis.Unknown):
        verdis.from_url(proxy.url, **EVERYTHING).transaction(add, "watched")
    assert server.plain.get("n") == b"1"


@pytest.mark.parametrize("is_atomic", [False, True])
def test_a_half_failed_pipeline_is_not_retried(server, is_atomic):
    r = verdis.from_url(server.url, **EVERYTHING)
    with pytest.raises(redis.ResponseError, match="WRONGTYPE"):
        r.pipeline(is_atomic).incr("n").lpush("n", "x").execute()
    assert server.plain.get("n") == b"1"


def test_a_refused_login_does_not_repeat_its_pipeline(server):
    r = verdis.from_url(server.url, retry=THRICE, retry_on_error=[redis.ConnectionError])
    with pytest.raises(redis.ResponseError):
        r.pipeline(False).incr("n").auth("wrong", "nobody").execute()
    assert server.plain.get("n") == b"1"


RETRIES_PIPELINES = pytest.mark.needs_redis_py((5, 0, 2), "ignores retry_on_error in a pipeline")


@pytest.mark.parametrize(
    "is_atomic", [None, *(pytest.param(each, marks=RETRIES_PIPELINES) for each in (False, True))]
)
def test_what_the_server_refused_whole_is_still_retried(server, is_atomic):
    class MakeRoom(NoBackoff):
        def compute(self, failures):
            server.plain.config_set("maxmemory", 0)
            return 0

    retry, errors = redis.retry.Retry(MakeRoom(), 1), [redis.OutOfMemoryError]
    r = verdis.from_url(server.url, retry=retry, retry_on_error=errors)
    r.incr("n")
    server.plain.config_set("maxmemory", 1)
    if is_atomic is None:
        assert r.incr("n") == 2
    else:
        assert r.pipeline(is_atomic).incr("n").incr("m").execute() == [2, 1]


@pytest.mark.needs_redis_py((7,), "does not move connections")
def test_a_failed_move_after_a_write_does_not_hide_its_reply(server):
    def move(reply, **_):
        r.connection.mark_for_reconnect()
        server.kill()
        return reply

    settings = verdis.Settings(deadline=0)
    r = verdis.from_url(server.url, single_connection_client=True, settings=settings)
    r.set_response_callback("INCRBY", move)
    assert r.incr("n") == 1
