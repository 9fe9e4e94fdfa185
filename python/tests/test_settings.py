"""Each setting takes effect, and each option that cannot is refused."""

import logging

import pytest
import redis
from redis.crc import key_slot

import verdis


def test_the_prefix_and_receipt_ttl_shape_the_keys(server):
    r = verdis.from_url(
        server.url, settings=verdis.Settings(receipt_prefix="app:", receipt_ttl=1000)
    )
    r.incr("n")
    sessions = set(server.plain.keys("app:session:*"))
    r.once("id").incr("n")
    (receipt,) = set(server.plain.keys("app:*")) - set(server.plain.keys("app:session:*"))
    assert len(sessions) == 1 and not server.plain.keys("verdis:*")
    assert 800 < server.plain.ttl(receipt) <= 1000


def test_sharded_keeps_each_key_of_verdis_in_the_slot_of_its_data(server):
    r = verdis.from_url(server.url, settings=verdis.Settings(sharded=True))
    assert r.pipeline(transaction=False).incr("a").incr("b").execute() == [1, 1]
    sessions = server.plain.keys("verdis:session:*")
    assert {key_slot(key) for key in sessions} == {key_slot(b"a"), key_slot(b"b")}

    assert r.once("id").incr("c") == r.once("id").incr("c") == 1
    receipts = set(server.plain.keys("verdis:*{*")) - set(server.plain.keys("verdis:session:*"))
    assert {key_slot(key) for key in receipts} == {key_slot(b"c")}
    with pytest.raises(TypeError, match="sharded"):
        verdis.Settings(sharded="no")


def test_the_salt_changes_the_key_ids_in_the_log(server, caplog):
    with caplog.at_level(logging.DEBUG, "verdis.operation"):
        for salt in (b"a", b"a", b"b"):
            r = verdis.from_url(server.url, settings=verdis.Settings(key_salt=salt))
            r.pipeline().incr("n").run()
    first, same, other = (record.verdis["key_id"] for record in caplog.records)
    assert first == same != other


def test_a_fingerprint_refuses_its_id_for_another_request(server):
    once = verdis.from_url(server.url).once("id")
    first, same, other = (
        once.transact(lambda tx: tx.queue.incr("n"), fingerprint=request) for request in "aab"
    )
    assert (first.kind, same.kind) == ("committed", "already_committed")
    assert other.kind not in (first.kind, same.kind) and other.error is not None
    assert server.plain.get("n") == b"1"


@pytest.mark.needs_redis_py((5, 1), "has no client-side cache")
def test_client_side_caching_is_refused(server):
    from redis.cache import CacheConfig

    options = {"host": "127.0.0.1", "port": server.port, "protocol": 3}
    with pytest.raises(ValueError, match="caching"):
        verdis.Redis(**options, cache_config=CacheConfig())
    pool = redis.ConnectionPool(verdis.Connection, **options, cache_config=CacheConfig())
    with pytest.raises(ValueError, match="caching"):
        pool.make_connection()


def test_a_tls_option_that_an_id_would_ignore_is_refused(server):
    r = verdis.Redis(host="127.0.0.1", port=server.port, ssl=True, ssl_password="secret")
    with pytest.raises(ValueError, match="ssl_password"):
        r.once("id").incr("n")
