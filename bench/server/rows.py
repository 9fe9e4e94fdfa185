"""The kinds of work whose cost to the server is measured, and the clients that do them."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import programs

HERE = Path(__file__).resolve().parent
LARGE_BYTES = 100_000


@dataclass(frozen=True)
class Places:
    verdis: Path
    package: Path
    haproxy: Path
    server_folder: Path
    tools: Path


# Does a number of operations, and gives how many it did a second.
Work = Callable[[int], float]
# Takes the port to connect to, and the contender's name.
Client = Callable[[Places, int, str], contextlib.AbstractContextManager[Work]]


@dataclass(frozen=True)
class Row:
    title: str
    client: Client
    count: int
    # Reads from the server how many operations have been done.
    done: Callable[[Any], int]
    contenders: tuple[str, ...] = ("direct", "proxy")
    warms_up: bool = True


@contextlib.contextmanager
def redis_benchmark(flags: str, places: Places, port: int, _: str) -> Iterator[Work]:
    yield lambda count: programs.benchmark(places.server_folder, port, f"-n {count} {flags}")


@contextlib.contextmanager
def child(command: list[str | Path], variables: dict[str, str]) -> Iterator[Work]:
    """A program that reads counts and prints seconds. It stays connected until the block ends."""

    def work(count: int) -> float:
        assert process.stdin and process.stdout
        print(count, file=process.stdin, flush=True)
        return count / float(process.stdout.readline() or sys.exit(f"{command[1]} failed"))

    with subprocess.Popen(
        command,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield work
        finally:
            process.kill()


def bullmq(places: Places, port: int, _: str) -> contextlib.AbstractContextManager[Work]:
    return child(
        [places.tools / "clients/bin/node", HERE / "bullmq_client.mjs", str(port)],
        {"NODE_PATH": str(places.tools / "queues/node/node_modules")},
    )


def python(
    work: str, places: Places, port: int, contender: str
) -> contextlib.AbstractContextManager[Work]:
    module = "verdis" if contender == "package" else "redis"
    if contender.endswith("script"):
        work = contender
    return child(
        [sys.executable, HERE / "python_client.py", module, work, str(port)],
        {"PYTHONPATH": str(places.package)},
    )


def counter(server: Any) -> int:
    return int(server.get("counter") or 0)


def completed_jobs(server: Any) -> int:
    return int(server.zcard("bull:jobs:completed"))


def calls(command: str, server: Any) -> int:
    return int(server.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"])


BESIDE_HAPROXY = ("direct", "haproxy", "proxy")
IN_PYTHON = ("direct", "package")
ROWS = {
    "proxy-bullmq": Row("A BullMQ job, added and finished", bullmq, 500, completed_jobs),
    "proxy-writes": Row(
        "INCR from 50 clients",
        partial(redis_benchmark, "-c 50 INCR counter"),
        40_000,
        counter,
        BESIDE_HAPROXY,
    ),
    "proxy-reads": Row(
        "GET from 50 clients",
        partial(redis_benchmark, "-c 50 GET small"),
        40_000,
        partial(calls, "get"),
        BESIDE_HAPROXY,
    ),
    "proxy-write": Row(
        "INCR from one client", partial(redis_benchmark, "-c 1 INCR counter"), 5000, counter
    ),
    "proxy-set": Row(
        "SET of 100 kB",
        partial(redis_benchmark, f"-c 1 -d {LARGE_BYTES} -t set"),
        1000,
        partial(calls, "set"),
    ),
    "proxy-getex": Row(
        "GETEX of 100 kB",
        partial(redis_benchmark, "-c 1 GETEX large EX 3600"),
        1000,
        partial(calls, "getex"),
    ),
    "proxy-connections": Row(
        "500 short connections with one INCR each",
        partial(redis_benchmark, "-c 1 -k 0 INCR counter"),
        500,
        counter,
        warms_up=False,
    ),
    "python-write": Row(
        "INCR from one client",
        partial(python, "incr"),
        5000,
        counter,
        ("direct", "bare script", "least script", "package"),
    ),
    "python-set": Row(
        "SET of 100 kB", partial(python, "set"), 1000, partial(calls, "set"), IN_PYTHON
    ),
    "python-getex": Row(
        "GETEX of 100 kB", partial(python, "getex"), 1000, partial(calls, "getex"), IN_PYTHON
    ),
    "python-connections": Row(
        "500 short-lived clients with one INCR each",
        partial(python, "connect"),
        500,
        counter,
        IN_PYTHON,
        warms_up=False,
    ),
}
