import asyncio
import pickle
import re
import signal
from contextlib import ExitStack

import pytest
import redis
from servers import Server, wait_for

import verdis
from verdis._session import Session

PATIENT = verdis.Settings(deadline=60)
BRIEF = verdis.Settings(deadline=0.2)
NODE = """
cluster-enabled yes
cluster-require-full-coverage no
cluster-node-timeout 3000
repl-diskless-sync-delay 0
repl-ping-replica-period 1
"""


def is_linked(replica):
    return replica.plain.info("replication").get("master_link_status") == "up"


@pytest.fixture
def cluster():
    """Two masters, and a replica of the first, which has the key `b`."""
    with ExitStack() as stack:
        nodes = first, second, replica = [
            stack.enter_context(Server(config=NODE, is_node=True)) for _ in range(3)
        ]
        for epoch, (node, slots) in enumerate(
            ((first, range(8192)), (second, range(8192, 16384))), 1
        ):
            node.plain.execute_command("CLUSTER", "ADDSLOTS", *slots)
            node.plain.execute_command("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for node, other in ((second, first), (replica, first), (replica, second)):
            node.plain.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port)
        master = first.plain.execute_command("CLUSTER", "MYID")
        wait_for(lambda: replica.plain.execute_command("CLUSTER", "REPLICATE", master))
        for node in nodes:
            wait_for(
                lambda node=node: (
                    b"cluster_state:ok" in node.plain.execute_command("CLUSTER", "INFO")
                )
            )
        wait_for(lambda: is_linked(replica))
        wait_for(lambda: len(first.plain.execute_command("CLUSTER", "SLOTS")) == 2)
        wait_for(lambda: str(replica.port) in str(first.plain.execute_command("CLUSTER", "SLOTS")))
        yield nodes


@pytest.fixture
def lose_reply(monkeypatch):
    """Drops the reply to the next write, and then calls a function. No proxy can follow a failover."""
    feed, pending = Session._feed, []

    def feed_or_lose(connection, talk, data):
        # The reply to INFO can come before it.
        has_number = re.search(rb"(\A|\r\n\r\n):", data)
        if pending and talk.must_settle and (has_number or b"\r\nran\r\n" in data):
            pending.pop()()
            data = b""
        return feed(connection, talk, data)

    monkeypatch.setattr(Session, "_feed", feed_or_lose)
    yield lambda then=lambda: None: pending.append(then)
    assert not pending


def kill_once_copied(master, replica):
    offset = master.plain.info("replication")["master_repl_offset"]
    wait_for(lambda: replica.plain.info("replication")["slave_repl_offset"] >= offset)
    master.kill()


def test_cluster_writes_apply_once(cluster, lose_reply):
    r = verdis.RedisCluster(host="127.0.0.1", port=cluster[0].port)
    lose_reply()
    assert r.incr("a") == 1
    lose_reply()
    assert r.pipeline().incr("a").incr("b").get("a").execute() == [2, 1, b"2"]
    assert [op.verdict for op in r.pipeline().incr("a").lpush("b", 1).run()] == [
        "confirmed",
        "failed",
    ]
    assert [r.once("id").incr("b") for _ in range(2)] == [2, 2]

    async def main():
        async with verdis.asyncio.RedisCluster(host="127.0.0.1", port=cluster[0].port) as r:
            lose_reply()
            assert await r.incr("a") == 4
            lose_reply()
            assert await r.pipeline().incr("a").incr("b").execute() == [5, 3]
            assert (await r.pipeline().incr("a").run()).replies() == [6]

    asyncio.run(main())


def test_writes_follow_a_slot_that_moves(cluster):
    first, second, _ = cluster
    r = verdis.RedisCluster(host="127.0.0.1", port=first.port)
    slot = r.keyslot("a")
    heir, owner = (node.plain.execute_command("CLUSTER", "MYID") for node in (first, second))
    assert r.incr("a") == 1
    first.plain.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", owner)
    second.plain.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", heir)
    keys = second.plain.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 10)
    second.plain.migrate("127.0.0.1", first.port, keys, 0, 30_000)
    assert r.pipeline().incr("a").incr("b").execute() == [2, 1]
    for node in (first, second):
        node.plain.execute_command("CLUSTER", "SETSLOT", slot, "NODE", heir)
    assert (r.incr("a"), first.plain.get("a")) == (3, b"3")


