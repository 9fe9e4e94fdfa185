"""`doctor`, and the losses that a drill finds under redis-py."""

import asyncio
import contextlib
import json
import subprocess
import sys

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

import verdis


def test_doctor_says_what_fails(server):
    with verdis.from_url(server.url) as r:
        assert not [finding for finding in r.doctor() if finding.status == "fails"]
        r.config_set("maxmemory", "100mb")
        r.config_set("maxmemory-policy", "allkeys-lru")
        findings = r.doctor()
    [failing] = [finding for finding in findings if finding.status == "fails"]
    assert failing.check == "eviction"
    assert "ids" in failing.affects
    assert "maxmemory-policy" in failing.fix

    async def ask():
        async with verdis.asyncio.from_url(server.url) as r:
            return await r.doctor()

    assert asyncio.run(ask()) == findings


def found(proxy):
    return [(one.kind, one.command, one.count, one.certainty) for one in proxy.findings()]


@pytest.mark.parametrize(
    ("kind", "retries", "pushed", "findings"),
    [
        (redis.Redis, 0, 17, [("lost_write", "RPUSH", 3, "likely")]),
        (redis.Redis, 3, 20, []),
        (verdis.Redis, 0, 20, []),
    ],
)
def test_swallowed_errors_are_losses(proxy, kind, retries, pushed, findings):
    proxy.cut_before("RPUSH", after=4, times=3)
    retry = Retry(NoBackoff(), retries)
    with kind(proxy.host, proxy.port, retry=retry, retry_on_error=[redis.ConnectionError]) as r:
        for job in range(20):
            with contextlib.suppress(redis.ConnectionError):
                r.rpush("jobs", json.dumps({"job": job, "kind": "mail"}))
        assert (proxy.fired, r.llen("jobs"), found(proxy)) == (3, pushed, findings)
    proxy.accept_losses()
    assert found(proxy) == []


def test_a_transaction_that_starts_again_has_lost_nothing(proxy):
    with redis.Redis(proxy.host, proxy.port) as r:
        proxy.cut_before("EXEC")
        r.transaction(lambda pipe: (pipe.multi(), pipe.set("n", proxy.fired)), "n")
        assert (proxy.fired, r.get("n"), found(proxy)) == (1, b"1", [])


WORKER = """
import os, sys, urllib.parse, redis, verdis
url = urllib.parse.urlparse(os.environ["REDIS_URL"])
retry = redis.retry.Retry(redis.backoff.NoBackoff(), 3)
r = {kind}.Redis(url.hostname, url.port, retry=retry, retry_on_error=[redis.ConnectionError])
r.rpush("jobs", *range(5))
while job := r.{pop}:
    r.incr("done")
"""


@pytest.mark.parametrize(
    ("kind", "pop", "done", "code"),
    [
        ("redis", "lpop('jobs')", 4, 1),
        ("redis", "blpop('jobs', 0.05)", 4, 1),
        ("verdis", "lpop('jobs')", 5, 0),
    ],
)
def test_the_command_finds_a_popped_job_that_nobody_got(server, kind, pop, done, code):
    name = pop.partition("(")[0].upper()
    drill = [sys.executable, "-m", "verdis", "drill", "-u", server.url]
    program = [sys.executable, "-c", WORKER.format(kind=kind, pop=pop)]
    line = [*drill, "--fault", f"lose-reply:{name}:2", "--", *program]
    ended = subprocess.run(line, capture_output=True, text=True, check=False)
    assert ended.returncode == code, ended.stderr
    assert (f"lost_pop: {name} x 1 (likely)" in ended.stdout) == bool(code)
    with redis.from_url(server.url) as r:
        assert int(r.get("done")) == done
