"""Real libraries and workers, through random cuts and a restart of the server."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jobs
import pytest
import rq
from django.core.cache.backends.redis import RedisCache
from servers import Server, wait_for

import verdis

HERE = Path(__file__).parent
PATIENT = verdis.Settings(deadline=60)


@pytest.fixture
def server():
    with Server("--appendonly", "yes", "--appendfsync", "always") as server:
        yield server


@contextmanager
def worker(*arguments):
    process = subprocess.Popen([sys.executable, *arguments], cwd=HERE, start_new_session=True)
    try:
        yield process
        assert process.poll() is None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def noted(path, delivery=""):
    lines = path.read_text().splitlines() if path.exists() else []
    return [int(line.split()[0]) for line in lines if line.endswith(delivery)]


def drill(server, proxy, path, enqueue, write):
    """Runs jobs through faults. A cut blocking pop can lose a job, but none may be queued twice."""
    enqueue(0, 1)
    wait_for(lambda: noted(path))
    proxy.lose_reply(write, times=2)
    proxy.cut_at_random(60, seed=1)
    enqueue(1, 15)
    server.kill()
    server.start()
    enqueue(15, 30)
    wait_for(lambda: len(noted(path)) > 15, 90)
    proxy.disarm()
    enqueue(30, 35)
    wait_for(lambda: 34 in noted(path), 90)
    numbers = noted(path, "first")
    assert len(numbers) == len(set(numbers))
    assert len(set(noted(path))) > 20 and proxy.fired > 2


def test_rq(server, proxy, tmp_path):
    path = tmp_path / "notes"
    queue = rq.Queue(connection=verdis.from_url(proxy.url, settings=PATIENT))

    def enqueue(first, end):
        for number in range(first, end):
            queue.enqueue(jobs.note, str(path), number)

    with worker(
        "-m",
        "rq.cli",
        "worker",
        "--quiet",
        "--connection-class",
        "verdis.Redis",
        "--url",
        proxy.url,
    ):
        drill(server, proxy, path, enqueue, "RPUSH")


@pytest.mark.needs_redis_py((6, 4), "is too old for Celery")
def test_celery(server, proxy, tmp_path, monkeypatch):
    path = tmp_path / "notes"
    monkeypatch.setenv("BROKER", proxy.url)

    def enqueue(*span):
        subprocess.run([sys.executable, HERE / "celery_app.py", path, *map(str, span)], check=True)

    with worker(
        "-m", "celery", "-A", "celery_app", "worker", "--concurrency=2", "--without-heartbeat"
    ):
        drill(server, proxy, path, enqueue, "LPUSH")
    # When its worker reconnects, Celery itself requeues a task that has begun but is not yet
    # acknowledged. The task's id keeps that from doubling its write.
    done = server.plain.lrange("done", 0, -1)
    assert len(done) == len(set(done)) > 20


def test_django_cache(server, proxy):
    cache = RedisCache(proxy.url, {"OPTIONS": {"pool_class": "verdis.ConnectionPool"}})
    cache.set("n", 0)
    proxy.cut_at_random(20, seed=1)
    for count in range(1, 81):
        if count == 40:
            server.kill()
            server.start()
        assert cache.incr("n") == count
        assert cache.add(f"key-{count}", 1)
    assert proxy.fired > 5