def test_a_write_in_doubt_follows_a_cluster_failover(cluster, lose_reply):
    master, _, replica = cluster

    def fail_over():
        kill_once_copied(master, replica)
        replica.plain.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")

    r = verdis.RedisCluster(host="127.0.0.1", port=master.port, settings=PATIENT)
    assert r.incr("b") == 1
    lose_reply(fail_over)
    assert (r.incr("b"), replica.plain.get("b")) == (2, b"2")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_node_that_is_down_does_not_repeat_the_other_nodes_part(cluster):
    first, second, _ = cluster
    sha = first.plain.script_load("redis.call('INCR', KEYS[1]) -- it answers nil")
    address = {"host": "127.0.0.1", "port": first.port, "settings": BRIEF}

    async def main():
        retry = redis.asyncio.retry.Retry(redis.backoff.NoBackoff(), 1)
        async with verdis.asyncio.RedisCluster(**address, retry=retry) as r:
            second.kill()
            with pytest.raises(verdis.NotRun):
                await r.pipeline().execute_command("EVALSHA", sha, 1, "b").incr("a").execute()

    # A module's pipeline is redis-py's own class. Its second node goes away after the connect.
    def write_and_kill(commands):
        second.kill()
        return write(commands)

    r = verdis.RedisCluster(**address, retry=redis.retry.Retry(redis.backoff.NoBackoff(), 1))
    r.get("a")
    asyncio.run(main())
    assert first.plain.get("b") == b"1"

    second.start()
    wait_for(lambda: r.set("a", 0))
    write = redis.cluster.NodeCommands.write
    with pytest.MonkeyPatch.context() as patch, pytest.raises(verdis.Error) as raised:
        patch.setattr(redis.cluster.NodeCommands, "write", write_and_kill)
        r.json().pipeline().incr("b").exists("a").execute()
    assert first.plain.get("b") == b"2"
    assert pickle.loads(pickle.dumps(raised.value)).cause == "unreachable"


def test_a_redirect_that_fails_does_not_repeat_the_pipeline(cluster, lose_reply, monkeypatch):
    first, second, _ = cluster
    r = verdis.RedisCluster(host="127.0.0.1", port=first.port, settings=verdis.Settings(deadline=0))
    slot, heir = r.keyslot("a"), first.plain.execute_command("CLUSTER", "MYID")
    r.mget_nonatomic("a", "b")
    for node in (first, second):
        node.plain.execute_command("CLUSTER", "SETSLOT", slot, "NODE", heir)

    def uncovered(*_, **__):
        monkeypatch.undo()
        raise redis.exceptions.SlotNotCoveredError("no node has the slot")

    monkeypatch.setattr(redis.RedisCluster, "_execute_command", uncovered)
    monkeypatch.setattr(redis.RedisCluster, "_internal_execute_command", uncovered, raising=False)
    lose_reply()
    with pytest.raises(verdis.Unknown):
        r.pipeline().incr("b").incr("a").execute()
    assert first.plain.get("b") == b"1"


def test_no_other_node_answers_for_one_that_is_down(cluster):
    first, second, _ = cluster
    first.plain.set("b", "kept")
    for command in ("DBSIZE", "FLUSHALL"):
        connection = verdis.Connection(host="127.0.0.1", port=second.port, settings=BRIEF)
        for words in (("PING",), ("WATCH", "a")):
            connection.send_command(*words)
            connection.read_response()
        second.kill()
        connection.disconnect()
        with pytest.raises(redis.ConnectionError):
            connection.send_command(command)
            connection.read_response()
        second.start()
        wait_for(lambda: second.plain.set("a", 1))
    assert first.plain.get("b") == b"kept"


def test_an_error_from_a_cluster_pickles(cluster, lose_reply):
    settings = verdis.Settings(deadline=0)
    r = verdis.RedisCluster(host="127.0.0.1", port=cluster[0].port, settings=settings)
    lose_reply()
    with pytest.raises(verdis.Unknown) as raised:
        r.incr("a")
    assert pickle.loads(pickle.dumps(raised.value)).cause == "closed"


