"""Makes one call for each line of its input, and prints what it was told about each write or pop."""

import asyncio
import faulthandler
import inspect
import json
import logging
import random
import sys
import time

import redis

import verdis

WRITE = "return redis.call('RPUSH', KEYS[1], ARGV[1])"
ERRORS = (redis.RedisError, redis.exceptions.RedisClusterException)
WORDS = {"confirmed": "Confirmed", "failed": "Failed", "unknown": "Unknown", "not_run": "NotRun"}


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def connect(topology, ports, database, protocol, waits, is_async, is_impatient):
    kinds = verdis.asyncio if is_async else verdis
    waiting = {} if waits else {"wait_replicas": 0}
    # The deadline outlasts every fault. redis-py's own retries stay as they are by default.
    options = {
        "protocol": protocol,
        "socket_timeout": 0.5,
        "settings": verdis.Settings(deadline=45, **waiting),
    }
    if is_impatient:
        retry = (redis.asyncio if is_async else redis).retry.Retry(redis.backoff.NoBackoff(), 0)
        options = {"protocol": protocol, "socket_timeout": 0.05, "retry": retry}
        options["settings"] = verdis.Settings(**waiting)
    if topology == "Standalone":
        return kinds.Redis(host="127.0.0.1", port=ports[0], db=database, **options)
    if topology == "Sentinel":
        sentinels = kinds.Sentinel([("127.0.0.1", port) for port in ports], **options)
        return sentinels.master_for("main", db=database)
    node = redis.asyncio.cluster.ClusterNode if is_async else redis.cluster.ClusterNode
    while True:
        try:
            nodes = [node("127.0.0.1", port) for port in ports]
            return await done(kinds.RedisCluster(startup_nodes=nodes, **options))
        except ERRORS:
            # On a loaded machine, the first answers can take longer than a short timeout.
            options["socket_timeout"] = min(options["socket_timeout"] * 1.2, 0.5)
            await asyncio.sleep(0.05)


def describe(error):
    return error and f"{type(error).__name__}: {error}"


def told(reply):
    if not isinstance(reply, Exception):
        return "Confirmed", reply, None
    return "Unknown" if isinstance(reply, verdis.Unknown) else "NotRun", None, describe(reply)


async def write(r, answer, style, writes, counter):
    if style == "command":
        return [told(await done(r.rpush(*writes[0])))]
    if style == "script":
        return [told(await done(r.register_script(WRITE)(writes[0][:1], writes[0][1:])))]
    pipeline = r.pipeline(transaction=style in ("block", "watch"))
    try:
        if style == "watch":
            await done(pipeline.watch(counter))
            answer["read"] = int(await done(pipeline.get(counter)) or 0)
            pipeline.multi()
        for key, effect in writes:
            pipeline.rpush(key, effect)
        if style == "watch":
            pipeline.set(counter, answer["read"] + 1)
        if style == "report":
            report = await done(pipeline.run())
            return [(WORDS[op.verdict], op.reply, describe(op.error)) for op in report]
        replies = await done(pipeline.execute(raise_on_error=False))
        return [told(reply) for reply in replies[: len(writes)]]
    finally:
        try:
            await done(pipeline.reset())
        except ERRORS:
            pass


async def write_once(r, answer, call):
    try:
        return await write(r, answer, **call), None
    except ERRORS as error:
        # Such an error is about one command of a pipeline, and the other replies are dropped.
        is_partial = call["style"] == "pipeline" and isinstance(error, verdis.NotRun)
        word = ("Dropped", None, describe(error)) if is_partial else told(error)
        return [word] * len(call["writes"]), error


async def write_with_retries(r, answer, call):
    """Makes the call again after each outage, unless it is told that nothing can settle it."""
    started, was_in_doubt = time.monotonic(), False
    while True:
        writes, error = await write_once(r, answer, call)
        is_outage = isinstance(error, redis.ConnectionError | redis.TimeoutError)
        is_hopeless = "session's key" in str(error) or "unguarded" in str(error)
        if not is_outage or is_hopeless or random.random() < 0.05 or time.monotonic() > started + 15:
            break
        was_in_doubt |= writes[0][0] != "NotRun"
        answer["retries"] += 1
        await asyncio.sleep(0.01)
    # An error is about its own attempt, and an earlier one may have run.
    return [
        ("Dropped" if was_in_doubt and word == "NotRun" else word, reply, note)
        for word, reply, note in writes
    ]


def texts_in(reply):
    if isinstance(reply, bytes):
        return [reply.decode()]
    if isinstance(reply, dict):
        return texts_in(list(reply.items()))
    is_nested = isinstance(reply, list | tuple)
    return [text for part in reply for text in texts_in(part)] if is_nested else []


async def take_job(r, pop, patience):
    """Only an asyncio client can give up."""
    try:
        async with asyncio.timeout(patience):
            return {"Reply": texts_in(await done(r.execute_command(*pop.split())))}
    except ERRORS as error:
        return {told(error)[0]: describe(error)}
    except TimeoutError:
        return "GaveUp"


async def main():
    logging.disable()
    setup = json.loads(sys.argv[1])
    r = await connect(**setup)
    # The loop must run between calls, since a task puts back the job of a cancelled pop.
    while line := await asyncio.to_thread(sys.stdin.readline):
        call, answer = json.loads(line), {"read": None, "retries": 0}
        # Shows where a call hangs.
        faulthandler.dump_traceback_later(50)
        if "pop" in call:
            answer = await take_job(r, **call)
        elif setup["is_impatient"]:
            answer["writes"] = await write_with_retries(r, answer, call)
        else:
            answer["writes"], _ = await write_once(r, answer, call)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps([answer, verdis.stats()["replica_fallbacks"]]), flush=True)


asyncio.run(main())
