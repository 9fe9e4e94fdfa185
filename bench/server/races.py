"""What guarded pops, waiting for replicas and a Cluster cost. Each row has one figure."""

import contextlib
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import programs
import redis
from programs import HOST
from rows import HERE, Places, calls, counter

APPS = HERE.parent / "frameworks/apps"
FOUR_KEYS = ("first", "second", "third", "last")
WAKES = 200
# Time for a worker to be waiting again.
WAKE_PAUSE_SECONDS = 0.003
WORKERS = 100
JOBS_PER_SECOND = 1000
BATCH_COMMANDS = 200_000
CLIENT_COMMANDS = 40_000
SPREAD_KEYS = 1000

# Does the work once, and gives the figure.
Turn = Callable[[], float]


@dataclass(frozen=True)
class Stage:
    """One contender's own server. What is started on it stays for all rounds."""

    places: Places
    contender: str
    stack: contextlib.ExitStack
    port: int
    server: Any

    def client_port(self) -> int:
        if not self.contender.startswith("proxy"):
            return self.port
        proxy = programs.proxy(self.places.verdis, self.port, *self.flags)
        return self.stack.enter_context(proxy).port

    @property
    def flags(self) -> list[str]:
        return ["--wait-replicas", "0"] if self.contender.endswith("no waiting") else []

    def start(self, command: Sequence[str | Path], variables: dict[str, str], **pipes: Any) -> Any:
        return self.stack.enter_context(programs.family(command, os.environ | variables, **pipes))

    def folder(self) -> Path:
        return Path(self.stack.enter_context(tempfile.TemporaryDirectory()))


@dataclass(frozen=True)
class Race:
    title: str
    figure: str
    prepare: Callable[[Stage], Turn]
    contenders: tuple[str, ...] = ("direct", "package", "proxy")
    """The others are measured against the first."""


def enter(places: Places, contender: str, stack: contextlib.ExitStack) -> Stage:
    port = stack.enter_context(programs.server(places.server_folder, *programs.MASTER_OPTIONS)).port
    return Stage(places, contender, stack, port, stack.enter_context(redis.Redis(HOST, port)))


class Workers:
    """Python processes in a blocking pop. Their jobs are pushed straight to the server."""

    def __init__(self, stage: Stage, count: int, pop: str, keys: Sequence[str], key: str) -> None:
        self._server, self._pop, self._key = stage.server, pop, key
        module = "verdis" if stage.contender == "package" else "redis"
        arguments = [module, str(stage.client_port()), str(count), pop, *keys]
        self._output = stage.start(
            [sys.executable, HERE / "pop_workers.py", *arguments],
            {"PYTHONPATH": str(stage.places.package)},
            stdout=subprocess.PIPE,
        ).stdout
        programs.wait_for(
            lambda: stage.server.info("clients")["blocked_clients"] >= count, "the workers"
        )

    def push(self) -> None:
        if self._pop == "bzpopmin":
            self._server.zadd(self._key, {time.monotonic_ns(): 0})
        else:
            self._server.lpush(self._key, time.monotonic_ns())

    def ages(self, count: int) -> list[int]:
        lines = b""
        while lines.count(b"\n") < count:
            is_ready = select.select([self._output], [], [], 30)[0]
            if not (is_ready and (more := os.read(self._output.fileno(), 1 << 16))):
                sys.exit("the workers did not get all jobs")
            lines += more
        return [int(line) for line in lines.split()]


def wake(pop: str, keys: Sequence[str], key: str, stage: Stage) -> Turn:
    worker = Workers(stage, 1, pop, keys, key)

    def microseconds() -> float:
        time.sleep(WAKE_PAUSE_SECONDS)
        worker.push()
        return worker.ages(1)[0] / 1000

    return lambda: median(microseconds() for _ in range(WAKES))


def waiting_workers(keys: Sequence[str], key: str, stage: Stage) -> Turn:
    workers = Workers(stage, WORKERS, "brpop", keys, key)

    def cpu_seconds() -> float:
        used = stage.server.info("cpu")
        return float(used["used_cpu_sys"] + used["used_cpu_user"])

    def turn() -> float:
        before, start = cpu_seconds(), time.monotonic()
        for number in range(JOBS_PER_SECOND):
            time.sleep(max(0, start + number / JOBS_PER_SECOND - time.monotonic()))
            workers.push()
        workers.ages(JOBS_PER_SECOND)
        return 1e6 * (cpu_seconds() - before) / JOBS_PER_SECOND

    return turn


def jobs(stage: Stage, count: int, producer: list[str | Path], worker: list[str | Path]) -> Turn:
    """One of the comparison's applications enqueues jobs one by one, while its worker runs them."""
    runs = stage.folder() / "runs"
    variables = {
        "REDIS_URL": f"redis://{HOST}:{stage.client_port()}",
        "SENTINEL_PORTS": "",
        "MASTER_NAME": "",
        "RUNS_FILE": str(runs),
        "PYTHONPATH": f"{APPS}:{stage.places.package}",
    }
    if stage.contender == "package":
        variables["WITH_VERDIS"] = "1"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    stage.start(worker, variables, **quiet)
    requests = stage.start(producer, variables, stdin=subprocess.PIPE, **quiet).stdin
    names = b"job\n" * count

    def turn() -> float:
        runs.write_bytes(b"")
        start = time.monotonic()
        requests.write(names)
        requests.flush()
        programs.wait_for(lambda: runs.stat().st_size >= len(names), "the jobs")
        return count / (time.monotonic() - start)

    return turn


