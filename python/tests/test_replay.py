import asyncio
import os
import sqlite3
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest

import verdis

NINE = int(datetime(2024, 5, 1, 9, tzinfo=UTC).timestamp() * 1000)
ALL = list(range(120))


@pytest.fixture
def r(server, proxy):
    """An order a minute from 09:00, and each event twice in a row."""
    for n in ALL:
        server.plain.xadd("orders", {"n": n, "event": n // 2}, id=f"{NINE + n * 60_000}-0")
    return verdis.from_url(proxy.url, decode_responses=True)


@pytest.fixture(scope="module")
def postgres():
    programs = Path(os.environ["VERDIS_TEST_INITDB"]).parent
    with tempfile.TemporaryDirectory() as folder:
        # PostgreSQL refuses to run as root.
        user = {"user": "nobody"} if os.getuid() == 0 else {}
        os.chmod(folder, 0o777)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, check=True, cwd=folder, stdout=subprocess.DEVNULL, **user)

        run("initdb", "--no-sync", "-U", "test", "-A", "trust")
        run("pg_ctl", "-o", f"-k {folder} -h ''", "start")
        yield f"host={folder} user=test dbname=postgres"
        run("pg_ctl", "-m", "immediate", "stop")


def numbers(entries):
    return [int(entry["n"]) for entry in entries]


def test_a_window_in_text_or_datetimes_through_a_cut(r, proxy):
    proxy.lose_reply("XRANGE")
    hour = r.replay(
        "orders", since="2024-05-01 17:30", until="2024-05-01 18:30", tz="Asia/Shanghai"
    )
    assert numbers(hour) == ALL[30:90]
    assert (hour.summary.delivered, hour.summary.is_finished, proxy.fired) == (60, True, 1)
    (last,) = r.replay("orders", since=datetime(2024, 5, 1, 10, 58, 0, 1, tzinfo=UTC))
    assert (last.fields, last.time.minute) == ({"n": "119", "event": "59"}, 59)
    assert numbers(r.replay("orders", key_fields=["event"])) == ALL[::2]
    assert numbers(r.replay("orders", where={"event": 3})) == [6, 7]


def test_the_entry_at_a_break_comes_again(r, tmp_path):
    job = r.replay("orders", job="job", state=tmp_path / "state")
    for entry in job:
        if entry["n"] == "50":
            break
    assert numbers(job) == ALL[50:]
    assert numbers(job) == []


def test_a_failed_entry_stops_a_job_or_goes_to_the_dead_letter(r, tmp_path):
    def handle(entry):
        seen.append(1 // (int(entry["n"]) - 5))

    seen, dead, options = [], [], {"job": "job", "state": tmp_path / "state"}
    with pytest.raises(verdis.Incomplete) as raised:
        r.replay("orders", **options).run(handle)
    assert raised.value.summary.delivered == 5
    assert isinstance(raised.value.__cause__, ZeroDivisionError)
    job = r.replay(
        "orders", **options, dead_letter=lambda entry, error: dead.append((entry["n"], type(error)))
    )
    assert (job.run(handle).failed, dead, len(seen)) == (1, [("5", ZeroDivisionError)], 119)


def test_a_gap_is_an_error_unless_allowed(r):
    r.xtrim("orders", 20, approximate=False)
    with pytest.raises(verdis.Incomplete) as raised:
        list(r.replay("orders", since="2024-05-01T09:00Z"))
    allowed = r.replay("orders", since="2024-05-01T09:00Z", allow_gap=True)
    assert (raised.value.cause, numbers(allowed)) == ("gap", ALL[100:])
    assert allowed.summary.gaps


def test_sqlite_gets_each_entry_once_although_the_process_dies(r, server, tmp_path):
    code = """
import os, sqlite3, sys, time, verdis
db = sqlite3.connect(sys.argv[2])
db.execute("CREATE TABLE IF NOT EXISTS seen (n INTEGER)")
def handle(entry):
    db.execute("INSERT INTO seen VALUES (?)", [int(entry["n"])])
    time.sleep(0.3 * (entry["n"] == b"20"))
    if entry["n"].decode() == sys.argv[3]:
        os._exit(9)
verdis.from_url(sys.argv[1]).replay("orders", job="job").run(handle, db=db)
"""
    command = [sys.executable, "-c", code, server.url, tmp_path / "db"]
    assert [subprocess.call([*command, at]) for at in ("40", "10")] == [9, 0]
    assert [n for (n,) in sqlite3.connect(tmp_path / "db").execute("SELECT n FROM seen")] == ALL


def test_a_handler_must_not_commit(r):
    db = sqlite3.connect(":memory:")
    with pytest.raises(verdis.Error, match="leave committing"):
        r.replay("orders", job="job").run(lambda entry: db.commit(), db=db)


@pytest.mark.parametrize("autocommit", [False, True])
def test_psycopg_rolls_back_a_failed_entry_and_skips_repeats(r, postgres, autocommit):
    def handle(entry):
        db.execute("INSERT INTO seen VALUES (%s)", [int(entry["n"])])
        db.execute("SELECT 1 / %s", [int(entry["n"]) - broken])

    with psycopg.connect(postgres, autocommit=autocommit) as db:
        db.execute("CREATE TEMPORARY TABLE seen (n INTEGER)")
        db.commit()
        job, broken = r.replay("orders", job=f"job-{autocommit}", key_fields=["event"]), 10
        with pytest.raises(verdis.Incomplete):
            job.run(handle, db=db)
        broken = -1
        assert job.run(handle, db=db).is_resumed
        assert [n for (n,) in db.execute("SELECT n FROM seen ORDER BY n")] == ALL[::2]


def test_asyncio_loops_and_jobs(r, server, postgres, tmp_path):
    async def main():
        async with verdis.asyncio.from_url(server.url) as client:
            async with client.replay("orders", job="job", state=tmp_path / "state") as job:
                async for entry in job:
                    if entry["n"] == b"7":
                        break
            assert numbers([entry async for entry in job]) == ALL[7:]
            async with await psycopg.AsyncConnection.connect(postgres, autocommit=True) as db:
                await db.execute("CREATE TEMPORARY TABLE seen (id TEXT)")
                for _ in range(2):
                    job = client.replay("orders", job="async")
                    await job.run(
                        lambda entry: db.execute("INSERT INTO seen VALUES (%s)", [entry.id]), db=db
                    )
                assert await (await db.execute("SELECT count(*) FROM seen")).fetchone() == (120,)

    asyncio.run(main())
