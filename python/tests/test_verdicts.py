import asyncio
import json
import logging
import subprocess
import sys
from datetime import timedelta

import pytest
import redis
from servers import Server

import verdis


def verdicts(report):
    return [op.verdict for op in report]


@pytest.mark.parametrize("is_atomic", [False, True])
def test_a_half_failed_pipeline_after_a_cut(r, proxy, caplog, is_atomic):
    proxy.lose_reply("INCRBY")
    pipe = r.pipeline(is_atomic).incr("secret").lpush("secret", "x").set("secret", 5, nx=True)
    with caplog.at_level(logging.DEBUG, "verdis.operation"):
        report = pipe.run()
    assert (verdicts(report), proxy.fired) == (["confirmed", "failed", "unmet"], 1)
    assert report[0].reply == 1 and "WRONGTYPE" in str(report[1].error)
    assert [record.verdis["verdict"] for record in caplog.records] == verdicts(report)
    assert "secret" not in caplog.text + repr(report)


def test_what_a_cut_leaves_open_is_unknown_and_the_rest_is_not_run(r, server, proxy):
    sha = server.plain.script_load("return redis.call('INCR', 'n') -- not seen either")
    server.plain.execute_command("ACL SETUSER default -multi")
    proxy.lose_reply("EVALSHA", after=0)
    report = r.pipeline(False).get("n").evalsha(sha, 0).incr("later").run()
    assert verdicts(report)[1:] == ["unknown", "not_run"]
    assert (report[1].cause, report[2].effects_possible) == ("closed", False)
    assert server.plain.mget("n", "later") == [b"1", None]


def test_without_a_server_nothing_is_run(server):
    server.kill()
    report = verdis.from_url(server.url).pipeline().incr("n").run()
    assert (verdicts(report), report[0].cause) == (["not_run"], "unreachable")


def test_a_broken_watch_is_not_run(r, server):
    pipe = r.pipeline()
    pipe.watch("n")
    server.plain.set("n", 7)
    pipe.multi()
    assert verdicts(pipe.incr("n").run()) == ["not_run"]
    assert r.get("n") == b"7"


def test_once_shares_its_receipt_with_the_command_line(r, server, proxy):
    proxy.lose_reply("INCRBY")
    assert [r.once("pay").incrby("balance", 25) for _ in range(2)] == [25, 25]
    with pytest.raises(redis.ResponseError, match="IDCONFLICT"):
        r.once("pay").incrby("balance", 26)
    line = json.dumps({"op": "pay", "command": ["INCRBY", "balance", "25"]})
    command = [
        sys.executable,
        "-m",
        "verdis",
        "run",
        "--url",
        server.url,
        "--format",
        "jsonl",
        "--once",
        "-",
    ]
    subprocess.run(command, input=line, text=True, check=True)
    assert (proxy.fired, server.plain.get("balance")) == (1, b"25")


def test_a_pipeline_applies_once_under_an_id(r):
    first, second = (r.once("order").pipeline().incr("n").set("s", "x").run() for _ in range(2))
    assert first.replies() == second.replies() == [1, True]
    assert (first[0].is_duplicate, second[0].is_duplicate) == (False, True)


def test_a_conflict_names_its_key_and_writer(r):
    def add(tx):
        old = int(tx.get("n") or 0)
        if tx.attempt == 1:
            r.actor("billing").set("n", 10)
        tx.queue.set("n", old + 1)
        return old

    outcome = r.transact(add, "other", explain=True)
    assert (outcome.result(), outcome.report.replies()) == (10, [True])
    conflict, commit = outcome.attempts
    assert (conflict.result, conflict.touched, commit.result) == ("conflict", [b"n"], "committed")
    assert [writer.actor for writer in conflict.writers] == ["billing"]
    assert r.actor("shop").transact(lambda tx: tx.queue.incr("n")).kind == "committed"
    assert [record.actor for record in r.audit_trail("n")] == ["billing", "shop"]


def test_the_loop_is_bounded(r, server):
    outcome = r.transact(lambda tx: (tx.get("n"), r.incr("n"), tx.queue.set("m", 1)), attempts=3)
    assert (outcome.kind, len(outcome.attempts), r.get("m")) == ("conflict", 3, None)
    with pytest.raises(verdis.Conflict):
        outcome.result()


