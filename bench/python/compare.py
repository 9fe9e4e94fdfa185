"""Verdis beside redis-py with hiredis, and valkey-glide. The argument is a server program."""

import os
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import glide_sync
import redis

import verdis

ROUNDS = int(os.environ.get("ROUNDS", "7"))
KEYS = [f"key:{n}" for n in range(1000)]
ENTRIES = 100_000


def compare(title: str, count: int, contenders: dict[str, Callable[[], object]]) -> None:
    """The contenders take turns, so that a change in the machine's load hits them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):
        for name, work in contenders.items():
            started = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - started)
    rates = {name: count / statistics.median(each[1:]) for name, each in times.items()}
    print(title)
    for name, rate in rates.items():
        print(f"  {name:10}{rate:12,.0f} a second {rate / rates['redis-py']:6.2f}x")


def pipelines(client: Any) -> None:
    for _ in range(10):
        pipeline = client.pipeline(transaction=False)
        for key in KEYS:
            pipeline.incr(key)
        assert len(pipeline.execute()) == len(KEYS)


def glide_pipelines(client: Any) -> None:
    for _ in range(10):
        batch = glide_sync.Batch(is_atomic=False)
        for key in KEYS:
            batch.incr(key)
        assert len(client.exec(batch, raise_on_error=True)) == len(KEYS)


def one_by_one(command: Callable[[str], object]) -> None:
    for key in KEYS:
        command(key)


def xrange_loop(client: Any) -> None:
    start, total = b"-", 0
    while page := client.xrange("orders", start, count=1000):
        for _, fields in page:
            total += int(fields[b"cents"])
        start = b"(" + page[-1][0]
    assert total == ENTRIES


def replay_loop(client: verdis.Redis) -> None:
    total = 0
    for entry in client.replay("orders"):
        total += int(entry.fields[b"cents"])
    assert total == ENTRIES


def measure(port: int) -> None:
    stock, own = redis.Redis("127.0.0.1", port), verdis.Redis("127.0.0.1", port)
    stock.ping()
    address = glide_sync.NodeAddress("127.0.0.1", port)
    glide = glide_sync.GlideClient.create(
        glide_sync.GlideClientConfiguration([address], request_timeout=5000)
    )
    clients: dict[str, Any] = {"redis-py": stock, "verdis": own, "glide": glide}
    batches = {
        name: partial(glide_pipelines if name == "glide" else pipelines, client)
        for name, client in clients.items()
    }
    compare("Pipelines of 1,000 writes", 10 * len(KEYS), dict(batches))
    for title, method in (("One write at a time", "incr"), ("One read at a time", "get")):
        compare(
            title,
            len(KEYS),
            {
                name: partial(one_by_one, getattr(client, method))
                for name, client in clients.items()
            },
        )
    # In each round, every client adds ten to each key in pipelines, and one alone.
    assert set(clients["redis-py"].mget(KEYS)) == {b"%d" % (11 * len(clients) * (ROUNDS + 1))}

    for _ in range(ENTRIES // 1000):
        pipeline = stock.pipeline(transaction=False)
        for n in range(1000):
            pipeline.xadd("orders", {"type": "sale", "customer": n, "cents": 1})
        pipeline.execute()
    replay_loop(own)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    compare(
        "Replay to a loop",
        ENTRIES,
        {"redis-py": partial(xrange_loop, stock), "verdis": partial(replay_loop, own)},
    )
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / peak - 1
    print(f"  peak memory grew by {growth:.1%} after the first replay")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.argv[1], "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout and any("Ready to accept" in line for line in server.stdout)
            measure(port)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
