"""A client on a fakeredis pool. What it promises is also run on a real server."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import fakeredis
import pytest
import redis

import verdis


@pytest.fixture
def fake(server):
    """Its address is the real server's, to show that nothing goes there."""
    fake = fakeredis.FakeRedis(host="127.0.0.1", port=server.port, server=fakeredis.FakeServer())
    connections = server.plain.info()["total_connections_received"]
    yield fake
    assert server.plain.info()["total_connections_received"] == connections


@pytest.fixture(params=["fake", "real"])
def r(request, server):
    if request.param == "real":
        return verdis.from_url(server.url)
    return verdis.Redis(connection_pool=request.getfixturevalue("fake").connection_pool)


def test_commands_and_pipelines_work(r):
    assert r.incr("n") == 1
    assert r.pipeline(False).incr("n").get("n").execute() == [2, b"2"]
    assert r.pipeline().incr("n").execute() == [3]
    assert r.transaction(lambda pipe: (pipe.multi(), pipe.incr("n")), "n") == [4]
    assert r.actor("billing").incr("n") == 5
    with r.lock("lock"):
        assert not r.lock("lock").acquire(blocking=False)


def test_an_id_applies_once_and_returns_its_first_replies(r):
    assert [r.once(id).incr("n") for id in "aaba"] == [1, 1, 2, 1]
    for _ in range(2):
        pipeline = r.once("c").pipeline(False).incr("n").set("s", 1).hincrbyfloat("h", "f", 0.5)
        assert pipeline.execute() == [3, True, 0.5]
    assert r.once("d").pipeline().execute() == []
    assert r.get("n") == b"3"


def test_an_id_keeps_its_error(r):
    r.set("n", "text")
    for _ in range(2):
        with pytest.raises(redis.ResponseError, match="not an integer"):
            r.once("a").incr("n")
        r.set("n", 1)
    assert r.get("n") == b"1"


def test_an_id_is_refused_for_other_commands(r):
    r.once("a").incr("n")
    with pytest.raises(redis.ResponseError, match="IDCONFLICT"):
        r.once("a").incr("m")
    assert not r.exists("m")


def test_a_registered_script_applies_once(r):
    script = r.register_script("return redis.call('INCR', KEYS[1])")
    assert [script(["n"], client=r.once("a")) for _ in range(2)] == [1, 1]


def test_threads_apply_an_id_once(r):
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda n: r.once(str(n // 8)).incr(n // 8), range(160)))
    assert (set(replies), set(r.mget(range(20)))) == ({1}, {b"1"})


def test_flushall_forgets_an_id(r):
    r.once("a").incr("n")
    r.flushall()
    r.once("a").incr("n")
    assert r.get("n") == b"1"


def test_a_used_pool_keeps_its_data_and_options_and_takes_settings():
    fake = fakeredis.FakeRedis(db=3, decode_responses=True)
    fake.rpush("list", "a", "b")
    settings = verdis.Settings(receipt_prefix="app:", receipt_ttl=1000)
    r = verdis.Redis(connection_pool=fake.connection_pool, settings=settings)
    assert [r.once("a").lpop("list") for _ in range(2)] == ["a", "a"]
    assert fake.lrange("list", 0, -1) == ["b"]
    fake.select(0)
    assert 800 < fake.ttl("app:receipt:a") <= 1000


@pytest.mark.filterwarnings("ignore:FakeConnection is deprecated")
@pytest.mark.parametrize("kind", [fakeredis.FakeRedisConnection, fakeredis.FakeConnection])
def test_clients_share_ids_only_if_they_share_a_fake_server(kind):
    def client(server):
        options = {"connection_class": kind, "server": server, "settings": verdis.Settings()}
        return verdis.Redis(connection_pool=verdis.ConnectionPool(**options))

    one, other = fakeredis.FakeServer(), fakeredis.FakeServer()
    for server in one, one, other:
        client(server).once("a").incr("n")
        assert client(server).get("n") == b"1"


def test_a_url_can_be_given_a_fake_connection_class(fake, server):
    r = verdis.from_url(server.url, connection_class=fakeredis.FakeRedisConnection)
    assert [r.once("a").incr("n") for _ in range(2)] == [1, 1] and r.get("n") == b"1"


def test_asyncio():
    async def main():
        r = verdis.asyncio.Redis(connection_pool=fakeredis.FakeAsyncRedis().connection_pool)
        assert await asyncio.gather(*(r.once("a").incr("n") for _ in range(3))) == [1, 1, 1]
        assert await r.once("b").pipeline().incr("n").execute() == [2]
        assert await r.pipeline(False).incr("n").get("n").execute() == [3, b"3"]
        waiter = asyncio.create_task(r.blpop("list", 0))
        await r.once("c").rpush("list", "x")
        assert (await waiter)[1] == b"x"

    asyncio.run(main())


@pytest.mark.parametrize(
    "call",
    [
        lambda r: r.pipeline().incr("n").run(),
        lambda r: r.once("a").pipeline().incr("n").run(),
        lambda r: r.once("a").transact(lambda tx: tx.queue.incr("n")),
        lambda r: r.audit_trail("n"),
        lambda r: r.doctor(),
        lambda r: list(r.replay("s")),
        lambda r: r.consume("s", "group").run(print),
    ],
)
def test_what_a_fake_cannot_give_is_refused(fake, call):
    with pytest.raises(verdis.Error, match="a real server"):
        call(verdis.Redis(connection_pool=fake.connection_pool))
    assert not fake.keys()


def test_no_real_connection_passes_for_a_fake(server):
    class FakeConnection(redis.Connection):
        def read_response(self, *args, **kwargs):
            return super().read_response(*args, **kwargs)

    class WithARealSocket(fakeredis.FakeRedisConnection):
        _connect = redis.Connection._connect

    for kind in FakeConnection, WithARealSocket, lambda **options: redis.Connection(**options):
        with pytest.raises(ValueError, match="cannot have a session"):
            verdis.Redis(connection_pool=redis.ConnectionPool(kind, port=server.port))

    used = server.plain.connection_pool
    used.connection_class = fakeredis.FakeRedisConnection
    with pytest.raises(ValueError, match="without a session"):
        verdis.Redis(connection_pool=used)