@pytest.mark.parametrize("is_async", [False, True])
def test_a_write_in_doubt_follows_a_sentinel_failover(lose_reply, is_async):
    with ExitStack() as stack:
        master = stack.enter_context(Server("--repl-diskless-sync-delay", "0"))
        replica = stack.enter_context(Server("--replicaof", "127.0.0.1", str(master.port)))
        wait_for(lambda: is_linked(replica))
        watch = f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
        sentinel = stack.enter_context(Server("--sentinel", config=watch))

        def fail_over():
            kill_once_copied(master, replica)
            replica.plain.execute_command("REPLICAOF", "NO", "ONE")
            sentinel.plain.execute_command("SENTINEL", "REMOVE", "main")
            sentinel.plain.execute_command(
                "SENTINEL", "MONITOR", "main", "127.0.0.1", replica.port, 1
            )

        async def count(r):
            return await r.incr("n"), await r.once("id").incr("n"), await r.aclose()

        kind = verdis.asyncio.Sentinel if is_async else verdis.Sentinel
        r = kind([("127.0.0.1", sentinel.port)], settings=PATIENT).master_for("main")
        lose_reply(fail_over)
        counts = asyncio.run(count(r))[:2] if is_async else (r.incr("n"), r.once("id").incr("n"))
        assert (counts, replica.plain.get("n")) == ((1, 2), b"2")


def counter_behind(stack, sentinels, is_async):
    kind = verdis.asyncio.Sentinel if is_async else verdis.Sentinel
    r = kind([("127.0.0.1", each.port) for each in sentinels], settings=PATIENT).master_for("main")
    if not is_async:
        return lambda: r.incr("n")
    runner = stack.enter_context(asyncio.Runner())
    stack.callback(lambda: runner.run(r.aclose()))
    return lambda: runner.run(r.incr("n"))


@pytest.mark.parametrize("is_async", [False, True])
def test_writes_leave_a_living_master_that_sentinel_has_replaced(is_async):
    with ExitStack() as stack:
        # It stays a master, so no error ever tells a client to leave.
        stubborn = (
            'rename-command SLAVEOF ""\nrename-command REPLICAOF ""\nrename-command CLIENT ""\n'
        )
        old = stack.enter_context(Server("--repl-diskless-sync-delay", "0", config=stubborn))
        new = stack.enter_context(Server("--replicaof", "127.0.0.1", str(old.port)))
        wait_for(lambda: is_linked(new))
        watch = f"sentinel monitor main 127.0.0.1 {old.port} 1\n"
        sentinel = stack.enter_context(Server("--sentinel", config=watch))
        count = counter_behind(stack, [sentinel], is_async)
        assert count() == 1
        wait_for(lambda: sentinel.plain.execute_command("SENTINEL", "FAILOVER", "main"))
        wait_for(lambda: count() and int(new.plain.get("n")) > int(old.plain.get("n")))
        left_at, counts = old.plain.get("n"), [count() for _ in range(20)]
        assert (old.plain.get("n"), int(new.plain.get("n"))) == (left_at, counts[0] + 19)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_sentinel_that_lags_does_not_keep_writes_on_the_old_master(is_async):
    with ExitStack() as stack:
        old, new = stack.enter_context(Server()), stack.enter_context(Server())
        sentinels = []
        for epoch, master in enumerate((old, new)):
            watch = f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
            watch += f"sentinel config-epoch main {epoch}\n"
            sentinels.append(stack.enter_context(Server("--sentinel", config=watch)))
        count = counter_behind(stack, sentinels, is_async)
        assert [count() for _ in range(3)] == [1, 2, 3]
        assert (old.plain.get("n"), new.plain.get("n")) == (None, b"3")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_redirected_write_is_not_overtaken_by_the_rest_of_its_pipeline(
    cluster, monkeypatch, is_async
):
    first, feed, pending = cluster[0], Session._feed, []

    def redirect_once(connection, talk, data):
        """Stands for a slot that moves away and back, while a session opens its key."""
        return feed(connection, talk, pending.pop() if pending else data)

    async def done(result):
        return await result if is_async else result

    async def main():
        r = (verdis.asyncio if is_async else verdis).RedisCluster(host="127.0.0.1", port=first.port)
        await done(r.get("b"))
        pipeline = r.pipeline()
        for number in range(3):
            pipeline.rpush("b", number)
            pipeline.llen("b")
        pending.append(b"-MOVED 3300 127.0.0.1:%d\r\n" % first.port)
        replies = await done(pipeline.execute())
        await done(r.aclose() if is_async else r.close())
        return replies

    monkeypatch.setattr(Session, "_feed", redirect_once)
    assert (asyncio.run(main()), pending) == ([1, 1, 2, 2, 3, 3], [])
    assert first.plain.lrange("b", 0, -1) == [b"0", b"1", b"2"]


