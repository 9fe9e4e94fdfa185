import logging
import pickle
import subprocess

import pytest
import redis
from servers import Server, free_port

import verdis

BRIEF = verdis.Settings(deadline=0.3)


def test_redis_py_alone_doubles_and_the_proxy_says_so(server, proxy):
    proxy.lose_reply("INCRBY")
    retry = redis.retry.Retry(redis.backoff.NoBackoff(), 1)
    errors = [redis.ConnectionError]
    redis.Redis(host=proxy.host, port=proxy.port, retry=retry, retry_on_error=errors).incr("n")
    assert server.plain.get("n") == b"2"
    assert [finding.kind for finding in proxy.findings()] == ["resent"]


@pytest.mark.parametrize("fault", ["lose_reply", "cut_before"])
def test_writes_apply_once_with_their_replies(r, server, proxy, fault):
    inject = getattr(proxy, fault)
    inject("INCRBY")
    assert r.incr("n") == 1
    r.rpush("list", "a", "b")
    inject("LPOP")
    assert r.lpop("list") == b"a"
    for count, is_atomic in ((2, False), (3, True)):
        inject("INCRBY")
        assert r.pipeline(is_atomic).incr("n").get("n").execute() == [count, b"%d" % count]
    inject("EVAL")
    assert r.register_script("return redis.call('INCR', KEYS[1])")(["n"]) == 4
    inject("SET")
    assert r.lock("lock").acquire(blocking=False)
    inject("GET")
    assert r.get("n") == b"4"
    assert (proxy.fired, server.plain.get("n"), server.plain.llen("list")) == (7, b"4", 1)


def test_a_watched_commit_is_not_repeated(r, server, proxy):
    def add(pipe):
        old = int(pipe.get("n") or 0)
        pipe.multi()
        pipe.set("n", old + 1)

    proxy.lose_reply("EXEC")
    r.transaction(add, "n")
    assert (proxy.fired, server.plain.get("n")) == (1, b"1")


def test_a_watch_that_was_cut_shows_at_the_read_as_in_redis_py(r, server, proxy):
    with r.pipeline() as pipe:
        pipe.watch("n")
        proxy.lose_reply("GET")
        with pytest.raises(redis.WatchError, match="ConnectionError"):
            pipe.get("n")
    assert not server.plain.exists("n")
    assert r.pipeline().set("n", 2).execute() == [True]


def test_random_cuts_change_nothing(r, server, proxy):
    r.ping()
    proxy.cut_at_random(25, seed=1)
    for start in range(0, 300, 3):
        assert r.incr("n") == start + 1
        assert r.pipeline(start % 2).incr("n").incr("n").execute() == [start + 2, start + 3]
    assert proxy.fired > 3 and server.plain.get("n") == b"300"


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("protocol", [2, 3])
def test_replies_are_those_of_redis_py(server, protocol, decode):
    def replies(kind, db):
        pipe = kind(port=server.port, db=db, protocol=protocol, decode_responses=decode).pipeline(
            False
        )
        pipe.set("s", "é").get("s").incrby("n", 2**62).incrbyfloat("f", 0.5).mget("s", "none")
        pipe.hset("h", mapping={"a": memoryview(b"1")}).hgetall("h").sadd("set", 1).smembers("set")
        pipe.zadd("z", {"a": 1.5}).zrange("z", 0, -1, withscores=True).zpopmin("z").lpop("none")
        return repr(pipe.incr("s").execute(raise_on_error=False))

    assert replies(verdis.Redis, 1) == replies(redis.Redis, 2)


def test_a_selected_database_outlasts_a_cut(server, proxy):
    r = verdis.from_url(proxy.url, single_connection_client=True)
    r.select(3)
    proxy.cut_before("INCRBY")
    r.incr("n")
    assert redis.Redis(port=server.port, db=3).get("n") == b"1"


def test_a_write_in_doubt_is_unknown_and_not_retried(server, proxy):
    sha = server.plain.script_load("return redis.call('INCR', 'n') -- never seen by Verdis")
    server.plain.execute_command("ACL SETUSER default -multi")
    proxy.lose_reply("EVALSHA")
    with pytest.raises(verdis.Unknown) as raised:
        verdis.Redis(host=proxy.host, port=proxy.port).evalsha(sha, 0)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, verdis.Unknown) and isinstance(error, redis.ConnectionError)
        assert (error.cause, str(error)) == ("closed", str(raised.value))
    assert server.plain.get("n") == b"1"


