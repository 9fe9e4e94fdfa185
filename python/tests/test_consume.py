import asyncio
import os
import sqlite3
import subprocess
import sys
import threading

import psycopg
import pytest
from test_replay import postgres  # noqa: F401

import verdis

ALL = list(range(60))
QUICK = {"drain": True, "claim_after": 0.05}


@pytest.fixture
def r(server):
    for n in ALL:
        server.plain.xadd("orders", {"n": n, "event": n // 2}, id=f"{n + 1}-0")
    server.plain.xgroup_create("orders", "g", 0)
    return verdis.from_url(server.url, decode_responses=True)


@pytest.fixture
def db(tmp_path):
    connection = sqlite3.connect(tmp_path / "db")
    connection.execute("CREATE TABLE seen (n INTEGER)")
    yield connection
    connection.close()


def seen(db):
    return [n for (n,) in db.execute("SELECT n FROM seen ORDER BY n")]


def pending(r):
    return r.xpending("orders", "g")["pending"]


def test_a_failing_entry_is_rolled_back_and_reaches_the_dead_letter_with_its_exception(r, db):
    def handle(entry):
        db.execute("INSERT INTO seen VALUES (?)", [entry["n"]])
        tries.append(1 / (int(entry["n"]) - 7))

    tries, dead = [], []
    keep = lambda entry, error: dead.append((entry.id, type(error)))
    summary = r.consume("orders", "g", dead_letter=keep, max_deliveries=2, **QUICK).run(
        handle, db=db
    )
    assert (summary.delivered, summary.failed, pending(r)) == (59, 1, 0)
    assert (seen(db), dead) == ([n for n in ALL if n != 7], [("8-0", ZeroDivisionError)])


def test_consumers_keep_each_key_in_order_through_failures(r, tmp_path):
    def consume():
        def handle(entry):
            n = int(entry["n"])
            db.execute("INSERT INTO seen VALUES (?, ?)", [n, entry.deliveries])
            if n % 4 == 0 and entry.deliveries < 3:
                raise ValueError

        db = sqlite3.connect(tmp_path / "db", timeout=60)
        summaries.append(r.consume("orders", "g", order_by="event", **QUICK).run(handle, db=db))
        db.close()

    summaries, db = [], sqlite3.connect(tmp_path / "db")
    db.execute("CREATE TABLE seen (n INTEGER, deliveries INTEGER)")
    threads = [threading.Thread(target=consume) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    rows = db.execute("SELECT n, deliveries FROM seen ORDER BY n / 2, rowid").fetchall()
    db.close()
    assert rows == [(n, 1 if n % 4 else 3) for n in ALL]
    assert ([summary.is_drained for summary in summaries], pending(r)) == ([True] * 3, 0)

    with pytest.raises(verdis.Incomplete, match="ordered by event"):
        r.consume("orders", "g", **QUICK).run(print)
    r.consume("orders", "g", change_order=True, **QUICK).run(print)
    with pytest.raises(TypeError, match="one field"):
        r.consume("orders", "g", order_by=["a", "b"])


def test_a_page_goes_on_after_entries_that_fail(r, db):
    def handle(entry):
        db.execute("INSERT INTO seen VALUES (?)", [entry["n"]])
        if int(entry["n"]) % 2:
            raise ValueError

    r.consume("orders", "g", dead_letter_stream="dead", max_deliveries=2, **QUICK).run(
        handle, db=db
    )
    assert (seen(db), r.xlen("dead"), pending(r)) == (ALL[::2], 30, 0)


def test_an_outage_uses_up_no_deliveries(r):
    def handle(entry):
        if next(failures, False):
            raise ConnectionRefusedError

    failures = iter([False, True, True, True])
    summary = r.consume("orders", "g", dead_letter_stream="dead", max_deliveries=1, **QUICK).run(
        handle
    )
    assert (summary.delivered, summary.outages, r.exists("dead")) == (60, 1, 0)


def test_a_gap_and_an_entry_left_pending_are_raised_at_the_end(r):
    with pytest.raises(verdis.Incomplete) as raised:
        r.consume("orders", "g", max_deliveries=1, **QUICK).run(
            lambda e: e.id != "3-0" or e["absent"]
        )
    assert isinstance(raised.value.__cause__, KeyError)
    assert raised.value.summary.left_pending == pending(r) == 1
    r.xtrim("orders", 0, approximate=False)
    with pytest.raises(verdis.Incomplete) as raised:
        r.consume("orders", "g", **QUICK).run(print)
    assert (raised.value.cause, raised.value.summary.gaps[0].before) == ("gap", "3-1")


def test_stop_and_an_interrupt_free_the_rest(r):
    def handle(entry):
        if entry["n"] == "9":
            consumer.stop()
        if entry["n"] == "20" and len(numbers) == 20 and not interrupts:
            interrupts.append(entry)
            raise KeyboardInterrupt
        numbers.append(int(entry["n"]))

    numbers, interrupts, consumer = [], [], r.consume("orders", "g", claim_after=3600)
    assert consumer.run(handle).delivered == 10
    with pytest.raises(KeyboardInterrupt):
        consumer.run(handle)
    r.consume("orders", "g", claim_after=3600, drain=True).run(handle)
    assert numbers == ALL


def test_a_handler_that_commits_ends_the_run(r, db):
    def handle(entry):
        db.execute("INSERT INTO seen VALUES (1)")
        db.commit()
        db.execute("DELETE FROM seen WHERE n = 2")

    with pytest.raises(verdis.Error, match="leave committing"):
        r.consume("orders", "g", **QUICK).run(handle, db=db)
    assert seen(db) == [1]


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_handler_that_loses_its_claim_is_rolled_back(r, postgres, autocommit):  # noqa: F811
    def run(handle):
        with psycopg.connect(postgres, autocommit=autocommit) as own:
            insert = lambda entry: own.execute("INSERT INTO seen VALUES (%s)", [entry["n"]])
            consumer = r.consume("orders", "g", source=str(autocommit), drain=True, claim_after=0)
            return consumer.run(lambda entry: handle(insert(entry)), db=own)

    def stall(_):
        if not rivals:
            rivals.append(threading.Thread(target=run, args=[lambda _: None]))
            rivals[0].start()
            rivals[0].join()

    rivals = []
    with psycopg.connect(postgres, autocommit=True) as db:
        db.execute("DROP TABLE IF EXISTS seen; CREATE TABLE seen (n INTEGER)")
        summary = run(stall)
        assert (summary.delivered, summary.duplicates, seen(db)) == (0, 1, ALL)


def test_asyncio_skips_repeated_events_and_copies(r, server, postgres):  # noqa: F811
    async def main():
        async with (
            verdis.asyncio.from_url(server.url) as client,
            await psycopg.AsyncConnection.connect(postgres) as db,
        ):
            await db.execute("CREATE TEMPORARY TABLE seen (id TEXT)")
            await db.commit()
            consumer = client.consume(["orders"], "g", key_fields=["event"], drain=True)
            await consumer.run(lambda e: db.execute("INSERT INTO seen VALUES (%s)", [e.id]), db=db)
            assert await (await db.execute("SELECT count(*) FROM seen")).fetchone() == (30,)
            await client.consume("orders", "copy", where={"event": 3}, drain=True).copy_to("copy")

    asyncio.run(main())
    assert [fields["n"] for _, fields in r.xrange("copy")] == ["6", "7"]


def test_commands_apply_once_although_the_group_is_set_back(r):
    for _ in range(2):
        consumer = r.consume("orders", "g", filter=".n | tonumber >= 50", drain=True)
        consumer.apply("INCRBY total {{n}}")
        r.xgroup_setid("orders", "g", 0)
    assert int(r.get("total")) == sum(ALL[50:])


def test_the_command_refuses_to_consume_into_a_terminal_by_accident(server, tmp_path):
    def run(*flags):
        line = [sys.executable, "-m", "verdis", "consume", "lines", "--group=g", "--drain", *flags]
        env = os.environ | {"VERDIS_URL": server.url, "VERDIS_STATE": str(tmp_path / "state")}
        return subprocess.run(line, stdout=terminal, env=env, check=False).returncode

    server.plain.xadd("lines", {"n": 1})
    screen, terminal = os.openpty()
    assert (run(), server.plain.xinfo_groups("lines")) == (2, [])
    assert (run("--out", "-"), os.read(screen, 6)) == (0, b'{"id":')
    os.close(screen)
    os.close(terminal)


def test_a_handler_that_would_not_run_and_options_of_the_wrong_kind_are_refused(r):
    def lazy(entry):
        yield

    for reader in (r.consume("orders", "g", drain=True), r.replay("orders")):
        with pytest.raises(TypeError, match="generator"):
            reader.run(lazy)
    with pytest.raises(verdis.Incomplete):
        r.replay("orders").run(lambda entry: lazy(entry))
    wrong = {"dead_letter": "dead.jsonl", "claim_after": "30s", "where": "n=1", "concurrency": 2}
    for name, value in wrong.items():
        with pytest.raises(TypeError, match=name):
            r.consume("orders", "g", **{name: value})
    assert r.xinfo_groups("orders")[0]["last-delivered-id"] == "0-0"


@pytest.mark.parametrize("error", [verdis.NotRun("", "unreachable"), verdis.Unknown("", "timeout")])
def test_a_handlers_lost_connection_sends_no_entry_to_the_dead_letter(r, error):
    def handle(entry):
        raise error

    dead = []
    with pytest.raises(verdis.Incomplete):
        r.replay("orders", dead_letter=lambda *letter: dead.append(letter)).run(handle)
    assert dead == []


@pytest.mark.parametrize("in_pipeline", [False, True])
@pytest.mark.parametrize("code", ["CLUSTERDOWN", "NOREPLICAS", "MISCONF", "BUSY", "OOM", "NOPERM"])
def test_a_servers_refusal_in_a_handler_is_an_outage(r, server, code, in_pipeline):
    def handle(entry):
        client = server.plain.pipeline(transaction=False) if in_pipeline else server.plain
        if next(refusals, False):
            client.eval("return redis.error_reply(ARGV[1])", 0, f"{code} not now")
        else:
            client.rpush("seen", entry["n"])
        if in_pipeline:
            client.execute()

    refusals = iter([True] * 2)
    summary = r.consume("orders", "g", dead_letter_stream="dead", max_deliveries=1, **QUICK).run(
        handle
    )
    assert (summary.outages, r.exists("dead")) == (1, 0)
    assert list(map(int, r.lrange("seen", 0, -1))) == ALL


def test_a_wrong_filter_is_refused_before_it_acknowledges(r):
    def copy(**options):
        return r.consume("orders", "g", drain=True, **options).copy_to("copy")

    with pytest.raises(verdis.Error, match="no entry has a field evnet"):
        copy(where={"evnet": 1})
    copy(where={"event": 1}, limit=1)
    with pytest.raises(verdis.Error, match="another filter"):
        copy(where={"event": 20})
    copy(filter=".event == 20 or .rare", optional=["rare"], change_filter=True)
    assert [fields["n"] for _, fields in r.xrange("copy")] == ["2", "40", "41"]
