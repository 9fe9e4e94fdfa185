import asyncio
import json

import pytest

import verdis
import verdis.asyncio

ADD = "HINCRBY balances {{payload.user}} {{payload.cents}}"


@pytest.fixture
def r(server, proxy):
    for n in range(1, 7):
        payload = {"type": "refund" if n % 3 == 0 else "order", "user": f"u {n % 2}", "cents": n}
        server.plain.xadd("orders", {"payload": json.dumps(payload)}, id=f"{n}-0")
    return verdis.from_url(proxy.url, decode_responses=True)


def cents(entries):
    return [int(entry.lookup("payload.cents")) for entry in entries]


def test_paths_and_filters_choose_entries(r, caplog):
    assert cents(r.replay("orders", where={"payload.type": "refund"})) == [3, 6]
    assert cents(r.replay("orders", key_fields="payload.user")) == [1, 2]
    either = '.payload.type == "refund" or .payload.cents < 2'
    assert cents(r.replay("orders", filter=either)) == [1, 3, 6]
    assert not caplog.text

    summary = r.replay("orders", where={"payload.kind": "refund"}).run(print)
    assert (summary.filtered, summary.absent_fields) == (6, ["payload.kind"])
    assert "no entry had a field 'payload.kind'" in caplog.text
    with pytest.raises(ValueError, match="write =="):
        list(r.replay("orders", filter='.payload.type = "refund"'))


def test_templates_apply_once_through_a_lost_reply_and_a_rerun(r, proxy):
    proxy.lose_reply("HINCRBY")
    assert r.replay("orders", job="j", limit=4).apply(ADD, "INCR n").delivered == 4
    assert r.replay("orders", job="j").apply(ADD, "INCR n").delivered == 2
    assert proxy.fired == 1
    assert (r.hgetall("balances"), r.get("n")) == ({"u 1": "9", "u 0": "12"}, "6")
    with pytest.raises(verdis.Incomplete, match="another target"):
        r.replay("orders", job="j").apply(ADD)
    with pytest.raises(ValueError, match="never closed"):
        r.replay("orders").apply("INCR {{n")


def test_bad_json_fails_its_entry(r):
    r.xadd("orders", {"payload": "{"}, id="7-0")
    with pytest.raises(ValueError, match="not valid JSON"):
        cents(r.replay("orders"))
    dead = []
    replay = r.replay("orders", dead_letter=lambda entry, error: dead.append((entry, error)))
    assert replay.apply(ADD).delivered == 6
    assert [(entry.id, "not valid JSON" in str(error)) for entry, error in dead] == [("7-0", True)]


def test_asyncio_applies_templates_and_copies_with_ids(r, proxy):
    async def main():
        async with verdis.asyncio.from_url(proxy.url) as client:
            await client.replay("orders", filter=".payload.cents > 5").apply(ADD)
            await client.replay("orders").copy_to("copy", keep_ids=True)

    asyncio.run(main())
    assert r.hgetall("balances") == {"u 0": "6"}
    assert r.xrange("copy") == r.xrange("orders")