def test_a_body_that_raises_or_writes_at_once_commits_nothing(r):
    with pytest.raises(ZeroDivisionError):
        r.transact(lambda tx: (tx.queue.set("n", 1), 1 / 0))
    with pytest.raises(verdis.NotRun, match="queue it"):
        r.transact(lambda tx: tx.set("n", 1))
    assert r.get("n") is None


def test_a_transaction_commits_once_through_a_cut_and_under_an_id(server, proxy):
    async def add(tx):
        tx.queue.set("n", int(await tx.get("n") or 0) + 1)

    async def main():
        async with verdis.asyncio.from_url(proxy.url) as r:
            kinds = []
            for client in (r, r.once("id"), r.once("id")):
                proxy.lose_reply("EXEC")
                kinds.append((await client.transact(add, "n")).kind)
            return kinds

    assert asyncio.run(main()) == ["committed", "committed", "already_committed"]
    assert proxy.fired >= 2 and server.plain.get("n") == b"2"


def test_a_repeated_transaction_gets_the_receipt_of_the_first(r):
    def body(tx):
        tx.queue.incr("n").setnx("n", 5)

    first, second = (r.once("id").transact(body) for _ in range(2))
    assert (first.receipt, second.kind) == (None, "already_committed")
    assert (second.receipt.verdicts, second.receipt.replies) == (["confirmed", "unmet"], [1, 0])


def test_a_body_starts_only_once_its_keys_are_watched(server):
    r = verdis.from_url(server.url)

    def body(tx):
        watchers.append(server.plain.info("commandstats")["cmdstat_watch"]["calls"])
        server.plain.incr("n")
        tx.queue.set("n", 0)

    watchers = []
    outcome = r.transact(body, "n", attempts=50, deadline=timedelta(minutes=1))
    assert (outcome.kind, bool(outcome), watchers) == ("conflict", False, list(range(1, 51)))


def test_an_unknown_option_of_a_transaction_is_named(r):
    with pytest.raises(TypeError, match="no option retries"):
        r.transact(lambda tx: None, retries=3)


def test_in_an_outage_an_id_raises_what_a_plain_call_does():
    with Server() as server:
        r = verdis.from_url(server.url, settings=verdis.Settings(deadline=0))
        with pytest.raises(redis.AuthenticationError):
            verdis.Redis(port=server.port, username="no", password="no").once("a").incr("n")
    calls = [
        lambda: r.once("a").incr("n"),
        lambda: r.actor("me").pipeline().incr("n").incr("n").execute(),
        lambda: r.once("a").transact(lambda tx: tx.queue.incr("n"), "n").result(),
    ]
    for call in calls:
        with pytest.raises(redis.ConnectionError):
            call()


def test_an_id_and_a_transaction_follow_a_selected_database(server):
    r = verdis.from_url(server.url, single_connection_client=True)
    r.select(3)
    r.once("id").incr("n")
    r.transact(lambda tx: tx.queue.incr("n"))
    assert (r.get("n"), server.plain.get("n")) == (b"2", None)


def test_a_registered_script_runs_under_an_id_and_in_a_transaction(r):
    script = r.register_script("return redis.call('INCR', KEYS[1])")
    assert [script(["n"], client=r.once("id")) for _ in range(2)] == [1, 1]
    assert r.once("other").register_script("return 7")() == 7
    assert r.transact(lambda tx: script(["n"], client=tx.queue)).report.replies() == [2]


def test_watch_is_refused_where_it_would_do_nothing(r):
    with pytest.raises(verdis.Error, match="transact"):
        r.once("id").pipeline().watch("n")


def test_a_callback_that_raises_does_not_lose_the_report(r):
    r.set_response_callback("INCRBY", lambda reply: reply.missing)
    (op,) = r.pipeline().incr("n").run()
    assert op.verdict == "confirmed" and isinstance(op.error, AttributeError)


def test_a_transaction_goes_on_after_a_cut_read(r, proxy):
    r.set("n", 1)
    proxy.lose_reply("GET")
    outcome = r.transact(lambda tx: tx.queue.set("n", int(tx.get("n")) + 1))
    assert (outcome.kind, proxy.fired, r.get("n")) == ("committed", 1, b"2")


def test_a_read_of_no_keys_does_not_abort_its_block(r):
    assert r.pipeline().mget([]).incr("n").run().replies() == [[], 1]
    assert r.once("id").pipeline().mget([]).incr("n").execute() == [[], 2]
    assert r.transact(lambda tx: tx.mget([]), "n").result() == []