def celery(stage: Stage) -> Turn:
    python = stage.places.tools / "frameworks/bin/python"
    worker = ["-m", "celery", "--app", "celery_app", "worker", "--concurrency", "2"]
    return jobs(stage, 400, [python, APPS / "celery_app.py"], [python, *worker])


def sidekiq(stage: Stage) -> Turn:
    app = APPS / "sidekiq_app.rb"
    return jobs(stage, 2000, ["ruby", app], ["sidekiq", "--require", app])


def with_replica(prepare: Callable[[Stage], Turn], count: int, stage: Stage) -> Turn:
    stage.stack.enter_context(
        programs.replica(stage.places.server_folder, stage.server, stage.port)
    )
    work = prepare(stage)
    should_wait = stage.contender != "direct" and not stage.flags

    def turn() -> float:
        done, waits = counter(stage.server), calls("wait", stage.server)
        rate = work()
        if counter(stage.server) != done + count:
            sys.exit(f"{stage.contender}: the server has not done each write once")
        if (calls("wait", stage.server) > waits) != should_wait:
            sys.exit(f"{stage.contender}: WAIT was {'not ' if should_wait else ''}sent")
        return rate

    return turn


def benchmark(flags: str, count: int, stage: Stage) -> Turn:
    flags = f"-n {count} {flags} INCR counter"
    return partial(programs.benchmark, stage.places.server_folder, stage.client_port(), flags)


def spread(command: str, stage: Stage) -> Turn:
    port = stage.port
    if stage.contender.endswith("Cluster"):
        port = stage.stack.enter_context(programs.cluster(stage.places.server_folder))
    proxy = stage.stack.enter_context(programs.proxy(stage.places.verdis, port))
    flags = f"-n {CLIENT_COMMANDS} -c 50 -r {SPREAD_KEYS} {command} key:__rand_int__"
    return partial(programs.benchmark, stage.places.server_folder, proxy.port, flags)


def batches(stage: Stage) -> Turn:
    if stage.contender == "direct":
        return benchmark("-c 1 -P 1000", BATCH_COMMANDS, stage)
    file = stage.folder() / "commands.txt"
    file.write_text("INCR counter\n" * BATCH_COMMANDS)
    command = [str(stage.places.verdis), "run", str(file), "--window", "1000", *stage.flags]

    def turn() -> float:
        start = time.monotonic()
        url = f"redis://{HOST}:{stage.port}"
        subprocess.run([*command, "-u", url], check=True, capture_output=True)
        return BATCH_COMMANDS / (time.monotonic() - start)

    return turn


def _wake(what: str, pop: str, keys: Sequence[str], key: str) -> Race:
    title = f"From a push to the worker that waits in {pop.upper()} on {what}"
    return Race(title, "Median, µs", partial(wake, pop, keys, key))


def _workers(what: str, keys: Sequence[str], key: str) -> Race:
    title = f"{WORKERS} processes in BRPOP on {what}, at {JOBS_PER_SECOND:,} jobs a second"
    return Race(title, "Server CPU per job, µs", partial(waiting_workers, keys, key))


def _spread(command: str) -> Race:
    title = f"{command} from 50 clients on {SPREAD_KEYS:,} keys, on one server and on three masters"
    return Race(title, "Per second", partial(spread, command), ("proxy", "proxy, Cluster"))


RACES = {
    "wake-one-key": _wake("one key", "brpop", ["only"], "only"),
    "wake-first-key": _wake("four keys, pushed to the first", "brpop", FOUR_KEYS, "first"),
    "wake-last-key": _wake("four keys, pushed to the last", "brpop", FOUR_KEYS, "last"),
    "wake-sorted-set": _wake("one key", "bzpopmin", ["only"], "only"),
    "workers-one-key": _workers("one key", ["only"], "only"),
    # Celery waits on four keys for its priorities, and a task without one goes to the first.
    "workers-first-key": _workers("four keys, pushed to the first", FOUR_KEYS, "first"),
    "workers-last-key": _workers("four keys, pushed to the last", FOUR_KEYS, "last"),
    "jobs-celery": Race("Celery tasks, enqueued and run", "Per second", celery),
    "jobs-sidekiq": Race(
        "Sidekiq jobs, enqueued and run", "Per second", sidekiq, ("direct", "proxy")
    ),
    "cluster-reads": _spread("GET"),
    "cluster-writes": _spread("INCR"),
    "replica-batches": Race(
        "With one replica: INCR from `verdis run`, 1,000 at a time",
        "Per second",
        partial(with_replica, batches, BATCH_COMMANDS),
        ("run, no waiting", "run", "direct"),
    ),
    "replica-clients": Race(
        "With one replica: INCR from 50 clients",
        "Per second",
        partial(with_replica, partial(benchmark, "-c 50", CLIENT_COMMANDS), CLIENT_COMMANDS),
        ("proxy, no waiting", "proxy", "direct"),
    ),
}