def test_a_read_that_finds_no_server_is_a_connection_error(server):
    r = verdis.from_url(server.url, single_connection_client=True, settings=BRIEF)
    r.ping()
    server.kill()
    with pytest.raises(redis.ConnectionError):
        r.get("n")
    server.start()
    assert r.incr("n") == 1


def test_a_cut_pop_that_cannot_be_guarded_is_logged_and_raised_as_in_redis_py(
    server, proxy, caplog
):
    server.plain.rpush("list", "a")
    server.plain.execute_command("ACL SETUSER default -@scripting")
    proxy.lose_reply("BLPOP")
    with caplog.at_level(logging.WARNING), pytest.raises(redis.ConnectionError):
        verdis.from_url(proxy.url).blpop("list", 1)
    assert "unknown" in caplog.text


def test_a_subscription_comes_back_after_a_cut(r, server):
    with r.pubsub() as subscriber:
        subscriber.subscribe("news")
        assert subscriber.get_message(timeout=30)["type"] == "subscribe"
        subscriber.connection.disconnect()
        assert subscriber.get_message(timeout=30)["type"] == "subscribe"
        assert r.publish("news", "hello") >= 1
        assert subscriber.get_message(timeout=30)["data"] == b"hello"


def test_unix_sockets_and_tls_have_sessions(tmp_path):
    key, certificate, port = str(tmp_path / "key"), str(tmp_path / "certificate"), free_port()
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
    make += " -addext subjectAltName=DNS:localhost -addext basicConstraints=critical,CA:FALSE"
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    tls = f"tls-port {port}\ntls-key-file {key}\ntls-cert-file {certificate}\ntls-auth-clients no\n"
    with Server(config=tls) as server:
        secured = verdis.from_url(f"rediss://localhost:{port}", ssl_ca_certs=certificate)
        for count, r in enumerate([secured, verdis.Redis(unix_socket_path=server.socket)], 1):
            assert r.incr("n") == r.once(f"id-{count}").incr("m") == count
            assert len(server.plain.keys("verdis:session:*")) == count


def test_denied_scripts_fail_with_the_remedy_unless_allowed(server):
    server.plain.execute_command("ACL SETUSER app on >secret ~* +@all -@scripting")
    login = {"port": server.port, "username": "app", "password": "secret"}
    with pytest.raises(redis.ResponseError, match="at-most-once"):
        verdis.Redis(**login).incr("n")
    assert verdis.Redis(**login, settings=verdis.Settings(allow_at_most_once=True)).incr("n") == 1


def test_what_cannot_be_covered_is_refused(server):
    with pytest.raises(ValueError, match="without a session"):
        verdis.Redis(connection_pool=server.plain.connection_pool)
    r = verdis.from_url(server.url)
    for bad in (
        lambda: r.set("n", None),
        r.pipeline(False).incr("n").execute_command("MONITOR").execute,
    ):
        with pytest.raises(redis.DataError):
            bad()
    with pytest.raises(redis.DataError):
        verdis.Connection(port=server.port).send_packed_command([b"*1\r\n$9\r\nPING\r\n"])
    assert r.get("n") is None


def test_cleaning_up_a_watch_does_not_hide_unknown(server, proxy):
    r = verdis.from_url(proxy.url, settings=verdis.Settings(deadline=0), socket_timeout=2)
    pipe = r.pipeline()
    pipe.watch("n")
    pipe.multi()
    proxy.stall("EXEC")
    proxy.stall("UNWATCH")
    with pytest.raises(verdis.Unknown):
        pipe.incr("n").execute()
    assert server.plain.get("n") == b"1"


def test_the_usual_imports_are_there():
    from verdis.cluster import RedisCluster
    from verdis.exceptions import LockError, Unknown
    from verdis.sentinel import Sentinel, SentinelConnectionPool

    assert (RedisCluster, Sentinel) == (verdis.RedisCluster, verdis.Sentinel)
    assert (LockError, Unknown) == (redis.exceptions.LockError, verdis.Unknown)
    assert verdis.asyncio.ConnectionError is redis.ConnectionError
    pool = SentinelConnectionPool("main", Sentinel([]))
    assert pool.connection_class is verdis.SentinelManagedConnection


def test_the_fault_proxy_keeps_the_database_of_a_unix_url(server, fault_proxy):
    verdis.from_url(fault_proxy(f"unix://{server.socket}?db=2").url).incr("n")
    assert redis.Redis(port=server.port, db=2).get("n") == b"1"
