import asyncio
import logging
import sqlite3
import threading

import pytest

import verdis
import verdis.asyncio


@pytest.fixture
def r(server):
    for n, key in enumerate("abab", 1):
        server.plain.xadd(f"in:{key}", {"n": n, "at": n - 1}, id=f"{n}-0")
    return verdis.from_url(server.url, decode_responses=True)


def names(entries):
    return " ".join(entry.stream[-1] + entry["n"] for entry in entries)


def test_streams_are_merged_and_a_gap_names_its_own(r):
    assert names(r.replay(["in:b", "in:a"])) == names(r.replay(match="in:*")) == "a1 b2 a3 b4"
    assert names(r.replay(match="in:*", event_time="at", lateness=1, since="3-0")) == "b4"
    r.xtrim("in:b", 1, approximate=False)
    with pytest.raises(verdis.Incomplete) as raised:
        list(r.replay(match="in:*", since="2-0"))
    assert raised.value.summary.gaps[-1].stream == "in:b"
    with pytest.raises(ValueError, match="not both"):
        r.replay("in:a", match="in:*")


def test_a_pattern_leaves_out_the_copy(r):
    for _ in range(2):
        r.replay(match="in:*", job="j", catch_up=True).copy_to("in:all")
    assert r.xlen("in:all") == 4


def test_a_follower_goes_on_live_until_it_is_stopped(r, tmp_path):
    def follower():
        return r.replay(match="in:*", follow=True, job="j", state=tmp_path / "state")

    replay, seen = follower(), []
    for entry in replay:
        seen.append(entry)
        if entry["n"] == "4":
            r.xadd("in:a", {"n": 5}, id="5-0")
        if entry["n"] == "5":
            replay.stop()
    assert (names(seen), replay.summary.delivered) == ("a1 b2 a3 b4 a5", 5)

    idle = follower()
    threading.Timer(0.1, idle.stop).start()
    assert idle.run(seen.append).delivered == 0


def test_a_follower_waits_out_an_outage_and_writes_each_row_once(r, tmp_path, caplog):
    def handle(entry):
        db.execute("INSERT INTO seen VALUES (?)", [entry["n"]])
        if next(failures, False):
            raise ConnectionRefusedError

    db, failures, dead = sqlite3.connect(tmp_path / "db"), iter([False, True, True]), []
    db.execute("CREATE TABLE seen (n INTEGER)")
    options = {"follow": True, "limit": 4, "dead_letter": lambda *letter: dead.append(letter)}
    with caplog.at_level(logging.WARNING, "verdis"):
        r.replay(match="in:*", job="j", **options).run(handle, db=db)
    assert ([n for (n,) in db.execute("SELECT n FROM seen")], dead) == ([1, 2, 3, 4], [])
    assert caplog.text.count("waiting to try again") == 1
    db.close()


def test_dead_letters_come_back_from_their_file_with_their_keys(r, tmp_path):
    def keep(entry, error):
        lines.append(entry.to_dead_letter(type(error).__name__))

    lines, path = [], tmp_path / "dead"
    r.replay("in:a", source="shop", key_fields="at", dead_letter=keep).run(lambda e: e["absent"])
    path.write_text("\n".join(lines * 2))
    assert [entry.idempotency_key for entry in r.replay(file=path)] == ["shop/0", "shop/2"]
    r.replay(file=path).copy_to("copy", keep_ids=True)
    assert r.xrange("copy") == r.xrange("in:a")


def test_a_dead_letter_that_applied_in_part_is_not_applied_again(r, tmp_path, caplog):
    def keep(entry, error):
        assert entry.effects_possible
        path.write_text(entry.to_dead_letter("why"))

    path, commands = tmp_path / "dead", ["INCR sum", "RPUSH list:{{n}} x"]
    r.set("list:1", "text")
    assert r.replay("in:a", dead_letter=keep).apply(*commands).partly_failed == ["1-0"]
    r.delete("list:1")
    with pytest.raises(verdis.Incomplete, match="would double"):
        r.replay(file=path).apply(*commands)
    assert r.get("sum") == "2"
    assert "by hand" in caplog.text


def test_a_dead_letter_stream_is_replayed_once_by_its_key_and_not_by_a_pattern(r, caplog):
    r.consume("in:a", "g", drain=True, max_deliveries=1, dead_letter_stream="in:dead").apply(
        "INCR {{x}}"
    )
    r.xadd("in:dead", r.xrange("in:dead")[0][1])
    assert names(r.replay(match="in:*")) == "a1 b2 a3 b4"
    assert caplog.text.count("left out the dead letters in 'in:dead'") == 1
    keys, db = [], sqlite3.connect(":memory:")
    r.replay("in:dead", job="j").run(lambda entry: keys.append(entry.idempotency_key), db=db)
    db.close()
    assert keys == ["in:a/1-0", "in:a/3-0"]


def test_asyncio_follows_into_templates_and_shows_its_progress(r, server):
    async def main():
        async with verdis.asyncio.from_url(server.url) as client:
            replay = client.replay(["in:a", "in:b"], follow=True, job="j")
            running = asyncio.create_task(replay.apply("INCRBY sum {{n}}"))
            await client.xadd("in:b", {"n": 5})
            while not running.done() and (replay.summary is None or replay.summary.delivered < 5):
                await asyncio.sleep(0.01)
            replay.stop()
            return await running

    assert (asyncio.run(main()).delivered, r.get("sum")) == (5, "15")