def test_a_wait_after_a_resent_write_does_not_count_a_replica_that_lacks_it():
    with ExitStack() as stack:
        master = stack.enter_context(Server("--repl-diskless-sync-delay", "0"))
        replica = stack.enter_context(Server("--replicaof", "127.0.0.1", str(master.port)))
        proxy = stack.enter_context(verdis.testing.FaultProxy(master.url))
        r = verdis.from_url(proxy.url, settings=PATIENT)
        wait_for(lambda: is_linked(replica))
        assert r.pipeline(transaction=False).incr("n").wait(1, 4000).execute() == [1, 1]
        replica.process.send_signal(signal.SIGSTOP)
        proxy.lose_reply("INCRBY")
        assert r.pipeline(transaction=False).incr("n").wait(1, 100).execute() == [2, 0]
        assert proxy.fired == 1


def test_a_sentinel_that_cannot_be_watched_gives_a_warning(caplog):
    with ExitStack() as stack:
        master = stack.enter_context(Server())
        config = f"sentinel monitor main 127.0.0.1 {master.port} 1\n"
        config += "user default on nopass +@connection +client +sentinel|masters\n"
        count = counter_behind(
            stack, [stack.enter_context(Server("--sentinel", config=config))], False
        )
        assert (count(), count()) == (1, 2)
        assert caplog.text.count("Sentinel cannot be watched") == 1


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("reads_first", [False, True])
def test_a_write_in_doubt_does_not_overtake_a_redirected_command(
    cluster, monkeypatch, is_async, reads_first
):
    first, second, _ = cluster
    feed, pending = Session._feed, []

    def cut_after_redirect(connection, talk, data):
        if pending and data.startswith(b"-MOVED"):
            feed(connection, talk, data[: data.index(b"\n") + 1])
            data = pending.pop()
        return feed(connection, talk, data)

    async def done(result):
        return await result if is_async else result

    async def main():
        r = (verdis.asyncio if is_async else verdis).RedisCluster(host="127.0.0.1", port=first.port)

        async def push(start, reads_first=False):
            pipe = r.pipeline().llen("b") if reads_first else r.pipeline().rpush("b", start)
            # The key in the middle parts the other two commands, so that each travels by itself.
            return await done(pipe.incr("c").rpush("b", start + 1).execute())

        assert await push(0) == [1, 1, 2]
        slot = r.keyslot("b")
        heir, owner = (node.plain.execute_command("CLUSTER", "MYID") for node in (second, first))
        second.plain.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", owner)
        first.plain.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", heir)
        keys = first.plain.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 10)
        first.plain.migrate("127.0.0.1", second.port, keys, 0, 30_000)
        for node in (second, first):
            node.plain.execute_command("CLUSTER", "SETSLOT", slot, "NODE", heir)
        pending.append(b"")
        assert await push(2, reads_first) == ([2, 2, 3] if reads_first else [3, 2, 4])
        await done(r.aclose() if is_async else r.close())

    monkeypatch.setattr(Session, "_feed", cut_after_redirect)
    asyncio.run(main())
    pushed = [b"0", b"1", b"3"] if reads_first else [b"0", b"1", b"2", b"3"]
    assert (second.plain.lrange("b", 0, -1), pending) == (pushed, [])
